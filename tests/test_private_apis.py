"""One test for each private API that we lean on, to fail when it moves or changes meaning."""

import contextvars
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from transformers import DynamicCache, masking_utils
from triton.runtime import _allocation, driver

from transformer_kernels.backends import torch_private
from transformer_kernels.backends.triton import private as triton_private
from transformer_kernels.engine.collectors import collectors_inside
from transformer_kernels.engine.plain import why_not_plain
from transformer_kernels.huggingface import private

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
        assert torch_private.has_hooks_besides(module, ())
        assert any((*torch_private.GLOBAL_HOOK_TABLES, *torch_private.own_hook_tables(module)))
    assert not torch_private.has_hooks_besides(module, ())


def test_a_compiled_module_is_seen():
    module = nn.Identity()
    assert not torch_private.is_compiled(module)
    module.compile(backend="eager")
    assert torch_private.is_compiled(module)


def test_members():
    layer = nn.Linear(1, 1)
    chain = nn.Sequential(layer, layer)
    assert torch_private.member_tables(chain) == ({"0": layer, "1": layer}, {}, {})
    assert vars(chain)[torch_private.CHILDREN] is torch_private.member_tables(chain)[0]
    assert list(torch_private.member_tables(layer)[1]) == ["weight", "bias"]
    weight, bias = torch_private.weight_and_bias(layer)
    assert weight is layer.weight and bias is layer.bias


def test_all_of_torchs_attributes_but_the_mode_are_bookkeeping():
    names = {*vars(nn.Identity()), torch_private.COMPILED_CALL}
    assert {name for name in names if not torch_private.is_bookkeeping(name)} == {"training"}


def test_a_functions_bare_apply():
    class Twice(torch.autograd.Function):
        forward = backward = staticmethod(lambda ctx, x: x * 2)

    x = torch.ones((), requires_grad=True)
    assert torch.autograd.grad(torch_private.bare_apply(Twice)(x), x) == (2,)


def test_lists_are_copied_across_dtypes_and_layouts():
    sources = [torch.randn(3, 4).T, torch.randn(5)]
    targets = [torch.empty_like(x, dtype=torch.bfloat16) for x in sources]
    torch_private.copy_each(targets, sources)
    assert all(torch.equal(x, y.bfloat16()) for x, y in zip(targets, sources, strict=True))


def test_both_kinds_of_batched_gradient_are_seen():
    x, seen = torch.ones(2, requires_grad=True), []
    out = x * 2
    out.register_hook(lambda grad: seen.append(torch_private.is_batched(grad)))
    torch.autograd.grad(out, x, torch.ones(2), retain_graph=True)
    torch.autograd.grad(out, x, torch.eye(2), retain_graph=True, is_grads_batched=True)
    torch.vmap(lambda grad: torch.autograd.grad(out, x, grad))(torch.eye(2))
    assert seen == [False, True, True]


def test_the_stacks_of_modes():
    mode = torch.overrides.BaseTorchFunctionMode()
    with torch.device("cpu"), mode:
        assert torch_private.function_modes() == [mode]
        assert torch_private.pop_function_mode() is mode
        assert torch_private.function_mode_count() == 1
        torch_private.push_function_mode(mode)
    with torch.device("meta"), torch_private.WithoutFunctionModes():
        assert torch.ones(1).is_cpu
    with FlopCounterMode(display=False) as counter:
        assert torch_private.dispatch_mode_count() == 1
        (mode,) = torch_private.dispatch_modes()
        assert isinstance(mode, torch_private.TorchDispatchMode)
        with torch_private.WithoutDispatchModes():
            torch.ones(2, 2) @ torch.ones(2, 2)
    assert counter.get_total_flops() == 0


def test_the_methods_that_torchs_layers_call():
    called = nn.TransformerDecoderLayer.forward.__code__.co_names
    assert {name for name in called if name.endswith("_block")} == {*torch_private.LAYER_BLOCKS}


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_shows_in_its_first_run_and_the_backward_pass_in_its_second(reentrant):
    seen = []

    def work(x):
        seen.append((torch_private.checkpoint_context(), torch_private.backward_pass()))
        return x.sin()

    checkpoint(work, torch.ones((), requires_grad=True), use_reentrant=reentrant).backward()
    (context, first), (_, second) = seen
    assert context != torch_private.checkpoint_context() and first < 0 <= second


def test_a_decision_is_made_for_real_and_guards_the_compiled_code():
    answers = {0: SimpleNamespace(factor=2)}

    class Scaled(nn.Module):
        def forward(self, x):
            return x * torch_private.decide_when_compiling(decide, self, (1, "key")).factor

    def decide(module, key):
        assert type(module) is Scaled and key == (1, "key") and torch.ones(1).item()
        return answers[0]

    torch.compiler.reset()
    compiled = torch.compile(Scaled(), fullgraph=True, backend="eager")
    assert compiled(torch.ones(1)) == 2
    answers[0] = SimpleNamespace(factor=3)
    assert compiled(torch.ones(1)) == 3


def test_an_ops_entry_below_autograd():
    entry, tensors = torch_private.entry_of(torch.ops.transformer_kernels.linear_forward.default)
    x = torch.ones(2, 2, requires_grad=True)
    with torch_private.BelowAutograd():
        assert not entry(x, x, None, None).requires_grad
    assert tensors == 4 and entry(x, x, None, None).requires_grad


def test_an_op_is_called_past_function_modes():
    class Refusing(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, *_, **__):
            raise AssertionError

    x = torch.ones(2)
    with Refusing():
        result = torch_private.call_past_modes(torch.ops.aten.neg.default, x)
    assert result.tolist() == [-1, -1]


def test_a_replica_shows():
    layer = nn.Linear(2, 2)
    assert torch_private.is_replica(layer._replicate_for_data_parallel())
    assert not torch_private.is_replica(layer)


def test_the_settings_of_cublas():
    assert hasattr(torch._C, "_cuda_getDevice") or torch.version.cuda is None
    matmul = torch.backends.cuda.matmul
    with mock.patch.object(torch._C, "_cuda_getDevice", lambda: 3, create=True):
        found = torch_private.cuda_settings()
    assert found == (3, matmul.fp32_precision, matmul.allow_fp16_accumulation)


def test_an_untracked_view_counts_its_own_writes():
    with torch_private.BelowViewTracking():
        first, second = torch.ones(2, 2).unbind()
    first.add_(1)
    assert (torch_private.version_of(first), torch_private.version_of(second)) == (1, 0)


def test_a_profiler_shows():
    with torch.profiler.profile():
        assert torch_private.is_profiled()
    assert not torch_private.is_profiled()


def test_writes_are_counted_in_inference_mode_too():
    x = torch.ones(1)
    with torch.inference_mode():
        x.add_(1)
    assert torch_private.version_of(x) == 1


def test_what_an_op_writes_to():
    aten, (x, y) = torch.ops.aten, (torch.ones(1), torch.zeros(1))
    assert torch_private.written_by(aten.add.Tensor, (x, y), {}) == []
    assert torch_private.written_by(aten.add.out, (x, x), {"out": y}) == [y]
    assert torch_private.written_by(aten._foreach_add_.List, ([x, y], [y, y]), {}) == [x, y]


def test_a_tensor_whose_address_is_withheld_still_has_views():
    x = torch.ones(4)
    torch_private.withhold_address(x)
    view = x.view(2, 2)[1:]
    for read in (torch.Tensor.data_ptr, torch.utils.dlpack.to_dlpack):
        with pytest.raises(RuntimeError, match=torch_private.NO_ADDRESS):
            read(view)


def test_a_backward_pass_says_whether_it_keeps_the_graph_and_whether_it_is_whole():
    x, seen = torch.ones((), requires_grad=True), []
    out, asked = x * 2, (torch_private.backward_keeps_graph, torch_private.backward_is_whole)
    out.register_hook(lambda _: seen.append([ask() for ask in asked]))
    torch.autograd.grad(out, x, retain_graph=True)
    out.backward(inputs=[x], retain_graph=True)
    out.backward()
    assert seen == [[True, False], [True, False], [False, True]]


@pytest.mark.parametrize("hook", ["retain_grad", "register_hook", "node", "before the node"])
def test_every_hook_on_a_gradient_is_seen(hook):
    @torch_private.noting_hooks
    class Twice(torch.autograd.Function):
        forward = backward = staticmethod(lambda ctx, x: x * 2)

    out, seen = Twice.apply(torch.ones((), requires_grad=True)), []
    assert not torch_private.is_gradient_hooked(out)
    {
        "retain_grad": lambda _: out.retain_grad(),
        "register_hook": out.register_hook,
        "node": out.grad_fn.register_hook,
        "before the node": out.grad_fn.register_prehook,
    }[hook](lambda *grads: seen.append(grads))
    assert torch_private.is_gradient_hooked(out)
    out.backward()
    assert seen or out.grad == 1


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
        assert torch_private.under_transform() and torch_private.is_traced()
    seen = []
    torch.jit.trace(lambda x: seen.append(torch_private.is_traced()) or -x, torch.ones(1))
    assert seen[0] and not torch_private.is_traced()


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


def test_collectors_say_what_the_running_call_collects():
    model, seen = tiny("BertModel"), []
    model(**batch(), output_hidden_states=True)
    collector = next(x for x in collectors_inside(model) if x.key == "hidden_states")
    assert why_not_plain(model.encoder.layer[0]) is None
    model.encoder.register_forward_hook(lambda *_: seen.append(set(collector.active.get() or ())))
    model(**batch(), output_hidden_states=True)
    model(**batch())
    assert seen == [{"hidden_states"}, set()]
    model.encoder.register_forward_pre_hook(lambda *_: seen.append(private.is_collecting()))
    model(**batch(), output_hidden_states=True)
    model(**batch())
    assert seen[2::2] == [True, False]


def test_attention_setting():
    config = tiny("BertModel", attention="eager").config
    assert private.implementation(config) == getattr(config, private.IMPLEMENTATION) == "eager"
    assert vars(config)[private.STORED_IMPLEMENTATION] == "eager"


def test_the_conditions_of_a_mask():
    documents = torch.zeros(1, 4)
    window = masking_utils.sliding_window_causal_mask_function(3)
    pattern = masking_utils.and_masks(
        window, masking_utils.packed_sequence_mask_function(documents)
    )
    assert dict(private.conditions_of(pattern)) == {
        "sliding_window_overlay": 3,
        "causal_mask_function": None,
        "packed_sequence_mask_function": documents,
    }
    assert dict(private.conditions_of(lambda *_: True)) == {"unknown": None}


def test_the_parts_of_generate():
    model, inputs = tiny("GPT2LMHeadModel"), batch(padding="left")
    cache = DynamicCache()
    with mock.patch.object(type(model), private.SAMPLE, autospec=True) as sample:
        model.generate(**inputs, past_key_values=cache, max_new_tokens=2)
    (_, ids), kwargs = sample.call_args
    config = kwargs.pop("generation_config")
    for name in ("logits_processor", "stopping_criteria"):
        del kwargs[name]
    kwargs.pop("synced_gpus", None)
    assert private.is_users(cache) and not private.is_users(DynamicCache())
    assert private.pad_token(config) == 1
    outputs = private.prefill(model, ids, config, kwargs)
    assert outputs.logits.shape[1] == 1 and cache.get_seq_length() == 21
    kwargs = private.next_kwargs(model, {}, private.next_kwargs(model, outputs, kwargs))
    assert kwargs["attention_mask"].shape == kwargs["position_ids"].shape == (4, 23)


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


def test_a_backend_sees_its_frame_its_fakes_and_its_guard():
    from transformer_kernels.backends import compiler_private
    from transformer_kernels.engine.dynamo.graph import value_of

    def backend(module, inputs):
        compiler_private.guard_compiled_code(lambda: state.holds, "the test says so")
        fake = value_of(list(module.graph.nodes)[-2])
        size, memory = fake.shape[0], compiler_private.storage_id
        with compiler_private.on_fakes([fake]):
            assert memory(fake[1:]) == memory(fake) != memory(fake + 1)
        assert compiler_private.is_plain_fake(fake) and compiler_private.hint_of(size) == 3
        assert not isinstance(compiler_private.expression_of(size), int)
        frames.append(compiler_private.current_frame())
        return module.forward

    def double(layer, x):
        return layer(x) * 2

    torch.compiler.reset()
    state, frames, layer = SimpleNamespace(holds=True), [], nn.Tanh()
    compiled = torch.compile(double, backend=backend, dynamic=True)
    for _ in range(2):
        compiled(layer, torch.ones(3))
    ((code, compilation, modules),) = frames
    assert code is double.__code__ and compilation is not None and modules == [layer]
    state.holds = False
    with torch.compiler.set_stance("fail_on_recompile"), pytest.raises(RuntimeError):
        compiled(layer, torch.ones(3))
    with compiler_private.compiling():
        assert torch.compiler.is_compiling()
    assert not torch.compiler.is_compiling()
