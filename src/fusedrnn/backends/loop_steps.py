"""Trains one layer of a built-in cell step by step, for a caller that runs its own loop around the steps.

A step reads the weights where they lie, and its backward pass gives only the gradients of its input and state. It
leaves its terms of the weights' gradients in a `WeightGradients`, where many steps make one large GEMM.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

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

Run: TypeAlias = Callable[[Sequence[Any]], None]

CELLS = ("gru", "lstm", "rnn_tanh", "rnn_relu")
_JOBS_KEPT = 512
_MOST_TOKENS = 1024  # of one GEMM, unless a single step has more. A longer one would be no faster.


class LoopSteps:
    """`forward`, `backward` and `weights` take the planner's arguments, and return a function of a list of buffers."""

    def __init__(self, stack: Stack, threads: int) -> None:
        cell, format = staged(stack.program(), Regularisers()), Format(host_target(), stack.dtype)
        planner = LoopStepPlanner(cell, format, stack.input_size, stack.hidden_size, stack.bias, this_machine(threads))
        self.tape_width, self.term_row_bytes, self.dtype = planner.tape_width, planner.term_row_bytes, stack.dtype
        self._planner, self._states, self._parameters = planner, len(cell.states), 4 if stack.bias else 2
        self.forward, self.backward = lru_cache(_JOBS_KEPT)(self._forward), lru_cache(_JOBS_KEPT)(self._backward)
        self.weights = lru_cache(_JOBS_KEPT)(self._weights)

    def _forward(self, batch: int, has_state: bool) -> Run:
        counts = {"parameters": self._parameters, "x": None, "old": self._states * has_state, "tape": None}
        return _runner(self._planner.forward(batch, has_state), **counts, new=self._states, y=None)

    def _backward(self, batch: int, wants_x: bool, wants_state: bool) -> Run:
        counts = {"tape": None, "parameters": 2, "terms": None, "dx": None, "dold": self._states * wants_state}
        return _runner(self._planner.backward(batch, wants_x, wants_state), **counts, dnew=self._states, dy=None)

    def _weights(self, tokens: int, wanted: tuple[bool, ...], add: bool) -> Run:
        return _runner(self._planner.weights(tokens, wanted, add), terms=None, ones=None, gradients=len(wanted))


def _runner(plan: Plan, **counts: int | None) -> Run:
    """`counts` has the buffers in the caller's order, with the length of each that is a list."""
    order = [(name, index) for name, count in counts.items() for index in ([None] if count is None else range(count))]
    return Job(plan).by_position(order)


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
        run([self._address, np.ones(self._tokens, self._steps.dtype), *self._gradients])
        self._tokens, self._has_begun = 0, True
