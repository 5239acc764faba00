"""ONNX's `Backend` interface. Recurrent nodes run on our layers, and the others on onnx's reference operators."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx
from onnx.backend import base
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun
from onnx.reference.ops import load_op

from fusedrnn.backends import backend_name
from fusedrnn.backends.protocol import Array
from fusedrnn.layers.base import Recurrent
from fusedrnn.onnx import loading, nodes, running
from fusedrnn.onnx.constants import FIRST_QUANTISING_OPSET, SIMPLE_OPERATORS
from fusedrnn.onnx.graphs import as_graph, every_node

_KNOWN = {*nodes.OPERATORS, *SIMPLE_OPERATORS, "If"}
_RUNNERS_OPTIONS = {"rtol", "atol", "opset_version"}  # which ONNX's test runner passes on


class _Recurrent(OpRun):  # type: ignore[misc]
    op_domain, backend = "", "native"
    _frozen: tuple[list[Array], Recurrent[Any]] | None = None

    def _run(self, *arrays: Array | None, **_: Any) -> tuple[Array, ...]:
        inputs = {role: array for role, array in zip(nodes.INPUTS, arrays, strict=False) if array is not None}
        try:
            layer = self._layer({role: np.asarray(inputs[role]) for role in nodes.WEIGHTS if role in inputs})
            return tuple(map(np.ascontiguousarray, running.call(layer, inputs)))
        except (ValueError, TypeError) as error:
            raise ValueError(f"{self.onnx_node.op_type} node {nodes.name_of(self.onnx_node)!r}: {error}") from None

    def _layer(self, weights: Mapping[str, Array]) -> Recurrent[Any]:
        """Weights are packed once only if nothing can change them."""
        arrays, known = list(weights.values()), self._frozen
        if known and list(map(id, known[0])) == list(map(id, arrays)):
            return known[1]
        layer = nodes.to_layer(self.onnx_node, weights, self.backend, share_plans=True)
        if not all(map(_immutable, arrays)):
            return layer
        self._frozen = known = (arrays, layer.freeze())
        return known[1]


def _immutable(memory: Any) -> bool:
    return _immutable(memory.base) if isinstance(memory, np.ndarray) else isinstance(memory, bytes)


def _unknown_operators(model: onnx.ModelProto) -> str:
    found = {str(n.op_type) for n in every_node(model.graph.node) if n.op_type not in _KNOWN or n.domain}
    return ", ".join(sorted(found))


def _older_quantisers(model: onnx.ModelProto) -> list[type]:
    """onnx cannot evaluate the quantising operators of older opsets, so their newest versions stand in."""
    if any(not entry.domain and entry.version >= FIRST_QUANTISING_OPSET for entry in model.opset_import):
        return []
    return [type(name, (load_op("", name),), {"op_domain": ""}) for name in ("QuantizeLinear", "DequantizeLinear")]


@contextmanager
def _as_the_models_fault(verb: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # the evaluator raises whatever Python and NumPy do
        cause = error if type(error) is ValueError else f"{type(error).__name__}: {error}"
        raise ValueError(f"the model cannot be {verb}: {cause}") from error


class _Prepared(base.BackendRep):  # type: ignore[misc]
    def __init__(self, model: onnx.ModelProto, backend: str) -> None:
        if unknown := _unknown_operators(model):
            raise ValueError(f"this back end is for recurrent nodes and what joins them, and cannot run {unknown}")
        operators = [type(name, (_Recurrent,), {"backend": backend}) for name in nodes.OPERATORS]
        with _as_the_models_fault("prepared"):
            self._evaluator = ReferenceEvaluator(model, new_ops=operators + _older_quantisers(model))
            self._outputs = base.namedtupledict("Outputs", [value.name for value in model.graph.output])
        defaults = {tensor.name for tensor in model.graph.initializer}
        self._inputs = [value.name for value in model.graph.input if value.name not in defaults]
        self._accepted = {value.name for value in model.graph.input}

    def run(self, inputs: Array | Sequence[Array] | Mapping[str, Array]) -> Any:
        """Takes the inputs in order or by name. The outputs can be indexed either way."""
        if not isinstance(inputs, Mapping):
            arrays = [inputs] if isinstance(inputs, np.ndarray) else inputs
            if not isinstance(arrays, Sequence):
                raise TypeError(f"inputs must be a list or a dict of arrays, got {type(inputs).__name__}")
            if len(arrays) != len(self._inputs):
                raise ValueError(f"inputs must be the {len(self._inputs)} arrays {self._inputs}, got {len(arrays)}")
            inputs = dict(zip(self._inputs, arrays, strict=True))
        for name in self._inputs - inputs.keys():
            raise ValueError(f"inputs must have {name!r}, got {list(inputs)}")
        for name in inputs.keys() - self._accepted:
            raise ValueError(f"inputs must be among {sorted(self._accepted, key=str)}, got {name!r}")
        with _as_the_models_fault("run"):
            return self._outputs(*self._evaluator.run(None, dict(inputs)))


class Backend(base.Backend):  # type: ignore[misc]
    """Runs models of recurrent nodes and simple operators. `backend=` chooses the back end, as for a layer."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return isinstance(device, str) and device == "CPU"

    @classmethod
    def is_compatible(cls, model: Any, device: str = "CPU", **_: Any) -> bool:
        return cls.supports_device(device) and not _unknown_operators(loading.read(model))

    @classmethod
    def prepare(cls, model: Any, device: str = "CPU", backend: str | None = None, **options: Any) -> _Prepared:
        for name in options.keys() - _RUNNERS_OPTIONS:
            raise TypeError(f"the only option is backend, got {name!r}")
        if not cls.supports_device(device):
            raise ValueError(f"device must be 'CPU', got {device!r}")
        return _Prepared(loading.read(model), backend_name(backend))

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **options: Any
    ) -> Any:
        opset = onnx.helper.make_opsetid("", options.pop("opset_version", onnx.defs.onnx_opset_version()))
        model = onnx.helper.make_model(as_graph(node), opset_imports=[opset])
        return cls.prepare(model, device, **options).run(inputs)
