"""The commands that take a model: `bench`, `verify` and `info`."""

import argparse
from pathlib import Path
from typing import Any

import torch

from ..swap import Report, accelerate, explain
from ..verify.copies import accelerated_copy
from ..verify.invocation import Invocation
from ..verify.verify import verify_call
from . import benchmark, checkpoints, loading, machine, progress, result, workloads
from .batches import Shape
from .errors import LoadError

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_SKIP_PADDING = {"auto": "auto", "yes": True, "no": False}
_SMALLER = "give a smaller --batch"


def _shape(text: str) -> Shape:
    try:
        return Shape.parse(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not like 8, 8x128 or 8x16-256") from None


def add_options(parser: argparse.ArgumentParser, command: str) -> None:
    add = parser.add_argument
    add(
        "model",
        nargs="?" if command == "info" else None,
        help="a hub name, a folder, or module:function",
    )
    add(
        "--random-weights",
        action="store_true",
        help="build the model from its config alone; a model type such as bert also works",
    )
    add("--head", choices=checkpoints.HEADS, help="default: the checkpoint's own")
    add("--device", choices=["cpu", "cuda"], help="default: the GPU if there is one")
    add("--dtype", choices=_DTYPES, help="default: bf16 on a GPU, fp32 on a CPU")
    add("--autocast", action="store_true", help="fp32 weights, under bf16 autocast or --dtype's")
    add("--skip-padding", choices=_SKIP_PADDING, default="auto")
    add("--fused-loss", action="store_true")
    add("--cuda-graphs", action=argparse.BooleanOptionalAction, default="auto")
    if command == "info":
        parser.set_defaults(batch=None, train=False, generate=False)
        return
    add("--batch", type=_shape, action="append", help="8x128, ragged as 8x16-256, or 8 images")
    either = parser.add_mutually_exclusive_group().add_argument
    either("--train", action="store_true", help="forward and backward")
    either("--generate", action="store_true", help="greedy generation from each batch")
    add("--new-tokens", type=int, default=64, help="for --generate")
    if command == "bench":
        add(
            "--compile",
            action="store_true",
            help="also time torch.compile, plain and with our backend",
        )
        add("--seconds", type=float, default=8, help="of timing for each batch")
        add("--json", type=Path, metavar="FILE", help="also write the results to this file")
        add("--plot", type=Path, metavar="FILE", help="draw them, as .png, .svg or .pdf")


def _device(name: str | None) -> torch.device:
    if name == "cuda" and not torch.cuda.is_available():
        raise LoadError("--device cuda was given, and torch sees no GPU")
    use_gpu = torch.cuda.is_available() and name != "cpu"
    return torch.device("cuda", torch.cuda.current_device()) if use_gpu else torch.device("cpu")


def _autocast(arguments: argparse.Namespace) -> torch.dtype | None:
    if arguments.autocast and arguments.dtype == "fp32":
        raise LoadError("--autocast computes in bf16 or fp16: leave out --dtype fp32")
    return _DTYPES[arguments.dtype or "bf16"] if arguments.autocast else None


def _options(arguments: argparse.Namespace) -> dict[str, Any]:
    return {
        "skip_padding": _SKIP_PADDING[arguments.skip_padding],
        "fused_loss": arguments.fused_loss and "always",  # the answers are checked in eval mode
        "cuda_graphs": arguments.cuda_graphs,
    }


def _load(arguments: argparse.Namespace) -> loading.Loaded:
    device, name = _device(arguments.device), arguments.model
    dtype = torch.float32 if _autocast(arguments) else _DTYPES.get(arguments.dtype)
    with workloads.fitting(name, device, "try --dtype bf16, or a smaller model"):
        if loading.names_a_function(name):  # whose model keeps its dtype, unless one is given
            if arguments.head or arguments.random_weights:
                raise LoadError("--head and --random-weights do not apply to a function")
            loaded = loading.from_function(name)
        else:
            usual = dtype or (torch.bfloat16 if device.type == "cuda" else torch.float32)
            loaded = loading.from_checkpoint(name, usual, arguments.head, arguments.random_weights)
            dtype = None  # the loader has kept some tensors in fp32 on purpose
        loaded = workloads.placed(loaded, device, dtype)
    accelerate(loaded.model, **_options(arguments))
    return loaded


def _calls(arguments: argparse.Namespace, loaded: loading.Loaded, purpose: Any) -> list[Any]:
    """All are made first, so that a bad batch is refused before any is timed."""
    labels = arguments.train or arguments.fused_loss
    new_tokens = arguments.new_tokens if arguments.generate else None
    shapes = workloads.shapes_for(
        loaded, arguments.batch, "generate" if arguments.generate else purpose
    )
    calls = []
    for shape in shapes:
        with workloads.fitting(
            f"the batch {shape or 'given'}", _device(arguments.device), _SMALLER
        ):
            call, amount = workloads.call_for(loaded, shape, labels, new_tokens)
            workloads.try_out(call, amount.batch, _autocast(arguments))
        calls.append((call, amount))
    return calls


def bench(arguments: argparse.Namespace) -> int:
    from . import tables

    if arguments.plot:  # before the work, and not after it
        from . import plot

        plot.check_format(arguments.plot)
    settings = benchmark.Settings(
        arguments.train, arguments.compile, _autocast(arguments), arguments.seconds
    ).checked()
    calls = _calls(arguments, _load(arguments), _device(arguments.device).type)
    results: list[result.Benchmark] = []
    try:
        with progress.bar(len(calls) * benchmark.STAGES) as advance:
            for call, amount in calls:
                with workloads.fitting(f"the batch {amount.batch}", call.device, _SMALLER):
                    results.append(benchmark.measure(call, settings, amount, advance))
    finally:  # a batch that fails does not take the earlier ones with it
        if results:
            print(f"{arguments.model}: {results[0].title}, {results[0].hardware}\n")
            print(tables.report(results))
    if arguments.json:
        rows = [x.as_dict() for x in results]
        result.write_json(
            {"model": arguments.model, **_options(arguments), "rows": rows}, arguments.json
        )
    if arguments.plot:
        plot.draw(results, arguments.plot)
    return 0 if all(x.ok for x in results) else 1


def _explained(call: Invocation, autocast: torch.dtype | None) -> Report:
    """`explain` reports what ran, and the checks run only copies of the model."""
    workloads.run_briefly(call, autocast)
    return explain(call.model)


def verify(arguments: argparse.Namespace) -> int:
    loaded, autocast = _load(arguments), _autocast(arguments)
    calls = _calls(arguments, loaded, "verify")
    hardware = machine.hardware(_device(arguments.device))
    print(f"{arguments.model}: {type(loaded.model).__name__}, {hardware}")
    print(_explained(calls[0][0], autocast))
    ok = True
    for call, amount in calls:
        with (
            workloads.fitting(f"the batch {amount.batch}", call.device, _SMALLER),
            torch.autocast(call.device.type, autocast, enabled=autocast is not None),
        ):
            found = verify_call(call, gradients=arguments.train, make=accelerated_copy)
        print(f"\nBatch {amount.batch}\n{found}")
        ok &= found.ok
    print("\nThe answers are the same." if ok else "\nThe answers DIFFER.")
    return 0 if ok else 1


def info(arguments: argparse.Namespace) -> int:
    for name, fact in machine.facts().items():
        print(f"{name:21}{fact}")
    if arguments.model:
        loaded = _load(arguments)
        (call, _), *_ = _calls(arguments, loaded, "verify")
        print(f"{arguments.model}: {type(loaded.model).__name__}")
        print(_explained(call, _autocast(arguments)))
    return 0
