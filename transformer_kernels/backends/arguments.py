"""Each op's arguments by name, in the order of its schema in csrc/ops.cpp."""

from typing import NamedTuple

from torch import Tensor


class Attention(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None
    alibi_slopes: Tensor | None
    sinks: Tensor | None
    attn_mask: Tensor | None
    mask_blocks: Tensor | None
    key_mask: Tensor | None
    seed: Tensor | None
    scale: float
    left: int
    right: int
    bottom_right: bool
    dropout_p: float
    softcap: float


class PackedAttention(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None
    alibi_slopes: Tensor | None
    sinks: Tensor | None
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    seed: Tensor | None
    max_seqlen_q: int
    max_seqlen_k: int
    trusts_offsets: bool
    scale: float
    left: int
    right: int
    bottom_right: bool
    dropout_p: float
    softcap: float


class AttentionBackward(NamedTuple):
    grad_out: Tensor
    out: Tensor
    stats: Tensor
    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None
    alibi_slopes: Tensor | None
    sinks: Tensor | None
    attn_mask: Tensor | None
    mask_blocks: Tensor | None
    key_mask: Tensor | None
    seed: Tensor | None
    scale: float
    left: int
    right: int
    bottom_right: bool
    dropout_p: float
    softcap: float
    needs: int
    joined: bool


class PackedAttentionBackward(NamedTuple):
    grad_out: Tensor
    out: Tensor
    stats: Tensor
    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None
    alibi_slopes: Tensor | None
    sinks: Tensor | None
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    seed: Tensor | None
    max_seqlen_q: int
    max_seqlen_k: int
    trusts_offsets: bool
    scale: float
    left: int
    right: int
    bottom_right: bool
    dropout_p: float
    softcap: float
    needs: int
    joined: bool


class SummariseMask(NamedTuple):
    attn_mask: Tensor


class AddNorm(NamedTuple):
    input: Tensor
    residual: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    input_scale: Tensor | None
    seed: Tensor | None
    eps: float
    rms: bool
    dropout_p: float
    input_factor: float
    weight_offset: float
    round_first: bool
    keep_sum: bool
    out_dtype: str


class AddNormBackward(NamedTuple):
    grad_out: Tensor
    grad_sum: Tensor | None
    sum: Tensor
    weight: Tensor | None
    input: Tensor | None
    input_scale: Tensor | None
    seed: Tensor | None
    eps: float
    rms: bool
    dropout_p: float
    input_factor: float
    weight_offset: float
    input_dtype: str
    needs: int


class Linear(NamedTuple):
    input: Tensor
    weight: Tensor
    bias: Tensor | None
    residual: Tensor | None


class Qkv(NamedTuple):
    input: Tensor
    w_query: Tensor
    b_query: Tensor | None
    w_key: Tensor
    b_key: Tensor | None
    w_value: Tensor
    b_value: Tensor | None


class ProductInto(NamedTuple):
    out: Tensor
    left: Tensor
    right: Tensor
    start: Tensor | None


class FeedForward(NamedTuple):
    input: Tensor
    w_in: Tensor
    b_in: Tensor | None
    w_gate: Tensor | None
    b_gate: Tensor | None
    w_out: Tensor
    b_out: Tensor | None
    residual: Tensor | None
    seed: Tensor | None
    activation: str
    dropout_p: float
    keep_products: bool


class FeedForwardBackward(NamedTuple):
    grad_out: Tensor
    w_out: Tensor
    products: Tensor
    seed: Tensor | None
    activation: str
    dropout_p: float
    needs: int


class Moe(NamedTuple):
    input: Tensor
    expert_indices: Tensor
    expert_weights: Tensor
    w_in: Tensor
    b_in: Tensor | None
    w_out: Tensor
    b_out: Tensor | None
    residual: Tensor | None
    activation: str
    gate: str
    limit: float
    alpha: float
    up_offset: float
    weight_inputs: bool
    keep_products: bool


class MoeBackward(NamedTuple):
    grad_out: Tensor
    products: Tensor
    input: Tensor | None
    expert_indices: Tensor
    expert_weights: Tensor
    w_in: Tensor
    w_out: Tensor
    b_out: Tensor | None
    activation: str
    gate: str
    limit: float
    alpha: float
    up_offset: float
    weight_inputs: bool
    needs: int


class Rotary(NamedTuple):
    query: Tensor
    key: Tensor | None
    cos: Tensor
    sin: Tensor
    query_weight: Tensor | None
    key_weight: Tensor | None
    eps: float
    weight_offset: float
    round_first: bool
    interleaved: bool
    out_dtype: str


class RotaryBackward(NamedTuple):
    grad_query: Tensor
    grad_key: Tensor | None
    grad_value: Tensor | None
    query: Tensor | None
    key: Tensor | None
    cos: Tensor
    sin: Tensor
    query_weight: Tensor | None
    key_weight: Tensor | None
    eps: float
    weight_offset: float
    interleaved: bool
    input_dtype: str


class RotaryIntoCache(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    cos: Tensor
    sin: Tensor
    query_weight: Tensor | None
    key_weight: Tensor | None
    cached_keys: Tensor
    cached_values: Tensor
    start: Tensor
    eps: float
    weight_offset: float
    round_first: bool
    interleaved: bool


class DecodeLinear(NamedTuple):
    input: Tensor
    norm_weight: Tensor | None
    norm_bias: Tensor | None
    w_first: Tensor
    b_first: Tensor | None
    w_second: Tensor | None
    b_second: Tensor | None
    w_third: Tensor | None
    b_third: Tensor | None
    residual: Tensor | None
    branch_weight: Tensor | None
    branch_residual: Tensor | None
    norm: str
    eps: float
    weight_offset: float
    round_first: bool
    keep_stream: bool
    activation: str
    starts_early: bool


class QuantisedLinear(NamedTuple):
    input: Tensor
    norm_weight: Tensor | None
    norm_bias: Tensor | None
    w_first: Tensor
    b_first: Tensor | None
    w_second: Tensor | None
    b_second: Tensor | None
    w_third: Tensor | None
    b_third: Tensor | None
    residual: Tensor | None
    branch_weight: Tensor | None
    branch_residual: Tensor | None
    scales_first: Tensor | None
    levels_first: Tensor | None
    scale_levels_first: Tensor | None
    scale_groups_first: Tensor | None
    scale_offset_first: Tensor | None
    scales_second: Tensor | None
    levels_second: Tensor | None
    scale_levels_second: Tensor | None
    scale_groups_second: Tensor | None
    scale_offset_second: Tensor | None
    scales_third: Tensor | None
    levels_third: Tensor | None
    scale_levels_third: Tensor | None
    scale_groups_third: Tensor | None
    scale_offset_third: Tensor | None
    norm: str
    eps: float
    weight_offset: float
    round_first: bool
    keep_stream: bool
    activation: str
    starts_early: bool


class QuantisedLinearBackward(NamedTuple):
    grad_out: Tensor
    weight: Tensor
    scales: Tensor
    levels: Tensor | None
    scale_levels: Tensor | None
    scale_groups: Tensor | None
    scale_offset: Tensor | None
    residual: Tensor | None


class WidenWeight(NamedTuple):
    weight: Tensor
    scales: Tensor
    levels: Tensor | None
    scale_levels: Tensor | None
    scale_groups: Tensor | None
    scale_offset: Tensor | None
    dtype: str


class DecodeAttention(NamedTuple):
    query: Tensor
    key: Tensor | None
    value: Tensor | None
    cos: Tensor | None
    sin: Tensor | None
    query_weight: Tensor | None
    key_weight: Tensor | None
    cached_keys: Tensor
    cached_values: Tensor
    position: Tensor | None
    bias: Tensor | None
    key_mask: Tensor | None
    sinks: Tensor | None
    scale: float
    softcap: float
    eps: float
    weight_offset: float
    round_first: bool
    interleaved: bool
    rotary_start: int
    starts_early: bool


class Dropout(NamedTuple):
    input: Tensor
    seed: Tensor
    dropout_p: float


class CrossEntropyRows(NamedTuple):
    logits: Tensor
    target: Tensor
    factors: Tensor | None
    entropy_factors: Tensor | None
    label_smoothing: float
    logit_scale: float
    softcap: float
    with_statistics: bool


class Loss(NamedTuple):
    input: Tensor
    weight: Tensor
    bias: Tensor | None
    target: Tensor
    label_smoothing: float
    logit_scale: float
    softcap: float
    reduce: bool
    with_statistics: bool
    needs: int


class LossBackward(NamedTuple):
    grad_losses: Tensor
    grad_entropy: Tensor | None
    input: Tensor
    weight: Tensor
    bias: Tensor | None
    target: Tensor
    label_smoothing: float
    logit_scale: float
    softcap: float
    needs: int


ARGUMENTS: dict[str, type] = {
    "attention_forward": Attention,
    "packed_attention_forward": PackedAttention,
    "attention_backward": AttentionBackward,
    "packed_attention_backward": PackedAttentionBackward,
    "summarise_mask": SummariseMask,
    "add_norm_forward": AddNorm,
    "add_norm_backward": AddNormBackward,
    "linear_forward": Linear,
    "qkv_forward": Qkv,
    "product_into": ProductInto,
    "feed_forward_forward": FeedForward,
    "feed_forward_backward": FeedForwardBackward,
    "moe_forward": Moe,
    "moe_backward": MoeBackward,
    "rotary_forward": Rotary,
    "rotary_backward": RotaryBackward,
    "rotary_into_cache": RotaryIntoCache,
    "decode_linear": DecodeLinear,
    "quantised_linear": QuantisedLinear,
    "quantised_linear_backward": QuantisedLinearBackward,
    "widen_weight": WidenWeight,
    "decode_attention": DecodeAttention,
    "dropout_forward": Dropout,
    "cross_entropy_rows": CrossEntropyRows,
    "linear_cross_entropy_forward": Loss,
    "linear_cross_entropy_backward": LossBackward,
}
