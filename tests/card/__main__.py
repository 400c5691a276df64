"""Runs a script or a module on the simulated card."""

import argparse
import runpy
import sys

from . import KERNELS, Card
from .start import start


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
