"""Copies matrices with some elements dropped: the recurrent weights before a pass, and their gradients after."""

from collections.abc import Sequence
from typing import NamedTuple

from fusedrnn.jit.builder import Code
from fusedrnn.jit.records import Address, Flag, Int, Nested, Record
from fusedrnn.kernels.elementwise.dropout import Dropout, drop, dropout_library, dropout_record
from fusedrnn.kernels.parallel.costs import even_task, threads_worth_waking
from fusedrnn.kernels.parallel.plan import Plan
from fusedrnn.kernels.parallel.scheduler import invocation, task_arguments
from fusedrnn.kernels.primitives.panels import Format, up_to
from fusedrnn.kernels.primitives.sequences import SequenceArray, View, gather_row, scatter, sequence_copy


class Dropped(NamedTuple):
    shape: tuple[int, ...]
    mask: int  # as `mask_number` gives it
    add: bool  # to the destination


class _Copy(Record):
    source = Nested(SequenceArray)
    destination = Nested(SequenceArray)
    add = Flag()
    rows = Int()
    dropout = Nested(Dropout)


def weight_dropout_plan(format: Format, probability: float, matrices: Sequence[Dropped], most_threads: int) -> Plan:
    """Its buffers are `seed`, and the lists `sources` and `destinations`, which are C-contiguous and may coincide."""
    function = format.task("drop_weights", _emit, sequence_copy(format).library(), dropout_library(format))
    threads = threads_worth_waking(sum(rows * width for (rows, width), _, _ in matrices), most_threads)
    size, tasks = format.scalar.size, []
    for number, ((rows, width), mask, add) in enumerate(matrices):
        source, destination = (
            View(Address(name, number), (0, width * size, size), width).record() for name in ("sources", "destinations")
        )
        dropout = dropout_record(format, probability, mask)
        arguments = _Copy.of(source=source, destination=destination, add=add, rows=rows, dropout=dropout)
        tasks.append(even_task(function, arguments, rows * width, rows, threads))
    return Plan([tasks], threads, workspace_bytes=max(format.padded(matrix.shape[1]) for matrix in matrices) * size)


def _emit(code: Code, format: Format) -> None:
    args, call = task_arguments(code, _Copy), invocation(code)
    for number in code.range(*up_to(args.rows).part(call.item, call.items)):
        selection, row = gather_row(code, format, args.source, 0, number)
        drop(code, format, args.dropout, selection, row)
        scatter(code, format, row, selection._replace(array=args.destination), args.add)
