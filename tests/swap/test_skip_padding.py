import pytest
from torch import nn

import transformer_kernels as tk

from ..support.models import assert_same, batch, pair, run, tiny


def skips(model, inputs, **keywords):
    return run(model, inputs, **keywords)[1]["packed_attention_forward"] > 0


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("family", ["Bert", "Roberta"])
def test_classifiers_skip_by_default(device, family, attention):
    _, fast = pair(f"{family}ForSequenceClassification", device, attention)
    assert skips(fast, batch(device))
    assert not skips(fast, batch(device, "left"))
    assert not skips(fast, batch(device, "none"))


@pytest.mark.parametrize("head", ["Model", "ForTokenClassification", "ForQuestionAnswering"])
def test_models_that_return_padded_positions_do_not(device, head):
    assert not skips(pair(f"Bert{head}", device)[1], batch(device))


@pytest.mark.parametrize("padding", ["right", "left", "none"])
@pytest.mark.parametrize(("option", "last"), [("auto", 4), (False, 4 * 21)])
def test_a_classifiers_last_feed_forward_runs_on_first_tokens(
    device, monkeypatch, padding, option, last
):
    stock, fast = pair("BertForSequenceClassification", device, options={"skip_padding": option})
    tokens, fused, inputs = [], tk.functional.feed_forward, batch(device, padding)
    spy = lambda x, *args, **kwargs: tokens.append(x[..., 0].numel()) or fused(x, *args, **kwargs)  # noqa: E731
    monkeypatch.setattr(tk.functional, "feed_forward", spy)
    assert_same(run(fast, inputs)[0].logits, stock(**inputs).logits)
    assert tokens[0] > 4 and tokens[1:] == [last]


def test_false_never_skips_and_a_second_call_sets_the_option(device):
    _, fast = pair("BertForSequenceClassification", device, options={"skip_padding": False})
    assert not skips(fast, batch(device))
    assert skips(tk.accelerate(fast), batch(device))


def test_a_classifiers_body_called_alone_returns_every_position(device):
    stock, fast = pair("BertForSequenceClassification", device)
    inputs = batch(device)
    assert_same(run(fast.bert, inputs)[0][0], stock.bert(**inputs)[0])


def test_skipping_resumes_after_hidden_states_were_asked_for(device):
    _, fast = pair("BertForSequenceClassification", device)
    assert not skips(fast, batch(device), output_hidden_states=True)
    assert skips(fast, batch(device))


@pytest.mark.parametrize("path", ["bert", "bert.encoder", "bert.encoder.layer.1.output"])
def test_a_hook_sees_the_padded_batch(device, path):
    seen, inputs = [], batch(device)
    for model in pair("BertForSequenceClassification", device):
        model.get_submodule(path).register_forward_hook(lambda m, args, out: seen.append(out[0]))
        run(model, inputs)
    assert_same(seen[1], seen[0])


class MeanHead(nn.Module):
    def forward(self, hidden):
        return hidden.mean(1)[:, :2]


@pytest.mark.parametrize("head", [MeanHead, lambda: nn.Linear(32, 2)], ids=["mean", "per token"])
def test_a_replaced_head_may_read_any_position(device, head):
    stock, fast = pair("RobertaForSequenceClassification", device)
    stock.classifier = fast.classifier = head().to(device)
    inputs = batch(device)
    assert_same(run(fast, inputs)[0].logits, stock(**inputs).logits)


def test_a_chunked_feed_forward_keeps_its_lengths(device):
    stock, fast = pair("BertForSequenceClassification", device, chunk_size_feed_forward=7)
    inputs = batch(device)
    assert_same(run(fast, inputs)[0].logits, stock(**inputs).logits)


def test_attention_switched_after_the_swap(device):
    stock, fast = pair("BertForSequenceClassification", device)
    fast.set_attn_implementation("eager")
    inputs = batch(device)
    assert_same(run(fast, inputs)[0].logits, stock(**inputs).logits)
    assert "set to eager" in str(tk.explain(fast))


@pytest.mark.parametrize("hidden_states", [False, True])
@pytest.mark.parametrize("padding", ["right", "left"])
@pytest.mark.parametrize("name", ["BertModel", "RobertaModel"])
def test_true_keeps_real_tokens_and_zeroes_the_rest(device, name, padding, hidden_states):
    stock, fast = pair(name, device, options={"skip_padding": True})
    inputs = batch(device, padding, lengths=(9, 0, 4)) | {"output_hidden_states": hidden_states}
    real = inputs["attention_mask"][..., None]
    (outputs, kernels), expected = run(fast, inputs), stock(**inputs)
    assert_same(outputs[0], expected[0] * real)
    if hidden_states:
        assert_same(outputs.hidden_states, [x * real for x in expected.hidden_states])
    else:
        assert kernels["packed_attention_forward"] == 2


def test_true_is_refused_where_it_cannot_work():
    decoder = tiny("BertLMHeadModel", is_decoder=True)
    classes = [type(module) for module in decoder.modules()]
    for model in (decoder, nn.LayerNorm(4)):
        with pytest.raises(ValueError, match="skip_padding=True"):
            tk.accelerate(model, skip_padding=True)
    assert [type(module) for module in decoder.modules()] == classes
    assert decoder.config._attn_implementation == "sdpa"


@pytest.mark.parametrize("padding", ["right", "none"])
def test_a_pooler_patched_after_the_swap_sees_every_position(monkeypatch, padding):
    stock, fast = pair("BertForSequenceClassification")
    inputs = batch(padding=padding)
    run(fast, inputs)
    monkeypatch.setattr(type(stock.bert.pooler), "forward", lambda self, x: self.dense(x.mean(1)))
    assert_same(run(fast, inputs)[0].logits, stock(**inputs).logits)


def test_a_head_whose_code_changed_is_not_trusted(monkeypatch):
    from transformers.models.bert import modeling_bert

    from transformer_kernels.swap.huggingface import padding

    monkeypatch.setattr(modeling_bert.BertPooler, "forward", lambda self, x: self.dense(x.mean(1)))
    monkeypatch.setattr(padding, "_survives_packing", padding._survives_packing.__wrapped__)
    stock, fast = pair("BertForSequenceClassification")
    inputs = batch()
    assert_same(run(fast, inputs)[0].logits, stock(**inputs).logits)
