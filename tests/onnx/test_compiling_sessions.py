"""When `InferenceSession` compiles its whole model. ONNX Runtime gives every right answer."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import onnx
import onnxruntime
import pytest
from api_support import built, cell, node, normal, options_of, theirs
from onnx import helper, numpy_helper
from support import assert_close, assert_same_bits

import fusedrnn
from fusedrnn.onnx import InferenceSession, compiled, export, routing, specialising

INT64, FEED = onnx.TensorProto.INT64, {"x": normal(2, 8), "h": normal(2, 8, seed=1)}
OrtValue = onnxruntime.OrtValue


@pytest.fixture
def compilations():
    with mock.patch.object(compiled, "compilation", wraps=compiled.compilation) as spy:
        yield spy


def check(session, source, feed, reason="", options=None):
    """The results are right, and come from compiled code unless there is this reason."""
    want, status = theirs(source, options).run(None, feed), session.compile_status(feed)
    assert status.compiled == (not reason)
    assert reason in status.reason
    with (
        mock.patch.object(onnxruntime.InferenceSession, "run", side_effect=AssertionError)
        if not reason
        else mock.MagicMock()
    ):
        assert_close([session.run(None, feed) for _ in range(2)], [want] * 2)


def scaled():
    """Like Silero VAD, it chooses a branch by a rate."""
    branches = {
        f"{side}_branch": helper.make_graph(
            [node("Mul", ["x", side], [f"{side}_y"])],
            side,
            [],
            [onnx.ValueInfoProto(name=f"{side}_y")],
            [numpy_helper.from_array(np.float32(factor), side)],
        )
        for side, factor in (("then", 2), ("else", 3))
    }
    steps = [node("Equal", ["sr", "high"], ["test"]), node("If", ["test"], ["y"], **branches)]
    return built(steps, {"x": (4,), "sr": [INT64, ()]}, ["y"], {"high": np.array(16000)})


def test_a_model_of_fixed_shapes_is_compiled_at_once_unless_that_is_turned_off(compilations):
    session = InferenceSession(cell(2))
    assert (compilations.call_count, session.compile_status()) == (1, (True, ""))
    check(session, cell(2), FEED)
    check(InferenceSession(cell(2), compile=False), cell(2), FEED, "compile=False")
    assert compilations.call_count == 1
    with pytest.raises(TypeError, match="compile must be True or False"):
        InferenceSession(cell(2), compile="no")


def test_a_repeated_run_takes_only_the_fast_path():
    session, feed = InferenceSession(scaled()), {"x": normal(4), "sr": np.array(16000)}
    session.run(None, feed)
    with mock.patch.object(routing.Router, "route", side_effect=AssertionError):
        assert_same_bits([session.run(names, feed) for names in (None, ["y"], ("y",))], [2 * feed["x"]] * 3)


def test_an_integer_input_is_checked_at_every_call(compilations):
    session, feed = InferenceSession(scaled()), {"x": normal(4), "sr": np.array(0)}
    for rate in (16000, 16000, 8000, 16000, *range(20), 8000):
        feed["sr"][...] = rate
        assert_same_bits(session.run(None, feed), [feed["x"] * np.float32(2 if rate == 16000 else 3)])
    assert compilations.call_count == specialising.MOST_COMPILATIONS
    with pytest.raises(ValueError, match="must have 'sr'"):
        session.run(None, {"x": feed["x"]})
    with pytest.raises(TypeError, match="must be of int64, got float64"):
        session.run(None, feed | {"sr": feed["sr"].view("d")})
    with pytest.raises(ValueError, match=r"input_feed is needed.*\['sr'\]"):
        session.compile_status()


def test_changing_shapes_pay_for_a_few_compilations_and_keep_their_bits(compilations):
    session = InferenceSession(source := cell("N"))
    feeds = [{"x": normal(n, 8), "h": normal(n, 8, seed=1)} for n in range(9)]
    first = [session.run(None, feed) for feed in feeds]
    assert_close(first, [theirs(source).run(None, feed) for feed in feeds])
    assert_same_bits([session.run(None, dict(reversed(feed.items()))) for feed in feeds[::-1]], first[::-1])
    assert [session.compile_status(feed).compiled for feed in feeds] == [False] + [True] * 4 + [False] * 4
    assert "used up" in session.compile_status(feeds[-1]).reason
    assert compilations.call_count == 4


def test_threads_compile_each_shape_once(compilations):
    session, feeds = InferenceSession(cell("N")), [{"x": normal(n, 8), "h": normal(n, 8)} for n in (1, 2, 3)] * 200
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda feed: session.run(None, feed), feeds))
    assert_close(results, [theirs(cell("N")).run(None, feed) for feed in feeds[:3]] * 200)
    assert compilations.call_count == 3


@pytest.mark.parametrize("kind", ["token", "long"])
def test_integers_that_are_data_compile_nothing(kind, compilations):
    steps = [node("Abs", ["ids"], ["places"]), node("Gather", ["table", "places"], ["y"])]
    steps = steps if kind == "token" else [node("Cast", ["ids"], ["y"], to=onnx.TensorProto.FLOAT)]
    source = built(steps, {"ids": [INT64, ("N",)]}, ["y"], {"table": normal(5, 2)})
    feed = {"ids": np.ones(1 if kind == "token" else 9, "int64")}
    check(InferenceSession(source, options_of()), source, feed, "'ids' is data")
    assert not compilations.called


def test_a_model_that_cannot_be_compiled_runs_and_says_why(compilations):
    source = built([node("Det", ["x"], ["y"], "odd")], {"x": (8, 8)}, ["y"])
    check(InferenceSession(source), source, {"x": normal(8, 8)}, "'odd' (Det)")
    compilations.side_effect = MemoryError
    check(InferenceSession(cell(2)), cell(2), FEED, "MemoryError")


def test_an_activation_whose_default_onnx_runtime_disputes_is_left_to_it():
    steps = [node("RNN", ["x", "W", "W"], ["y"], hidden_size=4, activations=["Affine"])]
    source = built(steps, {"x": (1, 1, 4)}, ["y"], {"W": normal(1, 4, 4)})
    check(InferenceSession(source), source, {"x": normal(1, 1, 4)}, "another default")


def test_the_size_that_is_compiled_depends_on_onnx_runtimes_threads(compilations):
    source = built([node("MatMul", ["x", "W"], ["y"])], {"x": ("N", 128)}, ["y"], {"W": normal(128, 128)})
    alone, several = (InferenceSession(source, options_of(intra_op_num_threads=count)) for count in (1, 2))
    check(several, source, {"x": normal(256, 128)}, "at least 4,194,304 multiply-adds")
    check(alone, source, {"x": normal(1024, 128)}, "at least 16,777,216 multiply-adds")
    for rows in range(257, 280):
        assert "too large" in several.compile_status({"x": normal(rows, 128)}).reason
    assert not compilations.called
    check(alone, source, {"x": normal(256, 128)})
    check(several, source, {"x": normal(1, 128)})


def test_too_many_weights_or_elements_are_seen_before_compiling(compilations, monkeypatch):
    source = built([node("Add", ["a", "b"], ["y"])], {"a": (2000, 1), "b": (1, 2000)}, ["y"])
    assert "4,000,000 elements" in InferenceSession(source).compile_status().reason
    monkeypatch.setattr(specialising, "MOST_WEIGHTS", 63)
    check(InferenceSession(cell(2), options_of(intra_op_num_threads=2)), cell(2), FEED, "has 64 weights")
    assert not compilations.called


@pytest.mark.parametrize("move", ["auto", "all"])
def test_recurrent_nodes_count_as_moved_and_long_sequences_are_partitioned(move):
    source = export(fusedrnn.GRU(4, 16, seed=0))
    session = InferenceSession(source, options_of(intra_op_num_threads=2), move=move)
    for feed, reason in [
        ({"x": normal(2, 1, 4)}, ""),
        ({"x": normal(256, 16, 4)}, ""),
        ({"x": normal(1024, 16, 4)}, "8,000,000"),
    ]:
        check(session, source, feed, reason)
        assert session.placements(feed) == {"GRU_y_0": (True, "")}


def test_a_precision_acts_or_warns():
    source, feed = cell(1, 64), {"x": normal(1, 64), "h": normal(1, 64, seed=1)}
    got = InferenceSession(source, precision="float16").run(None, feed)
    (rounded := cell(1, 64)).graph.initializer[0].raw_data = (normal(64, 64) / 2).astype("e").astype("f").tobytes()
    assert_close(got, theirs(rounded).run(None, feed))
    assert np.abs(got[1] - theirs(source).run(None, feed)[1]).max() > 2e-5

    with pytest.warns(UserWarning, match="'int8' has no effect, since every matrix is small") as caught:
        InferenceSession(cell(2), precision="int8")
    session = InferenceSession(cell("N"), precision="int8")
    with pytest.warns(UserWarning, match="every matrix is small") as later:
        session.run(None, FEED)
    assert caught[0].filename == later[0].filename == __file__

    layer, x = fusedrnn.GRU(4, 4, seed=0), normal(2, 1, 4)  # only when moved does so small a node take the precision
    results = InferenceSession(export(layer), precision="float16", move="all").run(["y"], {"x": x})
    assert_same_bits(results, [layer.freeze("float16")(x)[0]])


def test_a_compiled_session_takes_and_refuses_what_any_does():
    session, (x, h) = InferenceSession(cell(2)), FEED.values()
    y, new = session.run(None, FEED)
    for same in (x.tolist(), OrtValue.ortvalue_from_numpy(x)):
        assert_same_bits(session.run(["new", b"y"], {"x": same, "h": h}), [new, y])
    assert_same_bits(session.run([], FEED, onnxruntime.RunOptions()), [y, new])
    for names, feed, error, message in [
        (None, {"x": x}, ValueError, "must have 'h'"),
        (None, {"x": x, "z": x}, ValueError, "got 'z'"),
        (None, [x, h], TypeError, "must be a dict"),
        (None, {"x": x.astype("d"), "h": h}, TypeError, "must be of float32, got float64"),
        (None, {"x": x[:1], "h": h}, ValueError, r"must have shape \(2, 8\), got \(1, 8\)"),
        (["z"], FEED, ValueError, "output_names must be among"),
        ("y", FEED, TypeError, "output_names must be a list"),
    ]:
        with pytest.raises(error, match=message):
            session.run(names, feed)
    (ending := onnxruntime.RunOptions()).terminate = True
    with pytest.raises(RuntimeError, match="terminate"):
        session.run(None, FEED, ending)


def test_external_weights_are_the_supplied_ones(tmp_path):
    onnx.save(cell(2), path := tmp_path / "model.onnx", save_as_external_data=True, size_threshold=0)
    check(InferenceSession(path), path, FEED)
    options, values = options_of(), [OrtValue.ortvalue_from_numpy(normal(8, 8, seed=3))]
    options.add_external_initializers(["W"], values)
    check(InferenceSession(path, options), path, FEED, options=options)


@pytest.mark.parametrize(
    ("source", "feed", "name", "value", "reason"),
    [
        (cell(2), FEED, "W", normal(8, 8) / 2, ""),
        (cell(2), FEED, "W", normal(8, 8), "add_initializer replaces 'W'"),
        (scaled(), {"x": normal(4), "sr": np.array(16000)}, "then", np.array(5, "f"), "replaces 'then'"),
    ],
    ids=["the same", "other", "in a subgraph"],
)
def test_shared_initializers(source, feed, name, value, reason):
    (options := options_of()).add_initializer(name, kept := OrtValue.ortvalue_from_numpy(value))
    check(InferenceSession(source, options), source, feed, reason, options)
    del kept  # only now, since the options do not keep it


def test_an_initializer_is_overridden_by_the_feed_or_an_adapter(tmp_path):
    (source := cell(2)).graph.input.append(helper.make_tensor_value_info("W", onnx.TensorProto.FLOAT, (8, 8)))
    session, weights, run_options = InferenceSession(source, options_of()), normal(8, 8), onnxruntime.RunOptions()
    check(session, source, FEED)
    check(session, source, FEED | {"W": weights}, "overrides the initializer 'W'")
    (written := onnxruntime.AdapterFormat()).set_parameters({"W": OrtValue.ortvalue_from_numpy(weights)})
    written.export_adapter(path := str(tmp_path / "a.onnx_adapter"))
    (adapter := onnxruntime.LoraAdapter()).Load(path)
    run_options.add_active_adapter(adapter)
    assert_close(session.run(None, FEED, run_options), theirs(source).run(None, FEED | {"W": weights}))


def test_profiling_and_other_providers_keep_the_model(tmp_path, monkeypatch):
    options = options_of(enable_profiling=True, profile_file_prefix=str(tmp_path / "profile"))
    check(session := InferenceSession(cell(2), options), cell(2), FEED, "profiling")
    assert "model_run" in (tmp_path / session.end_profiling()).read_text()

    check(session := InferenceSession(cell(2)), cell(2), FEED)
    monkeypatch.setattr(fusedrnn.onnx.ort, "CPU", "another")  # so the CPU's provider stands for an accelerator's
    session.set_providers(["CPUExecutionProvider"])
    assert session.compile_status() == (False, "the session uses CPUExecutionProvider")
    with mock.patch.object(onnxruntime.InferenceSession, "run") as run:
        assert session.run(None, FEED) is run.return_value
