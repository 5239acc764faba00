"""Runs a stack that is too narrow to split as a pipeline over chunks of time.

Each layer is two *stations*: a chunk's input product, and its steps. An item is a run of stations, and works one
chunk behind the item before it. So threads meet once a chunk and not at every step, and each keeps its own weights.

    phase       0       1       2       3
    item 0      chunk 0 chunk 1 chunk 2                 say the input product
    item 1              chunk 0 chunk 1 chunk 2         and the steps
"""

import itertools
from collections.abc import Sequence

from fusedrnn.jit.builder import Module
from fusedrnn.jit.library import Unit
from fusedrnn.jit.records import WORD, Int, Many, RawPointer, Record, Words
from fusedrnn.jit.targets import Target, host_target
from fusedrnn.kernels.job import Chain
from fusedrnn.kernels.scheduler import TASK

_TASK = TASK._replace(name="pipeline")


class _Station(Record):
    item = Int()
    task = RawPointer()
    arguments_offset = Int()  # from the pipeline's own
    begin = Int()  # within a chunk's phases
    end = Int()
    last_end = Int()  # within all phases


class _Pipeline(Record):
    chunks = Int()
    chunk_phases = Int()
    count = Int()
    stations = Many(_Station)


def pipelined(layers: Sequence[Chain], items: Sequence[int], chunks: int, chunk_phases: int, opening: int) -> Chain:
    """One chain for those of all layers, given each station's item. A chunk's `opening` phases are its product."""
    header = _Pipeline.words + len(items) * _Station.words
    offsets = itertools.accumulate((len(layer.arguments) for layer in layers), initial=header)
    stations: list[Words] = []
    for layer, offset in zip(layers, offsets, strict=False):
        for begin, end, last_end in [
            (0, opening, (chunks - 1) * chunk_phases + opening),
            (opening, chunk_phases, layer.phases),
        ]:
            place = {"begin": begin, "end": end, "last_end": last_end}
            stations.append(
                _Station.pack(item=items[len(stations)], task=layer.task, arguments_offset=offset * WORD, **place)
            )
    words = _Pipeline.pack(chunks=chunks, chunk_phases=chunk_phases, count=len(stations), stations=stations)
    words += (word for layer in layers for word in layer.arguments)
    task, count = pipeline_unit(host_target()).address(_TASK.name), items[-1] + 1
    return Chain(task, words, sum(layer.cycles for layer in layers), chunks + count - 1, count, count)


def pipeline_unit(target: Target) -> Unit:
    return Unit(_TASK.name, target, _define)


def _define(module: Module) -> None:
    with module.function(_TASK) as code:
        address, arrays, begin, end, item, items, workspace, _ = code.arguments
        pipeline = _Pipeline(code, address, arrays)
        for phase in code.range(begin, end):
            for index in code.walk(0, pipeline.count, 1):
                station = pipeline.stations[index]
                chunk = phase - station.item
                with code.when(
                    (items.equals(1) | station.item.equals(item)) & (chunk >= 0) & (chunk < pipeline.chunks)
                ):
                    first = chunk * pipeline.chunk_phases
                    until = (chunk + 1 < pipeline.chunks).select(first + station.end, station.last_end)
                    work = (address + station.arguments_offset, arrays, first + station.begin, until)
                    code.call(TASK, *work, 0, 1, workspace, False, at=station.task)
