"""torch.nn's recurrent modules with another `forward`, which turns their conventions into a route's."""

from collections.abc import Sequence
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor, nn
from torch.fx import Proxy
from torch.nn.utils.rnn import PackedSequence

from fusedrnn.backends import backend_name
from fusedrnn.torch import padding, routes
from fusedrnn.torch.shapes import InputError, Options

_CELLS = {"GRU": "gru", "LSTM": "lstm", "RNN_TANH": "rnn_tanh", "RNN_RELU": "rnn_relu"}
CELL_PARAMETERS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


class Fused(nn.Module):
    """It holds nothing but a back end's name, so an existing module can simply be given one of these classes."""

    _paired: ClassVar[bool] = False
    _fused_backend: str

    def __init__(self, *arguments: Any, device: Any = None, backend: str | None = None, **options: Any) -> None:
        name = backend_name(backend)
        # `device` is spelt out because `skip_init` looks for it.
        super().__init__(*arguments, **options, **({} if device is None else {"device": device}))
        self._fused_backend = name

    def __prepare_scriptable__(self) -> NoReturn:
        raise TypeError("torch.jit.script takes only torch.nn's own modules: call fusedrnn.torch.restore(model) first")

    def _tensors(self, x: Any, hx: Any, names: Sequence[str]) -> tuple[Sequence[Tensor], list[Tensor]]:
        """The states and the parameters. Pruning and parametrisations put something else in a parameter's place."""
        if not isinstance(x, Tensor):
            raise TypeError(f"input must be a tensor, got {type(x).__name__}")
        state: Sequence[Tensor] = ()
        if hx is not None:
            state = hx if self._paired else (hx,)
            if len(state) != 1 + self._paired or not (isinstance(state[0], Tensor) and isinstance(state[-1], Tensor)):
                raise TypeError(f"hx must be {'a pair of tensors' if self._paired else 'a tensor'}, got {hx!r:.80}")
        own: dict[str, Any] = self._parameters
        return state, [own[name] if name in own else getattr(self, name) for name in names]

    def _choose(self, options: Options, inputs: Sequence[Tensor], simple: bool) -> routes.Route | None:
        return routes.choose(options, inputs, simple)

    def _as_a_leaf(self, *arguments: Any, **options: Any) -> Any:
        """torch.fx traces into every module that is not torch.nn's own."""
        tracer = arguments[0].tracer
        return tracer.create_proxy("call_module", tracer.path_of_module(self), arguments, options)


class _Layer(Fused, nn.RNNBase):
    # `lengths` is not keyword-only, since the TorchScript ONNX exporter passes every default by position.
    def forward(self, input: Any, hx: Any = None, lengths: Any = None) -> tuple[Any, Any]:
        """As torch.nn's. `lengths` has one integer for each sequence of a padded input; padding is never read."""
        if isinstance(input, PackedSequence):
            return self._forward_packed(input, hx, lengths)
        if isinstance(input, Proxy):
            return self._as_a_leaf(input, hx, **({} if lengths is None else {"lengths": lengths}))  # type: ignore[no-any-return]
        state, parameters = self._tensors(input, hx, self._flat_weights_names)
        dimensions = input.dim()
        if dimensions == 3:
            x = input.transpose(0, 1) if self.batch_first else input
        elif dimensions == 2:
            if any(tensor.dim() != 2 for tensor in state):
                raise InputError(f"for unbatched 2-D input, hx must be 2-D too, got shape {tuple(state[0].shape)}")
            x, state = input.unsqueeze(1), [tensor.unsqueeze(1) for tensor in state]
        else:
            raise InputError(f"input must have 2 or 3 dimensions, got shape {tuple(input.shape)}")

        options, inputs, dropout = self._options(), [x, *state, *parameters], self._dropout()
        lengths = None if lengths is None else _as_tensor(lengths)
        route = self._choose(options, inputs, lengths is None and not dropout)
        if route is not None:
            y, *final = route(options, inputs, lengths, dropout)
        elif lengths is not None:
            y, *final = padding.through_packing(super().forward, x, state, lengths)
        else:
            return super().forward(input, hx)  # type: ignore[no-any-return]

        if dimensions == 2:
            y, final = y.squeeze(1), [tensor.squeeze(1) for tensor in final]
        elif self.batch_first:
            y = y.transpose(0, 1)
        return y, tuple(final) if self._paired else final[0]

    def _forward_packed(self, input: PackedSequence, hx: Any, lengths: Any) -> tuple[Any, Any]:
        x, batch_sizes, order, inverse = input
        if lengths is not None:
            raise InputError("lengths must be None for a PackedSequence, which has its own")
        state, parameters = self._tensors(x, hx, self._flat_weights_names)
        route = self._choose(self._options(), [x, *state, *parameters], simple=False)
        if route is None:
            return super().forward(input, hx)  # type: ignore[no-any-return]
        if x.dim() != 2:
            raise InputError(f"a PackedSequence's data must have 2 dimensions, got shape {tuple(x.shape)}")

        batch = int(batch_sizes[0]) if order is None else order.shape[0]
        if any(tensor.dim() != 3 or tensor.shape[1] != batch for tensor in state):
            raise InputError(f"hx must have shape (layers * directions, {batch}, width), got {tuple(state[0].shape)}")
        lengths = torch.searchsorted(-batch_sizes, -torch.arange(batch, device="cpu"))
        inputs = [x, *_reordered(state, order), *parameters]
        y, *final = route(self._options(), inputs, lengths, self._dropout())
        final = _reordered(final, inverse)
        return PackedSequence(y, batch_sizes, order, inverse), tuple(final) if self._paired else final[0]

    def _options(self) -> Options:
        return layer_options(self, self._fused_backend)

    def _dropout(self) -> float:
        return float(self.dropout) if self.training and self.num_layers > 1 else 0.0


def layer_options(layer: nn.RNNBase, backend: str) -> Options:
    hidden, projected = layer.hidden_size, layer.proj_size
    sizes = (layer.input_size, hidden, projected or hidden, layer.num_layers, 2 if layer.bidirectional else 1)
    return Options("lstm_projected" if projected else _CELLS[layer.mode], sizes, layer.bias, backend)


def _as_tensor(lengths: Any) -> Tensor:
    try:
        return torch.atleast_1d(torch.as_tensor(lengths, device="cpu"))  # type: ignore[no-any-return, no-untyped-call, unused-ignore]
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"lengths must be a sequence of integers, got {lengths!r:.80}") from None


def _reordered(states: Sequence[Tensor], order: Tensor | None) -> list[Tensor]:
    return [tensor if order is None else tensor.index_select(1, order) for tensor in states]


class _Cell(Fused, nn.RNNCellBase):
    def forward(self, input: Any, hx: Any = None) -> Any:
        """As torch.nn's."""
        if isinstance(input, Proxy):
            return self._as_a_leaf(input, hx)
        state, parameters = self._tensors(input, hx, CELL_PARAMETERS)
        biased = bool(parameters) and parameters[2] is not None  # a frozen cell has none
        if parameters and biased == (parameters[3] is None):  # only one was removed
            return super().forward(input, hx)
        inputs = [input, *state, *(parameters if biased else parameters[:2])]
        dimensions, options = input.dim(), self._options(biased)
        if dimensions == 1:
            inputs[: 1 + len(state)] = [tensor.unsqueeze(0) for tensor in (input, *state)]
        elif dimensions != 2:
            raise InputError(f"input must have 1 or 2 dimensions, got shape {tuple(input.shape)}")
        route = self._choose(options, inputs, True)
        if route is None:
            return super().forward(input, hx)
        _, *final = route(options, inputs, None, 0.0)
        if dimensions == 1:
            final = [tensor.squeeze(0) for tensor in final]
        return tuple(final) if self._paired else final[0]

    def _options(self, biased: bool) -> Options:
        return cell_options(self, biased, self._fused_backend)


def cell_options(cell: nn.RNNCellBase, biased: bool, backend: str) -> Options:
    name = (
        f"rnn_{cell.nonlinearity}"
        if isinstance(cell, nn.RNNCell)
        else "gru"
        if isinstance(cell, nn.GRUCell)
        else "lstm"
    )
    return Options(name, (cell.input_size, cell.hidden_size, cell.hidden_size, 1, 1), biased, backend)


class GRU(_Layer, nn.GRU):
    """`torch.nn.GRU` on fused kernels. It also takes `backend=`, and its call takes `lengths=`."""


class LSTM(_Layer, nn.LSTM):
    """`torch.nn.LSTM` on fused kernels. It also takes `backend=`, and its call takes `lengths=`."""

    _paired = True


class RNN(_Layer, nn.RNN):
    """`torch.nn.RNN` on fused kernels. It also takes `backend=`, and its call takes `lengths=`."""


class GRUCell(_Cell, nn.GRUCell):
    """`torch.nn.GRUCell` on fused kernels. It also takes `backend=`."""


class LSTMCell(_Cell, nn.LSTMCell):
    """`torch.nn.LSTMCell` on fused kernels. It also takes `backend=`."""

    _paired = True


class RNNCell(_Cell, nn.RNNCell):
    """`torch.nn.RNNCell` on fused kernels. It also takes `backend=`."""
