"""Copies of a caller's masks, which the kernels may save for the backward pass.

torch keeps a converted copy of a mask, or nothing, so a caller may edit it before that pass.
"""

import weakref
from typing import Any

import torch
from torch import Tensor

from ..backends.torch_private import version_of
from .routing import can_read, is_exporting

# By a mask's storage: how it was viewed and its copy, which lives only while a graph holds it.
# None marks a storage that no caller can reach.
_copies: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def _may_be_saved(mask: Tensor | None) -> bool:
    """A learned mask is saved as a weight is."""
    if mask is None or not torch.is_grad_enabled():
        return False
    return can_read(mask) and not mask.requires_grad


def own(mask: Any) -> Any:
    """Notes that we have made this mask, so that `kept` will not copy it."""
    if _may_be_saved(mask):
        _copies[mask.untyped_storage()] = None
    return mask


def distinct(mask: Tensor) -> Tensor:
    """With size 1 along each axis on which it only repeats itself."""
    return mask[tuple(slice(None if stride else 1) for stride in mask.stride())]


def _kept_when_compiling(mask: Any) -> Any:
    """Inductor would drop a clone, and keeps two negations."""
    if mask is None or mask.requires_grad or not torch.is_grad_enabled():
        return mask
    negate = torch.logical_not if mask.dtype == torch.bool else torch.neg
    return negate(negate(distinct(mask))).expand(mask.shape)


def kept(mask: Any) -> Any:
    """All the layers that are given one mask get one copy, for as long as it is not edited."""
    if torch.compiler.is_compiling() and not is_exporting():
        return _kept_when_compiling(mask)
    if not _may_be_saved(mask) or (known := _copies.get(mask.untyped_storage(), ())) is None:
        return mask
    once = distinct(mask)
    view = (version_of(mask), mask.dtype, mask.storage_offset(), once.shape, mask.stride())
    copy = known[1]() if known and known[0] == view else None
    # An edit through numpy leaves the version as it was.
    if copy is None or (mask.is_cpu and not torch.equal(copy, once)):
        copy = own(once.clone())
        _copies[mask.untyped_storage()] = view, weakref.ref(copy)
    return copy.expand(mask.shape)
