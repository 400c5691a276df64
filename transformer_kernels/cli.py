"""The `transformer-kernels` command."""

import argparse
import functools
import sys
from collections.abc import Sequence

from .bench import command as models
from .check import command as check
from .tune import command as tune

_COMMANDS = {
    "bench": (models.bench, "check a model's answers and time it, stock against accelerated"),
    "verify": (models.verify, "show what is swapped in a model and check its answers"),
    "info": (models.info, "show the build and the hardware, and what a model would have swapped"),
    "check": (check.run, "try every kernel and a few models here; a pass turns on CUDA graphs"),
    "tune": (tune.run, "find and store the fastest tiles and routes for this hardware"),
}
_OWN_OPTIONS = {"check": check.add_options, "tune": tune.add_options}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="transformer-kernels")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, (run, summary) in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        command.set_defaults(run=run)
        _OWN_OPTIONS.get(name, functools.partial(models.add_options, command=name))(command)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0 if all is well, 1 if the answers differ, and 2 for bad input."""
    arguments = _parser().parse_args(argv)
    try:
        return arguments.run(arguments)
    except (ImportError, ValueError, OSError) as error:
        print(f"transformer-kernels: {error}", file=sys.stderr)
        return 2
