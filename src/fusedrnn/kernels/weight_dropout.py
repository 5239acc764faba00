"""Copies matrices with some elements dropped: the recurrent weights before a pass, and their gradients after."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from fusedrnn.jit.builder import Module
from fusedrnn.jit.library import Unit
from fusedrnn.jit.records import Address, Int, Nested, Record
from fusedrnn.jit.values import PTR
from fusedrnn.kernels.costs import threads_worth_waking
from fusedrnn.kernels.dropout import Dropout, drop, dropout_words
from fusedrnn.kernels.job import FIRST_SLOT, Chain, Job, Scratch
from fusedrnn.kernels.planner import even_items
from fusedrnn.kernels.scheduler import TASK
from fusedrnn.kernels.shared_units import training_unit
from fusedrnn.kernels.strips import Format, Span, Strips
from fusedrnn.kernels.transfer import Array, Region, View, gather, scatter


class Dropped(NamedTuple):
    shape: tuple[int, ...]
    mask: int  # as `dropout.mask_number` gives it
    mode: int  # WRITE or ADD


class _Copy(Record):
    source = Nested(Array)
    destination = Nested(Array)
    mode = Int()
    rows = Int()
    dropout = Nested(Dropout)


def weight_dropout_job(format: Format, probability: float, matrices: Sequence[Dropped], most_threads: int) -> Job:
    """It takes the seed, and then each matrix's source and destination, which are C-contiguous and may be the same."""
    name, size = f"drop_weights_{format.suffix}", format.scalar.size
    task = Unit(name, format.target, partial(_define, name=name, format=format), (training_unit(format),)).address(name)
    threads, wave = threads_worth_waking(sum(rows * width for (rows, width), _, _ in matrices), most_threads), []
    for index, ((rows, width), mask, mode) in enumerate(matrices):
        source, destination = (
            View(Address(FIRST_SLOT + 1 + 2 * index + side), (0, width * size, size), width).words() for side in (0, 1)
        )
        dropout = dropout_words(format, probability, mask, Address(FIRST_SLOT))
        arguments = _Copy.pack(source=source, destination=destination, mode=mode, rows=rows, dropout=dropout)
        items, shares = even_items(rows * width, rows, threads)
        wave.append(Chain(task, arguments, rows * width, items=items, shares=shares))
    return Job([wave], threads, Scratch(), max(format.padded(matrix.shape[1]) for matrix in matrices) * size)


def _define(module: Module, name: str, format: Format) -> None:
    with module.function(TASK._replace(name=name)) as code:
        address, arrays, _, _, item, items, workspace, _ = code.arguments
        copy, zero = _Copy(code, address, arrays), code.constant(0)
        buffer = Strips(workspace, code.constant(format.vector.size))
        strips = Span(zero, copy.source.width.divided_up(format.lanes))
        for row in code.range(*Span(zero, copy.rows).part(item, items)):
            region = Region(copy.source, 0, code.constant(0, PTR), Span(row, row + 1), strips)
            gather(code, format, region, buffer)
            drop(code, format, copy.dropout, region, buffer)
            scatter(code, format, buffer, region._replace(array=copy.destination), copy.mode)
