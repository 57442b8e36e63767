import pytest
import torch
from softgate import soft_gate

from accelops.testing import check_operator


def test_soft_gate_keeps_the_contract(accel_backend):
    check_operator(soft_gate, backend=accel_backend)


def test_a_steep_gate_is_a_relu():
    x = torch.tensor([-2.0, 3.0])
    assert soft_gate(x, slope=100).tolist() == pytest.approx([0, 3])
