"""The libraries that every cell's kernels call. Inference compiles only its own."""

from fusedrnn.jit.builder import Module
from fusedrnn.jit.library import Library
from fusedrnn.kernels.elementwise.dropout import dropout_library
from fusedrnn.kernels.matmul.gemv import Gemv
from fusedrnn.kernels.primitives.panels import Format
from fusedrnn.kernels.primitives.sequences import sequence_copy
from fusedrnn.kernels.rnn.batch import define_token_count
from fusedrnn.kernels.rnn.linear import define_unpacked_matmul
from fusedrnn.kernels.rnn.resets import define_resets


def inference_library(format: Format) -> Library:
    needs = (sequence_copy(format).library(), Gemv(format, dots=True).library())
    return format.library("rnn_support", _define_support, *needs)


def training_libraries(format: Format) -> tuple[Library, ...]:
    return inference_library(format), dropout_library(format)


def _define_support(module: Module, format: Format) -> None:
    define_unpacked_matmul(module, format)
    define_resets(module, format)
    define_token_count(module)
