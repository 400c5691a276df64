import pytest

from transformer_kernels.functional import routing


@pytest.fixture(autouse=True)
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("TK_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(routing, "CPU_ROUTES", routing.CPU_ROUTES)  # which a race replaces
    return tmp_path / "cache"
