"""The decoding loop refuses what it cannot replay, and its first steps are checked."""

import contextlib
import copy
import weakref
from unittest import mock

import pytest
import torch
import transformers as hf
from transformers.models.llama import modeling_llama

import transformer_kernels as tk
from transformer_kernels.engine.runtime import tapes, trace
from transformer_kernels.huggingface.decoding import cache, loop
from transformer_kernels.huggingface.decoding.runner import StepRunner
from transformer_kernels.huggingface.decoding.stepper import Stepper

from ..support.models import Kernels, assert_same
from .test_decoding_loop import (
    EVERYTHING,
    GRAPHS,
    SAMPLING,
    TWELVE,
    assert_same_cache,
    cache_of,
    check_tokens,
    generated,
    refusal,
    spying_on,
)
from .test_families import family_pair
from .test_generation import prompts_for


def with_kernel(op, change):
    """`change` edits each call of this op's kernel, in the trace and in every replay."""
    named, kernel = trace._KERNELS[op]
    faulty = lambda *args: kernel(*change(named(*args)))  # noqa: E731
    return mock.patch.dict(trace._KERNELS, {op: (named, faulty)})


def stale_operand():
    return with_kernel(trace.Project, lambda call: call._replace(input=call.input.clone()))


def lost_residual():
    return with_kernel(trace.Project, lambda call: call._replace(residual=None))


def wrong_bias():
    return with_kernel(trace.AttendCached, lambda call: call._replace(bias=call.bias.flip(-1)))


@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("name", "fault"), [("Gemma 3", stale_operand), ("BART", lost_residual), ("T5", wrong_bias)]
)
def test_a_wrong_step_is_caught_and_leaves_no_token_or_key(name, fault, precision):
    if name == "T5" and precision == torch.float16:
        pytest.skip("it tests its tokens for infinities, which keeps it out of the loop")
    stock, fast = (x.to(precision) for x in family_pair(name, "cpu"))
    for path, x in [*stock.named_parameters(), *fast.named_parameters()]:
        x.data *= 10 if "relative_attention_bias" in path else 1  # as large as a trained one
    inputs, options = prompts_for(stock), {"sequence_bias": [[[7], 1e4]], **TWELVE, **EVERYTHING}
    with tk.backend("native"), fault():
        ours = generated(fast, inputs, **options)
        assert "gave another result" in refusal(fast)
        with spying_on(loop, "generate") as our_loop:
            expected = generated(fast, inputs, **options)
    assert not our_loop.called and "gave another result" in refusal(fast)
    for a, b in zip(ours.logits, expected.logits, strict=True):
        assert (a - b).norm() < max(4 * torch.finfo(precision).eps, 1e-4) * b.norm()
    if precision == torch.float32:
        assert_same_cache(cache_of(ours), cache_of(generated(stock, inputs, **options)))


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, GRAPHS], ids=["a program", "a graph"])
def test_the_gpus_replay_is_checked_too(device, options):
    """From its third step on, it reads the second step's tokens."""
    stock, fast = family_pair("Llama", device, options=options)
    run = Stepper.run
    with (
        mock.patch.object(Stepper, "run", lambda x, y, log: run(x, {} if x.stage == 2 else y, log)),
    ):
        check_tokens(stock, fast, prompts_for(stock), "gave another result", **TWELVE, **SAMPLING)


def test_each_kind_of_call_is_checked_once(device):
    stock, fast = family_pair("Llama", device)

    def checks(inputs, **options):
        with spying_on(StepRunner, "_checked_step") as checked:
            generated(fast, inputs, **TWELVE | options)
        assert refusal(fast) is None
        return checked.call_count

    padded = prompts_for(stock)
    assert [checks(padded, min_new_tokens=2, max_new_tokens=2) for _ in range(2)] == [1, 0]
    assert [checks(padded), checks(prompts_for(stock, 4, 5))] == [2, 0]
    assert checks(padded | {"attention_mask": torch.ones_like(padded["input_ids"])}) == 3
    assert [checks(prompts_for(stock, 1)) for _ in range(2)] == [3, 0]
    with tk.backend("native"):
        assert checks(padded) == 3
    fast.bfloat16()
    assert checks(padded) == 3


def test_the_check_holds_one_layers_copy_of_the_cache_at_a_time():
    real, token = hf.DynamicCache(), torch.ones(1, 1, 1, 8)
    real.update(*torch.ones(2, 1, 1, 100, 8), 0)
    stand_in, _ = cache.stand_in_that_forgets(real, [0])
    assert stand_in.layers[0].keys is real.layers[0].keys
    longer = [weakref.ref(x.untyped_storage()) for x in stand_in.update(token, token, 0)]
    assert [x() for x in longer] == [None, None]
    assert (real.get_seq_length(), stand_in.get_seq_length()) == (100, 101)


def as_library_code(source, **names):
    """The function `forward`, as if transformers had written it."""
    scope = {"__name__": "transformers.models.invented", "torch": torch, **names}
    exec(compile(source, "invented.py", "exec"), scope)
    return scope["forward"]


def unchecked_pair(name, prepare, **settings):
    stock = family_pair(name, "cpu", "eager", **settings)[0]
    prepare(stock)
    return stock, tk.accelerate(copy.deepcopy(stock))


@contextlib.contextmanager
def without_the_check():
    with mock.patch("transformer_kernels.huggingface.decoding.runner.agree", return_value=True):
        yield


ATTENTION = """
def forward(self, hidden_states, attention_mask=None, cache=None, past_key_values=None, **_):
    cache = past_key_values if cache is None else cache  # its name in older releases
    batch, length, _ = hidden_states.shape
    q = self.q_proj(hidden_states).view(batch, length, -1, self.head_dim).transpose(1, 2)
    k = self.k_proj(hidden_states).view(batch, length, -1, self.head_dim).transpose(1, 2)
    v = self.v_proj(hidden_states).view(batch, length, -1, self.head_dim).transpose(1, 2)
    k, v = cache.update(k, v, self.layer_idx)
    keys = torch.arange(k.size(2))
    scores = q @ k.mT * self.scaling + ({}).expand(1, 1, length, -1) + attention_mask
    return self.o_proj((scores.softmax(-1) @ v).transpose(1, 2).flatten(2)), None
"""


@pytest.mark.parametrize(
    ("bias", "window", "is_planned"),
    [
        ("0.5 * keys", None, True),
        ("0.5 * keys", 6, False),  # a ring's slots are out of order
        ("-2 * keys.flip(0).float().log1p()", None, False),  # it depends on the count of keys
        ("(keys - cache.get_seq_length(0)).abs() ** 0.5", None, False),  # after the write
    ],
)
def test_a_position_bias_is_made_for_the_slots_only_where_that_is_right(bias, window, is_planned):
    members = {"forward": as_library_code(ATTENTION.format(bias)), "__module__": "transformers.x"}
    biased = type("Biased", (modeling_llama.LlamaAttention,), members)

    def prepare(model):
        for layer in model.model.layers:
            layer.self_attn.__class__ = biased

    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    stock, fast = unchecked_pair("Mistral", prepare, sliding_window=window, **heads)
    inputs = prompts_for(stock)
    with without_the_check(), Kernels() as kernels:
        ours, expected = (generated(x, inputs, **TWELVE, **EVERYTHING) for x in (fast, stock))
    assert_same(ours.logits, expected.logits, atol=1e-4)
    assert refusal(fast) is None and bool(kernels.calls["decode_attention"]) == is_planned


def pair_with_head(line):
    source = f"def forward(self, x):\n    {line}\n    return linear(x, self.weight)"
    forward = as_library_code(source, linear=torch.nn.functional.linear)

    def prepare(model):
        model.lm_head.__class__ = type("Head", (torch.nn.Linear,), {"forward": forward})
        model.lm_head.register_buffer("table", torch.randn(20, model.config.hidden_size))

    return unchecked_pair("Llama", prepare)


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("x = x + self.table.mul_(1.5)[0]", "writes to a tensor that outlives the step"),
        ("torch.rand([])", "draws random numbers in rand"),
        (
            "x = x * x[x > 0].shape[0] / 50",
            "reads the size of a tensor whose shape changes from step to step",
        ),
    ],
)
def test_own_code_that_cannot_be_replayed_is_refused_before_it_has_an_effect(line, reason):
    stock, fast = pair_with_head(line)
    with without_the_check():
        check_tokens(
            stock, fast, prompts_for(stock), f"{reason} (invented.py:2)", **TWELVE, **SAMPLING
        )


def test_rows_that_are_no_sequences_are_all_computed():
    """The table has as many rows as the batch."""
    stock, fast = pair_with_head("x = x + linear(self.table * x.mean(), self.weight[:32]).mean(0)")
    options = {"eos_token_id": [2, 5, 8, 11, 14], "max_new_tokens": 25, **SAMPLING}
    with (
        tk.backend("native"),
        mock.patch.object(tapes, "_replay", side_effect=tapes._replay) as replay,
    ):
        check_tokens(stock, fast, prompts_for(stock, 20, 4), **options)
    assert {call.args[2] for call in replay.call_args_list} == {20}
