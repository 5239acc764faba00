"""Chooses for each run between the compiled model, a partitioned executor and ONNX Runtime, and caches the choice."""

import threading
import warnings
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fusedrnn.onnx.compiled import NOTHING_NARROWED, CompiledModel
from fusedrnn.onnx.executor import PartitionedExecutor
from fusedrnn.onnx.feeds import Interface
from fusedrnn.onnx.placing import Placement, Placer
from fusedrnn.onnx.specialising import MOST_SETTINGS, CompileStatus, Specialiser
from fusedrnn.onnx.takeover import SessionSettings
from fusedrnn.runtime import system

_MOST_ROUTES, _MOST_EXECUTORS = 4096, 16

Route: TypeAlias = CompiledModel | PartitionedExecutor | None  # None stands for ONNX Runtime's own session

_lock = threading.RLock()  # for choosing, which only a new kind of feed needs


def _after_a_fork() -> None:
    """Any thread that held the lock is gone."""
    global _lock
    _lock = threading.RLock()


system.on_fork(in_child=_after_a_fork)


class _Choice(NamedTuple):
    placements: dict[str, Placement]
    route: Route
    why_not_compiled: str


class Router:
    """Its methods raise ValueError if the nodes must move, and cannot."""

    def __init__(self, placer: Placer, settings: SessionSettings, interface: Interface, compiles: bool) -> None:
        self._placer, self._settings, self._interface = placer, settings, interface
        if settings.obstacle:
            if placer.forced and placer.movable:
                raise ValueError(f"the recurrent nodes must move, and cannot, since {settings.obstacle}")
            placer.forbid(settings.obstacle)

        self._specialiser = Specialiser(placer.flow, settings, interface, placer.precision, compiles)
        self._routes, self._executor = dict[object, Route](), lru_cache(_MOST_EXECUTORS)(self._partition)
        # These are the inputs whose shapes decide which nodes move, and those whose shapes or values decide anything.
        self._sizing = [name for name in placer.open_inputs if placer.movable and name not in interface.fixed_shapes]
        self._open, self._integers = sorted({*self._sizing, *self._specialiser.open}), self._specialiser.integers
        self._needs_feed = bool(self._specialiser.open or self._integers)
        if self._needs_feed and placer.forced:
            self._partitioned({}, "")  # to raise now if the nodes cannot move
        self.may_move = bool(self._open or self._integers) or self._choose({}, stacklevel=5) is not None

    def route(self, feed: Mapping[str, Any]) -> Route:
        try:
            return self._routes[self._key(feed)]
        except (LookupError, AttributeError, TypeError):  # a new kind of feed, or not all arrays
            pass
        try:
            feed = self._interface.checked(feed)
        except (TypeError, ValueError):
            if self._sizing or self._placer.forced:
                raise
            return None  # ONNX Runtime may take it, and if not the session raises this error
        key = self._key(feed | {name: np.asarray(feed.get(name)) for name in self._open})  # text may be in lists
        try:
            return self._routes[key]
        except KeyError:
            route = self._choose(feed, stacklevel=4)
        if len(self._routes) >= _MOST_ROUTES:
            self._routes.clear()
        self._routes[key] = route
        return route

    def _key(self, feed: Mapping[str, Any]) -> object:
        key = [*feed, *[feed[name].shape for name in self._open]]
        for name in self._integers:
            key.append((value := feed[name]).size <= MOST_SETTINGS and value.tobytes())
        return tuple(key)

    def placements(self, feed: Mapping[str, Any] | None) -> dict[str, Placement]:
        if feed is None and self._sizing:
            raise ValueError(f"input_feed is needed, since which nodes move depends on the shapes of {self._sizing}")
        if feed is None and self._needs_feed:
            return self._partitioned({}, "").placements
        return self._plan({} if feed is None else self._interface.checked(feed)).placements

    def compile_status(self, feed: Mapping[str, Any] | None) -> CompileStatus:
        if feed is None and self._needs_feed:
            inputs = sorted({*self._specialiser.open, *self._integers})
            raise ValueError(f"input_feed is needed, since the model is compiled for the shapes or values of {inputs}")
        if self._specialiser.obstacle:
            return CompileStatus(False, self._specialiser.obstacle)
        reason = self._plan({} if feed is None else self._interface.checked(feed)).why_not_compiled
        return CompileStatus(not reason, reason)

    def _choose(self, feed: Mapping[str, Any], stacklevel: int) -> Route:
        (placements, route, _), precision, cause = self._plan(feed), self._placer.precision, ""
        if route is None:
            reasons = "; ".join(sorted({placement.reason for placement in placements.values()})) or "there is none"
            cause = f"the model is not compiled, and no recurrent node moves: {reasons}"
        elif isinstance(route, CompiledModel) and not route._is_narrowed:
            cause = NOTHING_NARROWED
        if cause and precision != "float32":
            warnings.warn(f"precision={precision!r} has no effect, since {cause}", stacklevel=stacklevel)
        return route

    def _plan(self, feed: Mapping[str, Any]) -> _Choice:
        with _lock:
            compiled, placer = self._specialiser.find(feed), self._placer
        if isinstance(compiled, str):
            return self._partitioned(feed, compiled)
        if placer.precision != "float32" and not compiled._is_narrowed and placer.forced and placer.movable:
            return self._partitioned(feed, f"only nodes that move take the precision, since {NOTHING_NARROWED}")
        return _Choice(dict.fromkeys(placer.names, Placement(True, "")), compiled, "")

    def _partitioned(self, feed: Mapping[str, Any], why: str) -> _Choice:
        shapes = {name: value.shape for name, value in feed.items() if isinstance(value, np.ndarray)}
        with _lock:
            placements = self._placer.place(self._interface.fixed_shapes | shapes, feed, self._settings.fewer_threads)
            moved = tuple(name for name, placement in placements.items() if placement.moved)
            executor = self._executor(moved) if moved or self._placer.ort_lacks_nodes else None
        if not isinstance(executor, str):
            return _Choice(placements, executor, why)
        if self._placer.forced:
            raise ValueError(f"the recurrent nodes must move, and cannot: {executor}")
        return _Choice(placements | dict.fromkeys(moved, Placement(False, executor)), None, why)

    def _partition(self, names: tuple[str, ...]) -> PartitionedExecutor | str:
        """Returns an executor that moves these nodes, or the reason why there can be none."""
        numbers = {self._placer.movable[name].number for name in names}
        try:
            return PartitionedExecutor(self._placer.flow, numbers, self._settings, self._placer.precision)
        except ValueError as error:
            return str(error)
