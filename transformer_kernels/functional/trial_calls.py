"""For each Triton op: random calls that are built from a real one, in the hope of its binaries.

They keep its options, dtypes, head sizes and kinds of stride. Their lengths are the trial's own, so
that every loop goes round and every edge is ragged, however small or large the real call is.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..backends import arguments, checks, cuda
from ..reference.dropout import threshold_and_scale
from ..reference.quantised import PLACES, Quantised, arguments_at, weight_of
from . import fallbacks
from .trial_operands import Operands, as_matrix, sizes_for

# The sizes to try for each dimension, and what makes a call of one size for each.
Recipe = tuple[Sequence[Sequence[int]], Callable[..., Any]]

_QUERIES, _KEYS, _SPLIT_KEYS = 336, 400, 1104
_FEATURES, _UNITS = 320, 400  # five steps of a product, and four tiles across
_SLOTS = 4300  # of a mixture of experts
_DEPTH = 128  # a product is compiled for whether its steps divide the features
# A quarter more than the outputs that the programs of a multiprocessor hold in their registers.
_OUTPUTS_PER_MULTIPROCESSOR = 40960


def _tame(call: Any, new: Operands) -> Any:
    """No binary holds these numbers, and extreme ones would hide a fault or feign one."""
    fields = call._asdict()
    if "seed" in fields:
        drops = threshold_and_scale(call.dropout_p)[0] > 0
        fields |= {"seed": new.seed(call.seed), "dropout_p": 0.25 if drops else call.dropout_p}
    if "scale" in fields:
        fields["scale"] = call.query.shape[-1] ** -0.5 * (1 if call.scale > 0 else -1)
    if fields.get("softcap"):
        fields["softcap"] = 3.0
    if "alpha" in fields:
        fields["alpha"] = 1.0 if call.alpha == 1 else 1.7
        fields |= {name: 0.75 for name in ("limit", "up_offset") if fields[name]}
    return call._make(fields.values())


def _resized(x: Tensor, own: Sequence[int], shape: Sequence[int]) -> list[int]:
    """The shape of an operand that broadcasts to `own`, once that has become `shape`."""
    sizes = zip(x.shape, own, shape, strict=False)
    return [1 if size == 1 != old else new for size, old, new in sizes]


def _addend(new: Operands, x: Any, own: Sequence[int], shape: Sequence[int], scale: float) -> Any:
    return None if x is None else new.normal(x, *_resized(x, own, shape), scale=scale)


def _sinks(new: Operands, x: Tensor | None, heads: int) -> Any:
    """So large that they take about as much weight as all the keys."""
    return None if x is None else new.holding(x, new.samples.normal(torch.float32, heads) + 6.5)


def _mask(new: Operands, x: Tensor | None, own: Sequence[int], shape: Sequence[int]) -> Any:
    """With holes, with full and empty blocks, and with a sequence that is only padded."""
    if x is None:
        return None
    mask = new.samples.mask(True, *_resized(x, own, shape))
    assert mask is not None
    mask[..., :128] = True
    mask[..., :128, 192:256] = False
    mask[1:2, :, :, :-24], mask[1:2, :, :, 128:][..., -24:] = True, False
    return new.holding(x, mask)


def _with_saved(new: Operands, call: Any, trial: Any, forward: str) -> Any:
    """A backward call also takes what its forward pass has left."""
    if not hasattr(call, "stats"):
        return trial
    named: Any = arguments.ARGUMENTS[forward]
    out, stats = fallbacks.run(forward, named._make(getattr(trial, x) for x in named._fields))
    # The kernels take dense statistics, so only their alignment counts.
    stats = new.holding(as_matrix(call.stats).flatten(), stats.flatten()).view_as(stats)
    grad_out = new.normal(call.grad_out, *out.shape)
    return trial._replace(grad_out=grad_out, out=new.holding(call.out, out), stats=stats)


def _attention(call: Any) -> Recipe:
    own = (*call.query.shape[:3], call.key.shape[2])
    group = own[1] // call.key.shape[1]

    def build(new: Operands, batch: int, key_heads: int, queries: int, keys: int) -> Any:
        queries = keys if getattr(call, "joined", False) else queries
        shape = (batch, key_heads * group, queries, keys)
        trial = _tame(call, new)._replace(
            query=new.normal(call.query, *shape[:3], call.query.shape[3]),
            key=new.normal(call.key, batch, key_heads, keys, call.key.shape[3]),
            value=new.normal(call.value, batch, key_heads, keys, call.value.shape[3]),
            bias=_addend(new, call.bias, own, shape, 1.0),
            alibi_slopes=_addend(new, call.alibi_slopes, own, shape, 0.02),
            sinks=_sinks(new, call.sinks, shape[1]),
            attn_mask=_mask(new, call.attn_mask, own, shape),
            key_mask=_mask(new, call.key_mask, (*own[:2], 0, own[3]), shape),
        )
        if call.mask_blocks is not None:
            whole = arguments.SummariseMask(trial.attn_mask.expand(-1, -1, queries, keys))
            blocks = fallbacks.run("summarise_mask", whole)[0]
            trial = trial._replace(mask_blocks=new.holding(call.mask_blocks, blocks))
        return _with_saved(new, call, trial, "attention_forward")

    lengths = (sizes_for(own[2], _QUERIES), sizes_for(own[3], _KEYS, _SPLIT_KEYS))
    return ([2, own[0]], [2, call.key.shape[1]], *lengths), build


def _packed_attention(call: Any) -> Recipe:
    sequences, group = len(call.cu_seqlens_q) - 1, call.query.shape[1] // call.key.shape[1]
    longest = (min(call.max_seqlen_q, len(call.query)), min(call.max_seqlen_k, len(call.key)))
    own = (sequences, call.query.shape[1], *longest)
    width = own[3] if call.bias is None or call.bias.shape[3] == 1 else call.bias.shape[3]

    def build(new: Operands, count: int, key_heads: int, queries: int, keys: int) -> Any:
        def starts(longest: int) -> list[int]:
            """A long sequence, then a short one and an empty one."""
            lengths = itertools.cycle([longest, min(longest, 7), 0])
            return [0, *itertools.accumulate(itertools.islice(lengths, count))]

        shape, of_q, of_k = (count, key_heads * group, queries, keys), starts(queries), starts(keys)
        if getattr(call, "joined", False):
            of_q = of_k = starts(min(queries, keys))
        trial = _tame(call, new)._replace(
            query=new.normal(call.query, of_q[-1], shape[1], call.query.shape[2]),
            key=new.normal(call.key, of_k[-1], key_heads, call.key.shape[2]),
            value=new.normal(call.value, of_k[-1], key_heads, call.value.shape[2]),
            bias=_addend(new, call.bias, own, shape, 1.0),
            alibi_slopes=_addend(new, call.alibi_slopes, own, shape, 0.02),
            sinks=_sinks(new, call.sinks, shape[1]),
            cu_seqlens_q=new.numbers(call.cu_seqlens_q, of_q),
            cu_seqlens_k=new.numbers(call.cu_seqlens_k, of_k),
            max_seqlen_q=queries,
            max_seqlen_k=keys,
        )
        return _with_saved(new, call, trial, "packed_attention_forward")

    lengths = (sizes_for(own[2], _QUERIES), sizes_for(width, _KEYS))
    return ([3, sequences], [2, call.key.shape[1]], *lengths), build


def _summarise_mask(call: arguments.SummariseMask) -> Recipe:
    batch, heads, queries, keys = own = call.attn_mask.shape
    sizes = ([2, batch], [2, heads], sizes_for(queries, _QUERIES), sizes_for(keys, _SPLIT_KEYS))
    return sizes, lambda new, *shape: arguments.SummariseMask(
        _mask(new, call.attn_mask, own, shape)
    )


def _product_sizes(input: Tensor, is_persistent: bool = False) -> list[list[int]]:
    """Of tokens and features. Where programs take tile after tile, there are more tiles."""
    tokens, wanted = input.shape[:-1].numel(), 1168  # over one group of tiles that share L2
    if tokens <= checks.SHORT_BATCH:
        wanted = 208
    elif is_persistent:
        room = cuda.multiprocessors(input.get_device()) * _OUTPUTS_PER_MULTIPROCESSOR
        wanted = max(wanted, room // _UNITS // 128 * 128 + 144)
    return [sizes_for(tokens, wanted), sizes_for(input.shape[-1], _FEATURES, period=_DEPTH)]


def _linear(call: arguments.Linear) -> Recipe:
    def build(new: Operands, tokens: int, features: int, units: int) -> Any:
        weight, bias = new.layer(call.weight, call.bias, units, features)
        residual = new.rows(call.residual, tokens, units)
        return arguments.Linear(new.rows(call.input, tokens, features), weight, bias, residual)

    return [*_product_sizes(call.input), sizes_for(len(call.weight), _UNITS)], build


def _qkv(call: arguments.Qkv) -> Recipe:
    layers = ((call.w_query, call.b_query), (call.w_key, call.b_key), (call.w_value, call.b_value))

    def build(new: Operands, tokens: int, features: int, *widths: int) -> Any:
        made = (new.layer(*x, units, features) for x, units in zip(layers, widths, strict=True))
        return arguments.Qkv(new.rows(call.input, tokens, features), *itertools.chain(*made))

    return [*_product_sizes(call.input), *(sizes_for(len(w), 144) for w, _ in layers)], build


def _is_persistent(call: Any) -> bool:
    """Whether the feed-forward may take Hopper's kernels."""
    is_narrow = call[0].dtype != torch.float32
    return is_narrow and not call.dropout_p and cuda.architecture(call[0].get_device()) == 90


def _feed_forward(call: arguments.FeedForward) -> Recipe:
    """A residual goes to `linear_forward`, which has its own trial."""

    def build(new: Operands, tokens: int, features: int, units: int) -> Any:
        w_in, b_in = new.layer(call.w_in, call.b_in, units, features)
        w_gate, b_gate = new.layer(call.w_gate, call.b_gate, units, features)
        # With this second product, an error in one hidden unit is not lost among the others.
        w_out = torch.eye(units, dtype=w_in.dtype, device=w_in.device)
        return _tame(call, new)._replace(
            input=new.rows(call.input, tokens, features), w_in=w_in, b_in=b_in, w_gate=w_gate,
            b_gate=b_gate, w_out=w_out, b_out=None, residual=None,
        )  # fmt: skip

    sizes = _product_sizes(call.input, _is_persistent(call))
    return [*sizes, sizes_for(len(call.w_in), _UNITS)], build


def _feed_forward_backward(call: arguments.FeedForwardBackward) -> Recipe:
    def build(new: Operands, tokens: int, features: int, units: int) -> Any:
        return _tame(call, new)._replace(
            grad_out=new.rows(call.grad_out, tokens, features),
            w_out=new.layer(call.w_out, None, features, units)[0],
            products=new.normal(call.products, len(call.products), tokens, units),
        )

    sizes = _product_sizes(call.grad_out, _is_persistent(call))
    return [*sizes, sizes_for(call.products.shape[2], _UNITS)], build


def _moe(call: Any) -> Recipe:
    (own_experts, _, own_features), (_, own_outs, own_units) = call.w_in.shape, call.w_out.shape
    own_tokens, choices = call[0].shape[:-1].numel(), call.expert_indices.shape[-1]

    def build(
        new: Operands, tokens: int, experts: int, features: int, units: int, outs: int
    ) -> Any:
        # The first experts are the most chosen, some twice by one token, and the second by none.
        drawn = new.samples.normal(torch.float32, tokens, choices, scale=experts / 2).abs().long()
        indices = torch.where(drawn % experts == 1, experts - 1, drawn % experts)
        rows, given = units * (2 if call.gate else 1), call._asdict()
        widths = {"input": features, "grad_out": outs, "residual": outs, "expert_weights": choices}
        shapes = {
            "products": (tokens * choices, rows),
            "b_in": (experts, rows),
            "b_out": (experts, outs),
        }
        return _tame(call, new)._replace(
            **{
                name: new.rows(given[name], tokens, x)
                for name, x in widths.items()
                if name in given
            },
            **{name: new.normal(given[name], *x) for name, x in shapes.items() if name in given},
            expert_indices=new.holding(as_matrix(call.expert_indices), indices),
            w_in=new.normal(call.w_in, experts, rows, features, scale=max(features, 1) ** -0.5),
            w_out=new.normal(call.w_out, experts, outs, units, scale=max(units, 1) ** -0.5),
        )

    # A few tokens have other kernels, with longer steps. The others' sort takes two rounds, and
    # with many experts their groups are short, for which there are other tiles.
    is_few = own_tokens <= checks.DECODE_QUERIES and not getattr(call, "keep_products", True)
    tokens, depth = (13, 2 * _FEATURES) if is_few else (max(_SLOTS // choices, 17), _FEATURES // 2)
    is_short = not is_few and own_tokens * choices < checks.SHORT_GROUP * own_experts
    experts = tokens * choices // checks.SHORT_GROUP + 1 if is_short else 5
    depths = (sizes_for(x, depth, period=_DEPTH) for x in (own_features, own_units, own_outs))
    return [[tokens, own_tokens], [experts, own_experts], *depths], build


def _norm(call: Any) -> Recipe:
    def build(new: Operands, rows: int) -> Any:
        given = {k: x for k, x in call._asdict().items() if isinstance(x, Tensor) and k != "seed"}
        made = {
            name: new.normal(x)
            if name in ("weight", "bias", "input_scale")
            else new.rows(x, rows, x.shape[-1])
            for name, x in given.items()
        }
        return _tame(call, new)._replace(**made)

    return [[141, call[0].shape[:-1].numel()]], build


def _rotary(call: Any) -> Recipe:
    own = call[0].shape[:2]

    def build(new: Operands, batch: int, length: int) -> Any:
        made = {}
        for name, x in call._asdict().items():
            if name == "start":
                made[name] = new.numbers(x, 2)
            elif name.startswith("cached"):
                made[name] = new.normal(x, batch, x.shape[1], length + 7, x.shape[3])
            elif isinstance(x, Tensor) and x.dim() == 1:
                made[name] = new.normal(x)
            elif isinstance(x, Tensor):
                made[name] = new.normal(x, *_resized(x, own, (batch, length)), *x.shape[2:])
        return call._replace(**made)

    # The weights' gradients have 1,024 programs for each block of heads, which then take turns.
    has_norm = call.query_weight is not None or call.key_weight is not None
    wanted = 528 if has_norm and isinstance(call, arguments.RotaryBackward) else 2
    return ([2, own[0]], sizes_for(own[1], wanted)), build


def _feature_sizes(own: int, weights: Sequence[Any]) -> list[int]:
    """Rows of 4 bits hold whole blocks."""
    has_blocks = any(isinstance(x, Quantised) and x.levels is not None for x in weights)
    return [2368, own] if has_blocks else sizes_for(own, 2320)


def _decode_linear(call: arguments.DecodeLinear | arguments.QuantisedLinear) -> Recipe:
    names = [x for x in PLACES if getattr(call, f"w_{x}") is not None]
    weights = [weight_of(call, name) for name in names]

    def build(new: Operands, tokens: int, features: int, *widths: int) -> Any:
        vectors = ("norm_weight", "norm_bias", "branch_weight")
        made = {name: new.normal(getattr(call, name), features) for name in vectors}
        for name, own, units in zip(names, weights, itertools.cycle(widths)):
            weight, made[f"b_{name}"] = new.layer(own, getattr(call, f"b_{name}"), units, features)
            parts = weight.tensors if isinstance(weight, Quantised) else (weight,)
            made |= zip(arguments_at(name), parts, strict=False)
        return call._replace(
            input=new.rows(call.input, tokens, features),
            branch_residual=new.rows(call.branch_residual, tokens, features),
            residual=new.rows(call.residual, tokens, sum(widths)),
            **made,
        )

    tokens, features = call.input.shape[:-1].numel(), call.input.shape[-1]
    # A gate is as wide as the first weight, and adds nothing to the result's width.
    widths = [len(getattr(call, f"w_{name}")) for name in names[: 1 if call.activation else 3]]
    sizes = [[13 if tokens > 1 else 1, tokens], _feature_sizes(features, weights)]
    return [*sizes, *(sizes_for(units, 80) for units in widths)], build


def _widen_weight(call: arguments.WidenWeight) -> Recipe:
    def build(new: Operands, units: int, features: int) -> Any:
        operands: Any = (*new.quantised(weight, units, features).tensors, call.dtype)
        return arguments.WidenWeight(*operands)

    weight = Quantised(*call[:-1])
    units, features = weight.shape
    return [[83, units], _feature_sizes(features, [weight])], build


def _decode_attention(call: arguments.DecodeAttention) -> Recipe:
    own_batch, own_heads, own_slots, dim = call.cached_keys.shape
    group, value_dim = call.query.shape[2] // own_heads, call.cached_values.shape[3]
    own = (own_batch, own_heads * group, 1, own_slots)

    def build(new: Operands, batch: int, key_heads: int, slots: int) -> Any:
        shape = (batch, key_heads * group, 1, slots)
        tables = {
            name: new.normal(x, *_resized(x, own[:1], shape), *x.shape[1:], scale=0.7)
            for name, x in (("cos", call.cos), ("sin", call.sin))
            if x is not None
        }
        keys = new.normal(call.cached_keys, batch, key_heads, slots, dim)
        if call.key is not None and call.value is None:
            values = keys[..., :value_dim]
        else:
            values = new.normal(call.cached_values, batch, key_heads, slots, value_dim)
        return _tame(call, new)._replace(
            query=new.normal(call.query, batch, 1, shape[1], dim),
            key=new.normal(call.key, batch, 1, key_heads, dim),
            value=new.normal(call.value, batch, 1, key_heads, value_dim),
            **tables,
            query_weight=new.normal(call.query_weight, scale=0.5),
            key_weight=new.normal(call.key_weight, scale=0.5),
            cached_keys=keys,
            cached_values=values,
            sinks=_sinks(new, call.sinks, shape[1]),
            position=new.numbers(call.position, max(slots - 40, 0)),
            bias=_addend(new, call.bias, own, shape, 1.0),
            key_mask=_mask(new, call.key_mask, (own_batch, 0, 0, own_slots), shape),
        )

    return ([2, own_batch], [2, own_heads], sizes_for(own_slots, _KEYS, _SPLIT_KEYS)), build


def _cross_entropy_rows(call: arguments.CrossEntropyRows) -> Recipe:
    def build(new: Operands, rows: int, width: int) -> Any:
        # The last row has the last label, and the first is ignored unless it is the only one.
        labels = [width * row // max(rows - 1, 1) - (rows > 1) for row in range(rows)]
        # Spread so widely that some probabilities are large enough for their errors to show.
        logits = new.normal(call.logits, rows, width, scale=6.0)
        return arguments.CrossEntropyRows(
            logits, new.numbers(call.target, labels), new.normal(call.factors, rows),
            new.normal(call.entropy_factors, rows), label_smoothing=0.1, logit_scale=0.7,
            softcap=20.0 if call.softcap else 0.0, with_statistics=call.with_statistics,
        )  # fmt: skip

    rows, width = call.logits.shape
    return ([9, rows], sizes_for(width, 33008)), build


_RECIPES: dict[str, Callable[[Any], Recipe]] = {
    **dict.fromkeys(("attention_forward", "attention_backward"), _attention),
    **dict.fromkeys(("packed_attention_forward", "packed_attention_backward"), _packed_attention),
    **dict.fromkeys(("add_norm_forward", "add_norm_backward"), _norm),
    **dict.fromkeys(("rotary_forward", "rotary_backward", "rotary_into_cache"), _rotary),
    "summarise_mask": _summarise_mask,
    "linear_forward": _linear,
    "qkv_forward": _qkv,
    "feed_forward_forward": _feed_forward,
    "feed_forward_backward": _feed_forward_backward,
    **dict.fromkeys(("moe_forward", "moe_backward"), _moe),
    "decode_linear": _decode_linear,
    "quantised_linear": _decode_linear,
    "widen_weight": _widen_weight,
    "decode_attention": _decode_attention,
    "cross_entropy_rows": _cross_entropy_rows,
}


def candidates(op: str, call: Any) -> Iterator[Any]:
    """Those with the fewest of the real call's sizes first. The last has all of them."""
    sizes, build = _RECIPES[op](call)
    ranked = [list(enumerate(dict.fromkeys(choices))) for choices in sizes]
    for choice in sorted(itertools.product(*ranked), key=lambda x: sum(rank for rank, _ in x)):
        try:
            trial = build(Operands(call[0].device), *(size for _, size in choice))
            checks.for_kernel(trial)
        except ValueError:  # with these sizes, the op does not take these strides
            continue
        yield trial
