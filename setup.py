"""Builds csrc/ with Ninja against torch's stable ABI. It needs only torch's headers."""

import importlib.util
import os
import platform
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import pybind11
from pybind11.setup_helpers import Pybind11Extension
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

CSRC = Path(__file__).resolve().parent / "csrc"
OPS = "transformer_kernels._ops"
OLDEST_TORCH = (2, 11)
TORCH_TARGET = "0x{:02x}{:02x}000000000000".format(*OLDEST_TORCH)
TORCH_HEADER = "torch/csrc/stable/library.h"  # stands for them all
CXX = os.environ.get("CXX") or "c++"
CUDA_HOME = os.environ.get("CUDA_HOME")
WANTS_CUDA = os.environ.get("TK_BUILD_CUDA") != "0"
OR_WITHOUT_CUDA = "Or set TK_BUILD_CUDA=0, and Triton runs the norms on a GPU too."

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


def installed_torches() -> list[Path]:
    """The folder of the target environment's torch, or else those of the likely targets."""
    # pip's isolation hides the environment from imports, but leaves it in sysconfig.
    spec = importlib.util.find_spec("torch")
    known = [Path(sysconfig.get_path("platlib"), "torch/version.py")]
    known += [Path(spec.origin).with_name("version.py")] if spec and spec.origin else []
    # uv's names it nowhere, so look where uv does: the active environment, which is on PATH, and
    # the nearest .venv. A wrong guess does no harm, as every torch's headers give the same ABI.
    caller = Path(os.environ.get("PWD", "."))
    prefixes = [Path(folder).parent for folder in os.get_exec_path()]
    prefixes += [folder / ".venv" for folder in (caller, *caller.parents)]
    likely = (x for p in prefixes for x in p.glob("lib/python3*/*-packages/torch/version.py"))
    return [path.parent for path in [x for x in known if x.exists()][:1] or likely]


def only_torch_headers(shared: Path, view: Path) -> Path:
    """Fills the folder `view` with torch's part of an include folder that many packages share.

    Given to -I, the shared folder would shadow the system's headers and CUDA's. Given to
    -idirafter, it would itself be shadowed by another torch in /usr/include.
    """
    view.mkdir(exist_ok=True)
    (view / "torch").unlink(missing_ok=True)
    (view / "torch").symlink_to(shared / "torch")  # the stable headers include nothing beside it
    return view


def torch_headers(build_folder: Path) -> Path:
    too_old, searched = "", []
    for folder in installed_torches():
        version = runpy.run_path(str(folder / "version.py"))["__version__"]
        if tuple(map(int, re.findall(r"\d+", version)[:2])) < OLDEST_TORCH:
            too_old = too_old or f", and {folder} is {version}"
            continue
        # A wheel holds its own headers. A package manager, such as conda, puts those of
        # PREFIX/lib/python3.x/site-packages/torch in PREFIX/include.
        own, shared = folder / "include", (folder / "../../../../include").resolve()
        if (own / TORCH_HEADER).exists():
            return own
        if (shared / TORCH_HEADER).exists():
            return only_torch_headers(shared, build_folder / "include")
        searched += [own.resolve(), shared]
    if searched:
        places = "".join(f"  {place}\n" for place in dict.fromkeys(searched))
        sys.exit(
            f"transformer_kernels needs torch's C++ headers, and found no {TORCH_HEADER} in:\n"
            f"{places}Install the package that holds them (libtorch in conda, libtorch-dev in "
            "Debian), or reinstall torch from a wheel, then try again."
        )
    needed = "transformer_kernels needs torch {}.{} or newer".format(*OLDEST_TORCH)
    # Left to the installer, a torch chosen for this machine would give way to the default one.
    sys.exit(f"{needed}{too_old}. Install the build of it that suits this machine, then try again.")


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


NVCC = shutil.which("nvcc", path=f"{CUDA_HOME}/bin" if CUDA_HOME else None)
ARCHITECTURES = cuda_architectures() if NVCC and WANTS_CUDA else []


def require_compiles(command: str, name: str, source: str, advice: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, name).write_text(source)
        command = f"{command} -std=c++20 -c {name}"
        status, output = subprocess.getstatusoutput(f"cd {shlex.quote(folder)} && {command}")
    if status:
        sys.exit(f"$ {command}\n{output}\n\n{advice}")


def check_compilers() -> None:
    """Fails at once and with advice, where the build would fail late and at length."""
    require_compiles(
        CXX,
        "probe.cpp",
        "#include <bit>\nstatic_assert(std::bit_cast<int>(0.0f) == 0);\n",
        f"transformer_kernels needs a C++20 compiler, and `{CXX}` is missing or too old. "
        "Install g++ 11 or newer, and name it in CXX if it is not the default.",
    )
    if ARCHITECTURES:
        require_compiles(
            f"{NVCC} -ccbin {CXX} {gencode_flags(ARCHITECTURES)}",
            "probe.cu",
            "",
            f"{NVCC} cannot compile C++20 with `{CXX}` for {' '.join(ARCHITECTURES)}. Set "
            "CUDA_HOME to a toolkit of CUDA 12 or newer, CXX to a compiler that it supports, and "
            f"TORCH_CUDA_ARCH_LIST to GPUs that it knows. {OR_WITHOUT_CUDA}",
        )


def ninja_file(headers: Path) -> str:
    common = f"-std=c++20 -I{shlex.quote(str(headers))} -DTORCH_TARGET_VERSION={TORCH_TARGET}"
    compile_cpp = f"{CXX} {common} -O2 -fPIC -fvisibility=hidden -fno-math-errno"
    with_cuda = " -DTK_WITH_CUDA" if ARCHITECTURES else ""
    # Without torch's headers, whose own copy of pybind11 refuses to serve the stable ABI.
    includes = [f"-I{x}" for x in (sysconfig.get_path("include"), pybind11.get_include())]
    compile_for_python = f"{CXX} -std=c++20 {shlex.join(includes)} -O2 -fPIC -fvisibility=hidden"
    link = f"{CXX} -Wl,--no-as-needed"

    commands = {}
    if ARCHITECTURES:
        nvcc = f"{NVCC} -ccbin {CXX}"
        commands["cuda.o"] = (
            CSRC / "cuda/launch.cu",
            f"{nvcc} {common}{with_cuda} -O3 {gencode_flags(ARCHITECTURES)} "
            "-Xcompiler -fPIC,-fvisibility=hidden",
        )
        link = f"{nvcc} -cudart static -Xlinker --no-as-needed,--exclude-libs,ALL"
    for source in [
        CSRC / "ops.cpp",
        *sorted(CSRC.glob("bindings/*.cpp")),
        *sorted(CSRC.glob("cpu/*.cpp")),
        *sorted(CSRC.glob("python/*.cpp")),
    ]:
        calls_python = source.stem == "out_of_memory" or source.parent.name == "python"
        command = compile_for_python if calls_python else compile_cpp + with_cuda
        commands[f"{source.parent.name}/{source.stem}.o"] = (source, command)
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
            f"  run = {CXX} -shared -x c++ /dev/null -Wl,-soname,libtorch_cpu.so",
            f"build _ops.so: run {objects} libtorch_cpu.so",
            f"  run = {link} -shared {objects} -L. -ltorch_cpu\n",
        ]
    )


class BuildWithNinja(build_ext):
    def get_ext_filename(self, name: str) -> str:
        # _ops uses only Python's stable ABI, so its name carries no Python version.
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
        if WANTS_CUDA and CUDA_HOME and not NVCC:
            # No error: images that hold only CUDA's runtime set the variable too.
            self.warn(
                f"CUDA_HOME is {CUDA_HOME}, which has no bin/nvcc, so Triton will run the norms on "
                "a GPU. For the CUDA kernels, set it to a CUDA toolkit."
            )
        folder.mkdir(parents=True, exist_ok=True)
        text = ninja_file(torch_headers(folder))
        if not script.exists() or script.read_text() != text:
            check_compilers()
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
    setup_requires=[] if installed_torches() else ["torch>={}.{}".format(*OLDEST_TORCH)],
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
