"""For each entry of the tile tables: the calls on which its tiles are compiled and timed."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends import arguments
from ..backends.cuda import launch_triton
from ..functional.moe_gradients import Options
from ..functional.problems import Samples
from ..functional.quantised import with_scales
from ..functional.trial_weights import random_weight
from ..reference.quantised import Quantised

_WIDTH, _HIDDEN = 768, 3072  # BERT-base's
_LARGE_WIDTH, _LARGE_HIDDEN = 4096, 14336  # those of a Llama of 8B parameters
_SHORT, _LONG = 128, 12000  # tokens
_ATTENTION_TOKENS, _PADDED_LENGTH, _CAUSAL_LENGTH = 16384, 512, 1024
_CACHES = ((2, 16384), (16, 4096), (2, 1024))  # sequences, and keys in each
_LOSS_TOKENS = 4096
_FORMATS = {"int8": "int8", "4bit": "4 bits nested"}  # by the last word of a case
_DRAWN_UNITS = 64
_EXPERTS, _CHOICES, _EXPERT_WIDTH, _EXPERT_HIDDEN = 128, 8, 2048, 768  # Qwen3-30B-A3B's
_EXPERT_TOKENS = {"few": (1, 8), "short": (256,), "long": (4096,)}
_EXPERT_NEEDS = {"moe_hidden_backward": 0b001010, "moe_weight_backward": 0b010000}
# The bits of attention_backward's `needs` that make each kernel run.
_NEEDS = {"query_backward": 0b0001, "key_backward": 0b0110, "bias_backward": 0b1000}


class Launch(NamedTuple):
    op: str
    call: Any  # the op's named arguments

    def run(self) -> Any:
        return launch_triton(self.op, *self.call)


def dtype_of(case: str) -> torch.dtype:
    return torch.float32 if case.startswith("fp32") else torch.bfloat16


def _with_absent(kind: Any, **given: Any) -> Any:
    """Arguments in which each operand that is not given is None."""
    return kind(**dict.fromkeys(kind._fields) | given)


class _Operands:
    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self._dtype, self._device = dtype, device

    def _normal(self, *shape: int, scale: float = 1.0) -> Tensor:
        """CPU operands are only compiled for. Left unwritten, they take up no memory."""
        x = torch.empty(shape, dtype=self._dtype, device=self._device)
        return x.normal_(std=scale) if self._device.type == "cuda" else x

    def _weight(self, units: int, features: int) -> Tensor:
        return self._normal(units, features, scale=features**-0.5)

    def attention(
        self, needs: int, dim: int, kind: str, length: int, *, padded: bool, causal: bool
    ) -> Launch:
        batch, heads = _ATTENTION_TOKENS // length, min(1024 // dim, 12)
        query, key, value, grad_out = (
            self._normal(batch, length, heads, dim).transpose(1, 2) for _ in range(4)
        )
        shortest = length if causal else length // 5
        lengths = torch.linspace(shortest, length, batch, device=self._device).view(-1, 1, 1, 1)
        call = _with_absent(
            arguments.Attention,
            query=query,
            key=key,
            value=value,
            bias=self._normal(1, heads, length, length) if kind == "scored" else None,
            key_mask=torch.arange(length, device=self._device) < lengths if padded else None,
            seed=torch.tensor([1], device=self._device),
            scale=dim**-0.5,
            left=-1,
            right=0 if causal else -1,
            bottom_right=False,
            dropout_p=0.1 if kind == "dropout" else 0.0,
            softcap=0.0,
        )
        forward = Launch("attention_forward", call)
        if not needs:
            return forward
        out, stats = forward.run()
        backward = arguments.AttentionBackward(
            grad_out=grad_out, out=out, stats=stats, **call._asdict(), needs=needs, joined=False
        )
        return Launch("attention_backward", backward)

    def decode(self, dim: int, queries: int, batch: int, keys: int) -> Launch:
        call = _with_absent(
            arguments.Attention,
            query=self._normal(batch, 32, queries, dim),
            key=self._normal(batch, 8, keys, dim),
            value=self._normal(batch, 8, keys, dim),
            key_mask=torch.ones(batch, 1, 1, keys, dtype=torch.bool, device=self._device),
            scale=dim**-0.5,
            left=-1,
            right=0,
            bottom_right=True,
            dropout_p=0.0,
            softcap=0.0,
        )
        return Launch("attention_forward", call)

    def _tokens(self, tokens: int, dense: bool) -> Tensor:
        """The TMA kernels take dense rows, so only rows with a gap reach the others on Hopper."""
        return self._normal(tokens, _WIDTH if dense else _WIDTH + 64)[:, :_WIDTH]

    def feed_forward(self, tokens: int, *, gated: bool, dense: bool, training: bool) -> Launch:
        call = _with_absent(
            arguments.FeedForward,
            input=self._tokens(tokens, dense),
            w_in=self._weight(_HIDDEN, _WIDTH),
            b_in=self._normal(_HIDDEN),
            w_gate=self._weight(_HIDDEN, _WIDTH) if gated else None,
            b_gate=self._normal(_HIDDEN) if gated else None,
            w_out=self._weight(8, _HIDDEN),  # the second product is not ours, so it is made small
            activation="silu" if gated else "gelu",
            dropout_p=0.0,
            keep_products=training,
        )
        return Launch("feed_forward_forward", call)

    def feed_forward_backward(self, *, gated: bool, dense: bool) -> Launch:
        call = arguments.FeedForwardBackward(
            grad_out=self._tokens(_LONG, dense),
            w_out=self._weight(_WIDTH, _HIDDEN),
            products=self._normal(2 if gated else 1, _LONG, _HIDDEN),
            seed=None,
            activation="silu" if gated else "gelu",
            dropout_p=0.0,
            needs=0b111,
        )
        return Launch("feed_forward_backward", call)

    def projections(self, tokens: int) -> list[Launch]:
        x = self._normal(tokens, _WIDTH)
        layers = [y for _ in "qkv" for y in (self._weight(_WIDTH, _WIDTH), self._normal(_WIDTH))]
        with_residual = arguments.Linear(
            input=self._normal(tokens, _HIDDEN),
            weight=self._weight(_WIDTH, _HIDDEN),
            bias=self._normal(_WIDTH),
            residual=x,
        )
        qkv = arguments.Qkv(x, *layers)
        return [Launch("linear_forward", with_residual), Launch("qkv_forward", qkv)]

    def _quantised(self, format: str, units: int, features: int) -> Quantised:
        """The codes of a few units are repeated, since drawing them all would take seconds."""
        few = random_weight(Samples(self._device), format, _DRAWN_UNITS, features)
        repeated: dict[str, Any] = {
            name: torch.cat([x] * (units // _DRAWN_UNITS))
            for name in ("codes", "scales", "scale_groups")
            if (x := getattr(few, name)) is not None
        }
        return few._replace(**repeated)

    def matvec(self, tokens: int, layout: str) -> list[Launch]:
        """A feed-forward's two products, too large for the L2 cache as a model's weights are."""
        width, hidden = _LARGE_WIDTH, _LARGE_HIDDEN
        x = self._normal(tokens, width)

        def weight(units: int, features: int) -> Tensor | Quantised:
            if layout in _FORMATS:
                return self._quantised(_FORMATS[layout], units, features)
            dense = self._weight(units, features)
            return dense.view(features, units).T if layout == "conv1d" else dense

        def launch(**given: Any) -> Launch:
            flags = dict.fromkeys(("round_first", "keep_stream", "starts_early"), False)
            call = _with_absent(arguments.DecodeLinear, weight_offset=0.0, **flags, **given)
            if layout in _FORMATS:
                return Launch("quantised_linear", with_scales(call))
            return Launch("decode_linear", call)

        up = launch(
            input=x,
            norm_weight=self._normal(width),
            w_first=weight(hidden, width),
            w_second=weight(hidden, width),
            norm="rms",
            eps=1e-5,
            activation="silu",
        )
        down = launch(
            input=self._normal(tokens, hidden),
            w_first=weight(width, hidden),
            residual=x,
            norm="",
            eps=0.0,
            activation="",
        )
        return [up, down]

    def cache_attention(self, batch: int, slots: int, *, latent: bool) -> Launch:
        """DeepSeek-V3's latent heads, or the wide heads of Gemma 4."""
        heads, key_heads, dim = (128, 1, 576) if latent else (16, 2, 512)
        keys = self._normal(batch, key_heads, slots, dim)
        call = _with_absent(
            arguments.DecodeAttention,
            query=self._normal(batch, 1, heads, dim),
            key=self._normal(batch, 1, key_heads, dim),
            value=None if latent else self._normal(batch, 1, key_heads, dim),
            cached_keys=keys,
            cached_values=keys[..., :512] if latent else self._normal(*keys.shape),
            position=torch.tensor(slots - 1, device=self._device),
            scale=dim**-0.5,
            rotary_start=0,
            **dict.fromkeys(("softcap", "eps", "weight_offset"), 0.0),
            **dict.fromkeys(("round_first", "interleaved", "starts_early"), False),
        )
        return Launch("decode_attention", call)

    def moe(self, tokens: int, *, biased: bool, needs: int = 0) -> Launch:
        width, hidden = _EXPERT_WIDTH, _EXPERT_HIDDEN
        scores = torch.rand(tokens, _EXPERTS, device=self._device)
        weights, indices = scores.to(self._dtype).topk(_CHOICES)
        shared = {
            "input": self._normal(tokens, width),
            "expert_indices": indices,
            "expert_weights": weights,
            "w_in": self._normal(_EXPERTS, 2 * hidden, width, scale=width**-0.5),
            "w_out": self._normal(_EXPERTS, width, hidden, scale=hidden**-0.5),
            **Options("silu", "concatenated", 0.0, 1.0, 0.0, weight_inputs=False)._asdict(),
        }
        if needs:
            shared["grad_out"] = self._normal(tokens, width)
            shared["products"] = self._normal(indices.numel(), 2 * hidden)
            return Launch(
                "moe_backward", _with_absent(arguments.MoeBackward, **shared, needs=needs)
            )
        shared["b_in"] = self._normal(_EXPERTS, 2 * hidden) if biased else None
        return Launch("moe_forward", _with_absent(arguments.Moe, **shared, keep_products=False))

    def cross_entropy(self) -> Launch:
        call = arguments.CrossEntropyRows(
            logits=self._normal(_LOSS_TOKENS, 50304)[:, :50257],  # GPT-2's, in aligned rows
            target=torch.arange(_LOSS_TOKENS, device=self._device),
            factors=torch.ones(_LOSS_TOKENS, device=self._device),
            entropy_factors=None,
            label_smoothing=0.0,
            logit_scale=1.0,
            softcap=0.0,
            with_statistics=False,
        )
        return Launch("cross_entropy_rows", call)


def launches_for(kernel: str, case: str, device: torch.device) -> list[Launch]:
    """Their sizes are the same on every device, so that Triton compiles the same code for them."""
    operands = _Operands(dtype_of(case), device)
    words = case.split()
    if kernel == "cross_entropy":
        return [operands.cross_entropy()]
    if kernel == "matvec":
        return operands.matvec(1 if "one" in words else 8, layout=words[2])
    if kernel == "cache_attention":
        return [operands.cache_attention(*x, latent="latent" in words) for x in _CACHES]
    if kernel.startswith("moe"):
        biased = kernel == "moe_hidden_forward" and words[1:] == ["long"]
        needs = _EXPERT_NEEDS.get(kernel, 0)
        return [operands.moe(x, biased=biased, needs=needs) for x in _EXPERT_TOKENS[words[1]]]
    if kernel == "linear":
        return operands.projections(_SHORT if "short" in words else _LONG)
    if kernel.startswith(("hidden", "tma")):
        form = {"gated": "gated" in words, "dense": kernel.startswith("tma")}
        if kernel.endswith("backward"):
            return [operands.feed_forward_backward(**form)]
        if "short" in words:
            return [operands.feed_forward(_SHORT, **form, training=False)]
        return [operands.feed_forward(_LONG, **form, training=x) for x in (True, False)]
    dim, kind = int(words[1].removeprefix("d")), words[2]
    if kernel == "decode":
        queries = 1 if kind == "few" else 16
        return [operands.decode(dim, queries, batch, keys) for batch, keys in _CACHES]
    # The commonest case is also tried with no key mask, which is another kernel.
    paddings = [True, False] if (dim, kind) == (64, "plain") else [kind != "scored"]
    return [
        operands.attention(_NEEDS.get(kernel, 0), dim, kind, length, padded=padded, causal=causal)
        for padded in paddings
        for length, causal in ((_PADDED_LENGTH, False), (_CAUSAL_LENGTH, True))
    ]
