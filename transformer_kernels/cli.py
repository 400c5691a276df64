"""The `transformer-kernels` command."""

import argparse
import dataclasses
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from .bench import generation, machine, model_bench, models
from .bench.models import Shape
from .check import command as check
from .swap import accelerate, explain, verify
from .tune import command as tune

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
SKIP_PADDING = {"auto": "auto", "yes": True, "no": False}
DEFAULT_SHAPES = {"cpu": ["1x32", "8x128", "8x16-256"], "cuda": ["1x128", "32x512", "32x102-512"]}
DEFAULT_PROMPTS = ["1x32", "4x8-32"]


def _shape(text: str) -> Shape:
    try:
        return Shape.parse(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not like 8x128 or 8x16-256") from None


def _device(name: str | None) -> torch.device:
    if name == "cuda" and not torch.cuda.is_available():
        raise models.LoadError("--device cuda was given, and torch sees no GPU")
    use_gpu = torch.cuda.is_available() and name != "cpu"
    return torch.device("cuda", torch.cuda.current_device()) if use_gpu else torch.device("cpu")


def _load(arguments: argparse.Namespace) -> tuple[Any, dict[str, Any]]:
    """The model, and the options for `accelerate`."""
    device = _device(arguments.device)
    arguments.dtype = arguments.dtype or ("bf16" if device.type == "cuda" else "fp32")
    model = models.load(
        arguments.model, arguments.head, arguments.random_weights, DTYPES[arguments.dtype], device
    )
    print(
        f"{arguments.model}: {type(model).__name__}, {arguments.dtype}, {machine.hardware(device)}"
    )
    skip_padding = SKIP_PADDING[arguments.skip_padding]
    return model, {
        "skip_padding": skip_padding,
        "fused_loss": arguments.fused_loss and "always",  # the answers are checked in eval mode
        "cuda_graphs": arguments.cuda_graphs,
    }


def _shapes(arguments: argparse.Namespace, model: Any, defaults: list[str]) -> list[Shape]:
    limit = models.longest_input(model)
    fitted = [Shape(b, min(n, limit), min(m, limit)) for b, n, m in map(Shape.parse, defaults)]
    return arguments.batch or fitted


def _bench(arguments: argparse.Namespace) -> int:
    model, options = _load(arguments)
    kind: Any = generation if arguments.generate else model_bench
    work = arguments.new_tokens if arguments.generate else arguments.train
    defaults = DEFAULT_PROMPTS if arguments.generate else DEFAULT_SHAPES[model.device.type]
    print(kind.HEADER)
    rows = []
    for shape in _shapes(arguments, model, defaults):
        rows.append(kind.measure(model, shape, arguments.seconds, work, **options))
        print(kind.format_row(rows[-1]), flush=True)
    if arguments.json:
        result = {
            "model": arguments.model,
            "class": type(model).__name__,
            "train": arguments.train,
            **options,
            "dtype": arguments.dtype,
            "hardware": machine.hardware(model.device),
            "versions": machine.versions(),
            "rows": [dataclasses.asdict(row) for row in rows],
        }
        arguments.json.parent.mkdir(parents=True, exist_ok=True)
        arguments.json.write_text(json.dumps(result, indent=2) + "\n")
    return 0 if all(row.same_answers for row in rows) else 1


def _verify(arguments: argparse.Namespace) -> int:
    model, options = _load(arguments)
    print(explain(accelerate(model, **options)))
    ok = True
    for shape in _shapes(arguments, model, ["2x64", "4x5-96"]):
        result = verify(model, **models.make_batch(model, shape, labels=arguments.fused_loss))
        print(f"\nBatch {shape}\n{result}")
        ok &= result.ok
    print("\nThe answers are the same." if ok else "\nThe answers DIFFER.")
    return 0 if ok else 1


def _info(arguments: argparse.Namespace) -> int:
    for name, fact in machine.facts().items():
        print(f"{name:21}{fact}")
    if arguments.model:
        model, options = _load(arguments)
        print(explain(accelerate(model, **options)))
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="transformer-kernels")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, run, summary in (
        ("bench", _bench, "check a model's answers and time it, stock against accelerated"),
        ("verify", _verify, "show what is swapped in a model and check its answers"),
        ("info", _info, "show the build and the hardware, and what a model would have swapped"),
    ):
        command = commands.add_parser(name, help=summary, description=summary)
        command.set_defaults(run=run)
        add = command.add_argument
        add("model", nargs="?" if name == "info" else None, help="a hub name or a folder")
        add(
            "--random-weights",
            action="store_true",
            help="build the model from its config alone; a model type such as bert also works",
        )
        add("--head", choices=models.HEADS, help="default: a classifier on an encoder, else an LM")
        add("--device", choices=["cpu", "cuda"], help="default: the GPU if there is one")
        add("--dtype", choices=DTYPES, help="default: bf16 on a GPU, fp32 on a CPU")
        add("--skip-padding", choices=SKIP_PADDING, default="auto")
        add("--fused-loss", action="store_true")
        add("--cuda-graphs", action="store_true")
        if name != "info":
            add("--batch", type=_shape, action="append", help="8x128, or ragged as 8x16-256")
        if name == "bench":
            either = command.add_mutually_exclusive_group().add_argument
            either("--train", action="store_true", help="forward and backward, with dropout")
            either("--generate", action="store_true", help="greedy generation from each batch")
            add("--new-tokens", type=int, default=64, help="for --generate")
            add("--seconds", type=float, default=8, help="of timing for each batch")
            add("--json", type=Path, help="also write the results to this file")
    for name, module, summary in (
        ("check", check, "run every kernel against the reference on this hardware"),
        ("tune", tune, "find and store the fastest tiles and routes for this hardware"),
    ):
        command = commands.add_parser(name, help=summary, description=summary)
        command.set_defaults(run=module.run)
        module.add_options(command)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0 if all is well, 1 if the answers differ, and 2 for bad input."""
    arguments = _parser().parse_args(argv)
    try:
        return arguments.run(arguments)
    except (models.LoadError, ImportError, ValueError, OSError) as error:
        print(f"transformer-kernels: {error}", file=sys.stderr)
        return 2
