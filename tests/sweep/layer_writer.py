"""Writes a random transformer layer from the idioms of library code, in new combinations.

It writes source, so that a layer which fails can be read, pasted and cut down.
"""

import inspect
import math
from typing import NamedTuple

from transformers.models.llama.modeling_llama import LlamaDecoderLayer

from .layer_source import LayerSource

# The name under which a Llama passes its cache depends on the version of transformers.
_LLAMA_ARGUMENTS = inspect.signature(LlamaDecoderLayer.forward).parameters
_CACHE = "cache" if "cache" in _LLAMA_ARGUMENTS else "past_key_values"
_POSITIONS = 96  # more than any input has
_COMMON_ACTIVATIONS = [
    "F.gelu({})",
    "F.gelu({}, approximate='tanh')",
    "F.relu({})",
    "F.relu({}).square()",
    "F.silu({})",
]
_RARE_ACTIVATIONS = [
    "torch.tanh({})",
    "F.relu({}).clamp(max=1.0)",
    "F.mish({})",
    "F.leaky_relu({}, 0.1)",
    "F.relu({}, inplace=True)",
]


class Design(NamedTuple):
    """What a layer and its caller must agree on."""

    heads: int
    head_size: int
    # None, "bool", "keys" (boolean, the same for each query), "float", "learned" (with a gradient)
    # or "sdpa": transformers' boolean mask, which is None where a causal flag will do.
    mask: str | None
    is_decoder: bool = False  # which is called as a Llama's layer is, with a cache

    @property
    def width(self):
        return self.heads * self.head_size

    @property
    def adds_mask(self):
        return self.mask in ("float", "learned")


class _Writer(LayerSource):
    def __init__(self, seed, design):
        super().__init__(seed)
        self.design, self.width = design, design.width
        self.states = ["x"]  # the values of the layer's width that later code may use

    def some_state(self):
        return self.states[-1] if self.chance(0.6) else self.one_of(*self.states)

    def maybe_keep(self, value, probability):
        """A value that is used twice must not be fused away or written over."""
        if self.chance(probability):
            self.states.append(value)

    def feed_forward(self, x):
        width, inner = self.width, self.one_of(self.width, 2 * self.width, 40)
        activation = self.one_of(*_COMMON_ACTIVATIONS * 4, *_RARE_ACTIVATIONS)
        kind = self.one_of("plain", "plain", "gated", "gated by one product")
        if kind == "gated by one product":
            halves = self.let(f"{self.linear(x, width, 2 * inner)}.chunk(2, -1)")
            gate, up = self.random.sample([f"{halves}[0]", f"{halves}[1]"], 2)
        else:
            gate, up = self.linear(x, width, inner), None
        if kind == "gated":
            up = self.linear(self.some_state() if self.chance(0.25) else x, width, inner)
        hidden = self.let(activation.format(gate) + (f" * {up}" if up else ""))
        if inner == width:
            self.maybe_keep(hidden, 0.3)
        return self.linear(hidden, inner, width)

    def projections(self, x, key_heads, is_cross):
        """The query, key and value, before they are split into heads."""
        width, heads, size = self.width, self.design.heads, self.design.head_size
        key_width = key_heads * size
        if not is_cross and self.chance(0.15):
            joined = self.linear(x, width, width + 2 * key_width)
            parts = self.let(f"{joined}.split([{width}, {key_width}, {key_width}], -1)")
            order = self.one_of((0, 1, 2), (0, 1, 2), (0, 2, 1), (0, 1, 1))
            return [f"{parts}[{i}]" for i in order]
        interchangeable = key_heads == heads and not is_cross
        if interchangeable and self.chance(0.2):
            joined = self.linear(x, width, 3 * width)
            parts = self.let(f"{joined}.view(batch, length, {heads}, 3, {size})")
            return [f"{parts}[:, :, :, {i}]" for i in range(3)]
        source = "memory" if is_cross else self.some_state() if self.chance(0.2) else x
        q = self.linear(x, width, width)
        k, v = (self.linear(source, width, key_width) for _ in range(2))
        if interchangeable and self.chance(0.2):
            q, k, v = self.one_of((q, q, v), (q, k, k), (q, k, x), (x, x, x), (k, q, v))
        if interchangeable:
            self.maybe_keep(self.one_of(q, k, v), 0.15)
        return q, k, v

    def split_heads(self, x, heads, may_norm):
        x = self.let(f"{x}.reshape(batch, -1, {heads}, {self.design.head_size})")
        # A norm after the transpose gets a strided input, as in EXAONE 4.
        if may_norm and self.chance(0.5):
            return self.norm(self.let(f"{x}.transpose(1, 2)"), self.design.head_size)
        x = self.norm(x, self.design.head_size) if may_norm and self.chance(0.7) else x
        return self.let(f"{x}.transpose(1, 2)")

    def rotary(self, x):
        return self.let(f"{x} * cos + rotate_half({x}) * sin")

    def position_bias(self, key):
        """With a cache, the queries are the last of the keys' positions."""
        heads, keys = self.design.heads, self.let(f"{key}.shape[2]")
        if self.chance(0.5):
            table = self.member(f"nn.Parameter(torch.randn({heads}, {_POSITIONS}, {_POSITIONS}))")
            return self.let(f"{table}[:, {keys} - length : {keys}, :{keys}]")
        alibi = self.buffer(f"torch.rand({heads}, 1, 1) * torch.arange({_POSITIONS}) / 8")
        return self.let(f"{alibi}[:, :, :{keys}]")

    def written_out_attention(self, q, k, v, terms, is_causal):
        scores = self.let(f"{q} @ {k}.transpose(-2, -1) / {math.sqrt(self.design.head_size)}")
        if self.chance(0.2):
            scores = self.let(f"torch.tanh({scores} / 3.0) * 3.0")
        edits = [self.one_of("{0} = {0} + ", "{0} = {0} + ", "{0} += ") + term for term in terms]
        if is_causal:
            seen = self.buffer(f"torch.ones({_POSITIONS}, {_POSITIONS}).tril()")
            fill = self.one_of("{0} = {0}.masked_fill", "{0}.masked_fill_")
            value = self.one_of("-math.inf", "-1e9", "-1e4")
            edits.append(f"{fill}({seen}[:length, :length] == 0, {value})")
        for edit in self.random.sample(edits, len(edits)):
            self.do(edit.format(scores))
        in_float32 = f"F.softmax({scores}, -1, dtype=torch.float32).to({v}.dtype)"
        return self.let(f"{self.one_of(f'{scores}.softmax(-1)', in_float32)} @ {v}")

    def sdpa(self, q, k, v, terms, is_causal):
        mask, is_causal = " + ".join(terms) or None, is_causal and not terms
        if self.design.mask == "sdpa":
            is_causal = "mask is None and length > 1"
        scale = self.one_of(None, None, 0.1, 1.0)
        options = f"is_causal={is_causal}, scale={scale}, enable_gqa=True"
        return self.let(f"F.scaled_dot_product_attention({q}, {k}, {v}, {mask}, {options})")

    def attend(self, q, k, v, key_heads, is_cross):
        design = self.design
        has_mask = design.is_decoder or (design.mask and not is_cross and self.chance(0.8))
        terms = ["mask"] if has_mask else []
        # Nothing can be added to a boolean mask, and it cannot be added to the scores.
        can_add = design.adds_mask or not has_mask
        if can_add and not is_cross and self.chance(0.2):
            terms.append(self.position_bias(k))
        is_causal = not is_cross and not design.is_decoder and self.chance(0.4)
        is_written_out = can_add and self.chance(0.5)
        if key_heads != design.heads and (is_written_out or self.chance(0.5)):
            copies = design.heads // key_heads
            k, v = (self.let(f"{x}.repeat_interleave({copies}, 1)") for x in (k, v))
        attend = self.written_out_attention if is_written_out else self.sdpa
        return attend(q, k, v, terms, is_causal)

    def attention(self, x):
        width, heads = self.width, self.design.heads
        key_heads = self.one_of(heads, heads, *(n for n in (1, 2) if heads % n == 0))
        is_cross = not self.design.is_decoder and self.chance(0.15)
        q, k, v = self.projections(x, key_heads, is_cross)
        has_head_norms = self.chance(0.3)
        q = self.split_heads(q, heads, has_head_norms)
        k = self.split_heads(k, key_heads, has_head_norms)
        v = self.split_heads(v, key_heads, may_norm=False)
        if not is_cross and self.chance(0.4):
            q = self.rotary(q)
            k = self.rotary(k) if self.chance(0.85) else k
            v = self.rotary(v) if self.chance(0.1) else v
        if self.chance(0.2):
            q = self.let(f"{q} * {self.one_of(0.5, -0.3, 2)}")
        if self.design.is_decoder:
            cached = self.let(f"{_CACHE}.update({k}, {v}, self.layer_idx)")
            k, v = f"{cached}[0]", f"{cached}[1]"
        mixed = self.attend(q, k, v, key_heads, is_cross)
        mixed = self.let(f"{mixed}.transpose(1, 2).reshape(batch, length, {width})")
        if self.chance(0.1):
            mixed = self.let(f"{mixed} * torch.sigmoid({self.linear(x, width, width)})")
        return self.linear(mixed, width, width) if self.chance(0.9) else mixed

    def scaled(self, x):
        if self.chance(0.4):
            learned = self.vector(self.one_of(self.width, 1, "()"))
            return self.let(self.one_of(f"{x} * {learned}", f"{learned} * {x}"))
        factor = self.one_of(0.5, -2, 0.0)
        return self.let(self.one_of(f"{x} * {factor}", f"{factor} * {x}", f"{x}.mul_({factor})"))

    def squeezed(self, x):
        """What the last two drop depends on the input: a batch of one, or a single token."""
        if self.chance(0.3):
            gate = self.let(f"{self.linear(x, self.width, 1)}.squeeze(-1).sigmoid()")
            return self.let(f"{x} * {gate}[..., None]")
        back = f"view(batch, length, {self.width})"
        forms = ["unsqueeze(1).squeeze(1)", f"squeeze(1).{back}", f"squeeze().{back}"]
        return self.let(f"{x}.{self.one_of(*forms)}")

    def cast(self, x):
        dtype = self.one_of("float32", "float32", "float64", "float16")
        return self.let(f"{x}.to(torch.{dtype}).to({x}.dtype)")

    def residual_sum(self, residual, branch):
        if self.chance(0.55):
            return self.let(self.one_of(f"{residual} + {branch}", f"{branch} + {residual}"))
        other = self.some_state()
        unusual = [
            f"{residual} - {branch}",
            f"1.5 * {residual} + {branch}",
            f"torch.add({residual}, {branch}, alpha=0.5)",
            f"{residual} + {branch} + {other}",
            f"{residual} + ({branch} + {other})",
            f"({residual}.float() + {branch}).type_as({residual})",
            f"{branch}.add_({residual})",
            f"{residual}.add_({branch})",
            f"{branch} + {branch}",
            branch,
        ]
        return self.let(self.one_of(*unusual))

    def block(self, write_branch):
        x = self.some_state()
        normed = self.norm(x, self.width) if self.chance(0.5) else x
        self.maybe_keep(normed, 0.3)
        branch = write_branch(normed)
        self.maybe_keep(branch, 0.2)
        if self.chance(0.15):
            branch = self.norm(branch, self.width)
        for edit, probability in ((self.scaled, 0.3), (self.squeezed, 0.1), (self.cast, 0.1)):
            if self.chance(probability):
                branch = edit(branch)
        total = self.residual_sum(self.one_of(x, x, x, normed, self.some_state()), branch)
        self.states.append(total)
        if self.chance(0.45):
            self.states.append(self.norm(total, self.width))

    def layer(self):
        if self.design.is_decoder:
            parameters = f"x, attention_mask, position_embeddings, {_CACHE}, **kwargs"
            branches = [self.attention] + [self.feed_forward] * self.one_of(0, 1, 1, 2)
        else:
            parameters = "x, memory, attention_mask, position_embeddings"
            count = self.one_of(1, 2, 3)
            branches = self.random.choices([self.attention, self.feed_forward], k=count)
        self.do("batch, length, _ = x.shape")
        self.do("mask = attention_mask")
        self.do("cos, sin = position_embeddings")
        self.do("cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)")
        for branch in branches:
            self.block(branch)
        shortcut = f" + {self.one_of(*self.states)}" if self.chance(0.3) else ""
        self.do(f"return {self.states[-1]}{shortcut}")
        return self.module(parameters)


def write_layer(seed, design):
    return _Writer(seed, design).layer()
