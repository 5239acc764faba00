"""The generated kernels."""

from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

from fusedrnn.backends.protocol import Array, Lengths, Stack
from fusedrnn.cells import EQUATIONS
from fusedrnn.cells.tracing import trace
from fusedrnn.jit.targets import host_target
from fusedrnn.kernels.inference import Call, Inference, Snapshot, take_snapshot
from fusedrnn.kernels.network import Network
from fusedrnn.kernels.strips import Format
from fusedrnn.runtime import system
from fusedrnn.runtime.threads import get_num_threads

_JOBS_KEPT = 512  # for each engine; a few kilobytes each


class NativeEngine:
    def __init__(self, stack: Stack, parameters: Mapping[str, Array], frozen: bool) -> None:
        listed = list(stack.parameters())
        network = Network(
            trace(EQUATIONS[stack.cell]),
            Format(host_target(), stack.dtype),
            stack.input_size,
            stack.hidden_size,
            stack.output_size,
            stack.layers,
            stack.directions,
            tuple((parameter.kind, parameter.layer, parameter.direction) for parameter in listed),
        )
        arrays = tuple(parameters[parameter.name] for parameter in listed)
        snapshot = take_snapshot(network, arrays, get_num_threads()) if frozen else None
        self._weights = (snapshot.memory,) if snapshot else arrays
        self._inference = lru_cache(_JOBS_KEPT)(partial(_plan_inference, network, snapshot))

    def infer(
        self, x: Array, initial: Sequence[Array], lengths: Lengths | None, y: Array, final: Sequence[Array], add: bool
    ) -> None:
        ragged = lengths is not None
        inference = self._inference(x.shape, x.strides, y.strides, bool(initial), ragged, add, get_num_threads())
        if lengths is None:
            inference.job.run(*self._weights, x, y, *final, *initial)
        else:
            inference.job.run(*self._weights, x, y, *final, *initial, inference.table(lengths))


def _plan_inference(network: Network, snapshot: Snapshot | None, shape: tuple[int, ...], *rest: Any) -> Inference:
    return Inference(network, snapshot, Call(shape[0], shape[1], *rest), system.l2_bytes())
