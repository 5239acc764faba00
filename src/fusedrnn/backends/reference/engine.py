"""The loops over layers, directions and steps. As in any unfused framework, a step is a call of its cell."""

import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from fusedrnn.backends.protocol import Array, Destination, Lengths, Recording, Requests, Stack
from fusedrnn.backends.reference.dropout import drop
from fusedrnn.backends.reference.steps import STEPS, Backward, Step, Term

Lane = tuple[int, int]  # a layer and a direction
Deltas = dict[tuple[Lane, str, int], list[Term]]  # by lane, product and first row

# Huge inputs saturate, and NaN propagates, without a warning.
_quietly = partial(np.errstate, all="ignore")


class _Tape(NamedTuple):
    shape: tuple[int, ...]  # of the output
    how: Recording
    steps: dict[Lane, list[tuple[int, Array, Backward]]]  # the time, the running rows, and how to go back


class ReferenceEngine:
    def __init__(self, stack: Stack, parameters: Mapping[str, Array], frozen: bool) -> None:
        self._stack = stack
        self._weights: dict[Lane, dict[str, Array]] = defaultdict(dict)
        for parameter in stack.parameters():
            array = parameters[parameter.name]
            self._weights[parameter.layer, parameter.direction][parameter.kind] = array.copy() if frozen else array

    def infer(
        self, x: Array, initial: Sequence[Array], lengths: Lengths | None, y: Array, final: Sequence[Array], add: bool
    ) -> None:
        if not add:
            y[...] = 0
        with _quietly():
            self._run(x, initial, lengths, y, final, None)

    def forward(
        self,
        x: Array,
        initial: Sequence[Array],
        lengths: Lengths | None,
        y: Array,
        final: Sequence[Array],
        how: Recording,
    ) -> _Tape:
        y[...] = 0
        tape = _Tape(y.shape, how, defaultdict(list))
        with _quietly():
            self._run(x, initial, lengths, y, final, tape)
        return tape

    def _run(
        self,
        x: Array,
        initial: Sequence[Array],
        lengths: Lengths | None,
        y: Array,
        final: Sequence[Array],
        tape: _Tape | None,
    ) -> None:
        """Adds the output to `y`."""
        stack = self._stack
        lengths = np.full(x.shape[1], len(x)) if lengths is None else lengths
        for index, state in enumerate(final):
            state[...] = initial[index] if initial else 0
        for layer in range(stack.layers):
            x = drop(x, layer, tape.how) if tape else x
            output = y if layer == stack.layers - 1 else np.zeros(y.shape, y.dtype)
            for direction, half in enumerate(np.split(output, stack.directions, axis=2)):
                states = [state[layer * stack.directions + direction] for state in final]
                for time in range(lengths.max())[:: -1 if direction else 1]:
                    rows = np.flatnonzero(lengths > time)
                    step = partial(
                        STEPS[stack.cell], self._weights[layer, direction], x[time, rows], *(s[rows] for s in states)
                    )
                    new_states, backward = step()
                    for state, new in zip(states, new_states, strict=True):
                        state[rows] = new
                    half[time, rows] += new_states[0]
                    if tape:
                        tape.steps[layer, direction].append(
                            (time, rows, _repeating(step) if tape.how.recompute else backward)
                        )
            x = output

    def backward(self, tape: _Tape, dy: Array | None, dfinal: Sequence[Array], requests: Requests) -> None:
        self.backward_weights(tape, self.backward_data(tape, dy, dfinal, requests), requests)

    def backward_data(self, tape: _Tape, dy: Array | None, dfinal: Sequence[Array], requests: Requests) -> Deltas:
        stack, (steps, batch, _) = self._stack, tape.shape
        shapes = [(stack.layers * stack.directions, batch, width) for width in stack.state_widths]
        dstates = [state.copy() for state in dfinal] or [np.zeros(shape, stack.dtype) for shape in shapes]
        dy = np.zeros(tape.shape, stack.dtype) if dy is None else dy
        deltas: Deltas = defaultdict(list)
        with _quietly():
            for layer in reversed(range(stack.layers)):
                dx = np.zeros((steps, batch, tape.shape[2] if layer else stack.input_size), stack.dtype)
                for direction, half in enumerate(np.split(dy, stack.directions, axis=2)):
                    states = [state[layer * stack.directions + direction] for state in dstates]
                    for time, rows, backward in reversed(tape.steps.get((layer, direction), [])):
                        from_x, olds, terms = backward(
                            states[0][rows] + half[time, rows], *(s[rows] for s in states[1:])
                        )
                        dx[time, rows] += from_x
                        for state, old in zip(states, olds, strict=True):
                            state[rows] = old
                        for term in terms:
                            deltas[(layer, direction), term.name, term.first_row].append(term)
                dy = drop(dx, layer, tape.how)
            if requests.x:
                _deliver(dy, requests.x)
        for index, array in enumerate(requests.state):
            array[...] = dstates[index]
        return deltas

    def backward_weights(self, tape: _Tape, deltas: Deltas, requests: Requests) -> None:
        """One large product for each weight, over all steps."""
        with _quietly():
            for parameter in self._stack.parameters():
                if parameter.name not in requests.parameters:
                    continue
                kind, name = parameter.kind.split("_")
                total = np.zeros(parameter.shape, self._stack.dtype)
                for (lane, product, first_row), terms in deltas.items():
                    if (lane, product) == ((parameter.layer, parameter.direction), name):
                        delta = np.concatenate([term.delta for term in terms])
                        part = delta.sum(0) if kind == "bias" else delta.T @ np.concatenate([t.operand for t in terms])
                        total[first_row : first_row + len(part)] = part
                _deliver(total, requests.parameters[parameter.name])

    def fingerprint(self) -> bytes:
        sums = [zlib.crc32(array.data) for weights in self._weights.values() for array in weights.values()]
        return np.array(sums).tobytes()


def _repeating(step: "partial[Step]") -> Backward:
    return lambda *gradients: step()[1](*gradients)


def _deliver(gradient: Array, destination: Destination) -> None:
    destination.array[...] = destination.array + gradient if destination.add else gradient
