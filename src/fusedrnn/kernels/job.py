"""A call's work, laid out once for the scheduler and then run any number of times, from any thread."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fusedrnn.jit.records import Address, Words
from fusedrnn.kernels import scheduler
from fusedrnn.kernels.race import Race
from fusedrnn.kernels.team import TEAM_SLOT, Team, launcher, no_helpers, team_for
from fusedrnn.runtime import system
from fusedrnn.runtime.memory import ALIGNMENT, Arena, return_scratch, take_scratch

SCRATCH_SLOT = TEAM_SLOT + 1
FIRST_SLOT = SCRATCH_SLOT + 1  # of the arrays given to `Job.run`

LEG_CYCLES = 4e8  # about 0.2 s
_UNEVENNESS = 32  # a phase that multiplies a whole chunk can be about this much longer than the average one
_BREAK_AFTER_NS = 300_000_000
_DOUBTFUL_CYCLES = 30_000  # if each thread has less to do between meetings, the helpers have to prove their worth
_SHORT_CYCLES = 4e6  # and so they do in any job as short as this


class Chain(NamedTuple):
    """See scheduler.py."""

    task: int
    arguments: Words
    cycles: float  # an estimate of how long it takes
    phases: int = 1
    items: int = 1
    shares: int = 1
    period: int = 1


class Scratch(Arena):
    def address(self, size: int) -> Address:
        return Address(SCRATCH_SLOT, self.reserve(size))


class _Piece(NamedTuple):
    """Some of a chain's phases."""

    chain: Chain
    arguments: int
    begin: int
    end: int


def _may_break_off(leg: list[list[_Piece]]) -> bool:
    """Only if a phase may outlast a leg, since a lone thread must then take items one by one. The clock is Linux's."""
    chains = (piece.chain for wave in leg for piece in wave)
    return system.LINUX and any(c.items > 1 and c.cycles * _UNEVENNESS > c.phases * LEG_CYCLES for c in chains)


def _resumed(leg: NDArray[np.int64]) -> NDArray[np.int64]:
    """The same leg, which leaves its chains' counters as they are."""
    resumed = leg.copy()
    resumed[scheduler.Leg.word_of("counter_count")] = 1
    return resumed


class Job:
    def __init__(
        self,
        waves: Sequence[Sequence[Chain]],
        threads: int,
        scratch: Scratch,
        workspace_bytes: int = 0,
        doubtful_cycles: float = _DOUBTFUL_CYCLES,
        follows: Race | None = None,
    ):
        """`follows` is the race of the job whose results this one reads, from the caches of the cores that ran it."""
        self.threads = threads
        self._tables: list[NDArray[np.int64]] = []
        legs = self._cut_into_legs(waves)

        scratch.rewind(scratch.size)
        workspace_bytes = -(-workspace_bytes // ALIGNMENT) * ALIGNMENT
        workspaces = scratch.address(threads * workspace_bytes)
        counter_count = 1 + max(sum(piece.chain.shares + 1 for wave in leg for piece in wave) for leg in legs)
        counters = scratch.address(counter_count * ALIGNMENT)
        self.legs = [self._lay_out(leg, counters, workspaces, workspace_bytes) for leg in legs]
        self.may_break_off, self._broke_off_at = any(map(_may_break_off, legs)), counters.offset
        self.scratch_bytes = scratch.size
        self._launch, self._alone = launcher(), no_helpers()

        cycles = sum(chain.cycles for wave in waves for chain in wave)
        meetings = sum(max(chain.phases if chain.shares > 1 else 1 for chain in wave) for wave in waves)
        doubtful = threads > 1 and 0 < cycles < max(_SHORT_CYCLES, doubtful_cycles * threads * meetings)
        self.race, self._follows = follows or (Race() if doubtful else None), follows is not None
        self.for_one_thread: Callable[[], Job | None] = lambda: None  # the same bits, with no work split up

    def run(self, *arrays: NDArray[Any]) -> None:
        race = self.race
        job = (race and race.alone and self.for_one_thread()) or self
        scratch, team = take_scratch(job.scratch_bytes), self.team().words
        start = race and (self._follows or race.wants_sample()) and time.perf_counter()
        for leg in job.legs:
            self._launch(leg, team, scratch, *arrays)
            while job.may_break_off and scratch[job._broke_off_at]:
                self._launch(_resumed(leg), team, scratch, *arrays)
        if race and start:
            if self._follows:
                race.followers_seconds = time.perf_counter() - start
            else:
                race.record(time.perf_counter() - start)
        return_scratch(scratch)

    def team(self) -> Team:
        """For the next call."""
        return self._alone if self.threads == 1 or (self.race and self.race.alone) else team_for(self.threads)

    def _keep(self, words: Words) -> int:
        self._tables.append(np.array(words, np.int64))
        return self._tables[-1].ctypes.data

    def _cut_into_legs(self, waves: Sequence[Sequence[Chain]]) -> list[list[list[_Piece]]]:
        legs: list[list[list[_Piece]]] = []
        room = 0.0
        for wave in waves:
            arguments = [self._keep(chain.arguments) for chain in wave]
            cycles = sum(chain.cycles for chain in wave) / self.threads
            count = min(math.ceil(cycles / LEG_CYCLES), max(chain.phases for chain in wave)) or 1
            for index in range(count):
                if cycles / count >= room:
                    legs.append([])
                    room = LEG_CYCLES
                room -= cycles / count
                legs[-1].append(
                    [
                        _Piece(chain, address, chain.phases * index // count, chain.phases * (index + 1) // count)
                        for chain, address in zip(wave, arguments, strict=True)
                    ]
                )
        return legs

    def _lay_out(
        self, leg: list[list[_Piece]], counters: Address, workspaces: Address, workspace_bytes: int
    ) -> NDArray[np.int64]:
        waves: list[Words] = []
        chains: list[Words] = []
        counter_count = 1
        for wave in leg:
            waves.append(scheduler.Wave.pack(first_chain=len(chains), chains=len(wave)))
            for chain, arguments, begin, end in wave:
                chains.append(
                    scheduler.Chain.pack(
                        task=chain.task,
                        arguments=arguments,
                        begin=begin,
                        end=end,
                        items=chain.items,
                        shares=chain.shares,
                        period=chain.period,
                        counters=counters.plus(counter_count * ALIGNMENT),
                    )
                )
                counter_count += chain.shares + 1
        return np.array(
            scheduler.Leg.pack(
                threads=self.threads,
                wave_count=len(waves),
                break_after=_BREAK_AFTER_NS * _may_break_off(leg),
                counters=counters,
                counter_count=counter_count,
                workspaces=workspaces,
                workspace_bytes=workspace_bytes,
                waves=waves,
                chains=chains,
            ),
            np.int64,
        )
