import os
import sys
from importlib import import_module
from importlib.util import find_spec

import pytest
import torch
from fake_node import Node
from samples import OPERATORS, ROOT

from accelops import compat
from accelops._core import backends, warning
from accelops.cli._main import main
from accelops.compat import _catalogue
from accelops.testing._parity import determinism

pytest_plugins = ["pytester"]
os.environ["ACCELOPS_STRICT"] = "1"  # a fallback never passes under another backend's name

if find_spec("hypothesis"):  # a GPU node need not have it
    from hypothesis import HealthCheck, settings

    seeded = {"derandomize": True, "deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
    settings.register_profile("seeded", **seeded, max_examples=60)
    settings.register_profile("short", **seeded, max_examples=25)  # for the emulators
    settings.register_profile("long", settings.get_profile("seeded"), derandomize=False, max_examples=5000)
    settings.load_profile("seeded")
else:
    collect_ignore = ["test_properties.py"]


def pytest_collection_modifyitems(config, items):
    """With --accel-device, only the tests that take a backend run. Those for other backends are left out."""

    def wanted(item):
        if "accel_backend" not in item.fixturenames:
            return not config.getoption("--accel-device")
        return item.callspec.params["accel_backend"] is not None

    config.hook.pytest_deselected(items=[item for item in items if not wanted(item)])
    items[:] = filter(wanted, items)


@pytest.fixture
def backend(accel_backend):
    return accel_backend


@pytest.fixture
def device(accel_device):
    return accel_device


@pytest.fixture
def tuned(backend):
    if backend.name == "reference":
        pytest.skip("the reference is what the others are held to")
    return backend


@pytest.fixture
def mock_npu(backend):
    if "npu_mock" not in sys.modules:
        pytest.skip("needs the mock NPU")
    module = sys.modules["npu_mock"]
    module.refusals.clear()
    yield module
    assert not module.refusals


@pytest.fixture
def without_a_library(monkeypatch):
    """The CPU stands for any device that has none."""
    monkeypatch.setattr(backends, "_BY_DEVICE", {})
    monkeypatch.setattr(backends, "_natives", {})
    monkeypatch.setitem(backends.UNAVAILABLE, "cpu", "it holds no library; reinstall")


@pytest.fixture
def triton_base():
    """What the Triton kernels share. It imports Triton, which only some runs have."""
    return import_module("accelops.ops._triton")


@pytest.fixture
def kernels_alone(monkeypatch):
    """A backend for the Triton kernels. The `triton` backend would add the launches of its check at first use."""
    monkeypatch.syspath_prepend(ROOT)
    return import_module("ci.fused.launches").KernelsAlone()


@pytest.fixture
def command(capsys, monkeypatch):
    """Runs the command line, and gives its exit code and its two outputs."""
    monkeypatch.setattr(backends, "REQUESTED", None)

    def run(*arguments):
        code = main(list(map(str, arguments)))
        return code, *capsys.readouterr()

    return run


@pytest.fixture
def node(tmp_path, monkeypatch):
    """A machine without accelerators or toolkits, to which a test adds some."""
    return Node(tmp_path, monkeypatch)


@pytest.fixture
def stand_ins(monkeypatch):
    """`compat.install()`, for one test."""
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    compat.install()
    yield
    for name in _catalogue.STAND_INS:
        sys.modules.pop(name, None)


@pytest.fixture
def deterministic():
    """For tests that compare two runs bit by bit."""
    with determinism():
        yield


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


@pytest.fixture(autouse=True)
def _no_warning_given_yet():
    warning._warned.clear()
