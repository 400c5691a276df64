"""A model picks its attention by a name in its config. Ours goes into a private copy."""

import copy
import functools
from collections.abc import Callable
from typing import Any

from torch import nn
from transformers import PreTrainedConfig

from ...nn.drop_in import STOCK as STOCK_CLASSES
from ...nn.drop_in import stock_type
from ..classes import subclass_in_disguise
from . import private

# Eager attention masks with a finite number, so a row with no visible key differs from SDPA's.
OURS = {"sdpa": "transformer_kernels", "eager": "transformer_kernels_eager"}
STOCK = {ours: stock for stock, ours in OURS.items()}


def held_in(model: nn.Module) -> dict[nn.Module, PreTrainedConfig]:
    holders = {module: vars(module).get("config") for module in model.modules()}
    return {m: config for m, config in holders.items() if isinstance(config, PreTrainedConfig)}


@functools.cache
def _eager_class(base: Any) -> Any:
    """transformers sets and saves `output_attentions` only under the name "eager".

    So a config of this class goes by that name for as long as the option is on.
    """

    def set_output_attentions(config: Any, value: bool) -> None:
        is_eager = private.implementation(config) in ("eager", OURS["eager"])
        if is_eager and (value or config.output_attentions):
            private.set_implementation(config, "eager" if value else OURS["eager"])
        base.output_attentions.fset(config, value)

    def equals(config: Any, other: object) -> bool:
        stock = object.__new__(base)
        vars(stock).update(vars(config))
        return stock == other

    members = {
        "__init__": base.__init__,
        "__eq__": equals,
        "__reduce_ex__": lambda config, protocol: (rebuild, (base,), vars(config)),
        "output_attentions": base.output_attentions.setter(set_output_attentions),
    }
    cls = subclass_in_disguise(base, members)
    STOCK_CLASSES[cls] = base
    return cls


def rebuild(base: type) -> Any:
    """Pickles of eager models call this function by name."""
    return object.__new__(_eager_class(base))


def switch(model: nn.Module, holders: list[nn.Module]) -> list[Callable[[], None]]:
    """The steps that give the model its own configs, with those of `holders` set to our name."""
    # Models built from one config share it. One deepcopy keeps the links between the copies.
    configs = held_in(model)
    copies = dict(zip(configs, copy.deepcopy(list(configs.values())), strict=True))
    for module in holders:
        config, name = copies[module], private.implementation(configs[module])
        private.set_implementation(config, OURS[name])
        if name == "eager":
            object.__setattr__(config, "__class__", _eager_class(stock_type(config)))
    return [functools.partial(setattr, m, "config", config) for m, config in copies.items()]


def restore(model: nn.Module) -> None:
    for config in held_in(model).values():
        object.__setattr__(config, "__class__", stock_type(config))
        if (name := private.implementation(config)) in STOCK:
            private.set_implementation(config, STOCK[name])
