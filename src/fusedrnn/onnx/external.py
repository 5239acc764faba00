"""Reads external data, which is the tensors that a model keeps in other files.

onnx's own reader refuses every link, so it cannot open a model in Hugging Face's cache. This follows ONNX Runtime.
"""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from onnx.external_data_helper import uses_external_data

from fusedrnn.layers import checks
from fusedrnn.onnx.graphs import nodes_of, subgraphs


def every_tensor(model: onnx.ModelProto) -> list[onnx.TensorProto]:
    """The tensors in all of the model's graphs and functions."""
    steps = list(nodes_of(model))
    graphs = [model.graph, *(graph for node in steps for graph in subgraphs(node))]
    attributes = [attribute for node in steps for attribute in node.attribute]
    sparse = [*(one for graph in graphs for one in graph.sparse_initializer), *(a.sparse_tensor for a in attributes)]
    found = [tensor for graph in graphs for tensor in graph.initializer]
    found += [tensor for attribute in attributes for tensor in (attribute.t, *attribute.tensors)]
    found += [tensor for one in sparse for tensor in (one.values, one.indices)]
    return [tensor for tensor in found if tensor.data_type or uses_external_data(tensor)]  # the others are absent


def tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """The tensors whose data is still in another file."""
    return filter(uses_external_data, every_tensor(model))


def file_of(tensor: onnx.TensorProto, path: Path) -> Path:
    """The real path of the tensor's file, where `path` is the model's.

    Links are followed, but must end in the model's folder, or if the model is a link too, in that of its target.
    """
    location = _entries(tensor).get("location", "")
    file, folders = Path(os.path.realpath(path.parent / location)), (path.parent.resolve(), path.resolve().parent)
    if Path(location).is_absolute() or not any(map(file.is_relative_to, folders)):
        raise ValueError(f"{location!r} leads outside the model's folder")
    return file


def load(model: onnx.ModelProto, path: Path) -> None:
    """Reads all external data into the model, whose own file is `path`."""
    for tensor in tensors(model):
        try:
            file, entries = file_of(tensor, path), _entries(tensor)
            offset, size = int(entries.get("offset", 0)), checks.file_size(file)
            length = int(entries.get("length", 0)) or _size(tensor)
            if not 0 <= offset <= offset + length <= size:
                raise ValueError(f"{tensor.name!r} has {length:,} bytes from {offset:,}, and {file} only {size:,}")
            with file.open("rb") as opened:
                opened.seek(offset)
                fill(tensor, opened.read(length))
        except (OSError, ValueError, TypeError) as error:
            raise ValueError(f"{path} keeps its weights in another file, which cannot be read: {error}") from None


def fill(tensor: onnx.TensorProto, data: bytes) -> None:
    tensor.raw_data, tensor.data_location = data, onnx.TensorProto.DEFAULT
    tensor.ClearField("external_data")


def _entries(tensor: onnx.TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def _size(tensor: onnx.TensorProto) -> int:
    """The tensor's size in bytes. Types such as INT4 hold several elements in a byte."""
    if tensor.data_type not in onnx.helper.get_all_tensor_dtypes():
        raise ValueError(f"{tensor.name!r} has the unknown type {tensor.data_type}")
    eight = onnx.numpy_helper.from_array(np.zeros(8, onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)))
    return int(-(-math.prod(tensor.dims) * len(eight.raw_data) // 8))
