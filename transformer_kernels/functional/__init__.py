"""The fused ops as functions. Each checks its arguments and chooses a route for every call."""

from .attention import attention
from .cross_entropy import linear_cross_entropy, linear_log_probs
from .dropout import dropout
from .feed_forward import feed_forward
from .linear import linear, project_qkv
from .moe import moe_feed_forward
from .norm import add_norm, layer_norm, rms_norm
from .packed_attention import packed_attention
from .rotary import rotary, rotary_into_cache

__all__ = [
    "add_norm",
    "attention",
    "dropout",
    "feed_forward",
    "layer_norm",
    "linear",
    "linear_cross_entropy",
    "linear_log_probs",
    "moe_feed_forward",
    "packed_attention",
    "project_qkv",
    "rms_norm",
    "rotary",
    "rotary_into_cache",
]
