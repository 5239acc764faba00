"""Runs problems on several back ends: each is checked, and then those that were right take turns to be timed."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, TypeAlias

from fusedrnn.bench import load, machine, sensors
from fusedrnn.bench.backends import Entry
from fusedrnn.bench.backends.base import Difference, Unsupported
from fusedrnn.bench.isolation import Isolated, ProcessEndedError, address_space_left, wait_until_quiet
from fusedrnn.bench.problems.base import Expected, Problem
from fusedrnn.bench.results.records import Device, Row
from fusedrnn.bench.results.words import grouped
from fusedrnn.bench.rows import NO_MEMORY, Settings, blank_row, derived_row
from fusedrnn.bench.trial import Fault, Trials
from fusedrnn.runtime import system

Wanted: TypeAlias = Collection[tuple[str, str]]  # a part and a back end's name for each row

_TIGHT_ADDRESS_SPACE = 2 << 30  # PyTorch alone maps half a gigabyte, and each thread of a library some more


class BackendProcess:
    """A back end's process. It starts when it is first needed, and again after a crash."""

    def __init__(self, entry: Entry, threads: int) -> None:
        self.entry, self._threads = entry, threads
        self.crashes: list[Fault] = []  # one for each process that has ended
        self._child: Isolated | None = None

    def start(self) -> Isolated:
        self._child = self._child or Isolated(self._threads, Trials, self.entry, self._threads)
        return self._child

    def release(self) -> None:
        if self._child:
            self.request("release")

    def close(self) -> None:
        if self._child:
            self._child.close()
        self._child = None

    def request(self, method: str, *arguments: Any) -> Any:
        """Calls a method of the process's `Trials`. Returns its result, or a `Fault` if the process ends."""
        try:
            return self.start().ask(method, *arguments)
        except ProcessEndedError as error:
            self.close()
            killed = Fault("skipped", f"{NO_MEMORY}, it seems: {error}")
            self.crashes.append(killed if error.killed else _blame_ulimit(Fault("failed", str(error))))
            return self.crashes[-1]


def _blame_ulimit(fault: Fault) -> Fault:
    """A library that cannot map its code or its threads' stacks fails in many ways, few of which mention memory."""
    if fault.status == "failed" and address_space_left() < _TIGHT_ADDRESS_SPACE:
        return Fault("skipped", f"{NO_MEMORY} under `ulimit -v`, it seems: {fault.reason}")
    return fault


class _Measurement:
    """One back end's rows of one problem, which fill as it is checked and timed."""

    def __init__(self, process: BackendProcess, slot: int, problem: Problem, parts: list[str], settings: Settings):
        self.process, self.problem, self.parts = process, problem, parts
        self.rows = {part: blank_row(settings, problem, part, process.entry) for part in problem.parts}
        self._ask, self._tolerance = partial(process.request, "ask", slot), settings.tolerance
        self._crashes_before = 0
        self.differences: dict[str, Difference] = {}
        self.samples: dict[str, list[float]] = {}  # of the parts that are being timed
        self.arithmetic = ""  # see `Work`

    @property
    def lost(self) -> bool:
        """Whether its process has crashed, on another precision, since it was prepared."""
        return bool(self.samples) and len(self.process.crashes) > self._crashes_before

    def update(self, part: str, **fields: Any) -> None:
        self.rows[part] = replace(self.rows[part], **fields)

    def abandon(self, fault: Fault) -> None:
        for part, row in self.rows.items():
            if row.status == "ok":
                self.update(part, **fault._asdict())
        self.samples, self.differences = {}, {}

    def prepare(self, expected: Callable[[str], Expected]) -> None:
        """Prepares and checks the wanted parts. Those that were right get an empty list of samples."""
        problem, self._crashes_before = self.problem, len(self.process.crashes)
        if reason := self.process.entry.refusal(problem):
            return self.abandon(Fault("skipped", reason))
        if problem.memory > (free := system.available_memory()):
            reason = f"{NO_MEMORY}: it needs about {problem.memory / 2**30:,.1f} GiB, and {free / 2**30:.1f} are free"
            return self.abandon(Fault("skipped", reason))
        if isinstance(states := self._ask("prepare", problem, self.parts), Fault):
            return self.abandon(states)
        for part, state in states.items():
            if isinstance(state, Fault):
                self.update(part, **state._asdict())
            elif state:
                self.differences[part] = state
        if None not in states.values():
            return None
        if isinstance(choices := self._ask("choices"), Fault):
            return self.abandon(choices)
        try:
            oracle = problem.oracle_for(self.process.entry.name)
            right_answers = replace(problem, choices=choices).expected(oracle) if choices else expected(oracle)
        except MemoryError:
            return self.abandon(Fault("skipped", f"{NO_MEMORY} to check it"))
        if isinstance(checked := self._ask("check", right_answers, self._tolerance), Fault):
            return self.abandon(checked)
        for part, fields in checked.items():
            self.arithmetic = fields.pop("arithmetic", self.arithmetic)
            self.update(part, **fields)
        self.samples = {part: [] for part in checked if self.rows[part].status == "ok"}
        return None

    def sample(self) -> None:
        if isinstance(found := self.process.crashes[-1] if self.lost else self._ask("sample"), Fault):
            self.abandon(found)
        else:
            for part, seconds in found.items():
                self.samples[part] += seconds


class Runner:
    """Measures problems. A back end that cannot run here at all gets no rows, and `absent` says why.

    `devices` has the peaks of the first precision. Given the `problems`, it starts no back end that refuses them all.
    """

    def __init__(
        self, entries: Sequence[Entry], settings: Settings, *precisions: str, problems: Sequence[Problem] | None = None
    ) -> None:
        self.settings, self.absent = settings, dict[str, Fault]()
        self.libraries: dict[str, str] = {}
        self.devices: dict[str, Device] = {}
        self._devices: dict[tuple[str, str], Device] = {}  # by kind and precision
        self._processes = [BackendProcess(entry, settings.threads) for entry in entries]
        forms = [replace(problem, precision=name) for problem in problems or () for name in precisions]
        for entry in entries:
            try:
                entry.check_installed()
            except Unsupported as error:
                self.absent[entry.name] = Fault("skipped", str(error))
        needed = [
            process
            for process in self._processes
            if process.entry.name not in self.absent and not (forms and all(map(process.entry.refusal, forms)))
        ]
        try:
            for process in needed:
                process.start()  # so that they load their libraries at the same time
            for process in needed:
                if isinstance(found := process.request("ask", 0, "versions"), Fault):
                    self.absent[process.entry.name] = _blame_ulimit(found)
                    process.close()
                else:
                    self.libraries |= found
            self.entries = [entry for entry in entries if entry.name not in self.absent]
            for process in needed:
                if process.entry.name not in self.absent:
                    self.devices[process.entry.device] = self._device(process, precisions[0])
        except BaseException:
            self.close()  # Python's exit would wait for ever for a stopped process
            raise

    def _device(self, process: BackendProcess, precision: str) -> Device:
        if (key := (process.entry.device, precision)) not in self._devices:
            is_cpu, threads = process.entry.device == "cpu", self.settings.threads
            found = machine.measure_cpu(threads, precision) if is_cpu else process.request("ask", 0, "gpu", precision)
            self._devices[key] = found if isinstance(found, Device) else Device("GPU")
        return self._devices[key]

    def measure(self, problem: Problem, wanted: Wanted) -> list[Row]:
        return self.measure_together({problem: wanted})

    def measure_together(self, problems: Mapping[Problem, Wanted]) -> list[Row]:
        """Measures one problem in several precisions, whose rows all take turns in the same rounds."""
        measurements = self._prepare(problems)
        wait_until_quiet()

        watch = load.Watch()
        for number in self.settings.rounds(sum(len(each.samples) for each in measurements)):
            timed = [each for each in measurements if each.samples]
            for turn in range(len(timed)):
                timed[(number + turn) % len(timed)].sample()
        readings = watch.read() | {"sensors": sensors.read()}
        for process in dict.fromkeys(each.process for each in measurements):
            process.release()

        for measurement in measurements:
            self._finish(measurement, readings)
        by_problem = grouped(measurements, lambda each: each.problem).items()
        return [m.rows[part] for problem, own in by_problem for part in problem.parts for m in own if part in m.parts]

    def _prepare(self, problems: Mapping[Problem, Wanted]) -> list[_Measurement]:
        measurements = []
        for slot, (problem, wanted) in enumerate(problems.items()):
            expected = cache(problem.expected)
            for process in self._processes:
                parts = [part for part in problem.parts if (part, process.entry.name) in wanted]
                if parts and process.entry.name not in self.absent:
                    measurements.append(_Measurement(process, slot, problem, parts, self.settings))
                    measurements[-1].prepare(expected)
        for measurement in measurements:
            if measurement.lost:
                measurement.prepare(measurement.problem.expected)
        return measurements

    def _finish(self, measurement: _Measurement, readings: Mapping[str, Any]) -> None:
        rows, precision = measurement.rows, measurement.arithmetic or measurement.problem.precision
        for part, samples in measurement.samples.items():
            device = self._device(measurement.process, precision)
            peak = {"peak_gflops": device.peak_gflops, "peak_rule": device.peak_rule}
            measurement.update(part, samples=tuple(samples), **peak, **readings)
        for part, (whole, less) in measurement.differences.items():
            rows[part] = derived_row(rows[part], rows[whole], rows[less])

    def close(self) -> None:
        for process in self._processes:
            process.close()
