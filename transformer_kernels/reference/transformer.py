"""The Transformer of "Attention Is All You Need" (2017), in plain PyTorch.

The model calls its ops through one small table. By default they are this package's, and with
`ops=tk.functional` the same model runs on the fused kernels.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .attention import attention
from .cross_entropy import linear_cross_entropy
from .feed_forward import feed_forward, linear
from .norm import add_norm, layer_norm


class Ops(NamedTuple):
    attention: Callable[..., Any] = attention
    add_norm: Callable[..., Any] = add_norm
    layer_norm: Callable[..., Any] = layer_norm
    feed_forward: Callable[..., Any] = feed_forward
    linear: Callable[..., Any] = linear
    linear_cross_entropy: Callable[..., Any] = linear_cross_entropy


@dataclass(frozen=True)
class TransformerConfig:
    """The defaults are the paper's base model. Zero layers leave out the encoder or the decoder."""

    vocabulary: int
    width: int = 512
    heads: int = 8
    hidden: int = 2048
    encoder_layers: int = 6
    decoder_layers: int = 6
    dropout: float = 0.1
    activation: str = "relu"
    pre_norm: bool = False
    pad_id: int = 0

    def __post_init__(self) -> None:
        if self.width % self.heads or self.width % 2:
            raise ValueError(
                f"width {self.width} must be even, and a multiple of heads {self.heads}"
            )
        if self.encoder_layers <= 0 and self.decoder_layers <= 0:
            raise ValueError("encoder_layers and decoder_layers cannot both be 0")


def sinusoidal_positions(positions: Tensor, width: int) -> Tensor:
    """Sines in the even features and cosines in the odd, at wavelengths of 2 pi to 20,000 pi."""
    rates = 10_000 ** (-torch.arange(0, width, 2, device=positions.device) / width)
    angles = positions.unsqueeze(-1) * rates
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(-2)


class Attention(nn.Module):
    def __init__(self, config: TransformerConfig, ops: Ops, is_causal: bool) -> None:
        super().__init__()
        self.ops, self.heads, self.is_causal = ops, config.heads, is_causal
        self.query, self.key, self.value, self.out = (
            nn.Linear(config.width, config.width) for _ in range(4)
        )

    def forward(self, x: Tensor, source: Tensor, real: Tensor) -> Tensor:
        """`x` attends to the tokens of `source` at which `real` is True."""

        def split(layer: nn.Linear, tokens: Tensor) -> Tensor:
            projected = self.ops.linear(tokens, layer.weight, layer.bias)
            return projected.unflatten(-1, (self.heads, -1)).transpose(1, 2)

        query, key, value = split(self.query, x), split(self.key, source), split(self.value, source)
        heads = self.ops.attention(query, key, value, is_causal=self.is_causal, key_mask=real)
        return self.ops.linear(heads.transpose(1, 2).flatten(2), self.out.weight, self.out.bias)


class FeedForward(nn.Module):
    def __init__(self, config: TransformerConfig, ops: Ops) -> None:
        super().__init__()
        self.ops, self.activation = ops, config.activation
        self.up = nn.Linear(config.width, config.hidden)
        self.down = nn.Linear(config.hidden, config.width)

    def forward(self, x: Tensor) -> Tensor:
        weights = (self.up.weight, self.up.bias, self.down.weight, self.down.bias)
        return self.ops.feed_forward(x, *weights, activation=self.activation)


class Residual(nn.Module):
    """Adds a sublayer's result to the stream, and normalises the sum for the next sublayer.

    Post-norm carries on with the normalised sum as the stream, and pre-norm with the sum itself.
    """

    def __init__(self, config: TransformerConfig, ops: Ops) -> None:
        super().__init__()
        self.ops, self.dropout, self.pre_norm = ops, config.dropout, config.pre_norm
        self.norm = nn.LayerNorm(config.width)

    def forward(self, branch: Tensor, stream: Tensor) -> tuple[Tensor, Tensor]:
        rate = self.dropout if self.training else 0.0
        normed, total = self.ops.add_norm(
            branch, stream, self.norm.weight, self.norm.bias, dropout_p=rate, return_sum=True
        )
        return normed, total if self.pre_norm else normed


class Layer(nn.Module):
    def __init__(self, config: TransformerConfig, ops: Ops, is_decoder: bool) -> None:
        super().__init__()
        self.attention = Attention(config, ops, is_causal=is_decoder)
        self.after_attention = Residual(config, ops)
        if is_decoder and config.encoder_layers:
            self.cross_attention = Attention(config, ops, is_causal=False)
            self.after_cross_attention = Residual(config, ops)
        self.feed_forward = FeedForward(config, ops)
        self.after_feed_forward = Residual(config, ops)

    def forward(
        self, x: Tensor, stream: Tensor, real: Tensor, memory: tuple[Tensor, Tensor] | None
    ) -> tuple[Tensor, Tensor]:
        x, stream = self.after_attention(self.attention(x, x, real), stream)
        if memory is not None:
            x, stream = self.after_cross_attention(self.cross_attention(x, *memory), stream)
        return self.after_feed_forward(self.feed_forward(x), stream)


class Stack(nn.Module):
    def __init__(self, config: TransformerConfig, ops: Ops, is_decoder: bool) -> None:
        super().__init__()
        count = config.decoder_layers if is_decoder else config.encoder_layers
        self.ops = ops
        self.first_norm = nn.LayerNorm(config.width) if config.pre_norm else None
        self.layers = nn.ModuleList(Layer(config, ops, is_decoder) for _ in range(count))

    def forward(
        self, stream: Tensor, real: Tensor, memory: tuple[Tensor, Tensor] | None = None
    ) -> Tensor:
        x, norm = stream, self.first_norm
        if norm is not None:
            x = self.ops.layer_norm(x, norm.normalized_shape, norm.weight, norm.bias)
        for layer in self.layers:
            x, stream = layer(x, stream, real, memory)
        return x


class Transformer(nn.Module):
    """An encoder-decoder, an encoder alone or a decoder alone, on `[batch, length]` token ids.

    Source, target and output share one embedding matrix. `pad_id` marks padding, on either side.
    """

    def __init__(self, config: TransformerConfig, ops: Any = None) -> None:
        super().__init__()
        self.config = config
        self.ops = Ops() if ops is None else Ops(*(getattr(ops, name) for name in Ops._fields))
        self.embedding = nn.Embedding(config.vocabulary, config.width)
        nn.init.normal_(self.embedding.weight, std=config.width**-0.5)
        self.encoder = Stack(config, self.ops, is_decoder=False) if config.encoder_layers else None
        self.decoder = Stack(config, self.ops, is_decoder=True) if config.decoder_layers else None

    def _embed(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        real, width = tokens != self.config.pad_id, self.config.width
        x = self.embedding(tokens) * math.sqrt(width)
        x = x + sinusoidal_positions(real.cumsum(dim=1) - 1, width).to(x.dtype)
        return F.dropout(x, self.config.dropout, self.training), real

    def _encode(self, source: Tensor | None) -> tuple[Tensor, Tensor] | None:
        if (source is None) != (self.encoder is None):
            raise ValueError("source must be given if the model has an encoder, and only then")
        if source is None or self.encoder is None:
            return None
        x, real = self._embed(source)
        return self.encoder(x, real), real

    def _decode(self, target: Tensor | None, memory: tuple[Tensor, Tensor] | None) -> Tensor:
        if target is not None and self.decoder is not None:
            return self.decoder(*self._embed(target), memory)
        if target is None and self.decoder is None and memory is not None:
            return memory[0]
        raise ValueError("target must be given if the model has a decoder, and only then")

    def hidden_states(self, source: Tensor | None = None, target: Tensor | None = None) -> Tensor:
        """The decoder's output, or the encoder's if there is no decoder."""
        return self._decode(target, self._encode(source))

    def forward(self, source: Tensor | None = None, target: Tensor | None = None) -> Tensor:
        """Logits for each position. A decoder's are for the token that comes next."""
        return self.ops.linear(self.hidden_states(source, target), self.embedding.weight)

    def loss(self, source: Tensor | None, target: Tensor, label_smoothing: float = 0.0) -> Tensor:
        """The mean loss of predicting each token of `target` from those before it."""
        before, pad_id = target[:, :-1], self.config.pad_id
        return self.ops.linear_cross_entropy(
            self.hidden_states(source, before),
            self.embedding.weight,
            target[:, 1:].masked_fill(before == pad_id, pad_id),
            ignore_index=pad_id,
            label_smoothing=label_smoothing,
        )

    @torch.no_grad()
    def greedy_decode(
        self, source: Tensor | None, prompt: Tensor, end_id: int, max_new_tokens: int
    ) -> Tensor:
        """Extends `prompt`, which may be padded on the left. Rows that have ended get padding."""
        memory, tokens = self._encode(source), prompt
        ended = torch.zeros(len(prompt), dtype=torch.bool, device=prompt.device)
        for _ in range(max_new_tokens):
            logits = self.ops.linear(self._decode(tokens, memory)[:, -1], self.embedding.weight)
            following = logits.argmax(dim=-1).masked_fill(ended, self.config.pad_id)
            tokens = torch.cat([tokens, following.unsqueeze(1)], dim=1)
            ended |= following == end_id
            if ended.all():
                break
        return tokens
