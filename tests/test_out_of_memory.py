"""A lack of memory is `torch.OutOfMemoryError` on every path, and leaves nothing turned off."""

import copy
from unittest import mock

import pytest
import torch
import transformers

import transformer_kernels as tk
from transformer_kernels.backends import cuda, ops
from transformer_kernels.backends.capture import GraphRecorder
from transformer_kernels.engine.runtime.graphs.calls import CALLS_BEFORE_RETRY
from transformer_kernels.huggingface import graph_padding as padding

from .gpu_proofs import calls
from .support.backends import redirected
from .support.child import in_child
from .support.models import assert_same, batch, pair, tiny
from .support.offline import compiling_for
from .swap.test_cuda_graphs import graphs_of, small
from .swap.test_decoding_loop import GRAPHS, TWELVE, check_tokens, family_pair, prompts_for

NO_MEMORY = torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


def too_large(**options):
    """4 GB of rows, in one row's memory."""
    return torch.ones(1024, **options).expand(1 << 20, 1024)


def an_output():
    tk.functional.rms_norm(too_large(), (1024,))


def an_output_under_autograd():
    tk.functional.rms_norm(too_large(requires_grad=True), (1024,))


def a_gradient():
    x = too_large()
    ops.add_norm_backward(x, None, x, *[None] * 4, 1e-5, True, 0.0, 1.0, 0.0, "float32", 2)


def a_copy_of_rows_that_do_not_merge():
    x = torch.ones(2, 1, 1024).expand(2, 1 << 19, 1024)
    ops.linear_forward(x, torch.ones(1, 1024), None, None)


@pytest.mark.parametrize(
    "call",
    [an_output, an_output_under_autograd, a_gradient, a_copy_of_rows_that_do_not_merge],
)
def test_what_the_bindings_cannot_allocate_raises_torchs_error(call):
    def work(step):
        with pytest.raises(torch.OutOfMemoryError, match=r"^CPU out of memory\. Tried to allocate"):
            call()

    in_child(work)


@pytest.mark.parametrize(
    ("error", "raised"),
    [
        (NO_MEMORY, torch.OutOfMemoryError),
        (RuntimeError("Triton Error [CUDA]: out of memory"), torch.OutOfMemoryError),
        (RuntimeError("Triton Error [CUDA]: an illegal memory access"), RuntimeError),
    ],
    ids=["torch's allocator", "the driver", "another fault"],
)
def test_a_triton_launchers_lack_of_memory_crosses_the_dispatcher(error, raised):
    with (
        mock.patch.object(cuda, "_launcher", lambda op: mock.Mock(side_effect=error)),
        redirected(["summarise_mask"], cuda.launch_triton),
        pytest.raises(RuntimeError) as caught,
    ):
        ops.summarise_mask(torch.ones(1, 1, 32, 32, dtype=torch.bool))
    assert caught.type is raised


def test_a_replay_that_runs_out_of_memory_raises_and_the_next_works():
    with compiling_for(90, replays=True) as launches:
        calls.summarise_mask()
        with (
            mock.patch.object(torch.Tensor, "new_empty_strided", side_effect=NO_MEMORY),
            pytest.raises(torch.OutOfMemoryError),
        ):
            calls.summarise_mask()
        calls.summarise_mask()
    assert len(launches) == 1


@pytest.mark.gpu
@torch.no_grad()
def test_a_capture_that_ran_out_of_memory_is_tried_again_after_a_while():
    model, x = small("cuda")
    with mock.patch.object(GraphRecorder, "capture", side_effect=NO_MEMORY) as capture:
        for _ in range(2 + CALLS_BEFORE_RETRY):
            assert_same(model(x), torch.nn.functional.layer_norm(x, (8,)))
    assert capture.call_count == 1 and "ran out of memory" in str(tk.explain(model))
    model(x)
    assert graphs_of(model) == 1


@pytest.mark.gpu
@torch.no_grad()
def test_a_first_replay_that_runs_out_of_memory_leaves_the_cache_as_it_was():
    _, fast = pair("GPT2LMHeadModel", "cuda", options={"cuda_graphs": True})
    cache, replay = transformers.StaticCache(fast.config, 9), torch.cuda.CUDAGraph.replay

    def then_fail(graph):
        replay(graph)
        raise NO_MEMORY

    with mock.patch.object(torch.cuda.CUDAGraph, "replay", then_fail):
        for _ in range(4):
            fast(torch.tensor([[5]], device="cuda"), cache)
        assert "ran out of memory" in str(tk.explain(fast))
    assert cache.get_seq_length() == 4


@pytest.mark.gpu
@torch.no_grad()
def test_a_trial_of_padding_that_ran_out_of_memory_is_tried_again():
    stock, inputs = tiny("BertModel", "cuda"), batch("cuda", lengths=(13, 7))
    fast = tk.accelerate(copy.deepcopy(stock), cuda_graphs=True)
    for _ in range(2):  # transformers adds its hooks on a first call
        with mock.patch.object(padding, "_length_axes", side_effect=NO_MEMORY):
            assert_same(fast(**inputs), stock(**inputs), atol=1e-4)
    with mock.patch.object(padding, "_length_axes", wraps=padding._length_axes) as trial:
        fast(**inputs)
    assert trial.call_count == 1


@pytest.mark.gpu
def test_a_step_whose_capture_ran_out_of_memory_gets_a_graph_in_the_next_call():
    stock, fast = family_pair("Llama", "cuda", options=GRAPHS)
    with mock.patch.object(GraphRecorder, "capture", side_effect=NO_MEMORY):
        check_tokens(stock, fast, prompts_for(stock), **TWELVE)
    assert "out of memory" in str(tk.explain(fast))
    check_tokens(stock, fast, prompts_for(stock), **TWELVE)
    assert "a graph for each step" in str(tk.explain(fast)).partition("Left alone")[0]
