import pytest
import torch

import transformer_kernels as tk
from transformer_kernels.backends import checks

from ..support.accuracy import check_op
from ..support.layouts import each_layout

pytestmark = pytest.mark.family("attention")


def packed(dtype, query_lengths, key_lengths=None, key_count=2):
    key_lengths = key_lengths or query_lengths
    return {
        "query": torch.randn(sum(query_lengths), 2, 32).to(dtype),
        "key": torch.randn(sum(key_lengths), key_count, 32).to(dtype),
        "value": torch.randn(sum(key_lengths), key_count, 32).to(dtype),
        "cu_seqlens_q": torch.tensor([0, *query_lengths]).cumsum(0).int(),
        "cu_seqlens_k": torch.tensor([0, *key_lengths]).cumsum(0).int(),
        "max_seqlen_q": max(query_lengths),
        "max_seqlen_k": max(key_lengths),
    }


@pytest.mark.parametrize(
    "options", [{}, {"is_causal": True}, {"window": (20, 9)}, {"dropout_p": 0.2}], ids=str
)
def test_self_attention(backend, dtype, options):
    check_op(backend, "packed_attention", **packed(dtype, [1, 140, 0, 65, 7]), **options)


@pytest.mark.parametrize("align", ["top_left", "bottom_right"])
def test_cross_attention_with_grouped_heads(backend, dtype, align):
    tensors = packed(dtype, [3, 40, 5, 0], [90, 11, 0, 6], key_count=1)
    check_op(backend, "packed_attention", **tensors, is_causal=True, align=align, enable_gqa=True)


def test_few_queries_and_a_sequence_with_none(backend, dtype):
    tensors = packed(dtype, [2, 0, 5, 1], [300, 4, 9, 0], key_count=1)
    check_op(backend, "packed_attention", **tensors, enable_gqa=True)


@each_layout
def test_any_strides(backend, layout):
    arguments = packed(torch.float32, [20, 33]).items()
    laid_out = {name: layout(x) if torch.is_tensor(x) else x for name, x in arguments}
    check_op(backend, "packed_attention", **laid_out)


def test_max_seqlen_may_be_generous(backend):
    arguments = packed(torch.float32, [5, 9]) | {"max_seqlen_q": 10**12, "max_seqlen_k": 10**12}
    check_op(backend, "packed_attention", **arguments)


def test_no_sequences(backend):
    x = torch.empty(0, 2, 8, device=backend.device)
    starts = torch.zeros(1, dtype=torch.int32, device=backend.device)
    assert tk.functional.packed_attention(x, x, x, starts, starts, 0, 0).shape == (0, 2, 8)


@pytest.mark.parametrize("side", ["q", "k"])
@pytest.mark.parametrize(
    "offsets", [[1, 5, 14], [0, 15, 14], [0, 5, 9], [0, 5, 2**31 - 1], [0, -(2**31), 14]], ids=str
)
def test_bad_offsets_are_refused(backend, side, offsets):
    if backend.device == "cuda":
        pytest.skip("a failed assertion ends the CUDA context")
    arguments = packed(torch.float32, [5, 9]) | {f"cu_seqlens_{side}": torch.tensor(offsets).int()}
    with pytest.raises(Exception, match=f"cu_seqlens_{side}"):
        tk.functional.packed_attention(**arguments)
    with pytest.raises(RuntimeError, match=f"cu_seqlens_{side}"):  # as torch's route on a GPU does
        checks.offsets_on_device(side, arguments[f"cu_seqlens_{side}"], 14, 9)


def test_a_sequence_longer_than_max_seqlen_is_refused(backend):
    if backend.device == "cuda":
        pytest.skip("a failed assertion ends the CUDA context")
    with pytest.raises(Exception, match="max_seqlen_k"):
        tk.functional.packed_attention(**packed(torch.float32, [5, 9]) | {"max_seqlen_k": 8})


# T5's, MPNet's, one row for all queries, and one for all heads that is larger than any sequence.
@pytest.mark.parametrize(
    "shape", [(1, 2, 70, 90), (4, 2, 70, 90), (1, 2, 1, 90), (1, 1, 150, 150)], ids=str
)
def test_a_bias_by_position(backend, dtype, shape):
    tensors = packed(dtype, [3, 70, 0, 33], [90, 11, 4, 33])
    tensors |= {"max_seqlen_q": max(shape[2], 70), "max_seqlen_k": shape[3]}
    check_op(backend, "packed_attention", **tensors, bias=torch.randn(shape).to(dtype))


@pytest.mark.parametrize("frozen", [["alibi_slopes"], []], ids=["fixed", "learned"])
def test_alibi_counts_from_each_sequences_own_corner(backend, frozen):
    tensors = packed(torch.float32, [3, 40, 5], [70, 41, 5]) | {
        "alibi_slopes": torch.rand(3, 2) / 4
    }
    check_op(backend, "packed_attention", frozen, **tensors, is_causal=True, align="bottom_right")


def test_softcap(backend, dtype):
    check_op(backend, "packed_attention", **packed(dtype, [40, 3, 21]), softcap=1.5, is_causal=True)


@pytest.mark.parametrize("lengths", [[40, 0, 3, 21], [2, 1]], ids=["many", "few"])
def test_sinks_and_values_narrower_than_keys(backend, dtype, lengths):
    tensors = packed(dtype, lengths) | {"sinks": torch.tensor([-1.0, 2.0])}
    tensors["value"] = tensors["value"][..., :20]
    check_op(backend, "packed_attention", **tensors, is_causal=True)


def test_a_bias_that_is_the_same_for_every_key_learns_against_sinks(backend):
    scores = {"sinks": torch.tensor([-1.0, 2.0]), "bias": torch.randn(3, 1, 9, 1)}
    check_op(backend, "packed_attention", **packed(torch.float32, [9, 0, 4]), **scores)
