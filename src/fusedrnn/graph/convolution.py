"""Adds convolutions and pooling to a graph, in any number of dimensions. Images are (batch, channels, *sizes).

A convolution is a matmul whose A is a view of the image's windows, so nothing is unfolded in memory.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fusedrnn.graph.ir import ZERO, Graph, Ids
from fusedrnn.graph.linear import dot, windowed_matmul

_MOST_UNROLLED_TAPS = 200
_MOST_TAPS_ON_PADDING = 9  # with more, the padded image is stored, since each tap meets the padding in its own way


class Geometry(NamedTuple):
    """Each has an entry for each spatial axis."""

    strides: Sequence[int]
    dilations: Sequence[int]
    pads: Sequence[tuple[int, int]]  # before and after; a negative one crops


def padded(graph: Graph, x: Ids, pads: Sequence[tuple[int, int]], value: int = ZERO) -> Ids:
    """Pads the last axes with an id."""
    pads = [(0, 0)] * (x.ndim - len(pads)) + list(pads)
    growth = [(max(before, 0), max(after, 0)) for before, after in pads]
    graph.spend(*(size + sum(more) for size, more in zip(x.shape, growth, strict=True)))
    x = np.pad(x, growth, constant_values=value)
    return x[tuple(slice(max(-b, 0), max(size + min(a, 0), 0)) for size, (b, a) in zip(x.shape, pads, strict=True))]


def for_many_taps(graph: Graph, image: Ids, taps: Sequence[int]) -> Ids:
    """Returns a padded image in a form that pointwise kernels can read well through a window of this size."""
    is_stored = math.prod(taps) > _MOST_TAPS_ON_PADDING and len(np.unique(graph.owners(image))) > 1
    return graph.copy(image).ids.reshape(image.shape) if is_stored else image


def windows_of(graph: Graph, image: Ids, taps: Sequence[int], geometry: Geometry) -> Ids:
    """A view of an image that is already padded, as (batch, channels, *positions, *taps)."""
    if min(*geometry.strides, *geometry.dilations, *taps) < 1:
        raise ValueError("its strides, dilations and kernel sizes must be positive")
    spans = [(count - 1) * dilation + 1 for count, dilation in zip(taps, geometry.dilations, strict=True)]
    if any(span > size for span, size in zip(spans, image.shape[2:], strict=True)):
        raise ValueError(f"its window of {spans} is larger than its padded input, of {list(image.shape[2:])}")
    view = sliding_window_view(image, spans, tuple(range(2, image.ndim)))
    view = view[tuple(slice(None, None, step) for step in (1, 1, *geometry.strides, *geometry.dilations))]
    graph.spend(*view.shape)
    return view


def convolution(graph: Graph, x: Ids, w: Ids, geometry: Geometry, groups: int) -> Ids:
    """`w` is (outputs, channels / groups, *taps)."""
    (batch, channels, *_), (outputs, group_channels, *taps) = x.shape, w.shape
    if x.ndim != w.ndim or channels != groups * group_channels or outputs % groups:
        raise ValueError(f"an input of shape {x.shape} does not suit weights of shape {w.shape} in {groups} groups")
    image, k = padded(graph, x, geometry.pads), group_channels * math.prod(taps)
    windows = windows_of(graph, np.arange(image.size).reshape(image.shape), taps, geometry)
    sizes = windows.shape[2 : x.ndim]
    windows = windows.reshape(batch, groups, group_channels, math.prod(sizes), math.prod(taps))
    w = w.reshape(groups, outputs // groups, k)
    if group_channels == 1 and outputs < 4 * groups:  # it is depthwise, and has too few outputs to fill a vector
        used = (w != ZERO).any((0, 1))
        image = for_many_taps(graph, image, taps)
        y = dot(graph, image.ravel()[windows[..., used]], w[:, :, None, used], _MOST_UNROLLED_TAPS)
        return y.reshape(batch, outputs, *sizes)
    windows = windows.transpose(1, 0, 3, 2, 4).reshape(groups, batch * math.prod(sizes), k)
    y = windowed_matmul(graph, image, windows, w.swapaxes(1, 2))
    return y.reshape(groups, batch, math.prod(sizes), -1).transpose(1, 0, 3, 2).reshape(batch, outputs, *sizes)


def transposed_convolution(graph: Graph, x: Ids, w: Ids, geometry: Geometry, groups: int) -> Ids:
    """`w` is (channels, outputs / groups, *taps), and the pads are cropped from the result.

    With a stride of s, each s-th output uses only some of the taps. So this is an ordinary convolution with s times as
    many output channels, one set for each *phase*, which are then interleaved.
    """
    if min(*geometry.strides, *geometry.dilations) < 1:
        raise ValueError("its strides and dilations must be positive")
    rank, outputs = x.ndim - 2, groups * w.shape[1]
    w = w.reshape(groups, len(w) // groups, *w.shape[1:]).swapaxes(1, 2).reshape(outputs, -1, *w.shape[2:])
    pads, crops = [], [slice(None)] * 2
    for axis, (stride, dilation, (before, after)) in enumerate(zip(*geometry, strict=True), -rank):
        size, span = x.shape[axis], (w.shape[axis] - 1) * dilation + 1
        length, taps = (size - 1) * stride + span - before - after, -(-span // stride)
        if length < 1:
            raise ValueError("its pads leave no output")
        graph.spend(w.size // w.shape[axis], taps, stride)
        spread = np.full((*np.delete(w.shape, axis), taps * stride), ZERO)
        spread[..., :span:dilation] = np.moveaxis(w, axis, -1)
        by_phase = np.moveaxis(spread.reshape(*spread.shape[:-1], taps, stride)[..., ::-1, :], -1, 1)
        w = np.moveaxis(by_phase.reshape(-1, *by_phase.shape[2:]), -1, axis)
        first, last = before // stride, (before + length - 1) // stride
        pads.append((taps - 1 - first, last + 1 - size))
        crops.append(slice(before % stride, before % stride + length))
    y = convolution(graph, x, w, Geometry([1] * rank, [1] * rank, pads), groups)
    sizes = y.shape[2:]
    y = y.reshape(len(y), outputs, *geometry.strides, *sizes)
    y = y.transpose(0, 1, *(2 + axis + shift for axis in range(rank) for shift in (rank, 0)))
    return y.reshape(len(y), outputs, *np.multiply(sizes, geometry.strides))[tuple(crops)]
