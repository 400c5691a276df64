"""Every op in plain PyTorch, written to be read. The kernels are tested against these."""

from .attention import attention, packed_attention
from .cross_entropy import linear_cross_entropy, linear_log_probs
from .feed_forward import feed_forward, linear, project_qkv
from .moe import moe_feed_forward
from .norm import add_norm, layer_norm, rms_norm
from .rotary import rotary, rotary_into_cache
from .transformer import Transformer, TransformerConfig

__all__ = [
    "Transformer",
    "TransformerConfig",
    "add_norm",
    "attention",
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
