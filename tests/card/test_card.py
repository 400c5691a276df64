"""The card itself: each fault that it is there to show does show."""

import copy

import pytest
import torch
import torch.nn.functional as F

import transformer_kernels as tk

from . import journal, kernels


def test_an_op_refuses_tensors_of_two_devices():
    x = torch.ones(3, device="cuda")
    assert (x * torch.tensor(2.0)).tolist() == [2, 2, 2]
    for other in (x.cpu(), x.to("cuda:1")):
        with pytest.raises(RuntimeError, match="same device"):
            x + other


def test_new_memory_is_nan_and_is_counted():
    before = torch.cuda.memory_allocated()
    x = torch.empty(1024, device="cuda")
    assert torch.cuda.memory_allocated() == before + 4096 and bool(x.cpu().isnan().all())
    del x
    assert torch.cuda.memory_allocated() == before


def test_the_journal_lists_ops_syncs_and_bytes():
    x = torch.ones(1000, device="cuda")
    with journal.recording() as entries:
        (x.view(10, 100).float() + x[:1]).sum().item()
    assert entries.names("op") == ["aten::add", "aten::sum"] and len(entries.names("sync")) == 1
    assert sum(entry.size for entry in entries) == 3 * 4000 + 2 * 4


def test_autocast_is_cudas():
    x = torch.ones(2, 2, device="cuda")
    with torch.autocast("cuda", torch.bfloat16):
        assert (x @ x).dtype is torch.bfloat16 and (x @ x).pow(2).dtype is torch.float32


@pytest.mark.parametrize("options", [{"is_causal": True}, {"enable_gqa": True}, {"bias": True}])
def test_the_vendors_attention_is_one_op_with_the_cpus_values(options):
    options = dict(options)
    shapes = [(2, 4, 5, 8), *[(2, 2 if "enable_gqa" in options else 4, 5, 8)] * 2]
    shapes += [(2, 4, 5, 5)] * options.pop("bias", False)
    inputs = [torch.randn(shape).half() for shape in shapes]

    def results(device, dtype):
        leaves = [x.to(device, dtype).requires_grad_() for x in inputs]
        out = F.scaled_dot_product_attention(*leaves, **options)
        return [x.cpu().float() for x in (out, *torch.autograd.grad(out.sin().sum(), leaves))]

    with journal.recording() as entries:
        found = results("cuda", torch.half)
    assert sum("attention" in name for name in entries.names("op")) == 2
    torch.testing.assert_close(found, results("cpu", torch.float32), atol=4e-3, rtol=4e-3)


def test_a_graph_does_nothing_until_it_is_replayed():
    x, graph = torch.zeros(3, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = x.add_(1) * 2
    assert not x.any() and out.isnan().all()
    for count in (1, 2):
        graph.replay()
        assert out.tolist() == [2 * count] * 3


def test_a_graph_keeps_no_tensor_alive():
    x, graph = torch.zeros(3, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        x + 1
    del x
    with pytest.raises(SystemError, match="freed memory"):
        graph.replay()


def test_a_graph_may_overwrite_the_results_of_a_later_one_in_its_pool():
    x, first, second = torch.ones(3, device="cuda"), torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(first):
        x + 1
    with torch.cuda.graph(second, first.pool()):
        out = x + 2
    second.replay()
    assert out.tolist() == [3, 3, 3]
    first.replay()
    assert out.isnan().all()


def test_a_graph_reserves_its_temporaries():
    x, graph = torch.ones(1024, device="cuda"), torch.cuda.CUDAGraph()
    before = torch.cuda.memory_reserved()
    with torch.cuda.graph(graph):
        x.neg().neg().neg()
    assert torch.cuda.memory_reserved() == before + 2 * 4096
    del graph
    assert torch.cuda.memory_reserved() == before


@pytest.mark.parametrize("wait", [torch.Tensor.item, torch.Tensor.nonzero, torch.Tensor.cpu])
def test_a_wait_spoils_a_capture(wait):
    x = torch.ones(1, device="cuda")
    with (
        pytest.raises(RuntimeError, match="previous error"),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
        pytest.raises(RuntimeError, match="not permitted"),
    ):
        wait(x)


def test_a_module_is_copied_on_its_device():
    linear = torch.nn.Linear(2, 2, device="cuda:1")
    other = copy.deepcopy(linear).weight
    assert torch.equal(other, linear.weight) and other.data_ptr() != linear.weight.data_ptr()


def _attention(x):
    with tk.backend("native"):
        return tk.functional.attention(x, x, x, is_causal=True)


@pytest.mark.slow
@pytest.mark.card(kernels="interpreter")
def test_a_graph_holds_interpreted_kernels():
    x, graph = torch.zeros(1, 2, 20, 16, device="cuda:1"), torch.cuda.CUDAGraph()
    with journal.recording() as entries, torch.cuda.graph(graph, stream=torch.cuda.Stream(1)):
        out = _attention(x)
    x.normal_()
    graph.replay()
    assert entries.names("op") == ["card::interpret"]
    torch.testing.assert_close(out, tk.reference.attention(x, x, x, is_causal=True))


@pytest.mark.slow
@pytest.mark.card(kernels="launcher")
def test_tritons_own_launcher_reaches_the_driver():
    x = torch.randn(1, 2, 20, 16, device="cuda").half()
    with journal.recording() as entries:
        assert _attention(x).isfinite().all()
        with kernels.launches_only():
            out = _attention(x)
    assert len(entries.names("triton")) == 2 and out.isnan().all()
