"""Runs a small job again with no Python at all, if its x and y are just like a pair that passed every check.

In Python, the checks, the scratch memory and the choice of threads take longer than a small layer's step. Here they
are settled ahead, in a *guard* that is good for a number of calls.
"""

import ctypes
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from fusedrnn.jit import python
from fusedrnn.jit.builder import Module
from fusedrnn.jit.library import FunctionRef, Library
from fusedrnn.jit.records import WORD, Data, HostPointer, Int, Many, Record, link
from fusedrnn.jit.targets import host_target
from fusedrnn.jit.values import INT, INT32, PTR, Type, Value
from fusedrnn.kernels.parallel.job import Job
from fusedrnn.kernels.parallel.plan import SCRATCH
from fusedrnn.kernels.parallel.python_entry import RUN_FROM_PYTHON, entry_library
from fusedrnn.runtime import memory, threads

_TRY_RUN = python.BUILTIN._replace(name=f"fast_path_{python.OBJECT_HEADER}")
_MOST_SCRATCH = 128 << 10  # each caller has its own
_ARRAYS = ("x", "y")

# The fields of NumPy's PyArrayObject that follow its data pointer, by their places
_DIMENSIONS, _SHAPE, _STRIDES, _, _DTYPE, _FLAGS = range(1, 7)
_WRITEABLE = 0x400


class _Matrix(Record):
    """What a caller's array must look like."""

    rows = Int()
    columns = Int()
    row_stride = Int()
    column_stride = Int()
    start = Int()  # of its memory, in bytes from its first element
    end = Int()
    buffer_number = Int()


class _Guard(Record):
    calls_left = Int()
    caller = Int()  # the only thread that may use it, or 0 for any
    threads = Int()
    threads_now = HostPointer()
    ndarray = HostPointer()
    dtype = HostPointer()
    plan = HostPointer()
    pool = HostPointer()
    buffers_by_variant = HostPointer()  # a row of pointers for each variant
    buffer_count = Int()
    matrices = Many(_Matrix)  # as in _ARRAYS


_CALLS_LEFT, _CALLER, _POOL = map(_Guard.word_of, ("calls_left", "caller", "pool"))


class _GuardWords(np.ndarray[Any, Any]):
    points_at: object  # this keeps it alive for as long as the built-in function can be called


class FastPath:
    """It serves one caller at a time. Each variant has all of the job's buffers but x and y, which come with the call.

    `try_run(variant, x, y)` takes any objects, and returns whether it ran the job. If not, check them and call `run`.
    """

    def __init__(
        self, job: Job, most_threads: int, x: NDArray[Any], y: NDArray[Any], variants: Sequence[Mapping[str, Any]]
    ) -> None:
        self._job, self._variants, (words, names, scratch_bytes, may_pause) = job, variants, job.linked
        self._is_small = scratch_bytes <= _MOST_SCRATCH and not may_pause and (job.threads == 1 or bool(job.autotuner))
        scratch = memory.allocate(scratch_bytes * self._is_small)
        fixed = [{**variant, SCRATCH: scratch, "x": x, "y": y} for variant in variants]
        arrays = [[buffers[name] if i is None else buffers[name][i] for name, i in names] for buffers in fixed]
        pointers = np.array([[array.ctypes.data for array in row] for row in arrays], np.uintp)
        guard = _Guard.of(
            calls_left=0,
            caller=0,
            threads=most_threads,
            threads_now=ctypes.addressof(threads.effective),
            ndarray=id(np.ndarray),
            dtype=id(np.dtype(x.dtype.name)),  # NumPy's own, which lives for ever
            plan=words.ctypes.data,
            pool=None,
            buffers_by_variant=pointers.ctypes.data,
            buffer_count=len(names),
            matrices=[
                _described(array, names.index((name, None))) for name, array in zip(_ARRAYS, (x, y), strict=True)
            ],
        )
        self._guard = link(guard, SCRATCH).words.view(_GuardWords)
        self._guard.points_at = (words, pointers, scratch, variants)
        self.try_run: Callable[[int, Any, Any], bool] = python.builtin(_function(), bound_to=self._guard)

    def run(self, variant: int, x: NDArray[Any], y: NDArray[Any]) -> None:
        """Runs the job in the ordinary way, and renews the guard."""
        job, guard = self._job, self._guard
        job.run(**self._variants[variant], x=x, y=y)
        if self._is_small:
            guard[_CALLS_LEFT] = 0
            pool = job.pool()
            guard[_POOL], guard[_CALLER] = pool.words.ctypes.data, pool.only_for_thread
            guard[_CALLS_LEFT] = job.autotuner.unwatched_calls() if job.autotuner else sys.maxsize


def _described(matrix: NDArray[Any], buffer_number: int) -> Data:
    (rows, columns), (row_stride, column_stride) = matrix.shape, matrix.strides
    start, end = (bound - matrix.ctypes.data for bound in byte_bounds(matrix))
    strides = {"row_stride": row_stride, "column_stride": column_stride}
    return _Matrix.of(rows=rows, columns=columns, **strides, start=start, end=end, buffer_number=buffer_number)


@cache
def _function() -> FunctionRef:
    return Library(_TRY_RUN.name, host_target(), _define, (entry_library(),)).function()


def _define(module: Module) -> None:
    with module.function(_TRY_RUN) as code:
        (guard_words, arguments, _), size = code.arguments, code.target.pointer_bytes
        guard = _Guard(code, python.array_data(code, guard_words), code.constant(0, PTR))
        variant, *arrays = (code.load(PTR, arguments + index * size) for index in range(1 + len(_ARRAYS)))

        def require(test: Value) -> None:
            with code.when(~test):
                code.ret(python.call(code, "PyBool_FromLong", 0))

        def field(type: Type, array: Value, place: int) -> Value:
            return code.load(type, array + (python.OBJECT_HEADER + place * size))

        require((guard.calls_left > 0) & code.load(INT, guard.threads_now).equal(guard.threads))
        with code.when(guard.caller.not_equal(0)):
            require(python.call(code, "PyThread_get_thread_ident").equal(guard.caller))
        buffers = (
            guard.buffers_by_variant
            + python.call(code, "PyLong_AsVoidPtr", variant).address * guard.buffer_count * size
        )
        bounds = []
        for index, array in enumerate(arrays):
            require(python.type_of(code, array).equal(guard.ndarray))
            require(field(PTR, array, _DTYPE).equal(guard.dtype) & field(INT32, array, _DIMENSIONS).equal(2))
            like, data = guard.matrices[index], python.array_data(code, array)
            for place, wanted in [
                (_SHAPE, (like.rows, like.columns)),
                (_STRIDES, (like.row_stride, like.column_stride)),
            ]:
                first, second = (code.load(INT, field(PTR, array, place) + axis * WORD) for axis in range(2))
                require(first.equal(wanted[0]) & second.equal(wanted[1]))
            code.store(data, buffers + like.buffer_number * size)
            bounds.append((data.address + like.start, data.address + like.end))
        (x_start, x_end), (y_start, y_end) = bounds
        require((x_end <= y_start) | (y_end <= x_start))
        require((field(INT32, arrays[1], _FLAGS) & _WRITEABLE).not_equal(0))

        code.store(guard.calls_left - 1, guard.address + _CALLS_LEFT * WORD)
        code.call(RUN_FROM_PYTHON, guard.plan, buffers, guard.pool)  # such a plan never pauses, and so cannot raise
        code.ret(python.call(code, "PyBool_FromLong", 1))
