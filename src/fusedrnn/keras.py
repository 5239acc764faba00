"""Layers from the weights of Keras 2 and 3. It needs no Keras."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fusedrnn.backends.protocol import Array
from fusedrnn.cells.variants import GRU, GRU_RESET_BEFORE, LSTM, RNN_TANH
from fusedrnn.layers import checks
from fusedrnn.layers.live import Layer, layer_over
from fusedrnn.layers.options import checked_stack

__all__ = ["from_weights"]

_ACTIVATIONS: dict[str, Any] = {name: name for name in ("sigmoid", "tanh", "relu", "elu", "softsign", "softplus")}
_ACTIVATIONS |= {"linear": "affine", "leaky_relu": ("leaky_relu", 0.2), "hard_sigmoid": "hard_sigmoid"}
_HARD_SIGMOID_SLOPES = {2: 0.2, 3: 1 / 6}
_CELLS = {1: RNN_TANH, 3: GRU, 4: LSTM}  # by their number of gates


def from_weights(
    weights: Sequence[Array],
    *,
    activation: str | None = "tanh",
    recurrent_activation: str | None = "sigmoid",
    reset_after: bool | None = None,
    go_backwards: bool = False,
    keras_version: int | None = None,
    backend: str | None = None,
) -> Layer[Any]:
    """A batch-first layer, from `get_weights()` of a SimpleRNN, GRU or LSTM, or of a Bidirectional around one.

    The shapes tell which it is. `reset_after` is needed only for a GRU without a bias, and `keras_version` only
    for "hard_sigmoid".
    """
    halves = _directions(weights)
    if keras_version is not None:
        checks.integer("keras_version", keras_version, 2, 3)
    if checks.flag("go_backwards", go_backwards) and len(halves) == 2:
        raise ValueError("go_backwards must be False for the weights of a Bidirectional")
    kernel, recurrent, *bias = halves[0]
    hidden = len(recurrent)
    if not hidden or kernel.shape[1] % hidden or kernel.shape[1] // hidden not in _CELLS:
        raise ValueError(f"weights must be of a SimpleRNN, GRU or LSTM, got shapes {[a.shape for a in halves[0]]}")
    cell = _CELLS[kernel.shape[1] // hidden]
    if cell == GRU and not _resets_after(bias, reset_after):
        cell = GRU_RESET_BEFORE
    elif reset_after is not None and cell != GRU:
        raise ValueError("reset_after is only for a GRU, and these weights are not a GRU's")
    gate, candidate = (_activation(name, keras_version) for name in (recurrent_activation, activation))
    if cell == RNN_TANH and gate != "sigmoid":
        raise ValueError("recurrent_activation is not for a SimpleRNN, which these weights are of")

    activations = {RNN_TANH: [candidate], LSTM: [gate, candidate, candidate]}.get(cell, [gate, candidate])
    dtype = "float64" if kernel.dtype == np.float64 else "float32"
    sizes = (len(kernel), hidden, hidden, 1, len(halves))
    stack = checked_stack(cell, *sizes, bool(bias), dtype, go_backwards, activations)

    arrays = {}
    for suffix, (kernel, recurrent, *bias) in zip(("_l0", "_l0_reverse"), halves, strict=False):
        own = {"weight_ih": kernel.T, "weight_hh": recurrent.T}
        if bias:
            if bias[0].shape != (expected := (*[2] * (cell == GRU), kernel.shape[1])):
                raise ValueError(f"the bias must have shape {expected}, got {bias[0].shape}")
            own["bias_ih"], own["bias_hh"] = bias[0] if cell == GRU else (bias[0], np.zeros_like(bias[0]))
        for kind, array in own.items():
            gates = np.array_split(array, stack.gates)
            arrays[kind + suffix] = np.concatenate([gates[1], gates[0], gates[2]] if stack.kind == "gru" else gates)
    return layer_over(stack, arrays, batch_first=True, backend=backend)


def _directions(weights: Any) -> list[list[Array]]:
    if not isinstance(weights, list | tuple) or len(weights) not in (2, 3, 4, 6):
        got = f"{len(weights)} arrays" if isinstance(weights, list | tuple) else type(weights).__name__
        raise ValueError(f"weights must be a list of 2 or 3 arrays, or 4 or 6 for a Bidirectional, got {got}")
    try:
        arrays = [np.asarray(array) for array in weights]
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"each of weights must be an array: {error}") from None
    halves = [arrays] if len(arrays) < 4 else [arrays[: len(arrays) // 2], arrays[len(arrays) // 2 :]]
    if any("float" not in a.dtype.name for a in arrays) or any(a.ndim != 2 for half in halves for a in half[:2]):
        got = ", ".join(f"{array.dtype} {array.shape}" for array in arrays)
        raise ValueError(f"weights must be a kernel, a recurrent kernel and perhaps a bias, of floats, got {got}")
    return halves


def _resets_after(bias: Sequence[Array], stated: bool | None) -> bool:
    if not bias:
        if stated is None:
            raise ValueError("reset_after must be given for a GRU without a bias, whose weights do not show it")
        return checks.flag("reset_after", stated)
    if stated is not None and checks.flag("reset_after", stated) != (bias[0].ndim == 2):
        raise ValueError(f"reset_after={stated} contradicts the bias, whose shape is {bias[0].shape}")
    return bias[0].ndim == 2


def _activation(name: str | None, version: int | None) -> Any:
    if (name := checks.choice("an activation", "linear" if name is None else name, _ACTIVATIONS)) != "hard_sigmoid":
        return _ACTIVATIONS[name]
    if version not in _HARD_SIGMOID_SLOPES:
        raise ValueError(f"keras_version must be 2 or 3, since each has its own hard_sigmoid, got {version!r}")
    return "hard_sigmoid", _HARD_SIGMOID_SLOPES[version], 0.5
