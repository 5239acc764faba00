"""A checksum of arrays, at the speed at which they can be read."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fusedrnn.jit.builder import Code
from fusedrnn.jit.records import Address, Buffer, Int, Pointer, Record
from fusedrnn.jit.targets import Target
from fusedrnn.jit.values import INT32, Value
from fusedrnn.kernels.parallel.costs import threads_worth_waking
from fusedrnn.kernels.parallel.job import Job
from fusedrnn.kernels.parallel.plan import Plan, Task
from fusedrnn.kernels.parallel.scheduler import invocation, task_arguments, task_function
from fusedrnn.kernels.primitives.panels import up_to

_VECTOR = INT32._replace(lanes=64)  # several registers, to hide the multiply's latency
_BYTES_PER_CYCLE, _PART_BYTES = 8, 256 << 10


class _Checksum(Record):
    source = Pointer()
    size = Int()  # in bytes, a multiple of 4
    parts = Int()
    sums = Pointer()  # a vector for each part


class Checksum:
    """A function of C-contiguous arrays of these sizes. Its result does not depend on the threads."""

    def __init__(self, target: Target, sizes: Sequence[int], most_threads: int) -> None:
        function, sums, tasks = task_function("checksum", target, _emit), Buffer("sums"), []
        threads = threads_worth_waking(sum(sizes) / _BYTES_PER_CYCLE, most_threads)
        for number, size in enumerate(sizes):
            parts = 1 + size // _PART_BYTES
            source, own_sums = Address("arrays", number), sums.allocate(parts * _VECTOR.size)
            arguments = _Checksum.of(source=source, size=size, parts=parts, sums=own_sums)
            cycles = size / _BYTES_PER_CYCLE
            tasks.append(Task(function, arguments, cycles, items=parts, partitions=min(parts, threads)))
        self._job, self._size = Job(Plan([tasks], threads)), sums.size

    def __call__(self, arrays: Sequence[NDArray[Any]]) -> bytes:
        sums = np.empty(self._size, np.uint8)
        self._job.run(sums=sums, arrays=arrays)
        return sums.tobytes()


def _absorb(total: Value, words: Value) -> Value:
    """Each operation is invertible, so a change to any one word always shows. The multiply spreads it."""
    total += words
    return (total << 13 | total >> 19) * 0x9E3779B1


def _emit(code: Code) -> None:
    args, call = task_arguments(code, _Checksum), invocation(code)
    source, whole = args.source, args.size // _VECTOR.size
    tail = code.lane_mask(args.size % _VECTOR.size // INT32.size, _VECTOR.lanes)
    for part in code.range(*up_to(args.parts).part(call.item, call.items)):
        total = code.variable(0, _VECTOR)
        for index in code.range(*up_to(whole).part(part, args.parts)):
            total.value = _absorb(total.value, code.load(_VECTOR, source + index * _VECTOR.size))
        last = code.load(_VECTOR, source + whole * _VECTOR.size, tail)
        code.store(_absorb(total.value, last), args.sums + part * _VECTOR.size)
