"""The dropout mask that docs/training.md defines, on whole arrays."""

import numpy as np

from fusedrnn.backends.protocol import Array, Recording


def _mix(key: Array, index: Array) -> Array:
    key = key + (index.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in [(30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)]:
        key = (key ^ key >> np.uint64(shift)) * np.uint64(factor)
    return key


def drop(values: Array, layer: int, how: Recording) -> Array:
    """On a layer's input, or on its gradient."""
    threshold = round(how.dropout * 2**24)
    if not layer or not threshold:
        return values
    steps, rows, columns = (np.arange(size) for size in values.shape)
    key = _mix(_mix(_mix(np.array([how.seed], np.uint64), np.array([layer])), steps)[:, None], rows)[..., None]
    bits = columns.astype(np.uint32) * np.uint32(0x9E3779B9) + key.astype(np.uint32)
    bits = (bits ^ bits >> 16) * np.uint32(0x85EBCA6B) + (key >> np.uint64(32)).astype(np.uint32)
    bits = (bits ^ bits >> 13) * np.uint32(0xC2B2AE35)
    return np.where(bits >> 8 < threshold, 0, values * (1 / (1 - how.dropout) if how.dropout < 1 else 0))
