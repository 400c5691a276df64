"""What trainers put around a module: mixed precision, TRL's head, and a hook for checkpointing.

None of them reads what the module is given or returns, so they do not count as a user's code.
"""

from types import FunctionType, MethodType
from typing import Any

import torch
from torch import nn

from ..backends.torch_private import FORWARD_HOOKS
from ..engine.libraries import written_in
from ..engine.plain import own_class
from . import trl_head
from .checkpointing import asks_for_gradients

# accelerate's mixed precision is torch's autocast, inside these two that widen its results.
_WIDENING, _AUTOCAST = "accelerate.utils.operations", "torch.amp.autocast_mode"


def _beneath(function: Any) -> Any:
    """What a known wrapper calls, or None for any other function."""
    if trl_head.is_head(head := trl_head.head_beneath(function)):
        return trl_head.forward_beneath(head)
    code = function if type(function) is FunctionType else type(function).__call__
    is_known = written_in(code) in (_WIDENING, _AUTOCAST)
    return getattr(function, "__wrapped__", None) if is_known else None


def _wrappers_of(module: nn.Module) -> list[Any] | None:
    """From the outermost on. None unless all are known, and lead to the module's own `forward`."""
    found: list[Any] = []
    function = vars(module).get("forward")
    while function is not None:
        if type(function) is MethodType:
            if function.__self__ is not module:  # as in a deep copy of a model with TRL's head
                return None
            function = function.__func__
        if function in (type(module).forward, own_class(module).forward):
            return found
        found.append(function)
        function = _beneath(function)
    return None


def autocast_around(module: nn.Module) -> torch.dtype | None:
    """The dtype of the autocast that a wrapper turns on for each call."""
    wrappers = [x for x in _wrappers_of(module) or () if written_in(x) == _AUTOCAST]
    held = [cell.cell_contents for x in wrappers[-1:] for cell in x.__closure__]
    return next((x.fast_dtype for x in held if isinstance(x, torch.autocast)), None)


def as_before_training(module: nn.Module) -> nn.Module:
    """A stand-in without those additions, for asking whether the module is otherwise plain."""
    own = dict(vars(module))
    if _wrappers_of(module) is not None:
        del own["forward"]
    for key in FORWARD_HOOKS:
        own[key] = {at: x for at, x in own[key].items() if not asks_for_gradients(x)}
    stand_in = object.__new__(type(module))
    vars(stand_in).update(own)
    return stand_in
