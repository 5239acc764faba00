"""The matmul kernel for each precision in which weights can be kept."""

from collections.abc import Callable
from functools import cache

from fusedrnn.kernels.matmul.floats import Float16Kernel, FloatKernel
from fusedrnn.kernels.matmul.int8 import Int8Kernel
from fusedrnn.kernels.matmul.kernel import MatmulKernel
from fusedrnn.kernels.primitives.panels import Format

KERNELS: dict[str, Callable[[Format], MatmulKernel]] = {"": FloatKernel, "float16": Float16Kernel, "int8": Int8Kernel}


@cache
def matmul_kernel(format: Format, precision: str = "") -> MatmulKernel:
    """`precision` is that of B, if it is lower than the format's own."""
    return KERNELS[precision](format)
