"""A whole model, stock against accelerated."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ..swap import accelerate, verify
from ..swap.verify import twin
from . import memory, timing
from .families import loss_of
from .models import Shape, forward_flops, make_batch


@dataclass(frozen=True)
class Row:
    batch: str
    stock_ms: float
    ours_ms: float
    speed_up: float
    share_of_peak: float | None
    peak_gflops: float | None
    same_answers: bool
    vendor_kernels: list[str]  # where our route called torch's
    # For training: the most memory that a step adds, and what it saves for the backward pass.
    peak_mb: dict[str, float] | None = None
    saved_mb: dict[str, float] | None = None


_VENDOR_OPS = {
    "aten::scaled_dot_product_attention": "attention",
    "aten::layer_norm": "norm",
    "aten::linear": "products",
}


def vendor_kernels(call: Callable[[], Any]) -> list[str]:
    """Where our routes hand the work to torch. A function mode would make the model step aside."""
    with torch.autograd.profiler.profile() as profile:
        call()
    return sorted({_VENDOR_OPS[x.name] for x in profile.function_events if x.name in _VENDOR_OPS})


def infer(model: Any, inputs: dict[str, Any]) -> object:
    with torch.inference_mode():
        return model(**inputs)


def gradients(model: Any, inputs: dict[str, Any]) -> tuple[torch.Tensor, ...]:
    weights = [x for x in model.parameters() if x.requires_grad]
    return torch.autograd.grad(loss_of(model(**inputs)), weights, materialize_grads=True)


def _gradients_agree(stock: Any, ours: Any, inputs: dict[str, Any]) -> bool:
    """In eval mode, since the two draw different dropout masks."""
    pairs = list(zip(gradients(ours, inputs), gradients(stock, inputs), strict=True))
    error = sum((a - b).float().square().sum() for a, b in pairs)
    size = sum(b.float().square().sum() for _, b in pairs)
    return bool(error <= size * (1e-3 if stock.dtype == torch.float32 else 0.2) ** 2)


def measure(stock: Any, shape: Shape, seconds: float, train: bool = False, **options: Any) -> Row:
    """Both rivals read the very same weights, so neither gains from where they lie."""
    models = {"stock": stock.eval(), "ours": accelerate(twin(stock), **options)}
    inputs = make_batch(stock, shape, labels=train)
    same_answers = verify(models["ours"], **inputs).ok
    same_answers &= not train or _gradients_agree(stock, models["ours"], inputs)
    step = gradients if train else infer
    rivals: dict[str, Any] = {
        name: functools.partial(step, model.train(train), inputs) for name, model in models.items()
    }
    probe = timing.peak_probe(stock.dtype, stock.device)
    times = timing.race(rivals | ({"peak": probe[0]} if probe else {}), stock.device, seconds)

    peak_mb = saved_mb = None
    if train:
        peak_mb = {name: memory.peak_bytes(run, stock.device) / 1e6 for name, run in rivals.items()}
        saved_mb = {
            name: memory.saved_bytes(functools.partial(model, **inputs), stock.parameters()) / 1e6
            for name, model in models.items()
        }
    peak, flops = (
        probe and probe[1] / times["peak"],
        forward_flops(stock, shape) * (3 if train else 1),
    )
    return Row(
        str(shape),
        times["stock"] * 1e3,
        times["ours"] * 1e3,
        times["stock"] / times["ours"],
        flops / times["ours"] / peak if peak and flops else None,
        peak / 1e9 if peak else None,
        same_answers,
        vendor_kernels(rivals["ours"]),
        peak_mb,
        saved_mb,
    )


HEADER = f"{'batch':14}{'stock ms':>10}{'ours ms':>10}{'speed-up':>10}{'of peak':>9}  answers"


def format_row(row: Row) -> str:
    share = "-" if row.share_of_peak is None else f"{row.share_of_peak:.0%}"
    vendor = f"  (torch's {', '.join(row.vendor_kernels)})" if row.vendor_kernels else ""
    lines = [
        f"{row.batch:14}{row.stock_ms:10.1f}{row.ours_ms:10.1f}{row.speed_up:9.2f}x{share:>9}  "
        f"{'same' if row.same_answers else 'DIFFER'}{vendor}"
    ]
    for label, sizes in (("peak MB", row.peak_mb), ("saved MB", row.saved_mb)):
        if sizes:
            lines.append(f"  {label:12}{sizes['stock']:10.0f}{sizes['ours']:10.0f}")
    return "\n".join(lines)
