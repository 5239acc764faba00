"""The steps and batch size that recurrent nodes will have, from the shapes of the model's inputs. Nothing is run."""

import math
from collections.abc import Collection, Mapping
from functools import lru_cache

import onnx

from fusedrnn.onnx import host
from fusedrnn.onnx.dataflow import Dataflow

Shapes = tuple[tuple[str, tuple[int, ...]], ...]  # by input
_LARGEST_SHAPE_DATA = 1024  # elements; a larger initializer is a weight, of which only the shape is needed


class Sizes:
    def __init__(self, flow: Dataflow, indices: Collection[int]) -> None:
        self._flow, self._xs = flow, {index: flow.nodes[index].input[0] for index in indices}
        self._needed = flow.needed(self._xs.values())
        sources, graph = flow.sources(self._needed, self._xs.values()) - flow.stored, flow.model.graph
        tensors = (value for value in graph.input if value.name in sources and value.type.HasField("tensor_type"))
        self._open = {value.name: value.type.tensor_type for value in tensors if not _is_fixed(value.type.tensor_type)}
        self._weights = {
            tensor.name: onnx.helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
            for tensor in graph.initializer
            if math.prod(tensor.dims) > _LARGEST_SHAPE_DATA
        }
        self._infer = lru_cache(256)(self._inferred)

    @property
    def open_inputs(self) -> list[str]:
        """Those whose shapes matter, and are not fixed."""
        return list(self._open)

    def of(self, shapes: Mapping[str, tuple[int, ...]]) -> dict[int, tuple[int, int]]:
        """Without the nodes whose sizes depend on values.

        Inference takes milliseconds, and every call may have a new length. So open dimensions are rounded down to
        powers of two, unless the model refuses those.
        """
        exact = tuple((name, shapes[name]) for name in self._open if name in shapes)
        found = self._infer(tuple((name, self._rounded(name, shape)) for name, shape in exact))
        return (self._infer(exact) or {}) if found is None else found

    def _rounded(self, name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        fixed = {axis for axis, size in enumerate(self._open[name].shape.dim) if size.dim_value > 0}
        return tuple(size if axis in fixed else 1 << size.bit_length() >> 1 for axis, size in enumerate(shape))

    def _inferred(self, shapes: Shapes) -> dict[int, tuple[int, int]] | None:
        types = {name: onnx.helper.make_tensor_type_proto(self._open[name].elem_type, shape) for name, shape in shapes}
        try:
            found = host.output_shapes(self._flow.part(self._needed, {*self._xs.values()}, self._weights | types))
        except ValueError:
            return None
        sizes = {}
        for index, name in self._xs.items():
            match found[name]:
                case [int(steps), int(batch), _]:
                    sizes[index] = steps, batch
        return sizes


def _is_fixed(tensor: onnx.TypeProto.Tensor) -> bool:
    return tensor.HasField("shape") and all(size.dim_value > 0 for size in tensor.shape.dim)
