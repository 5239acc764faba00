"""Pointwise functions that models use, written in the operations of cells/registry.py."""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial, reduce

import numpy as np
from numpy.polynomial import Polynomial

from fusedrnn.cells.expressions import Expr, constant, where_greater

_LARGEST_FRACTIONAL = 2.0**23  # every float32 from here on is an integer
_LARGEST_MULTIPLIED_POWER = 16
_ERF_SPLIT, _ERF_SATURATION = 0.9, 4.0

exp, log, sqrt, tanh, sigmoid = (partial(Expr, name) for name in ("exp", "log", "sqrt", "tanh", "sigmoid"))


def identity(x: Expr) -> Expr:
    return x


def folded(operation: str, terms: Sequence[Expr]) -> Expr:
    return reduce(partial(Expr, operation), terms)


def negative(x: Expr) -> Expr:
    return x * -1


def absolute(x: Expr) -> Expr:
    return Expr("where_at_least", 0, x, 0 - x, x)


def where_equal(a: Expr, b: Expr | float, if_so: Expr | float, if_not: Expr | float) -> Expr:
    return Expr("where_at_least", a, b, Expr("where_at_least", b, a, if_so, if_not), if_not)


def nearest_integer(x: Expr) -> Expr:
    """Halves go to the even neighbour."""
    shift = where_greater(x, 0, _LARGEST_FRACTIONAL, -_LARGEST_FRACTIONAL)
    return where_greater(constant(_LARGEST_FRACTIONAL), absolute(x), x + shift - shift, x)


def floor(x: Expr) -> Expr:
    nearest = nearest_integer(x)
    return where_greater(nearest, x, nearest - 1, nearest)


def expm1(x: Expr) -> Expr:
    """e^x - 1 for x up to 0, as 2 t / (1 - t) with t = tanh(x / 2), which has no cancellation."""
    half = tanh(x * 0.5)
    return 2 * half / (1 - half)


def power(x: Expr, y: Expr) -> Expr:
    """As C's `powf`. A constant exponent that is a small multiple of a half takes only multiplications and a root."""
    if isinstance(y.label, float) and (2 * y.label).is_integer() and abs(y.label) <= _LARGEST_MULTIPLIED_POWER:
        whole, half = divmod(int(2 * abs(y.label)), 2)
        product = folded("multiply", [x] * whole + [sqrt(x)] * half or [constant(1)])
        return constant(1) / product if y.label < 0 else product
    if isinstance(y.label, float) and math.isfinite(y.label) and not y.label.is_integer():
        return exp(y * log(x))
    magnitude = where_equal(absolute(x), 1, 1, where_equal(y, 0, 1, exp(y * log(absolute(x)))))
    signed = where_equal(nearest_integer(y * 0.5), y * 0.5, magnitude, negative(magnitude))
    return where_greater(constant(0), x, where_equal(nearest_integer(y), y, signed, math.nan), magnitude)


def erf(x: Expr) -> Expr:
    """Near 0 it is x times a polynomial in x^2. Further out, the logarithm of 1 - erf is nearly a polynomial."""
    near, far = _erf_coefficients()
    distance = Expr("minimum", absolute(x), _ERF_SATURATION)
    rest = 1 - exp(_horner(far, distance - _ERF_SPLIT))
    return where_greater(distance, _ERF_SPLIT, where_greater(x, 0, rest, negative(rest)), x * _horner(near, x * x))


@cache
def _erf_coefficients() -> tuple[list[float], list[float]]:
    def fitted(
        function: Callable[[float], float], end: float, degree: int, weight: Callable[[float], float]
    ) -> list[float]:
        points = end / 2 * (1 - np.cos(np.linspace(0.001, math.pi, 200)))
        values, weights = ([each(point) for point in points] for each in (function, weight))
        return [float(np.float32(c)) for c in Polynomial.fit(points, values, degree, w=weights).convert().coef]

    def complement(offset: float) -> float:
        return math.erfc(offset + _ERF_SPLIT)

    near = fitted(lambda square: math.erf(square**0.5) / square**0.5, _ERF_SPLIT**2, 5, lambda _: 1)
    return near, fitted(lambda t: math.log(complement(t)), _ERF_SATURATION - _ERF_SPLIT, 6, complement)


def _horner(coefficients: Sequence[float], x: Expr) -> Expr:
    return reduce(lambda total, term: total * x + term, reversed(coefficients[:-1]), constant(coefficients[-1]))
