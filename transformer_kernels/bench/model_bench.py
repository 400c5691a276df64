"""A whole model, stock against accelerated."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from ..swap import accelerate, verify
from ..swap.verify import twin
from . import timing
from .models import Shape, encoder_flops, make_batch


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


class _VendorCalls(TorchFunctionMode):
    """Notes where a route of ours hands the work to torch's kernel."""

    KINDS: ClassVar = {
        F.scaled_dot_product_attention: "attention",
        F.layer_norm: "norm",
        F.linear: "products",
    }

    def __init__(self) -> None:
        super().__init__()
        self.seen: set[str] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in self.KINDS:
            self.seen.add(self.KINDS[func])
        return func(*args, **(kwargs or {}))


def measure(stock: Any, shape: Shape, seconds: float, **options: Any) -> Row:
    """Both rivals read the very same weights, so neither gains from where they lie."""
    ours = accelerate(twin(stock), **options)
    inputs = make_batch(stock, shape)
    same_answers = verify(ours, **inputs).ok
    rivals: dict[str, Any] = {"stock": lambda: stock(**inputs), "ours": lambda: ours(**inputs)}
    probe = timing.peak_probe(stock.dtype, stock.device)
    with torch.inference_mode():
        times = timing.race(rivals | ({"peak": probe[0]} if probe else {}), stock.device, seconds)
        with _VendorCalls() as vendor:
            ours(**inputs)
    peak, flops = probe and probe[1] / times["peak"], encoder_flops(stock, shape)
    return Row(
        str(shape),
        times["stock"] * 1e3,
        times["ours"] * 1e3,
        times["stock"] / times["ours"],
        flops / times["ours"] / peak if peak and flops else None,
        peak / 1e9 if peak else None,
        same_answers,
        sorted(vendor.seen),
    )


HEADER = f"{'batch':14}{'stock ms':>10}{'ours ms':>10}{'speed-up':>10}{'of peak':>9}  answers"


def format_row(row: Row) -> str:
    share = "-" if row.share_of_peak is None else f"{row.share_of_peak:.0%}"
    vendor = f"  (torch's {', '.join(row.vendor_kernels)})" if row.vendor_kernels else ""
    return (
        f"{row.batch:14}{row.stock_ms:10.1f}{row.ours_ms:10.1f}{row.speed_up:9.2f}x{share:>9}  "
        f"{'same' if row.same_answers else 'DIFFER'}{vendor}"
    )
