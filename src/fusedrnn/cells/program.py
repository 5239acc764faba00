"""A cell's equations as plain data: what tracing gives, what is saved with a layer, and what names its kernels.

Each node is a tuple. Its operands are the numbers of earlier nodes.

    ("x",)   ("state", index)   ("constant", number)   ("vector", name, gates, gate, initial)
    ("linear", operand, name, gates, bias, projection)   ("gate", linear, gate)   (operation, *operands)
"""

import json
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, Literal, NamedTuple, TypeAlias

from fusedrnn.cells.registry import OPERATIONS

MOST_NODES, MOST_STATES, MOST_GATES, MOST_MATMULS = 1000, 16, 32, 8
_VERSION = 1
LARGEST = 3.4028234663852886e38  # in float32

Node: TypeAlias = tuple[Any, ...]
Width: TypeAlias = Literal["input", "hidden", "output"]


class Linear(NamedTuple):
    """A linear node's fields. One whose name was used before takes the next rows of the same parameters."""

    operand: int
    name: str
    gates: int
    bias: bool
    projection: bool


class Declared(NamedTuple):
    """A parameter of one layer and direction."""

    kind: str  # "weight_ih", "peephole_o" and so on
    gates: int
    units: Width  # of each gate
    k: Width | None  # a matrix's columns; None for a vector
    initial: float | None = None  # None for random values


class Fault(ValueError):
    """What is wrong with a node, or with the results if `node` is None."""

    def __init__(self, node: int | None, message: str) -> None:
        super().__init__(message)
        self.node = node


class Program(NamedTuple):
    name: str
    nodes: tuple[Node, ...]
    results: tuple[int, ...]  # the new states

    @property
    def text(self) -> str:
        return json.dumps({"version": _VERSION, **self._asdict()}, separators=(",", ":"))

    @property
    def linears(self) -> dict[int, Linear]:
        return {number: Linear(*node[1:]) for number, node in enumerate(self.nodes) if node[0] == "linear"}

    @property
    def projects(self) -> bool:
        """Whether a projection gives the output a width other than the hidden one."""
        return any(linear.projection for linear in self.linears.values())

    def widths(self) -> list[Width | None]:
        """Returns each node's width, or None for a number. Raises Fault where two different widths meet."""
        widths: list[Width | None] = []
        output: Width = "output" if self.projects else "hidden"
        for number, node in enumerate(self.nodes):
            found: set[Width | None] = {widths[operand] for operand in operands_of(node)} - {None}
            match node:
                case ("x",):
                    found = {"input"}
                case ("state", 0) | ("linear", _, _, _, _, True):
                    found = {output}
                case ("state" | "linear" | "vector", *_):
                    found = {"hidden"}
                case _ if "input" in found:
                    raise Fault(number, "x has the input's width, so it can only go straight into linear")
            if len(found) > 1:
                raise Fault(number, "this combines a value of the projection's width with one of the hidden width")
            widths.append(found.pop() if found else None)
        return widths

    def parameters(self) -> list[Declared]:
        """Returns the weights, the biases and the projection, as PyTorch orders them, and then the vectors."""
        widths, weights = self.widths(), dict[str, Declared]()
        for number, linear in self.linears.items():
            gates = linear.gates + (weights[linear.name].gates if linear.name in weights else 0)
            weights[linear.name] = Declared(
                f"weight_{linear.name}", gates, widths[number] or "hidden", widths[linear.operand]
            )
        biased = {linear.name for linear in self.linears.values() if linear.bias}
        biases = [w._replace(kind=f"bias_{name}", k=None) for name, w in weights.items() if name in biased]
        vectors = {n[1]: Declared(n[1], n[2], "hidden", None, n[4]) for n in self.nodes if n[0] == "vector"}
        plain, projections = ([w for w in weights.values() if w.units == units] for units in ("hidden", "output"))
        return [*plain, *biases, *projections, *vectors.values()]

    def check(self) -> None:
        """Raises Fault if the program is not valid. Kernels trust one that passes."""
        if not 0 < len(self.results) <= MOST_STATES:
            raise Fault(None, f"a cell must have from 1 to {MOST_STATES} states, got {len(self.results)}")
        if len(self.nodes) > MOST_NODES:
            raise Fault(MOST_NODES, f"a cell may have at most {MOST_NODES} operations")
        for number, node in enumerate(self.nodes):
            if not self._is_well_formed(number, node):
                raise Fault(number, f"the operation {node!r:.200} is not valid")
        if not _is_name(self.name) or not all(self._is_value(result, len(self.nodes)) for result in self.results):
            raise Fault(None, "its name or results are not valid")
        widths = self.widths()
        for index, result in enumerate(self.results):
            wanted = "output" if self.projects and not index else "hidden"
            if widths[result] not in (wanted, None):
                raise Fault(
                    None, f"state {index} must have the {wanted} width, got a value of the {widths[result]} width"
                )
        self._check_parameters(widths)

    def used(self) -> set[int]:
        used = set(self.results)
        for number in reversed(range(len(self.nodes))):
            used.update(operands_of(self.nodes[number]) if number in used else ())
        return used

    def _is_value(self, operand: object, before: int) -> bool:
        return type(operand) is int and 0 <= operand < before and self.nodes[operand][0] != "linear"

    def _is_well_formed(self, number: int, node: Node) -> bool:
        if bool in map(type, node[:4]):  # it would pass for an int
            return False
        match node:
            case ("x",):
                return True
            case ("state", int(index)):
                return 0 <= index < len(self.results)
            case ("constant", float(value)):
                return abs(value) <= LARGEST or abs(value) == float("inf")
            case ("vector", name, int(gates), int(gate), float() | None as initial):
                return _is_name(name) and 0 <= gate < gates <= MOST_GATES and abs(initial or 0) <= LARGEST
            case ("linear", operand, name, int(gates), bool(), bool()):
                return self._is_value(operand, number) and _is_name(name) and 0 < gates <= MOST_GATES
            case ("gate", int(linear), int(gate)):
                return 0 <= linear < number and self.nodes[linear][0] == "linear" and 0 <= gate < self.nodes[linear][3]
            case (str(operation), *operands):
                known = OPERATIONS.get(operation)
                is_allowed = known is not None and not known.internal and known.arity == len(operands)
                return is_allowed and all(self._is_value(operand, number) for operand in operands)
        return False

    def _check_parameters(self, widths: list[Width | None]) -> None:
        used, linears, meanings = self.used(), self.linears, dict[str, object]()
        for count, (number, linear) in enumerate(linears.items(), 1):
            if number not in used:
                raise Fault(number, f"no state depends on this product {linear.name!r}")
            if count > MOST_MATMULS:
                raise Fault(number, f"a cell may have at most {MOST_MATMULS} products")
            if widths[linear.operand] is None:
                raise Fault(number, "linear needs a value that has units, got a number")
        vectors = {node[1]: number for number, node in enumerate(self.nodes) if node[0] == "vector"}
        for name in vectors.keys() - {self.nodes[number][1] for number in used if self.nodes[number][0] == "vector"}:
            raise Fault(vectors[name], f"no state depends on the vector {name!r}")
        inputs = [number for number, linear in linears.items() if widths[linear.operand] == "input"]
        if len(inputs) != 1 or linears[inputs[0]].projection:
            message = "x must go into exactly one linear, which is no projection: ask it for all of the input's gates"
            raise Fault(inputs[-1] if inputs else None, message)
        for number, kind, meaning in self._uses_of_names(widths):
            if meanings.setdefault(kind, meaning) != meaning:
                raise Fault(number, f"the parameter {kind!r} was used before, with other options or another width")

    def _uses_of_names(self, widths: list[Width | None]) -> Iterator[tuple[int, str, object]]:
        for number, node in enumerate(self.nodes):
            if node[0] == "vector":
                yield number, node[1], (node[2], node[4])
            elif node[0] == "linear":
                yield from ((number, f"{p}_{node[2]}", (widths[node[1]], *node[4:])) for p in ("weight", "bias"))


def operands_of(node: Node) -> tuple[int, ...]:
    return node[1:] if node[0] in OPERATIONS else node[1:2] if node[0] in ("linear", "gate") else ()


def _is_name(name: object) -> bool:
    return isinstance(name, str) and bool(re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,63}", name))


@lru_cache(256)
def parsed(text: str) -> Program:
    """The inverse of `Program.text`. Raises ValueError."""
    try:
        fields = json.loads(text)
        if fields["version"] != _VERSION:
            raise ValueError(f"they have version {fields['version']!r:.20}, and need a newer fusedrnn")
        program = Program(fields["name"], tuple(map(tuple, fields["nodes"])), tuple(fields["results"]))
        program.check()
    except KeyError as error:
        raise ValueError(f"the cell's equations lack their {error}") from None
    except (ValueError, TypeError, LookupError, RecursionError) as error:
        raise ValueError(f"the cell's equations cannot be read: {error}") from None
    return program
