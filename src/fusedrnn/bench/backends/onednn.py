"""oneDNN's primitives. Operands come and go in plain layouts, so reorders are timed, except a constant's."""

import ctypes
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fusedrnn.backends.onednn.library import library
from fusedrnn.backends.onednn.primitives import DST, SRC, Layout, Primitive, any_layout, dense, reorder
from fusedrnn.backends.onednn.recurrent import DIFF
from fusedrnn.bench.backends.base import ONE_BACKWARD_PASS, Prepared, Unsupported
from fusedrnn.bench.backends.recurrent import Recurrent, gradients
from fusedrnn.bench.backends.streaming import in_turn, streamed, zero
from fusedrnn.bench.checking import Array
from fusedrnn.bench.problems.base import BACKWARD, DATA, FORWARD, WEIGHTS, Problem
from fusedrnn.bench.problems.conv import Conv
from fusedrnn.bench.problems.products import Gemm
from fusedrnn.bench.problems.rnn import Rnn
from fusedrnn.bench.timing import Work
from fusedrnn.runtime.memory import allocate

# From dnnl_types.h
_WEIGHTS, _DIRECT, _TRAINING, _INFERENCE = 33, 1, 64, 96
_OTHER_STATE = {one + index: other + index for one, other in [(SRC, DST), (DST, SRC)] for index in (1, 2)}


class _Operand(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    order: Sequence[int] | None = None  # of the axes in memory
    values: Array | None = None  # None for a result
    constant: bool = False

    @property
    def plain(self) -> Layout:
        return dense(self.shape, self.order, self.dtype)

    @property
    def free(self) -> Layout:
        return any_layout(self.shape, self.dtype)


class OneDnn(Recurrent):
    library, engine, algorithm = "oneDNN", "onednn", "through fusedrnn's layer"
    precisions, tries_one_thread = ("float32", "float16", "bfloat16", "int8"), True

    def __init__(self, variant: str, threads: int) -> None:
        super().__init__(variant, threads)
        try:
            self._dnnl = library()
        except ImportError as error:
            raise Unsupported(str(error)) from None

    def versions(self) -> dict[str, str]:
        return {"oneDNN": self._dnnl.version}

    def prepare(self, problem: Problem) -> Prepared:
        if problem.kind == "rnn" and problem.precision != "float32":
            raise Unsupported("fusedrnn calls oneDNN's recurrent primitives only in float32")
        self._held.enter_context(self._dnnl.threads(self.threads))
        try:
            return super().prepare(problem)
        except ValueError as error:
            if "cannot run" not in str(error):
                raise
            raise Unsupported(str(error).partition(":")[0].replace("this problem", problem.precision)) from None

    def rnn(self, problem: Rnn) -> Prepared:
        if problem.training:
            return super().rnn(problem)
        engine = problem.layer(self.engine).freeze()._engine
        layers = list(engine.inference_steps(problem.x(), self.threads))
        self._held.callback(lambda kept: None, engine)  # keeps its weights alive until `release`
        ways = [layers, [(primitive, _swapped(arrays)) for primitive, arrays in layers]][: 1 + problem.stream]
        calls = [partial(_run, [self._bind(*layer) for layer in way], layers[-1][1][DST]) for way in ways]
        work = Work(in_turn(calls), algorithm=layers[0][0].implementation + ", on bound buffers" * problem.stream)
        if not problem.stream:
            return {FORWARD: work}
        states = [arrays[number] for _, arrays in layers for number in _OTHER_STATE if number in arrays]
        return streamed(problem, work, partial(np.copyto, layers[0][1][SRC]), partial(zero, states))

    def _backward(self, layer: Any, x: Array, dy: Array) -> Prepared:
        """A backward pass spoils its tape."""
        tapes: list[Any] = []
        whole = Work(lambda: layer.backward(tapes.pop(), dy), gradients, lambda: tapes.append(layer.forward(x)[2]))
        return {BACKWARD: whole._replace(algorithm=self.algorithm), DATA: ONE_BACKWARD_PASS, WEIGHTS: ONE_BACKWARD_PASS}

    def gemm(self, problem: Gemm) -> Prepared:
        (m, n, k, a_t, b_t), (left, right), types = problem.shape, problem.operands(), _types(problem)
        x = _Operand((n, k), types[0], (1, 0) if b_t else None, left)
        w = _Operand((k, m), types[1], (1, 0) if a_t else None, right, constant=not problem.training)
        y = _Operand((n, m), types[2])
        primitive = Primitive("matmul", self._dnnl.engine, x.plain, w.free if w.constant else w.plain, None, y.plain)
        return {FORWARD: self._work(primitive, {SRC: x, _WEIGHTS: w}, DST, y)}

    def conv(self, problem: Conv) -> Prepared:
        given, order = problem.operands(), (0, 2, 3, 1) if problem.channels_last else None
        x, w, y = (
            _Operand(problem.shapes[name], dtype, order, given.get(name), constant=name == "w" and not problem.training)
            for name, dtype in zip("xwy", _types(problem), strict=True)
        )
        geometry = [(ctypes.c_int64 * 12)(*pair) for pair in (problem.stride, (0, 0), problem.pad, problem.pad)]
        engine, with_bias = self._dnnl.engine, (_DIRECT, x.free, w.free, None, y.free, *geometry)
        forward = Primitive("convolution_forward", engine, _TRAINING if problem.training else _INFERENCE, *with_bias)
        found = {FORWARD: self._work(forward, {SRC: x, _WEIGHTS: w}, DST, y)}
        if problem.training:
            hint = forward.description
            data = Primitive("convolution_backward_data", engine, _DIRECT, x.free, w.free, y.free, *geometry, hint)
            weights = Primitive("convolution_backward_weights", engine, *with_bias, hint)
            found[DATA] = self._work(data, {DIFF + DST: y, _WEIGHTS: w}, DIFF + SRC, x)
            found[WEIGHTS] = self._work(weights, {SRC: x, DIFF + DST: y}, DIFF + _WEIGHTS, w)
        return found

    def _work(self, primitive: Primitive, inputs: dict[int, _Operand], argument: int, result: _Operand) -> Work:
        steps: list[Callable[[], None]] = []
        arrays = {}
        for number, operand in inputs.items():
            layout = primitive.layout(number) if operand.constant else operand.plain
            arrays[number] = _imported(operand, layout)
            if not layout.same_as(wanted := primitive.layout(number)):
                source, arrays[number] = arrays[number], allocate(wanted.size)
                steps.append(self._bind(reorder(layout, wanted), {SRC: source, DST: arrays[number]}))

        produced = primitive.layout(argument)
        output = arrays[argument] = allocate(produced.size)
        steps.append(self._bind(primitive, arrays))
        if not produced.same_as(result.plain):
            output = allocate(result.plain.size)
            steps.append(self._bind(reorder(produced, result.plain), {SRC: arrays[argument], DST: output}))

        return Work(partial(_run, steps, output), partial(_exported, result), algorithm=primitive.implementation)

    def _bind(self, primitive: Primitive, arrays: dict[int, Array]) -> Callable[[], None]:
        return self._held.enter_context(primitive.bound(arrays))


def _run(steps: Sequence[Callable[[], None]], output: Array) -> Array:
    for step in steps:
        step()
    return output


def _swapped(arrays: dict[int, Array]) -> dict[int, Array]:
    return {_OTHER_STATE.get(number, number): array for number, array in arrays.items()}


def _types(problem: Problem) -> tuple[str, ...]:
    """Of the input, the weights and the output."""
    return ("uint8", "int8", "int32") if problem.precision == "int8" else (problem.precision,) * 3


def _imported(operand: _Operand, layout: Layout) -> Array:
    values, memory = np.ascontiguousarray(operand.values), allocate(layout.size)
    reorder(dense(operand.shape, dtype=values.dtype.name), layout).run({SRC: values, DST: memory})
    return memory


def _exported(operand: _Operand, memory: Array) -> list[Array]:
    values = np.empty(operand.shape, "int32" if operand.dtype == "int32" else "float32")
    reorder(operand.plain, dense(operand.shape, dtype=values.dtype.name)).run({SRC: memory, DST: values})
    return [values]
