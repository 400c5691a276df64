"""How a module is swapped: its class becomes a generated subclass, and nothing else changes."""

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


def _chain(rule: Rule, inner: Method) -> Method:
    return lambda module, *args, **kwargs: rule.run(module, inner, *args, **kwargs)


def _swapped_method(cls: type, base: type, name: str, rules: tuple[Rule, ...]) -> Method:
    stock = inner = getattr(base, name)
    outer, *others = (rule for rule in rules if rule.method == name)
    for rule in reversed(others):
        inner = _chain(rule, inner)

    @functools.wraps(stock)  # Trainer and generate read the signature
    def method(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        # The class may have been patched since, or a wrapper may still hold this after `restore`.
        if getattr(base, name) is not stock or not isinstance(self, cls):
            return getattr(base, name)(self, *args, **kwargs)
        return outer.run(self, inner, *args, **kwargs)

    return method


def rebuild(base: type, rules: tuple[Rule, ...]) -> Any:
    """Pickles of swapped modules call this function by name."""
    return object.__new__(swapped_class(base, rules))


@functools.cache
def _generate(base: type, rules: tuple[Rule, ...], *stock_methods: Method) -> Any:
    def __reduce_ex__(self: Any, protocol: int) -> tuple[Any, ...]:
        return (rebuild, (base, rules), self.__getstate__())

    cls = subclass_in_disguise(base, {"__reduce_ex__": __reduce_ex__})
    for name in {rule.method for rule in rules}:
        setattr(cls, name, _swapped_method(cls, base, name, rules))
    _SWAPS[cls] = (base, rules)
    return cls


def swapped_class(base: type, rules: tuple[Rule, ...]) -> Any:
    """The first rule is the outermost."""
    return (
        _generate(base, rules, *(getattr(base, rule.method) for rule in rules)) if rules else base
    )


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
