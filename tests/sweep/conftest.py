"""Keeps hundreds of models' side effects from the other tests of this process.

A child process for each would do that too, but each would repeat the lazy imports, and torch
refuses a backward pass in a fork of a process that has run one beside a GPU.
"""

import contextlib
import mmap
import random
import resource
import warnings
from pathlib import Path

import huggingface_hub
import numpy
import pytest
import torch
import transformers

_SPARE_BYTES = 3 << 30
# How to read and to set each global that the sweep, or a model's code, may change.
_GLOBALS = [
    (torch.get_num_threads, torch.set_num_threads),
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.is_grad_enabled, torch.set_grad_enabled),
    (lambda: torch.distributions.Distribution._validate_args,
     torch.distributions.Distribution.set_default_validate_args),
    (numpy.random.get_state, numpy.random.set_state),
    (random.getstate, random.setstate),
    (transformers.logging.get_verbosity, transformers.logging.set_verbosity),
]  # fmt: skip


@contextlib.contextmanager
def _limited_memory():
    """A wrong guess at a model's inputs can ask for any amount. That must raise, and not swap."""
    in_use = int(Path("/proc/self/statm").read_text().split()[5]) * mmap.PAGESIZE
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    if soft == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_DATA, (in_use + _SPARE_BYTES, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))


@pytest.fixture(autouse=True)
def _contained(monkeypatch):
    # Some default configs name a backbone on the Hub.
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with contextlib.ExitStack() as on_exit:
        for read, restore in _GLOBALS:
            on_exit.callback(restore, read())
        on_exit.enter_context(_limited_memory())
        on_exit.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        transformers.logging.set_verbosity(transformers.logging.CRITICAL)
        torch.set_num_threads(1)  # a second thread only slows such small ops
        yield
