"""Dropout whose mask is a hash of the seed and of an element's position, so it needs no state and no memory.

Each row gets a 64-bit key from SplitMix64's finaliser, applied to the seed, mask, step and row in turn. Each
column then goes through MurmurHash3's 32-bit finaliser, with half of the key mixed in at each of its rounds.
"""

import struct

from fusedrnn.jit.builder import Code, Module, Signature
from fusedrnn.jit.library import Library
from fusedrnn.jit.records import Address, Data, Int, Pointer, Record
from fusedrnn.jit.values import BOOL, FLOATS, INT, INT32, PTR, Value
from fusedrnn.kernels.primitives.copy import lookup
from fusedrnn.kernels.primitives.panels import Format, Panels
from fusedrnn.kernels.primitives.sequences import Selection

RECURRENT_MASK, WEIGHT_MASK, ZONEOUT_MASK = range(3)

_HASH_BITS = 24
_GOLDEN_64, _GOLDEN_32 = 0x9E3779B97F4A7C15, 0x9E3779B9


class Dropout(Record):
    threshold = Int()  # an element is dropped if its hash is below this; 0 turns dropout off
    scale_bits = Int()  # the bits of 1 / (1 - probability), in the layer's type
    mask = Int()  # as `mask_number` gives it
    seed = Pointer()


def mask_number(layer: int, direction: int, kind: int) -> int:
    """Numbers a mask. `kind` is RECURRENT_MASK, WEIGHT_MASK, or ZONEOUT_MASK plus a state's index.

    The mask of a layer's input needs no call: it has the layer's own number.
    """
    return layer + (1 + direction + 2 * kind << 32)


def dropout_record(format: Format, probability: float, mask: int) -> Data:
    """The record refers to the call's buffer `seed`."""
    scale = 1 / (1 - probability) if probability < 1 else 0
    real, integer = ("f", "i") if format.scalar == FLOATS["float32"] else ("d", "q")
    (bits,) = struct.unpack(integer, struct.pack(real, scale))
    return Dropout.of(threshold=round(probability * 2**_HASH_BITS), scale_bits=bits, mask=mask, seed=Address("seed"))


def drop(code: Code, format: Format, dropout: Dropout, selection: Selection, matrix: Panels) -> None:
    """Applies dropout in place, to a matrix that holds `selection` as `gather` leaves it."""
    with code.when(dropout.threshold > 0):
        _apply(code, format, dropout, selection, matrix, fill=False)


def make_mask(code: Code, format: Format, dropout: Dropout, selection: Selection, matrix: Panels) -> None:
    """Writes what `drop` would make of a matrix of ones. The selection's array is not used."""
    _apply(code, format, dropout, selection, matrix, fill=True)


def _apply(code: Code, format: Format, dropout: Dropout, selection: Selection, matrix: Panels, fill: bool) -> None:
    key = _mix(_mix(code.load(INT, dropout.seed), dropout.mask), code.constant(selection.step))
    where = (selection.order, *selection.rows, *selection.panels)
    code.call(_signature(format), *matrix, *where, key, dropout.threshold, dropout.scale_bits, fill)


def _signature(format: Format) -> Signature:
    return Signature(f"drop_{format.suffix}", (PTR, INT, PTR, INT, INT, INT, INT, INT, INT, INT, BOOL))


def _mix(key: Value, index: Value) -> Value:
    key = key + (index + 1) * _GOLDEN_64
    key = (key ^ key >> 30) * 0xBF58476D1CE4E5B9
    key = (key ^ key >> 27) * 0x94D049BB133111EB
    return key ^ key >> 31


def dropout_library(format: Format) -> Library:
    return format.library("dropout", _define)


def _define(module: Module, format: Format) -> None:
    lanes = format.lanes
    with module.function(_signature(format)) as code:
        base, stride, order, begin, end, first_panel, last_panel, step_key, threshold, scale_bits, fill = code.arguments
        scale = scale_bits.resize(format.scalar.as_integer).bitcast(format.scalar).broadcast(lanes)
        for row in code.range(begin, end):
            key = _mix(step_key, lookup(code, order, row, row))
            low, high = (half.resize(INT32).broadcast(lanes) for half in (key, key >> 32))
            for panel in code.range(first_panel, last_panel):
                bits = (code.iota(lanes) + (panel * lanes).resize(INT32).broadcast(lanes)) * _GOLDEN_32 + low
                bits = (bits ^ bits >> 16) * 0x85EBCA6B + high
                bits = (bits ^ bits >> 13) * 0xC2B2AE35
                dropped = bits >> (32 - _HASH_BITS) < threshold.resize(INT32).broadcast(lanes)
                address = Panels(base, stride).from_panel(panel).from_row(row - begin, format).base
                kept = code.variable(scale)
                with code.when(~fill):
                    kept.value *= code.load(format.vector, address)
                code.store(dropped.select(0, kept.value), address)
