"""A kernel runs on its tensors' GPU, whichever one is current."""

from types import SimpleNamespace

import pytest
import torch

from transformer_kernels.backends import cuda


@pytest.fixture
def gpus(monkeypatch):
    """Stands in for the driver, under torch's own guard."""
    gpus = SimpleNamespace(current=0)

    def exchange(index):
        before, gpus.current = gpus.current, index
        return before

    monkeypatch.setattr(torch.cuda, "current_device", lambda: gpus.current)
    monkeypatch.setattr(torch.cuda, "_exchange_device", exchange)
    monkeypatch.setattr(torch.cuda, "_maybe_exchange_device", exchange)
    return gpus


@pytest.mark.parametrize("index", [0, 1])
def test_triton_launches_on_the_tensors_device_and_restores_the_current(monkeypatch, gpus, index):
    monkeypatch.setattr(cuda, "_launcher", lambda op: lambda x: gpus.current)
    tensor = SimpleNamespace(get_device=lambda: index)
    assert cuda.launch_triton("attention_forward", tensor) == index
    assert gpus.current == 0
