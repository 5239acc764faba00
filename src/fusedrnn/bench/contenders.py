"""Each library, called in its fastest way. A library is imported only in the process that times it."""

import os
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np

import fusedrnn
from fusedrnn.bench.problem import GATES, Call, Problem

_ONNX_GATE_ORDER = {"GRU": [1, 0, 2], "LSTM": [0, 3, 1, 2]}


class Contender(NamedTuple):
    name: str
    prepare: Callable[[Problem, int], Call]  # given a number of threads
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
    from onnx import TensorProto, helper, numpy_helper

    def reordered(kind: str) -> np.typing.NDArray[np.float32]:
        gates = np.split(parameters[f"{kind}_l0"], GATES[problem.cell])
        return np.concatenate([gates[gate] for gate in _ONNX_GATE_ORDER[problem.cell]])[None]

    parameters = problem.parameters()
    biases = np.concatenate([reordered("bias_ih"), reordered("bias_hh")], axis=1)
    constants = {"W": reordered("weight_ih"), "R": reordered("weight_hh"), "B": biases}
    variant = {"linear_before_reset": 1} if problem.cell == "GRU" else {}
    graph = helper.make_graph(
        [helper.make_node(problem.cell, ["X", *constants], ["Y"], hidden_size=problem.width, **variant)],
        problem.cell,
        [helper.make_tensor_value_info("X", TensorProto.FLOAT, (problem.steps, problem.batch, problem.width))],
        [helper.make_tensor_value_info("Y", TensorProto.FLOAT, (problem.steps, 1, problem.batch, problem.width))],
        [numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    return bytes(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 14)], ir_version=8).SerializeToString()
    )


def _onnxruntime(problem: Problem, threads: int) -> Call:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(_onnx_model(problem), options, providers=["CPUExecutionProvider"])
    x = problem.sequence()
    y = np.empty_like(x)[:, None]
    binding = session.io_binding()
    binding.bind_cpu_input("X", x)
    binding.bind_output("Y", "cpu", 0, np.float32, y.shape, y.ctypes.data)

    def infer(_bound: object = x) -> list[object]:
        session.run_with_iobinding(binding)
        return [y]

    return infer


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
