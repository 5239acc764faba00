"""What the tasks here share: their places in a thread's workspace, and their independent units of work."""

import math
from collections.abc import Callable, Iterator

from fusedrnn.jit.builder import Code, Module
from fusedrnn.jit.library import Unit
from fusedrnn.jit.records import Int, Record, Words
from fusedrnn.jit.values import Value
from fusedrnn.kernels.dense.moving import moving_unit
from fusedrnn.kernels.job import LEG_CYCLES, Chain
from fusedrnn.kernels.product import product_unit
from fusedrnn.kernels.scheduler import TASK
from fusedrnn.kernels.strips import Format, Span, Strips
from fusedrnn.runtime.memory import Arena

_THREAD_CYCLES = 10_000  # the least work that is worth a thread
_MOST_ITEMS_PER_THREAD = 16


class Local(Record):
    """A matrix in strips in the workspace."""

    offset = Int()
    stride = Int()

    @property
    def strips(self) -> Strips:
        return Strips(self.code.arguments[6] + self.offset, self.stride)


def local(format: Format, workspace: Arena, rows: int, strips: int, compact: bool = False) -> Words:
    """Unless it is `compact`, with room for the rows past the end that products touch."""
    stride = format.stride(rows + format.lanes * (not compact))
    return Local.pack(offset=workspace.reserve(strips * stride), stride=stride)


class Units(Record):
    """They are spread over the chain's phases only so that a long job can be interrupted."""

    count = Int()
    phases = Int()
    threads = Int()  # each phase but the last has a whole number of units for each

    def each(self) -> Iterator[Value]:
        """Loops over those of this item."""
        code, (_, _, begin, end, item, items, *_) = self.code, self.code.arguments
        for phase in code.range(begin, end):
            rounds = Span(code.constant(0), self.count.divided_up(self.threads)).part(phase, self.phases)
            units = Span(*((edge * self.threads).at_most(self.count) for edge in rounds))
            yield from code.range(*units.part(item, items))

    def each_in_turn(self) -> Iterator[tuple[Value, Value]]:
        """For units that go on through all phases: each with the phase."""
        code, (_, _, begin, end, item, items, *_) = self.code, self.code.arguments
        for phase in code.range(begin, end):
            for unit in code.range(*Span(code.constant(0), self.count).part(item, items)):
                yield unit, phase


class Task:
    """A function that emits a task's body, and its chains."""

    def __init__(self, name: str, emit: Callable[[Code, Format], None], format: Format, *needs: Unit) -> None:
        self._name, self._emit, self._format = f"{name}_{format.suffix}", emit, format
        self.unit = Unit(self._name, format.target, self._define, (product_unit(format), moving_unit(format), *needs))

    def _define(self, module: Module) -> None:
        with module.function(TASK._replace(name=self._name)) as code:
            self._emit(code, self._format)

    def chain(
        self, pack: Callable[..., Words], units: int, cycles: float, threads: int, in_turn: bool = False
    ) -> Chain:
        """`pack` lacks only the record's `units`."""
        phases = math.ceil(cycles / threads / LEG_CYCLES) or 1
        rounds = math.ceil(units / threads)
        phases = phases if in_turn else min(phases, rounds)
        items = min(units, threads * min(rounds if in_turn else math.ceil(rounds / phases), _MOST_ITEMS_PER_THREAD))
        arguments = pack(units=Units.pack(count=units, phases=phases, threads=threads))
        return Chain(self.unit.address(self._name), arguments, cycles, phases, items, min(items, threads))


def threads_for(cycles: float, most: int) -> int:
    return int(max(1, min(most, cycles / _THREAD_CYCLES)))


def multiply_add_cycles(format: Format, count: float) -> float:
    return count / format.lanes / 2


def pieces(code: Code, whole: Span, size: Value) -> Iterator[Span]:
    for begin in code.range(*whole, size):
        yield Span(begin, (begin + size).at_most(whole.end))
