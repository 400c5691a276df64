"""One test for each private API that we lean on, to fail when it moves or changes meaning."""

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

from transformer_kernels.backends import torch_private
from transformer_kernels.swap.huggingface import private

from .support.models import batch, tiny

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


def test_members():
    layer = nn.Linear(1, 1)
    chain = nn.Sequential(layer, layer)
    assert torch_private.child_names(chain) == ("0", "1")
    assert torch_private.member(chain, "1") is layer
    assert torch_private.member(layer, "weight") is layer.weight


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
