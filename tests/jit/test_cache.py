"""What gets compiled, and what is kept on disk."""

import shutil

import pytest
from support import ROOT, Case, run_python

from fusedrnn.jit import cache, compiler, library
from fusedrnn.jit.builder import Signature
from fusedrnn.jit.targets import host_target
from fusedrnn.jit.values import INT

CALL = "print(fusedrnn.GRU(3, 4, seed=0)(np.ones((2, 1, 3), 'f'))[0].tobytes().hex())"


def _answer(module):
    with module.function(Signature("answer", (), INT)) as code:
        code.ret(42)


LIBRARY = library.Library("answer", host_target(), _answer)


@pytest.fixture
def compilations(monkeypatch, tmp_path):
    monkeypatch.setenv("FUSEDRNN_CACHE_DIR", str(tmp_path / "cache"))
    calls, compile_ = [], compiler.object_code
    monkeypatch.setattr(compiler, "object_code", lambda *arguments: calls.append(1) or compile_(*arguments))
    return calls


def test_a_second_process_compiles_nothing_and_imports_no_framework(tmp_path):
    frameworks = "import sys; assert not {'torch', 'onnx', 'scipy', 'typer', 'rich', 'chardet'} & sys.modules.keys()"
    cold, warm = (run_python(CALL, FUSEDRNN_CACHE_DIR=str(tmp_path), FUSEDRNN_DEBUG="1") for _ in range(2))
    quiet = run_python(f"{CALL}; {frameworks}", FUSEDRNN_CACHE_DIR=str(tmp_path))
    assert "compiled infer_gru" in cold.stderr
    assert "compiled" not in warm.stderr
    assert "Plan(" in warm.stderr
    assert quiet.stderr == ""
    assert cold.stdout == warm.stdout == quiet.stdout


def test_new_sizes_compile_nothing(monkeypatch):
    def run(case):
        layer = case.layer()
        assert len(layer.freeze()(*case.inputs())[0]) == case.steps
        layer.backward(layer.forward(*case.inputs(), recompute=case.ragged)[2], *case.arriving())

    run(Case())
    monkeypatch.setattr(library.Library, "_object_code", lambda found: pytest.fail(f"{found.name} was needed"))
    for case in [Case(steps=1, batch=1), Case(steps=90, batch=70, hidden=300, layers=2, directions=2, ragged=True)]:
        run(case)


DAMAGE = {
    "empty": lambda data: b"",
    "cut off": lambda data: data[:-1],
    "appended to": lambda data: data + b"\r\n",
    "a bit flipped": lambda data: data[:200] + bytes([data[200] ^ 1]) + data[201:],
    "zeroed": lambda data: bytes(len(data)),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_rebuilt(compilations, damage):
    code = LIBRARY._object_code()
    (entry,) = cache.directory().iterdir()
    entry.write_bytes(DAMAGE[damage](entry.read_bytes()))
    assert LIBRARY._object_code() == LIBRARY._object_code() == code
    assert len(compilations) == 2


def test_an_entry_under_another_name_is_refused(compilations):
    cache.write("a", b"code")
    (cache.directory() / "a").rename(cache.directory() / "b")
    assert cache.read("b") is None


def test_the_key_holds_the_source_llvm_the_cpu_and_the_specialisation(compilations, monkeypatch):
    LIBRARY._object_code()
    LIBRARY._replace(name="other")._object_code()
    LIBRARY._replace(target=LIBRARY.target._replace(features=""))._object_code()
    monkeypatch.setattr(compiler, "LLVM_VERSION", "99")
    LIBRARY._object_code()
    monkeypatch.setattr(library, "_GENERATOR", "edited")
    LIBRARY._object_code()
    assert len(compilations) == len(cache.entry_sizes()) == 5


def test_sources_replaced_after_import_do_not_poison_the_cache(tmp_path):
    shutil.copytree(ROOT / "src" / "fusedrnn", tmp_path / "fusedrnn")
    settings = {"PYTHONPATH": str(tmp_path), "FUSEDRNN_CACHE_DIR": str(tmp_path / "cache"), "FUSEDRNN_DEBUG": "1"}
    run_python(f"open({str(tmp_path / 'fusedrnn/cells/gru.py')!r}, 'a').write('# upgraded'); {CALL}", **settings)
    assert "compiled infer_gru" in run_python(CALL, **settings).stderr


def test_an_unwritable_folder_only_costs_time(compilations, capsys):
    cache.directory().write_text("a file is in the way")
    assert LIBRARY._object_code() == LIBRARY._object_code()
    assert len(compilations) == 2
    assert capsys.readouterr() == ("", "")


def test_a_failed_write_leaves_nothing_behind(compilations, monkeypatch):
    def fill_the_disk(path, data):
        path.touch()
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(cache.Path, "replace", fill_the_disk)
    assert LIBRARY._object_code()
    assert list(cache.directory().iterdir()) == []


def test_debug_level_two_dumps_ir_and_assembly(compilations, monkeypatch):
    monkeypatch.setenv("FUSEDRNN_DEBUG", "2")
    LIBRARY._object_code()
    assert "ret i64 42" in (cache.directory() / "answer.ll").read_text()
    assert "answer:" in (cache.directory() / "answer.s").read_text()
