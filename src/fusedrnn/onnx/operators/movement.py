"""The operators that only move data, or that read only shapes."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from fusedrnn.backends.protocol import Array
from fusedrnn.cells.expressions import Expr
from fusedrnn.graph.convolution import padded
from fusedrnn.onnx.operators.context import Context, Value, Variable, operator

Integers = Value | Sequence[int]


@operator("Constant", moves=True)
def constant(context: Context, **attributes: Any) -> Array:
    ((name, value),) = attributes.items()
    if name not in ("value", "value_float", "value_floats", "value_int", "value_ints"):
        raise ValueError(f"its {name} is not read")
    return np.asarray(value, None if name == "value" else np.float32 if "float" in name else np.int64)


@operator("ConstantOfShape", moves=True)
def constant_of_shape(context: Context, shape: Value, value: Array | None = None) -> Array:
    context.graph.spend(*(sizes := context.integers(shape, "sizes")))
    return np.full(sizes, np.float32(0) if value is None else value.reshape(()))


@operator("Identity", moves=True)
def identity(context: Context, x: Value) -> Value:
    return x


@operator("Dropout", moves=True)
def dropout(
    context: Context, x: Value, ratio: Any = None, training_mode: Value | None = None, seed: int = 0
) -> list[Value]:
    if training_mode is not None and context.known(training_mode, "mode").any():
        raise ValueError("it is in training mode")
    return [x, np.broadcast_to(np.True_, x.shape)]


@operator("Shape", moves=True)
def shape_of(context: Context, x: Value, start: int = 0, end: int | None = None) -> Array:
    return np.array(x.shape[start:end], np.int64)


@operator("Size", moves=True)
def size_of(context: Context, x: Value) -> Array:
    return np.array(math.prod(x.shape), np.int64)


@operator("Reshape", moves=True)
def reshape(context: Context, x: Value, shape: Value, allowzero: int = 0) -> Any:
    sizes = [size or (0 if allowzero else x.shape[axis]) for axis, size in enumerate(context.integers(shape, "sizes"))]
    if min(sizes, default=0) < -1:
        raise ValueError(f"its shape {sizes} has a negative size")
    return context.move(lambda a: a.reshape(sizes), x)


@operator("Flatten", moves=True)
def flatten(context: Context, x: Value, axis: int = 1) -> Any:
    axis = axis if axis == x.ndim else normalize_axis_index(axis, x.ndim)
    return context.move(lambda a: a.reshape(math.prod(a.shape[:axis]), math.prod(a.shape[axis:])), x)


@operator("Squeeze", moves=True)
def squeeze(context: Context, x: Value, axes: Integers | None = None) -> Any:
    chosen = None if axes is None else tuple(context.integers(axes, "axes")) or None
    return context.move(lambda a: a.squeeze(chosen), x)


@operator("Unsqueeze", moves=True)
def unsqueeze(context: Context, x: Value, axes: Integers) -> Any:
    return context.move(lambda a: np.expand_dims(a, context.integers(axes, "axes")), x)


@operator("Transpose", moves=True)
def transpose(context: Context, x: Value, perm: Sequence[int] | None = None) -> Any:
    return context.move(lambda a: a.transpose(perm), x)


@operator("Concat", moves=True)
def concat(context: Context, *parts: Value, axis: int) -> Any:
    context.graph.spend(sum(math.prod(part.shape) for part in parts))
    return context.move(lambda *arrays: np.concatenate([a for a in arrays if a.size] or arrays, axis), *parts)


@operator("Split", moves=True)
def split(context: Context, x: Value, split: Integers | None = None, axis: int = 0, num_outputs: int = 0) -> Any:
    length, count = x.shape[axis], len(context.node.output)
    if split is None:
        sizes = np.diff(np.minimum(np.arange(count + 1) * -(-length // count), length)).tolist()
    else:
        sizes = context.integers(split, "sizes")
    if sum(sizes) != length or min(sizes) < 0 or len(sizes) != count or num_outputs not in (0, count):
        raise ValueError(f"it cannot split {length} into {count} parts of the sizes {sizes}")
    return context.move(lambda a: np.split(a, np.cumsum(sizes[:-1], dtype=int), axis), x)


@operator("Slice", moves=True)
def slice_of(
    context: Context,
    x: Value,
    starts: Integers,
    ends: Integers,
    axes: Integers | None = None,
    steps: Value | None = None,
) -> Any:
    firsts, lasts = context.integers(starts, "starts"), context.integers(ends, "ends")
    chosen = range(len(firsts)) if axes is None else context.integers(axes, "axes")
    strides = [1] * len(firsts) if steps is None else context.integers(steps, "steps")
    index = [slice(None)] * x.ndim
    for axis, first, last, step in zip(chosen, firsts, lasts, strides, strict=True):
        # Going backwards, ONNX clamps a start before the beginning to the first element, where Python gives nothing.
        index[axis] = slice(max(first, -x.shape[axis]), last, step)
    return context.move(lambda a: a[tuple(index)], x)


@operator("Gather", moves=True)
def gather(context: Context, x: Value, indices: Value, axis: int = 0) -> Any:
    places = context.known(indices, "indices")
    context.graph.spend(places.size, *np.delete(x.shape, axis))
    return context.move(lambda a: a.take(places, axis), x)


@operator("GatherElements", moves=True)
def gather_elements(context: Context, x: Value, indices: Value, axis: int = 0) -> Any:
    places = context.known(indices, "indices")
    index = list(np.indices(places.shape, sparse=True))
    index[axis] = places
    return context.move(lambda a: a[tuple(index)], x)


@operator("ScatterND", moves=True)
def scatter_nd(context: Context, x: Value, indices: Value, updates: Value, reduction: str = "none") -> Any:
    places = context.known(indices, "indices")
    if updates.shape != (*places.shape[:-1], *x.shape[places.shape[-1] :]):
        raise ValueError(f"updates of shape {updates.shape} do not suit indices of shape {places.shape}")

    def scattered(data: Array, new: Array, chosen: Any = ...) -> Array:
        result = data.copy()
        result[tuple(np.moveaxis(places[chosen], -1, 0))] = new
        return result

    context.graph.spend(*x.shape)
    if reduction == "none":
        return context.move(scattered, x, updates)
    # Updates that go to one place are combined with it in separate rounds.
    combine = {"add": "add", "mul": "multiply", "max": "maximum", "min": "minimum"}[reduction]
    ids, new, left = context.ids(x), context.ids(updates), np.ones(places.shape[:-1], bool)
    targets = np.ravel_multi_index(tuple(np.moveaxis(places, -1, 0)), x.shape[: places.shape[-1]], mode="wrap")
    while left.any():
        now = np.zeros(left.shape, bool)
        now.flat[np.flatnonzero(left)[np.unique(targets[left], return_index=True)[1]]] = True
        old = ids[tuple(np.moveaxis(places[now], -1, 0))]
        context.graph.spend(*x.shape)
        ids, left = (
            scattered(ids, context.graph.pointwise(lambda a, b: Expr(combine, a, b), old, new[now]), now),
            left & ~now,
        )
    return Variable(ids)


@operator("Expand", moves=True)
def expand(context: Context, x: Value, shape: Value) -> Any:
    context.graph.spend(*(sizes := np.broadcast_shapes(x.shape, tuple(context.integers(shape, "sizes")))))
    return context.move(lambda a: np.broadcast_to(a, sizes), x)


@operator("Tile", moves=True)
def tile(context: Context, x: Value, repeats: Value) -> Any:
    counts = context.integers(repeats, "repeats")
    context.graph.spend(*(size * count for size, count in zip(x.shape, counts, strict=True)))
    return context.move(lambda a: np.tile(a, counts), x)


@operator("Pad", moves=True)
def pad(
    context: Context, x: Value, pads: Integers, value: Any = None, axes: Value | None = None, mode: str = "constant"
) -> Any:
    amounts = context.integers(pads, "pads")
    chosen = range(x.ndim) if axes is None else context.integers(axes, "axes")
    widths = [(0, 0)] * x.ndim
    for axis, before, after in zip(chosen, amounts[: len(chosen)], amounts[len(chosen) :], strict=True):
        widths[axis] = (before, after)
    if mode == "constant":
        fill = value if isinstance(value, Variable) else np.asarray(0 if value is None else value, x.dtype)
        return context.move(lambda a, filler: padded(context.graph, a, widths, filler.item()), x, fill)
    if mode not in ("reflect", "edge", "wrap"):
        raise ValueError(f"its mode {mode!r} is not known")
    crops, growth = np.minimum(widths, 0).tolist(), np.maximum(widths, 0)
    context.graph.spend(*np.add(x.shape, growth.sum(1)))
    return context.move(lambda a: np.pad(padded(context.graph, a, crops), growth, mode), x)  # type: ignore[call-overload]


@operator("DepthToSpace", moves=True)
def depth_to_space(context: Context, x: Value, blocksize: int, mode: str = "DCR") -> Any:
    (batch, _, height, width), side = x.shape, blocksize
    inner, order = {"DCR": ((side, side, -1), (0, 3, 4, 1, 5, 2)), "CRD": ((-1, side, side), (0, 1, 4, 2, 5, 3))}[mode]
    result = (batch, -1, height * side, width * side)
    return context.move(lambda a: a.reshape(batch, *inner, height, width).transpose(order).reshape(result), x)
