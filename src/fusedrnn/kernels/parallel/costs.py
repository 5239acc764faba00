"""What it costs to use more threads. The constants describe a typical server core."""

from typing import NamedTuple

from fusedrnn.jit.library import FunctionRef
from fusedrnn.jit.records import Data
from fusedrnn.kernels.parallel.plan import Task
from fusedrnn.runtime import system

WAKE_CYCLES = 40_000  # for a worker that is asleep
DISPATCH_CYCLES = 3000  # for one that is awake
MOST_ITEMS_PER_PARTITION = 32
_ITEM_CYCLES = 15_000  # a smaller item is not worth a claim


class Machine(NamedTuple):
    """What planners know of the CPU, beside its vectors."""

    threads: int
    l2_bytes: int  # of one core
    l3_bytes: int


def this_machine(threads: int) -> Machine:
    return Machine(threads, system.l2_bytes(), system.l3_bytes())


def threads_worth_waking(cycles: float, most: int) -> int:
    return int(max(1, min(most, cycles / (2 * WAKE_CYCLES))))


def even_task(function: FunctionRef, arguments: Data, cycles: float, pieces: int, threads: int) -> Task:
    """A task of one phase, whose items are runs of that many equal and independent pieces."""
    items = int(max(1, min(pieces, cycles / _ITEM_CYCLES, threads * MOST_ITEMS_PER_PARTITION))) if threads > 1 else 1
    return Task(function, arguments, cycles, items=items, partitions=min(items, threads))
