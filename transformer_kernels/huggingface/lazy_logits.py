"""Withheld logits for unread code: a tensor that computes its values when they are used.

So any code may get them, a user's too. On the way to a cross-entropy, each op gives another such
tensor. Any other use fills in all of them, and from then on they are ordinary tensors.
"""

import contextlib
import math
import weakref
from collections.abc import Container
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks
from torch.overrides import enable_reentrant_dispatch

from ..backends import torch_private
from ..engine.capture.dummy import current_place, name_of, words
from ..engine.redirect import OwnDispatchMode, is_observed
from ..functional import autocast
from .logits import NO_LOSS, Logits, WithheldLogits

_FACTS = words("shape size dim ndim numel dtype device is_cpu is_cuda is_nested requires_grad")
_ON_THE_WAY = words("mul __rmul__ div add tanh float contiguous view reshape __getitem__")
# These read a tensor without asking its class, but they do ask a mode.
_CONSTRUCTORS = words("tensor as_tensor asarray new_tensor data")
UNSEEN_USE = "its logits go into TorchScript, torch.func or a constructor"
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
                    loss = lazy.logits.cross_entropy(*args[1:], **kwargs)
                    lazy.source.consumed = min(lazy.source.consumed, lazy.numel())
                    return loss
                if name in _ON_THE_WAY and not kwargs:
                    return lazy._derived(function, name, args)
        lazy.source.fill_in(f"its logits go through {name.strip('_')} ({current_place()})")
        return function(*args, **kwargs)

    def _derived(self, function: Any, name: str, args: tuple[Any, ...]) -> Tensor:
        # Stock has read a bias by now, so the caller may go on to edit it.
        args = (self, *(x.clone() if isinstance(x, Tensor) else x for x in args[1:]))
        logits = getattr(self.logits, name)(*args[1:])
        if logits is self.logits:
            return self
        # The hidden states have the layout of the real logits, so they show what a view can do.
        shares_memory = logits.hidden.untyped_storage() is self.logits.hidden.untyped_storage()
        is_view = name in ("view", "__getitem__") or (name == "reshape" and shares_memory)
        logits = logits if is_view else logits.contiguous()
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


class _UnseenUses(OwnDispatchMode):
    """TorchScript and torch.func reach the kernels without asking a tensor's class."""

    def __init__(self, source: "LazilyWithheld") -> None:
        super().__init__()
        self._source = source

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if LazyLogits in map(type, torch_private.tree_leaves((args, kwargs))):
            with enable_reentrant_dispatch(), torch_private.WithoutDispatchModes():
                self._source.fill_in(UNSEEN_USE)
        return op(*args, **(kwargs or {}))


class LazilyWithheld(WithheldLogits):
    def __init__(self, weight: Tensor, owners: Container[int]) -> None:
        super().__init__(weight, owners)
        self.state, self.why_computed = _autograd_state(), ""
        self._made: list[weakref.ref[LazyLogits]] = []  # each after those that it comes from
        self.consumed = math.inf  # the fewest logits that a fused loss has taken
        self._watching = contextlib.ExitStack()

    def __exit__(self, *error: Any) -> None:
        self._watching.close()
        super().__exit__(*error)

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = name_of(function)
        if name in _CONSTRUCTORS and LazyLogits in map(type, (*args, *(kwargs or {}).values())):
            self.fill_in(f"its logits go through {name} ({current_place()})")
        return super().__torch_function__(function, types, args, kwargs)

    def withhold(self, hidden: Tensor, *weights: Any) -> Any:
        if self.state != _autograd_state() or is_observed():
            return F.linear(hidden, *weights)
        if not any(type(x) is _UnseenUses for x in torch_private.dispatch_modes()):
            self._watching.enter_context(_UnseenUses(self))
        # The model's code may yet write to its hidden states.
        operands = autocast.narrow(hidden.clone(memory_format=torch.contiguous_format), *weights)
        return self.defer(Logits(self.losses, *operands), F.linear, operands, is_view=False)

    def defer(self, logits: Logits, function: Any, args: tuple[Any, ...], is_view: bool) -> Tensor:
        """A view is autograd's own, so that a later write to it reaches its base's gradient."""
        with torch_private.WithoutDispatchModes():
            if is_view:
                lazy = _as_plain_tensors(function, (), args)
            else:
                lazy = _Unfilled.apply(logits, *args)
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
        """A small part of them, such as the last token's, is a result that its caller wants."""
        return type(x) is LazyLogits and x.numel() >= self.consumed

    def finish(self) -> str | None:
        """No lazy tensor outlives the call, since the weights may change after it."""
        self.fill_in("its logits are kept, or lie in another object" if self.losses else NO_LOSS)
        return self.why_computed or super().finish()
