"""Finds, for each case of routes.json, the size from which our kernel beats torch's."""

import functools
import itertools
import json
import multiprocessing
import multiprocessing.pool
from collections.abc import Callable
from typing import Any

import torch

import transformer_kernels as tk
from transformer_kernels.bench import timing
from transformer_kernels.functional import routing

_PRECISIONS = ("16bit", "fp32")
CASES = [
    *(
        ("attention", " ".join(words).strip())
        for words in itertools.product(
            _PRECISIONS,
            ("d64", "d128", "d256"),
            ("dense", "padded", "scored"),
            ("", "training", "decode"),
        )
    ),
    *(
        ("feed_forward", " ".join(("16bit", *words)).strip())
        for words in itertools.product(
            ("narrow", "medium", "wide"), ("plain", "gated"), ("", "training")
        )
    ),
    ("linear", "16bit qkv"),
    ("linear", "16bit residual"),
]
Work = tuple[int, Callable[[], object]]  # its size, and one call


def _call(
    case: str, shapes: list[tuple[int, ...]], function: Callable[..., Any]
) -> Callable[[], object]:
    dtype, training = torch.float32 if "fp32" in case else torch.bfloat16, "training" in case
    operands = [
        (torch.randn(shape, dtype=dtype, device="cuda") / 8).requires_grad_(training)
        for shape in shapes
    ]
    if not training:
        return lambda: function(*operands)
    upstream = torch.randn_like(function(*operands))
    return lambda: torch.autograd.grad(function(*operands), operands, upstream)


def _attention(case: str, batch: int, keys: int) -> Work:
    dim, decoding = int(case.split()[1][1:]), "decode" in case
    heads, queries = 8, 1 if decoding else keys
    keys *= 8 if decoding else 1
    shapes = [(batch, heads, length, dim) for length in (queries, keys, keys)]
    shapes += [(1, heads, queries, keys)] * ("scored" in case)
    lengths = torch.linspace(keys, keys // 2, batch, device="cuda")[:, None]
    real = torch.arange(keys, device="cuda") < lengths if "padded" in case else None
    attend = functools.partial(tk.functional.attention, key_mask=real)
    return batch * heads * queries * keys, _call(case, shapes, attend)


def _feed_forward(case: str, tokens: int) -> Work:
    width = {"narrow": 768, "medium": 2048, "wide": 4096}[case.split()[1]]
    shapes = [(tokens, width), (4 * width, width), (width, 4 * width)]
    if "gated" in case:
        run = lambda x, w_in, w_out, gate: tk.functional.feed_forward(  # noqa: E731
            x, w_in, None, w_out, None, activation="silu", w_gate=gate
        )
        return tokens, _call(case, [*shapes, shapes[1]], run)
    run = lambda x, w_in, w_out, *b: tk.functional.feed_forward(x, w_in, b[0], w_out, b[1])  # noqa: E731
    return tokens, _call(case, [*shapes, (4 * width,), (width,)], run)


def _linear(case: str, tokens: int) -> Work:
    if "qkv" in case:
        return tokens, _call(
            case, [(tokens, 768), *[(768, 768), (768,)] * 3], tk.functional.project_qkv
        )
    run = lambda *x: tk.functional.linear(*x[:3], residual=x[3])  # noqa: E731
    return tokens, _call(case, [(tokens, 3072), (768, 3072), (768,), (tokens, 768)], run)


def _rivals(architecture: int, op: str, case: str, call: Callable[[], object]) -> timing.Rivals:
    table = routing.ROUTES.setdefault(str(architecture), {}).setdefault(op, {})

    def routed(least: int | None) -> object:
        table[case] = least
        return call()

    return {"ours": functools.partial(routed, 0), "torch": functools.partial(routed, None)}


def _warmed_up(architecture: int, op: str, case: str) -> dict[int, timing.Rivals]:
    if op == "attention":
        works = [_attention(case, *size) for size in ((2, 128), (16, 512), (8, 2048))]
    else:
        make = _linear if op == "linear" else _feed_forward
        works = [make(case, tokens) for tokens in (128, 1024, 4096, 12288)]
    races = {size: _rivals(architecture, op, case, call) for size, call in works}
    for rivals in races.values():
        for call in rivals.values():
            call()
    torch.cuda.synchronize()
    return races


def _measure(architecture: int, ready: Any, turn: Any, cases: list[tuple[str, str]]) -> list:
    """Workers warm up side by side, and then time one at a time. The host's time counts."""
    prepared = []
    for op, case in cases:
        try:
            prepared.append((op, case, _warmed_up(architecture, op, case)))
        except Exception as error:  # the case keeps its route
            print(f"{op}, {case}: {error!r}"[:500])
        torch.cuda.empty_cache()
    ready.wait()
    device = torch.device("cuda")
    with turn:
        found = [
            (op, case, {size: timing.race(rivals, device, 0) for size, rivals in races.items()})
            for op, case, races in prepared
        ]
        torch.cuda.empty_cache()
    return found


def sweep(
    pool: multiprocessing.pool.Pool, workers: int, architecture: int, cases: list[tuple[str, str]]
) -> None:
    with multiprocessing.get_context("spawn").Manager() as manager:
        measure = functools.partial(
            _measure, architecture, manager.Barrier(workers), manager.Lock()
        )
        shares = pool.map(measure, [cases[index::workers] for index in range(workers)], chunksize=1)
    tables = routing.ROUTES.setdefault(str(architecture), {})
    for op, case, times in sorted(itertools.chain(*shares), key=lambda row: CASES.index(row[:2])):
        wins = list(
            itertools.takewhile(lambda n, t=times: t[n]["ours"] < t[n]["torch"], reversed(times))
        )
        least = 0 if len(wins) == len(times) else min(wins, default=None)
        tables.setdefault(op, {})[case] = least
        shown = (f"{n}: {t['ours'] * 1e6:.0f} / {t['torch'] * 1e6:.0f}" for n, t in times.items())
        print(f"{op}, {case}: from {least} (microseconds, ours / torch's)", *shown, sep="  ")
    routing.ROUTES_PATH.write_text(json.dumps(routing.ROUTES, indent=2) + "\n")
