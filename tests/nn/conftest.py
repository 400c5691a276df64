import pytest
import torch


@pytest.fixture(autouse=True)
def _slow_path():
    """torch's fast path ignores adapters and mishandles float masks, so it is no oracle."""
    torch.backends.mha.set_fastpath_enabled(False)
    yield
    torch.backends.mha.set_fastpath_enabled(True)
