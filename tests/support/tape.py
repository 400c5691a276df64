"""CUDA graphs for a machine with no GPU: a tape of ops, replayed on the tensors that it saw."""

import contextlib
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from transformer_kernels.backends import capture

from .models import UnseenMode

_SYNCS = ("item", "_local_scalar_dense", "is_nonzero", "nonzero", "equal")


def _address(x):
    """A graph knows memory, and does not follow a tensor that is moved."""
    return x.detach()


class Tape(UnseenMode):
    def __init__(self):
        super().__init__()
        self.steps, self.before = [], []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket.__name__ in _SYNCS:
            raise RuntimeError("operation not permitted when stream is capturing")
        for x, declared in zip(args, op._schema.arguments, strict=False):
            if declared.is_write and torch.is_tensor(x):
                self.before.append((x, x.clone()))
        result = op(*args, **(kwargs or {}))
        self.steps.append(
            (op, *tree_map_only(torch.Tensor, _address, (args, kwargs or {}, result)))
        )
        return result

    def undo(self):
        """Capturing runs nothing."""
        for x, values in reversed(self.before):
            x.copy_(values)

    def replay(self):
        for op, args, kwargs, result in self.steps:
            for old, new in zip(tree_leaves(result), tree_leaves(op(*args, **kwargs)), strict=True):
                if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


class GraphRecorder:
    def __init__(self, device):
        self.device, self.turn = device, contextlib.nullcontext

    def capture(self, work):
        tape = Tape()
        try:
            with (
                mock.patch.object(capture, "is_under_way", lambda: True),
                mock.patch.object(torch.cuda, "is_current_stream_capturing", lambda: True),
                tape,
            ):
                return tape, work()
        finally:
            tape.undo()


def standing_in():
    return mock.patch.multiple(capture, GraphRecorder=GraphRecorder, supports=lambda device: True)
