"""Prints a hash of every result of a seeded corpus of calls, to show that a change to the kernels keeps their bits.

python benchmarks/bits.py > before.txt    # then make the change
python benchmarks/bits.py | diff before.txt -

It uses only public names, so it also runs on an older checkout. Hashes can be compared only on one CPU.
"""

import argparse
import hashlib
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

import fusedrnn
from fusedrnn import cells

Results = Iterator[tuple[str, Any]]

_NOISE = {"recurrent_dropout": 0.2, "weight_dropout": 0.1, "zoneout": 0.1}
_LAYERS: dict[str, Any] = {
    "gru": fusedrnn.GRU,
    "gru_reset_before": lambda *sizes, **options: fusedrnn.GRU(*sizes, reset_after=False, **options),
    "gru_skip_input": lambda _, hidden, *rest, **options: fusedrnn.GRU(
        hidden, hidden, *rest, skip_input=True, **options
    ),
    "lstm": fusedrnn.LSTM,
    "lstm_projected": lambda *sizes, **options: fusedrnn.LSTM(*sizes, proj_size=sizes[1] * 2 // 3, **options),
    "lstm_peepholes": lambda *sizes, **options: fusedrnn.LSTM(*sizes, peepholes=True, **_NOISE, **options),
    "rnn": lambda *sizes, **options: fusedrnn.RNN(*sizes, bias=False, **options),
    "layer_norm_lstm": lambda *sizes, **options: fusedrnn.CellLayer(cells.layer_norm_lstm, *sizes, **options),
    "slstm": lambda *sizes, **options: fusedrnn.CellLayer(cells.slstm, *sizes, **options),
}
# T, N, I, H, L and D of shapes that random ones seldom are: banded, pipelined, thinly sliced, and long.
_SPECIAL = [(12, 1, 40, 700, 1, 1), (300, 1, 32, 32, 3, 1), (6, 400, 200, 24, 1, 1), (700, 24, 8, 16, 1, 2)]


def _sizes(rng: np.random.Generator, smallest: list[int], largest: list[int]) -> list[int]:
    return [round(size) for size in np.exp(rng.uniform(np.log(smallest), np.log(largest)))]


def _layer_results(rng: np.random.Generator, name: str, shape: tuple[int, ...], dtype: str) -> Results:
    steps, batch, width, hidden, layers, directions = shape
    options = {"bidirectional": directions == 2, "dropout": 0.2 * (layers > 1), "dtype": dtype, "seed": 1}
    layer = _LAYERS[name](width, hidden, layers, **options)
    x = rng.standard_normal((steps, batch, layer.input_size)).astype(dtype)
    lengths, resets = rng.integers(0, steps + 1, batch), rng.random((steps, batch)) < 0.1
    yield "live", (layer(x), layer(x[:2, :2]), layer(np.asfortranarray(x), None, lengths))
    for precision in ("float32", "float16", "int8") if dtype == "float32" else (dtype,):
        frozen = layer.freeze(precision)
        yield precision, (first := frozen(x), frozen(x, first[1], lengths, resets=resets))
        if directions == 1:
            stream = frozen.stream(batch)
            yield f"{precision} stream", ([stream.step(frame) for frame in x[:4]], stream.get_state())
    for recompute, ragged in [(False, None), (True, lengths)]:
        y, state, tape = layer.forward(x, None, ragged, recompute=recompute, seed=2)
        whole, (data, deltas) = layer.backward(tape, y, state), layer.backward_data(tape, y)
        gradients = [(g.x, g.state, list(g.params.values())) for g in (whole, data, layer.backward_weights(deltas))]
        yield f"training recompute={recompute}", (y, state, gradients)


def layers(rng: np.random.Generator, count: int) -> Results:
    for name in _LAYERS:
        random = [tuple(_sizes(rng, [1, 1, 1, 3, 1, 1], [60, 70, 300, 300, 3, 2.4])) for _ in range(count)]
        for number, shape in enumerate(random + _SPECIAL):
            dtype = "float64" if number == 1 and name in ("gru", "lstm_projected") else "float32"
            for label, result in _layer_results(rng, name, shape, dtype):
                yield f"{name} {shape} {dtype} {label}", result


def gemms(rng: np.random.Generator, count: int) -> Results:
    for _, orders in itertools.product(range(4 * count), ["CC", "CF", "FC"]):
        rows, columns, k = _sizes(rng, [1, 1, 1], [600, 900, 3000])
        shapes = zip([(rows, k), (k, columns)], orders, strict=True)
        a, b = (np.asarray(rng.standard_normal(shape, "float32"), order=order) for shape, order in shapes)
        yield f"gemm {rows, columns, k} {orders}", (c := fusedrnn.gemm(a, b), fusedrnn.gemm(a[:, ::2], b[::2]))
        yield f"gemm {rows, columns, k} {orders} add", fusedrnn.gemm(a, b, out=c.copy(), out_req="add")


def convolutions(rng: np.random.Generator, count: int) -> Results:
    kinds = [("direct", 1, 2), ("direct", 3, 1), ("direct", 5, 2), ("winograd_2x2", 3, 1), ("winograd_4x4", 3, 1)]
    for _, (algorithm, taps, stride) in itertools.product(range(count), kinds):
        batch, channels, outputs, height, width = sizes = _sizes(rng, [1, 1, 1, 5, 5], [8, 100, 100, 40, 40])
        x = rng.standard_normal((batch, channels, height, width), "float32")
        w, how = rng.standard_normal((outputs, channels, taps, taps), "float32"), (stride, taps // 2, algorithm)
        y = fusedrnn.conv2d(x, w, *how)
        dx, dw = (
            fusedrnn.conv2d_backward_data(y, w, x.shape, *how),
            fusedrnn.conv2d_backward_weights(y, x, w.shape, *how),
        )
        yield f"conv2d {sizes} {how}", (y, dx, dw)


def _bytes_of(result: Any) -> bytes:
    if isinstance(result, tuple | list):
        return b"".join(map(_bytes_of, result))
    return b"" if result is None else bytes(result.tobytes())


def main(count: int, seed: int) -> None:
    for threads, corpus in itertools.product(sorted({1, fusedrnn.get_num_threads()}), (layers, gemms, convolutions)):
        fusedrnn.set_num_threads(threads)
        for label, result in corpus(np.random.default_rng(seed), count):
            print(hashlib.sha256(_bytes_of(result)).hexdigest()[:16], f"threads={threads}", label)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--count", type=int, default=6, help="random shapes for each kind of layer")
    parser.add_argument("--seed", type=int, default=0)
    main(**vars(parser.parse_args()))
