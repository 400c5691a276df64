"""One test for each private API that we lean on, to fail when it moves or changes meaning."""

import contextvars
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from torch import nn
from torch.autograd import forward_ad
from transformers.models.openai import modeling_openai
from triton.runtime import _allocation, driver

from transformer_kernels.backends import torch_private
from transformer_kernels.backends.triton import private as triton_private
from transformer_kernels.swap.huggingface import private

from .support.models import batch, tiny
from .support.offline import CALLS, compiling_for

module_api = nn.modules.module


@pytest.mark.parametrize(
    "register",
    [
        nn.Module.register_forward_hook,
        nn.Module.register_forward_pre_hook,
        nn.Module.register_full_backward_hook,
        nn.Module.register_full_backward_pre_hook,
        lambda _, hook: module_api.register_module_forward_hook(hook),
        lambda _, hook: module_api.register_module_forward_pre_hook(hook),
        lambda _, hook: module_api.register_module_full_backward_hook(hook),
        lambda _, hook: module_api.register_module_full_backward_pre_hook(hook),
    ],
)
def test_every_kind_of_hook_is_seen(register):
    module = nn.Identity()
    with register(module, print):
        assert torch_private.has_hooks(module)
    assert not torch_private.has_hooks(module)


def test_a_compiled_module_is_seen():
    module = nn.Identity()
    assert not torch_private.is_compiled(module)
    module.compile(backend="eager")
    assert torch_private.is_compiled(module)


def test_members():
    layer = nn.Linear(1, 1)
    chain = nn.Sequential(layer, layer)
    assert torch_private.child_names(chain) == ("0", "1")
    assert dict(torch_private.named_children(chain)) == {"0": layer, "1": layer}
    assert torch_private.child(chain, "1") is layer
    weight, bias = torch_private.weight_and_bias(layer)
    assert weight is layer.weight and bias is layer.bias


def test_tables_of_hooks_are_bookkeeping_and_children_are_not():
    tables = {name for name, x in vars(nn.Identity()).items() if isinstance(x, dict)}
    others = {name for name in tables if not torch_private.is_bookkeeping(name)}
    assert others == {"_parameters", "_buffers", "_modules"}


def test_an_ops_entry_below_autograd():
    entry, tensors = torch_private.entry_of(torch.ops.transformer_kernels.linear_forward.default)
    x = torch.ones(2, 2, requires_grad=True)
    with torch_private.BelowAutograd():
        assert not entry(x, x, None).requires_grad
    assert tensors == 3 and entry(x, x, None).requires_grad


def test_writes_are_counted_in_inference_mode_too():
    x = torch.ones(1)
    with torch.inference_mode():
        x.add_(1)
    assert torch_private.version_of(x) == 1


def test_every_move_passes_through_one_method():
    moves = []
    spy = type("Spy", (nn.Module,), {torch_private.CONVERTS_TENSORS: lambda *args: moves.append(1)})
    for move in (nn.Module.cpu, nn.Module.half, lambda module: module.to("meta")):
        move(spy())
    assert len(moves) == 3


def test_transforms_are_seen():
    assert not torch_private.under_transform()
    assert torch.vmap(lambda x: x * torch_private.under_transform())(torch.ones(1)) == 1
    with forward_ad.dual_level():
        assert torch_private.under_transform()


def test_a_marked_function_runs_for_real_while_compiling():
    @torch_private.constant_when_compiling
    def untraceable():
        return len(torch.ones(3).nonzero())

    assert (
        torch.compile(lambda x: x * untraceable(), fullgraph=True, backend="eager")(torch.ones(1))
        == 3
    )


def test_tritons_allocator_is_ours_for_our_launches_alone():
    def as_a_user():
        triton.set_allocator(print)
        with compiling_for(90):
            scratch = triton_private.with_scratch(lambda: _allocation._allocator.get()(256, 128, 0))
        assert scratch.nbytes == 256 and _allocation._allocator.get() is print

    contextvars.Context().run(as_a_user)


def test_tritons_own_driver_names_its_torch_device():
    from triton.backends.nvidia.driver import CudaDriver

    stand_in = mock.Mock(get_current_device=lambda: 3)
    assert CudaDriver.get_active_torch_device(stand_in) == torch.device("cuda", 3)


@triton.jit
def _fill(out, value, COLS: tl.constexpr):
    tl.store(out + tl.arange(0, COLS), value)


def test_a_compiled_triton_kernel_starts_as_a_launch_does_on_the_current_stream():
    args, keywords = (torch.zeros(32),), {"COLS": 32, "num_warps": 1, "value": 0.5}
    with compiling_for(90, replays=True):
        start = triton_private.starter(_fill[(3,)](*args, **keywords), 3)
        with mock.patch.object(driver.active, "get_current_stream", lambda device: 7):
            start(*triton_private.in_order(_fill, args, keywords))
    (_, launched), (_, started) = list(CALLS)[-2:]
    assert started[:4] == (3, 1, 1, 7)
    # All but the launch's metadata, which is made anew.
    assert started[4:6] + started[7:] == launched[4:6] + launched[7:]


def test_captured_outputs_and_their_hooks():
    model, seen = tiny("BertModel"), []
    model.encoder.register_forward_hook(lambda *_: seen.append(set(private.captured_outputs())))
    model(**batch(), output_hidden_states=True)
    model(**batch())
    assert seen == [{"hidden_states"}, set()]
    layer = model.encoder.layer[0]
    assert torch_private.has_hooks(layer) and not private.has_foreign_hooks(layer)
    assert private.has_foreign_hooks(model.encoder)


def test_attention_setting():
    model = tiny("BertModel")
    private.set_implementation(model.config, "eager")
    assert private.implementation(model.config) == "eager"
    assert model(**batch(), output_attentions=True).attentions


def test_gpts_attention_method():
    assert callable(getattr(modeling_openai.Attention, private.GPT_ATTENTION))


def test_an_assertion_on_the_device():
    torch_private.assert_on_device(torch.tensor(True), "holds")
    with pytest.raises(RuntimeError, match="fails"):
        torch_private.assert_on_device(torch.tensor(False), "fails")


def test_which_ops_cudas_autocast_handles():
    handles = torch_private.cuda_autocast_handles
    assert handles("aten::layer_norm") and not handles("aten::relu")


@pytest.mark.skipif(torch.version.cuda is None, reason="only a CUDA build of torch has them")
def test_the_allocators_ends_of_a_capture():
    with (
        mock.patch.object(torch._C, "_cuda_endAllocateToPool") as end,
        mock.patch.object(torch._C, "_cuda_releasePool") as release,
    ):
        torch_private.leave_graph_pool(0, (1, 2))
    assert end.call_args == release.call_args == mock.call(0, (1, 2))
