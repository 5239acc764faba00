import pytest

import fusedrnn.torch
from fusedrnn.torch import unrolled


@pytest.fixture(autouse=True)
def _no_test_depends_on_another(monkeypatch):
    """The Python loop warns only the first test that takes it, and `enable` lasts for the process."""
    monkeypatch.setattr(unrolled, "_has_warned", True)
    yield
    fusedrnn.torch.disable()
