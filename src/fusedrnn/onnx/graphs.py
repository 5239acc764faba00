"""Walks over nodes and their subgraphs."""

from collections.abc import Iterable, Iterator

import onnx


def every_node(steps: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """Yields these nodes and those of their subgraphs."""
    for node in steps:
        yield node
        for graph in subgraphs(node):
            yield from every_node(graph.node)


def nodes_of(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    """Yields the nodes of the model's graph, subgraphs and functions."""
    return every_node(node for owner in [model.graph, *model.functions] for node in owner.node)


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [graph for a in node.attribute for graph in [*a.graphs, *[a.g] * a.HasField("g")]]


def as_graph(node: onnx.NodeProto) -> onnx.GraphProto:
    inputs, outputs = (
        [onnx.helper.make_empty_tensor_value_info(name) for name in names if name]
        for names in (node.input, node.output)
    )
    return onnx.helper.make_graph([node], "node", inputs, outputs)


def stored_names(graph: onnx.GraphProto) -> set[str]:
    return {tensor.name for tensor in (*graph.initializer, *(sparse.values for sparse in graph.sparse_initializer))}


def names_read(node: onnx.NodeProto) -> set[str]:
    """The node's inputs, and the names that its subgraphs take from outside."""
    names = set(node.input)
    for graph in subgraphs(node):
        own = stored_names(graph).union((value.name for value in graph.input), *(step.output for step in graph.node))
        names |= {value.name for value in graph.output}.union(*map(names_read, graph.node)) - own
    return names - {""}
