"""The kind of a call: all that a plan may depend on in its arguments, and no length or value."""

import operator
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...functional import routing
from ...functional.autocast import autocast_dtype
from ..collectors import Collector
from ..ir.masks import Mask
from .forms import Example

LAYER_INDEX = "layer_idx"  # transformers' name for a layer's place in a cache
NONE = ("value", None, type(None))  # the kind of an absent argument
FALSE = ("value", False, bool)
BY_VALUE = frozenset({type(None), bool, str, float, torch.dtype})


class Signature(NamedTuple):
    positional: int
    keywords: tuple[str, ...]
    arguments: tuple[Any, ...]  # from `describe`
    width: int  # of the first
    one_query: bool  # with a cache, for which attention's code takes another path
    device: torch.device
    autocast: torch.dtype | None
    mode: str
    child_results: tuple[Any, ...] = ()  # by path, as an earlier call of this kind has shown them
    examples: tuple[Example, ...] = ()  # from such a call too
    collectors: tuple[Collector, ...] = ()  # that the plan is to report to


def _ends_on_a_length(x: Tensor, input: Any) -> bool:
    """As positions do, and a bias with a row for each head of each sequence."""
    if not (x.dtype.is_floating_point or x.dtype.is_complex):
        return True
    return x.shape[1] == 1 and getattr(input, "ndim", 0) == 3 and x.shape[0] > input.shape[0]


def describe(values: Iterable[Any], leaves: list[Any], layer_index: int | None) -> tuple[Any, ...]:
    """A tuple for each value, which starts with a word for its kind. Fills `leaves` in order."""
    kinds: list[Any] = []
    for x in values:
        kind = type(x)
        if kind is tuple:
            kinds.append(("tuple", describe(x, leaves, layer_index)))
            continue
        leaves.append(x)
        if kind in BY_VALUE or (kind is int and x <= 1):
            kinds.append(("value", x, kind))  # True equals 1
        elif (kind is Tensor or kind is nn.Parameter) and not x.is_nested:
            # Of tokens, the features. Of a mask or a bias, the heads.
            rank = len(shape := x.shape)
            size = shape[-1] if rank == 3 else shape[1] if rank == 4 else 0
            # The first two tests spare the usual call a Python frame for each argument.
            if (
                rank == 3
                and (shape[1] == 1 or not x.dtype.is_floating_point)
                and _ends_on_a_length(x, leaves[0])
            ):
                size = 0
            kinds.append(("tensor", x.dtype, rank, operator.index(size)))
        elif kind is Mask:
            kinds.append(("mask", x.dtype, x.implied_causal))
        elif hasattr(kind, "get_seq_length"):
            updated = getattr(x, "is_updated", None)
            kinds.append(
                ("cache", kind, None if updated is None else bool(updated.get(layer_index)))
            )
        elif kind is list and [*map(type, x)] == [Tensor, Tensor]:  # as cosines and sines are
            kinds.append(("list", describe(x, leaves, layer_index)))
        else:
            kinds.append(("opaque", kind))
    return tuple(kinds)


def flattened(kinds: Iterable[Any]) -> list[Any]:
    """One for each leaf. A list is one as well as its items, so that it can be handed on."""
    found: list[Any] = []
    for kind in kinds:
        found += [] if kind[0] == "tuple" else [kind]
        found += flattened(kind[1]) if kind[0] in ("tuple", "list") else []
    return found


def layer_index_of(module: nn.Module) -> int | None:
    for part in module.modules():
        if isinstance(index := getattr(part, LAYER_INDEX, None), int):
            return index
    return None


def signature_of(
    args: tuple[Any, ...], kwargs: dict[str, Any], leaves: list[Any], layer_index: int | None
) -> tuple[Any, ...] | None:
    """A `Signature`, as a plain tuple for speed. None if the first argument is not tokens."""
    kinds = describe((*args, *kwargs.values()), leaves, layer_index)
    if not kinds or kinds[0][0] != "tensor":
        return None
    x, (_, dtype, rank, _) = leaves[0], kinds[0]
    if not (dtype.is_floating_point and rank and x.numel()):
        return None
    one_query = False
    if rank > 1 and x.shape[-2] == 1:
        one_query = "cache" in [kind[0] for kind in kinds]
    width, mode = operator.index(x.shape[-1]), routing.current_mode()
    return len(args), tuple(kwargs), kinds, width, one_query, x.device, autocast_dtype(x), mode
