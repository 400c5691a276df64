"""Runs a module's own code with stand-ins for some of its attributes."""

import functools
from typing import Any

from ..nn.drop_in import STOCK
from .classes import subclass_in_disguise


@functools.cache
def _alias_class(cls: type, names: tuple[str, ...]) -> Any:
    # A slot is found before anything in the instance's dictionary.
    handle = subclass_in_disguise(cls, {"__slots__": names})
    STOCK[handle] = STOCK.get(cls, cls)
    return handle


def alias(module: Any, stand_ins: dict[str, Any]) -> Any:
    """A second handle on the module's state, through which some attributes read differently.

    A stock `forward` that runs on it calls the stand-ins. No other caller, and no other thread,
    sees them.
    """
    cls: Any = type(module)
    handle = object.__new__(_alias_class(cls, tuple(stand_ins)))
    object.__setattr__(handle, "__dict__", module.__dict__)
    for name, stand_in in stand_ins.items():
        object.__setattr__(handle, name, stand_in)
    return handle
