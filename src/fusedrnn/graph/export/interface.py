"""What is exported, and the names that it gets in C."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from fusedrnn.graph.ir import Graph, Shape

_LONGEST_NAME = 64


class Step(NamedTuple):
    """A graph, with the name and shape of each of its inputs and outputs, in its order."""

    graph: Graph
    inputs: Mapping[str, Shape]
    outputs: Mapping[str, Shape]
    state: Mapping[str, str]  # the output that feeds each such input on the next call

    @property
    def arguments(self) -> list["Argument"]:
        """The inputs, and then the outputs, that are not state."""
        inputs = [Argument(name, shape, False) for name, shape in self.inputs.items() if name not in self.state]
        fed_back = set(self.state.values())
        return inputs + [Argument(name, shape, True) for name, shape in self.outputs.items() if name not in fed_back]


class Argument(NamedTuple):
    name: str  # in the model
    shape: Shape
    is_output: bool


class Blocks(NamedTuple):
    """A block of any length runs as some calls of `long`, and then calls of `single`, which takes one time step."""

    long: Step
    single: Step
    length: int  # the time steps that `long` takes
    time_axes: list[int | None]  # by argument; None for one that has no such axis


def prefix_of(file_name: str) -> str:
    """The start of every name that the header declares."""
    word = _identifier(file_name)
    return word if word[:1].isalpha() else f"model_{word}".rstrip("_")


def parameter_names(arguments: Iterable[Argument]) -> list[str]:
    """Each begins with `in` or `out`, so that it is no keyword and no macro, and they differ even in capitals."""
    names: list[str] = []
    for argument in arguments:
        word, side = _identifier(argument.name).lower(), "out" if argument.is_output else "in"
        name = stem = word if word.startswith(f"{side}put") else f"{side}_{word}" if word else f"{side}put"
        number = 1
        while name in names:
            name = f"{stem}_{(number := number + 1)}"
        names.append(name)
    return names


def _identifier(text: str) -> str:
    """C++ reserves names with two underscores in a row."""
    return "_".join(re.findall("[A-Za-z0-9]+", text))[:_LONGEST_NAME].rstrip("_")
