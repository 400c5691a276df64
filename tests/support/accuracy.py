"""The comparison that the op tests share, by the package's accuracy rule."""

import torch

import transformer_kernels as tk
from transformer_kernels.check import baselines
from transformer_kernels.check.accuracy import grade, grade_draws
from transformer_kernels.functional.problems import upstream_gradients

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def assert_accurate(ours, baseline, exact, name="output"):
    fault = grade(ours, baseline, exact, name).fault
    assert fault is None, fault


def place(x, device):
    """A copy on the device with the same strides and offset."""
    if not isinstance(x, torch.Tensor):
        return x
    storage = x.untyped_storage().clone().to(device=device)
    return x.new_empty(0, device=device).set_(storage, x.storage_offset(), x.shape, x.stride())


def _widen(x):
    return x.double() if isinstance(x, torch.Tensor) and x.is_floating_point() else x


def differentiate(function, arguments, frozen=(), upstream=lambda grad: grad):
    """Every result, and the gradient of every operand that is not frozen."""
    leaves = {
        key: x.detach().requires_grad_()
        for key, x in arguments.items()
        if torch.is_tensor(x) and x.is_floating_point() and key not in frozen
    }
    torch.manual_seed(1)  # the same dropout seed for every rival
    results = function(**arguments | leaves)
    results = results if isinstance(results, tuple) else (results,)
    found = {f"result {index}": x.detach() for index, x in enumerate(results)}
    if leaves:
        # A result that no leaf reaches takes no gradient.
        results = [x for x in results if x.requires_grad]
        given = [upstream(grad) for grad in upstream_gradients(results)]
        before = [grad.clone() for grad in given]
        grads = torch.autograd.grad(results, list(leaves.values()), given, materialize_grads=True)
        for now, then in zip(given, before, strict=True):
            assert now.allclose(then, 0, 0, equal_nan=True), "an upstream gradient was written to"
        found |= {f"gradient of {key}": grad for key, grad in zip(leaves, grads, strict=True)}
    return found


def _bits(x):
    return torch.empty(0, dtype=torch.uint8, device=x.device).set_(x.untyped_storage())


def _nudged(x):
    """Nearly the same problem, with other roundings. Its strides and offset choose the path."""
    if not (torch.is_tensor(x) and x.is_floating_point()):
        return x
    moved = place(x, x.device)
    whole = moved.new_empty(0).set_(moved.untyped_storage())
    whole.mul_(1 - 8 * torch.finfo(x.dtype).eps * torch.rand_like(whole))
    return moved


def check_op(backend, name, frozen=(), upstream=lambda grad: grad, **arguments):
    """Holds `tk.functional.<name>` and its gradients to the rule, and returns its first result."""

    def run_all(given):
        # torch's own kernels want aligned operands.
        fresh = {key: x.clone() if torch.is_tensor(x) else x for key, x in given.items()}
        wide = {key: _widen(x) for key, x in given.items()}
        rivals = ((tk.functional, given), (baselines, fresh), (tk.reference, wide))
        return [differentiate(getattr(source, name), x, frozen, upstream) for source, x in rivals]

    def nudged_draw(number):
        torch.manual_seed(number - 1)
        return run_all({key: _nudged(x) for key, x in placed.items()})

    placed = {key: place(x, backend.device) for key, x in arguments.items()}
    first = run_all(placed)
    if backend.device == "cuda":
        # A second call replays the first one's launches, on other addresses. A race would show too.
        moved = {key: place(x, backend.device) for key, x in arguments.items()}
        for key, x in differentiate(getattr(tk.functional, name), moved, frozen, upstream).items():
            assert torch.equal(x, first[0][key]), f"{key} does not repeat"
    for key, x in arguments.items():
        if torch.is_tensor(x):
            assert torch.equal(_bits(placed[key]).cpu(), _bits(x)), f"{key} was written to"
    fault = grade_draws(first, nudged_draw).fault
    assert fault is None, fault
    return first[0]["result 0"]
