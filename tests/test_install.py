"""Every way to install, with default flags, into an environment that already has torch."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import venv
import zipfile
from pathlib import Path

import pytest
import torch

from .support.models import tiny
from .support.servers import CSRC, ROOT

PACKAGES = Path(sysconfig.get_path("platlib"))
UV = Path(sysconfig.get_path("scripts"), "uv")


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def copy_working_tree(folder):
    """With its uncommitted changes, and without what git ignores."""
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    names = [name for name in listed.split("\0") if (ROOT / name).is_file()]
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    return names


@pytest.fixture(scope="module")
def build_tools(tmp_path_factory):
    """All that an installer may fetch here, so asking for a torch fails and downloads nothing."""
    folder = tmp_path_factory.mktemp("wheels")
    tools = ["pip", "setuptools", "ninja", "pybind11"]
    run(sys.executable, "-m", "pip", "download", "--dest", folder, *tools)
    return folder


@pytest.fixture(scope="module")
def objects(tmp_path_factory, worker_id):
    """Empty when a run starts, and shared by its workers: each object is compiled once."""
    base = tmp_path_factory.getbasetemp()
    folder = (base if worker_id == "master" else base.parent) / "objects"
    folder.mkdir(exist_ok=True)
    return folder


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny("BertForSequenceClassification").save_pretrained(folder)
    return folder


class User:
    """A project folder with a .venv, a shell that has not activated it, and a checkout apart."""

    def __init__(self, folder, build_tools, objects, nvcc):
        self.project, self.checkout = folder / "project", folder / "a checkout"
        self.bin = self.project / ".venv/bin"
        self.files = copy_working_tree(self.checkout)
        self.packages = self._make_environment()
        config = folder / "uv.toml"
        config.write_text(f'no-index = true\nfind-links = ["{build_tools}"]\n')
        self.variables = {
            "HOME": str(folder),
            "PATH": str(self._make_programs(folder / "programs", objects, nvcc)),
            "MAX_JOBS": os.environ.get("MAX_JOBS", ""),
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_NO_INDEX": "1",
            "PIP_FIND_LINKS": str(build_tools),
            "UV_CONFIG_FILE": str(config),
        }
        self.run(UV, "pip", "install", "pip")

    def _make_environment(self):
        """Borrows this environment's packages, less those that an isolated build must fetch."""
        venv.create(self.bin.parent, symlinks=True)
        (packages,) = self.bin.parent.glob("lib/*/site-packages")
        for entry in PACKAGES.iterdir():
            if re.search(r"transformer_kernels|^(pip|ninja|pybind11)\b|\.pth$", entry.name):
                continue
            if entry.suffix == ".dist-info":
                # With no RECORD, no installer can remove the real files through the links.
                shutil.copytree(entry, packages / entry.name, ignore=lambda *_: ["RECORD"])
            else:
                (packages / entry.name).symlink_to(entry)
        return packages

    @staticmethod
    def _make_programs(folder, objects, nvcc):
        """One folder for all of PATH, so that nvcc can be left out wherever it is installed."""
        folder.mkdir()
        programs = {x.name: x for p in reversed(os.get_exec_path()) for x in Path(p).glob("*")}
        cache = [sys.executable, "-IS", ROOT / "tests/support/compiler_cache.py", objects]
        for name, path in programs.items():
            if name in ("c++", "g++") or (name == "nvcc" and nvcc):
                command = shlex.join(map(str, [*cache, path]))
                (folder / name).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
                (folder / name).chmod(0o755)
            elif name not in ("nvcc", "ninja"):
                (folder / name).symlink_to(path)
        return folder

    def run(self, *command):
        # A shell sets PWD, which leads to the .venv. pip must find torch without that.
        shell = {"PWD": str(self.project)} if command[0] == UV else {}
        return run(*command, cwd=self.project, env=self.variables | shell)

    def activate(self):
        """And leaves the project, so that only the activation can lead to its torch."""
        self.project = self.project.parent
        self.variables["VIRTUAL_ENV"] = str(self.bin.parent)
        self.variables["PATH"] = f"{self.bin}:{self.variables['PATH']}"

    def wheel(self, installer):
        self.run(UV, "build", "--sdist", "--out-dir", ".", self.checkout)
        shutil.rmtree(self.checkout)
        (sdist,) = self.project.glob("*.tar.gz")
        if installer == "pip":
            self.run(self.bin / "pip", "wheel", "--no-deps", sdist)
        else:
            self.run(UV, "build", "--wheel", "--out-dir", ".", sdist)
        (wheel,) = self.project.glob("*.whl")
        check_contents(sdist, wheel, self.files)
        return [f"{wheel}[transformers]"]

    def git(self, installer):
        author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for command in (["init"], ["add", "."], [*author, "commit", "-m", "A copy"]):
            self.run("git", "-C", self.checkout, *command)
        repository = self.checkout.rename(self.checkout.with_name("repository"))
        self.activate()
        return [f"transformer-kernels[transformers] @ git+{repository.as_uri()}"]

    def editable(self, installer):
        return ["-e", f"{self.checkout}[transformers]"]


def check_contents(sdist, wheel, files):
    package = {name for name in files if name.startswith("transformer_kernels/")}
    assert {"py.typed", "routes.json", "tiles.json"} <= {Path(name).name for name in package}

    with tarfile.open(sdist) as archive:
        held = {entry.name.partition("/")[2] for entry in archive if entry.isfile()}
    expected = package | {name for name in files if name.startswith("csrc/")}
    expected |= {"setup.py", "pyproject.toml", "MANIFEST.in", "setup.cfg", "PKG-INFO"}
    expected |= {"README.md", "CHANGELOG.md", "LICENSE"}
    assert {name for name in held if ".egg-info/" not in name} == expected

    with zipfile.ZipFile(wheel) as archive:
        held = {re.sub(r".*\.dist-info/", "", name) for name in archive.namelist()}
    binaries = ("_ops.so", "_facts" + sysconfig.get_config_var("EXT_SUFFIX"))
    expected = package | {f"transformer_kernels/{name}" for name in binaries}
    expected |= {"METADATA", "RECORD", "WHEEL", "entry_points.txt", "top_level.txt"}
    assert held == expected | {"licenses/LICENSE"}


def check_and_tune(user, command):
    """With no checkout, and with none of the packages that only the tests and models need."""
    for name in ("transformers", "pytest", "_pytest", "matplotlib"):
        (user.packages / name).unlink()
    report = user.run(command, "check", "--device", "cpu", "--only", "^(rotary|dropout).*bf16")
    assert "6 of 6 cases passed on cpu" in report
    user.variables["OMP_NUM_THREADS"] = "1"  # the tuner refuses cores that other tests keep busy
    only = ["--only", "route linear fp32 inference"]
    user.run(command, "tune", "--device", "cpu", "--seconds", "60", *only)
    stored = re.search(r"^tuning +(/.*\.json)$", user.run(command, "info"), re.MULTILINE)
    assert stored and "fp32 inference" in Path(stored[1]).read_text()


@pytest.mark.slow
@pytest.mark.parametrize("nvcc", [True, False], ids=["nvcc", "no_nvcc"])
@pytest.mark.parametrize("installer", ["pip", "uv"])
@pytest.mark.parametrize("source", [User.wheel, User.git, User.editable])
def test_an_install_keeps_torch_and_verifies_a_model(
    tmp_path, build_tools, objects, model, source, installer, nvcc
):
    if nvcc and not shutil.which("nvcc"):
        pytest.skip("nvcc is not installed")
    user = User(tmp_path, build_tools, objects, nvcc)
    pip = [user.bin / "pip"] if installer == "pip" else [UV, "pip"]
    user.run(*pip, "install", *source(user, installer))
    assert (user.packages / "torch").readlink() == PACKAGES / "torch"

    command = user.bin / "transformer-kernels"
    report = user.run(command, "verify", model)
    assert "feed-forward" in report and report.endswith("The answers are the same.\n")
    built = re.escape("8.0 9.0+PTX") if nvcc else "not built"
    assert re.search(rf"CUDA C\+\+ kernels +{built}", user.run(command, "info"))
    if source is User.wheel:
        check_and_tune(user, command)


class Conda:
    """An environment laid out as conda-forge's, and a checkout that has little to compile."""

    def __init__(self, folder):
        self.folder, self.prefix = folder, folder / "a conda environment"
        venv.create(self.prefix, symlinks=True)
        (packages,) = self.prefix.glob("lib/*/site-packages")
        self.torch, self.include = packages / "torch", self.prefix / "include"
        (self.torch / "include").mkdir(parents=True)  # it is there, with other libraries' headers
        shutil.copy(torch.version.__file__, self.torch)
        (self.include / "torch").symlink_to(Path(torch.__file__).with_name("include") / "torch")

        self.checkout = folder / "checkout"
        (self.checkout / "csrc").mkdir(parents=True)
        shutil.copy(ROOT / "setup.py", self.checkout)
        sources = "".join(path.read_text() for path in sorted(CSRC.rglob("*.*")))
        includes = re.findall(r"^#include <torch/.*\n", sources, re.MULTILINE)
        assert includes
        (self.checkout / "csrc/ops.cpp").write_text("".join(includes))
        (self.checkout / "csrc/module.cpp").touch()

        self.tools = folder / "tools"  # all that an isolated build can import
        self.tools.mkdir()
        for name in ("setuptools", "_distutils_hack", "pybind11"):
            (self.tools / name).symlink_to(PACKAGES / name)

    def build(self, installer):
        """pip builds with the environment's Python. uv uses another, and only PATH leads here."""
        python = self.prefix / "bin/python"
        path = [sysconfig.get_path("scripts"), *os.get_exec_path()]
        if installer == "uv":
            venv.create(self.folder / "builder", symlinks=True)
            python, path = self.folder / "builder/bin/python", [str(python.parent), *path]
        return subprocess.run(
            [python, "setup.py", "-q", "build_ext"],
            cwd=self.checkout,
            env={"PATH": ":".join(path), "PYTHONPATH": str(self.tools), "TK_BUILD_CUDA": "0"},
            capture_output=True,
            text=True,
        )


@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_a_build_takes_torchs_headers_and_no_others_from_the_environment(tmp_path, installer):
    conda = Conda(tmp_path)
    (conda.include / "stdint.h").write_text("#error another package shadows a system header\n")
    done = conda.build(installer)
    assert done.returncode == 0, done.stdout + done.stderr
    # The tests' own torch comes later on PATH, and would have served too.
    (script,) = conda.checkout.glob("build/*/build.ninja")
    assert str(PACKAGES / "torch") not in script.read_text()


def test_a_torch_without_headers_stops_the_build_and_says_where_it_looked(tmp_path):
    conda = Conda(tmp_path)
    (conda.include / "torch").unlink()
    done = conda.build("pip")
    assert done.returncode and "Traceback" not in done.stderr and not done.stdout
    assert f"in:\n  {conda.torch}/include\n  {conda.include}\nInstall" in done.stderr
