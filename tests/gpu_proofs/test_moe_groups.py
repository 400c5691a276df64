"""How the GPU's kernels group tokens by expert, in the interpreter."""

import pytest
import torch
from triton.runtime.errors import InterpreterError

import transformer_kernels as tk
from transformer_kernels.backends.triton import moe_groups, replay

from ..ops.test_moe import CLAMPED, check, each_order, mixture
from ..support import interpreter
from ..support.backends import BACKENDS

SLOW = pytest.mark.slow


@pytest.fixture
def interpreted():
    with BACKENDS["triton_interpreter"].active() as backend:
        yield backend


def test_the_sort_is_stable_over_several_rounds():
    @replay.replayed
    def sort(call):
        return moe_groups.sort(*call)

    indices = torch.randint(3, (3000, 3)) * 2
    with interpreter.interpreting():
        order, starts = sort((indices, 5))
    assert torch.equal(order.long(), indices.flatten().argsort(stable=True))
    assert torch.equal(starts.diff().long(), indices.flatten().bincount()) and starts[0] == 0


@pytest.mark.parametrize("tokens", [2, 17])
@pytest.mark.parametrize("index", [-1, 5, pytest.param(2**32, marks=SLOW)])
def test_a_wrong_index_fails_an_assertion_and_reaches_no_other_memory(
    interpreted, monkeypatch, tokens, index
):
    given = mixture(torch.bfloat16, (tokens,))
    given["expert_indices"][1, 1] = index
    with pytest.raises(InterpreterError, match="expert_indices must be"):
        tk.functional.moe_feed_forward(**given)
    # Other programs run on until the fault is reported, and the interpreter checks each address.
    monkeypatch.setattr(interpreter.Builder, "create_assert", lambda *args: None)
    assert tk.functional.moe_feed_forward(**given).isfinite().all()
    monkeypatch.undo()


def test_a_few_tokens_read_each_chosen_expert_once(interpreted, monkeypatch):
    given, reads = mixture(torch.bfloat16, (7,), 32, 32, experts=6, gate="concatenated"), []
    given["expert_indices"] = torch.tensor([[4, 1], [1, 4], [0, 1], *[[1, 0]] * 4])
    load = interpreter.Builder.create_masked_load

    def noting(builder, pointers, mask, *rest, **options):
        used = interpreter.np.broadcast_to(mask.data, pointers.data.shape).astype(bool)
        reads.append(torch.from_numpy(pointers.data[used].astype("int64")))
        return load(builder, pointers, mask, *rest, **options)

    with monkeypatch.context() as patch:
        patch.setattr(interpreter.Builder, "create_masked_load", noting)
        tk.functional.moe_feed_forward(**given)
    for stack in (given["w_in"], given["w_out"]):
        elements = (torch.cat(reads) - stack.data_ptr()) // stack.itemsize
        counts = elements[(elements >= 0) & (elements < stack.numel())].bincount(
            minlength=stack.numel()
        )
        assert (counts.view(6, -1) == torch.tensor([1, 1, 0, 0, 1, 0])[:, None]).all()


def test_a_nan_in_a_weight_reaches_only_its_experts_tokens(interpreted):
    given = mixture(torch.bfloat16, (3,), k=1)
    given["expert_indices"], given["w_out"][2] = torch.tensor([[0], [2], [1]]), torch.nan
    assert tk.functional.moe_feed_forward(**given).isnan().sum(1).tolist() == [0, 24, 0]


@SLOW
@each_order
@pytest.mark.parametrize(
    "options",
    [CLAMPED, {"gate": "concatenated", "weight_inputs": True}, {}],
    ids=["gpt-oss", "Llama 4", "plain"],
)
@pytest.mark.parametrize(("tokens", "k"), [(1, 1), (16, 2), (3, 10), (200, 2)])
def test_inference_over_several_blocks_each_way(interpreted, order, options, tokens, k):
    """`tests/ops` asks for gradients, and so never takes the kernels for a few tokens."""
    given = mixture(
        torch.bfloat16, (tokens,), 140, 530 if k == 1 else 140, 40, k=k, order=order, **options
    )
    given["residual"] = torch.randn(tokens, 40)
    check(interpreted, given, frozen=given.keys())


@SLOW
@pytest.mark.parametrize("tokens", [1, 5])
def test_a_few_float32_tokens_over_many_features(interpreted, tokens):
    given = mixture(torch.float32, (tokens,), 1100, 300, 16, experts=3)
    check(interpreted, given, frozen=given.keys())


@SLOW
@each_order
@pytest.mark.parametrize("options", [CLAMPED, {"gate": "concatenated"}], ids=["gpt-oss", "Qwen"])
def test_gradients_over_several_blocks_each_way(interpreted, order, options):
    check(interpreted, mixture(torch.float16, (150,), 140, 150, 130, 3, order=order, **options))


@SLOW
def test_more_experts_than_one_step_of_the_search(interpreted):
    given = mixture(torch.bfloat16, (17,), 8, 8, experts=300)
    given["expert_indices"][0] = torch.tensor([299, 256])
    check(interpreted, given, frozen=given.keys())
