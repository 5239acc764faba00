"""Removes the nodes on which no output depends."""

from fusedrnn.graph.ir import Graph


def remove_dead_nodes(graph: Graph) -> None:
    needed, kept = set[int](), []
    for node in reversed(graph.nodes):
        if node.number in needed or getattr(node, "destination", None):
            needed.update(graph.sources(node))
            kept.append(node)
    graph.nodes = kept[::-1]
