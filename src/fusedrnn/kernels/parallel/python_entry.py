"""The CPython adapter in front of `fusedrnn_run`.

It turns its arguments into plain pointers, releases the GIL, and runs Python's signal handlers when the plan pauses.
"""

from collections.abc import Callable
from functools import cache

from fusedrnn.jit import python
from fusedrnn.jit.builder import Module
from fusedrnn.jit.library import Library
from fusedrnn.jit.targets import host_target
from fusedrnn.jit.values import BOOL, PTR
from fusedrnn.kernels.parallel.pool import RESUME, RUN, pool_library

_ENTRY = python.BUILTIN._replace(name=f"python_entry_{python.OBJECT_HEADER}")
# It takes what RUN takes, is called with the GIL held, and returns whether a signal handler raised.
RUN_FROM_PYTHON = RUN._replace(name="run_from_python", result=BOOL)


def entry_library() -> Library:
    return Library(_ENTRY.name, host_target(), _define, (pool_library(host_target()),))


@cache
def python_entry() -> Callable[..., object]:
    """A function of a linked plan's words, a pool's words, and the buffers. Each is a NumPy array or an address."""
    return python.builtin(entry_library().function(), bound_to=int)


def _define(module: Module) -> None:
    with module.function(RUN_FROM_PYTHON) as code:
        entry = code.variable(code.symbol(RUN.name))
        module.declare(RUN, RESUME)
        with code.loop():
            thread = python.call(code, "PyEval_SaveThread")
            paused = code.call(RUN, *code.arguments, at=entry.value)
            python.call(code, "PyEval_RestoreThread", thread)
            with code.when(paused.equal(0)):
                code.ret(False)
            with code.when(python.call(code, "PyErr_CheckSignals") < 0):
                code.ret(True)
            entry.value = code.symbol(RESUME.name)

    with module.function(_ENTRY) as code:
        (int_type, arguments, count), size = code.arguments, code.target.pointer_bytes
        pointers = python.call(code, "PyMem_Malloc", count * size)  # a deep stack has too many for the C stack
        with code.when(pointers.equal(0)):
            code.ret(python.call(code, "PyErr_NoMemory"))
        for offset in code.do_range(0, count * size, size):
            argument = code.load(PTR, arguments + offset)
            is_address = python.type_of(code, argument).equal(int_type)
            with code.when(is_address):
                code.store(python.call(code, "PyLong_AsVoidPtr", argument), pointers + offset)
            with code.when(~is_address):
                code.store(python.array_data(code, argument), pointers + offset)
        plan, pool = (code.load(PTR, pointers + index * size) for index in range(2))
        raised = code.call(RUN_FROM_PYTHON, plan, pointers + 2 * size, pool)
        python.call(code, "PyMem_Free", pointers)
        with code.when(raised):
            code.ret(0)
        code.ret(python.call(code, "PyBool_FromLong", 1))
