"""Tells a model's blocks from what holds them, by their shape and never by a name."""

import sys
from typing import Any

from torch import nn

from ..backends import torch_private


def is_pretrained(module: object) -> bool:
    """A model of transformers' implies that they are imported, so this never imports them."""
    library = sys.modules.get("transformers.modeling_utils")
    cls = module if isinstance(module, type) else type(module)
    return library is not None and issubclass(cls, library.PreTrainedModel)


def is_projection(module: Any) -> bool:
    """Or an adapter or a quantised layer in the place of one."""
    return hasattr(module, "out_features") or type(module).__name__ == "Conv1D"


def is_experts(module: nn.Module) -> bool:
    """Whether it holds the weights of a mixture of experts in stacks, as transformers does."""
    weights = torch_private.member_tables(module)[1]
    return "down_proj" in weights and getattr(weights["down_proj"], "ndim", 0) == 3


def _projections(module: nn.Module) -> int:
    if isinstance(module, nn.MultiheadAttention) or is_experts(module):
        return 2
    return 1 if is_projection(module) else sum(map(_projections, module.children()))


def is_stack(module: nn.Module) -> bool:
    if not isinstance(module, (nn.ModuleList, nn.Sequential)):
        return False
    layers = list(torch_private.member_tables(module)[0].values())
    alike = len({type(layer).__name__.removeprefix("FSDP") for layer in layers}) == 1
    return alike and all(layer is not None and _projections(layer) >= 2 for layer in layers)


def is_block(module: nn.Module) -> bool:
    """A layer, or an attention or a feed-forward by itself. The loop over layers is not one."""
    if _projections(module) < 2 or is_experts(module) or type(module).forward is nn.Module.forward:
        return False
    return not any(is_pretrained(part) or is_stack(part) for part in module.modules())


def layers_of(model: nn.Module) -> dict[str, nn.Module]:
    """The blocks in its lists, by path."""
    found = {}
    for name, child in torch_private.member_tables(model)[0].items():  # a shared one, each time
        if child is None:
            continue
        if isinstance(model, nn.ModuleList) and is_block(child):
            found[name] = child
        elif not is_block(child):
            found |= {f"{name}.{path}": layer for path, layer in layers_of(child).items()}
    return found
