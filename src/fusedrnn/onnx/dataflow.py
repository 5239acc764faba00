"""Finds the dependencies in a model's main graph, and extracts parts of it as models. Nodes go by their index."""

from collections.abc import Collection, Iterable, Mapping
from graphlib import TopologicalSorter

import onnx

from fusedrnn.onnx.constants import SIMPLE_OPERATORS
from fusedrnn.onnx.graphs import names_read, stored_names


class Dataflow:
    def __init__(self, model: onnx.ModelProto) -> None:
        self.model, graph = model, model.graph
        self.nodes: list[onnx.NodeProto] = list(graph.node)
        self.outputs = [value.name for value in graph.output]
        self.reads = [names_read(node) for node in self.nodes]
        self.producers = {name: index for index, node in enumerate(self.nodes) for name in node.output if name}
        self.stored = stored_names(graph)
        # Before version 4 every initializer is listed as an input, and none can be overridden.
        self.inputs = {value.name for value in graph.input} - (self.stored if model.ir_version < 4 else set())
        earlier = {i: [self.producers[n] for n in names if n in self.producers] for i, names in enumerate(self.reads)}
        self.order = list(TopologicalSorter(earlier).static_order())

        # Every part that needs a constant computes it again, so that ONNX Runtime can fold it.
        self.constants = self.stored - self.inputs
        for index in self.order:
            if self.nodes[index].op_type in SIMPLE_OPERATORS and self.reads[index] <= self.constants:
                self.constants.update(self.nodes[index].output)

    def needed(self, names: Iterable[str], known: Collection[str] = ()) -> set[int]:
        """The nodes that compute `names` from the model's inputs and the `known` values."""
        found, waiting = set[int](), list(names)
        while waiting:
            name = waiting.pop()
            if name not in known and (index := self.producers.get(name)) is not None and index not in found:
                found.add(index)
                waiting += self.reads[index]
        return found

    def sources(self, indices: Collection[int], outputs: Iterable[str]) -> set[str]:
        """The values that these nodes and outputs take from elsewhere."""
        names = set(outputs).union(*(self.reads[index] for index in indices))
        return {name for name in names if self.producers.get(name) not in indices}

    def part(
        self, indices: Collection[int], outputs: Collection[str], types: Mapping[str, onnx.TypeProto]
    ) -> onnx.ModelProto:
        """A model of these nodes. Each value that they read and that `types` names becomes an input of that type."""
        whole, sources = self.model.graph, self.sources(indices, outputs)
        model = onnx.ModelProto(ir_version=self.model.ir_version, opset_import=self.model.opset_import)
        graph, kept = model.graph, sources - types.keys()
        graph.name = whole.name
        graph.node.extend(self.nodes[index] for index in sorted(indices))
        graph.input.extend(value for value in whole.input if value.name in kept)
        graph.input.extend(onnx.ValueInfoProto(name=name, type=types[name]) for name in sorted(sources - kept))
        graph.initializer.extend(tensor for tensor in whole.initializer if tensor.name in kept)
        graph.sparse_initializer.extend(tensor for tensor in whole.sparse_initializer if tensor.values.name in kept)
        declared = {value.name: value.type for value in graph.input}
        graph.output.extend(onnx.ValueInfoProto(name=name, type=declared.get(name)) for name in outputs)
        return model

    def stub(self) -> onnx.ModelProto:
        """A model with the same inputs, outputs and metadata, but no nodes. Each output is an input too."""
        model = onnx.ModelProto()
        model.CopyFrom(self.model)
        for field in ("node", "initializer", "sparse_initializer", "value_info", "input"):
            model.graph.ClearField(field)
        whole = self.model.graph
        model.graph.initializer.extend(tensor for tensor in whole.initializer if tensor.name in self.inputs)
        model.graph.input.extend(value for value in whole.input if value.name in self.inputs)
        model.graph.input.extend(value for value in whole.output if value.name not in self.inputs)
        return model
