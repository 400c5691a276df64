"""Builds and runs the kernels in another process: CUDA on fibers, NEON on qemu, or sanitized."""

import contextlib
import fcntl
import functools
import hashlib
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path

import pybind11
import torch

ROOT = Path(__file__).parents[2]
CSRC = ROOT / "csrc"
REMOTE = Path(__file__).with_name("remote")
BUILD = ROOT / "build" / "tests"
SANITIZE = ["-fsanitize=address", "-fsanitize=undefined", "-fno-sanitize-recover=all"]


def _build(name, command, csrc=CSRC):
    """Compiles once for each state of the sources, whichever worker asks first."""
    digest = hashlib.sha256(" ".join(map(str, command)).replace(str(csrc), "").encode())
    for source in sorted([*csrc.rglob("*.*"), *REMOTE.iterdir()]):
        digest.update(source.read_bytes())
    target = BUILD / f"{name}-{digest.hexdigest()[:16]}"
    BUILD.mkdir(parents=True, exist_ok=True)
    with open(BUILD / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not target.exists():
            for stale in BUILD.glob(f"{name}-*"):
                stale.unlink()
            subprocess.run([*command, "-std=c++20", f"-I{csrc}", "-o", target], check=True)
    return target


@functools.cache
def client_ops():
    """The real bindings, registered as `tk_remote`, with a server for their kernels."""
    bindings = [path for path in sorted(CSRC.glob("bindings/*.cpp")) if path.stem != "threads"]
    torch_root = Path(torch.__file__).parent
    command = ["g++", "-shared", "-fPIC", "-fvisibility=hidden"]
    # torch's own copy of pybind11 refuses to serve the stable ABI, so it must come last.
    headers = (sysconfig.get_path("include"), pybind11.get_include(), torch_root / "include")
    command += [f"-I{folder}" for folder in headers]
    command += ["-DTORCH_TARGET_VERSION=0x020b000000000000", "-DTK_LIBRARY=tk_remote"]
    command += [CSRC / "ops.cpp", REMOTE / "client.cpp", *bindings]
    command += [f"-L{torch_root}/lib", "-ltorch_cpu"]
    torch.ops.load_library(_build(f"client{torch.__version__}", command))
    return torch.ops.tk_remote


def _cpu_sources(csrc):
    simd = sorted(csrc.glob("cpu/simd/*.cpp"))
    shared = [csrc / "cpu/scratch.cpp", csrc / "cpu/choices.cpp"]
    return ["-DTK_ISA=served", REMOTE / "cpu_server.cpp", *shared, *simd]


def neon_command():
    command = ["aarch64-linux-gnu-g++", "-O2", "-static", *_cpu_sources(CSRC)]
    return ["qemu-aarch64", _build("neon", command)]


def sanitized_command():
    command = ["g++", "-O1", "-march=native", *SANITIZE, *_cpu_sources(CSRC)]
    return [_build("sanitized", command)]


def fibers_command(csrc=CSRC, name="fibers"):
    # nvcc only hands the file to the host compiler, with the toolkit's headers on the path.
    host_flags = ",".join([*SANITIZE, "-fno-strict-aliasing"])
    command = ["nvcc", "-cudart", "none", "-Xcompiler", host_flags, REMOTE / "cuda_server.cpp"]
    return [_build(name, command, csrc)]


def missing(*programs):
    return next((program for program in programs if not shutil.which(program)), None)


class Server:
    def __init__(self, command):
        self.ops = client_ops()
        self.log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self.log
        )

    def call(self, op, *args):
        self.ops.connect(self.process.stdin.fileno(), self.process.stdout.fileno())
        try:
            return getattr(self.ops, op)(*args)
        except RuntimeError as error:
            if "the other process is gone" not in str(error):
                raise
            self.process.kill()
            self.log.seek(0)
            raise RuntimeError(f"the kernel died:\n{self.log.read()[:4000]}") from error

    def close(self):
        self.process.kill()
        with contextlib.suppress(BrokenPipeError):
            self.process.communicate()
        self.log.close()
