"""OpenVINO on a whole model. Only its own process imports this, since it may be absent."""

import re
from functools import partial
from typing import Any

import onnx

from fusedrnn.bench.backends.base import Prepared
from fusedrnn.bench.backends.openvino import OpenVino
from fusedrnn.bench.checking import Array
from fusedrnn.bench.model.whole import RUNS, Whole
from fusedrnn.onnx import loading

_SOURCE_LINES = re.compile(r"(Exception from|Check '.*?' failed at) \S+")  # which crowd out the cause of its errors


class Theirs(OpenVino):
    def whole(self, problem: Whole) -> Prepared:
        """It gets the shapes and constants that we compile for, and its timed calls copy nothing in or out."""
        model, constants = loading.read(problem.path), problem.constants
        shapes = {name: array.shape for name, array in problem.feed.items() if name not in constants}
        inputs = [
            onnx.helper.make_tensor_value_info(value.name, value.type.tensor_type.elem_type, shapes[value.name])
            for value in model.graph.input
            if value.name in shapes
        ]
        del model.graph.input[:]
        model.graph.input.extend(inputs)
        model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in constants.items())
        settings = {"INFERENCE_NUM_THREADS": self.threads, "INFERENCE_PRECISION_HINT": "f32"}
        try:
            compiled = self._core.compile_model(self._core.read_model(model.SerializeToString()), "CPU", settings)
        except RuntimeError as error:
            raise RuntimeError(_SOURCE_LINES.sub("", str(error))) from None
        request = compiled.create_infer_request()

        def run(feed: dict[str, Array]) -> Any:
            return request.infer([feed[value.name] for value in inputs]).to_tuple()

        run(problem.feed)  # which leaves the inputs in the request
        return problem.works(RUNS, run, partial(request.infer, share_outputs=True))
