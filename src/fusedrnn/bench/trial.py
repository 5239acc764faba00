"""One back end on one problem: prepare, check, time. This runs in the back end's process."""

import gc
from collections.abc import Sequence
from typing import Any, NamedTuple

from fusedrnn.bench.backends import Entry
from fusedrnn.bench.backends.base import Backend, Difference, Prepared, Unsupported
from fusedrnn.bench.checking import Array, judge
from fusedrnn.bench.isolation import wait_until_quiet
from fusedrnn.bench.problems.base import Expected, Problem
from fusedrnn.bench.results.records import Device, Status
from fusedrnn.bench.rows import NO_MEMORY
from fusedrnn.bench.timing import Stopwatch, Work

_ONE_THREAD_BELOW_FLOP = 5e8
_ONE_WARM_UP_FROM_FLOP = 5e10  # on a CPU, where such a call is long even without compiling
_LONGEST_REASON = 300


class Fault(NamedTuple):
    status: Status
    reason: str


class Trials:
    """All that a back end's process holds: a `Trial` for each precision of the problem at hand, by its slot."""

    def __init__(self, entry: Entry, threads: int) -> None:
        self._entry, self._threads = entry, threads
        self._trials: dict[int, Trial] = {}
        self._last: Trial | None = None

    def ask(self, slot: int, method: str, *arguments: Any) -> Any:
        if slot not in self._trials:
            trial = Trial(self._entry, self._threads)
            if fault := trial.start():
                return fault
            self._trials[slot] = trial
        if self._last not in (None, trial := self._trials[slot]):
            wait_until_quiet()  # the other trial may have a thread pool of its own
            trial.resume()
        self._last = trial
        return getattr(trial, method)(*arguments)

    def release(self) -> None:
        """The trials' contexts, such as PyTorch's inference mode, end in the reverse of the order of their slots."""
        for slot in sorted(self._trials, reverse=True):
            self._trials[slot].release()
        self._last = None


class Trial:
    """Whatever a library raises is that library's row, and the others go on."""

    _backend: Backend

    def __init__(self, entry: Entry, threads: int) -> None:
        self._entry, self._threads = entry, threads
        self._prepared: Prepared = {}
        self._watches: dict[str, Stopwatch] = {}
        self._is_long = False

    def start(self) -> Fault | None:
        try:
            self._backend = self._entry.start(self._threads)
        except Exception as error:
            return self._fault(error)
        return None

    def versions(self) -> dict[str, str] | Fault:
        try:
            return self._backend.versions()
        except Exception as error:
            return self._fault(error)

    def gpu(self, precision: str) -> Device | None:
        return self._backend.gpu(precision)

    def resume(self) -> None:
        self._backend.apply_threads()

    def prepare(self, problem: Problem, parts: Sequence[str]) -> dict[str, Fault | Difference | None]:
        """For `parts`, and those that they are derived from. None means that it is ready to be checked."""
        self._is_long = self._entry.device == "cpu" and problem.forward_flop > _ONE_WARM_UP_FROM_FLOP
        try:
            self._backend.threads = self._best_threads(problem)
            prepared = self._backend.prepare(problem)
        except Exception as error:
            return dict.fromkeys(parts, self._fault(error))
        sources = [source for part in parts if isinstance(how := prepared[part], Difference) for source in how]
        self._prepared = {part: how for part, how in prepared.items() if part in (*parts, *sources)}
        return {
            part: None if isinstance(how, Work) else how if isinstance(how, Difference) else self._fault(how)
            for part, how in self._prepared.items()
        }

    def choices(self) -> dict[str, Array] | Fault:
        try:
            works = [work for work in self._prepared.values() if isinstance(work, Work)]
            return {name: choice for work in works for name, choice in work.choices().items()}
        except Exception as error:
            return self._fault(error)

    def check(self, expected: Expected, accepted: float) -> dict[str, dict[str, Any]]:
        """Returns some fields of each part's row, and its `arithmetic`. Only a part that was right can be timed."""
        fields = {}
        for part, work in self._prepared.items():
            if isinstance(work, Work):
                try:
                    watch = Stopwatch(work, self._backend.synchronise)
                    verdict = judge(work.results(watch.warm_up(self._is_long)), expected[part], accepted)
                except Exception as error:
                    fields[part] = self._fault(error)._asdict()
                    continue
                fields[part] = {
                    "algorithm": work.algorithm,
                    "threads": self._backend.threads_used(),
                    "arithmetic": work.arithmetic,
                    **({"bytes": work.bytes} if work.bytes else {}),
                    **verdict._asdict(),
                }
                if verdict.right:
                    self._watches[part], fields[part]["calls"] = watch, watch.calls
                else:
                    fields[part] |= Fault("wrong", verdict.complaint)._asdict()
        return fields

    def sample(self) -> dict[str, float] | Fault:
        try:
            return {part: watch.sample() for part, watch in self._watches.items()}
        except Exception as error:
            return self._fault(error)

    def release(self) -> None:
        self._prepared, self._watches = {}, {}
        gc.collect(1)
        self._backend.release()

    def _best_threads(self, problem: Problem) -> int:
        if not (self._backend.tries_one_thread and self._threads > 1 and problem.forward_flop < _ONE_THREAD_BELOW_FLOP):
            return self._threads
        return min((self._threads, 1), key=lambda threads: self._rough_seconds(problem, threads))

    def _rough_seconds(self, problem: Problem, threads: int) -> float:
        self._backend.threads, total = threads, 0.0
        for work in self._backend.prepare(problem).values():
            if isinstance(work, Work):
                watch = Stopwatch(work, self._backend.synchronise)
                watch.warm_up()
                total += min(watch.seconds, watch.sample())
        self._backend.release()
        return total

    def _fault(self, error: Exception) -> Fault:
        if isinstance(error, Unsupported):
            return Fault("skipped", str(error))
        if hasattr(self, "_backend") and self._backend.is_out_of_memory(error):
            return Fault("skipped", f"{NO_MEMORY}: it ran out")
        lacks = isinstance(error, NotImplementedError) or "not implemented for" in str(error)
        reason = " ".join(f"{type(error).__name__}: {error}".split())[:_LONGEST_REASON]
        return Fault("skipped" if lacks else "failed", reason)
