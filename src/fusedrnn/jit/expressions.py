"""Pointwise equations as a graph, which is traced once and then turned into code."""

from __future__ import annotations

from collections.abc import Container, Hashable, Iterable


class Expr:
    """An operation on other expressions, or a leaf, whose `label` says what it stands for."""

    __slots__ = ("label", "operands", "operation")

    def __init__(self, operation: str, *operands: Expr | float, label: Hashable = None) -> None:
        self.operation, self.label = operation, label
        self.operands: tuple[Expr, ...] = tuple(o if isinstance(o, Expr) else constant(o) for o in operands)

    def __add__(self, other: Expr | float) -> Expr:
        return Expr("add", self, other)

    def __sub__(self, other: Expr | float) -> Expr:
        return Expr("subtract", self, other)

    def __rsub__(self, other: float) -> Expr:
        return Expr("subtract", other, self)

    def __mul__(self, other: Expr | float) -> Expr:
        return Expr("multiply", self, other)

    def __truediv__(self, other: Expr | float) -> Expr:
        return Expr("divide", self, other)

    __radd__, __rmul__ = __add__, __mul__


def constant(number: float) -> Expr:
    return Expr("constant", label=float(number))


def leaf(label: Hashable) -> Expr:
    return Expr("leaf", label=label)


def sigmoid(x: Expr) -> Expr:
    return Expr("sigmoid", x)


def tanh(x: Expr) -> Expr:
    return Expr("tanh", x)


def relu(x: Expr) -> Expr:
    return Expr("relu", x)


def softplus(x: Expr) -> Expr:
    return Expr("softplus", x)


def clamp(x: Expr, low: float, high: float) -> Expr:
    """NaN stays NaN."""
    return Expr("clamp", x, low, high)


def where_positive(test: Expr, if_so: Expr | float, if_not: Expr | float) -> Expr:
    """NaN counts as positive."""
    return Expr("where_positive", test, if_so, if_not)


def in_order(results: Iterable[Expr], given: Container[Expr] = ()) -> list[Expr]:
    """Everything that `results` depend on, operands first. What lies behind a `given` node is left out."""
    order: dict[Expr, None] = {}

    def visit(node: Expr) -> None:
        if node not in order:
            for operand in () if node in given else node.operands:
                visit(operand)
            order[node] = None

    for result in results:
        visit(result)
    return list(order)
