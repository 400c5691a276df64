"""A child that a plan calls keeps the decoding loop, and meets what it would in stock."""

import copy
import itertools
from unittest import mock

import peft
import pytest
import torch
from torch.overrides import _get_current_function_mode_stack
from transformers import DynamicCache
from transformers.models.llama.modeling_llama import LlamaAttention

import transformer_kernels as tk
from transformer_kernels.engine.redirect import Redirect
from transformer_kernels.engine.runtime import tapes
from transformer_kernels.huggingface.decoding.stepper import Stepper

from ..support.models import Kernels, assert_same
from .test_decoding_check import lost_residual, pair_with_head
from .test_decoding_loop import (
    CHANGES,
    EVERYTHING,
    GRAPHS,
    SAMPLING,
    TWELVE,
    assert_same_cache,
    cache_of,
    check_tokens,
    generated,
    refusal,
    spying_on,
)
from .test_families import family_pair
from .test_generation import prompts_for


def subclassed(module, after=lambda module, x, out: out):
    """It keeps its inputs and its results, and copies of them as they were."""

    class Own(type(module)):
        def forward(self, x):
            self.calls += 1
            out = after(self, x, super().forward(x))
            self.kept += [x, out]
            self.copies += [x.clone(), out.clone()]
            return out

    module.__class__, module.calls, module.kept, module.copies = Own, 0, [], []


def pair_with(path, device="cpu", name="Llama", options=None, **how):
    stock = family_pair(name, device)[0]
    subclassed(stock.get_submodule(path), **how)
    return stock, tk.accelerate(copy.deepcopy(stock), **options or {})


def check_all(stock, fast, path, reason=None):
    inputs = prompts_for(stock)
    ours, expected = (generated(x, inputs, **TWELVE, **EVERYTHING) for x in (fast, stock))
    assert_same(ours.logits, expected.logits, atol=1e-4)
    assert_same_cache(cache_of(ours), cache_of(expected))
    child, other = fast.get_submodule(path), stock.get_submodule(path)
    assert_same(child.copies, other.copies, atol=1e-4)
    assert_same(child.kept, other.kept, atol=1e-4)
    assert refusal(fast) is None if reason is None else reason in refusal(fast), refusal(fast)


MLP = "model.layers.0.mlp"
CHILDREN = [
    MLP,
    f"{MLP}.act_fn",
    "model.layers.1.input_layernorm",
    "model.layers.1.self_attn.k_proj",
]


@pytest.mark.parametrize(
    ("name", "path"),
    [
        *(("Llama", path) for path in CHILDREN),
        ("GPT-2", "transformer.h.0.mlp"),
        ("BART", "model.decoder.layers.0.final_layer_norm"),
        ("T5", "decoder.block.0.layer.2.DenseReluDense"),
    ],
)
def test_a_child_is_called_once_for_each_token_on_tensors_of_its_own(device, name, path):
    stock, fast = pair_with(path, device, name)
    for _ in range(2):  # with the check, and after it
        check_all(stock, fast, path)


class Quantised(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.out_features, self.step = layer.out_features, layer.weight.abs().max().item() / 127
        self.weight = torch.nn.Parameter((layer.weight / self.step).to(torch.int8), False)

    def forward(self, x):
        return x @ self.weight.T.to(x.dtype) * self.step


def test_quantised_projections_keep_the_loop(device):
    stock = family_pair("Llama", device)[0]
    for layer in stock.model.layers:
        for part, name in ((layer.self_attn, "q_proj"), (layer.mlp, "down_proj")):
            setattr(part, name, Quantised(getattr(part, name)).eval())
    fast = tk.accelerate(copy.deepcopy(stock))
    for _ in range(2):
        check_tokens(stock, fast, prompts_for(stock), **TWELVE, **SAMPLING)


def test_the_rest_of_the_layer_stays_on_the_tapes():
    stock, fast = pair_with(MLP)
    with (
        tk.backend("native"),
        mock.patch.object(tapes, "_replay", side_effect=tapes._replay) as replay,
        Kernels() as kernels,
    ):
        check_tokens(stock, fast, prompts_for(stock), **TWELVE)
    assert replay.call_count >= 2 * 10 and kernels.calls["decode_linear"]


def test_what_a_child_writes_to_its_input_reaches_the_layer(device):
    path = "model.layers.1.post_attention_layernorm"
    stock, fast = pair_with(path, device, after=lambda module, x, out: out + x.mul_(0.5))
    for _ in range(2):
        check_all(stock, fast, path)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_hooked_child_meets_its_real_batch_and_modes(mode):
    def hook(module, args, out):
        modes = [x for x in _get_current_function_mode_stack() if type(x) is not Redirect]
        with torch.enable_grad():
            has_gradient = (module.up_proj.weight * 2).requires_grad
        seen.append(
            (args[0].clone(), (modes, torch.is_grad_enabled(), out.is_inference(), has_gradient))
        )

    stock, records = family_pair("Llama", "cpu")[0], []
    stock.get_submodule(MLP).register_forward_hook(hook)
    fast, inputs = tk.accelerate(copy.deepcopy(stock)), prompts_for(stock, 20, 4)
    for model in (stock, fast):
        records.append(seen := [])
        with mode():
            generated(model, inputs, eos_token_id=[2, 5, 8, 11], max_new_tokens=12, **SAMPLING)
    (expected, expected_modes), (ours, modes) = (zip(*x, strict=True) for x in records)
    assert_same(ours, expected, atol=1e-4)
    assert modes == expected_modes and refusal(fast) is None


@pytest.mark.parametrize("call", [2, 7], ids=["in the check", "after it"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_child_may_change_the_model(device, change, call):
    def after(module, x, out):
        if module.calls == call:
            CHANGES[change](stock if module is stock.get_submodule(MLP) else fast)
        return out

    stock, fast = pair_with(MLP, device, after=after)
    check_all(stock, fast, MLP, "was changed")


@pytest.mark.parametrize(
    ("calls", "reason"), [([2], None), ([7], None), ([3, 5, 7], "returned another shape")]
)
def test_a_child_may_return_another_shape(device, calls, reason):
    path = "model.layers.1.mlp"
    after = lambda module, x, out: out[..., :1] if module.calls in calls else out  # noqa: E731
    stock, fast = pair_with(path, device, after=after)
    for model in (stock, fast):
        subclassed(model.get_submodule(MLP))
    check_all(stock, fast, path, reason)
    assert fast.get_submodule(MLP).calls == 12


def test_a_child_may_call_an_accelerated_model(device):
    inner_stock, inner = pair_with(MLP, device)
    ids = prompts_for(inner, 1)

    def after(module, x, out):
        model = inner_stock if module is stock.get_submodule(MLP) else inner
        return out + model.generate(**ids, min_new_tokens=4, max_new_tokens=4).float().mean() / 50

    stock, fast = pair_with(MLP, device, after=after)
    check_all(stock, fast, MLP)
    assert inner.get_submodule(MLP).calls == 4 * 12


def test_a_wrong_step_gives_a_child_nothing_wrong():
    stock, fast = pair_with(MLP)
    with tk.backend("native"), lost_residual():
        check_all(stock, fast, MLP, "gave another result")


def test_a_trace_that_is_refused_later_has_called_no_child():
    stock = pair_with_head("x = x * float(x.abs().max() >= 0)")[0]
    subclassed(stock.get_submodule(MLP))
    check_all(stock, tk.accelerate(copy.deepcopy(stock)), MLP, "reads a tensor's value")


@pytest.mark.gpu
def test_no_graph_is_captured_over_a_child(device):
    stock, fast = pair_with(MLP, device=device, options=GRAPHS)
    with spying_on(Stepper, "_capture") as capture:
        check_all(stock, fast, MLP)
    assert not capture.called
    assert "a step has no graph, since its plan calls mlp" in str(tk.explain(fast))


def test_a_child_that_is_given_the_cache_keeps_transformers_steps(device):
    class Own(LlamaAttention):
        def forward(self, *args, **kwargs):
            calls()
            return super().forward(*args, **kwargs)

    stock, calls = family_pair("Llama", device)[0], mock.Mock()
    stock.model.layers[1].self_attn.__class__ = Own
    check_tokens(
        stock, tk.accelerate(copy.deepcopy(stock)), prompts_for(stock), "self_attn", **TWELVE
    )
    assert calls.call_count == 2 * 12


@pytest.mark.parametrize("call", [2, 7], ids=["in the check", "after it"])
def test_a_child_may_change_the_rest_of_its_own_layer(device, call):
    path = "model.layers.0.post_attention_layernorm"

    def after(module, x, out):
        if module.calls == call:
            model = stock if module is stock.get_submodule(path) else fast
            model.get_submodule(MLP).act_fn = torch.nn.Tanh()
        return out

    stock, fast = pair_with(path, device, after=after)
    check_all(stock, fast, path, "")


def test_a_child_sees_a_cache_that_the_caller_gave_as_it_grows(device):
    seen = []
    for model in family_pair("Llama", device):
        cache, lengths = DynamicCache(), []
        note = lambda *_, cache=cache, to=lengths: to.append(cache.get_seq_length())  # noqa: E731
        model.get_submodule(MLP).register_forward_hook(note)
        generated(model, prompts_for(model), past_key_values=cache, **TWELVE)
        seen.append(lengths)
    assert seen[0] == seen[1] and len({*seen[0]}) == 12


def scale_adapters(model):
    for part in model.modules():
        if isinstance(part, peft.tuners.lora.LoraLayer):
            part.scale_layer(0.3)


def give_other_memory(model):
    for weight in model.parameters():
        weight.data = weight.data * 0.7


def replace_every_norm(model):
    for name, part in model.named_modules():
        if name.endswith("input_layernorm"):
            part.weight = torch.nn.Parameter(part.weight * 2)
            part.forward = lambda x, own=part.forward: own(x) + 0.1


def hook_every_norm(model):
    for name, part in model.named_modules():
        if name.endswith("input_layernorm"):
            part.register_forward_hook(lambda module, args, out: out * 0.5)


@pytest.mark.parametrize("call", [1, 7], ids=["in the prompt", "in a step"])
@pytest.mark.parametrize(
    "change",
    [
        scale_adapters,
        give_other_memory,
        replace_every_norm,
        hook_every_norm,
        lambda model: model.base_model.disable_adapter_layers(),
        lambda model: model.merge_and_unload(),
    ],
    ids=["scale", "memory", "replace", "hooks", "disable", "merge"],
)
def test_what_a_child_changes_before_itself_applies_only_from_the_next_call(change, call):
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    stock = peft.get_peft_model(family_pair("Llama", "cpu")[0], config).eval()
    inputs, logits = prompts_for(stock), []
    for model in (tk.accelerate(copy.deepcopy(stock)), stock):
        calls = itertools.count(1)

        def hook(*_, model=model, calls=calls):
            if next(calls) == call:
                change(model)

        model.base_model.model.model.layers[1].post_attention_layernorm.register_forward_hook(hook)
        logits.append(generated(model, inputs, **TWELVE, **EVERYTHING).logits)
    assert_same(*logits, atol=1e-4)


def test_a_later_child_may_write_to_the_input_that_an_earlier_one_kept():
    stock, logits = family_pair("Llama", "cpu")[0], []
    inputs = prompts_for(stock)
    for model in (fast := tk.accelerate(copy.deepcopy(stock)), stock):
        layer, kept = model.model.layers[1], []

        def halve(*_, kept=kept):
            kept.pop().mul_(0.5)

        layer.post_attention_layernorm.register_forward_pre_hook(lambda _, x, k=kept: k.extend(x))
        layer.mlp.act_fn.register_forward_hook(halve)
        logits.append(generated(model, inputs, **TWELVE, **EVERYTHING).logits)
    assert_same(*logits, atol=1e-4)
    assert refusal(fast) is None
