"""A layer's replay gives the bits of its normal run, and steps aside where it must."""

import copy
from unittest import mock

import peft
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import transformer_kernels as tk
from transformer_kernels.bench.families import inputs_for
from transformer_kernels.engine.ir.plan import Argument, Call
from transformer_kernels.engine.runtime import replay
from transformer_kernels.engine.runtime.replay import Replay

from ..support.models import assert_same
from ..support.routes import leave_to_torch
from .test_families import family_pair

CPU = torch.device("cpu")
NORM = torch.ops.transformer_kernels.add_norm_forward.default


@pytest.fixture
def replayed(monkeypatch):
    """Grows by each run of a recording."""
    runs, record = [], replay.record

    def counting(*args):
        result, program = record(*args)
        return result, program and (lambda *inputs: runs.append(1) or program(*inputs))

    monkeypatch.setattr(replay, "record", counting)
    replay.forget()
    yield runs
    replay.forget()


def results(model, inputs):
    torch.manual_seed(1)
    model.zero_grad()
    if not model.training:
        with torch.inference_mode():
            return [model(**inputs)[0]]
    loss = model(**inputs).loss
    loss.backward()
    return [loss, *(x.grad for x in model.parameters())]


def with_lora(model):
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize("how", ["inference", "training", "autocast", "LoRA", "torch's ops"])
@pytest.mark.parametrize("name", ["BERT", "GPT-2", "Qwen3"])
def test_a_replay_gives_the_bits_of_the_normal_run(name, how, replayed, monkeypatch):
    if how == "torch's ops":
        leave_to_torch(monkeypatch, torch.float32)
    model = family_pair(name, "cpu")[0]
    batches = [inputs_for(model, 2, 9) for _ in range(3)]
    model = tk.accelerate(with_lora(model) if how == "LoRA" else model).train(how != "inference")
    with torch.autocast("cpu", enabled=how == "autocast"):
        ours = [results(model, inputs) for inputs in batches]
        assert len(replayed) >= (4 if how == "inference" else 8)
        with mock.patch.object(replay.direct, "layout_of", lambda *_: None):
            expected = [results(model, inputs) for inputs in batches]
    assert_same(ours, expected, rtol=0, atol=0)


def nodes_before(out):
    found, pending = set(), [out.grad_fn]
    while pending:
        node = pending.pop()
        if node not in found and node is not None and not hasattr(node, "variable"):
            found.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return len(found)


@pytest.mark.parametrize("how", ["all", "frozen biases", "LoRA", "products on torch"])
@pytest.mark.parametrize("name", ["BERT", "GPT-2", "Llama"])
def test_a_layer_is_one_autograd_node(name, how, monkeypatch):
    if how == "products on torch":
        leave_to_torch(monkeypatch, torch.float32, ("linear", "feed_forward"))
    stock = family_pair(name, "cpu")[0]
    inputs = inputs_for(stock, 2, 9) | {"use_cache": False}
    for path, weight in stock.named_parameters():
        weight.requires_grad_(how != "frozen biases" or not path.endswith("bias"))
    stock = (with_lora(stock) if how == "LoRA" else stock).eval()
    stock.get_input_embeddings().requires_grad_()
    fast, counts = tk.accelerate(copy.deepcopy(stock)), []
    layers = next(x for x in fast.modules() if isinstance(x, torch.nn.ModuleList))
    layers[0].register_forward_hook(
        lambda _, args, out: counts.append(nodes_before(out) - nodes_before(args[0]))
    )
    gradients = []
    for model in (fast, stock):
        model(**inputs).loss.backward()
        gradients.append([x.grad for x in model.parameters()])
    assert counts == [1]
    assert_same(*gradients, atol=1e-4)


def replay_of(function, inputs=1):
    names = tuple(map(Argument, range(inputs)))
    return Replay([Call(function, names, (0,))], names, 0, CPU)


def normalised(x, weight=None):
    return NORM(x, None, weight, None, None, None, 1e-5, True, 0.0, 1.0, 0.0, False, False, "")[0]


def test_what_a_binding_copies_is_copied_on_every_call(replayed):
    run = replay_of(normalised)
    for _ in range(3):
        x = torch.randn(4, 3, 8).transpose(0, 1)
        assert_same(run(x), torch.nn.functional.rms_norm(x, (8,), eps=1e-5))
    assert len(replayed) == 2


@pytest.mark.parametrize("kind", ["a value", "a stranger", "shared memory"])
def test_a_recording_refuses_what_depends_on_more_than_layouts(kind, replayed):
    stranger = [None]
    function = {
        "a value": lambda x, y: x * float(y.sum()),
        "a stranger": lambda x, y: x + stranger[0],
        "shared memory": lambda x, y: x + (x.untyped_storage() is y.untyped_storage()),
    }[kind]
    run = replay_of(function, 2)
    for turn in range(3):
        x, y = torch.randn(2, 8) if turn else (torch.randn(8), torch.randn(8))
        stranger[0] = torch.randn(8)
        assert torch.equal(run(x, y), function(x, y))
    assert not replayed


def test_one_tensor_in_two_places_is_no_model_for_two_tensors(replayed):
    run, x, weight = replay_of(normalised, 2), torch.randn(8), torch.randn(8)
    for _ in range(2):
        assert torch.equal(run(x, x), normalised(x, x))
        assert torch.equal(run(x, weight), normalised(x, weight))
    assert len(replayed) == 2


def test_a_pending_negation_is_not_lost(replayed):
    run, x = replay_of(normalised), torch.randn(3, 8, dtype=torch.cfloat)
    assert torch.equal(run(x.imag), -run(x.conj().imag))


@pytest.mark.parametrize("offset", [0, 8])
def test_a_weight_whose_memory_was_freed_is_an_error(offset, replayed):
    run, x, weight = replay_of(normalised, 2), torch.randn(3, 8), torch.randn(16)[offset:][:8]
    for _ in range(2):
        run(x, weight)
    weight.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="may have been freed"):
        run(x, weight)
    assert replayed


def test_sdpa_may_change_its_backend_under_a_recording(replayed):
    def attend(x):
        heads = x.view(2, 5, 2, 8).transpose(1, 2)
        mixed = torch.nn.functional.scaled_dot_product_attention(heads, heads, heads)
        return normalised(mixed.transpose(1, 2).reshape(2, 5, 16))

    run, x = replay_of(attend), torch.randn(2, 5, 16)
    expected = run(x)
    with sdpa_kernel(SDPBackend.MATH):
        assert_same(run(x), expected)
    assert replayed


def test_a_profiler_sees_each_op_of_a_layer_that_is_replayed(replayed):
    fast = family_pair("BERT", "cpu")[1]
    inputs = inputs_for(fast, 2, 9)
    results(fast, inputs), results(fast, inputs)
    count = len(replayed)
    with torch.profiler.profile() as profile:
        results(fast, inputs)
    names = [event.name for event in profile.events()]
    assert count == len(replayed) > 0
    assert names.count("transformer_kernels::feed_forward_forward") == 2


def test_a_layout_that_does_not_keep_coming_is_not_recorded(replayed, monkeypatch):
    monkeypatch.setattr(replay, "CALLS_BEFORE_RECORDING", 3)
    run = replay_of(normalised)
    for rows in [*range(1, 20)] * 3:
        run(torch.randn(rows, 8))
    assert not replayed
    run(torch.randn(1, 8)), run(torch.randn(1, 8))
    assert len(replayed) == 1
