"""Calls a layer with an ONNX node's inputs, and gives its results the node's shapes."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fusedrnn.backends.protocol import Array
from fusedrnn.layers.base import Recurrent


def call(layer: Recurrent[Any], inputs: Mapping[str, Array]) -> list[Array]:
    """`inputs` are by role. Returns Y, Y_h and an LSTM's Y_c, which may not be contiguous."""
    if "X" not in inputs:
        raise ValueError("X must be an array, got None")
    x, lengths = np.asarray(inputs["X"]), inputs.get("sequence_lens")
    dtype, batch_first, paired = layer.dtype, layer.batch_first, layer._stack.kind == "lstm"
    if x.dtype != dtype and ("float" not in x.dtype.name or np.float64 in (x.dtype, dtype)):
        raise ValueError(f"X must have W's type, got {x.dtype}")
    if x.ndim != 3:
        raise ValueError(f"X must have 3 dimensions, got {x.shape}")

    h, c = inputs.get("initial_h"), inputs.get("initial_c")
    state: Any = None
    if h is not None or c is not None:
        state = _state(h, c, dtype, batch_first)
        state = (state, _state(c, h, dtype, batch_first)) if paired else state
    y, final = layer(x.astype(dtype, copy=False), state, lengths)

    states = final if paired else (final,)
    for ended in states if lengths is not None else ():
        ended[:, np.asarray(lengths) == 0] = 0  # as ONNX Runtime has it
    directions, _, hidden = states[0].shape
    y = y.reshape(*y.shape[:2], directions, hidden)
    results = (y, *(ended.swapaxes(0, 1) for ended in states)) if batch_first else (y.swapaxes(1, 2), *states)
    return [result.astype(x.dtype, copy=False) for result in results]


def _state(array: Array | None, other: Array | None, dtype: np.dtype[Any], batch_first: bool) -> Array:
    """An absent state is zeros, shaped like the `other` one."""
    state = np.zeros_like(other, dtype) if array is None else np.asarray(array, dtype)
    return state.swapaxes(0, 1) if batch_first else state
