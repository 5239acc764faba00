"""What the suite asks of a back end. It lives in a process of its own."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import ClassVar, NamedTuple, TypeAlias

from fusedrnn.bench.problems.base import Problem
from fusedrnn.bench.results.records import Device
from fusedrnn.bench.timing import Work


class Unsupported(Exception):
    """Its message says why a back end cannot do something."""


ONE_BACKWARD_PASS = Unsupported("oneDNN has one backward pass, for data and weights together")


class Difference(NamedTuple):
    """A part that cannot be run alone. Its time is that of one other part less another's."""

    whole: str
    less: str


Prepared: TypeAlias = Mapping[str, Work | Difference | Unsupported]  # by part


class Backend:
    """It has a method for each kind of problem that it can do, named by `Problem.kind`, which returns `Prepared`.

    It is given no problem that its function in `refusals.py` refuses.
    """

    library: ClassVar[str]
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

    def apply_threads(self) -> None:
        """Gives `threads` to a library that has one setting for the process, which another instance may change."""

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
        method: Callable[[Problem], Prepared] = getattr(self, problem.kind)
        self.apply_threads()
        return method(problem)
