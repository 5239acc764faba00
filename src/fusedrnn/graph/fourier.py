"""Adds a discrete Fourier transform to a graph, as small matmuls, by Cooley and Tukey's factorisation."""

import math

import numpy as np

from fusedrnn.graph.ir import Graph, Ids
from fusedrnn.graph.linear import matmul

_LONGEST_DIRECT = 32


def dft(graph: Graph, x: Ids, inverse: bool, count: int) -> Ids:
    """Returns the first `count` terms of the transform of `x`, which is (..., length, 2) with the real parts first."""
    *batch, length, _ = x.shape
    graph.spend(length)
    short = max(factor for factor in range(1, math.isqrt(length) + 1) if length % factor == 0)
    if length <= _LONGEST_DIRECT or short == 1:
        graph.spend(2 * length, 2 * count)
        roots = _roots(length, count, length, inverse) / (length if inverse else 1)
        matrix = graph.constant(np.block([[roots.real, roots.imag], [-roots.imag, roots.real]]))
        y = matmul(graph, x.swapaxes(-1, -2).reshape(*batch, 1, 2 * length), matrix, exact=True)
        return y.reshape(*batch, 2, count).swapaxes(-1, -2)

    long = length // short
    y = dft(graph, x.reshape(*batch, short, long, 2).swapaxes(-2, -3), inverse, short)
    twiddles = _roots(long, short, length, inverse)
    operands = (y[..., 0], y[..., 1], graph.constant(twiddles.real), graph.constant(twiddles.imag))
    real = graph.pointwise(lambda a, b, c, d: a * c - b * d, *operands)
    imaginary = graph.pointwise(lambda a, b, c, d: a * d + b * c, *operands)
    y = dft(graph, np.stack([real, imaginary], -1).swapaxes(-2, -3), inverse, -(-count // short))
    return y.swapaxes(-2, -3).reshape(*batch, short * y.shape[-2], 2)[..., :count, :]


def _roots(rows: int, columns: int, length: int, inverse: bool) -> np.ndarray[tuple[int, int], np.dtype[np.complex128]]:
    turns = np.outer(range(rows), range(columns)) % length / length
    return np.asarray(np.exp((2j if inverse else -2j) * np.pi * turns).round(15))  # so that zeros are exact
