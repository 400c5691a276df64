"""`verify`: the accelerated model against the original, on the user's own input."""

import contextlib
import copy
import inspect
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..functional.routing import backend
from .accelerate import accelerate, require_module, restore
from .generated import is_accelerated
from .options import options_of

# Roundings of the largest value that a whole model may add to twice the original's error. An output
# can be as few as two numbers, so the original's error alone may be small by luck.
_FLOOR = {torch.float32: 64, torch.float64: 64, torch.bfloat16: 4, torch.float16: 8}


@dataclass(frozen=True)
class Comparison:
    """One output's largest absolute errors, against the original run in a wider dtype."""

    name: str
    accelerated: float
    original: float
    limit: float

    @property
    def ok(self) -> bool:
        return self.accelerated <= self.limit


@dataclass(frozen=True)
class Verification:
    comparisons: tuple[Comparison, ...]
    widened: bool  # or else the errors are measured against the original as it is

    @property
    def ok(self) -> bool:
        return all(comparison.ok for comparison in self.comparisons)

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        width = max(len(name) for name in ["largest error", *(c.name for c in self.comparisons)])
        lines = [f"{'largest error':{width}}  accelerated   original      limit"]
        lines += [
            f"{c.name:{width}}  {c.accelerated:11.1e}  {c.original:9.1e}  {c.limit:9.1e}"
            f"  {'ok' if c.ok else 'DIFFERS'}"
            for c in self.comparisons
        ]
        if not self.widened:
            lines.append(
                "The model does not run in a wider dtype, so the original is the yardstick."
            )
        return "\n".join(lines)

    __repr__ = __str__


def twin(model: nn.Module, dtype: torch.dtype | None = None) -> nn.Module:
    """A copy of the modules that shares the weights, or holds them in another dtype."""
    memo: dict[int, Any] = {}
    for x in itertools.chain(model.parameters(), model.buffers()):
        memo[id(x)] = x
        if dtype is not None and x.is_floating_point():
            wide = x.detach().to(dtype)
            memo[id(x)] = nn.Parameter(wide, False) if isinstance(x, nn.Parameter) else wide
    for module in model.modules():
        # Pruning and weight_norm keep computed tensors here, which deepcopy refuses.
        for x in vars(module).values():
            if isinstance(x, Tensor) and not x.is_leaf:
                memo[id(x)] = x.detach()
    return copy.deepcopy(model, memo)


def _tensors(value: Any, name: str = "") -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield name or "output", value
    elif isinstance(value, (Mapping, tuple, list)):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _tensors(item, f"{name}[{key}]" if name or isinstance(key, int) else key)


def _as_input(value: Any, dtype: torch.dtype | None) -> Any:
    """A fresh copy for each run, since a model may change its inputs, as it does a cache."""
    if isinstance(value, Tensor):
        return value.detach().to(
            dtype if dtype and value.is_floating_point() else value.dtype, copy=True
        )
    if type(value) in (tuple, list):
        return type(value)(_as_input(item, dtype) for item in value)
    if type(value) is dict:
        return {key: _as_input(item, dtype) for key, item in value.items()}
    return copy.deepcopy(value)


def _outputs(
    model: nn.Module, args: Any, kwargs: Any, dtype: torch.dtype | None = None
) -> dict[str, Tensor]:
    with torch.no_grad(), torch.random.fork_rng(range(torch.cuda.device_count())):
        return dict(_tensors(model.eval()(*_as_input(args, dtype), **_as_input(kwargs, dtype))))


def _distance(x: Tensor, exact: Tensor) -> float:
    """Infinite if they differ in which values are not finite."""
    x, exact = x.cpu().double(), exact.cpu().double()
    same = (x == exact) | (x.isnan() & exact.isnan())
    gaps = torch.where(same, 0, x - exact).abs().nan_to_num(torch.inf, torch.inf)
    return gaps.max().item() if gaps.numel() else 0.0


def _compare(name: str, ours: Tensor | None, stock: Tensor, exact: Tensor) -> Comparison:
    if ours is None or (ours.shape, ours.dtype) != (stock.shape, stock.dtype):
        return Comparison(name, torch.inf, 0, 0)
    if _distance(stock, exact) == torch.inf or not stock.is_floating_point():
        exact = stock  # the wider run says nothing about an overflow or an index
    error, floor = _distance(stock, exact), 0.0
    if stock.is_floating_point():
        largest = _distance(exact.nan_to_num(0, 0, 0), torch.zeros_like(exact))
        floor = _FLOOR.get(stock.dtype, 4) * torch.finfo(stock.dtype).eps * largest
    return Comparison(name, _distance(ours, exact), error, 2 * error + floor)


def _wider_dtype(model: nn.Module) -> torch.dtype | None:
    """None for quantised weights, which have no wider form."""
    weights = list(model.parameters())
    ordinary = all(type(x) is nn.Parameter and x.is_floating_point() for x in weights)
    if not ordinary or any("quantized" in type(module).__module__ for module in model.modules()):
        return None
    return torch.float32 if any(x.element_size() < 4 for x in weights) else torch.float64


def verify(model: nn.Module, /, *args: Any, **kwargs: Any) -> Verification:
    """Runs the accelerated and the original model on these arguments, in eval mode.

    Both are measured against the original in a wider dtype, which takes a passing copy of the
    weights. `model` is not changed, and need not be accelerated yet. The result has `.ok`, and
    prints as a table.
    """
    require_module(model)
    fast = twin(model)
    options = [options_of(module) for module in model.modules() if is_accelerated(module)]
    ours = _outputs(fast if options else accelerate(fast), args, kwargs)
    with backend("auto"):
        stock = _outputs(restore(twin(model)), args, kwargs)
        dtype = _wider_dtype(model)
        exact = None
        # Code that names a dtype of its own does not run in another.
        with contextlib.suppress(RuntimeError):
            exact = _outputs(restore(twin(model, dtype)), args, kwargs, dtype) if dtype else None
    widened, exact = exact is not None, exact or stock
    if any(x.fused_loss for x in options) and "loss" in ours:
        stock = {name: x for name, x in stock.items() if name in ours or "logits" not in name}
    if not stock:
        raise ValueError("model returned no tensors to compare")

    names = inspect.signature(model.forward).parameters
    mask = (dict(zip(names, args, strict=False)) | kwargs).get("attention_mask")
    if mask is not None and any(x.skip_padding is True for x in options):
        # The user asked for other values at padded positions.
        ours, stock, exact = (
            {k: x[mask.bool()] if x.shape[:2] == mask.shape else x for k, x in outputs.items()}
            for outputs in (ours, stock, exact)
        )
    return Verification(tuple(_compare(k, ours.get(k), stock[k], exact[k]) for k in stock), widened)
