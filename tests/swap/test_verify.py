"""`verify`."""

import dataclasses
import random
import threading

import pytest
import torch
from torch import nn

import transformer_kernels as tk
from transformer_kernels.backends.arguments import FeedForward
from transformer_kernels.bench.families import inputs_for
from transformer_kernels.engine.runtime import tapes
from transformer_kernels.functional.feed_forward_gradients import with_reference
from transformer_kernels.swap.generated import is_accelerated

from ..support.backends import redirected
from ..support.models import batch, pair, run, tiny
from .test_families import each_family, family_pair


@pytest.mark.parametrize("accelerated", [False, True])
def test_verify_passes_and_changes_nothing(device, dtype, accelerated):
    model = pair("BertForMaskedLM", device)[accelerated].to(dtype).train()
    before = [(type(m), m.training) for m in model.modules()], torch.get_rng_state()
    result = tk.verify(model, **batch(device), output_hidden_states=True)
    assert result.ok, result
    assert "hidden_states[2]" in str(result)
    assert [(type(m), m.training) for m in model.modules()] == before[0]
    assert all(x.dtype == dtype for x in model.parameters())


@pytest.mark.parametrize(
    "fault", [lambda x: x * 1.001, lambda x: x * torch.nan], ids=["small", "NaN"]
)
def test_verify_fails_on_a_wrong_kernel(fault):
    model = tk.accelerate(tiny("BertModel"))

    def reference(name, *args):
        return fault(with_reference(FeedForward(*args))), torch.empty(0)

    with redirected(["feed_forward_forward"], reference):
        result = tk.verify(model, **batch())
    assert not result.ok and "DIFFERS" in str(result)


def test_verify_leaves_out_padding_that_the_user_gave_up():
    _, fast = pair("BertForTokenClassification", options={"skip_padding": True})
    assert run(fast, batch())[1]["packed_attention_forward"]
    assert tk.verify(fast, **batch()).ok


def test_verify_takes_any_module():
    model = nn.Sequential(nn.Linear(8, 9), nn.ReLU(), nn.Linear(9, 8), nn.LayerNorm(8))
    assert tk.verify(model, torch.randn(5, 8)).ok


def test_verify_finds_a_mask_given_by_position():
    _, fast = pair("BertModel", options={"skip_padding": True})
    assert tk.verify(fast, *batch().values()).ok


def test_verify_says_when_the_model_has_no_wider_form():
    class Fixed(nn.LayerNorm):
        def forward(self, x):
            return super().forward(x) @ torch.eye(8)

    result = tk.verify(nn.Sequential(nn.LayerNorm(8), Fixed(8)), torch.randn(5, 8))
    assert result.ok and "does not run in a wider dtype" in str(result)


class Planted(nn.Module):
    """Has `fault` only once it is accelerated, and `noise` wherever it runs in 32 bits."""

    def __init__(self, fault, noise=0.0):
        super().__init__()
        self.layer, self.fault, self.noise = nn.Linear(16, 16), fault, noise

    def forward(self, features):
        out = self.layer(features["x"])
        out = (
            out
            + self.noise
            * (out.dtype == torch.float32)
            * (1 - features["attention_mask"])[..., None]
        )
        return self.fault(out) if is_accelerated(self) else out


def features(length=10):
    mask = (torch.arange(length) >= torch.tensor([[0], [4]])).long()
    return {"x": torch.randn(2, length, 16), "attention_mask": mask}


def test_errors_at_padded_positions_do_not_hide_those_at_real_ones():
    assert tk.verify(Planted(lambda x: x, noise=1.0), features()).ok
    result = tk.verify(Planted(lambda x: x + 0.01, noise=1.0), features())
    assert {x.name: x.ok for x in result.comparisons} == {"output": False, "output, padding": True}


def test_a_small_error_everywhere_is_found_by_its_rms():
    model, given = Planted(lambda x: x + 5e-6), features(100)
    real, _ = tk.verify(model, given).comparisons
    assert real.accelerated < real.limit and not real.ok


@pytest.mark.parametrize("banned", [0, 300])
@pytest.mark.parametrize("fault", [0.0, 0.75])
def test_an_offset_of_the_logits_does_not_hide_a_fault(fault, banned):
    class Head(nn.Linear):
        def forward(self, x):
            wrong = fault * is_accelerated(self) * (torch.arange(2048) % 2 * 2 - 1)
            logits = super().forward(x) + wrong.to(x.dtype) - 100
            return logits.masked_fill(torch.arange(2048) < banned, -torch.inf)

    result = tk.verify(Head(16, 2048).bfloat16(), torch.randn(2, 5, 16).bfloat16())
    verdicts = {x.name: x.ok for x in result.comparisons}
    assert verdicts == {"output": True, "output, centred": not fault}, result


def test_a_mask_is_found_inside_a_dict():
    class Embedder(nn.Sequential):
        def forward(self, given):
            return given | {"tokens": self[0](**given).last_hidden_state}

    model = tk.accelerate(Embedder(tiny("BertModel")), skip_padding=True)
    assert not model(batch())["tokens"][batch()["attention_mask"] == 0].any()
    assert tk.verify(model, batch(), gradients=True).ok


def test_each_side_of_a_translator_has_its_own_mask():
    stock = family_pair("T5", "cpu")[0]
    inputs = inputs_for(stock, 3, 14)
    inputs["decoder_attention_mask"] = torch.ones_like(inputs["attention_mask"])
    names = {x.name for x in tk.verify(stock, **inputs).comparisons if "padding" in x.name}
    assert names == {"encoder_last_hidden_state, padding"}


def test_torchs_own_padding_mask_counts():
    padded = features()["attention_mask"] == 0
    layer = nn.TransformerEncoderLayer(16, 2, 32)
    result = tk.verify(layer, torch.randn(10, 2, 16), src_key_padding_mask=padded)
    assert result.ok and [x.name for x in result.comparisons] == ["output", "output, padding"]


def test_outputs_in_a_dataclass_or_an_array_are_compared():
    Result = dataclasses.make_dataclass("Result", ["scores"])

    class Scorer(Planted):
        def scores(self, given):
            return Result(self(given).numpy())

    result = tk.verify(Scorer(lambda x: -x).scores, features())
    assert not result.ok and result.comparisons[0].name == "scores"


@each_family
@pytest.mark.parametrize(
    "weights", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.slow)]
)
def test_right_gradients_pass(name, weights):
    stock = family_pair(name, "cpu")[0]
    casts = name != "TimeSeriesTransformer"  # which runs in bfloat16 only under autocast
    inputs = inputs_for(stock.to(weights) if casts else stock, 3, 14)
    with torch.autocast("cpu", enabled=not casts and weights != torch.float32):
        result = tk.verify(stock, **inputs, gradients=True)
    assert result.ok and len(result.gradients) > 10, result


@pytest.mark.parametrize(("weights", "factor"), [(torch.float32, 1.001), (torch.bfloat16, 1.25)])
def test_a_wrong_gradient_is_found_behind_right_outputs(weights, factor):
    def fault(x):
        if x.requires_grad:
            x.register_hook(lambda grad: grad * factor)
        return x

    model, given = Planted(fault).to(weights), features()
    given["x"] = given["x"].to(weights).requires_grad_()
    assert tk.verify(model, given).ok
    result = tk.verify(model, given, gradients=True)
    wrong = {x.name for x in result.gradients if not x.ok}
    assert wrong >= {"gradient of layer.weight", "gradient of features[x]"} and not result.ok
    assert given["x"].grad is None and model.layer.weight.grad is None


def test_the_fused_loss_has_its_gradients_checked():
    model, inputs = tk.accelerate(tiny("GPT2LMHeadModel"), fused_loss=True), batch()
    calls = []

    def wrong(name, logits, *args):
        calls.append(logits.zero_())
        return logits.new_zeros(len(logits)), logits.new_empty(0)

    with redirected(["cross_entropy_rows"], wrong):
        result = tk.verify(model, **inputs, labels=inputs["input_ids"], gradients=True)
    assert calls and all(x.ok for x in result.comparisons) and not result.ok


@pytest.mark.parametrize(("offset", "ok"), [(1e-7, True), (1e-3, False)])
def test_an_input_of_relu_may_cross_zero_by_rounding_only(offset, ok):
    class Kinked(nn.Linear):
        def forward(self, x):
            side = -1 if is_accelerated(self) else 1
            return (super().forward(x) + side * offset * (torch.arange(16) == 0)).relu()

    model = Kinked(16, 16)
    with torch.no_grad():
        model.weight[0], model.bias[0] = 0, 0
    assert all(x.ok for x in tk.verify(model, torch.randn(4, 16), gradients=True).gradients) == ok


@pytest.mark.parametrize("name", ["Llama", "T5"])
def test_generation_is_judged_by_its_scores(device, dtype, name):
    model = family_pair(name, device)[0].to(dtype)
    prompt = torch.randint(3, 30, (2, 20), device=device)
    result = tk.verify(model.generate, prompt, max_new_tokens=30, do_sample=True)
    assert result.ok and [x.name for x in result.comparisons] == ["scores"], result


def test_a_fault_in_the_decoding_steps_is_found(monkeypatch):
    model, prompt = family_pair("Llama", "cpu")[0], torch.randint(3, 30, (1, 20))
    monkeypatch.setattr(tapes, "_replay", lambda *args: None)
    # The loop's own check would find it first, and fall back.
    monkeypatch.setattr("transformer_kernels.huggingface.decoding.runner.agree", lambda *_: True)
    assert tk.verify(model, prompt).ok
    assert not tk.verify(model.generate, prompt, max_new_tokens=6, eos_token_id=None).ok


def test_a_compiled_forward_is_not_shared_with_the_copies():
    model = Planted(lambda x: -x)
    model.forward = torch.compile(model.forward, backend="eager")
    assert not tk.verify(model, features()).ok
    model.forward = lambda given: Planted.forward(model, given)
    assert not tk.verify(model, features()).ok


def test_a_function_that_holds_the_models_layers_is_given_the_copies():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = layer = nn.Linear(8, 8)
            self.branch = lambda x: layer(x).tanh()

        def forward(self, x):
            return x + self.branch(x)

    model = Block()
    result = tk.verify(model, torch.randn(3, 8), gradients=True)
    assert result.ok and result.widened and model.layer.weight.grad is None
    model.branch = eval("lambda x: layer(x)", {"layer": model.layer})
    with pytest.raises(ValueError, match="holds on to the model through a global"):
        tk.verify(model, torch.randn(3, 8))


def test_a_model_that_insists_on_its_dtype_is_its_own_yardstick():
    class Strict(nn.Linear):
        def forward(self, x):
            assert x.dtype == torch.float32
            return super().forward(x)

    result = tk.verify(Strict(8, 8), torch.randn(3, 8))
    assert result.ok and not result.widened


@pytest.mark.parametrize(("fault", "ok"), [(lambda x: x, True), (lambda x: x.flip(2), False)])
def test_complex_outputs_and_indices(dtype, fault, ok):
    class Spectrum(Planted):
        def forward(self, given):
            out = super().forward(given)
            return torch.fft.rfft(out.to(torch.promote_types(out.dtype, torch.float32))), out.topk(
                3
            ).indices

    given = features(100)
    result = tk.verify(
        Spectrum(fault).to(dtype), given | {"x": given["x"].to(dtype)}, gradients=True
    )
    assert [x.ok for x in result.comparisons] == [ok] * 3


def test_the_fused_loss_in_a_tuple():
    model, ids = tk.accelerate(tiny("GPT2LMHeadModel"), fused_loss="always"), batch()["input_ids"]
    assert tk.verify(model, ids, labels=ids, return_dict=False, gradients=True).ok


@pytest.mark.parametrize("wrap", [nn.DataParallel, lambda x: torch.compile(x, backend="eager")])
def test_a_mask_is_found_by_position_through_a_wrapper(wrap):
    model = tk.accelerate(tiny("BertModel"), skip_padding=True)
    assert tk.verify(wrap(model), *batch().values()).ok


def test_a_cache_with_a_history_is_copied_and_widened():
    model, ids = family_pair("Llama", "cpu")[0], torch.randint(3, 30, (1, 9))
    cache = model(ids).past_key_values
    result = tk.verify(model, ids, past_key_values=cache)
    assert result.ok and result.widened and cache.get_seq_length() == 9


def test_nothing_of_the_users_is_written_to_or_called():
    class Drawing(nn.Sequential):
        def forward(self, ids):
            return super().forward(ids) * random.random()

    model = Drawing(nn.Embedding(9, 16, max_norm=1.0), nn.Linear(16, 16))
    model[1].weight.register_hook(lambda grad: 1 / 0)
    weight, state = model[0].weight.clone(), random.getstate()
    assert tk.verify(model, torch.arange(9), gradients=True).ok
    assert torch.equal(model[0].weight, weight) and random.getstate() == state


def test_a_model_that_cannot_be_copied_is_refused():
    with pytest.raises(ValueError, match="weight is lazy"):
        tk.verify(nn.LazyLinear(4), torch.randn(2, 4))
    model = nn.Linear(4, 4)
    model.lock = threading.Lock()
    with pytest.raises(ValueError, match="deepcopy can copy"):
        tk.verify(model, torch.randn(2, 4))


@pytest.mark.parametrize("inside", [False, True])
def test_a_scripted_module_is_left_alone(inside):
    model = torch.jit.script(nn.Sequential(nn.Linear(4, 4)))
    model = nn.Sequential(model, nn.LayerNorm(4)) if inside else model
    assert tk.verify(model, torch.randn(2, 4)).ok and tk.explain(tk.accelerate(model)).entries
