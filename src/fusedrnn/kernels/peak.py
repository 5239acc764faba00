"""Measures the rate of multiply-adds that no kernel can pass: the same loop with no loads in it."""

import time
from functools import partial

from fusedrnn.jit.builder import Module
from fusedrnn.jit.library import Unit
from fusedrnn.jit.targets import host_target
from fusedrnn.jit.values import INT
from fusedrnn.kernels.job import Chain, Job, Scratch
from fusedrnn.kernels.scheduler import TASK
from fusedrnn.kernels.strips import Format

_ROUNDS = 500_000  # a few milliseconds


def peak_gflops(threads: int, samples: int = 12) -> float:
    """In float32. The best sample, since noise only ever slows it."""
    format = Format(host_target(), "float32")
    sums = format.target.registers * 3 // 4
    name = f"peak_{format.suffix}"
    unit = Unit(name, format.target, partial(_define, name=name, format=format, count=sums))
    wave = [Chain(unit.address(name), [_ROUNDS], cycles=0)] * threads
    job = Job([wave], threads, Scratch(), workspace_bytes=sums * format.vector.size)
    times = []
    for _ in range(samples):
        start = time.perf_counter()
        job.run()
        times.append(time.perf_counter() - start)
    return 2e-9 * threads * _ROUNDS * sums * format.lanes / min(times)


def _define(module: Module, name: str, format: Format, count: int) -> None:
    with module.function(TASK._replace(name=name)) as code:
        arguments, *_, workspace, _ = code.arguments
        sums = [code.variable(index, format.vector) for index in range(count)]
        for _ in code.walk(0, code.load(INT, arguments), 1):
            for total in sums:
                total.value = total.value.times_plus(0.5, 0.5)
        for index, total in enumerate(sums):
            code.store(total.value, workspace + index * format.vector.size)
