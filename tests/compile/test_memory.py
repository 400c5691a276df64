"""What shares memory, what is edited in place, and what autograd is asked about afterwards."""

import pytest
import torch
import torch.nn.functional as F

import transformer_kernels as tk

from ..support.compiling import WITHOUT_INDUCTOR


def rms(x):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)


def attend(x):
    return (x @ x.mT / 8).softmax(-1) @ x


def same_as_written(function, use, *shapes):
    """`use` takes a call of the function and its arguments, and gives what is to be compared."""
    found = []
    for run in (torch.compile(function, **WITHOUT_INDUCTOR), function):
        torch.manual_seed(0)
        leaves = [torch.randn(shape, requires_grad=True) for shape in shapes]
        with tk.backend("native"):
            found.append(use(run, leaves))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


def with_gradients(run, leaves):
    given = [x.clone() for x in leaves]
    out = run(*given)
    return out, given, torch.autograd.grad(out.sin().sum(), leaves, materialize_grads=True)


def idle_dropout_returns_its_input(x, weight):
    hidden = F.linear(x, weight)
    same = F.dropout(hidden, 0.1, training=False)
    same += x
    return same + hidden


def idle_dropout_of_an_argument(x, weight):
    return F.relu(F.dropout(x, 0.0), inplace=True) + x


def view_of_a_product(x, weight):
    flat = F.linear(x.view(-1, 16), weight)
    viewed = flat.view(2, 5, 16)
    flat[0] = 0
    return viewed


def copy_of_a_queue(x, queue):
    out = x @ queue.detach().clone()
    queue.detach()[:, :2] = 0
    return out


def copy_before_a_norm(x, weight):
    out = F.layer_norm(x.clone(), (16,), weight[0])
    x[:, 0] = 0
    return out


def contiguous_copies(x, weight):
    mixed = attend(x.unflatten(-1, (2, 8)).transpose(1, 2)).transpose(1, 2)
    copy = mixed.contiguous()
    copy[0] = 0
    return F.linear(mixed, weight[:8, :8]) + copy


def dropout_with_no_method(x, weight):
    return torch.dropout_(x * 2, 0.0, True)


def statistics_are_written(x, weight):
    statistics = x.detach().clone()
    hidden = F.linear(statistics, weight.detach()[:16])
    torch.native_batch_norm(torch.ones(4, 16), None, None, *statistics[0, :2], True, 0.5, 1e-5)
    return F.linear(F.gelu(hidden), weight.detach()) * x


def power_in_place(x, weight):
    hidden = F.linear(x / 8, weight)
    hidden **= 2
    return F.linear(hidden.relu(), weight)


@pytest.mark.parametrize(
    "function",
    [
        idle_dropout_returns_its_input,
        idle_dropout_of_an_argument,
        view_of_a_product,
        copy_of_a_queue,
        copy_before_a_norm,
        contiguous_copies,
        dropout_with_no_method,
        statistics_are_written,
        power_in_place,
    ],
    ids=lambda x: x.__name__,
)
def test_an_edit_in_place_reaches_what_it_does_as_written(function):
    same_as_written(function, with_gradients, (2, 5, 16), (16, 16))


@pytest.mark.parametrize(
    ("function", "edited"),
    [
        (lambda x, y: (x @ x.mT + y[:5, :5]).softmax(-1) @ x, 1),
        (lambda x, y: rms(x) * (1 + y[0]), 1),
        (lambda x, y: F.cross_entropy(F.linear(x[0], y.detach()), torch.arange(5)), 0),
    ],
    ids=["learned bias", "weight with an offset", "input of a frozen head"],
)
def test_what_torch_does_not_save_may_be_edited_before_the_backward_pass(function, edited):
    def edit(run, leaves):
        given = [x.clone() for x in leaves]
        out = run(*given)
        given[edited].mul_(3)
        return torch.autograd.grad(out.sin().sum(), leaves, materialize_grads=True)

    same_as_written(function, edit, (2, 5, 16), (16, 16))


def test_attentions_result_may_be_edited_after_the_graph():
    def edit(run, leaves):
        return torch.autograd.grad(run(*leaves).mul_(2).sin().sum(), leaves)

    same_as_written(attend, edit, (2, 5, 16))


def residual_and_norm(x, branch, weight):
    total = x + branch
    return total, F.layer_norm(total, (16,), weight)


def test_a_hidden_state_that_is_returned_gets_the_gradient_of_its_norm():
    def attribute(run, leaves):
        total, normed = run(*leaves)
        return torch.autograd.grad(normed.sin().sum(), total)

    same_as_written(residual_and_norm, attribute, (5, 16), (5, 16), (16,))


def test_a_frozen_sum_needs_no_gradient_beside_a_norm_that_learns():
    def ask(run, leaves):
        return run(leaves[0].detach(), leaves[1].detach(), leaves[2])[0].requires_grad

    same_as_written(residual_and_norm, ask, (5, 16), (5, 16), (16,))


def test_einsum_over_an_axis_of_one_keeps_its_dtype():
    def outer(x, y):
        with torch.autocast("cpu"):
            return torch.einsum("bid,bjd->bij", x, y)

    same_as_written(outer, with_gradients, (2, 4, 1), (2, 5, 1))
