"""Runs a script or a module on the simulated card."""

import argparse
import ctypes
import os
import runpy
import sys

from .. import card
from . import KERNELS, Card, build, native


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
    card.running = chosen


def main() -> None:
    parser = argparse.ArgumentParser("python -m tests.card", description=__doc__)
    parser.add_argument("--sm", type=int, default=Card.sm, help="as in 86")
    parser.add_argument("--kernels", choices=KERNELS, default=Card.kernels)
    parser.add_argument("-m", dest="is_module", action="store_true", help="the target is a module")
    parser.add_argument("target")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    start(Card(options.sm, options.kernels))
    sys.argv = [options.target, *options.arguments]
    if options.is_module:
        runpy.run_module(options.target, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(options.target, run_name="__main__")


main()
