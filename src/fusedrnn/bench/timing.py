"""Measures how long one call takes."""

import gc
import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fusedrnn.bench.checking import Array

SAMPLE_SECONDS = 0.02
_LONG_SECONDS = 0.1  # cold caches and sleeping threads add little to a call this long
_PERIODS = 10  # in a sample of paced calls


class Work(NamedTuple):
    """One part of a problem, ready to run any number of times."""

    call: Callable[[], Any]
    results: Callable[[Any], Sequence[Array]] = lambda result: [result]  # from what `call` returned; not timed
    before: Callable[[], object] | None = None  # runs before each call, and is not timed
    algorithm: str = ""
    choices: Callable[[], dict[str, Array]] = dict  # see `Problem.choices`
    bytes: int = 0  # of its operands and results, if they are not all in the problem's precision
    arithmetic: str = ""  # the precision of its multiply-adds, and so of its peak, if it is not the problem's
    period: float | None = None  # with one, each call is a sample, and calls start this many seconds apart


class Stopwatch:
    """A sample is the mean of enough calls to last SAMPLE_SECONDS, with the device synchronised around them."""

    def __init__(
        self,
        work: Work,
        synchronise: Callable[[], object],
        clock: Callable[[], float] = time.perf_counter,
        agree: Callable[[float], float] = float,
    ) -> None:
        """`agree` turns a span of time into one that all ranks share, so that they make the same number of calls."""
        self._work, self._synchronise, self._clock, self._agree = work, synchronise, clock, agree
        self.calls, self.seconds = 1, math.inf
        self._sample_seconds = max(SAMPLE_SECONDS, _PERIODS * (work.period or 0))
        self._spans: list[float] = []  # of the latest calls

    def warm_up(self, once: bool = False) -> Any:
        """Lets the library compile and autotune, and chooses `calls`. Returns the last call's result."""
        self.seconds, result = self._time(1)
        if once and self.seconds > _LONG_SECONDS:
            return result
        while True:
            del result
            start = self._clock()
            self.seconds, result = self._time(self.calls)
            elapsed = self._agree(self._clock() - start)
            if self._work.period is not None:  # one stall must not leave a round with only a few cold calls
                elapsed = self.calls * max(statistics.median(self._spans), self._work.period)
            if elapsed >= self._sample_seconds / 2:
                self.calls = math.ceil(self.calls * self._sample_seconds / elapsed)
                return result
            self.calls *= 4

    def sample(self) -> float:
        """Returns the seconds of a call. Short calls are warmed up again, since other back ends have run meanwhile."""
        if self.seconds < _LONG_SECONDS:
            self._time(1 if self._work.period else math.ceil(self.calls / 3))
        self.seconds = self._time(self.calls)[0]
        return self.seconds

    def samples(self) -> list[float]:
        """Returns one round's samples: each call's seconds if the work has a period, and otherwise their mean."""
        mean = self.sample()
        return [mean] if self._work.period is None else self._spans

    def _time(self, calls: int) -> tuple[float, Any]:
        call, before, period = self._work.call, self._work.before, self._work.period
        spans, rest = (calls, range(0)) if before or period is not None else (1, range(calls - 1))
        self._spans, collecting = [], gc.isenabled()
        gc.disable()
        try:
            for _ in range(spans):
                result = None
                if before:
                    before()
                if period:
                    time.sleep(period - self._clock() % period)
                self._synchronise()
                start = self._clock()
                for _ in rest:
                    call()
                result = call()
                self._synchronise()
                self._spans.append(self._clock() - start)
        finally:
            if collecting:
                gc.enable()
        return self._agree(sum(self._spans)) / calls, result
