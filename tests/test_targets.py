"""Each target's tiling, run on this CPU, and each target's own assembly."""

import re

import pytest
from support import CELLS, Case, assert_gradients_match_reference, assert_matches_reference

from fusedrnn import cells
from fusedrnn.cells.staging import Regularisers, staged
from fusedrnn.cells.tracing import trace
from fusedrnn.jit import compiler, targets
from fusedrnn.jit.targets import TARGETS
from fusedrnn.kernels.backward import backward_unit
from fusedrnn.kernels.dense.moving import moving_unit
from fusedrnn.kernels.dense.thin import thin_unit
from fusedrnn.kernels.forward import forward_unit
from fusedrnn.kernels.product import STREAMING, product_unit, tiles_for
from fusedrnn.kernels.quantising import quantiser_unit
from fusedrnn.kernels.shared_units import movement_unit, training_unit
from fusedrnn.kernels.step import step_unit
from fusedrnn.kernels.strips import Format
from fusedrnn.kernels.team import team_unit
from fusedrnn.kernels.tiles import depth_block


def around(size):
    return sorted({size - 1, size, size + 1, 2 * size, 2 * size + 1} - {0})


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_tile(target, dtype):
    """A plain RNN has one gate, so its width gives any number of strips."""
    tallest, lanes = tiles_for(Format(target, dtype)).tallest, Format(target, dtype).lanes
    for strips in range(1, max(tallest) + 2):
        for batch in [*range(1, max(tallest.values()) + 1), *around(max(tallest.values()))[2:], 25, 37]:
            assert_matches_reference(Case("rnn_tanh", 2, batch, hidden=strips * lanes, dtype=dtype))


@pytest.mark.parametrize("cell", CELLS)
def test_widths_around_a_vector(target, cell):
    sizes = around(Format(target, "float32").lanes)
    for hidden in sizes:
        for width in sizes:
            assert_matches_reference(Case(cell, 3, 5, width, hidden, directions=2, ragged=width > hidden))


@pytest.mark.parametrize(("cell", "dtype"), [*((cell, "float32") for cell in CELLS), ("gru", "float64")])
def test_gradients_around_a_vector(target, cell, dtype):
    """The tokens are a product's depth here, and are transposed in squares."""
    sizes = [size for size in around(Format(target, dtype).lanes) if size > 1]
    for index, hidden in enumerate(sizes):
        for tokens in sizes:
            case = Case(cell, 1 + index % 2, tokens, sizes[-1 - index], hidden, layers=2, directions=2, dtype=dtype)
            assert_gradients_match_reference(case, recompute=tokens > hidden, dropout=0.2)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_depths_around_a_block(target, dtype):
    block = depth_block(Format(target, dtype))
    for width in [*around(block), *around(block * 3 // 2)]:
        assert_matches_reference(Case("lstm", 2, 9, width, hidden=width // 3, dtype=dtype))


_FLOAT_INSTRUCTIONS = {
    "avx512": r"vfmadd\w+ps.*%zmm",
    "avx2": r"vfmadd\w+ps.*%ymm",
    "neon": r"fmla\s+v",
    "plain": "mulps",
}


@pytest.mark.parametrize(
    ("name", "features", "precision", "instruction"),
    [
        *((name, "", "", instruction) for name, instruction in _FLOAT_INSTRUCTIONS.items()),
        *((name, "", STREAMING, instruction) for name, instruction in _FLOAT_INSTRUCTIONS.items()),
        ("avx512", "", "float16", "vcvtph2ps.*%zmm"),
        ("avx2", "", "float16", "vcvtph2ps.*%ymm"),
        ("neon", "", "float16", "fcvtl"),
        ("avx512", ",+avx512vnni", "int8", "vpdpbusd.*%zmm"),
        ("avx512", "", "int8", "vpmaddubsw.*%zmm"),
        ("avx2", ",+avxvnni", "int8", r"\{vex\}\s+vpdpbusd.*%ymm"),
        ("avx2", "", "int8", "vpmaddubsw.*%ymm"),
        ("neon", "", "int8", "sdot"),
    ],
)
def test_no_tile_spills_a_vector(name, features, precision, instruction):
    target = TARGETS[name]._replace(features=TARGETS[name].features + features)
    format = Format(target, "float32")
    assembly = compiler.assembly(product_unit(format, precision).ir(), target)
    tiles = dict(re.findall(r"^(tile_\w+):\n(.*?)^\.Lfunc_end", assembly, re.MULTILINE | re.DOTALL))
    assert len(tiles) == sum(tiles_for(format, precision).tallest.values())
    spill = r"(st|ld)[rp]\s+q.*\[sp" if name == "neon" else r"\(%rsp\).*%[xyz]mm|%[xyz]mm.*\(%rsp\)"
    for symbol, body in tiles.items():
        assert re.search(instruction, body), symbol
        assert not re.search(spill, body), symbol


def inner_loops(assembly):
    """Each as its function's name and its instructions. A loop that calls anything is not an inner one."""
    for symbol, body in re.findall(r"^(\w+):\n(.*?)^\.Lfunc_end", assembly, re.MULTILINE | re.DOTALL):
        labels = {match[1]: match.start() for match in re.finditer(r"^(\.LBB\w+):", body, re.MULTILINE)}
        jumps = [(labels[match[1]], match.end()) for match in re.finditer(r"\s(\.LBB\w+)$", body, re.MULTILINE)]
        loops = [(begin, end) for begin, end in jumps if begin < end]
        for begin, end in loops:
            is_innermost = not any(begin <= first and last < end for first, last in loops)
            if is_innermost and not re.search(r"\t(callq|blr?)\t", body[begin:end]):
                yield symbol, body[begin:end]


@pytest.mark.parametrize("name", ["avx512", "neon"])
def test_no_inner_loop_spills_a_vector(name):
    """The equations' loops may still read some of their many constants from memory."""
    target = TARGETS[name]
    format = Format(target, "float32")
    units = [movement_unit(format), training_unit(format), *(thin_unit(format, dots) for dots in (False, True))]
    for cell in (staged(trace(cell), Regularisers()) for cell in (cells.gru, cells.lstm, cells.rnn)):
        units += [forward_unit(cell, format), forward_unit(cell, format, training=True), backward_unit(cell, format)]
    loops = [loop for unit in units for loop in inner_loops(compiler.assembly(unit.ir(), target))]
    assert sum("stage0" in symbol for symbol, _ in loops) == 3 * 3 * 2
    spill = r"st[rp]\s+q.*\[sp" if name == "neon" else r"%[xyz]mm\d+, -?\d*\(%rsp\)"
    assert [symbol for symbol, body in loops if re.search(spill, body)] == []


@pytest.mark.parametrize("dot_product", [False, True])
def test_arm_uses_only_the_features_that_linux_reports(monkeypatch, dot_product):
    """A Cortex-X2's name implies SVE, which phones and some hypervisors switch off."""
    with monkeypatch.context() as patch:
        patch.setattr(targets.system, "LINUX", True)
        patch.setattr(targets.llvm, "get_process_triple", lambda: "aarch64-unknown-linux-gnu")
        patch.setattr(targets.llvm, "get_host_cpu_name", lambda: "cortex-x2")
        patch.setattr(targets, "_arm_capabilities", lambda: 0b11 | dot_product << 20)
        host = targets.host_target.__wrapped__()

    def uses_sve(target):
        assembly = compiler.assembly(movement_unit(Format(target, "float32")).ir(), target)
        return bool(re.search(r"\b[zp]\d+[./]", assembly))

    assert uses_sve(host._replace(tune_only=False))
    assert not uses_sve(host)
    assert ("sdot" in compiler.assembly(product_unit(Format(host, "float32"), "int8").ir(), host)) == dot_product


@pytest.mark.parametrize("name", TARGETS)
def test_kernels_call_nothing_outside_themselves(name):
    """A call of fmaf or memcpy would be slow, or fail to link."""
    target = TARGETS[name]
    cell, format = staged(trace(cells.layer_norm_lstm), Regularisers(True, (1, 1), True)), Format(target, "float32")
    units = [team_unit(target), forward_unit(cell, format, training=True), backward_unit(cell, format)]
    units += [step_unit(staged(trace(cells.layer_norm_lstm), Regularisers()), format)]
    units += [product_unit(format), movement_unit(format), training_unit(format)]
    units += [product_unit(format, "float16"), quantiser_unit(format)]
    units += [moving_unit(format), thin_unit(format, dots=False), thin_unit(format, dots=True)]
    ours = {symbol for unit in units for symbol in re.findall(r"define \S+ @(\w+)", unit.ir())}
    for unit in units:
        called = re.findall(
            r"(?:movabsq\s+\$|\tbl\t|:abs_g0_nc:|:got:)([a-z_]\w*)", compiler.assembly(unit.ir(), target)
        )
        assert set(called) <= ours
