"""The kernels that move data about. Every cell shares them, so they are compiled as one unit."""

from functools import partial

from fusedrnn.jit.builder import Module
from fusedrnn.jit.library import Unit
from fusedrnn.kernels.batch import define_token_count
from fusedrnn.kernels.strips import Format
from fusedrnn.kernels.transfer import define_transfers
from fusedrnn.kernels.weights import define_packing


def movement_unit(format: Format) -> Unit:
    return Unit(f"movement_{format.suffix}", format.target, partial(_define, format=format))


def _define(module: Module, format: Format) -> None:
    define_transfers(module, format)
    define_packing(module, format)
    define_token_count(module)
