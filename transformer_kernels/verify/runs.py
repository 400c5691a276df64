"""The runs that `verify` compares: one call, on one copy after another."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .copies import copied, tensors_in
from .forced_routing import ForcedRouting, has_experts
from .invocation import Invocation, gradients_of, own_loss

Tensors = dict[str, Tensor]

PADDING = ", padding"  # ends the name of an output's padded positions


def rounding_otherwise(model: nn.Module, dtype: torch.dtype, seed: int) -> nn.Module:
    """Makes a copy round each module's result up or down at random, as another kernel might."""
    generator, step = torch.Generator().manual_seed(seed), torch.finfo(dtype).eps / 2

    def nudge(module: nn.Module, args: Any, out: Any) -> Any:
        if not (isinstance(out, Tensor) and out.is_floating_point() and not out.is_nested):
            return None
        noise = torch.empty(out.shape).uniform_(-step, step, generator=generator)
        return (out * (1 + noise.to(out.device))).to(out.dtype)

    for module in model.modules():
        if next(module.parameters(recurse=False), None) is not None:
            module.register_forward_hook(nudge)
    return model


def _as_real(named: Iterable[tuple[str, Tensor]]) -> Tensors:
    return {name: torch.view_as_real(x) if x.is_complex() else x for name, x in named}


class Runs:
    """Each starts from the same random state. The first decides a router's ties within `floor`."""

    def __init__(self, call: Invocation, floor: float) -> None:
        self._call, self._masks = call, call.masks()
        self._routing = ForcedRouting(floor) if has_experts(call.model) else None
        self._invoke: Callable[..., Any] = lambda method, /, *a, **k: method(*a, **k)
        if call.generates:
            from .forced_tokens import ForcedTokens

            self._invoke, self._masks = ForcedTokens().scores, {}

    def _run(self, model: nn.Module, dtype: torch.dtype | None) -> tuple[Tensors, Tensors]:
        """The outputs, and the copies of the inputs that they came from."""
        call = self._call._replace(args=copied(self._call.args, dtype))
        call = call._replace(kwargs=copied(call.kwargs, dtype))
        inputs = dict(tensors_in(call.arguments))
        with call.keeping_random_state(), self._routing or contextlib.nullcontext():
            outputs = self._invoke(getattr(model.eval(), call.method), *call.args, **call.kwargs)
        if self._routing is not None:
            self._routing.leads = False
        return _as_real(tensors_in(outputs)), inputs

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
                yield name + PADDING, x[~real.to(x.device)]

    @torch.no_grad()
    def outputs(self, model: nn.Module, dtype: torch.dtype | None = None) -> Tensors:
        return dict(self._parts(self._run(model, dtype)[0]))

    @torch.enable_grad()
    def gradients(self, model: nn.Module, dtype: torch.dtype | None = None) -> Tensors:
        """Of the model's loss, or else of a random projection of its outputs at real tokens."""
        torch.clear_autocast_cache()  # it may hold casts that were made with gradients off
        outputs, inputs = self._run(model, dtype)
        losses = [] if (loss := own_loss(outputs)) is None else [loss]
        for name, x in () if losses else self._parts(outputs):
            if x.requires_grad and not name.endswith(PADDING):
                noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(0))
                losses.append((x * noise.to(x.device)).sum() / max(x.numel(), 1) ** 0.5)
        leaves = {k: x for k, x in (*model.named_parameters(), *inputs.items()) if x.requires_grad}
        if not any(x.requires_grad for x in losses):
            raise ValueError("no output of the model has a gradient: is every parameter frozen?")
        found = gradients_of(sum(losses[1:], losses[0]), list(leaves.values()))
        dense = (
            torch.zeros_like(x) if grad is None else grad.to_dense()
            for x, grad in zip(leaves.values(), found, strict=True)
        )
        return _as_real(zip(leaves, dense, strict=True))
