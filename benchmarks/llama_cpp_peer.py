"""llama.cpp as a rival in greedy generation, on a Llama's weights in one of its own formats."""

import ctypes
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .workload import Rival

_FOLDER = tempfile.TemporaryDirectory(prefix="tk-gguf-")
_CONTEXT = 256


def _with_neighbouring_pairs(weight: Tensor, heads: int) -> Tensor:
    """llama.cpp turns a head's neighbouring features, where transformers turns its two halves."""
    return weight.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)


def _write(model: Any, path: Path) -> None:
    """In bfloat16, and with no vocabulary, since the rivals exchange only tokens' numbers."""
    import gguf

    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    turned = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}
    for name, weight in model.named_parameters():
        x, own_name = weight.detach(), names.get_name(name, try_suffixes=[".weight"])
        if heads := turned.get(name.split(".")[-2]):
            x = _with_neighbouring_pairs(x, heads)
        if x.dim() == 1:
            writer.add_tensor(own_name, x.float().numpy())
        else:
            raw = x.bfloat16().view(torch.uint8).numpy()
            writer.add_tensor(own_name, raw, raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def converted(model: Any, kind: str) -> Path:
    """`kind` is "BF16", "Q8_0" or "Q4_0"."""
    import llama_cpp

    whole, path = (Path(_FOLDER.name, f"{model.num_parameters()}-{x}.gguf") for x in ("BF16", kind))
    if not whole.exists():
        _write(model, whole)
    if not path.exists():
        options = llama_cpp.llama_model_quantize_default_params()
        options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
        if llama_cpp.llama_model_quantize(bytes(whole), bytes(path), ctypes.byref(options)):
            raise RuntimeError(f"llama.cpp could not quantise to {kind}")
    return path


def generator(path: Path, prompt: Tensor, new_tokens: int, read: Any) -> Rival:
    """Its own sampler would only add to its time, so the likeliest token is picked here."""
    import llama_cpp

    threads = torch.get_num_threads()
    engine = llama_cpp.Llama(
        str(path), n_ctx=_CONTEXT, n_threads=threads, n_threads_batch=threads, verbose=False
    )

    def run() -> Tensor:
        engine.reset()
        tokens = prompt[0].tolist()
        for _ in range(new_tokens):
            engine.eval(tokens[engine.n_tokens :])
            logits = llama_cpp.llama_get_logits_ith(engine.ctx, -1)
            tokens.append(int(np.ctypeslib.as_array(logits, (engine.n_vocab(),)).argmax()))
        return torch.tensor([tokens])

    return Rival(run, read)
