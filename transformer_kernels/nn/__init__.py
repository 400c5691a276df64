"""Drop-in modules. Each subclasses torch's class, and keeps its signature and `state_dict`."""

from .attention import MultiheadAttention
from .feed_forward import FeedForward
from .layers import TransformerDecoderLayer, TransformerEncoderLayer
from .moe import MoEFeedForward
from .norm import LayerNorm, RMSNorm
from .stacks import Transformer, TransformerDecoder, TransformerEncoder

__all__ = [
    "FeedForward",
    "LayerNorm",
    "MoEFeedForward",
    "MultiheadAttention",
    "RMSNorm",
    "Transformer",
    "TransformerDecoder",
    "TransformerDecoderLayer",
    "TransformerEncoder",
    "TransformerEncoderLayer",
]
