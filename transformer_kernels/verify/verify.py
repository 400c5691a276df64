"""`verify`: the accelerated model against the original, on the user's own input."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..engine.quantised import projection_of
from ..engine.state import options_of, state_of
from ..engine.structure import is_pretrained
from ..functional.routing import backend
from .comparison import (
    Comparison,
    Size,
    Verification,
    centred,
    compare,
    distance,
    floor_of,
    has_offsets,
)
from .copies import accelerated_copy, quantised_projections, stock_copy
from .gradient_comparison import FlippedKinks, compare_gradients
from .invocation import Invocation, Target
from .runs import PADDING, Runs, Tensors, rounding_otherwise

_DRAWS = 8


def _precision(call: Invocation) -> torch.dtype:
    """The coarsest dtype that the call computes in. An output may be wider, as a loss is."""
    dtypes = {torch.float64} | {x.dtype for x in call.model.parameters() if x.is_floating_point()}
    device = call.device.type
    for layer in filter(projection_of, call.model.modules()):
        dtypes.add(getattr(layer, "compute_dtype", None) or torch.float64)
        if device == "cpu" and getattr(layer, "support_avx512bf16_for_cpu", False):
            dtypes.add(torch.bfloat16)  # in which bitsandbytes runs a weight that it has repacked
    if torch.float32 in dtypes and torch.amp.is_autocast_available(device):
        if torch.is_autocast_enabled(device):
            dtypes.add(torch.get_autocast_dtype(device))
        elif device == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32":
            dtypes.add(torch.float16)  # which has as many digits
    return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)


def _wider_dtype(call: Invocation) -> torch.dtype | None:
    """None for a quantised format that we do not read, which has no wider form."""
    quantised = {id(x.weight) for x in quantised_projections(call.model)}
    weights = [x for x in call.model.parameters() if id(x) not in quantised]
    ordinary = all(type(x) is nn.Parameter and x.is_floating_point() for x in weights)
    if not ordinary or any("quantized" in type(x).__module__ for x in call.model.modules()):
        return None
    is_narrow = any(x.element_size() < 4 for x in weights)
    is_narrow |= torch.is_autocast_enabled(call.device.type)
    return torch.float32 if is_narrow else torch.float64


def _widened(call: Invocation, run: Callable[[nn.Module, torch.dtype], Any]) -> Any:
    """None where there is no memory for it, or the model's code insists on a dtype of its own.

    The original has run already, so any error is the wider dtype's doing.
    """
    if (dtype := _wider_dtype(call)) is None:
        return None
    with contextlib.suppress(Exception), torch.autocast(call.device.type, enabled=False):
        return run(stock_copy(call.model, dtype), dtype)
    return None


def _floor(call: Invocation, exact: Tensors | None) -> float:
    """With no wider run it must also cover the original's own error, which 16 bits make large."""
    precision = _precision(call)
    return floor_of(precision) * (4 if exact is None and precision.itemsize < 4 else 1)


def _judged(
    call: Invocation,
    stock: Tensors,
    run: Callable[[nn.Module], Tensors] | None,
    judge: Callable[[Tensors], tuple[Comparison, ...]],
) -> tuple[Comparison, ...]:
    """In 16 bits a few tokens can decide an error, and the original's may be small by luck.

    So after a miss the original is `run` again with other roundings, and its worst error counts.
    """
    found, precision = judge(stock), _precision(call)
    for seed in range(_DRAWS):
        if run is None or precision.itemsize > 2 or all(x.ok for x in found):
            break
        with backend("auto"):
            again = run(rounding_otherwise(stock_copy(call.model), precision, seed))
        if [x.shape for x in again.values()] == [x.shape for x in stock.values()]:
            pairs = zip(found, judge(again), strict=True)
            found = tuple(min(pair, key=lambda x: x.share_of_limit) for pair in pairs)
    return found


def _needs_centring(name: str, ours: Tensors, stock: Tensors, exact: Tensors) -> bool:
    """GPT-2's logits lie near -100, and that offset changes no probability.

    In 16 bits its error is large enough to hide a wrong kernel, so they are also judged without it.
    """
    if name.endswith(PADDING) or name not in ours:
        return False
    return ours[name].shape == stock[name].shape == exact[name].shape and has_offsets(exact[name])


def _outputs(call: Invocation, fast: nn.Module) -> tuple[tuple[Comparison, ...], bool]:
    runs = Runs(call, floor_of(_precision(call)))
    ours, options = runs.outputs(fast), list(map(options_of, fast.modules()))
    with backend("auto"):
        stock = runs.outputs(stock_copy(call.model))
        exact = _widened(call, runs.outputs)
    names = list(stock)
    if any(x.fused_loss for x in options) and "loss" in ours:
        names = [name for name in names if name in ours or "logits" not in name]
    if any(x.skip_padding is True for x in options):  # the user gave up these values
        names = [name for name in names if not name.endswith(PADDING)]
    if not names:
        raise ValueError("model returned no tensors to compare")
    yardstick, floor = stock | (exact or {}), _floor(call, exact)
    is_coarse = exact is not None and _precision(call).itemsize == 2
    with_offsets = [k for k in names if is_coarse and _needs_centring(k, ours, stock, yardstick)]

    def judge(stock: Tensors) -> tuple[Comparison, ...]:
        found = [compare(k, ours.get(k), stock[k], yardstick[k], floor=floor) for k in names]
        for name in with_offsets:
            sides = (centred(side[name]) for side in (ours, stock, yardstick))
            found.append(compare(f"{name}, centred", *sides, floor=floor))
        return tuple(found)

    return _judged(call, stock, runs.outputs if exact else None, judge), exact is not None


def _gradients(call: Invocation, fast: nn.Module) -> tuple[Comparison, ...]:
    precision = _precision(call)
    runs = Runs(call, floor_of(precision))
    slack: dict[str, Size] = {}

    def exactly(model: nn.Module, dtype: torch.dtype) -> Tensors:
        if precision != torch.float32:  # so many inputs cross zero that the original's error tells
            return runs.gradients(model, dtype)
        with FlippedKinks(floor_of(precision)) as kinks:
            exact = runs.gradients(model, dtype)
            kinks.flips = True
            flipped = runs.gradients(model, dtype) if kinks.count else {}
        slack.update({name: distance(x, exact[name]) for name, x in flipped.items()})
        return exact

    for module in fast.modules():  # these runs are in eval mode, and stand for training
        if (options := options_of(module)).fused_loss:
            state_of(module).options = options._replace(fused_loss="always")
    ours = runs.gradients(fast)
    with backend("auto"):
        stock = runs.gradients(stock_copy(call.model))
        exact = _widened(call, exactly)
    # Eager attention rounds float64's mask to minus infinity, which makes every gradient NaN.
    if exact and not all(torch.equal(x.isfinite(), stock[k].isfinite()) for k, x in exact.items()):
        exact, slack = None, {}
    judge = functools.partial(
        compare_gradients, ours, exact=exact, floor=_floor(call, exact), slack=slack
    )
    return _judged(call, stock, runs.gradients if exact else None, judge)


def verify_call(
    call: Invocation, gradients: bool, make: Callable[[nn.Module], nn.Module]
) -> Verification:
    """`make` gives the copy of the model that is judged."""
    if gradients and call.generates:
        raise ValueError("generate has no gradients: give the model itself")
    fuses_loss = any(is_pretrained(x) and options_of(x).fused_loss for x in call.model.modules())
    if fuses_loss and call.kwargs.get("return_dict") is False:  # a tuple closes up over its logits
        call = call._replace(kwargs=call.kwargs | {"return_dict": True})
    with torch.inference_mode(False):
        fast = make(call.model)
        comparisons, widened = _outputs(call, fast)
        return Verification(comparisons, widened, _gradients(call, fast) if gradients else ())


def verify(model: Target, /, *args: Any, gradients: bool = False, **kwargs: Any) -> Verification:
    """Runs the accelerated and the original model on these arguments, in eval mode.

    Both are measured against the original in a wider dtype, which takes a temporary copy of
    the weights. With `gradients`, those of every parameter and input that requires one count too.
    `model` may also be a method, such as `model.generate`. It is not changed, and need not be
    accelerated yet. The result has `.ok`, and prints as a table.
    """
    call = Invocation.of(model, args, kwargs)
    call.check_options(verify, gradients=gradients)
    return verify_call(call, gradients, accelerated_copy)
