"""The suite's networks, and an unfused recurrent stack, in PyTorch's operators."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fusedrnn.bench.checking import Array
from fusedrnn.bench.problems.network import Layer, Node
from fusedrnn.bench.problems.plain import EPSILON


class FlatNetwork:
    """A network with its operators bound beforehand. It frees an activation after its last use, as a module does."""

    def __init__(
        self,
        nodes: Sequence[Node],
        given: Mapping[str, Tensor],
        training: bool,
        make: Callable[..., Callable[..., Tensor]],
    ) -> None:
        last_reader = {source: node for node in nodes for source in node.sources}
        self._inputs = {name: given[name] for name in nodes[0].sources}
        self._steps = [
            (
                node,
                make(node.layer, training, *(given[name] for name in node.operands[len(node.sources) :])),
                [(dict.pop if last_reader[source] is node else dict.get, source) for source in node.sources],
            )
            for node in nodes
        ]

    def __call__(self, observe: Callable[[Node, Tensor], None] | None = None) -> Tensor:
        values = self._inputs.copy()
        for node, operator, sources in self._steps:
            if observe:
                observe(node, values[node.sources[0]])
            y = values[node.name] = operator(*[fetch(values, name) for fetch, name in sources])
        return y

    def choices(self) -> dict[str, Array]:
        found = {}

        def observe(node: Node, x: Tensor) -> None:
            if node.layer.kind in ("relu", "maxpool"):
                found[node.name] = (x > 0 if node.layer.kind == "relu" else x.float()).numpy(force=True)

        self(observe)
        return found


def operator_for(layer: Layer, training: bool, *parameters: Tensor) -> Callable[..., Tensor]:
    size, stride, pad = layer.size, layer.stride, layer.pad
    match layer.kind:
        case "conv":
            return lambda x: functional.conv2d(x, parameters[0], None, stride, pad)
        case "linear":
            return lambda x: functional.linear(x.flatten(1), parameters[0])
        case "batchnorm":
            scale, shift, mean, variance = parameters
            return lambda x: functional.batch_norm(x, mean, variance, scale, shift, training, eps=EPSILON)
        case "maxpool":
            return lambda x: torch.max_pool2d(x, size, stride, pad)
        case "avgpool":
            return lambda x: functional.avg_pool2d(x, size, stride, pad)
    return torch.add if layer.kind == "add" else torch.relu


class CellLoop(torch.nn.Module):
    """A loop over cells, as users write where no fused layer fits. Its parameters are in torch.nn's order."""

    def __init__(self, cell: Any, input_size: int, num_layers: int, bidirectional: bool, **options: Any) -> None:
        super().__init__()
        self._directions = 1 + bidirectional
        widths = [input_size] + [self._directions * options["hidden_size"]] * (num_layers - 1)
        cells = (cell(input_size=width, **options) for width in widths for _ in range(self._directions))
        self.cells = torch.nn.ModuleList(cells)

    def forward(self, x: Tensor) -> tuple[Tensor, None]:
        for first in range(0, len(self.cells), self._directions):
            steps = x.unbind()
            x = torch.stack(_scan(self.cells[first], steps))
            if self._directions == 2:
                x = torch.cat([x, torch.stack(_scan(self.cells[first + 1], steps[::-1])[::-1])], 2)
        return x, None


class CellStream:
    """Single steps through the cells of a one-directional `CellLoop`."""

    def __init__(self, cells: Iterable[torch.nn.Module]) -> None:
        self._cells = list(enumerate(cells))
        self.reset()

    def reset(self) -> None:
        self._states: list[Any] = [None] * len(self._cells)

    def step(self, x: Tensor) -> Tensor:
        for layer, cell in self._cells:
            state = self._states[layer] = cell(x, self._states[layer])
            x = state[0] if type(state) is tuple else state
        return x


def _scan(cell: torch.nn.Module, steps: Sequence[Tensor]) -> list[Tensor]:
    state, outputs = None, []
    for step in steps:
        state = cell(step, state)
        outputs.append(state[0] if isinstance(state, tuple) else state)
    return outputs
