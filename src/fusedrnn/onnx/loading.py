"""Reads a model, and makes a layer of each of its recurrent nodes."""

import copy
import os
import warnings
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import onnx
from google.protobuf.message import DecodeError

from fusedrnn.backends import backend_name
from fusedrnn.backends.protocol import Array
from fusedrnn.layers import checks
from fusedrnn.layers.live import Layer
from fusedrnn.onnx import external, nodes
from fusedrnn.onnx.constants import Scope
from fusedrnn.onnx.functions import inlined
from fusedrnn.onnx.graphs import nodes_of

_LARGEST_FILE = 2 << 30  # protobuf's own limit
_FOREIGN = ("DynamicQuantizeLSTM", "AttnLSTM")

Source: TypeAlias = str | os.PathLike[str] | bytes | onnx.ModelProto


class DeclinedError(ValueError):
    """The model may be sound, but only ONNX Runtime can run it."""


class Found(NamedTuple):
    name: str
    node: onnx.NodeProto
    weights: dict[str, Array]
    layer: Layer[Any] | None
    fault: str = ""  # why there is no layer


def load(
    path: str | os.PathLike[str] | onnx.ModelProto, backend: str | None = None, *, strict: bool = True
) -> dict[str, Layer[Any]]:
    """Returns a layer for each RNN, GRU and LSTM node, by its name, or by its first output's if it has none.

    Nodes that cannot be loaded are named in a ValueError, or without `strict` in a warning. A model with no such
    node gives a warning too.
    """
    checks.flag("strict", strict)
    found = list(find(read(path), backend_name(backend)))
    if not found:
        warnings.warn(f"no layer was loaded: {why_no_node(path)}", stacklevel=2)
    if faults := [f"{item.node.op_type} node {item.name!r}: {item.fault}" for item in found if item.fault]:
        if strict:
            raise ValueError(f"cannot load the {'; the '.join(faults)}. With strict=False the others are loaded")
        warnings.warn(f"left out the {'; the '.join(faults)}", stacklevel=2)
    return {item.name: item.layer for item in found if item.layer}


def read(path: Source) -> onnx.ModelProto:
    """Returns the normalised model, with its external data if it comes from a file."""
    model = parse(path)
    if not isinstance(path, bytes | onnx.ModelProto):
        external.load(model, checks.path(path))
    return normalised(model, path)


def parse(path: Source) -> onnx.ModelProto:
    """Returns the model as it is stored, without its external data."""
    data: Any = path
    if not isinstance(path, bytes | onnx.ModelProto):
        if checks.file_size(file := checks.path(path)) > _LARGEST_FILE:
            raise ValueError(f"{file} is larger than 2 GiB, which no ONNX model is")
        data = file.read_bytes()
    if isinstance(data, bytes) and data[4:8] == b"ORTM":
        raise DeclinedError(f"{_title(path)} is in the ORT format, which only ONNX Runtime reads")
    try:
        model = onnx.load_from_string(data) if isinstance(data, bytes) else data
        if not (model.HasField("graph") and model.opset_import):
            raise ValueError("it has no graph or no operator set")
    except (DecodeError, ValueError, TypeError, RuntimeError) as error:
        raise ValueError(f"{_title(path)} is cut off, damaged, or not a whole ONNX model: {error}") from None
    return model


def normalised(model: onnx.ModelProto, path: Source) -> onnx.ModelProto:
    """Inlines the model's functions, and renames the domain "ai.onnx" to its other name, the empty string."""
    try:
        if _with_long_domain(model):
            model = copy.deepcopy(model) if model is path else model
            for entry in _with_long_domain(model):
                entry.domain = ""
        return inlined(model) if model.functions else model
    except (DecodeError, ValueError, RuntimeError, onnx.checker.ValidationError) as error:
        raise ValueError(f"{_title(path)} has functions that cannot be used: {error}") from None


def has_recurrent_node(model: onnx.ModelProto) -> bool:
    return any(node.op_type in nodes.OPERATORS for node in nodes_of(model))


def why_no_node(path: Source) -> str:
    return (
        f"{_title(path)} has no RNN, GRU or LSTM node. If it is recurrent, its exporter wrote the cells out "
        "as other operators, such as MatMul and Sigmoid, or as a Loop or Scan"
    )


def _title(path: Source) -> str:
    return "the model" if isinstance(path, bytes | onnx.ModelProto) else str(checks.path(path))


def _with_long_domain(model: onnx.ModelProto) -> list[onnx.NodeProto | onnx.OperatorSetIdProto]:
    opsets = (entry for owner in [model, *model.functions] for entry in owner.opset_import)
    return [entry for entry in [*nodes_of(model), *opsets] if entry.domain == "ai.onnx"]


def is_listed(node: onnx.NodeProto) -> bool:
    """Whether `find` yields this node."""
    return nodes.is_recurrent(node) or node.op_type in _FOREIGN


def find(model: onnx.ModelProto, backend: str) -> Iterator[Found]:
    opsets = {entry.domain: entry.version for entry in model.opset_import}
    taken, repeats = set[str](), Counter[str]()
    for node, scope in Scope(model.graph, opsets).walk():
        if is_listed(node):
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
