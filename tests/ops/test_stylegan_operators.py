"""What StyleGAN's three operators promise beyond the contract: cheap second gradients, and little to keep for them."""

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
from samples import EACH_DTYPE, OPERATORS, leaves, results, sample
from torch.testing import assert_close

import accelops
from accelops._core.audit import audit

EACH_OPERATOR = "name", ["upfirdn2d", "bias_act", "filtered_lrelu"]


def kernels_of(record):
    return ["backward" if "_backward" in kernel else "forward" for kernel in record.kernels]


@pytest.mark.parametrize(*EACH_OPERATOR)
def test_a_second_gradient_is_one_more_kernel(device, name):
    call, grad_output, inputs = sample(OPERATORS[name], device, torch.float32)
    seed, x, *bias = leaves([grad_output, *inputs])
    inputs = [x * 1, *(each * 1 for each in bias)]
    with audit() as record, torch.autograd.set_multithreading_enabled(False):
        grads = torch.autograd.grad(call(*inputs), inputs, seed, create_graph=True)
        sum(each.square().sum() for each in grads).backward()
    assert kernels_of(record) == ["forward", "backward", "forward"]
    assert seed.grad.any()
    assert x.grad is None  # No tensor of zeros goes back through the layers before it.
    assert all(torch.equal(each.grad, torch.zeros_like(each)) for each in bias)  # Adam would skip one that has None.


@pytest.mark.parametrize("name", ["bias_act", "filtered_lrelu"])
def test_the_second_gradient_of_a_leaf_is_zeros_as_in_pytorch(name):
    call, _, inputs = sample(OPERATORS[name])
    inputs = leaves(inputs)
    (grad,) = torch.autograd.grad(call(*inputs).sum(), inputs[0], create_graph=True)
    assert not any(each.any() for each in torch.autograd.grad(grad.square().sum(), inputs))


def test_a_smooth_activations_second_gradient_runs_on_its_kernels(device):
    x = torch.linspace(-3, 3, 12, device=device).view(3, 4).requires_grad_()
    (grad,) = torch.autograd.grad(accelops.bias_act(x, act="tanh").sum(), x, create_graph=True)
    with audit() as record, torch.autograd.set_multithreading_enabled(False):
        (second,) = torch.autograd.grad(grad.sum(), x)
    assert kernels_of(record) == ["forward", "backward"]
    assert_close(second, -2 * x.tanh() / x.cosh() ** 2)


def kept_bytes(call):
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.nbytes) or tensor, lambda t: t):
        call()
    return sum(kept)


def test_backward_keeps_the_filters_and_two_bits_for_each_activation(device):
    x, b = leaves([torch.ones(2, 3, 16, 16, device=device), torch.ones(3, device=device)])
    f = torch.ones(5, device=device)
    assert kept_bytes(lambda: accelops.upfirdn2d(x, f)) == f.nbytes
    assert kept_bytes(lambda: accelops.bias_act(x, b)) == 0
    assert kept_bytes(lambda: accelops.bias_act(x, b, act="lrelu", clamp=1)) == x.numel() / 4
    assert kept_bytes(lambda: accelops.filtered_lrelu(x, f, f, b, up=2, padding=2)) == 2 * f.nbytes + 4 * x.numel() / 4


@pytest.mark.accel("cpu")
@pytest.mark.parametrize("name", ["bias_act", "filtered_lrelu"])
def test_inference_computes_no_signs(backend, monkeypatch, name):
    call, _, inputs = sample(OPERATORS[name])
    signs, run = [], backend.run
    monkeypatch.setattr(backend, "run", lambda plan, inputs: signs.append(plan.needs[1]) or run(plan, inputs))
    trained = call(*leaves(inputs))
    with torch.no_grad():
        assert torch.equal(call(*leaves(inputs)), trained)
    assert torch.equal(call(*inputs), trained)
    assert signs == [True, False, False]


@pytest.mark.parametrize(**EACH_DTYPE)
def test_filtered_lrelu_equals_its_composition_at_ties_too(device, dtype):
    x, grad = torch.randint(-1, 2, (2, 2, 3, 9, 9)).to(device, dtype)
    b = x.new_tensor([-1, 0, 1])
    f = torch.tensor([0.5, 0.5], device=device)
    fine = accelops.upfirdn2d(x + b[:, None, None], f, up=2, padding=1, gain=4)
    assert {0, 1, -2} < set(fine.flatten().tolist())  # The last two land on the clamp.

    def composed(x, b):
        t = accelops.upfirdn2d(x + b[:, None, None], f, up=2, padding=1, gain=4)
        return accelops.upfirdn2d(accelops.bias_act(t, act="lrelu", alpha=0.5, gain=2, clamp=2), f, down=2)

    def fused(x, b):
        return accelops.filtered_lrelu(x, f, f, b, up=2, down=2, padding=1, gain=2, slope=0.5, clamp=2)

    assert_close(results(fused, grad, [x, b]), results(composed, grad, [x, b]), rtol=0, atol=0)


def test_a_filter_never_gets_a_gradient_of_zero_in_silence():
    x, f = torch.ones(1, 1, 4, 4), torch.ones(2, 2)
    learned = f.clone().requires_grad_()
    routes = [
        lambda: torch.ops.accelops.upfirdn2d(x, learned, *OPERATORS["upfirdn2d"].parse()),
        lambda: torch.func.grad(lambda f: accelops.upfirdn2d(x, f).sum())(f),
        lambda: torch.func.grad(lambda f: torch.vmap(accelops.upfirdn2d, (None, 0))(x, f[None]).sum())(f),
        lambda: torch.func.jvp(lambda f: accelops.upfirdn2d(x, f), (f,), (f,)),
    ]
    for route in routes:
        with pytest.raises(ValueError, match="f requires a gradient"):
            route()
    with forward_ad.dual_level(), pytest.raises(ValueError, match="fd requires a gradient"):
        accelops.filtered_lrelu(x, f, forward_ad.make_dual(f, f))
    with torch.no_grad():
        assert (accelops.upfirdn2d(x, learned) == 4).all()


def test_a_float32_filter_serves_features_of_any_dtype(device):
    f = torch.tensor([1, 2.0**-12], device=device)  # No half type holds the sum of these.
    for dtype in torch.float64, torch.float16:
        x = torch.tensor([[[[0, 2.0**12], [0, 0]]]], device=device, dtype=dtype)
        assert accelops.upfirdn2d(x, f).item() == 1


def test_bias_act_takes_a_scalar_and_an_infinite_clamp():
    assert accelops.bias_act(torch.tensor(-1.0), act="lrelu", gain=5, clamp=torch.inf).tolist() == -1


@pytest.mark.parametrize(*EACH_OPERATOR)
def test_an_empty_batch_has_second_gradients(name):
    call, grad_output, inputs = sample(OPERATORS[name], extent=(0, 2, 3, 4))
    for observed in False, True:
        seed, *variables = leaves([grad_output, *inputs])
        with torch.profiler.profile() if observed else torch.enable_grad():
            grads = torch.autograd.grad(call(*variables), variables, seed, create_graph=True)
            sum(each.sum() for each in grads).backward()
        assert not any(each.any() for each in grads)
        assert seed.grad.shape == seed.shape
