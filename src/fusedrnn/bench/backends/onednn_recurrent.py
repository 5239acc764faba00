"""A stack of recurrent layers as oneDNN's primitives, one for each layer, in any precision that it has."""

import math
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import numpy as np

from fusedrnn.backends.onednn.primitives import DST, SRC, WORKSPACE, Scales
from fusedrnn.backends.onednn.recurrent import BIAS, DIFF, PYTORCH_ORDER, WEIGHTS_HH, WEIGHTS_IH, Problem, primitive_for
from fusedrnn.backends.onednn.weights import gradient_of, weights_by_layer
from fusedrnn.bench.backends.base import ONE_BACKWARD_PASS, Prepared
from fusedrnn.bench.backends.onednn_calls import Call, Tensor
from fusedrnn.bench.backends.streaming import in_turn, streamed, zero
from fusedrnn.bench.checking import LARGEST_INT8_WEIGHT, Array
from fusedrnn.bench.problems.base import BACKWARD, DATA, FORWARD, WEIGHTS
from fusedrnn.bench.problems.rnn import Rnn
from fusedrnn.bench.timing import Work
from fusedrnn.runtime.memory import allocate

_MATRICES = (WEIGHTS_IH, WEIGHTS_HH)
_INT8_MEANING = "; 7-bit weights, and inputs and states rounded to uint8 by scales found beforehand"


class _Layer:
    """A layer's forward primitive, and the tensors that it reads and writes, by argument."""

    def __init__(self, rnn: Rnn, problem: Problem, x: Tensor, weights: dict[int, Array], ranges: list[float]) -> None:
        """In int8, `ranges` has the largest magnitudes of the layer's input and output, and otherwise nothing."""
        self.problem, self.x_scales, scales = problem, None, None
        types = {WEIGHTS_IH: rnn.precision, WEIGHTS_HH: rnn.precision}
        if ranges:
            # oneDNN takes one scale for x and h. x is rounded by a scale of its own, which its weights make up for.
            # Both matrices share scales too, so a very small h gives up some bits, or its weights would have none left.
            ranges = [ranges[0], max(ranges[1], math.sqrt(ranges[0] * ranges[1]) / 2)]
            weights = weights | {WEIGHTS_IH: weights[WEIGHTS_IH] * np.float32(ranges[0] / ranges[1])}
            largest = np.max([np.abs(weights[number]).max(axis=(0, 1, 2)) for number in _MATRICES], axis=0)
            self.x_scales, scales = (Scales(127 / each, LARGEST_INT8_WEIGHT / largest) for each in ranges)
            types[SRC] = "uint8"
        else:
            types |= dict.fromkeys((SRC, SRC + 1, DST, DST + 1), rnn.precision)
        self.types = types
        self.primitive = primitive_for(problem, "training" if rnn.training else "inference", types, scales=scales)

        def zeros(*numbers: int) -> dict[int, Tensor]:
            shapes = problem.shapes()
            return {n: Tensor.zeros(shapes[n], types.get(n, "float32")) for n in numbers if n in shapes}

        self.inputs = {SRC: x, BIAS: Tensor.of(weights[BIAS], "float32")} | zeros(SRC + 1, SRC + 2)
        self.results = zeros(DST, DST + 1, DST + 2)
        for number in _MATRICES:
            self.inputs[number] = (
                Tensor.of(weights[number], rnn.precision, PYTORCH_ORDER)
                if rnn.training
                else Tensor.of(weights[number], "float32").packed(self.primitive.layout(number), scales)
            )
        if rnn.training:
            layout = self.primitive.layout(WORKSPACE)
            self.results[WORKSPACE] = Tensor((layout.size,), "uint8", layout, allocate(layout.size))

    def add_forward(self, call: Call, swap_states: bool = False) -> None:
        inputs, results = dict(self.inputs), dict(self.results)
        for index in (1, 2):
            if swap_states and SRC + index in inputs:
                inputs[SRC + index], results[DST + index] = results[DST + index], inputs[SRC + index]
        call.add(self.primitive, inputs, results, scales=self.x_scales)

    def add_backward(self, call: Call, dy: Tensor) -> dict[int, Tensor]:
        """Returns the gradients of the inputs, by the inputs' arguments. They are float32 in every precision."""
        primitive = primitive_for(self.problem, "backward", self.types, forward=self.primitive)
        final = [number for number in (DST + 1, DST + 2) if number in self.results]
        arriving = {DIFF + DST: dy} | {DIFF + n: Tensor.zeros(self.results[n].shape, "float32") for n in final}
        found = {
            number: Tensor.zeros(tensor.shape, "float32", PYTORCH_ORDER if number in _MATRICES else None)
            for number, tensor in self.inputs.items()
        }
        results, sums = {DIFF + n: each for n, each in found.items()}, [DIFF + n for n in (*_MATRICES, BIAS)]
        call.add(primitive, self.inputs | self.results | arriving, results, sums)
        return found


class BoundStack:
    """A stack on bound buffers. Its input and output are in the problem's precision, or for int8 in float32."""

    def __init__(self, rnn: Rnn, threads: int, resources: ExitStack) -> None:
        self._rnn, self._resources, self._layers = rnn, resources, list[_Layer]()
        source, ranges = rnn.layer("reference"), _calibrated(rnn, threads) if rnn.precision == "int8" else []
        self._stack = source._stack
        x = Tensor.of(rnn.x(), rnn.precision.replace("int8", "float32"))
        self.sequences = [x]  # the input, and each layer's output
        for number, weights in enumerate(weights_by_layer(self._stack, list(source.params.values()))):
            problem = Problem.of(self._stack, self.sequences[-1].shape, threads)
            self._layers.append(_Layer(rnn, problem, self.sequences[-1], weights.plain(), ranges[number : number + 2]))
            self.sequences.append(self._layers[-1].results[DST])

    def forward(self, swap_states: bool = False) -> Call:
        call = Call(self._resources)
        for layer in self._layers:
            layer.add_forward(call, swap_states)
        return call

    def prepare(self) -> Prepared:
        rnn, (x, *_, y) = self._rnn, self.sequences
        algorithm = self._layers[0].primitive.implementation + ", on bound buffers" * rnn.stream
        call = in_turn([self.forward(), self.forward(swap_states=True)]) if rnn.stream else self.forward()
        work = Work(call, lambda _: [y.read()], algorithm=algorithm + _INT8_MEANING * (rnn.precision == "int8"))
        if rnn.stream:
            tensors = [layer.inputs | layer.results for layer in self._layers]
            states = [each[n].memory for each in tensors for n in each.keys() & {SRC + 1, SRC + 2, DST + 1, DST + 2}]
            return streamed(rnn, work, x.write, partial(zero, states))
        if not rnn.training:
            return {FORWARD: work}
        return {FORWARD: work, BACKWARD: self._backward(work), DATA: ONE_BACKWARD_PASS, WEIGHTS: ONE_BACKWARD_PASS}

    def _backward(self, forward: Work) -> Work:
        """A backward pass spoils the workspace, so a forward pass comes before each."""
        call, dy, found = Call(self._resources), Tensor.of(self._rnn.dy(), "float32"), list[dict[int, Tensor]]()
        for layer in reversed(self._layers):
            found.insert(0, layer.add_backward(call, dy))
            dy = found[0][SRC]

        def gradients(_: object) -> list[Array]:
            layers = [{BIAS: each[BIAS].read()} | {n: _as_rows(each[n]) for n in _MATRICES} for each in found]
            parameters = self._stack.parameters()
            return [dy.read(), *(gradient_of(self._stack, p.kind, p.direction, layers[p.layer]) for p in parameters)]

        meaning = "; float32 gradients" * (self._rnn.precision != "float32")
        return Work(call, gradients, forward.call, forward.algorithm + meaning)


def _as_rows(matrix: Tensor) -> Array:
    """Returns a float32 matrix that is in PyTorch's order, as (D, G * H, I)."""
    _, directions, columns, *_ = matrix.shape
    return matrix.memory.view(np.float32).reshape(directions, -1, columns).copy()


def _calibrated(rnn: Rnn, threads: int) -> list[float]:
    """Returns the largest magnitude of the input and of each layer's output, in a float32 run on the checked input."""
    shape = rnn.shape._replace(timesteps=len(rnn.frames())) if rnn.stream else rnn.shape
    with ExitStack() as resources:
        stack = BoundStack(replace(rnn, shape=shape, precision="float32", stream=False), threads, resources)
        stack.forward()()
        return [float(np.abs(sequence.read()).max()) for sequence in stack.sequences]
