import os
import tempfile

import pytest
from hypothesis import HealthCheck, settings

import fusedrnn
from fusedrnn.backends import native
from fusedrnn.jit.targets import TARGETS

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _own_environment():
    """An empty cache, which subprocesses share, and none of the developer's settings."""
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("FUSEDRNN_")]:
            patch.delenv(name)
        patch.setenv("FUSEDRNN_CACHE_DIR", folder)
        yield


@pytest.fixture(autouse=True)
def _restore_threads():
    before = fusedrnn.get_num_threads()
    yield
    fusedrnn.set_num_threads(before)


@pytest.fixture(params=TARGETS)
def target(request, monkeypatch):
    """New layers use each target's tiling in turn, on this CPU."""
    chosen = TARGETS[request.param].on_host()
    monkeypatch.setattr(native, "host_target", lambda: chosen)
    return chosen


@pytest.fixture(params=["native", "reference"])
def backend(request):
    return request.param
