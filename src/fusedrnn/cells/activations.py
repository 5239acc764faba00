"""The activations that ONNX names, written in the few operations that kernels know."""

from collections.abc import Callable
from typing import Any, TypeAlias

from fusedrnn.cells.operations import clamp, relu, sigmoid, softplus, tanh, where_positive
from fusedrnn.cells.symbols import Symbol

Activation: TypeAlias = Callable[[Any], Any]


def _elu(x: Symbol, alpha: float) -> Any:
    half = tanh(x * 0.5)  # e^x - 1 = 2 t / (1 - t), with no cancellation near 0
    negative = where_positive(x, 0, half)
    return where_positive(x, x, 2 * alpha * negative / (1 - negative))


def _softsign(x: Symbol) -> Any:
    finite = clamp(x, -1e30, 1e30)
    return finite / (1 + where_positive(finite, finite, 0 - finite))


ACTIVATIONS: dict[str, Callable[..., Any]] = {
    "sigmoid": sigmoid,
    "tanh": tanh,
    "relu": relu,
    "affine": lambda x, alpha, beta: alpha * x + beta,
    "leaky_relu": lambda x, alpha: where_positive(x, x, alpha * x),
    "thresholded_relu": lambda x, alpha: where_positive(x - alpha, x, 0),
    "scaled_tanh": lambda x, alpha, beta: alpha * tanh(beta * x),
    "hard_sigmoid": lambda x, alpha, beta: clamp(alpha * x + beta, 0, 1),
    "elu": _elu,
    "softsign": _softsign,
    "softplus": softplus,
}
