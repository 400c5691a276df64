"""Modules whose code cannot be recorded, and which are told by their values on a small input."""

import functools
import inspect
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ... import reference
from ...backends import torch_private
from ...reference.feed_forward import ACTIVATIONS
from ..functions import name_of
from ..ir import steps
from .code_watcher import AUTOGRAD_FUNCTIONS, CodeWatcher
from .dummy import Dummies, Unfit, draws_random_numbers, noise
from .recorder import Recorder, StandIn
from .spellings import PROBE, activation_with

EXPERT_PARALLEL = "_is_expert_parallel"
_GATED = "gate_up_proj"
_EXPERTS, _UNITS, _TOKENS = 3, 8, 24  # of the small copy


class _NoDraws(TorchFunctionMode):
    """The code runs for real here, and must leave the user's random numbers as they were."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = name_of(function), kwargs or {}
        if draws_random_numbers(name) and kwargs.get("training", True) and kwargs.get("p") != 0:
            raise Unfit(f"it draws random numbers in {name}")
        return function(*args, **kwargs)


def through_module(module: nn.Module, *args: Any) -> Any:
    with _NoDraws():
        return module.forward(*args)


def _small_copy(module: nn.Module) -> nn.Module:
    return Dummies(lambda *_: None).of(module)


def activation(module: nn.Module, watcher: CodeWatcher) -> StandIn | None:
    """For one that has an `autograd.Function`, whose gradient is compared too."""
    if any(torch_private.member_tables(module)):
        return None
    x, own = (PROBE[None, None].clone().requires_grad_() for _ in range(2))
    try:
        through = functools.partial(through_module, _small_copy(module), x)
        values = watcher.follow(through, allowed=AUTOGRAD_FUNCTIONS)
        function = ACTIVATIONS[activation_with(values.detach()) or ""]
        stock, ours = torch.autograd.grad([values.sum(), function(own).sum()], [x, own])
    except Exception:
        return None
    return (lambda _, __, x: function(x)) if torch.allclose(stock, ours, atol=1e-7) else None


class Stacks(NamedTuple):
    """What a module of experts computes."""

    op: steps.Experts
    names: tuple[str | None, ...]  # of its weights and biases, in the order of the op's inputs
    experts: int
    units: int  # in each one's hidden layer
    takes_choices: bool  # or else it takes as many tokens for each expert, one after the other
    narrows: bool  # under autocast. torch's grouped product computes in the weights' dtype.


def _candidates(module: nn.Module, is_gated: bool, transposed: bool) -> Iterator[steps.Experts]:
    """Names only suggest the numbers to try."""

    def numbers(word: str) -> list[float]:
        return [float(x) for k, x in vars(module).items() if word in k and type(x) in (int, float)]

    gates = ("concatenated", "interleaved") if is_gated else [None]
    limits, offsets = ([*numbers("limit"), None], (0.0, 1.0)) if is_gated else ([None], [0.0])
    kinds = [
        *(("silu", x) for x in numbers("alpha")),
        *((x, 1.0) for x in sorted(ACTIVATIONS)[::-1]),
    ]
    for (name, alpha), gate, limit, offset in itertools.product(kinds, gates, limits, offsets):
        if limit is None or 0 < limit < torch.inf:
            yield steps.Experts(name, gate, limit, alpha, offset, transposed=transposed)


def _shrink(small: nn.Module, names: list[str | None], width: int, transposed: bool) -> list[Any]:
    """Gives the copy a few narrow experts. Returns their weights, as the op takes them."""
    weights: Any = torch_private.member_tables(small)[1]
    rows, generator = _UNITS * (1 + (names[0] == _GATED)), torch.Generator().manual_seed(0)
    shapes = (rows, width), (rows,), (width, _UNITS), (width,)
    made: list[Any] = []
    for name, shape in zip(names, shapes, strict=True):
        x = noise((_EXPERTS, *shape), torch.float32, generator)
        made.append(name and x)
        if name:
            weights[name] = x.mT.contiguous() if transposed and x.dim() == 3 else x
    vars(small)["num_experts"] = _EXPERTS
    return made


def _probe(width: int, takes_choices: bool) -> tuple[Tensor, Tensor, Tensor]:
    """With one feature each, the first product is exact, and the largest tokens meet any clamp."""
    x, tokens = torch.zeros(_TOKENS, width), torch.arange(_TOKENS)
    x[tokens, tokens % width] = 2.0 ** torch.cat([tokens[:16] % 4, 2 * tokens[2:10]])
    if not takes_choices:
        return x, tokens[:, None] // (_TOKENS // _EXPERTS), torch.ones(_TOKENS, 1)
    weights = torch.linspace(0.1, 1, 2 * _TOKENS).view(2, -1).T.contiguous()
    return x, torch.stack([tokens, tokens + 1], 1) % _EXPERTS, weights


def _read_stacks(module: nn.Module, watcher: CodeWatcher) -> Stacks:
    small, weights = _small_copy(module), dict(module.named_parameters())
    first = _GATED if _GATED in weights else "up_proj"
    names = [x if x in weights else None for y in (first, "down_proj") for x in (y, f"{y}_bias")]
    if weights.keys() - names or names[0] is None or dict(module.named_buffers()):
        raise Unfit("it has weights besides those of its projections")
    transposed = getattr(module, "is_transposed", True)
    count, width = len(weights[first]), weights[first].shape[1 if transposed else 2]
    units = weights["down_proj"].shape[1 if transposed else 2]
    made = _shrink(small, names, width, transposed)
    takes_choices = len(inspect.signature(small.forward).parameters) > 1
    given = _probe(width, takes_choices)
    stock = watcher.follow(
        functools.partial(through_module, small, *given[: 3 * takes_choices or 1])
    )
    kind = getattr(getattr(module, "config", None), "_experts_implementation", None)
    narrows = kind not in ("grouped_mm", "auto") or not takes_choices
    for op in _candidates(module, first == _GATED, transposed):
        ours = reference.moe_feed_forward(*given, *made, **op.options)
        if ((ours - stock).norm(dim=1) <= 2e-6 * ours.norm(dim=1)).all():
            return Stacks(op, tuple(names), count, units, takes_choices, narrows)
    raise Unfit("its experts compute something that no kernel does")


def experts(module: nn.Module, watcher: CodeWatcher) -> StandIn:
    """The module's own code runs on a small copy, so that the guard knows all that it reads."""
    if getattr(module, EXPERT_PARALLEL, False):
        raise Unfit("its experts are spread over several processes")
    try:
        with torch.no_grad():
            return functools.partial(_record_experts, _read_stacks(module, watcher))
    except Unfit:
        raise
    except Exception:
        raise Unfit("its experts do not run at a small size") from None


def mixture(x: Tensor, indices: Tensor, weights: Tensor, weight_inputs: bool) -> Tensor:
    """Depends on its operands as real experts do, and reads no weights."""
    tokens, weights = x[..., None, :] * (indices[..., None] + 1), weights[..., None]
    each = (tokens * weights).sin() if weight_inputs else tokens.sin() * weights
    return each.sum(-2).to(x.dtype)


def _record_experts(
    stacks: Stacks, recorder: Recorder, path: str, *args: Any, **kwargs: Any
) -> Tensor:
    x, *choices = given = (*args, *kwargs.values())
    if len(given) != (3 if stacks.takes_choices else 1) or x.dim() != 2:
        raise Unfit("it is given something else than tokens and their experts")
    with torch_private.WithoutFunctionModes():
        if not choices:
            blocks = torch.arange(len(x))[:, None] // (len(x) // stacks.experts)
            choices = [blocks, torch.ones_like(blocks)]
        out = mixture(x, choices[0], choices[1], weight_inputs=False)
    module = recorder.dummy.get_submodule(path)
    weights = {"weights": [name and getattr(module, name) for name in stacks.names]}
    recorder.report("experts", given, weights, out, stacks)
    return out
