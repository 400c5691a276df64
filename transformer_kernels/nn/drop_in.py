"""Which of our classes stands for which of torch's.

A drop-in's `forward` uses nothing that torch's class lacks, so `accelerate` can run it on that too.
"""

import functools
from typing import Any, TypeVar

from torch import nn

from ..engine.state import OWN_FORWARDS, STATE, STOCK, stock_type

Class = TypeVar("Class", bound=type)

DROP_INS: dict[type, Any] = {}  # from torch's class to ours


def __getstate__(module: nn.Module) -> dict[str, Any]:
    """No copy or pickle holds a binding."""
    return {name: x for name, x in nn.Module.__getstate__(module).items() if name != STATE}


def __prepare_scriptable__(module: nn.Module) -> nn.Module:
    """TorchScript compiles source code, so it is handed stock classes on the same weights."""
    cls: Any = stock_type(module)
    stock = object.__new__(cls)
    vars(stock).update(vars(module))
    vars(stock).pop(STATE, None)
    for name, value in vars(module).items():
        if isinstance(value, dict):  # TorchScript replaces children in place
            vars(stock)[name] = value.copy()
    for name, child in module.named_children():
        stock.add_module(name, __prepare_scriptable__(child))
    return stock


def drop_in(cls: Class) -> Class:
    """Registers a subclass of a torch layer. The layers that its constructor makes become ours."""
    stock = cls.__mro__[1]
    DROP_INS[stock], STOCK[cls], OWN_FORWARDS[cls] = cls, stock, vars(cls).get("forward")

    @functools.wraps(stock.__init__)  # type: ignore[misc]
    def __init__(self: nn.Module, *args: Any, **kwargs: Any) -> None:
        stock.__init__(self, *args, **kwargs)  # type: ignore[misc]
        given = [x for x in (*args, *kwargs.values()) if isinstance(x, nn.Module)]
        users_own = {module for x in given for module in x.modules()}
        for module in self.modules():
            if type(module) in DROP_INS and module not in users_own:
                module.__class__ = DROP_INS[type(module)]

    cls.__init__ = __init__  # type: ignore[misc]
    cls.__getstate__ = __getstate__  # type: ignore[assignment, method-assign]
    cls.__prepare_scriptable__ = __prepare_scriptable__  # type: ignore[attr-defined]
    return cls
