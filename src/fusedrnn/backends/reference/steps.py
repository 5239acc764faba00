"""One step of each cell, with its backward step written out by hand below it."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from fusedrnn.backends.protocol import Array

Weights = Mapping[str, Array]  # one direction of one layer, by kind
States = tuple[Array, ...]


class Term(NamedTuple):
    """One step's share of a product's parameter gradients: `delta.T @ operand`, and the sum of `delta`."""

    name: str  # "ih", "hh" or "hr"
    first_row: int
    operand: Array
    delta: Array


# From the new states' gradients to those of x and of the old states
Backward = Callable[..., tuple[Array, States, list[Term]]]
Step = tuple[States, Backward]


def _sigmoid(x: Array) -> Array:
    result: Array = 1 / (1 + np.exp(-x))
    return result


def _linear(x: Array, w: Weights, name: str, rows: slice = slice(None)) -> Array:
    result: Array = x @ w[f"weight_{name}"][rows].T
    if f"bias_{name}" in w:
        result += w[f"bias_{name}"][rows]
    return result


def _gates(values: Array, count: int) -> Array:
    return values.reshape(len(values), count, -1).swapaxes(0, 1)


def _gru(w: Weights, x: Array, h: Array) -> Step:
    x_r, x_z, x_n = _gates(_linear(x, w, "ih"), 3)
    h_r, h_z, h_n = _gates(_linear(h, w, "hh"), 3)
    r, z = _sigmoid(x_r + h_r), _sigmoid(x_z + h_z)
    n = np.tanh(x_n + r * h_n)

    def backward(dh: Array) -> tuple[Array, States, list[Term]]:
        dn = dh * (1 - z) * (1 - n * n)
        dz = dh * (h - n) * z * (1 - z)
        dr = dn * h_n * r * (1 - r)
        from_x, from_h = np.hstack([dr, dz, dn]), np.hstack([dr, dz, dn * r])
        terms = [Term("ih", 0, x, from_x), Term("hh", 0, h, from_h)]
        return from_x @ w["weight_ih"], (dh * z + from_h @ w["weight_hh"],), terms

    return ((1 - z) * n + z * h,), backward


def _gru_reset_before(w: Weights, x: Array, h: Array) -> Step:
    upper, lower = slice(2 * h.shape[1]), slice(2 * h.shape[1], None)
    x_r, x_z, x_n = _gates(_linear(x, w, "ih"), 3)
    h_r, h_z = _gates(_linear(h, w, "hh", upper), 2)
    r, z = _sigmoid(x_r + h_r), _sigmoid(x_z + h_z)
    n = np.tanh(x_n + _linear(r * h, w, "hh", lower))

    def backward(dh: Array) -> tuple[Array, States, list[Term]]:
        dn = dh * (1 - z) * (1 - n * n)
        dz = dh * (h - n) * z * (1 - z)
        d_reset = dn @ w["weight_hh"][lower]
        from_x = np.hstack([d_reset * h * r * (1 - r), dz, dn])
        terms = [Term("ih", 0, x, from_x), Term("hh", 0, h, from_x[:, upper]), Term("hh", lower.start, r * h, dn)]
        return from_x @ w["weight_ih"], (dh * z + d_reset * r + from_x[:, upper] @ w["weight_hh"][upper],), terms

    return ((1 - z) * n + z * h,), backward


def _lstm(w: Weights, x: Array, h: Array, c: Array) -> Step:
    i, f, g, o = _gates(_linear(x, w, "ih") + _linear(h, w, "hh"), 4)
    i, f, g, o = _sigmoid(i), _sigmoid(f), np.tanh(g), _sigmoid(o)
    new_c = f * c + i * g
    squashed = np.tanh(new_c)
    wide = o * squashed

    def backward(dh: Array, dc: Array) -> tuple[Array, States, list[Term]]:
        terms = []
        if "weight_hr" in w:
            terms.append(Term("hr", 0, wide, dh))
            dh = dh @ w["weight_hr"]
        dc = dc + dh * o * (1 - squashed * squashed)
        delta = np.hstack(
            [dc * g * i * (1 - i), dc * c * f * (1 - f), dc * i * (1 - g * g), dh * squashed * o * (1 - o)]
        )
        terms += [Term("ih", 0, x, delta), Term("hh", 0, h, delta)]
        return delta @ w["weight_ih"], (delta @ w["weight_hh"], dc * f), terms

    return (_linear(wide, w, "hr") if "weight_hr" in w else wide, new_c), backward


def _rnn(w: Weights, x: Array, h: Array, relu: bool) -> Step:
    total = _linear(x, w, "ih") + _linear(h, w, "hh")
    new_h = np.maximum(total, 0) if relu else np.tanh(total)

    def backward(dh: Array) -> tuple[Array, States, list[Term]]:
        delta = np.where(new_h <= 0, 0, dh) if relu else dh * (1 - new_h * new_h)
        return delta @ w["weight_ih"], (delta @ w["weight_hh"],), [Term("ih", 0, x, delta), Term("hh", 0, h, delta)]

    return (new_h,), backward


STEPS: dict[str, Callable[..., Step]] = {
    "gru": _gru,
    "gru_reset_before": _gru_reset_before,
    "lstm": _lstm,
    "lstm_projected": _lstm,
    "rnn_tanh": lambda w, x, h: _rnn(w, x, h, relu=False),
    "rnn_relu": lambda w, x, h: _rnn(w, x, h, relu=True),
}
