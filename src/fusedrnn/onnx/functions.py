"""Inlines the calls of a model's own functions."""

import copy
import math
from collections import Counter
from collections.abc import Iterable

import onnx
from onnx import inliner

from fusedrnn.onnx.graphs import every_node

DEEPEST, MOST_GROWTH = 64, 256 << 20
_NODE_BYTES = 1024  # so that small nodes, too, are bounded in number
_BYTES = ""  # the key of a size's bytes; its other keys count the uses of the enclosing function's attributes


def inlined(original: onnx.ModelProto) -> onnx.ModelProto:
    """onnx's inliner drops attributes' defaults and skips functions of another opset, so both are mended first."""
    model = copy.deepcopy(original)
    as_written = _Sizes([], math.inf).of(node for owner in [model.graph, *model.functions] for node in owner.node)
    sizes = _Sizes(model.functions, as_written[_BYTES] + MOST_GROWTH)
    sizes.of(model.graph.node)
    for node in every_node([*model.graph.node, *(node for key in sizes.bodies for node in sizes.functions[key].node)]):
        node.attribute.extend(sizes.defaults(node))
    # A valid model's functions use only operators that mean the same in its own opsets.
    versions = {entry.domain: entry.version for entry in model.opset_import}
    for entry in (entry for function in model.functions for entry in function.opset_import):
        if entry.domain not in versions:
            versions[entry.domain] = entry.version
            model.opset_import.append(entry)
        entry.version = versions[entry.domain]
    return inliner.inline_local_functions(model)


class _Sizes:
    """Sizes nodes as if inlined, and raises ValueError beyond `most`, since nested calls can grow exponentially."""

    def __init__(self, functions: Iterable[onnx.FunctionProto], most: float) -> None:
        self.functions, self._most = {(f.domain, f.name, f.overload): f for f in functions}, most
        self.bodies: dict[tuple[str, str, str], Counter[str]] = {}  # the sizes of the functions that are called

    def defaults(self, node: onnx.NodeProto) -> list[onnx.AttributeProto]:
        """The default attributes that this call does not override."""
        function, given = self.functions.get(_key(node)), {attribute.name for attribute in node.attribute}
        return [default for default in function.attribute_proto if default.name not in given] if function else []

    def of(self, nodes: Iterable[onnx.NodeProto], depth: int = 0) -> Counter[str]:
        if depth > DEEPEST:
            raise ValueError(f"they call themselves, or with their subgraphs are more than {DEEPEST} deep")
        total = Counter[str]()
        for node in nodes:
            if (key := _key(node)) in self.functions and key not in self.bodies:
                self.bodies[key] = self.of(self.functions[key].node, depth + 1)
            body = self.bodies.get(key, Counter())
            total[_BYTES] += body[_BYTES] + _NODE_BYTES + sum(map(len, [node.name, *node.input, *node.output]))
            for attribute in [*node.attribute, *self.defaults(node)]:
                for name, count in self._of_attribute(attribute, depth).items():
                    total[name] += count * max(1, body[attribute.name])
            if total[_BYTES] > self._most:
                raise ValueError(f"writing them out would add more than {MOST_GROWTH >> 20} MiB")
        return total

    def _of_attribute(self, attribute: onnx.AttributeProto, depth: int) -> Counter[str]:
        if attribute.ref_attr_name:
            return Counter([attribute.ref_attr_name])
        nodes = [node for graph in [*attribute.graphs, attribute.g] for node in graph.node]
        return Counter({_BYTES: attribute.ByteSize()}) + (self.of(nodes, depth + 1) if nodes else Counter())


def _key(node: onnx.NodeProto) -> tuple[str, str, str]:
    return node.domain, node.op_type, node.overload
