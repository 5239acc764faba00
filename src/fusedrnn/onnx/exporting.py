"""Exports a layer as an ONNX model, with one standard node for each layer of the stack."""

import os
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from fusedrnn.backends.protocol import Array
from fusedrnn.layers import checks
from fusedrnn.layers.live import Layer
from fusedrnn.onnx import nodes
from fusedrnn.runtime.files import write_atomically

_OPSET, _IR_VERSION = 14, 8


def export(
    layer: Layer[Any], path: str | os.PathLike[str] | None = None, *, state: bool = False, lengths: bool = False
) -> onnx.ModelProto:
    """Returns the layer as a model, and also writes it to `path` if there is one.

    Its inputs are x; with `state`, h0 and an LSTM's c0; and with `lengths`, int32 lengths. Its outputs are y, h and
    an LSTM's c. All are shaped as in a batched call of the layer, with any T and N.
    """
    if not isinstance(layer, Layer):
        raise TypeError(f"layer must be a fusedrnn.GRU, LSTM or RNN, got {type(layer).__name__}")
    stack, state, lengths = layer._stack, checks.flag("state", state), checks.flag("lengths", lengths)
    attributes, states, numbers = nodes.attributes_of(stack), "hc"[: len(stack.state_widths)], range(stack.layers)
    width, steps, constants = stack.directions * stack.hidden_size, [], dict[str, Array]()

    def add(operator: str, inputs: list[str], outputs: list[str], **options: Any) -> str:
        steps.append(helper.make_node(operator, inputs, outputs, name=f"{operator}_{outputs[0]}", **options))
        return outputs[0]

    x = add("Transpose", ["x"], ["x_by_step"], perm=[1, 0, 2]) if layer.batch_first else "x"
    for name in states if state else "":
        add("Split", [f"{name}0"], [f"{name}0_{number}" for number in numbers], axis=0)
    constants["shape"] = np.array([0, 0, width], np.int64)
    for number in numbers:
        weights = nodes.weights_of(layer, number)
        constants |= {f"{role}{number}": array for role, array in weights.items()}
        given = {"X": x, "sequence_lens": "lengths" * lengths} | {role: f"{role}{number}" for role in weights}
        given |= {f"initial_{name}": f"{name}0_{number}" for name in states if state}
        inputs = [given.get(role, "") for role in nodes.INPUTS[: 8 if stack.kind == "lstm" else 6]]
        y = add(stack.kind.upper(), inputs, [f"{name}_{number}" for name in "y" + states], **attributes)
        on_top = number == stack.layers - 1
        order = [2, 0, 1, 3] if on_top and layer.batch_first else [0, 2, 1, 3]
        y = add("Transpose", [y], [f"y_{number}_by_row"], perm=order)
        x = add("Reshape", [y, "shape"], ["y" if on_top else f"x_{number + 1}"])
    for name in states:
        add("Concat", [f"{name}_{number}" for number in numbers], [name], axis=0)

    def value(name: str, *shape: int | str) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(layer.dtype), shape)

    axes, state_shape = "NT" if layer.batch_first else "TN", (stack.layers * stack.directions, "N", stack.hidden_size)
    sources = [value("x", *axes, stack.input_size), *(value(f"{name}0", *state_shape) for name in states if state)]
    sources += [helper.make_tensor_value_info("lengths", onnx.TensorProto.INT32, ["N"])] * lengths
    results = [value("y", *axes, width), *(value(name, *state_shape) for name in states)]
    tensors = [numpy_helper.from_array(array, name) for name, array in constants.items()]
    model = helper.make_model(
        helper.make_graph(steps, stack.kind, sources, results, tensors),
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
        producer_name="fusedrnn",
    )
    if path is not None:
        write_atomically(checks.path(path), model.SerializeToString())
    return model
