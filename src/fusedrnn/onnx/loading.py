"""A layer for every recurrent node of a model."""

import copy
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import onnx
from google.protobuf.message import DecodeError
from onnx import inliner

from fusedrnn.backends import backend_name
from fusedrnn.backends.protocol import Array
from fusedrnn.layers import checks
from fusedrnn.layers.live import Layer
from fusedrnn.onnx import nodes
from fusedrnn.onnx.constants import Scope, every_node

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
    """With its functions inlined."""
    try:
        if isinstance(path, onnx.ModelProto):
            model = path
        elif isinstance(path, bytes):
            model = onnx.load_from_string(path)
        elif Path(path).stat().st_size > _LARGEST_FILE:
            raise ValueError("it is larger than 2 GiB")
        else:
            model = onnx.load(Path(path), format="protobuf")
        if not (model.HasField("graph") and model.opset_import):
            raise ValueError("it has no graph or no operator set")
        return _inlined(model) if model.functions else model
    except onnx.checker.ValidationError as error:
        raise ValueError(f"{path!s} keeps its weights in another file, which cannot be read: {error}") from None
    except (DecodeError, ValueError, RuntimeError) as error:
        source = "the model" if isinstance(path, bytes | onnx.ModelProto) else str(path)
        raise ValueError(f"{source} is cut off, damaged, or not a whole ONNX model: {error}") from None


def _inlined(original: onnx.ModelProto) -> onnx.ModelProto:
    """onnx's inliner drops attributes' defaults, and passes over a function of another opset."""
    model = copy.deepcopy(original)
    functions = {(function.domain, function.name, function.overload): function for function in model.functions}
    for node in every_node([*model.graph.node, *(node for function in model.functions for node in function.node)]):
        if function := functions.get((node.domain, node.op_type, node.overload)):
            given = {attribute.name for attribute in node.attribute}
            node.attribute.extend(default for default in function.attribute_proto if default.name not in given)
    # A valid model's functions use only operators that mean the same in its own opsets.
    versions = {entry.domain: entry.version for entry in model.opset_import}
    for entry in (entry for function in model.functions for entry in function.opset_import):
        if entry.domain not in versions:
            versions[entry.domain] = entry.version
            model.opset_import.append(entry)
        entry.version = versions[entry.domain]
    return inliner.inline_local_functions(model)


def find(model: onnx.ModelProto, backend: str) -> Iterator[Found]:
    opsets = {"" if entry.domain == "ai.onnx" else entry.domain: entry.version for entry in model.opset_import}
    taken: set[str] = set()
    for node, scope in Scope(model.graph, opsets).walk():
        if nodes.is_recurrent(node) or node.op_type in _FOREIGN:
            name, repeat = nodes.name_of(node), 1
            while name in taken:
                name = f"{nodes.name_of(node)}#{(repeat := repeat + 1)}"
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
            reason = "its graph has a cycle, or is too deep" if isinstance(error, RecursionError) else error
            raise ValueError(f"{role} is not known, for {reason}") from None
    return weights
