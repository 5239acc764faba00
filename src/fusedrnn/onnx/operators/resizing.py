"""Resize and Upsample. Each axis in turn becomes a weighted sum of a few neighbours, or a choice of one.

Sizes and coordinates are worked out in float32, as ONNX Runtime does, since their rounding decides which neighbour is
the nearest.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from fusedrnn.backends.protocol import Array
from fusedrnn.graph.linear import dot
from fusedrnn.onnx.operators.context import FLOAT32, Context, Value, Variable, operator

_TIE = 1e-6  # a coordinate that is this close to a half counts as one
_NEAREST: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda x: np.ceil(x.astype(float) - 0.5 - _TIE),
    "round_prefer_ceil": lambda x: np.floor(x.astype(float) + 0.5 + _TIE),
    "floor": np.floor,
    "ceil": np.ceil,
}


@operator("Resize", "Upsample")
def resize(
    context: Context,
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    keep_aspect_ratio_policy: str = "stretch",
) -> Any:
    graph, is_old, way = context.graph, context.opset < 11, coordinate_transformation_mode
    if is_old:
        scales, way = roi, "asymmetric"
    chosen = normalize_axis_tuple(range(x.ndim) if axes is None else axes, x.ndim)
    old = np.array([x.shape[axis] for axis in chosen], FLOAT32)
    factors, new = _factors_and_sizes(context, old, scales, sizes, keep_aspect_ratio_policy)
    if (new == old).all():  # ONNX Runtime then copies it, whatever the scales are
        return x
    is_cropped = way == "tf_crop_and_resize"
    if is_cropped and roi is None:
        raise ValueError("it has no region to crop")
    if is_cropped and antialias:
        raise ValueError("it both crops and antialiases, on which runtimes differ")
    regions = (
        context.known(roi, "region").astype(FLOAT32).reshape(2, -1).T
        if roi is not None and is_cropped
        else [()] * len(old)
    )

    y, is_outside = x, np.array(False)
    for axis, size, factor, count, region in zip(chosen, old, factors, new, regions, strict=True):
        if factor == 1 or (antialias and count == size):  # as in ONNX Runtime
            continue
        graph.spend(int(count), *np.delete(y.shape, axis))
        at = _coordinates(way, np.arange(count, dtype=FLOAT32), size, factor, count, region)
        if is_cropped:
            is_outside = is_outside | ((at < 0) | (at > size - 1)).reshape(-1, *[1] * (x.ndim - 1 - axis))
        if mode == "nearest":
            rounding = _NEAREST[("ceil" if factor < 1 else "floor") if is_old else nearest_mode]
            y = context.move(partial(np.take, indices=rounding(at).astype(int), axis=axis, mode="clip"), y)
            continue
        stretch = max(1 / float(factor), 1) if antialias else 1
        reach = int(np.ceil({"linear": 1, "cubic": 2}[mode] * stretch))
        graph.spend(2 * reach, int(count), *np.delete(y.shape, axis))
        places = np.floor(at).astype(int)[:, None] + np.arange(1 - reach, reach + 1)
        distances = np.abs(places - at[:, None]) / stretch
        weights = np.maximum(1 - distances, 0) if mode == "linear" else _cubic(distances, cubic_coeff_a)
        if exclude_outside:
            weights = weights * ((places >= 0) & (places < size))
        neighbours = np.moveaxis(context.ids(y), axis, -1).take(places, -1, mode="clip")
        y = Variable(np.moveaxis(dot(graph, neighbours, graph.constant(weights / weights.sum(1)[:, None])), -1, axis))
    return context.move(partial(np.where, is_outside), np.asarray(extrapolation_value, x.dtype), y)


def _factors_and_sizes(
    context: Context, old: Array, scales: Value | None, sizes: Value | None, policy: str
) -> tuple[Array, Array]:
    factors = np.empty(0) if scales is None else context.known(scales, "scales")
    new = np.array([] if sizes is None else context.integers(sizes, "sizes"), FLOAT32)
    if {factors.shape, new.shape} != {old.shape, (0,)}:
        raise ValueError(f"it needs either a scale or a size for each of {len(old)} axes")
    if factors.size:
        new = np.floor(factors * old)
    elif policy == "stretch":
        factors = new / old
    else:
        factors = np.full_like(old, {"not_larger": np.min, "not_smaller": np.max}[policy](new / old))
        new = np.floor(factors * old + 0.5)
    if not ((factors > 0) & (factors < np.inf)).all():
        raise ValueError(f"its scales must be positive and finite, got {factors}")
    return factors, new


def _coordinates(way: str, index: Array, size: float, factor: float, count: float, region: Any) -> Any:
    """Where each of the result's elements lies in the input."""
    centres = (index + 0.5) / factor
    match way:
        case "asymmetric":
            return index / factor
        case "align_corners":
            return index * (size - 1) / max(count - 1, 1)
        case "half_pixel":
            return centres - 0.5
        case "half_pixel_symmetric":
            return size / 2 * (1 - count / (factor * size)) + centres - 0.5
        case "pytorch_half_pixel":
            return (centres - 0.5) * (count > 1)
        case "tf_half_pixel_for_nn":
            return centres
        case "tf_crop_and_resize":
            start, end = region
            if count == 1:
                return index + (start + end) * (size - 1) / 2
            return start * (size - 1) + index * (end - start) * (size - 1) / (count - 1)
    raise ValueError(f"its coordinate_transformation_mode {way!r} is not known")


def _cubic(distance: Array, a: float) -> Any:
    """Keys's interpolation kernel."""
    near, far = ((a + 2) * distance - a - 3) * distance**2 + 1, a * (distance - 1) * (distance - 2) ** 2
    return np.where(distance <= 1, near, far * (distance < 2))
