"""One description drives both the check and the timing."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
# What is timed. It returns the output, and in training also the gradients of the input and the parameters.
Call: TypeAlias = Callable[[], Sequence[Any]]

GATES = {"GRU": 3, "LSTM": 4}


class Sized(Protocol):
    """Whatever a contender is given to run."""

    @property
    def gflop(self) -> float: ...


class Problem(NamedTuple):
    """One layer in one direction, in float32, from a zero state."""

    label: str
    cell: str  # a class name in both fusedrnn and torch.nn
    steps: int
    batch: int
    width: int  # of both the input and the state
    training: bool = False  # forward, and backward to the input and every parameter

    @property
    def gflop(self) -> float:
        """The input and recurrent products, at two operations for each multiply-add. Training is three times that."""
        return (
            2e-9
            * self.steps
            * self.batch
            * GATES[self.cell]
            * self.width
            * 2
            * self.width
            * (3 if self.training else 1)
        )

    def parameters(self) -> dict[str, Array]:
        rows, generator = GATES[self.cell] * self.width, np.random.default_rng(0)
        shapes = {"weight_ih": (rows, self.width), "weight_hh": (rows, self.width), "bias_ih": rows, "bias_hh": rows}
        return {f"{kind}_l0": uniform(generator, shape) * self.width**-0.5 for kind, shape in shapes.items()}

    def sequence(self, seed: int = 1) -> Array:
        return uniform(np.random.default_rng(seed), (self.steps, self.batch, self.width))


def uniform(generator: np.random.Generator, shape: Any) -> Array:
    return np.asarray(generator.random(shape, np.float32) * 2 - 1)
