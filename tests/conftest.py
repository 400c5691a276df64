import os

# Before the package is imported, which reads the tuning file. No folder can lie under this path,
# so neither the tests nor their child processes see the developer's own.
os.environ["TK_CACHE_DIR"] = os.devnull

import pytest
import torch

from transformer_kernels.bench.families import FAMILIES
from transformer_kernels.engine import libraries
from transformer_kernels.engine.runtime import replay

from .card.plugin import Plugin, has_real_gpu
from .support.accuracy import DTYPES
from .support.backends import BACKENDS, Backend

# The first layer of a tiny model then records and the second replays, so every test covers both.
replay.CALLS_BEFORE_RECORDING = 0

FIRST_BACKEND = next(iter(BACKENDS.values()))

# No version of torch, Triton or transformers affects these files' quick tests. `make test-oldest`
# leaves them out, with the tests marked `any_version`, so a new test runs there by default.
ANY_VERSION = (
    "tests/gpu_proofs/test_cuda_binary.py",
    "tests/test_gpu_stages.py",
    "tests/test_workers.py",
    "tests/tune/test_command.py",
)

# Without a GPU, each test in these folders that takes `device` also runs on the simulated card.
ALSO_ON_THE_CARD = ("tests/swap/", "tests/nn/")
# The quick run takes one test in so many, and only the first of its cases on the card.
CARD_SAMPLE_STEP = 3
# Of a test that runs on every family, it takes one case in so many, and other ones for each test.
FAMILY_SAMPLE_STEP = 5
# The interpreter takes one op test in so many. Sorting makes those of experts the slowest.
INTERPRETER_STEP, INTERPRETER_STEP_FOR_EXPERTS = 2, 8


def pytest_addoption(parser):
    parser.addoption("--backends", help="run the op tests on these only, as in avx2,gpu")


def pytest_configure(config):
    config.pluginmanager.register(Plugin(), "card")
    config.addinivalue_line("markers", "family(name): the op family that `backend` must have")
    config.addinivalue_line("markers", "real_speed: too large for an emulated backend")
    config.addinivalue_line("markers", "cpu_only: left out on the backends that run a GPU's code")


def _backends_for(metafunc):
    family = metafunc.definition.get_closest_marker("family").args[0]
    large = metafunc.definition.get_closest_marker("real_speed")
    chosen = metafunc.config.getoption("backends")
    for backend in BACKENDS.values():
        if chosen and backend.name not in chosen.split(","):
            continue
        if family in backend.families and not (large and backend.emulated):
            marks = [pytest.mark.slow] if backend.slow else []
            # The first backend shows that this torch binds every op. Other instruction sets and
            # the emulators add only our own C++, where a GPU adds Triton and torch's CUDA side.
            if backend is not FIRST_BACKEND and not backend.name.startswith(("triton", "gpu")):
                marks.append(pytest.mark.any_version)
            yield pytest.param(backend, id=backend.name, marks=marks)


def _needs_a_gpu(node):
    return any(map(node.get_closest_marker, ("gpu", "card")))


def _also_runs_on_the_card(metafunc):
    test = metafunc.definition
    takes_any_device = "device" in metafunc.fixturenames and not _needs_a_gpu(test)
    return takes_any_device and test.nodeid.startswith(ALSO_ON_THE_CARD) and not has_real_gpu()


def pytest_generate_tests(metafunc):
    if _also_runs_on_the_card(metafunc):
        on_the_card = pytest.param("cuda", id="card", marks=pytest.mark.card)
        devices = [pytest.param("cpu", id=pytest.HIDDEN_PARAM), on_the_card]
        metafunc.parametrize("device", devices, indirect=True)
    if "backend" in metafunc.fixturenames:
        metafunc.parametrize("backend", list(_backends_for(metafunc)), indirect=True)
    if "dtype" in metafunc.fixturenames:
        metafunc.parametrize("dtype", DTYPES, ids=["fp32", "bf16", "fp16"])


def _on_backends(items):
    """Each test with its backend. Where `--backends` leaves it none, pytest has a placeholder."""
    for item in items:
        backend = item.callspec.params.get("backend") if hasattr(item, "callspec") else None
        if isinstance(backend, Backend):
            yield item, backend


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.nodeid.startswith(ANY_VERSION):
            item.add_marker(pytest.mark.any_version)

    for item, backend in _on_backends(items):
        if item.get_closest_marker("cpu_only") and backend.runs_gpu_code:
            item.add_marker(pytest.mark.skip("only a CPU has this op or layout"))

    on_the_card = {}
    for item in items:
        if hasattr(item, "callspec") and item.callspec.params.get("device") == "cuda":
            on_the_card.setdefault(item.function, []).append(item)
    for turn, cases in enumerate(on_the_card.values()):
        for item in cases[turn % CARD_SAMPLE_STEP == 0 :]:
            item.add_marker(pytest.mark.slow)

    of_families = {}
    for item in items:
        name = item.callspec.params.get("name") if hasattr(item, "callspec") else None
        if isinstance(name, str) and name in FAMILIES and not item.get_closest_marker("slow"):
            of_families.setdefault(item.function, []).append(item)
    for turn, cases in enumerate(of_families.values()):
        for index, item in enumerate(cases if len(cases) >= len(FAMILIES) else ()):
            if (index + turn) % FAMILY_SAMPLE_STEP:
                item.add_marker(pytest.mark.slow)

    # In the quick run only the first backend takes every dtype. The others take one for each test,
    # in turn, and the interpreter takes only some turns.
    turns = {}
    for item, backend in _on_backends(items):
        params = item.callspec.params
        if "dtype" in params and backend is not FIRST_BACKEND:
            case = (
                item.function,
                *(repr(x) for key, x in params.items() if key not in ("dtype", "backend")),
            )
            turn = turns.setdefault(case, len(turns))
            is_experts = item.get_closest_marker("family").args[0] == "moe"
            step = INTERPRETER_STEP_FOR_EXPERTS if is_experts else INTERPRETER_STEP
            skips = backend.name == "triton_interpreter" and turn % step
            if skips or params["dtype"] != DTYPES[turn % len(DTYPES)]:
                item.add_marker(pytest.mark.slow)


@pytest.fixture
def backend(request):
    with request.param.active() as active:
        yield active


@pytest.fixture
def device(request):
    return getattr(request, "param", "cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def as_a_library(monkeypatch):
    """The tests' own layers are then read as those of transformers are."""
    monkeypatch.setattr(libraries, "TRUSTED", libraries.TRUSTED | {"tests"})
