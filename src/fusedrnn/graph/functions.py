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
_LARGEST_LOGARITHM = 87.0  # e to this power, and its reciprocal, are normal numbers
LARGEST_ANGLE = 2.0**22  # from here on, neighbouring float32 angles are half a radian apart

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


def log1p(x: Expr) -> Expr:
    """log(1 + x) for a finite x. The quotient makes up for the rounding of that sum."""
    return where_equal(total := 1 + x, 1, x, log(total) * (x / (total - 1)))


def power(x: Expr, y: Expr) -> Expr:
    """As C's `powf`. A constant exponent that is a small multiple of a half takes only multiplications and a root."""
    base = Expr("where_at_least", -math.inf, x, math.inf, x)  # that of a fractional power
    if isinstance(y.label, float) and (2 * y.label).is_integer() and abs(y.label) <= _LARGEST_MULTIPLIED_POWER:
        whole, half = divmod(int(2 * abs(y.label)), 2)
        product = folded("multiply", ([base] * whole + [sqrt(base)] if half else [x] * whole) or [constant(1)])
        return constant(1) / product if y.label < 0 else product
    if isinstance(y.label, float) and math.isfinite(y.label) and not y.label.is_integer():
        return _positive_power(base, y)
    magnitude = where_equal(absolute(x), 1, 1, where_equal(y, 0, 1, _positive_power(absolute(x), y)))
    signed = where_equal(nearest_integer(y * 0.5), y * 0.5, magnitude, negative(magnitude))
    sign = x + constant(1) / x  # this is -infinity for -0 too
    fractional = where_equal(sign, -math.inf, magnitude, math.nan)
    return where_greater(constant(0), sign, where_equal(nearest_integer(y), y, signed, fractional), magnitude)


def _positive_power(x: Expr, y: Expr) -> Expr:
    """The rounding error of y log x would be that of the result. So its leading bits are multiplied apart, exactly."""
    rough_log = _multiple_of(1 / 16, Expr("clamp", log(x), -_LARGEST_LOGARITHM, _LARGEST_LOGARITHM))
    rough_y = _multiple_of(1 / 256, Expr("clamp", y, -32, 32))
    rest = (y - rough_y) * rough_log + y * log(x * exp(negative(rough_log)))
    # Beyond this the parts could overflow in opposite directions.
    is_moderate = (constant(_LARGEST_LOGARITHM), absolute(plain := y * log(x)))
    return exp(where_greater(*is_moderate, rough_y * rough_log, plain)) * exp(where_greater(*is_moderate, rest, 0))


def _multiple_of(unit: float, x: Expr) -> Expr:
    """Rounds to a multiple of the unit, which is a power of two. x may have at most 2^22 units."""
    return x + (shift := 1.5 * _LARGEST_FRACTIONAL * unit) - shift


def sin(x: Expr, phase: float = 0) -> Expr:
    """The sine of x + phase * pi, or NaN beyond `LARGEST_ANGLE`.

    A multiple of pi is taken off. Both it and pi are split into parts of 12 bits, whose products are exact.
    """
    turns = _multiple_of(1, x * (1 / math.pi) + phase)
    high, rest, reduced = _multiple_of(2048, turns), math.pi, x
    for unit in (2.0**-10, 2.0**-28, 2.0**-58):
        part = round(rest / unit) * unit
        reduced, rest = reduced - high * part - (turns - high - phase) * part, rest - part
    value = reduced * _horner([(-1) ** n / math.factorial(2 * n + 1) for n in range(7)], reduced * reduced)
    signed = where_equal(_multiple_of(2, turns), turns, value, negative(value))
    return where_greater(absolute(x), LARGEST_ANGLE, math.nan, signed)


def atan(x: Expr) -> Expr:
    """The angle is measured from the nearest of 0, pi / 4 and pi / 2, which leaves a short series."""
    size = absolute(x)

    def by_sector(first: Expr | float, second: Expr | float, third: Expr | float) -> Expr:
        return where_greater(size, math.sqrt(2) + 1, third, where_greater(size, math.sqrt(2) - 1, second, first))

    tangent = by_sector(size, size - 1, -1) / by_sector(1, size + 1, size)
    angle = tangent * _horner([(-1) ** n / (2 * n + 1) for n in range(9)], tangent * tangent)
    angle += by_sector(0, math.pi / 4, math.pi / 2)
    return where_greater(constant(0), x, negative(angle), angle)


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
