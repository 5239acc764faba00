"""What a node gains on our kernels, and what it costs to cut the model there.

The figures are microseconds, from models of one node between two products, with H from 8 to 1024, T up to 256 and N up
to 32, on two cores of an AMD EPYC (Zen 3). Each saving is at the low end of what was measured: a node that stays loses
nothing.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from fusedrnn.backends.protocol import Array

_SWITCH_COST = 100  # half is one more run of ONNX Runtime and our own call, and half is waking each side's threads
# At each step, for each recurrent weight. It is a saving on fetching them, which matters less as the batch grows.
_PER_WEIGHT = {"float32": 1.5e-5, "float16": 1.5e-5, "int8": 2.5e-5}
_PER_ROW = 0.03  # for each step, sequence and direction
_PER_OUTPUT = {"RNN": 0.01, "GRU": 0.005, "LSTM": 0}  # ONNX Runtime's pointwise work is lean only for the LSTM
# In a large product of floats its kernels may be 3% ahead.
_PER_MULTIPLY_ADD = {"float32": -4e-7, "float16": -4e-7, "int8": 2e-6}
_LOSS_PER_HALF = 0.004  # for each element of a float16 X or Y, which NumPy converts
_PADDING = 0.1  # the share of a batch with `sequence_lens` that is taken for padding, which only ONNX Runtime computes

# In a cut model each side's threads sleep through the other's turn, and may wake on a core that is taken. That was
# seen to slow the other nodes by up to this share. Their rates are rough: half of the FMA peak, and 4 GB/s.
_INTERFERENCE = 0.1
_MULTIPLY_ADDS_PER_MICROSECOND, _ELEMENTS_PER_MICROSECOND = 45_000, 1000


class NodeShape(NamedTuple):
    operator: str
    directions: int
    gate_rows: int  # G * H
    inputs: int
    hidden: int
    is_half: bool
    has_lengths: bool

    @property
    def multiply_adds(self) -> int:
        """For each step, sequence and direction."""
        return self.gate_rows * (self.inputs + self.hidden)


def widths(operator: str, weights: Mapping[str, Array], has_lengths: bool) -> NodeShape:
    directions, gate_rows, inputs = weights["W"].shape
    is_half = weights["W"].dtype == np.float16
    return NodeShape(operator, directions, gate_rows, inputs, weights["R"].shape[2], is_half, has_lengths)


def is_small(node: NodeShape, steps: int, batch: int) -> bool:
    """Whether the hand-over would be a tenth of its time, or more."""
    return steps * batch * node.directions * node.multiply_adds / _MULTIPLY_ADDS_PER_MICROSECOND <= 10 * _SWITCH_COST


def saving(node: NodeShape, steps: int, batch: int, precision: str) -> float:
    """Less the hand-over."""
    if not (steps and batch):
        return math.inf  # the model emptied it, and ONNX Runtime would abort
    per_row = _PER_ROW + _PER_OUTPUT[node.operator] * node.hidden
    per_row += _PER_MULTIPLY_ADD[precision] * node.multiply_adds
    if node.has_lengths and batch > 1:
        per_row += _PADDING * node.multiply_adds / _MULTIPLY_ADDS_PER_MICROSECOND
    per_row -= _LOSS_PER_HALF * (node.inputs + node.hidden) * node.is_half
    per_step = _PER_WEIGHT[precision] * node.gate_rows * node.hidden / math.sqrt(batch) + per_row * batch
    return steps * node.directions * per_step - _SWITCH_COST


def interference(multiply_adds: int, elements: int) -> float:
    """What cutting may cost the model's other nodes, which do this much."""
    return _INTERFERENCE * (multiply_adds / _MULTIPLY_ADDS_PER_MICROSECOND + elements / _ELEMENTS_PER_MICROSECOND)
