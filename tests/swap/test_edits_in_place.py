"""What stock lets a caller edit in place, before the backward pass or after it, we allow too."""

import contextlib
import copy
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import transformer_kernels as tk
from transformer_kernels.bench.families import inputs_for
from transformer_kernels.engine.runtime.replay import CALLS_BEFORE_RECORDING
from transformer_kernels.engine.structure import layers_of
from transformer_kernels.functional.mask_copies import kept

from ..support.models import assert_same
from .test_families import family_pair


def gradients_with_edits(loss_of, learned, mask):
    """Each pass hides one more key, as a pointer network does."""
    total, mask = 0, mask.clone()
    for key in (3, 4):
        total = total + loss_of(mask)
        mask[..., key] = -1e9 if mask.is_floating_point() else not mask.flatten()[0]
    return torch.autograd.grad(total, list(learned), materialize_grads=True)


@pytest.mark.parametrize("checkpoints", [False, True], ids=["", "checkpoints"])
@pytest.mark.parametrize("attention", [None, "eager"])
@pytest.mark.parametrize("name", ["Llama", "GPT-2"])
def test_a_padding_mask_is_edited_before_the_backward_pass(name, attention, checkpoints):
    models = family_pair(name, "cpu", attention, attn_pdrop=0.0, resid_pdrop=0.0, embd_pdrop=0.0)
    inputs, found = inputs_for(models[0], 3, 14), []
    ids, mask = inputs["input_ids"], inputs["attention_mask"].bool()
    for model in models:
        if checkpoints:
            model.train().gradient_checkpointing_enable()
        loss_of = lambda mask, model=model: model(ids, attention_mask=mask, labels=ids).loss  # noqa: E731
        found.append(gradients_with_edits(loss_of, model.parameters(), mask))
    assert_same(found[1], found[0], atol=1e-4)


WHOLE_MASKS = {None: torch.ones(2, 1, 20, 20).bool(), "eager": torch.zeros(2, 1, 20, 20)}


@pytest.mark.parametrize("attention", WHOLE_MASKS)
@pytest.mark.parametrize("name", ["Llama", "BERT"])
def test_a_whole_mask_is_edited_and_all_layers_save_one_copy(name, attention):
    models, found = family_pair(name, "cpu", attention, layers=3), []
    ids, mask = torch.randint(4, 50, (2, 20)), WHOLE_MASKS[attention]
    for model in models:
        loss_of = lambda mask, model=model: model(ids, attention_mask=mask).logits.sin().mean()  # noqa: E731
        found.append(gradients_with_edits(loss_of, model.parameters(), mask))
    assert_same(found[1], found[0], atol=1e-4)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x), lambda x: x):
        loss_of(mask)
    assert len({x.data_ptr() for x in saved if x.shape == mask.shape}) == 1


@pytest.mark.parametrize("kind", ["src_mask", "src_key_padding_mask"])
@pytest.mark.parametrize("mask_dtype", [torch.bool, torch.float32], ids=str)
@pytest.mark.parametrize("layer_name", ["layer", "attention"])
def test_a_mask_of_torchs_layers_is_edited(kind, mask_dtype, layer_name):
    """With dropout, stock keeps no mask at all. So small a rate drops nothing."""
    layer = nn.TransformerEncoderLayer(32, 2, 48, 1e-12, batch_first=True)
    stock, x = layer if layer_name == "layer" else layer.self_attn, torch.randn(2, 20, 32)
    mask, found = torch.zeros(20 if kind == "src_mask" else 2, 20, dtype=mask_dtype), []
    for module in (stock, tk.accelerate(copy.deepcopy(stock))):

        def loss_of(mask, module=module):
            if layer_name == "layer":
                return module(x, **{kind: mask}).sin().sum()
            name = "attn_mask" if kind == "src_mask" else "key_padding_mask"
            return module(x, x, x, need_weights=False, **{name: mask})[0].sin().sum()

        found.append(gradients_with_edits(loss_of, module.parameters(), mask))
    assert_same(found[1], found[0], atol=1e-4)


@pytest.mark.parametrize("rows", [1, 20])
@pytest.mark.parametrize("mask_dtype", [torch.bool, torch.float32], ids=str)
def test_a_mask_of_attention_is_edited(rows, mask_dtype):
    """SDPA is unfused in three dimensions, and then keeps no mask of floats either."""
    x = torch.randn(2, 2, 20, 16, requires_grad=True)
    heads, mask = x if mask_dtype == torch.bool else x[0], torch.ones(rows, 20, dtype=mask_dtype)
    found = [
        gradients_with_edits(lambda m, f=f: f(heads, heads, heads, m).sin().sum(), [x], mask)
        for f in (F.scaled_dot_product_attention, tk.functional.attention)
    ]
    assert_same(found[1], found[0], atol=1e-4)


def test_a_copy_follows_an_edit_that_torch_cannot_see():
    mask = torch.ones(1, 6, dtype=torch.bool).expand(5, 6)
    first = kept(mask)
    assert first.untyped_storage().nbytes() == 6 and kept(mask).data_ptr() == first.data_ptr()
    mask.numpy()[0, 0] = False
    assert first.all() and torch.equal(kept(mask), mask)


def assert_each_may_be_edited(grads):
    """While the others are saved in a graph, as in learning a learning rate."""
    rate = torch.ones((), requires_grad=True)
    sum((grad.mul_(0.01) * rate).square().sum() for grad in grads).backward()


@pytest.mark.parametrize("name", ["BERT", "Qwen3", "GPT-2", "Phi-3"])
@pytest.mark.parametrize("frozen", [False, True], ids=["one node", "partly frozen"])
def test_a_models_gradients_are_edited_one_by_one(name, frozen):
    fast = family_pair(name, "cpu")[1]
    for key, x in fast.named_parameters():
        x.requires_grad_(not (frozen and x.dim() == 2 and "embed" not in key))
    learned = [x for x in fast.parameters() if x.requires_grad]
    loss = fast(**inputs_for(fast, 2, 9)).loss
    assert_each_may_be_edited(torch.autograd.grad(loss, learned, materialize_grads=True))


def test_an_ops_gradients_are_edited_one_by_one():
    x, key = (torch.randn(2, 2, 9, 16, requires_grad=True) for _ in range(2))
    first, second = (torch.randn(16, requires_grad=True) for _ in range(2))
    weight, table, ops = torch.randn(16, 16), torch.randn(9, 16), tk.functional
    with tk.backend("native"):
        turned = ops.rotary(x, table, table, key=key, query_weight=first, key_weight=second)
        results = [
            ops.layer_norm(x, (16,), first, second),
            ops.feed_forward(x, weight, first, weight, None, w_gate=weight, b_gate=second),
            sum(turned),
        ]
    for out in results:
        grads = torch.autograd.grad(out.sin().sum(), (x, key, first, second), allow_unused=True)
        assert_each_may_be_edited(grad for grad in grads if grad is not None)


def loss_and_input(model, autocast=False):
    """The input is that of the second layer."""
    layer, given = [*layers_of(model).values()][1], []
    hook = layer.register_forward_pre_hook(lambda _, args: given.append(args[0]))
    with hook, torch.autocast("cpu", enabled=autocast):
        return model(torch.arange(4, 22).view(2, 9)).logits.float().sin().mean(), given.pop()


@torch.no_grad()
def edit(model, ending):
    for key, x in model.named_parameters():
        if key.endswith(ending):
            x.mul_(-3)


@pytest.mark.parametrize(
    ("name", "ending"), [("BERT", ("query.bias", "output.dense.bias")), ("GPT-2", "c_fc.bias")]
)
def test_a_projections_bias_is_edited_before_the_backward_pass(name, ending):
    found = []
    for model in family_pair(name, "cpu"):
        loss, _ = loss_and_input(model)
        edit(model, ending)
        found.append(torch.autograd.grad(loss, [*model.parameters()], materialize_grads=True))
    assert_same(found[1], found[0])


def test_under_autocast_a_layers_input_is_edited_before_the_backward_pass():
    fast, found = family_pair("BERT", "cpu")[1], []
    for edits in (False, True):
        loss, x = loss_and_input(fast, autocast=True)
        if edits:
            x.detach().mul_(-3)
        found.append(torch.autograd.grad(loss, [*fast.parameters()], materialize_grads=True))
    assert_same(found[1], found[0], rtol=0, atol=0)


@pytest.mark.parametrize("calls", [1, CALLS_BEFORE_RECORDING + 2], ids=["generated", "replayed"])
def test_an_edit_of_a_weight_that_a_gradient_depends_on_raises(calls):
    """GPT-2's products save only a view of their weights."""
    fast = family_pair("GPT-2", "cpu")[1]
    loss = [loss_and_input(fast)[0] for _ in range(calls)][-1]
    edit(fast, "c_fc.weight")
    with pytest.raises(RuntimeError, match=r"modified (by an )?inplace"):
        loss.backward()


def test_a_second_derivative_does_not_run_a_layer_again_on_an_edited_bias():
    fast = family_pair("BERT", "cpu")[1]
    loss, x = loss_and_input(fast)
    edit(fast, "query.bias")
    with pytest.raises(RuntimeError, match="has to run the layer again"):
        torch.autograd.grad(loss, x, create_graph=True)


@pytest.mark.parametrize("offloads", [False, True], ids=["after the backward pass", "offloaded"])
def test_an_input_that_may_be_edited_is_freed_as_a_saved_one_is(offloads):
    fast = family_pair("BERT", "cpu")[1]
    copying = torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().clone(), lambda x: x)
    with copying if offloads else contextlib.nullcontext():
        loss, x = loss_and_input(fast, autocast=True)
    x = weakref.ref(x.untyped_storage())
    if not offloads:
        loss.backward()
    assert x() is None
