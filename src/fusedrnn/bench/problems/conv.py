"""One convolution, without bias, groups or dilation."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from fusedrnn.bench.checking import FULLY_CHECKED_FLOP, Array, Probe, pick, sample_axis, tolerance
from fusedrnn.bench.problems import plain
from fusedrnn.bench.problems.base import DATA, FORWARD, WEIGHTS, Expected, Problem
from fusedrnn.bench.shapes.kinds import ConvShape

# Each part, as `fusedrnn.conv2d_algorithm` names it
PASSES: dict[str, Literal["forward", "data", "weights"]] = {FORWARD: "forward", DATA: "data", WEIGHTS: "weights"}
_SAMPLED_IMAGES, _SAMPLED_CHANNELS = 3, 6


@dataclass(frozen=True)
class Conv(Problem):
    """Shapes are NCHW and OIHW, and pairs have the height first, however the arrays lie in memory."""

    kind, flop_rule = "conv", "2 n k c filter_h filter_w out_h out_w, whatever the algorithm"
    training_parts = (FORWARD, DATA, WEIGHTS)
    shape: ConvShape
    channels_last: bool = False
    prefers_winograd: bool = False  # applies to a back end that can be asked for it

    @property
    def description(self) -> str:
        text = "w={} h={} c={} n={} k={} filter={}x{} pad={}x{} stride={}x{}".format(*self.shape)
        return text + " channels last" * self.channels_last

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        s = self.shape
        return {"x": (s.n, s.c, s.h, s.w), "w": (s.k, s.c, s.filter_h, s.filter_w), "y": (s.n, s.k, s.out_h, s.out_w)}

    @property
    def stride(self) -> tuple[int, int]:
        return self.shape.stride_h, self.shape.stride_w

    @property
    def pad(self) -> tuple[int, int]:
        return self.shape.pad_h, self.shape.pad_w

    @property
    def suits_winograd(self) -> bool:
        return self.shapes["w"][2:] == (3, 3) and self.stride == (1, 1)

    @property
    def forward_flop(self) -> int:
        return 2 * math.prod(self.shapes["y"]) * math.prod(self.shapes["w"][1:])

    @property
    def elements(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    def details(self) -> dict[str, Any]:
        return {"shape": self.shape._asdict(), "layer": "conv" * bool(self.network)}

    def operands(self) -> dict[str, Array]:
        """Returns x and w, and in training the output's gradient as y."""
        return {name: self.operand(name, self.shapes[name], weight=name == "w") for name in "xwy"[: 2 + self.training]}

    def expected(self, oracle: str) -> Expected:
        s, shapes, given, geometry = self.shape, self.shapes, self.operands(), (self.stride, self.pad)
        n = k = c = None
        if self.forward_flop > FULLY_CHECKED_FLOP:
            n, k, c = (
                sample_axis(s.n, _SAMPLED_IMAGES),
                sample_axis(s.k, _SAMPLED_CHANNELS),
                sample_axis(s.c, _SAMPLED_CHANNELS),
            )

        def probe(name: str, index: tuple[Array | None, ...], exact: Array, terms: int) -> list[Probe]:
            return [Probe(shapes[name], index, exact, tolerance(self.precision, terms))]

        x, w, size = given["x"], given["w"], (s.filter_h, s.filter_w)
        y = plain.conv_forward(pick(x, (n,)), pick(w, (k,)), *geometry)
        found = {FORWARD: probe("y", (n, k), y, s.c * math.prod(size))}
        if self.training:
            dx = plain.conv_data(pick(given["y"], (n,)), pick(w, (None, c)), (s.h, s.w), *geometry)
            dw = plain.conv_weights(pick(given["y"], (None, k)), pick(x, (None, c)), size, *geometry)
            found[DATA] = probe("x", (n, c), dx, s.k * math.prod(size))
            found[WEIGHTS] = probe("w", (k, c), dw, s.n * s.out_h * s.out_w)
        return found
