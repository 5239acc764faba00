"""What the suite asks of a back end. It lives in a process of its own."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import ClassVar, NamedTuple, TypeAlias

from fusedrnn.bench.problems.base import Problem
from fusedrnn.bench.results.records import Device
from fusedrnn.bench.timing import Work

_TITLES = {
    "gemm": "GEMM",
    "conv": "convolution",
    "rnn": "recurrent layer",
    "sparse": "sparse product",
    "network": "whole network, and of its layers at most convolutions,",
}
_ONLY_KIND = {"unfused": "rnn", "dense": "sparse"}  # that a variant has


class Unsupported(Exception):
    """Its message says why a back end cannot do something."""


ONE_BACKWARD_PASS = Unsupported("oneDNN has one backward pass, for data and weights together")


class Difference(NamedTuple):
    """A part that cannot be run alone. Its time is that of one other part less another's."""

    whole: str
    less: str


Prepared: TypeAlias = Mapping[str, Work | Difference | Unsupported]  # by part


class Backend:
    """It has a method for each kind of problem that it can do, named by `Problem.kind`, which returns `Prepared`."""

    library: ClassVar[str]
    precisions: ClassVar[tuple[str, ...]] = ("float32",)
    # Libraries that use every thread they are given are often faster on one, when the problem is small.
    tries_one_thread: ClassVar[bool] = False

    def __init__(self, variant: str, threads: int) -> None:
        """Raises Unsupported if it cannot run here at all."""
        self.variant, self.threads = variant, threads
        self._held = ExitStack()  # until `release`

    def versions(self) -> dict[str, str]:
        return {}

    def gpu(self, precision: str) -> Device | None:
        return None

    def synchronise(self) -> None:
        """Wait for the device."""

    def release(self) -> None:
        """Give back the last problem's memory."""
        self._held.close()

    def threads_used(self) -> int:
        return self.threads

    def is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, MemoryError)

    def prepare(self, problem: Problem) -> Prepared:
        method: Callable[[Problem], Prepared] | None = getattr(self, problem.kind, None)
        if method is None:
            raise Unsupported(f"the suite runs no {_TITLES.get(problem.kind, problem.kind)} on {self.library}")
        if problem.kind != _ONLY_KIND.get(self.variant, problem.kind):
            raise Unsupported(f"{problem.kind} has no {self.variant} form")
        if problem.precision not in self.precisions:
            raise Unsupported(f"{self.library} does not compute in {problem.precision} here")
        return method(problem)
