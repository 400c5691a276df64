"""Gives this process the card."""

import ctypes
import os
import sys

from .. import card
from . import Card, build, native


def start(chosen: Card) -> None:
    if reason := build.obstacle():
        sys.exit(reason)
    # torch looks for CUDA's hooks once, while it is imported.
    assert "torch" not in sys.modules
    folder = build.built()
    native.load(folder).register_device()
    # Nothing that a simulated card has passed or measured may reach the developer's own cache.
    os.environ.setdefault("TK_CACHE_DIR", os.devnull)
    os.environ["TRITON_LIBCUDA_PATH"] = str(folder)

    from . import kernels, runtime, vendor

    runtime.install(chosen.sm, ctypes.CDLL(str(folder / "libcuda.so.1"), ctypes.RTLD_GLOBAL))
    vendor.install(chosen.sm)
    native.library().register_aten()
    kernels.install(chosen.kernels)
    vendor.let_histc_take_integers()
    card.running = chosen
