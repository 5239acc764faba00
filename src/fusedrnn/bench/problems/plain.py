"""The layers of a convolutional network in plain NumPy, on NCHW arrays. They are only ever used for checking."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fusedrnn.bench.checking import Array

EPSILON = 1e-5
Pair: TypeAlias = tuple[int, ...]  # height, and then width
Step: TypeAlias = tuple[Array, Callable[[Array], list[Array]]]  # the output, and the backward function


def _windows(image: Array, size: Pair, stride: Pair, pad: Pair, fill: float = 0) -> Array:
    """Turns a (C, H, W) image into its (C, out_h, out_w, R, S) windows."""
    padded = np.pad(image, [(0, 0), (pad[0], pad[0]), (pad[1], pad[1])], constant_values=fill)
    return sliding_window_view(padded, size, (1, 2))[:, :: stride[0], :: stride[1]]


def _overlap_add(taps: Array, sides: Pair, stride: Pair, pad: Pair) -> Array:
    """Adds (C, R, S, out_h, out_w) windows back into a (C, H, W) image."""
    channels, *size, out_h, out_w = taps.shape
    padded = np.zeros((channels, sides[0] + 2 * pad[0], sides[1] + 2 * pad[1]))
    for r, s in np.ndindex(*size):
        padded[:, r :: stride[0], s :: stride[1]][:, :out_h, :out_w] += taps[:, r, s]
    return padded[:, pad[0] : pad[0] + sides[0], pad[1] : pad[1] + sides[1]]


def conv_forward(x: Array, w: Array, stride: Pair, pad: Pair) -> Array:
    return np.stack([np.tensordot(w, _windows(i, w.shape[2:], stride, pad), ((1, 2, 3), (0, 3, 4))) for i in x])


def conv_data(dy: Array, w: Array, sides: Pair, stride: Pair, pad: Pair) -> Array:
    return np.stack([_overlap_add(np.tensordot(w, image, (0, 0)), sides, stride, pad) for image in dy])


def conv_weights(dy: Array, x: Array, size: Pair, stride: Pair, pad: Pair) -> Array:
    total = np.zeros((dy.shape[1], x.shape[1], *size))
    for gradient, image in zip(dy, x, strict=True):
        total += np.tensordot(gradient, _windows(image, size, stride, pad), ((1, 2), (1, 2)))
    return total


def conv(x: Array, w: Array, stride: Pair, pad: Pair) -> Step:
    def backward(dy: Array) -> list[Array]:
        return [conv_data(dy, w, x.shape[2:], stride, pad), conv_weights(dy, x, w.shape[2:], stride, pad)]

    return conv_forward(x, w, stride, pad), backward


def linear(x: Array, w: Array) -> Step:
    rows = x.reshape(len(x), -1)
    return rows @ w.T, lambda dy: [(dy @ w).reshape(x.shape), dy.T @ rows]


def batchnorm(x: Array, scale: Array, shift: Array, mean: Array, variance: Array, training: bool) -> Step:
    axes, column = (0, 2, 3), (-1, 1, 1)
    if training:
        mean, variance = x.mean(axes), x.var(axes)
    inverse = (variance.reshape(column) + EPSILON) ** -0.5
    normal = (x - mean.reshape(column)) * inverse

    def backward(dy: Array) -> list[Array]:
        d_scale, d_shift, terms = (dy * normal).sum(axes), dy.sum(axes), x.size / x.shape[1]
        centred = dy - (d_shift.reshape(column) + normal * d_scale.reshape(column)) / terms
        return [centred * (scale.reshape(column) * inverse), d_scale, d_shift]

    return normal * scale.reshape(column) + shift.reshape(column), backward


def pool(x: Array, size: Pair, stride: Pair, pad: Pair, largest: bool, choice: Array | None = None) -> Step:
    """An average counts the padding. A maximum's gradient goes to the first largest of `choice`, or else of x."""
    area = size[0] * size[1]

    def taps(image: Array) -> Array:
        windows = _windows(image, size, stride, pad, -np.inf if largest else 0)
        return np.moveaxis(windows.reshape(*windows.shape[:3], area), 3, 1)

    def back(dy: Array, image: Array) -> Array:
        numbers = np.arange(area)[:, None, None]
        shares = taps(image).argmax(1)[:, None] == numbers if largest else np.full(numbers.shape, 1 / area)
        return _overlap_add((dy[:, None] * shares).reshape(len(dy), *size, *dy.shape[1:]), x.shape[2:], stride, pad)

    y = np.stack([taps(image).max(1) if largest else taps(image).mean(1) for image in x])
    return y, lambda dy: [np.stack(list(map(back, dy, x if choice is None else choice)))]


def relu(x: Array, choice: Array | None = None) -> Step:
    passed = x > 0 if choice is None else choice
    return np.maximum(x, 0), lambda dy: [dy * passed]


def add(x: Array, other: Array) -> Step:
    return x + other, lambda dy: [dy, dy]
