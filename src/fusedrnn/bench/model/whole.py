"""A whole model as a problem: many calls with the state fed back, with ONNX Runtime's outputs as the right answer."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

import fusedrnn.onnx
from fusedrnn.bench.checking import Array, probe_of
from fusedrnn.bench.model.chaos import MARGIN, TOLERANCES, TRIALS, perturbed
from fusedrnn.bench.problems.base import Expected, Problem
from fusedrnn.bench.timing import Work
from fusedrnn.onnx import ort
from fusedrnn.onnx.specialising import MOST_SETTINGS

Run = Callable[[dict[str, Array]], Sequence[Any]]  # from a feed to all outputs

PERIOD = 0.01  # seconds between paced calls: a common frame of audio
# The parts. Each way to call a model is timed back to back, and then paced.
RUNS, STEPS = ("run", "paced run"), ("step", "paced step")


@dataclass(frozen=True, eq=False)
class Whole(Problem):
    kind = "whole"
    path: Path
    feed: dict[str, Array]  # of the first call
    frozen_as: Any
    move: Any
    outputs: Sequence[str] = ()
    state: Mapping[str, str] = field(default_factory=dict)  # for each such input, the output that feeds it
    signals: Sequence[str] = ()  # the inputs that are random anew at each call
    calls: int = 1  # that are checked

    @property
    def parts(self) -> tuple[str, ...]:
        return *STEPS, *RUNS

    @property
    def description(self) -> str:
        return self.path.name

    @property
    def elements(self) -> int:
        return sum(array.size for array in self.feed.values()) + self.path.stat().st_size // 4

    @property
    def constants(self) -> dict[str, Array]:
        """The few integers, such as a sample rate, for whose values the model is compiled."""
        others = {name: x for name, x in self.feed.items() if name not in self.state}
        return {name: x for name, x in others.items() if x.dtype.kind != "f" and x.size <= MOST_SETTINGS}

    def compiled(self) -> fusedrnn.onnx.CompiledModel:
        """Raises ValueError if the model cannot be compiled."""
        shapes = {name: x.shape for name, x in self.feed.items() if name not in self.constants}
        for name in (name for name in shapes if self.feed[name].dtype != np.float32):
            raise ValueError(f"its input {name!r} is {self.feed[name].dtype}, and compiled code takes only float32")
        return fusedrnn.onnx.compile(self.path, shapes, self.constants, self.state, self.frozen_as)

    def our_session(self, threads: int) -> fusedrnn.onnx.InferenceSession:
        with warnings.catch_warnings(action="ignore"):  # the report says which nodes moved
            return fusedrnn.onnx.InferenceSession(
                self.path, _options(threads), precision=self.frozen_as, move=self.move
            )

    def their_session(self, threads: int = 1) -> Any:
        return ort.module().InferenceSession(self.path, _options(threads), [ort.CPU])

    def works(self, parts: Sequence[str], run: Run, timed: Callable[[], object]) -> dict[str, Work]:
        """`run` is checked over all the calls, and `timed` repeats one call."""
        results = cache(partial(self.roll_out, run))
        return {part: Work(timed, lambda _: results(), period=p) for part, p in zip(parts, (0, PERIOD), strict=True)}

    def runs(self, run: Run) -> dict[str, Work]:
        return self.works(RUNS, run, partial(run, self.feed))

    def roll_out(self, run: Run) -> list[Array]:
        """Returns each output over all the calls. Each call has new signals, and the state that `run` itself gave."""
        feed, found = self.feed, []
        for call in range(self.calls):
            results = run(feed)
            found.append([array.copy() for array in _numbers(list(results))])
            by_name = dict(zip(self.outputs, results, strict=True))
            new = {name: by_name[source] for name, source in self.state.items()}
            new |= {name: self.uniform(f"{name} {call}", feed[name].shape, low=0) for name in self.signals}
            feed = feed | {name: np.array(x, feed[name].dtype).reshape(feed[name].shape) for name, x in new.items()}
        return [np.stack(arrays) for arrays in zip(*found, strict=True)]

    def right_answers(self) -> list[Array]:
        return self.roll_out(partial(self.their_session().run, None))

    def expected(self, oracle: str) -> Expected:
        arrays, allowed = self.right_answers(), TOLERANCES[self.frozen_as]
        if any(array.dtype == np.float16 for array in (*arrays, *self.feed.values())):
            allowed = max(allowed, TOLERANCES["float16"])
        probes = [probe_of(array, allowed) for array in arrays]
        excess = (max(1, MARGIN * drift / TOLERANCES["float32"]) for drift in self._drifts)
        widened = [
            probe._replace(tolerance=probe.tolerance * times) for probe, times in zip(probes, excess, strict=True)
        ]
        return dict.fromkeys(self.parts, widened)

    @property
    def chaos(self) -> float:
        """How far rounding moves ONNX Runtime's outputs, if that widens the tolerance, and otherwise 0."""
        return drift if MARGIN * (drift := max(self._drifts)) > TOLERANCES["float32"] else 0

    @cached_property
    def _drifts(self) -> list[float]:
        """For each output, the most that rounding the inputs moves it, over its largest value."""
        session = self.their_session()

        def run(seed: int, feed: dict[str, Array]) -> Any:
            return session.run(None, perturbed(feed, "float32", seed))

        probes = [probe_of(array, 0) for array in self.roll_out(partial(session.run, None))]
        drifts = [0.0] * len(probes)
        for seed in range(TRIALS):
            with suppress(Exception):  # the model may need its inputs exactly as they are
                others = self.roll_out(partial(run, seed))
                errors = [probe.error(other) for probe, other in zip(probes, others, strict=True)]
                drifts = [max(a, b) if math.isfinite(b) else a for a, b in zip(drifts, errors, strict=True)]
        return drifts


def _options(threads: int) -> Any:
    options = ort.quiet_options()
    options.intra_op_num_threads = threads
    return options


def _numbers(results: Any) -> list[Array]:
    """Returns the numeric arrays, nested ones too. Integer labels, which rounding can flip, are a last resort."""
    arrays = [array for array in _arrays(results) if array.size and array.dtype.kind in "fiub"]
    return [array for array in arrays if array.dtype.kind == "f"] or arrays


def _arrays(value: Any) -> list[Array]:
    if isinstance(value, list):
        return [array for item in value for array in _arrays(item)]
    return [np.atleast_1d(list(value.values()) if isinstance(value, dict) else value)]
