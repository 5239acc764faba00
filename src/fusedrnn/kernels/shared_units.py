"""The small kernels that every cell shares, grouped into units so that inference compiles only its own."""

from functools import partial

from fusedrnn.jit.builder import Module
from fusedrnn.jit.library import Unit
from fusedrnn.kernels.batch import define_token_count
from fusedrnn.kernels.dropout import define_dropout
from fusedrnn.kernels.gradients import define_gradient_kernels
from fusedrnn.kernels.in_place import define_in_place_product
from fusedrnn.kernels.packing import define_packing, define_reverse_packing, define_unpacking
from fusedrnn.kernels.resets import define_resets
from fusedrnn.kernels.skipped_product import define_skipped_product
from fusedrnn.kernels.strips import Format
from fusedrnn.kernels.transfer import define_transfers


def movement_unit(format: Format) -> Unit:
    return Unit(f"movement_{format.suffix}", format.target, partial(_define_movement, format=format))


def training_unit(format: Format) -> Unit:
    define = partial(_define_training, format=format)
    return Unit(f"training_{format.suffix}", format.target, define, (movement_unit(format),))


def _define_movement(module: Module, format: Format) -> None:
    define_transfers(module, format)
    define_packing(module, format)
    define_in_place_product(module, format)
    define_skipped_product(module, format)
    define_resets(module, format)
    define_token_count(module)


def _define_training(module: Module, format: Format) -> None:
    for define in (define_dropout, define_gradient_kernels, define_reverse_packing, define_unpacking):
        define(module, format)
