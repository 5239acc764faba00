"""Drop-ins for torch.nn's recurrent modules, and a module for any cell."""

try:
    import torch as _torch  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "fusedrnn.torch needs PyTorch, which the extra `torch` installs: pip install '.[torch]'", name=error.name
    ) from error

from fusedrnn.torch.cell_layer import CellLayer
from fusedrnn.torch.dynamo import allow_compile
from fusedrnn.torch.modules import GRU, LSTM, RNN, GRUCell, LSTMCell, RNNCell
from fusedrnn.torch.swapping import _blank_frozen, _blank_instance, accelerate, freeze, restore
from fusedrnn.torch.switches import disable, enable, explain

__all__ = ["GRU", "LSTM", "RNN", "CellLayer", "GRUCell", "LSTMCell", "RNNCell"]
__all__ += ["accelerate", "allow_compile", "disable", "enable", "explain", "freeze", "restore"]

# Pickles name these, and must not depend on how the package is laid out.
for _pickled in (GRU, LSTM, RNN, GRUCell, LSTMCell, RNNCell, CellLayer, _blank_instance, _blank_frozen):
    _pickled.__module__ = __name__
