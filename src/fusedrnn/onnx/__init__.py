"""ONNX's RNN, GRU and LSTM nodes: loaded as layers, run, and written."""

try:
    import onnx as _onnx  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "fusedrnn.onnx needs onnx, which the extra `onnx` installs: pip install '.[onnx]'", name=error.name
    ) from error

from fusedrnn.onnx.backend import Backend
from fusedrnn.onnx.exporting import export
from fusedrnn.onnx.loading import load

__all__ = ["Backend", "export", "load"]
