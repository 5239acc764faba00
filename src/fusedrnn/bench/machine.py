"""What a run says of the machine that it ran on."""

import os
import platform
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import numpy as np

import fusedrnn
from fusedrnn.bench import sensors
from fusedrnn.bench.results.records import Device, Run
from fusedrnn.jit.compiler import LLVM_VERSION
from fusedrnn.jit.targets import host_target
from fusedrnn.kernels.peak import peak_gflops
from fusedrnn.runtime import system

_READ_BYTES, _SAMPLES = 512 << 20, 3  # more than a last-level cache
_PEAK_SECONDS = 2


def cpu_name() -> str:
    return system.cpu_model() or host_target().cpu


def describe(command: str, threads: int, libraries: dict[str, str], devices: dict[str, Device]) -> Run:
    machine = {
        "CPU": f"{cpu_name()} ({host_target().cpu}, {host_target().name})",
        "usable CPUs": f"{system.usable_cpus()} of {os.cpu_count()}",
        "system": platform.platform(),
    }
    ours = {"fusedrnn": fusedrnn.__version__, "LLVM": str(LLVM_VERSION), "Python": platform.python_version()}
    started = datetime.now(UTC).isoformat(timespec="seconds")
    versions = ours | {"NumPy": np.__version__} | libraries
    return Run(started, command, threads, machine, versions, devices, sensors.read())


def measure_cpu(threads: int, precision: str) -> Device:
    """Only float32 has a peak that we know how to reach."""
    if precision != "float32":
        return Device(cpu_name(), gigabytes_per_second=_reading_rate(threads))
    return Device(cpu_name(), _peak(threads), "a loop of multiply-adds without loads", _reading_rate(threads))


def _peak(threads: int) -> float:
    """New threads may share a core for a while, so unless each adds what one alone gives, they get more time."""
    enough, deadline = 0.9 * threads * peak_gflops(1), time.perf_counter() + _PEAK_SECONDS
    best = peak_gflops(threads)
    while best < enough and time.perf_counter() < deadline:
        best = max(best, peak_gflops(threads))
    return best


def _reading_rate(threads: int) -> float:
    memory = np.ones(int(min(_READ_BYTES, system.available_memory() / 4)) // 4, np.int32)
    shares, times = np.array_split(memory, threads), []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(_SAMPLES):
            start = time.perf_counter()
            list(pool.map(np.max, shares))
            times.append(time.perf_counter() - start)
    return memory.nbytes / min(times) / 1e9
