"""PyTorch on the CPU. The GPU back ends are this with another device."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from fusedrnn.bench.backends.base import ONE_BACKWARD_PASS, Backend, Difference, Prepared, Unsupported
from fusedrnn.bench.backends.streaming import streamed
from fusedrnn.bench.backends.torch_models import CellLoop, CellStream, FlatNetwork, operator_for
from fusedrnn.bench.checking import Array
from fusedrnn.bench.problems.base import BACKWARD, DATA, FORWARD, WEIGHTS, Problem
from fusedrnn.bench.problems.conv import Conv
from fusedrnn.bench.problems.network import Layer, Network
from fusedrnn.bench.problems.products import Gemm, Sparse
from fusedrnn.bench.problems.rnn import Rnn
from fusedrnn.bench.timing import Work

_FUSED_RNNS = {"aten::mkldnn_rnn_layer": "oneDNN", "aten::_cudnn_rnn": "cuDNN", "aten::miopen_rnn": "MIOpen"}
OWN_LOOP = "PyTorch's own loop"


class Torch(Backend):
    tries_one_thread, out_of_memory = True, ("OutOfMemoryError", "can't allocate memory")
    device: ClassVar[str] = "cpu"

    def __init__(self, variant: str, threads: int) -> None:
        super().__init__(variant, threads)
        forbid_lower_precision()
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler announces each start and stop

    def versions(self) -> dict[str, str]:
        return {"PyTorch": str(torch.__version__)}

    def apply_threads(self) -> None:
        torch.set_num_threads(self.threads)

    def prepare(self, problem: Problem) -> Prepared:
        self._resources.enter_context(torch.inference_mode(not problem.training))
        return super().prepare(problem)

    def tensor(self, array: Array, precision: str, channels_last: bool = False) -> Tensor:
        """Copies an array to the device. A transposed matrix keeps its strides."""
        order = torch.channels_last if channels_last and array.ndim == 4 else torch.preserve_format
        return torch.from_numpy(array).to(self.device, getattr(torch, precision), memory_format=order, copy=True)

    def _work(self, call: Callable[[], Any], algorithm: str = "") -> Work:
        return Work(call, arrays, algorithm=algorithm)

    def gemm(self, problem: Gemm) -> Prepared:
        return self.matmul(*(self.tensor(array, problem.precision) for array in problem.operands()))

    def matmul(self, left: Tensor, right: Tensor) -> Prepared:
        integers = left.dtype == torch.int8
        result = left.new_zeros((len(left), right.shape[1]), dtype=torch.int32 if integers else left.dtype)
        return {FORWARD: self._work(partial(torch._int_mm if integers else torch.mm, left, right, out=result))}

    def sparse(self, problem: Sparse) -> Prepared:
        a, b = (self.tensor(array, problem.precision) for array in problem.operands())
        if self.variant == "dense":
            return self.matmul(a, b)
        a = a.to_sparse_csr()
        a = torch.sparse_csr_tensor(a.crow_indices().int(), a.col_indices().int(), a.values(), a.shape)
        y = b.new_zeros((len(a), b.shape[1]))
        if b.shape[1] > 1:
            return {FORWARD: self._work(partial(torch.addmm, y, a, b, beta=0, out=y), "CSR")}
        work = self._work(partial(torch.addmv, y := y[:, 0], a, b[:, 0], beta=0, out=y), "CSR")
        return {FORWARD: work._replace(results=lambda y: arrays(y[:, None]))}

    def conv(self, problem: Conv) -> Prepared:
        x, w, *dy = (self.tensor(a, problem.precision, problem.channels_last) for a in problem.operands().values())
        options = (None, problem.stride, problem.pad, (1, 1), False, (0, 0), 1)
        algorithm = self._conv_library(torch._C._select_conv_backend(x, w, *options).name)
        found = {FORWARD: self._work(partial(torch.convolution, x, w, *options), algorithm)}
        for part in problem.parts[1:]:
            backward, wanted = torch.ops.aten.convolution_backward.default, (part == DATA, part == WEIGHTS, False)
            work = self._work(partial(backward, *dy, x, w, *options, wanted), algorithm)
            found[part] = work._replace(results=partial(_chosen, wanted.index(True)))
        return found

    def _conv_library(self, name: str) -> str:
        return "oneDNN" if name == "Mkldnn" else name

    def network(self, problem: Network) -> Prepared:
        given = problem.inputs() | problem.parameters()
        values = {name: self.tensor(array, problem.precision, problem.channels_last) for name, array in given.items()}
        for node in problem.nodes:
            if node.layer.kind == "batchnorm":  # as in mixed-precision training, and as cuDNN needs
                values |= {name: values[name].float() for name in node.operands[1:]}
        forward = FlatNetwork(problem.nodes, values, problem.training, self._operator)
        found = {FORWARD: Work(forward, arrays)}
        if BACKWARD in problem.parts:
            leaves = [values[name].requires_grad_() for name in problem.differentiated()]
            dy = self.tensor(problem.dy(), problem.precision, problem.channels_last)
            found[BACKWARD] = _backward(forward, leaves, dy)._replace(choices=forward.choices)
        return found

    def _operator(self, layer: Layer, training: bool, *parameters: Tensor) -> Callable[..., Tensor]:
        return operator_for(layer, training, *parameters)

    def rnn(self, problem: Rnn) -> Prepared:
        module = self._rnn_module(problem)
        x = self.tensor(problem.x(), problem.precision.replace("int8", "float32"))
        if problem.stream:
            stream, frame, cell = CellStream(module.cells), x[0], type(module.cells[0])
            path = cell.__name__ + ", dynamic quantisation" * (problem.precision == "int8")
            step = Work(partial(stream.step, frame), arrays, algorithm=path)
            return streamed(problem, step, lambda values: frame.copy_(torch.from_numpy(values)), stream.reset)
        algorithm = "a loop of cells" if self.variant == "unfused" else self._rnn_algorithm(module, x)
        forward = Work(lambda: module(x)[0], arrays, algorithm=algorithm)
        if not problem.training:
            return {FORWARD: forward}

        x, dy = x.requires_grad_(), self.tensor(problem.dy(), problem.precision)
        found: dict[str, Work | Difference | Unsupported] = {
            FORWARD: forward,
            BACKWARD: _backward(forward.call, [x, *module.parameters()], dy, algorithm),
        }
        if algorithm == "oneDNN":
            return found | dict.fromkeys((DATA, WEIGHTS), ONE_BACKWARD_PASS)

        def with_fixed_weights() -> Any:
            y = module.requires_grad_(False)(x)[0]
            module.requires_grad_(True)
            return y

        return found | {DATA: _backward(with_fixed_weights, [x], dy, algorithm), WEIGHTS: Difference(BACKWARD, DATA)}

    def _module(self, name: str, **arguments: Any) -> Any:
        return getattr(torch.nn, name)(**arguments)

    def _rnn_module(self, problem: Rnn) -> Any:
        """cuDNN runs its inference kernels only for a module in `eval`."""
        name, arguments = problem.class_name, problem.arguments()
        module = (
            CellLoop(partial(self._module, f"{name}Cell"), **arguments)
            if self.variant == "unfused" or problem.stream
            else self._module(name, **arguments)
        )
        for parameter, array in zip(module.parameters(), problem.parameters().values(), strict=True):
            parameter.detach().copy_(torch.from_numpy(array))
        module.train(problem.training)
        if problem.precision != "int8":
            return module.to(self.device, getattr(torch, problem.precision))
        return torch.ao.quantization.quantize_dynamic(torch.nn.Sequential(module), dtype=torch.qint8)[0]

    def _rnn_algorithm(self, module: Any, x: Tensor) -> str:
        """PyTorch falls back silently, so this profiles a short call to see what runs."""
        with torch.autograd.profiler.profile() as profile:
            module(x[:2])
        names = {event.name for event in profile.function_events}
        if any("quantized" in name for name in names):
            return "dynamic quantisation"
        return next((library for name, library in _FUSED_RNNS.items() if name in names), OWN_LOOP)


def forbid_lower_precision() -> None:
    """Keeps float32 from running as TF32, and has the half types summed in float32."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    matmul.allow_fp16_reduced_precision_reduction = matmul.allow_bf16_reduced_precision_reduction = False
    if not hasattr(cudnn, "conv"):  # before 2.9
        matmul.allow_tf32 = cudnn.allow_tf32 = False
        return
    for switch in (matmul, *(getattr(cudnn, name) for name in ("conv", "rnn"))):
        switch.fp32_precision = "ieee"


def arrays(results: Tensor | Sequence[Tensor]) -> list[Array]:
    tensors = [results] if isinstance(results, Tensor) else results
    return [(tensor.float() if tensor.is_floating_point() else tensor).numpy(force=True) for tensor in tensors]


def _chosen(index: int, results: Sequence[Tensor]) -> list[Array]:
    return arrays(results[index])


def _backward(forward: Callable[[], Tensor], leaves: list[Tensor], dy: Tensor, algorithm: str = "") -> Work:
    """Each call gets a new autograd graph, since retaining one would time a copy of cuDNN's workspace."""
    outputs: list[Tensor] = []
    return Work(
        call=lambda: torch.autograd.grad(outputs.pop(), leaves, dy),
        results=arrays,
        before=lambda: outputs.append(forward()),
        algorithm=algorithm,
    )
