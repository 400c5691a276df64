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


def head_norms(dtype, dim):
    return {name: torch.randn(dim).to(dtype) for name in ("query_weight", "key_weight")}


@pytest.mark.parametrize(
    "form", [{}, {"round_first": True}, {"weight_offset": 1.0}], ids=["plain", "Qwen3", "Gemma 3"]
)
@pytest.mark.parametrize(("dim", "width", "interleaved"), [(64, 64, False), (80, 20, True)])
def test_each_heads_norm_comes_first(backend, dtype, form, dim, width, interleaved):
    tensors = embedding(dtype, 3, dim, width, heads=(35, 2)) | head_norms(dtype, dim)
    check_op(backend, "rotary", **tensors, **form, interleaved=interleaved)


def test_a_norm_for_the_key_alone(backend):
    check_op(backend, "rotary", **embedding(torch.float32), key_weight=torch.randn(16))


def cache_write(dtype, start=3):
    tensors = embedding(dtype, width=8) | head_norms(dtype, 16) | {"start": torch.tensor(start)}
    tensors["value"] = torch.randn(2, 2, 5, 16).to(dtype)
    return tensors | {
        name: torch.randn(2, 2, 9, 16).to(dtype) for name in ("cached_keys", "cached_values")
    }


@pytest.mark.parametrize("start", [0, 4])
def test_keys_and_values_go_to_their_slots_and_no_others(backend, dtype, start):
    tensors = {k: x.to(backend.device) for k, x in cache_write(dtype, start).items()}
    keys, values = tensors["cached_keys"].clone(), tensors["cached_values"].clone()
    names = ("query", "cos", "sin", "key", "query_weight", "key_weight")
    query, keys[:, :, start : start + 5] = tk.functional.rotary(**{k: tensors[k] for k in names})
    values[:, :, start : start + 5] = tensors["value"]
    assert torch.equal(tk.functional.rotary_into_cache(**tensors), query)
    assert torch.equal(tensors["cached_keys"], keys) and torch.equal(
        tensors["cached_values"], values
    )


@pytest.mark.parametrize("start", [-1, 5, 2**63 - 1])
def test_a_cache_with_no_room_is_refused(backend, start):
    if backend.device == "cuda":
        pytest.skip("a failed assertion ends the CUDA context")
    with pytest.raises(Exception, match=r"start (is|leaves no room)"):
        tk.functional.rotary_into_cache(**cache_write(torch.float32, start))


def test_a_cache_write_that_needs_gradients_has_them():
    tensors = cache_write(torch.float32)

    def gradient(source):
        given = {name: x.clone() for name, x in tensors.items()}
        source.rotary_into_cache(**given | {"key": given["key"].requires_grad_()})
        return torch.autograd.grad(given["cached_keys"].sin().sum(), given["key"])

    torch.testing.assert_close(gradient(tk.functional), gradient(tk.reference))
