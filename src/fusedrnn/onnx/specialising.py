"""Decides for which of a session's feeds its whole model is compiled, and compiles it.

The limits come from ratios of time against ONNX Runtime and the partitioned executor, on matmuls, convolutions and
recurrent nodes. Compiled code has one thread and no cache blocking, so beyond them it no longer wins.
"""

import math
from collections.abc import Collection, Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np
import onnx

from fusedrnn.backends.protocol import Array
from fusedrnn.onnx import external, nodes, sizes
from fusedrnn.onnx.compiled import CompiledModel
from fusedrnn.onnx.compiling import TooLargeError
from fusedrnn.onnx.dataflow import Dataflow
from fusedrnn.onnx.feeds import Interface
from fusedrnn.onnx.graphs import every_node
from fusedrnn.onnx.signature import Shapes
from fusedrnn.onnx.takeover import SessionSettings

MOST_COMPILATIONS = 4  # including those that fail
MOST_ATTEMPTS = 8  # including those that end early, since the run is too large
MOST_SETTINGS = 8  # elements; a larger integer input is data
MOST_ELEMENTS = 2_000_000  # that a run's nodes write
# These hold where ONNX Runtime has one thread, and where it has several. More weights would not fit a cache entry.
MOST_WEIGHTS_ALONE, MOST_WEIGHTS = 4_000_000, 1_000_000
MOST_MULTIPLY_ADDS_ALONE, MOST_MULTIPLY_ADDS = 16_000_000, 2_000_000
# Threads gain little on the steps of narrow recurrent nodes, so a model of few weights may do more in those.
FEW_WEIGHTS, MOST_MULTIPLY_ADDS_NARROW = 65_536, 8_000_000
# Copying this many values one by one takes about ONNX Runtime's time for a node, an element and a multiply-add.
_GATHERED_FOR = (5000, 2, 1 / 8)

# For each operator, the place of the input at which integers are tokens or lengths.
_DATA_PLACES = {"Gather": 1, "GatherElements": 1, "GatherND": 1, "OneHot": 0, "GRU": 4, "LSTM": 4, "RNN": 4}
_DATA = "the integer input {!r} is data, and not a setting"


class CompileStatus(NamedTuple):
    compiled: bool
    reason: str  # why the whole model is not compiled


def weight_count(model: onnx.ModelProto) -> int:
    return sum(math.prod(tensor.dims) for tensor in external.every_tensor(model))


class Specialiser:
    """It serves one thread at a time. It never changes an answer, so one feed always gives the same bits.

    obstacle: why no feed can be compiled for, or an empty string.
    open: the inputs on whose shapes the answer depends.
    integers: the inputs on whose values it depends.
    """

    def __init__(
        self, flow: Dataflow, settings: SessionSettings, interface: Interface, precision: str, is_wanted: bool
    ) -> None:
        self._flow, self._settings, self._interface, self._precision = flow, settings, interface, precision
        self.obstacle = (
            (settings.obstacle or _obstacle(flow, interface, settings.ort_is_alone))
            if is_wanted
            else "compile=False was given"
        )
        required = [] if self.obstacle else interface.required
        self.integers = [name for name in required if interface.dtypes[name].kind != "f"]
        self.open = [name for name in required if name not in interface.fixed_shapes]
        self._found: dict[object, CompiledModel | str] = {}
        self._compilations, self._least_too_large, self._why_too_large = 0, math.inf, ""

    def find(self, feed: Mapping[str, Array]) -> CompiledModel | str:
        """Returns the compiled model or why there is none. The feed is checked, but may lack inputs of fixed shapes."""
        if self.obstacle:
            return self.obstacle
        required, fixed = self._interface.required, self._interface.fixed_shapes
        for name in (name for name in feed if name not in required):
            return f"the feed overrides the initializer {name!r}"
        for name in (name for name in self.integers if feed[name].size > MOST_SETTINGS):
            return _DATA.format(name)
        constants = {name: feed[name].copy() for name in self.integers}
        shapes = {name: fixed.get(name) or feed[name].shape for name in required if name not in constants}
        if any(0 in shape for shape in shapes.values()):
            return "an input is empty"

        key = (*shapes.items(), *((value.shape, value.tobytes()) for value in constants.values()))
        if key not in self._found:
            if (size := sum(map(math.prod, shapes.values()))) >= self._least_too_large:
                return self._why_too_large
            if self._compilations >= MOST_COMPILATIONS or len(self._found) >= MOST_ATTEMPTS:
                return "the session has used up its compilations on other shapes or integer values"
            try:
                self._found[key] = self._compiled(shapes, constants)
            except TooLargeError as error:
                self._found[key], self._least_too_large = str(error), size
                self._why_too_large = f"a feed that was no larger was too large: {error}"
                return str(error)
            except Exception as error:  # whatever it is, ONNX Runtime may still run the model
                self._found[key] = str(error) if isinstance(error, ValueError) else f"compiling failed: {error!r}"
            self._compilations += 1
        return self._found[key]

    def _compiled(self, shapes: Shapes, constants: Mapping[str, Array]) -> CompiledModel:
        least = sizes.least_work(self._flow, shapes)  # this is far quicker than the compiler's own count
        most = MOST_MULTIPLY_ADDS_ALONE if self._settings.ort_is_alone else MOST_MULTIPLY_ADDS
        TooLargeError.check("multiply-adds", least.multiply_adds, most)  # of the nodes that are not recurrent
        if weight_count(self._flow.model) <= FEW_WEIGHTS:
            most = max(most, MOST_MULTIPLY_ADDS_NARROW)
        TooLargeError.check("elements", least.elements, MOST_ELEMENTS)
        if self._replaced:
            raise ValueError(f"add_initializer replaces {self._replaced[0]!r}, in a way that only ONNX Runtime knows")
        compiled = CompiledModel(self._flow.model, shapes, constants, self._precision, None, most)
        affordable = np.dot(_GATHERED_FOR, (len(self._flow.nodes), least.elements, least.multiply_adds))
        if (gathered := compiled._runner.executable.gathered) > affordable:
            raise ValueError(f"compiled code would copy {gathered:,} values one by one, and so be slower")
        return compiled

    @cached_property
    def _replaced(self) -> list[str]:
        """ONNX Runtime folds and fuses with the file's values first, so the supplied ones reach only some nodes."""
        return self._settings.replaced_initializers(self._flow.model)


def _obstacle(flow: Dataflow, interface: Interface, ort_is_alone: bool) -> str:
    if (count := weight_count(flow.model)) > (most := MOST_WEIGHTS_ALONE if ort_is_alone else MOST_WEIGHTS):
        return f"the model has {count:,} weights, and compiled code is faster only up to {most:,}"
    if len(set(flow.outputs)) < len(flow.outputs):
        return "the model lists an output twice"
    steps = list(every_node(flow.nodes))
    for name in interface.optional:
        return f"the input {name!r} is optional"
    for name in interface.required:
        dtype = interface.dtypes.get(name, np.dtype(object))
        if dtype != np.float32 and dtype.kind not in "biu":
            return f"the input {name!r} is not an array of float32, integers or booleans"
        if dtype != np.float32 and _is_data(name, steps):
            return _DATA.format(name)
    for node in filter(nodes.is_recurrent, steps):
        try:
            if nodes.has_disputed_default(node):
                return "an activation lacks its alpha or beta, for which ONNX Runtime has another default"
        except (ValueError, TypeError) as error:
            return f"{nodes.name_of(node)!r} ({node.op_type}): {error}"
    return ""


def _is_data(name: str, steps: Collection[onnx.NodeProto]) -> bool:
    """Whether the input's values become indices or lengths, which are new at every call."""
    readers: dict[str, list[tuple[onnx.NodeProto, int]]] = {}
    for node in steps:
        for place, operand in enumerate(node.input):
            readers.setdefault(operand, []).append((node, place))
    waiting = [name]
    while waiting:
        for node, place in readers.pop(waiting.pop(), ()):
            if _DATA_PLACES.get(node.op_type) == place:
                return True
            waiting += () if node.op_type in ("Shape", "Size") else filter(None, node.output)
    return False
