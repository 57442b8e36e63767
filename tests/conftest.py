import os
from fnmatch import fnmatchcase
from importlib.util import find_spec

import pytest
import torch

from accelops import _backend
from accelops._dispatch import OPERATORS
from accelops.testing._parity import determinism

os.environ["ACCELOPS_STRICT"] = "1"  # a fallback never passes under another backend's name

if find_spec("hypothesis"):  # a GPU node need not have it
    from hypothesis import HealthCheck, settings

    seeded = {"derandomize": True, "deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
    settings.register_profile("seeded", **seeded, max_examples=150)
    settings.register_profile("short", **seeded, max_examples=25)  # for the emulators
    settings.register_profile("long", settings.get_profile("seeded"), derandomize=False, max_examples=5000)
    settings.load_profile("seeded")
else:
    collect_ignore = ["test_properties.py"]


def pytest_addoption(parser):
    parser.addoption("--backend", help="run only the tests that take a backend, on this one, which must be present")


@pytest.hookimpl(trylast=True)  # so that one case meets the backends in a row
def pytest_generate_tests(metafunc):
    if "backend" not in metafunc.fixturenames:
        return
    present = [each.name for each in _backend.unasked()]
    # Every install has the CPU's library, so its absence is a failure.
    absent = [
        pytest.param(name, marks=[] if name == "cpu" else pytest.mark.skip(reason=reason))
        for name, reason in _backend.UNAVAILABLE.items()
    ]
    named = metafunc.config.getoption("--backend")
    metafunc.parametrize("backend", [named] if named else present + absent, indirect=True)


def pytest_collection_modifyitems(config, items):
    """A test marked `backends("cuda*")` is about those alone."""

    def wanted(item):
        if "backend" not in item.fixturenames:
            return not config.getoption("--backend")
        mark, name = item.get_closest_marker("backends"), item.callspec.params["backend"]
        return mark is None or any(fnmatchcase(name, pattern) for pattern in mark.args)

    config.hook.pytest_deselected(items=[item for item in items if not wanted(item)])
    items[:] = filter(wanted, items)


@pytest.fixture
def backend(request):
    """Each backend in turn, in effect for the test."""
    with _backend.using(_backend.find(request.param)) as chosen:
        yield chosen


@pytest.fixture
def deterministic():
    """For tests that compare two runs bit by bit."""
    with determinism():
        yield


@pytest.fixture
def device(backend):
    return backend.device


@pytest.fixture(params=OPERATORS)
def operator(request):
    return OPERATORS[request.param]


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
