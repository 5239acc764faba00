"""Checks and times a model's nodes, and then the whole, by the suite's method."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

from fusedrnn.bench.backends import Entry
from fusedrnn.bench.model.extents import extents
from fusedrnn.bench.model.feeds import CannotGuessError, FeedOptions, make_feed
from fusedrnn.bench.model.node import MOST_ELEMENTS, alone
from fusedrnn.bench.model.whole import Whole
from fusedrnn.bench.problems.base import FORWARD, Problem
from fusedrnn.bench.results.records import Row
from fusedrnn.bench.results.words import one_line
from fusedrnn.bench.rows import Settings
from fusedrnn.bench.runner import Runner
from fusedrnn.onnx import loading
from fusedrnn.onnx.placing import Placement

_BACKENDS = "fusedrnn.bench.model.backends"
_NODE_SECONDS, _WHOLE_SECONDS = 0.15, 1.0


class Outcome(NamedTuple):
    name: str
    description: str
    fault: str = ""
    rows: tuple[Row, ...] = ()  # ours and ONNX Runtime's, if there is no fault
    extent: str = ""  # a node's T and N
    note: str = ""  # on how it was checked


class Comparison:
    """A user's mistake raises ValueError at once, before anything is timed."""

    def __init__(self, path: Path, options: FeedOptions, backend: str, threads: int, precision: str, move: str) -> None:
        model = loading.read(path)
        self._found = list(loading.find(model, backend))
        if not self._found:
            raise ValueError(loading.why_no_node(path))
        self._options, self._backend, self._threads, self._precision = options, backend, threads, precision
        self._whole: Whole | None = None
        self.placements: dict[str, Placement] = {}
        self.left_out = ""  # why the whole model is not timed
        try:
            self._whole = self._tried(model, Whole(path, {}, threads, precision, move))
        except CannotGuessError as error:
            if options.shapes or options.values:
                raise ValueError(f"cannot run the whole model: {error}") from None
            self.left_out = str(error)
        self._extents = extents(model, self._whole.feed if self._whole else None)

    def __len__(self) -> int:
        return len(self._found) + (self._whole is not None)

    def __iter__(self) -> Iterator[Outcome]:
        """Yields each node's outcome, and then the whole model's, unless that is left out."""
        ours = Entry(self._backend, f"{_BACKENDS}:Ours", variant=self._backend)
        entries = [ours, Entry("onnxruntime", f"{_BACKENDS}:Theirs")]
        with closing(Runner(entries, Settings("model", self._threads, seconds=_NODE_SECONDS), "float32")) as runner:
            for name, fault in runner.absent.items():
                raise ValueError(f"{name} cannot run: {fault.reason}")
            for item, (steps, batch) in zip(self._found, self._extents, strict=True):
                yield self._node(runner, item, steps or self._options.steps, batch or self._options.batch)
            if self._whole:
                runner.settings = runner.settings._replace(seconds=_WHOLE_SECONDS)
                shapes = ", ".join(f"{name} {array.shape}" for name, array in self._whole.feed.items())
                outcome = _measured(runner, self._whole, "the whole model", shapes)
                if outcome.rows and outcome.rows[0].error and (chaos := self._whole.chaos):
                    note = f"rounding its inputs moves ONNX Runtime's own outputs by {chaos:.0e}"
                    outcome = outcome._replace(note=f"{note}, so only its nodes alone were checked closely")
                yield outcome

    def _tried(self, model: onnx.ModelProto, blank: Whole) -> Whole:
        try:
            inputs = blank.their_session().get_inputs()
        except Exception as error:  # ONNX Runtime's exceptions have no base of their own
            raise CannotGuessError(f"ONNX Runtime refuses it: {one_line(error)}") from None
        whole = replace(blank, feed=make_feed(model, inputs, self._options))
        self.placements = whole.our_session().placements(whole.feed)
        try:
            answers = whole.right_answers()
        except Exception as error:
            advice = "ONNX Runtime fails on these inputs, which --shape and --value change"
            raise CannotGuessError(f"{advice}: {one_line(error)}") from None
        if not answers or not all(np.isfinite(array).all() for array in answers):
            raise CannotGuessError("its outputs are not finite numbers on these inputs, which --value changes")
        return whole

    def _node(self, runner: Runner, item: loading.Found, steps: int, batch: int) -> Outcome:
        if (layer := item.layer) is None:
            return Outcome(item.name, item.node.op_type, item.fault)
        description = f"{item.node.op_type} {layer.input_size}>{layer.hidden_size}" + " x2" * layer.bidirectional
        if steps * batch * max(layer.input_size, (1 + layer.bidirectional) * layer.hidden_size) > MOST_ELEMENTS:
            fault = f"its input or output would have more than {MOST_ELEMENTS:,} elements"
            return Outcome(item.name, description, fault)
        problem = alone(item, steps, batch, self._precision)
        outcome = _measured(runner, problem, item.name, description)._replace(extent=f"T={steps}, N={batch}")
        if outcome.rows and (compared := problem.compared_steps) < steps:
            note = f"it amplifies rounding, in ONNX Runtime too, so only its first {compared} steps were compared"
            return outcome._replace(note=note)
        return outcome


def _measured(runner: Runner, problem: Problem, name: str, description: str) -> Outcome:
    rows = runner.measure(problem, [(FORWARD, entry.name) for entry in runner.entries])
    reason = next((row.reason for row in rows if row.status != "ok"), "")
    return Outcome(name, description, reason, () if reason else tuple(rows))
