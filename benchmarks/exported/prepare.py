"""Prepares a model for the peers of exported.py. It runs in their environment, in the folder that has call.json.

python prepare.py fold MODEL        writes pinned.onnx, which has fixed shapes and constants, and folded.onnx
python prepare.py generate MODEL    writes those, and emx.c
"""

import itertools
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxscript.optimizer
import onnxslim


def fold(path: str) -> None:
    call, model = json.loads(Path("call.json").read_text()), onnx.load(path)
    constants = call.get("constants", {})
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.array(v), name) for name, v in constants.items())
    shapes = {value.name: call["shapes"][value.name] for value in model.graph.input if value.name in call["shapes"]}
    del model.graph.input[:]
    model.graph.input.extend(
        onnx.helper.make_tensor_value_info(k, onnx.TensorProto.FLOAT, v) for k, v in shapes.items()
    )
    onnx.save(model, "pinned.onnx")
    # Neither tool folds all of Silero VAD's branches without the other.
    onnx.save(onnxslim.slim(onnxscript.optimizer.optimize(model)), "folded.onnx")


def forward_only(node: onnx.NodeProto, types: dict[str, onnx.TypeProto]) -> list[onnx.NodeProto]:
    """Splits a bidirectional GRU, which emx-onnx-cgen 1.4.0 refuses, into two forward ones."""
    attributes = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
    if node.op_type != "GRU" or attributes.pop("direction", None) != b"bidirectional":
        return [node]
    nodes, numbers = list[onnx.NodeProto](), itertools.count()

    def add(operator: str, inputs: list[str], count: int = 1, **attributes: Any) -> list[str]:
        outputs = [f"{node.output[0]}_part{next(numbers)}" for _ in range(count)]
        nodes.append(onnx.helper.make_node(operator, inputs, outputs, **attributes))
        return outputs

    def gathered(name: str, indices: Sequence[int]) -> str:
        return add("Gather", [name, *add("Constant", [], value=onnx.numpy_helper.from_array(np.array(indices)))])[0]

    x, *others = node.input
    backwards = range(types[x].tensor_type.shape.dim[0].dim_value)[::-1]
    own = [[name and gathered(name, [side]) for name in others] for side in (0, 1)]
    forward = add("GRU", [x, *own[0]], 2, **attributes)
    y, last = add("GRU", [gathered(x, backwards), *own[1]], 2, **attributes)
    for output, axis, *halves in zip(node.output, (1, 0), forward, (gathered(y, backwards), last), strict=False):
        nodes.append(onnx.helper.make_node("Concat", halves, [output], axis=axis))
    return nodes


def generate() -> int:
    """The weights go in the source, and the temporaries on the stack instead of in a `malloc` for each call."""
    from emx_onnx_cgen.cli import main

    model = onnx.shape_inference.infer_shapes(onnx.load("folded.onnx"))
    types = {value.name: value.type for value in [*model.graph.input, *model.graph.value_info]}
    nodes = [part for node in model.graph.node for part in forward_only(node, types)]
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    onnx.save(onnxslim.slim(model), "emx.onnx")
    options = ["--model-name=model", "--large-weight-threshold=0", "--large-temp-threshold=0", "--restrict-arrays"]
    return main(["compile", "emx.onnx", "emx.c", *options])


if __name__ == "__main__":
    fold(sys.argv[2])
    sys.exit(generate() if sys.argv[1] == "generate" else 0)
