"""Under `fused_loss`, a user's code may do anything with the logits, and gets what stock gives."""

import contextlib
import copy
import ctypes
import pickle
import types
import weakref
from unittest import mock

import numpy
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.utils.checkpoint import checkpoint

import transformer_kernels as tk
from transformer_kernels.engine.redirect import OwnDispatchMode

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


def hooks_them_after_the_loss(logits, labels):
    loss = ahead(logits, labels)
    logits.register_hook(lambda grad: grad.roll(1, -1))
    return loss


def hooks_a_view_after_the_loss(logits, labels):
    view, labels = (logits + torch.ones(50))[:, 1:], labels[:, 1:].clone()
    loss = F.cross_entropy(view.reshape(-1, 50), labels.flatten(), reduction="none")
    loss[:5] *= 3
    view.register_hook(lambda grad: grad.flip(0))
    view.mul_(2)
    return loss.mean() + view.square().mean()


def hooks_a_views_node_once_computed(logits, labels):
    loss = plain(view := logits[:, 1:], labels[:, 1:])
    logits.argmax(-1)
    view.grad_fn.register_prehook(lambda grads: (grads[0].flip(0),))
    return loss


def penalises_their_gradient(logits, labels):
    loss = ahead(logits, labels)
    (grad,) = torch.autograd.grad(loss, logits, create_graph=True)
    return loss + 1e2 * grad.square().sum()


def penalises_the_gradient_of_capped_ones(logits, labels):
    loss = plain(inner := (3 * logits).tanh(), labels)
    (grad,) = torch.autograd.grad(loss, logits, create_graph=True)
    return loss + 1e2 * grad.square().sum() + inner.mean()


def read_by(export):
    return lambda logits, labels: plain(logits, labels) + float(export(logits).flatten()[7])


def at_their_address(x):
    return numpy.array((ctypes.c_float * 8).from_address(x.data_ptr()))


def capped(x):
    return 3 * torch.tanh(x / 3)


def z_loss(x):
    return x.logsumexp(-1).square().mean()


def edits_a_sparse_tensor(logits, labels):
    return plain(logits, labels) + torch.eye(2).to_sparse().mul_(2).sum()


def picks_tokens(logits, labels):
    kept = labels[:, 1:] % 3 != 0
    return plain(logits[..., :-1, :][kept].contiguous(), labels[:, 1:][kept])


def edits_picked_tokens(logits, labels):
    picked = logits[labels % 3 != 0]
    picked[:, 0] = 3
    return plain(logits, labels) + plain(picked, labels[labels % 3 != 0])


def hooks_them_after_picking(logits, labels):
    loss = picks_tokens(logits, labels)
    logits.register_hook(lambda grad: grad.roll(1, -1))
    return loss


FUSED = [plain, ahead, picks_tokens, edits_its_prior, edits_a_sparse_tensor]
COMPUTED = {
    "view": edits_a_view,
    "base": edits_the_base,
    "picked": edits_picked_tokens,
    "late hook before picking": hooks_them_after_picking,
    "function": lambda x, _: Squares.apply(x[:, 1:] * 2),
    "edit and function": edits_and_applies_a_function,
    "no_grad": measures_without_gradients,
    "gradient": retains_their_gradient,
    "late hook": hooks_them_after_the_loss,
    "late hook on a view": hooks_a_view_after_the_loss,
    "late hook on a node": hooks_a_views_node_once_computed,
    "late gradient": penalises_their_gradient,
    "late gradient, capped": penalises_the_gradient_of_capped_ones,
    "address": read_by(at_their_address),
    "numpy": read_by(lambda x: x.numpy(force=True)),
    "DLPack": read_by(lambda x: numpy.from_dlpack(x.detach())),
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


@pytest.fixture
def script_fuser():
    """As on a GPU. A build with no LLVM fuses on a CPU only if it may interpret the kernels."""
    needs_llvm = torch._C._jit_get_te_must_use_llvm_cpu()
    torch._C._jit_set_te_must_use_llvm_cpu(False)
    with torch.jit.fuser("fuser1"):
        yield
    torch._C._jit_set_te_must_use_llvm_cpu(needs_llvm)


def test_a_script_fuses_no_kernel_that_would_read_a_later_models_placeholder(script_fuser):
    script = torch.jit.script(capped)
    loss = lambda logits, labels: plain(script(logits), labels)  # noqa: E731
    for grad in (False, False, True):
        stock, fast = own_pair()
        with pytest.warns(UserWarning, match="TorchScript"), torch.set_grad_enabled(grad):
            ours = [fast.train(mode)(IDS, IDS, loss) for mode in (True, True, False, True)]
            assert_same(ours, [stock(IDS, IDS, loss)] * 4, atol=1e-4)


class Pushes(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: torch.zeros(()))
    backward = staticmethod(lambda ctx, grad: torch.ones(3, 11, 50))


@pytest.mark.parametrize(
    "use",
    [lambda x: torch.from_dlpack(torch.utils.dlpack.to_dlpack(x)).detach().mean(), Pushes.apply],
    ids=["raw memory", "a gradient with no read"],
)
def test_code_that_goes_around_torchs_ops_is_told_to_clone_them(use):
    stock, fast = own_pair()
    with pytest.raises(RuntimeError, match=r"give it logits.clone\(\)"):
        gradients(fast, lambda x, labels: plain(x, labels) + use(x))
    fast.zero_grad()
    cloned = lambda x, labels: plain(x, labels) + use(x.clone())  # noqa: E731
    with pytest.warns(UserWarning, match="go through clone"):
        assert_same(gradients(fast, cloned), gradients(stock, cloned), atol=1e-3)


@pytest.mark.parametrize("autocast", [False, True])
def test_their_gradient_can_be_retained_after_the_call(autocast):
    kept, bias = [], torch.linspace(-3, 3, 50, requires_grad=True)
    with (
        pytest.warns(UserWarning, match="logits are kept"),
        torch.autocast("cpu", enabled=autocast),
    ):
        loss = own_pair()[1](IDS, IDS, lambda x, y: kept.append(x) or plain(x + bias, y))
        expected = plain((real := kept[0].detach().requires_grad_()) + bias, IDS)
    kept[0].retain_grad()
    loss.backward()
    torch.testing.assert_close(
        (kept[0].grad, bias.grad), torch.autograd.grad(expected, (real, bias))
    )


@pytest.mark.parametrize("look", ["none", "hook", "node", "grad"])
def test_a_metric_after_the_loss_leaves_its_gradient_fused_until_somebody_looks(look):
    def with_accuracy(logits, labels):
        return plain(logits, labels), logits.argmax(-1) == labels, logits

    def run(model):
        loss, _, logits = model(IDS, IDS, with_accuracy)
        if look == "hook":
            logits.register_hook(lambda grad: grad.flip(0))
        if look == "node":
            logits.grad_fn.register_prehook(lambda grads: (grads[0].flip(0),))
        with mock.patch.object(F, "cross_entropy", wraps=F.cross_entropy) as unfused:
            if look == "grad":
                return torch.autograd.grad(loss, [logits, *model.parameters()]), unfused.called
            loss.backward()
        return [x.grad for x in model.parameters()], unfused.called

    stock, fast = own_pair()
    with pytest.warns(UserWarning, match="go through argmax"):
        ours, is_unfused = run(fast)
    assert_same(ours, run(stock)[0], atol=1e-4)
    assert is_unfused == (look != "none")


def test_an_unfused_loss_frees_its_copy_of_them_in_the_backward_pass():
    class Copies(OwnDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            out = op(*args, **(kwargs or {}))
            if op is torch.ops.aten.clone.default and out.shape == (3, 11, 50):
                copies.append(weakref.ref(out))
            return out

    copies = []
    with pytest.warns(UserWarning, match="register_hook"), Copies():
        loss = own_pair()[1](IDS, IDS, hooks_them_after_the_loss)
    assert [x() is None for x in copies] == [False]
    loss.backward()
    assert copies[0]() is None


def test_a_fused_loss_makes_no_tensor_as_large_as_the_logits_in_either_pass():
    class Shapes(OwnDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            out = op(*args, **(kwargs or {}))
            if isinstance(out, torch.Tensor) and out.dim() > 1:
                widths.add(out.shape[-1])
            return out

    widths = set()
    with tk.backend("native"), Shapes():
        gradients(own_pair()[1], ahead)
    assert 32 in widths and 50 not in widths


EDITS = {
    "data": lambda weight: weight.data.mul_(-3),
    "out": lambda weight: torch.neg(weight.data[:9], out=weight.data[9:18]),
    "foreach": lambda weight: torch._foreach_mul_([weight.data], -3),
    "numpy": lambda weight: weight.detach().numpy().fill(0.5),
    "other data": lambda weight: setattr(weight, "data", -3 * weight.data),
}


@pytest.mark.filterwarnings("ignore:fused_loss had no effect")
@pytest.mark.parametrize("after_the_loss", [False, True])
@pytest.mark.parametrize("edit", EDITS)
def test_a_later_edit_of_the_heads_weight_does_not_reach_them(edit, after_the_loss):
    def run(model):
        def loss(logits, labels):
            first = plain(logits, labels) if after_the_loss else 0
            EDITS[edit](model.lm_head.weight)
            return first + ahead(logits, labels)

        return gradients(model, loss)

    stock, fast = own_pair()
    assert_same(run(fast), run(stock), atol=1e-4)


def test_a_later_edit_of_the_hidden_states_does_not_reach_them_or_stop_the_fusing():
    class Edits(transformers.LlamaForCausalLM):
        def forward(self, input_ids, labels):
            logits = self.lm_head(hidden := self.model(input_ids)[0])
            hidden.neg_()
            return plain(logits, labels)

    stock = Edits(tiny("LlamaForCausalLM").config).train()
    fast = tk.accelerate(copy.deepcopy(stock), fused_loss=True)
    assert_same(fast(IDS, IDS), stock(IDS, IDS))
    assert "fused loss" in tk.explain(fast).entries[0].swapped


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
