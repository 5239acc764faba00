"""Chooses for each run between ONNX Runtime's whole model and a partitioned executor, and caches the choice."""

import threading
import warnings
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from fusedrnn.onnx.executor import PartitionedExecutor
from fusedrnn.onnx.feeds import Interface
from fusedrnn.onnx.placing import Placement, Placer
from fusedrnn.onnx.takeover import SessionSettings

_MOST_ROUTES, _MOST_EXECUTORS = 4096, 16


class Router:
    """Its methods raise ValueError if the nodes must move, and cannot."""

    def __init__(self, placer: Placer, settings: SessionSettings, interface: Interface) -> None:
        self._placer, self._settings, self._interface = placer, settings, interface
        if settings.obstacle:
            if placer.forced and placer.movable:
                raise ValueError(f"the recurrent nodes must move, and cannot, since {settings.obstacle}")
            placer.forbid(settings.obstacle)

        self._lock, self._routes = threading.Lock(), dict[object, PartitionedExecutor | None]()
        self._executor = lru_cache(_MOST_EXECUTORS)(self._partition)
        self._open = [name for name in placer.open_inputs if placer.movable and name not in interface.fixed_shapes]
        self.may_move = bool(self._open) or self._choose({}, stacklevel=5) is not None

    def route(self, feed: Mapping[str, Any]) -> PartitionedExecutor | None:
        """Returns None if ONNX Runtime's own session is to run this feed."""
        try:
            return self._routes[(*feed, *[feed[name].shape for name in self._open])]
        except (LookupError, AttributeError, TypeError):  # new shapes, or not all arrays
            pass
        feed = self._interface.checked(feed)
        key = (*feed, *[np.shape(feed[name]) for name in self._open])
        try:
            return self._routes[key]
        except KeyError:
            executor = self._choose(feed, stacklevel=4)
        if len(self._routes) >= _MOST_ROUTES:
            self._routes.clear()
        self._routes[key] = executor
        return executor

    def placements(self, feed: Mapping[str, Any] | None) -> dict[str, Placement]:
        if feed is None and self._open:
            raise ValueError(f"input_feed is needed, since which nodes move depends on the shapes of {self._open}")
        return self._plan({} if feed is None else self._interface.checked(feed))[0]

    def _choose(self, feed: Mapping[str, Any], stacklevel: int) -> PartitionedExecutor | None:
        placements, executor = self._plan(feed)
        if executor is None and (precision := self._placer.precision) != "float32":
            reasons = "; ".join(sorted({placement.reason for placement in placements.values()})) or "there is none"
            message = f"precision={precision!r} has no effect, since no recurrent node moves: {reasons}"
            warnings.warn(message, stacklevel=stacklevel)
        return executor

    def _plan(self, feed: Mapping[str, Any]) -> tuple[dict[str, Placement], PartitionedExecutor | None]:
        shapes = {name: value.shape for name, value in feed.items() if isinstance(value, np.ndarray)}
        with self._lock:
            placements = self._placer.place(self._interface.fixed_shapes | shapes, feed, self._settings.fewer_threads)
            moved = tuple(name for name, placement in placements.items() if placement.moved)
            executor = self._executor(moved) if moved or self._placer.ort_lacks_nodes else None
        if not isinstance(executor, str):
            return placements, executor
        if self._placer.forced:
            raise ValueError(f"the recurrent nodes must move, and cannot: {executor}")
        return placements | dict.fromkeys(moved, Placement(False, executor)), None

    def _partition(self, names: tuple[str, ...]) -> PartitionedExecutor | str:
        """Returns an executor that moves these nodes, or the reason why there can be none."""
        numbers = {self._placer.movable[name].number for name in names}
        try:
            return PartitionedExecutor(self._placer.flow, numbers, self._settings, self._placer.precision)
        except ValueError as error:
            return str(error)
