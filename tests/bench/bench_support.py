"""Small problems, and back ends with faults, for the suite's tests."""

import os
import signal
import subprocess
import sys
import time
from dataclasses import replace

import numpy as np

from fusedrnn.bench.backends import Entry
from fusedrnn.bench.backends.numpy import NumPy, matmul
from fusedrnn.bench.problems import architectures
from fusedrnn.bench.problems.conv import Conv
from fusedrnn.bench.problems.network import Layer, Network, alone
from fusedrnn.bench.problems.products import Gemm, Sparse
from fusedrnn.bench.problems.rnn import Rnn
from fusedrnn.bench.shapes.kinds import ConvShape, GemmShape, RnnShape, SparseShape


def _small_resnet():
    net = architectures._Builder(3)
    net.shapes["x"] = (3, 3, 20, 20)
    net.normalised_conv(8, 3, 1)
    net.add("relu")
    net.add("maxpool", 0, 3, 0, 2)
    net.residual_block([(8, 3, 1), (8, 3, 1)])
    net.residual_block([(4, 1, 1), (4, 3, 2), (16, 1, 1)])
    net.add("avgpool", 0, 2, 1, 2)
    net.add("linear", 10)
    return tuple(net.nodes)


# No two sizes are equal, so that nothing can be swapped unseen.
GEMM = Gemm(GemmShape(40, 24, 56))
CONV = Conv(ConvShape(23, 14, 5, 3, 7, 4, 3, 2, 1, 3, 2))
CONV_3X3 = Conv(ConvShape(13, 10, 5, 2, 7, 3, 3, 1, 0))
GRU = Rnn(RnnShape(20, 3, 5, "gru", 9, 2, 2))
LSTM = Rnn(RnnShape(20, 3, 5, "lstm"))
INFERENCE = {
    "gemm": GEMM,
    "gemm TN": Gemm(GemmShape(40, 24, 56, a_t=True)),
    "conv": CONV,
    "conv 3x3": CONV_3X3,
    "gru": GRU,
    "lstm": LSTM,
    "relu": Rnn(RnnShape(20, 3, 5, "rnn_relu", layers=2)),
    "skip": replace(LSTM, skip_input=True),
    "sparse": Sparse(SparseShape(50, 3, 70)),
    "sparse vector": Sparse(SparseShape(50, 1, 70)),
    "network": Network(_small_resnet(), network="small"),
    "add": alone(Layer("add", (2, 3, 5, 4))),
    "maxpool": alone(Layer("maxpool", (2, 3, 9, 8), 0, 3, 1, 2)),
}
TRAINING = {
    name: replace(problem, training=True)
    for name, problem in {
        "gemm NT": Gemm(GemmShape(40, 24, 56, b_t=True)),
        "conv nhwc": replace(CONV, channels_last=True),
        "conv 3x3 nhwc": replace(CONV_3X3, channels_last=True),
        "network nhwc": replace(INFERENCE["network"], channels_last=True),
        "linear": alone(Layer("linear", (4, 3, 5, 2), 7)),
        "batchnorm": alone(Layer("batchnorm", (4, 3, 5, 6))),
        **{name: INFERENCE[name] for name in ("conv", "conv 3x3", "gru", "lstm", "relu", "skip", "network", "maxpool")},
    }.items()
}
PROBLEMS = INFERENCE | {f"training {name}": problem for name, problem in TRAINING.items()}


def measure(runner, problem, backends=None):
    names = backends or [entry.name for entry in runner.entries]
    return runner.measure(problem, [(part, name) for part in problem.parts for name in names])


def fusedrnn_command(*arguments, **environment):
    command = [sys.executable, "-m", "fusedrnn", *map(str, arguments)]
    return subprocess.run(command, env=os.environ | {"COLUMNS": "300"} | environment, capture_output=True, text=True)


class Faulty(NumPy):
    """The problem's label says how."""

    def gemm(self, problem):
        x, w = problem.operands()
        work, calls = matmul(x, w)["forward"], []

        def call():
            y = work.call()
            calls.append(None)
            match problem.label:
                case "one element":
                    y[-1, -1] += 0.01
                case "tf32":
                    return (x.view(np.uint32) & 0xFFFFE000).view(np.float32) @ w
                case "nan":
                    y[1, 1] = np.nan
                case "transposed":
                    return y.T
                case "only the first call" if calls[1:]:
                    y += 1
                case "raises":
                    raise RuntimeError("the library\nbroke")
                case "out of memory":
                    raise MemoryError
                case "crashes":
                    os._exit(3)
                case "crashes in float16" if problem.precision == "float16":
                    os._exit(3)
                case "killed":
                    os.kill(os.getpid(), signal.SIGKILL)
                case "slow":
                    time.sleep(600)
            return y

        return {"forward": work._replace(call=call)}


FAULTY = Entry("faulty", "bench_support:Faulty")


def pretend_gpu(variant, threads):
    """In a process of its own, where it may change what it likes."""
    import torch

    from fusedrnn.bench.backends import gpu

    torch.cuda.is_available, torch.cuda.synchronize, torch.cuda.get_device_name = lambda: True, lambda: None, str
    gpu._PEAK_SIDE, gpu._COPIED_BYTES, gpu._ACTIVITIES = 64, 1024, [gpu.ProfilerActivity.CPU]
    kind = type("Pretend", (gpu.Gpu,), {"device": "cpu", "library": "Mkldnn", "platform": "none", "vendor": "no"})
    return kind(variant, threads, "1.0")


PRETEND_GPU = Entry("pretend", "bench_support:pretend_gpu", device="gpu")
