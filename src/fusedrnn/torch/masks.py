"""The random masks of the unrolled loop: new ones, or those that a fused pass used."""

from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import dropout

from fusedrnn.backends.protocol import Recording
from fusedrnn.backends.reference.dropout import DirectionMasks, drop
from fusedrnn.backends.stack import Stack

Lane = tuple[int, int]  # a layer and a direction


class Masks(Protocol):
    def dropped_input(self, layer: int, x: Tensor) -> Tensor: ...

    def dropped_weights(self, lane: Lane, weight: Tensor) -> Tensor: ...

    def recurrent(self, lane: Lane, batch: int, weight: Tensor) -> Tensor:
        """Factors for the operand of `weight`, at every step."""

    def zoned_out(self, lane: Lane, index: int, steps: int, state: Tensor) -> Tensor:
        """(T, N, width): true where a unit keeps its old value."""


class Drawn:
    """From PyTorch's generator."""

    def __init__(self, stack: Stack, between_layers: float) -> None:
        self._stack, self._between_layers = stack, between_layers

    def dropped_input(self, layer: int, x: Tensor) -> Tensor:
        return dropout(x, self._between_layers) if self._between_layers else x

    def dropped_weights(self, lane: Lane, weight: Tensor) -> Tensor:
        return dropout(weight, self._stack.weight_dropout)

    def recurrent(self, lane: Lane, batch: int, weight: Tensor) -> Tensor:
        return dropout(weight.new_ones(batch, weight.shape[1]), self._stack.recurrent_dropout)

    def zoned_out(self, lane: Lane, index: int, steps: int, state: Tensor) -> Tensor:
        return torch.rand(steps, *state.shape, dtype=torch.float32, device=state.device) < self._stack.zoneout[index]


class Replayed:
    """From a fused pass's seed."""

    def __init__(self, stack: Stack, how: Recording) -> None:
        self._stack, self._how = stack, how

    def dropped_input(self, layer: int, x: Tensor) -> Tensor:
        return x * torch.from_numpy(drop(np.ones(x.shape), layer, self._how)).to(x.dtype) if self._how.dropout else x

    def dropped_weights(self, lane: Lane, weight: Tensor) -> Tensor:
        return weight * torch.from_numpy(self._of(lane).weights(weight.shape)).to(weight.dtype)

    def recurrent(self, lane: Lane, batch: int, weight: Tensor) -> Tensor:
        return torch.from_numpy(self._of(lane).recurrent(batch, weight.shape[1])).to(weight.dtype)

    def zoned_out(self, lane: Lane, index: int, steps: int, state: Tensor) -> Tensor:
        return torch.from_numpy(self._of(lane).zoned_out(index, steps, len(state)))

    def _of(self, lane: Lane) -> DirectionMasks:
        return DirectionMasks(self._stack, *lane, self._how.seed)
