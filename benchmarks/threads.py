"""Looks for shapes on which all threads are slower than one, among random layers.

python benchmarks/threads.py [--count 20] [--seed 0]
"""

import argparse
import itertools
import statistics
import time
import timeit
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

import fusedrnn

_MOST_LSTM_FLOP = 50e9
_ROUNDS, _TURN_SECONDS = 7, 0.03


class Shape(NamedTuple):
    steps: int
    batch: int
    width: int
    hidden: int
    layers: int
    directions: int

    @property
    def lstm_flop(self) -> int:
        depths = self.width + self.hidden + (self.layers - 1) * (self.directions + 1) * self.hidden
        return 8 * self.steps * self.batch * self.directions * self.hidden * depths


def random_shapes(seed: int) -> Iterator[Shape]:
    """Sizes are uniform in their logarithms."""
    rng = np.random.default_rng(seed)
    while True:
        steps, batch, width, hidden = map(round, np.exp(rng.uniform(*np.log([[1, 1, 3, 3], [500, 256, 1500, 1500]]))))
        shape = Shape(steps, batch, width, hidden, int(rng.integers(1, 5)), int(rng.integers(1, 3)))
        if shape.lstm_flop < _MOST_LSTM_FLOP:
            yield shape


def prepared(cell: str, shape: Shape, training: bool) -> Callable[[], object]:
    layer = getattr(fusedrnn, cell)(shape.width, shape.hidden, shape.layers, bidirectional=shape.directions == 2)
    x, frozen = np.random.default_rng(0).standard_normal(shape[:3], dtype="float32"), layer.freeze()
    dy = frozen(x)[0]
    return (lambda: layer.backward(layer.forward(x)[2], dy)) if training else lambda: frozen(x)


def seconds(call: Callable[[], object], threads: int) -> float:
    fusedrnn.set_num_threads(threads)
    times, end = list[float](), time.perf_counter() + _TURN_SECONDS
    while not times or time.perf_counter() < end:
        times.append(timeit.timeit(call, number=1))
    return statistics.median(times)


def main(count: int, seed: int) -> None:
    threads = fusedrnn.get_num_threads()
    print(f"{'':10}{'':5}{'T,N,I,H,L,D':24}{'one thread':>13}  {threads} threads' time over that")
    for mode in ("inference", "training"):
        ratios = []
        for cell, shape in itertools.product(["GRU", "LSTM", "RNN"], itertools.islice(random_shapes(seed), count)):
            call = prepared(cell, shape, mode == "training")
            one, several = np.array([[seconds(call, n) for n in (1, threads)] for _ in range(1 + _ROUNDS)])[1:].T
            ratios.append(float(np.median(several / one)))
            print(f"{mode:10}{cell:5}{','.join(map(str, shape)):24}{np.median(one) * 1e3:10.3f} ms  {ratios[-1]:.2f}")
        print(f"{mode}: geometric mean {statistics.geometric_mean(ratios):.2f}, worst {max(ratios):.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--count", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    main(**vars(parser.parse_args()))
