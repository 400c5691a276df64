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
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import enable_reentrant_dispatch

from ..backends import torch_private
from ..engine.capture.dummy import current_place
from ..engine.functions import name_of, words
from ..engine.plain import is_dense
from ..engine.redirect import OwnDispatchMode, is_observed
from ..functional import autocast
from .lazy_gradients import NOT_COMPUTED, FusedLoss, Placeholder, Step, aliases_of, follow, repeat
from .logits import NO_LOSS, Logits, WithheldLogits

_FACTS = words("shape size dim ndim numel dtype device is_cpu is_cuda is_nested requires_grad")
_ON_THE_WAY = words("mul __rmul__ div add tanh float contiguous view reshape __getitem__")
# These read a tensor without asking its class, but they do ask a mode.
_CONSTRUCTORS = words("tensor as_tensor asarray new_tensor data")
# These hand out a tensor's memory, to code whose writes no mode sees.
_EXPORTS = words("numpy __array__ __dlpack__ __cuda_array_interface__ data_ptr untyped_storage")
_UNSEEN_USE = "its logits go into TorchScript, torch.func or a constructor"
_as_plain_tensors: Any = nn.Parameter.__torch_function__  # runs an op, and asks no subclass


def _autograd_state() -> Any:
    return torch.is_grad_enabled(), torch_private.checkpoint_context()


class LazyLogits(Tensor):
    logits: Logits
    source: "LazilyWithheld"
    steps: tuple[Step, ...]  # from the head's product to the op that made it
    parents: tuple["LazyLogits", ...]  # what that op took: one, or none for the product
    is_view: bool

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
                    return lazy.source.fuse(lazy, args[1], kwargs)
                if name in _ON_THE_WAY and not kwargs:
                    return lazy._derived(function, name, args)
        lazy.source.fill_in(f"its logits go through {name.strip('_')} ({current_place()})")
        return function(*args, **kwargs)

    def _derived(self, function: Any, name: str, args: tuple[Any, ...]) -> Tensor:
        # Stock has read a bias by now, so the caller may go on to edit it.
        operands = tuple(x.clone() if isinstance(x, Tensor) else x for x in args[1:])
        logits = getattr(self.logits, name)(*operands)
        if logits is self.logits:
            return self
        # The hidden states have the layout of the real logits, so they show what a view can do.
        shares_memory = logits.hidden.untyped_storage() is self.logits.hidden.untyped_storage()
        is_view = name == "view" or (name in ("reshape", "__getitem__") and shares_memory)
        logits = logits if is_view else logits.contiguous()
        return self.source.defer(logits, function, (self,), operands, is_view)

    def fill_in(self) -> None:
        """As torch's lazy parameters do, it takes its values and becomes an ordinary tensor."""
        step, parents, is_view = self.steps[-1], self.parents, self.is_view
        vars(self).clear()
        self.__class__ = Tensor  # type: ignore[assignment]
        aliases = aliases_of((*parents, *step.operands))
        real = step.function(*aliases)
        self.data = real.detach()
        if real.requires_grad and name_of(step.function) == "tanh":
            repeat(self.grad_fn, step.function, parents)
        elif real.requires_grad and not is_view:
            follow(self.grad_fn, real, aliases)


class _UnseenUses(OwnDispatchMode):
    """TorchScript and torch.func reach the kernels without asking a tensor's class.

    This also sees a write to the head's weights, by whichever alias it comes.
    """

    def __init__(self, source: "LazilyWithheld") -> None:
        super().__init__()
        self._source = source

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_used = LazyLogits in map(type, torch_private.tree_leaves((args, kwargs)))
        is_edited = any(map(self._source.reads, torch_private.written_by(op, args, kwargs)))
        if is_used or is_edited:
            with enable_reentrant_dispatch(), torch_private.WithoutDispatchModes():
                if is_used:
                    self._source.fill_in(_UNSEEN_USE)
                if is_edited:
                    self._source.before_an_edit()
        return op(*args, **kwargs)


class LazilyWithheld(WithheldLogits):
    def __init__(self, weight: Tensor, owners: Container[int]) -> None:
        super().__init__(weight, owners)
        self.state, self.why_computed = _autograd_state(), ""
        self._made: list[weakref.ref[LazyLogits]] = []  # each after those that it comes from
        self._fused: list[FusedLoss] = []
        self._consumed = math.inf  # the fewest logits that a fused loss has taken
        self._memory: list[torch.UntypedStorage] = []  # of the weights
        self._watching = contextlib.ExitStack()

    def __exit__(self, kind: Any, error: Any, trace: Any) -> None:
        self._watching.close()
        super().__exit__(kind, error, trace)
        if kind is RuntimeError and torch_private.NO_ADDRESS in str(error) and self._made:
            raise RuntimeError(NOT_COMPUTED) from error  # torch's own words blame a compiler

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = name_of(function)
        if name in _CONSTRUCTORS and LazyLogits in map(type, (*args, *(kwargs or {}).values())):
            self.fill_in(f"its logits go through {name} ({current_place()})")
        if name in _EXPORTS and self.reads(args[0]):
            self.before_an_edit()
        if name == "grad_fn":  # a hook on a view's node would go unnoticed
            self._insist()
        return super().__torch_function__(function, types, args, kwargs)

    def withhold(self, hidden: Tensor, *weights: Any) -> Any:
        if self.state != _autograd_state() or is_observed():
            return F.linear(hidden, *weights)
        if not any(type(x) is _UnseenUses for x in torch_private.dispatch_modes()):
            self._watching.enter_context(_UnseenUses(self))
            # TorchScript would fuse a kernel for a placeholder, which reads the next one unseen.
            self._watching.enter_context(torch.jit.optimized_execution(False))
        # The model's code may yet write to its hidden states, or give a weight other `.data`.
        hidden = hidden.clone(memory_format=torch.contiguous_format)
        operands = autocast.narrow(hidden, *aliases_of(weights))
        self._memory += [x.untyped_storage() for x in operands[1:] if x is not None]
        return self.defer(Logits(self.losses, *operands), F.linear, (), operands, is_view=False)

    def _insist(self) -> None:
        for loss in self._fused:
            loss.insist()

    def before_an_edit(self) -> None:
        """Stock's logits keep their values then, while its backward pass reads the new weights."""
        self.fill_in(f"its head's weights may be edited during the call ({current_place()})")
        self._insist()

    def reads(self, x: Any) -> bool:
        """Whether this tensor shares its memory with the head's weights."""
        has_memory = is_dense(x) and x.layout == torch.strided
        return has_memory and any(x.untyped_storage() is memory for memory in self._memory)

    def defer(
        self, logits: Logits, function: Any, parents: Any, operands: Any, is_view: bool
    ) -> Tensor:
        """A view is autograd's own, so that a later write to it reaches its base's gradient."""
        with torch_private.WithoutDispatchModes():
            if is_view:
                lazy = _as_plain_tensors(function, (), (*parents, *operands))
            else:
                lazy = Placeholder.apply(logits, *parents, *operands)
        step = Step(function, operands, weakref.ref(lazy))
        lazy.__class__ = LazyLogits
        lazy.logits, lazy.source, lazy.parents, lazy.is_view = logits, self, parents, is_view
        lazy.steps = (*parents[0].steps, step) if parents else (step,)
        self._made.append(step.result)
        return lazy

    def fuse(self, lazy: LazyLogits, target: Tensor, options: dict[str, Any]) -> Tensor:
        loss = lazy.logits.cross_entropy(target, **options)
        self._consumed = min(self._consumed, lazy.numel())
        if not loss.requires_grad:
            return loss
        self._fused.append(FusedLoss(loss, lazy.steps, target, options))
        return self._fused[-1].value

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
            for loss in self._fused:
                loss.add_stocks_way()

    def is_withheld(self, x: Any) -> bool:
        """A small part of them, such as the last token's, is a result that its caller wants."""
        return type(x) is LazyLogits and x.numel() >= self._consumed

    def finish(self) -> str | None:
        """No lazy tensor outlives the call, since the weights may change after it."""
        self.fill_in("its logits are kept, or lie in another object" if self.losses else NO_LOSS)
        return self.why_computed or super().finish()
