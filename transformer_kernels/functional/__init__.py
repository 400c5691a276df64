"""The fused ops as functions. Each checks its arguments and chooses a route for every call."""

from .attention import attention
from .feed_forward import feed_forward
from .linear import linear
from .norm import add_norm, layer_norm, rms_norm
from .packed_attention import packed_attention

__all__ = [
    "add_norm",
    "attention",
    "feed_forward",
    "layer_norm",
    "linear",
    "packed_attention",
    "rms_norm",
]
