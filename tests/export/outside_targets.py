"""Every target, under QEMU, Wine and Node. `make test-targets` runs this, which takes minutes."""

import pytest
from api_support import CALLS
from export_checks import LAYERS, check_layer, check_real_model, many_live_values, real_model
from toolchains import EXPORT_TARGETS, UNSUPPORTED, ZIG, linked, run

import fusedrnn

ONLY_LINKED = [name for name in EXPORT_TARGETS if name.endswith("macos") or name == "aarch64-windows"]
RUN = [name for name in EXPORT_TARGETS if name not in ONLY_LINKED]


def test_the_models_are_beside_this_checkout():
    assert CALLS


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("target", RUN)
def test_real_models(target, name, tmp_path):
    check_real_model(name, tmp_path, target)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("target", RUN)
def test_layers(target, name, tmp_path):
    check_layer(LAYERS[name](), tmp_path, target)


@pytest.mark.parametrize("target", RUN)
def test_large_frames(target, tmp_path):
    check_layer(fusedrnn.CellLayer(many_live_values, 5, 64, seed=0).freeze(), tmp_path, target, steps=[None] * 3)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("target", ONLY_LINKED)
def test_what_cannot_be_run_links(target, name, tmp_path):
    (model := real_model(name)).export_c(tmp_path / "model", target)
    assert linked(tmp_path, target, 1, len(model.outputs) - len(CALLS[name]["state"])).stat().st_size


@pytest.mark.parametrize(
    ("target", "triple"), [("aarch64-linux", "aarch64-linux-gnu"), ("armv7-linux", "arm-linux-gnueabihf")]
)
def test_arm_objects_go_into_shared_libraries(target, triple, tmp_path):
    LAYERS["int8"]().export_c(tmp_path / "model", target=target, blocks=True)
    run(*ZIG, "cc", "-target", triple, "-shared", "model.o", "-o", "model.so", cwd=tmp_path)


@pytest.mark.parametrize(
    ("target", "emulator", "too_old", "enough"),
    [
        ("x86_64-linux", "qemu-x86_64", None, "qemu64"),
        ("x86_64-avx2-linux", "qemu-x86_64", "SandyBridge", "Haswell"),
        ("x86_64-avx2-linux", "qemu-x86_64", "Haswell,-fma", "EPYC"),
        ("x86_64-avx2-linux", "qemu-x86_64", "qemu64", None),
        ("x86_64-avx512-linux", "qemu-x86_64", "Haswell", None),
        ("aarch64-dotprod-linux", "qemu-aarch64", "cortex-a72", "cortex-a76"),
        ("armv7-linux", "qemu-arm", "cortex-a7,neon=off", "cortex-a7"),
    ],
)
def test_an_older_cpu_is_told_apart(target, emulator, too_old, enough, tmp_path):
    check_layer(LAYERS["int8"](), tmp_path, target)
    for cpu, status in [(too_old, UNSUPPORTED), (enough, 0)]:
        if cpu:
            run(emulator, "-cpu", cpu, "driver.exe", "calls", "results", cwd=tmp_path, allowed=[status])
