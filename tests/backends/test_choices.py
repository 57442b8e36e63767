"""Flipping a GPU's choices, and the first use of its matrix units. test_emulator.py has units that are wrong."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from samples import correlated

import accelops
from accelops._core import backends
from accelops_backends.runtime import _matrix_units
from accelops_backends.runtime._choices import Choices

pytestmark = pytest.mark.accel("cuda*", "rocm*")
MATRICES = ["correlation_matrices", "correlation_backward_matrices"]
TILES = ["correlation_tiles", "correlation_backward_tiles"]


@pytest.fixture
def checks(backend, monkeypatch):
    """The kernels that have been checked, on a backend that starts without any."""
    with backend.choosing() as met:
        correlated(backend)
    if backend.execution == "hardware" and "matrix_units" not in met:
        pytest.skip("accelops does not use this GPU's matrix units in float16")
    checked = []

    def fault(plan, launch, original=_matrix_units._fault):
        checked.append(plan.kernel)
        return original(plan, launch)

    monkeypatch.setattr(backend, "_choices", Choices(lambda: backend.capturing()))
    monkeypatch.setattr(_matrix_units, "_fault", fault)
    return checked


def test_a_flip_holds_in_every_thread_until_its_context_ends(backend, checks):
    assert correlated(backend).kernels == MATRICES
    with backend.choosing() as outer, backend.choosing("matrix_units") as inner, ThreadPoolExecutor() as pool:
        assert pool.submit(correlated, backend).result().kernels == TILES
    assert outer == inner
    assert inner["matrix_units"] is True
    assert correlated(backend).kernels == MATRICES


def test_the_units_are_checked_once_for_each_kernel_and_dtype(backend, checks):
    with backend.choosing():
        expected = correlated(backend)
    assert not checks
    state = torch.get_rng_state()
    first = correlated(backend)
    assert first.kernels == MATRICES
    assert all(map(torch.equal, first.results, expected.results))
    assert torch.equal(torch.get_rng_state(), state)
    correlated(backend, batch=3)
    assert checks == ["correlation", "correlation_backward"]
    if correlated(backend, dtype=torch.bfloat16).kernels == MATRICES:
        assert len(checks) == 4


def test_a_check_on_a_few_channels_does_not_vouch_for_many(backend, checks):
    correlated(backend, channels=1)
    correlated(backend)
    assert len(checks) == 4


def test_a_call_that_cannot_be_checked_is_plain_and_the_next_is_checked(backend, checks, monkeypatch):
    def exhausted(plan):
        raise torch.OutOfMemoryError

    for owner, name, obstacle in (backend, "capturing", lambda: True), (_matrix_units, "_unwritten", exhausted):
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, obstacle)
            assert correlated(backend).kernels == TILES
    assert correlated(backend).kernels == MATRICES
    monkeypatch.setattr(backend, "capturing", lambda: True)
    assert correlated(backend, batch=3).kernels == MATRICES


@pytest.mark.accel("cuda", "rocm")
def test_a_graph_can_be_captured_before_any_check(backend, checks):
    ones = torch.ones(1, 16, 8, 16, dtype=torch.float16, device=backend.device)
    with backends.using(backend), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = accelops.correlation(ones, ones)
    graph.replay()
    assert not checks
    assert (output[:, 1, 1] == 16).all()
