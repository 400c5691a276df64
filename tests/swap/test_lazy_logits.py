"""Under `fused_loss`, a user's code may do anything with the logits, and gets what stock gives."""

import contextlib
import copy
import pickle
import types

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.utils.checkpoint import checkpoint

import transformer_kernels as tk

from ..support.models import Kernels, assert_same, batch, labelled, pair, tiny

IDS = torch.randint(50, (3, 11), generator=torch.Generator().manual_seed(0))


class Own(transformers.LlamaForCausalLM):
    def forward(self, input_ids, labels, loss):
        return loss(self.lm_head(self.model(input_ids, use_cache=False)[0]), labels)


class Squares(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.square().mean()

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return grad * 2 * x / x.numel()


def plain(logits, labels):
    return F.cross_entropy(logits.reshape(-1, logits.size(-1)), labels.flatten())


def ahead(logits, labels):
    assert isinstance(logits, torch.Tensor) and torch.is_tensor(logits) and logits.requires_grad
    return plain((2 * (logits / 3).tanh())[:, :-3].contiguous().float(), labels[:, 3:])


def edits_a_view(logits, labels):
    logits[:, :-1].mul_(3)
    return plain(logits, labels)


def edits_the_base(logits, labels):
    view, double = logits.view(-1, 50), logits * 2
    logits[..., 0] = -5
    return plain(view, labels) + plain(double, labels)


def edits_and_applies_a_function(logits, labels):
    scaled = logits * 2
    scaled.div_(7)
    return Squares.apply(scaled)


def measures_without_gradients(logits, labels):
    with torch.no_grad():
        accuracy = (logits[:, 1:].argmax(-1) == labels[:, 1:]).float().mean()
    return plain(logits, labels) + accuracy


def retains_their_gradient(logits, labels):
    (grad,) = torch.autograd.grad(plain(logits.clone(), labels), logits, create_graph=True)
    return 1e3 * grad.square().sum()


def edits_its_prior(logits, labels):
    prior = torch.linspace(-3, 3, 50)
    adjusted = logits + prior
    prior.neg_()
    return plain(adjusted, labels)


def edits_a_reshaped_slice(logits, labels):
    logits[:, :-1].reshape(3, 10, 50)[..., 0] = 3
    return plain(logits, labels)


def edits_a_reshaped_product(logits, labels):
    double = logits[:, :-1] * 2
    double.reshape(-1, 50)[..., 0] = 3
    return plain(double, labels[:, 1:])


def assigns_them_as_data(logits, labels):
    other = torch.empty(0)
    other.data = logits
    return plain(logits, labels) + other.mean()


def capped(x):
    return 3 * torch.tanh(x / 3)


def z_loss(x):
    return x.logsumexp(-1).square().mean()


FUSED = [plain, ahead, edits_its_prior]
COMPUTED = {
    "view": edits_a_view,
    "base": edits_the_base,
    "function": lambda x, _: Squares.apply(x[:, 1:] * 2),
    "edit and function": edits_and_applies_a_function,
    "no_grad": measures_without_gradients,
    "gradient": retains_their_gradient,
    "checkpoint": lambda *given: checkpoint(plain, *given, use_reentrant=False),
    "reentrant": lambda *given: checkpoint(plain, *given, use_reentrant=True),
    "after the loss": lambda x, labels: plain(x, labels) + x.logsumexp(-1).mean(),
    "in a list": lambda x, _: torch.cat([x * 2, x]).sin().mean(),
    "pickled": lambda x, labels: pickle.loads(pickle.dumps(x)).mean().detach() + plain(x, labels),
    "as data": lambda x, labels: torch.as_tensor(x, dtype=torch.float64).sin().mean().float(),
    "reshaped slice": edits_a_reshaped_slice,
    "reshaped product": edits_a_reshaped_product,
    "script": lambda x, labels: plain(x, labels) + torch.jit.script(z_loss)(x[:, 1:]),
    "vmap": lambda x, labels: torch.vmap(F.cross_entropy)(x, labels).mean(),
    "torch.func": lambda x, labels: torch.func.grad(z_loss)(x).square().sum() * 1e3,
    "old constructor": lambda x, labels: plain(torch.Tensor(x), labels),
    "assigned": assigns_them_as_data,
    "class weights": lambda x, y: F.cross_entropy(x.view(-1, 50), y.view(-1), torch.arange(50.0)),
}


def own_pair():
    stock = Own(tiny("LlamaForCausalLM", tie_word_embeddings=True).config).train()
    return stock, tk.accelerate(copy.deepcopy(stock), fused_loss=True)


def gradients(model, loss):
    value = model(IDS, IDS, loss)
    value.backward()
    return [value, *(x.grad for x in model.parameters())]


@pytest.mark.parametrize(
    "loss", [*FUSED, *COMPUTED.values()], ids=[*(x.__name__ for x in FUSED), *COMPUTED]
)
def test_any_use_of_the_logits_gives_stocks_loss_and_gradients(loss):
    (stock, fast), fused = own_pair(), loss in FUSED
    warns = contextlib.nullcontext() if fused else pytest.warns(UserWarning, match="had no effect")
    with warns, tk.backend("native"), Kernels() as kernels:
        ours = gradients(fast, loss)
    assert_same(ours, gradients(stock, loss), atol=1e-4)
    assert ("fused loss" in tk.explain(fast).entries[0].swapped) == fused
    assert kernels.calls["linear_cross_entropy_forward"] or not fused


@pytest.mark.filterwarnings("ignore:fused_loss had no effect")
@pytest.mark.parametrize("name", ["script", "vmap", "torch.func", "old constructor", "assigned"])
def test_a_use_that_asks_no_class_is_seen_with_no_other_mode_at_work(name):
    stock, fast = own_pair()
    assert_same(gradients(fast, COMPUTED[name]), gradients(stock, COMPUTED[name]), atol=1e-4)


def test_a_script_stays_right_once_it_has_fused_its_kernels():
    (stock, fast), script = own_pair(), torch.jit.script(capped)
    loss = lambda logits, labels: plain(script(logits), labels)  # noqa: E731
    with pytest.warns(UserWarning, match="TorchScript"):
        ours = [fast(IDS, IDS, loss) for _ in range(5)]
        ours += [fast.train(mode)(IDS, IDS, loss) for mode in (False, True, True)]
    assert_same(ours, [stock(IDS, IDS, loss)] * 8, atol=1e-4)


def test_only_the_whole_logits_are_left_out_of_the_results():
    class Results(dict):
        def __init__(self, logits, labels):
            super().__init__(loss=plain(logits, labels), logits=logits)

    stock, fast = own_pair()
    assert list(fast(IDS, IDS, Results)) == ["loss"]
    with_last = lambda logits, labels: (plain(logits, labels), logits[:, -1])  # noqa: E731
    with pytest.warns(UserWarning, match="its logits are kept"):
        assert_same(fast(IDS, IDS, with_last), stock(IDS, IDS, with_last), atol=1e-4)


def test_checkpointed_layers_after_the_head_keep_their_plans():
    def twice(model):
        model.gradient_checkpointing_enable({"use_reentrant": False})
        again = lambda: model.model(IDS.flip(1), use_cache=False)[0].sin().mean()  # noqa: E731
        return gradients(model, lambda logits, labels: again() + plain(logits, labels))

    stock, fast = own_pair()
    assert_same(twice(fast), twice(stock), atol=1e-4)
    assert "has no plan" not in str(tk.explain(fast)) and "is off" not in str(tk.explain(fast))


def test_the_warning_names_the_line_that_needed_them():
    with pytest.warns(UserWarning, match=r"go through mul \(.*test_lazy_logits.py:\d+\)"):
        gradients(own_pair()[1], edits_a_view)


def test_logits_that_escape_are_computed_before_the_weights_change():
    def keeps(logits, labels):
        kept.append(types.SimpleNamespace(logits=logits[:, 1:]))
        return plain(logits, labels)

    (stock, fast), kept = own_pair(), []
    gradients(stock, keeps)
    with pytest.warns(UserWarning, match="its logits are kept"):
        gradients(fast, keeps)
    fast.lm_head.weight.data.zero_()
    assert type(kept[1].logits) is torch.Tensor
    assert_same(kept[1].logits, kept[0].logits)


def test_a_forward_on_the_instance_that_goes_around_the_head_warns():
    model = pair("LlamaForCausalLM", options={"fused_loss": True})[1].train()
    inputs, ours = labelled("Llama", batch()), model.forward
    model.forward = lambda **given: ours(**given)
    assert model(**inputs).logits is None
    model.forward = lambda labels, **given: model.model(**given)
    with pytest.warns(UserWarning, match="had no effect.*its forward was replaced"):
        model(**inputs)
    assert "fused loss is off: its forward was replaced" in str(tk.explain(model))
