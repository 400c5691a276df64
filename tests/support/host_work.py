"""What a call costs the host: Python frames, launches, waits for the device and bytes moved.

CPU tensors stand in for a GPU's. Triton's real launcher runs on the stand-in driver, so a Triton
kernel's results are garbage. torch's ops and the C++ norm run on the CPU, and count as one launch.
"""

import contextlib
import gc
import sys
from dataclasses import astuple, dataclass
from pathlib import Path
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves

from transformer_kernels.backends import cuda
from transformer_kernels.functional import self_check

from .backends import redirected, widening_products
from .models import UnseenMode

_TESTS = str(Path(__file__).parents[1])
_TRITON_OPS = [name for name in cuda.TRITON_OPS if not name.startswith("add_norm")]
_WAITS = ("_local_scalar_dense", "nonzero", "equal", "is_nonzero")
_NO_LAUNCH = ("empty", "new_empty", "_unsafe_view", "lift_fresh")


@contextlib.contextmanager
def gpu_routes():
    """Yields the launches that Triton compiled."""
    from .offline import compiling_for

    with (
        compiling_for(90, replays=True) as launches,
        mock.patch.object(torch.Tensor, "is_cuda", True, create=True),
        mock.patch.object(torch.Tensor, "is_cpu", False, create=True),
        mock.patch.object(self_check, "is_needed", lambda x: False),
        # No kernel really runs, so a step of generation would fail its check.
        mock.patch("transformer_kernels.huggingface.decoding.runner.agree", lambda *_: True),
        mock.patch.object(cuda, "NVCC_OPS", ()),
        widening_products(),
        redirected(_TRITON_OPS, cuda.launch_triton, must_run=False),
    ):
        yield launches


@contextlib.contextmanager
def autocast():
    """The CPU's autocast does the casting, and CUDA's flags tell our routes of it."""
    dtype = torch.get_autocast_dtype("cuda")
    torch.set_autocast_enabled("cuda", True)
    torch.set_autocast_dtype("cuda", torch.bfloat16)
    try:
        with torch.autocast("cpu", torch.bfloat16):
            yield
    finally:
        torch.set_autocast_enabled("cuda", False)
        torch.set_autocast_dtype("cuda", dtype)


def frames(call):
    """Of Python, less the tests' own."""
    count = 0

    def note(frame, event, _):
        nonlocal count
        count += event == "call" and not frame.f_code.co_filename.startswith(_TESTS)

    gc.disable()
    sys.setprofile(note)
    try:
        call()
    finally:
        sys.setprofile(None)
        gc.enable()
    return count


def _bytes(values):
    """What broadcasts is read once."""
    tensors = {id(x): x for x in tree_leaves(values) if isinstance(x, torch.Tensor)}.values()
    return sum(min(x.nbytes, x.untyped_storage().nbytes()) for x in tensors)


def _is_view(op, tensors, result):
    """Below autograd, `to` and `reshape` arrive whole, and say that they may return a view."""
    storage = op.is_view and tensors[0].untyped_storage()
    return op.is_view and all(x.untyped_storage() is storage for x in tree_leaves(result))


class DeviceWork(UnseenMode):
    """A tensor is on the host if `cpu()` made it, or if it comes from such tensors alone."""

    def __init__(self):
        super().__init__()
        self.launches, self.syncs, self.bytes = [], 0, 0
        self._on_host = {}

    def __enter__(self):
        from triton.runtime.jit import JITFunction

        from transformer_kernels.backends.triton import replay

        run = JITFunction.run

        def launch(function, *args, grid, **kwargs):
            self._note(function.__name__, (args, kwargs))
            run(function, *args, grid=grid, **kwargs)  # with no result, nothing is replayed

        self._patches = contextlib.ExitStack()
        self._patches.enter_context(mock.patch.object(JITFunction, "run", launch))
        self._patches.enter_context(mock.patch.object(replay, "_plans", {}))
        self._patches.enter_context(
            mock.patch.object(torch.Tensor, "cpu", lambda x: self._fetch(x), create=True)
        )
        return super().__enter__()

    def __exit__(self, *error):
        self._patches.close()
        return super().__exit__(*error)

    def _note(self, name, values):
        self.launches.append(name)
        self.bytes += _bytes(values)

    def _fetch(self, x):
        if id(x) in self._on_host:
            return x
        self.syncs += 1
        copy = x.clone()
        self.launches.pop()
        self._on_host[id(copy)] = copy
        return copy

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name = op.overloadpacket.__name__
        if name in _TRITON_OPS:  # its launcher may call torch's products too
            UnseenMode.__enter__(inner := _Forwarding(self))
            try:
                return cuda.launch_triton(name, *args)
            finally:
                inner.__exit__(None, None, None)
        result = op(*args, **(kwargs or {}))
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        if tensors and all(id(x) in self._on_host for x in tensors):
            self._on_host |= {id(x): x for x in tree_leaves(result)}
        elif name in _WAITS:
            self.syncs += 1
        elif not (name.startswith(_NO_LAUNCH) or _is_view(op, tensors, result)):
            self._note(name, (tensors, result))
            self.launches += ["sum"] * (name == "add_norm_backward")  # of its partial sums
        return result


class _Forwarding(UnseenMode):
    def __init__(self, counter):
        super().__init__()
        self._counter = counter

    def __torch_dispatch__(self, *call):
        return self._counter.__torch_dispatch__(*call)


@dataclass(frozen=True)
class Counts:
    frames: float
    launches: float
    syncs: float
    bytes: float


def counts(call):
    """Of a call that has been made before, so that nothing is recorded or compiled any more."""
    for _ in range(2):
        call()
    count = frames(call)
    with DeviceWork() as work:
        call()
    return Counts(count, len(work.launches), work.syncs, work.bytes)


def for_each_layer(few, many, more_layers):
    """What the model around the layers costs drops out of the difference."""
    pairs = zip(astuple(few), astuple(many), strict=True)
    return Counts(*((b - a) / more_layers for a, b in pairs))


class Largest(UnseenMode):
    """The most elements that any op has returned."""

    elements = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        sizes = [x.numel() for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
        self.elements = max([self.elements, *sizes])
        return result
