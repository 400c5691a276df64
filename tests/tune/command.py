"""Runs `transformer-kernels tune`, and reads what it stored."""

from transformer_kernels import cli
from transformer_kernels.backends import hardware, tuning

from ..support import rehearsal


def tune(*options):
    return cli.main(["tune", *map(str, options)])


def stored(device_type="cpu"):
    name = hardware.cpu_name() if device_type == "cpu" else rehearsal.NAME
    return tuning.read(tuning.path_for(device_type, name), name)
