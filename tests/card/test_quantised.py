"""Quantised models take the Triton kernels for a few rows, and widen for cuBLAS for more."""

import contextlib
from collections import Counter
from unittest import mock

import pytest
import torch

import transformer_kernels as tk
from transformer_kernels.backends import cuda
from transformer_kernels.bench.families import inputs_for
from transformer_kernels.engine.quantised import unpack
from transformer_kernels.functional import self_check
from transformer_kernels.reference.quantised import widened

from ..support.models import assert_same, plans_run
from ..swap.test_decoding_loop import EVERYTHING, GRAPHS, TWELVE, check_tokens, generated, refusal
from ..swap.test_generation import prompts_for
from ..swap.test_quantised import assert_planned, dense_model, projections, quantise, with_lora
from ..swap.test_training import step
from . import journal
from .test_models import is_graphed
from .test_routes import check_gradient, journal_of

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:transformer_kernels")]
each_format = pytest.mark.parametrize("kind", ["int8", "nested"])
LINEAR, WIDEN = (f"transformer_kernels::{x}" for x in ("quantised_linear", "widen_weight"))


def pair(kind, device="cuda", dtype=torch.float32, **options):
    """The libraries quantise on the CPU, and move their own tensors to the card."""
    model = dense_model(dtype=dtype)
    twin = quantise(model, kind)
    return twin.to(device, dtype), tk.accelerate(model.to(device), **options)


def ops_of(call):
    return Counter(journal_of(call).names("op"))


@each_format
@pytest.mark.parametrize("rows", [1, 16, 17])
@pytest.mark.parametrize("device", ["cuda:0", "cuda:1"])
@torch.no_grad()
def test_a_prompt_is_read_in_place_up_to_16_rows_and_widened_above(kind, rows, device):
    twin, fast = pair(kind, device)
    ids = torch.randint(3, 50, (1, rows), device=device)
    with plans_run() as ran:
        assert_same(fast(ids).logits, twin(ids).logits, atol=1e-4)
    assert_planned(ran, twin)
    ops = ops_of(lambda: fast(ids))
    # In place, the gate shares a launch with the projection beside it.
    assert (ops[LINEAR], ops[WIDEN]) == ((2 * 6, 0) if rows <= 16 else (0, 2 * 7))
    assert ops["aten::mm"] == ops[WIDEN] + 1  # and the head


@each_format
@pytest.mark.parametrize("batch", [1, 16, 17])
@pytest.mark.parametrize("graphs", [False, True])
def test_the_decoding_loop(kind, batch, graphs):
    twin, fast = pair(kind, cuda_graphs=graphs)
    inputs = prompts_for(twin, batch)
    ours, expected = (generated(x, inputs, **TWELVE, **EVERYTHING) for x in (fast, twin))
    assert torch.equal(ours.sequences, expected.sequences)
    assert_same(ours.logits, expected.logits, atol=1e-4)
    assert refusal(fast) is None and is_graphed(fast) == graphs
    few, more = (
        journal_of(lambda n=n: generated(fast, inputs, min_new_tokens=n, max_new_tokens=n))
        for n in (8, 9)
    )
    added = Counter(more.names("op", "replay")) - Counter(few.names("op", "replay"))
    if graphs:
        assert len(more.names("replay")) == len(few.names("replay")) + 1 > 1
    else:
        assert (added[LINEAR], added[WIDEN]) == ((2 * 4, 0) if batch <= 16 else (0, 2 * 7))


def replace_scales(twin, fast, kind):
    """With a new tensor. The old one is returned, so that a stale graph would read its values."""
    path, layer = projections(fast)[-1]
    owner, name = (layer.weight, "scale")
    if kind != "int8":
        owner, name = layer.weight.quant_state.state2, "absmax"
    old = getattr(owner, name)
    setattr(owner, name, old * 5)
    twin.get_submodule(path).weight.data = widened(unpack(layer.weight), torch.float32)
    return old


@each_format
@pytest.mark.parametrize("graphs", [False, True])
def test_generation_follows_scales_that_are_replaced(kind, graphs):
    twin, fast = pair(kind, cuda_graphs=graphs)
    inputs = prompts_for(twin, 2)
    before = generated(fast, inputs, **TWELVE, **EVERYTHING).logits
    _old = replace_scales(twin, fast, kind)
    ours, expected = (generated(x, inputs, **TWELVE, **EVERYTHING).logits for x in (fast, twin))
    assert_same(ours, expected, atol=1e-4)
    assert not torch.allclose(ours[-1], before[-1], atol=1e-2) and is_graphed(fast) == graphs


@each_format
@pytest.mark.parametrize("rows", [8, 40])
@torch.no_grad()
def test_a_whole_calls_graph_is_dropped_when_scales_are_replaced(kind, rows):
    twin, fast = pair(kind, **GRAPHS)
    inputs = {"input_ids": torch.randint(3, 50, (1, rows), device="cuda"), "use_cache": False}
    for _ in range(2):
        entries = journal_of(lambda: fast(**inputs))
    assert entries.names("replay")
    before, _old = fast(**inputs).logits, replace_scales(twin, fast, kind)
    for _ in range(5):
        assert_same(fast(**inputs).logits, twin(**inputs).logits, atol=1e-4)
    assert not torch.allclose(fast(**inputs).logits, before, atol=1e-2)


def lora_pair(kind):
    twin, fast = (with_lora(x, "all-linear").train() for x in pair(kind))
    fast.load_state_dict({k: x for k, x in twin.state_dict().items() if "lora" in k}, strict=False)
    return twin, fast


@each_format
@pytest.mark.filterwarnings("ignore:TorchaoLoraLinear")
@pytest.mark.parametrize("length", [7, 20])
def test_qlora(kind, length):
    twin, fast = lora_pair(kind)
    inputs = inputs_for(twin, 2, length) | {"use_cache": False}
    expected = step(twin, inputs)
    with plans_run() as ran:
        assert_same(step(fast, inputs), expected, atol=1e-4)
    assert_planned(ran, twin)
    ops = ops_of(lambda: step(fast, inputs))
    # The first layer's input takes no gradient, so its query, key and value have no second product.
    assert (ops[LINEAR], ops[WIDEN]) == ((14, 11) if 2 * length <= 16 else (0, 14 + 11))
    assert_same(step(fast, inputs), expected, atol=1e-4)


@each_format
@pytest.mark.filterwarnings("ignore:TorchaoLoraLinear")
def test_qlora_under_autocast(kind):
    twin, fast = lora_pair(kind)
    check_gradient(twin, fast, inputs_for(twin, 2, 20), torch.bfloat16)


@contextlib.contextmanager
def launched_rows():
    """Yields each quantised op that reaches its Triton launcher, with its count of rows."""
    seen, launch = set(), cuda.launch_triton

    def note(op, *args):
        if not self_check._role.is_in_trial:
            seen.add((op, args[0].shape[:-1].numel() if op == "quantised_linear" else None))
        return launch(op, *args)

    with mock.patch.object(cuda, "launch_triton", note):
        yield seen


@each_format
@pytest.mark.card(kernels="interpreter")
class TestTritonKernels:
    """Their values, where the tests above have those of the CPU's kernels."""

    @pytest.mark.parametrize(("batch", "graphs"), [(1, True), (3, False)])
    def test_generation(self, kind, batch, graphs):
        twin, fast = pair(kind, cuda_graphs=graphs)
        inputs = {"input_ids": torch.randint(3, 50, (batch, 18), device="cuda")}
        with tk.backend("native"), launched_rows() as seen, journal.recording() as entries:
            check_tokens(twin, fast, inputs, min_new_tokens=5, max_new_tokens=5)
        assert {("quantised_linear", batch), ("widen_weight", None)} <= seen
        assert {LINEAR, WIDEN}.isdisjoint(entries.names("op")) and is_graphed(fast) == graphs

    @pytest.mark.filterwarnings("ignore:TorchaoLoraLinear")
    def test_qlora(self, kind):
        twin, fast = lora_pair(kind)
        inputs = inputs_for(twin, 2, 8) | {"use_cache": False}
        with tk.backend("native"), launched_rows() as seen:
            assert_same(step(fast, inputs), step(twin, inputs), atol=1e-4)
        assert {op for op, _ in seen} >= {"quantised_linear", "widen_weight"}
