"""Hypothesis strategies for the arguments of each op, and for how its tensors lie in memory.

They draw descriptions and not tensors, so that a failure prints in a few lines.
"""

import itertools
from dataclasses import dataclass

import torch
from hypothesis import strategies as st

from transformer_kernels.check.baselines import ACTIVATIONS

from . import layouts
from .accuracy import DTYPES


@dataclass(frozen=True)
class Operand:
    shape: tuple
    dtype: torch.dtype
    layout: str = "dense"
    scale: float = 1.0
    mean: float = 0.0
    values: tuple | None = None  # random if absent

    def make(self):
        if self.values is not None:
            x = torch.tensor(self.values, dtype=self.dtype).view(self.shape)
        elif self.dtype == torch.bool:
            x = torch.rand(self.shape) < self.mean
        else:
            x = (torch.randn(self.shape) * self.scale + self.mean).to(self.dtype)
        return LAYOUTS[self.layout](x)


def dense(x):
    return x


def expanded(x):
    """A stride of zero. Not along packed tokens: between equal keys, a gradient is only noise."""
    return x.narrow(int(x.dim() == 3), 0, 1).expand(x.shape) if x.dim() > 1 else x


LAYOUTS = {layout.__name__: layout for layout in (dense, expanded, *layouts.LAYOUTS)}

dtypes = st.sampled_from(DTYPES)
# Most fast paths need dense operands, so those must stay common.
any_layout = st.sampled_from(["dense"] * len(LAYOUTS) + list(LAYOUTS))
dropout_rates = st.sampled_from([0.0, 0.0, 0.0, 0.1, 0.7])


def sizes(*edges, least=1):
    """Small ones, and those around the edges of the kernels' vectors and tiles.

    Hypothesis mixes constants from the loaded source files into wide ranges of integers, which
    would let an unrelated edit change the examples. So large sizes come from lists.
    """
    around = [edge + step for edge in edges for step in (0, -1, 1)]
    return st.integers(least, 20) | st.sampled_from(around)


@st.composite
def operands(draw, shape, dtype, **options):
    return Operand(tuple(shape), dtype, draw(any_layout), **options)


def optional(strategy):
    return st.none() | strategy


def _tokens(*edges):
    """The leading dimensions of an input."""
    return st.tuples(sizes(*edges)) | st.lists(st.integers(1, 4), max_size=3).map(tuple)


def _layer(draw, dtype, outputs, features):
    weight = draw(operands((outputs, features), dtype, scale=features**-0.5))
    return weight, draw(optional(operands((outputs,), dtype)))


def _attention_options(draw):
    reach = optional(st.sampled_from([0, 1, 7, 40, 130]))
    return {
        "is_causal": draw(st.booleans()),
        "window": draw(optional(st.tuples(reach, reach))),
        "align": draw(st.sampled_from(["top_left", "bottom_right"])),
        "scale": draw(st.sampled_from([None, None, 0.5, -0.1])),
        "dropout_p": draw(dropout_rates),
        "enable_gqa": True,
    }


def _heads(draw):
    """The counts of query and key heads, and the sizes of a key and a value."""
    key_heads, dim = draw(st.integers(1, 2)), draw(sizes(32, 64, 128))
    return key_heads * draw(st.integers(1, 3)), key_heads, dim, draw(st.just(dim) | sizes(64))


@st.composite
def attention(draw):
    dtype, batch = draw(dtypes), draw(st.integers(1, 2))
    heads, key_heads, dim, value_dim = _heads(draw)
    queries, keys = draw(sizes(32, 64, 128)), draw(sizes(64, 96, 128, 256))
    scores = st.tuples(*(st.sampled_from([n, 1]) for n in (batch, heads, queries, keys)))
    shares = st.sampled_from([0.9, 0.5, 0.05])
    mask = Operand(draw(scores), torch.bool, draw(any_layout), mean=draw(shares))
    key_mask = Operand((batch, keys), torch.bool, draw(any_layout), mean=draw(shares))
    return _attention_options(draw) | {
        "query": draw(operands((batch, heads, queries, dim), dtype)),
        "key": draw(operands((batch, key_heads, keys, dim), dtype)),
        "value": draw(operands((batch, key_heads, keys, value_dim), dtype)),
        "attn_mask": draw(optional(st.just(mask))),
        "key_mask": draw(optional(st.just(key_mask))),
        "bias": draw(optional(operands(draw(scores), dtype))),
    }


@st.composite
def packed_attention(draw):
    dtype, count = draw(dtypes), draw(st.integers(1, 4))
    heads, key_heads, dim, value_dim = _heads(draw)
    lengths = st.lists(sizes(64, 96, least=0), min_size=count, max_size=count).filter(any)
    queries = draw(lengths)
    keys = draw(st.just(queries) | lengths)
    arguments = _attention_options(draw)
    for side, spans in (("q", queries), ("k", keys)):
        starts = tuple(itertools.accumulate(spans, initial=0))
        arguments[f"cu_seqlens_{side}"] = draw(operands((count + 1,), torch.int32, values=starts))
        arguments[f"max_seqlen_{side}"] = max(spans) + draw(st.sampled_from([0, 50]))
    return arguments | {
        "query": draw(operands((sum(queries), heads, dim), dtype)),
        "key": draw(operands((sum(keys), key_heads, dim), dtype)),
        "value": draw(operands((sum(keys), key_heads, value_dim), dtype)),
    }


def _norm(draw, shape, names):
    dtype = draw(dtypes)
    # A mean far from zero shows a tail lane that was counted.
    input = draw(operands((*draw(_tokens(32)), *shape), dtype, mean=draw(st.sampled_from([3, 0]))))
    affine = {name: draw(optional(operands(shape, dtype))) for name in names}
    return {"input": input, "eps": draw(st.sampled_from([1e-5, 0.1])), **affine}


_widths = sizes(32, 256, 768, 1024, 2048)
_normalized_shapes = st.tuples(_widths) | st.tuples(st.integers(1, 5), sizes(32))


@st.composite
def layer_norm(draw):
    shape = draw(_normalized_shapes)
    return _norm(draw, shape, ("weight", "bias")) | {"normalized_shape": shape}


@st.composite
def rms_norm(draw):
    shape = draw(_normalized_shapes)
    return _norm(draw, shape, ("weight",)) | {"normalized_shape": shape}


@st.composite
def add_norm(draw):
    arguments = _norm(draw, (draw(_widths),), ("weight", "bias"))
    return arguments | {
        "residual": draw(operands(arguments["input"].shape, arguments["input"].dtype)),
        "dropout_p": draw(dropout_rates),
        "rms": draw(st.booleans()),
        "return_sum": draw(st.booleans()),
    }


@st.composite
def linear(draw):
    dtype, features = draw(dtypes), draw(sizes(32, 256, 512, 1024))
    weight, bias = _layer(draw, dtype, draw(sizes(32, 48, 64, 384)), features)
    input = draw(operands((*draw(_tokens(24, 64, 192)), features), dtype))
    return {"input": input, "weight": weight, "bias": bias}


@st.composite
def feed_forward(draw):
    dtype, features, hidden = draw(dtypes), draw(sizes(32, 64)), draw(sizes(32, 128, 384))
    arguments = {
        "input": draw(operands((*draw(_tokens(24, 64, 384)), features), dtype)),
        "activation": draw(st.sampled_from(list(ACTIVATIONS))),
        "dropout_p": draw(dropout_rates),
    }
    arguments["w_in"], arguments["b_in"] = _layer(draw, dtype, hidden, features)
    arguments["w_out"], arguments["b_out"] = _layer(draw, dtype, draw(sizes(32, 64)), hidden)
    if draw(st.booleans()):
        arguments["w_gate"], arguments["b_gate"] = _layer(draw, dtype, hidden, features)
    return arguments


@st.composite
def moe_feed_forward(draw):
    dtype, features, hidden = draw(dtypes), draw(sizes(32, 64)), draw(sizes(32, 128))
    tokens, experts, k = (
        draw(_tokens(24, 64, 384)),
        draw(st.integers(1, 4)),
        draw(st.integers(1, 3)),
    )
    gate = draw(st.sampled_from([None, "concatenated", "interleaved"]))
    chosen = tuple(index * index // 3 % experts for index in range(torch.Size(tokens).numel() * k))
    arguments = {
        "input": draw(operands((*tokens, features), dtype)),
        "expert_indices": draw(operands((*tokens, k), torch.int64, values=chosen)),
        "expert_weights": draw(operands((*tokens, k), dtype)),
        "activation": draw(st.sampled_from(list(ACTIVATIONS))),
        "gate": gate,
        "weight_inputs": draw(st.booleans()),
    }
    layers = {"in": (hidden * (2 if gate else 1), features), "out": (draw(sizes(32, 64)), hidden)}
    for name, (rows, cols) in layers.items():
        arguments[f"w_{name}"] = draw(operands((experts, rows, cols), dtype, scale=cols**-0.5))
        arguments[f"b_{name}"] = draw(optional(operands((experts, rows), dtype)))
    return arguments


@st.composite
def linear_cross_entropy(draw):
    dtype, features, vocabulary = draw(dtypes), draw(sizes(32)), draw(sizes(64, 1024, least=2))
    tokens = draw(st.lists(st.integers(1, 6), min_size=1, max_size=2))
    ignored, count = draw(st.sampled_from([-100, -1, 0])), torch.Size(tokens).numel()
    label = st.sampled_from(range(vocabulary))
    labels = st.lists(label | st.just(ignored), min_size=count, max_size=count)
    # The mean over no labels is NaN, which sets no bound. So the first row always counts.
    values = (vocabulary - 1, *draw(labels)[1:])
    weight, bias = _layer(draw, dtype, vocabulary, features)
    return {
        "input": draw(operands((*tokens, features), dtype)),
        "weight": weight,
        "bias": bias,
        "target": draw(operands(tokens, torch.int64, values=values)),
        "ignore_index": ignored,
        "reduction": draw(st.sampled_from(["mean", "sum", "none"])),
        "label_smoothing": draw(st.sampled_from([0.0, 0.1, 1.0])),
    }


@st.composite
def linear_log_probs(draw):
    call = draw(linear_cross_entropy())
    del call["reduction"], call["label_smoothing"]
    return call | {
        "temperature": draw(st.sampled_from([1.0, 0.7, 2.0])),
        "return_entropy": draw(st.booleans()),
        "logit_scale": draw(st.sampled_from([1.0, 0.25])),
        "softcap": draw(st.sampled_from([None, 3.0])),
    }


@st.composite
def rotary(draw):
    dtype, batch, length = draw(dtypes), draw(st.integers(1, 2)), draw(sizes(32))
    dim = draw(sizes(32, 64, 128, least=2))
    width = 2 * draw(st.just(dim // 2) | st.sampled_from(range(1, dim // 2 + 1)))
    heads = st.integers(1, 5).flatmap(lambda count: operands((batch, count, length, dim), dtype))
    table = operands((draw(st.sampled_from([batch, 1])), length, width), dtype)
    return {
        "query": draw(heads),
        "key": draw(optional(heads)),
        "cos": draw(table),
        "sin": draw(table),
        "interleaved": draw(st.booleans()),
        "query_weight": draw(optional(operands((dim,), dtype))),
    }


@st.composite
def project_qkv(draw):
    dtype, features = draw(dtypes), draw(sizes(32, 256, 1024))
    arguments = {"input": draw(operands((*draw(_tokens(24, 64, 192)), features), dtype))}
    for name in ("query", "key", "value"):
        arguments[f"w_{name}"], arguments[f"b_{name}"] = _layer(
            draw, dtype, draw(sizes(48, 64, 192)), features
        )
    return arguments
