"""What an operator's function is given, and the table of those functions.

A function takes a `Context`, the node's inputs in order with None for one that is absent, and its attributes by name.
So an attribute that it does not know is an error. It returns a value, or a list of them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
import onnx

from fusedrnn.backends.protocol import Array
from fusedrnn.cells.expressions import Expr
from fusedrnn.graph.ir import Graph, Ids

FLOAT32, BOOL = np.dtype(np.float32), np.dtype(bool)

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True, eq=False)
class Variable:
    """A tensor whose numbers are known only at run time. Each is kept as a float32, whatever its type is."""

    ids: Ids
    dtype: np.dtype[Any] = FLOAT32

    @property
    def shape(self) -> tuple[int, ...]:
        return self.ids.shape

    @property
    def ndim(self) -> int:
        return self.ids.ndim


Value: TypeAlias = Variable | Array  # an array is a constant

OPERATORS: dict[str, Callable[..., Any]] = {}
_INTEGER_COST = 64  # in elements, since a list of integers is worked on in Python


def operator(*names: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        OPERATORS.update(dict.fromkeys(names, function))
        return function

    return register


class Context(NamedTuple):
    graph: Graph
    node: onnx.NodeProto
    opset: int

    def ids(self, value: Value) -> Ids:
        if value.dtype not in (FLOAT32, BOOL):
            raise ValueError(f"it computes in {value.dtype}, and only float32 is compiled")
        return value.ids if isinstance(value, Variable) else self.graph.constant(value)

    def known(self, value: Value, what: str) -> Array:
        if isinstance(value, Variable):
            raise ValueError(f"its {what} must be constant, and not depend on the model's inputs")
        return value

    def integers(self, value: Value | Sequence[int], what: str) -> list[int]:
        """Reads a list that was an attribute in older opsets, and is an input in newer ones."""
        array = np.asarray(value if isinstance(value, Sequence) else self.known(value, what))
        if array.size and array.dtype.kind not in "iu":
            raise ValueError(f"its {what} must be integers, got {array.dtype}")
        self.graph.spend(array.size, _INTEGER_COST)
        return [int(number) for number in array.ravel()]

    def move(self, function: Callable[..., Any], *values: Value) -> Any:
        """Applies a function that only rearranges arrays: to constants if all are, and otherwise to ids."""
        if len({value.dtype for value in values}) > 1:
            raise ValueError(
                f"its inputs must have one type, got {' and '.join(sorted({str(v.dtype) for v in values}))}"
            )
        is_constant = not any(isinstance(value, Variable) for value in values)
        moved = function(*(values if is_constant else map(self.ids, values)))
        arrays = [np.asarray(array) for array in (moved if isinstance(moved, list) else [moved])]
        results = arrays if is_constant else [Variable(array, values[0].dtype) for array in arrays]
        return results if isinstance(moved, list) else results[0]

    def apply(self, function: Callable[..., Expr], *operands: Value | float, dtype: Any = FLOAT32) -> Variable:
        """Adds a pointwise function of values, which are broadcast together, and of floats."""
        ids = (operand if isinstance(operand, float) else self.ids(operand) for operand in operands)
        return Variable(self.graph.pointwise(function, *ids), dtype)
