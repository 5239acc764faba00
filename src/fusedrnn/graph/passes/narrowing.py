"""Rounds large matrices of weights to a lower precision."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fusedrnn.cells.expressions import leaf
from fusedrnn.graph.ir import Graph, Matmul, Pointwise

# From an (N, K) matrix of weights to that matrix in a lower precision, or to None if it should stay as it is.
Narrowing: TypeAlias = Callable[[NDArray[np.float32]], Any]


def narrow_weights(graph: Graph, narrowing: Narrowing | None) -> None:
    """A batch of matrices, such as those of a layer's two directions, becomes a matmul for each."""
    nodes, graph.nodes = graph.nodes, []
    for node in nodes:
        if not (narrowing and isinstance(node, Matmul) and not node.exact and graph.is_constant(node.b)):
            graph.nodes.append(node)
            continue
        stored = [narrowing(np.ascontiguousarray(graph.values(b).T)) for b in node.b]
        if len(stored) == 1 or all(own is None for own in stored):
            node.stored = stored[0]
            graph.nodes.append(node)
            continue
        shape, operand = (node.windows.shape[1], node.b.shape[2]), leaf("operand")
        parts = [
            graph.add(Matmul(node.source, windows[None], b[None], node.exact, own, label=node.label), shape)
            for windows, b, own in zip(node.windows, node.b, stored, strict=True)
        ]
        graph.replace(node, Pointwise((len(parts), *shape), operand, {operand: np.ravel(parts)}))
