"""Sigmoid, tanh and ReLU on vectors.

Both curves are built on the exponential, so they keep their relative accuracy near 0, and reach their limits
exactly: a forget gate that stops just short of 1 leaks a long memory away. NaN passes through every clamp.
"""

import math
from functools import cache
from typing import NamedTuple

from fusedrnn.jit.values import Value


class _Float(NamedTuple):
    mantissa_bits: int
    exponent_bias: int
    terms: int  # of the polynomial, for an error below the rounding


_FLOATS = {"float": _Float(23, 127, 5), "double": _Float(52, 1023, 12)}
_LN2 = math.log(2)
_LN2_HIGH, _LN2_LOW = 355 / 512, -2.1219444005469058e-4  # multiples of the first part are exact


@cache
def _coefficients(terms: int) -> list[float]:
    """Of (e^r - 1 - r) / r^2 for |r| <= ln(2) / 2, highest power first: Taylor's series, economised."""
    from numpy.polynomial import Chebyshev, Polynomial

    series = Polynomial([1 / math.factorial(power + 2) for power in range(terms + 4)])
    # Subtracting the small high-order part keeps the low coefficients free of the conversions' rounding.
    dropped = Polynomial([0] * terms + list(series.coef[terms:])).convert(domain=[-_LN2 / 2, _LN2 / 2], kind=Chebyshev)
    dropped.coef[:terms] = 0
    return [float(value) for value in (series - dropped.convert(kind=Polynomial)).coef[terms - 1 :: -1]]


def _exponential(x: Value, factor: int) -> tuple[Value, Value, Value]:
    """e^(factor x) = scale (1 + r slope), where scale is a power of two. Returns scale, r and slope."""
    form = _FLOATS[x.type.element]
    # Adding this rounds to an integer, and leaves the biased exponent in the low bits.
    magic = 1.5 * 2**form.mantissa_bits + form.exponent_bias
    rounded = x.times_plus(factor / _LN2, magic)
    scale = (rounded.bitcast(x.type.as_integer) << form.mantissa_bits).bitcast(x.type)
    power = rounded - magic
    r = power.times_plus(-_LN2_LOW / factor, power.times_plus(-_LN2_HIGH / factor, x))

    # The factor is folded into the coefficients, which is exact for a power of two.
    coefficients = [*_coefficients(form.terms), 1.0]
    first, *rest = (value * factor ** (len(coefficients) - index) for index, value in enumerate(coefficients))
    slope = x.like(first)
    for coefficient in rest:
        slope = slope.times_plus(r, coefficient)
    return scale, r, slope


def sigmoid(x: Value) -> Value:
    """Through the nearer limit's distance, so that a result near 1 is rounded only once."""
    # At the clamp the scale's exponent field is 0, and so is the distance.
    magnitude = x.code.intrinsic(f"fabs.{x.type.suffix}", x.type, x)
    scale, r, slope = _exponential(magnitude.at_most(_FLOATS[x.type.element].exponent_bias * _LN2), factor=-1)
    small = scale * r.times_plus(slope, 1)
    distance = small / (small + 1)
    return (x > 0).select(1 - distance, distance)


def tanh(x: Value) -> Value:
    scale, r, slope = _exponential(x.at_least(-20).at_most(20), factor=2)
    expm1 = scale.times_plus(r * slope, scale - 1)
    return expm1 / (expm1 + 2)


def relu(x: Value) -> Value:
    return x.at_least(0)
