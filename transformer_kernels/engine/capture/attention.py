"""Makes a plan's step of a call of SDPA, or of the softmax of scores times values."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

import torch

from ..functions import words
from ..ir import steps
from ..ir.plan import INPUT, Argument, Member, Value
from ..runtime.guard import is_causal_pattern
from .dummy import Unfit
from .layout import Tokens
from .names import CASTS, LAYOUTS
from .recorder import Lengths, Node
from .scores import HIDDEN, Edit, is_over_last_axis, operands_of, past_reshapes, read

_SDPA = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
_OF_PATTERNS = LAYOUTS | CASTS | words("bool eq ne invert logical_not rsub mul")


@dataclass
class Scores:
    """What happens to `query @ key.mT` before the softmax, and just after it."""

    scale: float = 1.0
    softcap: float | None = None
    added: list[Node] = field(default_factory=list)
    merged: set[Node] = field(default_factory=set)  # added where batch and heads are one axis
    visible: Node | None = None
    hidden: Node | None = None  # the opposite
    sinks: Node | None = None
    causal: bool = False
    finite: bool = False
    finite_causal: bool = False
    dropout_p: float = 0.0


def _number(x: Any) -> float | None:
    return x if isinstance(x, (int, float)) else None


def _hides(score: Any) -> bool:
    return (_number(score) or 0) <= HIDDEN


def _is_lowest(score: Any, dtype: torch.dtype) -> bool:
    """Or so low that adding a score to it changes nothing."""
    return (_number(score) or 0) <= max(torch.finfo(dtype).min, -1e30)


def are_weights(x: Any) -> bool:
    """Whether it is attention's softmax, whose last axis follows the count of keys."""
    while isinstance(x, Node) and (x := past_reshapes(x)).name == "dropout":
        x = x.args[0]
    is_softmax = isinstance(x, Node) and is_over_last_axis(x, "softmax")
    return is_softmax and x.value.shape[-1] != x.resized.value.shape[-1]


def _has_source(node: Node) -> bool:
    return bool(node.source) or any(map(_has_source, node.inputs()))


def _is_lower_triangle(node: Node, negated: bool = False) -> bool:
    masks = [(x.value == 0) == negated for x in (node, node.resized)]
    return all(x.dim() > 1 and x.shape[-1] > 1 and is_causal_pattern(x.clone()) for x in masks)


def _only_slices_the_pattern(node: Node) -> bool:
    if node.source:
        return isinstance(node.source, Member) and is_causal_pattern(node.value)
    parts = list(node.inputs())
    return node.name in _OF_PATTERNS and len(parts) == 1 and _only_slices_the_pattern(parts[0])


def _is_causal_buffer(node: Node, negated: bool = False) -> bool:
    """A small sample cannot tell causality from a long window, so the whole buffer must show it."""
    return _only_slices_the_pattern(node) and _is_lower_triangle(node, negated)


def _read_masks(edits: list[Edit], scores: Scores) -> None:
    """Takes them off the front of `edits`."""
    while edits:
        kind, node, _, operand, fill = edits[0]
        if kind == "fill" and _is_causal_buffer(operand, negated=True):
            if not _hides(fill):
                raise Unfit("it fills later keys' scores with an unusual value")
            scores.causal, scores.finite_causal = True, fill > -torch.inf
        elif kind == "fill" and not (scores.added or scores.hidden):
            if operand.has_tokens or not _is_lowest(fill, node.value.dtype):
                raise Unfit("it fills hidden keys' scores with an unusual value")
            scores.hidden, scores.finite = operand, fill > -torch.inf
            scores.merged.update([operand] if node.ndim == 3 else [])
        elif kind == "add" and isinstance(operand, Node):
            kept = edits[1].operand if edits[1:] and edits[1].kind == "mul" else None
            if isinstance(kept, Node) and _is_causal_buffer(kept):
                # GPT-1's `scores * triangle - 10000 * (1 - triangle)`.
                is_opposite = _is_causal_buffer(operand, negated=True)
                if not is_opposite or operand.value.min() > HIDDEN * 0.99:
                    raise Unfit("it fills later keys' scores with an unusual value")
                scores.causal = scores.finite_causal = True
                del edits[1]
            else:
                scores.added.append(operand)
                scores.merged.update([operand] if node.ndim == 3 else [])
        else:
            return
        del edits[0]


def _read_factor(edits: list[Edit]) -> float:
    """Takes the numbers that follow no size off the front of `edits`."""
    factor = 1.0
    while edits and edits[0].kind in ("mul", "div"):
        kind, node, _, number, _ = edits[0]
        if _number(number) is None or number not in node.resized.args:
            break
        factor *= number if kind == "mul" else 1 / number
        del edits[0]
    return factor


def _read_softmax(weights: Node, scores: Scores) -> tuple[Node, Node]:
    """The query, and the transposed key."""
    product, edits, sinks, softmax, scores.dropout_p = read(weights)
    if sinks is not None:
        scores.sinks = sinks.past(LAYOUTS | CASTS)
        if sinks.has_tokens or scores.sinks.value.shape != softmax.value.shape[1:2]:
            raise Unfit("it leaves out some of its attention weights")
    _read_masks(edits, scores)
    scores.scale = _read_factor(edits)
    if edits and edits[0].kind == "tanh":
        del edits[0]
        scores.softcap = scores.scale
        scores.scale *= _read_factor(edits)
    given, resized = operands_of(product), operands_of(product.resized)
    factors, beta = (given["batch1"], given["batch2"]), given["beta"]
    if edits or not all(x.has_tokens for x in factors):
        raise Unfit(f"its attention scores go through {(edits[0].node if edits else product).name}")
    is_fixed = all(resized[x] == given[x] for x in ("beta", "alpha"))
    if not is_fixed or (beta and (beta * scores.scale != 1 or scores.softcap)):
        raise Unfit("it scales its attention's bias")
    if beta:
        scores.added.append(given["input"])
        scores.merged.add(given["input"])
    scores.scale *= given["alpha"]
    return factors


def _read_sdpa_mask(mask: Node, scores: Scores) -> None:
    mask = mask.past(("contiguous",))
    if mask.value.dtype == torch.bool:
        scores.visible = mask
    elif (
        mask.name == "where"
        and _is_lowest(mask.args[2], mask.value.dtype)
        and isinstance(mask.args[1], Node)
    ):
        scores.visible, scores.added = mask.args[0], [mask.args[1]]
        scores.finite = mask.args[2] > -torch.inf
    elif mask.name == "add" and all(isinstance(x, Node) for x in mask.args) and not mask.kwargs:
        scores.added = list(mask.args[::-1])
    else:
        scores.added = [mask]


def _masks(parser: Any, scores: Scores, heads: int) -> tuple[Any, ...]:
    """The mask is the term that was added last, if it is an argument. The others are the bias."""
    mask, added, emitter = scores.visible or scores.hidden, scores.added, parser.emitter
    if mask is None and added and isinstance(added[0].source, Argument) and added[0].ndim != 3:
        mask, added = added[0], added[1:]
    if any(x.has_tokens or x.ndim > 4 for x in (*added, *filter(None, [mask]))):
        raise Unfit("its attention bias depends on its tokens")

    def value_of(x: Node) -> Value:
        value = parser.side(x, x.resized)
        if x in scores.merged and x.ndim == 3 and len(x.value) > 1:
            return emitter.view(steps.Torch(torch.unflatten), value, 0, (-1, heads))
        return value

    if not all(x.value.is_floating_point() for x in added) or (
        mask not in (None, scores.visible, scores.hidden) and not mask.value.is_floating_point()
    ):
        raise Unfit("it adds a mask that is not floating point")
    if scores.finite_causal and added:
        raise Unfit("it combines a finite causal mask with a bias")
    bias = None
    for term in added:
        dtype = torch.promote_types(term.value.dtype, added[0].value.dtype)
        value = value_of(term)
        bias = value if bias is None else emitter.add(steps.Torch("add", dtype=dtype), bias, value)
    is_own = mask is not None and not _has_source(mask)
    negated = mask is scores.hidden
    looks_causal = scores.causal or (
        mask is not None and is_own and _is_lower_triangle(mask, negated)
    )
    op = steps.Masks(scores.causal, scores.finite, scores.finite_causal, looks_causal)
    value = None if mask is None else value_of(mask)
    if mask is not None and negated:
        value = emitter.view(steps.Torch("logical_not"), value)
    return emitter.add(op, value, bias)


def _lengths_of(node: Node) -> Node | None:
    """Those of the sequences, if the node is a view of one that was cut from all the tokens."""
    while node.name in LAYOUTS:
        if node.name == "split" and isinstance(node.args[1], Lengths):
            return node.args[1].node
        node = node.args[0]
    return None


def _sequences(parser: Any, scores: Scores, lengths: list[Node | None]) -> tuple[Any, ...]:
    has_masks = scores.added or scores.visible or scores.hidden or scores.finite_causal
    if len(set(lengths)) > 1 or has_masks or parser.input.ndim != 2:
        raise Unfit("it cuts its tokens into sequences in an unusual way")
    count = parser.emitter.view(steps.Size(0), INPUT)
    sizes = parser.side(lengths[0], lengths[0] and lengths[0].resized)
    return parser.emitter.add(steps.Sequences(scores.causal), sizes, count)


def _check_layout(query: Tokens, key: Tokens, queries: int) -> int:
    """Each query must meet the keys of its own sequence and head. Returns how many it meets."""
    batch, group = query.count // queries, query.heads // key.heads
    if (
        query.rows.dim() == key.rows.dim() == 2
        and len(query.rows) % batch == len(key.rows) % batch == 0
    ):
        query, key = (
            dataclasses.replace(x, rows=x.rows.unflatten(0, (batch, -1))) for x in (query, key)
        )
    keys = key.count // batch
    fits = query.rows.dim() == key.rows.dim() == 3 and query.heads % key.heads == 0
    if fits:
        rows = key.rows.repeat_interleave(query.rows.shape[1] // key.rows.shape[1], dim=1)
        key, sequence = dataclasses.replace(key, rows=rows), torch.arange(batch)[:, None, None]
        position = torch.arange(query.rows.shape[2]) if queries > 1 else 0
        fits = bool(
            query.rows.shape[0] == batch
            and (query.token == sequence * queries + position).all()
            and (queries == 1 or (query.head == torch.arange(query.heads)[:, None]).all())
            and (key.token == sequence * keys + torch.arange(rows.shape[2])).all()
            and (key.head[:, :, None] == query.head[..., None] // group).all()
        )
    if not fits:
        raise Unfit("its attention does not run along each sequence, head by head")
    return key.rows.shape[2]


def parse(parser: Any, node: Node) -> Tokens:
    scores, is_sdpa = Scores(), node.name != "matmul"
    if is_sdpa:
        given = dict(zip(_SDPA, node.args, strict=False)) | node.kwargs
        operands = [given[name] for name in _SDPA[:3]]
        scores.scale = given.get("scale") or operands[0].value.shape[-1] ** -0.5
        scores.causal, scores.dropout_p = given.get("is_causal", False), given.get("dropout_p", 0.0)
        if given.get("scale") != node.resized.kwargs.get("scale"):
            raise Unfit("its attention's scale depends on its input's size")
        if given.get("attn_mask") is not None:
            _read_sdpa_mask(given["attn_mask"], scores)
    else:
        operands = [*_read_softmax(node.args[0], scores), node.args[1]]
    if not all(x.has_tokens for x in operands):
        raise Unfit("its attention has learned queries or keys")
    query = parser.operand(operands[0])
    # Without a cache the rows may hold several documents, whose kernel takes keys as tokens.
    cached = parser.has_cache
    key = parser.operand(operands[1], transposed=not is_sdpa, repeats=True, cached=cached)
    value = parser.operand(operands[2], repeats=True, cached=cached)
    if key.cached != value.cached:
        key = parser.operand(operands[1], transposed=not is_sdpa, repeats=True)
        value = parser.operand(operands[2], repeats=True)
    queries, lengths = parser.input.value.shape[-2], [*map(_lengths_of, operands)]
    alike = key.space == value.space and key.heads == value.heads
    if not (alike and query.space == "input" and query.dim == key.dim):
        raise Unfit("its queries, keys and values differ in an unusual way")
    met = {_check_layout(query, x, queries) for x in (key, value)}
    keys = key.count * queries // query.count
    if met != {keys} and met != {queries}:
        raise Unfit("its attention leaves out some keys")
    op = steps.Attend(
        scale=scores.scale,
        heads=query.heads,
        key_heads=key.heads,
        dim=query.dim,
        dropout_p=scores.dropout_p,
        softcap=scores.softcap,
        cached=key.cached,
        cross=key.space != "input",
        cuts_keys=met != {keys} and not scores.causal,
        packed=any(lengths),
        value_dim=None if value.dim == query.dim else value.dim,
    )
    emitter = parser.emitter
    tensors = [x.value if x.cached else emitter.flat(x) for x in (query, key, value)]
    masks = (
        _sequences(parser, scores, lengths) if op.packed else _masks(parser, scores, query.heads)
    )
    sinks = scores.sinks and parser.side(scores.sinks, scores.sinks.resized)
    out = emitter.add(op, *tensors, *masks, sinks, at=node)
    return query.like(emitter.with_heads(out, query.heads, value.dim), value.dim)
