"""Whole calls as CUDA graphs: real ones on a GPU, and else those of the simulated card."""

import copy
import gc
import itertools
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from torch import nn
from transformers.models.llama import modeling_llama

import transformer_kernels as tk
from transformer_kernels.bench.families import inputs_for
from transformer_kernels.engine.runtime.graphs.calls import MAX_GRAPHS
from transformer_kernels.engine.state import state_of

from ..support.models import assert_same, batch, pair, tiny
from .test_families import family_pair, tensors_of
from .test_generation import prompts_for
from .test_other_architectures import small as architecture

ON = {"cuda_graphs": True}
pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def graphs_of(model):
    return len(held.kept) if (held := state_of(model).graphs) else 0


def captured(model, *args, **kwargs):
    """transformers adds its hooks on a first call, so it may take a third."""
    for _ in range(3):
        model(*args, **kwargs)
    assert graphs_of(model), state_of(model).notes
    return model


class Counting(nn.Module):
    runs = 0  # of Python, which a replay skips

    def __init__(self, body=lambda self, x: self.norm(x)):
        super().__init__()
        self.norm, self.body, self.factor = nn.LayerNorm(8), body, 1.0

    def forward(self, x, *others, **options):
        Counting.runs += 1
        return self.body(self, x, *others, **options)


def small(device, *body):
    return tk.accelerate(Counting(*body).to(device).eval(), **ON), torch.randn(3, 8, device=device)


def test_a_repeated_call_is_replayed_on_its_own_input(device):
    model, x = small(device)
    captured(model, x)
    before, other = Counting.runs, torch.randn_like(x)
    assert_same(model(other), nn.functional.layer_norm(other, (8,)))
    assert Counting.runs == before
    assert "CUDA graphs\n" in f"{tk.explain(model)}\n"


@pytest.mark.parametrize("name", ["BERT", "GPT-2", "Llama", "BART", "T5", "ViT"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_outputs_match_and_are_never_overwritten(device, name, mode):
    stock, fast = family_pair(name, device, options=ON)
    calls = [inputs_for(stock, 3, 14, left) | {"output_hidden_states": True} for left in (0, 0, 1)]
    for inputs in calls:
        del inputs["labels"]
    with mode():
        captured(fast, **calls[0])
        held = [fast(**inputs) for inputs in calls]
        assert graphs_of(fast) == 1
        for ours, inputs in zip(held, calls, strict=True):
            expected = stock(**inputs)
            assert type(ours) is type(expected)
            assert_same(tensors_of(ours), tensors_of(expected), atol=1e-4)


def test_inputs_that_were_made_in_inference_mode(device):
    with torch.inference_mode():
        x = torch.randn(3, 8, device=device)
    model, _ = small(device)
    with torch.inference_mode():
        captured(model, x)


def test_a_graph_whose_replay_differs_is_not_used(device):
    """Python's own state is invisible to a capture."""
    count = itertools.count(1)
    model, x = small(device, lambda self, x: x * next(count))
    results = [model(x) for _ in range(5)]
    assert graphs_of(model) == 0 and "its replay gave another result" in str(tk.explain(model))
    assert_same(results[-1], results[-2] + x)


@pytest.mark.parametrize("name", ["BertModel", "RobertaForMaskedLM", "BertForQuestionAnswering"])
def test_an_encoders_short_calls_share_the_graphs_of_a_few_sizes(device, name):
    stock, fast = pair(name, device, options=ON)
    for length in (3, 9, 14, 15, 1, 17, 31, 20, 16, 24):
        inputs = batch(device, lengths=(length, 1 + length // 2))
        inputs = inputs if length != 15 else {"input_ids": inputs["input_ids"]}
        ours = fast(**inputs)
        assert_same(ours, stock(**inputs), atol=1e-4)
        assert all(x.is_contiguous() for x in ours.values())
    assert graphs_of(fast) == 2 and state_of(fast).notes["CUDA graphs"].is_swapped


class MeanPooled(transformers.BertModel):
    def forward(self, input_ids, attention_mask):
        hidden = super().forward(input_ids, attention_mask)[0]
        return (hidden * attention_mask[..., None]).mean(1)


@pytest.mark.parametrize("kind", ["finite mask", "mean", "last position"])
def test_an_encoder_that_could_tell_is_not_padded(device, kind):
    if kind == "last position":
        stock = tiny("GPT2ForSequenceClassification", device, use_cache=False)
        stock.config.pad_token_id = None
    else:
        stock = tiny("BertModel", device, "eager" if kind == "finite mask" else "sdpa")
        stock.__class__ = MeanPooled if kind == "mean" else type(stock)
    fast = tk.accelerate(copy.deepcopy(stock), **ON)
    inputs = batch(device, lengths=(15,) if kind == "last position" else (15, 0))
    for _ in range(4):
        assert_same(fast(**inputs), stock(**inputs), atol=1e-4)


@pytest.mark.parametrize(("kind", "has_mask"), [("xlm", False), ("deberta-v2", True)])
def test_an_encoder_with_masks_of_its_own_gives_the_same_results(device, kind, has_mask):
    """XLM finds the padding among the tokens, and DeBERTa's padded queries see every key."""
    stock = architecture(kind).to(device)
    fast, inputs = tk.accelerate(copy.deepcopy(stock), **ON), batch(device, lengths=(11, 4))
    inputs = inputs if has_mask else {"input_ids": inputs["input_ids"]}
    for _ in range(4):
        assert_same(fast(**inputs)[0], stock(**inputs)[0], atol=1e-4)


def test_patching_a_function_that_a_layer_calls_drops_the_graphs(device, monkeypatch):
    stock, fast = family_pair("Llama", device, options=ON)
    inputs = batch(device) | {"use_cache": False}
    before = captured(fast, **inputs)(**inputs).logits
    monkeypatch.setattr(modeling_llama, "rotate_half", lambda x: x.flip(-1))
    assert_same(fast(**inputs).logits, stock(**inputs).logits, atol=1e-4)
    assert not torch.allclose(fast(**inputs).logits, before, atol=1e-2)


def test_a_cache_that_comes_back_is_the_users_own(device):
    stock, fast = pair("GPT2LMHeadModel", device, options=ON)
    first, second = (batch(device, "none")["input_ids"] for _ in range(2))
    cache = captured(fast, first)(first).past_key_values
    fast(second)
    expected = stock(second[:, :1], stock(first).past_key_values).logits
    assert_same(fast(second[:, :1], cache).logits, expected)
    assert "its cache grows" in str(tk.explain(fast))


@pytest.mark.parametrize("name", ["GPT-2", "Llama", "BART", "T5", "Whisper"])
@pytest.mark.parametrize("beams", [1, 3])
def test_generation_with_a_static_cache(device, name, beams):
    stock, fast = family_pair(name, device, options=ON)
    options = {"min_new_tokens": 8, "max_new_tokens": 8, "do_sample": False, "num_beams": beams}
    for _ in range(2):
        inputs = prompts_for(stock)
        ours = fast.generate(**inputs, **options, cache_implementation="static")
        assert torch.equal(ours, stock.generate(**inputs, **options))
    # Beams move their cache at every step. BART's code reads its length in transformers 5.17.
    assert graphs_of(fast) or beams > 1 or name == "BART", state_of(fast).notes


def test_a_graph_keeps_no_cache_alive(device):
    _, fast = pair("GPT2LMHeadModel", device, options=ON)
    cache, token = transformers.StaticCache(fast.config, 9), torch.tensor([[5]], device=device)
    for _ in range(4):
        assert fast(token, cache).past_key_values is cache
    assert graphs_of(fast) == 1 and cache.get_seq_length() == 4
    parts = [weakref.ref(cache), weakref.ref(cache.layers[0]), weakref.ref(cache.layers[0].keys)]
    del cache
    gc.collect()
    assert [part() for part in parts] == [None] * len(parts)


def test_the_graphs_are_bounded_and_single_shapes_push_none_out(device):
    model, _ = small(device)
    rows = lambda count: torch.randn(count, 8, device=device)  # noqa: E731
    for count in range(1, MAX_GRAPHS + 4):
        captured(model, rows(count))
    for count in range(100, 150):
        model(rows(count))
    before = Counting.runs
    model(rows(MAX_GRAPHS + 3))
    assert (graphs_of(model), Counting.runs) == (MAX_GRAPHS, before)


CHANGES = {
    "a new parameter": lambda m: setattr(m.norm, "bias", nn.Parameter(m.norm.bias + 1)),
    "new data": lambda m: setattr(m.norm.bias, "data", m.norm.bias + 1),
    "a new child": lambda m: setattr(m, "norm", nn.Identity().eval()),
    "a setting": lambda m: setattr(m, "factor", 2.0),
    "a child's setting": lambda m: setattr(m.norm, "eps", 1.0),
    "a hook": lambda m: m.norm.register_forward_hook(lambda *args: -args[2]),
}


@pytest.mark.parametrize("change", CHANGES)
def test_changing_the_model_drops_the_graphs(device, change):
    model, x = small(device, lambda self, x: self.norm(x) * self.factor)
    before = captured(model, x)(x)
    CHANGES[change](model)
    after = model(x)
    assert graphs_of(model) == 0 and not torch.allclose(after, before)
    assert_same([model(x), model(x)], [after, after])


def test_new_values_in_the_same_weights_keep_the_graphs(device):
    model, x = small(device)
    before = captured(model, x)(x)
    model.load_state_dict({name: value + 1 for name, value in model.state_dict().items()})
    assert_same(model(x), 2 * before + 1)
    assert graphs_of(model) == 1


@pytest.mark.parametrize("leave", [nn.Module.half, nn.Module.cpu, tk.restore, tk.accelerate])
def test_moving_or_restoring_drops_the_graphs_at_once(device, leave):
    model, x = small(device)
    assert graphs_of(leave(captured(model, x))) == 0


def test_copies_take_no_graphs_along_and_graphs_die_with_their_model(device):
    inputs = batch(device)
    model = captured(tk.accelerate(tiny("BertModel", device), **ON), **inputs)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert graphs_of(other) == 0
        assert_same(captured(other, **inputs)(**inputs)[0], model(**inputs)[0])
    graphs = weakref.ref(state_of(model).graphs)
    del model
    gc.collect()
    assert graphs() is None


def test_plain_arguments_and_autocast_have_graphs_of_their_own(device):
    model, x = small(device, lambda self, x, y, power=1: (self.norm(x) @ y.T) ** power)
    y = torch.randn_like(x)
    for narrow in (False, True):
        with torch.autocast(device, torch.bfloat16, enabled=narrow):
            for args, options in (((x, x), {}), ((x, y), {}), ((x, y), {"power": 2})):
                expected = model.body(model, *args, **options)
                assert_same(captured(model, *args, **options)(*args, **options), expected)
    assert graphs_of(model) == 6


def _count(self, x):
    self.factor += 1
    return x * self.factor


@pytest.mark.parametrize(
    ("body", "extra", "reason"),
    [
        (lambda self, x: x * x.sum().item(), [], "its capture failed"),
        (lambda self, x: x.nonzero(), [], "its capture failed"),
        (lambda self, x: x.add_(1) * 2, [], "writes to an argument"),
        (lambda self, x, _: x * 2, [range(2)], "an argument is a range"),
        (_count, [], "changes the model"),
    ],
)
def test_what_cannot_be_captured_runs_normally(device, body, extra, reason):
    (model, x), stock = small(device, body), Counting(body).to(device)
    same = x.clone()
    for _ in range(4):
        assert_same(model(x, *extra), stock(same, *extra))
    assert graphs_of(model) == 0 and reason in str(tk.explain(model))
    # Nothing is left set for capturing.
    assert torch.rand(4, device=device).sum() > 0
    captured(*small(device))


def test_training_and_gradients_run_normally(device):
    model, x = small(device)
    captured(model, x)
    with torch.enable_grad():
        assert model(x).requires_grad
        assert "gradients are on" in str(tk.explain(model))
        model.train()(x).sum().backward()
    assert model.norm.bias.grad.any() and "training mode" in str(tk.explain(model))


def test_explain_says_when_there_is_no_gpu():
    model, x = small("cpu")
    assert_same([model(x) for _ in range(3)], [model.norm(x)] * 3)
    assert "not all on one NVIDIA GPU" in str(tk.explain(model))


def test_a_model_with_a_sparse_buffer_runs_normally(device):
    model, x = small(device)
    model.register_buffer("edges", torch.eye(3).to_sparse())
    assert_same([model(x) for _ in range(3)], [model.norm(x)] * 3)
    assert "sparse" in str(tk.explain(model))


def test_switching_an_adapter_off_is_noticed(device):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["query"], init_lora_weights=False)
    model = tk.accelerate(peft.get_peft_model(tiny("BertModel", device), config).eval(), **ON)
    inputs = batch(device)
    adapted = [model(**inputs)[0] for _ in range(3)][-1]
    assert graphs_of(model.get_base_model())
    with model.disable_adapter():
        assert not torch.allclose(model(**inputs)[0], adapted, atol=1e-3)


def test_threads_share_the_graphs(device):
    model, x = small(device)
    captured(model, x)

    @torch.no_grad()
    def run(x):
        with torch.cuda.stream(torch.cuda.Stream()):
            return [model(x) for _ in range(20)][-1].cpu()

    inputs = list(torch.randn(8, 3, 8).to(device))
    with ThreadPoolExecutor(8) as pool:
        assert_same(list(pool.map(run, inputs)), [model.norm(x).cpu() for x in inputs])


def test_dropout_draws_anew_in_each_replay_of_a_users_own_graph():
    x = torch.ones(64, 64, device="cuda", requires_grad=True)

    @torch.enable_grad()
    def step():
        total = tk.functional.add_norm(x, x.detach() * 0, None, dropout_p=0.3, return_sum=True)[1]
        return total.detach(), *torch.autograd.grad(total.sum(), x)

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        total, grad = step()
    masks = []
    for _ in range(2):
        graph.replay()
        assert torch.equal(total, grad)
        masks.append(total.clone())
    assert not torch.equal(*masks)


@pytest.mark.parametrize("masked", [False, True])
def test_decode_attention_never_waits_for_the_gpu(masked):
    query, cache = torch.randn(2, 4, 1, 64).cuda(), torch.randn(2, 2, 3000, 64).cuda()
    used = torch.ones(2, 3000, dtype=torch.bool, device="cuda") if masked else None
    torch.cuda.set_sync_debug_mode("error")
    try:
        with tk.backend("native"):
            out = tk.functional.attention(query, cache, cache, key_mask=used, enable_gqa=True)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same(out, tk.reference.attention(query, cache, cache, enable_gqa=True))
