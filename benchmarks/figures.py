"""Measures the figures of docs/benchmarks.md, stores them, and writes that page's tables.

Each group can be run alone. Nothing else should run on the machine meanwhile.
"""

import argparse
import dataclasses
import functools
import json
import random
import re
import warnings
from pathlib import Path

import torch
from tqdm import tqdm

import transformer_kernels as tk
from transformer_kernels.bench import families, machine, memory, model_bench, models, ops, timing
from transformer_kernels.swap.verify import twin

ROOT = Path(__file__).resolve().parents[1]
RESULTS = ROOT / "benchmarks/results/cpu.json"
PAGE = ROOT / "docs/benchmarks.md"
CPU = torch.device("cpu")
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
BERT = "google-bert/bert-base-uncased"


def compare(work: str, stock, ours, seconds: float = 0.5, weigh: bool = False) -> dict:
    rivals = {"stock": stock, "ours": ours}
    times = timing.race(rivals, CPU, seconds)
    row = {"work": work, "stock_ms": times["stock"] * 1e3, "ours_ms": times["ours"] * 1e3}
    if weigh:
        row["peak_mb"] = {
            name: min(memory.peak_bytes(run, CPU) for _ in range(3)) / 1e6
            for name, run in rivals.items()
        }
    return row


def checkpoint(name: str, dtype: str, shapes: list[str], **options):
    model = models.load(name, None, False, DTYPES[dtype], CPU)
    for shape in shapes:
        row = model_bench.measure(model, models.Shape.parse(shape), 3, **options)
        assert row.same_answers
        yield {"work": f"{name.split('/')[1]}, {row.batch}, {dtype}", **dataclasses.asdict(row)}


def inference():
    for dtype in DTYPES:
        yield from checkpoint(BERT, dtype, ["1x32", "8x128", "8x16-256"])


def training():
    yield from checkpoint(BERT, "fp32", ["8x16-256"], train=True)
    yield from checkpoint("openai-community/gpt2", "fp32", ["1x1024"], train=True, fused_loss=True)


def single_ops():
    for name, build in ops.WORKLOADS.items():
        for train in (False, True):
            if train or not ("dropout" in name or "loss" in name):
                rivals = ops.rivals(build, torch.float32, CPU, train)
                work = f"{name}, {'forward and backward' if train else 'forward'}"
                yield compare(work, rivals["torch"], rivals["ours"])


def peak_memory():
    query, key, value = torch.randn(3, 1, 12, 16384, 64)
    peak = memory.peak_bytes(lambda: tk.functional.attention(query, key, value), CPU)
    yield {
        "work": "attention 12x16384x64, beyond its output",
        "peak_mb": {"ours": (peak - query.nbytes) / 1e6},
    }
    leaves = []

    def make(*shape, scale=1.0):
        leaves.append(torch.randn(shape).mul_(scale).requires_grad_())
        return leaves[-1]

    loss = ops.loss(make, 8192)
    sizes = {
        name: memory.peak_bytes(lambda run=run: torch.autograd.grad(run(), leaves), CPU) / 1e6
        for name, run in (("stock", loss.torch), ("ours", loss.ours))
    }
    yield {"work": "loss 8192x768x50257, forward and backward", "peak_mb": sizes}


def infer(model, *args, **kwargs):
    with torch.inference_mode():
        return model(*args, **kwargs)


def gradients(model, loss):
    return torch.autograd.grad(
        loss(model), [x for x in model.parameters() if x.requires_grad], allow_unused=True
    )


def both(run, stock, *args, options=None, **kwargs):
    """The same call of a model, and of an accelerated twin on the same weights."""
    pair = (stock, tk.accelerate(twin(stock), **(options or {})))
    return [functools.partial(run, model, *args, **kwargs) for model in pair]


def layers():
    x = torch.randn(8, 128, 512)
    model = torch.nn.Transformer(batch_first=True)
    mask = model.generate_square_subsequent_mask(128)
    step = both(gradients, model, lambda m: m(x, x, tgt_mask=mask).square().mean())
    yield compare("nn.Transformer base, training step, 8 x 128, dropout on", *step, weigh=True)

    padding = torch.arange(128) >= torch.linspace(16, 128, 8)[:, None]
    nested = both(infer, model.encoder.eval(), x, src_key_padding_mask=padding)
    yield compare("nn.TransformerEncoder, 8 x 16-128, against its nested path", *nested, weigh=True)

    config = tk.reference.TransformerConfig(8000, dropout=0)
    tokens = torch.randint(1, 8000, (8, 64))
    steps = [
        functools.partial(
            gradients, tk.reference.Transformer(config, kind), lambda m: m.loss(tokens, tokens)
        )
        for kind in (None, tk.functional)
    ]
    yield compare("reference Transformer, training step, 8 x 64", *steps, weigh=True)


def applications():
    import transformers
    from sentence_transformers import SentenceTransformer

    vit = transformers.AutoModelForImageClassification.from_pretrained(
        "google/vit-base-patch16-224"
    )
    yield compare(
        "ViT-base inference, batch 8", *both(infer, vit, torch.randn(8, 3, 224, 224)), weigh=True
    )

    rng, words = random.Random(0), ["the", "quick", "brown", "fox", "jumps", "over", "lazy", "dogs"]
    texts = [" ".join(rng.choices(words, k=rng.randint(3, 60))) for _ in range(512)]
    encoder = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    for skip in ("auto", True):
        runs = both(lambda m: m.encode(texts), encoder, options={"skip_padding": skip})
        yield compare(f"all-MiniLM-L6-v2, 512 texts of 3 to 60 words, skip_padding={skip}", *runs)


def every_family():
    for name in families.FAMILIES:
        for label, dtype in DTYPES.items():
            model = families.build(name)
            # The stock forecaster runs in bfloat16 only under autocast.
            cast = name != "TimeSeriesTransformer"
            inputs = families.inputs_for(
                model.to(dtype) if cast else model, 2 if name == "ViT" else 4, 64
            )
            autocast = torch.autocast("cpu", torch.bfloat16, enabled=not cast and label == "bf16")
            runs = both(autocast(infer), model, **inputs)
            yield compare(f"{name}, {label}, inference", *runs, seconds=0.3, weigh=True)
            runs = both(gradients, model.train(), autocast(lambda m, given=inputs: m(**given).loss))
            yield compare(f"{name}, {label}, training", *runs, seconds=0.3, weigh=True)


GROUPS = {
    f.__name__: f
    for f in (inference, training, single_ops, peak_memory, layers, applications, every_family)
}
COLUMNS = {
    "Stock ms": ("stock_ms", lambda row: f"{row['stock_ms']:.1f}"),
    "Ours ms": ("ours_ms", lambda row: f"{row['ours_ms']:.1f}"),
    "Speed-up": ("ours_ms", lambda row: f"{row['stock_ms'] / row['ours_ms']:.2f}x"),
    "Share of peak": (
        "share_of_peak",
        lambda row: f"{row['share_of_peak']:.0%} of {row['peak_gflops']:.0f} GFLOP/s",
    ),
    "Peak MB, stock / ours": ("peak_mb", lambda row: _pair(row["peak_mb"])),
    "Saved MB, stock / ours": ("saved_mb", lambda row: _pair(row["saved_mb"])),
}


def _pair(sizes: dict[str, float]) -> str:
    return " / ".join(f"{sizes[name]:.0f}" if name in sizes else "-" for name in ("stock", "ours"))


def table(rows: list[dict]) -> str:
    shown = {
        title: column for title, column in COLUMNS.items() if any(r.get(column[0]) for r in rows)
    }
    lines = [["Work", *shown], ["---", *["--:"] * len(shown)]]
    lines += [
        [r["work"], *(cell(r) if r.get(key) else "" for key, cell in shown.values())] for r in rows
    ]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def page_from(results: dict) -> str:
    """The page, with each table between its two markers written anew."""
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    parts = {name: table(rows) for name, rows in results["groups"].items()}
    parts["machine"] = f"{results['hardware']}; {versions}.\n"
    return re.sub(
        r"(<!-- (\w+) -->\n).*?(<!-- end -->)",
        lambda found: found[1] + parts.get(found[2], "") + found[3],
        PAGE.read_text(),
        flags=re.DOTALL,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", help=f"any of {', '.join(GROUPS)}; default: all")
    warnings.simplefilter("ignore")
    results = {"hardware": machine.hardware(CPU), "versions": machine.versions()}
    earlier = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    results["groups"] = earlier["groups"] if results.items() <= earlier.items() else {}
    for name in parser.parse_args().groups or GROUPS:
        torch.manual_seed(0)
        results["groups"][name] = list(tqdm(GROUPS[name](), desc=name, unit=" rows"))
        print(table(results["groups"][name]), flush=True)
        RESULTS.write_text(json.dumps(results, indent=1) + "\n")
        PAGE.write_text(page_from(results))


if __name__ == "__main__":
    main()
