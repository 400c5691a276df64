"""What a step of a plan can do. Calling one runs it on `tk.functional`, which takes any operands.

Tokens are `[..., length, features]`, or `[..., length, heads, dim]` between a `SplitHeads` and a
`MergeHeads`. `kernels` has the shorter way to the same results.
"""

import inspect
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import functional
from ...backends import arguments
from ...functional import autocast, quantised
from ...functional.attention_options import Options
from ...functional.linear import three_products
from ...functional.moe_gradients import Options as MoeOptions
from ...functional.packed_attention import run as run_packed_attention
from ...functional.rotary import of_tokens as rotary_of_tokens
from ...reference.feed_forward import ACTIVATIONS, hidden_layer
from ...reference.quantised import Quantised
from ..quantised import unpack
from .masks import Band, Mask, Visibility, visibility_of


@dataclass(frozen=True)
class Op:
    """Its inputs are named after the parameters of its `__call__`, unless it names them itself.

    An op that has a `dropout_p` takes the rate after its inputs, since it may differ on each call.
    """

    input_names: ClassVar[tuple[str, ...]] = ()
    result_names: ClassVar[tuple[str, ...]] = ("out",)
    narrowed: ClassVar[tuple[str, ...]] = ()  # the inputs that autocast casts to its own dtype
    has_effects: ClassVar[bool] = False  # it runs even if nothing reads its result

    def __init_subclass__(cls) -> None:
        if "__call__" in vars(cls) and "input_names" not in vars(cls):
            parameters = inspect.getfullargspec(cls.__call__).args
            cls.input_names = tuple(x for x in parameters if x not in ("self", "dropout_p"))

    @property
    def results(self) -> int:
        return len(self.result_names)

    @property
    def constants(self) -> tuple[float, ...]:
        return (self.dropout_p,) if hasattr(self, "dropout_p") else ()

    def unread_by(self, result: int) -> tuple[str, ...]:
        """The inputs that serve only its other results."""
        return ()


@dataclass(frozen=True)
class Unpack(Op):
    """The tensors of a quantised weight, which the three kinds of product take in its place."""

    dtype: ClassVar[torch.dtype] = torch.uint8  # by which lowering knows the result

    units: int
    features: int

    def __call__(self, weight: Tensor) -> Quantised:
        return unpack(weight)


def _linear(x: Tensor, weight: Any, bias: Tensor | None) -> Tensor:
    return (quantised if type(weight) is Quantised else functional).linear(x, weight, bias)


@dataclass(frozen=True)
class Linear(Op):
    narrowed = ("x", "weight", "bias")

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return _linear(x, weight, bias)


@dataclass(frozen=True)
class Qkv(Op):
    """Three projections of one input."""

    input_names = narrowed = ("x", "w_query", "b_query", "w_key", "b_key", "w_value", "b_value")
    result_names = ("query", "key", "value")

    def unread_by(self, result: int) -> tuple[str, ...]:
        return tuple(x for x in self.input_names[1:] if not x.endswith(self.result_names[result]))

    def __call__(self, x: Tensor, *layers: Any) -> tuple[Tensor, ...]:
        if any(type(weight) is Quantised for weight in layers):
            return tuple(_linear(x, *layers[at : at + 2]) for at in (0, 2, 4))
        if x.is_cuda and torch.compiler.is_compiling():  # the compiler may tune its own products
            return three_products(x, *layers)
        return functional.project_qkv(x, *layers)


@dataclass(frozen=True)
class Activate(Op):
    name: str

    def __call__(self, x: Tensor) -> Tensor:
        return ACTIVATIONS[self.name](x)


@dataclass(frozen=True)
class Dropout(Op):
    dropout_p: float

    def __call__(self, x: Tensor, dropout_p: float) -> Tensor:
        return functional.dropout(x, dropout_p)


@dataclass(frozen=True)
class Add(Op):
    """Of two tensors of one shape."""

    def __call__(self, first: Tensor, second: Tensor) -> Tensor:
        return first + second


@dataclass(frozen=True)
class Multiply(Op):
    """Of tokens by tokens, by a vector or by a number."""

    dtype: torch.dtype | None = None

    def __call__(self, x: Tensor, factor: Any) -> Tensor:
        return x * factor


@dataclass(frozen=True)
class Cast(Op):
    dtype: torch.dtype

    def __call__(self, x: Tensor) -> Tensor:
        return x.to(self.dtype)


@dataclass(frozen=True)
class FeedForward(Op):
    narrowed = ("x", "w_in", "b_in", "w_gate", "b_gate", "w_out", "b_out")
    input_names = (*narrowed, "residual")

    activation: str
    dropout_p: float

    def __call__(self, *operands: Any) -> Tensor:
        x, w_in, b_in, w_gate, b_gate, w_out, b_out, residual, dropout_p = operands
        if any(type(weight) is Quantised for weight in (w_in, w_gate, w_out)):
            hidden = hidden_layer(x, w_in, b_in, w_gate, b_gate, self.activation, _linear)
            out = _linear(functional.dropout(hidden, dropout_p), w_out, b_out)
            return out if residual is None else out + residual
        fits = residual is None or residual.shape == (*x.shape[:-1], w_out.shape[0])
        out = functional.feed_forward(
            x, w_in, b_in, w_out, b_out, activation=self.activation, w_gate=w_gate, b_gate=b_gate,
            dropout_p=dropout_p, residual=residual if fits else None,
        )  # fmt: skip
        return out if residual is None or fits else out + residual


@dataclass(frozen=True)
class Experts(Op):
    """A feed-forward for each chosen expert, in its weights' dtype whatever autocast says."""

    input_names = ("x", "indices", "weights", "w_in", "b_in", "w_out", "b_out", "residual")

    activation: str
    gate: str | None = None
    limit: float | None = None
    alpha: float = 1.0
    up_offset: float = 0.0
    weight_inputs: bool = False
    transposed: bool = False  # the stacks are `[experts, in, out]`
    counts: tuple[int, int, int] = (1, 1, 1)  # of experts, of each token's choices, of hidden units

    @property
    def options(self) -> dict[str, Any]:
        """As `tk.functional` takes them."""
        return {name: getattr(self, name) for name in MoeOptions._fields}

    @property
    def op_options(self) -> MoeOptions:
        """As the ops take them, which have no None."""
        return MoeOptions(**self.options)._replace(gate=self.gate or "", limit=self.limit or 0.0)

    def __call__(self, *operands: Any) -> Tensor:
        x, indices, weights, w_in, b_in, w_out, b_out, residual = operands
        w_in, w_out = (w_in.mT, w_out.mT) if self.transposed else (w_in, w_out)
        with torch.autocast(x.device.type, enabled=False):
            return functional.moe_feed_forward(
                x, indices, weights, w_in, b_in, w_out, b_out, residual=residual, **self.options
            )


@dataclass(frozen=True)
class Norm(Op):
    """`norm(dropout(x) * input_factor * scale + residual)`, and the sum."""

    result_names = ("out", "total")

    width: int
    eps: float
    rms: bool
    spelled_out: bool = False  # in pointwise ops, so autocast's rule for norms does not apply
    dropout_p: float = 0.0
    weight_offset: float = 0.0
    round_first: bool = False
    input_factor: float = 1.0

    def __call__(
        self,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        scale: Tensor | None,
        dropout_p: float,
    ) -> tuple[Tensor, Tensor]:
        factor = self.input_factor if scale is None else scale
        weighting: Any = {"weight_offset": self.weight_offset, "round_first": self.round_first}
        if residual is not None and residual.shape != x.shape:
            x, residual = functional.dropout(x, dropout_p) * factor + residual, None
        if residual is not None:
            out, x = functional.add_norm(
                x, residual, weight, bias, eps=self.eps, dropout_p=dropout_p, rms=self.rms,
                return_sum=True, input_scale=factor, **weighting,
            )  # fmt: skip
        elif self.rms:
            out = functional.rms_norm(x, (self.width,), weight, self.eps, **weighting)
        else:
            out = functional.layer_norm(x, (self.width,), weight, bias, self.eps)
        return out.to(x.dtype) if self.spelled_out else out, x


@dataclass(frozen=True)
class Rotary(Op):
    """Turns the first `width` features of each head, of a query and perhaps of a key.

    One that has a weight gets an RMSNorm first.
    """

    input_names = ("query", "key", "cos", "sin", "query_weight", "key_weight")
    result_names = ("query", "key")

    dim: int
    width: int
    dtype: torch.dtype | None = None  # of the results, if it is not the query's
    eps: float = 0.0
    weight_offset: float = 0.0
    round_first: bool = False
    interleaved: bool = False  # a pair's features are neighbours

    def unread_by(self, result: int) -> tuple[str, ...]:
        return ("query", "query_weight") if result else ("key", "key_weight")

    def as_call(self, *tensors: Any) -> arguments.Rotary:
        options = (self.eps, self.weight_offset, self.round_first, self.interleaved, "")
        return arguments.Rotary._make([*tensors, *options])

    def __call__(self, *tensors: Any) -> tuple[Tensor, Tensor | None]:
        return rotary_of_tokens(self.as_call(*tensors), self.dtype)


@dataclass(frozen=True)
class AddProduct(Op):
    """`start + scale * linear(x, weight)`, as an adapter's second projection is added."""

    narrowed = ("start", "x", "weight")

    scale: float
    in_place: bool = False  # out of place, `addmm` copies `start` first

    def __call__(self, start: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        rows, x = start.reshape(-1, start.shape[-1]), x.reshape(-1, x.shape[-1])
        if self.in_place and weight.dtype is start.dtype:
            return rows.addmm_(x, weight.T, alpha=self.scale).view(start.shape)
        return torch.addmm(rows, x, weight.T, alpha=self.scale).view(start.shape)


@dataclass(frozen=True)
class BatchNorm(Op):
    """It has no kernel of ours. Over rows of tokens, torch's needs no transposes."""

    has_effects = True

    training: bool
    momentum: float
    eps: float

    def __call__(self, x: Tensor, mean: Any, variance: Any, weight: Any, bias: Any) -> Tensor:
        rows = x.flatten(0, -2)
        out = F.batch_norm(
            rows, mean, variance, weight, bias, self.training, self.momentum, self.eps
        )
        return out.view(x.shape)


@dataclass(frozen=True)
class Count(Op):
    has_effects = True

    def __call__(self, counter: Tensor) -> None:
        counter.add_(1)


@dataclass(frozen=True)
class Masks(Op):
    """Sorts a layer's mask and its bias into what `Attend` takes."""

    result_names = Visibility._fields

    causal: bool = False
    finite: bool = False  # a hidden key's score is the lowest float, and not minus infinity
    finite_causal: bool = False  # the same for a later key's, so a mask can outweigh causality
    looks_causal: bool = False  # it is, or the layer makes a causal mask of its own, as T5's does

    def __call__(self, mask: Mask | Tensor | None, bias: Tensor | None) -> Visibility:
        return visibility_of(mask, bias, self.causal, self.finite)


@dataclass(frozen=True)
class Sequences(Op):
    """What `Attend` takes for `count` tokens that lie end to end, in sequences of these lengths."""

    result_names = Visibility._fields

    causal: bool = False

    def __call__(self, lengths: Tensor, count: int) -> Visibility:
        sizes = lengths.tolist()
        if sum(sizes) != count or min(sizes) < 0:
            raise RuntimeError(f"sequences of lengths {sizes} do not make up {count} tokens")
        offsets = F.pad(lengths.cumsum(0), (1, 0)).int()
        return Visibility(band=Band(-1, 0 if self.causal else -1, False, offsets, max(sizes)))


@dataclass(frozen=True)
class Attend(Op):
    """Attention on tokens whose heads lie side by side."""

    narrowed = ("query", "key", "value")

    scale: float
    heads: int
    key_heads: int
    dim: int
    dropout_p: float = 0.0
    softcap: float | None = None
    cached: bool = False  # keys and values are as a cache returns them, heads first
    cross: bool = False  # they are another sequence's
    cuts_keys: bool = False  # only as many keys count as there are queries
    batch_first: bool = True
    packed: bool = False  # its tokens always lie end to end
    value_dim: int | None = None  # if it is not `dim`

    def heads_first(self, x: Tensor, heads: int) -> Tensor:
        if not self.batch_first:
            return torch.unflatten(x, 2, (heads, -1)).permute(1, 2, 0, 3)
        x = x.flatten(0, -3) if x.dim() > 3 else x
        return torch.unflatten(x, 2, (heads, -1)).transpose(1, 2)

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        bias: Tensor | None,
        attn_mask: Tensor | None,
        key_mask: Tensor | None,
        band: Band,
        sinks: Tensor | None,
        dropout_p: float,
    ) -> Tensor:
        if not (query.dtype == key.dtype == value.dtype or autocast.is_on(query)):
            # Eager code may take its scores in another dtype than its values.
            wide = torch.promote_types(query.dtype, value.dtype)
            operands = (query.to(wide), key.to(wide), value.to(wide))
            out = self(*operands, bias, attn_mask, key_mask, band, sinks, dropout_p)
            return out.to(value.dtype)
        if band.offsets is not None:
            heads = ((query, self.heads), (key, self.key_heads), (value, self.key_heads))
            q, k, v = autocast.narrow(*(x.reshape(-1, n, x.shape[-1] // n) for x, n in heads))
            offsets = (band.offsets, band.offsets, None, band.longest, band.longest, True)
            scoring = Options(
                self.scale, band.left, band.right, False, dropout_p, self.softcap or 0
            )
            call = arguments.PackedAttention(q, k, v, bias, None, sinks, *offsets, *scoring)
            return run_packed_attention(call).reshape(*query.shape[:-1], -1)
        q, k, v = self.heads_first(query, self.heads), key, value
        if not self.cached:
            k, v = self.heads_first(k, self.key_heads), self.heads_first(v, self.key_heads)
        if self.cuts_keys:
            k, v = k[:, :, : q.shape[2]], v[:, :, : q.shape[2]]
        out = functional.attention(
            q, k, v, attn_mask, dropout_p, scale=self.scale, enable_gqa=True, bias=bias,
            softcap=self.softcap, window=band.window(), sinks=sinks,
            key_mask=None if key_mask is None else key_mask[:, 0, 0],
            align="bottom_right" if band.bottom_right else "top_left",
        )  # fmt: skip
        out = out.transpose(1, 2) if self.batch_first else out.permute(2, 0, 1, 3)
        return out.reshape(*query.shape[:-1], -1)


@dataclass(frozen=True)
class Columns(Op):
    start: int
    count: int
    width: int  # of the whole

    def __call__(self, x: Tensor) -> Tensor:
        return x.narrow(-1, self.start, self.count)


@dataclass(frozen=True)
class Sections(Op):
    sizes: tuple[int, ...]
    axis: int = -1

    @property
    def results(self) -> int:
        return len(self.sizes)

    def __call__(self, x: Tensor) -> tuple[Tensor, ...]:
        return tuple(x.split_with_sizes(self.sizes, self.axis))


@dataclass(frozen=True)
class SplitHeads(Op):
    heads: int
    dim: int

    def __call__(self, x: Tensor) -> Tensor:
        return x.view(*x.shape[:-1], self.heads, self.dim)


@dataclass(frozen=True)
class MergeHeads(Op):
    heads: int

    def __call__(self, x: Tensor) -> Tensor:
        return x.flatten(-2)


@dataclass(frozen=True)
class Torch(Op):
    """A call of torch's own, as the layer made it. The last inputs are its keyword arguments."""

    function: Any  # or the name of a method of the first input
    keywords: tuple[str, ...] = ()
    dtype: torch.dtype | None = None
    parts: tuple[torch.dtype, ...] = ()  # of the results, if there are several

    @property
    def results(self) -> int:
        return len(self.parts) or 1

    def __call__(self, *inputs: Any) -> Any:
        function, count = self.function, len(inputs) - len(self.keywords)
        args, kwargs = inputs[:count], dict(zip(self.keywords, inputs[count:], strict=True))
        if isinstance(function, str):
            function, args = getattr(args[0], function), args[1:]
        result = function(*args, **kwargs)
        return result[0] if len(self.parts) == 1 else result


@dataclass(frozen=True)
class Collect(Op):
    """Makes a tuple, a list, a slice or a dict."""

    kind: type
    keys: tuple[Any, ...] = ()

    def __call__(self, *items: Any) -> Any:
        if self.kind is dict:
            return dict(zip(self.keys, items, strict=True))
        if self.kind is slice:
            return slice(*items)
        return list(items) if self.kind is list else items


@dataclass(frozen=True)
class Size(Op):
    axis: int

    def __call__(self, x: Tensor) -> int:
        return x.shape[self.axis]


@dataclass(frozen=True)
class Get(Op):
    """An attribute, such as a part of a cache."""

    name: str

    def __call__(self, owner: Any) -> Any:
        return getattr(owner, self.name)


@dataclass(frozen=True)
class Report(Op):
    """Hands a value to transformers' collector of outputs, as a skipped module's hook would."""

    has_effects = True

    collector: Any
    rank: int

    def __call__(self, x: Tensor) -> None:
        self.collector.add(x.flatten(0, x.dim() - self.rank))
