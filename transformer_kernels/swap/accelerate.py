"""`accelerate` and `restore`."""

import warnings
from typing import TypeVar

from torch import nn

from ..nn.drop_in import stock_type
from . import graphs
from .classes import swapped_class, unswapped_class
from .plan import SkipPadding, is_huggingface, make_plan

Model = TypeVar("Model", bound=nn.Module)


def require_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        hint = ": pass its .model" if isinstance(getattr(model, "model", None), nn.Module) else ""
        raise TypeError(f"model must be a torch.nn.Module, not a {type(model).__name__}{hint}")


def accelerate(
    model: Model,
    *,
    skip_padding: SkipPadding = "auto",
    fused_loss: bool = False,
    cuda_graphs: bool = False,
) -> Model:
    """Swaps the fused kernels into `model`, in place, and returns it. It stays the same model.

    `skip_padding` runs an encoder on its real tokens alone, which changes the hidden states at
    padded positions. "auto" does so only where no returned value can change. True always does,
    and returns zeros there. False never does.

    `fused_loss` makes a language model compute its loss without holding all the logits. A call
    with labels then returns none.

    `cuda_graphs` replays calls of inference that repeat their shapes from captured CUDA graphs.
    Other calls run normally, and `explain` says why.

    A second call applies its own options, and takes in modules added since the first.
    """
    require_module(model)
    if skip_padding != "auto" and not isinstance(skip_padding, bool):
        raise ValueError(f"skip_padding must be 'auto', True or False, not {skip_padding!r}")
    # All that can fail comes before the first change.
    plan = make_plan(model, skip_padding, fused_loss)
    if cuda_graphs:
        graphs.extend(plan.rules, model)
    classes = {m: swapped_class(stock_type(m), tuple(rules)) for m, rules in plan.rules.items()}
    if not any(plan.rules.values()) and len(plan.rules) == len(list(model.modules())):
        warnings.warn(
            f"accelerate found nothing to swap in this {type(model).__name__}: see tk.explain",
            stacklevel=2,
        )
    graphs.drop_graphs(model)
    for module, cls in classes.items():
        object.__setattr__(module, "__class__", cls)
    for step in plan.steps:
        step()
    return model


def restore(model: Model) -> Model:
    """Undoes `accelerate`, in place, and returns the model."""
    require_module(model)
    graphs.drop_graphs(model)
    for module in model.modules():
        object.__setattr__(module, "__class__", unswapped_class(type(module)))
    if is_huggingface(model):
        from . import huggingface

        huggingface.restore(model)
    return model
