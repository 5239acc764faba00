"""Plain NumPy from the textbook equations: the tests' oracle, and the unfused baseline.

It deliberately shares nothing with `cells/`. As in any unfused framework, each step is two matrix products and
a handful of array operations.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from fusedrnn.backends.protocol import Array, Lengths, Stack

Weights = Mapping[str, Array]  # one direction of one layer, by kind
States = tuple[Array, ...]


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


def _gru(w: Weights, x: Array, h: Array) -> States:
    x_r, x_z, x_n = _gates(_linear(x, w, "ih"), 3)
    h_r, h_z, h_n = _gates(_linear(h, w, "hh"), 3)
    r, z = _sigmoid(x_r + h_r), _sigmoid(x_z + h_z)
    return ((1 - z) * np.tanh(x_n + r * h_n) + z * h,)


def _gru_reset_before(w: Weights, x: Array, h: Array) -> States:
    hidden = h.shape[1]
    x_r, x_z, x_n = _gates(_linear(x, w, "ih"), 3)
    h_r, h_z = _gates(_linear(h, w, "hh", slice(2 * hidden)), 2)
    r, z = _sigmoid(x_r + h_r), _sigmoid(x_z + h_z)
    return ((1 - z) * np.tanh(x_n + _linear(r * h, w, "hh", slice(2 * hidden, None))) + z * h,)


def _lstm(w: Weights, x: Array, h: Array, c: Array) -> States:
    i, f, g, o = _gates(_linear(x, w, "ih") + _linear(h, w, "hh"), 4)
    c = _sigmoid(f) * c + _sigmoid(i) * np.tanh(g)
    h = _sigmoid(o) * np.tanh(c)
    return _linear(h, w, "hr") if "weight_hr" in w else h, c


def _rnn_tanh(w: Weights, x: Array, h: Array) -> States:
    return (np.tanh(_linear(x, w, "ih") + _linear(h, w, "hh")),)


def _rnn_relu(w: Weights, x: Array, h: Array) -> States:
    return (np.maximum(_linear(x, w, "ih") + _linear(h, w, "hh"), 0),)


_STEPS: dict[str, Callable[..., States]] = {
    "gru": _gru,
    "gru_reset_before": _gru_reset_before,
    "lstm": _lstm,
    "lstm_projected": _lstm,
    "rnn_tanh": _rnn_tanh,
    "rnn_relu": _rnn_relu,
}


def _running(lengths: Lengths | None, time: int) -> slice | Array:
    return slice(None) if lengths is None else np.flatnonzero(lengths > time)


class ReferenceEngine:
    def __init__(self, stack: Stack, parameters: Mapping[str, Array], frozen: bool) -> None:
        self._stack = stack
        self._weights: dict[tuple[int, int], dict[str, Array]] = defaultdict(dict)
        for parameter in stack.parameters():
            array = parameters[parameter.name]
            self._weights[parameter.layer, parameter.direction][parameter.kind] = array.copy() if frozen else array

    @np.errstate(all="ignore")  # huge inputs saturate, and NaN propagates, without a warning
    def infer(
        self, x: Array, initial: Sequence[Array], lengths: Lengths | None, y: Array, final: Sequence[Array], add: bool
    ) -> None:
        stack = self._stack
        for index, state in enumerate(final):
            state[...] = initial[index] if initial else 0
        for layer in range(stack.layers):
            on_top = layer == stack.layers - 1
            output = y if on_top else np.empty(y.shape, y.dtype)
            if not (on_top and add):
                output[...] = 0
            for direction, half in enumerate(np.split(output, stack.directions, axis=2)):
                states = [state[layer * stack.directions + direction] for state in final]
                self._run_direction(layer, direction, x, states, lengths, half)
            x = output

    def _run_direction(
        self, layer: int, direction: int, x: Array, states: Sequence[Array], lengths: Lengths | None, y: Array
    ) -> None:
        step, weights = _STEPS[self._stack.cell], self._weights[layer, direction]
        for time in range(len(x) if lengths is None else lengths.max())[:: -1 if direction else 1]:
            rows = _running(lengths, time)
            new_states = step(weights, x[time, rows], *(state[rows] for state in states))
            for state, new in zip(states, new_states, strict=True):
                state[rows] = new
            y[time, rows] += new_states[0]
