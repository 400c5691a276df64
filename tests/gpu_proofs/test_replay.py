"""A replayed launch hands Triton's launcher what the full path would have."""

import gc
import time
import weakref
from unittest import mock

import pytest
import torch
from triton.runtime import driver

from transformer_kernels.backends import cuda
from transformer_kernels.backends.cuda import launch_triton
from transformer_kernels.backends.triton import private, replay

from ..ops.test_threads import at_once
from ..support.offline import CALLS, compiling_for
from . import calls

BF16 = torch.bfloat16
CALLERS = {
    "attention": lambda: calls.attention(BF16, 64, ("dropout", "padding")),
    "attention backward": lambda: calls.attention(BF16, 64, needs=calls.ALL),
    "packed attention": lambda: calls.packed_attention(BF16, 64),
    "decode": lambda: calls.decode(BF16, 64, ("padding",), keys=3000),
    "feed-forward": lambda: calls.feed_forward(BF16, False),
    "feed-forward backward": lambda: calls.feed_forward(BF16, False, needs=calls.ALL),
    "joined backward": lambda: calls.packed_attention(BF16, 64, ("joined",), needs=7),
    "projections": lambda: calls.projections(BF16),
    "rotary": lambda: calls.rotary(BF16),
    "norm": lambda: calls.add_norm(BF16, 768, training=True),
    "loss": lambda: calls.cross_entropy(BF16, needs=1),
}


def _leaves(x):
    return [leaf for item in x for leaf in _leaves(item)] if isinstance(x, tuple) else [x]


def _launches_of(call, monkeypatch):
    """With each address as its tensor's place among the op's arguments and results."""
    operands = []

    def spy(op, *args):
        operands.extend(_leaves((args, launch_triton(op, *args))))

    monkeypatch.setattr(calls, "launch_triton", spy)
    CALLS.clear()
    call()
    known = [x.data_ptr() for x in operands if torch.is_tensor(x)]

    def plain(x):
        x = x.data_ptr() if torch.is_tensor(x) else x
        if type(x) is not int or x < 1 << 24:
            return x
        return f"tensor {known.index(x)}" if x in known else "scratch"

    # Less the launch's metadata and hooks.
    return [(name, [plain(x) for x in _leaves(args[:3] + args[9:])]) for name, args in CALLS]


@pytest.mark.parametrize("name", CALLERS)
def test_a_replay_launches_the_same_on_the_new_tensors(monkeypatch, name):
    with compiling_for(90, replays=True) as compiled:
        first = _launches_of(CALLERS[name], monkeypatch)
        count = len(compiled)
        assert first and _launches_of(CALLERS[name], monkeypatch) == first
        assert len(compiled) == count


@pytest.mark.parametrize("name", ["attention", "norm"])
def test_another_dropout_rate_is_replayed_with_its_own_numbers(monkeypatch, name):
    def at(rate):
        def launch(op, *args):
            return cuda.launch_triton(
                op, *(rate if type(x) is float and x == 0.1 else x for x in args)
            )

        monkeypatch.setitem(globals(), "launch_triton", launch)
        return _launches_of(CALLERS[name], monkeypatch)

    with compiling_for(90, replays=True) as compiled:
        recorded, count = at(0.3), len(compiled)
        assert at(0.2) != recorded and len(compiled) == count
        replay.forget()
        at(1.0)
        assert at(0.3) == recorded and len(compiled) == 2 * count


def _norm(x, residual):
    options = (1e-5, False, 0.0, 1.0, 0.0, False, False, "")
    launch_triton("add_norm_forward", x, residual, None, None, None, None, *options)


def test_another_layout_is_not_replayed():
    x, y = torch.zeros(2, 4, 64)
    with compiling_for(90, replays=True) as compiled:
        for residual in (x, y, y[:1].expand(4, 64), torch.zeros(257)[1:].view(4, 64), y.half()):
            before = len(compiled)
            _norm(x, residual)
            assert len(compiled) == before + 1
        with pytest.raises(ValueError, match="residual must have shape"):
            _norm(x, y[:3])


def test_launches_have_one_name_just_if_triton_gives_them_one_binary(monkeypatch):
    names, start = [], replay._start

    def note(launches):
        names.extend(private.binary_of(x.kernel, x.args, x.keywords) for x in launches)
        return start(launches)

    monkeypatch.setattr(replay, "_start", note)
    wide = torch.zeros(16, 256)
    residuals = [wide[:rows, :64] for rows in (1, 4, 16)]
    residuals += [wide[:4, 1:65], wide[:4, 4:68], wide[:4, :128:2], wide[:4, :64].half()]
    residuals += [torch.zeros(4, pitch)[:, :64] for pitch in (65, 72, 80)]
    residuals.append(torch.empty(2**31 + 64, device="meta").as_strided((2, 64), (2**31, 1)))
    with compiling_for(90) as launches:
        for residual in residuals:
            _norm(residual.new_zeros(residual.shape, dtype=torch.float32), residual)
    hashes = [launch.kernel.hash for launch in launches]
    assert [*map(names.index, names)] == [*map(hashes.index, hashes)]
    assert 1 < len(set(names)) < len(residuals)


@pytest.mark.parametrize("offset", [0, 256])
def test_freed_storage_is_not_replayed(offset):
    x, residual = torch.zeros(4, 64), torch.zeros(512)[offset : offset + 256].view(4, 64)
    with compiling_for(90, replays=True):
        _norm(x, residual)
        residual.untyped_storage().resize_(0)
        with pytest.raises(ValueError, match="residual is larger than its storage"):
            _norm(x, residual)


def test_a_grid_past_cudas_limit_is_refused():
    # Each of many sequences may be the longest, so each gets programs for all of its blocks.
    heads = torch.empty(1 << 20, 1, 16, dtype=BF16, device="meta")
    starts = torch.empty(1 << 20, dtype=torch.int32, device="meta")
    options = (None, 1 << 20, 1 << 20, True, 1.0, -1, -1, False, 0.0, 0.0)
    with compiling_for(90), pytest.raises(ValueError, match="programs"):
        launch_triton(
            "packed_attention_forward", heads, heads, heads, *[None] * 3, starts, starts, *options
        )


def test_threads_record_and_replay_their_own_launches():
    def work(index):
        x = torch.zeros(2 + index % 4, 64)
        for _ in range(2):
            _norm(x, None)
        return x

    with compiling_for(90, replays=True):
        _norm(torch.zeros(9, 64), None)  # compiles
        CALLS.clear()
        # Each launch gives way to the other threads in the middle.
        with mock.patch.object(driver.active, "get_current_stream", lambda _: time.sleep(1e-3)):
            inputs = at_once(work)
    launched = [args[9][0] for _, args in CALLS]
    addresses = [x.data_ptr() if torch.is_tensor(x) else x for x in launched]
    assert sorted(addresses) == sorted(2 * [x.data_ptr() for x in inputs])


def test_plans_are_bounded_and_keep_no_tensor(monkeypatch):
    monkeypatch.setattr(replay, "_MAX_PLANS", 3)
    with compiling_for(90, replays=True):
        for rows in range(2, 9):
            x = torch.zeros(rows, 64)
            _norm(x, None)
        assert 0 < len(replay._plans) <= 3
        x = weakref.ref(x)
        CALLS.clear()
        gc.collect()
        assert x() is None
