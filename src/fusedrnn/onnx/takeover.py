"""Decides whether a session's options let us take a model over from ONNX Runtime, and with which weights.

Anything that runs a model, or some of it, in place of ONNX Runtime's session asks here. Most options cannot be read
back from Python, so ONNX Runtime is made to apply them itself, in small sessions that have a copy of them.
"""

import ctypes
import os
from collections.abc import Collection, Iterable
from functools import cache
from pathlib import Path
from typing import Any

import onnx
from onnx.external_data_helper import uses_external_data

from fusedrnn.backends.protocol import Array
from fusedrnn.onnx import external, ort
from fusedrnn.onnx.dataflow import Dataflow
from fusedrnn.onnx.graphs import every_node, subgraphs
from fusedrnn.onnx.loading import DeclinedError

TERMINATED = "the run was ended by run_options.terminate"
_IDLE_PROVIDERS = {"AzureExecutionProvider"}  # it is in ONNX Runtime's CPU build, and takes no standard node
_BUILT_IN_DOMAINS = ("ai.onnx.ml", "ai.onnx.preview", "com.microsoft", "com.ms.")  # as prefixes
_FOLDER = "session.model_external_initializers_file_folder_path"
_STOP_SPINNING = "session.force_spinning_stop"
# With any of these config entries, ONNX Runtime writes or keeps a record of every node.
_RECORDS = ("ep.context_enable", "session.collect_node_memory_stats_to_file", "session.record_ep_graph_assignment_info")


def load_weights(model: onnx.ModelProto, path: Path | None, options: Any) -> Any:
    """Reads the model's external data into it: what the options supply, and the rest from files beside `path`.

    Returns options for a session of the result, since those that supply external data accept no model without it.
    ONNX Runtime applies the weights of `add_initializer` later, so those come from `SessionSettings.constants`.
    """
    stored = _stored(model.graph)  # these options reach no other tensor
    wanted = {name: tensor for name, tensor in stored.items() if uses_external_data(tensor)}
    folder = _entry(options, _FOLDER) if options else ""
    if options and wanted:
        if reason := _recording(options):
            raise DeclinedError(reason)
        options = _ask_for(wanted, model, None if folder else path, options)
    external.load(model, path if path and not folder else Path(folder, path.name if path else "the model"))
    return options


def _stored(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto]:
    """The graph's initializers, and the values of its Constant nodes, of which ONNX Runtime makes initializers."""
    constants = (node for node in graph.node if node.op_type == "Constant")
    stored = {name: a.t for node in constants for name, a in zip(node.output, node.attribute, strict=False)}
    return stored | {tensor.name: tensor for tensor in graph.initializer}


def _returning(tensors: dict[str, onnx.TensorProto], model: onnx.ModelProto) -> onnx.ModelProto:
    """A model whose outputs are these initializers."""
    probe = onnx.ModelProto(ir_version=max(model.ir_version, 4), opset_import=model.opset_import)
    for name, tensor in tensors.items():
        probe.graph.output.add(name=name)
        probe.graph.initializer.append(tensor)
        probe.graph.initializer[-1].name = name
    return probe


def _ask_for(wanted: dict[str, onnx.TensorProto], model: onnx.ModelProto, path: Path | None, options: Any) -> Any:
    """Fills these tensors from a session that only returns them."""
    probe = _returning(wanted, model)
    quiet = {"optimized_model_filepath": "", "log_severity_level": ort.FATAL}
    copy, attempts = ort.copy_options(options, **quiet), [probe]
    if path:
        # The probe has no folder of its own, so it names real paths. Files supplied in memory need the original names.
        located = onnx.ModelProto.FromString(probe.SerializeToString())
        attempts = [located, probe]
        copy.add_session_config_entry(_FOLDER, root := path.resolve().anchor)
        for tensor in located.graph.initializer:
            for entry in (entry for entry in tensor.external_data if entry.key == "location"):
                try:
                    entry.value = os.path.relpath(external.file_of(tensor, path), root)
                except ValueError as error:
                    raise DeclinedError(f"its external data is not read, since {error}") from None
    failures = []
    for attempt in attempts:
        try:
            session = ort.create_session(attempt, copy)
            for tensor, value in zip(wanted.values(), session.run_with_ort_values(list(wanted), {}), strict=True):
                external.fill(tensor, _bytes_of(value))
            return ort.copy_options(session.get_session_options(), **{name: getattr(options, name) for name in quiet})
        except Exception as error:  # its exceptions have no base of their own
            failures.append(error)
    raise DeclinedError(f"its external data, with these options, is not known: {failures[0]}")


def _bytes_of(value: Any) -> bytes:
    if ort.element_type(value.data_type()):
        return bytes(value.numpy().tobytes())
    return ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())


class SessionSettings:
    """What the providers and options of one of ONNX Runtime's sessions ask of whatever runs in its place.

    obstacle: why nothing may run in its place, or an empty string. If there is one, the methods must not be called.
    threads: the most that our kernels may use, or 0 for no limit.
    fewer_threads: why that is fewer than ONNX Runtime has, or an empty string.
    ort_is_alone: whether ONNX Runtime has only one thread.
    """

    def __init__(self, session: Any, model: onnx.ModelProto, disabled_optimizers: Iterable[str] | None = None) -> None:
        options = session.get_session_options()
        self.obstacle = _obstacle(session.get_providers(), options, model)
        self.ort_is_alone = (options.intra_op_num_threads or os.cpu_count()) == 1
        self.fewer_threads = "" if options.intra_op_num_threads == 1 else _thread_restriction(options)
        self.threads: int = 1 if self.fewer_threads else max(options.intra_op_num_threads, 0)

        self._disabled = set(disabled_optimizers or ())
        if self.obstacle:
            return
        self._options = ort.copy_options(options, optimized_model_filepath="")  # or a part would overwrite the file
        if not _entry(options, _STOP_SPINNING):
            # Each part has its own thread pool, which would spin while our kernels and the other parts run.
            self._options.add_session_config_entry(_STOP_SPINNING, "1")

    def create_session(self, part: onnx.ModelProto) -> Any:
        """A session for a part of the model, with the options. Raises ValueError if ONNX Runtime refuses it."""
        return ort.create_session(part, self._options, self._disabled)

    def constants(self, flow: Dataflow, names: Collection[str]) -> dict[str, Array]:
        """The values that ONNX Runtime has for these constants, whose initializers the options may replace."""
        names = sorted(set(names))
        return dict(
            zip(names, self.create_session(flow.part(flow.needed(names), names, {})).run(names, {}), strict=True)
        )

    def replaced_initializers(self, model: onnx.ModelProto) -> list[str]:
        """The names of those to which `add_initializer` gives other values than the model's, in any of its graphs."""
        graphs = [model.graph, *(graph for node in every_node(model.graph.node) for graph in subgraphs(node))]
        tensors = {name: tensor for graph in graphs for name, tensor in _stored(graph).items()}
        tensors = {name: t for name, t in tensors.items() if t.data_type not in (t.UNDEFINED, t.STRING)}
        if not tensors:
            return []
        probe, quiet = _returning(tensors, model), {"intra_op_num_threads": 1, "log_severity_level": ort.FATAL}
        supplied, own = (
            ort.create_session(probe, options).run_with_ort_values(list(tensors), {})
            for options in (ort.copy_options(self._options, **quiet), ort.quiet_options())
        )
        return [name for name, a, b in zip(tensors, supplied, own, strict=True) if _bytes_of(a) != _bytes_of(b)]


def needs_whole_model(run_options: Any) -> bool:
    """Whether these RunOptions add to the feed, as an active LoRA adapter does, or are refused.

    Neither can be read from them, but both fail a run of a model with no inputs. The caller must obey `terminate`.
    """
    if run_options is None or getattr(run_options, "terminate", False):
        return False
    try:
        _empty_session().run(None, {}, run_options)
    except Exception:
        return True
    return False


@cache
def _empty_session() -> Any:
    return ort.create_session(ort.EMPTY_MODEL, ort.quiet_options())


def _obstacle(providers: Iterable[str], options: Any, model: onnx.ModelProto) -> str:
    for name in providers:
        if name not in (ort.CPU, *_IDLE_PROVIDERS):
            return f"the session uses {name}"
    for node in every_node(model.graph.node):
        if node.domain and not node.domain.startswith(_BUILT_IN_DOMAINS):  # a copy of the options has no libraries
            return f"the model has the custom operator {node.domain}.{node.op_type}, which only the whole session knows"
    return _recording(options)


def _recording(options: Any) -> str:
    if options.enable_profiling:
        return "ONNX Runtime is profiling the whole model"
    keys = [key for key in _RECORDS if _entry(options, key) not in ("", "0")]
    return f"ONNX Runtime is recording the whole model, for {keys[0]}" if keys else ""


def _thread_restriction(options: Any) -> str:
    """Names an option that our workers cannot obey, so that only the calling thread may run the kernels."""
    rules = {
        "session.intra_op_thread_affinities": _entry(options, "session.intra_op_thread_affinities"),
        "session.intra_op.allow_spinning": _entry(options, "session.intra_op.allow_spinning") == "0",
        "use_per_session_threads": not options.use_per_session_threads,
    }
    return next((f"{name} leaves our kernels one thread" for name, is_set in rules.items() if is_set), "")


def _entry(options: Any, key: str) -> str:
    try:
        return str(options.get_session_config_entry(key))
    except RuntimeError:
        return ""
