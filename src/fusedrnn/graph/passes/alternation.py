"""Gives a model with many weights a second order of its kernels, which every other call takes.

Weights that are read round and round in one order all miss a cache that is a little too small for them. So alternate
calls start with the matmuls that need only the inputs, such as those on the old states, from the last to the first,
and go through every matrix backwards. Each call then begins with what the last one left in the cache. No sum changes.
"""

from fusedrnn.graph.ir import Graph, Matmul, Node, Scan

_FEWEST_WEIGHTS = 100_000  # fewer fit any L2 cache


def early_nodes(graph: Graph) -> list[Node]:
    """Returns the nodes that alternate calls run first, in their order; or none if the calls should not alternate."""
    if sum(node.b.size for node in graph.nodes if isinstance(node, Matmul)) < _FEWEST_WEIGHTS:
        return []
    needs: dict[int, list[Node]] = {node.number: [] for node in graph.inputs}  # for those that follow no matmul
    roots = []
    for node in graph.nodes:
        if all(source in needs for source in graph.sources(node)) and not isinstance(node, Scan):
            own = [*dict.fromkeys(earlier for source in graph.sources(node) for earlier in needs[source]), node]
            if isinstance(node, Matmul):
                roots.append(own)
            else:
                needs[node.number] = own
    return list(dict.fromkeys(node for own in reversed(roots) for node in own))
