"""Small arguments for a dummy layer, made from a call's signature."""

import functools
import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from ...backends.torch_private import WithoutFunctionModes
from ..ir.plan import Argument, Member
from ..runtime import forms
from ..runtime.forms import BATCH, KEYS, MEMORY, OFFSETS, QUERIES, Form
from ..runtime.signature import FALSE, NONE, Signature
from .dummy import Unfit, noise


class Sizes(NamedTuple):
    batch: int
    queries: int
    past: int  # tokens in the cache
    memory: int  # the other sequence's length
    sequences: int = 1  # among tokens that lie end to end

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
            both = tuple(
                torch.cat([self.samples.fixed(past, x.dtype), x], 2)
                for x in (keys, values)
                for past in [(*x.shape[:2], self.length, x.shape[3])]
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


class _Shared(Opaque):
    """A dict in which layers leave their keys and values for later ones. It reports each use."""

    held: dict[str, Any]  # what `Example.shared` says of each name
    samples: "Samples"

    def __init__(self, source: Argument, name: str, held: Any, samples: "Samples") -> None:
        self.__dict__.update(source=source, name=name, held=dict(held), samples=samples)

    def __setitem__(self, name: str, both: Any) -> None:
        if type(name) is not str or type(both) is not tuple or len(both) != 2:
            raise Unfit(f"it writes something else than keys and values to {self.name}")
        self.samples.report("share", (self, name, *both), {}, ())

    def __getitem__(self, name: str) -> Any:
        with WithoutFunctionModes():
            both = tuple(self.samples.cached(*x) for x in self.held[name])
        self.samples.report("shared", (self, name), {}, both)
        return both


class _List(Opaque):
    """Its items may be read. A plan would lose a write to it, so that is refused."""

    items: tuple[Tensor, ...]

    def __getitem__(self, index: Any) -> Any:
        return self.items[index]

    def __iter__(self) -> Any:
        return iter(self.items)


@functools.cache
def _disguised(real: type) -> Any:
    return type(real.__name__, (_Cache, real), {})


class Samples:
    """`leaves` are the arguments as a plan counts them, and `roles` says which hold tokens.

    An argument's rank and name suggest its form, unless `known` has that from a real call.
    """

    def __init__(
        self,
        layer: nn.Module,
        signature: Signature,
        known: Mapping[int, Form],
        sizes: Sizes,
        wide: bool,
        report: Report,
    ) -> None:
        self._sizes, self._signature, self._wide, self.report = sizes, signature, wide, report
        self._generator = torch.Generator().manual_seed(1)
        self.has_cache = sizes.past > 0
        self.leaves: list[Any] = []
        self.forms: dict[int, Form] = dict(known)
        self.roles: dict[int, str] = {}
        self.memory_shape: tuple[int, int, torch.dtype] | None = None  # heads, dim, dtype
        names = [*inspect.signature(layer.forward).parameters][: signature.positional]
        names += [""] * (signature.positional - len(names))
        pairs = [*zip((*names, *signature.keywords), signature.arguments, strict=True)]
        self.declines_weights = dict(pairs).get("output_attentions") in (NONE, FALSE)
        values = [self._make(kind, name, nested=False) for name, kind in pairs]
        self.args = values[: signature.positional]
        self.kwargs = dict(zip(signature.keywords, values[signature.positional :], strict=True))

    def fixed(self, shape: Any, dtype: torch.dtype) -> Tensor:
        """The same values on each call, so that a layer and its plan can be compared."""
        return noise(shape, dtype, torch.Generator().manual_seed(2))

    def cached(self, heads: int, dim: int, dtype: torch.dtype, is_memory: bool = False) -> Tensor:
        length = self._sizes.memory if is_memory else self._sizes.keys
        return self.fixed(
            (self._sizes.batch, heads, length, dim), torch.float64 if self._wide else dtype
        )

    def cached_memory(self) -> tuple[Tensor, Tensor]:
        if self.memory_shape is None:
            raise Unfit("it reads a cache that it has not written")
        keys = self.cached(*self.memory_shape, is_memory=True)
        return keys, keys.flip(-1)

    def _make(self, kind: Any, name: str, nested: bool) -> Any:
        if kind[0] == "tuple":
            return tuple(self._make(item, name, nested=True) for item in kind[1])
        source = Argument(index := len(self.leaves))
        if kind[0] == "list":
            self.leaves.append(whole := _List(source, name))
            vars(whole)["items"] = self._make(("tuple", kind[1]), name, nested)
            return whole
        if kind[0] == "value":
            value = kind[1]
        elif kind[0] == "cache":
            value = self._cache(source, *kind[1:])
        elif kind[0] == "opaque" and issubclass(kind[1], Mapping):
            held = [y for x in self._signature.examples if x.position == index for y in x.shared]
            value, self.forms[index] = _Shared(source, name, held, self), forms.SHARED
        elif kind[0] == "opaque":
            if issubclass(kind[1], Tensor):
                raise Unfit(f"its argument {name} is not an ordinary tensor")
            value = Opaque(source, name)
        elif kind[0] == "mask":
            value = self._values(self._shape(self._guess(name, 4, 1, nested)), kind[1])
        else:
            value = self._tensor(name, *kind[1:], nested)  # type: ignore[call-arg]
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

    def _guess(self, name: str, rank: int, size: int, nested: bool) -> Form:
        crosses = any(word in name for word in ("encoder", "cross", "memory", "context"))
        keys = KEYS if self.has_cache else QUERIES
        if rank == 3 and size:
            is_own = nested or (not crosses and size != self._signature.width)
            return BATCH, QUERIES if is_own else MEMORY, size
        if rank == 4:
            return BATCH, size, QUERIES, MEMORY if crosses else keys
        return (BATCH, QUERIES, keys)[2 - rank if rank < 2 else 0 :][:rank]

    def _shape(self, form: Form) -> list[int]:
        batch, queries, past, memory, sequences = self._sizes
        if self.leaves[0].dim() < 3:
            batch, queries = 1, batch * queries
        sizes = {QUERIES: queries, KEYS: past + queries, MEMORY: memory, OFFSETS: sequences + 1}
        return [
            batch * x.factor if isinstance(x, forms.Multiple) else sizes.get(x, x)  # type: ignore[arg-type]
            for x in form
        ]

    def _tensor(self, name: str, dtype: torch.dtype, rank: int, size: int, nested: bool) -> Tensor:
        (batch, queries, *_), index = self._sizes, len(self.leaves)
        if rank > 4:
            raise Unfit(f"its argument {name} has {rank} dimensions")
        if index == 0:
            leading = {1: (), 2: (batch * queries,), 3: (batch, queries), 4: (batch, size, queries)}
            self.roles[0] = "input"
            return self._values((*leading[rank], self._signature.width), dtype)
        form = self.forms.setdefault(index, self._guess(name, rank, size, nested))
        if form == (OFFSETS,):
            count = self.leaves[0].shape[:-1].numel()
            return torch.tensor([0, *(3, 4)[: self._sizes.sequences - 1], count], dtype=dtype)
        if (dtype.is_floating_point or dtype.is_complex) and rank and type(form[-1]) is int:
            own = (QUERIES,) if self.leaves[0].dim() == 2 else (BATCH, QUERIES)
            roles: dict[Form, str] = {own: "tokens", (BATCH, MEMORY): "memory"}
            self.roles |= {index: roles[form[:-1]]} if form[:-1] in roles else {}
        return self._values(self._shape(form), dtype)

    def _values(self, shape: Any, dtype: torch.dtype) -> Tensor:
        values = noise(shape, torch.float64, self._generator)
        if dtype == torch.bool:
            return (values < 0.5).index_fill(-1, torch.tensor(0), True)
        if dtype.is_complex:
            values = torch.complex(values, noise(shape, torch.float64, self._generator))
        elif not dtype.is_floating_point:
            return (values > 0).to(dtype)
        return values if self._wide else values.to(dtype)
