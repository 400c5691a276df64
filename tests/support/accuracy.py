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


def _run(function, arguments):
    torch.manual_seed(1)  # the same dropout seed for every rival
    results = function(**arguments)
    return dict(enumerate(results if isinstance(results, tuple) else (results,)))


def _bits(x):
    return torch.empty(0, dtype=torch.uint8, device=x.device).set_(x.untyped_storage())


def check_op(backend, name, **arguments):
    """Holds `tk.functional.<name>` to the rule, and returns its first result."""
    placed = {key: place(x, backend.device) for key, x in arguments.items()}
    ours = _run(getattr(tk.functional, name), placed)
    for key, x in arguments.items():
        if isinstance(x, torch.Tensor):
            assert torch.equal(_bits(placed[key]).cpu(), _bits(x)), f"{key} was written to"

    # torch's own kernels want aligned operands.
    fresh = {key: x.clone() if isinstance(x, torch.Tensor) else x for key, x in placed.items()}
    theirs = _run(getattr(baselines, name), fresh)
    exact = _run(getattr(tk.reference, name), {key: _widen(x) for key, x in placed.items()})
    assert ours.keys() == theirs.keys() == exact.keys()
    for key in ours:
        assert_accurate(ours[key], theirs[key], exact[key], f"result {key}")
    return ours[0]
