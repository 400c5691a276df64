import copy

import pytest
import torch
import transformers
from torch import nn

import transformer_kernels as tk
from transformer_kernels.bench.families import FAMILIES, inputs_for
from transformer_kernels.engine import libraries

from ..support.models import assert_same, batch, labelled, pair, plans_run, run, tiny
from .test_families import family_pair
from .test_generation import prompts_for
from .test_training import SEQ2SEQ, native_step, step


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
@pytest.mark.parametrize(("option", "last"), [("auto", 1), (False, 21)])
def test_a_classifiers_last_layer_ends_on_first_tokens(device, padding, option, last):
    stock, fast = pair("BertForSequenceClassification", device, options={"skip_padding": option})
    inputs = batch(device, padding)
    with plans_run() as ran:
        assert_same(run(fast, inputs)[0].logits, stock(**inputs).logits)
    assert ran[0].shape[1] > 1 and ran[1].shape == (4, last, 32)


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
    assert skips(fast, inputs)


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


class Broadcasts(transformers.BertModel):
    def forward(self, input_ids, attention_mask):
        hidden = super().forward(input_ids, attention_mask=attention_mask)[0]
        return hidden[:, :1].expand_as(hidden), hidden


class Inherits(transformers.BertModel):
    pass


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("cls", [Broadcasts, Inherits])
def test_true_zeroes_nothing_that_a_users_forward_returns(cls, compiled):
    stock, inputs = cls(tiny("BertModel", num_hidden_layers=1).config).eval(), batch()
    fast = tk.accelerate(copy.deepcopy(stock), skip_padding=True)
    fast = torch.compile(fast, backend="eager", fullgraph=True) if compiled else fast
    kept = inputs["attention_mask"][..., None] if cls is Inherits else 1
    with torch.no_grad():
        assert_same(fast(**inputs)[0], stock(**inputs)[0] * kept)


def test_true_is_refused_where_it_cannot_work():
    for model in (
        tiny("ConvNextModel", "cpu", "eager", depths=[1] * 4, hidden_sizes=[8] * 4),
        nn.LayerNorm(4),
    ):
        classes = [type(module) for module in model.modules()]
        with pytest.raises(ValueError, match="skip_padding=True"):
            tk.accelerate(model, skip_padding=True)
        assert [type(module) for module in model.modules()] == classes


@pytest.mark.parametrize("padding", ["right", "none"])
def test_a_pooler_patched_after_the_swap_sees_every_position(monkeypatch, padding):
    stock, fast = pair("BertForSequenceClassification")
    inputs = batch(padding=padding)
    run(fast, inputs)
    monkeypatch.setattr(type(stock.bert.pooler), "forward", lambda self, x: self.dense(x.mean(1)))
    assert_same(run(fast, inputs)[0].logits, stock(**inputs).logits)


TEXT = [name for name, x in FAMILIES.items() if "Classification" in x.model or "LM" in x.model]
TEXT = [name for name in (*TEXT, "BART", "Marian", "T5") if name not in ("ViT", "DINOv2")]


def packs(ran):
    return any(x.shape[0] == 1 for x in ran)


@pytest.mark.parametrize("name", TEXT)
def test_every_stack_can_skip_when_asked(device, name):
    stock, fast = family_pair(name, device, options={"skip_padding": True})
    inputs = inputs_for(stock, 3, 14)
    with plans_run() as ran:
        assert_same(native_step(fast, inputs)[0], step(stock, inputs), atol=1e-4)
    assert packs(ran)


@pytest.mark.parametrize("left", [False, True], ids=["right", "left"])
@pytest.mark.parametrize("name", ["GPT-1", "GPT-2", "Llama", "Mistral", "OPT", "BART", "T5"])
def test_the_fused_loss_skips_unless_a_pad_predicts_a_label(device, name, left):
    stock, fast = family_pair(name, device, options={"fused_loss": "always"})
    inputs = inputs_for(stock, 3, 14, left) | {"use_cache": False}
    with plans_run() as ran:
        assert_same(native_step(fast, inputs)[0], step(stock, inputs), atol=1e-4)
    assert packs(ran) == (not left or name in ("BART", "T5"))  # whose labels are not shifted


def test_a_label_on_padding_is_still_predicted(device):
    stock, fast = pair("BertForMaskedLM", device, options={"fused_loss": "always"})
    inputs = labelled("Masked", batch(device))
    assert skips(fast, inputs)
    inputs["labels"][1, -1] = 7
    assert not skips(fast, inputs)
    assert_same(fast(**inputs).loss, stock(**inputs).loss)


@pytest.mark.parametrize("padding", ["right", "left"])
@pytest.mark.parametrize("name", ["GPT2", "Llama"])
def test_a_last_token_head_skips_only_if_that_token_is_real(device, name, padding):
    stock, fast = pair(f"{name}ForSequenceClassification", device, pad_token_id=1)
    inputs = batch(device, padding) | {"use_cache": False}
    assert skips(fast, inputs)
    assert_same(fast(**inputs).logits, stock(**inputs).logits)
    inputs["input_ids"].masked_fill_(inputs["attention_mask"] == 0, 2)  # not the pad token
    assert skips(fast, inputs) == (padding == "left")
    assert_same(fast(**inputs).logits, stock(**inputs).logits)


def test_a_returned_cache_holds_what_stock_computes_at_padding(device):
    stock, fast = pair("LlamaForSequenceClassification", device, pad_token_id=1)
    inputs = batch(device) | {"use_cache": True}
    caches = [run(model, inputs)[0].past_key_values for model in (fast, stock)]
    assert_same(*([layer.values for layer in cache.layers] for cache in caches))


@pytest.mark.parametrize("returns_cache", [False, True])
@pytest.mark.parametrize("name", ["GPT-2", "Llama", "BART", "T5"])
def test_generate_skips_in_the_prompt_unless_it_returns_more_than_tokens(name, returns_cache):
    stock, fast = family_pair(name, "cpu")
    inputs = prompts_for(stock) | {"max_new_tokens": 4, "return_dict_in_generate": returns_cache}
    with plans_run() as ran:
        outs = [model.generate(**inputs) for model in (fast, stock)]
    assert torch.equal(*(x.sequences if returns_cache else x for x in outs))
    assert packs(ran) == (not returns_cache)


def test_a_position_bias_still_counts_the_holes(device):
    stock, fast = family_pair("MPNet", device)
    inputs = batch(device)
    inputs["attention_mask"][0, 3:9] = 0
    with plans_run() as ran:
        assert_same(fast(**inputs).logits, stock(**inputs).logits)
    assert packs(ran)


def test_a_window_allows_no_holes(device):
    """It counts positions, so dropping a token would bring farther ones into it."""
    stock, fast = family_pair("Mistral", device, options={"skip_padding": True})
    inputs = batch(device) | {"use_cache": False}
    inputs["attention_mask"][0, 3:9] = 0
    real = inputs["attention_mask"].bool()
    assert_same(fast(**inputs).logits[real], stock(**inputs).logits[real])


def test_layerdrop_may_skip_the_layer_that_unpacks(device):
    models = family_pair("OPT", device, options={"fused_loss": True}, layerdrop=0.5, dropout=0.0)
    inputs = inputs_for(models[0], 3, 14) | {"use_cache": False}
    for seed in range(4):
        losses = [(torch.manual_seed(seed), m.train()(**inputs).loss)[1] for m in models]
        assert_same(*losses)


@pytest.mark.parametrize("pooling", ["mean", "cls", "max", "lasttoken"])
def test_sentence_transformers_skip_unless_token_embeddings_are_asked_for(tmp_path, pooling):
    pytest.importorskip("sentence_transformers")  # the oldest set of packages leaves it out
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Pooling, Transformer

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b"]
    vocabulary = {word: index for index, word in enumerate(words)}
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(tmp_path)
    tiny("BertModel").save_pretrained(tmp_path)
    model = SentenceTransformer(modules=[Transformer(str(tmp_path)), Pooling(32, pooling)])
    texts = ["a b " * 9, "b", "a a b"]
    expected = model.encode(texts), model.encode(texts, output_value=None)
    tk.accelerate(model)
    with plans_run() as ran:
        assert_same(model.encode(texts), expected[0])
    assert packs(ran)
    whole = model.encode(texts, output_value=None)
    assert_same(*([x["token_embeddings"] for x in rows] for rows in (whole, expected[1])))


def headed(head):
    """A user's model on BERT."""

    class Headed(transformers.BertPreTrainedModel):
        def __init__(self, config):
            super().__init__(config)
            self.bert, self.head = transformers.BertModel(config), head

        def forward(self, input_ids, attention_mask, given=None):
            hidden = self.bert(input_ids, attention_mask=attention_mask)[0]
            return self.head(hidden, input_ids, attention_mask, given)

    stock = Headed(tiny("BertModel").config).eval()
    return stock, tk.accelerate(copy.deepcopy(stock))


@pytest.mark.parametrize("option", ["auto", True])
def test_under_a_users_forward_only_true_skips(option):
    calls = []
    stock, fast = headed(lambda h, *_: calls.append(h.shape) or h[:, 0])
    inputs = batch()
    assert_same(tk.accelerate(fast, skip_padding=option)(**inputs), stock(**inputs))
    assert len(calls) == 2  # and none on a dummy
    assert skips(fast, inputs) == (option is True)
    if option == "auto":
        (note,) = notes(fast.bert)
        assert f"runs forward ({__file__}:" in note and "skip_padding=True" in note


def notes(body):
    entry = tk.explain(body).entries[0]
    return [x for x in (*entry.swapped, *entry.left) if "padding" in x]


def test_explain_gives_the_latest_calls_reason():
    _, fast = pair("BertForSequenceClassification")
    for inputs, text in [
        (batch(), "skips padding, since the model reads only its first token"),
        (batch(padding="left"), "a sequence started with padding"),
        (batch(lengths=(21, 21, 21, 20)), "nearly full"),
        (batch() | {"output_hidden_states": True}, "hidden states or attentions were asked for"),
    ]:
        fast(**inputs)
        assert [text in x for x in notes(fast.bert)] == [True]
    fast(batch()["input_ids"])
    assert not notes(fast.bert)


@pytest.mark.parametrize("beams", [1, 2])
def test_after_generate_explain_tells_of_the_prompt(beams):
    stock, fast = family_pair("Llama", "cpu")
    fast.generate(**prompts_for(stock), max_new_tokens=3, num_beams=beams)
    assert notes(fast.model)[0].startswith("skips padding")


def test_a_refusal_has_a_place_and_no_error_of_the_samples():
    _, fast = pair("BartForSequenceClassification", **SEQ2SEQ)
    inputs = batch()
    inputs["input_ids"][:, 2] = fast.config.eos_token_id  # which the sample lacks
    fast(**inputs)
    (reason,) = tk.explain(fast).entries[0].left
    assert "modeling_bart.py:" in reason and "Error" not in reason


def test_a_layer_that_is_listed_twice_never_runs_packed():
    models, inputs = pair("BertForSequenceClassification"), batch()
    for model in models:
        model.bert.encoder.layer[1] = model.bert.encoder.layer[0]
    assert_same(models[1](**inputs).logits, models[0](**inputs).logits)
    assert notes(models[1].bert) == ["padding is computed: it runs a layer more than once"]


def test_an_encoder_that_subsamples_the_sample_to_one_token_returns_all_of_its_own():
    if not hasattr(transformers, "Nemotron3DiarizationAudioModel"):
        pytest.skip("this transformers lacks the model")
    stock, fast = pair("Nemotron3DiarizationAudioModel", num_key_value_heads=2)
    features = torch.randn(2, 64, stock.config.num_mel_bins)
    mask = (torch.arange(64) < torch.tensor([[64], [32]])).long()
    assert_same(fast(features, mask)[0], stock(features, mask)[0])


def as_library_code(monkeypatch):
    """Lets this file stand for a model that a later transformers might bring."""
    monkeypatch.setattr(libraries, "TRUSTED", libraries.TRUSTED | {__name__.partition(".")[0]})


class Gated(transformers.BertPreTrainedModel):
    def __init__(self, config, reads):
        super().__init__(config)
        self.bert, self.reads = transformers.BertModel(config), reads
        self.gate = nn.Buffer(torch.zeros(()))

    def forward(self, input_ids, attention_mask, token_type_ids, index, count):
        hidden = self.bert(input_ids, attention_mask=attention_mask)[0]
        if self.reads == "gate":
            return hidden[:, 0] + self.gate * hidden.mean(1)
        if self.reads == "types":
            return hidden[:, 0] + (hidden * token_type_ids[..., None]).sum(1)
        if self.reads == "index":
            return hidden[torch.arange(len(hidden)), index]
        if self.reads == "marker":
            return (hidden * input_ids.eq(9)[..., None]).sum(1)
        if self.reads == "late":
            return hidden[:, 0] + hidden[:, 8:].sum(1)
        return hidden[:, : count - 1].sum(1) if self.reads == "count" else hidden[:, 0]


@pytest.mark.parametrize("reads", ["first", "gate", "types", "index", "marker", "late", "count"])
def test_no_conclusion_rests_on_a_value_of_the_samples(monkeypatch, reads):
    as_library_code(monkeypatch)
    # Each has a class of its own, since models of one class may share an analysis.
    stock = type(reads, (Gated,), {})(tiny("BertModel").config, reads).eval()
    fast, inputs = tk.accelerate(copy.deepcopy(stock)), batch()
    inputs["input_ids"][:, -1] = 9
    inputs |= {"token_type_ids": torch.ones_like(inputs["input_ids"]), "count": 20}
    inputs |= {"index": torch.tensor([3, 7, 0, 20])}
    assert skips(fast, inputs) == (reads == "first")
    stock.gate.fill_(1), fast.gate.fill_(1)
    assert_same(fast(**inputs), stock(**inputs), atol=1e-4)


def test_positions_inside_an_unknown_object_are_all_computed():
    stock, fast = headed(lambda h, *_: torch.distributions.Normal(h, 1.0, validate_args=False))
    inputs = batch()
    assert_same(fast(**inputs).mean, stock(**inputs).mean)


@pytest.mark.parametrize("name", ["GPT-2", "Llama"])
def test_logits_that_are_kept_by_index(name):
    stock, fast = family_pair(name, "cpu")
    inputs = batch() | {"logits_to_keep": torch.tensor([2, 9]), "use_cache": False}
    assert_same(fast(**inputs).logits, stock(**inputs).logits)


def test_true_leaves_a_shorter_sequence_of_results_alone():
    config = transformers.FunnelConfig(
        vocab_size=50, block_sizes=[1, 1], d_model=32, n_head=2, d_head=16, d_inner=48
    )
    stock = transformers.FunnelForSequenceClassification(config).eval()
    fast, inputs = tk.accelerate(copy.deepcopy(stock), skip_padding=True), batch()
    assert_same(fast(**inputs).logits, stock(**inputs).logits)


def test_a_head_that_asks_its_body_for_hidden_states_gets_them_whole():
    stock, fast = pair("BeitBackbone", image_size=48)
    pixels = torch.randn(2, 3, 48, 48)
    assert_same(fast(pixels).feature_maps, stock(pixels).feature_maps)
