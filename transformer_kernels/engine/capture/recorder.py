"""Runs a dummy layer under a function mode, and keeps its dataflow."""

import functools
import operator
from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ...backends.torch_private import tree_map
from ..collectors import Collector
from ..functions import name_of, words
from ..ir.plan import Argument, Member, Rate
from ..runtime.forms import OFFSETS, Form
from ..runtime.guard import is_rate
from ..runtime.operands import writes
from ..runtime.signature import Signature
from .child_stub import CalledChildren, ChildStub
from .dummy import CheapOps, Dummies, Unfit, current_place
from .names import LAYOUTS, OF_TOKENS, RENAMED
from .samples import Opaque, Samples, Sizes

_FACTS = words("size shape dim ndim dtype device numel is_floating_point len is_nested is_cuda")
# Their results have no tokens, whatever they are given.
_NO_TOKENS = ("any", "handed on", "share", "report")
_NOT_OWN = ("source", "update", "read", "shared", "length", "child")  # tensors that others hold
# These read only one fact of their second operand, and so take no tokens from it.
_LIKE_ANOTHER = {
    "to": (Tensor.to, "dtype"),
    "type_as": (Tensor.to, "dtype"),
    "expand_as": (Tensor.expand, "shape"),
    "view_as": (Tensor.view, "shape"),
}
_READS = words("bool item tolist int float index isfinite")

# Runs in the place of a module's `forward`. It takes the recorder and the module's path first.
StandIn = Callable[..., Any]


class Lengths(list[int]):
    """The values of a tensor of sequences' lengths, by which a layer cuts up its tokens."""

    node: "Node"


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
    place: str = ""  # the file and line of the call
    resized: Any = None  # the same node in a run with other sizes

    @property
    def ndim(self) -> int:
        return self.value.ndim

    def inputs(self) -> Iterator["Node"]:
        return (x for x in leaves_of((self.args, self.kwargs)) if isinstance(x, Node))

    def past(self, names: Container[str]) -> "Node":
        """What a chain of such calls began with."""
        return self.args[0].past(names) if self.name in names else self

    def ancestors(self) -> set["Node"]:
        """Itself among them."""
        found, waiting = set(), [self]
        while waiting:
            if (node := waiting.pop()) not in found:
                found.add(node)
                waiting += node.inputs()
        return found


def mapped(function: Callable[[Any], Any], x: Any) -> Any:
    """`tree_map`, which here also reaches the bounds of slices, since those may be tensors."""

    def of_leaf(y: Any) -> Any:
        return slice(*map(of_leaf, (y.start, y.stop, y.step))) if type(y) is slice else function(y)

    return tree_map(of_leaf, x)


def leaves_of(x: Any) -> list[Any]:
    found: list[Any] = []
    mapped(found.append, x)
    return found


@dataclass
class Assumptions:
    """What one attempt to read a layer takes for granted. Each failure corrects one."""

    called: CalledChildren  # which are not looked into
    opaque: frozenset[str]  # attributes that the code only hands on
    has_rates: bool = True  # whether that holds for dropout rates too
    forms: Mapping[int, Form] = field(default_factory=dict)  # of arguments, from a real call
    stand_ins: dict[str, StandIn] = field(default_factory=dict)  # by path


class Recorder(CheapOps):
    """One run of a dummy of the layer."""

    def __init__(
        self,
        layer: nn.Module,
        signature: Signature,
        sizes: Sizes,
        assumed: Assumptions,
        wide: bool = False,
    ) -> None:
        super().__init__(wide, signature.device.type == "cuda")
        self.nodes: list[Node] = []
        self.child_calls: Counter[str] = Counter()
        self._called = called = assumed.called
        self.is_on, self.autocast = True, signature.autocast
        self._by_tensor: dict[int, Node] = {}
        self._running = [""]
        self._pieces: dict[Node, dict[int, Node]] = {}  # copied into an empty tensor, by column
        self._cuts_sequences = False

        def stub(path: str, child: nn.Module) -> nn.Module | None:
            return ChildStub(child, path, called, self) if path in called.reasons else None

        dummies = Dummies(stub, wide)
        self.dummy = dummies.of(layer)
        self.samples = Samples(self.dummy, signature, assumed.forms, sizes, wide, self.report)
        for path, module in dummies.modules.items():
            self._prepare(path, module, assumed.opaque, assumed.has_rates)
            if path in assumed.stand_ins and path not in called.reasons:
                vars(module)["forward"] = functools.partial(assumed.stand_ins[path], self, path)
        for collector in signature.collectors:
            if collector.path in dummies.modules and collector.path not in called.reasons:
                hook = functools.partial(self._collect, collector)
                dummies.modules[collector.path].register_forward_hook(hook)
        for path, x in dummies.tensors.items():
            self._add("source", x, source=Member(path))
        for index, x in enumerate(self.samples.leaves):
            if isinstance(x, Tensor):
                self._add(
                    "source", x, source=Argument(index), has_tokens=index in self.samples.roles
                )

    def _prepare(
        self, path: str, module: nn.Module, opaque: frozenset[str], has_rates: bool
    ) -> None:
        own = vars(module)
        for name, x in own.items():
            if has_rates and is_rate(name, x):
                # The comparison takes another value, and so fails if the plan has kept this one.
                own[name] = (
                    x / 2 + 0.4 * (x < 0.5)
                    if self.is_wide
                    else Rate.of(x, f"{path}.{name}".lstrip("."))
                )
        if own.get("gradient_checkpointing") and not path:
            own["gradient_checkpointing"] = False  # the checkpoint is around what a plan replaces
        for name in opaque.intersection(own):
            if isinstance(own[name], int):
                own[name] = Opaque(Member(f"{path}.{name}".lstrip(".")), name)
        if path and type(module) is not ChildStub:
            module.register_forward_pre_hook(lambda *_: self._running.append(path))
            module.register_forward_hook(lambda *_: self._running.__delitem__(-1))

    def _collect(self, collector: Collector, module: nn.Module, args: Any, result: Any) -> None:
        if (x := result[collector.part] if isinstance(result, tuple) else result) is not None:
            self.report("report", (x,), {}, (), collector)

    @property
    def path(self) -> str:
        return self._running[-1]

    def through_layer(self) -> Any:
        return self.dummy.forward(*self.samples.args, **self.samples.kwargs)

    def node_of(self, x: Any) -> Any:
        if isinstance(x, Tensor) and id(x) not in self._by_tensor:
            raise Unfit("it uses a tensor that is neither its own nor an argument")
        return self._by_tensor[id(x)] if isinstance(x, Tensor) else x

    def _add(self, name: str, value: Any, **fields: Any) -> Node:
        node = Node(name, value, self.path, len(self.nodes), place=current_place(), **fields)
        node.has_tokens |= any(x.has_tokens for x in node.inputs()) and name not in _NO_TOKENS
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
            # Of a child's results only the first is known. The others can only be handed on.
            own = "handed on" if name == "child" and part else name
            if x is not None:
                has_tokens = name in ("read", "shared")
                self._add(own, x, function=function, part=part, has_tokens=has_tokens, **call)

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = {key: x for key, x in (kwargs or {}).items() if key != "out" or x is not None}
        spelled = name_of(function)
        if not self.is_on:
            return self.compute(function, spelled, args, kwargs)
        name = spelled.strip("_")
        known = [self._by_tensor.get(id(x)) for x in leaves_of((args, kwargs))]
        for node in filter(None, known):
            self._check_use_of_child(node, name, args)
        if name in _FACTS:
            return function(*args, **kwargs)
        if name == "requires_grad" and function.__name__ == "__set__":
            return None  # T5 sets it on a bias of zeros, which no result depends on
        name = RENAMED.get(name, name)
        operands = [self.node_of(x) for x in leaves_of((args, kwargs)) if isinstance(x, Tensor)]
        if name in _LIKE_ANOTHER and [x.has_tokens for x in operands] == [False, True]:
            method, fact = _LIKE_ANOTHER[name]
            return self.__torch_function__(method, (), (args[0], getattr(args[1], fact)))
        has_tokens = any(x.has_tokens for x in operands)
        if has_tokens and name not in OF_TOKENS:
            raise Unfit("it reads a tensor's value" if name in _READS else f"it calls {name}")
        if not torch.is_grad_enabled() or "out" in kwargs:
            raise Unfit(f"it calls {name} with gradients off, or into a given tensor")
        if self._autocast_state() != self._first_autocast_state:
            raise Unfit("it uses autocast")
        if name == "tolist" and self._is_made_of_offsets(operands[0]):
            lengths = Lengths(function(*args))
            lengths.node, self._cuts_sequences = operands[0], True
            return lengths
        if name == "cat" and self._cuts_sequences and len(args[0]) == 1:
            return args[0][0]  # a sample has one sequence, and the comparison has several
        if name in ("copy", "setitem") and has_tokens:
            return self._fill(args[0] if name == "copy" else self._columns(*args[:2]), args[-1])
        if writes(spelled, kwargs):
            return self._in_place(function, name, args, kwargs)
        result = self.compute(function, spelled, args, kwargs)
        if not all(isinstance(x, Tensor) for x in leaves_of(result)):
            raise Unfit(f"it reads a tensor's {'value' if name in _READS else name}")
        if name == "getitem" and has_tokens and not operands[0].has_tokens:
            if args[0].dim() != 1 or not isinstance(args[1], Tensor) or args[1].dtype == torch.bool:
                raise Unfit("it picks by an index that depends on its tokens")
            name = "look_up"
        if name == "getitem" and operands[0].has_tokens:
            _check_slices(args[0], args[1])
        if name == "squeeze" and operands[0].has_tokens and _may_squeeze_a_size(args, result):
            raise Unfit("it squeezes an axis that has size 1 in some calls")
        did_nothing = bool(operands) and self._by_tensor.get(id(result)) is operands[0]
        if not did_nothing:
            self.report(name, args, kwargs, result, function)
        return result

    def __enter__(self) -> Any:
        self._first_autocast_state = self._autocast_state()
        return super().__enter__()

    @staticmethod
    def _autocast_state() -> list[Any]:
        """Code may turn off an autocast that is not on, and a plan loses nothing by that."""
        kinds = ("cpu", "cuda")
        return [torch.is_autocast_enabled(x) and torch.get_autocast_dtype(x) for x in kinds]

    def _is_made_of_offsets(self, node: Node) -> bool:
        sources = [x.source for x in node.ancestors() if x.source]
        return bool(sources) and all(
            isinstance(x, Argument) and self.samples.forms.get(x.index) == (OFFSETS,)
            for x in sources
        )

    def _columns(self, whole: Tensor, index: Any) -> Tensor:
        self.report("getitem", (whole, index), {}, part := whole[index], Tensor.__getitem__)
        return part

    def _fill(self, part: Tensor, x: Any) -> Tensor:
        """Copies that fill the features of an empty tensor amount to a concatenation."""
        target = self.node_of(part).past(("getitem",))
        whole = target.value
        fits = isinstance(x, Tensor) and x.shape == part.shape
        fits = fits and (part.shape[:-1], part.stride()) == (whole.shape[:-1], whole.stride())
        if not (fits and target.name == "new_empty" and self.node_of(whole) is target):
            raise Unfit("it copies tokens into a tensor")
        x = self.__torch_function__(Tensor.to, (), (x, part.dtype))
        pieces = self._pieces.setdefault(target, {})
        pieces[int(part.storage_offset())] = self.node_of(x)
        part.copy_(x)
        starts = sorted(pieces)
        if [*starts, whole.shape[-1]] == [0, *(at + pieces[at].value.shape[-1] for at in starts)]:
            self._add("cat", whole, function=torch.cat, args=([pieces[at] for at in starts], -1))
        return part

    def _check_use_of_child(self, node: Node, name: str, args: Any) -> None:
        if node.name == "handed on":
            raise self._called.needs(node.args[0].path, "computes with a further result of")
        unpacks = name in ("iter", "unbind") or (name == "getitem" and type(args[1]) is int)
        if node.name == "child" and unpacks and node.function.others is None:
            unfit = self._called.needs(node.args[0].path, "takes apart the result of")
            unfit.items = 0 if self._called.results else 2  # unless a real call has shown otherwise
            raise unfit

    def _in_place(self, function: Any, name: str, args: Any, kwargs: Any) -> Tensor:
        """As a new tensor, which is the same if nothing else looks at the old one's memory."""
        target = self.node_of(args[0])
        if getattr(target.source, "path", "").endswith("num_batches_tracked") and name == "add":
            self.report("count", args[:1], {}, ())
            return args[0]
        memory = args[0].untyped_storage()
        others = (x.value for x in self.nodes if x.value is not args[0])
        is_shared = any(isinstance(x, Tensor) and x.untyped_storage() is memory for x in others)
        if is_shared or target.name in (*LAYOUTS, *_NOT_OWN):
            raise Unfit(f"it calls {name} in place, on a tensor that others see")
        if not (kwargs.get("inplace") or hasattr(Tensor, name)):
            raise Unfit(f"it calls {name}")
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


def _may_squeeze_a_size(args: Any, result: Tensor) -> bool:
    """A sample's batch and length are above 1, so they survive what a real call's might not."""
    return result.dim() == args[0].dim() or len(args) == 1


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
