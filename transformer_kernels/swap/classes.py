"""How a module is swapped: its class becomes a generated subclass, and nothing else changes."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import nn

from ..nn.drop_in import STOCK, __prepare_scriptable__

Method = Callable[..., Any]


class Unfit(Exception):
    """A rule does not apply. The message is the reason that `explain` gives."""


@dataclass(frozen=True)
class Rule:
    """A faster way to run one method. Rules hold no tensors and no modules, only paths to them."""

    label: ClassVar[str]  # empty for a rule that only assists another
    drops_logits: ClassVar[bool] = False

    @property
    def method(self) -> str:
        return "forward"

    @property
    def zeroes_padding(self) -> bool:
        return False

    def run(self, module: Any, stock: Method, /, *args: Any, **kwargs: Any) -> Any:
        """`stock(module, ...)` is the method that this one stands in for."""
        raise NotImplementedError

    def obstacle(self, module: Any) -> str | None:
        """Why `run` would now call `stock`, whatever its input."""
        return None

    def covers(self) -> tuple[str, ...]:
        """The paths of the modules whose work this rule does."""
        return ()


_GENERATED: set[type] = set()


def author(module: nn.Module | type) -> Any:
    """The class whose `forward` the module runs, beneath ours and any that FSDP derived."""
    for cls in (module if isinstance(module, type) else type(module)).__mro__:
        derived = cls in _GENERATED or cls.__module__.startswith("torch.distributed.fsdp")
        if "forward" in vars(cls) and not derived:
            return cls
    return nn.Module


def rules_of(module: nn.Module) -> tuple[Rule, ...]:
    return getattr(type(module), "_tk_rules", ())


def subclass_in_disguise(base: type, members: dict[str, Any]) -> Any:
    """Other libraries look classes up by name, module and `str`, so these stay the base's."""
    names = {"__module__": base.__module__, "__qualname__": base.__qualname__}
    return type(base)(base.__name__, (base,), {**names, "__doc__": base.__doc__, **members})


def _chain(rule: Rule, inner: Method) -> Method:
    return lambda module, /, *args, **kwargs: rule.run(module, inner, *args, **kwargs)


def _swapped_method(base: type, name: str, rules: tuple[Rule, ...]) -> Method:
    stock = inner = getattr(base, name)
    outer, *others = (rule for rule in rules if rule.method == name)
    for rule in reversed(others):
        inner = _chain(rule, inner)

    @functools.wraps(stock)  # Trainer and generate read the signature
    def method(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        # The class may have been patched since, or a wrapper may still hold this after `restore`.
        if getattr(base, name) is not stock or not hasattr(type(self), "_tk_rules"):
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

    members: dict[str, Any] = {
        hook.__name__: hook for hook in (__reduce_ex__, __prepare_scriptable__)
    }
    members |= {rule.method: _swapped_method(base, rule.method, rules) for rule in rules}
    cls = subclass_in_disguise(base, {**members, "_tk_rules": rules})
    _GENERATED.add(cls)
    STOCK[cls] = base
    return cls


def swapped_class(base: type, rules: tuple[Rule, ...]) -> Any:
    """The first rule is the outermost."""
    return (
        _generate(base, rules, *(getattr(base, rule.method) for rule in rules)) if rules else base
    )


def unswapped_class(cls: type) -> Any:
    """FSDP and parametrizations derive classes at run time, so ours may sit among the bases."""
    if cls in _GENERATED:
        return STOCK[cls]
    if not any(base in _GENERATED for base in cls.__mro__):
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
