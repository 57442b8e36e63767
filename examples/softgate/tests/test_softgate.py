import pytest
import torch
from softgate import soft_gate

from accelops.testing import check_operator


def test_soft_gate_keeps_the_contract(accel_backend):
    check_operator(soft_gate, backend=accel_backend)


def test_the_gate_is_shut_far_below_zero_and_open_far_above():
    x = torch.tensor([-50.0, 50.0])
    assert soft_gate(x, gain=2).tolist() == pytest.approx([0, 100])
