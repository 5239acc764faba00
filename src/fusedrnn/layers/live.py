"""GRU, LSTM and RNN, with torch.nn's arguments, parameter names, gate order and shapes."""

from collections.abc import Mapping
from typing import Any, Literal, cast

import numpy as np
from numpy.typing import DTypeLike

from fusedrnn.backends import BACKENDS, backend_name
from fusedrnn.backends.protocol import Array, Stack
from fusedrnn.layers import checks
from fusedrnn.layers.base import Recurrent, State
from fusedrnn.layers.frozen import Frozen
from fusedrnn.layers.parameters import Parameters, empty_arrays, initial_arrays
from fusedrnn.layers.training import Trainable

MOST_LAYERS = 4096
_PICKLE_VERSION = 1


class Layer(Trainable[State]):
    """A live layer: each call sees the parameters as they are at that moment."""

    __slots__ = ()

    def _configure(
        self, stack: Stack, batch_first: bool, dropout: float, backend: str | None, seed: int | None
    ) -> None:
        batch_first, dropout = checks.flag("batch_first", batch_first), checks.probability("dropout", dropout)
        backend = backend_name(backend)
        random = np.random.default_rng(None if seed is None else checks.integer("seed", seed, 0))
        if dropout and stack.layers == 1:
            raise ValueError(f"dropout acts between layers, so with num_layers=1 it must be 0, got {dropout}")
        self._bind(stack, batch_first, dropout, backend, initial_arrays(stack, random), random)

    def _bind(
        self, stack: Stack, batch_first: bool, dropout: float, backend: str, arrays: dict[str, Array], random: Any
    ) -> None:
        self._dropout, self._params, self._random = dropout, Parameters(arrays), random
        super().__init__(stack, batch_first, backend, BACKENDS[backend](stack))

    def __getstate__(self) -> dict[str, Any]:
        """Plain types only, so that a pickle does not depend on how the package is laid out."""
        attributes, slots = cast(tuple[Any, Any], object.__getstate__(self))
        ours = (*Recurrent.__slots__, *Trainable.__slots__)
        return {
            "version": _PICKLE_VERSION,
            "stack": self._stack._asdict(),
            "batch_first": self._batch_first,
            "dropout": self._dropout,
            "backend": self._backend,
            "parameters": self._params._arrays,
            "random": self._random.bit_generator.state,
            "subclass": (attributes or {}) | {name: value for name, value in slots.items() if name not in ours},
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["version"] != _PICKLE_VERSION:
            raise ValueError(f"this pickle has version {state['version']}, and needs a newer fusedrnn")
        stack, random = Stack(**state["stack"]), np.random.default_rng()
        random.bit_generator.state = state["random"]
        self._bind(
            stack, state["batch_first"], state["dropout"], backend_name(state["backend"]), empty_arrays(stack), random
        )
        self.load_state_dict(state["parameters"])
        for name, value in state["subclass"].items():
            setattr(self, name, value)

    @property
    def params(self) -> Parameters:
        """The live arrays, by name. Edit them in place."""
        return self._params

    @property
    def dropout(self) -> float:
        return self._dropout

    def state_dict(self) -> dict[str, Array]:
        """Copies of the parameters."""
        return {name: array.copy() for name, array in self._live_arrays().items()}

    def load_state_dict(self, mapping: Mapping[str, Any]) -> None:
        """Copy in every parameter, from arrays or CPU tensors. On an error nothing is changed."""
        self._params._load(mapping)

    def freeze(self, precision: str | None = None) -> Frozen[State]:
        """A snapshot with its weights packed once, for the fastest inference. Later edits do not reach it."""
        if precision is not None:
            checks.choice("precision", precision, [self._stack.dtype])
        engine = BACKENDS[self._backend](self._stack, frozen=self._context())
        return Frozen(self._stack, self._batch_first, self._backend, engine, repr(self))

    def _live_arrays(self) -> Mapping[str, Array]:
        return self._params._arrays

    def __repr__(self) -> str:
        defaults: dict[str, object] = {
            "num_layers": 1,
            "bias": True,
            "batch_first": False,
            "dropout": 0,
            "bidirectional": False,
        }
        defaults |= {"proj_size": 0, "reset_after": True, "nonlinearity": "tanh", "backend": "native"}
        options = {name: getattr(self, name, default) for name, default in defaults.items()}
        changed = [f", {name}={value!r}" for name, value in options.items() if value != defaults[name]]
        changed += [", dtype='float64'"] if self._stack.dtype == "float64" else []
        return f"{type(self).__name__}({self.input_size}, {self.hidden_size}{''.join(changed)})"


def _stack(
    cell: str, input_size: int, hidden_size: int, layers: int, bias: bool, both: bool, dtype: DTypeLike
) -> Stack:
    hidden_size = checks.integer("hidden_size", hidden_size, 1)
    return Stack(
        cell,
        checks.integer("input_size", input_size, 1),
        hidden_size,
        hidden_size,
        checks.integer("num_layers", layers, 1, MOST_LAYERS),
        1 + checks.flag("bidirectional", both),
        checks.flag("bias", bias),
        checks.float_type(dtype),
    )


class GRU(Layer[Array]):
    """Gated recurrent units. `reset_after=False` applies the reset gate before the product, as ONNX does."""

    __slots__ = ()

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        reset_after: bool = True,
        dtype: DTypeLike = "float32",
        backend: str | None = None,
        seed: int | None = None,
    ) -> None:
        cell = "gru" if checks.flag("reset_after", reset_after) else "gru_reset_before"
        stack = _stack(cell, input_size, hidden_size, num_layers, bias, bidirectional, dtype)
        self._configure(stack, batch_first, dropout, backend, seed)

    @property
    def reset_after(self) -> bool:
        return self._stack.cell == "gru"


class LSTM(Layer[tuple[Array, Array]]):
    """Long short-term memory. Its state is a pair (h, c). With `proj_size`, h and the output have that width."""

    __slots__ = ()

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        *,
        dtype: DTypeLike = "float32",
        backend: str | None = None,
        seed: int | None = None,
    ) -> None:
        stack = _stack("lstm", input_size, hidden_size, num_layers, bias, bidirectional, dtype)
        if width := checks.integer("proj_size", proj_size, 0, stack.hidden_size - 1):
            stack = stack._replace(cell="lstm_projected", output_size=width)
        self._configure(stack, batch_first, dropout, backend, seed)

    @property
    def proj_size(self) -> int:
        return self._stack.output_size if self._stack.cell == "lstm_projected" else 0


class RNN(Layer[Array]):
    """Elman's plain recurrent layer."""

    __slots__ = ()

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: Literal["tanh", "relu"] = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        dtype: DTypeLike = "float32",
        backend: str | None = None,
        seed: int | None = None,
    ) -> None:
        cell = "rnn_" + checks.choice("nonlinearity", nonlinearity, ("tanh", "relu"))
        stack = _stack(cell, input_size, hidden_size, num_layers, bias, bidirectional, dtype)
        self._configure(stack, batch_first, dropout, backend, seed)

    @property
    def nonlinearity(self) -> str:
        return self._stack.cell.removeprefix("rnn_")
