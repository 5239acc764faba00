"""The suite's back ends, with what they need for a model's problems. These run in their own processes."""

from functools import partial

from fusedrnn.bench.backends.base import Prepared, Unsupported
from fusedrnn.bench.backends.native import Native
from fusedrnn.bench.backends.onnxruntime import OnnxRuntime
from fusedrnn.bench.checking import Array
from fusedrnn.bench.model.node import Node
from fusedrnn.bench.model.whole import STEPS, Whole
from fusedrnn.bench.problems.base import FORWARD
from fusedrnn.bench.timing import Work


class Ours(Native):
    """Its variant names the back end of the layers."""

    tries_one_thread = True  # as the peers do, since a session may leave the whole model to ONNX Runtime

    def node(self, problem: Node) -> Prepared:
        frozen = problem.layer(self.variant).freeze(problem.frozen_as)
        return {FORWARD: Work(partial(frozen, problem.x(), problem.state()), problem.like_onnx)}

    def whole(self, problem: Whole) -> Prepared:
        return {**_stream(problem), **problem.runs(partial(problem.our_session(self.threads).run, None))}


class Theirs(OnnxRuntime):
    def node(self, problem: Node) -> Prepared:
        return {FORWARD: self.compile(problem.graph, problem.precision)._replace(results=problem.as_computed)}

    def whole(self, problem: Whole) -> Prepared:
        return problem.runs(partial(problem.their_session(self.threads).run, None))


def _stream(problem: Whole) -> Prepared:
    try:
        stream = (model := problem.compiled()).stream()
    except ValueError as error:
        return dict.fromkeys(STEPS, Unsupported(str(error)))
    inputs = [name for name in model.inputs if name not in problem.state]
    outputs = [name for name in model.outputs if name not in problem.state.values()]

    def run(feed: dict[str, Array]) -> list[Array]:
        if feed is problem.feed:  # after the first call, it is the stream's own state that is checked
            stream.set_state({name: feed[name] for name in problem.state})
        results = stream.step(*(feed[name] for name in inputs))
        found = dict(zip(outputs, [results] if len(outputs) == 1 else results, strict=True))
        found |= {problem.state[name]: array for name, array in stream.get_state().items()}
        return [found[name].reshape(shape) for name, shape in model.outputs.items()]

    return problem.works(STEPS, run, partial(stream.step, *(problem.feed[name] for name in inputs)))
