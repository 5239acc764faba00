"""A whole model behind ONNX Runtime's interface, with its recurrent nodes on our kernels where that pays."""

import os
import threading
import warnings
from collections.abc import Mapping, Sequence
from functools import lru_cache
from graphlib import CycleError
from typing import Any, Literal

import numpy as np
import onnx

from fusedrnn.layers import checks
from fusedrnn.onnx import host, loading
from fusedrnn.onnx.dataflow import Dataflow
from fusedrnn.onnx.feeds import Interface
from fusedrnn.onnx.placing import Placement, Placer
from fusedrnn.onnx.relay import Relay

_MOST_ROUTES, _MOST_RELAYS = 4096, 16
_IDLE_PROVIDERS = {"AzureExecutionProvider"}  # it is in ONNX Runtime's CPU build, and takes no standard node


class InferenceSession:
    """Like `onnxruntime.InferenceSession`, and as safe to run from several threads.

    precision: of the weights of the nodes that move, as for `freeze`.
    move: "auto" moves the nodes that are large enough to repay the hand-over, by the shapes of each run's inputs.
        "all" moves every node that can move.
    """

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes | onnx.ModelProto,
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        *,
        precision: Literal["float32", "float16", "int8"] = "float32",
        move: Literal["auto", "all"] = "auto",
    ) -> None:
        self._precision = checks.choice("precision", precision, ("float32", "float16", "int8"))
        everything, runtime = checks.choice("move", move, ("auto", "all")) == "all", host.library()
        source = path_or_bytes.SerializeToString() if isinstance(path_or_bytes, onnx.ModelProto) else path_or_bytes
        if not isinstance(source, str | os.PathLike | bytes):
            raise TypeError(f"path_or_bytes must be a path, bytes or a ModelProto, got {type(source).__name__}")
        if not isinstance(sess_options, runtime.SessionOptions | None):
            raise TypeError(f"sess_options must be onnxruntime.SessionOptions, got {type(sess_options).__name__}")
        try:
            self._flow = flow = Dataflow(loading.read(source))
        except CycleError:
            raise ValueError("the model's graph has a cycle") from None
        self._placer = placer = Placer(flow, precision, everything)

        # Where ONNX Runtime cannot run the whole model, this session only describes it.
        source = flow.outline().SerializeToString() if placer.beyond_host else source
        self._whole = whole = runtime.InferenceSession(source, sess_options, providers, provider_options)
        self._inputs = [value for value in whole.get_inputs() if value.name in flow.inputs]
        self._interface = Interface(self._inputs, whole.get_overridable_initializers(), whole.get_outputs())
        self._options = sess_options or runtime.SessionOptions()
        self._options_for_parts = host.options_for_parts(whole.get_session_options())
        self._respect_options()

        self._lock, self._routes = threading.Lock(), dict[object, Relay | None]()
        self._relay = lru_cache(_MOST_RELAYS)(self._cut)
        self._open = placer.open_inputs if placer.movable else []
        self._may_move = bool(self._open) or self._route({}) is not None

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        """The outputs of these names, or all of them."""
        if self._may_move:
            try:
                relay = self._routes[(*input_feed, *[input_feed[name].shape for name in self._open])]
            except (LookupError, AttributeError, TypeError):
                relay = self._meet(self._interface.checked(input_feed))
            if relay:
                self._interface.check_outputs(output_names)
                return relay.run(output_names, self._interface.checked(input_feed), run_options)
        try:
            results: list[Any] = self._whole.run(output_names or self._flow.outputs, input_feed, run_options)
        except Exception as error:
            failure = error
        else:
            return results
        # Only now, so that good calls pay nothing, and a mistake still raises the same wherever the nodes are.
        self._interface.check_outputs(output_names)
        self._interface.checked(input_feed)
        raise failure

    def placements(self, input_feed: Mapping[str, Any] | None = None) -> dict[str, Placement]:
        """For each recurrent node, by name: whether it is `moved` in a run on this feed, and if not the `reason`.

        The feed may be left out if the choice does not depend on its shapes.
        """
        if input_feed is None and self._open:
            raise ValueError(f"input_feed is needed, since which nodes move depends on the shapes of {self._open}")
        return self._plan({} if input_feed is None else self._interface.checked(input_feed))[0]

    def get_inputs(self) -> list[Any]:
        return list(self._inputs)

    def get_outputs(self) -> list[Any]:
        return list(self._whole.get_outputs())

    def get_overridable_initializers(self) -> list[Any]:
        return list(self._whole.get_overridable_initializers())

    def get_modelmeta(self) -> Any:
        return self._whole.get_modelmeta()

    def get_providers(self) -> list[str]:
        return list(self._whole.get_providers())

    def get_provider_options(self) -> dict[str, Any]:
        return dict(self._whole.get_provider_options())

    def get_session_options(self) -> Any:
        return self._options

    def end_profiling(self) -> str:
        return str(self._whole.end_profiling())

    def _respect_options(self) -> None:
        others = [name for name in self.get_providers() if name not in (host.CPU, *_IDLE_PROVIDERS)]
        if others or self._options.enable_profiling:
            reason = f"the session uses {others[0]}" if others else "ONNX Runtime is profiling the whole model"
            if self._placer.forced and self._placer.movable:
                raise ValueError(f"the recurrent nodes must move, and cannot, since {reason}")
            self._placer.forbid(reason)

    def _meet(self, feed: Mapping[str, Any]) -> Relay | None:
        """A feed of new shapes, or one that was not all arrays."""
        key = (*feed, *[np.shape(feed[name]) for name in self._open])
        try:
            return self._routes[key]
        except KeyError:
            relay = self._route(feed)
        if len(self._routes) >= _MOST_ROUTES:
            self._routes.clear()
        self._routes[key] = relay
        return relay

    def _route(self, feed: Mapping[str, Any]) -> Relay | None:
        placements, relay = self._plan(feed)
        if relay is None and self._precision != "float32":
            reasons = "; ".join(sorted({placement.reason for placement in placements.values()})) or "there is none"
            message = f"precision={self._precision!r} has no effect, since no recurrent node moves: {reasons}"
            warnings.warn(message, stacklevel=4 if feed else 3)
        return relay

    def _plan(self, feed: Mapping[str, Any]) -> tuple[dict[str, Placement], Relay | None]:
        shapes = {name: value.shape for name, value in feed.items() if isinstance(value, np.ndarray)}
        with self._lock:
            placements = self._placer.place(shapes, feed)
            moved = tuple(name for name, placement in placements.items() if placement.moved)
            relay = self._relay(moved) if moved or self._placer.beyond_host else None
        if not isinstance(relay, str):
            return placements, relay
        if self._placer.forced:
            raise ValueError(f"the recurrent nodes must move, and cannot: {relay}")
        return placements | dict.fromkeys(moved, Placement(False, relay)), None

    def _cut(self, names: tuple[str, ...]) -> Relay | str:
        """Or why it cannot be done."""
        numbers = {self._placer.movable[name].number for name in names}
        try:
            return Relay(self._flow, numbers, self._options_for_parts, self._precision)
        except ValueError as error:
            return str(error)
