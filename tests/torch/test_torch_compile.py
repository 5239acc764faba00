"""The registered operator: compiling, exporting, and ONNX."""

import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from torch_support import assert_same, engine_calls, results_and_gradients, twins

import fusedrnn.torch

# PyTorch's compiler and exporters warn of their own use of its deprecated parts.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


class Tagger(nn.Module):
    def __init__(self, name="LSTM", **options):
        super().__init__()
        torch.manual_seed(0)
        self.rnn = getattr(nn, name)(4, 6, num_layers=2, bidirectional=True, batch_first=True, **options)
        self.head = nn.Linear(12, 2)

    def forward(self, x, lengths=None):
        return self.head((self.rnn(x) if lengths is None else self.rnn(x, lengths=lengths))[0])


@pytest.fixture(autouse=True)
def _fresh_compiler(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "inductor"))
    torch.compiler.reset()
    fusedrnn.torch.allow_compile()


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("ragged", [False, True])
def test_opcheck(training, ragged):
    module = fusedrnn.torch.LSTM(4, 6, 2, proj_size=3).requires_grad_(training)
    x, h, c = (torch.randn(shape, requires_grad=training) for shape in [(5, 3, 4), (2, 3, 3), (2, 3, 6)])
    inputs, lengths = [x, h, c, *module.parameters()], torch.tensor([5, 0, 2]) if ragged else None
    call, options, operators = (inputs, lengths, torch.tensor(7), 0.5 * training), module._options(), torch.ops.fusedrnn
    torch.library.opcheck(operators.rnn.default, (*call, *options))
    if training:
        torch.library.opcheck(operators._forward.default, (*call, *options))
    else:
        torch.library.opcheck(operators._infer.default, (inputs, lengths, *options))
        y, *_, handle = operators._forward(*call, *options)
        backward = (*call, handle, [y, None, c], [True] * len(inputs), *options)
        torch.library.opcheck(operators._backward.default, backward)


@pytest.mark.parametrize("ragged", [False, True])
def test_one_graph_serves_every_length_and_batch(ragged):
    model, graphs, counts = fusedrnn.torch.accelerate(Tagger()), [], []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    for batch, steps in [(3, 110), (5, 7), (9, 5)]:
        lengths = torch.arange(batch) % steps if ragged else None
        with engine_calls() as calls:
            assert_same(compiled, model, lambda module, x, n=lengths: module(x, n), torch.randn(batch, steps, 4))
        assert calls == ["forward", "backward"] * 2
        counts.append(len(graphs))
    assert counts[0] == counts[-1] > 0


def test_the_default_compiler_in_another_thread():
    ours, theirs = twins("GRU", 4, 6)
    compiled, x = torch.compile(ours, fullgraph=True, dynamic=True), torch.randn(5, 3, 4)
    with ThreadPoolExecutor(1) as pool, engine_calls() as calls:
        pool.submit(assert_same, compiled, theirs, lambda module, x: module(x), x).result()
        with torch.no_grad():
            torch.testing.assert_close(compiled(x), theirs(x))
    assert calls == ["forward", "backward", "infer"]


def test_compiled_dropout_and_cells():
    def call(module, x):
        torch.manual_seed(3)
        return module(x)

    for module, x in [(fusedrnn.torch.GRU(4, 6, 2, dropout=0.5), (5, 3, 4)), (fusedrnn.torch.LSTMCell(4, 6), (3, 4))]:
        assert_same(torch.compile(module, fullgraph=True, backend="aot_eager"), module, call, torch.randn(x))


def test_a_cell_of_a_numpy_size_compiles_whole():
    cell = fusedrnn.torch.accelerate(nn.GRUCell(np.prod((2, 2)), 6))
    assert_same(torch.compile(cell, fullgraph=True, backend="eager"), cell, lambda cell, x: cell(x), torch.randn(3, 4))


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # Dynamo's own, which it hides unless warnings are errors
@pytest.mark.parametrize("recompile_limit", [1, 8])
def test_without_allow_compile_the_layer_runs_outside_the_graph(recompile_limit):
    def step(module, x):
        return results_and_gradients(module, lambda module, x: module(x), [x])

    model, compiled = fusedrnn.torch.accelerate(Tagger()), torch.compile(step, backend="eager", dynamic=False)
    for steps in (3, 4, 5):
        x = torch.randn(3, steps, 4)
        with torch._dynamo.config.patch(allow_rnn=False, recompile_limit=recompile_limit), engine_calls() as calls:
            torch.testing.assert_close(compiled(model, x), step(Tagger(), x))
        assert calls == ["forward", "backward"]


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_dynamic_steps_and_batch(strict):
    model, plain, saved = fusedrnn.torch.accelerate(Tagger("GRU")), Tagger("GRU"), io.BytesIO()
    dimensions = [{0: torch.export.Dim("batch"), 1: torch.export.Dim("steps")}]
    program = torch.export.export(model, (torch.randn(2, 110, 4),), dynamic_shapes=dimensions, strict=strict)
    assert len(program.graph.nodes) < 30
    torch.export.save(program, saved)
    loaded, x = torch.export.load(io.BytesIO(saved.getvalue())).module(), torch.randn(3, 7, 4)
    with engine_calls() as calls:
        got, expected = (results_and_gradients(m, lambda module, x: module(x), [x])[:2] for m in (loaded, plain))
        with torch.no_grad():
            torch.testing.assert_close([loaded(x), *got], [expected[0], *expected])
    assert calls == ["forward", "backward", "infer"]


def test_an_exported_program_can_be_decomposed_transformed_and_cast():
    plain, x = Tagger("GRU"), torch.randn(3, 5, 4)
    program = torch.export.export(fusedrnn.torch.accelerate(Tagger("GRU")), (x,))

    def derivatives(module):
        return torch.func.grad(lambda x: module(x).sum())(x), torch.func.jvp(module, (x,), (x,))

    decomposed = program.run_decompositions().module()
    torch.testing.assert_close(*(results_and_gradients(m, lambda m, x: m(x), [x])[:2] for m in (decomposed, plain)))
    torch.testing.assert_close(derivatives(program.module()), derivatives(plain))
    torch.testing.assert_close(program.module().half()(x.half()).float(), plain(x), rtol=0, atol=0.01)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    ("name", "dynamo", "ragged"), [("GRU", False, True), ("RNN", False, False), ("LSTM", True, False)]
)
def test_onnx_gets_standard_nodes(name, dynamo, ragged, tmp_path):
    model, path = fusedrnn.torch.accelerate(Tagger(name)).eval(), tmp_path / "model.onnx"
    traced, fresh = ((torch.randn(3, 5, 4), torch.tensor(n))[: 1 + ragged] for n in ([5, 2, 3], [1, 4, 0]))
    torch.onnx.export(model, traced, path, dynamo=dynamo, verbose=False)
    assert [node.op_type for node in onnx.load(path).graph.node].count(name) == 2
    session = onnxruntime.InferenceSession(path)
    (y,) = session.run(None, {info.name: t.numpy() for info, t in zip(session.get_inputs(), fresh, strict=True)})
    torch.testing.assert_close(torch.from_numpy(y), model(*fresh))


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("name", ["GRU", "LSTM", "RNN"])
def test_a_bare_layer_exports_to_onnx(name):
    layer, x, file = getattr(fusedrnn.torch, name)(4, 6), torch.randn(5, 3, 4), io.BytesIO()
    torch.onnx.export(layer, (x,), file, dynamo=False, input_names=["x"])
    y = onnxruntime.InferenceSession(file.getvalue()).run(None, {"x": x.numpy()})[0]
    torch.testing.assert_close(torch.from_numpy(y), layer(x)[0])
