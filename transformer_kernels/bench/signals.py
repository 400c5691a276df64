"""Random images, sound and time series, of the sizes that a config of transformers calls for."""

from typing import Any

import torch
from torch import Tensor

_USUAL_IMAGE_SIZE = 224
_USUAL_FEATURES = 80


def images(config: Any, batch: int) -> dict[str, Tensor]:
    config = getattr(config, "vision_config", None) or getattr(config, "encoder", None) or config
    size = getattr(config, "image_size", _USUAL_IMAGE_SIZE)
    frames = [config.num_frames] if hasattr(config, "num_frames") else []
    sides = size if isinstance(size, (tuple, list)) else (size, size)
    return {"pixel_values": torch.randn(batch, *frames, getattr(config, "num_channels", 3), *sides)}


def spectrograms(config: Any, batch: int, length: int) -> dict[str, Tensor]:
    """Whisper takes one length only, and puts the time last."""
    if hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        shape = (config.num_mel_bins, 2 * config.max_source_positions)
    else:
        names = ("input_feat_per_channel", "feature_projection_input_dim", "num_mel_bins")
        shape = (
            length,
            next((getattr(config, x) for x in names if hasattr(config, x)), _USUAL_FEATURES),
        )
    return {"input_features": torch.randn(batch, *shape)}


def sound(config: Any, batch: int, length: int) -> dict[str, Tensor]:
    """A waveform that makes about `length` positions. AST's input is a spectrogram by this name."""
    if hasattr(config, "num_mel_bins"):
        return {"input_values": torch.randn(batch, config.max_length, config.num_mel_bins)}
    return {
        "input_values": torch.randn(batch, length * getattr(config, "inputs_to_logits_ratio", 320))
    }


def series(config: Any, batch: int, future: bool) -> dict[str, Tensor]:
    """With `future`, the values to forecast too. A forecaster with a decoder always reads them."""
    if not hasattr(config, "lags_sequence"):
        channels = [config.num_input_channels] if hasattr(config, "num_input_channels") else []
        inputs = {"past_values": torch.randn(batch, config.context_length, *channels)}
        if future:
            inputs["future_values"] = torch.randn(batch, config.prediction_length, *channels)
        return inputs
    inputs, history = {}, config.context_length + max(config.lags_sequence)
    channels = [config.input_size] * (config.input_size > 1)
    features = config.num_time_features + config.num_dynamic_real_features
    for name, steps in (("past", history), ("future", config.prediction_length)):
        inputs[f"{name}_values"] = torch.randn(batch, steps, *channels)
        inputs[f"{name}_time_features"] = torch.randn(batch, steps, features)
    inputs["past_observed_mask"] = torch.ones(batch, history, *channels)
    if count := config.num_static_categorical_features:
        inputs["static_categorical_features"] = torch.zeros(batch, count, dtype=torch.long)
    if count := config.num_static_real_features:
        inputs["static_real_features"] = torch.randn(batch, count)
    return inputs
