"""Runs one step of a cell's program in PyTorch's elementary operators."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from fusedrnn.cells.program import Program
from fusedrnn.cells.registry import OPERATIONS
from fusedrnn.cells.staging import RECURRENT


class Interpreter:
    """It serves one direction of one layer. `parameters` are by kind, and `recurrent_mask` is recurrent dropout's."""

    def __init__(self, program: Program, parameters: Mapping[str, Tensor], recurrent_mask: Tensor | None) -> None:
        self._program, self._recurrent_mask = program, recurrent_mask
        self._fixed: dict[int, Any] = {}  # the constants and parameters of nodes, by node number
        declared = {parameter.kind: parameter.gates for parameter in program.parameters()}
        like, gates_used = next(iter(parameters.values())), dict[str, int]()

        def rows(kind: str, first: int, count: int) -> Tensor:
            whole = parameters[kind]
            units = whole.shape[0] // declared[kind]
            return whole if count == declared[kind] else whole.narrow(0, first * units, count * units)

        for number, node in enumerate(program.nodes):
            match node:
                case ("constant", value):
                    self._fixed[number] = torch.full((), value, dtype=torch.float64, device="cpu").to(like)
                case ("vector", name, _, gate, _):
                    self._fixed[number] = rows(name, gate, 1)
                case ("linear", operand, name, gates, biased, _):
                    first = gates_used.get(name, 0)
                    gates_used[name] = first + gates
                    bias = rows(f"bias_{name}", first, gates) if biased and f"bias_{name}" in parameters else None
                    self._fixed[number] = (rows(f"weight_{name}", first, gates), bias)
                    if program.nodes[operand] == ("x",):
                        self._input_matmul = number

    def input_matmul(self, x: Tensor) -> Tensor:
        """Multiplies all steps of x by the input weights at once."""
        return linear(x, *self._fixed[self._input_matmul])

    def step(self, from_x: Tensor, states: Sequence[Tensor], running: Tensor | None) -> list[Tensor]:
        """Rows that are not `running` get arbitrary values, but pass on no gradient, even if the cell gives NaN."""

        def guarded(value: Tensor) -> Tensor:
            return value if running is None else torch.where(running, value, 0)

        values: list[Any] = []
        for number, node in enumerate(self._program.nodes):
            value: Any
            match node:
                case ("x",):
                    value = None
                case ("state", index):
                    value = guarded(states[index])
                case ("constant", _):
                    value = self._fixed[number]
                case ("vector", *_):
                    value = guarded(self._fixed[number])
                case ("linear", _, _, gates, *_) if number == self._input_matmul:
                    value = guarded(from_x).chunk(gates, -1)
                case ("linear", operand, name, gates, *_):
                    factor = guarded(values[operand])
                    if name == RECURRENT and self._recurrent_mask is not None:
                        factor = factor * self._recurrent_mask
                    weight, bias = self._fixed[number]
                    factor = factor.expand(*factor.shape[:-1], weight.shape[1])  # a mean has one column
                    value = guarded(linear(factor, weight, bias)).chunk(gates, -1)
                case ("gate", matmul, gate):
                    value = values[matmul][gate]
                case (operation, *operands):
                    value = OPERATIONS[operation].in_torch(torch, *(values[operand] for operand in operands))
            values.append(value)
        return [values[result].expand_as(state) for result, state in zip(self._program.results, states, strict=True)]
