"""A layer for every recurrent node of a model."""

import copy
import os
import warnings
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import onnx
from google.protobuf.message import DecodeError

from fusedrnn.backends import backend_name
from fusedrnn.backends.protocol import Array
from fusedrnn.layers import checks
from fusedrnn.layers.live import Layer
from fusedrnn.onnx import nodes
from fusedrnn.onnx.constants import Scope
from fusedrnn.onnx.functions import inlined
from fusedrnn.onnx.graphs import every_node

_LARGEST_FILE = 2 << 30  # protobuf's own limit
_FOREIGN = ("DynamicQuantizeLSTM", "AttnLSTM")


class Found(NamedTuple):
    name: str
    node: onnx.NodeProto
    weights: dict[str, Array]
    layer: Layer[Any] | None
    fault: str = ""  # why there is no layer


def load(
    path: str | os.PathLike[str] | onnx.ModelProto, backend: str | None = None, *, strict: bool = True
) -> dict[str, Layer[Any]]:
    """A layer for each RNN, GRU and LSTM node, by its name, or by its first output's if it has none.

    Nodes that cannot be loaded are named in a ValueError, or without `strict` in a warning.
    """
    checks.flag("strict", strict)
    found = list(find(read(path), backend_name(backend)))
    if faults := [f"{item.node.op_type} node {item.name!r}: {item.fault}" for item in found if item.fault]:
        if strict:
            raise ValueError(f"cannot load the {'; the '.join(faults)}. With strict=False the others are loaded")
        warnings.warn(f"left out the {'; the '.join(faults)}", stacklevel=2)
    return {item.name: item.layer for item in found if item.layer}


def read(path: str | os.PathLike[str] | bytes | onnx.ModelProto) -> onnx.ModelProto:
    """With its functions inlined, and the standard domain spelt as the empty name."""
    source = "the model" if isinstance(path, bytes | onnx.ModelProto) else checks.path(path)
    if not isinstance(source, str) and checks.file_size(source) > _LARGEST_FILE:
        raise ValueError(f"{source} is larger than 2 GiB, which no ONNX model is")
    try:
        if isinstance(path, onnx.ModelProto):
            model = path
        elif isinstance(path, bytes):
            model = onnx.load_from_string(path)
        else:
            model = onnx.load(source, format="protobuf")
        if not (model.HasField("graph") and model.opset_import):
            raise ValueError("it has no graph or no operator set")
    except onnx.checker.ValidationError as error:
        raise ValueError(f"{source} keeps its weights in another file, which cannot be read: {error}") from None
    except (DecodeError, ValueError, TypeError, RuntimeError) as error:
        raise ValueError(f"{source} is cut off, damaged, or not a whole ONNX model: {error}") from None
    try:
        if _spelt_out(model):
            model = copy.deepcopy(model) if model is path else model
            for entry in _spelt_out(model):
                entry.domain = ""
        return inlined(model) if model.functions else model
    except (DecodeError, ValueError, RuntimeError, onnx.checker.ValidationError) as error:
        raise ValueError(f"{source} has functions that cannot be used: {error}") from None


def _spelt_out(model: onnx.ModelProto) -> list[onnx.NodeProto | onnx.OperatorSetIdProto]:
    steps = every_node(node for owner in [model.graph, *model.functions] for node in owner.node)
    opsets = (entry for owner in [model, *model.functions] for entry in owner.opset_import)
    return [entry for entry in [*steps, *opsets] if entry.domain == "ai.onnx"]


def find(model: onnx.ModelProto, backend: str) -> Iterator[Found]:
    opsets = {entry.domain: entry.version for entry in model.opset_import}
    taken, repeats = set[str](), Counter[str]()
    for node, scope in Scope(model.graph, opsets).walk():
        if nodes.is_recurrent(node) or node.op_type in _FOREIGN:
            name = plain = nodes.name_of(node)
            while name in taken:
                repeats[plain] += 1
                name = f"{plain}#{repeats[plain] + 1}"
            taken.add(name)
            try:
                if node.op_type in _FOREIGN:
                    raise ValueError("it is ONNX Runtime's own operator; load the model from before it was converted")
                weights = _weights(node, scope)
                yield Found(name, node, weights, nodes.to_layer(node, weights, backend))
            except (ValueError, TypeError) as error:
                yield Found(name, node, {}, None, str(error))


def _weights(node: onnx.NodeProto, scope: Scope) -> dict[str, Array]:
    weights = {}
    for role, name in nodes.inputs_of(node, nodes.WEIGHTS).items():
        try:
            weights[role] = scope.value(name)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{role} is not known, for {error}") from None
    scope.budget.spend(sum(array.size for array in weights.values()))  # a layer has copies, though nodes may share them
    return weights
