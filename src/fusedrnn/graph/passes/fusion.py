"""Writes pointwise nodes into those that read them, wherever that repeats no work.

An operand's ids say which of the producer's points it needs, so fusion sees through any movement of data.
"""

from collections import defaultdict

from fusedrnn.cells.expressions import Expr
from fusedrnn.graph.ir import Graph, Ids, Node, Pointwise, leaf_for, substituted

_MOST_OPERANDS, _MOST_OPERATIONS = 64, 300  # of one kernel


def fuse_pointwise(graph: Graph) -> None:
    """Going from the last node to the first, all of a node's readers have their final form when its turn comes."""
    readers, kept = defaultdict[int, dict[Node, None]](dict), []
    for node in reversed(graph.nodes):
        if isinstance(node, Pointwise) and (uses := _uses_to_fuse(graph, node, list(readers[node.number]))):
            for reader, leaves in uses.items():
                _inline(node, reader, leaves)
        else:
            uses = {}
            kept.append(node)
        for source in graph.sources(node):
            readers[source].update(dict.fromkeys(uses or [node]))
    graph.nodes = kept[::-1]


def _uses_to_fuse(graph: Graph, node: Pointwise, readers: list[Node]) -> dict[Pointwise, list[Expr]]:
    """The leaves that read the node, by reader; or none if it must be stored."""
    if node.reduction or node.destination:
        return {}
    uses: dict[Pointwise, list[Expr]] = {}
    for reader in readers:
        if not isinstance(reader, Pointwise):
            return {}
        is_own = {leaf: graph.owners(ids) == node.number for leaf, ids in reader.operands.items()}
        leaves = [leaf for leaf, own in is_own.items() if own.any()]
        if (
            not all(is_own[leaf].all() for leaf in leaves)
            or len(reader.operands) + len(leaves) * len(node.operands) > _MOST_OPERANDS
            or len(reader.operations()) + len(leaves) * len(node.operations()) > _MOST_OPERATIONS
        ):
            return {}
        uses |= {reader: leaves} if leaves else {}
    return uses if sum(len(leaves) * reader.size * reader.terms for reader, leaves in uses.items()) <= node.size else {}


def _inline(node: Pointwise, reader: Pointwise, leaves: list[Expr]) -> None:
    replacements = {}
    for leaf in leaves:
        points: Ids = reader.operands.pop(leaf) - node.first
        own = {inner: leaf_for(reader.operands, ids[points]) for inner, ids in node.operands.items()}
        replacements[leaf] = substituted(node.expression, own)
    reader.expression = substituted(reader.expression, replacements)
    reader.label = "+".join(dict.fromkeys(f"{node.label}+{reader.label}".split("+")))
