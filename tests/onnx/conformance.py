"""ONNX's own node cases, through the compiler. Run as a program, it takes them all and prints the counts."""

import copy
import importlib
import pkgutil
import re
import sys
import warnings
from collections import Counter

import numpy as np
import onnx
from compiled_support import runtime
from onnx import numpy_helper

import fusedrnn.onnx
from fusedrnn.onnx.graphs import nodes_of
from fusedrnn.onnx.importing import CONSTANTS_ONLY, OLDEST_OPSET, SUPPORTED

# What docs/operators.md rules out, by the words of the refusal. Any other refusal is a failure.
OUT_OF_SCOPE = {
    "a sequence, an optional or text": r"no tensor of a known type|works on text",
    "arithmetic that is not in float32": r"only float32 is compiled",
    "training mode": r"training mode",
    "MaxPool's indices": r"\(MaxPool\): it may have only 1 of",
    "sequences of different lengths": r"shorter than X",
    "a case in which ONNX Runtime departs from the specification": r"runtimes differ",
}
# The first counts the overhang of `ceil_mode` as padding. The others expect their own rounding error in place of 0.
AS_ONNX_RUNTIME = (
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
    "test_dft_inverse",
    "test_dft_inverse_opset19",
)
# These write out the plain formula, and then expect more accuracy than it has in any runtime.
_IMPOSSIBLE = "test_logsoftmax_small_log_probability.*_expanded"


def cases(modules=None):
    """The cases in these modules of onnx's, or in all, whose operators are all supported. An import makes its cases."""
    with warnings.catch_warnings(action="ignore"):
        package = importlib.import_module("onnx.backend.test.case.node")
        for name in modules or [module.name for module in pkgutil.iter_modules(package.__path__)]:
            importlib.import_module(f"{package.__name__}.{name}")
    return [
        case
        for case in package._NodeTestCases
        if all(node.op_type in SUPPORTED and not node.domain for node in nodes_of(case.model))
        and not re.match(_IMPOSSIBLE, case.name)
    ]


def outcome(case, all_constant=False):
    """Returns how it passed, or why it was refused. Raises if a result is wrong, or a refusal has no good reason."""
    inputs, expected = (list(map(_array, values)) for values in case.data_sets[0])
    result = _outcome(case, inputs, expected, all_constant)
    types = {str(array.dtype) for array in [*inputs, *expected] if isinstance(array, np.ndarray)}
    if "float32" in result and "float64" in types and len(case.model.graph.node) == 1:
        case = copy.deepcopy(case)  # some operators, such as Einsum, have no case in float32
        for value in case.model.graph.input:
            if value.type.tensor_type.elem_type == onnx.TensorProto.DOUBLE:
                value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
        narrow = ([a.astype("f") if a.dtype == float else a for a in arrays] for arrays in (inputs, expected))
        if _outcome(case, *narrow, all_constant) == "passed":
            return "refused in float64, and passed in float32"
    return result


def _outcome(case, inputs, expected, all_constant):
    given, operator = (
        dict(zip((v.name for v in case.model.graph.input), inputs, strict=True)),
        case.model.graph.node[0].op_type,
    )
    fed = 0 if all_constant or operator in CONSTANTS_ONLY else 1 if operator in ("Resize", "Upsample") else len(given)
    feed = {name: value for name, value in list(given.items())[:fed] if getattr(value, "dtype", None) == np.float32}
    constants = {name: value for name, value in given.items() if name not in feed}
    for opset in case.model.opset_import:  # a case has the opset in which its operator last changed
        opset.version = max(opset.version, OLDEST_OPSET)
    try:
        compiled = fusedrnn.onnx.compile(case.model, {name: value.shape for name, value in feed.items()}, constants)
    except ValueError as error:
        for reason in (reason for reason, words in OUT_OF_SCOPE.items() if re.search(words, str(error))):
            return reason
        raise
    if case.name in AS_ONNX_RUNTIME:
        ((got,), (want,)) = compiled.run(None, feed), runtime(case.model, given)
        np.testing.assert_allclose(got, want, rtol=0, atol=1e-6 * np.abs(want).max())
        return "as ONNX Runtime, and not as the case"
    for got, want in zip(compiled.run(None, feed), expected, strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        if want.dtype.kind in "biuO":
            np.testing.assert_array_equal(got, want)
        else:
            np.testing.assert_allclose(got.astype(float), want.astype(float), rtol=case.rtol, atol=case.atol)
    return "passed"


def _array(value):
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def main():
    everything, failures = cases(), 0
    for title, all_constant in [("float32 inputs are fed", False), ("every input is a constant", True)]:
        counts = Counter()
        for case in everything:
            try:
                counts[outcome(case, all_constant)] += 1
            except Exception as error:
                print(f"FAILED {case.name}: {' '.join(str(error).split()):.300}", flush=True)
                counts["FAILED"] += 1
        print(f"{len(everything)} cases of onnx {onnx.__version__}, where {title}:")
        for name, count in counts.most_common():
            print(f"{count:6} {'refused, for ' * (name in OUT_OF_SCOPE)}{name}", flush=True)
        failures += counts["FAILED"]
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
