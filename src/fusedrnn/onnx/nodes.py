"""Converts one node's attributes and weights to a layer, and back. An input's *role* is its name in `INPUTS`."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import onnx

from fusedrnn.backends.protocol import Array
from fusedrnn.backends.stack import Stack
from fusedrnn.cells.variants import GRU, GRU_RESET_BEFORE, LSTM, RNN_TANH
from fusedrnn.layers import checks
from fusedrnn.layers.live import Layer, layer_over
from fusedrnn.layers.options import ACTIVATIONS, checked_stack

OPERATORS = ("RNN", "GRU", "LSTM")
INPUTS = ("X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P")
WEIGHTS = ("W", "R", "B", "P")
OPERANDS = tuple(role for role in INPUTS if role not in WEIGHTS)

_OUR_GATES = {"rnn": "h", "gru": "rzn", "lstm": "ifgo"}
_THEIR_GATES = {"rnn": "h", "gru": "zrn", "lstm": "iofg"}
_THEIR_NAMES = {name: name.title().replace("_", "") for name in ACTIVATIONS}
_ATTRIBUTES = {
    **dict.fromkeys(["activation_alpha", "activation_beta"], ("FLOATS", "INTS")),
    # Versions before 7 say with `output_sequence` whether Y is wanted.
    **dict.fromkeys(["hidden_size", "layout", "output_sequence"], ("INT",)),
    "activations": ("STRINGS",),
    "clip": ("FLOAT", "INT"),
    "direction": ("STRING",),
}
_OWN_ATTRIBUTES = {"RNN": {}, "GRU": {"linear_before_reset": ("INT",)}, "LSTM": {"input_forget": ("INT",)}}


def is_recurrent(node: onnx.NodeProto) -> bool:
    return node.op_type in OPERATORS and not node.domain


def name_of(node: onnx.NodeProto) -> str:
    return str(node.name or next(filter(None, node.output), node.op_type))


def inputs_of(node: onnx.NodeProto, roles: Collection[str]) -> dict[str, str]:
    """The names of the values that the node has in these roles."""
    return {role: name for role, name in zip(INPUTS, node.input, strict=False) if name and role in roles}


def to_layer(
    node: onnx.NodeProto, weights: Mapping[str, Array], backend: str | None, share_plans: bool = False
) -> Layer[Any]:
    """`weights` has W and R, and perhaps B and P. The layer copies them."""
    stack, parts, batch_first = translated(node, weights)
    for name, array in weights.items():
        if "float" not in array.dtype.name:
            raise ValueError(f"{name} must be of floats, got {array.dtype}")
        if array.dtype == np.float64 and stack.dtype != "float64":
            raise ValueError(f"{name} must have W's type, {weights['W'].dtype}, got float64")
    arrays = {parameter.name: parts[parameter.kind][parameter.direction] for parameter in stack.parameters()}
    return layer_over(stack, arrays, batch_first, 0, backend, share_plans)


def translated(node: onnx.NodeProto, weights: Mapping[str, Array]) -> tuple[Stack, dict[str, Array], bool]:
    """Returns the node's stack, its parameters by kind with the directions first, and whether the batch comes first."""
    attributes = _attributes(node)
    if any(node.input[(most := len(INPUTS) if node.op_type == "LSTM" else INPUTS.index("initial_c")) :]):
        raise ValueError(f"it may have at most {most} inputs, got {len(node.input)}")
    if not any(node.input[:1]):
        raise ValueError("it has no input X")
    for name in ("W", "R"):
        if name not in weights or weights[name].ndim != 3:
            raise ValueError(f"{name} must have 3 dimensions, got {weights[name].shape if name in weights else None}")
    stack = _stack(node.op_type, attributes, weights)

    rows, hidden = stack.gates * stack.hidden_size, stack.hidden_size
    shapes = {"W": (rows, stack.input_size), "R": (rows, hidden), "B": (2 * rows,), "P": (3 * hidden,)}
    for name, array in weights.items():
        if array.shape != (stack.directions, *shapes[name]):
            raise ValueError(f"{name} must have shape {(stack.directions, *shapes[name])}, got {array.shape}")

    parts = {"weight_ih": weights["W"], "weight_hh": weights["R"]}
    if stack.bias:
        parts["bias_ih"], parts["bias_hh"] = np.split(weights["B"], 2, axis=1)
    parts = {
        kind: _reorder_gates(array, _THEIR_GATES[stack.kind], _OUR_GATES[stack.kind]) for kind, array in parts.items()
    }
    if stack.peepholes:
        parts |= {f"peephole_{g}": part.copy() for g, part in zip("iof", np.split(weights["P"], 3, 1), strict=True)}
    return stack, parts, _switch(attributes, "layout")


def _stack(operator: str, attributes: Mapping[str, Any], weights: Mapping[str, Array]) -> Stack:
    cell = {"RNN": RNN_TANH, "LSTM": LSTM}.get(operator)
    direction = checks.choice(
        "direction", attributes.get("direction", "forward"), ("forward", "reverse", "bidirectional")
    )
    hidden, directions = attributes.get("hidden_size", weights["R"].shape[2]), 1 + (direction == "bidirectional")
    activations = _activations(attributes)
    if operator == "RNN" and len(activations) == 2:  # the specification's default has two, whatever the direction
        activations = activations[:directions]
    return checked_stack(
        cell or (GRU if _switch(attributes, "linear_before_reset") else GRU_RESET_BEFORE),
        *(weights["W"].shape[2], hidden, hidden, 1, directions),
        bias="B" in weights,
        dtype="float64" if weights["W"].dtype == np.float64 else "float32",
        reverse=direction == "reverse",
        activations=activations or None,
        clip=attributes.get("clip"),
        peepholes="P" in weights,
        coupled=_switch(attributes, "input_forget"),
    )


def _activations(attributes: Mapping[str, Any]) -> list[tuple[Any, ...]]:
    """Alphas and betas are used up, in order, by the activations that take one."""
    supplies = [iter(attributes.get(f"activation_{name}", [])) for name in ("alpha", "beta")]
    ours = {theirs.lower(): name for name, theirs in _THEIR_NAMES.items()}
    chosen = []
    for theirs in attributes.get("activations", []):
        if (name := ours.get(str(theirs).lower())) is None:
            raise ValueError(
                f"it has the activation {theirs!r}, which is not one of {', '.join(_THEIR_NAMES.values())}"
            )
        chosen.append((name, *map(next, supplies, ACTIVATIONS[name])))
    if any(any(supply) for supply in supplies):  # some exporters pad with zeros
        raise ValueError("it has an activation_alpha or activation_beta that no activation takes")
    return chosen


def has_disputed_default(node: onnx.NodeProto) -> bool:
    """Whether an alpha or beta is missing that ONNX Runtime takes as 0, and a layer as its operator's default."""
    attributes = _attributes(node)
    given = [len(attributes.get(f"activation_{name}", [])) for name in ("alpha", "beta")]
    for name, *parameters in _activations(attributes):
        given = [count - (place < len(parameters)) for place, count in enumerate(given)]
        if name in ("affine", "scaled_tanh", "thresholded_relu") and min(given[: len(parameters)]) < 0:
            return True
    return False


def _switch(attributes: Mapping[str, Any], name: str) -> bool:
    return bool(checks.integer(name, attributes.get(name, 0), 0, 1))


def _attributes(node: onnx.NodeProto) -> dict[str, Any]:
    known, values = _ATTRIBUTES | _OWN_ATTRIBUTES[node.op_type], {}
    for attribute in node.attribute:
        name, kind = attribute.name, onnx.AttributeProto.AttributeType.Name(attribute.type)
        if name not in known:
            raise ValueError(f"it has the unknown attribute {name!r}")
        if name in values:
            raise ValueError(f"it has the attribute {name} twice")
        if kind not in known[name]:
            raise ValueError(f"{name} must be of type {known[name][0]}, got {kind}")
        values[name] = _value(attribute)
    return values


def _value(attribute: onnx.AttributeProto) -> Any:
    def decoded(value: Any) -> Any:
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    value = onnx.helper.get_attribute_value(attribute)
    return list(map(decoded, value)) if isinstance(value, list) else decoded(value)


def _reorder_gates(array: Array, old: str, new: str) -> Array:
    gates = np.split(array, len(old), axis=1)
    return np.concatenate([gates[old.index(gate)] for gate in new], axis=1)


def attributes_of(stack: Stack) -> dict[str, Any]:
    if stack.kind == "custom" or stack.zoneout:
        raise ValueError(
            f"ONNX's recurrent operators cannot have {'zoneout' if stack.zoneout else 'a cell of their own'}"
        )
    for name, present in {"proj_size": stack.cell.projects, "state_clip": stack.state_clip}.items():
        if present:
            raise ValueError(f"ONNX's LSTM has nothing like {name}, which this layer has")
    direction = "bidirectional" if stack.directions == 2 else "reverse" if stack.reverse else "forward"
    chosen = [choice for index in range(stack.directions) for choice in stack.activations_of(index)]
    attributes = {
        "hidden_size": stack.hidden_size,
        "direction": direction,
        "activations": [_THEIR_NAMES[name] for name, *_ in chosen],
        "activation_alpha": [choice[1] for choice in chosen if choice[1:]],
        "activation_beta": [choice[2] for choice in chosen if choice[2:]],
        "clip": stack.clip,
        "linear_before_reset": int(stack.cell == GRU),
        "input_forget": int(stack.coupled),
    }
    return {name: value for name, value in attributes.items() if value}


def weights_of(layer: Layer[Any], number: int) -> dict[str, Array]:
    """The weights of one layer of the stack, by role."""
    stack, suffixes = layer._stack, ("", "_reverse")[: layer._stack.directions]

    def both(kind: str) -> Array:
        absent = np.zeros(stack.hidden_size, stack.dtype)  # a coupled forget gate has no peephole
        return np.stack([layer.params.get(f"{kind}_l{number}{suffix}", absent) for suffix in suffixes])

    def reordered(kind: str) -> Array:
        return _reorder_gates(both(kind), _OUR_GATES[stack.kind], _THEIR_GATES[stack.kind])

    if stack.skip_input and number == 0:  # ONNX's operators always multiply
        input_weights = np.tile(np.eye(stack.hidden_size, dtype=stack.dtype), (stack.directions, stack.gates, 1))
    else:
        input_weights = reordered("weight_ih")
    weights = {"W": input_weights, "R": reordered("weight_hh")}
    if stack.bias:
        weights["B"] = np.hstack([reordered("bias_ih"), reordered("bias_hh")])
    if stack.peepholes:
        weights["P"] = np.hstack([both(f"peephole_{gate}") for gate in "iof"])
    return weights
