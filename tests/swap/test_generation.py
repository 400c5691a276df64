"""`generate` gives the stock model's tokens, in memory that does not grow."""

import gc

import pytest
import torch
import transformers

import transformer_kernels as tk
from transformer_kernels.bench.families import inputs_for

from ..support import heap
from ..support.models import Kernels, attentions
from .test_families import family_pair

STATIC = {"cache_implementation": "static"}
SEARCHES = [{}, {"num_beams": 3}, STATIC, STATIC | {"num_beams": 3}]


GENERATORS = ["GPT-1", "GPT-2", "Llama", "Gemma 3", "BART", "T5", "Whisper"]
GENERATORS += [
    pytest.param(name, marks=pytest.mark.slow)
    for name in ("GPT-NeoX", "OPT", "Mistral", "Qwen2", "Qwen3", "Gemma 2", "Phi-3", "Marian")
]


def prompts_for(model, batch=3, length=8):
    """Padded on the left, unless an encoder reads them."""
    given = inputs_for(model, batch, length, left=not model.config.is_encoder_decoder)
    return {k: x for k, x in given.items() if k != "labels" and not k.startswith("decoder")}


@pytest.mark.parametrize("name", GENERATORS)
@pytest.mark.parametrize("options", SEARCHES, ids=str)
@pytest.mark.parametrize("mode", ["native", "auto"])
def test_the_same_tokens(device, name, options, mode):
    if name == "GPT-1" and "cache_implementation" in options:
        pytest.skip("it has no cache")
    stock, fast = family_pair(name, device)
    options = options | {"min_new_tokens": 6, "max_new_tokens": 6, "disable_compile": True}
    inputs = prompts_for(stock)
    with tk.backend(mode), Kernels() as kernels:
        ours = fast.generate(**inputs, **options)
    assert torch.equal(ours, stock.generate(**inputs, **options))
    # GPT-1 keeps its own attention for prompts that are padded on the left.
    ran = attentions(kernels.calls) + kernels.calls["decode_attention"]
    # From the third step on, our loop's kernels are replayed where no dispatch mode sees them.
    assert ran >= (6 if len(options) == 3 else 12) or mode == "auto" or name == "GPT-1"


@pytest.mark.parametrize("name", ["GPT-2", "Llama"])
def test_several_tokens_a_step(device, name):
    """Speculative decoding checks a run of guessed tokens against the cache in one call."""
    stock, fast = family_pair(name, device)
    ids = torch.tensor([[5, 6, 7, 8, 9] * 4], device=device)
    options = {"max_new_tokens": 12, "prompt_lookup_num_tokens": 4}
    with tk.backend("native"):
        assert torch.equal(fast.generate(ids, **options), stock.generate(ids, max_new_tokens=12))


@pytest.mark.parametrize("cuda_graphs", [False, True])
def test_memory_beyond_the_cache_stays_flat(device, cuda_graphs):
    _, fast = family_pair("Llama", device, options={"cuda_graphs": cuda_graphs})
    cache, token = transformers.StaticCache(fast.config, 2100), torch.tensor([[5]], device=device)

    @torch.no_grad()
    def steps(count, sample=lambda: None):
        for _ in range(count):
            fast(token, past_key_values=cache)
        sample()

    steps(100)
    gc.collect()
    objects = len(gc.get_objects())
    grown = heap.grown_bytes(lambda sample: steps(1000, sample), device)
    gc.collect()
    assert grown < 2e6 and len(gc.get_objects()) - objects < 500
