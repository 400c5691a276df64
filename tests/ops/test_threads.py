"""The ops under Python's threads, torch's threads, a fork, and many calls."""

import contextlib
import ctypes
import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.data import DataLoader

import transformer_kernels as tk
from transformer_kernels.backends import extension, ops

from ..support.accuracy import check_op
from ..support.backends import BACKENDS
from ..support.direct_calls import SPECS, arguments, results
from .test_gradients import CALLS, F32, call

# Enough work for every kernel to cut it into several tasks.
LARGE = {"q": 150, "k": 200, "d": 32, "e": 32, "t": 300, "i": 160, "u": 200, "o": 130}


@contextlib.contextmanager
def torch_threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def all_equal(tensors, others):
    return all(torch.equal(x, y) for x, y in zip(tensors, others, strict=True))


def at_once(work, count=8):
    """`work(index)` on each of so many threads, which start together."""
    start = threading.Barrier(count)

    def run(index):
        start.wait()
        return work(index)

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(run, range(count)))


@pytest.mark.parametrize("op", SPECS)
def test_eight_threads_get_what_one_would(op):
    # Each has sizes of its own, so scratch or state that they shared would show.
    calls = [arguments(op, **LARGE | {"q": 100 + 9 * n, "t": 200 + 9 * n}) for n in range(8)]
    with torch_threads(2):
        expected = [results(op, given) for given in calls]
        for _ in range(2):
            assert all(map(all_equal, at_once(lambda n: results(op, calls[n])), expected))


@pytest.mark.parametrize("op", CALLS)
def test_eight_threads_differentiate_the_same_leaves(device, op):
    function, leaves = call(op, device, tokens=70, dropout=False)

    def step(index):
        out = function(*leaves)
        return out, *torch.autograd.grad(out, leaves, torch.full_like(out, index + 1))

    with tk.backend("native"):
        assert all(map(all_equal, at_once(step), map(step, range(8))))


@pytest.mark.parametrize("op", SPECS)
@pytest.mark.parametrize("rows", ["many", "few"])
def test_any_count_of_torch_threads_gives_the_same_and_repeats(op, rows):
    few = {"b": 1, "g": 1, "q": 2, "k": 3000, "s": 2, "t": 3, "i": 800, "u": 400, "o": 500}
    given = arguments(op, **LARGE | (few if rows == "few" else {}))
    if rows == "few" and op.endswith("attention_forward"):
        given |= {"dropout_p": 0.0, "left": -1}  # the decode kernel, which splits the keys
    outcomes = []
    for count in (1, 2, 3):
        with torch_threads(count):
            outcomes.append(results(op, given))
            assert all_equal(results(op, given), outcomes[-1])
    for outcome in outcomes[1:]:
        for x, alone in zip(outcome, outcomes[0], strict=True):
            # The threads may cut a sum in other places.
            x, alone = x.double(), alone.double()
            assert (x - alone).abs().max() <= 1e-5 * alone.abs().max()


@pytest.mark.parametrize("op", CALLS)
@pytest.mark.parametrize("count", [1, 2, 3])
def test_any_count_of_torch_threads_is_accurate(op, count):
    with torch_threads(count), BACKENDS[extension.CPU_ISA].active() as backend:
        check_op(backend, op, **CALLS[op](F32, 130))


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_a_forked_worker_runs_the_ops_that_its_parent_has_run():
    calls = {op: arguments(op, **LARGE) for op in SPECS}
    with torch_threads(1):  # as a worker has
        expected = {op: results(op, given) for op, given in calls.items()}
    with torch_threads(3):
        for op, given in calls.items():
            results(op, given)
        loader = DataLoader(
            list(SPECS),
            batch_size=None,
            collate_fn=lambda op: all_equal(results(op, calls[op]), expected[op]),
            num_workers=2,
            multiprocessing_context="fork",
            timeout=120,
        )
        assert list(loader) == [True] * len(SPECS)


class _Heap(ctypes.Structure):
    _fields_ = (("counts", ctypes.c_size_t * 10),)  # glibc's struct mallinfo2


_heap = getattr(ctypes.CDLL(None), "mallinfo2", None)


def bytes_in_use():
    """By malloc, to the byte, and at least by Python's own allocator."""
    _heap.restype = _Heap
    gc.collect()  # which also empties Python's free lists
    counts = _heap().counts
    mapped, on_the_heap = counts[4], counts[7]
    return mapped + on_the_heap + 16 * sys.getallocatedblocks()


@pytest.fixture
def _quick_collections():
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.mark.skipif(_heap is None, reason="needs glibc 2.33")
@pytest.mark.parametrize("op", SPECS)
@pytest.mark.parametrize("calls", [600, pytest.param(10_000, marks=pytest.mark.slow)])
@pytest.mark.usefixtures("_quick_collections")
def test_memory_is_flat_over_good_and_refused_calls(op, calls):
    good = arguments(op, q=3)
    tensors = [name for name, x in good.items() if torch.is_tensor(x)]
    # The first is refused before the op has taken its other arguments, and the last after.
    bad = [good | {name: good[name].to(torch.int16)} for name in (tensors[0], tensors[-1])]
    entry, good, bad = getattr(ops, op).default, [*good.values()], [[*x.values()] for x in bad]

    def growth(count):
        before = bytes_in_use()
        for index in range(count // 2):
            entry(*good)
            with contextlib.suppress(ValueError):
                entry(*bad[index % 2])
                pytest.fail("the call was not refused")
        return bytes_in_use() - before

    with torch_threads(1):
        growth(20)
        # A leak shows in both halves. The least, 32 bytes on one kind of call, is 8 a call.
        assert min(growth(calls // 2), growth(calls // 2)) < 4 * (calls // 2)
