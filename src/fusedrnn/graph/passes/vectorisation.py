"""Chooses the order in which a pointwise kernel takes its points. Its results lie in memory in that order."""

from collections.abc import Iterator

import numpy as np

from fusedrnn.cells.expressions import leaf
from fusedrnn.cells.registry import Cost, cost_of
from fusedrnn.graph.access import access, gather_cycles
from fusedrnn.graph.ir import Graph, Ids, Pointwise, Vectors

NARROWEST = 4  # lanes
_CYCLES = {Cost.TRIVIAL: 0.5, Cost.CHEAP: 1.5, Cost.STORED: 4, Cost.TRANSCENDENTAL: 14}
_MOST_SAMPLED = 256  # vectors whose cost is worked out


def lanes_for(count: int, most: int) -> int:
    """The narrowest vector that holds that many. Narrow ones divide sooner, and take less memory."""
    return min(most, max(NARROWEST, 1 << (count - 1).bit_length()))


def by_rows(points: Ids, lanes: int) -> Vectors:
    """Each row along the last axis starts a new vector."""
    rows = points.reshape(-1, points.shape[-1])
    rows = np.pad(rows, [(0, 0), (0, -rows.shape[1] % lanes)], constant_values=-1).reshape(-1, lanes)
    return Vectors(rows, np.arange(len(rows)) * lanes)


def adopt(graph: Graph, node: Pointwise, vectors: Vectors) -> None:
    node.vectors, (points, stores) = vectors, vectors
    if not node.destination and not node.reduction:
        offsets = np.empty(node.size, np.int64)
        offsets[points[points >= 0]] = (stores[:, None] + np.arange(points.shape[1]))[points >= 0]
        graph.set_offsets(node, offsets, points.size)


def vectorise(graph: Graph, node: Pointwise, lanes: int, strided: bool = False) -> None:
    """Takes the cheapest order. With `strided`, the result's offsets must be linear in its indices."""
    orders = list(_into_output(graph, node, lanes) if node.destination else _along_axes(node, lanes))
    if not (node.destination or strided):
        orders = [*_following_operands(graph, node, lanes), *orders]
    adopt(graph, node, best := _cheapest(graph, node, orders))
    if node.destination and len(node.operands) > 2 and (free := list(_following_operands(graph, node, lanes))):
        # If the output's order suits none of the operands, it is cheaper to reorder only the results.
        order = _cheapest(graph, node, free)
        if _cycles(graph, node, order) + gather_cycles(node.size) < _cycles(graph, node, best):
            ids = graph.add(earlier := Pointwise(node.shape, node.expression, node.operands), node.shape)
            adopt(graph, earlier, order)
            node.expression = leaf("operand")
            node.operands = {node.expression: ids.ravel()}
            vectorise(graph, node, lanes)


def _cheapest(graph: Graph, node: Pointwise, orders: list[Vectors]) -> Vectors:
    distinct = list({(order.points.shape, order.points.tobytes()): order for order in orders}.values())
    return min(distinct, key=lambda order: _cycles(graph, node, order)) if distinct[1:] else distinct[0]


def _cycles(graph: Graph, node: Pointwise, vectors: Vectors) -> float:
    sample = vectors.points[:_MOST_SAMPLED]
    cycles = len(sample) * (1 + sum(_CYCLES[cost_of(operation)] for operation in node.operations()))
    for ids in node.operands.values():
        cycles += 0.5 * len(sample) if graph.is_constant(ids) else access(graph, ids, sample).cycles()
    return cycles * len(vectors.points) / len(sample)


def _along_axes(node: Pointwise, lanes: int) -> Iterator[Vectors]:
    points = np.arange(node.size).reshape([size for size in node.shape if size > 1] or 1)
    for axis in reversed(range(points.ndim)):
        moved = np.moveaxis(points, axis, -1)
        yield by_rows(moved, lanes_for(moved.shape[-1], lanes))
        yield by_rows(moved.ravel(), lanes_for(node.size, lanes))


def _following_operands(graph: Graph, node: Pointwise, lanes: int) -> Iterator[Vectors]:
    """Orders in which one operand is read straight through, whatever the node's own axes are."""
    for ids in [ids for ids in node.operands.values() if graph.owners(ids).all()][:3]:
        order = (addresses := graph.addresses(ids)).argsort(kind="stable")
        if (gaps := np.diff(addresses[order])).all():
            points = _cut_into_vectors(order, gaps != 1, lanes)
            yield Vectors(points, np.arange(len(points)) * points.shape[1])


def _into_output(graph: Graph, node: Pointwise, lanes: int) -> Iterator[Vectors]:
    """Vectors must follow the output. They may also start afresh wherever an operand jumps."""
    assert node.destination
    offsets, order = node.destination.offsets, np.arange(node.size)
    jumps = [np.diff(graph.addresses(ids)) != 1 for ids in node.operands.values() if graph.owners(ids).all()]
    for breaks in [False, *jumps[:3]]:
        points = _cut_into_vectors(order, breaks | (np.diff(offsets) != 1), lanes)
        # A run's last vector overlaps the one before it, which is cheaper than storing only some of its lanes.
        width, counts = points.shape[1], (points >= 0).sum(1)
        ends_run = np.r_[False, (counts[:-1] == width) & (counts[1:] < width)]
        ends_run[1:] &= ~(breaks | (np.diff(offsets) != 1))[points[1:, 0] - 1]
        points[ends_run] = (points[ends_run, 0] + counts[ends_run] - width)[:, None] + np.arange(width)
        yield Vectors(points, offsets[points[:, 0]])


def _cut_into_vectors(order: Ids, breaks: Ids, lanes: int) -> Ids:
    """`breaks` says of each point but the first whether it must start a new vector."""
    starts = np.flatnonzero(np.r_[True, breaks])
    lengths = np.diff(starts, append=len(order))
    lanes = lanes_for(int(lengths.max()), lanes)
    slots = -(-lengths // lanes) * lanes
    points = np.full(slots.sum(), -1)
    points[np.arange(len(order)) + (slots.cumsum() - slots - starts).repeat(lengths)] = order
    return points.reshape(-1, lanes)
