"""Runs one case, and says whether our kernel ran and was right."""

import contextlib
import traceback
import warnings
from typing import Any

import torch
from torch import Tensor

from .. import reference
from ..backends import checked
from ..backends.extension import NAMESPACE
from ..functional import routing
from ..functional.problems import Problem, Samples, copy_of
from . import accuracy, baselines
from .accuracy import Fault, Grade
from .cases import DTYPES, Case
from .scenarios import Scenario

_WRITTEN = ("cached_keys", "cached_values")
_TRACEBACK_CHARACTERS = 1500


def _require_kernel(case: Case, device: torch.device) -> None:
    """A trial goes past the routes, which know what the machine lacks and how to mend it."""
    op = "norm" if case.kernel == "norm" else "attention"  # all the others need what this does
    try:
        routing.choose(op, [torch.empty(0, dtype=DTYPES[case.dtype], device=device)])
    except RuntimeError as error:
        raise Fault(str(error).replace(f"the {op} kernel", "the kernel")) from None


def _ours(problem: Problem, case: Case) -> dict[str, Tensor]:
    call = copy_of(problem.call)
    # The profiler also sees the ops that other ops call, which a dispatch mode would not.
    with torch.autograd.profiler.profile() as trace:
        found = problem.solve(call)
    ran = {event.name for event in trace.function_events}
    if absent := [op for op in case.ops if f"{NAMESPACE}::{op}" not in ran]:
        raise Fault(f"{' and '.join(absent)} did not run")
    for name, before, after in zip(call._fields, problem.call, call, strict=True):
        if isinstance(before, Tensor) and name not in _WRITTEN and not torch.equal(before, after):
            raise Fault(f"{name} was written to")
    # On a GPU a second call replays the first one's launches on other addresses. A race shows too.
    for name, again in problem.solve(copy_of(problem.call)).items():
        if not again.allclose(found[name], rtol=0, atol=0, equal_nan=True):
            raise Fault(f"{name} differs from one call to the next")
    return found


def _draw(case: Case, device: torch.device, number: int) -> accuracy.Draw:
    rivals: list[dict[str, Any]] = [{}, {}, {}]
    for index, problem in enumerate(case.trial(Samples(device, number))):
        solved = (
            _ours(problem, case),
            problem.solve(copy_of(problem.call), baselines),
            problem.solve(copy_of(problem.call, in_float64=True), reference),
        )
        suffix = f" of call {index + 1}" if index else ""
        for rival, found in zip(rivals, solved, strict=True):
            rival |= {name + suffix: x for name, x in found.items()}
    return rivals


def _grade_kernel(case: Case, device: torch.device) -> Grade:
    with routing.backend("native"):
        _require_kernel(case, device)
        first = _draw(case, device, 0)
        return accuracy.grade_draws(first, lambda number: _draw(case, device, number))


def _grade_scenario(scenario: Scenario, device: torch.device) -> Grade:
    """With the defaults that a pass would turn on."""
    torch.manual_seed(0)
    on_gpu = device.type == "cuda"
    with checked.assuming_checked(device.index) if on_gpu else contextlib.nullcontext():
        return Grade(scenario.run(device, DTYPES[scenario.dtype]))


def grade_of(case: Case | Scenario, device: torch.device) -> Grade:
    try:
        with warnings.catch_warnings():
            # Each of our warnings says that something else ran in a kernel's place.
            warnings.filterwarnings("error", NAMESPACE, RuntimeWarning)
            if isinstance(case, Scenario):
                return _grade_scenario(case, device)
            return _grade_kernel(case, device)
    except Fault as fault:
        return Grade(torch.inf, str(fault))
    except Exception as error:  # a compiler or driver fault of any kind
        # A compiler's message is long, and ends with the cause.
        text = "".join(traceback.format_exception(error)).strip()[-_TRACEBACK_CHARACTERS:]
        return Grade(torch.inf, f"it raised {type(error).__name__}:\n{text}")


def in_worker(device: torch.device, case: Case | Scenario) -> Grade:
    # With TF32, which some containers turn on, the limits would depend on which rival uses it.
    torch.backends.cuda.matmul.fp32_precision = "ieee"
    if device.type == "cuda":
        torch.set_num_threads(1)  # the other cores have workers of their own
    return grade_of(case, device)
