"""Each activation, with its slope. At a kink the slope is the one that PyTorch takes."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fusedrnn.backends.protocol import Array


def _sigmoid(x: Array) -> Array:
    result: Array = 1 / (1 + np.exp(-x))
    return result


def inside(x: Array, low: float, high: float) -> Array:
    result: Array = (low <= x) & (x <= high)
    return result


# Each entry is the activation y(x, *parameters), and the gradient of x given y's gradient g.
_ACTIVATIONS: dict[str, tuple[Callable[..., Array], Callable[..., Array]]] = {
    "sigmoid": (_sigmoid, lambda g, x, y: g * y * (1 - y)),
    "tanh": (np.tanh, lambda g, x, y: g * (1 - y * y)),
    "relu": (lambda x: np.maximum(x, 0), lambda g, x, y: np.where(y <= 0, 0, g)),
    "affine": (lambda x, a, b: a * x + b, lambda g, x, y, a, b: a * g),
    "leaky_relu": (lambda x, a: np.where(x <= 0, a * x, x), lambda g, x, y, a: np.where(x <= 0, a * g, g)),
    "thresholded_relu": (lambda x, a: np.where(x <= a, 0, x), lambda g, x, y, a: np.where(x <= a, 0, g)),
    "scaled_tanh": (lambda x, a, b: a * np.tanh(b * x), lambda g, x, y, a, b: g * a * b * (1 - np.tanh(b * x) ** 2)),
    "hard_sigmoid": (lambda x, a, b: (a * x + b).clip(0, 1), lambda g, x, y, a, b: g * a * inside(a * x + b, 0, 1)),
    "elu": (lambda x, a: np.where(x <= 0, a * np.expm1(x), x), lambda g, x, y, a: np.where(x <= 0, g * (y + a), g)),
    "softsign": (lambda x: x.clip(-1e30, 1e30) / (1 + abs(x.clip(-1e30, 1e30))), lambda g, x, y: g / (1 + abs(x)) ** 2),
    "softplus": (lambda x: np.logaddexp(x, 0), lambda g, x, y: g * _sigmoid(x)),
}


def activate(choice: tuple[Any, ...], x: Array, clip: float | None) -> tuple[Array, Callable[[Array], Array]]:
    """The value, and a function that takes its gradient to that of x."""
    name, *parameters = choice
    forward, backward = _ACTIVATIONS[name]
    if clip is None:
        y = forward(x, *parameters)
        return y, lambda g: backward(g, x, y, *parameters)
    y, unclipped = activate(choice, x.clip(-clip, clip), None)
    return y, lambda g: unclipped(g) * inside(x, -clip, clip)
