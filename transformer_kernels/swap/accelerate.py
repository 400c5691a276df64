"""`accelerate` and `restore`."""

import inspect
import warnings
from typing import Any, TypeVar

import torch
from torch import nn

from ..engine.libraries import written_in
from ..engine.state import STATE, CudaGraphs, FusedLoss, Options, SkipPadding, State, stock_type
from ..engine.structure import is_block, is_pretrained, is_projection
from .generated import (
    generated_class,
    is_accelerated,
    torch_layer_of,
    unswapped_class,
    why_not_subclassable,
)

Model = TypeVar("Model", bound=nn.Module)
_REDIRECTED = (nn.LayerNorm, nn.RMSNorm, nn.Dropout, nn.MultiheadAttention)


def require_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        hint = ": pass its .model" if isinstance(getattr(model, "model", None), nn.Module) else ""
        raise TypeError(f"model must be a torch.nn.Module, not a {type(model).__name__}{hint}")


def is_ours(module: nn.Module) -> bool:
    """Whether the module is one of `tk.nn`, and so fused as it is."""
    return not isinstance(module, torch.jit.ScriptModule) and written_in(
        type(module).forward
    ).startswith("transformer_kernels.nn.")


def _outermost(module: nn.Module) -> list[nn.Module]:
    """A list has no `forward` of its own, and a compiled wrapper must keep its class."""
    if inspect.getattr_static(type(module), "forward") is nn.Module.forward:
        return [found for child in module.children() for found in _outermost(child)]
    return [module]


def modules_to_swap(model: nn.Module) -> list[nn.Module]:
    outermost = _outermost(model)

    def is_wanted(module: nn.Module) -> bool:
        is_torchs = torch_layer_of(stock_type(module)) is not None
        return module in outermost or is_torchs or is_pretrained(module) or is_block(module)

    return [module for module in model.modules() if is_wanted(module) and not is_ours(module)]


def _graph_owners(module: nn.Module) -> list[nn.Module]:
    """A Hugging Face model inside a wrapper gets the graphs, since `generate` calls it directly."""
    if is_pretrained(module):
        return [module]
    return [found for child in module.children() for found in _graph_owners(child)]


def _check(model: nn.Module, options: Options) -> None:
    for name, word in {
        "skip_padding": "auto",
        "fused_loss": "always",
        "cuda_graphs": "auto",
    }.items():
        value = getattr(options, name)
        if not (isinstance(value, bool) or (isinstance(value, str) and value == word)):
            raise ValueError(f"{name} must be {word!r}, True or False, not {value!r}")
    if pretrained := [module for module in model.modules() if is_pretrained(module)]:
        from ..huggingface import models

        models.check(pretrained, options)
    elif options.skip_padding is True:
        raise ValueError("skip_padding=True needs a Hugging Face model")
    elif options.fused_loss:
        raise ValueError("fused_loss=True needs a Hugging Face causal or masked language model")


def accelerate(
    model: Model,
    *,
    skip_padding: SkipPadding = "auto",
    fused_loss: FusedLoss = False,
    cuda_graphs: CudaGraphs = "auto",
) -> Model:
    """Swaps the fused kernels into `model`, in place, and returns it. It stays the same model.

    `skip_padding` runs a stack of layers on its real tokens alone, which changes the hidden states
    at padded positions. "auto" does so only where no returned value can change. True always does,
    and returns zeros there. False never does.

    `fused_loss` makes a language model compute its loss without holding all the logits. A call
    with labels then returns none: in training mode with True, and in eval mode too with "always".

    `cuda_graphs` replays steps of generation, and calls of inference that repeat their shapes, from
    captured CUDA graphs. "auto" does so on a card that has passed `transformer-kernels check`, for
    short calls of a library's code, in 2% of the card's memory. True does so wherever it can.
    Other calls run normally, and `explain` says why.

    A second call applies its own options, and takes in modules added since the first.
    """
    require_module(model)
    options = Options(skip_padding, fused_loss, cuda_graphs)
    # All that can fail comes before the first change.
    _check(model, options)
    gets_a_class = _outermost(model) == [model] and not (
        is_ours(model) or why_not_subclassable(model)
    )
    if cuda_graphs is True and not (gets_a_class or _graph_owners(model)):
        raise ValueError(f"cuda_graphs=True cannot be applied to this {type(model).__name__}")
    swap_in(model, options)
    parts = list(model.modules())
    has_work = any(is_projection(x) or isinstance(x, _REDIRECTED) for x in parts)
    if not (has_work and any(is_accelerated(x) or is_ours(x) for x in parts)):
        warnings.warn(
            f"accelerate found nothing to swap in this {type(model).__name__}: see tk.explain",
            stacklevel=2,
        )
    return model


def swap_in(model: nn.Module, options: Options) -> None:
    classes: dict[nn.Module, Any] = {}
    for module in modules_to_swap(model):
        cls: Any = type(module)
        if is_accelerated(module) or not why_not_subclassable(module):
            classes[module] = cls if is_accelerated(module) else generated_class(cls)
    graph_owners = _graph_owners(model) or [model]
    for module in model.modules():
        if module in classes:
            object.__setattr__(module, "__class__", classes[module])
            own = options if module in graph_owners else options._replace(cuda_graphs=False)
            vars(module)[STATE] = State(id(module), own)
            _renew_head(module, adopts=True)
        elif is_accelerated(module):  # it was the outermost module of an earlier call
            _unswap(module)


def _renew_head(module: nn.Module, adopts: bool) -> None:
    """For a model that has TRL's head already."""
    if "forward" in vars(module) and is_pretrained(module):
        from ..huggingface.trl_head import adopted, released

        vars(module)["forward"] = (adopted if adopts else released)(module.forward)


def _unswap(module: nn.Module) -> None:
    _renew_head(module, adopts=False)
    object.__setattr__(module, "__class__", unswapped_class(type(module)))
    vars(module).pop(STATE, None)


def restore(model: Model) -> Model:
    """Undoes `accelerate`, in place, and returns the model."""
    require_module(model)
    for module in model.modules():
        _unswap(module)
    return model
