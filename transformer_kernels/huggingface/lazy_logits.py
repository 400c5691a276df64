"""Withheld logits for unread code: a tensor that computes its values when they are used.

So any code may get them, a user's too. On the way to a cross-entropy, each op gives another such
tensor. Any other use fills in all of them, and from then on they are ordinary tensors.
"""

import contextlib
import weakref
from collections.abc import Container
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks

from ..backends import torch_private
from ..engine.capture.dummy import current_place, name_of, words
from ..functional import autocast
from .logits import NO_LOSS, Logits, WithheldLogits

_FACTS = words("shape size dim ndim numel dtype device is_cpu is_cuda is_nested requires_grad")
_ON_THE_WAY = words("mul __rmul__ div add tanh float contiguous view reshape __getitem__")
# These read a tensor without asking its class, but they do ask a mode.
_CONSTRUCTORS = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor}
_as_plain_tensors: Any = nn.Parameter.__torch_function__  # runs an op, and asks no subclass


class _Unfilled(torch.autograd.Function):
    """Makes a tensor of one element. Its gradient goes the way that its real values will take."""

    @staticmethod
    def forward(ctx: Any, logits: Logits, *operands: Any) -> Tensor:
        shape, dtype, device = logits.shape, logits.dtype, logits.device
        empty = torch.empty_strided(shape, [0] * len(shape), dtype=dtype, device=device)
        return empty.fill_(torch.nan)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        result, *operands = ctx.edges
        wanted, again = [x for x in operands if x], torch.is_grad_enabled()
        grads = iter(torch.autograd.grad([result], wanted, [grad], True, create_graph=again))
        return None, *(x and next(grads) for x in operands)


def _needs_grad(x: Any) -> bool:
    return isinstance(x, Tensor) and x.requires_grad


def _autograd_state() -> Any:
    return torch.is_grad_enabled(), torch_private.checkpoint_context()


class LazyLogits(Tensor):
    logits: Logits
    source: "LazilyWithheld"
    recipe: tuple[Any, tuple[Any, ...], bool]  # its op, the operands, and whether it is a view

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = name_of(function), kwargs or {}
        if name in _FACTS and function.__name__ != "__set__":
            return _as_plain_tensors(function, types, args, kwargs)
        lazy, *others = [x for x in torch_private.tree_leaves((args, kwargs)) if type(x) is cls]
        # A checkpoint's second run would find real logits, and must do what its first did.
        if args and args[0] is lazy and not others and lazy.source.state == _autograd_state():
            with contextlib.suppress(TypeError):
                if function is F.cross_entropy:
                    return lazy.logits.cross_entropy(*args[1:], **kwargs)
                if name in _ON_THE_WAY and not kwargs:
                    return lazy._derived(function, name, args)
        lazy.source.fill_in(f"its logits go through {name.strip('_')} ({current_place()})")
        return function(*args, **kwargs)

    def _derived(self, function: Any, name: str, args: tuple[Any, ...]) -> Tensor:
        logits = getattr(self.logits, name)(*args[1:])
        if logits is self.logits:
            return self
        is_view = name in ("view", "__getitem__")
        is_view = is_view or (name == "reshape" and self.logits.hidden.is_contiguous())
        return self.source.defer(logits, function, args, is_view)

    def fill_in(self) -> None:
        """As torch's lazy parameters do, it takes its values and becomes an ordinary tensor."""
        function, operands, is_view = self.recipe
        vars(self).clear()
        self.__class__ = Tensor  # type: ignore[assignment]
        # The aliases end this op's own graph, which a tied weight would otherwise enter twice.
        aliases = [x.view_as(x) if _needs_grad(x) else x for x in operands]
        real = function(*aliases)
        self.data = real.detach()
        if real.requires_grad and not is_view:
            edges = [get_gradient_edge(x) if _needs_grad(x) else None for x in (real, *aliases)]
            self.grad_fn.edges = edges  # type: ignore[union-attr]


class LazilyWithheld(WithheldLogits):
    def __init__(self, weight: Tensor, owners: Container[int]) -> None:
        super().__init__(weight, owners)
        self.state, self.why_computed = _autograd_state(), ""
        self._made: list[weakref.ref[LazyLogits]] = []  # each after those that it comes from

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in _CONSTRUCTORS and LazyLogits in map(type, (*args, *(kwargs or {}).values())):
            self.fill_in(f"its logits go through {function.__name__} ({current_place()})")
        return super().__torch_function__(function, types, args, kwargs)

    def withhold(self, hidden: Tensor, *weights: Any) -> Any:
        if self.state != _autograd_state():
            return F.linear(hidden, *weights)
        # The model's code may yet write to its hidden states.
        operands = autocast.narrow(hidden.clone(memory_format=torch.contiguous_format), *weights)
        return self.defer(Logits(self.losses, *operands), F.linear, operands, is_view=False)

    def defer(self, logits: Logits, function: Any, args: tuple[Any, ...], is_view: bool) -> Tensor:
        """A view is autograd's own, so that a later write to it reaches its base's gradient."""
        lazy = _as_plain_tensors(function, (), args) if is_view else _Unfilled.apply(logits, *args)
        lazy.__class__ = LazyLogits
        lazy.logits, lazy.source, lazy.recipe = logits, self, (function, args, is_view)
        self._made.append(weakref.ref(lazy))
        return lazy

    def fill_in(self, reason: str) -> None:
        """Computes those that are still held, as they would have been when they were made."""
        held, self._made = [x for ref in self._made if (x := ref()) is not None], []
        if not held:
            return
        self.why_computed = reason
        with contextlib.ExitStack() as stack:
            if torch_private.checkpoint_context()[1] != self.state[1][1]:
                stack.enter_context(saved_tensors_hooks(Tensor.detach, Tensor.detach))
            stack.enter_context(torch.set_grad_enabled(self.state[0]))
            stack.enter_context(torch.autocast(self.weight.device.type, enabled=False))
            for lazy in held:
                lazy.fill_in()

    def is_withheld(self, x: Any) -> bool:
        return type(x) is LazyLogits

    def finish(self) -> str | None:
        """No lazy tensor outlives the call, since the weights may change after it."""
        self.fill_in("its logits are kept, or lie in another object" if self.losses else NO_LOSS)
        return self.why_computed or super().finish()
