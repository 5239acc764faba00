"""A whole model as a problem, with ONNX Runtime's outputs as the right answer."""

import warnings
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import fusedrnn.onnx
from fusedrnn.bench.checking import Array, probe_of
from fusedrnn.bench.model.node import TOLERANCES
from fusedrnn.bench.problems.base import FORWARD, Expected, Problem
from fusedrnn.bench.timing import Work
from fusedrnn.onnx import host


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
    def forward_flop(self) -> int:
        return 0  # unknown

    @property
    def elements(self) -> int:
        return sum(array.size for array in self.feed.values()) + self.path.stat().st_size // 4

    def our_session(self) -> fusedrnn.onnx.InferenceSession:
        with warnings.catch_warnings(action="ignore"):  # the report says which nodes moved
            return fusedrnn.onnx.InferenceSession(self.path, self._options(), precision=self.frozen_as, move=self.move)

    def their_session(self) -> Any:
        return host.library().InferenceSession(self.path, self._options(), [host.CPU])

    def work(self, session: Any) -> Work:
        return Work(partial(session.run, None, self.feed), _numbers)

    def right_answers(self) -> list[Array]:
        return _numbers(self.their_session().run(None, self.feed))

    def expected(self, oracle: str) -> Expected:
        arrays, allowed = self.right_answers(), TOLERANCES[self.frozen_as]
        if any(array.dtype == np.float16 for array in (*arrays, *self.feed.values())):
            allowed = max(allowed, TOLERANCES["float16"])
        return {FORWARD: [probe_of(array, allowed) for array in arrays]}

    def _options(self) -> Any:
        options = host.library().SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = self.threads, host.FATAL  # errors are raised too
        return options


def _numbers(results: Any) -> list[Array]:
    """Those in sequences and maps too. Labels count only where there is nothing else, since rounding can flip one."""
    arrays = [array for array in _arrays(results) if array.size and array.dtype.kind in "fiub"]
    return [array for array in arrays if array.dtype.kind == "f"] or arrays


def _arrays(value: Any) -> list[Array]:
    if isinstance(value, list):
        return [array for item in value for array in _arrays(item)]
    return [np.atleast_1d(list(value.values()) if isinstance(value, dict) else value)]
