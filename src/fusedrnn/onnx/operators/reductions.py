"""The operators that combine numbers along axes: reductions, normalisations, matrix products and the DFT."""

import math
import string
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from fusedrnn.cells.expressions import Expr, constant
from fusedrnn.graph.convolution import Geometry, padded, windows_of
from fusedrnn.graph.fourier import dft
from fusedrnn.graph.functions import absolute, exp, identity, log, log1p, negative, sqrt, where_equal
from fusedrnn.graph.ir import ZERO, Graph, Ids, elements_of
from fusedrnn.graph.linear import matmul, reduce_axes, running_sum
from fusedrnn.onnx.operators.context import Context, Value, Variable, operator


def _square(x: Expr) -> Expr:
    return x * x


# The function of each term, the operation that combines them, and the function of that and of their count
_REDUCTIONS: dict[str, tuple[Callable[[Expr], Expr], str, Callable[[Expr, Expr], Expr]]] = {
    "ReduceSum": (identity, "add", lambda total, _: total),
    "ReduceMean": (identity, "add", Expr.__truediv__),
    "ReduceSumSquare": (_square, "add", lambda total, _: total),
    "ReduceL1": (absolute, "add", lambda total, _: total),
    "ReduceL2": (_square, "add", lambda total, _: sqrt(total)),
    "ReduceLogSum": (identity, "add", lambda total, _: log(total)),
    "ReduceProd": (identity, "multiply", lambda total, _: total),
    "ReduceMax": (identity, "maximum", lambda total, _: total),
    "ReduceMin": (identity, "minimum", lambda total, _: total),
}


def _kept(
    graph: Graph, operation: str, x: Ids, axes: Sequence[int], function: Callable[[Expr], Expr] = identity
) -> Ids:
    """A reduction whose axes are kept, with size 1."""
    return np.expand_dims(reduce_axes(graph, operation, x, axes, function), tuple(axes))


@operator(*_REDUCTIONS, "ReduceLogSumExp")
def reduction(
    context: Context,
    x: Value,
    axes: Value | Sequence[int] | None = None,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Variable:
    graph, ids, given = context.graph, context.ids(x), [] if axes is None else context.integers(axes, "axes")
    chosen = normalize_axis_tuple(given or ([] if noop_with_empty_axes else range(x.ndim)), x.ndim)
    if context.node.op_type == "ReduceLogSumExp":
        largest = _kept(graph, "maximum", ids, chosen)
        shift = graph.pointwise(lambda top: where_equal(absolute(top), math.inf, 0, top), largest)
        total = _kept(graph, "add", graph.pointwise(lambda a, top: exp(a - top), ids, shift), chosen)
        result = graph.pointwise(lambda a, top: log(a) + top, total, shift)
    else:
        before, operation, after = _REDUCTIONS[context.node.op_type]
        count = elements_of([x.shape[axis] for axis in chosen])  # an empty mean is 0, as in ONNX Runtime
        result = graph.pointwise(after, _kept(graph, operation, ids, chosen, before), count)
    if x.dtype == bool and not ids.size:
        result = graph.pointwise(lambda a: Expr("clamp", a, 0, 1), result)
    return Variable(result if keepdims else result.squeeze(chosen), x.dtype)


@operator("CumSum")
def cumulative_sum(context: Context, x: Value, axis: Value, exclusive: int = 0, reverse: int = 0) -> Variable:
    (along,), step = context.integers(axis, "axis"), -1 if reverse else 1
    terms = padded(
        context.graph, np.moveaxis(context.ids(x), along, -1)[..., ::step], [(1, -1) if exclusive else (0, 0)]
    )
    return Variable(np.moveaxis(running_sum(context.graph, terms)[..., ::step], -1, along))


@operator("GlobalAveragePool", "GlobalMaxPool")
def global_pool(context: Context, x: Value) -> Variable:
    axes = range(2, x.ndim)
    if context.node.op_type == "GlobalMaxPool":
        return Variable(_kept(context.graph, "maximum", context.ids(x), axes))
    return Variable(_mean(context.graph, context.ids(x), axes))


@operator("Softmax", "LogSoftmax")
def softmax(context: Context, x: Value, axis: int | None = None) -> Variable:
    graph, ids, is_old = context.graph, context.ids(x), context.opset < 13  # until then it flattened the later axes
    first = normalize_axis_index((1 if is_old else -1) if axis is None else axis, x.ndim)
    axes = range(first, x.ndim if is_old else first + 1)
    largest = _kept(graph, "maximum", ids, axes)
    if context.node.op_type == "Softmax":
        powers = graph.pointwise(lambda a, top: exp(a - top), ids, largest)
        factor = graph.pointwise(lambda total: constant(1) / total, _kept(graph, "add", powers, axes))
        return Variable(graph.pointwise(Expr.__mul__, powers, factor))
    # The largest term, which is 1, is kept out of the sum, so that a result near 0 keeps its relative accuracy.
    shifted = graph.pointwise(Expr.__sub__, ids, largest)
    ties = _kept(graph, "add", shifted, axes, lambda a: where_equal(a, 0, 1, 0))
    rest = _kept(graph, "add", shifted, axes, lambda a: where_equal(a, 0, 0, exp(a)))
    return Variable(graph.pointwise(Expr.__sub__, shifted, graph.pointwise(lambda a, b: log1p(a - 1 + b), ties, rest)))


def _mean(graph: Graph, x: Ids, axes: Sequence[int], function: Callable[[Expr], Expr] = identity) -> Ids:
    count = float(math.prod(x.shape[axis] for axis in axes))
    return graph.pointwise(Expr.__truediv__, _kept(graph, "add", x, axes, function), count)


def _standardised(graph: Graph, x: Ids, axes: Sequence[int], epsilon: float, centre: bool = True) -> list[Ids]:
    """Returns x with mean 0 and variance 1 over those axes, its mean, and the factor by which it was scaled."""
    mean = _mean(graph, x, axes) if centre else np.array(ZERO)
    centred = graph.pointwise(Expr.__sub__, x, mean) if centre else x
    factor = graph.pointwise(lambda a: Expr("inverse_sqrt", a + epsilon), _mean(graph, centred, axes, _square))
    return [graph.pointwise(Expr.__mul__, centred, factor), mean, factor]


def _affine(context: Context, x: Ids, scale: Value, bias: Value | None, trailing: int = 0) -> Variable:
    """`trailing` is the number of x's axes that follow those of the scale and the bias."""
    factor, *addend = (context.ids(v)[(..., *[None] * trailing)] for v in (scale, bias) if v is not None)
    return Variable(context.graph.pointwise(lambda a, b, *c: a * b + c[0] if c else a * b, x, factor, *addend))


@operator("LayerNormalization", "RMSNormalization")
def layer_normalization(
    context: Context,
    x: Value,
    scale: Value,
    bias: Value | None = None,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Variable]:
    axes, centre = range(normalize_axis_index(axis, x.ndim), x.ndim), context.node.op_type == "LayerNormalization"
    y, mean, factor = _standardised(context.graph, context.ids(x), axes, epsilon, centre)
    return [_affine(context, y, scale, bias), Variable(mean), Variable(factor)]


@operator("InstanceNormalization")
def instance_normalization(context: Context, x: Value, scale: Value, bias: Value, epsilon: float = 1e-5) -> Variable:
    y, *_ = _standardised(context.graph, context.ids(x), range(2, x.ndim), epsilon)
    return _affine(context, y, scale, bias, x.ndim - 2)


@operator("GroupNormalization")
def group_normalization(
    context: Context, x: Value, scale: Value, bias: Value, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Variable:
    y, *_ = _standardised(context.graph, context.ids(x).reshape(x.shape[0], num_groups, -1), [2], epsilon)
    return _affine(context, y.reshape(x.shape), scale, bias, x.ndim - 2)


@operator("LpNormalization")
def lp_normalization(context: Context, x: Value, axis: int = -1, p: int = 2) -> Variable:
    norm = _kept(
        context.graph, "add", context.ids(x), [normalize_axis_index(axis, x.ndim)], {1: absolute, 2: _square}[p]
    )
    divisor = Variable(context.graph.pointwise(sqrt, norm) if p == 2 else norm)
    return context.apply(lambda a, b: where_equal(b, 0, 0, a / b), x, divisor)


@operator("BatchNormalization")
def batch_normalization(
    context: Context,
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> Variable:
    if training_mode or any(context.node.output[1:]):
        raise ValueError("it is in training mode")
    if isinstance(scale, Variable) or isinstance(variance, Variable):
        factor: Value = context.apply(lambda a, b: a / sqrt(b + epsilon), scale, variance)
    else:
        factor = (scale / np.sqrt(variance.astype(float) + epsilon)).astype(scale.dtype)
    centred = context.graph.pointwise(Expr.__sub__, context.ids(x), context.ids(mean)[(..., *[None] * (x.ndim - 2))])
    return _affine(context, centred, factor, bias, x.ndim - 2)


@operator("MatMul")
def matrix_product(context: Context, a: Value, b: Value) -> Variable:
    return Variable(matmul(context.graph, context.ids(a), context.ids(b)))


@operator("Gemm")
def gemm(
    context: Context,
    a: Value,
    b: Value,
    c: Value | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Variable:
    if b.ndim != 2 or (a.ndim != 2 and context.opset < 29):
        raise ValueError(f"it needs two matrices, got the shapes {a.shape} and {b.shape}")
    left = context.ids(a).mT if transA and a.ndim > 1 else context.ids(a)
    right = context.ids(b).T if transB else context.ids(b)
    product = Variable(matmul(context.graph, left, right))

    def scaled(x: Expr, factor: float) -> Expr:
        return x if factor == 1 else x * factor

    if c is None or not beta:
        return context.apply(lambda x: scaled(x, alpha), product)
    addend = context.move(lambda array: np.broadcast_to(array, product.shape), c)
    return context.apply(lambda x, y: scaled(x, alpha) + scaled(y, beta), product, addend)


@operator("Einsum")
def einsum(context: Context, *inputs: Value, equation: str) -> Variable:
    """Operands are contracted from the left, each pair by one batched matmul."""
    terms, result = _spelt_out(equation, [value.ndim for value in inputs])
    sizes: dict[str, int] = {}
    for term, value in zip(terms, inputs, strict=True):
        sizes |= {name: size for name, size in zip(term, value.shape, strict=True) if sizes.get(name, 1) == 1}
    graph, operands = context.graph, []
    for term, value in zip(terms, inputs, strict=True):
        graph.spend(*(shape := [sizes[name] for name in term]))
        distinct = "".join(dict.fromkeys(term))
        operands.append((distinct, np.einsum(f"{term}->{distinct}", np.broadcast_to(context.ids(value), shape))))

    def arranged(term: str, ids: Ids, *groups: str) -> Ids:
        """Sums over the axes that are in no group, and merges those of each."""
        kept = "".join(groups)
        ordered = np.einsum(f"{term}->{kept}{''.join(name for name in term if name not in kept)}", ids)
        summed = reduce_axes(graph, "add", ordered, range(len(kept), len(term))) if len(term) > len(kept) else ordered
        return summed.reshape([math.prod(sizes[name] for name in group) for group in groups])

    while len(operands) > 1:
        (left, a), (right, b), *operands = operands
        wanted = result + "".join(term for term, _ in operands)
        batch, inner = ("".join(n for n in left if n in right and (n in wanted) == flag) for flag in (True, False))
        rows, columns = (
            "".join(n for n in own if n not in other and n in wanted) for own, other in [(left, right), (right, left)]
        )
        product = matmul(graph, arranged(left, a, batch, rows, inner), arranged(right, b, batch, inner, columns))
        operands.insert(0, (term := batch + rows + columns, product.reshape([sizes[name] for name in term])))
    return Variable(arranged(*operands[0], *result))


def _spelt_out(equation: str, ranks: Sequence[int]) -> tuple[list[str], str]:
    """The letters of each operand and of the result, with unused letters in place of the ellipses."""
    given, arrow, result = equation.replace(" ", "").partition("->")
    terms = given.split(",")
    hidden = [rank - len(term) + 3 if "..." in term else 0 for term, rank in zip(terms, ranks, strict=True)]
    spare = "".join(name for name in string.ascii_letters if name not in equation)[: max(hidden)]
    if not arrow:
        result = "..." + "".join(sorted(name for name in set(given) if name.isalpha() and given.count(name) == 1))
    spelt = [term.replace("...", spare[len(spare) - count :]) for term, count in zip(terms, hidden, strict=True)]
    return spelt, result.replace("...", spare)


@operator("DFT")
def fourier_transform(
    context: Context, x: Value, dft_length: Value | None = None, axis: Any = None, inverse: int = 0, onesided: int = 0
) -> Variable:
    graph, default_axis = context.graph, 1 if context.opset < 20 else -2
    (along,) = [default_axis] if axis is None else context.integers([axis] if isinstance(axis, int) else axis, "axis")
    if x.shape[-1] not in (1, 2) or (along := normalize_axis_index(along, x.ndim)) == x.ndim - 1:
        raise ValueError(
            f"it needs real or complex numbers along its last axis, got the shape {x.shape} and axis {along}"
        )
    signal, is_real = np.moveaxis(context.ids(x), along, -2), bool(inverse and onesided)
    given = signal.shape[-2]
    (length,) = [2 * given - 2 if is_real else given] if dft_length is None else context.integers(dft_length, "length")
    if length < 1:
        raise ValueError(f"its length must be positive, got {length}")
    if is_real and given > length // 2 + 1:
        raise ValueError("it has more terms than its length needs, on which runtimes differ")
    signal = padded(graph, signal, [(0, (length // 2 + 1 if is_real else length) - given), (0, 2 - x.shape[-1])])
    if is_real:  # the other half of the spectrum is this one's conjugate, mirrored
        mirrored = signal[..., 1 : (length + 1) // 2, :][..., ::-1, :]
        conjugate = np.stack([mirrored[..., 0], graph.pointwise(negative, mirrored[..., 1])], -1)
        signal = np.concatenate([signal, conjugate], -2)
    result = dft(graph, signal, bool(inverse), length // 2 + 1 if onesided and not inverse else length)
    return Variable(np.moveaxis(result[..., : 2 - is_real], -2, along))


@operator("STFT")
def short_time_transform(
    context: Context,
    x: Value,
    frame_step: Value,
    window: Value | None = None,
    frame_length: Value | None = None,
    onesided: int = 1,
) -> Variable:
    lengths = {
        *(() if window is None else window.shape),
        *([] if frame_length is None else context.integers(frame_length, "length")),
    }
    signal = context.ids(x)[..., None] if x.ndim == 2 else context.ids(x)
    if len(lengths) != 1 or signal.ndim != 3:
        raise ValueError(
            f"it needs a batch of signals and one frame length, got the shape {x.shape} and {sorted(lengths)}"
        )
    geometry = Geometry(context.integers(frame_step, "step"), [1], [(0, 0)])
    frames = Variable(np.moveaxis(windows_of(context.graph, signal.swapaxes(1, 2), [*lengths], geometry), 1, -1))
    if window is not None:
        frames = context.apply(Expr.__mul__, frames, context.move(lambda a: a[:, None], window))
    return fourier_transform(context, frames, axis=2, onesided=onesided)
