import pytest
import torch

from .support.accuracy import DTYPES
from .support.backends import BACKENDS


def pytest_addoption(parser):
    parser.addoption("--backends", help="run the op tests on these only, as in avx2,gpu")


def pytest_configure(config):
    config.addinivalue_line("markers", "family(name): the op family that `backend` must have")
    config.addinivalue_line("markers", "real_speed: too large for an emulated backend")


def _backends_for(metafunc):
    family = metafunc.definition.get_closest_marker("family").args[0]
    large = metafunc.definition.get_closest_marker("real_speed")
    chosen = metafunc.config.getoption("backends")
    for backend in BACKENDS.values():
        if chosen and backend.name not in chosen.split(","):
            continue
        if family in backend.families and not (large and backend.emulated):
            marks = [pytest.mark.slow] if backend.slow else []
            yield pytest.param(backend, id=backend.name, marks=marks)


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        metafunc.parametrize("backend", list(_backends_for(metafunc)), indirect=True)
    if "dtype" in metafunc.fixturenames:
        metafunc.parametrize("dtype", DTYPES, ids=["fp32", "bf16", "fp16"])


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    # The quick run gives an emulated backend one dtype of each test, a different one each time.
    turns = {}
    for item in items:
        params = getattr(item, "callspec", None) and item.callspec.params
        if params and "dtype" in params and getattr(params.get("backend"), "emulated", False):
            case = (item.function, *(repr(x) for key, x in params.items() if key != "dtype"))
            if params["dtype"] != DTYPES[turns.setdefault(case, len(turns)) % len(DTYPES)]:
                item.add_marker(pytest.mark.slow)


@pytest.fixture
def backend(request):
    with request.param.active() as active:
        yield active


@pytest.fixture
def device():
    return "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
