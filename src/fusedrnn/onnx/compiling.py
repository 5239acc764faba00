"""From a model and its fixed shapes to compiled code, by way of the cache."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx
import safetensors.numpy

from fusedrnn.backends.protocol import Array
from fusedrnn.graph.compiler import compile_graph, multiply_adds
from fusedrnn.graph.executable import Executable
from fusedrnn.graph.passes.narrowing import Narrowing
from fusedrnn.jit import cache
from fusedrnn.jit.library import digest_of_sources
from fusedrnn.kernels.primitives.panels import Format
from fusedrnn.layers.precisions import narrowed
from fusedrnn.onnx.importing import imported
from fusedrnn.onnx.operators.context import Variable
from fusedrnn.runtime import debug

_GENERATOR = digest_of_sources("jit", "cells", "kernels", "graph", "backends", "layers", "onnx")
_FEWEST_NARROWED = 4096  # weights; a smaller matrix gains nothing


class Output(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    value: Array | None  # unless the code computes it


class Compilation(NamedTuple):
    executable: Executable
    outputs: dict[str, Output]
    multiply_adds: int


class TooLargeError(ValueError):
    """A run is so large that compiled code would not be the fastest."""

    @classmethod
    def check(cls, what: str, count: int, most: float) -> None:
        if count > most:
            raise cls(f"a run takes at least {count:,} {what}, and compiled code is faster only up to {most:,}")


def compilation(
    model: onnx.ModelProto,
    shapes: Mapping[str, tuple[int, ...]],
    fixed: Mapping[str, Array],
    precision: str,
    format: Format,
    most_multiply_adds: float = np.inf,
) -> Compilation:
    """The model must have its external data, and no functions. Raises ValueError if it cannot be compiled."""
    values = {name: (array.dtype.str, array.shape, array.tobytes()) for name, array in fixed.items()}
    identity = repr((_GENERATOR, onnx.__version__, format, precision, dict(shapes), values)).encode()
    digest = hashlib.sha256(identity + model.SerializeToString(deterministic=True)).hexdigest()
    entry = f"model-{digest[:32]}{cache.SUFFIX}"
    if _GENERATOR and debug.level() < debug.DUMP and (stored := cache.read(entry)):
        TooLargeError.check("multiply-adds", (found := _decoded(stored)).multiply_adds, most_multiply_adds)
        debug.log(f"loaded {entry} from the cache")
        return found

    graph, results, _ = imported(model, shapes, fixed)
    TooLargeError.check("multiply-adds", work := multiply_adds(graph), most_multiply_adds)
    outputs = {
        name: Output(value.shape, value.dtype.name, None if isinstance(value, Variable) else np.array(value, order="C"))
        for name, value in results.items()
    }
    compiled = Compilation(compile_graph(graph, format, narrowing_to(precision)), outputs, work)
    dtypes = [output.value.dtype for output in outputs.values() if output.value is not None]
    if _GENERATOR and all(dtype.kind in "biuf" and dtype.isbuiltin == 1 for dtype in dtypes):  # as safetensors needs
        cache.write(entry, _encoded(compiled))
    return compiled


def narrowing_to(precision: str) -> Narrowing | None:
    if precision == "float32":
        return None
    return lambda matrix: narrowed(matrix, precision) if matrix.size >= _FEWEST_NARROWED else None


def _encoded(compiled: Compilation) -> bytes:
    executable, outputs, work = compiled
    described = {name: output[:2] for name, output in outputs.items()}
    text = json.dumps([executable._replace(constants=None)._asdict(), described, work])  # type: ignore[arg-type]
    values = {f"output {name}": output.value.ravel() for name, output in outputs.items() if output.value is not None}
    return safetensors.numpy.save(values | {"constants": executable.constants, "": np.frombuffer(text.encode(), "B")})


def _decoded(stored: bytes) -> Compilation:
    arrays: dict[str, Any] = safetensors.numpy.load(stored)
    fields, described, work = json.loads(arrays[""].tobytes())
    outputs = {
        name: Output(tuple(shape), dtype, arrays[key].reshape(shape) if (key := f"output {name}") in arrays else None)
        for name, (shape, dtype) in described.items()
    }
    return Compilation(Executable(**fields | {"constants": arrays["constants"]}), outputs, work)
