"""Plans the training steps of a caller's own loop, and the weights' gradients for many of them at once.

Every matrix is C-contiguous. `parameters` and `gradients` list the input and recurrent weights, and then their biases.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import zip_longest

from fusedrnn.cells.derivative import derive
from fusedrnn.cells.staging import Cell
from fusedrnn.jit.library import FunctionRef
from fusedrnn.jit.records import Address, Buffer, Data
from fusedrnn.kernels.matmul.gemm_plan import GemmCall, gemm_regions
from fusedrnn.kernels.parallel.costs import Machine
from fusedrnn.kernels.parallel.parallel_for import parallel_for, threads_for
from fusedrnn.kernels.parallel.plan import SCRATCH, Plan, Task
from fusedrnn.kernels.primitives.panels import Format, odd_cache_lines
from fusedrnn.kernels.rnn.loop_step import (
    BackwardStep,
    ForwardStep,
    Rows,
    backward_step_function,
    forward_step_function,
    term_blocks,
)
from fusedrnn.runtime.memory import Arena

_CYCLES_PER_GATE = 20  # of one vector

_Matrix = tuple[Address, int, int]  # with the bytes between its rows, and between its columns
_Gemm = tuple[tuple[int, int, int], _Matrix, _Matrix, _Matrix, bool]  # rows, columns and K; A, B and C; and `add`


class LoopStepPlanner:
    def __init__(self, cell: Cell, format: Format, width: int, units: int, has_bias: bool, machine: Machine) -> None:
        self._cell, self._format, self._machine, self._has_bias = cell, format, machine, has_bias
        self._widths, self._units, self._size = (width, units), units, format.scalar.size
        self._gates, self._states = len(cell.input_matmul.gates) * units, range(len(cell.states))
        self.tape_width = width + len(derive(cell).saved) * units
        term_width = width + len(term_blocks(cell)) * units
        self.term_row_bytes = odd_cache_lines(term_width * self._size)
        self._deltas = (term_width - self._gates, width + units)  # their first columns among the terms, by matmul

    def forward(self, batch: int, has_state: bool) -> Plan:
        """It reads `x`, `old` and `parameters`, and writes `new`, `tape`, and `y` unless that is null."""
        scratch, size, gates = Buffer(SCRATCH), self._size, self._gates
        operands = [Address("x"), Address("old", 0)][: 1 + has_state]
        products = [scratch.allocate(batch * gates * size) for _ in operands]
        gemms = [
            (
                (batch, gates, k),
                self._dense(a, k),
                (Address("parameters", n), size, k * size),
                self._dense(c, gates),
                False,
            )
            for n, (a, c, k) in enumerate(zip(operands, products, self._widths, strict=False))
        ]
        arguments = partial(
            ForwardStep.of,
            x=self._rows(Address("x"), self._widths[0]),
            y=self._rows(Address("y"), self._units),
            products=[self._rows(address, gates) for address in [*products, None][:2]],
            biases=[self._rows(Address("parameters", n) if self._has_bias else None, 0) for n in (2, 3)],
            old=self._state_rows("old", has_state),
            new=self._state_rows("new"),
        )
        return self._plan(gemms, scratch, after=self._equations(forward_step_function, arguments, batch))

    def backward(self, batch: int, wants_x: bool, wants_state: bool) -> Plan:
        """It reads `tape`, `parameters`, and `dy` and `dnew`, which may be null. It writes `terms`, `dx` and `dold`."""
        results = [(Address("dx"), False), (Address("dold", 0), derive(self._cell).stages[0].accumulates)]
        gemms = [
            (
                (batch, k, self._gates),
                self._terms(first),
                self._dense(Address("parameters", n), k),
                self._dense(c, k),
                add,
            )
            for n, (first, k, (c, add)) in enumerate(zip(self._deltas, self._widths, results, strict=True))
            if (wants_x, wants_state)[n]
        ]
        arguments = partial(
            BackwardStep.of,
            dy=self._rows(Address("dy"), self._units),
            terms=self._rows(Address("terms"), self.term_row_bytes // self._size),
            dnew=self._state_rows("dnew"),
            dold=self._state_rows("dold", wants_state),
        )
        return self._plan(gemms, Buffer(SCRATCH), before=self._equations(backward_step_function, arguments, batch))

    def weights(self, tokens: int, wanted: Sequence[bool], add: bool) -> Plan:
        """It reads that many rows of `terms`, and as many `ones`, and writes or adds to the wanted `gradients`."""
        gemms: list[_Gemm] = []
        for n in (n for n, is_wanted in enumerate(wanted) if is_wanted):
            deltas, result, k = self._terms(self._deltas[n % 2]), Address("gradients", n), self._widths[n % 2]
            if n < 2:
                transposed, operand = (deltas[0], deltas[2], deltas[1]), self._terms(n * self._widths[0])
                gemms.append(((self._gates, k, tokens), transposed, operand, self._dense(result, k), add))
            else:
                ones, row = self._dense(Address("ones"), tokens), self._dense(result, self._gates)
                gemms.append(((1, self._gates, tokens), ones, deltas, row, add))
        return self._plan(gemms, Buffer(SCRATCH))

    def _dense(self, address: Address, width: int) -> _Matrix:
        return address, width * self._size, self._size

    def _terms(self, first_column: int) -> _Matrix:
        return Address("terms").plus(first_column * self._size), self.term_row_bytes, self._size

    def _rows(self, address: Address | None, width: int) -> Data:
        return Rows.of(is_planned=address is not None, base=address, stride=width * self._size)

    def _state_rows(self, name: str, is_given: bool = True) -> list[Data]:
        return [self._rows(Address(name, index) if is_given else None, self._units) for index in self._states]

    def _equations(
        self, function: Callable[[Cell, Format], FunctionRef], arguments: Callable[..., Data], batch: int
    ) -> list[Task]:
        cycles, tape = batch * self._format.panels(self._gates) * _CYCLES_PER_GATE, Address("tape")
        arguments = partial(arguments, width=self._widths[0], units=self._units, tape=self._rows(tape, self.tape_width))
        threads = threads_for(cycles, self._machine.threads)
        return [parallel_for(function(self._cell, self._format), arguments, batch, cycles, threads)]

    def _plan(
        self, gemms: Sequence[_Gemm], scratch: Buffer, before: Sequence[Task] = (), after: Sequence[Task] = ()
    ) -> Plan:
        """The GEMMs do not depend on one another, so they share their parallel regions."""
        workspace, each = Arena(), []
        for sizes, a, b, c, add in gemms:
            workspace.rewind(0)
            call, addresses = GemmCall(*sizes, (a[1:], b[1:], c[1:]), add), (a[0], b[0], c[0])
            each.append(gemm_regions(self._format, call, self._machine, addresses, scratch, workspace))
        shared = ([task for region in regions for task in region] for regions in zip_longest(*each, fillvalue=()))
        regions = [region for region in (before, *shared, after) if region]
        threads = max(task.partitions for region in regions for task in region)
        return Plan(regions, threads, scratch.size, workspace.size)
