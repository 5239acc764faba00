"""Dense and sparse matrix products."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusedrnn.bench.checking import FULLY_CHECKED_FLOP, Array, Probe, pick, sample_axis, tolerance
from fusedrnn.bench.problems.base import ELEMENT_BYTES, FORWARD, Expected, Problem
from fusedrnn.bench.shapes.kinds import GemmShape, SparseShape

_SAMPLED_SIDE = 48


class _Matmul(Problem):
    shape: GemmShape | SparseShape

    @property
    def elements(self) -> int:
        m, n, k = self.shape[:3]
        return m * k + k * n + m * n

    @abstractmethod
    def operands(self) -> tuple[Array, Array]: ...

    def expected(self, oracle: str) -> Expected:
        left, right = self.operands()
        (rows, k), columns = left.shape, right.shape[1]
        most = _SAMPLED_SIDE if 2 * rows * columns * k > FULLY_CHECKED_FLOP else max(rows, columns)
        index = (sample_axis(rows, most), sample_axis(columns, most))
        exact = pick(left, index[:1]) @ pick(right, (None, index[1]))
        return {FORWARD: [Probe((rows, columns), index, exact, tolerance(self.precision, k))]}


@dataclass(frozen=True)
class Gemm(_Matmul):
    """BLAS's column-major C = op(A) op(B), where A holds the weights. In NumPy's order that is C' = B' A'."""

    kind, flop_rule = "gemm", "2 m n k"
    shape: GemmShape

    @property
    def description(self) -> str:
        m, n, k, a_t, b_t = self.shape
        return f"m={m} n={n} k={k} {'NT'[a_t]}{'NT'[b_t]}"

    @property
    def forward_flop(self) -> int:
        return 2 * self.shape.m * self.shape.n * self.shape.k

    def details(self) -> dict[str, Any]:
        return {"shape": {name: int(value) for name, value in self.shape._asdict().items()}}

    def operands(self) -> tuple[Array, Array]:
        """Returns the (n, k) input and the (k, m) weights. A transposed one is a view."""
        m, n, k, a_t, b_t = self.shape
        x = self.operand("x", (k, n), weight=False).T if b_t else self.operand("x", (n, k), weight=False)
        return x, self.operand("w", (m, k), weight=True).T if a_t else self.operand("w", (k, m), weight=True)


@dataclass(frozen=True)
class Sparse(_Matmul):
    """A sparse (m, k) matrix times a dense (k, n) one, or a vector where n is 1."""

    kind, flop_rule = "sparse", "2 n for each non-zero, also where the product is dense"
    shape: SparseShape

    @property
    def description(self) -> str:
        return "m={} n={} k={} sparsity={}".format(*self.shape)

    @property
    def _non_zeros(self) -> int:
        """The expected number of non-zeros."""
        return max(1, round(self.shape.m * self.shape.k * (1 - self.shape.sparsity)))

    @property
    def forward_flop(self) -> int:
        return 2 * self._non_zeros * self.shape.n

    def bytes(self, part: str) -> int:
        m, n, k, _ = self.shape
        return (self._non_zeros + k * n + m * n) * ELEMENT_BYTES[self.precision] + (self._non_zeros + m) * 4

    def details(self) -> dict[str, Any]:
        return {"shape": self.shape._asdict()}

    def operands(self) -> tuple[Array, Array]:
        """Returns both matrices dense, since each back end compresses the first in its own way."""
        m, n, k, sparsity = self.shape
        a = self.operand("a", (m, k), weight=True)
        a *= np.random.default_rng(0).random((m, k), np.float32) >= sparsity
        return a, self.operand("b", (k, n), weight=False)
