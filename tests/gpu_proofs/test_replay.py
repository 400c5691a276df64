"""A replayed launch hands Triton's launcher what the full path would have."""

import gc
import weakref

import pytest
import torch

from transformer_kernels.backends.cuda import launch_triton
from transformer_kernels.backends.triton import replay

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


def _norm(x, residual):
    launch_triton("add_norm_forward", x, residual, None, None, None, 1e-5, False, 0.0, False, False)


def test_another_layout_is_not_replayed():
    x, y = torch.zeros(2, 4, 64)
    with compiling_for(90, replays=True) as compiled:
        for residual in (x, y, y[:1].expand(4, 64), torch.zeros(257)[1:].view(4, 64), y.half()):
            before = len(compiled)
            _norm(x, residual)
            assert len(compiled) == before + 1
        with pytest.raises(ValueError, match="residual must have shape"):
            _norm(x, y[:3])
        freed = y.clone()
        freed.untyped_storage().resize_(0)
        with pytest.raises(ValueError, match="freed"):
            _norm(x, freed)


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
