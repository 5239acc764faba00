"""Exports a compiled model as a C library, and finds its time axis if it is to take blocks."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import onnx

from fusedrnn.backends.protocol import Array
from fusedrnn.graph.export.blocks import LENGTH, blocks_of
from fusedrnn.graph.export.interface import Blocks, Step
from fusedrnn.graph.export.library import Files, export
from fusedrnn.layers import checks
from fusedrnn.onnx.compiling import narrowing_to
from fusedrnn.onnx.importing import imported
from fusedrnn.onnx.operators.context import Variable
from fusedrnn.onnx.signature import BATCH, Shapes, by_name

_Axes: TypeAlias = dict[str, int]  # where one dimension is, in each input that has it

_NAME_IT = "give each input's time axis, as in blocks={'x': 1} or --time x=1"


class Exporter:
    def __init__(
        self, model: onnx.ModelProto, shapes: Shapes, constants: Mapping[str, Array], state: Mapping[str, str]
    ) -> None:
        self._model, self._constants, self._state = model, constants, state
        self._signals = {name: shape for name, shape in shapes.items() if name not in state}
        self._step = self._step_at(shapes)

    def export(self, files: Files, precision: str, blocks: Any) -> None:
        """This can be done once. `blocks` is the user's argument."""
        if not any(argument.is_output for argument in self._step.arguments):
            raise ValueError("every output of the model is a state, so C would get none: add one that is a copy")
        found = None
        if isinstance(blocks, Mapping):
            found = self._blocks([self._checked_axes(blocks)])
        elif checks.flag("blocks", blocks):
            found = self._blocks(self._candidates())
        fixed = "".join(f", {name} = {value.item()}" for name, value in self._constants.items() if value.size == 1)
        export(files, self._step, found, narrowing_to(precision), f"an ONNX model with {precision} weights{fixed}")

    def _step_at(self, shapes: Shapes) -> Step:
        graph, results, self._reach = imported(self._model, shapes, self._constants)
        return Step(
            graph, shapes, {name: y.shape for name, y in results.items() if isinstance(y, Variable)}, self._state
        )

    def _checked_axes(self, given: Mapping[str, Any]) -> _Axes:
        axes = by_name("blocks", given, list(self._signals))
        for name, axis in axes.items():
            if checks.integer(f"blocks[{name!r}]", axis, 0) >= len(self._signals[name]):
                raise ValueError(f"blocks[{name!r}] must be an axis of the shape {self._signals[name]}, got {axis}")
        if not axes:
            raise ValueError("blocks must be True, False or each input's time axis, got {}")
        return {name: int(axis) for name, axis in axes.items()}

    def _candidates(self) -> list[_Axes]:
        """Time is the one open dimension that is not the batch. Any model could be cut along that.

        Exporters often fix every size. Then a state rules out the batch, and time may be any axis of a lone input.
        """
        dimensions: dict[object, _Axes] = {}
        for value in (value for value in self._model.graph.input if value.name in self._step.inputs):
            for axis, declared in enumerate(value.type.tensor_type.shape.dim):
                if declared.dim_value <= 0 and not BATCH.search(declared.dim_param):
                    dimensions.setdefault(declared.dim_param or (value.name, axis), {})[value.name] = axis
        found = [axes for axes in dimensions.values() if not axes.keys() & self._state.keys()]
        if len(found) == 1:
            return found
        if found or len(self._signals) != 1 or not self._state:
            raise ValueError(f"the model does not say which dimension is time: {_NAME_IT}")
        return [{name: axis} for name, shape in self._signals.items() for axis in range(len(shape))]

    def _blocks(self, candidates: list[_Axes]) -> Blocks:
        found, reasons = [], []
        for axes in candidates:
            try:
                found.append(self._blocks_along(axes))
            except ValueError as error:
                places = " and ".join(f"axis {axis} of {name!r}" for name, axis in axes.items())
                reasons.append(f"not along {places}, since {error}")
        if len(found) > 1:
            raise ValueError(f"several axes could be time: {_NAME_IT}")
        if not found:
            raise ValueError("\n  ".join(["the model cannot take blocks:", *(reasons or ["its input has no axis"])]))
        return found[0]

    def _blocks_along(self, axes: _Axes) -> Blocks:
        step, (length, *others) = self._step, {self._signals[name][axis] for name, axis in axes.items()}
        if others or not length:
            raise ValueError(f"their sizes are {sorted([length, *others])}")
        long, single = (step, self._resized(axes, 1)) if length > 1 else (self._resized(axes, length := LENGTH), step)
        blocks = blocks_of(long, single, length)
        if (longer := self._reach + 1) > length:  # in a shorter input, a distant tap would meet only padding
            blocks_of(self._resized(axes, longer), single, longer)
        return blocks

    def _resized(self, axes: _Axes, length: int) -> Step:
        shapes = {
            name: tuple(length if axis == axes.get(name) else size for axis, size in enumerate(shape))
            for name, shape in self._step.inputs.items()
        }
        try:
            other = self._step_at(shapes)
        except ValueError as error:
            reason = " ".join(str(error).split())
            raise ValueError(f"it cannot be compiled for a size of {length}: {reason:.200}") from None
        if other.outputs.keys() != self._step.outputs.keys():
            raise ValueError(f"an output is constant for a size of {length}")
        return other
