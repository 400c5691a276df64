"""Small arguments for a dummy layer, made from a call's signature."""

import functools
import inspect
from collections import defaultdict
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from ...backends.torch_private import WithoutFunctionModes
from ..ir.plan import Argument, Member
from ..runtime.signature import Signature
from .dummy import Unfit, noise


class Sizes(NamedTuple):
    batch: int
    queries: int
    past: int  # tokens in the cache
    memory: int  # the other sequence's length

    @property
    def keys(self) -> int:
        return self.past + self.queries


def sizes_for(signature: Signature, has_cache: bool) -> tuple[Sizes, Sizes]:
    """Each size moves differently between the two, so a number that follows one can be told."""
    queries = (1, 1) if signature.one_query else (4, 7)
    return Sizes(2, queries[0], 5 * has_cache, 3), Sizes(3, queries[1], 4 * has_cache, 8)


class OpaqueWasUsed(Unfit):
    pass


class Opaque:
    """A value that the layer may hand on, and must not look at."""

    source: Argument | Member
    name: str

    def __init__(self, source: Argument | Member, name: str) -> None:
        self.__dict__.update(source=source, name=name)

    def _refuse(self, *args: Any) -> NoReturn:
        raise OpaqueWasUsed(f"it computes with {self.name}")

    __getattr__ = __bool__ = __index__ = __float__ = __eq__ = __lt__ = __gt__ = _refuse
    __le__ = __ge__ = __add__ = __radd__ = __sub__ = __mul__ = __mod__ = __floordiv__ = _refuse
    __getitem__ = __iter__ = __call__ = __hash__ = _refuse


Report = Callable[..., None]  # takes what a cache did, its arguments, and its result


class _Cache:
    """Works as a cache of `length` tokens does, and reports each use."""

    def __init__(self, source: Any, length: int, samples: "Samples") -> None:
        self.__dict__.update(source=source, length=length, samples=samples)

    def __getattribute__(self, name: str) -> Any:
        known = name in vars(_Cache) or name in object.__getattribute__(self, "__dict__")
        if not (known or name.startswith("__")):
            raise Unfit(f"it uses its cache's {name}")
        return object.__getattribute__(self, name)

    def __bool__(self) -> bool:
        return True

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        with WithoutFunctionModes():
            past = (*keys.shape[:2], self.length, keys.shape[3])
            both = tuple(
                torch.cat([self.samples.fixed(past, x.dtype), x], 2) for x in (keys, values)
            )
        self.samples.report("update", (self, keys, values, *args), kwargs, both)
        return both

    def get_seq_length(self, *index: Any) -> Tensor:
        with WithoutFunctionModes():
            length = torch.tensor(self.length)
        self.samples.report("length", (self, *index), {}, length)
        return length

    @property
    def layers(self) -> Any:
        return _Layers(self)


class _Layers:
    def __init__(self, cache: _Cache) -> None:
        self._cache, self._read = cache, cache.__dict__.setdefault("read", {})

    def __getitem__(self, index: Any) -> Any:
        if not self._read:
            samples = self._cache.samples
            with WithoutFunctionModes():
                both = samples.cached_memory()
            samples.report("read", (self._cache, index), {}, both)
            self._read.update(keys=both[0], values=both[1])
        return SimpleNamespace(**self._read)


class _Marks(defaultdict):
    """An encoder-decoder cache's `is_updated`."""

    def __init__(self, updated: bool, report: Callable[[Any], None]) -> None:
        super().__init__()
        self._updated, self._report = updated, report

    def get(self, *args: Any) -> bool:
        return self._updated

    def __setitem__(self, index: Any, value: bool) -> None:
        if value is not True:
            raise Unfit("it clears its cache's is_updated")
        self._report(index)


@functools.cache
def _disguised(real: type) -> Any:
    return type(real.__name__, (_Cache, real), {})


class Samples:
    """`leaves` are the arguments as a plan counts them, and `roles` says which hold tokens."""

    def __init__(
        self, layer: nn.Module, signature: Signature, sizes: Sizes, wide: bool, report: Report
    ) -> None:
        self._sizes, self._signature, self._wide, self.report = sizes, signature, wide, report
        self._generator = torch.Generator().manual_seed(1)
        self.leaves: list[Any] = []
        self.roles: dict[int, str] = {}
        self.memory_shape: tuple[int, int, torch.dtype] | None = None  # heads, dim, dtype
        names = [*inspect.signature(layer.forward).parameters][: signature.positional]
        names += [""] * (signature.positional - len(names))
        pairs = zip((*names, *signature.keywords), signature.arguments, strict=True)
        values = [self._make(kind, name, nested=False) for name, kind in pairs]
        self.args = values[: signature.positional]
        self.kwargs = dict(zip(signature.keywords, values[signature.positional :], strict=True))

    def fixed(self, shape: Any, dtype: torch.dtype) -> Tensor:
        """The same values on each call, so that a layer and its plan can be compared."""
        return noise(shape, dtype, torch.Generator().manual_seed(2))

    def cached_memory(self) -> tuple[Tensor, Tensor]:
        if self.memory_shape is None:
            raise Unfit("it reads a cache that it has not written")
        heads, dim, dtype = self.memory_shape
        shape = (2, self._sizes.batch, heads, self._sizes.memory, dim)
        keys, values = self.fixed(shape, torch.float64 if self._wide else dtype)
        return keys, values

    def _make(self, kind: Any, name: str, nested: bool) -> Any:
        if kind[0] == "tuple":
            return tuple(self._make(item, name, nested=True) for item in kind[1])
        source = Argument(len(self.leaves))
        if kind[0] == "value":
            value = kind[1]
        elif kind[0] == "cache":
            value = self._cache(source, *kind[1:])
        elif kind[0] == "opaque":
            if issubclass(kind[1], Tensor):
                raise Unfit(f"its argument {name} is not an ordinary tensor")
            value = Opaque(source, name)
        else:
            dtype, rank, size = (kind[1], 4, 1) if kind[0] == "mask" else kind[1:]
            value = self._tensor(name, dtype, rank, size, nested)
        self.leaves.append(value)
        return value

    def _cache(self, source: Argument, real: type, updated: bool | None) -> Any:
        cache = _disguised(real)((source,), self._sizes.past, self)
        if updated is not None:
            parts = {"self_attention_cache": self._sizes.past, "cross_attention_cache": 0}
            vars(cache).update({name: _Cache((source, name), n, self) for name, n in parts.items()})
            mark = lambda index: self.report("mark", (cache, index), {}, ())  # noqa: E731
            vars(cache)["is_updated"] = _Marks(updated, mark)
        return cache

    def _tensor(self, name: str, dtype: torch.dtype, rank: int, size: int, nested: bool) -> Tensor:
        """The name only hints at a length. If it misleads, the layer raises and has no plan."""
        batch, queries, _, memory = self._sizes
        crosses = any(word in name for word in ("encoder", "cross", "memory", "context"))
        index, role = len(self.leaves), None
        if rank > 4:
            raise Unfit(f"its argument {name} has {rank} dimensions")
        if index == 0:
            leading = {1: (), 2: (batch * queries,), 3: (batch, queries), 4: (batch, size, queries)}
            shape, role = (*leading[rank], self._signature.width), "input"
        elif rank == 3 and dtype.is_floating_point:
            role = (
                "tokens" if nested or (not crosses and size != self._signature.width) else "memory"
            )
            shape = (batch, queries if role == "tokens" else memory, size)
        elif rank == 4:
            shape = (batch, size, queries, memory if crosses else self._sizes.keys)
        else:
            shape = (batch, queries, self._sizes.keys)[2 - rank if rank < 2 else 0 :][:rank]
        if role is not None:
            self.roles[index] = role
        values = noise(shape, torch.float64, self._generator)
        if dtype == torch.bool:
            return (values < 0.5).index_fill(-1, torch.tensor(0), True)
        if not dtype.is_floating_point:
            return (values > 0).to(dtype)
        return values if self._wide else values.to(dtype)
