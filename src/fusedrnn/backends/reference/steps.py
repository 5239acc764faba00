"""One step of each cell, with its backward step written out by hand below it."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from fusedrnn.backends.protocol import Array
from fusedrnn.backends.reference.activations import activate, inside
from fusedrnn.backends.stack import Stack

Weights = Mapping[str, Array]  # one direction of one layer, by kind
Choices = tuple[tuple[Any, ...], ...]  # the activations
States = tuple[Array, ...]


class Term(NamedTuple):
    """One step's share of a matmul's parameter gradients: `delta.T @ operand`, and the sum of `delta`."""

    name: str  # "ih", "hh" or "hr"; or a peephole's gate, which has only the sum
    first_row: int
    operand: Array
    delta: Array


# A backward step takes the new states' gradients to those of x and of the old states.
Backward = Callable[..., tuple[Array, States, list[Term]]]
Step = tuple[States, Backward]


def _linear(x: Array, w: Weights, name: str, rows: slice = slice(None)) -> Array:
    result: Array = x @ w[f"weight_{name}"][rows].T
    if f"bias_{name}" in w:
        result += w[f"bias_{name}"][rows]
    return result


def _gates(values: Array, count: int) -> Array:
    return values.reshape(len(values), count, -1).swapaxes(0, 1)


def _from_input(stack: Stack, x: Array, w: Weights) -> Array:
    """A layer without input weights adds x itself to every gate."""
    return _linear(x, w, "ih") if "weight_ih" in w else np.tile(x, stack.gates) + w.get("bias_ih", 0)


def _to_input(stack: Stack, delta: Array, w: Weights) -> Array:
    result: Array = delta @ w["weight_ih"] if "weight_ih" in w else _gates(delta, stack.gates).sum(0)
    return result


def _gru(stack: Stack, choices: Choices, w: Weights, x: Array, h: Array) -> Step:
    x_r, x_z, x_n = _gates(_from_input(stack, x, w), 3)
    h_r, h_z, h_n = _gates(_linear(h, w, "hh"), 3)
    r, through_r = activate(choices[0], x_r + h_r, stack.clip)
    z, through_z = activate(choices[0], x_z + h_z, stack.clip)
    n, through_n = activate(choices[1], x_n + r * h_n, stack.clip)

    def backward(dh: Array) -> tuple[Array, States, list[Term]]:
        dn, dz = through_n(dh * (1 - z)), through_z(dh * (h - n))
        dr = through_r(dn * h_n)
        from_x, from_h = np.hstack([dr, dz, dn]), np.hstack([dr, dz, dn * r])
        terms = [Term("ih", 0, x, from_x), Term("hh", 0, h, from_h)]
        return _to_input(stack, from_x, w), (dh * z + from_h @ w["weight_hh"],), terms

    return ((1 - z) * n + z * h,), backward


def _gru_reset_before(stack: Stack, choices: Choices, w: Weights, x: Array, h: Array) -> Step:
    upper, lower = slice(2 * h.shape[1]), slice(2 * h.shape[1], None)
    x_r, x_z, x_n = _gates(_from_input(stack, x, w), 3)
    h_r, h_z = _gates(_linear(h, w, "hh", upper), 2)
    r, through_r = activate(choices[0], x_r + h_r, stack.clip)
    z, through_z = activate(choices[0], x_z + h_z, stack.clip)
    n, through_n = activate(choices[1], x_n + _linear(r * h, w, "hh", lower), stack.clip)

    def backward(dh: Array) -> tuple[Array, States, list[Term]]:
        dn, dz = through_n(dh * (1 - z)), through_z(dh * (h - n))
        d_reset = dn @ w["weight_hh"][lower]
        from_x = np.hstack([through_r(d_reset * h), dz, dn])
        terms = [Term("ih", 0, x, from_x), Term("hh", 0, h, from_x[:, upper]), Term("hh", lower.start, r * h, dn)]
        old_dh = dh * z + d_reset * r + from_x[:, upper] @ w["weight_hh"][upper]
        return _to_input(stack, from_x, w), (old_dh,), terms

    return ((1 - z) * n + z * h,), backward


def _lstm(stack: Stack, choices: Choices, w: Weights, x: Array, h: Array, c: Array) -> Step:
    def gate(name: str, total: Array, seen: Array) -> tuple[Array, Callable[[Array], Array]]:
        peephole = w.get(f"peephole_{name}")
        return activate(choices[0], total if peephole is None else total + peephole * seen, stack.clip)

    sum_i, sum_f, sum_g, sum_o = _gates(_from_input(stack, x, w) + _linear(h, w, "hh"), 4)
    i, through_i = gate("i", sum_i, c)
    f, through_f = (1 - i, np.zeros_like) if stack.coupled else gate("f", sum_f, c)
    g, through_g = activate(choices[1], sum_g, stack.clip)
    new_c = unclipped = f * c + i * g
    if stack.state_clip:
        low, high = stack.state_clip
        new_c = np.minimum((np.fmax if stack.state_clip_nan else np.maximum)(new_c, low), high)
    o, through_o = gate("o", sum_o, new_c)
    squashed, through_squash = activate(choices[2], new_c, None)
    wide = o * squashed

    def backward(dh: Array, dc: Array) -> tuple[Array, States, list[Term]]:
        terms = []

        def through_peephole(name: str, delta: Array, seen: Array, so_far: Array) -> Array:
            if f"peephole_{name}" not in w:
                return so_far
            terms.append(Term(name, 0, seen, delta * seen))
            result: Array = so_far + delta * w[f"peephole_{name}"]
            return result

        if "weight_hr" in w:
            terms.append(Term("hr", 0, wide, dh))
            dh = dh @ w["weight_hr"]
        do = through_o(dh * squashed)
        dc = through_peephole("o", do, new_c, dc + through_squash(dh * o))
        if stack.state_clip:
            dc = np.where(inside(unclipped, *stack.state_clip), dc, 0)
        di, df = through_i(dc * (g - c if stack.coupled else g)), through_f(dc * c)
        delta = np.hstack([di, df, through_g(dc * i), do])
        dc = through_peephole("f", df, c, through_peephole("i", di, c, dc * f))
        terms += [Term("ih", 0, x, delta), Term("hh", 0, h, delta)]
        return _to_input(stack, delta, w), (delta @ w["weight_hh"], dc), terms

    return (_linear(wide, w, "hr") if "weight_hr" in w else wide, new_c), backward


def _rnn(stack: Stack, choices: Choices, w: Weights, x: Array, h: Array) -> Step:
    new_h, through = activate(choices[0], _from_input(stack, x, w) + _linear(h, w, "hh"), stack.clip)

    def backward(dh: Array) -> tuple[Array, States, list[Term]]:
        delta = through(dh)
        terms = [Term("ih", 0, x, delta), Term("hh", 0, h, delta)]
        return _to_input(stack, delta, w), (delta @ w["weight_hh"],), terms

    return (new_h,), backward


STEPS: dict[str, Callable[..., Step]] = {
    "gru": _gru,
    "gru_reset_before": _gru_reset_before,
    "lstm": _lstm,
    "lstm_projected": _lstm,
    "rnn_tanh": _rnn,
    "rnn_relu": _rnn,
}
