"""The plans of `tk.nn`'s layers. They are written by hand, from the children as they are now."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..backends import torch_private
from ..functional import routing
from ..functional.autocast import autocast_dtype
from ..reference.norm import default_rms_eps
from .drop_in import stock_type
from .engine import steps
from .engine.binding import Binding, run_traceable, state_of, traceable_program
from .engine.fuse import fuse
from .engine.guard import Footprint, Guard
from .engine.plain import why_not_plain, written_in
from .engine.plan import INPUT, Argument, Builder, Member, Plan, Value
from .engine.redirect import CALLED_BY_OUR_OPS, patched_function, without_redirect
from .engine.skipping import Variant

# Every attribute that the writer reads.
_NAMES = """training p eps normalized_shape approximate activation norm_first dropout batch_first
num_heads head_dim embed_dim bias_k add_zero_attn"""
_FOOTPRINT = Footprint(
    names=frozenset([*_NAMES.split(), *torch_private.LAYER_BLOCKS]),
    scopes=((vars(F), frozenset(CALLED_BY_OUR_OPS)),),
)
_ACTIVATIONS: dict[Any, str] = {F.gelu: "gelu", F.relu: "relu", torch.relu: "relu", F.silu: "silu"}
_ACTIVATIONS |= {nn.ReLU: "relu", nn.SiLU: "silu"}

# Each attention of a layer has so many arguments, which follow the input.
ATTENTION_ARGUMENTS = 4  # the memory, two masks, and whether it is causal


@dataclasses.dataclass(frozen=True)
class AttentionSlot(steps.Slot):
    """Calls an attention module as torch's layers do."""

    def __call__(  # type: ignore[override]
        self, child: Any, x: Tensor, memory: Any, mask: Any, padding: Any, is_causal: bool
    ) -> Tensor:
        source = x if memory is None else memory
        return child(
            x, source, source, attn_mask=mask, key_padding_mask=padding, need_weights=False,
            is_causal=is_causal,
        )[0]  # fmt: skip


class Writer:
    """Each method adds the steps of one child, or a slot that calls it, and returns its result."""

    def __init__(self, layer: Any, dtype: torch.dtype) -> None:
        self._layer, self._dtype = layer, dtype
        self._builder = Builder()
        self._slots: dict[str, str] = {}

    def _read(self, name: str, *kinds: type) -> Any:
        """The child, if it is plain and of one of these classes."""
        child = getattr(self._layer, name)
        cls: Any = stock_type(child)
        if cls not in kinds:
            self._slots[name] = f"is a {cls.__module__}.{cls.__qualname__}"
        elif reason := why_not_plain(child):
            self._slots[name] = reason
        elif written_in(cls.forward) != cls.__module__:
            self._slots[name] = "has a patched class"
        return None if name in self._slots else child

    def _slot(self, name: str, x: Value) -> Value:
        return self._builder.add(steps.Slot(), Member(name), x)

    def _members(self, name: str, *members: str) -> list[Value]:
        child = self._layer.get_submodule(name)
        return [None if getattr(child, x, None) is None else Member(f"{name}.{x}") for x in members]

    def linear(self, name: str, x: Value) -> Value:
        if self._read(name, nn.Linear) is None:
            return self._slot(name, x)
        return self._builder.add(steps.Linear(), x, *self._members(name, "weight", "bias"))

    def norm(self, name: str, x: Value) -> Value:
        norm = self._read(name, nn.LayerNorm, nn.RMSNorm)
        if norm is not None and len(norm.normalized_shape) > 1:
            norm, self._slots[name] = None, "takes several dimensions"
        if norm is None:
            return self._slot(name, x)
        eps = default_rms_eps(self._dtype) if norm.eps is None else norm.eps
        op = steps.Norm(norm.normalized_shape[0], eps, rms=isinstance(norm, nn.RMSNorm))
        return self._builder.add(op, x, None, *self._members(name, "weight", "bias"))[0]

    def dropout(self, name: str, x: Value) -> Value:
        dropout = self._read(name, nn.Dropout, nn.Identity)
        if dropout is None:
            return self._slot(name, x)
        rate = dropout.p if dropout.training and isinstance(dropout, nn.Dropout) else 0.0
        return self._builder.add(steps.Dropout(rate), x) if rate else x

    def activation(self, x: Value) -> Value:
        given = name = self._layer.activation
        if not isinstance(given, (str, nn.Module)):
            name = _ACTIVATIONS.get(given)
        elif isinstance(given, nn.Module):
            name = self._read("activation", nn.GELU, nn.ReLU, nn.SiLU)
            if name is not None:
                tanh = getattr(given, "approximate", None) == "tanh"
                name = _ACTIVATIONS.get(type(given), "gelu_tanh" if tanh else "gelu")
        if name is None:
            self._slots.setdefault("activation", "has no kernel")
            return self._slot("activation", x)
        return self._builder.add(steps.Activate(name), x)

    def feed_forward(self, x: Value) -> Value:
        if getattr(self._layer, "gate", None) is None or hasattr(self._layer, "self_attn"):
            hidden = self.activation(self.linear("linear1", x))
        else:
            gate = self.activation(self.linear("gate", x))
            hidden = self._builder.add(steps.Multiply(), gate, self.linear("linear1", x))
        return self.linear("linear2", self.dropout("dropout", hidden))

    def attention(self, name: str, x: Value, number: int) -> Value:
        """A slot gets torch's masks. Otherwise they are what is visible, and what is added."""
        first = 1 + number * ATTENTION_ARGUMENTS
        arguments = [Argument(first + index) for index in range(ATTENTION_ARGUMENTS)]
        module, add = self._read(name, nn.MultiheadAttention), self._builder.add
        if module is not None and (reason := _why_attention_is_unusual(module)):
            module, self._slots[name] = None, reason
        if module is None:
            return add(AttentionSlot(), Member(name), x, *arguments)
        width, whole = module.embed_dim, self._members(name, "in_proj_weight", "in_proj_bias")
        if number == 0:
            operands = add(steps.Sections((width,) * 3), add(steps.Linear(), x, *whole))
        else:
            split = steps.Sections((width, 2 * width), axis=0)
            weights, biases = ((None, None) if w is None else add(split, w) for w in whole)
            query = add(steps.Linear(), x, weights[0], biases[0])
            both = add(steps.Linear(), arguments[0], weights[1], biases[1])
            operands = (query, *add(steps.Sections((width, width)), both))
        attend = steps.Attend(
            scale=module.head_dim**-0.5,
            heads=module.num_heads,
            key_heads=module.num_heads,
            dim=module.head_dim,
            dropout_p=module.dropout if module.training else 0.0,
            cross=number > 0,
            batch_first=module.batch_first,
        )
        mixed = add(attend, *operands, *add(steps.Masks(), *arguments[1:3]))
        return add(steps.Linear(), mixed, *self._members(f"{name}.out_proj", "weight", "bias"))

    def sublayer(self, x: Value, number: int, branch: Callable[[Value], Value]) -> Value:
        norm, before = f"norm{number}", self._layer.norm_first
        out = self.dropout(f"dropout{number}", branch(self.norm(norm, x) if before else x))
        total = self._builder.add(steps.Add(), x, out)
        return total if before else self.norm(norm, total)

    def plan(self, result: Value) -> Plan:
        fused = fuse(self._builder.steps, [result])
        return Plan(fused, result, result, slots=tuple(self._slots.items()))


def _why_attention_is_unusual(module: Any) -> str | None:
    if module.in_proj_weight is None or module.bias_k is not None or module.add_zero_attn:
        return "has keys of another width, or extra keys"
    # As in torch, `out_proj` is read and never called.
    if not isinstance(module.out_proj, nn.Linear) or why_not_plain(module.out_proj):
        return "has an output projection that is not plain"
    return None


def why_no_plan(layer: nn.Module) -> str | None:
    """If a subclass overrides one of torch's blocks, torch's `forward` must call it."""
    for name in torch_private.LAYER_BLOCKS:
        method = getattr(type(layer), name, None)
        if name in vars(layer) or (method and not written_in(method).startswith("torch.nn.")):
            return f"it has a {name} of its own"
    return patched_function()


def write(layer: nn.Module, dtype: torch.dtype) -> Plan | None:
    if why_no_plan(layer):
        return None
    writer = Writer(layer, dtype)
    if not isinstance(layer, (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)):
        return writer.plan(writer.feed_forward(INPUT))
    x = writer.sublayer(INPUT, 1, lambda x: writer.attention("self_attn", x, 0))
    if isinstance(layer, nn.TransformerEncoderLayer):
        return writer.plan(writer.sublayer(x, 2, writer.feed_forward))
    x = writer.sublayer(x, 2, lambda x: writer.attention("multihead_attn", x, 1))
    return writer.plan(writer.sublayer(x, 3, writer.feed_forward))


def _binding(layer: nn.Module, signature: tuple[Any, ...]) -> Binding | None:
    """The signature starts with the input's dtype."""
    bindings = state_of(layer).bindings
    binding = bindings.get(signature)
    # A checkpoint's second run must repeat its first, though a hook may have gone since.
    if binding is None or not (torch_private.backward_pass() >= 0 or binding.guard.holds(layer)):
        plan = write(layer, signature[0])
        binding = None if plan is None else Binding(layer, plan, Guard(layer, _FOOTPRINT))
        bindings[signature] = binding
    return binding


@dataclasses.dataclass(frozen=True)
class _Traced:
    program: Any
    slots: tuple[str, ...]


def _traced(plan: Plan | None, count: int) -> _Traced | None:
    return (
        None if plan is None else _Traced(traceable_program(plan, count), tuple(dict(plan.slots)))
    )


_SHARED: dict[Any, _Traced | None] = {}


def _for_dynamo(layer: nn.Module, key: tuple[torch.dtype, int]) -> _Traced | None:
    """One object for layers that are alike, so that they can share compiled code."""
    binding = _binding(layer, key)
    if binding is None:
        return None
    if "dynamo" not in binding.plan.programs:
        alike = (key, tuple(binding.guard.facts))
        binding.plan.programs["dynamo"] = _SHARED.setdefault(alike, _traced(binding.plan, key[1]))
    return binding.plan.programs["dynamo"]


# Makes a plan's arguments after the input, given the names of the children that are slots.
Prepare = Callable[[Sequence[str]], list[Any]]


def run(
    layer: nn.Module,
    x: Tensor,
    given: Sequence[Any] = (),
    prepare: Prepare | None = None,
    variant: Variant = Variant(),  # noqa: B008  (a tuple)
) -> Tensor | None:
    """`given` are the call's other arguments. None if the layer has no plan."""
    count = 1 + len(given)
    if torch.compiler.is_dynamo_compiling():
        traced = torch_private.decide_when_compiling(_for_dynamo, layer, (x.dtype, count))
    elif routing.is_exporting() or torch_private.under_transform() or not x.numel():
        traced = _traced(write(layer, x.dtype), count)
    else:
        return without_redirect(_run_bound, layer, x, given, prepare, variant)
    if traced is None:
        return None
    return run_traceable(
        traced.program, layer, [x, *(() if prepare is None else prepare(traced.slots))]
    )


def _run_bound(
    layer: nn.Module, x: Tensor, given: Sequence[Any], prepare: Prepare | None, variant: Variant
) -> Tensor | None:
    dtypes = [getattr(y, "dtype", None) for y in given]
    settings = (x.device, autocast_dtype(x), routing.current_mode(), variant.packed)
    binding = _binding(layer, (x.dtype, *dtypes, *settings))
    if binding is None:
        return None
    others = prepare([name for name, _ in binding.plan.slots]) if prepare else ()
    return binding.run([x, *others], variant)


def is_whole(layer: nn.Module, dtype: torch.dtype) -> bool:
    """Whether the layer has a plan that calls none of its children."""
    binding = _binding(layer, (dtype,))
    return binding is not None and not binding.plan.slots
