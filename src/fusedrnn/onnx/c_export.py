"""Exports a compiled model as a C library, and finds its time axis if it is to take blocks."""

from collections.abc import Callable, Mapping
from functools import partial

import onnx

from fusedrnn.backends.protocol import Array
from fusedrnn.graph.export.blocks import LENGTH, blocks_of
from fusedrnn.graph.export.interface import Blocks, Step
from fusedrnn.graph.export.library import Files, export
from fusedrnn.graph.ir import Shape
from fusedrnn.onnx.compiling import narrowing_to
from fusedrnn.onnx.importing import imported
from fusedrnn.onnx.operators.context import Variable
from fusedrnn.onnx.signature import Shapes

_Places = list[tuple[str, int]]  # where a dimension occurs: each an input and its axis


def export_model(
    files: Files,
    model: onnx.ModelProto,
    shapes: Shapes,
    constants: Mapping[str, Array],
    state: Mapping[str, str],
    precision: str,
    has_blocks: bool,
) -> None:
    def step_at(own: Shapes) -> Step:
        graph, results = imported(model, own, constants)
        return Step(graph, own, {name: y.shape for name, y in results.items() if isinstance(y, Variable)}, state)

    step = step_at(shapes)
    blocks = _blocks(step, _dimensions(model, step), step_at) if has_blocks else None
    fixed = "".join(f", {name} = {value.item()}" for name, value in constants.items() if value.size == 1)
    export(files, step, blocks, narrowing_to(precision), f"an ONNX model with {precision} weights{fixed}")


def _dimensions(model: onnx.ModelProto, step: Step) -> dict[str, _Places]:
    """The dimensions that could be time: the open ones, except the batch, which a state has too.

    Exporters often fix every size, so failing those, they are the first input's axes.
    """
    found = _open_dimensions(model, step.inputs)
    found = {name: places for name, places in found.items() if not step.state.keys() & dict(places).keys()}
    first = [argument for argument in step.arguments if not argument.is_output][:1]
    return found or {f"axis {n} of {name!r}": [(name, n)] for name, shape, _ in first for n in range(len(shape))}


def _open_dimensions(model: onnx.ModelProto, shapes: Mapping[str, Shape]) -> dict[str, _Places]:
    """Those without a name are taken to be one where their sizes are equal."""
    found: dict[str, _Places] = {}
    for value in (value for value in model.graph.input if value.name in shapes):
        declared = value.type.tensor_type.shape.dim
        for axis, size in enumerate(shapes[value.name]):
            if not declared or declared[axis].dim_value <= 0:
                name = declared[axis].dim_param if declared else ""
                found.setdefault(repr(name) if name else f"the open size {size}", []).append((value.name, axis))
    return found


def _blocks(step: Step, dimensions: Mapping[str, _Places], step_at: Callable[[Shapes], Step]) -> Blocks:
    """Time is the one dimension along which the model can be cut."""
    found, reasons = {}, []
    for name, places in dimensions.items():
        try:
            found[name] = _blocks_along(step, places, step_at)
        except ValueError as error:
            reasons.append(f"not along {name}, since {error}")
    if len(found) > 1:
        raise ValueError(f"the model cannot take blocks: time could be {' or '.join(found)}, so leave only time open")
    if not found:
        raise ValueError("\n  ".join(["the model cannot take blocks:", *(reasons or ["it has no input with an axis"])]))
    return found.popitem()[1]


def _blocks_along(step: Step, places: _Places, step_at: Callable[[Shapes], Step]) -> Blocks:
    lengths = {step.inputs[name][axis] for name, axis in places}
    if len(lengths) > 1 or not min(lengths):
        raise ValueError(f"its sizes are {sorted(lengths)}")
    resized, (length,) = partial(_resized, step, places, step_at), lengths
    return blocks_of(step, resized(1), length) if length > 1 else blocks_of(resized(LENGTH), step, LENGTH)


def _resized(step: Step, places: _Places, step_at: Callable[[Shapes], Step], length: int) -> Step:
    shapes = {
        name: tuple(length if (name, axis) in places else size for axis, size in enumerate(shape))
        for name, shape in step.inputs.items()
    }
    try:
        other = step_at(shapes)
    except ValueError as error:
        reason = " ".join(str(error).split())
        raise ValueError(f"it cannot be compiled for a size of {length}: {reason:.200}") from None
    if other.outputs.keys() != step.outputs.keys():
        raise ValueError(f"an output is constant for a size of {length}")
    return other
