"""fusedrnn's drop-in modules, called as torch.nn's are."""

from typing import Any

import fusedrnn
import fusedrnn.torch
from fusedrnn.bench.backends.torch import Torch


class NativeTorch(Torch):
    tries_one_thread = False

    def apply_threads(self) -> None:
        super().apply_threads()
        fusedrnn.set_num_threads(self.threads)

    def _module(self, name: str, **arguments: Any) -> Any:
        return getattr(fusedrnn.torch, name)(**arguments, backend="native")

    def _rnn_algorithm(self, module: Any, x: Any) -> str:
        return "fused"
