"""What every stream needs so that its calls take turns, and each changes its state wholly or not at all."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakSet

from fusedrnn.runtime import system

REENTERED = "a stream cannot be used from a signal handler or a finaliser in the middle of one of its own calls"


class TakesTurns:
    """A subclass keeps two sets of states. A call reads the set `_turn`, writes the other, and then switches.

    A step repeats the lines of `_held`, since calling it would take as long as a small step.
    """

    __slots__ = ("__weakref__", "_busy", "_lock", "_turn")
    _busy: bool
    _lock: threading.RLock

    def __init__(self) -> None:
        self._turn = 0
        self._start_afresh()
        _streams.add(self)

    def _start_afresh(self) -> None:
        """This runs again in the child of a fork, which has no thread that held the lock. That step has no effect."""
        self._lock, self._busy = threading.RLock(), False

    @contextmanager
    def _held(self) -> Iterator[None]:
        with self._lock:
            if self._busy:
                raise RuntimeError(REENTERED)
            try:
                self._busy = True
                yield
            finally:
                self._busy = False


_streams: WeakSet[TakesTurns] = WeakSet()


def _after_a_fork() -> None:
    for stream in _streams:
        stream._start_afresh()


system.on_fork(in_child=_after_a_fork)
