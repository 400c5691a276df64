"""Builds csrc/ with Ninja against torch's stable ABI. It needs only torch's headers."""

import importlib.util
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from pybind11.setup_helpers import Pybind11Extension
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

CSRC = Path(__file__).resolve().parent / "csrc"
OPS = "transformer_kernels._ops"
TORCH_2_11 = "0x020b000000000000"

AVX2 = "-mavx2 -mfma -mf16c"
AVX512 = f"{AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl"
ISA_FLAGS = {
    "x86_64": {"avx2": AVX2, "avx512": AVX512, "avx512_bf16": f"{AVX512} -mavx512bf16"},
    "aarch64": {"neon": ""},
}
ARCHITECTURE_NAMES = {
    "Ampere": "8.0 8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0 12.0+PTX",
}


def find_torch_headers() -> Path | None:
    """Prefers the target environment's torch, which pip's isolation leaves in sysconfig."""
    spec = importlib.util.find_spec("torch")
    roots = [Path(sysconfig.get_path("platlib"), "torch")]
    roots += [Path(spec.origin).parent] if spec and spec.origin else []
    marker = "include/torch/csrc/stable/c/shim.h"
    return next((root / "include" for root in roots if (root / marker).exists()), None)


def find_nvcc() -> str | None:
    home = os.environ.get("CUDA_HOME")
    return shutil.which("nvcc", path=f"{home}/bin" if home else None)


def cuda_architectures() -> list[str]:
    """TORCH_CUDA_ARCH_LIST, less the cards before sm_80, on which torch's own ops run."""
    listed = os.environ.get("TORCH_CUDA_ARCH_LIST") or "8.0 9.0+PTX"
    for name, numbers in ARCHITECTURE_NAMES.items():
        listed = listed.replace(name, numbers)
    entries = listed.replace(";", " ").split()
    for entry in entries:
        if not re.fullmatch(r"\d+\.\d[af]?(\+PTX)?", entry):
            sys.exit(f"TORCH_CUDA_ARCH_LIST has {entry!r}: expected entries like 8.0 or 9.0+PTX")
    return [entry for entry in entries if int(entry.split(".")[0]) >= 8]


def gencode_flags(architectures: list[str]) -> str:
    flags = []
    for entry in architectures:
        number = entry.removesuffix("+PTX").replace(".", "")
        flags.append(f"-gencode arch=compute_{number},code=sm_{number}")
        if entry.endswith("+PTX"):
            flags.append(f"-gencode arch=compute_{number},code=compute_{number}")
    return " ".join(flags)


NVCC = find_nvcc()
ARCHITECTURES = cuda_architectures() if NVCC else []


def ninja_file(headers: Path) -> str:
    cxx = os.environ.get("CXX", "c++")
    common = f"-std=c++20 -I{shlex.quote(str(headers))} -DTORCH_TARGET_VERSION={TORCH_2_11}"
    common += " -DTK_WITH_CUDA" if ARCHITECTURES else ""
    compile_cpp = f"{cxx} {common} -O2 -fPIC -fvisibility=hidden -fno-math-errno"
    link = f"{cxx} -Wl,--no-as-needed"

    commands = {}
    if ARCHITECTURES:
        nvcc = f"{NVCC} -ccbin {cxx}"
        commands["cuda.o"] = (
            CSRC / "cuda/launch.cu",
            f"{nvcc} {common} -O3 {gencode_flags(ARCHITECTURES)} "
            "-Xcompiler -fPIC,-fvisibility=hidden",
        )
        link = f"{nvcc} -cudart static -Xlinker --no-as-needed,--exclude-libs,ALL"
    for source in [
        CSRC / "ops.cpp",
        *sorted(CSRC.glob("bindings/*.cpp")),
        *sorted(CSRC.glob("cpu/*.cpp")),
    ]:
        commands[f"{source.parent.name}/{source.stem}.o"] = (source, compile_cpp)
    for isa, flags in ISA_FLAGS[platform.machine()].items():
        for source in sorted(CSRC.glob("cpu/simd/*.cpp")):
            commands[f"{isa}/{source.stem}.o"] = (source, f"{compile_cpp} {flags} -DTK_ISA={isa}")

    lines = ["rule run", "  command = $run -o $out", "rule compile"]
    lines += [
        "  command = $run -MD -MF $out.d -c $in -o $out",
        "  depfile = $out.d",
        "  deps = gcc",
    ]
    for target, (source, command) in commands.items():
        escaped = re.sub(r"([$ :])", r"$\1", str(source))
        lines += [f"build {target}: compile {escaped}", f"  run = {command}"]
    objects = " ".join(commands)
    return "\n".join(
        [
            *lines,
            # An empty stand-in records the dependency; the loaded torch supplies the real library.
            "build libtorch_cpu.so: run",
            f"  run = {cxx} -shared -x c++ /dev/null -Wl,-soname,libtorch_cpu.so",
            f"build _ops.so: run {objects} libtorch_cpu.so",
            f"  run = {link} -shared {objects} -L. -ltorch_cpu\n",
        ]
    )


class BuildWithNinja(build_ext):
    def get_ext_filename(self, name: str) -> str:
        # _ops uses no Python symbol, so its name carries no Python version.
        if name.endswith("_ops"):
            return name.replace(".", "/") + ".so"
        return super().get_ext_filename(name)

    def build_extension(self, extension: Extension) -> None:
        # Not build_temp, which an editable install throws away.
        folder = CSRC.parent / "build" / f"temp.{sys.implementation.cache_tag}"
        script = folder / "build.ninja"
        if extension.name != OPS:
            extension.depends = [str(script), "csrc/cpu/processor.h"]  # the script has the flags
            super().build_extension(extension)
            return
        headers = find_torch_headers()
        if headers is None:
            sys.exit("transformer_kernels builds against torch 2.11 or newer: install it first")
        folder.mkdir(parents=True, exist_ok=True)
        text = ninja_file(headers)
        if not script.exists() or script.read_text() != text:
            script.write_text(text)
        jobs = ["-j", os.environ["MAX_JOBS"]] if os.environ.get("MAX_JOBS") else []
        subprocess.check_call(["ninja", "-C", str(folder), *jobs])
        target = Path(self.get_ext_fullpath(OPS))
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(folder / "_ops.so", target)


if sys.platform != "linux" or platform.machine() not in ISA_FLAGS:
    sys.exit("transformer_kernels builds on Linux, for x86-64 or 64-bit Arm")

setup(
    cmdclass={"build_ext": BuildWithNinja},
    setup_requires=[] if find_torch_headers() else ["torch>=2.11"],
    ext_modules=[
        Extension(OPS, []),
        Pybind11Extension(
            "transformer_kernels._facts",
            ["csrc/module.cpp"],
            cxx_std=17,
            define_macros=[("TK_CUDA_ARCHITECTURES", f'"{" ".join(ARCHITECTURES)}"')],
        ),
    ],
)
