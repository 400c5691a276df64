"""The CPU inference runtimes, each with its best settings and torch's count of threads."""

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .workload import Rival, Unsupported

Forward = Callable[[dict[str, Tensor]], Any]

_FOLDER = tempfile.TemporaryDirectory(prefix="tk-exports-")


class _Logits(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        return self.model(input_ids=input_ids, attention_mask=attention_mask).logits


def _exported(name: str, load: Callable[[torch.dtype], Any]) -> str:
    """In float32, for any batch and length."""
    path = Path(_FOLDER.name, f"{name}.onnx")
    if not path.exists():
        ids = torch.arange(5, 21).view(2, 8)
        sizes = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
        model = _Logits(load(torch.float32)).eval()
        torch.onnx.export(model, (ids, (ids < 19).long()), path, dynamic_shapes=(sizes, sizes))
    return str(path)


def _arrays(inputs: dict[str, Tensor]) -> dict[str, Any]:
    return {name: x.contiguous().numpy() for name, x in inputs.items()}


def _onnx_runtime(export: Callable[[], str], dtype: torch.dtype) -> Forward:
    import onnxruntime

    if dtype != torch.float32:
        raise Unsupported
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its threads spin while it runs, and must not go on to take the next rival's cores.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(export(), options, ["CPUExecutionProvider"])
    return lambda inputs: session.run(None, _arrays(inputs))[0]


def _openvino(export: Callable[[], str], dtype: torch.dtype) -> Forward:
    import openvino

    core = openvino.Core()
    wide = dtype == torch.float32
    if not (wide or "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")):
        raise Unsupported
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "f32" if wide else "bf16",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
    }
    request = core.compile_model(export(), "CPU", settings).create_infer_request()
    return lambda inputs: request.infer(_arrays(inputs))[0]


@functools.cache
def _converted(checkpoint: str) -> str:
    from ctranslate2.converters import TransformersConverter

    return TransformersConverter(checkpoint).convert(str(Path(_FOLDER.name, checkpoint)))


def _ctranslate2_classifier(load: Callable[[torch.dtype], Any], dtype: torch.dtype) -> Forward:
    """It stops at the pooler, and is handed the real tokens alone."""
    import ctranslate2

    if dtype != torch.float32:
        raise Unsupported
    model = load(dtype)
    folder = _converted(model.name_or_path)
    encoder, head = (
        ctranslate2.Encoder(folder, intra_threads=torch.get_num_threads()),
        model.classifier,
    )

    @torch.no_grad()
    def run(inputs: dict[str, Tensor]) -> Tensor:
        rows = zip(inputs["input_ids"], inputs["attention_mask"].bool(), strict=True)
        pooled = encoder.forward_batch([ids[real].tolist() for ids, real in rows]).pooler_output
        return head(torch.as_tensor(np.asarray(pooled)))

    return run


def classifiers(
    name: str, dtype: torch.dtype, load: Callable[[torch.dtype], Any]
) -> dict[str, Callable[[], Forward]]:
    export = functools.partial(_exported, name, load)
    return {
        "ONNX Runtime": lambda: _onnx_runtime(export, dtype),
        "OpenVINO": lambda: _openvino(export, dtype),
        "CTranslate2": lambda: _ctranslate2_classifier(load, dtype),
    }


def generator(checkpoint: str, prompts: dict[str, Tensor], new_tokens: int) -> Rival:
    import ctranslate2
    from transformers import AutoTokenizer

    engine = ctranslate2.Generator(
        _converted(checkpoint), compute_type="float32", intra_threads=torch.get_num_threads()
    )
    tokenizer = AutoTokenizer.from_pretrained(checkpoint)
    words = [tokenizer.convert_ids_to_tokens(ids) for ids in prompts["input_ids"].tolist()]
    # Without the prompt in its result, it reads the prompt in one pass.
    options = {"end_token": [], "max_length": new_tokens, "include_prompt_in_result": False}
    return Rival(
        lambda: engine.generate_batch(words, **options),
        lambda results: [result.sequences_ids[0] for result in results],
    )


def translator(checkpoint: str, prompts: dict[str, Tensor], new_tokens: int) -> Rival:
    import ctranslate2
    from transformers import AutoTokenizer

    engine = ctranslate2.Translator(
        _converted(checkpoint), compute_type="float32", intra_threads=torch.get_num_threads()
    )
    tokenizer = AutoTokenizer.from_pretrained(checkpoint)
    words = [tokenizer.convert_ids_to_tokens(ids) for ids in prompts["input_ids"].tolist()]
    options = {"end_token": [], "max_decoding_length": new_tokens, "beam_size": 1}
    return Rival(
        lambda: engine.translate_batch(words, **options),
        lambda results: [tokenizer.convert_tokens_to_ids(x.hypotheses[0]) for x in results],
    )


def transcriber(checkpoint: str, features: Tensor, config: Any, new_tokens: int) -> Rival:
    import ctranslate2

    engine = ctranslate2.models.Whisper(
        _converted(checkpoint), compute_type="float32", intra_threads=torch.get_num_threads()
    )
    sound = ctranslate2.StorageView.from_array(features.numpy())
    prompt = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
    # It gives half of `max_length` to the prompt.
    options = {"max_length": 2 * new_tokens, "beam_size": 1, "suppress_blank": False}
    return Rival(
        lambda: engine.generate(sound, [prompt], suppress_tokens=config.suppress_tokens, **options),
        lambda results: [result.sequences_ids[0] for result in results],
    )
