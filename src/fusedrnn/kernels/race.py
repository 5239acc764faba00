"""Finds out, while a job is being used, whether its helper threads pay.

Where a job's threads meet every microsecond or so, that depends on how far apart their cores are, and a
hypervisor changes it from one second to the next. The result has the same bits either way.
"""

import math

_SAMPLES = 3
# After a switch, helpers have to wake, and caches take several calls to settle. So a trial goes on to either limit.
_TRIAL_CALLS, _TRIAL_SECONDS = 24, 0.005
_LEAST_PATIENCE = 32
_TIME_FOR_TRIALS = 0.01


class Race:
    """Calls from several threads may spoil a sample, and nothing else."""

    __slots__ = ("_best", "_calls_left", "_on_trial", "_tried", "_tried_seconds", "alone")

    def __init__(self) -> None:
        self.alone = self._on_trial = False  # how the next call should run
        self._best = {False: math.inf, True: math.inf}
        self._calls_left, self._tried, self._tried_seconds = _LEAST_PATIENCE, 0, 0.0

    def wants_sample(self) -> bool:
        """Counts a call. Most need not be timed."""
        self._calls_left -= 1
        return self._calls_left < _SAMPLES

    def unwatched_calls(self) -> int:
        """How many of the next calls need no timing. They count as made."""
        count = max(0, self._calls_left - _SAMPLES)
        self._calls_left -= count
        return count

    def record(self, seconds: float) -> None:
        """The time of a call that ran as `alone` said, if it was wanted."""
        self._best[self.alone] = min(self._best[self.alone], seconds)
        if self._on_trial:
            self._tried, self._tried_seconds = self._tried + 1, self._tried_seconds + seconds
            if self._tried < _TRIAL_CALLS and self._tried_seconds < _TRIAL_SECONDS:
                self._calls_left = max(self._calls_left, 1)
        if self._calls_left > 0:
            return
        if self._on_trial:
            faster, slower = sorted(self._best.values())
            patience = self._tried * (min(slower / max(faster, 1e-9), 4) - 1) / _TIME_FOR_TRIALS
            self.alone, self._calls_left = self._best[True] == faster, max(_LEAST_PATIENCE, int(patience))
            self._best = {False: math.inf, True: math.inf}
        else:
            self.alone, self._calls_left, self._tried, self._tried_seconds = not self.alone, _SAMPLES, 0, 0.0
        self._on_trial = not self._on_trial
