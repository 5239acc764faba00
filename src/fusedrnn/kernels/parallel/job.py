"""A linked plan, which Python can run any number of times, from any thread."""

import time
from collections.abc import Callable
from functools import cache
from typing import Any

from fusedrnn.kernels.parallel.autotuner import Autotuner
from fusedrnn.kernels.parallel.openmp import borrowed_pool
from fusedrnn.kernels.parallel.plan import SCRATCH, Plan
from fusedrnn.kernels.parallel.pool import Pool
from fusedrnn.kernels.parallel.python_entry import python_entry
from fusedrnn.runtime import system
from fusedrnn.runtime.memory import return_scratch, take_scratch

# The workers have to prove their worth in a plan that is this short, or that has less than this for each thread to do
# between barriers.
_SHORT_CYCLES, _CYCLES_BETWEEN_BARRIERS = 4e6, 30_000


class Job:
    def __init__(
        self, plan: Plan, cycles_between_barriers: float = _CYCLES_BETWEEN_BARRIERS, follows: Autotuner | None = None
    ) -> None:
        """`follows` is the autotuner of an earlier job, whose results this one finds in the same cores' caches."""
        self.threads, self.linked, self._entry = plan.threads, plan.link(), python_entry()
        limit = max(_SHORT_CYCLES, cycles_between_barriers * plan.threads * plan.barriers)
        is_doubtful = plan.threads > 1 and 0 < plan.cycles < limit
        self.autotuner = follows or (Autotuner(plan.regions[-1][0].function.name) if is_doubtful else None)
        self._follows = follows is not None
        # It may give a job with the same bits and no work split up, for when the autotuner picks one thread.
        self.for_one_thread: Callable[[], Job | None] = lambda: None

    def run(self, **buffers: Any) -> None:
        """Takes the buffers by the names that the plan gave them: each an array or an address, or a list of those."""
        tuner = self.autotuner
        words, names, scratch_bytes, _ = ((tuner and tuner.alone and self.for_one_thread()) or self).linked
        buffers[SCRATCH] = scratch = take_scratch(scratch_bytes)
        pool, pointers = self.pool().words, [buffers[name] if i is None else buffers[name][i] for name, i in names]
        start = tuner and (self._follows or tuner.wants_sample()) and time.perf_counter()
        self._entry(words, pool, *pointers)
        if tuner and start:
            if self._follows:
                tuner.followers_seconds = time.perf_counter() - start
            else:
                tuner.record(time.perf_counter() - start)
        return_scratch(scratch)

    def pool(self) -> Pool:
        """The pool that the next call should run on."""
        return (
            _no_workers() if self.threads == 1 or (self.autotuner and self.autotuner.alone) else pool_for(self.threads)
        )


def pool_for(threads: int) -> Pool:
    if not (pool := borrowed_pool(threads)):
        (pool := _own_pool()).grow(threads - 1)
    return pool


_no_workers, _own_pool = cache(Pool), cache(Pool)
system.on_fork(in_child=_own_pool.cache_clear)
