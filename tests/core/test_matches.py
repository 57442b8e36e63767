"""`accelops.testing.assert_matches_cpu`."""

import copy
import math
import threading
from dataclasses import dataclass
from types import SimpleNamespace

import numpy
import pytest
import torch
import torch.nn.functional as F
from samples import OPERATORS, Altered, sample

import accelops
from accelops._core import backends
from accelops.testing import assert_matches_cpu


def test_a_layer_matches_and_is_left_as_it_was(accel_device, accel_dtype):
    layer, x = accelops.nn.DynamicconvLayer(16, 3, weight_softmax=True, num_heads=2), torch.randn(9, 2, 16)
    before = copy.deepcopy((layer.state_dict(), x))
    assert_matches_cpu(layer, x, device=accel_device, dtype=accel_dtype)
    torch.testing.assert_close((layer.state_dict(), x), before, rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in layer.parameters())


@pytest.mark.parametrize(("backward", "name"), [(False, "output"), (True, r"the gradient of input\[0\] at ")])
def test_the_worst_element_is_named_and_the_cpu_is_not_the_backend_in_effect(backward, name):
    def nudged(run, plan, inputs):
        outputs = run(plan, inputs)
        if plan.backward == backward:
            outputs[0][1, 0, 1] += 0.01
            outputs[0][0, 1, 0] += 0.5
        return outputs

    call, _, inputs = sample(OPERATORS["dynamic_conv1d"])
    with backends.using(Altered("faulty", nudged)):
        with pytest.raises(AssertionError, match=rf"float32 on cpu .* 0\.0001:\n  {name}\[0, 1, 0\] is .*\(2 wrong"):
            assert_matches_cpu(call, *inputs, dtype=torch.float32)
        for tolerance in 2, {torch.float32: 2}:
            assert_matches_cpu(call, *inputs, dtype=torch.float32, tolerance=tolerance)
        assert_matches_cpu(call, *inputs, device="portable")
        if backward:
            assert_matches_cpu(call, *inputs, gradients=False)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.detach() if x.dtype == torch.float32 else x, r"the gradient of input\[0\] at \[\d\] is 0\.0"),
        (lambda x: x * math.nan, r"output\[0\] is nan"),
        (lambda x: x * 1e38 * 1e3, r"output\[\d\] is inf"),
        (lambda x: x[: x.itemsize // 4], r"the shapes are {'output': \[1\]}, expected {'output': \[2\]}"),
        (lambda x: {"a": (x, torch.tensor(x.itemsize))}, r"output\['a'\]\[1\]\[\] is 4, expected 8"),
    ],
)
def test_each_kind_of_difference_fails(function, message):
    with pytest.raises(AssertionError, match=message):
        assert_matches_cpu(function, torch.tensor([1.0, 2.0, 3.0]), device="cpu")


def test_what_ordinary_code_does_is_no_mismatch():
    x = torch.randn(8, 4, 6, 6)
    assert_matches_cpu(torch.nn.Sequential(torch.nn.Conv2d(4, 4, 3), torch.nn.BatchNorm2d(4)), x, device="cpu")
    assert_matches_cpu(torch.nn.Linear(6, 2).forward, x, device="cpu", dtype=torch.bfloat16)
    assert_matches_cpu(lambda x: x.relu_().masked_fill(x > 1, -math.inf), x, device="cpu")
    assert_matches_cpu(lambda x: (torch.fft.rfft(x), x.argmax(), x[:0], None), x, device="cpu")
    logits, labels, weights = torch.randn(5, 3, requires_grad=True), torch.arange(5) % 3, torch.rand(3)
    assert_matches_cpu(F.cross_entropy, logits, labels, kwargs={"weight": weights}, device="cpu")
    assert x.min() < 0


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (torch.nn.Dropout(), {}, r"draws random numbers; call \.eval\(\)"),
        (lambda x: 1, {}, "returns no tensor"),
        (torch.sin, {"device": "cuda:99"}, "device 'cuda:99' is not usable"),
        (torch.sin, {"device": "meta"}, "device 'meta' is not usable"),
        (torch.sin, {"dtype": "half"}, "dtype is 'half'; pass one of"),
        (torch.sin, {"tolerance": math.nan}, "tolerance is nan; pass a finite number"),
    ],
)
def test_a_check_that_could_say_nothing_is_refused(function, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        assert_matches_cpu(function, torch.ones(4), **arguments)


@dataclass
class Box:
    held: object


class Slotted:
    __slots__ = ("held", "never_set")

    def __init__(self, held):
        self.held = held


class Cache:
    """As transformers keeps its keys and values: in objects that PyTorch does not know."""

    def __init__(self, keys):
        self.layers = [SimpleNamespace(keys=keys, dtype=keys.dtype, device=keys.device, cache=self)]


HOLDERS = {
    r"\[\]": lambda x: x.sum().item(),
    r"\[\d\]\[\]": lambda x: x.tolist(),
    r"\[\d\]": lambda x: x.detach().numpy(),
    r"(\[\])": lambda x: x.detach().numpy().sum(),
    r"\[0\]\['a'\]": lambda x: numpy.array([{"a": x.sum().item()}]),
    r"\.held\[\d\]": Box,
    r"\.held\.held\[\d\]": lambda x: Box(Slotted(x)),
    r"\.layers\[0\]\.keys\[\d\]": Cache,
    r"\.(loc|scale)\[\d\]": lambda x: torch.distributions.Normal(x, x, validate_args=False),
}


@pytest.mark.parametrize("path", HOLDERS)
@pytest.mark.parametrize("fault", [1.01, math.nan])
def test_a_fault_is_found_in_whatever_holds_it(path, fault):
    hold, x = HOLDERS[path], torch.rand(3) + 1
    assert_matches_cpu(lambda x: {"y": 2 * x, "extra": hold(x / 3)}, x, device="cpu")
    with pytest.raises(AssertionError, match=rf"output\['extra'\]{path}"):
        assert_matches_cpu(lambda x: {"y": 2 * x, "extra": hold(x * fault ** (x.itemsize == 4))}, x, device="cpu")


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (lambda x: 100.0 * (x.dtype != torch.float64), r"output\[1\]\[\] is 100\.0, expected 0\.0"),
        (lambda x: x.itemsize, r"output\[1\] is 4, expected 8"),
        (lambda x: Box("cat" if x.itemsize == 4 else "dog"), r"output\[1\]\.held is 'cat', expected 'dog'"),
        (lambda x: [0] * (x.itemsize // 4), r"output\[1\]\[1\] is nothing, expected 0"),
        (lambda x: Box(x.detach() if x.itemsize == 4 else x), r"the gradient of input\[0\]"),
    ],
)
def test_numbers_strings_and_gradients_through_objects_are_compared(extra, message):
    with pytest.raises(AssertionError, match=message):
        assert_matches_cpu(lambda x: (x, extra(x)), torch.ones(3), device="cpu")


def test_an_output_that_cannot_be_looked_into_is_refused():
    with pytest.raises(TypeError, match=r"output\[1\] is a generator, which cannot be compared"):
        assert_matches_cpu(lambda x: (x, (row for row in x)), torch.ones(3))


class Forgetful(torch.nn.BatchNorm1d):
    def forward(self, input):
        self.momentum = 0.1 if input.dtype == torch.float64 else 0.9
        return super().forward(input)


def test_buffers_and_inputs_are_compared_as_the_call_leaves_them():
    with pytest.raises(AssertionError, match="after the call, running_mean"):
        assert_matches_cpu(Forgetful(4), torch.randn(8, 4), device="cpu")

    def fill(x, cache):
        cache.layers[0].keys[0] = x.detach() * x.itemsize
        return x

    cache = Cache(torch.zeros(2, 3))
    with pytest.raises(AssertionError, match=r"after the call, input\[1\]\.layers\[0\]\.keys\[0, \d\] is 4"):
        assert_matches_cpu(fill, torch.ones(3), cache, device="cpu")
    assert not cache.layers[0].keys.any()


def test_the_two_sides_share_no_cache_even_an_empty_one():
    def remembered(x, cache, context):
        with context.held:
            if cache.held is None:
                cache.held = x.itemsize
            return x * cache.held

    with pytest.raises(AssertionError, match=r"output\[0\] is 4\.0, expected 8\.0"):
        assert_matches_cpu(remembered, torch.ones(3), Box(None), Box(threading.Lock()), device="cpu")


class Counting(torch.nn.Module):
    def __init__(self, error):
        super().__init__()
        self.error = error
        self.register_buffer("total", torch.ones(3, dtype=torch.bfloat16))

    def forward(self, x):
        self.total += x.detach() / 3
        return x * (1 + self.error * (x.dtype != torch.float64))


def test_a_narrow_buffer_has_its_own_tolerance_and_does_not_widen_the_outputs():
    assert_matches_cpu(Counting(error=0), torch.ones(3), device="cpu")
    with pytest.raises(AssertionError, match=r"within 0\.0001:\n  output"):
        assert_matches_cpu(Counting(error=0.01), torch.ones(3), device="cpu")


def test_state_that_is_right_passes(accel_dtype):
    norms = torch.nn.Sequential(torch.nn.BatchNorm1d(4), torch.nn.BatchNorm1d(4))  # The second's mean cancels.
    norms.register_buffer("unwritten", torch.full((3,), math.nan))
    norms.register_buffer("graph", torch.eye(3).to_sparse())
    assert_matches_cpu(norms, torch.randn(64, 4), device="cpu", dtype=accel_dtype, gradients=False)


EMBEDDING = torch.nn.Embedding(9, 4)
TABLE = torch.randn(9, 4)


@pytest.mark.parametrize("arguments", [{}, {"dtype": torch.float16}, {"gradients": False}], ids=str)
@pytest.mark.parametrize(
    ("function", "others"),
    [
        (lambda ids: EMBEDDING(ids), []),
        (lambda ids: EMBEDDING(ids).argmax(1), []),
        (lambda ids: F.embedding(ids, EMBEDDING.weight), []),
        (lambda ids: TABLE[ids], []),
        (lambda ids, x: EMBEDDING(ids) + x, [torch.ones(4)]),
    ],
)
def test_a_closure_over_weights_is_refused(function, others, arguments):
    with pytest.raises(ValueError, match="so it would be compared with itself; pass the module itself"):
        assert_matches_cpu(function, torch.arange(9), *others, device="cpu", **arguments)


def test_the_remedy_for_a_closure_is_a_real_comparison():
    ids = torch.arange(9)
    assert_matches_cpu(lambda model, ids: model(ids), EMBEDDING, ids, device="cpu", dtype=torch.float16)
    with pytest.raises(AssertionError, match=r"float16 on cpu .*\n  output"):
        assert_matches_cpu(lambda model, ids: model(ids) / 3, EMBEDDING, ids, dtype=torch.float16, tolerance=1e-6)
    assert_matches_cpu(lambda ids: torch.sin(ids / 3), ids, device="cpu")
    assert_matches_cpu(lambda x, ids: x[ids] * TABLE, TABLE, ids, device="cpu")
