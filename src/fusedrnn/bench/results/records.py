"""A run, and its rows. Their fields are the result files' format, so they may only be added to."""

import statistics
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

Status: TypeAlias = Literal["ok", "skipped", "wrong", "failed"]
Sensors: TypeAlias = dict[str, dict[str, float]]  # by device, and then by a name that ends in its unit

UNSTABLE_SPREAD = 0.2
_BACKGROUND_LOAD, _LOAD_OF_EACH_CPU = 0.25, 0.02  # in CPUs: what the system and a hypervisor take of an idle machine


@dataclass(frozen=True)
class Device:
    name: str
    peak_gflops: float | None = None  # in the run's first precision; GOP/s if that is an integer type
    peak_rule: str = ""  # how that was found
    gigabytes_per_second: float | None = None  # from main memory


@dataclass(frozen=True)
class Run:
    started: str  # ISO 8601, in UTC
    command: str
    threads: int
    machine: dict[str, str] = field(default_factory=dict)
    libraries: dict[str, str] = field(default_factory=dict)  # their versions
    devices: dict[str, Device] = field(default_factory=dict)  # by `Row.device`
    sensors: Sensors = field(default_factory=dict)  # at the start


class Case(NamedTuple):
    """One part of one problem, on which back ends are compared. With a back end, it names one row of a file."""

    benchmark: str
    label: str
    problem: str
    mode: str
    precision: str
    part: str


@dataclass(frozen=True)
class Row:
    benchmark: str  # gemm, conv, rnn, sparse, allreduce, alexnet, resnet, layerwise or winograd
    label: str  # tells equal problems apart; it may be the user's own text
    problem: str  # the whole shape, batch size included
    mode: str  # inference or training
    precision: str
    part: str  # forward, backward, backward_data or backward_weights; backward is the last two in one call
    backend: str
    status: Status = "ok"  # only an ok row has samples
    reason: str = ""  # why it is not ok
    device: str = "cpu"  # or gpu
    threads: int = 1
    samples: tuple[float, ...] = ()  # seconds for a call, one for each round; a case's back ends share their rounds
    calls: int = 0  # in each sample
    derived: str = ""  # how the samples were computed, if they were not measured
    flop: int = 0
    flop_rule: str = ""
    bytes: int = 0  # of the operands and results, each counted once
    peak_gflops: float | None = None
    algorithm: str = ""
    error: float | None = None  # the check's, relative
    tolerance: float | None = None
    checked: str = ""  # all, or sample
    network: str = ""  # its name, in the rows of a whole network and in those of its layers
    layer: str = ""  # conv, linear, batchnorm, maxpool, avgpool, relu or add; empty for a whole network
    count: int = 1  # how often the network has this layer
    shape: dict[str, int | float | str] = field(default_factory=dict)
    sensors: Sensors = field(default_factory=dict)  # just after the problem's last round
    # Since version 2:
    peak_rule: str = ""  # how `peak_gflops` was found
    cpus: int = 0  # that the suite was allowed to run on
    other_load: float | None = None  # how many of them other programs kept busy during the rounds, on average

    @property
    def is_native(self) -> bool:
        """This is also true of native's variants, and of a name to which a report has added a file's."""
        return self.backend.startswith("native")

    @property
    def case(self) -> Case:
        return Case(self.benchmark, self.label, self.problem, self.mode, self.precision, self.part)

    @property
    def median(self) -> float | None:
        return statistics.median(self.samples) if self.samples else None

    @property
    def spread(self) -> float | None:
        """The interquartile range, over the median."""
        if len(self.samples) < 2 or not self.median:
            return None
        low, _, high = statistics.quantiles(self.samples, method="inclusive")
        return (high - low) / self.median

    @property
    def is_busy(self) -> bool:
        """Other programs may use half of the CPUs that the row left idle, since two CPUs often share a core."""
        idle = max(self.cpus - (self.threads if self.device == "cpu" else 1), 0)
        return (self.other_load or 0) > _BACKGROUND_LOAD + _LOAD_OF_EACH_CPU * self.cpus + idle / 2

    @property
    def is_unstable(self) -> bool:
        return len(self.samples) > 2 and (self.spread or 0) > UNSTABLE_SPREAD

    @property
    def warning(self) -> str:
        return ", ".join(["busy"] * self.is_busy + ["unstable"] * self.is_unstable)

    @property
    def rate_unit(self) -> str:
        """The unit of `gflops` and `peak_gflops`."""
        return rate_unit(self.precision)

    @property
    def gflops(self) -> float | None:
        return self.flop / self.median / 1e9 if self.flop and self.median else None

    @property
    def share_of_peak(self) -> float | None:
        return self.gflops / self.peak_gflops if self.gflops and self.peak_gflops else None


def rate_unit(precision: str) -> str:
    return "GOP/s" if precision.startswith("int") else "GFLOP/s"


class Results(NamedTuple):
    runs: list[Run]  # the first, and one for each --resume
    rows: list[Row]
