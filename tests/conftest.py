import pytest
import torch
from hypothesis import HealthCheck, settings

from accelops import _backend
from accelops._dispatch import OPERATORS

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=150, suppress_health_check=list(HealthCheck)
)
settings.register_profile("long", settings.get_profile("seeded"), derandomize=False, max_examples=5000)
settings.load_profile("seeded")

BACKENDS = [
    *_backend.AVAILABLE,
    # Every install has the CPU's library, so its absence is a failure.
    *(
        pytest.param(name, marks=[] if name == "cpu" else pytest.mark.skip(reason=reason))
        for name, reason in _backend.UNAVAILABLE.items()
    ),
]


@pytest.fixture(params=BACKENDS)
def backend(request):
    """Each backend in turn, in effect for the test."""
    with _backend.using(_backend.find(request.param)) as chosen:
        yield chosen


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
