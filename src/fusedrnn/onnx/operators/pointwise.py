"""The operators that work on each element by itself."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import onnx

from fusedrnn.cells.expressions import Expr, constant, where_greater
from fusedrnn.graph import functions
from fusedrnn.graph.functions import absolute, erf, expm1, folded, negative, sigmoid, tanh, where_equal
from fusedrnn.onnx.operators.context import BOOL, FLOAT32, Context, Value, Variable, operator

_LARGEST = float(np.finfo(FLOAT32).max)
_SELU_ALPHA, _SELU_GAMMA = 1.6732632423543772, 1.0507009873554805


def _elu(x: Expr, alpha: float = 1.0) -> Expr:
    return where_greater(x, 0, x, alpha * expm1(Expr("minimum", x, 0)))


def _hard_sigmoid(x: Expr, alpha: float = 0.2, beta: float = 0.5) -> Expr:
    return Expr("clamp", alpha * x + beta, 0, 1)


def _gelu(x: Expr, approximate: str = "none") -> Expr:
    if approximate == "tanh":  # (1 + tanh(u)) / 2 is sigmoid(2 u)
        return x * sigmoid(x * (x * x * 0.044715 + 1) * math.sqrt(8 / math.pi))
    if approximate != "none":
        raise ValueError(f"its approximation {approximate!r} is not known")
    return x * (erf(x * math.sqrt(0.5)) * 0.5 + 0.5)


def _is_infinite(x: Expr, detect_negative: int = 1, detect_positive: int = 1) -> Expr:
    return where_equal(absolute(x), math.inf, where_greater(x, 0, detect_positive, detect_negative), 0)


# Each takes the expressions of its inputs, and then its attributes.
_ARITHMETIC: dict[str, Callable[..., Expr]] = {
    **{
        name: partial(Expr, name.lower())
        for name in ("Add", "Exp", "Log", "Relu", "Sigmoid", "Softplus", "Sqrt", "Tanh")
    },
    "Sub": Expr.__sub__,
    "Mul": Expr.__mul__,
    "Div": Expr.__truediv__,
    "Sum": lambda *terms: folded("add", terms),
    "Mean": lambda *terms: folded("add", terms) / len(terms),
    "Max": lambda *terms: folded("maximum", terms),
    "Min": lambda *terms: folded("minimum", terms),
    "Abs": absolute,
    "Neg": negative,
    "Reciprocal": lambda x: constant(1) / x,
    "Sign": lambda x: where_greater(x, 0, 1, where_greater(constant(0), x, -1, x)),
    "Round": functions.nearest_integer,
    "Floor": functions.floor,
    "Ceil": lambda x: negative(functions.floor(negative(x))),
    "Sin": functions.sin,
    "Cos": partial(functions.sin, phase=0.5),
    "Atan": functions.atan,
    "Erf": erf,
    "Gelu": _gelu,
    "Elu": _elu,
    "Celu": lambda x, alpha=1.0: where_greater(x, 0, x, alpha * _elu(x / alpha)),
    "Selu": lambda x, alpha=_SELU_ALPHA, gamma=_SELU_GAMMA: gamma * _elu(x, alpha),
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": lambda x: x * _hard_sigmoid(x, 1 / 6),
    "LeakyRelu": lambda x, alpha=0.01: where_greater(x, 0, x, alpha * x),
    "PRelu": lambda x, slope: where_greater(x, 0, x, slope * x),
    "ThresholdedRelu": lambda x, alpha=1.0: where_greater(x, alpha, x, 0),
    "Softsign": lambda x: x / (1 + absolute(x)),
    "Mish": lambda x: x * tanh(Expr("softplus", x)),
    "Swish": lambda x, alpha=1.0: x * sigmoid(alpha * x),
}
_LOGIC: dict[str, Callable[..., Expr]] = {
    "Greater": lambda a, b: where_greater(a, b, 1, 0),
    "Less": lambda a, b: where_greater(b, a, 1, 0),
    "GreaterOrEqual": lambda a, b: Expr("where_at_least", a, b, 1, 0),
    "LessOrEqual": lambda a, b: Expr("where_at_least", b, a, 1, 0),
    "Equal": lambda a, b: where_equal(a, b, 1, 0),
    "IsNaN": lambda x: Expr("where_at_least", x, x, 0, 1),
    "IsInf": _is_infinite,
    "Not": lambda x: 1 - x,
    "And": Expr.__mul__,
    "Or": partial(Expr, "maximum"),
    "Xor": lambda a, b: absolute(a - b),
}


@operator(*_ARITHMETIC, *_LOGIC)
def pointwise(context: Context, *inputs: Value, **attributes: Any) -> Variable:
    name = context.node.op_type
    if name in ("IsInf", "IsNaN"):  # PyTorch's exporter casts their input to float64
        inputs = tuple(Variable(x.ids) if isinstance(x, Variable) else x for x in inputs)
    function = partial(_LOGIC.get(name) or _ARITHMETIC[name], **attributes)
    return context.apply(function, *inputs, dtype=BOOL if name in _LOGIC else FLOAT32)


@operator("Pow")
def power(context: Context, x: Value, y: Value) -> Variable:
    if isinstance(y, Variable):
        return context.apply(functions.power, x, y)
    if y.size == 1:  # it is compiled in, so that a square is one multiplication
        x = context.move(lambda a: np.broadcast_to(a, np.broadcast_shapes(a.shape, y.shape)), x)
        return context.apply(functions.power, x, float(y.item()))
    return context.apply(functions.power, x, y.astype(FLOAT32))


@operator("Clip")
def clip(context: Context, x: Value, min: Value | float | None = None, max: Value | float | None = None) -> Variable:
    low, high = -_LARGEST if min is None else min, _LARGEST if max is None else max
    return context.apply(partial(Expr, "clamp"), x, low, high)


@operator("Where")
def where(context: Context, condition: Value, if_so: Value, if_not: Value) -> Any:
    if isinstance(condition, Variable):
        return context.apply(
            lambda test, a, b: where_greater(test, 0, a, b), condition, if_so, if_not, dtype=if_so.dtype
        )
    context.graph.spend(*np.broadcast_shapes(condition.shape, if_so.shape, if_not.shape))
    return context.move(partial(np.where, condition), if_so, if_not)


@operator("Cast", "CastLike")
def cast(
    context: Context, x: Value, like: Value | None = None, to: int = 0, saturate: int = 1, round_mode: str = "up"
) -> Variable:
    dtype = onnx.helper.tensor_dtype_to_np_dtype(to) if like is None else like.dtype
    if dtype not in (FLOAT32, BOOL, np.float64):  # these hold every value exactly
        raise ValueError(f"it casts to {dtype}, and only float32 is compiled")
    if dtype == BOOL and x.dtype != BOOL:
        return context.apply(lambda value: where_equal(value, 0, 0, 1), x, dtype=BOOL)
    return Variable(context.ids(x), dtype)
