"""SciPy's CSR product, which has one thread, and NumPy's as its dense twin."""

import scipy.sparse

from fusedrnn.bench.backends import numpy
from fusedrnn.bench.backends.base import Backend, Prepared
from fusedrnn.bench.problems.base import FORWARD
from fusedrnn.bench.problems.products import Sparse
from fusedrnn.bench.timing import Work


class SciPy(Backend):
    def versions(self) -> dict[str, str]:
        return {"SciPy": scipy.__version__}

    def sparse(self, problem: Sparse) -> Prepared:
        a, b = problem.operands()
        if self.variant:
            return numpy.matmul(a, b)
        self.threads = 1  # for the row to report
        compressed = scipy.sparse.csr_array(a)
        return {FORWARD: Work(lambda: compressed @ b, algorithm="CSR")}
