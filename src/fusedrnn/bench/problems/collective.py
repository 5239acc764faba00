"""A sum over several processes."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fusedrnn.bench.checking import Array, probe_of, tolerance
from fusedrnn.bench.problems.base import FORWARD, Expected, Problem
from fusedrnn.bench.shapes.kinds import AllReduceShape


@dataclass(frozen=True)
class AllReduce(Problem):
    """Its rate is counted as DeepBench does: the bytes of all ranks, over the time."""

    kind = "allreduce"
    shape: AllReduceShape
    ranks: int = 2

    @property
    def description(self) -> str:
        return f"floats={self.shape.floats} ranks={self.ranks}"

    @property
    def elements(self) -> int:
        return self.shape.floats * self.ranks

    @property
    def memory(self) -> int:
        """The bytes that each rank needs."""
        return self.shape.floats * 24

    def details(self) -> dict[str, Any]:
        return {"shape": {"floats": self.shape.floats, "ranks": self.ranks}}

    def values(self, rank: int) -> Array:
        return self.uniform(f"rank {rank}", [self.shape.floats])

    def expected(self, oracle: str) -> Expected:
        total = np.zeros(self.shape.floats)
        for rank in range(self.ranks):
            total += self.values(rank)
        return {FORWARD: [probe_of(total, tolerance(self.precision, self.ranks, self.ranks))]}
