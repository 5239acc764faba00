"""Adds matmuls and reductions to a graph."""

import math
import operator
from collections.abc import Callable, Sequence

import numpy as np

from fusedrnn.cells.expressions import Expr
from fusedrnn.graph.functions import folded, identity
from fusedrnn.graph.ir import ZERO, Graph, Ids, Matmul

IDENTITIES = {"add": 0.0, "multiply": 1.0, "maximum": -math.inf, "minimum": math.inf}
_MOST_UNROLLED = 4  # terms; so few are written out as one expression, which can then be fused with its consumer
_MOST_PRODUCTS = 25  # in one expression


def reduce_axes(
    graph: Graph, operation: str, x: Ids, axes: Sequence[int], function: Callable[[Expr], Expr] = identity
) -> Ids:
    """Combines `function` of the numbers along those axes, which the result lacks."""
    x = np.moveaxis(x, axes, range(-len(axes), 0))
    x = x.reshape(*x.shape[: x.ndim - len(axes)], math.prod(x.shape[x.ndim - len(axes) :]))
    if not x.shape[-1]:
        return np.broadcast_to(graph.constant(IDENTITIES[operation]), x.shape[:-1])
    if x.shape[-1] > _MOST_UNROLLED:
        return graph.reduce(operation, function, x)
    return graph.pointwise(lambda *terms: folded(operation, list(map(function, terms))), *np.moveaxis(x, -1, 0))


def dot(graph: Graph, a: Ids, b: Ids, most_unrolled: int = _MOST_UNROLLED) -> Ids:
    """The sums of products along the last axis, of arrays that are broadcast together."""
    if (count := a.shape[-1]) > most_unrolled:
        return graph.reduce("add", operator.mul, a, b)
    if count > _MOST_PRODUCTS:
        halves = [dot(graph, a[..., part], b[..., part], count) for part in np.array_split(np.arange(count), 2)]
        return graph.pointwise(operator.add, *halves)
    operands = (*np.moveaxis(a, -1, 0), *np.moveaxis(b, -1, 0))
    return graph.pointwise(lambda *f: folded("add", list(map(operator.mul, f[:count], f[count:]))), *operands)


def running_sum(graph: Graph, x: Ids) -> Ids:
    """The cumulative sums along the last axis. Each round doubles the number of terms in a sum."""
    for shift in (1 << power for power in range((x.shape[-1] - 1).bit_length())):
        x = np.concatenate([x[..., :shift], graph.pointwise(operator.add, x[..., shift:], x[..., :-shift])], -1)
    return x


def accumulate(graph: Graph, operation: str, x: Ids, targets: Ids, updates: Ids) -> Ids:
    """Combines each update with the element of `x.flat` that is its target. Targets may repeat."""
    order = targets.argsort(axis=None, kind="stable")
    places, counts = np.unique(targets, return_counts=True)
    graph.spend(len(places), width := 1 + counts.max(initial=0))
    terms, result = np.full((len(places), width), graph.constant(IDENTITIES[operation])), x.flatten()
    terms[:, 0], terms[:, 1:][np.arange(width - 1) < counts[:, None]] = result[places], updates.ravel()[order]
    result[places] = reduce_axes(graph, operation, terms, [1])
    return result.reshape(x.shape)


def matmul(graph: Graph, a: Ids, b: Ids, exact: bool = False) -> Ids:
    """This is NumPy's `matmul`. With `exact`, a constant operand is never kept in a lower precision."""
    if a.ndim == 1 or b.ndim == 1:
        c = matmul(graph, a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b, exact)
        return c.squeeze((-2,) * (a.ndim == 1) + (-1,) * (b.ndim == 1))
    if a.shape[-1] != b.shape[-2]:
        raise ValueError(f"matrices of shapes {a.shape} and {b.shape} cannot be multiplied")
    if graph.is_constant(a) and not graph.is_constant(b):  # weights are best along the vectors
        return matmul(graph, b.swapaxes(-1, -2), a.swapaxes(-1, -2), exact).swapaxes(-1, -2)
    batch, (m, k), n = np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2:], b.shape[-1]
    graph.spend(*batch, m, k or n)
    windows = np.broadcast_to(np.arange(a.size).reshape(a.shape), (*batch, m, k))
    if math.prod(b.shape[:-2]) == 1:
        windows, b = windows.reshape(1, math.prod(batch) * m, k), b.reshape(1, k, n)
    else:
        graph.spend(*batch, k, n)
        windows = windows.reshape(math.prod(batch), m, k)
        b = np.broadcast_to(b, (*batch, k, n)).reshape(math.prod(batch), k, n)
    return windowed_matmul(graph, a, windows, b, exact).reshape(*batch, m, n)


def windowed_matmul(graph: Graph, source: Ids, windows: Ids, b: Ids, exact: bool = False) -> Ids:
    """See `Matmul`. A k that adds nothing is left out, such as a filter's tap that only ever meets padding."""
    a = source.ravel()[windows]
    is_zero = ((graph.values(a) == 0) & (graph.owners(a) == 0)).all((0, 1))
    is_finite = (np.isfinite(graph.values(b)) & (graph.owners(b) == 0)).all((0, 2))
    needed = ~(is_zero & is_finite) & (b != ZERO).any((0, 2))
    a, windows, b = a[..., needed], windows[..., needed], b[:, needed]
    (batch, m, k), n = a.shape, b.shape[2]
    if not k * a.size * n:
        return np.broadcast_to(ZERO, (batch, m, n))
    if k <= 2 or (n == 1 and k >= 8 * m):  # register tiles would be mostly overhead, or mostly empty lanes
        return dot(graph, a[:, :, None], b.swapaxes(1, 2)[:, None])
    return graph.add(Matmul(source, windows, b, exact), (batch, m, n))
