"""A well-formed `torch.ops` call of every op, at any sizes."""

import math
from dataclasses import dataclass
from types import SimpleNamespace

import torch

from transformer_kernels.backends import ops
from transformer_kernels.backends import outputs as _outputs
from transformer_kernels.backends.arguments import ARGUMENTS

# A letter stands for a size, and a digit for itself.
SIZES = {
    "b": 2,  # batch
    "h": 4,  # query heads
    "g": 2,  # key heads
    "q": 19,  # queries, too many for the decode kernels
    "k": 7,  # keys
    "d": 8,  # head size
    "e": 6,  # the values' head size
    "s": 3,  # offsets
    "t": 5,  # tokens
    "i": 8,  # input features
    "u": 6,  # hidden units
    "o": 9,  # output features
    "n": 3,  # experts
    "j": 2,  # the experts that a token chooses
    "l": 2,  # the blocks of 32 features in a row of a quantised weight
}
_MOST_ELEMENTS = 1 << 22  # a larger tensor is one element, expanded


@dataclass(frozen=True)
class Spec:
    dimensions: str
    dtype: torch.dtype = torch.float32


@dataclass(frozen=True)
class Size:
    letter: str


def _floats(**dimensions):
    return {name: Spec(letters) for name, letters in dimensions.items()}


_DROP = {"seed": Spec("1", torch.int64), "dropout_p": 0.25}
_BAND = {"scale": 0.3, "left": 3, "right": 2, "bottom_right": True, "softcap": 3.0, **_DROP}
_BAND |= {"alibi_slopes": Spec("1h"), "sinks": Spec("h")}
_DENSE = _floats(query="bhqd", key="bgkd", value="bgke", bias="1hqk") | _BAND
_DENSE |= {
    "attn_mask": Spec("b1qk", torch.bool),
    "key_mask": Spec("b11k", torch.bool),
    "mask_blocks": Spec("b1xy", torch.int32),
}
_PACKED = (
    _floats(query="qhd", key="kgd", value="kge", bias="1hqk") | _BAND | {"trusts_offsets": True}
)
_PACKED |= {f"cu_seqlens_{side}": Spec("s", torch.int32) for side in "qk"}
_PACKED |= {f"max_seqlen_{side}": Size(side) for side in "qk"}
_NORM = {"weight": Spec("i"), "eps": 1e-5, "rms": False, "weight_offset": 1.0, **_DROP}
_NORM |= {"input_scale": Spec("i"), "input_factor": 0.5}
_TURN = _floats(query="bthd", key="btgd", cos="1te", sin="1te", query_weight="d", key_weight="d")
_TURN |= {"eps": 1e-6, "weight_offset": 1.0, "round_first": True, "interleaved": False}
_BLOCK = {"w_out": Spec("ou"), "activation": "gelu", **_DROP}
_EXPERTS = _floats(input="bti", expert_weights="btj", w_in="nvi", w_out="nou", b_out="no")
_EXPERTS |= {"expert_indices": Spec("btj", torch.int64), "activation": "silu", "limit": 0.3}
_EXPERTS |= {"gate": "interleaved", "alpha": 1.5, "up_offset": 1.0, "weight_inputs": False}
_LABELS = {
    "target": Spec("t", torch.int64),
    "label_smoothing": 0.1,
    "logit_scale": 0.5,
    "softcap": 3.0,
    "with_statistics": True,
}
_LOSS = _floats(input="ti", weight="oi", bias="o") | _LABELS | {"needs": 7}
_FUSED = {"norm": "rms", "eps": 1e-5, "weight_offset": 1.0, "round_first": True}
_FUSED |= {"keep_stream": True, "activation": "", "starts_early": False}
_SCALES = {"scales": Spec("m", torch.uint8), "levels": Spec("a"), "scale_levels": Spec("A")}
_SCALES |= _floats(scale_groups="z", scale_offset="")
_NESTED = {"weight": Spec("op", torch.uint8)} | _SCALES

SPECS = {
    "attention_forward": _DENSE,
    "attention_backward": _DENSE
    | _floats(grad_out="bhqe", out="bhqe", stats="bh2q")
    | {"needs": 15, "joined": False},
    "packed_attention_forward": _PACKED,
    "packed_attention_backward": _PACKED
    | _floats(grad_out="qhe", out="qhe", stats="h2q")
    | {"needs": 15, "joined": False},
    "summarise_mask": {"attn_mask": Spec("bhqk", torch.bool)},
    "add_norm_forward": _NORM
    | _floats(input="bti", residual="bti", bias="i")
    | {"round_first": True, "keep_sum": True, "out_dtype": "float32"},
    "add_norm_backward": _NORM
    | _floats(grad_out="bti", grad_sum="bti", sum="bti", input="bti")
    | {"input_dtype": "float32", "needs": 15},
    "linear_forward": _floats(input="bti", weight="oi", bias="o", residual="bto"),
    "qkv_forward": _floats(
        input="bti", w_query="oi", b_query="o", w_key="ui", b_key="u", w_value="ui", b_value="u"
    ),
    "feed_forward_forward": _BLOCK
    | _floats(input="bti", w_in="ui", b_in="u", w_gate="ui", b_gate="u", b_out="o", residual="bto")
    | {"keep_products": True},
    "feed_forward_backward": _BLOCK | _floats(grad_out="to", products="2tu") | {"needs": 7},
    "moe_forward": _EXPERTS | _floats(b_in="nv", residual="bto") | {"keep_products": True},
    "moe_backward": _EXPERTS | _floats(grad_out="bto", products="rv") | {"needs": 63},
    "dropout_forward": _floats(input="bti") | _DROP,
    "rotary_forward": _TURN | {"out_dtype": ""},
    "rotary_backward": _TURN
    | _floats(grad_query="bthd", grad_key="btgd", grad_value="btgd")
    | {"input_dtype": "float32"},
    "rotary_into_cache": _TURN
    | _floats(value="btgd", cached_keys="bgcd", cached_values="bgcd")
    | {"start": Spec("", torch.int64)},
    "decode_linear": _floats(input="bti", norm_weight="i", norm_bias="i", residual="btw")
    | _floats(w_first="oi", b_first="o", w_second="ui", b_second="u", w_third="ui", b_third="u")
    | _floats(branch_weight="i", branch_residual="bti")
    | _FUSED,
    # The first weight has 4 bits, the second is int8, and the third is an ordinary one.
    "quantised_linear": _floats(input="btf", norm_weight="f", norm_bias="f", residual="btw")
    | _floats(b_first="o", b_second="u", w_third="uf", b_third="u")
    | _floats(branch_weight="f", branch_residual="btf")
    | {f"{name}_{which}": None for name in _SCALES for which in ("second", "third")}
    | {f"{name}_first": spec for name, spec in _SCALES.items()}
    | {"w_first": _NESTED["weight"], "w_second": Spec("uf", torch.int8)}
    | {"scales_second": Spec("u1")}
    | _FUSED,
    "quantised_linear_backward": _NESTED | _floats(grad_out="bto", residual="btf"),
    "widen_weight": _NESTED | {"dtype": "float32"},
    "decode_attention": _TURN
    | _floats(query="b1hd", key="b1gd", value="b1gd", cos="11e", sin="11e", bias="1h1k")
    | _floats(cached_keys="bgkd", cached_values="bgkd", sinks="h")
    | {"position": Spec("", torch.int64), "key_mask": Spec("b11k", torch.bool)}
    | {"scale": 0.3, "softcap": 3.0, "rotary_start": 0, "starts_early": False},
    "product_into": _floats(out="to", left="ti", right="io", start="to"),
    "cross_entropy_rows": _floats(logits="to", factors="t", entropy_factors="t") | _LABELS,
    "linear_cross_entropy_forward": _LOSS | {"reduce": True},
    "linear_cross_entropy_backward": _LOSS | _floats(grad_losses="t", grad_entropy="t"),
}
WRITTEN = {
    "product_into": ["out"],
    "cross_entropy_rows": ["logits"],
    "rotary_into_cache": ["cached_keys", "cached_values"],
    "decode_attention": ["cached_keys", "cached_values"],
}
CONTIGUOUS = {  # the ops refuse these in any other layout
    "quantised_linear": ["w_first", "w_second", *(f"{name}_first" for name in _SCALES)],
    **dict.fromkeys(("quantised_linear_backward", "widen_weight"), (*_NESTED,)),
}


def letters_of(op):
    specs = (x for x in SPECS[op].values() if isinstance(x, Spec))
    letters = "".join(x.dimensions for x in specs).replace("p", "l")  # which sets the codes' bytes
    return sorted(SIZES.keys() & letters)


def _tensor(name, spec, sizes):
    shape = [sizes.get(letter) if letter.isalpha() else int(letter) for letter in spec.dimensions]
    if math.prod(max(size, 1) for size in shape) > _MOST_ELEMENTS:
        return torch.zeros((), dtype=spec.dtype).expand(shape)
    if name.startswith("cu_seqlens"):
        return torch.linspace(0, sizes[name[-1]], shape[0], dtype=torch.float64).int()
    if name in ("mask_blocks", "start", "position") and not spec.dtype.is_floating_point:
        return torch.ones(shape, dtype=spec.dtype)
    values = torch.rand(shape, generator=torch.Generator().manual_seed(sum(name.encode())))
    if spec.dtype in (torch.int8, torch.uint8):
        return (values * 256).byte().view(spec.dtype)
    if name == "scales_second":  # of int8, whose codes are large
        return values / 256
    if spec.dtype == torch.int64:
        return (values * sizes["n" if name == "expert_indices" else "o"]).long()
    return values > 0.2 if spec.dtype == torch.bool else values - (name != "stats") / 2


def arguments(op, **sizes):
    """By name, in the schema's order. The same call gives the same values."""
    names = (x.name for x in getattr(ops, op).default._schema.arguments)
    given, sizes = {name: SPECS[op][name] for name in names}, SIZES | sizes
    sizes |= {"x": -(-sizes["q"] // 64), "y": -(-sizes["k"] // 1024) * 16}  # a mask's blocks
    sizes["c"] = sizes["t"] + 2  # a cache's slots
    sizes["w"] = sizes["o"] + 2 * sizes["u"]  # three projections side by side
    sizes |= {"v": 2 * sizes["u"], "r": sizes["b"] * sizes["t"] * sizes["j"]}  # experts' products
    sizes |= {"f": 32 * sizes["l"], "p": 16 * sizes["l"]}  # quantised features, and bytes of 4 bits
    sizes["m"] = sizes["o"] * sizes["l"]  # their scales
    sizes |= {"z": -(-sizes["m"] // 256), "a": 16, "A": 256}  # groups of those, and the tables
    given |= {k: sizes[x.letter] for k, x in given.items() if isinstance(x, Size)}
    return {k: _tensor(k, x, sizes) if isinstance(x, Spec) else x for k, x in given.items()}


def _by_name(op):
    return lambda *args, **keywords: _outputs.of(ARGUMENTS[op](*args, **keywords))


# What a Triton launcher starts with, called as the ops are.
outputs = SimpleNamespace(**{op: _by_name(op) for op in ARGUMENTS})


def results(op, given):
    """All that the call returns or writes. What it writes to is a copy."""
    written = {name: given[name].clone() for name in WRITTEN.get(op, ())}
    out = getattr(ops, op)(**given | written)
    out = out if isinstance(out, tuple) else () if out is None else (out,)
    return [*out, *written.values()]
