"""Turns a reduction into plain pointwise work, which may end in one reduction across each vector's lanes.

Terms are combined in a tree, which also keeps long sums accurate.
"""

from collections.abc import Callable

import numpy as np

from fusedrnn.cells.expressions import Expr, leaf, where_greater
from fusedrnn.graph.ir import ZERO, Graph, Ids, Pointwise, Vectors, leaf_for, substituted
from fusedrnn.graph.linear import IDENTITIES
from fusedrnn.graph.passes.vectorisation import NARROWEST, adopt, vectorise

_MOST_TERMS = 16  # that one kernel combines
_FEW_TERMS = 128  # for so few, a reduction across the lanes is worth avoiding
_MOSTLY = 0.7  # vectors run along an axis if this share of its elements follow one another in memory


def lower_reduction(graph: Graph, node: Pointwise, lanes: int) -> None:
    """Adds any kernels that must come first, and leaves the node itself vectorised."""
    operation = node.reduction
    assert operation
    operands = {name: ids.reshape(node.size, node.terms) for name, ids in node.operands.items()}
    width = _lanes_along_terms(graph, operands, node, lanes)
    expression, terms, shape = node.expression, node.terms, (*node.shape, width)

    def stored(expression: Expr, operands: dict[Expr, Ids], shape: tuple[int, ...]) -> tuple[Expr, Ids]:
        earlier = Pointwise(shape, expression, {name: ids.ravel() for name, ids in operands.items()}, label=node.label)
        ids = graph.add(earlier, shape)
        vectorise(graph, earlier, lanes)
        return leaf("operand"), ids.reshape(node.size, -1)

    while True:
        groups = -(-terms // (width * _MOST_TERMS))
        count = -(-terms // (width * groups))
        padding, identity = groups * count * width - terms, IDENTITIES[operation]
        filler = graph.constant(identity) if expression in operands else ZERO
        operands = {name: np.pad(ids, [(0, 0), (0, padding)], constant_values=filler) for name, ids in operands.items()}
        by_term = {name: ids.reshape(node.size, groups, count, width) for name, ids in operands.items()}
        is_real = (np.arange(terms + padding) < terms).reshape(groups, count, width)
        is_plain, operands, copies = expression in operands, {}, []
        for term in range(count):
            leaves = {name: leaf_for(operands, ids[:, :, term].ravel()) for name, ids in by_term.items()}
            copy = substituted(expression, leaves)
            if not is_plain and not is_real[:, term].all():  # the expression would not turn padding into the identity
                mask = leaf_for(operands, np.tile(graph.constant(is_real[:, term]).ravel(), node.size))
                copy = where_greater(mask, 0, copy, identity)
            copies.append(copy)
        expression = _tree(lambda a, b: Expr(operation, a, b), copies)
        if groups == 1:
            break
        expression, ids = stored(expression, operands, (*shape[:-1], groups, width))
        operands, terms = {expression: ids}, groups * width

    node.expression, node.operands, node.terms = expression, operands, width
    if width == 1:
        node.reduction = None
        vectorise(graph, node, lanes)
    else:
        adopt(graph, node, Vectors(np.arange(node.size * width).reshape(-1, width), np.arange(node.size)))


def _lanes_along_terms(graph: Graph, operands: dict[Expr, Ids], node: Pointwise, lanes: int) -> int:
    """Returns 1 if vectors should run along the results. Otherwise it also sorts the terms into memory order."""
    varying = [ids for ids in operands.values() if not graph.is_constant(ids)]
    if not varying or node.terms < NARROWEST:
        return 1
    first_terms = np.sort(graph.addresses(varying[0][:, 0]))
    if node.size >= lanes and node.terms <= _FEW_TERMS and (np.diff(first_terms) == 1).mean() >= _MOSTLY:
        return 1
    order = graph.addresses(varying[0]).argsort(axis=1, kind="stable")
    gaps = np.diff(graph.addresses(np.take_along_axis(varying[0], order, 1)))
    if (gaps == 1).mean() < _MOSTLY and node.size >= NARROWEST:
        return 1
    operands.update({name: np.take_along_axis(ids, order, 1) for name, ids in operands.items()})
    return min(lanes, 1 << node.terms.bit_length() - 1)


def _tree(combine: Callable[[Expr, Expr], Expr], terms: list[Expr]) -> Expr:
    half = len(terms) // 2
    return combine(_tree(combine, terms[:half]), _tree(combine, terms[half:])) if half else terms[0]
