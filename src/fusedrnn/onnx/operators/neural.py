"""Convolutions, pooling and the recurrent operators."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fusedrnn.cells.expressions import Expr
from fusedrnn.graph.convolution import Geometry, convolution, for_many_taps, padded, transposed_convolution, windows_of
from fusedrnn.graph.ir import ZERO, Ids
from fusedrnn.graph.linear import accumulate, reduce_axes
from fusedrnn.graph.recurrent import recurrent_layer
from fusedrnn.onnx import nodes
from fusedrnn.onnx.operators.context import Context, Value, Variable, operator


def _geometry(
    sizes: Sequence[int],
    taps: Sequence[int],
    auto_pad: str = "NOTSET",
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
) -> Geometry:
    rank = len(sizes)
    strides, dilations, pads = strides or [1] * rank, dilations or [1] * rank, pads or [0] * 2 * rank
    if {len(taps), len(strides), len(dilations), len(pads) / 2} != {rank} or min(*strides, *dilations) < 1:
        raise ValueError(
            f"it needs a kernel size, a positive stride and dilation, and two pads for each of {rank} axes"
        )
    if auto_pad == "NOTSET":
        return Geometry(strides, dilations, list(zip(pads[:rank], pads[rank:], strict=True)))
    if auto_pad == "VALID":
        return Geometry(strides, dilations, [(0, 0)] * rank)
    axes = zip(sizes, taps, strides, dilations, strict=True)
    totals = [(-(-size // s) - 1) * s + (count - 1) * d + 1 - size for size, count, s, d in axes]
    if min(totals) < -1:  # ONNX Runtime would crop the input
        raise ValueError("its auto_pad would be negative, on which runtimes differ")
    return Geometry(strides, dilations, _halved([max(total, 0) for total in totals], auto_pad))


def _halved(totals: Sequence[int], auto_pad: str) -> list[tuple[int, int]]:
    if auto_pad not in ("SAME_UPPER", "SAME_LOWER", "NOTSET"):
        raise ValueError(f"its auto_pad {auto_pad!r} is not known")
    befores = [total // 2 if auto_pad == "SAME_UPPER" else total - total // 2 for total in totals]
    return [(before, total - before) for before, total in zip(befores, totals, strict=True)]


def _with_bias(context: Context, y: Ids, bias: Value | None) -> Variable:
    if bias is None:
        return Variable(y)
    by_channel = context.ids(bias).reshape(y.shape[1], *[1] * (y.ndim - 2))
    return Variable(context.graph.pointwise(Expr.__add__, y, by_channel))


def _check_kernel(w: Value, kernel_shape: Sequence[int] | None) -> None:
    if w.ndim < 3 or tuple(kernel_shape or w.shape[2:]) != w.shape[2:]:
        raise ValueError(f"weights of shape {w.shape} do not suit its kernel_shape, {kernel_shape}")


@operator("Conv")
def conv(
    context: Context,
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    **window: Any,
) -> Variable:
    _check_kernel(w, kernel_shape)
    geometry = _geometry(x.shape[2:], w.shape[2:], **window)
    return _with_bias(context, convolution(context.graph, context.ids(x), context.ids(w), geometry, group), bias)


@operator("ConvTranspose")
def conv_transpose(
    context: Context,
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    auto_pad: str = "NOTSET",
    **window: Any,
) -> Variable:
    _check_kernel(w, kernel_shape)
    sizes, taps = np.array(x.shape[2:]), np.array(w.shape[2:])
    strides, dilations, pads = _geometry(
        x.shape[2:], w.shape[2:], "VALID" if auto_pad != "NOTSET" else auto_pad, **window
    )
    extra = np.array(output_padding or [0] * len(sizes))
    if output_shape or auto_pad not in ("NOTSET", "VALID"):
        wanted = np.array(output_shape[-len(sizes) :]) if output_shape else sizes * strides
        surplus = (sizes - 1) * strides + (taps - 1) * dilations + 1 + extra - wanted
        # As in ONNX Runtime, only a given output_shape makes the result longer than it would be.
        pads = _halved(np.maximum(surplus, 0).tolist(), "NOTSET" if auto_pad == "VALID" else auto_pad)
        extra = extra - np.minimum(surplus, 0) * bool(output_shape)
    pads = [(before, after - int(more)) for (before, after), more in zip(pads, extra, strict=True)]
    y = transposed_convolution(context.graph, context.ids(x), context.ids(w), Geometry(strides, dilations, pads), group)
    return _with_bias(context, y, bias)


@operator("MaxPool", "AveragePool")
def pool(
    context: Context,
    x: Value,
    *,
    kernel_shape: Sequence[int],
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    storage_order: int = 0,
    **window: Any,
) -> Variable:
    graph, geometry = context.graph, _geometry(x.shape[2:], kernel_shape, **window)
    if "SAME" in window.get("auto_pad", "") and max(geometry.dilations) > 1:
        raise ValueError("it has both dilations and auto_pad, on which runtimes differ")
    overhang = []
    for size, count, stride, dilation, (before, after) in zip(x.shape[2:], kernel_shape, *geometry, strict=True):
        slack = before + size + after - (count - 1) * dilation - 1
        has_more = ceil_mode and slack + -slack % stride < before + size  # a window may not start in the padding
        overhang.append((0, -slack % stride if has_more else 0))

    def windows(image: Ids, pad: Any, beyond: Any, is_ids: bool = True) -> Ids:
        image = padded(graph, padded(graph, image, geometry.pads, pad), overhang, beyond)
        return windows_of(graph, for_many_taps(graph, image, kernel_shape) if is_ids else image, kernel_shape, geometry)

    taps = range(x.ndim, x.ndim + len(kernel_shape))
    inside = np.ones((1, 1, *x.shape[2:]), np.int64)
    if not windows(inside, 0, 0, False).any(tuple(taps)).all():
        raise ValueError("one of its windows has only padding, on which runtimes differ")
    if context.node.op_type == "MaxPool":
        lowest = graph.constant(-math.inf)
        return Variable(reduce_axes(graph, "maximum", windows(context.ids(x), lowest, lowest), taps))
    counts = windows(inside, count_include_pad, 0, False).sum(tuple(taps))
    totals = reduce_axes(graph, "add", windows(context.ids(x), ZERO, ZERO), taps)
    return Variable(graph.pointwise(Expr.__truediv__, totals, graph.constant(counts)))


@operator("Col2Im")
def overlap_add(context: Context, x: Value, image_shape: Value, block_shape: Value, **window: Any) -> Variable:
    graph, sizes, taps = context.graph, context.integers(image_shape, "sizes"), context.integers(block_shape, "sizes")
    graph.spend(*(shape := (x.shape[0], x.shape[1] // math.prod(taps), *sizes)))
    geometry = _geometry(sizes, taps, **window)
    places = windows_of(
        graph, padded(graph, np.arange(math.prod(shape)).reshape(shape), geometry.pads, -1), taps, geometry
    )
    targets = places.reshape(*shape[:2], x.shape[2], math.prod(taps)).swapaxes(2, 3).reshape(x.shape)
    return Variable(accumulate(graph, "add", np.full(shape, ZERO), targets[targets >= 0], context.ids(x)[targets >= 0]))


@operator(*nodes.OPERATORS)
def recurrent(context: Context, *inputs: Value | None, **_: Any) -> list[Variable]:
    """The node's attributes are read as they are for a layer, by nodes.py."""
    given = {role: value for role, value in zip(nodes.INPUTS, inputs, strict=False) if value is not None}
    weights = {role: context.ids(given[role]) for role in nodes.WEIGHTS if role in given}
    stack, parameters, batch_first = nodes.translated(context.node, weights)
    if nodes.has_disputed_default(context.node):
        raise ValueError("an activation lacks its alpha or beta, for which runtimes have different defaults")
    x = context.ids(given["X"]).swapaxes(0, 1) if batch_first else context.ids(given["X"])
    if x.ndim != 3 or not x.size or x.shape[2] != stack.input_size:
        raise ValueError(f"X must have steps, a batch and {stack.input_size} features, got the shape {x.shape}")
    if "sequence_lens" in given and context.integers(given["sequence_lens"], "lengths") != [len(x)] * x.shape[1]:
        raise ValueError("some of its sequences are shorter than X")

    shape, states = (stack.directions, x.shape[1], stack.hidden_size), []
    for role in ("initial_h", "initial_c")[: len(stack.state_widths)]:
        state = context.ids(given[role]).swapaxes(0, int(batch_first)) if role in given else np.full(shape, ZERO)
        if state.shape != shape:
            raise ValueError(f"{role} must have {shape[0]} directions of {shape[1]} x {shape[2]}, got {state.shape}")
        states.append(state)
    directions = range(stack.directions)
    programs, backwards = [stack.program(d) for d in directions], [stack.reverse or d == 1 for d in directions]
    y, finals = recurrent_layer(context.graph, programs, backwards, parameters, x, states)
    y = y.transpose(2, 0, 1, 3) if batch_first else y
    return [Variable(y), *(Variable(final.swapaxes(0, int(batch_first))) for final in finals)]
