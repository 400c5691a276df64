"""The speeds that we aim for, and how each is read off a row of results."""

import re
from collections.abc import Callable
from typing import NamedTuple

Measure = Callable[[dict], float]


class Target(NamedTuple):
    group: str
    rows: str | None  # a regular expression for the work, or None for the group's worst row
    against: str
    measure: Measure
    least: float
    is_share: bool = False


def times(row: dict, pattern: str = "") -> dict[str, float]:
    """Of the peers that ran and whose names match."""
    peers = {name: ms for name, ms in row["ms"].items() if not re.match("our|LSTM", name)}
    return {k: ms for k, ms in peers.items() if not isinstance(ms, str) and re.match(pattern, k)}


def over(peers: str, ours: str = "ours") -> Measure:
    return lambda row: min(times(row, peers).values(), default=float("nan")) / row["ms"][ours]


def _over_all(peers: str) -> Measure:
    """Eager alone is no field of peers."""
    return lambda row: over(peers)(row) if times(row, "(?!eager)") else float("nan")


def _share(row: dict) -> float:
    return row.get("share_of_peak", float("nan"))


def _saved(row: dict) -> float:
    return row["saved_mb"]["eager"] / row["saved_mb"]["ours"]


def _memory_beside_liger(row: dict) -> float:
    return row["peak_mb"].get("Liger", float("nan")) / row["peak_mb"]["ours"]


def _less_memory(row: dict) -> float:
    return row["peak_mb"]["eager"] / row["peak_mb"]["ours"]


# A card has the CPU's targets, until one has been timed.
_BACKEND = [
    Target("backend", r"GPT, \d+ x (256|1024), fp32", "eager", over("eager$"), 2.3),
    Target("backend", r"(GPT, \d+ x (256|1024)|Flux.*), fp32", "compile", over("compile"), 2.0),
    Target("backend", r"(GPT, \d+ x (256|1024)|Flux.*), bf16", "compile", over("compile"), 1.1),
    Target("backend", "GPT, 1 x 2048", "eager's peak memory", _less_memory, 3.0),
    Target("backend", "One tiny layer", "compile", over("compile"), 1.0),
]
CPU = [
    Target("inference", r"BERT-base, . x 128,", "the fastest peer", _over_all(""), 1.0),
    Target(
        "inference",
        "BERT-base, 8 x 16-256",
        "the fastest on the padded batch",
        _over_all("(?!.*unpadded|CTranslate2)"),
        1.9,
    ),
    Target("inference", "BERT-base, 1 x 32, fp32", "the fastest peer", _over_all(""), 1.2),
    Target("inference", "BERT-base, 1 x 32, bf16", "the fastest peer", _over_all(""), 1.05),
    Target("inference", "BERT-base, 1 x 32, fp32", "OpenVINO", over("OpenVINO$"), 1.25),
    Target("inference", "BERT-base, 8 x 128, fp32", "OpenVINO", over("OpenVINO$"), 1.1),
    Target("inference", "BERT-base, 8 x 16-256, fp32", "OpenVINO", over("OpenVINO$"), 2.15),
    Target("inference", "DistilBERT|ModernBERT|MPNet", "eager", over("eager$"), 3.5),
    Target("training", "Qwen3", "eager", over("eager$"), 5.0),
    Target("training", "Llama, 4 layers, LoRA", "eager", over("eager$"), 2.0),
    Target("training", "SmolLM2", "compile", over("compile"), 1.5),
    Target("training", "SmolLM2", "the peak", _share, 0.8, True),
    Target("families", None, "eager, in the worst row", over("eager$"), 1.0),
    Target("fine_tuning", None, "eager, in the worst row", over("eager$"), 1.0),
    Target("fine_tuning", "TRL's (SFT|DPO)", "eager", over("eager$"), 1.6),
    Target("fine_tuning", "TRL's GRPO", "eager", over("eager$"), 2.2),
    Target("fine_tuning", "sentence-transformers", "eager", over("eager$"), 3.2),
    Target("interfaces", None, "eager, in the worst row", over("eager$"), 1.0),
    Target("host", ".*inference", "eager", over("eager$"), 3.0),
    Target("host", ".*training", "eager", over("eager$"), 2.0),
    Target("feed_forward", "GELU 1024 x .*fp32, forward$", "the peak", _share, 0.85, True),
    Target("attention", "4 x 12 x 512 x 64, fp32, forward$", "SDPA", over("eager"), 1.2),
    Target("attention", "4 x 12 x 512 x 64, bf16, forward$", "SDPA", over("eager"), 2.0),
    Target("few_rows", "", "the bandwidth", _share, 0.8, True),
    Target("generation", r"[GS].*, 32 .*fp32", "CTranslate2", over("CTranslate2"), 1.2),
    Target("generation", r"[GS].*, 32 ", "reading the weights", _share, 0.85, True),
    Target("generation", r"T5|Whisper|.*, (8 x|900)", "CTranslate2", over("CTranslate2"), 1.1),
    *(
        Target("recent", rows, "eager", over("eager$"), least)
        for rows, least in (
            ("Qwen3-MoE, 2 .*(prompt|generation)", 2.3),
            ("Qwen3-MoE, 2 .*training", 2.2),
            ("gpt-oss, 2 .*(prompt|training)", 1.4),
            ("gpt-oss, 2 .*generation", 2.5),
            (r"(DeepSeek-V3|Qwen3\.5|Gemma 4), 2 ", 2.0),
            (".*4 layers of 512", 1.3),
        )
    ),
    Target("quantised", ".*tokens, bf16", "llama.cpp", over("llama.cpp"), 1.2),
    Target("quantised", ".*tokens, (int8|NF4)", "llama.cpp", over("llama.cpp"), 1.1),
    Target("quantised", ".*prompt", "our own bf16", over("unquantised"), 0.9),
    Target("quantised", ".*QLoRA", "eager", over("eager$"), 2.0),
    Target("quantised", ".*QLoRA", "eager's peak memory", _less_memory, 1.0),
    *_BACKEND,
]
_SDPA, _OWN, _BOTH = "SDPA|eager$", "our own kernel", ".*forward and backward"
_DENSE = r"[\dx ]+(, causal)?, (bf|fp)\d+,"
GPU = [
    Target(
        "attention",
        r"\d+ x 12 x (512|1024) x 64, bf16, forward$",
        "the best SDPA, own kernel",
        over(_SDPA, _OWN),
        0.95,
    ),
    Target("attention", _DENSE, "the best SDPA", over(_SDPA), 0.98),
    Target("attention", ".*half padding, dropout", "the best SDPA", over(_SDPA), 2.0),
    Target("attention", f".*learned bias{_BOTH}", "SDPA", over(_SDPA), 1.3),
    Target("decode", r"\d+ x \d+ x 1 x", "the best SDPA", over(_SDPA), 0.95),
    Target("norm", "dropout", "eager", over("eager"), 1.8),
    Target("norm", "dropout", "compile", over("compile"), 1.0),
    Target("norm", ".*forward$", "a copy", _share, 0.9, True),
    Target(
        "feed_forward", f"GELU 16384 x 768 x 3072, bf16{_BOTH}", "compile", over("compile"), 1.05
    ),
    Target("inference", "BERT-base, 1 x 128, bf16, cuda_graphs", "eager", over("eager"), 4.0),
    Target(
        "inference",
        "BERT-base, 1 x 128, bf16, cuda_graphs",
        "compile with graphs",
        over("compile with"),
        1.5,
    ),
    Target("inference", "BERT-base, 32 x 102-512", "compile", over("compile"), 1.8),
    Target("training", "BERT-base, 32 x 102-512", "compile", over("compile"), 1.8),
    Target("training", "GPT-2, 16 x 1024", "eager", over("eager"), 1.35),
    Target("training", "GPT-2, 16 x 1024", "compile", over("compile"), 1.0),
    Target("training", "GPT-2, 8 x 1024", "compile", over("compile"), 1.15),
    Target("inference", "BERT-base, 1 x 128, bf16$", "eager", over("eager"), 2.5),
    Target("training", "GPT-2, 16 x 1024", "eager's saved activations", _saved, 2.0),
    Target("training", "BERT-base, 32 x 16-128", "compile", over("compile"), 2.0),
    Target("training", "Llama of 1B", "Liger and compile", over("Liger|compile"), 1.15),
    Target("training", "Llama of 1B", "Liger's peak memory", _memory_beside_liger, 1.0),
    Target("inference", "all-MiniLM", "compile", over("compile"), 2.0),
    Target("generation", "GPT-2, 32 ", "compile with graphs", over("compile with"), 3.0),
    Target("generation", "Llama of 1B, 32 ", "compile with graphs", over("compile with"), 2.0),
    Target("generation", "Llama of 1B, 32 ", "reading the weights", _share, 0.75, True),
    Target("quantised", ".*tokens, NF4", "eager", over("eager$"), 4.0),
    Target("recent", ".*training", "compile", over("compile"), 1.3),
    Target("recent", ".*generation", "reading the weights", _share, 0.7, True),
    *_BACKEND,
    *(
        Target(group, None, "eager, in the worst row", over("eager$"), 1.0)
        for group in (
            "inference",
            "training",
            "fine_tuning",
            "generation",
            "families",
            "interfaces",
        )
    ),
]
