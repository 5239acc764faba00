"""A checksum of arrays, at the speed at which they can be read."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fusedrnn.jit.builder import Module
from fusedrnn.jit.library import Unit
from fusedrnn.jit.records import Address, Int, Pointer, Record
from fusedrnn.jit.targets import host_target
from fusedrnn.jit.values import INT32, Value
from fusedrnn.kernels.costs import threads_worth_waking
from fusedrnn.kernels.job import FIRST_SLOT, Chain, Job, Scratch
from fusedrnn.kernels.scheduler import TASK
from fusedrnn.kernels.strips import Span

_TASK = TASK._replace(name="checksum")
_VECTOR = INT32._replace(lanes=64)  # several registers, to hide the multiply's latency
_BYTES_PER_CYCLE, _ITEM_BYTES = 8, 256 << 10


class _Piece(Record):
    source = Pointer()
    size = Int()  # in bytes, a multiple of 4
    parts = Int()
    sums = Pointer()  # a vector for each part


class Checksum:
    """Of C-contiguous arrays of these sizes. It does not depend on the threads."""

    def __init__(self, sizes: Sequence[int], most_threads: int) -> None:
        task = Unit(_TASK.name, host_target(), _define).address(_TASK.name)
        threads = threads_worth_waking(sum(sizes) / _BYTES_PER_CYCLE, most_threads)
        wave, self._size = [], 0
        for slot, size in enumerate(sizes, FIRST_SLOT + 1):
            items = 1 + size // _ITEM_BYTES
            arguments = _Piece.pack(source=Address(slot), size=size, parts=items, sums=Address(FIRST_SLOT, self._size))
            wave.append(Chain(task, arguments, size / _BYTES_PER_CYCLE, items=items, shares=min(items, threads)))
            self._size += items * _VECTOR.size
        self._job = Job([wave], threads, Scratch())

    def __call__(self, arrays: Sequence[NDArray[Any]]) -> bytes:
        sums = np.empty(self._size, np.uint8)
        self._job.run(sums, *arrays)
        return sums.tobytes()


def _absorb(total: Value, words: Value) -> Value:
    """Each operation can be undone, so a change to any one word always shows; the multiply spreads it."""
    total += words
    return (total << 13 | total >> 19) * 0x9E3779B1


def _define(module: Module) -> None:
    with module.function(_TASK) as code:
        address, arrays, _, _, item, items, *_ = code.arguments
        piece, zero = _Piece(code, address, arrays), code.constant(0)
        source, whole = piece.source, piece.size // _VECTOR.size
        tail = code.first_lanes(piece.size % _VECTOR.size // INT32.size, _VECTOR.lanes)
        for part in code.range(*Span(zero, piece.parts).part(item, items)):
            total = code.variable(0, _VECTOR)
            for index in code.range(*Span(zero, whole).part(part, piece.parts)):
                total.value = _absorb(total.value, code.load(_VECTOR, source + index * _VECTOR.size))
            last = code.load(_VECTOR, source + whole * _VECTOR.size, tail)
            code.store(_absorb(total.value, last), piece.sums + part * _VECTOR.size)
