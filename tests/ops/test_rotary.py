import pytest
import torch
from transformers.models.llama import modeling_llama

import transformer_kernels as tk

from ..support.accuracy import check_op
from ..support.layouts import each_layout

pytestmark = pytest.mark.family("rotary")
each_pairing = pytest.mark.parametrize("interleaved", [False, True], ids=["halves", "interleaved"])


def embedding(dtype, length=5, dim=16, width=None, heads=(4, 2), rows=(2,), with_key=True):
    """The two features of a pair have other angles, so no mix-up of them can pass."""
    query, key = (torch.randn(2, length, count, dim).to(dtype).transpose(1, 2) for count in heads)
    angles = torch.randn(*rows, length, dim if width is None else width)
    tables = {"cos": angles.cos().to(dtype), "sin": angles.sin().to(dtype)}
    return {"query": query, **tables} | ({"key": key} if with_key else {})


@each_pairing
# 96 is Phi-3's, and no power of two. 80 and 20 are a quarter of Pythia's, and no whole vector.
@pytest.mark.parametrize(("dim", "width"), [(64, 64), (96, 96), (80, 20), (3, 2), (8, 0)])
def test_whole_and_partial_heads(backend, dtype, interleaved, dim, width):
    check_op(backend, "rotary", **embedding(dtype, 3, dim, width), interleaved=interleaved)


# 40 heads of 64 take two blocks of the GPU's kernel.
@pytest.mark.parametrize("heads", [(1, 1), (40, 3), (2, 35), (0, 2)], ids=str)
def test_any_count_of_heads(backend, heads):
    check_op(backend, "rotary", **embedding(torch.float32, 2, 64, heads=heads))


@pytest.mark.parametrize("rows", [(), (1,)], ids=str)
def test_tables_that_the_batch_shares(backend, rows):
    check_op(backend, "rotary", **embedding(torch.float32, rows=rows))


def test_float32_tables_leave_the_querys_dtype(backend):
    tensors = embedding(torch.float32)
    tensors |= {name: tensors[name].bfloat16() for name in ("query", "key")}
    assert check_op(backend, "rotary", **tensors).dtype == torch.bfloat16


@each_layout
def test_any_strides(backend, layout):
    tensors = {name: layout(x) for name, x in embedding(torch.float32, width=8).items()}
    check_op(backend, "rotary", upstream=layout, **tensors)


def test_no_tokens(backend):
    check_op(backend, "rotary", **embedding(torch.float32))  # so that the backend has run
    assert check_op(backend, "rotary", **embedding(torch.float32, 0)).shape == (2, 4, 0, 16)


@each_pairing
def test_a_nan_stays_in_its_own_pair(backend, interleaved):
    tensors = {k: x.to(backend.device) for k, x in embedding(torch.float32, 2, 24, 12).items()}
    tensors["query"][0, 1, 1, 2] = tensors["query"][1, 0, 0, 13] = torch.nan
    query, key = tk.functional.rotary(**tensors, interleaved=interleaved)
    partner = 3 if interleaved else 8
    assert query.isnan().nonzero().tolist() == [[0, 1, 1, 2], [0, 1, 1, partner], [1, 0, 0, 13]]
    assert key.isfinite().all()


@pytest.mark.parametrize("used", [0, 1], ids=["query", "key"])
def test_one_result_alone_is_differentiated(backend, used):
    tensors = {
        k: x.to(backend.device).requires_grad_() for k, x in embedding(torch.float32).items()
    }
    ours, expected = (
        torch.autograd.grad(
            source.rotary(**tensors)[used].sin().sum(),
            list(tensors.values()),
            materialize_grads=True,
        )
        for source in (tk.functional, tk.reference)
    )
    torch.testing.assert_close(ours, expected)


def test_it_is_llamas():
    query, cos, sin, key = embedding(torch.float32).values()
    expected = modeling_llama.apply_rotary_pos_emb(query, key, cos, sin)
    torch.testing.assert_close(tk.functional.rotary(query, cos, sin, key=key), expected)


@pytest.mark.parametrize(
    ("name", "spoiled"),
    [
        ("query", torch.ones(4, 5, 16)),
        ("key", torch.ones(2, 2, 6, 16)),
        ("key", torch.ones(2, 2, 5, 16).half()),
        ("cos", torch.ones(2, 5, 15)),
        ("cos", torch.ones(2, 5, 18)),
        ("sin", torch.ones(2, 5, 8)),
        ("sin", [0.0]),
    ],
)
def test_a_bad_operand_is_named(name, spoiled):
    with pytest.raises(ValueError, match=f"^{name} "):
        tk.functional.rotary(**embedding(torch.float32) | {name: spoiled})
