"""The random masks of the unrolled loop: new ones, or those that a fused pass used."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import dropout

from fusedrnn.backends.protocol import Recording
from fusedrnn.backends.reference.dropout import DirectionMasks, drop
from fusedrnn.backends.stack import Stack

Sublayer = tuple[int, int]  # a layer and a direction


class Drawn:
    """Draws new masks from PyTorch's generator."""

    def __init__(self, stack: Stack, between_layers: float) -> None:
        self._stack, self._between_layers = stack, between_layers

    def dropped_input(self, layer: int, x: Tensor) -> Tensor:
        return dropout(x, self._between_layers) if self._between_layers else x

    def dropped_weights(self, sublayer: Sublayer, weight: Tensor) -> Tensor:
        return dropout(weight, self._stack.weight_dropout)

    def recurrent(self, sublayer: Sublayer, batch: int, weight: Tensor) -> Tensor:
        """Returns the factors for the operand of `weight`, which are the same at every step."""
        return dropout(weight.new_ones(batch, weight.shape[1]), self._stack.recurrent_dropout)

    def zoned_out(self, sublayer: Sublayer, index: int, steps: int, state: Tensor) -> Tensor:
        """Returns (T, N, width) booleans, which are true where a unit keeps its old value."""
        return torch.rand(steps, *state.shape, dtype=torch.float32, device=state.device) < self._stack.zoneout[index]


class Replayed:
    """Has the methods of `Drawn`, and regenerates the masks of a fused pass from its seed."""

    def __init__(self, stack: Stack, how: Recording) -> None:
        self._stack, self._how = stack, how

    def dropped_input(self, layer: int, x: Tensor) -> Tensor:
        return x * torch.from_numpy(drop(np.ones(x.shape), layer, self._how)).to(x.dtype) if self._how.dropout else x

    def dropped_weights(self, sublayer: Sublayer, weight: Tensor) -> Tensor:
        return weight * torch.from_numpy(self._of(sublayer).weights(weight.shape)).to(weight.dtype)

    def recurrent(self, sublayer: Sublayer, batch: int, weight: Tensor) -> Tensor:
        return torch.from_numpy(self._of(sublayer).recurrent(batch, weight.shape[1])).to(weight.dtype)

    def zoned_out(self, sublayer: Sublayer, index: int, steps: int, state: Tensor) -> Tensor:
        return torch.from_numpy(self._of(sublayer).zoned_out(index, steps, len(state)))

    def _of(self, sublayer: Sublayer) -> DirectionMasks:
        return DirectionMasks(self._stack, *sublayer, self._how.seed)


Masks = Drawn | Replayed
