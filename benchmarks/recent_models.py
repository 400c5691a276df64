"""Mixtures of experts and other recent architectures, at any width and depth."""

from typing import Any

import torch
import transformers

from .workload import DEVICE

VOCABULARY = 2048  # so small that the head does not hide the layers
_HEAD = 64
CLASSES = {
    "Qwen3-MoE": "Qwen3MoeForCausalLM",
    "Mixtral": "MixtralForCausalLM",
    "OLMoE": "OlmoeForCausalLM",
    "GLM-4": "Glm4ForCausalLM",
    "GLM-4-MoE": "Glm4MoeForCausalLM",
    "gpt-oss": "GptOssForCausalLM",
    "DeepSeek-V3": "DeepseekV3ForCausalLM",
    "Llama 4": "Llama4ForCausalLM",
    "Gemma 4": "Gemma4ForCausalLM",
    "Qwen3.5": "Qwen3_5ForCausalLM",
    "Qwen3.5-MoE": "Qwen3_5MoeForCausalLM",
    "Cohere": "CohereForCausalLM",
    "GPT-J": "GPTJForCausalLM",
    "Bloom": "BloomForCausalLM",
    "NLLB": "M2M100ForConditionalGeneration",
}


def _settings(name: str, width: int, layers: int) -> dict[str, Any]:
    """A token takes 8 of 32 experts, each half as wide as the model."""
    heads, expert = width // _HEAD, width // 2
    plain = {"hidden_size": width, "num_hidden_layers": layers, "num_attention_heads": heads}
    dense = plain | {"num_key_value_heads": max(heads // 4, 1), "head_dim": _HEAD}
    dense |= {"intermediate_size": 3 * width}
    sparse = dense | {"num_local_experts": 32, "num_experts_per_tok": 8}
    sparse |= {"intermediate_size": expert}
    mixed = sparse | {"intermediate_size": 3 * width, "moe_intermediate_size": expert}
    # Qwen3.5 has three recurrent layers before each of attention. A shallow one keeps both kinds.
    recurrent = {"full_attention_interval": min(layers, 4), "linear_num_value_heads": heads}
    recurrent |= {"linear_num_key_heads": max(heads // 2, 1)}
    recurrent |= {"linear_key_head_dim": _HEAD, "linear_value_head_dim": _HEAD}
    latent = {"num_key_value_heads": heads, "q_lora_rank": expert, "kv_lora_rank": width // 4}
    latent |= {"qk_nope_head_dim": _HEAD, "qk_rope_head_dim": _HEAD // 2, "v_head_dim": _HEAD}
    gemma = {"layer_types": ["sliding_attention", "full_attention"] * (layers // 2)}
    gemma |= {"num_kv_shared_layers": 2 * (layers >= 4), "global_head_dim": 2 * _HEAD}
    gemma |= {"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": width // 8}
    halves = {"layers": layers, "attention_heads": heads, "ffn_dim": 4 * width, "layerdrop": 0.0}
    both = {f"{half}_{key}": x for half in ("encoder", "decoder") for key, x in halves.items()}
    return {
        "Qwen3-MoE": mixed,
        "Mixtral": sparse,
        "OLMoE": sparse | {"num_key_value_heads": heads},
        "GLM-4": dense,
        "GLM-4-MoE": mixed | {"first_k_dense_replace": 0},
        "gpt-oss": sparse,
        "DeepSeek-V3": mixed | latent | {"first_k_dense_replace": 0, "head_dim": _HEAD // 2},
        "Llama 4": sparse | {"num_experts_per_tok": 1, "intermediate_size_mlp": 3 * width},
        "Gemma 4": dense | gemma,
        "Qwen3.5": dense | recurrent,
        "Qwen3.5-MoE": mixed
        | recurrent
        | {"num_experts": 32, "shared_expert_intermediate_size": expert},
        "Cohere": dense,
        "GPT-J": plain | {"rotary_dim": _HEAD // 4},
        "Bloom": plain,
        "NLLB": both | {"d_model": width},
    }[name]


def build(
    name: str,
    width: int = 1024,
    layers: int = 2,
    dtype: torch.dtype = torch.float32,
    **settings: Any,
) -> Any:
    """With random weights, in eval mode. The width is a multiple of 64."""
    cls = getattr(transformers, CLASSES[name])
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
    config = cls.config_class(**_settings(name, width, layers) | tokens | settings)
    with DEVICE:
        return cls(config).to(dtype).eval()
