"""`cuda_graphs="auto"`: it replays on a checked card, and nobody can tell but by the time."""

import copy
import gc
import itertools
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from torch import nn
from torch.nn.parallel import replicate
from transformers.models.llama import modeling_llama

import transformer_kernels as tk
from transformer_kernels.backends import capture, checked
from transformer_kernels.backends.torch_private import tree_leaves
from transformer_kernels.bench import families
from transformer_kernels.check import judge, scenarios
from transformer_kernels.engine.runtime.graphs import automatic, cache, calls
from transformer_kernels.engine.state import state_of

from ..support.models import assert_same, batch, pair, tiny
from ..swap.test_families import family_pair, tensors_of
from . import journal

SLOW = pytest.mark.slow
KERNELS = ("transformer_kernels::", "aten::_scaled_dot_product")
TOKENS = {"min_new_tokens": 8, "max_new_tokens": 8, "do_sample": False}


@pytest.fixture(autouse=True)
def _on_a_checked_card():
    """Memory must come back without the help of the garbage collector."""
    with torch.no_grad(), checked.assuming_checked(0), capture.without_collection():
        yield


def replays_in(work):
    with journal.recording() as entries:
        work()
    return len(entries.names("replay"))


def is_replayed(model, *args, **kwargs):
    for _ in range(3):  # transformers adds its hooks on a first call
        model(*args, **kwargs)
    return replays_in(lambda: model(*args, **kwargs)) == 1


def encoder(width=16):
    """The cheapest model that is all a library's code, and an input."""
    layer = nn.TransformerEncoderLayer(width, 2, 32, batch_first=True)
    stock = nn.TransformerEncoder(layer, 1).cuda().eval()
    return stock, tk.accelerate(copy.deepcopy(stock)), torch.randn(2, 5, width).cuda()


def why(model):
    return state_of(model).notes["CUDA graphs"].text


def allow(monkeypatch, nbytes):
    """Other tests' models must not count."""
    gc.collect()
    monkeypatch.setattr(
        cache, "MEMORY_SHARE", nbytes / torch.cuda.get_device_properties(0).total_memory
    )


def test_calls_of_changing_lengths_are_replayed_and_keep_their_bits():
    stock, fast = pair("BertForSequenceClassification", "cuda")
    first, other = batch("cuda", lengths=(13, 4)), batch("cuda", lengths=(9, 9))
    results = [fast(**first).logits for _ in range(4)]
    assert replays_in(lambda: results.append(fast(**other).logits)) == 1
    assert all(torch.equal(x, results[0]) for x in results[:4])
    assert_same(results[3:], [stock(**first).logits, stock(**other).logits], atol=1e-4)


@SLOW
@pytest.mark.parametrize("name", ["RoBERTa", "ModernBERT", "GPT-2", "Llama", "BART", "T5", "ViT"])
def test_each_kind_of_model_is_replayed_with_all_its_outputs(name):
    stock, fast = family_pair(name, "cuda")
    first, other = (families.inputs_for(stock, 3, 14, left) for left in (False, True))
    with torch.inference_mode():
        assert is_replayed(fast, **first, output_hidden_states=True), why(fast)
        held = [fast(**x, output_hidden_states=True) for x in (first, other, first)]
        for ours, inputs in zip(held, (first, other, first), strict=True):
            expected = stock(**inputs, output_hidden_states=True)
            assert type(ours) is type(expected) and ours.keys() == expected.keys()
            assert_same(tensors_of(ours), tensors_of(expected), atol=1e-4)


def test_an_unchecked_card_replays_nothing_and_explain_names_the_command():
    _, fast, x = encoder()
    assert not is_replayed(fast.to("cuda:1"), x.to("cuda:1"))
    assert "`transformer-kernels check`" in str(tk.explain(fast))
    assert state_of(fast).graphs is None


def test_a_cpu_model_is_left_alone_and_false_means_never():
    _, fast, x = encoder()
    assert not is_replayed(tk.accelerate(fast, cuda_graphs=False), x)
    assert not is_replayed(tk.accelerate(fast.cpu()), x.cpu())
    assert "CUDA graphs" not in str(tk.explain(fast))


def test_steps_of_generation_are_replayed_only_on_a_checked_card():
    stock, fast = pair("GPT2LMHeadModel", "cuda")
    prompt = batch("cuda", "left", (6, 3))
    expected = stock.generate(**prompt, **TOKENS)
    assert torch.equal(fast.generate(**prompt, **TOKENS), expected)
    assert replays_in(lambda: fast.generate(**prompt, **TOKENS)) == 7
    with torch.profiler.profile():
        assert not replays_in(lambda: fast.generate(**prompt, **TOKENS))
    fast, prompt = fast.to("cuda:1"), {k: x.to("cuda:1") for k, x in prompt.items()}
    assert not replays_in(lambda: fast.generate(**prompt, **TOKENS))


@pytest.mark.parametrize(
    ("name", "attention", "has_mask"),
    [
        ("BertForSequenceClassification", "sdpa", True),
        pytest.param("LlamaForCausalLM", "sdpa", True, marks=SLOW),
        pytest.param("LlamaForCausalLM", "sdpa", False, marks=SLOW),
        pytest.param("LlamaForCausalLM", "eager", True, marks=SLOW),
        pytest.param("BertModel", "unplanned", True, marks=SLOW),
    ],
)
def test_a_capture_meets_only_kernels_that_have_run(name, attention, has_mask, monkeypatch):
    """Or cuDNN would make its plan in the capture, and ours would miss their self-check."""
    model = tiny(name, "cuda", attention.replace("unplanned", "sdpa")).bfloat16()
    if attention == "unplanned":
        forward = type(model).forward
        monkeypatch.setattr(type(model), "forward", lambda *a, **k: forward(*a, **k))
    ids = torch.randint(5, 50, (1, 32)).cuda()
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids) if has_mask else None}
    rounds = []
    for _ in range(2):  # the second has no self-check among its ops
        tk.accelerate(model, cuda_graphs=True)
        with journal.recording() as entries:
            for _ in range(3):
                model(**inputs, use_cache=False)
        rounds.append([x for x in entries if x.kind == "op" and x.name.startswith(KERNELS)])
    # The bytes of an op's operands show whether it had a mask.
    first, second = ([(x.name, x.size) for x in ops if x.captured] for ops in rounds)
    before = [(x.name, x.size) for x in itertools.takewhile(lambda x: not x.captured, rounds[1])]
    assert first == second == before[-len(second) :]
    assert attention == "unplanned" or "transformer_kernels::attention_forward" in dict(first)


def test_torchs_encoder_gives_zeros_at_the_padding_just_where_stock_does():
    stock, fast, x = encoder()
    at_the_end = torch.arange(5).cuda() >= torch.tensor([[5], [3]]).cuda()
    assert is_replayed(fast, x, src_key_padding_mask=at_the_end & False)
    for padding in (at_the_end, at_the_end.flip(1)):
        expected = stock.cpu()(x.cpu(), src_key_padding_mask=padding.cpu())
        assert_same(fast(x, src_key_padding_mask=padding).cpu(), expected, atol=1e-4)


def test_calls_over_the_limit_of_tokens_run_normally():
    _, fast, _ = encoder()
    assert is_replayed(fast, torch.randn(128, 16, 16).cuda())
    assert not is_replayed(fast, torch.randn(129, 16, 16).cuda()) and "2,048" in why(fast)


def test_calls_that_would_gain_nothing_run_normally(monkeypatch):
    _, fast, x = encoder()
    padding = torch.arange(5).cuda() >= torch.tensor([[5], [1]]).cuda()
    monkeypatch.setattr(automatic, "SMALL_WORK", 0)
    assert not is_replayed(fast, x, None, padding) and "much padding" in why(fast)
    assert is_replayed(fast, x, None, padding & False)
    monkeypatch.setattr(automatic, "LARGE_WORK", 0)
    assert not is_replayed(fast, x) and "keep the GPU busy" in why(fast)


def _count_in_a_child(model, count):
    class Counting(nn.Identity):
        def forward(self, x):
            return count(x)

    model.norm = Counting().eval()


WATCHERS = {
    "a hook": lambda m, count: m.layers[0].linear1.register_forward_hook(lambda *a: count(a[2])),
    "a child": _count_in_a_child,
    "an activation": lambda m, count: vars(m.layers[0]).update(
        activation=count, activation_relu_or_gelu=0
    ),
}


@pytest.mark.parametrize("kind", WATCHERS)
def test_a_users_code_runs_once_in_every_call(kind):
    (_, fast, x), seen = encoder(), []
    assert is_replayed(fast, x)
    WATCHERS[kind](fast, lambda x: seen.append(1) or x)
    assert not is_replayed(fast, x) and len(seen) == 4


@SLOW
@pytest.mark.parametrize("is_early", [True, False])
def test_a_patch_of_a_librarys_function_runs_once_in_every_call(monkeypatch, is_early):
    """The head of this model is in no layer, so no plan has a guard on what it calls."""
    _, fast = pair("LlamaForCausalLM", "cuda")
    inputs, seen, output = batch("cuda"), [], modeling_llama.CausalLMOutputWithPast
    assert is_early or is_replayed(fast, **inputs)
    patch = lambda **fields: seen.append(1) or output(**fields)  # noqa: E731
    monkeypatch.setattr(modeling_llama, "CausalLMOutputWithPast", patch)
    assert not is_replayed(fast, **inputs) and len(seen) == 4
    assert "not from torch" in why(fast)


@SLOW
def test_a_model_inside_a_users_own_is_replayed_and_the_wrapper_still_runs():
    class Noisy(nn.Module):
        def __init__(self, body):
            super().__init__()
            self.body = body

        def forward(self, **inputs):
            return self.body(**inputs)[0] + random.random()

    model, inputs = tk.accelerate(Noisy(tiny("BertModel", "cuda")).eval()), batch("cuda")
    assert is_replayed(model, **inputs) and not torch.equal(model(**inputs), model(**inputs))


@SLOW
def test_a_model_that_draws_random_numbers_draws_what_stock_does():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.ViTMAEConfig(**sizes, num_hidden_layers=1, image_size=32, patch_size=8)
    stock, image = transformers.ViTMAEModel(config).cuda().eval(), torch.rand(1, 3, 32, 32).cuda()
    fast, draws = tk.accelerate(copy.deepcopy(stock)), []
    for model in (stock, fast):
        torch.manual_seed(0)
        draws.append(torch.cat([model(image).ids_restore for _ in range(5)]))
    assert torch.equal(*draws) and "random numbers" in why(fast)


def test_a_forward_that_writes_to_a_buffer_does_so_once_in_every_call():
    observer = torch.ao.quantization.MovingAverageMinMaxObserver()
    stock = nn.Sequential(nn.Linear(8, 8), observer).cuda().eval()
    fast = tk.accelerate(copy.deepcopy(stock))
    for x in torch.randn(4, 3, 8).cuda():
        stock(x), fast(x)
    assert_same(fast.state_dict(), stock.state_dict())


def test_a_result_that_is_a_view_of_an_argument_stays_one():
    with pytest.warns(UserWarning, match="nothing to swap"):
        fast = tk.accelerate(nn.Sequential(nn.Flatten(0), nn.PReLU().cuda())[:1].eval())
    fast.weight, x = nn.Parameter(torch.ones(1).cuda()), torch.ones(2, 3).cuda()
    assert not is_replayed(fast, x) and fast(x).data_ptr() == x.data_ptr()
    assert "share memory" in why(fast)


def test_modes_and_profilers_see_every_op():
    _, fast, x = encoder()
    assert is_replayed(fast, x)
    with torch.overrides.BaseTorchFunctionMode():
        assert not replays_in(lambda: fast(x))
    with torch.profiler.profile() as trace:
        assert not replays_in(lambda: fast(x))
    assert any("mm" in event.name for event in trace.events())
    assert replays_in(lambda: fast(x)) == 1


def test_a_users_own_capture_holds_the_models_kernels_and_no_replay():
    stock, fast, x = encoder()
    assert is_replayed(fast, x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = fast(x)
    fast.train().eval()  # which frees our graphs
    x.normal_()
    graph.replay()
    assert_same(out.cpu(), stock.cpu()(x.cpu()), atol=1e-4)


@SLOW
def test_a_compiled_model_and_a_replica_get_no_graphs():
    _, fast, x = encoder()
    assert not is_replayed(torch.compile(fast, backend="eager"), x)
    assert not is_replayed(replicate(fast, [0, 1])[0], x)


def test_nothing_is_captured_beside_a_thread_that_might_use_the_card():
    _, fast, x = encoder()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        assert not is_replayed(fast, x) and "another thread" in why(fast)
    bystander = threading.Thread(target=(done := threading.Event()).wait)
    bystander.start()
    try:
        assert is_replayed(fast, x)
    finally:
        done.set()
    with ThreadPoolExecutor(1) as pool:
        assert replays_in(lambda: pool.submit(torch.no_grad()(fast), x).result()) == 1


def test_edits_of_the_model_are_followed():
    stock, fast, x = encoder()
    edits = [
        lambda m: m.layers[0].linear1.weight.mul_(2),
        lambda m: setattr(m.layers[0].norm1, "eps", 1.0),
        lambda m: setattr(m.layers[0].linear2.bias, "data", m.layers[0].linear2.bias.flip(0)),
        lambda m: m.cpu().cuda(),
    ]
    for edit in edits:
        assert is_replayed(fast, x)
        edit(stock), edit(fast)
        assert_same(fast(x).cpu(), copy.deepcopy(stock).cpu()(x.cpu()), atol=1e-4)


@SLOW
def test_an_adapter_that_trains_keeps_its_bits_with_and_without_gradients():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["query"])
    model = tk.accelerate(peft.get_peft_model(tiny("BertModel", "cuda"), config).eval())
    inputs = batch("cuda")
    with model.disable_adapter():
        assert not is_replayed(model, **inputs)
        expected = model(**inputs)[0]
    with torch.enable_grad():
        assert torch.equal(model(**inputs)[0], expected)
    config.inference_mode = True
    assert is_replayed(tk.accelerate(model), **inputs)


def test_shapes_that_seldom_repeat_cause_few_captures(monkeypatch):
    monkeypatch.setattr(automatic, "_MOST_CREDIT", 3 * automatic._PRICE)
    _, fast, _ = encoder()
    inputs = [torch.randn(1, length, 16).cuda() for length in range(2, 12)]
    assert not replays_in(lambda: [fast(x) for x in inputs])
    # A capture's first replay is the only one that these would have.
    assert replays_in(lambda: [fast(x) for x in inputs]) == 2
    assert "few of the model's calls repeat" in why(fast)


def test_a_capture_that_fails_is_tried_once(monkeypatch):
    _, fast, x = encoder()
    attempts = []
    monkeypatch.setattr(calls, "captured", lambda *_: attempts.append(1) or 1 / 0)
    assert not is_replayed(fast, x) and not is_replayed(fast, x[:1])
    assert len(attempts) == 1 and "its capture failed" in why(fast)


def test_a_replay_whose_bits_differ_is_not_used(monkeypatch):
    _, fast, x = encoder()
    replay = calls.CapturedCall.replay
    monkeypatch.setattr(calls.CapturedCall, "replay", lambda *a: replay(*a) * (1 + 1e-6))
    assert not is_replayed(fast, x) and "another result" in why(fast)


def test_all_models_together_keep_to_their_share_of_the_memory(monkeypatch):
    models, x = [encoder()[1] for _ in range(4)], torch.randn(4, 16, 16).cuda()
    before = torch.cuda.memory_reserved()
    assert is_replayed(models[0], x)
    allowed = 2.5 * (torch.cuda.memory_reserved() - before)
    allow(monkeypatch, allowed)
    before = torch.cuda.memory_reserved() - allowed / 2.5
    assert [is_replayed(model, x) for model in models] == [True, True, False, False]
    assert "of the card's memory" in why(models[2])
    assert torch.cuda.memory_reserved() - before <= allowed
    assert is_replayed(models[2], x[:1, :4])


def test_a_cache_that_is_too_large_to_keep_is_replayed_and_then_freed(monkeypatch):
    _, fast = pair("GPT2LMHeadModel", "cuda")
    prompt = batch("cuda", "left", (6, 3))
    allow(monkeypatch, 1000)
    peaks = []
    for option in (False, False, "auto"):  # the first call also checks the kernels
        tk.accelerate(fast, cuda_graphs=option)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_reserved()
        replays = replays_in(lambda: fast.generate(**prompt, **TOKENS))
        peaks.append(torch.cuda.max_memory_allocated() - before)
    assert replays > 4 and peaks[2] < 1.5 * peaks[1]  # its cache was not rounded up
    assert torch.cuda.memory_reserved() - before <= 1000


@pytest.mark.parametrize("start", ["train", pytest.param("gradients", marks=SLOW)])
def test_training_frees_the_graphs(start, monkeypatch):
    _, fast = pair("GPT2LMHeadModel", "cuda")
    prompt, emptied = batch("cuda", "left", (6, 3)), []
    gc.collect()
    before = torch.cuda.memory_reserved()
    fast.generate(**prompt, **TOKENS)
    assert is_replayed(fast, **prompt) and torch.cuda.memory_reserved() > before + 10_000
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: emptied.append(1))
    with torch.enable_grad():
        fast.train() if start == "train" else fast(**prompt)
    assert torch.cuda.memory_reserved() <= before + 1000 and emptied and not capture.abandoned
    assert is_replayed(fast.eval(), **prompt)


@SLOW
def test_a_returned_cache_is_the_callers_own_and_a_given_one_gets_no_graph():
    stock, fast = pair("GPT2LMHeadModel", "cuda")
    first, second = (batch("cuda", "none")["input_ids"] for _ in range(2))
    assert is_replayed(fast, first)
    kept = fast(first).past_key_values
    fast(second)
    expected = stock(second[:, :1], stock(first).past_key_values)
    assert_same(tree_leaves(fast(second[:, :1], kept))[0], expected.logits, atol=1e-4)
    assert not is_replayed(fast, first[:, :1], transformers.StaticCache(fast.config, 9))


@SLOW
@pytest.mark.parametrize("scenario", scenarios.for_device("cuda"), ids=lambda x: x.name)
def test_each_scenario_of_the_check_passes(scenario, monkeypatch):
    monkeypatch.setattr(scenarios, "_REPLAYS", 1)
    with torch.enable_grad():
        assert judge.grade_of(scenario, torch.device("cuda", 0)).fault is None


@SLOW
@pytest.mark.parametrize("name", ["graphs, nn.Tr", "graphs, GPT-2", "graphs, a fail", "dependent"])
def test_the_check_fails_on_a_card_whose_replays_do_nothing(name, monkeypatch):
    scenario = next(x for x in scenarios.for_device("cuda") if x.name.startswith(name))
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: None)
    assert judge.grade_of(scenario, torch.device("cuda", 0)).fault
