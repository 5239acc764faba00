"""Proves that a model may be run in blocks: that one call on many time steps equals a call on each in turn.

A model that looks ahead, or that pads or averages along time, would give other numbers for each way of cutting its
input. To tell, both ways are worked out on *fingerprints*: 64-bit integers that are truly added and multiplied, so that
the order of a sum does not matter, and that every other operation hashes. Unlike a test on floats, this needs no
tolerance, and a saturated gate cannot hide a dependence.
"""

import zlib
from collections.abc import Sequence
from functools import reduce
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from fusedrnn.cells.expressions import Expr, topological_order
from fusedrnn.graph.export.interface import Argument, Blocks, Step
from fusedrnn.graph.ir import Graph, Matmul, Pointwise, Scan

_Prints: TypeAlias = NDArray[np.uint64]

LENGTH = 16  # of the long step, where the exported one takes a single time step
_EXACT = {"add": np.add, "subtract": np.subtract, "multiply": np.multiply}


def blocks_of(long: Step, single: Step, length: int) -> Blocks:
    """The graphs must not have been through the passes. Raises ValueError if they do not agree."""
    for name in (name for name in long.state if long.inputs[name] != single.inputs[name]):
        raise ValueError(f"the shape of the state {name!r} depends on it")
    axes = [_time_axis(*pair, length) for pair in zip(long.arguments, single.arguments, strict=True)]
    generator = np.random.default_rng(0)
    feed = {name: generator.integers(0, 1 << 64, shape, np.uint64) for name, shape in long.inputs.items()}
    expected = dict(zip(long.outputs, _Interpreter(long.graph).run(list(feed.values())), strict=True))

    arguments = list(zip(long.arguments, axes, strict=True))
    cut = {argument.name: axis for argument, axis in arguments if not argument.is_output and axis is not None}
    joined = {argument.name: axis for argument, axis in arguments if argument.is_output and axis is not None}
    interpreter, own = _Interpreter(single.graph), dict(feed)
    for time in range(length):
        own |= {name: feed[name].take(time, axis) for name, axis in cut.items()}
        for name, found in zip(single.outputs, interpreter.run(list(own.values())), strict=True):
            wanted = expected[name].reshape(long.outputs[name])
            wanted = np.asarray(wanted.take(time, joined[name])) if name in joined else wanted
            if (name in joined or time == length - 1) and not np.array_equal(found, wanted.ravel()):
                raise ValueError(f"{name!r} depends on how the input is cut, as when a state is not fed back")
            own |= {target: found for target, source in single.state.items() if source == name}
    return Blocks(long, single, length, axes)


def _time_axis(long: Argument, single: Argument, length: int) -> int | None:
    if long.shape == single.shape:
        return None
    for axis, size in enumerate(single.shape):
        if size == 1 and long.shape == (*single.shape[:axis], length, *single.shape[axis + 1 :]):
            return axis
    raise ValueError(f"{long.name!r} has the shape {single.shape} for 1 time step, and {long.shape} for {length}")


def _hashed(prints: _Prints) -> _Prints:
    """This keeps 0, since the compiler leaves out products with padding."""
    for _ in range(2):
        prints = (prints ^ prints >> np.uint64(32)) * np.uint64(0x9E3779B97F4A7C15)
    return prints ^ prints >> np.uint64(29)


def _of_constants(values: NDArray[np.floating]) -> _Prints:
    return _hashed((np.atleast_1d(values).astype(np.float64) + 0).view(np.uint64))


def _of_operation(name: str, operands: Sequence[_Prints]) -> _Prints:
    if name in _EXACT:
        return np.asarray(_EXACT[name](*operands))
    return reduce(lambda total, term: _hashed(total + term), operands, np.array([zlib.crc32(name.encode())], np.uint64))


class _Interpreter:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._prints = graph, _of_constants(graph.values(np.arange(graph.id_count)))
        self._bodies = {node: _Interpreter(node.body) for node in graph.nodes if isinstance(node, Scan)}

    def run(self, inputs: Sequence[_Prints]) -> list[_Prints]:
        """Returns the outputs, flattened."""
        graph, prints = self._graph, self._prints
        for external, given in zip(graph.inputs, inputs, strict=True):
            prints[external.ids] = given.ravel()
        for node in graph.nodes:
            if isinstance(node, Matmul):
                prints[node.ids] = (prints[node.a] @ prints[node.b]).ravel()
            elif isinstance(node, Scan):
                prints[node.ids] = self._scan(node)
            else:
                assert isinstance(node, Pointwise)
                to = node.destination
                prints[to.output.first + to.offsets if to else node.ids] = self._pointwise(node)
        return [prints[external.ids] for external in graph.outputs]

    def _pointwise(self, node: Pointwise) -> _Prints:
        values: dict[Expr, _Prints] = {leaf: self._prints[ids] for leaf, ids in node.operands.items()}
        for part in topological_order([node.expression]):
            if isinstance(part.label, float):
                values[part] = _of_constants(np.array(part.label, self._graph.dtype))
            elif part not in values:
                values[part] = _of_operation(part.operation, [values[operand] for operand in part.operands])
        terms = np.broadcast_to(values[node.expression], node.size * node.terms).reshape(node.size, -1)
        if node.reduction in (None, "add"):
            return np.asarray(terms.sum(1))
        return np.asarray(_of_operation(f"{node.reduction} of all", [terms]).sum(1))

    def _scan(self, node: Scan) -> _Prints:
        states, invariants = ([self._prints[ids] for ids in each] for each in (node.states, node.invariants))
        history: list[_Prints] = []
        for step in self._prints[node.sequence]:
            history += (states := self._bodies[node].run([step, *states, *invariants]))
        return np.concatenate(history)
