"""The one accuracy rule, and the comparison that the op tests share."""

import torch

import transformer_kernels as tk

from . import baselines

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def assert_accurate(ours, baseline, exact, name="output"):
    """Against float64, our worst and RMS errors are at most twice torch's, plus a few roundings."""
    assert (ours.shape, ours.dtype) == (baseline.shape, baseline.dtype), name
    if ours.numel() == 0:
        return
    info = torch.finfo(ours.dtype)
    ours, baseline, exact = (x.detach().cpu().double() for x in (ours, baseline, exact))
    assert baseline.isfinite().all(), f"torch's {name} is not finite, so it sets no bound"
    measures = {
        "worst": (lambda x: x.abs().max(), 4),
        "RMS": (lambda x: x.square().mean().sqrt(), 2),
    }
    for label, (size, roundings) in measures.items():
        floor = roundings * info.eps / 2 * (size(exact) + info.tiny)
        error, limit = size(ours - exact), 2 * size(baseline - exact) + floor
        assert error <= limit, f"{name}: {label} error {error:.3g} is above {limit:.3g}"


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
        # Values that every dtype holds exactly, so that all rivals are given the same.
        generator = torch.Generator().manual_seed(2)
        given = [torch.randint(-128, 129, x.shape, generator=generator) / 64 for x in results]
        given = [upstream(grad.to(x)) for grad, x in zip(given, results, strict=True)]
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

    def judge(draws):
        assert draws[0][0].keys() == draws[0][1].keys() == draws[0][2].keys()
        for key in draws[0][0]:
            assert_accurate(*(torch.stack([draw[i][key] for draw in draws]) for i in range(3)), key)

    placed = {key: place(x, backend.device) for key, x in arguments.items()}
    draws = [run_all(placed)]
    if backend.device == "cuda":
        # A second call replays the first one's launches, on other addresses. A race would show too.
        moved = {key: place(x, backend.device) for key, x in arguments.items()}
        for key, x in differentiate(getattr(tk.functional, name), moved, frozen, upstream).items():
            assert torch.equal(x, draws[0][0][key]), f"{key} does not repeat"
    for key, x in arguments.items():
        if torch.is_tensor(x):
            assert torch.equal(_bits(placed[key]).cpu(), _bits(x)), f"{key} was written to"
    try:
        judge(draws)
    except AssertionError:
        # Of two equally accurate kernels, one's worst error is twice the other's in about one small
        # draw of 200. The same rule then decides on eight draws, the failed one among them.
        for seed in range(7):
            torch.manual_seed(seed)
            draws.append(run_all({key: _nudged(x) for key, x in placed.items()}))
        judge(draws)
    return draws[0][0]["result 0"]
