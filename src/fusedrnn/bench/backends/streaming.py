"""Single steps, each from the state that the one before left."""

import operator
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np

from fusedrnn.bench.backends.base import Prepared
from fusedrnn.bench.checking import Array
from fusedrnn.bench.problems.base import FORWARD
from fusedrnn.bench.problems.rnn import Rnn
from fusedrnn.bench.timing import Work


def streamed(problem: Rnn, step: Work, put: Callable[[Array], object], reset: Callable[[], object]) -> Prepared:
    """Makes the timed step checkable: it runs from a zero state on the frames that `put` writes to its input."""

    def results(_: object) -> list[Array]:
        reset()
        outputs = []
        for frame in problem.frames():
            put(frame)
            outputs.append(np.array(step.results(step.call())[0]).reshape(len(frame), -1))
        return [np.stack(outputs)]

    return {FORWARD: step._replace(results=results)}


def in_turn(calls: Sequence[Callable[[], Any]]) -> Callable[[], Any]:
    """Returns a call that alternates between bindings, which swap the old and new state without a copy."""
    return partial(next, map(operator.call, cycle(calls))) if calls[1:] else calls[0]


def zero(arrays: Iterable[Array]) -> None:
    for array in arrays:
        array.fill(0)
