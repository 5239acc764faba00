"""The interface of a back end, which lives in a process of its own."""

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
    """A part that cannot be run alone. Its time is that of the part `whole` minus that of the part `less`."""

    whole: str
    less: str


Prepared: TypeAlias = Mapping[str, Work | Difference | Unsupported]  # by part


class Backend:
    """It has a method for each kind of problem that it can do, named by `Problem.kind`, which returns `Prepared`.

    It is given no problem that its function in `refusals.py` refuses.
    """

    # Libraries that use every thread they are given are often faster on one, when the problem is small.
    tries_one_thread: ClassVar[bool] = False
    out_of_memory: ClassVar[tuple[str, ...]] = ()  # how the library's exceptions say so

    def __init__(self, variant: str, threads: int) -> None:
        """Raises Unsupported if it cannot run here at all."""
        self.variant, self.threads = variant, threads
        self._resources = ExitStack()  # until `release`

    def versions(self) -> dict[str, str]:
        return {}

    def gpu(self, precision: str) -> Device | None:
        return None

    def apply_threads(self) -> None:
        """Gives `threads` to a library that has one setting for the process, which another instance may change."""

    def synchronise(self) -> None:
        """Waits for the device."""

    def release(self) -> None:
        """Frees the last problem's memory."""
        self._resources.close()

    def prepare(self, problem: Problem) -> Prepared:
        method: Callable[[Problem], Prepared] = getattr(self, problem.kind)
        self.apply_threads()
        return method(problem)
