"""`verify`: the accelerated model against the original, on the user's own input."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..functional.routing import backend
from ..nn.engine.binding import state_of
from .calls import Call, Target
from .comparison import Comparison, Size, Verification, compare, distance, floor_of
from .gradient_comparison import FlippedKinks, compare_gradients
from .options import options_of
from .twins import accelerated_twin, copied, stock_twin, tensors_in

Tensors = dict[str, Tensor]


def _precision(call: Call) -> torch.dtype:
    """The coarsest dtype that the call computes in. An output may be wider, as a loss is."""
    dtypes = {torch.float64} | {x.dtype for x in call.model.parameters() if x.is_floating_point()}
    device = call.device.type
    if torch.float32 in dtypes and torch.amp.is_autocast_available(device):
        if torch.is_autocast_enabled(device):
            dtypes.add(torch.get_autocast_dtype(device))
        elif device == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32":
            dtypes.add(torch.float16)  # which has as many digits
    return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)


def _wider_dtype(call: Call) -> torch.dtype | None:
    """None for quantised weights, which have no wider form."""
    weights = list(call.model.parameters())
    ordinary = all(type(x) is nn.Parameter and x.is_floating_point() for x in weights)
    if not ordinary or any("quantized" in type(x).__module__ for x in call.model.modules()):
        return None
    is_narrow = any(x.element_size() < 4 for x in weights)
    is_narrow |= torch.is_autocast_enabled(call.device.type)
    return torch.float32 if is_narrow else torch.float64


class _Runs:
    """Makes the user's call on one twin after another, each from the same random state."""

    def __init__(self, call: Call) -> None:
        self._call, self._masks = call, call.masks()
        self._invoke: Callable[..., Any] = lambda method, /, *a, **k: method(*a, **k)
        if call.generates:
            from .huggingface.forced_tokens import ForcedTokens

            self._invoke, self._masks = ForcedTokens().scores, {}

    def _run(self, model: nn.Module, dtype: torch.dtype | None) -> tuple[Tensors, Tensors]:
        """The outputs, and the copies of the inputs that they came from."""
        call = self._call._replace(args=copied(self._call.args, dtype))
        call = call._replace(kwargs=copied(call.kwargs, dtype))
        inputs = dict(tensors_in(call.arguments))
        with call.keeping_random_state():
            outputs = self._invoke(getattr(model.eval(), call.method), *call.args, **call.kwargs)
        return dict(tensors_in(outputs)), inputs

    def _parts(self, outputs: Tensors) -> Iterator[tuple[str, Tensor]]:
        """Errors at padded positions can be far larger, and would hide those at real ones."""
        has_decoder = "decoder" in self._masks or any("encoder_" in name for name in outputs)
        for name, x in outputs.items():
            real = self._masks.get(
                "encoder" if "encoder_" in name or not has_decoder else "decoder"
            )
            if real is not None and x.shape[:2] != real.shape and x.shape[1::-1] == real.shape:
                real = real.T  # torch's layers put the length first
            if real is None or x.shape[:2] != real.shape or real.all() or not x.is_floating_point():
                yield name, x
            else:
                yield name, x[real.to(x.device)]
                yield f"{name}, padding", x[~real.to(x.device)]

    @torch.no_grad()
    def outputs(self, model: nn.Module, dtype: torch.dtype | None = None) -> Tensors:
        return dict(self._parts(self._run(model, dtype)[0]))

    @torch.enable_grad()
    def gradients(self, model: nn.Module, dtype: torch.dtype | None = None) -> Tensors:
        """Of the model's loss, or else of a random projection of its outputs at real tokens."""
        torch.clear_autocast_cache()  # it may hold casts that were made with gradients off
        outputs, inputs = self._run(model, dtype)
        losses = [outputs["loss"].sum()] if "loss" in outputs else []
        for name, x in () if losses else self._parts(outputs):
            if x.requires_grad and not name.endswith(", padding"):
                noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(0))
                losses.append((x * noise.to(x.device)).sum() / max(x.numel(), 1) ** 0.5)
        leaves = {k: x for k, x in (*model.named_parameters(), *inputs.items()) if x.requires_grad}
        if not any(x.requires_grad for x in losses):
            raise ValueError("no output of the model has a gradient: is every parameter frozen?")
        found = torch.autograd.grad(losses, list(leaves.values()), materialize_grads=True)
        return {name: x.to_dense() for name, x in zip(leaves, found, strict=True)}


def _widened(call: Call, run: Callable[[nn.Module, torch.dtype], Any]) -> Any:
    """None where there is no memory for it, or the model's code names a dtype of its own."""
    if (dtype := _wider_dtype(call)) is None:
        return None
    with contextlib.suppress(RuntimeError), torch.autocast(call.device.type, enabled=False):
        return run(stock_twin(call.model, dtype), dtype)
    return None


def _floor(call: Call, exact: Tensors | None) -> float:
    """With no wider run it must also cover the original's own error, which 16 bits make large."""
    precision = _precision(call)
    return floor_of(precision) * (4 if exact is None and precision.itemsize < 4 else 1)


def _outputs(call: Call, fast: nn.Module) -> tuple[tuple[Comparison, ...], bool]:
    runs = _Runs(call)
    with backend("auto"):
        stock = runs.outputs(stock_twin(call.model))
        exact = _widened(call, runs.outputs)
    ours, options = runs.outputs(fast), list(map(options_of, fast.modules()))
    names = list(stock)
    if any(x.fused_loss for x in options) and "loss" in ours:
        names = [name for name in names if name in ours or "logits" not in name]
    if any(x.skip_padding is True for x in options):  # the user gave up these values
        names = [name for name in names if not name.endswith(", padding")]
    if not names:
        raise ValueError("model returned no tensors to compare")
    yardstick, floor = stock | (exact or {}), _floor(call, exact)
    found = tuple(compare(k, ours.get(k), stock[k], yardstick[k], floor=floor) for k in names)
    return found, exact is not None


def _gradients(call: Call, fast: nn.Module) -> tuple[Comparison, ...]:
    runs, precision = _Runs(call), _precision(call)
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

    with backend("auto"):
        stock = runs.gradients(stock_twin(call.model))
        exact = _widened(call, exactly)
    # Eager attention rounds float64's mask to minus infinity, which makes every gradient NaN.
    if exact and not all(torch.equal(x.isfinite(), stock[k].isfinite()) for k, x in exact.items()):
        exact, slack = None, {}
    for module in fast.modules():  # these runs are in eval mode, and stand for training
        if (options := options_of(module)).fused_loss:
            state_of(module).options = options._replace(fused_loss="always")
    ours = runs.gradients(fast)
    return compare_gradients(ours, stock, exact, floor=_floor(call, exact), slack=slack)


def verify_call(call: Call, gradients: bool) -> Verification:
    if gradients and call.generates:
        raise ValueError("generate has no gradients: give the model itself")
    with torch.inference_mode(False):
        fast = accelerated_twin(call.model)
        comparisons, widened = _outputs(call, fast)
        return Verification(comparisons, widened, _gradients(call, fast) if gradients else ())


def verify(model: Target, /, *args: Any, gradients: bool = False, **kwargs: Any) -> Verification:
    """Runs the accelerated and the original model on these arguments, in eval mode.

    Both are measured against the original in a wider dtype, which takes a passing copy of the
    weights. With `gradients`, those of every parameter and input that requires one count too.
    `model` may also be a method, such as `model.generate`. It is not changed, and need not be
    accelerated yet. The result has `.ok`, and prints as a table.
    """
    call = Call.of(model, args, kwargs)
    call.check_options(verify, gradients=gradients)
    return verify_call(call, gradients)
