"""Learns whether a short job is faster with its helpers or without them.

No plan can know: a cache line takes several times longer between some pairs of cores than between others, and a
hypervisor changes it from one second to the next. The result has the same bits either way.
"""

import math

_SAMPLES = 3
# After a switch, helpers have to wake, and caches take several calls to settle. Warming up ends at either limit.
_WARMING_CALLS, _WARMING_SECONDS = 20, 0.004
_LEAST_PATIENCE = 32
_TIME_FOR_TRIALS = 0.01


class Race:
    """Calls from several threads may spoil a sample, and nothing else."""

    __slots__ = ("_best", "_calls_left", "_on_trial", "_warmed", "_warming_seconds", "alone", "followers_seconds")

    def __init__(self) -> None:
        self.alone = self._on_trial = False  # how the next call should run
        self.followers_seconds = 0.0  # of a job that last ran after this one and in the same way: a backward pass
        self._best = {False: math.inf, True: math.inf}
        self._calls_left, self._warmed, self._warming_seconds = _LEAST_PATIENCE, 0, 0.0

    def wants_sample(self) -> bool:
        """Counts a call. Most need not be timed."""
        self._calls_left -= 1
        return self._calls_left < _SAMPLES

    def unwatched_calls(self) -> int:
        """Counts at once all the next calls that need not be timed, for a caller that makes them by itself."""
        count = max(0, self._calls_left - _SAMPLES)
        self._calls_left -= count
        return count

    def record(self, seconds: float) -> None:
        """The time of a call that ran as `alone` said, if it was wanted."""
        seconds += self.followers_seconds
        if self._on_trial and self._warmed < _WARMING_CALLS and self._warming_seconds < _WARMING_SECONDS:
            self._warmed, self._warming_seconds = self._warmed + 1, self._warming_seconds + seconds
            self._calls_left = _SAMPLES
            return
        self._best[self.alone] = min(self._best[self.alone], seconds)
        if self._calls_left > 0:
            return
        if self._on_trial:
            faster, slower = sorted(self._best.values())
            patience = (self._warmed + _SAMPLES) * (min(slower / max(faster, 1e-9), 4) - 1) / _TIME_FOR_TRIALS
            self.alone, self._calls_left = self._best[True] == faster, max(_LEAST_PATIENCE, int(patience))
            self._best = {False: math.inf, True: math.inf}
        else:
            self.alone, self._calls_left, self._warmed, self._warming_seconds = not self.alone, _SAMPLES, 0, 0.0
        self._on_trial = not self._on_trial
