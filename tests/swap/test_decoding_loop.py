"""Greedy search and sampling take our loop, and nothing that a caller sees differs from stock."""

import contextlib
import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import transformers as hf

import transformer_kernels as tk
from transformer_kernels.engine.runtime import tapes
from transformer_kernels.engine.state import state_of
from transformer_kernels.huggingface.decoding import runner
from transformer_kernels.huggingface.decoding.cache import parts_of
from transformer_kernels.huggingface.decoding.stepper import Stepper

from ..support import heap, host_work
from ..support.backends import BACKENDS
from ..support.models import Kernels, assert_same, plans_run
from ..support.routes import leave_to_torch
from .test_families import family_pair
from .test_generation import prompts_for
from .test_other_architectures import small

SLOW = pytest.mark.slow
FAMILIES = ["GPT-2", "Llama", "Qwen3", "Gemma 3", "T5", "BART", "Whisper"]
FAMILIES += [
    pytest.param(name, marks=SLOW)
    for name in ("GPT-NeoX", "OPT", "Mistral", "Qwen2", "Gemma 2", "Phi-3", "Marian")
]
TWELVE = {"min_new_tokens": 12, "max_new_tokens": 12}
SAMPLING = {"do_sample": True, "top_k": 20, "temperature": 1.5, "repetition_penalty": 1.2}
EVERYTHING = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
GRAPHS = {"cuda_graphs": True}


def generated(model, inputs, **options):
    torch.manual_seed(1)
    return model.generate(**inputs, **options)


def refusal(model):
    text, is_swapped = state_of(model).notes["decoding loop"]
    return None if is_swapped else text


def check_tokens(stock, fast, inputs, reason=None, **options):
    ours = generated(fast, inputs, **options)
    draw = torch.rand(1, device=fast.device)
    assert torch.equal(ours, generated(stock, inputs, **options))
    assert torch.equal(draw, torch.rand(1, device=fast.device)), "other random numbers were drawn"
    assert refusal(fast) is None if reason is None else reason in refusal(fast), refusal(fast)
    return ours


def cache_of(outputs):
    return next(x for x in outputs.values() if isinstance(x, hf.Cache))


def assert_same_cache(ours, stock):
    assert type(ours) is type(stock) and ours.get_seq_length() == stock.get_seq_length()
    for part, other in zip(parts_of(ours), parts_of(stock), strict=True):
        for layer, expected in zip(part.layers, other.layers, strict=True):
            assert type(layer) is type(expected) and vars(layer).keys() == vars(expected).keys()
            assert_same([layer.keys, layer.values], [expected.keys, expected.values], atol=1e-4)


def spying_on(owner, name):
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("options", [{}, SAMPLING], ids=["greedy", "sampling"])
@pytest.mark.parametrize("batch", [1, 3])
def test_the_same_tokens(device, name, options, batch):
    stock, fast = family_pair(name, device)
    check_tokens(stock, fast, prompts_for(stock, batch), **TWELVE, **options)
    assert "decoding loop" in str(tk.explain(fast)).partition("Left alone")[0]


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("attention", [None, pytest.param("eager", marks=SLOW)])
def test_the_same_logits_and_cache_while_the_cache_grows(device, monkeypatch, name, attention):
    monkeypatch.setattr(runner, "_LEAST_ROOM", 2)
    stock, fast = family_pair(name, device, attention)
    inputs = prompts_for(stock, length=5)
    ours, expected = (generated(x, inputs, **TWELVE, **EVERYTHING) for x in (fast, stock))
    assert refusal(fast) is None
    assert type(ours) is type(expected) and ours.keys() == expected.keys()
    for field in ("sequences", "scores", "logits"):
        assert_same(ours[field], expected[field], atol=1e-4)
    assert_same_cache(cache_of(ours), cache_of(expected))


@pytest.mark.parametrize("name", ["GPT-2", "Llama", "Qwen3"])
def test_a_layer_is_five_kernels(device, name):
    _, fast = family_pair(name, device)
    inputs, counts = prompts_for(fast), []
    with tk.backend("native"):
        generated(fast, inputs, **TWELVE)  # the first call of a kind is checked
    for new_tokens in (1, 2):
        with tk.backend("native"), Kernels() as kernels:
            generated(fast, inputs, min_new_tokens=new_tokens, max_new_tokens=new_tokens)
        counts.append(kernels.calls)
    head = device == "cpu"
    assert counts[1] - counts[0] == {"decode_linear": 2 * 4 + head, "decode_attention": 2}


@pytest.mark.parametrize(
    "name",
    ["Qwen3", *(pytest.param(x, marks=SLOW) for x in ("GPT-2", "GPT-NeoX", "Gemma 2", "T5"))],
)
def test_the_gpus_kernels_give_the_same_logits_in_the_interpreter(name):
    stock, fast = family_pair(name, "cpu")
    inputs, options = prompts_for(stock, 2, 4), {"max_new_tokens": 4, **EVERYTHING}
    untaped = mock.patch.object(Stepper, "_has_tapes", False)
    with BACKENDS["triton_interpreter"].active(), untaped:
        ours = generated(fast, inputs, **options)
    assert refusal(fast) is None
    assert_same(ours.logits, generated(stock, inputs, **options).logits, atol=1e-4)


@pytest.mark.parametrize("name", ["GPT-2", "Llama"])
@pytest.mark.parametrize("batch", [6, 20])
def test_where_products_are_left_to_torch(monkeypatch, name, batch):
    """As a large batch's are on a GPU, and on processors other than AMD's."""
    leave_to_torch(monkeypatch, torch.float32)
    stock, fast = family_pair(name, "cpu")
    options = {"eos_token_id": [2, 5, 8], "max_new_tokens": 12, **SAMPLING}
    with Kernels() as kernels:
        check_tokens(stock, fast, prompts_for(stock, batch), **options)
    assert kernels.calls["decode_attention"] and not kernels.calls["decode_linear"]


@pytest.mark.parametrize("name", ["GPT-2", "Llama", "Gemma 3", "BART", "T5"])
def test_on_a_cpu_a_step_runs_no_python_for_a_layer(name):
    def frames_for_ten_steps(layers):
        _, fast = family_pair(name, "cpu", layers=layers)
        inputs, options = prompts_for(fast), {"eos_token_id": None}
        runs = [
            lambda n=n: generated(fast, inputs, max_new_tokens=n, **options) for n in (5, 5, 15)
        ]
        _, few, many = map(host_work.frames, runs)
        return many - few

    assert frames_for_ten_steps(4) == frames_for_ten_steps(2) < 10 * 60


@pytest.mark.parametrize("name", ["Llama", "Gemma 3", "BART"])
@pytest.mark.parametrize("narrow", [torch.bfloat16, pytest.param(torch.float16, marks=SLOW)])
def test_sixteen_bits_are_as_accurate_as_stock(device, name, narrow):
    stock, fast = family_pair(name, device)
    inputs = prompts_for(stock)
    forced = {"sequence_bias": [[[7], 1e4]], **TWELVE, **EVERYTHING}
    exact = torch.stack(
        generated(copy.deepcopy(stock).to(narrow).double(), inputs, **forced).logits
    )
    ours, theirs = (
        (torch.stack(generated(x.to(narrow), inputs, **forced).logits) - exact).norm()
        for x in (fast, stock)
    )
    assert ours <= 2 * theirs and (refusal(fast) is None or narrow == torch.float16)


@pytest.mark.parametrize("name", ["GPT-2", "Gemma 3", "T5", pytest.param("Whisper", marks=SLOW)])
@pytest.mark.parametrize("room", [256, 3])
def test_finished_sequences_are_left_out(monkeypatch, name, room):
    monkeypatch.setattr(runner, "_LEAST_ROOM", room)
    stock, fast = family_pair(name, "cpu")
    options = {"eos_token_id": [2, 5, 8, 11, 14], "max_new_tokens": 25, **SAMPLING}
    with mock.patch.object(tapes, "_replay", side_effect=tapes._replay) as replay:
        check_tokens(stock, fast, prompts_for(stock, 20, 4), **options)
    live = [call.args[2] for call in replay.call_args_list]
    assert live == sorted(live, reverse=True) and live[-1] < 10


@pytest.mark.parametrize("name", ["Llama", "Gemma 3"])
def test_a_returned_cache_can_be_continued(device, name):
    stock, fast = family_pair(name, device)
    inputs, turns = prompts_for(stock), []
    for model in (fast, stock):
        first = generated(model, inputs, **TWELVE, return_dict_in_generate=True)
        cache, more = cache_of(first), inputs["attention_mask"]
        for layer in cache.layers if model is fast else ():  # it holds no spare memory
            assert layer.keys.untyped_storage().nbytes() == layer.keys.nbytes
        ids = torch.cat([first.sequences, inputs["input_ids"]], 1)
        mask = torch.cat([more, more.new_ones(3, 12), more], 1)  # with padding in the middle
        given = {"input_ids": ids, "attention_mask": mask, "past_key_values": cache}
        turns.append((generated(model, given, **TWELVE), cache))
    assert refusal(fast) is None and torch.equal(turns[0][0], turns[1][0])
    assert_same_cache(turns[0][1], turns[1][1])


class Collector(hf.generation.BaseStreamer):
    def __init__(self, on_third=lambda: None):
        self.seen, self._on_third = [], on_third

    def put(self, value):
        self.seen.append(value.tolist())
        if len(self.seen) == 4:
            self._on_third()

    def end(self):
        self.seen.append("end")


def test_a_users_processor_criterion_and_streamer_see_what_they_would(device):
    stock, fast = family_pair("Llama", device)
    inputs, records = prompts_for(stock), []
    for model in (fast, stock):
        seen, streamer = [], Collector()

        def process(ids, scores, seen=seen):
            seen.append(scores.clone())
            return scores.roll(1, 0)

        def stop(ids, scores):
            return ids.shape[1] >= torch.tensor([10, 14, 12], device=device)

        parts = {"logits_processor": [process], "stopping_criteria": [stop], "streamer": streamer}
        records.append((generated(model, inputs, **TWELVE, **parts), seen, streamer.seen))
    assert refusal(fast) is None and records[0][2] == records[1][2]
    assert_same(records[0][:2], records[1][:2], atol=1e-4)


def test_a_users_callback_sees_the_users_cache_grow(device):
    _, fast = family_pair("Llama", device)
    cache, lengths = hf.DynamicCache(), []
    streamer = Collector(lambda: lengths.append(cache.get_seq_length()))
    generated(fast, prompts_for(fast), past_key_values=cache, streamer=streamer, **TWELVE)
    assert lengths == [8 + 2] and "could have read the cache" in refusal(fast)


CHANGES = {
    "a hook": lambda m: m.model.layers[1].register_forward_hook(lambda *args: -args[2]),
    "new data": lambda m: setattr(m.lm_head.weight, "data", m.lm_head.weight.flip(0)),
    "a setting": lambda m: setattr(m.model.layers[0].self_attn, "scaling", 9.0),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_the_model_in_the_middle_is_followed(device, change):
    stock, fast = family_pair("Llama", device)
    inputs, options = prompts_for(stock, 8), {"eos_token_id": [2, 5, 8], "max_new_tokens": 12}
    ours, expected = (
        generated(
            x, inputs, streamer=Collector(lambda x=x: CHANGES[change](x)), **options, **SAMPLING
        )
        for x in (fast, stock)
    )
    assert torch.equal(ours, expected) and "was changed" in refusal(fast)


@pytest.mark.parametrize(
    ("owner", "method"), [(hf.MaxLengthCriteria, "__call__"), (Stepper, "advance")]
)
def test_an_interrupt_leaves_the_model_and_the_users_cache_usable(device, owner, method):
    """Between two steps, and when a step has written its keys but has not been counted."""
    stock, fast = family_pair("Gemma 3", device)
    inputs, cache = prompts_for(stock), hf.DynamicCache(config=stock.config)
    real, count = getattr(owner, method), mock.Mock(side_effect=[None, None, KeyboardInterrupt])
    with (
        mock.patch.object(owner, method, lambda *args: count() or real(*args)),
        pytest.raises(KeyboardInterrupt),
    ):
        generated(fast, inputs, past_key_values=cache, **TWELVE)
    assert refusal(fast) is None
    three = {"min_new_tokens": 3, "max_new_tokens": 3, "return_dict_in_generate": True}
    assert_same_cache(cache, cache_of(generated(stock, inputs, **three)))
    check_tokens(stock, fast, inputs, **TWELVE)


def test_a_position_past_the_table_raises_as_stock_does():
    stock, fast = family_pair("GPT-2", "cpu", max_position_embeddings=12)
    for model in (stock, fast):
        with pytest.raises(IndexError):
            generated(model, prompts_for(stock), **TWELVE)
    check_tokens(stock, fast, prompts_for(stock), max_new_tokens=5)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"num_beams": 2}, "neither greedy search nor sampling"),
        ({"prompt_lookup_num_tokens": 2}, "neither greedy search nor sampling"),
        ({"output_hidden_states": True}, "output_hidden_states was asked for"),
        ({"use_cache": False}, "no cache"),
        ({"cache_implementation": "static", "disable_compile": True}, "StaticCache"),
    ],
    ids=lambda x: next(iter(x)) if isinstance(x, dict) else "",
)
def test_other_calls_take_transformers_loop_on_planned_layers(device, options, reason):
    stock, fast = family_pair("Llama", device)
    with plans_run() as ran:
        check_tokens(stock, fast, prompts_for(stock, 1), reason, **TWELVE, **options)
    assert len(ran) > 4 and reason in str(tk.explain(fast)).partition("Left alone")[2]


class Own(torch.nn.Embedding):
    def forward(self, ids):
        return super().forward(ids)


def test_hooks_and_a_users_modules_run_for_each_token(device):
    stock, fast = family_pair("Llama", device)
    inputs, hook = prompts_for(stock), mock.Mock(return_value=None)
    with fast.model.layers[0].register_forward_hook(hook):
        check_tokens(stock, fast, inputs, "model.layers.0 has hooks", **TWELVE)
    assert hook.call_count == 12
    check_tokens(stock, fast, inputs, **TWELVE)
    fast.model.embed_tokens.__class__ = Own
    check_tokens(stock, fast, inputs, f"model.embed_tokens runs forward ({__file__}:", **TWELVE)


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        ("bert", None),  # its head is a block with no plan
        ("m2m_100", None),  # it branches on the length
        ("mixtral", None),  # its plan calls the experts
        pytest.param("qwen2_moe", None, marks=SLOW),
        ("gptj", None),
        ("bloom", None),  # it makes its bias from the mask
        ("openai-gpt", "a step is more than a token and a cache"),
        *(
            pytest.param(x, None, marks=SLOW)
            for x in ("granite", "olmo2", "phi", "starcoder2", "gpt_bigcode", "mbart", "umt5")
        ),
    ],
)
def test_other_architectures(kind, reason):
    config = small(kind).config
    auto = hf.AutoModelForSeq2SeqLM if config.is_encoder_decoder else hf.AutoModelForCausalLM
    config.update({"decoder_start_token_id": 0, "is_decoder": not config.is_encoder_decoder})
    stock = auto.from_config(config).eval()
    fast = tk.accelerate(copy.deepcopy(stock))
    for _ in range(2):
        check_tokens(stock, fast, prompts_for(stock), reason, **TWELVE, **SAMPLING)


def test_rotary_that_depends_on_the_length_is_followed(device):
    dynamic = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    stock, fast = family_pair("Llama", device, max_position_embeddings=12, rope_parameters=dynamic)
    check_tokens(stock, fast, prompts_for(stock), "keeps a state outside", **TWELVE)


def test_a_model_may_start_its_cache_again(device):
    """Phi-3 does so where its rotary embedding switches to the long factors."""
    half = family_pair("Phi-3", "cpu")[0].model.rotary_emb.inv_freq.numel()
    rope = {"rope_type": "longrope", "short_factor": [1.0] * half, "long_factor": [5.0] * half}
    rope |= {"rope_theta": 100.0, "original_max_position_embeddings": 12}
    stock, fast = family_pair(
        "Phi-3", device, original_max_position_embeddings=12, rope_parameters=rope
    )
    inputs = prompts_for(stock)
    ours, expected = (generated(x, inputs, **TWELVE, **EVERYTHING) for x in (fast, stock))
    assert_same(ours.logits, expected.logits, atol=1e-4)


def test_a_cache_that_keeps_more_than_the_window_sees(device):
    stock, fast = family_pair("Mistral", device)
    inputs = prompts_for(stock)
    ours, expected = (
        generated(x, inputs, past_key_values=hf.DynamicCache(), **TWELVE) for x in (fast, stock)
    )
    assert torch.equal(ours, expected) and refusal(fast) is None


def test_other_inputs(device):
    stock, fast = family_pair("GPT-2", device)
    inputs = prompts_for(stock)
    ids, mask = inputs["input_ids"], {"attention_mask": inputs["attention_mask"]}
    check_tokens(stock, fast, {"inputs_embeds": stock.transformer.wte(ids), **mask}, **TWELVE)
    check_tokens(stock, fast, inputs | {"token_type_ids": ids % 4}, **TWELVE)
    check_tokens(stock, fast, inputs, num_return_sequences=2, **TWELVE, **SAMPLING)
    check_tokens(stock, fast, {"input_ids": ids[:1]}, guidance_scale=2.0, **TWELVE)
    check_tokens(stock, fast, inputs, prefill_chunk_size=3, **TWELVE)
    check_tokens(stock, tk.accelerate(fast, skip_padding=True), inputs, **TWELVE)


def test_adapters(device):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, lora_alpha=3)
    stock = peft.get_peft_model(family_pair("Llama", device)[0], config).eval()
    fast, inputs = tk.accelerate(copy.deepcopy(stock)), prompts_for(stock)
    for block in (contextlib.nullcontext, peft.PeftModel.disable_adapter):
        with block(stock), block(fast):
            ours = generated(fast, inputs, **TWELVE)
            assert torch.equal(ours, generated(stock, inputs, **TWELVE))
        assert refusal(fast.get_base_model()) is None


def test_threads_generate_side_by_side(device):
    stock, fast = family_pair("Llama", device)
    prompts = [prompts_for(stock, 2, length) for length in range(4, 10)]
    with ThreadPoolExecutor(3) as pool:
        ours = list(pool.map(lambda inputs: fast.generate(**inputs, **TWELVE), prompts))
    assert_same(ours, [stock.generate(**inputs, **TWELVE) for inputs in prompts])


def test_memory_stays_flat_and_none_is_kept(device):
    _, fast = family_pair("Mistral", device)
    inputs = prompts_for(fast, 1)
    run = lambda n: generated(fast, inputs, min_new_tokens=n, max_new_tokens=n)  # noqa: E731
    advance = Stepper.advance

    def sampled_run(sample):
        def sampling_advance(stepper):
            advance(stepper)
            if stepper.length % 500 == 0:
                sample()

        with mock.patch.object(Stepper, "advance", sampling_advance):
            run(1500)

    run(300)
    gc.collect()
    objects = len(gc.get_objects())
    assert heap.grown_bytes(sampled_run, device) < 2e6
    gc.collect()
    assert len(gc.get_objects()) - objects < 500
    weight = weakref.ref(fast.lm_head.weight.untyped_storage())
    gc.disable()
    try:
        run(5)
        fast.half()
        assert weight() is None
    finally:
        gc.enable()


def test_a_pad_token_that_the_model_lacks_raises_as_in_stock():
    stock, fast = family_pair("Llama", "cpu")
    options = {"eos_token_id": [2, 5, 8], "pad_token_id": 50, "max_new_tokens": 20, **SAMPLING}
    inputs = prompts_for(stock, 8)
    for model in (stock, fast):
        with pytest.raises(IndexError):
            generated(model, inputs, **options)


def test_a_callback_may_turn_autocast_on():
    stock, fast = family_pair("Llama", "cpu")
    with contextlib.ExitStack() as blocks:
        streamer = Collector(lambda: blocks.enter_context(torch.autocast("cpu", torch.bfloat16)))
        outputs = generated(fast, prompts_for(stock), streamer=streamer, **TWELVE, **EVERYTHING)
    is_narrow = [torch.equal(x, x.bfloat16().float()) for x in outputs.logits]
    assert is_narrow == [False] * 3 + [True] * 9


def check_logits(stock, fast):
    inputs = prompts_for(stock)
    ours, expected = (generated(x, inputs, **TWELVE, **EVERYTHING).logits for x in (fast, stock))
    assert_same(ours, expected, atol=1e-4)
    assert "decoding loop" in str(tk.explain(fast)).partition("Left alone")[0]


def test_a_tape_copies_a_strided_operand_in_every_step():
    """The norm of each head reads a part of one product's result, which has gaps in a batch."""
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
    config = hf.PhiConfig(**sizes, num_hidden_layers=2, vocab_size=50, qk_layernorm=True)
    stock = hf.PhiForCausalLM(config).eval()
    for weight in stock.parameters():
        weight.data.add_(0.2 * torch.randn_like(weight))
    check_logits(stock, tk.accelerate(copy.deepcopy(stock)))


@pytest.mark.filterwarnings("ignore:.*lora_bias")
def test_a_norm_of_a_sum_of_three_keeps_them_all(device):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["out_proj"], lora_bias=True, init_lora_weights=False)
    stock = peft.get_peft_model(family_pair("BART", device)[0], config).eval()
    check_logits(stock, tk.accelerate(copy.deepcopy(stock)))
