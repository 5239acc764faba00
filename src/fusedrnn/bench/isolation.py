"""Runs a contender in a process of its own, so that no two share a thread pool or spin on each other's cores."""

import multiprocessing
import signal
import statistics
import time
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from fusedrnn.bench.contenders import Contender
from fusedrnn.bench.problem import Array, Call, Sized

_BLOCK_SECONDS = 0.03
_ONE_THREAD_BELOW_GFLOP = 1
_QUIET_SECONDS, _MOST_QUIET_WAITS = 0.01, 50


class ContenderError(Exception):
    """A contender could not run a problem, or got it wrong."""


class Isolated:
    def __init__(self, contender: Contender, threads: int) -> None:
        context = multiprocessing.get_context("spawn")
        self.name, self.trains = contender.name, contender.trains
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, contender, threads), daemon=True)
        self._process.start()
        theirs.close()

    def load(self, problem: Sized) -> list[Array]:
        """Prepare it, run it once, and return the results."""
        return list(self._ask(problem))

    def time(self) -> float:
        """Seconds for a call of the loaded problem."""
        return float(self._ask(None))

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()

    def _ask(self, request: Sized | None) -> Any:
        try:
            self._pipe.send(request)
            answer = self._pipe.recv()
        except (EOFError, OSError):
            raise ContenderError("its process ended") from None
        if isinstance(answer, ContenderError):
            raise answer
        return answer


def _serve(pipe: Connection, contender: Contender, threads: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends us
    while True:
        try:
            problem = pipe.recv()
        except EOFError:
            return
        answer: object
        try:
            if problem:
                call = contender.prepare(problem, _best_threads(contender, problem, threads))
                answer = [np.asarray(result).ravel() for result in call()]
            else:
                answer = _time_block(call)
        except Exception as error:  # whatever a peer raises is that peer's row, and the others go on
            answer = ContenderError(f"{type(error).__name__}: {error}")
        _wait_until_quiet()
        pipe.send(answer)


def _best_threads(contender: Contender, problem: Sized, threads: int) -> int:
    if not contender.needs or threads == 1 or problem.gflop > _ONE_THREAD_BELOW_GFLOP:
        return threads
    return min((1, threads), key=lambda count: _time_block(contender.prepare(problem, count), least_calls=2))


def _time_block(call: Call, least_calls: int = 1) -> float:
    """The median, leaving out a first call that refills the caches, unless it is the only one."""
    times: list[float] = []
    while len(times) < least_calls or sum(times) < _BLOCK_SECONDS:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:] or times)


def _wait_until_quiet() -> None:
    """Thread pools spin for a while after their last task."""
    for _ in range(_MOST_QUIET_WAITS):
        before = time.process_time()
        time.sleep(_QUIET_SECONDS)
        if time.process_time() - before < _QUIET_SECONDS / 4:
            return
