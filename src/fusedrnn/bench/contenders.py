"""Each library, called in its fastest way. A library is imported only in the process that times it."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np

import fusedrnn
from fusedrnn.bench.problem import Array, Call, Problem


class Contender(NamedTuple):
    name: str
    prepare: Callable[[Any, int], Call]  # given a problem and a number of threads
    needs: tuple[str, ...] = ()  # only peers have needs, and only they are tried on one thread too
    trains: bool = True

    @property
    def installed(self) -> bool:
        return all(find_spec(module) for module in self.needs)


def _fusedrnn(backend: str, problem: Problem, threads: int) -> Call:
    fusedrnn.set_num_threads(threads)
    layer = getattr(fusedrnn, problem.cell)(problem.width, problem.width, backend=backend)
    layer.load_state_dict(problem.parameters())
    frozen, x, dy = layer.freeze(), problem.sequence(), problem.sequence(seed=2)

    def train() -> list[object]:
        y, _, tape = layer.forward(x)
        grads = layer.backward(tape, dy)
        return [y, grads.x, *grads.params.values()]

    return train if problem.training else lambda: frozen(x)[:1]


def _pytorch(problem: Problem, threads: int) -> Call:
    import torch

    module = getattr(torch.nn, problem.cell)(problem.width, problem.width)
    module.load_state_dict({name: torch.from_numpy(array) for name, array in problem.parameters().items()})
    x, dy = (torch.from_numpy(problem.sequence(seed)) for seed in (1, 2))
    torch.set_num_threads(threads)

    def infer() -> list[object]:
        with torch.inference_mode():
            return [module(x)[0]]

    def train() -> list[object]:
        y, _ = module(x.requires_grad_())
        return [y.detach(), *torch.autograd.grad(y, [x, *module.parameters()], dy)]

    return train if problem.training else infer


def _onnx_model(problem: Problem) -> bytes:
    from onnx import helper

    from fusedrnn.onnx import nodes

    layer = getattr(fusedrnn, problem.cell)(problem.width, problem.width, backend="reference")
    layer.load_state_dict(problem.parameters())
    node = helper.make_node(problem.cell, ["X", "W", "R", "B"], ["Y"], **nodes.attributes_of(layer._stack))
    steps, batch, width = problem.steps, problem.batch, problem.width
    return single_node_model(node, nodes.weights_of(layer, 0), (steps, batch, width), (steps, 1, batch, width))


def single_node_model(node: Any, weights: Mapping[str, Array], x: tuple[int, ...], y: tuple[int, ...]) -> bytes:
    """From X to Y, of these shapes."""
    from onnx import TensorProto, helper, numpy_helper

    ends = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)] for name, shape in {"X": x, "Y": y}.items())
    graph = helper.make_graph([node], "node", *ends, [numpy_helper.from_array(a, name) for name, a in weights.items()])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 14)], ir_version=8)
    return bytes(model.SerializeToString())


def onnxruntime_call(model: bytes, x: Array, y_shape: tuple[int, ...], threads: int) -> Call:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    y = np.empty(y_shape, np.float32)
    binding = session.io_binding()
    binding.bind_cpu_input("X", x)
    binding.bind_output("Y", "cpu", 0, np.float32, y.shape, y.ctypes.data)

    def infer(_bound: object = x) -> list[object]:
        session.run_with_iobinding(binding)
        return [y]

    return infer


def _onnxruntime(problem: Problem, threads: int) -> Call:
    x = problem.sequence()
    return onnxruntime_call(_onnx_model(problem), x, x[:, None].shape, threads)


def _openvino(problem: Problem, threads: int) -> Call:
    os.environ["CI"] = "true"  # which turns its telemetry off
    import openvino

    core, options = openvino.Core(), {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
    request = core.compile_model(core.read_model(_onnx_model(problem)), "CPU", options).create_infer_request()
    feed = {"X": problem.sequence()}
    return lambda: [request.infer(feed, share_inputs=True, share_outputs=True)[0]]


NATIVE = Contender("fusedrnn", partial(_fusedrnn, "native"))
REFERENCE = Contender("unfused", partial(_fusedrnn, "reference"))
PEERS = (
    Contender("PyTorch", _pytorch, ("torch",)),
    Contender("ONNX Runtime", _onnxruntime, ("onnxruntime", "onnx"), trains=False),
    Contender("OpenVINO", _openvino, ("openvino", "onnx"), trains=False),
)
