"""The problem sizes that DeepBench chose (github.com/baidu-research/DeepBench, Apache-2.0).

The order, the repeated rows and the oddities are DeepBench's, so that results line up with its published sheets.
"""

from collections.abc import Sequence
from typing import Any

from fusedrnn.bench.shapes.kinds import AllReduceShape, ConvShape, GemmShape, RnnShape, SparseShape

_PLAIN_THEN_TRANSPOSED = (False, True)
_TRAINING_BATCHES = (16, 32, 64, 128)
_SERVER_BATCHES = (1, 2, 4)

_SPEECH_WIDTHS = (1760, 2048, 2560, 4096)
_GRU_WIDTHS = (2560, 2048, 1536, 2816, 1024)  # a GRU's GEMM has three times as many rows


def _narrow_gemms(n: int, a_t: bool = False) -> list[GemmShape]:
    return [GemmShape(m, n, k, a_t) for m in (512, 1024) for k in (2816, 2048, 2560, 1536)]


def _training_gemms() -> list[GemmShape]:
    both = _PLAIN_THEN_TRANSPOSED
    shapes = [GemmShape(k, n, k, a_t) for a_t in both for k in _SPEECH_WIDTHS for n in (*_TRAINING_BATCHES, 7000)]
    shapes += [GemmShape(k, 7133, k, b_t=True) for k in _SPEECH_WIDTHS]
    shapes += [GemmShape(m, n, k, a_t) for a_t in both for k in _SPEECH_WIDTHS for m, n in ((5124, 9124), (35, 8457))]
    shapes += [GemmShape(3 * k, n, k, a_t) for k in (2560, 1024) for a_t in both for n in _TRAINING_BATCHES]
    shapes += [GemmShape(3072, 7435, 1024, b_t=True), GemmShape(7680, 5481, 2560, b_t=True)]
    shapes += [GemmShape(m, n, 500_000, a_t) for a_t in both for n in (8, 16) for m in (512, 1024)]
    shapes += [GemmShape(1024, 700, 512, a_t) for a_t in both]
    shapes += [GemmShape(3 * k, n, k, a_t) for a_t in both for n in (24_000, 48_000) for k in _GRU_WIDTHS]
    shapes += [GemmShape(3 * k, n, k, a_t) for a_t in both for n in (16, 32) for k in (2048, 1536, 2816)]
    for long, batch in ((24_000, 16), (48_000, 32)):
        for transposed in both:
            shapes += _narrow_gemms(long, a_t=transposed)
            shapes += [GemmShape(m, batch, 512, b_t=transposed) for m in (512, 1024)]
    return shapes


def _server_gemms() -> list[GemmShape]:
    shapes = [GemmShape(m, n, k) for n in (700, 1500) for k in (2048, 2560) for m in (5124, 35)]
    shapes += [GemmShape(3 * k, n, k) for k in (2560, 1024) for n in _SERVER_BATCHES]
    shapes += [GemmShape(m, n, 500_000) for n in _SERVER_BATCHES for m in (512, 1024)]
    shapes += [GemmShape(1024, 700, 512)]
    shapes += [GemmShape(3 * k, n, k) for n in (1500, 3000, 6000) for k in _GRU_WIDTHS]
    shapes += [GemmShape(3 * k, n, k) for n in _SERVER_BATCHES for k in (2048, 1536, 2816)]
    for batch in _SERVER_BATCHES:
        shapes += _narrow_gemms(1500 * batch)
        shapes += [GemmShape(m, batch, 512) for m in (512, 1024)]
    return shapes


_DEVICE_GEMMS = [
    (5124, 700, 2048), (35, 700, 2048), (3072, 1, 1024), (64, 1, 1216), (3072, 1500, 1024), (128, 1500, 1280),
    (3072, 1500, 128), (128, 1, 1024), (3072, 1, 128), (176, 1500, 1408), (4224, 1500, 176), (128, 1, 1408),
    (4224, 1, 128),
]  # fmt: skip

# Layers with square filters, as (w, h, c, k, filter, pad, stride).
_Layers = Sequence[tuple[int, int, int, int, int, int, int]]
# fmt: off
_OCR = [(480, 48, 1, 16, 3, 1, 1), (240, 24, 16, 32, 3, 1, 1), (120, 12, 32, 64, 3, 1, 1), (60, 6, 64, 128, 3, 1, 1)]
_FACES = [
    (108, 108, 3, 64, 3, 1, 2), (54, 54, 64, 64, 3, 1, 1), (27, 27, 128, 128, 3, 1, 1), (14, 14, 128, 256, 3, 1, 1),
    (7, 7, 256, 512, 3, 1, 1),
]
_VGG = [
    (224, 224, 3, 64, 3, 1, 1), (112, 112, 64, 128, 3, 1, 1), (56, 56, 128, 256, 3, 1, 1),
    (28, 28, 256, 512, 3, 1, 1), (14, 14, 512, 512, 3, 1, 1), (7, 7, 512, 512, 3, 1, 1),
]
_INCEPTION = [
    (224, 224, 3, 64, 7, 3, 2), (28, 28, 192, 32, 5, 2, 1), (28, 28, 192, 64, 1, 0, 1), (14, 14, 512, 48, 5, 2, 1),
    (14, 14, 512, 192, 1, 0, 1), (7, 7, 832, 256, 1, 0, 1), (7, 7, 832, 128, 5, 2, 1),
]
_RESIDUAL = [
    (56, 56, 64, 64, 3, 1, 1), (56, 56, 64, 256, 1, 0, 2), (28, 28, 128, 128, 3, 1, 1), (28, 28, 128, 512, 1, 0, 2),
    (14, 14, 256, 256, 1, 0, 1), (14, 14, 256, 256, 3, 1, 1), (14, 14, 256, 1024, 1, 0, 2),
    (7, 7, 512, 512, 1, 0, 1), (7, 7, 2048, 512, 1, 3, 2),
]
_SPEAKERS = [
    (700, 161, 1, 64, 5, 1, 2), (350, 80, 64, 64, 3, 1, 1), (350, 80, 64, 128, 5, 1, 2), (175, 40, 128, 128, 3, 1, 1),
    (175, 40, 128, 256, 5, 1, 2), (84, 20, 256, 256, 3, 1, 1), (84, 20, 256, 512, 5, 1, 2), (42, 10, 512, 512, 3, 1, 1),
]
_BOTTLENECKS = [
    (112, 112, 64, 64, 1, 0, 1), (56, 56, 64, 256, 1, 0, 1), (56, 56, 256, 64, 1, 0, 1), (56, 56, 256, 128, 1, 0, 2),
    (28, 28, 128, 512, 1, 0, 1), (28, 28, 512, 128, 1, 0, 1), (28, 28, 512, 256, 1, 0, 2),
    (14, 14, 256, 1024, 1, 0, 1), (28, 28, 512, 1024, 1, 0, 2), (14, 14, 1024, 256, 1, 0, 1),
    (14, 14, 256, 1024, 1, 0, 1), (14, 14, 1024, 512, 1, 0, 2), (7, 7, 512, 512, 3, 1, 1), (7, 7, 512, 2048, 1, 0, 1),
    (14, 14, 1024, 2048, 1, 0, 2), (7, 7, 2048, 512, 1, 0, 1),
]
# fmt: on


def _convs(*networks: tuple[_Layers, Sequence[int]]) -> list[ConvShape]:
    """Each network's layers, at each of its batch sizes."""
    return [
        ConvShape(w, h, c, n, k, side, side, pad, pad, stride, stride)
        for layers, batches in networks
        for n in batches
        for w, h, c, k, side, pad, stride in layers
    ]


def _speech_convs(batches: Sequence[int]) -> list[ConvShape]:
    return [
        ConvShape(w, h, c, n, 32, filter_w, 5, stride_w=2, stride_h=2)
        for w, h, c, filter_w in ((700, 161, 1, 20), (341, 79, 32, 10))
        for n in batches
    ]


def _training_convs() -> list[ConvShape]:
    return _speech_convs([4, 8, 16, 32]) + _convs(
        (_OCR, [16]),
        (_FACES, [8]),
        (_VGG, [8, 16]),
        (_INCEPTION, [16]),
        (_RESIDUAL, [8, 16]),
        (_SPEAKERS, [16]),
        (_BOTTLENECKS, [8, 16]),
    )


def _server_convs() -> list[ConvShape]:
    larger = [(layers, [1, 2]) for layers in (_VGG, _INCEPTION, _RESIDUAL, _SPEAKERS, _BOTTLENECKS)]
    return _speech_convs(_SERVER_BATCHES) + _convs((_OCR, [1]), (_FACES, [1]), *larger)


def _rnns(cell: str, widths: Sequence[int], batches: Sequence[int], lengths: Sequence[int]) -> list[RnnShape]:
    return [RnnShape(hidden, batch, steps, cell) for hidden in widths for batch in batches for steps in lengths]


_UTTERANCES = (1500, 750, 375, 187)
_TRAINING_RNNS = [
    *_rnns("rnn_relu", [1760, 2048, 2560], _TRAINING_BATCHES, [50]),
    *_rnns("lstm", [512, 1024, 2048, 4096], _TRAINING_BATCHES, [25]),
    *_rnns("lstm", [1536], [8, 16, 32], [50]),
    *_rnns("lstm", [256], [16, 32, 64], [150]),
    *_rnns("gru", [2816, 2048, 1536, 2560], [32], _UTTERANCES),
    *_rnns("gru", [512], [32], [1]),
    *_rnns("gru", [1024], [32, 64], [1500]),
]
_SERVER_RNNS = [
    *_rnns("lstm", [512, 1024, 2048], _SERVER_BATCHES, [25]),
    *_rnns("lstm", [1536], _SERVER_BATCHES, [50]),
    *_rnns("lstm", [256], _SERVER_BATCHES, [150]),
    *_rnns("gru", [2816, 2048, 1536, 2560], _SERVER_BATCHES, _UTTERANCES),
    *_rnns("gru", [512], _SERVER_BATCHES, [1]),
    *_rnns("gru", [1024], _SERVER_BATCHES, [1500]),
]
_DEVICE_RNNS = [RnnShape(32, 1, 672, "rnn_relu"), RnnShape(64, 1, 96, "rnn_relu"), RnnShape(256, 1, 150, "lstm")]


def _sparse(ns: Sequence[int]) -> list[SparseShape]:
    # 7860 is probably a slip for 7680, but it is what DeepBench runs.
    return [
        SparseShape(7860 if m == 7680 and n not in (1, 1500) else m, n, k, sparsity)
        for sparsity in (0.95, 0.9)
        for m, k in ((7680, 2560), (10_752, 3584))
        for n in ns
    ]


_ALL_REDUCE_FLOATS = (100_000, 3_097_600, 4_194_304, 6_553_600, 16_777_217, 38_360_000, 64_500_000)

SETS: dict[type, dict[str, list[Any]]] = {  # each list holds shapes of the class that is its key
    GemmShape: {
        "training": _training_gemms(),
        "server": _server_gemms(),
        "device": [GemmShape(m, n, k) for m, n, k in _DEVICE_GEMMS],
    },
    ConvShape: {"training": _training_convs(), "server": _server_convs(), "device": _convs((_BOTTLENECKS, [1]))},
    RnnShape: {"training": _TRAINING_RNNS, "server": _SERVER_RNNS, "device": _DEVICE_RNNS},
    SparseShape: {"server": _sparse([1, 2, 4, 1500, 3000, 6000]), "device": _sparse([1, 1500])},
    AllReduceShape: {"training": [AllReduceShape(floats) for floats in _ALL_REDUCE_FLOATS]},
}
