"""A NaN or an infinity shows where it does in torch, and reaches nothing else.

A loss scaler and an anomaly check both depend on that.
"""

import contextlib
import functools

import pytest
import torch

import transformer_kernels as tk
from transformer_kernels.check import baselines

from ..support.accuracy import DTYPES, differentiate, place
from ..support.backends import Backend
from .test_attention import heads
from .test_cross_entropy import head
from .test_feed_forward import block
from .test_linear import layer
from .test_norm import WITH_RESIDUAL, operands
from .test_packed_attention import packed

F32 = torch.float32
POISONS = (torch.nan, torch.inf, -torch.inf)
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def poisoned(x, value, last):
    """The last element lies in a tail, and the first in a whole vector."""
    x = x.clone(memory_format=torch.contiguous_format)
    x.view(-1)[-1 if last else 0] = value
    return x


def poisonings(backend, arguments):
    """Each operand in turn, and then the upstream gradient, with one element that is not finite."""
    names = [key for key, x in arguments.items() if torch.is_tensor(x) and x.is_floating_point()]
    # The three dtypes share the cases out, so that each operand meets every poison in one of them.
    start = [*DTYPES, torch.float64].index(arguments[names[0]].dtype)
    for turn, name in enumerate([*names, "upstream"], start):
        value = POISONS[turn % len(POISONS)]
        for last in [bool(turn % 2)] if backend.emulated else [False, True]:
            poison = functools.partial(poisoned, value=value, last=last)
            label = f"{value} in the {'last' if last else 'first'} element of {name}"
            if name == "upstream":
                yield label, arguments, poison
            else:
                yield label, arguments | {name: poison(arguments[name])}, torch.clone


def check(backend, op, arguments, rivals=None):
    """Torch's fused ops and its plain ones differ in places, and there either answer is right."""
    rivals = rivals or [getattr(source, op) for source in (baselines, tk.reference)]
    arguments = {key: place(x, backend.device) for key, x in arguments.items()}
    faults = []
    for label, given, upstream in poisonings(backend, arguments):
        ours, first, second = (
            differentiate(function, given, upstream=upstream)
            for function in (getattr(tk.functional, op), *rivals)
        )
        shown = torch.isnan if label.startswith("nan") else lambda x: ~x.isfinite()
        for key, x in ours.items():
            hidden = shown(first[key]) & shown(second[key]) & ~shown(x)
            spread = first[key].isfinite() & second[key].isfinite() & ~x.isfinite()
            if backend.runs_gpu_code and key in ("gradient of key", "gradient of value"):
                # The two differences that docs/numerics.md lists for attention on a GPU.
                spread &= ~given["key"].isinf().any(-1, keepdim=True)
                if key == "gradient of value" and given.get("dropout_p"):
                    hidden &= upstream is not torch.clone
            if hidden.any():
                faults.append(f"{label} is hidden in {hidden.sum()} elements of {key}")
            if spread.any():
                faults.append(f"{label} spreads to {spread.sum()} more elements of {key}")
    if faults:
        pytest.fail("\n".join(faults))


def few_heads(backend, dtype, *lengths):
    return heads(dtype, *lengths, dim=9, count=1 if backend.emulated else 2)


# One key has all of a row's weight. One query takes the decoding kernels. 150 keys are two blocks.
@pytest.mark.family("attention")
@pytest.mark.parametrize(("queries", "keys"), [(17, 1), slow(1, 150), slow(17, 150)])
def test_attention(backend, dtype, queries, keys):
    check(backend, "attention", few_heads(backend, dtype, queries, keys))


@pytest.mark.family("attention")
@pytest.mark.slow
@pytest.mark.parametrize("dropout_p", [0.5, 1.0])
def test_attention_with_bias_and_dropout(backend, dtype, dropout_p):
    tensors = few_heads(backend, dtype, 17, 19) | {"bias": torch.randn(17, 19).to(dtype)}
    check(backend, "attention", tensors | {"dropout_p": dropout_p})


def on_visible_keys_only(query, key, value, visible):
    """Each query with the keys that it sees, so a hidden key has no way to reach it."""
    rows = [
        tk.reference.attention(query[:, :, [row]], key[:, :, seen], value[:, :, seen])
        for row, seen in enumerate(visible)
    ]
    return torch.cat(rows, dim=2)


@pytest.mark.family("attention")
@pytest.mark.parametrize(("queries", "given_as"), [slow(3, "attn_mask"), (17, "is_causal")])
def test_masked_attention(backend, dtype, queries, given_as):
    """The tiles decide whether a NaN crosses a mask. It must reach all that the mask allows."""
    visible = torch.ones(queries, queries, dtype=torch.bool, device=backend.device).tril()
    options = {"is_causal": True} if given_as == "is_causal" else {"attn_mask": visible}

    def least(query, key, value, **_):
        return on_visible_keys_only(query, key, value, visible)

    def most(query, key, value, **_):
        mask = torch.where(visible, 0, -torch.inf).to(dtype)
        return (query @ key.mT / 3 + mask).softmax(-1) @ value

    check(backend, "attention", few_heads(backend, dtype, queries) | options, (least, most))


@pytest.mark.family("attention")
@pytest.mark.slow
def test_packed_attention_keeps_it_in_its_sequence(backend, dtype):
    check(backend, "packed_attention", packed(dtype, [17, 1]))


@pytest.mark.parametrize("op", ["attention", "packed_attention"])
def test_attention_on_torchs_ops(device, op):
    """That route, which float64 takes, pads packed sequences again."""
    wide = torch.float64
    tensors = heads(wide, 17) if op == "attention" else packed(wide, [17, 24, 19])
    check(Backend("torch", contextlib.nullcontext, device=device), op, tensors)


@pytest.mark.family("norm")
@pytest.mark.parametrize("width", [41, slow(1), slow(256)])
@pytest.mark.parametrize("op", ["layer_norm", "rms_norm"])
def test_norm(backend, dtype, op, width):
    names = ("input", "weight", "bias") if op == "layer_norm" else ("input", "weight")
    check(backend, op, operands(dtype, 3, width, names=names) | {"normalized_shape": (width,)})


@pytest.mark.family("norm")
@pytest.mark.parametrize(
    "options", [{"rms": True, "return_sum": True}, {"dropout_p": 0.5}, {"dropout_p": 1.0}], ids=str
)
def test_add_norm(backend, dtype, options):
    check(backend, "add_norm", operands(dtype, 3, 41, names=WITH_RESIDUAL) | options)


@pytest.mark.family("feed_forward")
@pytest.mark.parametrize("gated", [False, True], ids=["plain", "gated"])
@pytest.mark.parametrize("activation", baselines.ACTIVATIONS)
def test_feed_forward(backend, dtype, activation, gated):
    tensors = block(dtype, (29,), 9, 19, gated=gated)
    check(backend, "feed_forward", tensors | {"activation": activation})


@pytest.mark.family("feed_forward")
@pytest.mark.parametrize(("tokens", "dropout_p"), [(2, 0.0), (29, 0.5), slow(400, 0.0)])
def test_feed_forward_on_its_other_paths(backend, dtype, tokens, dropout_p):
    check(backend, "feed_forward", block(dtype, (tokens,), 9, 19) | {"dropout_p": dropout_p})


@pytest.mark.family("linear")
@pytest.mark.parametrize("tokens", [1, 7, 29])
def test_linear(backend, dtype, tokens):
    check(backend, "linear", layer(dtype, tokens, 19, 21))


@pytest.mark.family("cross_entropy")
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_loss(backend, dtype, reduction, smoothing):
    tensors = head(dtype, (4,), 9, 37) | {"target": torch.tensor([0, 5, 36, 9])}
    options = {"reduction": reduction, "label_smoothing": smoothing}
    check(backend, "linear_cross_entropy", tensors | options)


@pytest.mark.family("norm")
@pytest.mark.parametrize("bits", [0x7FFFFFFF, -1, 0x7F800001], ids=hex)
@pytest.mark.parametrize("narrow", [torch.bfloat16, torch.float16], ids=str)
def test_rounding_keeps_a_nan_of_any_payload(backend, narrow, bits):
    """Rounding by adding to the bits would carry these into a zero or an infinity."""
    bias = torch.full((40,), bits, dtype=torch.int32, device=backend.device).view(F32)
    x = torch.randn(2, 40, device=backend.device).to(narrow)
    assert tk.functional.layer_norm(x, (40,), torch.ones_like(bias), bias).isnan().all()
