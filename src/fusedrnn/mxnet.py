"""MXNet's fused `RNN` operator, on NumPy arrays. It needs no MXNet.

The flat parameter vector holds every weight and then every bias, each by layer and direction in PyTorch's order.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fusedrnn.backends.protocol import Array
from fusedrnn.backends.stack import Stack
from fusedrnn.cells.variants import GRU, GRU_RESET_BEFORE, LSTM, LSTM_PROJECTED, RNN_RELU, RNN_TANH
from fusedrnn.layers import checks
from fusedrnn.layers.gradients import Gradients
from fusedrnn.layers.live import Layer, layer_over
from fusedrnn.layers.options import checked_stack
from fusedrnn.layers.training import Tape

__all__ = ["from_layer", "rnn", "rnn_backward", "rnn_forward", "to_layer"]

_MODES = {"rnn_relu": RNN_RELU, "rnn_tanh": RNN_TANH, "lstm": LSTM, "gru": GRU}


class _Tape(NamedTuple):
    layer: Layer[Any]
    tape: Tape
    outputs: int


def rnn(
    data: Array,
    parameters: Array,
    state: Array,
    state_cell: Array | None = None,
    sequence_length: Any = None,
    *,
    state_outputs: bool = False,
    use_sequence_length: bool = False,
    **attributes: Any,
) -> Array | list[Array]:
    """Inference. Returns the output, or with `state_outputs` a list of it and the final states.

    The other attributes are those of `to_layer`.
    """
    layer, inputs = _prepare(data, parameters, state, state_cell, sequence_length, use_sequence_length, attributes)
    return _outputs(checks.flag("state_outputs", state_outputs), *layer(*inputs))


def rnn_forward(
    data: Array,
    parameters: Array,
    state: Array,
    state_cell: Array | None = None,
    sequence_length: Any = None,
    *,
    state_outputs: bool = False,
    use_sequence_length: bool = False,
    seed: int | None = None,
    **attributes: Any,
) -> tuple[Array | list[Array], Any]:
    """Training, with dropout. Returns what `rnn` does, and a tape for `rnn_backward`."""
    layer, inputs = _prepare(data, parameters, state, state_cell, sequence_length, use_sequence_length, attributes)
    y, final, tape = layer.forward(*inputs, seed=seed)
    outputs = _outputs(checks.flag("state_outputs", state_outputs), y, final)
    return outputs, _Tape(layer, tape, len(outputs) if state_outputs else 1)


def rnn_backward(
    tape: Any,
    out_grads: Any,
    *,
    into: Mapping[str, Array] | None = None,
    grad_req: str | Mapping[str, str] = "write",
) -> dict[str, Array]:
    """The gradients of "data", "parameters", "state" and "state_cell", from one for each output, or None for zeros.

    `grad_req` is "write", "add" or "null", for all or by name. `into` has the arrays to write or add to.
    """
    if not isinstance(tape, _Tape):
        raise TypeError(f"tape must be what rnn_forward returned, got {type(tape).__name__}")
    stack, arriving = tape.layer._stack, out_grads if isinstance(out_grads, list | tuple) else [out_grads]
    if len(arriving) != tape.outputs:
        raise ValueError(f"out_grads must have a gradient for each of the {tape.outputs} outputs, got {len(arriving)}")
    states = ["state", "state_cell"][: len(stack.state_widths)]
    names = ["data", "parameters", *states]
    words = _by_name("grad_req", dict.fromkeys(names, grad_req) if isinstance(grad_req, str) else grad_req, names)
    words = {name: checks.choice(f"grad_req[{name!r}]", words.get(name, "write"), checks.REQUESTS) for name in names}
    given = _by_name("into", {} if into is None else into, names)
    for name in names:
        if words[name] == "add" and given.get(name) is None:
            raise ValueError(f"grad_req is 'add' for {name}, which needs an array to add to in into[{name!r}]")

    flat, views = given.get("parameters"), {}
    if words["parameters"] != "null":
        flat = np.empty(_length(stack), stack.dtype) if flat is None else flat
        views = _views(stack, checks.destination("into['parameters']", flat, tape.layer.dtype, (_length(stack),)))
    found = tape.layer.backward(
        tape.tape,
        arriving[0],
        _one_or_pair(arriving[1:]) if arriving[1:] else None,
        into=Gradients(given.get("data"), _one_or_pair([given.get(name) for name in states]), views),
        grad_req={"x": words["data"], "params": words["parameters"], "state": _one_or_pair([words[n] for n in states])},
    )
    arrays: list[Any] = [found.x, flat, *(found.state if len(states) == 2 else [found.state])]
    return {name: array for name, array in zip(names, arrays, strict=True) if words[name] != "null"}


def to_layer(
    parameters: Array,
    input_size: int,
    *,
    mode: str,
    state_size: int,
    num_layers: int,
    bidirectional: bool = False,
    p: float = 0.0,
    projection_size: int | None = None,
    lstm_state_clip_min: float | None = None,
    lstm_state_clip_max: float | None = None,
    lstm_state_clip_nan: bool = False,
    state_outputs: bool = False,
    use_sequence_length: bool = False,
    backend: str | None = None,
    _borrow: bool = False,
) -> Layer[Any]:
    """A layer with a copy of the flat vector's values. It always returns its states, and takes lengths."""
    checks.flag("state_outputs", state_outputs)
    checks.flag("use_sequence_length", use_sequence_length)
    cell = _MODES[checks.choice("mode", mode, _MODES)]
    hidden = output = checks.integer("state_size", state_size, 1)
    if projection_size is not None:
        if cell != LSTM:
            raise ValueError(f"projection_size is only for mode 'lstm', got mode {mode!r}")
        cell, output = LSTM_PROJECTED, checks.integer("projection_size", projection_size, 1, hidden)
    bounds = (lstm_state_clip_min, lstm_state_clip_max)
    clips = lstm_state_clip_min is not None
    if clips != (lstm_state_clip_max is not None):
        raise ValueError(f"lstm_state_clip_min and lstm_state_clip_max must be given together, got {bounds}")
    if mode != "lstm" and clips:
        raise ValueError(f"lstm_state_clip_min and lstm_state_clip_max are only for mode 'lstm', got mode {mode!r}")
    clips_nan = checks.flag("lstm_state_clip_nan", lstm_state_clip_nan) and clips  # MXNet ignores it without bounds
    if not isinstance(parameters, np.ndarray):
        raise TypeError(f"parameters must be a NumPy array, got {type(parameters).__name__}")

    sizes = (input_size, hidden, output, num_layers, 1 + checks.flag("bidirectional", bidirectional))
    clipping = {"state_clip": bounds if clips else None, "state_clip_nan": clips_nan}
    stack = checked_stack(cell, *sizes, True, parameters.dtype, **clipping)
    flat = checks.array("parameters", parameters, np.dtype(stack.dtype), (_length(stack),))
    dropout = checks.probability("p", p) * (stack.layers > 1)
    return layer_over(stack, _views(stack, flat if _borrow else flat.copy()), False, dropout, backend, _borrow)


def from_layer(layer: Layer[Any]) -> tuple[Array, dict[str, Any]]:
    """The flat vector, and the attributes to go with it. Biases that the layer lacks are zeros."""
    if not isinstance(layer, Layer):
        raise TypeError(f"layer must be a fusedrnn.GRU, LSTM or RNN, got {type(layer).__name__}")
    stack = layer._stack._replace(bias=True)
    lacking = [name for name in stack.changes if name != "state_clip"] + ["reverse"] * stack.reverse
    if lacking := lacking + ["reset_after=False"] * (stack.cell == GRU_RESET_BEFORE):
        raise ValueError(f"MXNet's operator has no layer with {' or '.join(lacking)}")
    flat = np.zeros(_length(stack), stack.dtype)
    for name, view in _views(stack, flat).items():
        view[...] = layer.params.get(name, 0)

    attributes: dict[str, Any] = {"mode": "lstm" if stack.cell.projects else stack.cell.text}
    attributes |= {"state_size": stack.hidden_size, "num_layers": stack.layers}
    attributes |= {"bidirectional": layer.bidirectional, "p": layer.dropout}
    if stack.cell.projects:
        attributes["projection_size"] = stack.output_size
    if stack.state_clip:
        attributes["lstm_state_clip_min"], attributes["lstm_state_clip_max"] = stack.state_clip
        attributes["lstm_state_clip_nan"] = stack.state_clip_nan
    return flat, attributes


def _prepare(
    data: Any, parameters: Any, state: Any, cell: Any, lengths: Any, use_lengths: Any, attributes: dict[str, Any]
) -> tuple[Layer[Any], tuple[Any, ...]]:
    if not isinstance(data, np.ndarray):
        raise TypeError(f"data must be a NumPy array, got {type(data).__name__}")
    if data.ndim != 3:
        raise ValueError(f"data must have shape (T, N, input_size), got {data.shape}")
    if checks.flag("use_sequence_length", use_lengths) != (lengths is not None):
        raise ValueError("sequence_length must be given with use_sequence_length=True, and only then")
    try:
        layer = to_layer(parameters, data.shape[2], **attributes, _borrow=True)
    except TypeError as error:
        raise TypeError(str(error).replace("to_layer()", "the RNN operator")) from None
    if (layer._stack.kind == "lstm") != (cell is not None):
        raise ValueError(f"state_cell must be given with mode 'lstm', and only then, got mode {attributes['mode']!r}")
    checks.array("data", data, layer.dtype)
    for name, array, width in zip(("state", "state_cell"), (state, cell), layer._stack.state_widths, strict=False):
        checks.array(name, array, layer.dtype, (layer.num_layers * layer._stack.directions, data.shape[1], width))
    # MXNet's arrays are float32 unless they are told otherwise.
    if isinstance(lengths, np.ndarray) and lengths.dtype.kind == "f" and all(n.is_integer() for n in lengths.flat):
        lengths = lengths.clip(-1, len(data) + 1).astype(np.int64)
    return layer, (data, state if cell is None else (state, cell), lengths)


def _outputs(state_outputs: bool, y: Array, final: Any) -> Array | list[Array]:
    return [y, *(final if isinstance(final, tuple) else [final])] if state_outputs else y


def _one_or_pair(values: Sequence[Any]) -> Any:
    return values[0] if len(values) == 1 else tuple(values)


def _by_name(label: str, value: Any, names: Sequence[str]) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"{label} must be a dict, got {type(value).__name__}")
    for key in value.keys() - set(names):
        raise ValueError(f"the keys of {label} must be among {', '.join(map(repr, names))}, got {key!r}")
    return value


def _length(stack: Stack) -> int:
    return sum(math.prod(parameter.shape) for parameter in stack.parameters())


def _views(stack: Stack, flat: Array) -> dict[str, Array]:
    views, end = {}, 0
    for parameter in sorted(stack.parameters(), key=lambda parameter: parameter.kind.startswith("bias")):
        start, end = end, end + math.prod(parameter.shape)
        views[parameter.name] = flat[start:end].reshape(parameter.shape)
    return views
