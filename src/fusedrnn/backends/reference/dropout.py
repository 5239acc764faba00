"""The dropout masks that docs/training.md defines, on whole arrays."""

import numpy as np

from fusedrnn.backends.protocol import Array, Recording
from fusedrnn.backends.stack import Stack


def _mix(key: Array, index: Array) -> Array:
    key = key + (index.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in [(30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)]:
        key = (key ^ key >> np.uint64(shift)) * np.uint64(factor)
    return key


def mask(shape: tuple[int, ...], number: int, probability: float, seed: int) -> Array:
    """Returns (steps, rows, columns) factors: 0 where an element is dropped, and elsewhere the scale."""
    steps, rows, columns = (np.arange(size) for size in shape)
    key = _mix(_mix(_mix(np.array([seed], np.uint64), np.array([number])), steps)[:, None], rows)[..., None]
    bits = columns.astype(np.uint32) * np.uint32(0x9E3779B9) + key.astype(np.uint32)
    bits = (bits ^ bits >> 16) * np.uint32(0x85EBCA6B) + (key >> np.uint64(32)).astype(np.uint32)
    bits = (bits ^ bits >> 13) * np.uint32(0xC2B2AE35)
    return np.where(bits >> 8 < round(probability * 2**24), 0.0, 1 / (1 - probability) if probability < 1 else 0.0)


def drop(values: Array, layer: int, how: Recording) -> Array:
    """Applies the dropout between layers to a layer's input, or to that input's gradient."""
    if not layer or not round(how.dropout * 2**24):
        return values
    factors = mask(values.shape, layer, how.dropout, how.seed).astype(values.dtype)
    with np.errstate(all="ignore"):
        return np.where(factors == 0, 0, values * factors)


class DirectionMasks:
    """The regularisers' masks for one direction of one layer."""

    def __init__(self, stack: Stack, layer: int, direction: int, seed: int) -> None:
        self._stack, self._layer, self._direction, self._seed = stack, layer, direction, seed

    def recurrent(self, batch: int, width: int) -> Array:
        """Returns the mask of the operand of weight_hh."""
        return self._mask(0, (1, batch, width), self._stack.recurrent_dropout).reshape(batch, width)

    def weights(self, shape: tuple[int, ...]) -> Array:
        """Returns the mask of weight_hh."""
        return self._mask(1, (1, *shape), self._stack.weight_dropout).reshape(shape)

    def zoned_out(self, state: int, steps: int, batch: int) -> Array:
        """True where a unit keeps its old value."""
        shape = (steps, batch, self._stack.state_widths[state])
        return np.asarray(self._mask(2 + state, shape, self._stack.zoneout[state]) == 0)

    def _mask(self, kind: int, shape: tuple[int, ...], probability: float) -> Array:
        return mask(shape, self._layer + (1 + self._direction + 2 * kind) * 2**32, probability, self._seed)
