"""Embedding, recurrent layers and softmax. Every `impl` has the same parameters, and from a seed the same values."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import fusedrnn.torch
from fusedrnn.lm.batches import PADDING
from fusedrnn.lm.settings import Settings

_CELLS: dict[str, Callable[..., Any]] = {
    "GRU": torch.gru_cell,
    "LSTM": torch.lstm_cell,
    "RNN_TANH": torch.rnn_tanh_cell,
    "RNN_RELU": torch.rnn_relu_cell,
}


class LanguageModel(nn.Module):
    def __init__(self, settings: Settings, words: int) -> None:
        super().__init__()
        kind, _, nonlinearity = settings.mode.partition("_")
        self.embedding = nn.Embedding(words, settings.embedding)
        self.dropout = nn.Dropout(settings.dropout)
        self.rnn = getattr(fusedrnn.torch if settings.impl == "fused" else nn, kind.upper())(
            settings.embedding,
            settings.hidden,
            num_layers=settings.layers,
            dropout=settings.dropout if settings.layers > 1 else 0,
            **({"nonlinearity": nonlinearity} if nonlinearity else {}),
        )
        self.decoder = nn.Linear(settings.hidden, words)
        self._unfused = settings.impl == "unfused"

    def forward(self, inputs: Tensor, targets: Tensor) -> Tensor:
        """The sum of the targets' negative log-likelihoods. Padding never reaches the decoder."""
        x, real = self.dropout(self.embedding(inputs)), targets != PADDING
        y = self._loop_of_cells(x) if self._unfused else self.rnn(x)[0]
        return nn.functional.cross_entropy(self.decoder(self.dropout(y[real])), targets[real], reduction="sum")

    def next_word(self, inputs: Tensor, state: Any) -> tuple[Tensor, Any]:
        """The logits after the words of one sequence, and the state to go on from."""
        y, state = self.rnn(self.embedding(inputs), state)
        return self.decoder(y[-1]), state

    def _loop_of_cells(self, x: Tensor) -> Tensor:
        """Runs the layers step by step, through the functions that torch.nn's Cell modules call."""
        cell, paired = _CELLS[self.rnn.mode], self.rnn.mode == "LSTM"
        zeros = x.new_zeros(x.shape[1], self.rnn.hidden_size)
        for layer, weights in enumerate(self.rnn.all_weights):
            state, outputs = (zeros, zeros) if paired else zeros, []
            for step in self.dropout(x) if layer else x:
                state = cell(step, state, *weights)
                outputs.append(state[0] if paired else state)
            x = torch.stack(outputs)
        return x
