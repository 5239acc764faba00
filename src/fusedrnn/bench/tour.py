"""A short tour: a few shapes, with fusedrnn beside the unfused reference and the peers that are installed."""

import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from typing import NamedTuple

import numpy as np

from fusedrnn.bench.contenders import REFERENCE, Contender
from fusedrnn.bench.isolation import ContenderError, Isolated
from fusedrnn.bench.problem import GATES, Array, Problem

TOLERANCE = 2e-5  # of the largest value; float32 sums of a few thousand terms differ by about a tenth of this
_MOST_ROUNDS, _SECONDS_FOR_ROUNDS = 5, 0.6

_SHAPES = {"tiny": (100, 1, 64), "utterance": (100, 1, 256), "word model": (35, 32, 200), "DeepSpeech2": (300, 20, 800)}
PROBLEMS = [
    *(Problem(label, cell, *shape) for cell in GATES for label, shape in _SHAPES.items()),
    *(Problem(label, cell, *_SHAPES[label], training=True) for cell in GATES for label in ("tiny", "word model")),
]


class Result(NamedTuple):
    problem: Problem
    seconds: dict[str, list[float]]  # by contender, a sample for each round
    faults: dict[str, str]  # why a contender has no time


def speed_up(seconds: Mapping[str, Sequence[float]], name: str, over: str) -> float:
    """Compared within each round, since the machine's speed drifts."""
    return statistics.median(b / a for a, b in zip(seconds[name], seconds[over], strict=True))


def run(problems: Sequence[Problem], contenders: Sequence[Contender], threads: int) -> Iterator[Result]:
    """The reference runs too, and every contender must agree with it."""
    with ExitStack() as stack:
        reference, *others = (stack.enter_context(closing(Isolated(c, threads))) for c in [REFERENCE, *contenders])
        for problem in problems:
            yield _race(problem, reference, [other for other in others if other.trains or not problem.training])


def _race(problem: Problem, reference: Isolated, others: Sequence[Isolated]) -> Result:
    expected, faults, runners = reference.load(problem), {}, [reference]
    for other in others:
        try:
            _check(other.load(problem), expected)
            runners.append(other)
        except ContenderError as error:
            faults[other.name] = str(error)
    return Result(problem, interleaved(runners), faults)


def interleaved(runners: Sequence[Isolated]) -> dict[str, list[float]]:
    """Times the problem that they have loaded."""
    seconds: dict[str, list[float]] = {runner.name: [] for runner in runners}
    deadline = time.perf_counter() + _SECONDS_FOR_ROUNDS
    for _ in range(_MOST_ROUNDS):
        for runner in runners:
            seconds[runner.name].append(runner.time())
        if time.perf_counter() > deadline:
            break
    return seconds


def _check(results: Sequence[Array], expected: Sequence[Array]) -> None:
    for got, want in zip(results, expected, strict=True):
        error = np.abs(got - want).max() / np.abs(want).max()
        if not error < TOLERANCE:
            raise ContenderError(f"wrong result, off by {error:.1e} of the largest value")
