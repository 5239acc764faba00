"""The suite's back ends, with what they need for a model's problems. These run in their own processes."""

from functools import partial

from fusedrnn.bench.backends.base import Prepared
from fusedrnn.bench.backends.native import Native
from fusedrnn.bench.backends.onnxruntime import OnnxRuntime
from fusedrnn.bench.model.node import Node
from fusedrnn.bench.model.whole import Whole
from fusedrnn.bench.problems.base import FORWARD
from fusedrnn.bench.timing import Work


class Ours(Native):
    """Its variant names the back end of the layers."""

    def node(self, problem: Node) -> Prepared:
        frozen = problem.layer(self.variant).freeze(problem.frozen_as)
        return {FORWARD: Work(partial(frozen, problem.x(), problem.state()), problem.like_onnx)}

    def whole(self, problem: Whole) -> Prepared:
        return {FORWARD: problem.work(problem.our_session())}


class Theirs(OnnxRuntime):
    def node(self, problem: Node) -> Prepared:
        return {FORWARD: self.compile(problem.graph, problem.precision)._replace(results=problem.as_computed)}

    def whole(self, problem: Whole) -> Prepared:
        return {FORWARD: problem.work(problem.their_session())}
