"""A model of each supported family from its config, with a batch for it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import signals


class Family(NamedTuple):
    model: str  # a class of transformers
    real: dict[str, Any]  # settings besides the config's defaults, at a real width


_TEXT = {"vocab_size": 8000}
_SEQ2SEQ = {"d_model": 512, "encoder_attention_heads": 8, "decoder_attention_heads": 8}
_SEQ2SEQ |= {"encoder_ffn_dim": 2048, "decoder_ffn_dim": 2048, **_TEXT}
_FORECAST = {"context_length": 256, "prediction_length": 24}
_LLAMA = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "head_dim": 64}
_LLAMA |= {"num_key_value_heads": 3, **_TEXT}
_BASE = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12, **_TEXT}
FAMILIES = {
    "BERT": Family("BertForSequenceClassification", _TEXT),
    "RoBERTa": Family("RobertaForSequenceClassification", _TEXT),
    "DistilBERT": Family("DistilBertForSequenceClassification", _TEXT),
    "ELECTRA": Family("ElectraForSequenceClassification", _TEXT),
    "MPNet": Family("MPNetForSequenceClassification", _TEXT),
    "ModernBERT": Family(
        "ModernBertForSequenceClassification", {"cls_token_id": 0, "sep_token_id": 2, **_TEXT}
    ),
    "GPT-1": Family("OpenAIGPTLMHeadModel", _TEXT),
    "GPT-2": Family("GPT2LMHeadModel", _TEXT),
    "GPT-NeoX": Family("GPTNeoXForCausalLM", _BASE),
    "OPT": Family("OPTForCausalLM", _TEXT),
    "Llama": Family("LlamaForCausalLM", _LLAMA),
    "Mistral": Family("MistralForCausalLM", _LLAMA),
    "Qwen2": Family("Qwen2ForCausalLM", _LLAMA),
    "Qwen3": Family("Qwen3ForCausalLM", _LLAMA),
    "Gemma 2": Family("Gemma2ForCausalLM", _LLAMA | {"num_attention_heads": 6}),
    "Gemma 3": Family("Gemma3ForCausalLM", _LLAMA | {"num_attention_heads": 6}),
    "Phi-3": Family("Phi3ForCausalLM", _LLAMA),
    "BART": Family("BartForConditionalGeneration", _SEQ2SEQ),
    "Marian": Family("MarianMTModel", _SEQ2SEQ),
    "T5": Family("T5ForConditionalGeneration", _TEXT),
    "Whisper": Family("WhisperForConditionalGeneration", {"max_source_positions": 300, **_TEXT}),
    "ViT": Family("ViTForImageClassification", {}),
    "DINOv2": Family("Dinov2ForImageClassification", {"image_size": 224}),
    "CLIP": Family("CLIPVisionModelWithProjection", {}),
    "SigLIP": Family("SiglipVisionModel", {}),
    "PatchTST": Family(
        "PatchTSTForPrediction",
        {"num_input_channels": 7, "patch_length": 16, "patch_stride": 8, **_FORECAST},
    ),
    "TimeSeriesTransformer": Family(
        "TimeSeriesTransformerForPrediction", {"num_time_features": 2, **_FORECAST}
    ),
}
_LAYER_COUNTS = ("num_hidden_layers", "encoder_layers", "decoder_layers", "num_decoder_layers")
_TOKENS = {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 0}


def build(name: str, layers: int = 2, **settings: Any) -> Any:
    """With random weights, in eval mode. `settings` replace the family's own."""
    import transformers

    cls = getattr(transformers, FAMILIES[name].model)
    counts = {key: layers for key in _LAYER_COUNTS if hasattr(cls.config_class(), key)}
    return cls(cls.config_class(**FAMILIES[name].real | counts | _TOKENS | settings)).eval()


def inputs_for(model: Any, batch: int, length: int, left: bool = False) -> dict[str, Tensor]:
    """With labels. Text has lengths from half to all of `length`; the others use the config's."""
    config = model.config
    inputs: dict[str, Tensor] = {}
    if model.main_input_name == "pixel_values":
        inputs = signals.images(config, batch)
        if type(model).__name__.endswith("Classification"):
            inputs["labels"] = torch.arange(batch) % 2
    elif model.main_input_name == "past_values":
        inputs = signals.series(config, batch, future=True)
    else:
        real = torch.arange(length) < torch.linspace(length, length / 2, batch)[:, None]
        real = real.flip(1) if left else real
        ids = torch.randint(3, config.vocab_size, real.shape).masked_fill(~real, 1)
        classifies = type(model).__name__.endswith("Classification")
        inputs["labels"] = torch.arange(batch) % 2 if classifies else ids.masked_fill(~real, -100)
        if model.main_input_name == "input_features":
            inputs |= signals.spectrograms(config, batch, length)
        else:
            inputs |= {"input_ids": ids, "attention_mask": real.long()}
        if getattr(config, "is_encoder_decoder", False):
            inputs |= {"decoder_input_ids": ids, "decoder_attention_mask": real.long()}
    return {
        name: x.to(model.device, model.dtype if x.is_floating_point() else None)
        for name, x in inputs.items()
    }


def loss_of(outputs: Any) -> Tensor:
    """A model with no loss of its own is trained to shrink its first output."""
    return outputs["loss"] if "loss" in outputs else outputs[0].float().square().mean()
