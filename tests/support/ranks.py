"""Starts a program on two processes, as `torchrun` does."""

import subprocess
import sys

from .servers import ROOT


def on_two_ranks(*program):
    """What both ranks printed."""
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    command += ["--local-addr=127.0.0.1", "--nproc-per-node=2", *program]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout
