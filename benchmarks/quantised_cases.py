"""Workloads of models that torchao or bitsandbytes has quantised, as transformers loads them."""

import functools
import importlib.util
import tempfile
from typing import Any

import torch
from torch import Tensor

import transformer_kernels as tk
from transformer_kernels.bench import batches
from transformer_kernels.bench.batches import Shape
from transformer_kernels.engine.quantised import is_read, unpack

from . import llama_cpp_peer
from .model_cases import infer, load, with_lora
from .workload import DEVICE, EAGER, ON_GPU, OURS, Rival, Workload

_LIBRARIES = {"bf16": "torch", "int8": "torchao", "NF4": "bitsandbytes"}
INSTALLED = [kind for kind, name in _LIBRARIES.items() if importlib.util.find_spec(name)]
LLAMA_CPP_FORMATS = {"bf16": "BF16", "int8": "Q8_0", "NF4": "Q4_0"}
_FOLDER = tempfile.TemporaryDirectory(prefix="tk-quantised-")


@functools.cache
def _checkpoint(name: str) -> str:
    """transformers quantises only while it loads."""
    load(name, torch.bfloat16).save_pretrained(folder := f"{_FOLDER.name}/{name}")
    return folder


def _loaded(name: str, kind: str, dtype: torch.dtype = torch.bfloat16) -> Any:
    """Each rival loads its own, since bitsandbytes may repack a weight when it is called."""
    import transformers

    config = None
    if kind == "int8":
        from torchao.quantization import Int8WeightOnlyConfig

        config = transformers.TorchAoConfig(Int8WeightOnlyConfig(set_inductor_config=False))
    elif kind == "NF4":
        config = transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=dtype,
        )
    return transformers.AutoModelForCausalLM.from_pretrained(
        _checkpoint(name), dtype=dtype, quantization_config=config, device_map=DEVICE
    )


def _weight_bytes(model: Any) -> int:
    parts = (unpack(x).tensors if is_read(x) else [x] for x in model.parameters())
    return sum(x.nbytes for tensors in parts for x in tensors if x is not None)


def generation(name: str, kind: str, new_tokens: int = 64) -> Workload:
    fast = tk.accelerate(_loaded(name, kind), cuda_graphs=ON_GPU)
    prompts, dense = batches.make_prompts(fast, Shape.parse("1x32")), _loaded(name, "bf16")
    judge = _loaded(name, "bf16", torch.float32)

    @torch.no_grad()
    def read(tokens: Tensor) -> Tensor:
        """How likely the unquantised model finds each token, beside its likeliest."""
        logits = judge(tokens[:, :-1]).logits[:, -new_tokens:]
        return (logits.gather(2, tokens[:, -new_tokens:, None])[..., 0] - logits.amax(2)).exp()

    def entry(model: Any) -> Rival:
        options = batches.greedy_settings(model, new_tokens)
        run = functools.partial(model.generate, **prompts, **options)
        return Rival(torch.inference_mode()(run), read)

    rivals = {EAGER: lambda: entry(_loaded(name, kind)), OURS: lambda: entry(fast)}
    sizes = {OURS: lambda: _weight_bytes(fast)}
    if not ON_GPU:
        file = functools.partial(llama_cpp_peer.converted, dense, LLAMA_CPP_FORMATS[kind])
        given = prompts["input_ids"], new_tokens, read
        peer = f"llama.cpp {LLAMA_CPP_FORMATS[kind]}"
        rivals[peer] = lambda: llama_cpp_peer.generator(file(), *given)
        sizes[peer] = lambda: file().stat().st_size
    facts: dict[str, Any] = {"bytes": new_tokens * _weight_bytes(fast), "only_reads": True}
    items = (new_tokens, "tokens")
    return Workload(
        rivals, torch.bfloat16, items=items, random=True, weighed=(), sizes=sizes, rounds=7, **facts
    )


def prompt(name: str, kind: str, tokens: int) -> Workload:
    """As `generate` runs it, with a cache and the last token's logits."""

    def entry(kind: str) -> Rival:
        model = tk.accelerate(_loaded(name, kind))
        torch.manual_seed(0)
        inputs = batches.make_prompts(model, Shape.parse(f"1x{tokens}")) | {"logits_to_keep": 1}
        return Rival(lambda: infer(model, inputs).past_key_values.layers[-1].values)

    rivals = {"unquantised": lambda: entry("bf16"), OURS: lambda: entry(kind)}
    return Workload(rivals, torch.bfloat16, items=(tokens, "tokens"), random=True, weighed=())


def qlora(name: str, dtype: torch.dtype, batch: str) -> Workload:
    """Forward, backward and AdamW's step, with LoRA on every projection."""
    shape = Shape.parse(batch)

    def entry(is_ours: bool) -> Rival:
        torch.manual_seed(0)
        model = _loaded(name, "NF4", dtype)
        inputs = batches.make_batch(model, shape, labels=True) | {"use_cache": False}
        model = with_lora(model).train()
        model = tk.accelerate(model, fused_loss=True) if is_ours else model
        weights = [x for x in model.parameters() if x.requires_grad]
        optimiser = torch.optim.AdamW(weights, lr=1e-6, fused=True)

        def step() -> Tensor:
            with torch.autocast(DEVICE.type, dtype, enabled=dtype != torch.float32):
                loss = model(**inputs).loss
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()
            return loss.detach()

        return Rival(step)

    rivals = {EAGER: lambda: entry(False), OURS: lambda: entry(True)}
    return Workload(rivals, dtype, tolerance=10, items=(sum(shape.lengths), "tokens"))
