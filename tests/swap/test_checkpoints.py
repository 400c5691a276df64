"""Real weights from the Hugging Face hub, on real text."""

import pytest
import torch
import transformers

import transformer_kernels as tk

from ..support.models import run

pytestmark = pytest.mark.slow
CHECKPOINTS = ["google-bert/bert-base-uncased", "FacebookAI/roberta-base"]


def texts(tokenizer):
    sentences = ["The capital of France is {}.", "{}!", "She opened the {} and walked in. " * 9]
    filled = [sentence.format(tokenizer.mask_token) for sentence in sentences]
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
