"""oneDNN's primitives. Operands and results are in plain layouts, so reorders are timed, except a constant's."""

import ctypes
from collections.abc import Mapping

from fusedrnn.backends.onednn.library import library
from fusedrnn.backends.onednn.primitives import DST, SRC, Primitive
from fusedrnn.backends.onednn.recurrent import DIFF
from fusedrnn.bench.backends.base import Backend, Prepared, Unsupported
from fusedrnn.bench.backends.onednn_calls import Call, Tensor
from fusedrnn.bench.backends.onednn_recurrent import BoundStack
from fusedrnn.bench.problems.base import DATA, FORWARD, WEIGHTS, Problem
from fusedrnn.bench.problems.conv import Conv
from fusedrnn.bench.problems.products import Gemm
from fusedrnn.bench.problems.rnn import Rnn
from fusedrnn.bench.timing import Work

_WEIGHTS, _DIRECT, _TRAINING, _INFERENCE = 33, 1, 64, 96  # from dnnl_types.h


class OneDnn(Backend):
    tries_one_thread = True

    def __init__(self, variant: str, threads: int) -> None:
        super().__init__(variant, threads)
        try:
            self._dnnl = library()
        except ImportError as error:
            raise Unsupported(str(error)) from None

    def versions(self) -> dict[str, str]:
        return {"oneDNN": self._dnnl.version}

    def apply_threads(self) -> None:
        self._dnnl.set_threads(self.threads)

    def prepare(self, problem: Problem) -> Prepared:
        try:
            return super().prepare(problem)
        except ValueError as error:
            if "cannot run" not in str(error):
                raise
            reason = str(error).partition(":")[0]
            raise Unsupported(reason.replace("this problem", f"this in {problem.precision}")) from None

    def rnn(self, problem: Rnn) -> Prepared:
        return BoundStack(problem, self.threads, self._resources).prepare()

    def gemm(self, problem: Gemm) -> Prepared:
        (m, n, _, a_t, b_t), (left, right), types = problem.shape, problem.operands(), _types(problem)
        x, w = Tensor.of(left, types[0], (1, 0) if b_t else None), Tensor.of(right, types[1], (1, 0) if a_t else None)
        y, weights = Tensor.zeros((n, m), types[2]), w.layout if problem.training else w.free
        primitive = Primitive("matmul", self._dnnl.engine, x.layout, weights, None, y.layout)
        w = w if problem.training else w.packed(primitive.layout(_WEIGHTS))
        return {FORWARD: self._work(primitive, {SRC: x, _WEIGHTS: w}, DST, y)}

    def conv(self, problem: Conv) -> Prepared:
        types, order = dict(zip("xwy", _types(problem), strict=True)), (0, 2, 3, 1) if problem.channels_last else None
        x, w, *dy = (Tensor.of(values, types[name], order) for name, values in problem.operands().items())
        y = Tensor.zeros(problem.shapes["y"], types["y"], order)
        geometry = [(ctypes.c_int64 * 12)(*pair) for pair in (problem.stride, (0, 0), problem.pad, problem.pad)]
        engine, with_bias = self._dnnl.engine, (_DIRECT, x.free, w.free, None, y.free, *geometry)
        forward = Primitive("convolution_forward", engine, _TRAINING if problem.training else _INFERENCE, *with_bias)
        w = w if problem.training else w.packed(forward.layout(_WEIGHTS))
        found = {FORWARD: self._work(forward, {SRC: x, _WEIGHTS: w}, DST, y)}
        if problem.training:
            hint, (dx, dw) = forward.description, (Tensor.zeros(each.shape, each.dtype, order) for each in (x, w))
            data = Primitive("convolution_backward_data", engine, _DIRECT, x.free, w.free, y.free, *geometry, hint)
            weights = Primitive("convolution_backward_weights", engine, *with_bias, hint)
            found[DATA] = self._work(data, {DIFF + DST: dy[0], _WEIGHTS: w}, DIFF + SRC, dx)
            found[WEIGHTS] = self._work(weights, {SRC: x, DIFF + DST: dy[0]}, DIFF + _WEIGHTS, dw)
        return found

    def _work(self, primitive: Primitive, inputs: Mapping[int, Tensor], argument: int, result: Tensor) -> Work:
        (call := Call(self._resources)).add(primitive, inputs, {argument: result})
        return Work(call, lambda _: [result.read()], algorithm=primitive.implementation)


def _types(problem: Problem) -> tuple[str, ...]:
    """Returns the types of the input, the weights and the output."""
    return ("uint8", "int8", "int32") if problem.precision == "int8" else (problem.precision,) * 3
