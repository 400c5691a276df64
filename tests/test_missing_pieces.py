"""Whatever is missing or too old, the user is told what to do."""

import importlib
import os
import re
import runpy
import shutil
import subprocess
import sys
import sysconfig
from unittest import mock

import pytest
import torch

import transformer_kernels as tk
from transformer_kernels.backends import cuda, extension
from transformer_kernels.cli import main
from transformer_kernels.functional import routing

from .support.models import tiny
from .support.servers import ROOT

needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not installed")


@pytest.fixture
def failed_build(tmp_path):
    """Runs a copy of setup.py, with no sources, and returns what it complained of."""

    def build(**variables):
        shutil.copy(ROOT / "setup.py", tmp_path)
        done = subprocess.run(
            [sys.executable, "setup.py", "-q", "build_ext"],
            cwd=tmp_path,
            env={"PATH": os.environ["PATH"], **variables},
            capture_output=True,
            text=True,
        )
        assert done.returncode and "Traceback" not in done.stderr, done.stderr
        return done.stderr

    return build


def compiler_with(folder, flag):
    path = folder / "g++"
    path.write_text(f'#!/bin/sh\nexec {shutil.which("g++")} "$@" {flag}\n')
    path.chmod(0o755)
    return str(path)


def test_a_missing_compiler_is_named(failed_build):
    assert re.search(r"`absent\+\+` is missing.*Install g\+\+ 11", failed_build(CXX="absent++"))


def test_a_compiler_without_cpp20_is_refused(failed_build, tmp_path):
    assert "needs a C++20 compiler" in failed_build(CXX=compiler_with(tmp_path, "-std=c++17"))


def test_a_cuda_home_without_nvcc_is_named_and_the_build_goes_on(failed_build, tmp_path):
    message = failed_build(CUDA_HOME=str(tmp_path), CXX="absent++")
    assert f"CUDA_HOME is {tmp_path}, which has no bin/nvcc" in message
    assert "C++20" in message  # the next check


@needs_nvcc
def test_an_architecture_that_nvcc_rejects_is_named(failed_build):
    message = failed_build(TORCH_CUDA_ARCH_LIST="8.0 99.0")
    assert re.search("for 8.0 99.0.*TORCH_CUDA_ARCH_LIST.*TK_BUILD_CUDA=0", message)


@needs_nvcc
def test_a_host_compiler_that_nvcc_rejects_is_named(failed_build, tmp_path):
    too_new = compiler_with(tmp_path, "-U__GNUC__ -D__GNUC__=99")
    message = failed_build(CXX=too_new)
    assert f"nvcc cannot compile C++20 with `{too_new}`" in message and "TK_BUILD_CUDA=0" in message


def test_an_old_torch_stops_the_build_and_is_not_replaced(tmp_path, monkeypatch):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/version.py").write_text("__version__ = '2.9.1+cu126'")
    monkeypatch.setattr("sysconfig.get_path", lambda name: str(tmp_path))
    with mock.patch("setuptools.setup") as setup:
        script = runpy.run_path(str(ROOT / "setup.py"))
    assert setup.call_args.kwargs["setup_requires"] == []
    with pytest.raises(SystemExit, match=r"needs torch 2\.11 or newer, and .* is 2\.9\.1.*Install"):
        script["torch_headers"](tmp_path)


def test_torch_is_a_build_requirement_where_there_is_none(tmp_path, monkeypatch):
    monkeypatch.setattr("sysconfig.get_path", lambda name: str(tmp_path))
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("PWD", "/")
    with mock.patch("setuptools.setup") as setup:
        runpy.run_path(str(ROOT / "setup.py"))
    assert setup.call_args.kwargs["setup_requires"] == ["torch>=2.11"]


def test_an_unbuilt_checkout_says_how_to_build(tmp_path):
    (tmp_path / "backends").mkdir()
    with pytest.raises(ImportError, match=r"no compiled extension.*make build"):
        runpy.run_path(shutil.copy(extension.__file__, tmp_path / "backends"))


def test_an_old_torch_stops_the_import(monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.9.1+cu126"))
    with pytest.raises(ImportError, match=r"torch 2\.11 or newer, and this is 2\.9\.1.*upgrade"):
        importlib.reload(tk)


def test_the_command_names_the_extra_that_it_needs(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert main(["verify", "bert", "--random-weights"]) == 2
    assert 'pip install ".[transformers]"' in capsys.readouterr().err


def test_an_old_transformers_is_refused_before_its_missing_parts_are_imported(monkeypatch):
    model = tiny("BertModel")
    monkeypatch.setattr("transformers.__version__", "4.57.1")
    monkeypatch.delattr("transformers.utils.output_capturing")
    monkeypatch.setitem(sys.modules, "transformers.utils.output_capturing", None)
    monkeypatch.delattr(tk, "huggingface", raising=False)
    for name in [name for name in sys.modules if name.startswith(f"{tk.__name__}.huggingface")]:
        monkeypatch.delitem(sys.modules, name)
    with pytest.raises(ImportError, match=r'this is 4\.57\.1: pip install "transformers>=5\.17"'):
        tk.accelerate(model)


def test_the_oldest_tested_versions_are_the_oldest_allowed():
    floors = dict(re.findall(r'"([a-z]+)>=([\d.]+)"', (ROOT / "pyproject.toml").read_text()))
    pins = dict(re.findall(r"(\w+)==(\d+\.\d+)", (ROOT / "requirements-oldest.txt").read_text()))
    assert (pins["torch"], pins["transformers"]) == (floors["torch"], floors["transformers"])


@pytest.fixture
def card(monkeypatch):
    """Sets the architecture that routing sees, under a build for sm_80 alone."""
    card = mock.Mock(return_value=80)
    monkeypatch.setattr(cuda, "architecture", card)
    monkeypatch.setattr(cuda, "NVCC_OPS", ("add_norm_forward", "add_norm_backward"))
    monkeypatch.setattr(extension, "CUDA_ARCHITECTURES", ("8.0",))
    monkeypatch.setattr(routing, "_why_not_on", routing._why_not_on.__wrapped__)  # uncached
    return card


def attention():
    x = torch.linspace(-1, 1, 8 * 256 * 64, device="cuda").view(1, 8, 256, 64)
    return tk.functional.attention(x, x, x)


def norm():
    x = torch.linspace(-1, 1, 64, device="cuda").view(4, 16)
    return tk.functional.add_norm(x, x, x[0])


def assert_falls_back(op, reason):
    with tk.backend("native"), pytest.raises(RuntimeError, match=reason):
        op()
    with tk.backend("reference"):
        expected = op()
    with pytest.warns(RuntimeWarning, match=reason):
        torch.testing.assert_close(op(), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("op", [attention, norm])
def test_a_card_before_sm_80_falls_back_and_says_why(card, op):
    card.return_value = 75
    assert_falls_back(op, "the GPU is sm_75, and the kernels need sm_80")


@pytest.mark.gpu
def test_a_card_that_the_build_has_no_code_for_falls_back_and_says_why(card):
    card.return_value = 90
    assert_falls_back(norm, "no code for sm_90: add it to TORCH_CUDA_ARCH_LIST")


@pytest.mark.gpu
def test_a_gpu_without_triton_falls_back_and_says_why(card, monkeypatch):
    monkeypatch.setattr(cuda, "HAS_TRITON", False)
    assert_falls_back(attention, "Triton is not installed: install the version that torch")


def assert_obstacle(reason):
    assert re.search(reason, cuda.triton_obstacle())


def test_an_unwritable_triton_cache_is_an_obstacle(monkeypatch, tmp_path):
    (tmp_path / "file").touch()  # permissions would not stop root
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "file/cache"))
    assert_obstacle("cannot write to .*file/cache: set TRITON_CACHE_DIR")


def test_triton_without_a_c_compiler_is_an_obstacle(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    assert_obstacle("Triton needs a C compiler: install gcc")


def test_a_cc_that_names_no_compiler_is_an_obstacle(monkeypatch):
    monkeypatch.setenv("CC", "absent-cc")
    assert_obstacle("Triton needs a C compiler")


def test_triton_without_pythons_headers_is_an_obstacle(monkeypatch, tmp_path):
    monkeypatch.setattr(sysconfig, "get_path", lambda *_: str(tmp_path))
    assert_obstacle(r"Triton needs Python\.h: install .* python3\.\d+-dev")


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has the driver's library")
def test_triton_without_the_drivers_library_is_an_obstacle(monkeypatch):
    from triton.backends.nvidia.driver import CudaDriver

    # torch can see a GPU through a library that Triton's linker does not find.
    monkeypatch.setattr(CudaDriver, "is_active", staticmethod(lambda: True))
    assert_obstacle(r"libcuda\.so cannot.*libcuda\.so\.1 in TRITON_LIBCUDA_PATH")


def test_a_whole_toolchain_is_no_obstacle():
    from .support.offline import compiling_for

    with compiling_for(80):
        assert cuda.triton_obstacle() is None
