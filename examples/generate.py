"""Continues a few prompts with GPT-2, stock and accelerated, and compares the text and the time."""

import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import transformer_kernels as tk

NAME = "openai-community/gpt2"
PROMPTS = ["The fastest way to learn a language is", "In 1969, the first people to"]
NEW_TOKENS = 40

on_gpu = torch.cuda.is_available()
tokenizer = AutoTokenizer.from_pretrained(NAME, padding_side="left")
tokenizer.pad_token = tokenizer.eos_token
model = AutoModelForCausalLM.from_pretrained(NAME).to("cuda" if on_gpu else "cpu")
inputs = tokenizer(PROMPTS, padding=True, return_tensors="pt").to(model.device)


def generate(label: str) -> list[str]:
    for _ in range(2):  # the first call warms up
        start = time.perf_counter()
        tokens = model.generate(
            **inputs, max_new_tokens=NEW_TOKENS, pad_token_id=tokenizer.pad_token_id
        )
    texts = tokenizer.batch_decode(tokens, skip_special_tokens=True)
    print(
        f"{label}: {len(texts) * NEW_TOKENS / (time.perf_counter() - start):.0f} tokens per second"
    )
    return texts


stock = generate("stock")
tk.accelerate(model, cuda_graphs=on_gpu)  # on a GPU, each step is then one replay
ours = generate("accelerated")
print(*ours, sep="\n---\n")
print("The texts are the same." if ours == stock else "The texts DIFFER.")
