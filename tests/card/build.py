"""Compiles csrc/ for the installed torch, once for each state of the sources."""

import fcntl
import hashlib
import importlib.util
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
_SOURCES = Path(__file__).with_name("csrc")
_BUILD = ROOT / "build" / "card"


def _torch_folder() -> Path:
    """The card must be loaded before torch is imported."""
    spec = importlib.util.find_spec("torch")
    assert spec is not None and spec.origin is not None
    return Path(spec.origin).parent


def obstacle() -> str | None:
    """Why this machine cannot have the simulated card."""
    if sys.platform != "linux" or not shutil.which("g++"):
        return "the simulated card needs Linux and g++"
    if any((_torch_folder() / "lib" / f"libtorch_{gpu}.so").exists() for gpu in ("cuda", "hip")):
        return "the simulated card needs a CPU-only build of torch"
    return None


def _compile(folder: Path, torch: Path) -> None:
    def link(source: str, target: str, *flags: str) -> None:
        command = ["g++", "-std=c++20", "-O1", "-shared", "-fPIC", str(_SOURCES / source), *flags]
        subprocess.run([*command, "-o", folder / target], check=True)

    link("driver.cpp", "libcuda.so.1", "-Wl,-soname,libcuda.so.1")
    (folder / "libcuda.so").symlink_to("libcuda.so.1")
    libraries = [f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-ltorch_cpu", "-lc10"]
    link("card.cpp", "libcard.so", f"-I{torch}/include", *libraries)


def built() -> Path:
    """The folder of libcard.so and libcuda.so.1."""
    torch = _torch_folder()
    digest = hashlib.sha256(bytes(torch))
    for source in (torch / "version.py", Path(__file__), *sorted(_SOURCES.iterdir())):
        digest.update(source.read_bytes())
    folder = _BUILD / digest.hexdigest()[:16]
    _BUILD.mkdir(parents=True, exist_ok=True)
    with open(_BUILD / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "libcard.so").exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            _compile(folder, torch)
    return folder
