"""A convolutional network as a list of layers, or one such layer alone."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fusedrnn.bench.checking import Array, probe_of, tolerance
from fusedrnn.bench.problems import plain
from fusedrnn.bench.problems.base import BACKWARD, FORWARD, Expected, Problem
from fusedrnn.bench.problems.conv import Conv
from fusedrnn.bench.shapes.kinds import ConvShape

STATISTICS = ("mean", "variance")  # the parameters that have no gradient


class Layer(NamedTuple):
    kind: str  # conv, linear, batchnorm, maxpool, avgpool, relu or add
    input: tuple[int, ...]  # NCHW, or after a linear layer NC
    outputs: int = 0  # channels, of conv and linear
    size: int = 1  # the window of conv and pools
    pad: int = 0
    stride: int = 1

    @property
    def has_window(self) -> bool:
        return self.kind in ("conv", "maxpool", "avgpool")

    @property
    def output(self) -> tuple[int, ...]:
        batch, channels, *sides = self.input
        if self.kind == "linear":
            return batch, self.outputs
        return batch, self.outputs or channels, *((s + 2 * self.pad - self.size) // self.stride + 1 for s in sides)

    @property
    def parameters(self) -> dict[str, tuple[int, ...]]:
        if self.kind == "batchnorm":
            return dict.fromkeys(("scale", "shift", *STATISTICS), self.input[1:2])
        fan_in = {"conv": (self.input[1], self.size, self.size), "linear": (math.prod(self.input[1:]),)}.get(self.kind)
        return {"weight": (self.outputs, *fan_in)} if fan_in else {}

    @property
    def fan_in(self) -> int:
        """The multiply-adds for each output."""
        return math.prod(self.parameters["weight"][1:]) if self.outputs else 0

    def __str__(self) -> str:
        window = f" size={self.size} pad={self.pad} stride={self.stride}" * self.has_window
        return f"{self.kind} {'x'.join(map(str, self.input))}{f' to {self.outputs}' * bool(self.outputs)}{window}"


class Node(NamedTuple):
    name: str
    layer: Layer
    sources: tuple[str, ...]  # earlier nodes, or inputs
    gain: float = 1  # of a batch norm's scale

    @property
    def operands(self) -> list[str]:
        return [*self.sources, *(f"{self.name}.{kind}" for kind in self.layer.parameters)]


@dataclass(frozen=True)
class Network(Problem):
    """Backward gives the gradients of the inputs and of every parameter. Batch norm follows `training`."""

    kind, flop_rule = "network", "2 for each multiply-add of convolutions and linear layers; backward has twice as many"
    nodes: tuple[Node, ...]
    channels_last: bool = False

    @property
    def parts(self) -> tuple[str, ...]:
        """An addition has no backward part, since it only passes its gradient on."""
        return (FORWARD, BACKWARD) if self.training and self.nodes[0].layer.kind != "add" else (FORWARD,)

    @property
    def description(self) -> str:
        first = self.nodes[0].layer
        text = f"{self.network} on {'x'.join(map(str, first.input))}" if self.nodes[1:] else str(first)
        return text + " channels last" * self.channels_last

    @property
    def forward_flop(self) -> int:
        return sum(2 * math.prod(node.layer.output) * node.layer.fan_in for node in self.nodes)

    @property
    def elements(self) -> int:
        return sum(
            sum(map(math.prod, [*[layer.input] * len(sources), layer.output, *layer.parameters.values()]))
            for _, layer, sources, _ in self.nodes
        )

    def details(self) -> dict[str, Any]:
        first = self.nodes[0].layer
        return {"shape": dict(zip("nchw", first.input, strict=False)), "layer": "" if self.nodes[1:] else first.kind}

    def layers(self) -> list[Problem]:
        """Returns each distinct layer as a problem of its own, with how often it occurs."""
        counts = Counter(node.layer for node in self.nodes)
        common = {name: getattr(self, name) for name in ("training", "precision", "network", "channels_last")}
        return [
            alone(layer, label=f"{self.network} layer {number}", count=count, **common)
            for number, (layer, count) in enumerate(counts.items(), 1)
        ]

    def inputs(self) -> dict[str, Array]:
        first = self.nodes[0]
        return {name: self.uniform(name, first.layer.input) for name in first.sources}

    def parameters(self) -> dict[str, Array]:
        """The parameters' ranges keep the activations near 1 at any depth."""
        found = {}
        for name, layer, _, gain in self.nodes:
            bound = math.sqrt(6 / (layer.fan_in or 1))
            ranges = {"weight": (-bound, bound), "scale": (gain / 2, gain), "variance": (0.5, 1.5)}
            for kind, shape in layer.parameters.items():
                found[f"{name}.{kind}"] = self.uniform(f"{name}.{kind}", shape, *ranges.get(kind, (-0.1, 0.1)))
        return found

    def dy(self) -> Array:
        return self.uniform("dy", self.nodes[-1].layer.output)

    def differentiated(self) -> list[str]:
        """Returns the names of the arrays that have gradients, in the order of backward's results."""
        names = [name for node in self.nodes for name in node.operands[len(node.sources) :]]
        return [*self.nodes[0].sources, *(name for name in names if not name.endswith(STATISTICS))]

    def expected(self, oracle: str) -> Expected:
        values = {name: array.astype(np.float64) for name, array in (self.inputs() | self.parameters()).items()}
        last_reader, tape = {source: node for node in self.nodes for source in node.sources}, []
        for node in self.nodes:
            y, backward = self._step(node, [values[name] for name in node.operands])
            values[node.name] = y
            tape += [(node, backward)] * self.training
            for source in node.sources:
                if last_reader[source] is node:
                    del values[source]

        found = {FORWARD: [probe_of(y, self._tolerance(passes=1))]}
        if BACKWARD in self.parts:
            gradients = {self.nodes[-1].name: self.dy().astype(np.float64)}
            while tape:
                node, backward = tape.pop()
                for name, gradient in zip(node.operands, backward(gradients.pop(node.name)), strict=False):
                    gradients[name] = gradients[name] + gradient if name in gradients else gradient
            allowed = self._tolerance(passes=2)
            found[BACKWARD] = [probe_of(gradients[n], allowed) for n in self.differentiated()]
        return found

    def _tolerance(self, passes: int) -> float:
        """Rounding adds up over each layer's sums in each pass, and over one sum across the batch."""
        layers = [node.layer for node in self.nodes]
        over_the_batch = max(math.prod(layer.input) // layer.input[1] for layer in layers)
        terms = passes * sum(layer.fan_in for layer in layers) + over_the_batch
        return tolerance(self.precision, terms, roundings=passes * len(layers))

    def _step(self, node: Node, operands: list[Array]) -> plain.Step:
        layer = node.layer
        size, stride, pad = ((value, value) for value in (layer.size, layer.stride, layer.pad))
        options: dict[str, Any] = {"stride": stride, "pad": pad} if layer.has_window else {}
        options |= {"choice": self.choices[node.name]} if node.name in self.choices else {}
        if layer.kind.endswith("pool"):
            return plain.pool(operands[0], size, largest=layer.kind == "maxpool", **options)
        options |= {"training": self.training} if layer.kind == "batchnorm" else {}
        step: plain.Step = getattr(plain, layer.kind)(*operands, **options)
        return step


def alone(layer: Layer, **options: Any) -> Problem:
    if layer.kind == "conv":
        (n, c, h, w), window = layer.input, (layer.size, layer.pad, layer.stride)
        return Conv(ConvShape(w, h, c, n, layer.outputs, *(value for value in window for _ in "wh")), **options)
    return Network((Node("y", layer, ("x", "other") if layer.kind == "add" else ("x",)),), **options)
