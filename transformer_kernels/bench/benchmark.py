"""`benchmark`: any module on the user's own input, stock against accelerated."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import torch
from torch import nn

from ..verify.comparison import Verification
from ..verify.copies import accelerated_copy, copied, stock_copy
from ..verify.invocation import Invocation, Target
from ..verify.verify import verify_call
from . import machine, memory, progress, timing
from .errors import first_line
from .profile import profile
from .result import ACCELERATED, BACKEND, COMPILE, STOCK, Benchmark, Timing
from .steps import Amount, Step, amount_of, new_tokens

STAGES = 4  # that `measure` tells its progress bar of


class Settings(NamedTuple):
    train: bool
    compile: bool
    autocast: torch.dtype | None
    seconds: float

    def checked(self) -> "Settings":
        if self.autocast not in (None, torch.bfloat16, torch.float16):
            raise ValueError(f"autocast must be torch.bfloat16 or float16, not {self.autocast!r}")
        if not (isinstance(self.seconds, (int, float)) and 0 <= self.seconds < math.inf):
            raise ValueError(f"seconds must be a number from 0 up, not {self.seconds!r}")
        return self


def _compiled(call: Invocation, model: nn.Module, backend: Any) -> nn.Module:
    own: Any = stock_copy(model)
    # On a GPU, transformers compiles the steps on a static cache itself.
    if not (call.generates and call.device.type == "cuda"):
        own.forward = torch.compile(own.forward, dynamic=False, backend=backend)
    elif backend != "inductor":
        from transformers import CompileConfig

        own.generation_config.compile_config = CompileConfig(backend=backend)
    return own


def _compiled_rivals(
    call: Invocation, settings: Settings
) -> tuple[dict[str, Step], Verification | None, dict[str, str]]:
    """Plain `torch.compile` and our backend, the check of our backend, and why either is absent."""
    from ..engine.dynamo.backend import backend as ours  # which starts Dynamo

    if call.generates:  # a cache that grows would have it compile for every length
        call = call._replace(kwargs={"cache_implementation": "static"} | call.kwargs)
    steps, verification, absent = {}, None, {}
    # Dynamo counts recompilations by code, so those of earlier benchmarks would leave this eager.
    limits = {"recompile_limit": 1 << 10, "accumulated_recompile_limit": 1 << 14}
    for name, backend in ((COMPILE, "inductor"), (BACKEND, ours)):
        make = functools.partial(_compiled, call, backend=backend)
        try:
            with torch.compiler.config.patch(limits):  # type: ignore[attr-defined]
                step = Step(
                    call._replace(model=make(call.model)), settings.train, settings.autocast
                )
                step()
                verification = _verified(call, settings, make) if name == BACKEND else None
            steps[name] = step
        except Exception as error:  # the others are still worth having
            absent[name] = first_line(error)
    return steps, verification, absent


def _verified(call: Invocation, settings: Settings, make: Any = accelerated_copy) -> Verification:
    with torch.autocast(call.device.type, settings.autocast, settings.autocast is not None):
        return verify_call(call, gradients=settings.train, make=make)


def _title(call: Invocation, settings: Settings) -> str:
    name = type(call.model).__name__ + f".{call.method}" * (call.method != "__call__")
    dtypes = (x.dtype for x in call.model.parameters() if x.is_floating_point())
    words = [name, "training" if settings.train else "inference", str(next(dtypes, "no weights"))]
    words += [f"under {settings.autocast} autocast"] * (settings.autocast is not None)
    return ", ".join(words).replace("torch.", "")


def _peak(call: Invocation, settings: Settings, amount: Amount) -> tuple[timing.Rivals, float]:
    """A rival that only computes, and how many of its calls the work amounts to."""
    if amount.flops:
        dtype = settings.autocast or next(call.model.parameters()).dtype
        if probe := timing.peak_probe(dtype, call.device):
            return {"peak": probe[0]}, amount.flops * (3 if settings.train else 1) / probe[1]
    return {}, 0.0


def _timing(step: Step, seconds: float, items: int, train: bool) -> Timing:
    call = step.call
    items = new_tokens(call, step()) if call.generates else items
    return Timing(
        ms=seconds * 1e3,
        throughput=items / seconds,
        peak_mb=memory.peak_bytes(step, call.device) / 1e6,
        profile=profile(step, call.device, seconds),
        saved_mb=memory.saved_bytes(step.forward, call.model.parameters()) / 1e6 if train else None,
    )


def _time(
    steps: dict[str, Step], settings: Settings, amount: Amount, advance: progress.Advance
) -> dict[str, Timing]:
    call = steps[STOCK].call
    advance("timing")
    peak, peak_calls = _peak(call, settings, amount)
    steps[ACCELERATED]()  # which reads its layers. The check has warmed up the stock model's ops
    # A GPU needs more calls than that, in which its graphs are captured.
    is_warm = call.device.type == "cpu"
    seconds = timing.race({**steps, **peak}, call.device, settings.seconds, is_warm, fewest=3)
    more: dict[str, dict[str, Any]] = {name: {} for name in steps}
    for name in steps if peak else ():
        more[name]["share_of_peak"] = peak_calls * seconds["peak"] / seconds[name]
    if call.generates:
        # A static cache of another size would be compiled for again.
        first = {
            name: functools.partial(steps[name].forward, max_new_tokens=1, min_new_tokens=None)
            for name in (STOCK, ACCELERATED)
        }
        for name, time in timing.race(first, call.device, settings.seconds / 8).items():
            more[name]["first_token_ms"] = time * 1e3
    advance("measuring memory and profiling")
    return {
        name: dataclasses.replace(
            _timing(step, seconds[name], amount.items, settings.train), **more[name]
        )
        for name, step in steps.items()
    }


def measure(
    call: Invocation, settings: Settings, amount: Amount, advance: progress.Advance
) -> Benchmark:
    """Every rival reads the very same weights, so none gains from where they lie."""
    with call.keeping_random_state(), torch.inference_mode(False):
        call = call._replace(args=copied(call.args), kwargs=copied(call.kwargs))
        advance("checking the answers")
        verification = _verified(call, settings)
        steps = {
            name: Step(call._replace(model=make(call.model)), settings.train, settings.autocast)
            for name, make in ((STOCK, stock_copy), (ACCELERATED, accelerated_copy))
        }
        advance("compiling" if settings.compile else "")
        compiled, of_backend, absent = (
            _compiled_rivals(call, settings) if settings.compile else ({}, None, {})
        )
        steps |= compiled
        timings = _time(steps, settings, amount, advance)
    return Benchmark(
        title=_title(call, settings),
        batch=amount.batch,
        unit="new tokens" if call.generates else amount.unit,
        timings=timings,
        verification=verification,
        hardware=machine.hardware(call.device),
        versions=machine.versions(),
        absent=absent,
        backend_verification=of_backend,
    )


def benchmark(
    model: Target,
    /,
    *args: Any,
    train: bool = False,
    compile: bool = False,
    autocast: torch.dtype | None = None,
    seconds: float = 3.0,
    **kwargs: Any,
) -> Benchmark:
    """Checks the answers as `verify` does, then times the stock model against the accelerated one.

    `model` may also be a method, such as `model.generate`. It is not changed. If it is accelerated
    already, its own options are timed. The other arguments go to it.

    `train` times forward and backward in training mode, and checks the gradients. `compile` adds
    `torch.compile` of the stock model, plain and with our backend, whose answers are checked too.
    `autocast` is a dtype to run under. The rivals take turns for about `seconds`.

    The result prints as a table, and has `.speed_up`, `.ok`, `.timings`, `.plot` and `.save`.
    """
    call = Invocation.of(model, args, kwargs)
    call.check_options(benchmark, train=train, compile=compile, autocast=autocast, seconds=seconds)
    device = call.device.type
    if device not in ("cpu", "cuda"):
        raise ValueError(f"model must be on a CPU or an NVIDIA GPU, not on {device}")
    if autocast is None and torch.is_autocast_enabled(device):
        autocast = torch.get_autocast_dtype(device)
    settings = Settings(train, compile, autocast, seconds).checked()
    # A backward pass belongs outside the user's block of autocast.
    with progress.bar(STAGES) as advance, torch.autocast(device, enabled=False):
        return measure(call, settings, amount_of(call), advance)
