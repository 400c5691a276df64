"""Real weights from the Hugging Face hub, on real text."""

import pytest
import torch
import transformers

import transformer_kernels as tk
from transformer_kernels.bench.memory import saved_bytes

from ..support.models import Kernels, plans_run, run
from .test_decoding_loop import check_tokens

pytestmark = pytest.mark.slow
CHECKPOINTS = ["google-bert/bert-base-uncased", "FacebookAI/roberta-base"]


def texts(tokenizer):
    sentences = ["The capital of France is {}.", "{}!", "She opened the {} and walked in. " * 9]
    filled = [sentence.replace("{}", tokenizer.mask_token) for sentence in sentences]
    return dict(tokenizer(filled, padding=True, return_tensors="pt"))


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_fills_in_the_mask(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = tk.accelerate(transformers.AutoModelForMaskedLM.from_pretrained(name))
    inputs = texts(tokenizer)
    outputs, kernels = run(model, inputs)
    assert kernels["attention_forward"] == kernels["feed_forward_forward"] == 12
    guess = outputs.logits[0, inputs["input_ids"][0] == tokenizer.mask_token_id].argmax()
    assert tokenizer.decode(guess).strip().lower() == "paris"
    assert (result := tk.verify(model, **inputs)).ok, result


@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_classifier_skips_padding(name, weights):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name, dtype=weights)
    inputs = texts(transformers.AutoTokenizer.from_pretrained(name))
    assert run(tk.accelerate(model), inputs)[1]["packed_attention_forward"] == 12
    assert (result := tk.verify(model, **inputs)).ok, result


def stock_and_fast(auto, name):
    return [
        f(auto.from_pretrained(name, dtype=torch.float32)) for f in (lambda m: m, tk.accelerate)
    ]


@pytest.mark.parametrize(
    ("auto", "name"),
    [
        (transformers.AutoModelForCausalLM, "openai-community/openai-gpt"),
        (transformers.AutoModelForCausalLM, "openai-community/gpt2"),
        (transformers.AutoModelForCausalLM, "HuggingFaceTB/SmolLM2-135M-Instruct"),
        (transformers.AutoModelForSeq2SeqLM, "google-t5/t5-small"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_generates_the_same_text(auto, name):
    stock, fast = stock_and_fast(auto, name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    inputs = dict(
        tokenizer("translate English to German: The house is small.", return_tensors="pt")
    )
    with Kernels() as kernels:
        ours = fast.generate(**inputs, max_new_tokens=8, do_sample=False)
    assert kernels.calls["attention_forward"] and kernels.calls["feed_forward_forward"]
    assert torch.equal(ours, stock.generate(**inputs, max_new_tokens=8, do_sample=False))
    assert (result := tk.verify(fast, **inputs, labels=inputs["input_ids"])).ok, result

    tokenizer.pad_token = tokenizer.pad_token or tokenizer.unk_token
    side = "right" if stock.config.is_encoder_decoder else "left"
    texts = ["translate English to French: It rains.", "The", "Once upon a time, there was"]
    batch = tokenizer(texts, padding=True, padding_side=side, return_tensors="pt")
    for samples in (False, True) if "openai-gpt" not in name else ():  # GPT-1 has no cache
        check_tokens(stock, fast, batch, max_new_tokens=40, do_sample=samples)


@pytest.mark.parametrize("labels", [False, True])
def test_verify_is_sharp_on_a_left_padded_batch_in_16_bits(labels):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    texts = ["One two three four five six", "It was the best of times, it was the worst of times"]
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    spread = model(**batch).logits[batch.attention_mask == 1].std()
    if labels:
        batch["labels"] = batch.input_ids.masked_fill(batch.attention_mask.cumsum(1) < 2, -100)
    assert (result := tk.verify(model, **batch, gradients=True)).ok, result
    assert {x.name: x.rms_limit for x in result.comparisons}["logits"] < spread / 5


def test_verify_is_sharp_on_logits_that_lie_far_from_zero():
    name = "openai-community/gpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    batch = tokenizer("It was the best of times, it was the worst of times", return_tensors="pt")
    spread = model(**batch).logits.float().std(dim=-1).mean()
    assert (result := tk.verify(model, **batch)).ok, result
    assert {x.name: x.rms_limit for x in result.comparisons}["logits, centred"] < spread / 5


def test_verify_passes_a_word_or_two_in_16_bits():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    for text in ("No", "Yes", "Good morning", "Bonjour", "I am", "Thank you"):
        assert (result := tk.verify(model, **tokenizer(text, return_tensors="pt"))).ok, result


def test_whisper_gives_the_same_transcripts():
    stock, fast = stock_and_fast(transformers.AutoModelForSpeechSeq2Seq, "openai/whisper-tiny")
    inputs = {"input_features": torch.randn(2, 80, 3000)}
    for options in ({}, {"temperature": 0.8}, {"return_timestamps": True}):
        check_tokens(stock, fast, inputs, max_new_tokens=30, **options)


@pytest.mark.parametrize(
    ("name", "inputs"),
    [
        ("google/vit-base-patch16-224", lambda: {"pixel_values": torch.randn(1, 3, 224, 224)}),
        (
            "openai/whisper-tiny",
            lambda: {
                "input_features": torch.randn(1, 80, 3000),
                "decoder_input_ids": torch.tensor([[50258, 50259, 50359, 50363, 440]]),
            },
        ),
    ],
    ids=["ViT", "Whisper"],
)
def test_images_and_speech(name, inputs):
    model, given = tk.accelerate(transformers.AutoModel.from_pretrained(name)), inputs()
    kernels = run(model, given)[1]
    assert kernels["attention_forward"] == 12 and kernels["feed_forward_forward"] in (8, 12)
    assert (result := tk.verify(model, **given)).ok, result


@pytest.mark.parametrize("skip_padding", ["auto", True])
def test_sentence_transformers(skip_padding):
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
    sentences = ["A short one.", "A rather longer sentence, " * 9, "Hi"]
    expected = model.encode(sentences)
    with Kernels() as kernels, tk.backend("native"):
        ours = tk.accelerate(model, skip_padding=skip_padding).encode(sentences)
    assert kernels.calls["packed_attention_forward"] == 6
    assert (result := tk.verify(model, model.preprocess(sentences))).ok, result
    torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-5)


def test_mpnet_embeddings_skip_their_padding():
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer("sentence-transformers/all-mpnet-base-v2")
    sentences = ["A short one.", "A rather longer sentence, " * 9, "Hi"]
    expected = model.encode(sentences)
    with plans_run() as ran:
        ours = tk.accelerate(model).encode(sentences)
    assert [x.shape[0] for x in ran] == [1] * 11 + [3]
    torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-5)


def test_gpt2_saves_a_quarter_of_the_bytes_for_its_backward_pass():
    model = transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2").train()
    tokens = torch.randint(50257, (1, 1024))
    stock = saved_bytes(lambda: model(tokens, labels=tokens), model.parameters())
    tk.accelerate(model, fused_loss=True)
    assert saved_bytes(lambda: model(tokens, labels=tokens), model.parameters()) <= stock / 4
