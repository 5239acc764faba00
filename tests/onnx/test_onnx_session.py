from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from support import assert_close, assert_same_bits
from test_onnx import ATTRIBUTES, BOTH, MODELS, branching_model, model_of, random_node, runtime

import fusedrnn
from fusedrnn.kernels.parallel import openmp
from fusedrnn.onnx import Backend, export, ort

InferenceSession = partial(fusedrnn.onnx.InferenceSession, compile=False)  # these tests are of the partitioner
node = helper.make_node
needs_models = pytest.mark.skipif(not MODELS.is_dir(), reason="the models are not beside this checkout")
TOO_SMALL = "it is too small to repay the hand-over"


def uniform(*shape, scale=1.0):
    return np.random.default_rng(shape).uniform(-scale, scale, shape).astype("f")


def moved(session, feed=None):
    return [name for name, placement in session.placements(feed).items() if placement.moved]


def gru(x, y, **attributes):
    return node("GRU", [x, "W", "R"], [y], y, hidden_size=4, **attributes)


def around(steps, outputs, constants=(), inputs=()):
    """A model with the input x, (5, 2, 4), and weights for `gru`."""
    feed = {"x": uniform(5, 2, 4)} | dict(inputs)
    weights = {"W": uniform(1, 12, 4), "R": uniform(1, 12, 4)[:, ::-1], "one": np.array([1])}
    return model_of(steps, feed, outputs, weights | dict(constants)), feed


def check_all_moved(model, feed, names):
    session = InferenceSession(model, move="all")
    assert moved(session, feed) == names
    assert_close(session.run(None, feed), runtime(model, feed))
    return session


@pytest.fixture(scope="module")
def stack():
    """Two nodes, with any T and N."""
    return export(fusedrnn.GRU(32, 64, num_layers=2, bidirectional=True, batch_first=True, seed=0))


@pytest.mark.parametrize(("operator", "attributes"), [ATTRIBUTES[index] for index in (1, 3, 8, 12, 15, 17)])
def test_a_node_with_states_and_lengths(operator, attributes):
    model, feed = random_node(operator, **attributes)
    check_all_moved(model, feed, ["node"])


def test_absent_inputs_and_outputs():
    model, feed = random_node("LSTM", ("B", "P", "sequence_lens", "initial_h"), **BOTH)
    model.graph.node[0].output[:] = ["", "", "Y_c"]
    del model.graph.output[:2]
    check_all_moved(model, feed, ["node"])


def test_the_inputs_shapes_decide_and_nothing_else(stack):
    session, forced = InferenceSession(stack), InferenceSession(stack, move="all")
    small, large = {"x": uniform(1, 2, 32)}, {"x": uniform(9, 70, 32)}
    assert set(session.placements(small).values()) == {(False, TOO_SMALL)}
    assert len(moved(session, large)) == 2
    for _ in range(2):
        assert_same_bits(session.run(None, small), runtime(stack, small))
        assert_same_bits(session.run(None, large), forced.run(None, large))
    assert_close(forced.run(None, large), runtime(stack, large))
    assert not np.array_equal(forced.run(["y"], large), runtime(stack, large)[:1])
    with pytest.raises(ValueError, match=r"depends on the shapes of \['x'\]"):
        session.placements()


def test_new_lengths_seldom_need_a_new_session(stack, monkeypatch):
    session, started, start = InferenceSession(stack), [], ort.create_session
    session.run(None, {"x": uniform(8, 64, 32)})
    monkeypatch.setattr(ort, "create_session", lambda *arguments: started.append(1) or start(*arguments))
    for steps in range(120, 129):
        session.run(None, {"x": uniform(8, steps, 32)})
    assert len(started) == 1


def test_sizes_through_computed_shapes_and_dimensions_that_cannot_be_rounded():
    steps = [
        node("MatMul", ["x", "M"], ["narrow"]),
        node("Shape", ["narrow"], ["shape"]),
        node("Reshape", ["narrow", "shape"], ["a"]),
        gru("a", "y"),
    ]
    model, feed = around(steps, ["y"], {"M": uniform(5, 4)}, {"x": uniform(100, 40, 5)})
    session = InferenceSession(model)
    assert (moved(session, feed), moved(session, {"x": uniform(3, 1, 5)})) == (["y"], [])
    assert_close(session.run(None, feed), runtime(model, feed))


@pytest.mark.parametrize("operator", ["MatMul", "Conv"])
def test_a_node_stays_beside_much_other_work(operator):
    def placement(width):
        weights = {"M": uniform(4, width) if operator == "MatMul" else uniform(width // 32, 32, 1)}
        steps = [gru("x", "y"), node("Squeeze", ["y", "one"], ["a"]), node(operator, ["a", "M"], ["out"])]
        model, feed = around(steps, ["out"], weights, {"x": uniform(256, 32, 4)})
        return InferenceSession(model).placements(feed)["y"]

    assert placement(32).moved
    assert "too small a share" in placement(65536).reason


def test_a_large_lstm_moves_for_its_padding_and_is_never_called_small():
    def placement(inputs):
        steps = [node("LSTM", ["x", "W", "R", "", *inputs], ["y"], "y", hidden_size=256)]
        weights = {"W": uniform(1, 1024, 128), "R": uniform(1, 1024, 256)}
        model, feed = around(steps, ["y"], weights, {"x": uniform(64, 32, 128)} | inputs)
        return InferenceSession(model).placements(feed)["y"]

    assert placement({}) == (False, "ONNX Runtime is about as fast at this width and batch size")
    assert placement({"lengths": np.arange(32, dtype=np.int32)}).moved


@pytest.mark.parametrize(("steps", "batch"), [(0, 2), (5, 0)])
def test_an_empty_input_is_kept_from_onnx_runtime(steps, batch):
    session, feed = InferenceSession(around([gru("x", "y")], ["y"])[0]), {"x": uniform(steps, batch, 4)}
    assert moved(session, feed) == ["y"]  # or the run would abort
    assert session.run(None, feed)[0].shape == (steps, 1, batch, 4)


def test_an_empty_input_moves_a_node_of_unknown_size():
    steps = [node("Compress", ["x", "keep"], ["kept"], axis=0), gru("kept", "y")]
    model, feed = around(steps, ["y"], (), {"keep": np.ones(5, bool)})
    assert moved(InferenceSession(model), feed | {"x": uniform(5, 0, 4)}) == ["y"]


def test_a_node_moves_if_the_model_empties_its_input():
    steps = [node("Slice", ["x", "one", "end"], ["rest"]), gru("rest", "y")]
    model, _ = around(steps, ["y"], {"end": np.array([99])})
    assert moved(InferenceSession(model), {"x": uniform(1, 2, 4)}) == ["y"]


def test_each_node_that_stays_says_why():
    steps = [
        node("Compress", ["x", "keep"], ["kept"], axis=0),
        gru("kept", "unknown"),
        gru("x", "unused"),
        gru("x", "disputed", activations=["Sigmoid", "Affine"]),
        node("GRU", ["x", "fed", "R"], ["live"], hidden_size=4),
    ]
    model, feed = around(
        steps, ["unknown", "disputed", "live"], (), {"keep": np.ones(5, bool), "fed": uniform(1, 12, 4)}
    )
    reasons = {name: placement.reason for name, placement in InferenceSession(model).placements(feed).items()}
    expected = {"unknown": "does not follow", "unused": "no output", "disputed": "default", "live": "not a constant"}
    assert {name: expected[name] in reason for name, reason in reasons.items()} == dict.fromkeys(expected, True)
    check_all_moved(model, feed, ["unknown"])
    assert set(InferenceSession(branching_model()[0], move="all").placements().values()) == {
        (False, "it is in a subgraph")
    }


def test_values_of_every_kind_cross_a_cut_in_an_unsorted_graph():
    branch = helper.make_graph([node("Add", ["a", "y"], ["sum"])], "branch", [], [onnx.ValueInfoProto(name="sum")])
    steps = [
        node("SplitToSequence", ["x"], ["pieces"]),
        node("ConcatFromSequence", ["pieces"], ["a"], axis=0),
        node("ReduceMax", ["x"], ["top"], keepdims=0),
        node("Greater", ["top", "top"], ["test"]),
        node("Where", ["test", "x", "a"], ["b"]),
        node("Constant", [], ["half"], value=numpy_helper.from_array(np.float32(0.5))),
        node("Mul", ["b", "half"], ["c"]),
        gru("c", "first"),
        gru("a", "beside"),
        node("Add", ["first", "beside"], ["both"]),
        node("Squeeze", ["both", "one"], ["d"]),
        gru("d", "second"),
        node("Squeeze", ["second", "one"], ["y"]),
        node("If", ["test"], ["chosen"], then_branch=branch, else_branch=branch),
        node("SequenceAt", ["pieces", "last"], ["piece"]),
        node("Sum", ["chosen", "piece", "top", "half"], ["out"]),
    ]
    model, feed = around(steps, ["out", "first", "b", "half"], {"last": np.array(-1)})
    check_all_moved(model, feed, ["first", "beside", "second"])
    check_all_moved(around(steps[::-1], ["out"], {"last": np.array(-1)})[0], feed, ["second", "beside", "first"])


def test_a_value_that_cannot_cross_keeps_the_node_where_it_is():
    steps = [
        node("Cast", ["x"], ["short"], to=onnx.TensorProto.BFLOAT16),
        node("Cast", ["short"], ["a"], to=onnx.TensorProto.FLOAT),
        gru("a", "y"),
        node("Cast", ["short"], ["b"], to=onnx.TensorProto.FLOAT),
    ]
    model, feed = around(steps, ["y", "b"], (), {"x": uniform(128, 32, 4)})
    session = InferenceSession(model)
    assert session.placements(feed)["y"] == (False, "'short', of type tensor(bfloat16), cannot be handed over")
    assert_same_bits(session.run(None, feed), runtime(model, feed))
    with pytest.raises(ValueError, match="must move, and cannot: 'short'"):
        InferenceSession(model, move="all")


def test_a_random_value_is_drawn_once():
    steps = [
        node("RandomUniform", [], ["noise"], shape=[5, 2, 4]),
        gru("noise", "y"),
        node("Neg", ["noise"], ["minus"]),
    ]
    model, feed = around(steps, ["y", "minus"])
    y, minus = InferenceSession(model, move="all").run(None, feed)
    assert_close([y], runtime(around([gru("x", "y")], ["y"])[0], {"x": -minus}))


def test_outputs_by_name_belong_to_the_caller():
    steps = [node("GRU", ["x", "W", "R", "", "", "h0"], ["y", "h"], hidden_size=4), node("Identity", ["y"], ["same"])]
    model, feed = around(steps, ["y", "h", "same", "x", "h0"], {"h0": uniform(1, 2, 4)})
    model.graph.output[3].CopyFrom(model.graph.input[0])
    session = check_all_moved(model, feed, ["y"])
    results = session.run(None, feed)
    expected = [array.copy() for array in results]
    for index, array in enumerate(results):
        assert array.flags.c_contiguous
        assert not any(np.shares_memory(array, other) for other in (*results[:index], feed["x"]))
        array[...] = np.nan
    assert_same_bits(session.run(["h0", "same", "h"], feed), [expected[4], expected[2], expected[1]])


def test_initializers_that_are_inputs_can_be_overridden():
    steps = [node("Neg", ["V"], ["W2"]), node("GRU", ["x", "W2", "R", "", "", "h0"], ["y"], hidden_size=4)]
    defaults = {"V": uniform(1, 12, 4), "h0": uniform(1, 2, 4)}
    model, feed = around(steps, ["y"], defaults, defaults)
    session = check_all_moved(model, {"x": feed["x"]}, ["y"])
    assert [value.name for value in session.get_overridable_initializers()] == ["V", "h0"]
    for name, names in [("h0", ["y"]), ("V", [])]:
        changed = {"x": feed["x"], name: -feed[name]}
        assert moved(session, changed) == names
        assert_close(session.run(None, changed), runtime(model, changed))


def test_an_old_model_lists_its_constants_as_inputs():
    steps = [node("GRU", ["x", "W", "R", "", "", "h0"], ["y"], hidden_size=4), node("Add", ["y", "h0"], ["sum"])]
    constants = {"W": uniform(1, 12, 4), "R": uniform(1, 12, 4), "h0": uniform(1, 2, 4)}
    model = model_of(steps, {"x": uniform(5, 2, 4)} | constants, ["sum"], constants)
    model.ir_version, model.opset_import[0].version = 3, 8
    check_all_moved(model, {"x": uniform(5, 2, 4)}, ["y"])


def test_inputs_that_are_optional_or_sequences():
    steps = [
        node("SequenceEmpty", [], ["empty"]),
        node("SequenceInsert", ["empty", "x"], ["single"]),
        node("ConcatFromSequence", ["single"], ["a"], axis=0),
        gru("a", "y"),
        node("SequenceInsert", ["empty", "y"], ["late"]),
        node("ConcatFromSequence", ["late"], ["b"], axis=0),
        node("ConcatFromSequence", ["several"], ["c"], axis=0),
        node("OptionalHasElement", ["perhaps"], ["has"]),
        node("Where", ["has", "b", "c"], ["out"]),
    ]
    (model, feed), tensor = around(steps, ["out"]), helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, None)
    model.graph.input.add(name="several", type=helper.make_sequence_type_proto(tensor))
    model.graph.input.add(name="perhaps", type=helper.make_optional_type_proto(tensor))
    model.opset_import[0].version = 15
    for perhaps in (None, uniform(1)):
        check_all_moved(model, feed | {"several": [uniform(2), uniform(2)], "perhaps": perhaps}, ["y"])


def test_the_options_act_and_are_left_as_they_were(tmp_path):
    model, feed = around([node("Neg", ["x"], ["a"]), gru("a", "y")], ["y"])
    options, weights = onnxruntime.SessionOptions(), onnxruntime.OrtValue.ortvalue_from_numpy(uniform(1, 12, 4) / 2)
    options.add_initializer("W", weights)
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "optimised.onnx"), 3
    expected = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feed)
    assert_close(InferenceSession(model, options, move="all").run(None, feed), expected)
    assert "GRU" in [step.op_type for step in onnx.load(options.optimized_model_filepath).graph.node]
    with pytest.raises(RuntimeError, match="does not have"):
        options.get_session_config_entry("session.force_spinning_stop")

    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    assert "profiling" in InferenceSession(model, options).placements()["y"].reason
    with pytest.raises(ValueError, match="profiling"):
        InferenceSession(model, options, move="all")


def test_run_options_can_end_a_run():
    (model, feed), ending = random_node("GRU"), onnxruntime.RunOptions()
    ending.terminate = True
    with pytest.raises(RuntimeError, match="terminate"):
        InferenceSession(model, move="all").run(None, feed, ending)


def test_a_path_with_external_data_and_bytes(stack, tmp_path):
    feed, path = {"x": uniform(2, 3, 32)}, tmp_path / "model.onnx"
    onnx.save(onnx.load_from_string(stack.SerializeToString()), path, save_as_external_data=True)
    for source in (path, str(path), stack.SerializeToString()):
        session = InferenceSession(source, providers=onnxruntime.get_available_providers(), move="all")
        assert len(moved(session)) == 2
        assert_close(session.run(None, feed), runtime(stack, feed))
    assert [(value.name, value.shape) for value in session.get_inputs()] == [("x", ["N", "T", 32])]
    assert [value.name for value in session.get_outputs()] == ["y", "h"]
    assert session.get_modelmeta().graph_name == stack.graph.name


def retyped(model, feed, dtype):
    def cast(array):
        return array.astype(dtype) if array.dtype.kind == "f" else array

    feed = {name: cast(array) for name, array in feed.items()}
    constants = {tensor.name: cast(numpy_helper.to_array(tensor)) for tensor in model.graph.initializer}
    result = model_of(model.graph.node, feed, [value.name for value in model.graph.output], constants)
    for value in result.graph.output:
        value.type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return result, feed


def test_a_model_in_float16():
    model, feed = retyped(*random_node("LSTM", **BOTH), "float16")
    for got, want in zip(InferenceSession(model, move="all").run(None, feed), runtime(model, feed), strict=True):
        np.testing.assert_allclose(got, want, rtol=2**-10, atol=2**-20, strict=True)


@pytest.mark.parametrize(("operator", "dtype", "layout"), [("RNN", "float64", 0), ("LSTM", "float32", 1)])
def test_nodes_that_onnx_runtime_lacks_always_move(operator, dtype, layout):
    model, feed = random_node(operator, layout=layout, **BOTH)
    model.graph.node.append(node("Neg", ["Y"], ["minus"]))
    model.graph.output[0].name = "minus"
    feed = {role: array.swapaxes(0, layout) if array.ndim == 3 else array for role, array in feed.items()}
    model, feed = retyped(model, feed, dtype)
    session = InferenceSession(model)
    assert (moved(session), [value.name for value in session.get_inputs()]) == (["node"], list(feed))
    assert_close(session.run(None, feed), list(Backend.run_model(model, feed)), dtype)


@pytest.mark.parametrize("precision", ["float16", "int8"])
def test_a_lower_precision_is_the_frozen_layers(precision):
    layer, x = fusedrnn.LSTM(32, 32, seed=0), uniform(6, 2, 32)
    y = InferenceSession(export(layer), precision=precision, move="all").run(["y"], {"x": x})
    assert_same_bits(y, [layer.freeze(precision)(x)[0]])
    assert not np.array_equal(y[0], layer.freeze()(x)[0])


def test_a_precision_without_effect_warns(stack):
    with pytest.warns(UserWarning, match="'int8' has no effect.*subgraph"):
        InferenceSession(branching_model()[0], precision="int8")
    session = InferenceSession(stack, precision="int8")
    with pytest.warns(UserWarning, match=TOO_SMALL) as caught:
        session.run(None, {"x": uniform(1, 1, 32)})
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"precision": "int4"}, ValueError, "precision must be one of"),
        ({"move": True}, ValueError, "move must be one of"),
        ({"sess_options": {}}, TypeError, "sess_options must be"),
        ({"path_or_bytes": 3}, TypeError, "must be a path, bytes or a ModelProto"),
        ({"path_or_bytes": b"text"}, ValueError, "the model is cut off"),
        ({"path_or_bytes": around([gru("y", "y")], ["y"])[0]}, ValueError, "cycle"),
        ({"path_or_bytes": retyped(*random_node("GRU"), "float64")[0], "precision": "int8"}, ValueError, "float64"),
    ],
)
def test_bad_arguments(stack, arguments, error, message):
    with pytest.raises(error, match=message):
        InferenceSession(**{"path_or_bytes": stack} | arguments)


@pytest.mark.parametrize("kind", ["nothing can move", "auto", "all"])
def test_bad_feeds_raise_the_same_wherever_the_nodes_are(stack, kind):
    x, model = uniform(1, 2, 32), onnx.load_from_string(stack.SerializeToString())
    if kind == "nothing can move":
        model.graph.node.append(node("Neg", ["x"], ["minus"]))
        model.graph.ClearField("output")
        model.graph.output.add(name="minus")
    session = InferenceSession(model, move="all" if kind == "all" else "auto")
    expected = session.run(None, {"x": x})
    for names, feed, error, message in [
        (None, {}, ValueError, "must have 'x'"),
        (None, {"x": x, "z": x}, ValueError, "got 'z'"),
        (None, [x], TypeError, "must be a dict"),
        (None, {"x": x.astype("d")}, TypeError, "must be of float32, got float64"),
        (None, {"x": None}, TypeError, "must be a NumPy array"),
        (None, {"x": x[0]}, ValueError, r"must have shape \('N', 'T', 32\), got \(2, 32\)"),
        (["nope"], {"x": x}, ValueError, "output_names must be among"),
        ("nope", {"x": x}, TypeError, "output_names must be a list"),
    ]:
        with pytest.raises(error, match=message):
            session.run(names, feed)
    for same in (x.tolist(), onnxruntime.OrtValue.ortvalue_from_numpy(x), np.asfortranarray(x)):
        assert_same_bits(session.run([], {"x": same}), expected)


def test_a_moved_node_names_itself_in_an_error():
    model, feed = random_node("GRU")
    with pytest.raises(ValueError, match="GRU node 'node': lengths must be from 0 to 5"):
        InferenceSession(model, move="all").run(None, feed | {"sequence_lens": np.full(4, 6, "i")})


def test_several_threads(stack):
    feeds = [{"x": uniform(batch, steps, 32)} for batch in (1, 8) for steps in (1, 40, 70)] * 4
    session, alone = InferenceSession(stack), InferenceSession(stack)
    with ThreadPoolExecutor(4) as pool:
        for got, feed in zip(pool.map(lambda feed: session.run(None, feed), feeds), feeds, strict=True):
            assert_same_bits(got, alone.run(None, feed))


@needs_models
@pytest.mark.parametrize(
    ("name", "shapes", "counts"),
    [
        ("dtln_1", {}, (0, 2)),
        ("gtcrn_simple", {}, (0, 14)),
        ("silero_vad", {"input": (1, 576), "state": (2, 1, 128)}, (0, 0)),
        ("silero_vad_16k_sequence", {"input": (1, 576)}, (0, 1)),
        ("silero_vad_16k_sequence", {"input": (300, 576)}, (0, 1)),
    ],
)
def test_real_models(name, shapes, counts):
    theirs = onnxruntime.InferenceSession(MODELS / f"{name}.onnx")
    feed = {
        value.name: uniform(*shapes.get(value.name, value.shape), scale=0.5)
        for value in theirs.get_inputs()
        if value.shape
    }
    feed |= {"sr": np.array(16000)} if name == "silero_vad" else {}
    for move, count in zip(("auto", "all"), counts, strict=True):
        session = InferenceSession(MODELS / f"{name}.onnx", move=move)
        assert len(moved(session, feed)) == count
        # ONNX Runtime's own sigmoid is 8e-8 off on probabilities near 0.005, so it vouches only for an absolute error.
        check = partial(assert_close, least_scale=1) if count else assert_same_bits
        check(session.run(None, feed), theirs.run(None, feed))


def test_moved_nodes_keep_off_pytorchs_threads(tmp_path, monkeypatch):
    """They would spin against ONNX Runtime's."""
    export(layer := fusedrnn.GRU(128, 128, seed=0), tmp_path / "gru.onnx")
    session, asked = InferenceSession(tmp_path / "gru.onnx", move="all"), []
    monkeypatch.setattr(openmp, "_pool", lambda: asked.append(True))
    x = np.ones((50, 16, 128), "float32")
    session.run(None, {"x": x})
    assert not asked
    layer(x)
    assert len(asked) == (fusedrnn.get_num_threads() > 1)
