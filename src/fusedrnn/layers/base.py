"""What live and frozen layers have in common: their description, and the inference call."""

from collections.abc import Iterable, Sequence
from typing import Any, Generic, Literal, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike

from fusedrnn.backends.protocol import Array, Engine, Stack
from fusedrnn.layers import checks

State = TypeVar("State", Array, tuple[Array, Array])


class Recurrent(Generic[State]):
    # Without a __dict__, assigning to an option is an error and not silently ignored.
    __slots__ = ("__weakref__", "_backend", "_batch_first", "_dtype", "_engine", "_stack", "_state_widths")

    def __init__(self, stack: Stack, batch_first: bool, backend: str, engine: Engine) -> None:
        self._stack, self._batch_first, self._backend, self._engine = stack, batch_first, backend, engine
        self._dtype, self._state_widths = np.dtype(stack.dtype), stack.state_widths

    @property
    def input_size(self) -> int:
        return self._stack.input_size

    @property
    def hidden_size(self) -> int:
        return self._stack.hidden_size

    @property
    def num_layers(self) -> int:
        return self._stack.layers

    @property
    def bias(self) -> bool:
        return self._stack.bias

    @property
    def batch_first(self) -> bool:
        return self._batch_first

    @property
    def bidirectional(self) -> bool:
        return self._stack.directions == 2

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._dtype

    @property
    def backend(self) -> str:
        return self._backend

    def __call__(
        self,
        x: Array,
        state: State | None = None,
        lengths: ArrayLike | None = None,
        *,
        out: Array | None = None,
        out_req: Literal["write", "add"] = "write",
    ) -> tuple[Array, State]:
        """Run inference, and return the output and the final state.

        x: (T, N, input_size); (N, T, input_size) with `batch_first`; or (T, input_size) for one sequence.
        state: (num_layers * directions, N, width), without N for one sequence; for an LSTM a pair (h, c);
            or None for zeros.
        lengths: how many steps each sequence has, in any order. Later steps are never read, and their output is 0.
        out, out_req: an array that the output is written to or added to, and which is returned.
        """
        x = checks.array("x", x, self._dtype)
        steps, batch = self._steps_and_batch(x)
        initial = () if state is None else self._states("state", state, x, batch)
        checked_lengths = None if lengths is None else checks.lengths(lengths, steps, batch)
        add = checks.choice("out_req", out_req, ("write", "add")) == "add"

        shape = (*x.shape[:-1], self._stack.directions * self._stack.output_size)
        if out is not None:
            y = checks.destination("out", out, self._dtype, shape)
            checks.apart("out", y, [("x", x), *self._named_states(state), *self._live_arrays()])
        elif add:
            raise ValueError("out_req='add' needs an array to add to, got out=None")
        else:
            y = out = checks.empty(shape, self._dtype)

        final = self._new_states(x, batch)
        if x.ndim == 3 and not self._batch_first and steps and batch:  # the usual case, spared two calls
            self._engine.infer(x, initial, checked_lengths, y, final, add)
        elif steps and batch:
            engine_states = (self._batched(initial), self._batched(final))
            self._engine.infer(
                self._time_major(x), engine_states[0], checked_lengths, self._time_major(y), engine_states[1], add
            )
        else:
            for index, array in enumerate(final):
                array[...] = initial[index] if initial else 0
        return out, cast(State, final[0] if len(final) == 1 else tuple(final))

    def _live_arrays(self) -> Iterable[tuple[str, Array]]:
        return ()

    def _steps_and_batch(self, x: Array) -> tuple[int, int]:
        shape = x.shape
        if len(shape) not in (2, 3) or shape[-1] != self._stack.input_size:
            axes, width = "N, T" if self._batch_first else "T, N", self._stack.input_size
            raise ValueError(f"x must have shape ({axes}, {width}) or (T, {width}), got {shape}")
        if len(shape) == 2:
            return shape[0], 1
        return (shape[1], shape[0]) if self._batch_first else (shape[0], shape[1])

    def _state_shape(self, x: Array, batch: int, width: int) -> tuple[int, ...]:
        count = self._stack.layers * self._stack.directions
        return (count, batch, width) if x.ndim == 3 else (count, width)

    def _new_states(self, x: Array, batch: int) -> list[Array]:
        return [checks.empty(self._state_shape(x, batch, width), self._dtype) for width in self._state_widths]

    def _named_states(self, state: Any, name: str = "state") -> list[tuple[str, Any]]:
        if state is None:
            return []
        if len(self._state_widths) == 1:
            return [(name, state)]
        if not isinstance(state, tuple | list) or len(state) != 2:
            got = f"{len(state)} items" if isinstance(state, tuple | list) else type(state).__name__
            raise TypeError(f"{name} must be a pair of arrays (h, c), got {got}")
        return [(f"{name}[0] (h)", state[0]), (f"{name}[1] (c)", state[1])]

    def _states(self, name: str, state: Any, x: Array, batch: int) -> list[Array]:
        return [
            np.ascontiguousarray(checks.array(label, array, self._dtype, self._state_shape(x, batch, width)))
            for (label, array), width in zip(self._named_states(state, name), self._state_widths, strict=True)
        ]

    def _time_major(self, sequence: Array) -> Array:
        if sequence.ndim == 2:
            return sequence[:, None]
        return sequence.swapaxes(0, 1) if self._batch_first else sequence

    def _batched(self, states: Sequence[Array]) -> list[Array]:
        return [state[:, None] if state.ndim == 2 else state for state in states]
