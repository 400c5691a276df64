"""Calls of torch's that hide attention inside them, spelled in the calls that the rules know.

Each takes its node and then proxies of its arguments. It returns None, before it has made any call,
for a form that is left as it is.
"""

import inspect
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from ...backends import compiler_private
from .graph import name_of, sizes_of, value_of


def _shape(x: fx.Proxy) -> tuple[Any, ...]:
    return sizes_of(value_of(x.node).shape)


def _arranged(x: Any, have: list[str], want: list[str]) -> Any:
    return x if have == want else x.permute(*map(have.index, want))


def _einsum(node: fx.Node, equation: Any, *operands: Any) -> Any:
    """A product of matrices, with the same leading axes on both sides, in any order."""
    if not isinstance(equation, str) or "->" not in equation or len(operands) != 2:
        return None
    given, result = equation.replace(" ", "").split("->")
    # Each axis behind an ellipsis gets a name of its own.
    left, right, out = (
        [*term.replace("...", "0123456789"[: len(shape) - len(term) + 3])]
        for term, shape in zip(
            (*given.split(","), result), (*map(_shape, operands), value_of(node).shape), strict=True
        )
    )
    columns, inner = (
        [x for x in right if x in a and x not in b] for a, b in ((out, left), (left, out))
    )
    rows = [x for x in out if x not in right][-1:]
    leading = [x for x in out if x not in rows + columns]
    # Several heads of queries may share their keys and values.
    shared = [x for x in leading if x in right]
    wanted = (leading + rows + inner, shared + inner + columns, leading + rows + columns)
    if not (len(rows) == len(inner) == len(columns) == 1 and len(set(left)) == len(left)):
        return None
    if [*map(sorted, wanted)] != [*map(sorted, (left, right, out))]:
        return None
    # Over an axis of size 1 torch multiplies, which has other rules for dtypes.
    sizes = {
        _shape(x)[axes.index(inner[0])] for x, axes in zip(operands, (left, right), strict=True)
    }
    if len(sizes) > 1 or sizes == {1}:
        return None
    # The result keeps its layout, so no later `view` can tell the two spellings apart.
    has_products_layout = value_of(node).permute(*map(out.index, wanted[2])).is_contiguous()
    if not (has_products_layout or value_of(node).is_contiguous()):
        return None
    second = _arranged(operands[1], right, wanted[1])
    if shared != leading:
        second = second[tuple(slice(None) if x in shared else None for x in leading)]
    product = _arranged(_arranged(operands[0], left, wanted[0]) @ second, wanted[2], out)
    return product if has_products_layout else product.contiguous()


def _weights_on_the_right(node: fx.Node, *operands: Any, **options: Any) -> Any:
    """`value @ softmax(...).mT`, as the attention of convolutional models has it."""
    if options or len(operands) != 2 or len(_shape(operands[0])) < 2:
        return None
    turned = operands[1].node
    if name_of(turned) not in ("transpose", "permute", "mT") or len(turned.all_input_nodes) != 1:
        return None
    (weights,) = turned.all_input_nodes
    if name_of(weights) != "softmax" or not _is_transposed(value_of(weights), value_of(turned)):
        return None
    transposed = fx.Proxy(weights, operands[0].tracer) @ operands[0].transpose(-1, -2)
    return transposed.transpose(-1, -2).contiguous()


def _is_transposed(x: torch.Tensor, other: torch.Tensor) -> bool:
    if x.dim() < 2 or 1 in sizes_of(x.shape[-2:]):  # the strides of such axes tell nothing
        return False
    *leading, rows, columns = sizes_of(x.stride())
    return sizes_of(other.stride()) == (*leading, columns, rows)


def _only_its_first_result_is_used(node: fx.Node) -> bool:
    return all(name_of(user) == "getitem" and user.args[1] == 0 for user in node.users)


def _heads(operands: tuple[Any, ...], weight: Any, bias: Any, heads: int) -> list[Any]:
    """Query, key and value, each with its heads on an axis before the features."""
    if len({x.node for x in operands}) == 1:
        whole = F.linear(operands[0], weight, bias).unflatten(-1, (3, heads, -1))
        return [whole.select(-3, at) for at in range(3)]
    width = _shape(weight)[1]
    rows = [slice(at * width, (at + 1) * width) for at in range(3)]
    return [
        F.linear(x, weight[own], None if bias is None else bias[own]).unflatten(-1, (heads, -1))
        for x, own in zip(operands, rows, strict=True)
    ]


_ATTENTION = inspect.signature(F.multi_head_attention_forward)
_RARE = ("bias_k", "bias_v", "static_k", "static_v", "add_zero_attn", "use_separate_proj_weight")


def _multi_head_attention(node: fx.Node, *args: Any, **kwargs: Any) -> Any:
    bound = _ATTENTION.bind(*args, **kwargs)
    bound.apply_defaults()
    given = bound.arguments
    operands, heads = (given["query"], given["key"], given["value"]), given["num_heads"]
    padding, mask, needs_weights = (
        given[x] for x in ("key_padding_mask", "attn_mask", "need_weights")
    )
    is_usual = all(given[x] is None or given[x] is False for x in _RARE) and isinstance(heads, int)
    dtypes = {value_of(x.node).dtype for x in (*operands, padding, mask) if x is not None}
    if not (is_usual and _only_its_first_result_is_used(node) and len(_shape(operands[0])) == 3):
        return None
    if torch.bool in dtypes or (needs_weights and len(dtypes) > 1):
        return None
    is_causal = given["is_causal"] and padding is None and not needs_weights
    if is_causal:
        mask = None
    elif mask is not None and len(_shape(mask)) == 3:
        mask = mask.unflatten(0, (-1, heads))
    if padding is not None:
        mask = padding[:, None, None] if mask is None else mask + padding[:, None, None]
    parts = _heads(operands, given["in_proj_weight"], given["in_proj_bias"], heads)
    query, key, value = (x.permute(1, 2, 0, 3) for x in parts)
    rate = given["dropout_p"] if given["training"] else 0.0
    if needs_weights:  # torch then spells attention out, and a row that sees no key is NaN
        scores = query @ key.transpose(2, 3) * (_shape(operands[0])[2] // heads) ** -0.5
        weights = (scores if mask is None else scores + mask).softmax(-1)
        mixed = F.dropout(weights, rate).type_as(value) @ value
    else:
        mixed = F.scaled_dot_product_attention(query, key, value, mask, rate, is_causal)
    mixed = mixed.permute(2, 0, 1, 3).flatten(2).contiguous()
    return F.linear(mixed, given["out_proj_weight"], given["out_proj_bias"])


def _native_attention(
    operands: tuple[Any, ...], width: int, heads: int, layers: Any, mask: Any, mask_type: Any
) -> Any:
    """Any value but zero in its mask hides a key, and a row that sees no key is NaN."""
    query, key, value = (x.transpose(1, 2) for x in _heads(operands, layers[0], layers[1], heads))
    scores = query @ key.transpose(2, 3) * (width // heads) ** -0.5
    if mask is not None:
        is_of_keys = mask_type == 1 and len(_shape(mask)) == 2
        scores = scores.masked_fill((mask[:, None, None] if is_of_keys else mask) != 0, -torch.inf)
    return F.linear((scores.softmax(-1) @ value).transpose(1, 2).flatten(2), *layers[2:])


def _fast_attention(node: fx.Node, *args: Any) -> Any:
    query, key, value, width, heads, *layers, mask, _, _, mask_type = args
    if not _only_its_first_result_is_used(node):
        return None
    return _native_attention((query, key, value), width, heads, layers, mask, mask_type)


def _fast_encoder_layer(node: fx.Node, x: Any, width: int, heads: int, *args: Any) -> Any:
    attention, (is_gelu, norm_first, eps), first, second = (
        args[:4],
        args[4:7],
        args[7:9],
        args[9:11],
    )
    up, down, masks = args[11:13], args[13:15], args[15:]

    def attend(x: Any) -> Any:
        return _native_attention((x, x, x), width, heads, attention, *masks)

    def feed(x: Any) -> Any:
        return F.linear((F.gelu if is_gelu else F.relu)(F.linear(x, *up)), *down)

    for branch, (weight, bias) in ((attend, first), (feed, second)):
        if norm_first:
            x = x + branch(F.layer_norm(x, (width,), weight, bias, eps))
        else:
            x = F.layer_norm(x + branch(x), (width,), weight, bias, eps)
    return x.contiguous()


FUNCTIONS: dict[Any, Callable[..., Any]] = {
    torch.einsum: _einsum,
    **dict.fromkeys((torch.bmm, torch.matmul, operator.matmul), _weights_on_the_right),
    F.multi_head_attention_forward: _multi_head_attention,
    compiler_private.native_attention: _fast_attention,
    compiler_private.native_encoder_layer: _fast_encoder_layer,
}
