"""Generated code as a built-in function, whose call costs a tenth of one through ctypes."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from fusedrnn.jit.builder import Code, Signature
from fusedrnn.jit.values import INT, PTR, Value

# What it was bound to, and the tuple of its arguments. It returns a new reference.
BUILTIN = Signature("builtin", (PTR, PTR), PTR)

# From CPython's stable ABI
ADD_REFERENCE = Signature("Py_IncRef", (PTR,))
THIS_THREAD = Signature("PyThread_get_thread_ident", (), INT)
IMPORTS = [Signature("PyEval_SaveThread", (), PTR), Signature("PyEval_RestoreThread", (PTR,)), ADD_REFERENCE]
_METH_VARARGS = 1


class _MethodDef(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


@contextmanager
def without_the_gil(code: Code, call: Callable[..., Value]) -> Iterator[None]:
    """The whole body of a BUILTIN, which then returns None. `call(name, *arguments)` calls one of the IMPORTS."""
    none, thread = code.arguments[0], call("PyEval_SaveThread")
    yield
    call("PyEval_RestoreThread", thread)
    call(ADD_REFERENCE.name, none)
    code.leave(none)


def builtin(name: str, address: int) -> Callable[..., Any]:
    """It is bound to None, and is never freed."""
    definition = _MethodDef(name.encode(), address, _METH_VARARGS, None)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(definition))
    prototype = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    function: Callable[..., Any] = prototype(("PyCFunction_NewEx", ctypes.pythonapi))(
        ctypes.byref(definition), None, None
    )
    return function
