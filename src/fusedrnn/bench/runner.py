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
from fusedrnn.bench.rows import NO_MEMORY, Settings, blank_row, derived_row
from fusedrnn.bench.trial import Fault, Trials
from fusedrnn.runtime import system

Wanted: TypeAlias = Collection[tuple[str, str]]  # a part and a back end's name for each row

_TIGHT_ADDRESS_SPACE = 2 << 30  # PyTorch alone maps half a gigabyte, and each thread of a library some more


class Contender:
    """A back end in its one process, which starts when it is first needed, and again if a problem ends it."""

    def __init__(self, entry: Entry, threads: int) -> None:
        self.entry, self._threads = entry, threads
        self.endings: list[Fault] = []  # one for each process that has ended
        self._process: Isolated | None = None

    def start(self) -> Isolated:
        self._process = self._process or Isolated(self._threads, Trials, self.entry, self._threads)
        return self._process

    def ask(self, slot: int, method: str, *arguments: Any) -> Any:
        """The answer of that method of the slot's `Trial`, or a `Fault`."""
        return self._request("ask", slot, method, *arguments)

    def release(self) -> None:
        if self._process:
            self._request("release")

    def close(self) -> None:
        if self._process:
            self._process.close()
        self._process = None

    def _request(self, method: str, *arguments: Any) -> Any:
        try:
            return self.start().ask(method, *arguments)
        except ProcessEndedError as error:
            self.close()
            killed = Fault("skipped", f"{NO_MEMORY}, it seems: {error}")
            self.endings.append(killed if error.killed else _excused(Fault("failed", str(error))))
            return self.endings[-1]


def _excused(fault: Fault) -> Fault:
    """A library that cannot map its code or its threads' stacks fails in many ways, few of which mention memory."""
    if fault.status == "failed" and address_space_left() < _TIGHT_ADDRESS_SPACE:
        return Fault("skipped", f"{NO_MEMORY} under `ulimit -v`, it seems: {fault.reason}")
    return fault


class _Entrant:
    """One back end's rows of one problem, as they fill."""

    def __init__(self, contender: Contender, slot: int, rows: dict[str, Row]) -> None:
        self.contender, self.rows, self._ask = contender, rows, partial(contender.ask, slot)
        self._endings_before = 0
        self.differences: dict[str, Difference] = {}
        self.samples: dict[str, list[float]] = {}  # of the parts that are in the race
        self.arithmetic = ""  # see `Work`

    @property
    def lost(self) -> bool:
        """Whether it was ready to be timed in a process that another precision has ended since."""
        return bool(self.samples) and len(self.contender.endings) > self._endings_before

    def update(self, part: str, **fields: Any) -> None:
        self.rows[part] = replace(self.rows[part], **fields)

    def retire(self, fault: Fault) -> None:
        for part, row in self.rows.items():
            if row.status == "ok":
                self.update(part, **fault._asdict())
        self.samples, self.differences = {}, {}

    def enter(
        self, problem: Problem, parts: Sequence[str], expected: Callable[[str], Expected], accepted: float
    ) -> None:
        self._endings_before = len(self.contender.endings)
        if reason := self.contender.entry.refusal(problem):
            return self.retire(Fault("skipped", reason))
        if problem.memory > (room := system.available_memory()):
            reason = f"{NO_MEMORY}: it needs about {problem.memory / 2**30:,.1f} GiB, and {room / 2**30:.1f} are free"
            return self.retire(Fault("skipped", reason))
        if isinstance(states := self._ask("prepare", problem, parts), Fault):
            return self.retire(states)
        for part, state in states.items():
            if isinstance(state, Fault):
                self.update(part, **state._asdict())
            elif state:
                self.differences[part] = state
        if None not in states.values():
            return None
        if isinstance(choices := self._ask("choices"), Fault):
            return self.retire(choices)
        try:
            oracle = problem.oracle_for(self.contender.entry.name)
            right_answers = replace(problem, choices=choices).expected(oracle) if choices else expected(oracle)
        except MemoryError:
            return self.retire(Fault("skipped", f"{NO_MEMORY} to check it"))
        if isinstance(checked := self._ask("check", right_answers, accepted), Fault):
            return self.retire(checked)
        for part, fields in checked.items():
            self.arithmetic = fields.pop("arithmetic", self.arithmetic)
            self.update(part, **fields)
        self.samples = {part: [] for part in checked if self.rows[part].status == "ok"}
        return None

    def take_turn(self) -> None:
        if isinstance(found := self.contender.endings[-1] if self.lost else self._ask("sample"), Fault):
            return self.retire(found)
        for part, seconds in found.items():
            self.samples[part].append(seconds)
        return None


class Runner:
    """`absent` says why a back end cannot run here at all. Such a one gets no rows.

    `devices` has the peaks of the first precision. Given the `problems`, it starts no back end that refuses them all.
    """

    def __init__(
        self, entries: Sequence[Entry], settings: Settings, *precisions: str, problems: Sequence[Problem] | None = None
    ) -> None:
        self.settings, self.absent = settings, dict[str, Fault]()
        self.libraries: dict[str, str] = {}
        self.devices: dict[str, Device] = {}
        self._devices: dict[tuple[str, str], Device] = {}  # by kind and precision
        self._contenders = [Contender(entry, settings.threads) for entry in entries]
        forms = [replace(problem, precision=name) for problem in problems or () for name in precisions]
        for entry in entries:
            try:
                entry.check_installed()
            except Unsupported as error:
                self.absent[entry.name] = Fault("skipped", str(error))
        needed = [
            contender
            for contender in self._contenders
            if contender.entry.name not in self.absent and not (forms and all(map(contender.entry.refusal, forms)))
        ]
        try:
            for contender in needed:
                contender.start()  # so that they load their libraries at the same time
            for contender in needed:
                self._introduce(contender)
            self.entries = [entry for entry in entries if entry.name not in self.absent]
            for contender in needed:
                if contender.entry.name not in self.absent:
                    self.devices[contender.entry.device] = self._device(contender, precisions[0])
        except BaseException:
            self.close()  # Python's exit would wait for ever for a stopped process
            raise

    def _introduce(self, contender: Contender) -> None:
        if isinstance(found := contender.ask(0, "versions"), Fault):
            self.absent[contender.entry.name] = _excused(found)
            contender.close()
        else:
            self.libraries |= found

    def _device(self, contender: Contender, precision: str) -> Device:
        if (key := (contender.entry.device, precision)) not in self._devices:
            is_cpu, threads = contender.entry.device == "cpu", self.settings.threads
            found = machine.measure_cpu(threads, precision) if is_cpu else contender.ask(0, "gpu", precision)
            self._devices[key] = found if isinstance(found, Device) else Device("GPU")
        return self._devices[key]

    def measure(self, problem: Problem, wanted: Wanted) -> list[Row]:
        return self.measure_together({problem: wanted})

    def measure_together(self, problems: Mapping[Problem, Wanted]) -> list[Row]:
        """One problem in several precisions, whose rows all share their rounds."""
        entered = self._enter(problems)
        everyone = [entrant for entrants in entered.values() for entrant in entrants]
        wait_until_quiet()

        watch = load.Watch()
        for number in self.settings.rounds(sum(len(entrant.samples) for entrant in everyone)):
            racing = [entrant for entrant in everyone if entrant.samples]
            for turn in range(len(racing)):
                racing[(number + turn) % len(racing)].take_turn()
        readings = watch.read() | {"sensors": sensors.read()}
        for contender in dict.fromkeys(entrant.contender for entrant in everyone):
            contender.release()

        rows: list[Row] = []
        for problem, entrants in entered.items():
            for entrant in entrants:
                self._finish(entrant, problem.precision, readings)
            found = (entrant.rows[part] for part in problem.parts for entrant in entrants)
            rows += [row for row in found if (row.part, row.backend) in problems[problem]]
        return rows

    def _enter(self, problems: Mapping[Problem, Wanted]) -> dict[Problem, list[_Entrant]]:
        entered, again = {problem: list[_Entrant]() for problem in problems}, []
        for slot, (problem, wanted) in enumerate(problems.items()):
            expected = cache(problem.expected)
            for contender in self._contenders:
                parts = [part for part in problem.parts if (part, contender.entry.name) in wanted]
                if parts and contender.entry.name not in self.absent:
                    rows = {part: blank_row(self.settings, problem, part, contender.entry) for part in problem.parts}
                    entered[problem].append(entrant := _Entrant(contender, slot, rows))
                    entrant.enter(problem, parts, expected, self.settings.tolerance)
                    again.append((entrant, problem, parts))
        for entrant, problem, parts in again:
            if entrant.lost:
                entrant.enter(problem, parts, problem.expected, self.settings.tolerance)
        return entered

    def _finish(self, entrant: _Entrant, precision: str, readings: Mapping[str, Any]) -> None:
        for part, samples in entrant.samples.items():
            device = self._device(entrant.contender, entrant.arithmetic or precision)
            peak = {"peak_gflops": device.peak_gflops, "peak_rule": device.peak_rule}
            entrant.update(part, samples=tuple(samples), **peak, **readings)
        for part, (whole, less) in entrant.differences.items():
            entrant.rows[part] = derived_row(entrant.rows[part], entrant.rows[whole], entrant.rows[less])

    def close(self) -> None:
        for contender in self._contenders:
            contender.close()
