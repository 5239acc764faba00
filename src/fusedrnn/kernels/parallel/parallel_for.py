"""A task that is a loop of independent iterations, as GEMM and convolution are."""

import math
from collections.abc import Callable, Iterator

from fusedrnn.jit.library import FunctionRef
from fusedrnn.jit.records import Data, Int, Record
from fusedrnn.jit.values import Value
from fusedrnn.kernels.parallel.plan import LONG_CYCLES, Task
from fusedrnn.kernels.parallel.scheduler import invocation

_THREAD_CYCLES = 10_000  # the least work that is worth a thread
_ITEMS_PER_THREAD = 16


class ParallelFor(Record):
    count = Int()
    phases = Int()

    def iterations(self) -> Iterator[Value]:
        """Loops over the iterations that belong to this item."""
        call = invocation(self.code)
        return self.code.range(call.item * self.count // call.items, (call.item + 1) * self.count // call.items)

    def iterations_by_phase(self) -> Iterator[tuple[Value, Value]]:
        """Loops over this item's iterations once in each phase, for iterations that do a part of their work in each."""
        call = invocation(self.code)
        for phase in self.code.range(call.begin, call.end):
            for iteration in self.iterations():
                yield iteration, phase


def parallel_for(
    function: FunctionRef, arguments: Callable[..., Data], count: int, cycles: float, threads: int, phased: bool = False
) -> Task:
    """`arguments` makes the task's record, given its `loop`. A long loop gets more items or phases, so it can pause."""
    rounds = math.ceil(cycles / threads / LONG_CYCLES) or 1
    phases, items = (rounds, _ITEMS_PER_THREAD) if phased else (1, _ITEMS_PER_THREAD * rounds)
    items = min(count, threads * items)
    return Task(
        function, arguments(loop=ParallelFor.of(count=count, phases=phases)), cycles, phases, items, min(items, threads)
    )


def threads_for(cycles: float, most: int) -> int:
    """The threads for such a loop. An autotuner corrects this for calls that would have to wake them."""
    return int(max(1, min(most, cycles / _THREAD_CYCLES)))
