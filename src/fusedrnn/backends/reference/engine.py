"""The loops over layers, directions and steps. As in any unfused framework, a step is a call of its cell."""

import zlib
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from fusedrnn.backends.protocol import (
    Array,
    Context,
    Destination,
    Lengths,
    Recording,
    Requests,
    Stepper,
    Stored,
    full_copies,
    steps_by_inference,
)
from fusedrnn.backends.reference.dropout import drop
from fusedrnn.backends.reference.steps import STEPS, Backward, Step, Term
from fusedrnn.backends.stack import Stack

LayerDirection = tuple[int, int]
Deltas = dict[tuple[LayerDirection, str, int], list[Term]]  # also by matmul and first row

_KNOWN_CHANGES = ("activations", "clip", "peepholes", "coupled", "state_clip", "skip_input")

# Huge inputs saturate, and NaN propagates, without a warning.
_quietly = partial(np.errstate, all="ignore")


class _Tape(NamedTuple):
    shape: tuple[int, ...]  # of the output, padded
    lengths: Lengths | None
    how: Recording
    steps: dict[LayerDirection, list[tuple[int, Array, Backward]]]  # each step's time, rows and backward step


class ReferenceEngine:
    def __init__(self, stack: Stack, frozen: Sequence[Stored] | None = None) -> None:
        if lacking := [name for name in stack.changes if name not in _KNOWN_CHANGES]:
            raise ValueError(f"the reference cannot run a layer with {' or '.join(lacking)}: use the native back end")
        self._stack, self._frozen = stack, full_copies(stack, frozen or (), "reference")

    def frozen_parameters(self) -> Sequence[Stored]:
        return self._frozen

    def stepper(self, threads: int, x: Array, y: Array, old: Sequence[Array], new: Sequence[Array]) -> Stepper:
        return steps_by_inference(self, threads, old, new)

    def infer(
        self,
        context: Context,
        x: Array,
        initial: Sequence[Array],
        lengths: Lengths | None,
        y: Array,
        final: Sequence[Array],
        add: bool,
    ) -> None:
        with _quietly():
            _deliver(self._run(context, x, initial, lengths, final, None), Destination(y, add), lengths)

    def forward(
        self,
        context: Context,
        x: Array,
        initial: Sequence[Array],
        lengths: Lengths | None,
        y: Array,
        final: Sequence[Array],
        how: Recording,
    ) -> _Tape:
        x = _padded(x, lengths)
        tape = _Tape((*x.shape[:2], y.shape[-1]), lengths, how, defaultdict(list))
        with _quietly():
            _deliver(self._run(context, x, initial, lengths, final, tape), Destination(y, False), lengths)
        return tape

    def _run(
        self,
        context: Context,
        x: Array,
        initial: Sequence[Array],
        lengths: Lengths | None,
        final: Sequence[Array],
        tape: _Tape | None,
    ) -> Array:
        context.refuse_extras("the reference")
        stack, x = self._stack, _padded(x, lengths)
        weights: dict[LayerDirection, dict[str, Array]] = defaultdict(dict)
        for parameter, array in zip(stack.parameters(), self._frozen or context.parameters, strict=True):
            weights[parameter.layer, parameter.direction][parameter.kind] = array
        lengths = np.full(x.shape[1], len(x)) if lengths is None else lengths
        for index, state in enumerate(final):
            state[...] = initial[index] if initial else 0
        for layer in range(stack.layers):
            x = drop(x, layer, tape.how) if tape else x
            output = np.zeros((*x.shape[:2], stack.directions * stack.output_size), stack.dtype)
            for direction, half in enumerate(np.split(output, stack.directions, axis=2)):
                states = [state[layer * stack.directions + direction] for state in final]
                for time in range(lengths.max())[:: -1 if direction or stack.reverse else 1]:
                    rows = np.flatnonzero(lengths > time)
                    step = partial(
                        STEPS[stack.cell.text],
                        stack,
                        stack.activations_of(direction),
                        weights[layer, direction],
                        x[time, rows],
                        *(s[rows] for s in states),
                    )
                    new_states, backward = step()
                    for state, new in zip(states, new_states, strict=True):
                        state[rows] = new
                    half[time, rows] = new_states[0]
                    if tape:
                        tape.steps[layer, direction].append(
                            (time, rows, _repeating(step) if tape.how.recompute else backward)
                        )
            x = output
        return x

    def backward(
        self, context: Context, tape: _Tape, dy: Array | None, dfinal: Sequence[Array], requests: Requests
    ) -> None:
        self.backward_weights(context, tape, self.backward_data(context, tape, dy, dfinal, requests), requests)

    def backward_data(
        self, context: Context, tape: _Tape, dy: Array | None, dfinal: Sequence[Array], requests: Requests
    ) -> Deltas:
        context.refuse_extras("the reference")
        stack, (steps, batch, _) = self._stack, tape.shape
        shapes = [(stack.layers * stack.directions, batch, width) for width in stack.state_widths]
        dstates = [state.copy() for state in dfinal] or [np.zeros(shape, stack.dtype) for shape in shapes]
        dy = np.zeros(tape.shape, stack.dtype) if dy is None else _padded(dy, tape.lengths)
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
                _deliver(dy, requests.x, tape.lengths)
        for index, array in enumerate(requests.state):
            array[...] = dstates[index]
        return deltas

    def backward_weights(self, context: Context, tape: _Tape, deltas: Deltas, requests: Requests) -> None:
        """Each weight's gradient is one large matmul over all steps."""
        with _quietly():
            for parameter in self._stack.parameters():
                if parameter.name not in requests.parameters:
                    continue
                kind, name = parameter.kind.split("_")
                total = np.zeros(parameter.shape, self._stack.dtype)
                for (owner, matmul, first_row), terms in deltas.items():
                    if (owner, matmul) == ((parameter.layer, parameter.direction), name):
                        delta = np.concatenate([term.delta for term in terms])
                        part = delta.T @ np.vstack([t.operand for t in terms]) if kind == "weight" else delta.sum(0)
                        total[first_row : first_row + len(part)] = part
                _deliver(total, requests.parameters[parameter.name])

    def fingerprint(self, context: Context) -> bytes:
        return np.array([zlib.crc32(array.data) for array in context.parameters]).tobytes()


def _repeating(step: "partial[Step]") -> Backward:
    return lambda *gradients: step()[1](*gradients)


def _running(lengths: Lengths) -> Array:
    return np.arange(lengths[0])[:, None] < lengths


def _padded(sequence: Array, lengths: Lengths | None) -> Array:
    if sequence.ndim == 3 or lengths is None:
        return sequence
    padded = np.zeros((lengths[0], len(lengths), sequence.shape[1]), sequence.dtype)
    padded[_running(lengths)] = sequence
    return padded


def _deliver(result: Array, destination: Destination, lengths: Lengths | None = None) -> None:
    if lengths is not None and destination.array.ndim == 2:
        result = result[_running(lengths)]
    destination.receive(result)
