"""Whether a module is plain: calling it runs its class's own code on ordinary weights.

A module that is not plain must be called and never read. That is what keeps hooks, adapters, and
quantised or sharded layers from being bypassed. quantised.py has the formats that are exceptions.
"""

import operator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from ..backends import torch_private
from .libraries import is_trusted_module, written_in
from .state import OWN_FORWARDS, STOCK

# transformers leaves these installed once outputs have been asked for. They do nothing until then.
COLLECTOR_HOOKS = "transformers.utils.output_capturing"
FSDP_HOOKS = "torch.distributed.fsdp"
_TOKEN_WISE = (
    "torch.nn.modules.linear",
    "torch.nn.modules.dropout",
    "transformers.pytorch_utils",
    "peft.tuners.lora.layer",
)


def is_dense(x: object) -> bool:
    """An ordinary tensor: not nested, not a subclass and not a tracer's proxy."""
    return type(x) in (Tensor, nn.Parameter) and not x.is_nested  # type: ignore[attr-defined]


def own_class(module: nn.Module | type) -> Any:
    """The module's class, beneath ours and any that FSDP derived."""
    bases = (module if isinstance(module, type) else type(module)).__mro__
    return next(
        x for x in bases if not (x in STOCK or x.__module__.startswith("torch.distributed"))
    )


def why_not_plain(module: nn.Module, weights: bool = True, sharding: bool = True) -> str | None:
    """Looks at this module and not at its children.

    Without `weights`, it asks only whether other code sees the module's arguments and results.
    Without `sharding`, FSDP does not count: it gathers a module's weights before the call.
    """
    harmless = (COLLECTOR_HOOKS,) if sharding else (COLLECTOR_HOOKS, FSDP_HOOKS)
    if torch_private.has_hooks_besides(module, harmless):
        return "has hooks"
    if "forward" in vars(module):
        return "has its forward replaced, as offloading and sharding do"
    if torch_private.is_compiled(module):
        return "is compiled"
    cls = type(module)
    if not is_trusted_module(written_in(cls.__call__)):
        return "has a patched class"
    if any(
        vars(base).get("forward") is not OWN_FORWARDS.get(base)
        for base in cls.__mro__
        if base in OWN_FORWARDS
    ):
        return "has a patched class"
    return why_unusual_weights(module, sharding) if weights else None


def why_unusual_weights(module: nn.Module, sharding: bool = True) -> str | None:
    if parametrize.is_parametrized(module):
        return "is parametrized"
    for x in module.parameters(recurse=False):
        sharded = not sharding and type(x).__name__ == "DTensor"
        if not ((is_dense(x) or sharded) and x.is_floating_point()):
            return "has a quantised or sharded weight"
        if x.layout != torch.strided:
            return "has a sparse weight"
    return None


def has_fsdp(model: nn.Module) -> bool:
    """Its weights are then sharded between calls, and whole while their own layer runs."""
    return any(
        x.__module__.startswith(FSDP_HOOKS) for m in model.modules() for x in type(m).__mro__
    )


def is_token_wise(layer: nn.Module, path: str) -> bool:
    """Whether a child that is called as it is treats each token alone, and nothing watches it.

    Any other layer, such as one that quantises by a whole batch's range, could let padding reach
    a real token.
    """
    child = operator.attrgetter(path)(layer)  # an activation may be a function
    if not isinstance(child, nn.Module):
        return False
    for part in child.modules():
        home = written_in(type(part).forward)
        known = isinstance(part, (nn.ModuleDict, nn.ParameterDict)) or home in _TOKEN_WISE
        if not known or why_not_plain(part, sharding=False):
            return False
    return True
