"""Runs a dummy layer under a function mode, and keeps its dataflow."""

import operator
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ...backends.torch_private import WithoutFunctionModes
from ...nn.engine.plan import Argument, Member
from ..signature import Signature
from .dummy import CASTS, Dummies, Sketch, Unfit, name_of, noise, words
from .rounding import Rounding, plain, traced
from .samples import Opaque, Samples, Sizes

LAYOUTS = words("""view reshape transpose permute contiguous unsqueeze squeeze expand flatten
unflatten getitem split chunk unbind narrow repeat_interleave mT T t swapaxes movedim clone
view_as""")
# Each treats a token's features alone.
POINTWISE = words("""add sub rsub mul div neg pow square sqrt rsqrt exp tanh sigmoid erf softplus
gelu relu silu mish leaky_relu elu hardswish""")
ROW_WISE = POINTWISE | CASTS | words("clamp isinf mean cat dropout")
_OF_TOKENS = LAYOUTS | ROW_WISE | words("linear addmm layer_norm rms_norm batch_norm any")
_OF_TOKENS |= words("matmul softmax masked_fill scaled_dot_product_attention")
_FACTS = words("size shape dim ndim dtype device numel is_floating_point len is_nested")
_RENAMED = {"truediv": "div", "radd": "add", "rmul": "mul", "iadd": "add", "imul": "mul"}


@dataclass(eq=False)
class Node:
    """A tensor, and the call that made it. In `args` and `kwargs`, nodes stand for tensors."""

    name: str
    value: Any
    path: str  # of the module that was running
    order: int
    function: Any = None
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    part: int | None = None  # of a result that is a tuple
    source: Argument | Member | None = None
    has_tokens: bool = False
    has_views: bool = False
    follows_slot: bool = False  # then its real dtype may be another
    twin: Any = None  # the same node in a run with other sizes

    @property
    def ndim(self) -> int:
        return self.value.ndim

    def inputs(self) -> Iterator["Node"]:
        return (x for x in leaves_of((self.args, self.kwargs)) if isinstance(x, Node))


def leaves_of(x: Any) -> Iterator[Any]:
    if isinstance(x, (tuple, list, dict, slice)):
        for item in items_of(x):
            yield from leaves_of(item)
    else:
        yield x


def items_of(x: Any) -> list[Any]:
    if isinstance(x, slice):
        return [x.start, x.stop, x.step]
    return list(x.values() if isinstance(x, dict) else x)


def mapped(function: Any, x: Any) -> Any:
    """`x` with the function applied to all that is in its tuples, lists, dicts and slices."""
    if not isinstance(x, (tuple, list, dict, slice)):
        return function(x)
    items = [mapped(function, item) for item in items_of(x)]
    if isinstance(x, dict):
        return dict(zip(x, items, strict=True))
    return slice(*items) if isinstance(x, slice) else items if isinstance(x, list) else tuple(items)


class _Slot(nn.Module):
    """Stands for a child that is called as it is. It must take one tensor, and give one."""

    def __init__(self, child: nn.Module, path: str, recorder: "Recorder") -> None:
        super().__init__()
        self._width = getattr(child, "out_features", None) or getattr(child, "nf", None)
        self._path, self._recorder = path, recorder

    def __getattr__(self, name: str) -> Any:
        raise Unfit(f"it reads {self._path}.{name}", self._path.rpartition(".")[0])

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        if kwargs or len(args) != 1 or not isinstance(args[0], Tensor):
            raise Unfit("it takes more than one tensor", self._path.rpartition(".")[0])
        with WithoutFunctionModes():
            x, generator = args[0], torch.Generator().manual_seed(len(self._path))
            out = (
                x.sin()
                if self._width is None
                else x.sin().mean(-1, True) * noise(self._width, x.dtype, generator)
            )
            if self._width is not None and torch.is_autocast_enabled("cpu"):
                out = out.to(torch.get_autocast_dtype("cpu"))
        self._recorder.report("slot", (Member(self._path), x), {}, out)
        return out


class Recorder(Sketch):
    """One run of a dummy of the layer. `slots` are the children that are not looked into."""

    def __init__(
        self,
        layer: nn.Module,
        signature: Signature,
        sizes: Sizes,
        slots: Mapping[str, str],
        opaque: frozenset[str],
        wide: bool = False,
    ) -> None:
        super().__init__(wide, signature.device.type == "cuda")
        self.nodes: list[Node] = []
        self.roundings: list[Rounding] = []
        self.is_on, self.autocast = True, signature.autocast
        self._by_tensor: dict[int, Node] = {}
        self._running = [""]
        dummies = Dummies(lambda path, m: _Slot(m, path, self) if path in slots else None, wide)
        self.dummy = dummies.of(layer)
        self.samples = Samples(self.dummy, signature, sizes, wide, self.report)
        for path, module in dummies.modules.items():
            self._prepare(path, module, opaque)
        for path, x in dummies.tensors.items():
            self._add("source", x, source=Member(path))
        for index, x in enumerate(self.samples.leaves):
            if isinstance(x, Tensor):
                self._add(
                    "source", x, source=Argument(index), has_tokens=index in self.samples.roles
                )

    def _prepare(self, path: str, module: nn.Module, opaque: frozenset[str]) -> None:
        own = vars(module)
        if own.get("gradient_checkpointing") and not path:
            own["gradient_checkpointing"] = False  # the checkpoint is around what a plan replaces
        for name in opaque.intersection(own):
            if isinstance(own[name], int):
                own[name] = Opaque(Member(f"{path}.{name}".lstrip(".")), name)
        if path and not isinstance(module, _Slot):
            module.register_forward_pre_hook(lambda *_: self._running.append(path))
            module.register_forward_hook(lambda *_: self._running.__delitem__(-1))

    @property
    def path(self) -> str:
        return self._running[-1]

    def through_layer(self) -> Any:
        return self.dummy.forward(*self.samples.args, **self.samples.kwargs)

    def node_of(self, x: Any) -> Any:
        if isinstance(x, Tensor) and id(x) not in self._by_tensor:
            raise Unfit("it uses a tensor that is neither its own nor an argument")
        return self._by_tensor[id(x)] if isinstance(x, Tensor) else plain(x)

    def _add(self, name: str, value: Any, **fields: Any) -> Node:
        node = Node(name, value, self.path, len(self.nodes), **fields)
        node.has_tokens |= any(x.has_tokens for x in node.inputs()) and name != "any"
        from_slot = name == "slot" or any(x.follows_slot for x in node.inputs())
        node.follows_slot = from_slot and name not in CASTS
        self.nodes.append(node)
        self._by_tensor[id(value)] = node
        return node

    def report(self, name: str, args: Any, kwargs: Any, result: Any, function: Any = None) -> None:
        if not self.is_on:
            return
        call = {"args": mapped(self.node_of, args), "kwargs": mapped(self.node_of, kwargs)}
        if isinstance(result, Tensor) or not result:
            self._add(name, result, function=function, **call)
            return
        for part, x in enumerate(result):
            self._add(name, x, function=function, part=part, has_tokens=name == "read", **call)

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, spelled = kwargs or {}, name_of(function)
        if not self.is_on:
            return self.compute(function, spelled, args, kwargs)
        name = spelled.strip("_")
        if name in _FACTS:
            return traced(function(*args, **kwargs), self.roundings)
        if name == "requires_grad" and function.__name__ == "__set__":
            return None  # T5 sets it on a bias of zeros, which no result depends on
        in_place = spelled in ("__iadd__", "__imul__") or (spelled[-1] == "_" != spelled[-2])
        name = _RENAMED.get(name, name)
        operands = [self.node_of(x) for x in leaves_of((args, kwargs)) if isinstance(x, Tensor)]
        if any(x.has_tokens for x in operands) and name not in _OF_TOKENS:
            reads = name in ("bool", "item", "tolist", "int", "index", "isfinite")
            raise Unfit("it reads a tensor's value" if reads else f"it calls {name}")
        if not torch.is_grad_enabled() or "out" in kwargs:
            raise Unfit(f"it calls {name} with gradients off, or into a given tensor")
        if in_place or kwargs.get("inplace"):
            return self._in_place(function, name, args, kwargs)
        result = self.compute(function, spelled, args, kwargs)
        if not all(isinstance(x, Tensor) for x in leaves_of(result)):
            raise Unfit(f"it reads a tensor's {'value' if name == 'bool' else name}")
        if name == "getitem" and operands[0].has_tokens:
            _check_slices(args[0], args[1])
        did_nothing = bool(operands) and self._by_tensor.get(id(result)) is operands[0]
        if did_nothing and name in CASTS and operands[0].follows_slot:
            result, did_nothing = result.clone(), False
        if not did_nothing:
            if name in LAYOUTS:
                operands[0].has_views = True
            self.report(name, args, kwargs, result, function)
        return result

    def _in_place(self, function: Any, name: str, args: Any, kwargs: Any) -> Tensor:
        """As a new tensor, which is the same if nothing else looks at the old one's memory."""
        target = self.node_of(args[0])
        is_counter = isinstance(target.source, Member) and not args[0].dim()
        if is_counter and name == "add" and args[1:] == (1,):
            self.report("count", args[:1], {}, ())  # a batch norm's count of batches
            return args[0]
        if target.name in (*LAYOUTS, "source", "update", "read", "length") or target.has_views:
            raise Unfit(f"it calls {name} in place, on a tensor that others see")
        if "inplace" in kwargs:
            kwargs = kwargs | {"inplace": False}
        else:
            function = getattr(Tensor, name)
        result = self.compute(function, name, args, kwargs)
        self.report(name, args, kwargs, result, function)
        if result.dtype != args[0].dtype:
            wide, result = result, result.to(args[0].dtype)
            self.report("to", (wide, args[0].dtype), {}, result, Tensor.to)
        self._by_tensor[id(args[0])] = self._by_tensor[id(result)]
        return args[0].copy_(result) if result is not args[0] else result


def reaches_past_the_end(x: Tensor, index: Any) -> bool:
    """`x[:, :512]` does nothing to a small sample, and something to a real input."""
    parts = [part for part in (index if isinstance(index, tuple) else (index,)) if part is not None]
    if any(is_rest := [part is Ellipsis for part in parts]):
        at = is_rest.index(True)
        parts[at : at + 1] = [slice(None)] * (x.dim() - len(parts) + 1)
    return any(
        abs(operator.index(bound)) > size
        for part, size in zip(parts, x.shape, strict=False)
        if isinstance(part, slice)
        for bound in filter(None, (part.start, part.stop))
    )


def _check_slices(x: Tensor, index: Any) -> None:
    if any(
        isinstance(part, (Tensor, list)) for part in (index if type(index) is tuple else [index])
    ):
        raise Unfit("it picks tokens by index")
    if reaches_past_the_end(x, index):
        raise Unfit("it cuts its input to a length")
