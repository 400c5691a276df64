"""Under "auto", a GPU binary first runs on a random call, and must agree with torch's ops.

A Triton launcher stops before it starts binaries that have not passed. Those that fail their trial,
or fail to compile or launch, are replaced by fallbacks.py. The CUDA C++ norms have no launcher in
Python and nothing left to compile, so they are tried when a call is routed.
"""

import functools
import operator
import threading
import warnings
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from .. import reference
from ..backends import arguments, capture, checked, checks, cuda, gate, ops
from ..backends.out_of_memory import is_out_of_memory
from ..backends.torch_private import constant_when_compiling
from . import fallbacks, routing, trial_calls, trials
from .agreement import agree
from .gradients import are_needed
from .problems import Samples, copy_of
from .threads import in_own_thread

# Far above rounding, TF32's included, and far below what a broken kernel gives.
_TOLERANCE = 0.03

Results = dict[str, Tensor]


class _Role(threading.local):
    """What a trial's thread is doing. In any other thread both are false."""

    is_in_trial = False
    only_looks = False  # for the binaries that a call would start


_role = _Role()
_verdicts: dict[tuple[torch.device, Hashable], bool] = {}
_warned: set[tuple[torch.device, str]] = set()
_one_at_a_time = threading.RLock()


@constant_when_compiling
def _is_shipped_as_checked(device_index: int) -> bool:
    return cuda.architecture(device_index) in checked.CHECKED_ARCHITECTURES


def _may_fall_back(input: Tensor) -> bool:
    return input.is_cuda and routing.current_mode() == "auto"


def is_needed(input: Tensor) -> bool:
    return input.is_cuda and not _is_shipped_as_checked(input.get_device())


def _fault(solve: Callable[[], Results], expected: Results) -> str | None:
    try:
        ours = solve()
        for name, x in expected.items():
            if not agree([ours[name].float()], [x.float()], _TOLERANCE):
                return f"in a trial, the relative error of its {name} was over {_TOLERANCE}"
    except Exception as error:  # a compiler or driver fault of any kind
        if is_out_of_memory(error):  # no fault of the kernel's, so it must leave no verdict
            raise
        return f"it raised {type(error).__name__}: {error}"
    return None


def _record(kernel: str, device: torch.device, key: Hashable, fault: str | None) -> None:
    with _one_at_a_time:
        _verdicts[device, key] = fault is None
        if fault is None or (device, kernel) in _warned:
            return
        _warned.add((device, kernel))
    message = f"the {kernel} kernel failed on {device}, so such calls will use torch's ops"
    warnings.warn(f"transformer_kernels: {message}: {fault:.1000}", RuntimeWarning, stacklevel=1)


def _as_trial(work: Callable[[], Any]) -> Any:
    """Kernels start unasked in its thread."""

    def run() -> Any:
        _role.is_in_trial = True
        return work()

    return in_own_thread(run)


def _passes(
    kernel: str, device: torch.device, key: Hashable, trial: Callable[[], str | None]
) -> bool:
    """A trial waits for the GPU, which would end a capture, so there it is put off."""
    if (device, key) not in _verdicts and not capture.is_under_way():
        with _one_at_a_time:
            if (device, key) not in _verdicts:
                _record(kernel, device, key, _as_trial(trial))
    return _verdicts.get((device, key), False)


def _binaries_of(op: str, call: Any) -> gate.Binaries | None:
    """Nothing is compiled or started."""
    _role.only_looks = True
    try:
        cuda.launch_triton(op, *call)
    except gate.Stopped as stop:
        return stop.binaries
    finally:
        _role.only_looks = False
    return None


def _results(call: Any, run: Callable[[Any], Any]) -> Results:
    """With the operands as the run has left them, since some ops write to theirs."""
    found = {f"result {index}": x for index, x in enumerate(fallbacks.as_tuple(run(call)))}
    return found | {name: x for name, x in call._asdict().items() if isinstance(x, Tensor)}


def _try_binaries(op: str, real: Any, binaries: gate.Binaries) -> str | None:
    from ..backends.triton import replay  # which imports Triton, and a CPU's user may have none

    with replay.listening():  # so that no launcher skips its question by replaying
        for call in trial_calls.candidates(op, real):
            if _binaries_of(op, call) == binaries:
                break
        else:
            return "no trial could be built for its binaries"
        expected = _results(copy_of(call), lambda call: fallbacks.run(op, call))
        return _fault(lambda: _results(call, lambda call: getattr(ops, op)(*call)), expected)


class _Keeper:
    def watches(self, input: Tensor) -> bool:
        return _role.only_looks if _role.is_in_trial else _may_fall_back(input)

    def admits(self, input: Tensor, binaries: gate.Binaries) -> bool:
        verdict = _verdicts.get((input.device, binaries))
        return not _role.only_looks and (not is_needed(input) if verdict is None else verdict)

    def resume(self, op: str, call: Any, binaries: gate.Binaries, fault: str | None) -> Any:
        from ..backends.triton import replay

        if _role.only_looks:
            raise gate.Stopped(binaries)
        device = call[0].device
        if not fault and _passes(op, device, binaries, lambda: _try_binaries(op, call, binaries)):
            return cuda.launch_triton(op, *call)
        replay.note_fallback()
        # A launch also reports an earlier kernel's crash. Then this raises too, and blames nobody.
        results = fallbacks.run(op, call)
        if fault:
            _record(op, device, binaries, f"it raised {fault}")
        return results


gate.keeper = _Keeper()


def _try_norms(device: torch.device, width: int, options: tuple[Any, ...]) -> str | None:
    """A norm has one binary for aligned rows of its width, and one for all other rows."""
    dtypes, flags = options[:5], options[5:]
    # The caller may be autograd's own thread for this device, rerunning a checkpoint.
    with torch.autograd.set_multithreading_enabled(False):
        for size in {width, width | 1}:
            variant: tuple[Any, ...] = (*dtypes, size, *flags)
            (problem,) = trials.norm_trial(Samples(device), *variant)
            expected = problem.solve(copy_of(problem.call), reference)
            if fault := _fault(functools.partial(problem.solve, problem.call), expected):
                return fault
    return None


@constant_when_compiling
def _norms_pass(device: torch.device, width: int, *options: Any) -> bool:
    return _passes("norm", device, (width, options), lambda: _try_norms(device, width, options))


def norm_route(call: arguments.AddNorm) -> routing.Route:
    if not (cuda.NVCC_OPS and is_needed(call.input)):
        return "native"
    checks.shapes(call._replace(dropout_p=0.0))
    operands = (call.input, call.residual, call.weight, call.bias, call.input_scale)
    dtypes = (None if x is None else x.dtype for x in operands)
    flags = (call.rms, routing.flag(call.dropout_p > 0), call.round_first, are_needed(*operands))
    # In a narrower row the gradients are little but rounding, and the binaries are the same.
    width = max(operator.index(call.input.shape[-1]), 16)
    return "native" if _norms_pass(call.input.device, width, *dtypes, *flags) else "torch"
