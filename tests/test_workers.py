"""The processes in which `check` and `tune` do their work."""

import contextlib
import ctypes
import os
import time
from pathlib import Path
from unittest import mock

import pytest
import torch

from transformer_kernels.check import workers


def misbehave(job):
    if job == "crash":
        ctypes.string_at(0)
    if job == "hang":
        time.sleep(600)
    if job == "dead context":
        torch.cuda.is_initialized = lambda: True
        torch.cuda.synchronize = mock.Mock(side_effect=RuntimeError("an illegal memory access"))
    return os.getpid()


def test_a_crash_or_a_dead_context_costs_one_job_and_a_new_process_takes_the_rest():
    jobs = ["first", "dead context", "next", "crash", "last"]
    results = dict(workers.run(misbehave, jobs, count=1, seconds=300, patience=300))
    assert results["first"] == results["dead context"] != results["next"] != results["last"]
    assert str(results["crash"]) == "its process died (Segmentation fault)"
    assert "in misbehave" in results["crash"].in_full
    assert not Path(f"/proc/{results['last']}").exists()


def test_a_hang_is_ended_and_no_job_begins_late():
    results = dict(workers.run(misbehave, ["hang", "late"], count=1, seconds=0.5, patience=2))
    assert list(results) == ["hang"] and str(results["hang"]) == "it hung for 2 s"


@pytest.mark.slow
def test_a_worker_outlives_an_error_and_is_replaced_after_an_exit():
    with contextlib.closing(workers.Worker(workers.Setup(environment={"A": "b"}))) as worker:
        first = worker.call(os.getpid)
        with pytest.raises(workers.Failed, match="ValueError: invalid literal"):
            worker.call(int, "x")
        assert worker.call(os.getpid) == first
        with pytest.raises(workers.Failed, match=r"died \(status 3"):
            worker.call(os._exit, 3)
        assert worker.call(os.getpid) != first and worker.call(os.getenv, "A") == "b"


def test_a_job_under_way_ends_at_the_deadline():
    start = time.monotonic()
    with contextlib.closing(workers.Pool(1, workers.Setup(deadline=start + 0.5))) as pool:
        for job in [pool.submit(time.sleep, 1000) for _ in range(3)]:
            with pytest.raises(workers.OutOfTime):
                job.result()
    assert time.monotonic() - start >= 0.5
