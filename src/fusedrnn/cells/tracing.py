"""Runs a cell's equations on symbols, and cuts them into stages: a matrix product, then pointwise work."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from fusedrnn.jit.expressions import Expr, in_order, leaf


class Product:
    """`operand @ weight.T + bias`, for some of the gates of the parameters `weight_<name>` and `bias_<name>`."""

    def __init__(self, operand: Expr, name: str, gates: range, projection: bool) -> None:
        self.operand, self.name, self.gates, self.projection = operand, name, gates, projection
        self.results = tuple(leaf(self) for _ in gates)


def linear(operand: Expr, name: str, gates: range = range(1), projection: bool = False) -> tuple[Expr, ...]:
    """One result for each gate, of the hidden width. A projection has the output's width, and no bias."""
    return Product(operand, name, gates, projection).results


class _Vector(NamedTuple):
    name: str


def vector(name: str) -> Expr:
    """The parameter `name`, which has a value for each hidden unit."""
    return leaf(_Vector(name))


class Stage(NamedTuple):
    product: Product
    new_states: dict[int, Expr]  # those that this stage completes, by index
    carried: tuple[Expr, ...]  # what later stages need from this one


@dataclass(frozen=True, eq=False)
class Cell:
    name: str
    states: tuple[Expr, ...]
    input_product: Product  # needs no state, so it runs ahead of the recurrence
    stages: tuple[Stage, ...]
    vectors: dict[Expr, str]  # with their parameters' names

    @property
    def products(self) -> list[Product]:
        return [self.input_product, *(stage.product for stage in self.stages)]

    @property
    def carried(self) -> list[Expr]:
        return [node for stage in self.stages for node in stage.carried]

    def stage_of_state(self, index: int) -> int:
        return next(number for number, stage in enumerate(self.stages) if index in stage.new_states)


def trace(name: str, equations: Callable[..., tuple[Expr, ...]], **options: Any) -> Cell:
    """Compiled code is found by the name, so it must spell out the options."""
    x = leaf("x")
    states = tuple(leaf(("state", index)) for index in range(equations.__code__.co_argcount - 1))
    new_states = equations(x, *states, **options)
    input_product, *products = _products(new_states, x)

    # A node belongs to the first stage that has everything it needs. Stage -1 is what a step starts with.
    nodes = in_order([*(product.operand for product in products), *new_states])
    stage_of = {result: number for number, product in enumerate(products) for result in product.results}
    for node in nodes:
        stage_of.setdefault(node, max((stage_of[operand] for operand in node.operands), default=-1))

    crossing = {operand for node in nodes for operand in node.operands if stage_of[operand] < stage_of[node]}
    crossing.update(product.operand for product in products)
    stages = (
        Stage(
            product,
            {index: node for index, node in enumerate(new_states) if stage_of[node] == number},
            tuple(node for node in nodes if node in crossing and stage_of[node] == number),
        )
        for number, product in enumerate(products)
    )
    vectors = {node: node.label.name for node in nodes if isinstance(node.label, _Vector)}
    return Cell(name, states, input_product, tuple(stages), vectors)


def _products(results: tuple[Expr, ...], x: Expr) -> list[Product]:
    """The input's product, and then each after those that it depends on."""
    found: dict[Product, None] = {}
    for node in in_order(results):
        if isinstance(node.label, Product) and node.label not in found:
            found.update(dict.fromkeys([*_products((node.label.operand,), x), node.label]))
    return sorted(found, key=lambda product: product.operand is not x)
