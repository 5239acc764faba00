"""Runs problems on several back ends: each is checked, and then those that were right take turns to be timed."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, TypeAlias

from fusedrnn.bench import machine, sensors
from fusedrnn.bench.backends import Entry
from fusedrnn.bench.backends.base import Difference
from fusedrnn.bench.isolation import Isolated, ProcessEndedError, wait_until_quiet
from fusedrnn.bench.problems.base import Expected, Problem
from fusedrnn.bench.results.records import Device, Row, Sensors
from fusedrnn.bench.rows import NO_MEMORY, Settings, blank_row, derived_row
from fusedrnn.bench.trial import Fault, Introduction, Trial
from fusedrnn.runtime import system

Wanted: TypeAlias = Collection[tuple[str, str]]  # a part and a back end's name for each row


class Contender:
    """A back end in its process, which is started again if a problem ends it."""

    def __init__(self, entry: Entry, threads: int) -> None:
        self.entry, self._threads = entry, threads
        self._process, self._ended = Isolated(threads, Trial, entry, threads), False

    def ask(self, method: str, *arguments: Any) -> Any:
        """The answer of that method of `Trial`, or a `Fault`."""
        try:
            if self._ended:
                self.close()
                self._process, self._ended = Isolated(self._threads, Trial, self.entry, self._threads), False
                self._process.ask("start", "", False)
            return self._process.ask(method, *arguments)
        except ProcessEndedError as error:
            self._ended = True
            return Fault("skipped", f"{NO_MEMORY}, it seems: {error}") if error.killed else Fault("failed", str(error))

    def close(self) -> None:
        self._process.close()


class _Entrant:
    """One back end's rows of one problem, as they fill."""

    def __init__(self, contender: Contender, rows: dict[str, Row]) -> None:
        self.contender, self.rows = contender, rows
        self.differences: dict[str, Difference] = {}
        self.samples: dict[str, list[float]] = {}  # of the parts that are in the race
        self.arithmetic = ""  # see `Work`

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
        if problem.memory > (room := system.available_memory()):
            reason = f"{NO_MEMORY}: it needs about {problem.memory / 2**30:,.1f} GiB, and {room / 2**30:.1f} are free"
            return self.retire(Fault("skipped", reason))
        if isinstance(states := self.contender.ask("prepare", problem, parts), Fault):
            return self.retire(states)
        for part, state in states.items():
            if isinstance(state, Fault):
                self.update(part, **state._asdict())
            elif state:
                self.differences[part] = state
        if None not in states.values():
            return None
        if isinstance(choices := self.contender.ask("choices"), Fault):
            return self.retire(choices)
        try:
            oracle = problem.oracle_for(self.contender.entry.name)
            right_answers = replace(problem, choices=choices).expected(oracle) if choices else expected(oracle)
        except MemoryError:
            return self.retire(Fault("skipped", f"{NO_MEMORY} to check it"))
        if isinstance(checked := self.contender.ask("check", right_answers, accepted), Fault):
            return self.retire(checked)
        for part, fields in checked.items():
            self.arithmetic = fields.pop("arithmetic", self.arithmetic)
            self.update(part, **fields)
        self.samples = {part: [] for part in checked if self.rows[part].status == "ok"}
        return None

    def take_turn(self) -> None:
        if isinstance(found := self.contender.ask("sample"), Fault):
            return self.retire(found)
        for part, seconds in found.items():
            self.samples[part].append(seconds)
        return None


class Runner:
    """`absent` says why a back end cannot run here at all. Such a one gets no rows.

    A back end has a process for each of the precisions. `devices` has the peaks of the first.
    """

    def __init__(self, entries: Sequence[Entry], settings: Settings, *precisions: str) -> None:
        self.settings, self.absent, self._first = settings, dict[str, Fault](), precisions[0]
        self.libraries: dict[str, str] = {}
        self._devices: dict[tuple[str, str], Device] = {}  # by kind and precision
        self._contenders = {name: [Contender(entry, settings.threads) for entry in entries] for name in precisions}
        try:
            for precision, contenders in self._contenders.items():
                for contender in contenders:
                    self._introduce(contender, precision)
            self.entries = [entry for entry in entries if entry.name not in self.absent]
            self.devices = {entry.device: self._device(entry.device, self._first) for entry in self.entries}
        except BaseException:
            self.close()  # Python's exit would wait for ever for a stopped process
            raise

    def _introduce(self, contender: Contender, precision: str) -> None:
        found: Introduction | Fault = contender.ask("start", precision, ("gpu", precision) not in self._devices)
        if isinstance(found, Fault):
            self.absent[contender.entry.name] = found
            contender.close()
        else:
            self.libraries |= found.versions
            self._devices |= {("gpu", precision): found.gpu} if found.gpu else {}

    def _device(self, kind: str, precision: str) -> Device:
        if kind == "cpu" and (kind, precision) not in self._devices:
            self._devices[kind, precision] = machine.measure_cpu(self.settings.threads, precision)
        return self._devices[kind, precision]

    def measure(self, problem: Problem, wanted: Wanted) -> list[Row]:
        return self.measure_together({problem: wanted})

    def measure_together(self, problems: Mapping[Problem, Wanted]) -> list[Row]:
        """One problem in several precisions, whose rows all share their rounds."""
        entered = {problem: self._enter(problem, wanted) for problem, wanted in problems.items()}
        everyone = [entrant for entrants in entered.values() for entrant in entrants]
        wait_until_quiet()

        for number in self.settings.rounds(sum(len(entrant.samples) for entrant in everyone)):
            racing = [entrant for entrant in everyone if entrant.samples]
            for turn in range(len(racing)):
                racing[(number + turn) % len(racing)].take_turn()
        readings = sensors.read()

        rows: list[Row] = []
        for problem, entrants in entered.items():
            for entrant in entrants:
                self._finish(entrant, self._precision_for(problem), readings)
            found = (entrant.rows[part] for part in problem.parts for entrant in entrants)
            rows += [row for row in found if (row.part, row.backend) in problems[problem]]
        return rows

    def _precision_for(self, problem: Problem) -> str:
        return problem.precision if problem.precision in self._contenders else self._first

    def _enter(self, problem: Problem, wanted: Wanted) -> list[_Entrant]:
        expected, entrants = cache(problem.expected), []
        for contender in self._contenders[self._precision_for(problem)]:
            parts = [part for part in problem.parts if (part, contender.entry.name) in wanted]
            if parts and contender.entry.name not in self.absent:
                rows = {part: blank_row(self.settings, problem, part, contender.entry) for part in problem.parts}
                entrants.append(_Entrant(contender, rows))
                entrants[-1].enter(problem, parts, expected, self.settings.tolerance)
        return entrants

    def _finish(self, entrant: _Entrant, precision: str, readings: Sensors) -> None:
        entrant.contender.ask("release")
        for part, samples in entrant.samples.items():
            peak = self._device(entrant.contender.entry.device, entrant.arithmetic or precision).peak_gflops
            entrant.update(part, samples=tuple(samples), sensors=readings, peak_gflops=peak)
        for part, (whole, less) in entrant.differences.items():
            entrant.rows[part] = derived_row(entrant.rows[part], entrant.rows[whole], entrant.rows[less])

    def close(self) -> None:
        for contenders in self._contenders.values():
            for contender in contenders:
                contender.close()
