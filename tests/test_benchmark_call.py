"""`tk.benchmark`."""

import copy
import io
import json
import time

import pytest
import torch
from torch import nn

import transformer_kernels as tk
from transformer_kernels.backends.arguments import FeedForward
from transformer_kernels.bench import profile, progress
from transformer_kernels.bench.steps import new_tokens
from transformer_kernels.functional.feed_forward_gradients import with_reference
from transformer_kernels.verify.invocation import Invocation

from .support.backends import redirected
from .support.models import batch, tiny
from .swap.test_families import family_pair


def encoder(**options):
    layer = nn.TransformerEncoderLayer(64, 2, 256, **options)
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)


def test_the_result_has_times_memory_and_kernels(tmp_path):
    with tk.backend("native"):
        result = tk.benchmark(encoder(), torch.randn(40, 3, 64), seconds=0)
    stock, ours = result.timings["stock"], result.timings["accelerated"]
    assert result.ok and result.speed_up == stock.ms / ours.ms
    assert (result.unit, ours.throughput) == ("samples", pytest.approx(3e3 / ours.ms))
    calls = {kernel.name: kernel.calls for kernel in ours.profile.kernels}
    assert calls["feed_forward_forward"] == calls["attention_forward"] == 2
    assert profile.OURS not in stock.profile.shares
    assert sum(ours.profile.shares.values()) == pytest.approx(1)
    assert f"{result.speed_up:.2f}x" in str(result) and "feed_forward_forward" in str(result)
    assert str(result).isascii()

    result.save(tmp_path / "new" / "result.json")
    saved = json.loads((tmp_path / "new" / "result.json").read_text())
    assert saved["timings"]["stock"]["ms"] == stock.ms and saved["same_answers"]
    figure = result.plot(tmp_path / "result.png")
    assert [bar.get_width() for bar in figure.axes[0].patches] == [stock.ms, ours.ms]
    assert (tmp_path / "result.png").read_bytes().startswith(b"\x89PNG")


def test_the_figures_are_those_of_the_work():
    class Slow(nn.Linear):
        def forward(self, x):
            time.sleep(0.02)
            return super().forward(x)

    # A model of its own, since its page faults can take longer than the sleep and hide it.
    class Large(nn.Linear):
        def forward(self, x):
            return super().forward(x) + torch.ones(1 << 24)[0]

    slow, large = (
        tk.benchmark(kind(8, 8), torch.randn(5, 8), seconds=0).timings["stock"]
        for kind in (Slow, Large)
    )
    assert slow.ms >= 20 and slow.ms * slow.profile.shares[profile.HOST] >= 5
    assert 60 < large.peak_mb < 80


@pytest.mark.parametrize("accelerated", [False, True])
@pytest.mark.parametrize("train", [False, True])
def test_the_model_and_its_input_are_left_as_they_were(device, train, accelerated):
    class Changing(nn.Sequential):
        def forward(self, given):
            given["seen"] = True
            return super().forward(given["x"].mul_(0.5))

    model = Changing(nn.BatchNorm1d(9), encoder(batch_first=True)).to(device)
    model[1].layers[0].eval()
    model, given = tk.accelerate(model) if accelerated else model, {"x": torch.randn(2, 9, 64)}
    given["x"] = given["x"].to(device)

    def state():
        tensors = copy.deepcopy({**model.state_dict(), **given, "random": torch.get_rng_state()})
        return tensors, [(type(x), x.training) for x in model.modules()]

    before = state()
    assert tk.benchmark(model, given, train=train, seconds=0).ok
    torch.testing.assert_close(state()[0], before[0], rtol=0, atol=0)
    assert state()[1] == before[1] and all(x.grad is None for x in model.parameters())


def test_training_checks_gradients_and_times_the_models_own_options(device):
    model = tk.accelerate(tiny("GPT2LMHeadModel").to(device), fused_loss=True)
    inputs = batch(device)
    result = tk.benchmark(model, **inputs, labels=inputs["input_ids"], train=True, seconds=0)
    stock, ours = result.timings.values()
    assert result.ok and result.verification.gradients and 0 < ours.saved_mb < stock.saved_mb
    assert any("cross_entropy" in kernel.name for kernel in ours.profile.kernels)
    assert ours.throughput == pytest.approx(inputs["attention_mask"].sum().item() / ours.ms * 1e3)


@pytest.mark.parametrize("own_block", [False, True])
def test_autocast(own_block):
    model, seen = encoder(), set()
    model.layers[0].linear1.register_forward_hook(lambda *call: seen.add(call[2].dtype))
    with torch.autocast("cpu", torch.bfloat16, enabled=own_block):
        options = {} if own_block else {"autocast": torch.bfloat16}
        result = tk.benchmark(model, torch.randn(9, 2, 64), train=True, seconds=0, **options)
    assert result.ok and "bfloat16 autocast" in result.title
    assert seen == {torch.bfloat16, torch.float32}  # the second is the yardstick's


def test_generation_counts_new_tokens(device):
    model, prompt = family_pair("GPT-2", device)[0], torch.ones(2, 6, dtype=torch.long)
    result = tk.benchmark(
        model.generate, prompt.to(device), max_new_tokens=5, min_new_tokens=5, seconds=0
    )
    assert result.ok and result.unit == "new tokens"
    for timing in result.timings.values():
        assert timing.throughput == pytest.approx(10e3 / timing.ms) and timing.first_token_ms > 0


def test_tokens_that_were_given_or_come_after_the_end_are_not_counted():
    model, ones = family_pair("T5", "cpu")[0], torch.ones(2, 3, dtype=torch.long)
    call = Invocation(
        model, "generate", (ones,), {"decoder_input_ids": ones, "eos_token_id": [7, 8]}
    )
    assert new_tokens(call, torch.tensor([[7, 1, 1, 5, 8, 8, 8], [1, 1, 1, 5, 5, 5, 5]])) == 6


def test_reentrant_checkpointing():
    model, ids = tiny("GPT2LMHeadModel"), batch()["input_ids"]
    model.gradient_checkpointing_enable({"use_reentrant": True})
    assert tk.benchmark(model, ids, labels=ids, train=True, seconds=0).ok


@pytest.mark.slow
def test_compile_adds_inductor_and_our_backend_whose_answers_are_checked(device):
    result = tk.benchmark(encoder().to(device), torch.randn(9, 2, 64).to(device), compile=True)
    assert profile.COMPILED in result.timings["torch.compile"].profile.shares
    kernels = result.timings["our compile backend"].profile.kernels
    assert any("feed_forward" in x.name for x in kernels) or device == "cuda"
    assert result.backend_verification.ok and str(result).count(" same") == 2


def test_a_wrong_answer_of_our_backend_fails_the_benchmark(monkeypatch):
    def compiled(function, backend, **_):
        return function if backend == "inductor" else lambda x: function(x) * 1.01

    monkeypatch.setattr(torch, "compile", compiled)
    result = tk.benchmark(encoder(), torch.randn(9, 2, 64), compile=True, seconds=0)
    assert result.verification.ok and not result.ok
    assert "the answers of our compile backend DIFFER" in str(result)


def test_a_model_that_cannot_be_compiled_is_timed_all_the_same(monkeypatch):
    def fail(*args, **kwargs):
        raise RuntimeError("no compiler\nand more")

    monkeypatch.setattr(torch, "compile", fail)
    result = tk.benchmark(encoder(), torch.randn(9, 2, 64), compile=True, seconds=0)
    assert len(result.timings) == 2 and str(result).count("failed: no compiler") == 2


def test_wrong_answers_are_shown(tmp_path):
    def wrong(name, *args):
        return with_reference(FeedForward(*args)) * torch.nan, torch.empty(0)

    with redirected(["feed_forward_forward"], wrong):
        result = tk.benchmark(tiny("BertModel"), **batch(), seconds=0)
    assert not result.ok and "the answers DIFFER" in str(result) and "last_hidden" in str(result)
    json.dumps(result.as_dict(), allow_nan=False)


class WithMode(nn.Linear):
    def forward(self, x, train=True):
        return super().forward(x) * (1 + train)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (encoder(), {"seconds": -1}, "seconds must be"),
        (encoder(), {"autocast": True}, "autocast must be"),
        (encoder().to("meta"), {}, "not on meta"),
        (encoder().requires_grad_(False), {"train": True}, "is every parameter frozen"),
        (WithMode(64, 64), {"train": False}, "give the model's by position"),
    ],
)
def test_bad_input_is_named(model, options, message):
    with pytest.raises(ValueError, match=message):
        tk.benchmark(model, torch.randn(9, 2, 64), **options)


def test_a_parameter_named_like_an_option_goes_by_position():
    assert tk.benchmark(WithMode(8, 8), torch.randn(2, 8), False, train=True, seconds=0).ok
    with pytest.raises(TypeError, match=r"must be a torch\.nn\.Module"):
        tk.benchmark(torch.relu, torch.randn(3))


@pytest.mark.parametrize("is_terminal", [False, True])
def test_the_bar_shows_only_on_a_terminal(monkeypatch, is_terminal):
    screen = type("Screen", (io.StringIO,), {"isatty": lambda self: is_terminal})()
    monkeypatch.setattr("sys.stderr", screen)
    monkeypatch.setenv("TERM", "xterm")
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)
    with progress.bar(2) as advance:
        advance("timing")
    assert "timing" in screen.getvalue() if is_terminal else not screen.getvalue()
