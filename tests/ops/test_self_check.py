"""The trial that "auto" gives each kernel on a GPU that no stored check has passed on."""

import json
import subprocess
import sys
import warnings

import pytest
import torch

from transformer_kernels.backends.arguments import Dropout
from transformer_kernels.functional import self_check, trials
from transformer_kernels.functional.problems import Problem

from ..support.servers import ROOT

CPU = torch.device("cpu")


def test_only_cards_with_a_passing_report_skip_the_self_check():
    reports = {path.stem: path for path in ROOT.glob("benchmarks/results/gpu-check/sm_*[0-9].json")}
    passing = {
        int(name[3:]) for name, path in reports.items() if json.loads(path.read_text())["correct"]
    }
    assert passing >= self_check.CHECKED_ARCHITECTURES


BF16 = torch.bfloat16
TRIALS = {
    "attention": (BF16, 32, 16, torch.float32, True, True, True, True, True, True),
    "attention decode": (
        BF16,
        32,
        16,
        torch.float32,
        True,
        False,
        False,
        False,
        True,
        True,
        3,
        544,
    ),
    "packed_attention": (BF16, 16, 16, BF16, True, True, True, True),
    "norm": (BF16, *[torch.float32] * 4, 767, False, True, True, True),
    "linear": (BF16, "residual", 300),
    "linear qkv": (BF16, "qkv", 150),
    "feed_forward": (BF16, "relu", True, True, True, 150),
    "feed_forward tma": (BF16, "gelu", True, False, True, 300),
    "cross_entropy": (BF16, True, True),
    "rotary": (BF16, torch.float32, BF16, 64, 32, False, True, False),
    "rotary cache": (BF16, BF16, None, 64, 64, False, False, True),
}


def trial_of(op):
    return getattr(trials, f"{op.split()[0]}_trial")


@pytest.mark.parametrize("op", TRIALS)
def test_self_check_passes_a_sound_kernel(device, op):
    state = torch.get_rng_state()
    with warnings.catch_warnings(), torch.inference_mode():
        warnings.simplefilter("error", RuntimeWarning)
        assert self_check.verdict(trial_of(op), torch.device(device), TRIALS[op])
    assert torch.equal(torch.get_rng_state(), state)


def trial_with(kernel):
    """Of a kernel that should return its input."""

    def trial(samples):
        call = Dropout(samples.normal(torch.float32, 4), samples.seed, 0.0)
        return [Problem(call, lambda call: kernel(call.input), lambda call, _: call.input)]

    return trial


@pytest.mark.parametrize("fault", [lambda x: x * 1.1, lambda x: x * torch.nan, lambda x: x[99]])
def test_self_check_warns_once_about_a_broken_kernel(fault):
    trial = trial_with(fault)
    with pytest.warns(RuntimeWarning, match="failed its check") as caught:
        assert not any(self_check.verdict(trial, CPU, ()) for _ in range(2))
    assert len(caught) == 1


def test_self_check_keeps_off_autograds_threads():
    """One of them may be waiting for it, as under reentrant checkpointing."""
    trial = trial_with(lambda x: x + torch.autograd.is_multithreading_enabled())
    assert self_check.verdict(trial, CPU, ())


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError(), RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED")]
)
def test_a_trial_that_runs_out_of_memory_raises_and_is_tried_again(error):
    errors = [error]

    def kernel(x):
        if errors:
            raise errors.pop()
        return x

    trial = trial_with(kernel)
    with pytest.raises(type(error)):
        self_check.verdict(trial, CPU, ())
    assert self_check.verdict(trial, CPU, ())


def test_self_check_runs_after_the_main_thread_has_returned():
    code = """
import threading, torch
from transformer_kernels.functional import self_check, trials

def serve():
    threading.main_thread().join()
    print(self_check.verdict(trials.norm_trial, torch.device("cpu"), (torch.float32,)))

threading.Thread(target=serve).start()
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert done.stdout == "True\n", done.stderr
