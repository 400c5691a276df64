"""For each route and size: one call through the library, which either rival can compute."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import functional
from ..backends import arguments, ops
from ..engine.redirect import Redirect
from ..functional import cpu_routes, decode
from .route_cases import Case

_WIDTH, _HIDDEN = 768, 3072  # BERT-base's
_GPU_WIDTHS = {"narrow": 768, "medium": 2048, "wide": 4096}
# Experts, choices, features and hidden units: Qwen3-30B-A3B's, and half of Mixtral's widths.
_MIXTURES = {"narrow": (128, 8, 2048, 768), "wide": (8, 2, 2048, 7168)}
_MODEL_BYTES = 128 << 20
_DTYPES = {name: dtype for dtype, name in cpu_routes.PRECISIONS.items()} | {"16bit": torch.bfloat16}


class Work(NamedTuple):
    size: int  # as the route counts it
    call: Callable[[], Tensor | Sequence[Tensor]]


def dtype_of(case: Case) -> torch.dtype:
    return _DTYPES[case.words[0]]


class _Maker:
    def __init__(self, case: Case, device: torch.device) -> None:
        self._case, self._words, self._device = case, case.words, device
        self._on_gpu = case.architecture is not None

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=dtype_of(self._case), device=self._device)

    def _weight(self, units: int, features: int) -> Tensor:
        return self._normal(units, features) * features**-0.5

    def _call(
        self, function: Callable[..., Any], inputs: Sequence[Tensor], weights: Sequence[Tensor] = ()
    ) -> Callable[[], Any]:
        """Of `function(*inputs, *weights)`, and in training of its backward pass too."""
        # A model's weights come from memory, where one layer's would stay in the processor's cache.
        weight_bytes = sum(x.nbytes for x in weights)
        copies = _MODEL_BYTES // weight_bytes if weights and not self._on_gpu else 1
        layers = [[*inputs, *(x.clone() for x in weights)] for _ in range(max(copies, 1))]
        turns = itertools.cycle(layers)
        if "training" not in self._words:
            return lambda: function(*next(turns))
        upstream: list[Tensor] = []
        for x in itertools.chain(*layers):
            x.requires_grad_()

        def step() -> tuple[Tensor, ...]:
            operands = next(turns)
            out = function(*operands)
            if not upstream:
                upstream.append(torch.randn_like(out))
            return out, *torch.autograd.grad(out, operands, upstream)

        return step

    def attention(self, keys: int) -> Work:
        decoding = "decode" in self._words
        queries = 1 if decoding else keys
        if self._on_gpu:
            heads, dim = 8, int(self._words[1].removeprefix("d"))
            batch = {128: 2, 512: 16, 2048: 8}[keys // 8 if decoding else keys]
        else:
            heads, dim, batch = 12, 64, 4 if decoding else max(512 // keys, 2)
        lengths = torch.linspace(keys, keys // 2, batch, device=self._device).int()
        if "packed" in self._words:
            return self._packed_attention(lengths, heads, dim)
        # As in a model, each token's heads lie side by side.
        operands = [
            self._normal(batch, n, heads, dim).transpose(1, 2) for n in (queries, keys, keys)
        ]
        masks: dict[str, Any] = {}
        if "padded" in self._words:
            masks["key_mask"] = torch.arange(keys, device=self._device) < lengths[:, None]
        if "scored" in self._words:
            operands.append(self._normal(1, heads, queries, keys))
        call = self._call(lambda *x: functional.attention(*x, **masks), operands)
        return Work(batch * heads * queries * keys if self._on_gpu else keys, call)

    def _packed_attention(self, lengths: Tensor, heads: int, dim: int) -> Work:
        offsets, longest = F.pad(lengths.cumsum(0), (1, 0)).int(), int(lengths.max())

        def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            return functional.packed_attention(
                query, key, value, offsets, offsets, longest, longest
            )

        operands = [self._normal(int(offsets[-1]), heads, dim) for _ in "qkv"]
        return Work(longest, self._call(attend, operands))

    def feed_forward(self, tokens: int) -> Work:
        width = _GPU_WIDTHS[self._words[1]] if self._on_gpu else _WIDTH
        x, hidden = self._normal(tokens, width), 4 * width
        w_in, w_out = self._weight(hidden, width), self._weight(width, hidden)
        if "gated" not in self._words:
            weights = [w_in, self._normal(hidden), w_out, self._normal(width)]
            return Work(tokens, self._call(functional.feed_forward, [x], weights))

        def gated(x: Tensor, w_in: Tensor, w_out: Tensor, w_gate: Tensor) -> Tensor:
            return functional.feed_forward(
                x, w_in, None, w_out, None, activation="silu", w_gate=w_gate
            )

        return Work(tokens, self._call(gated, [x], [w_in, w_out, self._weight(hidden, width)]))

    def moe(self, tokens: int) -> Work:
        experts, choices, width, hidden = _MIXTURES[self._words[1]]
        weights, indices = self._normal(tokens, experts).softmax(1).topk(choices)

        def mixture(x: Tensor, weights: Tensor, w_in: Tensor, w_out: Tensor) -> Tensor:
            return functional.moe_feed_forward(
                x, indices, weights, w_in, None, w_out, None, gate="concatenated"
            )

        w_in = self._weight(experts * 2 * hidden, width).view(experts, -1, width)
        w_out = self._weight(experts * width, hidden).view(experts, width, hidden)
        inputs = [self._normal(tokens, width), weights]
        return Work(tokens, self._call(mixture, inputs, [w_in, w_out]))

    def linear(self, tokens: int) -> Work:
        x = self._normal(tokens, _WIDTH)
        if "residual" in self._words:

            def added(hidden: Tensor, residual: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
                return functional.linear(hidden, weight, bias, residual=residual)

            layer = [self._weight(_WIDTH, _HIDDEN), self._normal(_WIDTH)]
            return Work(tokens, self._call(added, [self._normal(tokens, _HIDDEN), x], layer))
        layers = [y for _ in "qkv" for y in (self._weight(_WIDTH, _WIDTH), self._normal(_WIDTH))]
        if "qkv" in self._words:
            return Work(tokens, self._call(functional.project_qkv, [x], layers))

        # On a CPU one route serves all the products around attention, so both kinds are timed.
        def projections(x: Tensor, w_out: Tensor, b_out: Tensor, *layers: Tensor) -> Tensor:
            query, key, value = functional.project_qkv(x, *layers)
            return functional.linear(query + key + value, w_out, b_out, residual=x)

        return Work(tokens, self._call(projections, [x], [*layers[:2], *layers]))

    def decode_linear(self, tokens: int) -> Work:
        """A step's gated feed-forward and its norm, as a plan of either kind would run them."""
        absent: dict[str, Any] = dict.fromkeys(arguments.DecodeLinear._fields)
        absent |= dict.fromkeys(("round_first", "keep_stream", "starts_early"), False)
        absent |= {"norm": "", "eps": 1e-5, "weight_offset": 0.0, "activation": ""}
        plain = arguments.DecodeLinear(**absent)

        def step(x: Tensor, scale: Tensor, w_in: Tensor, w_gate: Tensor, w_out: Tensor) -> Tensor:
            if not decode.fuses_products(x):
                normed = functional.rms_norm(x, [_WIDTH], scale, plain.eps)
                return functional.feed_forward(
                    normed, w_in, None, w_out, None, activation="silu", w_gate=w_gate, residual=x
                )
            up = plain._replace(input=x, norm="rms", norm_weight=scale, activation="silu")
            hidden, _ = ops.decode_linear(*up._replace(w_first=w_in, w_second=w_gate))
            return ops.decode_linear(*plain._replace(input=hidden, w_first=w_out, residual=x))[0]

        weights = [self._weight(_HIDDEN, _WIDTH) for _ in range(2)] + [
            self._weight(_WIDTH, _HIDDEN)
        ]
        inputs = [self._normal(tokens, 1, _WIDTH), self._normal(_WIDTH)]
        return Work(tokens, self._call(step, inputs, weights))

    def small(self, elements: int) -> Work:
        row = self._words[1]
        if row == "layer_norm":
            x, weight, bias = self._normal(elements // 512, 512), *self._normal(2, 512)
            return Work(elements, lambda: functional.layer_norm(x, [512], weight, bias))
        if row == "attention":
            query, (key, value) = (
                self._normal(1, 8, 1, 64),
                self._normal(2, 1, 8, elements // 512, 64),
            )
            return Work(elements, lambda: functional.attention(query, key, value))
        # A call is small only if both operands are, so the other is under the least size tried.
        if row == "projection_weight":
            x, weight = self._normal(1, 64), self._weight(elements // 64, 64)
        else:
            x, weight = self._normal(elements // 32, 32), self._weight(64, 32)
        mode = Redirect()

        def redirected() -> Tensor:
            with mode:
                return F.linear(x, weight)

        return Work(elements, redirected)


def work_for(case: Case, size: int, device: torch.device) -> Work:
    """`size` is one of `route_cases.sizes_of`."""
    return getattr(_Maker(case, device), case.op)(size)
