"""The cases of `check` that are more than one kernel: whole models, graphs and dependent launch.

Each returns the largest share of its limit that an error took, or raises `Fault`.
"""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..backends import capture, ops
from ..backends.arguments import DecodeAttention, DecodeLinear
from ..backends.torch_private import tree_leaves
from ..bench import families
from ..engine.state import state_of
from ..functional.agreement import agree
from ..functional.problems import Samples
from ..swap import accelerate, explain
from ..verify.copies import stock_copy
from ..verify.verify import verify
from .accuracy import Fault

_TORCHS = "nn.TransformerEncoder"
_REPLAYS = 100  # of kernels that start early, since a race may be lost only now and then
_NEW_TOKENS = {"min_new_tokens": 12, "max_new_tokens": 12, "do_sample": False}


class Scenario(NamedTuple):
    kernel: str  # its row of the report
    variant: str
    dtype: str
    run: Callable[[torch.device, torch.dtype], float]
    ops: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return f"{self.kernel}, {self.variant}, {self.dtype}"


def _model(family: str, device: torch.device, dtype: torch.dtype) -> Any:
    """Two layers at a real width, with random weights."""
    if family == _TORCHS:
        layer = nn.TransformerEncoderLayer(256, 4, 1024, activation="gelu", batch_first=True)
        model = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False).eval()
    else:
        model = families.build(family, vocab_size=1000)
    return accelerate(model.to(device, dtype))


def _batch(model: Any, batch: int, length: int, labels: bool = False) -> dict[str, Tensor]:
    if not isinstance(model, nn.TransformerEncoder):
        inputs = families.inputs_for(model, batch, length, left=model.can_generate() and not labels)
        return {k: x for k, x in inputs.items() if labels or not k.startswith(("lab", "decoder"))}
    weight = next(model.parameters())
    padding = torch.arange(length) >= torch.linspace(length, length / 2, batch)[:, None]
    src = torch.randn(batch, length, 256).to(weight)
    return {"src": src, "src_key_padding_mask": padding.to(weight.device)}


def _require(model: nn.Module, *topics: str) -> None:
    """A right answer proves nothing if torch's ops gave it, or if it was no replay."""
    notes, report = state_of(model).notes, explain(model)
    if not report.verdict.startswith("Fused"):
        raise Fault(f"its layers were not fused:\n{report}")
    for topic in topics:
        if not (topic in notes and notes[topic].is_swapped):
            raise Fault(f'it ran without "{topic}":\n{report}')


def _verified(target: Any, inputs: dict[str, Any], gradients: bool = False) -> float:
    found = verify(target, **inputs, gradients=gradients)
    if not found.ok:
        raise Fault(f"its answers differ from the stock model's:\n{found}")
    return max(x.share_of_limit for x in (*found.comparisons, *found.gradients))


def _training(family: str, device: torch.device, dtype: torch.dtype) -> float:
    model = _model(family, device, dtype)
    # On a GPU the feed-forward is ours only from 512 tokens on.
    inputs = _batch(model, 8, 160 if device.type == "cuda" else 16, labels=True)
    model(**inputs)
    _require(model)
    return _verified(model, inputs, gradients=True)


@torch.no_grad()
def _generation(family: str, device: torch.device, dtype: torch.dtype) -> float:
    """The first call captures its steps, and later ones only replay them."""
    model = _model(family, device, dtype)
    inputs = _batch(model, 2, 20) | _NEW_TOKENS
    generate = functools.partial(model.generate, return_dict_in_generate=True, output_logits=True)
    _, first, second = (torch.stack(generate(**inputs).logits) for _ in range(3))
    _require(model, "decoding loop", *["a graph for each step"] * (device.type == "cuda"))
    if not torch.equal(first, second):
        raise Fault("its logits differ from one call to the next")
    return _verified(model.generate, inputs)


@torch.no_grad()
def _replayed_calls(family: str, device: torch.device, dtype: torch.dtype) -> float:
    """Two graphs take turns in one pool, on new inputs, and no result is read until the end."""
    model = _model(family, device, dtype)
    calls = [_batch(model, 2, length) for length in (13, 40) * 5]
    results = []
    for index, inputs in enumerate(calls):
        results.append(model(**inputs))
        _require(model, *["CUDA graphs"] * (index >= 6))
    normal = accelerate(stock_copy(model), cuda_graphs=False)
    for inputs, ours in zip(calls, results, strict=True):
        if not agree(tree_leaves(ours), tree_leaves(normal(**inputs))):
            raise Fault("a replay gave another result than a normal run")
    return 0.0


def _failed_capture(device: torch.device, dtype: torch.dtype) -> float:
    """A model that waits for the GPU spoils its capture, which must leave the process usable."""
    x = torch.ones(8, device=device, dtype=dtype)
    try:
        capture.GraphRecorder(device).capture(lambda: x.sum().item())
    except RuntimeError:
        torch.rand(8, device=device).sum().item()
        graph, doubled = capture.GraphRecorder(device).capture(lambda: x * 2)
        graph.replay()
        if not torch.equal(doubled, x + x):
            raise Fault("the capture after a failed one gave a wrong result") from None
        del graph
        torch.cuda.empty_cache()
        return 0.0
    raise Fault("a capture that waited for the GPU did not fail")


def _call(kind: Any, **given: Any) -> Any:
    unused: dict[str, Any] = {
        "eps": 1e-6,
        "weight_offset": 0.0,
        "round_first": False,
        "softcap": 0.0,
    }
    unused |= {"norm": "", "keep_stream": False, "activation": ""}
    unused |= {"interleaved": False, "rotary_start": 0}
    return kind(**{name: given.get(name, unused.get(name)) for name in kind._fields})


@torch.no_grad()
def _dependent_launch(rows: int, device: torch.device, dtype: torch.dtype) -> float:
    """Each kernel of these steps reads what the one before it wrote, so a race changes the bits."""
    width, units, heads, samples = 1024, 2816, 16, Samples(device)
    start, gain = samples.normal(dtype, rows, 1, width), samples.normal(dtype, width)
    *qkv, out = (samples.normal(dtype, width, width, scale=0.02) for _ in range(4))
    up, gate = (samples.normal(dtype, units, width, scale=0.02) for _ in range(2))
    down = samples.normal(dtype, width, units, scale=0.02)
    keys, values = (samples.normal(dtype, rows, heads, 1200, width // heads) for _ in range(2))
    cache = {"cached_keys": keys, "cached_values": values}
    cache["position"] = torch.tensor(1100, device=device)

    def step(early: bool) -> Tensor:
        def product(input: Tensor, w_first: Tensor, **more: Any) -> Tensor:
            given = _call(DecodeLinear, input=input, w_first=w_first, starts_early=early, **more)
            return ops.decode_linear(*given)[0]

        x, norm = start, {"norm": "rms", "norm_weight": gain}
        for _ in range(4):
            parts = product(x, qkv[0], w_second=qkv[1], w_third=qkv[2], **norm)
            split = parts.view(rows, 1, 3, heads, -1).unbind(2)
            tokens = dict(zip(("query", "key", "value"), split, strict=True))
            given = _call(DecodeAttention, **tokens, **cache, scale=0.125, starts_early=early)
            x = product(ops.decode_attention(*given).view_as(x), out, residual=x)
            hidden = product(x, up, w_second=gate, activation="silu", **norm)
            x = product(hidden, down, residual=x)
        return x

    in_order, early = step(False), step(True)
    if not agree([early], [in_order]):
        raise Fault("kernels that start early gave another result")
    # Only in a graph do the launches follow each other closely enough to overlap.
    graph, replayed = capture.GraphRecorder(device).capture(lambda: step(True))
    for _ in range(_REPLAYS):
        start.neg_()  # so that a value left over from the last replay is a wrong one
        graph.replay()
        start.neg_()
        graph.replay()
        if not torch.equal(replayed, early):
            raise Fault("kernels that start early gave another result in a graph")
    return 0.0


def for_device(device_type: str) -> list[Scenario]:
    """Those of transformers' models only if it is installed."""
    rows: list[tuple[str, str, Any, Any]] = [
        ("whole models", f"{family} with gradients", _training, family)
        for family in (_TORCHS, "BERT", "Llama")
    ]
    row = "graphs" if device_type == "cuda" else "whole models"
    rows += [(row, f"{x} generation", _generation, x) for x in ("GPT-2", "Llama", "T5")]
    if device_type == "cuda":
        rows += [("graphs", f"{x} calls", _replayed_calls, x) for x in (_TORCHS, "BERT")]
    has_transformers = importlib.util.find_spec("transformers") is not None
    found = [
        Scenario(kernel, variant, "bf16", functools.partial(run, family))
        for kernel, variant, run, family in rows
        if has_transformers or family == _TORCHS
    ]
    if device_type == "cuda":
        found.append(Scenario("graphs", "a failed capture", "bf16", _failed_capture))
        found += [
            Scenario("dependent launch", name, "bf16", functools.partial(_dependent_launch, count))
            for name, count in (("1 token", 1), ("5 tokens", 5))
        ]
    return found
