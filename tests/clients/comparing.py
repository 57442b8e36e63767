"""Holding a model on accelops' kernels to the same model on its own reference path."""

import torch

from accelops._core.audit import audit as audited


def results(run, model):
    """The output, the weights' gradients, and the names of accelops' kernels that ran.

    Biases are left out, since the gradient of one before a norm is nothing but rounding.
    """
    torch.manual_seed(0)
    with audited() as audit:
        output = run(model)
        parameters = [each for each in model.parameters() if each.requires_grad and each.dim() > 1]
        grads = torch.autograd.grad(output, parameters, torch.randn_like(output), materialize_grads=True)
    return output.detach(), grads, " ".join(audit.kernels)


def assert_alike(actual, expected):
    """In float32, rounding tips a few ReLUs and a few taps over their kinks, which moves the gradients most."""
    pairs = zip([actual[0], *actual[1]], [expected[0], *expected[1]], strict=True)
    of_output, *of_weights = (float((a - b).norm() / b.norm().clamp(min=1e-30)) for a, b in pairs)
    print(
        f"The output differs by {of_output:.0e} of its norm, and a weight's gradient by at most {max(of_weights):.0e}"
    )
    is_exact = expected[0].dtype == torch.float64
    assert of_output < (1e-12 if is_exact else 1e-5)
    assert all(error < (1e-9 if is_exact else 1e-2) for error in of_weights)


def assert_trains_alike(run, reference, model, operator):
    expected, actual = results(run, reference), results(run, model)
    assert operator not in expected[2]
    assert f"cpu:{operator}_backward" in actual[2], actual[2]
    assert_alike(actual, expected)
