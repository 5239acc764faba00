"""Checks `compile`'s shapes, constants and state against what a model declares of its inputs."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from fusedrnn.backends.protocol import Array
from fusedrnn.layers import checks

Shapes = dict[str, tuple[int, ...]]

FLOAT32 = np.dtype(np.float32)
BATCH = re.compile(r"^[nb]$|batch", re.IGNORECASE)  # finds the batch among the names of open dimensions


def by_name(argument: str, given: Any, allowed: Sequence[str]) -> dict[str, Any]:
    if not isinstance(given, Mapping | None):
        raise TypeError(f"{argument} must be a dict by input name, got {type(given).__name__}")
    for name in (name for name in given or {} if name not in allowed):
        raise ValueError(f"{argument} must name inputs among {list(allowed)}, got {name!r}")
    return dict(given or {})


def fixed_inputs(graph: onnx.GraphProto, shapes: Any, constants: Any) -> tuple[Shapes, dict[str, Array]]:
    """Returns the shape of each input that a run is given, in the graph's order, and the value of each constant one.

    An input with an initializer keeps that value, unless it is named. A named dimension need be given only once.
    """
    declared = {value.name: value.type.tensor_type for value in graph.input}
    shapes, constants = by_name("shapes", shapes, list(declared)), by_name("constants", constants, list(declared))
    for name in shapes.keys() & constants.keys():
        raise ValueError(f"{name!r} must be in shapes or in constants, got it in both")
    values = {name: _value(name, value, declared[name]) for name, value in constants.items()}
    given = {name: _shape(name, shape) for name, shape in shapes.items()}

    named_sizes: dict[str, int] = {}
    for name, shape in (given | {name: value.shape for name, value in values.items()}).items():
        dimensions = declared[name].shape.dim if declared[name].HasField("shape") else None
        if dimensions is not None:
            wanted = [d.dim_value if d.dim_value > 0 else size for d, size in zip(dimensions, shape, strict=False)]
            if len(dimensions) != len(shape) or tuple(wanted) != shape:
                raise ValueError(f"{name!r} must have the shape {_written(dimensions)}, got {shape}")
            named_sizes |= {d.dim_param: size for d, size in zip(dimensions, shape, strict=True) if d.dim_param}

    optional, found = {tensor.name for tensor in graph.initializer} - given.keys(), {}
    for name, tensor in declared.items():
        if name in values or name in optional:
            continue
        if tensor.elem_type != onnx.TensorProto.FLOAT:
            raise ValueError(f"the input {name!r} is not of float32, so its value must be given in constants")
        sizes = [d.dim_value if d.HasField("dim_value") else named_sizes.get(d.dim_param, -1) for d in tensor.shape.dim]
        if name not in given and (not tensor.HasField("shape") or min(sizes, default=0) < 0):
            raise ValueError(f"shapes must have {name!r}, since the model leaves it open: {_written(tensor.shape.dim)}")
        found[name] = given.get(name, tuple(sizes))
    return found, values


def _written(dimensions: Sequence[Any]) -> str:
    return f"({', '.join(str(d.dim_value or d.dim_param or '?') for d in dimensions)})"


def _shape(name: str, shape: Any) -> tuple[int, ...]:
    if not isinstance(shape, tuple | list):
        raise TypeError(f"shapes[{name!r}] must be a tuple of integers, got {shape!r:.80}")
    return tuple(checks.integer(f"each of shapes[{name!r}]", size, 0) for size in shape)


def _value(name: str, value: Any, declared: Any) -> Array:
    if declared.elem_type not in onnx.helper.get_all_tensor_dtypes():
        raise ValueError(f"the input {name!r} is no tensor of a known type")
    dtype = onnx.helper.tensor_dtype_to_np_dtype(declared.elem_type)
    try:
        with np.errstate(all="ignore"):
            array: Array = np.array(value, order="C").astype(dtype)
    except (TypeError, ValueError, OverflowError):
        raise TypeError(f"constants[{name!r}] must be numbers of type {dtype}, got {value!r:.80}") from None
    if array.dtype.kind in "biu" and not np.array_equal(array, value):
        raise ValueError(f"constants[{name!r}] must be numbers that {dtype} holds exactly, got {value!r:.80}")
    is_one_of_several = not array.ndim and [d.dim_value for d in declared.shape.dim] == [1] * len(declared.shape.dim)
    return array.reshape([1] * len(declared.shape.dim)) if is_one_of_several else array


def float32_array(name: str, value: Any) -> Array:
    if isinstance(value, np.ndarray) and value.dtype != FLOAT32:
        raise TypeError(f"{name} must be of float32, got {value.dtype}")
    return checks.array(name, value, FLOAT32)


def checked_input(name: str, value: Any, shape: tuple[int, ...]) -> Array:
    """Returns the array as compiled code needs it, which is a copy unless it is C-contiguous."""
    return np.asarray(checks.array(name, float32_array(name, value), FLOAT32, shape), order="C")


def made_contiguous(value: Any, shape: tuple[int, ...]) -> Any:
    """Copies an array of that shape unless it is C-contiguous. Anything else is left for the checks."""
    return np.asarray(value, order="C") if type(value) is np.ndarray and value.shape == shape else value
