"""The plans of torch's Transformer layers and `tk.nn`'s, written by hand from their children."""

import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from ...backends import torch_private
from ...reference.norm import default_rms_eps
from ..ir import steps
from ..ir.children import CallChild
from ..ir.plan import INPUT, Argument, Builder, Constant, Member, Plan, Rate, Value
from ..libraries import why_untrusted, written_in
from ..passes.fuse import fuse
from ..plain import why_not_plain
from ..redirect import CALLED_BY_OUR_OPS, patched_function
from ..runtime.bound_plan import Reading
from ..runtime.guard import Guard, NamesRead, is_rate
from ..runtime.signature import Signature
from ..state import stock_type
from . import cache

# Every attribute that the writer reads.
_NAMES = """training p eps normalized_shape approximate activation norm_first dropout batch_first
num_heads head_dim embed_dim bias_k add_zero_attn"""
_NAMES_READ = NamesRead(
    names=frozenset([*_NAMES.split(), *torch_private.LAYER_BLOCKS]),
    scopes=((vars(F), frozenset(CALLED_BY_OUR_OPS)),),
    has_rates=True,
)
_ACTIVATIONS: dict[Any, str] = {F.gelu: "gelu", F.relu: "relu", torch.relu: "relu", F.silu: "silu"}
_ACTIVATIONS |= {nn.ReLU: "relu", nn.SiLU: "silu"}

# Each attention of a layer has so many arguments, which follow the input.
ATTENTION_ARGUMENTS = 4  # the memory, two masks, and whether it is causal
_ATTENTION_KEYWORDS = ("attn_mask", "key_padding_mask", "is_causal", "need_weights")


def _rate(child: nn.Module, path: str, name: str) -> float:
    value = getattr(child, name)
    return Rate.of(value, f"{path}.{name}") if is_rate(name, value) else value


class Writer:
    """Each method adds the steps of one child, or one that calls it, and returns its result."""

    def __init__(self, layer: Any, dtype: torch.dtype) -> None:
        self._layer, self._dtype = layer, dtype
        self._builder = Builder()
        self._called: dict[str, str] = {}

    def _read(self, name: str, *kinds: type) -> Any:
        """The child, if it is plain and of one of these classes."""
        child = getattr(self._layer, name)
        cls: Any = stock_type(child)
        if cls not in kinds:
            self._called[name] = f"is a {cls.__module__}.{cls.__qualname__}"
        elif reason := why_not_plain(child):
            self._called[name] = reason
        elif written_in(cls.forward) != cls.__module__:
            self._called[name] = "has a patched class"
        return None if name in self._called else child

    def _call(self, name: str, x: Value) -> Value:
        return self._builder.add(CallChild(name), Member(name), x)

    def _members(self, name: str, *members: str) -> list[Value]:
        child = self._layer.get_submodule(name)
        return [None if getattr(child, x, None) is None else Member(f"{name}.{x}") for x in members]

    def linear(self, name: str, x: Value) -> Value:
        if self._read(name, nn.Linear) is None:
            return self._call(name, x)
        return self._builder.add(steps.Linear(), x, *self._members(name, "weight", "bias"))

    def norm(self, name: str, x: Value) -> Value:
        norm = self._read(name, nn.LayerNorm, nn.RMSNorm)
        if norm is not None and len(norm.normalized_shape) > 1:
            norm, self._called[name] = None, "takes several dimensions"
        if norm is None:
            return self._call(name, x)
        eps = default_rms_eps(self._dtype) if norm.eps is None else norm.eps
        op = steps.Norm(norm.normalized_shape[0], eps, rms=isinstance(norm, nn.RMSNorm))
        return self._builder.add(op, x, None, *self._members(name, "weight", "bias"))[0]

    def dropout(self, name: str, x: Value) -> Value:
        dropout = self._read(name, nn.Dropout, nn.Identity)
        if dropout is None:
            return self._call(name, x)
        rate = (
            _rate(dropout, name, "p")
            if dropout.training and isinstance(dropout, nn.Dropout)
            else 0.0
        )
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
            self._called.setdefault("activation", "has no kernel")
            return self._call("activation", x)
        return self._builder.add(steps.Activate(name), x)

    def feed_forward(self, x: Value) -> Value:
        if getattr(self._layer, "gate", None) is None or hasattr(self._layer, "self_attn"):
            hidden = self.activation(self.linear("linear1", x))
        else:
            gate = self.activation(self.linear("gate", x))
            hidden = self._builder.add(steps.Multiply(), gate, self.linear("linear1", x))
        return self.linear("linear2", self.dropout("dropout", hidden))

    def attention(self, name: str, x: Value, number: int) -> Value:
        """A called child gets torch's masks. A step gets what is visible, and what is added."""
        first = 1 + number * ATTENTION_ARGUMENTS
        arguments = [Argument(first + index) for index in range(ATTENTION_ARGUMENTS)]
        module, add = self._read(name, nn.MultiheadAttention), self._builder.add
        if module is not None and (reason := _why_attention_is_unusual(module)):
            module, self._called[name] = None, reason
        if module is None:
            source, (_, mask, padding, is_causal) = arguments[0] if number else x, arguments
            call = CallChild(name, keywords=_ATTENTION_KEYWORDS)
            results = add(
                call, Member(name), x, source, source, mask, padding, is_causal, Constant(False)
            )
            return add(steps.Torch(operator.getitem), results, Constant(0))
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
            dropout_p=_rate(module, name, "dropout") if module.training else 0.0,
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
        return Plan(fused, result, result, called=tuple(self._called.items()))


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
        if name in vars(layer) or (method and why_untrusted(method)):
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


def read(layer: nn.Module, signature: Signature, sharding: bool = True) -> tuple[Reading, Guard]:
    dtype = signature.arguments[0][1]
    anew = lambda: (Reading(write(layer, dtype), why_no_plan(layer)), _NAMES_READ)  # noqa: E731
    return cache.recall(layer, ("written", dtype), anew)
