"""How a module is swapped: it takes a generated subclass of its own class, and nothing else changes."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import nn

Method = Callable[..., Any]


class Unfit(Exception):
    """A rule does not apply. The message is the reason that `explain` gives."""


@dataclass(frozen=True)
class Rule:
    """A faster way to run one method. Rules hold no tensors and no modules, only paths to them."""

    label: ClassVar[str]

    @property
    def method(self) -> str:
        return "forward"

    @property
    def zeroes_padding(self) -> bool:
        return False

    def run(self, module: Any, stock: Method, *args: Any, **kwargs: Any) -> Any:
        """`stock(module, ...)` is the method that this one stands in for."""
        raise NotImplementedError

    def obstacle(self, module: Any) -> str | None:
        """Why `run` would now call `stock`, whatever its input."""
        return None

    def covers(self) -> tuple[str, ...]:
        """The paths of the modules whose work this rule does."""
        return ()


_SWAPS: dict[type, tuple[type, tuple[Rule, ...]]] = {}


def stock_type(module: object) -> type:
    swap = _SWAPS.get(type(module))
    return type(module) if swap is None else swap[0]


def rules_of(module: nn.Module) -> tuple[Rule, ...]:
    return next((_SWAPS[cls][1] for cls in type(module).__mro__ if cls in _SWAPS), ())


def subclass_in_disguise(base: type, members: dict[str, Any]) -> Any:
    """Other libraries look classes up by name, module and `str`, so these stay the base's."""
    names = {"__module__": base.__module__, "__qualname__": base.__qualname__}
    return type(base)(base.__name__, (base,), {**names, "__doc__": base.__doc__, **members})


def _wrap(rule: Rule, stock: Method) -> Method:
    @functools.wraps(stock)  # Trainer and generate read the signature
    def method(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return rule.run(self, stock, *args, **kwargs)

    return method


def rebuild(base: type, rules: tuple[Rule, ...]) -> Any:
    """Pickles of swapped modules call this function by name."""
    return object.__new__(swapped_class(base, rules))


@functools.cache
def swapped_class(base: type, rules: tuple[Rule, ...]) -> Any:
    """The first rule is the outermost."""
    if not rules:
        return base

    def __reduce_ex__(self: Any, protocol: int) -> tuple[Any, ...]:
        return (rebuild, (base, rules), self.__getstate__())

    members: dict[str, Method] = {"__reduce_ex__": __reduce_ex__}
    for rule in reversed(rules):
        members[rule.method] = _wrap(rule, members.get(rule.method) or getattr(base, rule.method))
    cls = subclass_in_disguise(base, members)
    _SWAPS[cls] = (base, rules)
    return cls


def unswapped_class(cls: type) -> Any:
    """FSDP and parametrizations derive classes at run time, so ours may sit among the bases."""
    if cls in _SWAPS:
        return _SWAPS[cls][0]
    if not any(base in _SWAPS for base in cls.__mro__):
        return cls
    return type(cls)(cls.__name__, tuple(map(unswapped_class, cls.__bases__)), dict(vars(cls)))


@functools.cache
def _alias_class(cls: type, names: tuple[str, ...]) -> Any:
    # A slot is found before anything in the instance's dictionary.
    return subclass_in_disguise(cls, {"__slots__": names})


def alias(module: nn.Module, stand_ins: dict[str, Any]) -> Any:
    """A second handle on the module's state, through which some attributes read differently.

    A stock `forward` that runs on it calls the stand-ins. No other caller, and no other thread,
    sees them.
    """
    handle = object.__new__(_alias_class(type(module), tuple(stand_ins)))
    object.__setattr__(handle, "__dict__", module.__dict__)
    for name, stand_in in stand_ins.items():
        object.__setattr__(handle, name, stand_in)
    return handle
