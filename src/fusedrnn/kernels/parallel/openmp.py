"""A pool that borrows PyTorch's OpenMP threads.

Those threads spin for milliseconds after each of PyTorch's operators. So where it is loaded, we run on them, and do not
compete with them for the cores.
"""

import ctypes
import sys
import threading
import time
from functools import cache

from fusedrnn.jit import compiler
from fusedrnn.jit.builder import Module, Signature
from fusedrnn.jit.library import Library
from fusedrnn.jit.targets import host_target
from fusedrnn.jit.values import INT, INT32, PTR
from fusedrnn.kernels.parallel.pool import (
    FORK_JOIN,
    LEAVE_CALLERS_CPU,
    LONGEST_BACKOFF_NS,
    SPIN_NS,
    UPDATE_BUDGET,
    Pool,
    PoolCode,
    pool_library,
)
from fusedrnn.runtime import system
from fusedrnn.runtime.threads import MOST_THREADS, may_borrow

_GOMP_PARALLEL = Signature("pytorchs_GOMP_parallel", (PTR, PTR, INT32, INT32))
_THREAD_NUMBER = Signature("pytorchs_omp_get_thread_num", (), INT32)
_FORK_JOIN = FORK_JOIN._replace(name="openmp_fork_join")
_JOIN = Signature("join_from_openmp", (PTR,))

_OMP_PAUSE_SOFT = 1
_LONGEST_AVOIDANCE_NS = 2_000_000_000


def _define(module: Module) -> None:
    with module.function(_FORK_JOIN) as code:
        pool = PoolCode(code, code.arguments[0])
        # We ask for all of its threads, since libgomp ends those that a smaller team leaves out.
        code.call(_GOMP_PARALLEL, code.symbol(_JOIN.name), pool.address, 0, 0)
        with code.when(code.load_acquire(pool.plan().paused).equal(0)):  # after a pause, a wait is no stall
            code.call(UPDATE_BUDGET, pool.address, (pool.now() - pool["updated_at"] - SPIN_NS).maximum(0))

    with module.function(_JOIN) as code:
        pool = PoolCode(code, code.arguments[0])
        thread = code.call(_THREAD_NUMBER).resize(INT)
        with code.when(thread > 0):
            code.call(LEAVE_CALLERS_CPU, pool.address)
        with code.when(thread < pool.plan().threads):
            pool.work(thread)
        with code.when(thread.equal(0)):
            code.call(UPDATE_BUDGET, pool.address, 0)


class OpenMpPool(Pool):
    def __init__(self, openmp: ctypes.CDLL) -> None:
        super().__init__()
        for function in (_GOMP_PARALLEL, _THREAD_NUMBER):
            address = system.function_address(function.name.removeprefix("pytorchs_"), openmp)
            compiler.define_symbol(function.name, address)
        library = Library(_FORK_JOIN.name, host_target(), _define, (pool_library(host_target()),))
        self["fork_join"], self["workers"] = library.function().address(), MOST_THREADS
        # These threads never slept, so the system is slower to give them a core that another thread holds.
        self["budget_divisor"] = 6
        self.only_for_thread = threading.get_ident()  # any other would get a whole new OpenMP team of its own
        self.openmp, self._cpus = openmp, system.usable_cpus()
        self._alone_until = self._avoid_until = self._avoid_for = 0

    def suits(self, threads: int) -> bool:
        """Whether the next call should use it in place of our own workers."""
        if not threads <= self.openmp.omp_get_max_threads() <= self._cpus:
            return False
        # Where OpenMP has pinned this thread, our own workers would all inherit its one CPU.
        return not self._keeps_stalling() or bool(self.openmp.omp_get_proc_bind())

    def _keeps_stalling(self) -> bool:
        """OpenMP waits for every thread, even one that never gets a core. Then our own workers do better."""
        if (alone_until := self["alone_until"]) != self._alone_until:
            again = alone_until < max(self._alone_until, self._avoid_until) + 2 * LONGEST_BACKOFF_NS
            self._avoid_for = min(2 * self._avoid_for + LONGEST_BACKOFF_NS, _LONGEST_AVOIDANCE_NS) if again else 0
            self._alone_until, self._avoid_until = alone_until, time.monotonic_ns() + self._avoid_for
        return time.monotonic_ns() < self._avoid_until


def borrowed_pool(threads: int) -> Pool | None:
    """PyTorch's threads, if this call should run on them."""
    if "torch" not in sys.modules or not may_borrow.get() or threading.get_ident() != threading.main_thread().ident:
        return None
    pool = _pool()
    return pool if pool and pool.suits(threads) else None


@cache
def _pool() -> OpenMpPool | None:
    openmp = system.pytorch_openmp()
    return OpenMpPool(openmp) if openmp else None


def _end_threads() -> None:
    """OpenMP threads that exist at a fork hang the child's next use of OpenMP, and we may have started them."""
    if _pool.cache_info().currsize and (pool := _pool()):
        pool.openmp.omp_pause_resource_all(_OMP_PAUSE_SOFT)


system.on_fork(before=_end_threads, in_child=_pool.cache_clear)
