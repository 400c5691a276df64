"""Workloads of single ops, forward or forward and backward."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import transformer_kernels as tk

from . import op_peers
from .op_peers import Op
from .workload import DEVICE, EAGER, ON_GPU, OURS, OWN_KERNEL, Rival, Workload


def normal(dtype: torch.dtype, *shape: int, scale: float = 1.0) -> Tensor:
    return torch.randn(shape, dtype=dtype, device=DEVICE).mul_(scale)


def _entry(function: Op, operands: Sequence[Tensor], upstream: Tensor | None) -> Rival:
    if upstream is None:
        return Rival(functools.partial(function, *operands))
    return Rival(lambda: torch.autograd.grad(function(*operands), operands, upstream))


def _native(function: Op) -> Op:
    def run(*operands: Tensor) -> Tensor:
        with tk.backend("native"):
            return function(*operands)

    return run


def workload_of(
    ours: Op,
    eager: Op,
    peers: dict[str, Callable[[], Op]],
    operands: Sequence[Tensor],
    upstream: Tensor | None,
    **facts: Any,
) -> Workload:
    for x in operands:
        x.requires_grad_(upstream is not None)
    makers = {EAGER: lambda: eager, OURS: lambda: ours, **peers}
    rivals = {
        name: lambda make=make: _entry(make(), operands, upstream) for name, make in makers.items()
    }
    return Workload(rivals, operands[0].dtype, **facts)


def _read_with(workload: Workload, read: Callable[[Any], Any]) -> None:
    for name, make in workload.rivals.items():
        workload.rivals[name] = lambda make=make: make()._replace(read=read)


def _sdpa_backends(eager: Op, *operands: Tensor) -> dict[str, Callable[[], Op]]:
    return {
        name: functools.partial(op_peers.with_backend, backend, eager, *operands)
        for name, backend in op_peers.SDPA_BACKENDS.items()
    }


def attention(
    dtype: torch.dtype,
    train: bool,
    shape: tuple[int, int, int, int],
    causal: bool = False,
    padded: bool = False,
    biased: bool = False,
    dropout_p: float = 0.0,
) -> Workload:
    """Heads lie as a projection leaves them. Padded lengths run evenly from 1 to the whole."""
    batch, heads, length, dim = shape
    *operands, upstream = (normal(dtype, batch, length, heads, dim).transpose(1, 2) for _ in "qkvg")
    operands += [normal(dtype, 1, heads, length, length)] if biased else []
    lengths = torch.linspace(1 if padded else length, length, batch, device=DEVICE).int()
    real = torch.arange(length, device=DEVICE) < lengths[:, None]
    mask = real[:, None, None] if padded else None
    upstream *= real[:, None, :, None]  # no loss reads a padded position

    def ours(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None = None) -> Tensor:
        return tk.functional.attention(query, key, value, mask, dropout_p, causal, bias=bias)

    def eager(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None = None) -> Tensor:
        if bias is not None and mask is not None:
            bias = bias.masked_fill(~mask, -torch.inf)
        given = mask if bias is None else bias
        return F.scaled_dot_product_attention(query, key, value, given, dropout_p, causal)

    peers = {}
    if ON_GPU:
        peers = {OWN_KERNEL: lambda: _native(ours), **_sdpa_backends(eager, *operands)}
        peers["FlexAttention"] = lambda: op_peers.flex(
            lengths if padded else None, upstream.shape, causal, dropout_p
        )
        if not (padded or biased):
            peers["flash-attn"] = lambda: op_peers.flash_attn(causal, dropout_p)
    scores = heads * length * int(lengths.sum()) / (2 if causal else 1)
    facts = {"flops": scores * dim * (14 if train else 4), "random": dropout_p > 0}
    workload = workload_of(ours, eager, peers, operands, upstream if train else None, **facts)
    if padded and not biased:
        _add_unpadded(workload, operands, upstream if train else None, real, dropout_p)
    return workload


def _add_unpadded(
    workload: Workload, heads: list[Tensor], upstream: Tensor | None, real: Tensor, dropout_p: float
) -> None:
    """Peers that are handed the real tokens alone. The results are then compared at those."""

    def pack(x: Any) -> Any:
        return [pack(part) for part in x] if isinstance(x, tuple) else x.transpose(1, 2)[real]

    _read_with(workload, pack)
    packed = [pack(x).detach().requires_grad_(x.requires_grad) for x in heads]
    given = None if upstream is None else pack(upstream)
    lengths, longest = real.sum(1), real.shape[1]
    offsets, sizes = F.pad(lengths.cumsum(0), (1, 0)).int(), lengths.tolist()

    def one_by_one(*operands: Tensor) -> Tensor:
        sequences = zip(*(x.transpose(0, 1)[None].split(sizes, 2) for x in operands), strict=True)
        outs = [F.scaled_dot_product_attention(*x, dropout_p=dropout_p) for x in sequences]
        return torch.cat(outs, 2)[0].transpose(0, 1)

    if ON_GPU:
        varlen = functools.partial(op_peers.varlen, offsets, longest, dropout_p)
        workload.rivals["varlen, unpadded"] = lambda: _entry(varlen(), packed, given)
    else:
        workload.rivals["eager, unpadded"] = lambda: _entry(one_by_one, packed, given)


def _in_a_graph(function: Op, caches: list[list[Tensor]]) -> Rival:
    """One step of each cache, which together overflow L2. So a model's layers run when decoding."""
    for operands in caches:
        function(*operands)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outs = [function(*operands) for operands in caches]
    return Rival(graph.replay, lambda _: outs, len(caches))


def decode(
    dtype: torch.dtype, shape: tuple[int, int, int, int], key_heads: int, keys: int
) -> Workload:
    batch, heads, queries, dim = shape
    size = 2 * batch * key_heads * keys * dim * dtype.itemsize
    caches = [
        [normal(dtype, *shape), *(normal(dtype, batch, key_heads, keys, dim) for _ in "kv")]
        for _ in range(max((256 << 20) // size, 1))
    ]
    visible = torch.ones(queries, keys, dtype=torch.bool, device=DEVICE).tril(keys - queries)
    mask, grouped = None if queries == 1 else visible, heads != key_heads

    def ours(*operands: Tensor) -> Tensor:
        options = {"is_causal": queries > 1, "align": "bottom_right", "enable_gqa": grouped}
        return tk.functional.attention(*operands, **options)

    def eager(*operands: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(*operands, mask, enable_gqa=grouped)

    def in_turn(function: Op, caches: list[list[Tensor]]) -> Rival:
        return Rival(lambda: [function(*operands) for operands in caches], repeats=len(caches))

    makers: dict[str, Callable[[], Op]] = {EAGER: lambda: eager, OURS: lambda: ours}
    if ON_GPU:
        makers |= {OWN_KERNEL: lambda: _native(ours), **_sdpa_backends(eager, *caches[0])}
    run = _in_a_graph if ON_GPU else in_turn
    rivals = {name: lambda make=make: run(make(), caches) for name, make in makers.items()}
    return Workload(rivals, dtype, bytes=size, weighed=(), only_reads=True)


def _usual_peers(eager: Op, liger: Callable[[], Op] | None) -> dict[str, Callable[[], Op]]:
    peers = {"compile": lambda: op_peers.compiled(eager)}
    return peers | ({"Liger": liger} if ON_GPU and liger else {})


def norm(
    dtype: torch.dtype,
    train: bool,
    tokens: int,
    width: int,
    rms: bool = False,
    dropout_p: float | None = None,
) -> Workload:
    """With a rate of dropout, even 0, there is a residual too."""
    rows = [normal(dtype, tokens, width) for _ in range(1 if dropout_p is None else 2)]
    operands = rows + [normal(dtype, width) for _ in range(1 if rms else 2)]
    if dropout_p is not None:
        ours = functools.partial(tk.functional.add_norm, dropout_p=dropout_p)
        eager = lambda x, r, *w: F.layer_norm(F.dropout(x, dropout_p) + r, (width,), *w)  # noqa: E731
    else:
        ours, eager = (
            lambda x, *w, run=run: run(x, (width,), *w, 1e-5)
            for run in (getattr(m, "rms_norm" if rms else "layer_norm") for m in (tk.functional, F))
        )
    # The fewest passes over the rows. Training also writes the sum, and reads it and a gradient.
    passes = len(rows) + 1 + train * (3 + (dropout_p is not None) + bool(dropout_p))
    peers = _usual_peers(eager, lambda: op_peers.liger_norm(rms, dropout_p))
    upstream = torch.randn_like(rows[0]) if train else None
    facts = {"bytes": passes * rows[0].nbytes, "random": bool(dropout_p)}
    facts["rounds"] = 21  # a virtual machine's first few huge pages are very slow to come
    workload = workload_of(ours, eager, peers, operands, upstream, **facts)
    if train and dtype != torch.float32 and not ON_GPU:
        # torch sums the weight's gradient in 16 bits there, so only the input's is a yardstick.
        _read_with(workload, operator.itemgetter(0))
    return workload


def rotary(
    dtype: torch.dtype, train: bool, shape: tuple[int, int, int, int], key_heads: int
) -> Workload:
    """Heads lie as a projection leaves them. Eager is transformers' code for Llama."""
    from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

    batch, heads, length, dim = shape
    operands = [normal(dtype, batch, length, n, dim).transpose(1, 2) for n in (heads, key_heads)]
    cos, sin = normal(dtype, 2, 1, length, dim)
    ours: Any = lambda query, key: tk.functional.rotary(query, cos, sin, key=key)  # noqa: E731
    eager = lambda query, key: apply_rotary_pos_emb(query, key, cos, sin)  # noqa: E731
    upstream: Any = [torch.randn_like(x) for x in operands] if train else None
    size = sum(x.nbytes for x in operands) * (4 if train else 2)
    return workload_of(ours, eager, _usual_peers(eager, None), operands, upstream, bytes=size)


def feed_forward(
    dtype: torch.dtype, train: bool, tokens: int, width: int, units: int, gated: bool = False
) -> Workload:
    x, w_in = normal(dtype, tokens, width), normal(dtype, units, width, scale=width**-0.5)
    w_out = normal(dtype, width, units, scale=units**-0.5)
    if gated:
        operands = [x, w_in, w_in.flip(0), w_out]

        def ours(x: Tensor, w_in: Tensor, w_gate: Tensor, w_out: Tensor) -> Tensor:
            options = {"activation": "silu", "w_gate": w_gate}
            return tk.functional.feed_forward(x, w_in, None, w_out, None, **options)

        def eager(x: Tensor, w_in: Tensor, w_gate: Tensor, w_out: Tensor) -> Tensor:
            return F.linear(F.silu(F.linear(x, w_gate)) * F.linear(x, w_in), w_out)
    else:
        operands = [x, w_in, normal(dtype, units), w_out, normal(dtype, width)]
        ours = tk.functional.feed_forward
        eager = lambda x, *w: F.linear(F.gelu(F.linear(x, *w[:2])), *w[2:])  # noqa: E731
    peers = _usual_peers(eager, op_peers.liger_gated if gated else None)
    peers |= {OWN_KERNEL: lambda: _native(ours)} if ON_GPU else {}
    flops = 2 * tokens * width * units * (2 + gated) * (3 if train else 1)
    return workload_of(
        ours, eager, peers, operands, torch.randn_like(x) if train else None, flops=flops
    )


def loss(dtype: torch.dtype, train: bool, tokens: int, width: int, vocabulary: int) -> Workload:
    operands = [normal(dtype, tokens, width), normal(dtype, vocabulary, width, scale=width**-0.5)]
    target = torch.randint(vocabulary, (tokens,), device=DEVICE)
    ours = functools.partial(tk.functional.linear_cross_entropy, target=target)
    eager = lambda x, weight: F.cross_entropy(F.linear(x, weight).float(), target)  # noqa: E731
    peers = _usual_peers(eager, lambda: op_peers.liger_loss(target))
    flops = 2 * tokens * width * vocabulary * (3 if train else 1)
    upstream = torch.ones((), device=DEVICE) if train else None
    return workload_of(ours, eager, peers, operands, upstream, flops=flops)


def few_rows(dtype: torch.dtype, rows: int, width: int, units: int, conv1d: bool) -> Workload:
    """A projection of each of many weights, which together overflow the caches."""
    shape = (width, units) if conv1d else (units, width)
    count = max((256 << 20) // (width * units * dtype.itemsize), 1)
    weights = [w.T if conv1d else w for w in normal(dtype, count, *shape, scale=width**-0.5)]
    x = normal(dtype, rows, width)
    rivals = {
        name: lambda run=run: Rival(lambda: [run(x, w) for w in weights], repeats=count)
        for name, run in ((EAGER, F.linear), (OURS, tk.functional.linear))
    }
    return Workload(rivals, dtype, bytes=weights[0].nbytes, weighed=(), only_reads=True)


def only(names: tuple[str, ...], build: Callable[..., Workload], *args: Any) -> Workload:
    workload = build(*args)
    workload.rivals = {name: make for name, make in workload.rivals.items() if name in names}
    return workload
