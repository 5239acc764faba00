"""Adds a recurrent layer to a graph, from the program of its cell."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from fusedrnn.cells.expressions import Expr
from fusedrnn.cells.program import Program
from fusedrnn.graph.ir import Graph, Ids, Scan
from fusedrnn.graph.linear import matmul, reduce_axes


def recurrent_layer(
    graph: Graph,
    programs: Sequence[Program],
    backwards: Sequence[bool],
    parameters: Mapping[str, Ids],
    x: Ids,
    states: Sequence[Ids],
) -> tuple[Ids, list[Ids]]:
    """Returns the output, (T, D, N, width), and the final states.

    `x` is (T, N, I), and each state is (D, N, width). There is a program and a flag for each direction, and each
    parameter has the directions first. Directions with one program run as a batch, which hides each other's latency.
    """
    if len(set(programs)) > 1:
        outputs, finals = zip(
            *(
                recurrent_layer(
                    graph,
                    [program],
                    [backwards[d]],
                    {k: v[[d]] for k, v in parameters.items()},
                    x,
                    [s[[d]] for s in states],
                )
                for d, program in enumerate(programs)
            ),
            strict=True,
        )
        return np.concatenate(outputs, 1), [np.concatenate(parts) for parts in zip(*finals, strict=True)]

    def in_step_order(sequence: Ids) -> Ids:
        return np.stack([own[::-1] if back else own for own, back in zip(sequence, backwards, strict=True)])

    cell, (steps, batch, width) = _Cell(graph, programs[0], parameters), x.shape
    tokens = in_step_order(np.stack([x] * len(programs))).reshape(len(programs), steps * batch, width)
    from_x = cell.linear(cell.input_linear, tokens)
    from_x = np.moveaxis(from_x.reshape(*from_x.shape[:2], steps, batch, -1), 2, 0)  # (T, gates, D, N, H)
    histories = [new[None] for new in cell.step(from_x[0], states)] if steps == 1 else cell.scan(from_x, states)
    return in_step_order(histories[0].swapaxes(0, 1)).swapaxes(0, 1), [history[-1] for history in histories]


class _Cell:
    def __init__(self, graph: Graph, program: Program, parameters: Mapping[str, Ids]) -> None:
        self._graph, self._program, self._parameters = graph, program, parameters
        self._gates = {declared.kind: declared.gates for declared in program.parameters()}
        self.input_linear = next(n for n, linear in program.linears.items() if program.nodes[linear.operand] == ("x",))

    def _rows(self, kind: str, first: int, count: int) -> Ids:
        whole = self._parameters[kind]
        units = whole.shape[1] // self._gates[kind]
        return whole[:, first * units : (first + count) * units]

    def linear(self, number: int, operand: Ids) -> Ids:
        """From (D, rows, K) to (gates, D, rows, units)."""
        _, name, gates, *_ = self._program.linears[number]
        first = sum(other.gates for n, other in self._program.linears.items() if n < number and other.name == name)
        if f"weight_{name}" in self._parameters:
            result = matmul(self._graph, operand, self._rows(f"weight_{name}", first, gates).swapaxes(1, 2))
        else:  # a layer with `skip_input` adds x to every gate
            result = np.tile(operand, gates)
        if f"bias_{name}" in self._parameters:
            result = self._graph.pointwise(Expr.__add__, result, self._rows(f"bias_{name}", first, gates)[:, None])
        return np.moveaxis(result.reshape(*result.shape[:2], gates, -1), 2, 0)

    def step(self, from_x: Ids, states: Sequence[Ids]) -> list[Ids]:
        graph, values = self._graph, list[Any]()
        for number, node in enumerate(self._program.nodes):
            match node:
                case ("x",):
                    values.append(None)
                case ("state", index):
                    values.append(states[index])
                case ("constant", value):
                    values.append(value)
                case ("vector", name, _, gate, _):
                    values.append(self._rows(name, gate, 1)[:, None])
                case ("linear", operand, *_):
                    values.append(from_x if number == self.input_linear else self.linear(number, values[operand]))
                case ("gate", linear, gate):
                    values.append(values[linear][gate])
                case ("mean", operand) if not np.ndim(values[operand]):
                    values.append(values[operand])
                case ("mean", operand):
                    total, units = reduce_axes(graph, "add", values[operand], [-1]), values[operand].shape[-1]
                    values.append(graph.pointwise(Expr.__truediv__, total, float(units))[..., None].repeat(units, -1))
                case (operation, *operands):
                    values.append(graph.pointwise(partial(Expr, operation), *(values[operand] for operand in operands)))
        results = [graph.constant(v) if isinstance(v := values[n], float) else v for n in self._program.results]
        return [np.broadcast_to(result, state.shape) for result, state in zip(results, states, strict=True)]

    def scan(self, from_x: Ids, states: Sequence[Ids]) -> list[Ids]:
        """Returns each state after every step."""
        graph, steps = self._graph, len(from_x)
        body = Graph(label=graph.label, outer=graph, dtype=graph.dtype)
        step_of_x, old = body.input(from_x.shape[1:], padded=True), [body.input(s.shape, padded=True) for s in states]
        input_name = self._program.linears[self.input_linear].name
        invariants, inside = [], {}
        for kind, ids in self._parameters.items():
            if kind in (f"weight_{input_name}", f"bias_{input_name}"):
                continue
            if graph.is_constant(ids):
                inside[kind] = body.constant(graph.values(ids))
            else:
                invariants.append(ids)
                inside[kind] = body.input(ids.shape, padded=True)
        for new in _Cell(body, self._program, inside).step(step_of_x, old):
            body.output(new, padded=True)
        sizes = [state.size for state in states]
        ids = graph.add(Scan(body, from_x.reshape(steps, -1), list(states), invariants), (steps, sum(sizes)))
        parts = np.split(ids, np.cumsum(sizes[:-1]), axis=1)
        return [part.reshape(steps, *state.shape) for part, state in zip(parts, states, strict=True)]
