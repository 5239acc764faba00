"""What ONNX Runtime's session opens, accepts and offers, and its options. It gives every right answer."""

import inspect
import os
import queue
import subprocess
import sys
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from support import assert_close, assert_same_bits
from test_onnx import MODELS, model_of, random_node
from test_onnx_session import InferenceSession, around, gru, moved, needs_models, node, retyped, uniform

import fusedrnn
from fusedrnn.backends.native import NativeEngine
from fusedrnn.onnx import Backend, export, load

OrtValue = onnxruntime.OrtValue
FOLDER = "session.model_external_initializers_file_folder_path"
SUPPLIED = {"W": uniform(1, 12, 4) / 2, "M": uniform(4, 4) / 2, "C": uniform(4) / 2}
VALUES = {name: OrtValue.ortvalue_from_numpy(array) for name, array in SUPPLIED.items()}  # options do not keep them


def sandwich():
    """A GRU between two of ONNX Runtime's parts, each of which has weights. C is a Constant node's."""
    constant = node("Constant", [], ["C"], value=numpy_helper.from_array(uniform(4)))
    steps = [node("MatMul", ["x", "M"], ["a"]), gru("a", "y"), constant, node("Add", ["y", "C"], ["out"])]
    model, feed = around(steps, ["out"], {"M": uniform(4, 4)})
    del model.graph.initializer[2]  # it is unused
    return model, feed


def saved(model, folder):
    folder.mkdir(exist_ok=True)
    copy, how = onnx.load_from_string(model.SerializeToString()), {"size_threshold": 0, "convert_attribute": True}
    onnx.save(copy, folder / "model.onnx", save_as_external_data=True, location="weights", **how)
    return folder / "model.onnx"


def cached(model, folder):
    """As Hugging Face stores it: each file is a link to one of another name, in another folder."""
    blobs, snapshot = saved(model, folder / "blobs").parent, folder / "snapshot"
    snapshot.mkdir()
    for number, name in enumerate(["model.onnx", "weights"]):
        (blobs / name).rename(blobs / str(number))
        (snapshot / name).symlink_to(f"../blobs/{number}")
    return snapshot / "model.onnx"


def options_with(entries=(), **attributes):
    options = onnxruntime.SessionOptions()
    for name, value in ({"log_severity_level": 4} | attributes).items():
        setattr(options, name, value)
    for key, value in dict(entries).items():
        options.add_session_config_entry(key, value)
    return options


def check_moved_and_right(source, options, feed):
    """Both when it is partitioned, and when it may be compiled whole."""
    expected = onnxruntime.InferenceSession(source, options).run(None, feed)
    for compile in (True, False):
        session = InferenceSession(source, options, move="all", compile=compile)
        assert moved(session, feed) == ["y"]
        assert_close(results := session.run(None, feed), expected)
    return results[0]


def test_supplied_weights_in_a_node_that_moves_by_itself(tmp_path):
    path = saved(export(fusedrnn.GRU(64, 128, seed=0)), tmp_path)
    other = [t for t in export(fusedrnn.GRU(64, 128, seed=1)).graph.initializer if t.data_type == t.FLOAT]
    values = [OrtValue.ortvalue_from_numpy(numpy_helper.to_array(tensor)) for tensor in other]
    for tensor in (model := onnx.load(path)).graph.initializer:  # ONNX Runtime wants shapes and axes in the model
        if tensor.data_type == tensor.FLOAT:
            onnx.external_data_helper.set_external_data(tensor, "floats")
    onnx.save(model, path)
    options, feed = options_with(), {"x": uniform(200, 8, 64)}
    options.add_external_initializers([tensor.name for tensor in other], values)
    session = InferenceSession(path, options)
    assert len(moved(session, feed)) == 1
    assert_close(session.run(None, feed), onnxruntime.InferenceSession(path, options).run(None, feed))
    assert_close(session.run(["y"], feed)[0], fusedrnn.GRU(64, 128, seed=1)(feed["x"])[0])


@pytest.mark.parametrize("store", [saved, cached])
@pytest.mark.parametrize("way", ["W", "M", "C", "shared W", "shared M", "file in memory", "other folder"])
def test_every_way_to_supply_weights(way, store, tmp_path):
    (model, feed), options = sandwich(), options_with()
    path = store(model, tmp_path)
    halved = (np.fromfile(path.with_name("weights"), "f") / 2).tobytes()
    on_disk = check_moved_and_right(path, options, feed)
    if way in VALUES:
        options.add_external_initializers([way], [VALUES[way]])
    elif way.startswith("shared"):
        options.add_initializer(way[-1], VALUES[way[-1]])
    elif way == "file in memory":
        options.add_external_initializers_from_files_in_memory(["weights"], [halved], [len(halved)])
    else:
        (tmp_path / "other").mkdir()
        (tmp_path / "other" / "weights").write_bytes(halved)
        options.add_session_config_entry(FOLDER, str(tmp_path / "other"))
    assert np.abs(check_moved_and_right(path, options, feed) - on_disk).max() > 0.01


def test_external_data_of_bytes_is_in_memory_or_in_a_named_folder(tmp_path):
    (model, feed), options = sandwich(), options_with()
    source, data = saved(model, tmp_path).read_bytes(), (tmp_path / "weights").read_bytes()
    options.add_external_initializers_from_files_in_memory(["weights"], [data], [len(data)])
    expected = check_moved_and_right(source, options, feed)
    assert_same_bits(check_moved_and_right(source, options_with({FOLDER: str(tmp_path)}), feed), expected)


def test_supplied_weights_in_a_model_that_onnx_runtime_lacks(tmp_path):
    (model, feed), options = retyped(*random_node("RNN"), "float64"), options_with()
    path, weights = saved(model, tmp_path), numpy_helper.to_array(model.graph.initializer[0]) / 2
    options.add_external_initializers(["W"], values := [OrtValue.ortvalue_from_numpy(weights)])
    model.graph.initializer[0].CopyFrom(numpy_helper.from_array(values[0].numpy(), "W"))
    session = InferenceSession(path, options)
    session.set_providers(["CPUExecutionProvider"])
    assert_close(session.run(None, feed), list(Backend.run_model(model, feed)), "float64")
    with pytest.raises(ValueError, match="run_with_iobinding needs ONNX Runtime to run the whole model"):
        session.run_with_iobinding(session.io_binding())
    with pytest.raises(ValueError, match="optimized_model_filepath cannot be written"):
        InferenceSession(path, options_with(optimized_model_filepath=str(tmp_path / "optimised.onnx")))


def test_weights_of_another_name_are_refused_as_onnx_runtime_does(tmp_path):
    (options := options_with()).add_external_initializers(["absent"], [VALUES["W"]])
    with pytest.raises(onnxruntime.capi.onnxruntime_pybind11_state.Fail, match="absent"):
        InferenceSession(saved(sandwich()[0], tmp_path), options)


@pytest.mark.parametrize("kind", ["symbolic links", "hard link", "no lengths"])
def test_external_data_that_onnx_runtime_reads(kind, tmp_path):
    model, feed = sandwich()
    path = (cached if kind == "symbolic links" else saved)(model, tmp_path)
    if kind == "hard link":
        os.link(tmp_path / "weights", tmp_path / "twin")
    elif kind == "no lengths":
        for tensor in (bare := onnx.load(path, load_external_data=False)).graph.initializer:
            assert tensor.external_data.pop().key == "length"
        path.write_bytes(bare.SerializeToString())
    check_moved_and_right(path, None, feed)
    assert_same_bits(list(load(path)["y"].params.values()), list(load(model)["y"].params.values()))


@pytest.mark.parametrize(
    ("fault", "message"),
    [("link", "leads outside"), ("parent", "leads outside"), ("absent", "No such file"), ("short", "only 8")],
)
def test_external_data_that_cannot_be_read(fault, message, tmp_path):
    path = saved(sandwich()[0], tmp_path / "inner")
    outside = (weights := path.with_name("weights")).rename(tmp_path / "weig")
    if fault == "link":
        weights.symlink_to(outside)
    elif fault == "parent":
        path.write_bytes(path.read_bytes().replace(b"weights", b"../weig"))
    elif fault == "short":
        weights.write_bytes(bytes(8))
    for opener in (load, InferenceSession):
        with pytest.raises(ValueError, match=f"in another file, which cannot be read.*{message}"):
            opener(path)


def test_a_model_whose_external_data_was_left_out_says_so(tmp_path):
    with pytest.raises(ValueError, match="'W' is in another file"):
        load(onnx.load(saved(sandwich()[0], tmp_path), load_external_data=False))


def test_the_ort_format_runs_on_onnx_runtime(tmp_path):
    (model, feed), path = sandwich(), tmp_path / "model.ort"
    theirs = onnxruntime.InferenceSession(model.SerializeToString(), options_with(optimized_model_filepath=str(path)))
    for source in (path, path.read_bytes()):
        session = InferenceSession(source)
        assert_same_bits(session.run(None, feed), theirs.run(None, feed))
        assert [(p.moved, "is in the ORT format" in p.reason) for p in session.placements().values()] == [(False, True)]
    with pytest.warns(UserWarning, match="precision='int8' has no effect.*ORT format") as caught:
        InferenceSession(path, precision="int8")
    assert caught[0].filename == __file__
    with pytest.raises(ValueError, match="is in the ORT format"):
        load(path)


def test_a_model_beyond_our_limits_runs_on_onnx_runtime(monkeypatch):
    monkeypatch.setattr(fusedrnn.onnx.functions, "DEEPEST", 0)
    opsets = [helper.make_opsetid("", 14)]
    function = helper.make_function("own", "F", ["a"], ["b"], [node("Neg", ["a"], ["b"])], opsets)
    model = model_of([node("F", ["x"], ["y"], domain="own")], feed := {"x": uniform(3)}, ["y"], functions=[function])
    model.opset_import.append(helper.make_opsetid("own", 1))
    session = InferenceSession(model)
    assert_same_bits(session.run(None, feed), [-feed["x"]])
    assert "more than 0 deep" in session.placements()["the whole model"].reason


def test_the_whole_public_surface():
    session = InferenceSession(sandwich()[0])
    assert isinstance(session, onnxruntime.InferenceSession)
    for name, theirs in inspect.getmembers(onnxruntime.InferenceSession, callable):
        if not name.startswith("_") or name == "__init__":
            ours, theirs = (inspect.signature(f).parameters.values() for f in (getattr(type(session), name), theirs))
            ours = [p for p in ours if p.name not in ("precision", "move", "compile")]
            assert [(p.name, p.kind, p.default) for p in ours] == [(p.name, p.kind, p.default) for p in theirs], name


def test_the_rest_of_the_package_needs_no_onnx_runtime():
    program = "import sys; sys.modules['onnxruntime'] = None; from fusedrnn.onnx import Backend, export, load"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_other_ways_to_run():
    (model, feed), results = sandwich(), queue.Queue()
    session = InferenceSession(model, options_with(intra_op_num_threads=2), move="all")
    expected = session.run(None, feed)
    (binding := onnxruntime.IOBinding(session)).bind_cpu_input("x", feed["x"])
    binding.bind_output("out")
    with warnings.catch_warnings(record=True, action="always") as caught:
        session.run_with_iobinding(binding)
        (value,) = session.run_with_ort_values(None, {"x": OrtValue.ortvalue_from_numpy(feed["x"])})
        session.run_async(None, feed, lambda outputs, *_: results.put(outputs), None)
    assert [(w.filename, "move='all' has no effect" in str(w.message)) for w in caught] == [(__file__, True)] * 3
    assert_close([binding.copy_outputs_to_cpu(), [value.numpy()], results.get(timeout=60)], [expected] * 3)


@pytest.mark.parametrize("move", ["auto", "all"])
def test_output_names_in_any_collection(move):
    model, feed = random_node("LSTM")
    session, theirs = InferenceSession(model, move=move), onnxruntime.InferenceSession(model.SerializeToString())
    names = {"Y_c": "Y_h", "Y": "Y_h"}
    for make in (names.keys, names.values, {}.keys, lambda: {"Y"}, lambda: [b"Y"], lambda: (name for name in names)):
        assert_close(session.run(make(), feed), theirs.run(make(), feed))


def test_onnx_runtimes_keywords(capsys):
    model, feed = around([gru("x", "y"), node("Neg", ["R"], ["minus"]), node("Add", ["minus", "W"], ["z"])], ["y", "z"])
    (options := options_with()).add_initializer("R", VALUES["W"])  # whether it reaches `minus` depends on the folding
    for keywords in ({}, {"disabled_optimizers": ["ConstantFolding"], "enable_fallback": False}):
        theirs = onnxruntime.InferenceSession(model.SerializeToString(), options, **keywords)
        assert_close(InferenceSession(model, options, move="all", **keywords).run(None, feed), theirs.run(None, feed))
    with pytest.raises(ValueError, match="providers"):
        InferenceSession(model, providers=[3], enable_fallback=False)
    assert not capsys.readouterr().out
    with pytest.warns(UserWarning, match="'precison' is not known"):
        InferenceSession(model, precison="int8")


def test_set_providers_opens_the_model_again_or_changes_nothing(tmp_path, monkeypatch):
    (model, feed), options = sandwich(), options_with()
    session = InferenceSession(path := saved(model, tmp_path), options, move="all")
    options.add_external_initializers(["W"], [VALUES["W"]])
    session.set_providers(["CPUExecutionProvider"])
    expected = onnxruntime.InferenceSession(path, options).run(None, feed)
    with pytest.raises(ValueError, match="providers"):
        session.set_providers([3])
    assert (session.get_providers(), moved(session)) == (["CPUExecutionProvider"], ["y"])
    assert_close(session.run(None, feed), expected)

    session = InferenceSession(model)
    monkeypatch.setattr(fusedrnn.onnx.ort, "CPU", "another")  # so the CPU's provider stands for an accelerator's
    session.set_providers(["CPUExecutionProvider"])
    assert session.placements(feed)["y"] == (False, "the session uses CPUExecutionProvider")


@pytest.mark.parametrize(
    ("entries", "count", "expected"),
    [
        ({}, 0, 4),
        ({}, 1, 1),
        ({}, 3, 3),
        ({}, 5, 4),
        ({"session.intra_op.allow_spinning": "0"}, 0, 1),
        ({"session.intra_op_thread_affinities": "1"}, 2, 1),
    ],
)
def test_our_threads_follow_the_options(entries, count, expected, monkeypatch):
    (model, _), feed, options = (
        sandwich(),
        {"x": uniform(256, 32, 4)},
        options_with(entries, intra_op_num_threads=count),
    )
    monkeypatch.setattr(fusedrnn.runtime.threads.effective, "value", 4)
    asked = []
    monkeypatch.setattr(NativeEngine, "infer", lambda self, context, *_: asked.append(context.threads))
    InferenceSession(model, options, move="all").run(None, feed)
    assert (asked, fusedrnn.get_num_threads()) == ([expected], 4)
    reasons = [f"{key} leaves our kernels one thread" for key in entries] or [""]
    assert [InferenceSession(model, options).placements(feed)["y"].reason] == reasons


def test_free_dimensions_are_overridden():
    model, options = export(fusedrnn.GRU(4, 4, seed=0)), options_with()
    for name, size in {"T": 256, "N": 32}.items():
        options.add_free_dimension_override_by_name(name, size)
    session = InferenceSession(model, options)
    assert (session.get_inputs()[0].shape, len(moved(session))) == ([256, 32, 4], 1)
    with pytest.raises(ValueError, match=r"must have shape \(256, 32, 4\)"):
        session.run(None, {"x": uniform(255, 32, 4)})


@pytest.mark.parametrize("external", [False, True])
def test_a_record_of_the_model_has_its_recurrent_nodes(external, tmp_path):
    model, feed = sandwich()[0], {"x": uniform(256, 32, 4)}
    source = saved(model, tmp_path / "model") if external else model
    session = InferenceSession(source, options_with(enable_profiling=True, profile_file_prefix=str(tmp_path / "p")))
    session.run(None, feed)
    profile = session.end_profiling()
    assert [(str(path), '"GRU"' in path.read_text()) for path in tmp_path.glob("p*")] == [(profile, True)]

    session = InferenceSession(source, options_with({"session.record_ep_graph_assignment_info": "1"}))
    assert ["is recording the whole model" in p.reason for p in session.placements(feed).values()] == [True]

    session = InferenceSession(source, options_with(optimized_model_filepath=str(tmp_path / "model.ort")))
    assert moved(session, feed) == ["y"]
    assert_close(session.run(None, feed), onnxruntime.InferenceSession(tmp_path / "model.ort").run(None, feed))


@pytest.mark.parametrize("name", ["W", "M"])
def test_an_active_adapter_overrides_weights(name, tmp_path):
    (model, feed), run_options = sandwich(), onnxruntime.RunOptions()
    model.graph.input.append(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None))
    session = InferenceSession(model, options_with(), move="all")
    assert_same_bits(session.run(None, feed, run_options), session.run(None, feed))

    (written := onnxruntime.AdapterFormat()).set_parameters({name: VALUES[name]})
    written.export_adapter(path := str(tmp_path / "a.onnx_adapter"))
    (adapter := onnxruntime.LoraAdapter()).Load(path)
    run_options.add_active_adapter(adapter)
    expected = onnxruntime.InferenceSession(model.SerializeToString(), options_with()).run(None, feed, run_options)
    with pytest.warns(UserWarning, match="these run_options leaves the whole model"):
        assert_same_bits(session.run(None, feed, run_options), expected)
    assert_close(session.run(None, feed | {name: SUPPLIED[name]}), expected)
    assert not np.allclose(session.run(None, feed), expected)


def test_load_warns_where_there_is_no_recurrent_node():
    with pytest.warns(UserWarning, match="has no RNN, GRU or LSTM node.*wrote the cells out") as caught:
        assert load(model_of([node("Neg", ["x"], ["y"])], {"x": uniform(1)}, ["y"])) == {}
    assert caught[0].filename == __file__


@needs_models
def test_load_warns_of_cells_that_are_written_out():
    with pytest.warns(UserWarning, match="dtln_2.onnx has no RNN"):
        assert load(MODELS / "dtln_2.onnx") == {}
