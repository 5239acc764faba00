"""NumPy's matmul, which calls its BLAS. The BLAS takes its number of threads from the environment."""

from functools import partial

import numpy as np

from fusedrnn.bench.backends.base import Backend, Prepared
from fusedrnn.bench.checking import Array
from fusedrnn.bench.problems.base import FORWARD
from fusedrnn.bench.problems.products import Gemm
from fusedrnn.bench.timing import Work

_BLAS = np.show_config("dicts").get("Build Dependencies", {}).get("blas", {})


class NumPy(Backend):
    def versions(self) -> dict[str, str]:
        return {"BLAS": f"{_BLAS.get('name')} {_BLAS.get('version')}"}

    def gemm(self, problem: Gemm) -> Prepared:
        return matmul(*problem.operands())


def matmul(left: Array, right: Array) -> Prepared:
    result = np.full((len(left), right.shape[1]), np.nan, np.float32)
    return {FORWARD: Work(partial(np.matmul, left, right, result), algorithm=str(_BLAS.get("name", "")))}
