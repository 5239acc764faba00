"""A compiled model that keeps its own state from one call to the next."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

import numpy as np
from numpy import empty

from fusedrnn.backends.protocol import Array
from fusedrnn.layers import checks
from fusedrnn.onnx.signature import by_name, checked_input
from fusedrnn.runtime import system

if TYPE_CHECKING:
    from fusedrnn.onnx.compiled import CompiledModel

_FLOAT32 = np.dtype(np.float32)
_REENTERED = "a stream cannot be used from a signal handler or a finaliser in the middle of one of its own calls"


class ModelStream:
    """What `model.stream()` returns. Calls from several threads take turns. Each changes the whole state or none."""

    def __init__(self, model: CompiledModel) -> None:
        state, (inputs, outputs) = model._state, model._numbers()
        self._inputs = {name: shape for name, shape in model.inputs.items() if name not in state}
        self._outputs = {name: shape for name, shape in model.outputs.items() if name not in state.values()}
        for name in self._outputs:
            if name not in outputs or model._outputs[name].dtype != "float32":
                raise ValueError(f"a stream's outputs must be computed float32 arrays, which {name!r} is not: use run")
        # A step reads the set whose turn it is, and writes the other.
        self._states = [{name: np.zeros(model.inputs[name], _FLOAT32) for name in state} for _ in range(2)]
        turns = [
            {inputs[name]: old[name] for name in state} | {outputs[state[name]]: new[name] for name in state}
            for old, new in (self._states, self._states[::-1])
        ]
        self._fast_path = model._fast_path(turns, self._inputs, self._outputs)
        self._try_step, self._turn, self._shapes = self._fast_path.try_run, 0, list(self._outputs.values())
        self._count, self._is_single = len(self._inputs), len(self._outputs) == 1
        self._unlock()
        _streams.add(self)

    def step(self, *inputs: Array, out: Array | Sequence[Array] | None = None) -> Any:
        """Takes the inputs that are not state, in the model's order, and returns the outputs that are not.

        One output comes as an array, and several as a tuple. With `out`, which has that form, nothing is allocated.
        """
        results: Any
        if out is None:
            results = [empty(shape, _FLOAT32) for shape in self._shapes]
        else:
            results = (
                (out,)
                if self._is_single
                else out
                if type(out) is tuple
                else checks.several("out", out, len(self._shapes))
            )
        with self._lock:  # as `_held` does, without its calls
            if self._busy:
                raise RuntimeError(_REENTERED)
            try:
                self._busy = True
                if len(inputs) != self._count or not self._try_step(self._turn, *inputs, *results):
                    self._checked_step(inputs, results)
                self._turn ^= 1
            finally:
                self._busy = False
        return results[0] if self._is_single else tuple(results)

    def _checked_step(self, inputs: Sequence[Any], results: Sequence[Any]) -> None:
        if len(inputs) != self._count:
            raise TypeError(f"step takes the {self._count} inputs {list(self._inputs)}, got {len(inputs)}")
        read = {
            name: checked_input(name, x, shape) for (name, shape), x in zip(self._inputs.items(), inputs, strict=True)
        }
        pairs = zip(self._outputs.items(), checks.several("out", results, len(self._shapes)), strict=True)
        written = {
            f"out for {name}": checks.destination(f"out for {name}", y, _FLOAT32, shape) for (name, shape), y in pairs
        }
        checks.apart(list(written.items()), read.items())
        dense = [y if y.flags.c_contiguous else empty(y.shape, _FLOAT32) for y in written.values()]
        self._fast_path.run(self._turn, *read.values(), *dense)
        for y, result in zip(written.values(), dense, strict=True):
            y[...] = result

    def get_state(self) -> dict[str, Array]:
        """Returns a copy of each state, by the name of its input."""
        with self._held():
            return {name: array.copy() for name, array in self._states[self._turn].items()}

    def set_state(self, state: Mapping[str, Array]) -> None:
        """Copies in some or all of the states, shaped as `get_state` returns them."""
        if state is None:
            raise TypeError("state must be a dict by input name, got None: for zeros, use reset")
        own = self._states[0]
        given = by_name("state", state, list(own))
        self._replace(
            {name: checked_input(f"state[{name!r}]", value, own[name].shape) for name, value in given.items()}
        )

    def reset(self) -> None:
        """Sets every state to zero."""
        self._replace(dict.fromkeys(self._states[0], 0))

    def _replace(self, values: Mapping[str, Any]) -> None:
        """Goes by way of the spare set, so that an interrupt cannot come between two states."""
        with self._held():
            for name, spare in self._states[self._turn ^ 1].items():
                spare[...] = values.get(name, self._states[self._turn][name])
            self._turn ^= 1

    @contextmanager
    def _held(self) -> Iterator[None]:
        with self._lock:
            if self._busy:
                raise RuntimeError(_REENTERED)
            try:
                self._busy = True
                yield
            finally:
                self._busy = False

    def _unlock(self) -> None:
        self._lock, self._busy = threading.RLock(), False

    def __reduce__(self) -> Any:
        raise TypeError("a model's stream cannot be copied or pickled: give get_state's result to another stream")


_streams: WeakSet[ModelStream] = WeakSet()


def _after_a_fork() -> None:
    """Any thread that held a lock is gone, and its step has not counted."""
    for stream in _streams:
        stream._unlock()


system.on_fork(in_child=_after_a_fork)
