"""Which precision each matrix of a frozen layer gets."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from fusedrnn.backends.protocol import Array, Stack, Stored
from fusedrnn.kernels.quantising import Quantised, quantised
from fusedrnn.kernels.snapshot import precision_of
from fusedrnn.layers import checks

# From the narrowest, each with the most error that it may leave in a matrix, by `_error`. Bell-shaped weights get
# 0.6% in int8. Trained layers stayed under 1%, and at 2.4% outliers moved the outputs of random ones by about 2%.
_LIMITS = {"int8": 0.024, "float16": 0.003}
_LARGEST_FLOAT16 = 65519.99  # which still rounds to a finite one


def checked_precision(stack: Stack, precision: object) -> str:
    if precision is None:
        return stack.dtype
    if stack.dtype == "float64" and isinstance(precision, str) and precision in _LIMITS:
        raise ValueError(f"precision {precision!r} computes in float32, so it needs a float32 layer, got a float64 one")
    return checks.choice(
        "precision", precision, [stack.dtype, *reversed(_LIMITS)][: 3 if stack.dtype == "float32" else 1]
    )


def lowered(stack: Stack, arrays: Mapping[str, Array], precision: str) -> dict[str, Stored]:
    """Vectors stay as they are. So does a matrix that `precision` would spoil, unless a wider one will do."""
    stored: dict[str, Stored] = dict(arrays)
    for names in _matrices(stack) if precision != stack.dtype else ():
        matrices = [arrays[name].copy() for name in names]  # another thread may be training the layer
        for name, matrix in zip(names, matrices, strict=True):
            _refuse_what_it_cannot_hold(name, matrix, precision)
        stored.update(zip(names, _narrowest(matrices, precision), strict=True))
    return stored


def check_stored(stack: Stack, stored: Mapping[str, Stored], precision: str) -> None:
    """That `lowered` could have made them. Their shapes are already checked."""
    allowed = [*_widening_from(precision), stack.dtype]
    for names in _matrices(stack):
        found = {precision_of(stored[name]) for name in names}
        if len(found) > 1 or not found <= set(allowed):
            raise ValueError(f"{' and '.join(names)} must be all of one of {', '.join(allowed)}, got {sorted(found)}")
    for name, value in stored.items():
        if isinstance(value, Quantised):
            if not value.is_sound():
                raise ValueError(f"{name} has values or scales that int8 weights cannot have")
        elif value.ndim == 1 and value.dtype != stack.dtype:
            raise ValueError(f"{name} must be {stack.dtype}, got {value.dtype}")
        elif value.dtype == np.float16:
            _refuse_what_it_cannot_hold(name, value, "float16")


def _matrices(stack: Stack) -> list[list[str]]:
    """Their names, with the two directions together."""
    names = defaultdict(list)
    for parameter in stack.parameters():
        if len(parameter.shape) == 2:
            names[parameter.kind, parameter.layer].append(parameter.name)
    return list(names.values())


def _widening_from(precision: str) -> list[str]:
    return list(_LIMITS)[list(_LIMITS).index(precision) :] if precision in _LIMITS else []


def _refuse_what_it_cannot_hold(name: str, matrix: Array, precision: str) -> None:
    held = np.isfinite(matrix)
    if precision == "float16" and matrix.dtype != np.float16:
        held &= np.abs(matrix) <= _LARGEST_FLOAT16
    if not held.all():
        row, column = np.argwhere(~held)[0]
        expected = "within ±65504" if precision == "float16" else "finite"
        raise ValueError(
            f"{name} must be {expected} in {precision}, got {name}[{row}, {column}] = {matrix[row, column]}"
        )


def _narrowest(matrices: list[Array], precision: str) -> Sequence[Stored]:
    with np.errstate(all="ignore"):  # an overflow shows as too large an error
        for tried in _widening_from(precision):
            narrow = [quantised(matrix) if tried == "int8" else matrix.astype(np.float16) for matrix in matrices]
            if all(_error(*pair) <= _LIMITS[tried] for pair in zip(narrow, matrices, strict=True)):
                return narrow
    return matrices


def _error(narrow: Stored, matrix: Array) -> float:
    """Over the size of ordinary weights, the upper quartile of each row's nonzero ones, which outliers do not move."""
    magnitudes, depth = np.sort(np.abs(matrix), axis=1), matrix.shape[1]
    nonzero = np.count_nonzero(magnitudes, axis=1)
    ordinary = magnitudes[np.arange(len(matrix)), depth - 1 - (nonzero + 2) // 4].astype(np.float64)
    difference = (narrow.widened() if isinstance(narrow, Quantised) else narrow) - matrix
    squares = np.einsum("rk,rk->", difference, difference, dtype=np.float64)
    return float(np.sqrt(squares / (nonzero * ordinary**2).sum())) if squares else 0.0
