"""Creates ONNX Runtime's sessions and options, and translates its types."""

import re
from collections.abc import Collection, Sequence
from typing import Any

import onnx
import onnx.parser

CPU = "CPUExecutionProvider"
FATAL = 4  # a level of logging
_NUMPYS_TYPES = "float double float16 bool string int8 int16 int32 int64 uint8 uint16 uint32 uint64"
EMPTY_MODEL = onnx.parser.parse_model('<ir_version: 8, opset_import: ["": 14]> idle () => (float y) <float y = {0}> {}')


def module() -> Any:
    """ONNX Runtime is imported late, since the rest of the package works without it."""
    import onnxruntime

    return onnxruntime


def copy_options(options: Any, **changes: Any) -> Any:
    """A copy of SessionOptions, without their providers and their libraries of custom operators.

    They have no copy method, so this takes the copy of an uninitialised session, which still has the supplied weights.
    """
    session = module().capi._pybind_state.InferenceSession
    copy = session(options, EMPTY_MODEL.SerializeToString(), False, False).session_options
    for name, value in changes.items():
        setattr(copy, name, value)
    return copy


def quiet_options() -> Any:
    """Options for a session that starts no threads and prints nothing."""
    options = module().SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, FATAL
    return options


def create_session(model: onnx.ModelProto, options: Any, disabled_optimizers: Collection[str] = ()) -> Any:
    """Raises ValueError if ONNX Runtime refuses the model."""
    keywords = {"enable_fallback": False, "read_config_from_model": False, "disabled_optimizers": disabled_optimizers}
    try:
        return module().InferenceSession(model.SerializeToString(), options, [CPU], **keywords)
    except Exception as error:  # its exceptions have no base of their own
        raise ValueError(f"ONNX Runtime refuses a part of the model: {error}") from None


def infer_shapes(model: onnx.ModelProto) -> dict[str, Sequence[int]]:
    """The known shapes of the outputs. Unlike onnx's inference, ONNX Runtime's sees through computed shapes."""
    options = quiet_options()
    options.graph_optimization_level = module().GraphOptimizationLevel.ORT_ENABLE_BASIC
    outputs = create_session(model, options).get_outputs()
    return {value.name: value.shape for value in outputs if all(isinstance(size, int) for size in value.shape)}


def element_type(text: str) -> int | None:
    """The element type that a name such as `tensor(float)` gives, or None if NumPy cannot hold such a value."""
    match = re.fullmatch(r"tensor\((\w+)\)", text)
    return onnx.TensorProto.DataType.Value(match[1].upper()) if match and match[1] in _NUMPYS_TYPES.split() else None


def type_of(value: Any) -> onnx.TypeProto | None:
    """The type of a session's output, or None if it cannot be fed to another session."""
    if element := element_type(value.type):
        # Two sessions may invent one name for different sizes. No dimensions may mean that their number is unknown.
        shape = [size if isinstance(size, int) else None for size in value.shape]
        return onnx.helper.make_tensor_type_proto(element, shape or None)
    if value.type.startswith("seq(") and (element := element_type(value.type[4:-1])):
        return onnx.helper.make_sequence_type_proto(onnx.helper.make_tensor_type_proto(element, None))
    return None
