"""How a module is swapped: its class becomes a generated subclass, and nothing else changes."""

import functools
from typing import Any

from torch import nn

from ..nn.drop_in import STOCK, __prepare_scriptable__
from .rule import Method, Rule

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
    cls = type(base)(base.__name__, (base,), {**names, "__doc__": base.__doc__, **members})
    # transformers gives a layer's subclass a wrapper of today's `forward`, blind to later patches.
    if "forward" in vars(cls) and "forward" not in members:
        delattr(cls, "forward")
    return cls


def _chain(rule: Rule, inner: Method) -> Method:
    return lambda module, /, *args, **kwargs: rule.run(module, inner, *args, **kwargs)


def _swapped_method(base: type, name: str, rules: tuple[Rule, ...]) -> Method:
    stock = inner = getattr(base, name)
    outer, *others = (rule for rule in rules if rule.method == name)
    for rule in (outer, *others):
        inner = rule.adapt(inner)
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
