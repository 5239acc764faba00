"""Quantises both operands of a matmul to bytes: the weights once, and the other operand on the fly.

Along K, each row is cut into *groups* of 32 numbers with a scale of their own. A group's *halves* are the
first two and the last two of every four. The scale is the least that keeps each half's Euclidean norm within a
limit, and the two limits multiply to less than 2^15. By the Cauchy-Schwarz inequality a half's dot product then
fits in 16 bits, as jit/dots.py needs. For bell-shaped numbers that costs less than a bit.

Every target rounds alike, so a layer has the same error on any CPU.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fusedrnn.jit.values import Value

GROUP = 32
_LARGEST = 127
_WEIGHT_NORM, _OPERAND_NORM = 200, 163
_ROUNDING_NORM = 2  # the most that rounding adds to a half's norm

_HUGE, _LEAST_SCALE = 1e18, 1e-17  # of an operand, so that no square that matters overflows or is flushed to zero
_TO_INTEGER = 1.5 * 2**23  # adding this rounds, and leaves the integer in the low bits


class Quantised(NamedTuple):
    """A matrix that stands for each value times the scale of its group."""

    values: NDArray[np.int8]  # (rows, K)
    scales: NDArray[np.float32]  # (rows, groups)

    def widened(self) -> NDArray[np.float32]:
        return self.values * self.scales.repeat(GROUP, axis=1)[:, : self.values.shape[1]]

    def is_sound(self) -> bool:
        """Whether its norms and scales are within the limits that keep the kernels' sums from overflowing."""
        squares = _squared_norms(in_groups(self.values, np.float32))
        return bool(squares.max() <= _WEIGHT_NORM**2 and (np.isfinite(self.scales) & (self.scales >= 0)).all())


def groups_in(k: int) -> int:
    return -(-k // GROUP)


def in_groups(matrix: NDArray[Any], dtype: type[np.generic]) -> NDArray[Any]:
    """A copy of shape (rows, groups, GROUP), padded with zeros."""
    rows, k = matrix.shape
    padded = np.zeros((rows, groups_in(k) * GROUP), dtype)
    padded[:, :k] = matrix
    return padded.reshape(rows, -1, GROUP)


def _squared_norms(groups: NDArray[np.float32]) -> NDArray[np.float32]:
    """The squared norm of each group's larger half."""
    fours = groups.reshape(*groups.shape[:2], -1, 4)
    sums = np.einsum("rgqk,rgqk->krg", fours, fours)
    larger: NDArray[np.float32] = np.maximum(sums[0] + sums[1], sums[2] + sums[3])
    return larger


def quantised(matrix: NDArray[np.float32]) -> Quantised:
    """Quantises a matrix of weights, which must be finite."""
    groups = in_groups(matrix, np.float32)
    largest = np.abs(groups).max(axis=2).clip(1e-30)
    groups /= largest[..., None]
    # The 0.01 allows for the rounding error of the norms themselves.
    steps = np.maximum(1 / _LARGEST, np.sqrt(_squared_norms(groups)) / (_WEIGHT_NORM - _ROUNDING_NORM - 0.01))
    values = np.rint(groups / steps[..., None]).astype(np.int8).reshape(len(matrix), -1)[:, : matrix.shape[1]]
    return Quantised(np.ascontiguousarray(values), steps * largest)


def quantised_group(group: Value) -> tuple[Value, Value]:
    """Emits the rounding of one group of the operand. Returns integers and their scale, which a NaN makes NaN."""
    group = group.maximum(-_HUGE).minimum(_HUGE)
    magnitudes = group.abs()
    widest_pair = _reduced(magnitudes + _swapped(magnitudes, 1), Value.maximum, down_to=1)
    first, last = sums_of_halves(group * group)
    by_norm = first.maximum(last).sqrt() * (1 / (_OPERAND_NORM - _ROUNDING_NORM))
    scale = by_norm.maximum((widest_pair * (1 / _LARGEST)).maximum(_LEAST_SCALE))

    rounded = group * (1 / scale).broadcast(GROUP) + _TO_INTEGER
    return rounded.reinterpret("i32") - rounded.like(_TO_INTEGER).reinterpret("i32"), scale + (first + last) * 0


def sums_of_halves(group: Value) -> tuple[Value, Value]:
    totals = _reduced(group, operator.add, down_to=4)
    totals += _swapped(totals, 1)
    return totals.lane(0), totals.lane(2)


def _swapped(vector: Value, distance: int) -> Value:
    return vector.shuffle(vector, [lane ^ distance for lane in range(vector.type.lanes)])


def _reduced(vector: Value, combine: Callable[[Value, Value], Value], down_to: int) -> Value:
    """Combines the lanes that are a multiple of `down_to` apart. A single lane is returned as a scalar."""
    while (lanes := vector.type.lanes) > max(down_to, 2):
        vector = combine(*(vector.shuffle(vector, range(start, start + lanes // 2)) for start in (0, lanes // 2)))
    return combine(vector.lane(0), vector.lane(1)) if down_to == 1 else vector
