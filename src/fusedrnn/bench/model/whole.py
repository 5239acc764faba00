"""A whole model as a problem, with ONNX Runtime's outputs as the right answer."""

import math
import warnings
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

import fusedrnn.onnx
from fusedrnn.bench.checking import Array, probe_of
from fusedrnn.bench.model.chaos import MARGIN, TOLERANCES, TRIALS, perturbed
from fusedrnn.bench.problems.base import FORWARD, Expected, Problem
from fusedrnn.bench.timing import Work
from fusedrnn.onnx import ort


@dataclass(frozen=True, eq=False)
class Whole(Problem):
    """Both sides have the same options, so that a model in which nothing moves does the same work on each."""

    kind = "whole"
    path: Path
    feed: dict[str, Array]
    threads: int
    frozen_as: Any
    move: Any

    @property
    def description(self) -> str:
        return self.path.name

    @property
    def elements(self) -> int:
        return sum(array.size for array in self.feed.values()) + self.path.stat().st_size // 4

    def our_session(self) -> fusedrnn.onnx.InferenceSession:
        with warnings.catch_warnings(action="ignore"):  # the report says which nodes moved
            return fusedrnn.onnx.InferenceSession(self.path, self._options(), precision=self.frozen_as, move=self.move)

    def their_session(self) -> Any:
        return ort.module().InferenceSession(self.path, self._options(), [ort.CPU])

    def work(self, session: Any) -> Work:
        return Work(partial(session.run, None, self.feed), _numbers)

    def right_answers(self) -> list[Array]:
        return _numbers(self.their_session().run(None, self.feed))

    def expected(self, oracle: str) -> Expected:
        arrays, allowed = self.right_answers(), TOLERANCES[self.frozen_as]
        if any(array.dtype == np.float16 for array in (*arrays, *self.feed.values())):
            allowed = max(allowed, TOLERANCES["float16"])
        probes = [probe_of(array, allowed) for array in arrays]
        excess = (max(1, MARGIN * drift / TOLERANCES["float32"]) for drift in self._drifts)
        return {FORWARD: [p._replace(tolerance=p.tolerance * times) for p, times in zip(probes, excess, strict=True)]}

    @property
    def chaos(self) -> float:
        """How far rounding moves ONNX Runtime's outputs, if that widens the tolerance, and otherwise 0."""
        return drift if MARGIN * (drift := max(self._drifts)) > TOLERANCES["float32"] else 0

    @cached_property
    def _drifts(self) -> list[float]:
        """For each output, the most that rounding the inputs moves it, over its largest value."""
        session = self.their_session()
        probes = [probe_of(array, 0) for array in _numbers(session.run(None, self.feed))]
        drifts = [0.0] * len(probes)
        for seed in range(TRIALS):
            with suppress(Exception):  # the model may need its inputs exactly as they are
                others = _numbers(session.run(None, perturbed(self.feed, "float32", seed)))
                errors = [probe.error(other) for probe, other in zip(probes, others, strict=True)]
                drifts = [max(a, b) if math.isfinite(b) else a for a, b in zip(drifts, errors, strict=True)]
        return drifts

    def _options(self) -> Any:
        options = ort.quiet_options()
        options.intra_op_num_threads = self.threads
        return options


def _numbers(results: Any) -> list[Array]:
    """Returns the numeric arrays, nested ones too. Integer labels, which rounding can flip, are a last resort."""
    arrays = [array for array in _arrays(results) if array.size and array.dtype.kind in "fiub"]
    return [array for array in arrays if array.dtype.kind == "f"] or arrays


def _arrays(value: Any) -> list[Array]:
    if isinstance(value, list):
        return [array for item in value for array in _arrays(item)]
    return [np.atleast_1d(list(value.values()) if isinstance(value, dict) else value)]
