"""NVIDIA's and AMD's GPUs, through PyTorch, which calls both `cuda`."""

import os
import re
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from fusedrnn.bench.backends.base import Prepared, Unsupported
from fusedrnn.bench.backends.torch import OWN_LOOP, Torch
from fusedrnn.bench.problems.base import FORWARD
from fusedrnn.bench.results.records import Device
from fusedrnn.bench.timing import Stopwatch, Work

_PEAK_SIDE, _COPIED_BYTES, _SAMPLES = 8192, 1 << 28, 5
_ACTIVITIES, _LONGEST_NAME = [ProfilerActivity.CUDA], 300


class Gpu(Torch):
    device, tries_one_thread = "cuda", False
    library: ClassVar[str]
    platform: ClassVar[str]
    vendor: ClassVar[str]

    def __init__(self, variant: str, threads: int, runtime: str | None) -> None:
        if not runtime:
            raise Unsupported(f"it needs PyTorch's {self.platform} build, and this one is {torch.__version__}")
        if not torch.cuda.is_available():
            raise Unsupported(f"PyTorch finds no {self.vendor} GPU: there is none, or its driver is missing")
        super().__init__(variant, threads)
        self._runtime = runtime

    def versions(self) -> dict[str, str]:
        return super().versions() | {self.platform: self._runtime, self.library: str(torch.backends.cudnn.version())}

    def synchronise(self) -> None:
        torch.cuda.synchronize()

    def release(self) -> None:
        super().release()
        torch.cuda.empty_cache()

    def gpu(self, precision: str) -> Device:
        try:
            return self._measured(precision)
        except RuntimeError:  # a small or old GPU can still run other problems
            return Device(torch.cuda.get_device_name())

    def _measured(self, precision: str) -> Device:
        """Vendors count their peaks differently, so this measures the rate of a large GEMM."""
        memory = torch.zeros(2, _COPIED_BYTES, dtype=torch.uint8, device=self.device)
        bandwidth = 2e-9 * _COPIED_BYTES / self._best_time(Work(lambda: memory[0].copy_(memory[1])))
        square = (torch.rand(_PEAK_SIDE, _PEAK_SIDE, device=self.device) * 16 - 8).to(getattr(torch, precision))
        peak = 2e-9 * _PEAK_SIDE**3 / self._best_time(self.matmul(square, square.T)[FORWARD])
        rule = f"the best rate of a {precision} GEMM of side {_PEAK_SIDE}"
        return Device(torch.cuda.get_device_name(), peak, rule, bandwidth)

    def _best_time(self, work: Any) -> float:
        watch = Stopwatch(work, self.synchronise)
        watch.warm_up()
        return min(watch.sample() for _ in range(_SAMPLES))

    def matmul(self, left: Tensor, right: Tensor) -> Prepared:
        if left.dtype != torch.int8:
            return super().matmul(left, right)
        if len(left) <= 16 or right.shape[0] % 8 or right.shape[1] % 8 or not left.is_contiguous():
            raise Unsupported("PyTorch's int8 GEMM on a GPU needs n above 16, m and k in multiples of 8, and no b_t")
        return super().matmul(left, right.T.contiguous().T)  # the constant weights, as tensor cores take them

    def _work(self, call: Callable[[], Any], algorithm: str = "") -> Work:
        """No operator tells which algorithm it chose, so this reports the names of its kernels, slowest first.

        The profiler slows every later launch of its process, so only a back end of its own ever starts it.
        """
        if self.variant != "profiled":
            return super()._work(call, algorithm)
        call()
        self.synchronise()
        with profile(activities=_ACTIVITIES) as recording:
            call()
            self.synchronise()
        kernels = sorted(recording.key_averages(), key=lambda event: -event.self_device_time_total)
        names = dict.fromkeys(_short_name(event.key) for event in kernels if event.self_device_time_total)
        return super()._work(call, ", ".join(names)[:_LONGEST_NAME] or algorithm)

    def _conv_library(self, name: str) -> str:
        if not name.lower().startswith(self.library.lower()):
            raise Unsupported(f"PyTorch would not give this convolution to {self.library}, but to {name}")
        return self.library

    def _rnn_algorithm(self, module: Any, x: Tensor) -> str:
        if (algorithm := super()._rnn_algorithm(module, x)) == OWN_LOOP:
            raise Unsupported(f"PyTorch would not give this layer to {self.library}, but to its own loop")
        is_flat = len({parameter.untyped_storage().data_ptr() for parameter in module.parameters()}) == 1
        return algorithm if is_flat else f"{algorithm}, copying its weights at each call"


class Cuda(Gpu):
    """This times cuBLAS, cuSPARSE and cuDNN."""

    library, platform, vendor = "cuDNN", "CUDA", "NVIDIA"

    def __init__(self, variant: str, threads: int) -> None:
        super().__init__(variant, threads, torch.version.cuda)
        torch.backends.cudnn.benchmark = True  # a convolution's first call searches for the fastest algorithm


class Rocm(Gpu):
    """This times hipBLAS, hipSPARSE and MIOpen. It has never been run on an AMD GPU."""

    library, platform, vendor = "MIOpen", "ROCm", "AMD"

    def __init__(self, variant: str, threads: int) -> None:
        """`cudnn.benchmark` stays off: here it would turn MIOpen's usual search into one of many minutes."""
        super().__init__(variant, threads, torch.version.hip)
        # Without these, PyTorch converts a channels-last convolution's operands to NCHW, and keeps batch norm from
        # MIOpen. They change nothing for NCHW tensors. It reads them at a call, and some versions only at the first.
        os.environ.update(PYTORCH_MIOPEN_SUGGEST_NHWC="1", PYTORCH_MIOPEN_SUGGEST_NHWC_BATCHNORM="1")


def _short_name(kernel: str) -> str:
    """Returns a kernel's name without its namespaces, template arguments and tile sizes."""
    plain = kernel.replace("(anonymous namespace)", "").removeprefix("void ")
    return re.split(r"[<(]|_tilesize", plain)[0].rpartition("::")[2]
