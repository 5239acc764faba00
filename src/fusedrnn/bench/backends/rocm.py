"""hipBLAS, hipSPARSE and MIOpen, through PyTorch's ROCm build. This has never been run on an AMD GPU."""

import os

import torch

from fusedrnn.bench.backends.gpu import Gpu


class Rocm(Gpu):
    """`cudnn.benchmark` stays off: here it would turn MIOpen's usual search into one of many minutes."""

    library, platform, vendor = "MIOpen", "ROCm", "AMD"

    def __init__(self, variant: str, threads: int) -> None:
        super().__init__(variant, threads, torch.version.hip)
        # Without these, PyTorch converts a channels-last convolution's operands to NCHW, and keeps batch norm from
        # MIOpen. They change nothing for NCHW tensors. It reads them at a call, and some versions only at the first.
        os.environ.update(PYTORCH_MIOPEN_SUGGEST_NHWC="1", PYTORCH_MIOPEN_SUGGEST_NHWC_BATCHNORM="1")
