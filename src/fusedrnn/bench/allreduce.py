"""A float sum over the ranks of `torch.distributed`: Gloo on the CPU, NCCL or RCCL on GPUs.

This process is rank 0 and starts the others, unless `torchrun` has started them all. It broadcasts each problem.
"""

import os
import socket
import tempfile
import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch
from torch import distributed

from fusedrnn.bench import load, sensors
from fusedrnn.bench.backends import Entry
from fusedrnn.bench.backends.base import Unsupported
from fusedrnn.bench.backends.torch import Torch, arrays
from fusedrnn.bench.checking import judge
from fusedrnn.bench.isolation import spawn
from fusedrnn.bench.problems.base import FORWARD, Problem
from fusedrnn.bench.problems.collective import AllReduce
from fusedrnn.bench.results.records import Device, Row
from fusedrnn.bench.results.words import one_line
from fusedrnn.bench.rows import NO_MEMORY, Settings, blank_row
from fusedrnn.bench.timing import Stopwatch, Work
from fusedrnn.bench.trial import Fault
from fusedrnn.runtime import system

_RANK_BYTES = 300 << 20  # of a process that has imported PyTorch
_TIMEOUT = timedelta(minutes=2)


class Rank:
    def __init__(self, entry: Entry, settings: Settings, number: int, ranks: int, store: str | None) -> None:
        """Without a file in `store`, the ranks find each other through `torchrun`'s environment variables."""
        backend = entry.start(settings.threads)
        assert isinstance(backend, Torch)
        self.backend, self._entry, self._settings, self._number = backend, entry, settings, number
        self.library = "Gloo" if entry.device == "cpu" else "RCCL" if torch.version.hip else "NCCL"
        torch.set_num_threads(settings.threads)
        if entry.device == "gpu":
            torch.cuda.set_device(number if store else int(os.environ.get("LOCAL_RANK", "0")))
        rendezvous: dict[str, Any] = {"init_method": f"file://{store}"} if store else {}
        name = "gloo" if entry.device == "cpu" else "nccl"
        distributed.init_process_group(name, timeout=_TIMEOUT, world_size=ranks, rank=number, **rendezvous)

    def broadcast(self, problem: AllReduce | None = None) -> AllReduce | None:
        """Returns rank 0's problem on every rank. None tells them to stop."""
        message = [problem]
        distributed.broadcast_object_list(message)
        return message[0]

    def follow(self) -> None:
        while problem := self.broadcast():
            self.measure(problem)
        distributed.destroy_process_group()

    def measure(self, problem: AllReduce) -> Row:
        """A sample is the slowest rank's time. All ranks agree on whatever decides the number of calls."""
        backend, row = self.backend, blank_row(self._settings, problem, FORWARD, self._entry)
        if self._largest(problem.memory > self._free_memory()):
            return replace(row, status="skipped", reason=f"{NO_MEMORY} on one of the ranks")
        original = backend.tensor(problem.values(self._number), problem.precision)
        values, barrier = original.clone(), original.new_zeros(1)

        def before() -> None:
            values.copy_(original)
            distributed.all_reduce(barrier)

        work = Work(lambda: distributed.all_reduce(values), lambda _: arrays(values), before, self.library)
        watch = Stopwatch(work, backend.synchronise, agree=self._largest)
        verdict = judge(work.results(watch.warm_up()), problem.expected("")[FORWARD], self._settings.tolerance)
        verdict = verdict._replace(error=self._largest(verdict.error))
        row = replace(row, algorithm=self.library, **verdict.row_fields())
        if not verdict.right:
            return row
        others, start = load.Watch(), time.perf_counter()
        rounds = self._settings.rounds(1, lambda: self._largest(time.perf_counter() - start))
        samples = tuple(watch.sample() for _ in rounds)
        return replace(row, samples=samples, calls=watch.calls, sensors=sensors.read(), **others.read())

    def _free_memory(self) -> float:
        on_gpu = torch.cuda.mem_get_info()[0] if self._entry.device == "gpu" else float("inf")
        local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", distributed.get_world_size()))
        return min(on_gpu, system.available_memory() / local_ranks)

    def _largest(self, value: float) -> float:
        tensor = torch.tensor(float(value), dtype=torch.float64, device=self.backend.device)
        distributed.all_reduce(tensor, distributed.ReduceOp.MAX)
        return tensor.item()


class Leader:
    """Rank 0, with the interface of `Runner`."""

    def __init__(self, entry: Entry, settings: Settings, ranks: int, start_others: bool) -> None:
        self.settings, self.entries, self.absent = settings, [entry], dict[str, Fault]()
        self.libraries: dict[str, str] = {}
        self.devices: dict[str, Device] = {}
        self._resources, self._idle, store = ExitStack(), False, None
        try:
            self.libraries = entry.start(settings.threads).versions()
            if start_others:
                store = f"{self._resources.enter_context(tempfile.TemporaryDirectory())}/store"
                self._start_others(entry, ranks, store)
            self._rank, self._idle = Rank(entry, settings, 0, ranks, store), True
        except (Unsupported, RuntimeError) as error:
            self.entries, self.absent = [], {entry.name: Fault("failed", str(error))}
            return
        if entry.device == "gpu":
            self.devices["gpu"] = Device(torch.cuda.get_device_name())
            self.libraries[self._rank.library] = ".".join(map(str, torch.cuda.nccl.version()))

    def _start_others(self, entry: Entry, ranks: int, store: str) -> None:
        if entry.device == "gpu" and ranks > torch.cuda.device_count():
            raise Unsupported(f"{ranks} ranks need as many GPUs, and there are {torch.cuda.device_count()}")
        if ranks * _RANK_BYTES > system.available_memory():
            raise Unsupported(f"there is {NO_MEMORY} for {ranks} ranks")
        for _, name in socket.if_nameindex():  # local ranks have no business on a network
            if name in ("lo", "lo0"):
                for library in ("GLOO", "NCCL"):
                    os.environ.setdefault(f"{library}_SOCKET_IFNAME", name)
        for number in range(1, ranks):
            self._resources.callback(
                spawn(self.settings.threads, _follow, entry, self.settings, number, ranks, store).kill
            )

    def measure_together(self, problems: Mapping[Problem, object]) -> list[Row]:
        return list(map(self._measure, problems))

    def _measure(self, problem: Any) -> Row:
        """After an error the ranks are out of step, so every later problem fails too."""
        reason = "the ranks failed on an earlier problem"
        try:
            if self._idle:
                self._idle = False
                self._rank.broadcast(problem)
                row, self._idle = self._rank.measure(problem), True
                return row
        except RuntimeError as error:
            reason = one_line(error)
        return replace(blank_row(self.settings, problem, FORWARD, self.entries[0]), status="failed", reason=reason)

    def close(self) -> None:
        with self._resources:
            if self._idle:
                self._rank.broadcast(None)
                distributed.destroy_process_group()


def _follow(*arguments: Any) -> None:
    Rank(*arguments).follow()
