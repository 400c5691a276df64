"""What a step's kernel is chosen from, and what it consists of."""

from collections.abc import Callable, Container, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...backends import ops
from ...backends.torch_private import entry_of
from ...functional import gradients
from ..ir.plan import Call, Named, Step, Value, value_of


def bare(name: str) -> Callable[..., Any]:
    """An op's C function, which may be called only below autograd."""
    return entry_of(getattr(ops, name).default)[0]


# The two ways into each forward op, such as `linear` or `add_norm`.
_OPS = {name.removesuffix("_forward"): name for name in gradients.DIFFERENTIABLE}
BARE = SimpleNamespace(**{key: bare(name) for key, name in _OPS.items()})
DIFFERENTIABLE = SimpleNamespace(**{key: gradients.DIFFERENTIABLE[x] for key, x in _OPS.items()})


class Setting(NamedTuple):
    """All that decides routes, besides a step's own dtypes. Sizes are rounded to a few classes."""

    device: torch.device
    autocast: torch.dtype | None
    mode: str
    training: bool  # whether gradients are on
    deterministic: bool
    batch: int
    queries: int
    mask: str  # "dense", "padded", "scored" or "packed"
    routes_as_training: bool = False  # true without gradients too, in a layer with adapters


class Site(NamedTuple):
    """Where a step stands."""

    setting: Setting
    entries: SimpleNamespace  # `BARE` or `DIFFERENTIABLE`
    dtypes: Named  # of its inputs, once autocast has cast them
    result_dtype: torch.dtype | None  # of the first
    width: int  # of the layer's input
    unread: Container[str] = ()  # its results that no step reads
    spent: Container[str] = ()  # its inputs that nothing else reads, which it may overwrite
    constants: Container[str] = ()  # its inputs that are the same on every call
    needs: Named = Named(())  # which inputs get a gradient from this kernel
    gradient_dtypes: Named = Named(())  # that the inputs' gradients are wanted in
    has_adjacent_weights: bool = False  # autocast's copies of its three weights lie end to end
    joins_gradients: bool = False  # those of query, key and value lie side by side

    def stand_in(self, name: str, *shape: int) -> Any:
        """A tensor with no memory, which the ops' own routing takes for that input."""
        if (dtype := getattr(self.dtypes, name)) is None:
            return None
        one = torch.empty((), dtype=dtype, device=self.setting.device)
        learns = self.setting.routes_as_training and dtype.is_floating_point
        return one.expand(shape).requires_grad_(learns)


class Kernel(NamedTuple):
    """`run` takes the step's inputs, a seed if it takes one, and then `constants`.

    It returns the step's results, and then `extras`, which only the backward pass reads.
    `backward(*saves, *gradients of the step's results)` gives the gradients of the step's inputs.
    `saves` names inputs, results, extras, "seed" and "dropout_p". A None among them stays None.
    """

    run: Callable[..., Any]
    constants: tuple[Any, ...] = ()  # a `Rate` among them is read anew on each call
    extras: tuple[str, ...] = ()
    takes_seed: bool = False
    backward: Callable[..., Sequence[Tensor | None]] | None = None
    saves: tuple[str | None, ...] = ()
    on_torch: bool = False  # autocast knows it, and keeps the weights that it has cast
    replays: bool = True  # what it does follows from its inputs' layouts


def general_kernel(op: Any, on_torch: bool = False) -> Kernel:
    """The op's own call, which takes any operands."""
    return Kernel(op, op.constants, on_torch=on_torch, replays=False)


class Row(NamedTuple):
    step: Step
    kernel: Kernel
    call: Call  # with the kernel's seed, and its further results
    site: Site | None = None
    saves: tuple[Value, ...] = ()
    reads: tuple[Value, ...] = ()  # whose gradients its backward pass takes, and uses up
    targets: Named = Named(())  # whose gradients it gives


def row_of(step: Step, kernel: Kernel, seed: Value = None, extras: Sequence[int] = ()) -> Row:
    inputs = (*step.inputs, *[seed] * kernel.takes_seed, *map(value_of, kernel.constants))
    named: dict[str | None, Value] = {None: None, "seed": seed}
    named |= zip(["dropout_p"], map(value_of, step.op.constants), strict=False)
    named |= zip(kernel.extras, extras, strict=True)
    for values in (step.outputs, step.inputs):  # a name that both have means the input
        named |= zip(values.names, values, strict=False)
    call = Call(kernel.run, inputs, (*step.outputs, *extras))
    return Row(step, kernel, call, saves=tuple(named[name] for name in kernel.saves))
