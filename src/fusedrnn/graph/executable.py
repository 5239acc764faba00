"""A compiled graph: its code and its constant data, and how to call it."""

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fusedrnn.jit.builder import Module
from fusedrnn.jit.library import Library
from fusedrnn.jit.processor import ticks
from fusedrnn.jit.records import WORD, Address, Flag, Many, Pointer, Record
from fusedrnn.kernels.parallel.job import Job
from fusedrnn.kernels.parallel.plan import SCRATCH, Plan, Task
from fusedrnn.kernels.parallel.scheduler import TASK, task_arguments
from fusedrnn.kernels.primitives.panels import Format
from fusedrnn.runtime import memory

_ENTRY = "graph_entry"  # this stands for the executable's name, which is a digest of its IR


class _External(Record):
    values = Pointer()


class _Call(Record):
    arena = Pointer()
    constants = Pointer()
    profiles = Flag()
    ticks = Pointer()  # a word for the time at the end, and then each kernel's duration
    externals = Many(_External)


def define_entry_points(module: Module, call: Callable[..., None], externals: int) -> None:
    """The graph runs as a plan's only task. `call` is that of its `Kernels`."""
    with module.function(TASK._replace(name=_ENTRY)) as code:
        args = task_arguments(code, _Call)
        buffers = (args.constants, args.arena, [args.externals[index].values for index in range(externals)])
        with code.when(args.profiles):
            last = code.variable(ticks(code))

            def record(place: int) -> None:
                code.store(now := ticks(code), args.ticks)
                code.store(now - last.value, args.ticks + (place + 1) * WORD)
                last.value = now

            call(code, *buffers, record)
            code.ret()
        call(code, *buffers)


class Executable(NamedTuple):
    """A compiled graph for one target. It is plain data, so it can be cached."""

    name: str
    ir: str
    constants: NDArray[np.uint8]
    arena_bytes: int
    externals: int  # the number of inputs and outputs
    narrowed: int  # the number of matrices that are kept in a lower precision
    gathered: int  # the number of values that are copied one by one
    kernels: list[str]  # a description of each


class Runner:
    """An executable, ready to run on the calling thread. Any number of threads may share it."""

    def __init__(self, executable: Executable, format: Format) -> None:
        self.buffers = {"constants": memory.allocate(len(executable.constants))}
        self.buffers["constants"][:] = executable.constants
        ir = executable.ir.replace(f"@{_ENTRY}(", f"@{executable.name}(")
        self._function = Library(executable.name, format.target, ir).function()
        self.executable = executable._replace(ir="", constants=self.buffers["constants"])
        self.job = self._job(profiles=False)

    def _job(self, profiles: bool) -> Job:
        """The job takes `buffers`, and a C-contiguous float32 array for each input and output, by `buffer_name`."""
        arguments = _Call.of(
            arena=Address(SCRATCH),
            constants=Address("constants"),
            profiles=profiles,
            ticks=Address("ticks") if profiles else None,
            externals=[_External.of(values=Address(buffer_name(n))) for n in range(self.executable.externals)],
        )
        return Job(Plan([[Task(self._function, arguments, cycles=0)]], 1, self.executable.arena_bytes))

    def profile(self, arrays: Sequence[NDArray[Any]], calls: int) -> list[float]:
        """The median seconds that each kernel takes within a whole call."""
        job, buffers = self._job(profiles=True), self.buffers | {buffer_name(n): a for n, a in enumerate(arrays)}
        samples, times = np.zeros((2 * calls + 1, len(self.executable.kernels) + 1), np.int64), []
        for row in samples:
            job.run(**buffers, ticks=row)
            times.append(time.perf_counter())
        seconds_per_tick = (times[-1] - times[0]) / max(1, samples[-1, 0] - samples[0, 0])
        both_ways = np.median(samples[1:, 1:].reshape(calls, 2, -1), axis=0)  # calls may alternate between two orders
        return list(both_ways.mean(0) * seconds_per_tick)


def buffer_name(number: int) -> str:
    """The graph's inputs are numbered first, and then its outputs."""
    return f"external{number}"
