"""Ratios of times, with confidence intervals.

Noise scales a time, and now and then adds much to it. So this is Yuen's test on logarithms: Welch's, between means
that leave out the highest and the lowest fifth. A bootstrap or a rank test cannot reach 95% with three samples.
"""

import math
import statistics
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

FEWEST_SAMPLES = 3
ALPHA = 0.05


class Estimate(NamedTuple):
    """An estimate of the logarithm of a time or a ratio."""

    mean: float
    variance: float
    freedom: float  # the variance's degrees of freedom

    @property
    def value(self) -> float:
        return math.exp(self.mean)

    def interval(self, alpha: float = ALPHA) -> tuple[float, float]:
        """Returns the two-sided confidence interval at the significance level `alpha`."""
        freedom = min(int(self.freedom + 1e-9), 200)  # fewer only widens it
        margin = min(student_quantile(alpha, freedom) * math.sqrt(self.variance), 100)
        return math.exp(self.mean - margin), math.exp(self.mean + margin)


def typical(samples: Sequence[float]) -> Estimate:
    logs, cut = sorted(map(math.log, samples)), len(samples) // 5
    middle = logs[cut : len(logs) - cut]
    winsorised = middle + [middle[0], middle[-1]] * cut
    centre, kept = statistics.fmean(winsorised), len(middle)
    squares = sum((log - centre) ** 2 for log in winsorised)
    return Estimate(statistics.fmean(middle), squares / (kept * (kept - 1)) if kept > 1 else 0, max(kept - 1, 1))


def ratio(samples: Sequence[float], over: Sequence[float]) -> Estimate:
    above, below = typical(samples), typical(over)
    difference = _sum([above, below._replace(mean=-below.mean)])
    # Welch's rule trusts a few samples too much when they are set against many. This cap leaves equal counts alone.
    few, many = sorted([above.freedom, below.freedom])
    return difference._replace(freedom=min(difference.freedom, few * (1 + few / many)))


def geometric_mean(ratios: Sequence[Estimate]) -> Estimate:
    """The scatter between rows sets the interval if that is wider: it shows shifts between runs, unlike samples."""
    count, total = len(ratios), _sum(ratios)
    within = Estimate(total.mean / count, total.variance / count**2, total.freedom)
    if count == 1:
        return within
    between = Estimate(within.mean, statistics.variance(each.mean for each in ratios) / count, count - 1)
    return max(within, between, key=lambda estimate: estimate.interval()[1])


def _sum(terms: Sequence[Estimate]) -> Estimate:
    """Adds independent estimates, with Welch and Satterthwaite's degrees of freedom."""
    variance = sum(term.variance for term in terms)
    freedom = 1 / sum((term.variance / variance) ** 2 / term.freedom for term in terms) if variance else 1
    return Estimate(sum(term.mean for term in terms), variance, freedom)


@cache
def student_quantile(alpha: float, freedom: int) -> float:
    """Returns the t that |T| exceeds with probability `alpha`."""
    low, high = 0.0, math.pi / 2
    for _ in range(60):
        angle = (low + high) / 2
        low, high = (angle, high) if _chance_within(angle, freedom) < 1 - alpha else (low, angle)
    return math.sqrt(freedom) * math.tan(high)


def _chance_within(angle: float, freedom: int) -> float:
    """Returns P(|T| < sqrt(freedom) tan(angle)). It is the integral of cos^(freedom - 1), taken by parts."""
    odd = freedom % 2
    term, total = math.cos(angle) ** odd, 0.0
    for power in range(odd, freedom - 1, 2):
        total += term
        term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
    return (angle + math.sin(angle) * total) * 2 / math.pi if odd else math.sin(angle) * total
