"""ONNX Runtime's sessions: of the whole model, of its parts, and those that only infer shapes."""

import re
from collections.abc import Sequence
from typing import Any

import onnx

CPU = "CPUExecutionProvider"
_STOP_SPINNING = "session.force_spinning_stop"
FATAL = 4  # a level of logging
_NUMPYS_TYPES = "float double float16 bool string int8 int16 int32 int64 uint8 uint16 uint32 uint64"


def library() -> Any:
    """Imported late, since the rest of the package works without it."""
    import onnxruntime

    return onnxruntime


def options_for_parts(copy: Any) -> Any:
    """Changes and returns `copy`, which must not be the user's own options."""
    copy.optimized_model_filepath = ""  # the whole model is there
    try:
        copy.get_session_config_entry(_STOP_SPINNING)
    except RuntimeError:
        # Each part has its own pool, whose idle threads would spin through our turn and the other parts'.
        copy.add_session_config_entry(_STOP_SPINNING, "1")
    return copy


def start(model: onnx.ModelProto, options: Any) -> Any:
    """Raises ValueError if ONNX Runtime refuses the model."""
    try:
        return library().InferenceSession(model.SerializeToString(), options, [CPU], enable_fallback=False)
    except Exception as error:  # its exceptions have no base of their own
        raise ValueError(f"ONNX Runtime refuses a part of the model: {error}") from None


def known_shapes(model: onnx.ModelProto) -> dict[str, Sequence[int]]:
    """Of its outputs. Unlike onnx's inference, ONNX Runtime's sees through computed shapes."""
    options = library().SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, FATAL
    options.graph_optimization_level = library().GraphOptimizationLevel.ORT_ENABLE_BASIC
    outputs = start(model, options).get_outputs()
    return {value.name: value.shape for value in outputs if all(isinstance(size, int) for size in value.shape)}


def element_type(text: str) -> int | None:
    """Of a type such as `tensor(float)`, if it is of tensors that NumPy can hold."""
    match = re.fullmatch(r"tensor\((\w+)\)", text)
    return onnx.TensorProto.DataType.Value(match[1].upper()) if match and match[1] in _NUMPYS_TYPES.split() else None


def type_of(value: Any) -> onnx.TypeProto | None:
    """Of a session's output, if it can be fed to another session."""
    if element := element_type(value.type):
        # Two sessions may invent one name for different sizes. No dimensions may mean that their number is unknown.
        shape = [size if isinstance(size, int) else None for size in value.shape]
        return onnx.helper.make_tensor_type_proto(element, shape or None)
    if value.type.startswith("seq(") and (element := element_type(value.type[4:-1])):
        return onnx.helper.make_sequence_type_proto(onnx.helper.make_tensor_type_proto(element, None))
    return None
