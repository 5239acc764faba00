"""Puts a scalar copy in front of each operand whose vectors would take too many shuffles, as in a transpose."""

import numpy as np

from fusedrnn.graph.access import MOST_PATTERNS, access, row_numbers
from fusedrnn.graph.ir import Gather, Graph, Pointwise

_CYCLES_PER_STORE = 2


def insert_gathers(graph: Graph) -> None:
    nodes, graph.nodes = graph.nodes, []
    for node in nodes:
        if not isinstance(node, Pointwise) or _gather_operands(graph, node):
            graph.nodes.append(node)


def _gather_operands(graph: Graph, node: Pointwise) -> bool:
    """Returns whether the node is still needed. A gather can do a plain copy's whole job."""
    assert node.vectors
    points = node.vectors.points
    direct = {leaf: access(graph, ids, points) for leaf, ids in node.operands.items() if not graph.is_constant(ids)}
    while direct:
        worst = max(direct, key=lambda leaf: direct[leaf].cycles_by_vectors())
        patterns = row_numbers(np.stack([found.patterns for found in direct.values()], 1))
        is_copy = node.expression is worst and not node.reduction
        cycles = direct[worst].cycles_by_vectors() + is_copy * _CYCLES_PER_STORE * len(points)
        if cycles <= direct[worst].cycles_by_gather() and patterns.max() < MOST_PATTERNS:
            break
        del direct[worst]
        gather = Gather(node.operands[worst], label=node.label)
        if is_copy:
            gather.destination = node.destination
            graph.replace(node, gather)
            return False
        node.operands[worst] = graph.add(gather, gather.source.shape)
        if node.destination:  # its vectors may overlap, and go through the points in order
            graph.set_offsets(gather, np.arange(gather.size), gather.size)
        else:
            offsets = np.empty(gather.size, np.int64)
            offsets[points[points >= 0]] = np.flatnonzero(points >= 0)
            graph.set_offsets(gather, offsets, points.size)
    return True
