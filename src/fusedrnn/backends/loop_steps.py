"""Trains one layer of a built-in cell step by step, for a caller that runs its own loop around the steps.

A step reads the weights where they lie, and its backward pass gives only the gradients of its input and state. It
leaves its terms of the weights' gradients in a `WeightGradients`, where many steps make one large GEMM.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np

from fusedrnn.backends.stack import Stack
from fusedrnn.cells.staging import Regularisers, staged
from fusedrnn.jit.targets import host_target
from fusedrnn.kernels.parallel.costs import this_machine
from fusedrnn.kernels.parallel.job import Job
from fusedrnn.kernels.parallel.plan import Plan
from fusedrnn.kernels.primitives.panels import Format
from fusedrnn.kernels.rnn.loop_step_plan import LoopStepPlanner
from fusedrnn.runtime.memory import Lease

CELLS = ("gru", "lstm", "rnn_tanh", "rnn_relu")
_JOBS_KEPT = 512
_MOST_TOKENS = 1024  # of one GEMM, unless a single step has more. A longer one would be no faster.


class LoopSteps:
    """`forward`, `backward` and `weights` take the planner's arguments, and return a function of the plan's buffers."""

    def __init__(self, stack: Stack, threads: int) -> None:
        cell, format = staged(stack.program(), Regularisers()), Format(host_target(), stack.dtype)
        planner = LoopStepPlanner(cell, format, stack.input_size, stack.hidden_size, stack.bias, this_machine(threads))
        self.forward, self.backward = _jobs(planner.forward), _jobs(planner.backward)
        self.weights = _jobs(planner.weights)
        self.tape_width, self.term_row_bytes, self.dtype = planner.tape_width, planner.term_row_bytes, stack.dtype


def _jobs(plan: Callable[..., Plan]) -> Callable[..., Callable[..., None]]:
    return lru_cache(_JOBS_KEPT)(lambda *arguments: Job(plan(*arguments)).run)


class WeightGradients:
    """Sums the terms of one backward pass into `gradients`, which are addresses, or 0 where none is wanted."""

    def __init__(self, steps: LoopSteps, gradients: Sequence[int], expected_tokens: int, largest_batch: int) -> None:
        self._steps, self._gradients, self._room = (
            steps,
            gradients,
            max(largest_batch, min(expected_tokens, _MOST_TOKENS)),
        )
        self._lease, self._tokens, self._has_begun = Lease(self._room * steps.term_row_bytes), 0, False
        self._address: int = self._lease.memory.ctypes.data

    def room_for(self, batch: int) -> int:
        """Returns the address at which a step must write its terms, before any other call."""
        if self._tokens + batch > self._room:
            self.flush()
        self._tokens += batch
        return self._address + (self._tokens - batch) * self._steps.term_row_bytes

    def flush(self) -> None:
        """After this, the gradients hold the sums of all the terms so far."""
        run = self._steps.weights(self._tokens, tuple(map(bool, self._gradients)), self._has_begun)
        run(terms=self._address, ones=np.ones(self._tokens, self._steps.dtype), gradients=self._gradients)
        self._tokens, self._has_begun = 0, True
