import os
import re

import pytest
from hypothesis import HealthCheck, settings
from support import ONEDNN_LACKS, needs_onednn

import fusedrnn.torch
from fusedrnn.backends import native
from fusedrnn.jit.targets import TARGETS, host_target
from fusedrnn.kernels.parallel import job
from fusedrnn.runtime import memory
from fusedrnn.torch import unrolled

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _own_environment(tmp_path_factory):
    """An empty cache, which subprocesses and xdist's workers share, and none of the developer's settings."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "kernels"
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("FUSEDRNN_")]:
            patch.delenv(name)
        patch.setenv("FUSEDRNN_CACHE_DIR", str(folder))
        yield


@pytest.fixture(autouse=True)
def _restore_threads():
    before = fusedrnn.get_num_threads()
    yield
    fusedrnn.set_num_threads(before)


@pytest.fixture(autouse=True)
def _no_test_depends_on_another(monkeypatch):
    """The Python loop warns only the first test that takes it, and `enable` lasts for the process."""
    monkeypatch.setattr(unrolled, "_has_warned", True)
    yield
    fusedrnn.torch.disable()


@pytest.fixture(autouse=True)
def _keep_pytorchs_switches(monkeypatch):
    """A benchmark's back end normally has a process to itself. It sets them for good, which breaks `torch.export`."""
    monkeypatch.setattr("fusedrnn.bench.backends.torch.forbid_lower_precision", lambda: None)


@pytest.fixture(autouse=True)
def _poisoned_memory(monkeypatch):
    """Scratch and tapes start as NaN, so that reading what was never written always shows."""
    take, lease = job.take_scratch, memory.Lease.__init__

    def take_poisoned(size):
        scratch = take(size)
        scratch[:size] = 0xFF
        return scratch

    def lease_poisoned(self, size):
        lease(self, size)
        self.memory[:size] = 0xFF

    monkeypatch.setattr(job, "take_scratch", take_poisoned)
    monkeypatch.setattr(memory.Lease, "__init__", lease_poisoned)


_CAN_RUN = {"avx512": ["avx2", "plain"], "avx2": ["plain"]}


@pytest.fixture(params=TARGETS)
def target(request, monkeypatch):
    """New layers use each target's tiling in turn: in its own instructions if this CPU has them, or else in ours."""
    chosen, host = TARGETS[request.param], host_target()
    own = chosen.name in _CAN_RUN.get(host.name, [])
    chosen = chosen._replace(triple=host.triple) if own else chosen.on_host()
    monkeypatch.setattr(native, "host_target", lambda: chosen)
    return chosen


@pytest.fixture(params=["native", "reference", pytest.param("onednn", marks=needs_onednn)])
def backend(request):
    return request.param


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    """A test over all back ends ends early where it asks oneDNN for what it rightly refuses."""
    try:
        return (yield)
    except ValueError as error:
        if pyfuncitem.funcargs.get("backend") != "onednn" or not re.match(ONEDNN_LACKS, str(error)):
            raise
        pytest.skip("oneDNN has no lengths, float64, recomputation or changed cells")
