"""Prepares, checks and times one back end on one problem. This runs in the back end's process."""

import gc
from collections.abc import Sequence
from typing import Any, NamedTuple

from fusedrnn.bench.backends import Entry
from fusedrnn.bench.backends.base import Backend, Difference, Prepared, Unsupported
from fusedrnn.bench.checking import Array, judge
from fusedrnn.bench.isolation import wait_until_quiet
from fusedrnn.bench.problems.base import Expected, Problem
from fusedrnn.bench.results.records import Device, Status
from fusedrnn.bench.results.words import one_line
from fusedrnn.bench.rows import NO_MEMORY
from fusedrnn.bench.timing import Stopwatch, Work

_ONE_THREAD_BELOW_FLOP = 5e8
_ONE_WARM_UP_FROM_FLOP = 5e10  # on a CPU, such a call is long even without compiling
_LONGEST_REASON = 300


class Fault(NamedTuple):
    status: Status
    reason: str


class Trials:
    """The state of a back end's process: a `Trial` for each precision of the current problem, numbered by slot."""

    def __init__(self, entry: Entry, threads: int) -> None:
        self._entry, self._threads = entry, threads
        self._trials: dict[int, Trial] = {}
        self._last: Trial | None = None

    def ask(self, slot: int, method: str, *arguments: Any) -> Any:
        """Calls a method of the slot's trial. Whatever the library raises is returned as a `Fault`."""
        try:
            if slot not in self._trials:
                self._trials[slot] = Trial(self._entry, self._threads)
            if self._last not in (None, trial := self._trials[slot]):
                wait_until_quiet()  # the other trial may have a thread pool of its own
                trial.backend.apply_threads()
            self._last = trial
            return getattr(trial, method)(*arguments)
        except Exception as error:
            return _fault(error, self._trials[slot].backend if slot in self._trials else None)

    def release(self) -> None:
        """Releases the last slot first, since the trials' contexts, such as PyTorch's inference mode, are nested."""
        for slot in sorted(self._trials, reverse=True):
            self._trials[slot].release()
        self._last = None


class Trial:
    def __init__(self, entry: Entry, threads: int) -> None:
        self.backend, self._entry, self._threads = entry.start(threads), entry, threads
        self._prepared: Prepared = {}
        self._watches: dict[str, Stopwatch] = {}
        self._is_long = False

    def versions(self) -> dict[str, str]:
        return self.backend.versions()

    def gpu(self, precision: str) -> Device | None:
        return self.backend.gpu(precision)

    def prepare(self, problem: Problem, parts: Sequence[str]) -> dict[str, Fault | Difference | None]:
        """Prepares `parts`, and those that they are derived from. A part that is ready to be checked maps to None."""
        self._is_long = self._entry.device == "cpu" and problem.forward_flop > _ONE_WARM_UP_FROM_FLOP
        self.backend.threads = self._best_threads(problem)
        prepared = self.backend.prepare(problem)
        sources = [source for part in parts if isinstance(how := prepared[part], Difference) for source in how]
        self._prepared = {part: how for part, how in prepared.items() if part in (*parts, *sources)}
        return {
            part: None if isinstance(how, Work) else how if isinstance(how, Difference) else _fault(how, self.backend)
            for part, how in self._prepared.items()
        }

    def choices(self) -> dict[str, Array]:
        return {name: choice for work in _runnable(self._prepared).values() for name, choice in work.choices().items()}

    def check(self, expected: Expected, accepted: float) -> dict[str, dict[str, Any]]:
        """Returns some fields of each part's row, and its `arithmetic`. Only a part that was right can be timed."""
        fields = {}
        for part, work in _runnable(self._prepared).items():
            try:
                watch = Stopwatch(work, self.backend.synchronise)
                verdict = judge(work.results(watch.warm_up(self._is_long)), expected[part], accepted)
            except Exception as error:  # the other parts can still be timed
                fields[part] = _fault(error, self.backend)._asdict()
                continue
            fields[part] = {
                "algorithm": work.algorithm,
                "threads": self.backend.threads,
                "arithmetic": work.arithmetic,
                **({"bytes": work.bytes} if work.bytes else {}),
                **verdict.row_fields(),
            }
            if verdict.right:
                self._watches[part], fields[part]["calls"] = watch, watch.calls
        return fields

    def sample(self) -> dict[str, list[float]]:
        return {part: watch.samples() for part, watch in self._watches.items()}

    def release(self) -> None:
        self._prepared, self._watches = {}, {}
        gc.collect(1)
        self.backend.release()

    def _best_threads(self, problem: Problem) -> int:
        if not (self.backend.tries_one_thread and self._threads > 1 and problem.forward_flop < _ONE_THREAD_BELOW_FLOP):
            return self._threads
        return min((self._threads, 1), key=lambda threads: self._rough_seconds(problem, threads))

    def _rough_seconds(self, problem: Problem, threads: int) -> float:
        self.backend.threads, total = threads, 0.0
        for work in _runnable(self.backend.prepare(problem)).values():
            watch = Stopwatch(work, self.backend.synchronise)
            watch.warm_up()
            total += min(watch.seconds, watch.sample())
        self.backend.release()
        return total


def _runnable(prepared: Prepared) -> dict[str, Work]:
    return {part: work for part, work in prepared.items() if isinstance(work, Work)}


def _fault(error: Exception, backend: Backend | None) -> Fault:
    if isinstance(error, Unsupported):
        return Fault("skipped", str(error))
    reason = one_line(f"{type(error).__name__}: {error}")
    if backend and (isinstance(error, MemoryError) or any(text in reason for text in backend.out_of_memory)):
        return Fault("skipped", f"{NO_MEMORY}: it ran out")
    lacks = isinstance(error, NotImplementedError) or "not implemented for" in reason
    return Fault("skipped" if lacks else "failed", reason[:_LONGEST_REASON])
