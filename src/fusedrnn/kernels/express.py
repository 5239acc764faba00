"""Runs a small job again with no Python at all, if its x and y are just like a pair that passed every check.

In Python, the checks, the scratch memory and the choice of threads take longer than a small layer's step. Here they
are settled ahead, in a *ticket* that is good for a number of calls.
"""

import ctypes
import sys
import threading
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from fusedrnn.jit import python
from fusedrnn.jit.builder import Module
from fusedrnn.jit.library import Unit
from fusedrnn.jit.records import WORD, Int, Many, RawPointer, Record, Words, array_data, tuple_item
from fusedrnn.jit.targets import host_target
from fusedrnn.jit.values import INT, INT32, PTR, Value
from fusedrnn.kernels.job import FIRST_SLOT, Job
from fusedrnn.kernels.team import LAUNCH, Team, team_unit
from fusedrnn.runtime import memory, system, threads

TICKET_SLOT = FIRST_SLOT + 1

_EXPRESS = python.BUILTIN._replace(name="express")
_MOST_SCRATCH = 128 << 10  # each caller has its own

# Fields of CPython's PyObject and PyVarObject, and of NumPy's PyArrayObject
_TYPE, _LENGTH = object.__basicsize__ - WORD, object.__basicsize__
_DATA, _DIMENSIONS, _SHAPE, _STRIDES, _, _DTYPE, _FLAGS = (object.__basicsize__ + WORD * index for index in range(7))
_WRITEABLE = 0x400


class _Matrix(Record):
    rows = Int()
    columns = Int()
    row_stride = Int()
    column_stride = Int()
    start = Int()  # of its memory, from its first element
    end = Int()


class _Ticket(Record):
    calls_left = Int()
    caller = Int()  # the only thread that may use it, or 0 for any
    threads = Int()
    threads_now = RawPointer()
    ndarray = RawPointer()
    dtype = RawPointer()
    refusal = RawPointer()
    add_reference = RawPointer()
    this_thread = RawPointer()
    matrices = Many(_Matrix)  # x and y


_CALLS_LEFT, _CALLER = map(_Ticket.word_of, ("calls_left", "caller"))


class Express:
    """For one caller at a time. The job takes the arrays of one of the `ways`, with a ticket second, then x and y."""

    def __init__(
        self, job: Job, most_threads: int, x: NDArray[Any], y: NDArray[Any], ways: Sequence[Sequence[NDArray[Any]]]
    ) -> None:
        words = _Ticket.pack(
            calls_left=0,
            caller=0,
            threads=most_threads,
            threads_now=ctypes.addressof(threads.effective),
            ndarray=id(np.ndarray),
            dtype=id(np.dtype(x.dtype.name)),  # NumPy's own, which lives for ever
            refusal=id(True),
            add_reference=_import(python.ADD_REFERENCE.name),
            this_thread=_import(python.THIS_THREAD.name),
            matrices=[_described(x), _described(y)],
        )
        self._job, self._ticket = job, np.array(words, np.int64)
        self._ways = [(first, self._ticket, *rest) for first, *rest in ways]
        one_call = len(job.legs) == 1 and not job.may_break_off
        small = one_call and job.scratch_bytes <= _MOST_SCRATCH and (job.threads == 1 or job.race)
        self._scratch = memory.allocate(job.scratch_bytes) if small else None
        self._team: Team | None = None
        self.refuses: list[Callable[[Any, Any], object]] = [lambda x, y: True] * len(ways)

    def run(self, way: int, x: NDArray[Any], y: NDArray[Any]) -> None:
        """In the ordinary way, for a call that was refused. It renews the ticket."""
        job = self._job
        job.run(*self._ways[way], x, y)
        if self._scratch is not None:
            self._ticket[_CALLS_LEFT] = 0
            if (team := job.team()) is not self._team:
                first = (job.legs[0], team.words, self._scratch)
                self.refuses[:], self._team = [partial(_express(), *first, *arrays) for arrays in self._ways], team
            self._ticket[_CALLER] = threading.get_ident() if team.openmp else 0
            self._ticket[_CALLS_LEFT] = job.race.unwatched_calls() if job.race else sys.maxsize


def _described(matrix: NDArray[Any]) -> Words:
    (rows, columns), (row_stride, column_stride) = matrix.shape, matrix.strides
    start, end = (bound - matrix.ctypes.data for bound in byte_bounds(matrix))
    return _Matrix.pack(
        rows=rows, columns=columns, row_stride=row_stride, column_stride=column_stride, start=start, end=end
    )


@cache
def _import(name: str) -> int:
    return system.function_address(name, ctypes.pythonapi)


@cache
def _express() -> Callable[..., Any]:
    unit = Unit(_EXPRESS.name, host_target(), _define, (team_unit(host_target()),))
    return python.builtin(_EXPRESS.name, unit.address(_EXPRESS.name))


def _define(module: Module) -> None:
    with module.function(_EXPRESS) as code:
        none, arguments = code.arguments
        ticket = _Ticket(code, array_data(code, arguments, TICKET_SLOT), arguments)

        def require(test: Value) -> None:
            with code.when(~test):
                code.call(python.ADD_REFERENCE, ticket.refusal, at=ticket.add_reference)
                code.leave(ticket.refusal)

        require((ticket.calls_left > 0) & code.load(INT, ticket.threads_now).equals(ticket.threads))
        with code.when(ticket.caller.differs(0)):
            require(code.call(python.THIS_THREAD, at=ticket.this_thread).equals(ticket.caller))
        bounds = []
        for index in range(2):
            array = tuple_item(code, arguments, code.load(INT, arguments + _LENGTH) - 2 + index)
            require(code.load(PTR, array + _TYPE).equals(ticket.ndarray))
            require(code.load(PTR, array + _DTYPE).equals(ticket.dtype))
            require(code.load(INT32, array + _DIMENSIONS).equals(2))
            like = ticket.matrices[index]
            for field, wanted in [
                (_SHAPE, (like.rows, like.columns)),
                (_STRIDES, (like.row_stride, like.column_stride)),
            ]:
                first, second = (code.load(INT, code.load(PTR, array + field) + axis * WORD) for axis in range(2))
                require(first.equals(wanted[0]) & second.equals(wanted[1]))
            data = code.load(INT, array + _DATA)
            bounds.append((data + like.start, data + like.end))
        (x_start, x_end), (y_start, y_end) = bounds
        require((x_end <= y_start) | (y_end <= x_start))
        require((code.load(INT32, array + _FLAGS) & _WRITEABLE).differs(0))

        code.store(ticket.calls_left - 1, ticket.address + _CALLS_LEFT * WORD)
        code.leave(code.call(LAUNCH, none, arguments))
