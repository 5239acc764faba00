"""The operators that only move data, or that read only shapes."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from fusedrnn.backends.protocol import Array
from fusedrnn.cells.expressions import Expr
from fusedrnn.graph.convolution import padded
from fusedrnn.graph.linear import accumulate
from fusedrnn.onnx.operators.context import Context, Value, Variable, operator

Integers = Value | Sequence[int]
_OPEN_ENDS = (2**31 - 1, 2**63 - 1)  # ONNX Runtime takes these so, even in a slice that goes backwards
_COMBINATIONS = {"mean": "add", "add": "add", "mul": "multiply", "max": "maximum", "min": "minimum"}


@operator("Constant")
def constant(context: Context, **attributes: Any) -> Array:
    ((name, value),) = attributes.items()
    if name not in ("value", "value_float", "value_floats", "value_int", "value_ints"):
        raise ValueError(f"its {name} is not read")
    return np.asarray(value, None if name == "value" else np.float32 if "float" in name else np.int64)


@operator("ConstantOfShape")
def constant_of_shape(context: Context, shape: Value, value: Array | None = None) -> Array:
    context.graph.spend(*(sizes := context.integers(shape, "sizes")))
    return np.full(sizes, np.float32(0) if value is None else value.reshape(()))


@operator("Identity")
def identity(context: Context, x: Value) -> Value:
    return x


@operator("Dropout")
def dropout(
    context: Context, x: Value, ratio: Any = None, training_mode: Value | None = None, seed: int = 0
) -> list[Value]:
    if training_mode is not None and context.known(training_mode, "mode").any():
        raise ValueError("it is in training mode")
    return [x, np.broadcast_to(np.True_, x.shape)]


@operator("Shape")
def shape_of(context: Context, x: Value, start: int = 0, end: int | None = None) -> Array:
    return np.array(x.shape[start:end], np.int64)


@operator("Size")
def size_of(context: Context, x: Value) -> Array:
    return np.array(math.prod(x.shape), np.int64)


@operator("Reshape")
def reshape(context: Context, x: Value, shape: Value, allowzero: int = 0) -> Any:
    sizes = [size or (0 if allowzero else x.shape[axis]) for axis, size in enumerate(context.integers(shape, "sizes"))]
    if min(sizes, default=0) < -1:
        raise ValueError(f"its shape {sizes} has a negative size")
    return context.move(lambda a: a.reshape(sizes), x)


@operator("Flatten")
def flatten(context: Context, x: Value, axis: int = 1) -> Any:
    axis = axis if axis == x.ndim else normalize_axis_index(axis, x.ndim)
    return context.move(lambda a: a.reshape(math.prod(a.shape[:axis]), math.prod(a.shape[axis:])), x)


@operator("Squeeze")
def squeeze(context: Context, x: Value, axes: Integers | None = None) -> Any:
    chosen = None if axes is None else tuple(context.integers(axes, "axes")) or None
    return context.move(lambda a: a.squeeze(chosen), x)


@operator("Unsqueeze")
def unsqueeze(context: Context, x: Value, axes: Integers) -> Any:
    return context.move(lambda a: np.expand_dims(a, context.integers(axes, "axes")), x)


@operator("Transpose")
def transpose(context: Context, x: Value, perm: Sequence[int] | None = None) -> Any:
    return context.move(lambda a: a.transpose(perm), x)


@operator("Concat")
def concat(context: Context, *parts: Value, axis: int) -> Any:
    return context.move(lambda *arrays: np.concatenate([a for a in arrays if a.size] or arrays, axis), *parts)


@operator("Split")
def split(context: Context, x: Value, split: Integers | None = None, axis: int = 0, num_outputs: int = 0) -> Any:
    length, count = x.shape[axis], len(context.node.output)
    if split is None:
        sizes = np.diff(np.minimum(np.arange(count + 1) * -(-length // count), length)).tolist()
    else:
        sizes = context.integers(split, "sizes")
    if sum(sizes) != length or min(sizes) < 0 or len(sizes) != count or num_outputs not in (0, count):
        raise ValueError(f"it cannot split {length} into {count} parts of the sizes {sizes}")
    return context.move(lambda a: np.split(a, np.cumsum(sizes[:-1], dtype=int), axis), x)


@operator("Slice")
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
        index[axis] = slice(max(first, -x.shape[axis]), None if last in _OPEN_ENDS else last, step)
    return context.move(lambda a: a[tuple(index)], x)


@operator("Gather")
def gather(context: Context, x: Value, indices: Value, axis: int = 0) -> Any:
    places = context.known(indices, "indices")
    context.graph.spend(places.size, *np.delete(x.shape, axis))
    return context.move(lambda a: a.take(places, axis), x)


@operator("GatherElements")
def gather_elements(context: Context, x: Value, indices: Value, axis: int = 0) -> Any:
    places = context.known(indices, "indices")
    index: list[Array] = list(np.indices(places.shape, sparse=True))
    index[axis] = places
    return context.move(lambda a: a[tuple(index)], x)


@operator("GatherND")
def gather_nd(context: Context, x: Value, indices: Value, batch_dims: int = 0) -> Any:
    places = context.known(indices, "indices")
    context.graph.spend(*places.shape[:-1], *x.shape[batch_dims + places.shape[-1] :])
    batch = np.indices(places.shape[:-1], sparse=True)[:batch_dims]
    return context.move(lambda a: a[(*batch, *np.moveaxis(places, -1, 0))], x)


@operator("ScatterND", "ScatterElements")
def scatter(context: Context, x: Value, indices: Value, updates: Value, axis: int = 0, reduction: str = "none") -> Any:
    """The matching gather, applied to the places in x, says where each update goes."""
    places = np.arange(math.prod(x.shape)).reshape(x.shape)
    is_nd = context.node.op_type == "ScatterND"
    targets = gather_nd(context, places, indices) if is_nd else gather_elements(context, places, indices, axis)
    if updates.shape != targets.shape:
        raise ValueError(f"updates of shape {updates.shape} do not suit indices of shape {indices.shape}")
    if reduction != "none":
        result = Variable(
            accumulate(context.graph, _COMBINATIONS[reduction], context.ids(x), targets, context.ids(updates))
        )
        counts = 1 + np.bincount(targets.ravel(), minlength=places.size).reshape(x.shape).astype(np.float32)
        return context.apply(Expr.__truediv__, result, counts) if reduction == "mean" else result

    def scattered(data: Array, new: Array) -> Array:
        (result := data.copy()).put(targets, new)
        return result

    return context.move(scattered, x, updates)


@operator("Trilu")
def triangle(context: Context, x: Value, k: Value | None = None, upper: int = 1) -> Any:
    (diagonal,), (rows, columns) = [0] if k is None else context.integers(k, "diagonal"), x.shape[-2:]
    distances = np.arange(columns) - np.arange(rows)[:, None]
    is_kept = distances >= diagonal if upper else distances <= diagonal
    return context.move(lambda a, zero: np.where(is_kept, a, zero), x, np.zeros((), x.dtype))


@operator("Expand")
def expand(context: Context, x: Value, shape: Value) -> Any:
    context.graph.spend(*(sizes := np.broadcast_shapes(x.shape, tuple(context.integers(shape, "sizes")))))
    return context.move(lambda a: np.broadcast_to(a, sizes), x)


@operator("Tile")
def tile(context: Context, x: Value, repeats: Value) -> Any:
    counts = context.integers(repeats, "repeats")
    context.graph.spend(*(size * count for size, count in zip(x.shape, counts, strict=True)))
    return context.move(lambda a: np.tile(a, counts), x)


@operator("Pad")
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
    context.graph.spend(*(x.shape + growth.sum(1, float)))
    return context.move(lambda a: np.pad(padded(context.graph, a, crops), growth, mode), x)  # type: ignore[call-overload]


@operator("DepthToSpace")
def depth_to_space(context: Context, x: Value, blocksize: int, mode: str = "DCR") -> Any:
    (batch, _, height, width), side = x.shape, blocksize
    inner, order = {"DCR": ((side, side, -1), (0, 3, 4, 1, 5, 2)), "CRD": ((-1, side, side), (0, 1, 4, 2, 5, 3))}[mode]
    result = (batch, -1, height * side, width * side)
    return context.move(lambda a: a.reshape(batch, *inner, height, width).transpose(order).reshape(result), x)


@operator("SpaceToDepth")
def space_to_depth(context: Context, x: Value, blocksize: int, mode: str = "DCR") -> Any:
    (batch, channels, height, width), side = x.shape, blocksize
    order, blocks = (
        {"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)}[mode],
        (height // side, side, width // side, side),
    )
    return context.move(
        lambda a: a.reshape(batch, channels, *blocks).transpose(order).reshape(batch, -1, *blocks[::2]), x
    )
