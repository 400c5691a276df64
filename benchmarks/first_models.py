"""BERT, GPT-2 and a Llama, stock against accelerated, in as little time as a GPU allows.

The rows first run side by side on shallow models, which fills Triton's cache. Then each is timed
alone, and is saved at once as a line of JSON.
"""

import argparse
import functools
import gc
import importlib
import json
import os
import sys
import time
import traceback
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import torch

import transformer_kernels as tk
from transformer_kernels.bench.result import Benchmark
from transformer_kernels.check import workers

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
_LLAMA_1B: dict[str, Any] = {  # the shape of Llama 3.2's
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}
_NEW_TOKENS = 32
_KERNELS_KEPT = 25
_COMPILING_SHARE = 0.4  # of the time
_SECONDS_FOR_A_ROW = 60


class Row(NamedTuple):
    model: str
    work: str  # inference and generation are in bf16, and training is under autocast
    batch: int
    shortest: int
    longest: int
    option: str = ""  # of `accelerate`, to turn on

    def __str__(self) -> str:
        lengths = "-".join(map(str, sorted({self.shortest, self.longest})))
        return f"{self.model} {self.work} {self.batch}x{lengths} {self.option}".strip()


# The first six have each model twice and each kind of work twice, in case the time runs out.
ROWS = [
    Row("BERT", "inference", 1, 128, 128),
    Row("BERT", "training", 32, 16, 128),
    Row("GPT-2", "generation", 1, 32, 32),
    Row("GPT-2", "training", 8, 1024, 1024, "fused_loss"),
    Row("Llama", "inference", 4, 1024, 1024),
    Row("Llama", "generation", 1, 32, 32, "cuda_graphs"),
    Row("BERT", "inference", 32, 102, 512),
    Row("BERT", "inference", 1, 128, 128, "cuda_graphs"),
    Row("Llama", "training", 2, 1024, 1024, "fused_loss"),
    Row("GPT-2", "inference", 8, 1024, 1024),
    Row("GPT-2", "generation", 1, 32, 32, "cuda_graphs"),
    Row("Llama", "generation", 1, 32, 32),
]


def _model(name: str, shallow: bool, small: bool) -> Any:
    import transformers as hf

    hf.logging.set_verbosity_error()
    kind, config = {
        "BERT": (hf.BertForSequenceClassification, hf.BertConfig()),
        "GPT-2": (hf.GPT2LMHeadModel, hf.GPT2Config()),
        "Llama": (hf.LlamaForCausalLM, hf.LlamaConfig(**_LLAMA_1B)),
    }[name]
    if shallow or small:
        config.num_hidden_layers = 2
        # Whole logits of all the rows would not fit at once. Triton compiles by the remainder.
        config.vocab_size = 2048 + config.vocab_size % 16
    if small:
        config.hidden_size = 4 * config.num_attention_heads
    return kind(config)


def _benchmark(row: Row, shallow: bool, small: bool) -> Benchmark:
    torch.manual_seed(0)
    if small:
        row = row._replace(batch=min(row.batch, 2), shortest=row.shortest // 16, longest=64)
    with DEVICE:
        model = _model(row.model, shallow, small).eval()
        lengths = torch.linspace(row.longest, row.shortest, row.batch).round()
        real = torch.arange(row.longest) < lengths[:, None]
        inputs = {"input_ids": torch.randint(5, 1000, real.shape)}
    if row.model == "BERT" or row.work == "generation":
        inputs["attention_mask"] = real.long()
    if row.work != "training":
        model.bfloat16()
    if row.option:
        tk.accelerate(model, **{row.option: True})
    measure = functools.partial(tk.benchmark, seconds=0 if shallow or small else 1.0, **inputs)
    if row.work == "generation":
        tokens = dict.fromkeys(("min_new_tokens", "max_new_tokens"), 4 if small else _NEW_TOKENS)
        return measure(model.generate, **tokens, do_sample=False, pad_token_id=0)
    uncached = {} if row.model == "BERT" else {"use_cache": False}
    if row.work == "inference":
        return measure(model, **uncached)
    labels = inputs["input_ids"][:, 0] % 2 if row.model == "BERT" else inputs["input_ids"]
    return measure(model, labels=labels, **uncached, train=True, autocast=torch.bfloat16)


def _figures(result: Benchmark) -> dict[str, Any]:
    timings = {
        name: {
            "ms": timing.ms,
            "busy_ms": timing.profile.busy_ms,
            "launches": timing.profile.launches,
            "peak_mb": timing.peak_mb,
            "kernels": [
                {"name": kernel.name[:160], "calls": kernel.calls, "ms": round(kernel.ms, 4)}
                for kernel in timing.profile.kernels[:_KERNELS_KEPT]
            ],
        }
        for name, timing in result.timings.items()
    }
    fault = {} if result.ok else {"fault": f"the answers differ:\n{result.verification}"}
    return {"hardware": result.hardware, "speed_up": result.speed_up, "timings": timings, **fault}


def in_worker(shallow: bool, small: bool, row: Row) -> dict[str, Any]:
    # A kernel that fails its self-check only warns, and the row would then time torch's ops.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        try:
            found = _figures(_benchmark(row, shallow, small))
        except Exception:
            found = {"fault": traceback.format_exc()[-3000:]}
    if ours := sorted({str(x.message) for x in caught if "transformer_kernels" in str(x.message)}):
        found = {"fault": ours[0]} | found | {"warnings": ours}
    if not workers.has_dead_context():
        gc.collect()
        torch.cuda.empty_cache()
    return found


def _line(row: Row, found: dict[str, Any]) -> str:
    cells = [
        "{}: {ms:.2f} ms, {busy_ms:.2f} busy, {launches} launches".format(name, **timing)
        for name, timing in found.get("timings", {}).items()
    ]
    cells += [f"{found['speed_up']:.2f}x"] if cells else []
    cells += [f"FAILED: {found['fault'].strip()[-200:]!r}"] if "fault" in found else []
    return f"{row!s:44}{' | '.join(cells)}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, required=True)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--small", action="store_true", help="tiny models, to rehearse on a CPU")
    arguments = parser.parse_args()
    deadline, seconds = time.monotonic() + arguments.seconds, _COMPILING_SHARE * arguments.seconds

    # Whatever goes wrong here shows again when the row is timed.
    count = min(len(os.sched_getaffinity(0)), len(ROWS))
    compiling = functools.partial(in_worker, True, arguments.small)
    compiled = workers.run(compiling, ROWS[:count], count, seconds, patience=seconds)
    cut_off = {row for row, found in compiled if isinstance(found, workers.Failed)}

    timing, done = functools.partial(in_worker, False, arguments.small), []
    rows = sorted(ROWS, key=cut_off.__contains__)  # those may compile for long, or hang
    with arguments.output.open("w") as file:
        left = deadline - time.monotonic()
        for row, result in workers.run(timing, rows, 1, left, patience=_SECONDS_FOR_A_ROW):
            found = {"fault": result.in_full} if isinstance(result, workers.Failed) else result
            print(json.dumps({"row": str(row), **found}), file=file, flush=True)
            print(_line(row, found), flush=True)
            done.append("fault" not in found)
    for row in rows[len(done) :]:
        print(f"{row!s:44}not reached")
    return 0 if done and all(done) else 1


if __name__ == "__main__":
    # By its real name, under which the workers find the functions that they are sent.
    sys.exit(importlib.import_module(__spec__.name).main())
