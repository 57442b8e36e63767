"""`assert_matches_cpu(by_layer=True)`. `ci/leg clients` does the same with other people's architectures."""

import copy
import functools
import gc
import math
import re
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from faults import SIZES, Scaled, plant
from samples import Altered
from torch import nn
from torch.utils.checkpoint import checkpoint

import accelops
from accelops._core import backends
from accelops.testing import assert_matches_cpu

check = functools.partial(assert_matches_cpu, by_layer=True)
on_the_cpu = functools.partial(check, device="cpu")
HALVES = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)


def named(where, fault=""):
    return pytest.raises(AssertionError, match=rf"first in {re.escape(where)}.*:\n  {fault}")


def on_the_device(tensor):
    return tensor.dtype != torch.float64


class Model(nn.Module):
    """`code(self, *inputs)` is its forward."""

    def __init__(self, code, **layers):
        super().__init__()
        self.code = code
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, *inputs):
        return self.code(self, *inputs)


def block():
    """As a ResNet's begins, with its branch switched off: the real gradient in that branch is zero."""
    branch = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.BatchNorm2d(8))
    nn.init.zeros_(branch[3].weight)
    return Model(lambda self, x: F.relu(self.branch(x).add_(x), inplace=True), branch=branch)


def network():
    encoder = nn.TransformerEncoderLayer(8, nhead=2, dim_feedforward=16, dropout=0, activation=nn.GELU())

    def code(self, x):
        tokens = self.pool(self.blocks(x)).flatten(2).permute(2, 0, 1)
        return self.head(self.encoder(tokens).mean(0))

    blocks = nn.Sequential(block(), block())
    return Model(code, blocks=blocks, pool=nn.MaxPool2d(2), encoder=encoder, head=nn.Linear(8, 32))


def test_a_correct_model_passes_and_is_left_as_it_was(accel_device, accel_dtype):
    model, x = nn.Sequential(accelops.accelerate(nn.Conv2d(8, 8, 3, groups=8)), network()), torch.randn(4, 8, 8, 8)
    before, call = copy.deepcopy((model.state_dict(), x, torch.get_rng_state())), nn.Module.__call__
    check(model, x, device=accel_device, dtype=accel_dtype)
    torch.testing.assert_close((model.state_dict(), x, torch.get_rng_state()), before, rtol=0, atol=0)
    assert nn.Module.__call__ is call


def test_a_plain_mismatch_says_how_to_find_the_layer():
    model = network()
    plant(model.head, forward=0.01)
    with pytest.raises(AssertionError, match="Pass by_layer=True to find the layer"):
        assert_matches_cpu(model, torch.randn(4, 8, 6, 6), device="cpu")


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize(
    ("dtype", "autocast", "name", "where"),
    [
        (torch.float32, False, "blocks.1.branch.0", "blocks.1.branch.0 (Conv2d)"),
        (torch.float16, False, "blocks.0.branch.1", "blocks.0.branch.1 (BatchNorm2d)"),
        (torch.bfloat16, False, "blocks.0.branch.2", "blocks.0.branch.2 (ReLU)"),
        (torch.float16, False, "blocks.0", "the code of blocks.0 (Model) outside its layers"),
        (torch.float16, True, "encoder.self_attn", "encoder.self_attn (MultiheadAttention)"),
        (torch.bfloat16, True, "encoder.norm1", "encoder.norm1 (LayerNorm)"),
    ],
)
def test_a_small_fault_is_named(dtype, autocast, name, where, direction):
    model = network()
    plant(model.get_submodule(name), **{direction: SIZES[dtype]})
    with named(where, "output" if direction == "forward" else "the gradient"), torch.autocast("cpu", dtype, autocast):
        on_the_cpu(model, torch.randn(4, 8, 6, 6), dtype=None if autocast else dtype)


def test_the_cpus_side_runs_outside_autocast():
    layer = Model(lambda _, x: x * (1.1 if torch.is_autocast_enabled("cpu") else 1))
    with named("0 (Model)"), torch.autocast("cpu", torch.bfloat16):
        on_the_cpu(nn.Sequential(layer), torch.randn(9, 8))


def test_the_first_of_two_faults_is_named_and_a_tolerance_is_kept():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)), torch.randn(32, 8)
    plant(model[1], backward=0.01)
    plant(model[2], forward=0.05)
    with named("1 (Tanh)"):
        on_the_cpu(model, x)
    with named("2 (Linear)"):
        on_the_cpu(model, x, gradients=False)
    on_the_cpu(model, x, tolerance=0.06)
    with named("0 (Linear)"):
        on_the_cpu(model, x, dtype=torch.float16, tolerance=1e-5)


def spoiled(tensor, value):
    """One element is wrong on the device."""
    return tensor.flatten().index_fill(0, torch.tensor(5), value).view_as(tensor) if on_the_device(tensor) else tensor


@pytest.mark.parametrize(
    ("code", "where", "fault"),
    [
        (
            lambda m, x: m.b(spoiled(m.a(x), 3)),
            "the code of the model (Model) before it calls b (Linear)",
            r"input\[0\]\[0, 5\] is 3",
        ),
        (lambda m, x: spoiled(m.a(x), math.nan), "the code of the model (Model) outside", r"output\[0, 5\] is nan"),
        (lambda m, x: spoiled(m.a(x), -math.inf), "the code of the model (Model) outside", r"output\[0, 5\] is -inf"),
        (lambda m, x: spoiled(m.a(x), 3).relu(), f"the code of the model (Model) before relu at {__file__}", "input"),
        (lambda m, x: m.a(x.detach() if on_the_device(x) else x), "the code of the model", r"the gradient of input"),
        (lambda m, x: m.a(m.a(x))[: x.itemsize], "the code of the model", r"the shapes are {'output': \[2, 8\]}"),
        (lambda m, x: m.a(x).argmax(1) + on_the_device(x), "the code of the model", r"output\[\d\] is \d, expected"),
        (lambda m, x: m.a(x[: x.itemsize]).sum(0), "the model (Model)", r"output\[\d\]"),
        (lambda m, x: m.b(m.a(x) * 1e6), "the code of the model (Model) before it calls b", r".* is -?inf"),
        (lambda m, x: m.b(m.a(x).abs() * -1e6), "the code of the model (Model) before it calls b", r".* is -inf"),
    ],
)
def test_a_fault_between_layers_is_named(code, where, fault):
    with named(where, fault):
        on_the_cpu(Model(code, a=nn.Linear(8, 8), b=nn.Linear(8, 8)), torch.randn(9, 8), dtype=torch.float16)


def test_a_fault_in_the_given_function_or_in_its_constants_is_found():
    layer, x = nn.Linear(8, 8), torch.randn(9, 8)
    with named("the code after the last layer"):
        on_the_cpu(lambda layer, x: spoiled(layer(x), 3), layer, x)
    with pytest.raises(AssertionError, match=r"output\[1\] is 4, expected 8"):
        on_the_cpu(lambda layer, x: (layer(x), x.itemsize), layer, x)
    with pytest.raises(AssertionError, match=r"output\[0, 0\] is nan"):
        on_the_cpu(lambda layer, x: layer(x) * math.nan, layer, x)
    faulty = copy.deepcopy(layer)
    plant(faulty, forward=0.01)
    with named("input[1] (Linear)"):
        on_the_cpu(lambda first, second, x: second(first(x)), layer, faulty, x)


class WrongWeightGradient(nn.LayerNorm):
    def forward(self, x):
        weight = Scaled.apply(self.weight, 1, 1.01) if on_the_device(x) else self.weight
        return F.layer_norm(x, self.normalized_shape, weight, self.bias)


def test_a_long_sum_in_half_is_excused_but_not_a_bias_in_it():
    x = torch.randn(2048, 256)
    on_the_cpu(nn.Sequential(nn.LayerNorm(256)), x, dtype=torch.float16)
    with named("0 (WrongWeightGradient)", r"the gradient of 0\.weight is .*% too large as a whole"):
        on_the_cpu(nn.Sequential(WrongWeightGradient(256)), x[:1024], dtype=torch.float16)


class Forgetful(nn.BatchNorm1d):
    def forward(self, x):
        self.momentum = 0.2 if on_the_device(x) else 0.1
        return super().forward(x)


def test_a_wrong_buffer_a_hook_and_a_later_call_are_named():
    x = torch.randn(9, 8)
    with named("1 (Forgetful)", "after the call, running_"):
        on_the_cpu(nn.Sequential(nn.Linear(8, 8), Forgetful(8)), x)
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh())
    model[1].register_full_backward_hook(lambda _, grads, __: (grads[0] * (1 + 0.01 * on_the_device(grads[0])),))
    with named("1 (Tanh)", "the gradient"):
        on_the_cpu(model, x)
    inner = Model(lambda _, x: spoiled(x, 3) if len(x) == 2 else x)
    with named("a (Model, call 2)"):
        on_the_cpu(Model(lambda m, x: m.a(m.a(x)[:2]), a=inner), x)


@pytest.mark.parametrize("backward", [False, True])
def test_a_wrong_kernel_is_named_and_the_cpu_is_not_the_backend_in_effect(backward):
    def larger(run, plan, inputs):
        return [each if each is None or plan.backward != backward else each.mul_(1.01) for each in run(plan, inputs)]

    model = accelops.accelerate(nn.Sequential(nn.Conv2d(4, 8, 1), nn.Conv2d(8, 8, 5, groups=8), nn.Tanh()))
    with backends.using(Altered("faulty", larger)), named("1 ("):
        check(model, torch.randn(2, 4, 9, 9), dtype=torch.float16)


def routed(m, x):
    """A mixture of experts, whose calls and their shapes follow from choices among near ties."""
    weights, chosen = (m.a(x) / 50).softmax(-1).topk(2)
    output = torch.zeros_like(x)
    for expert in chosen.unique():
        rows, places = torch.where(chosen == expert)
        output.index_add_(0, rows, m.b(x[rows]) * weights[rows, places, None])
    return output, chosen


def masked(m, x):
    mask = torch.full((len(x), len(x)), torch.finfo(x.dtype).min, dtype=x.dtype).triu()  # The first row sees nothing.
    attention = Model(lambda _, x, mask: (x @ x.T + mask + mask.triu(3)).softmax(-1) @ x)
    return attention(m.a(x), m.passing(mask))


def with_a_list(m, x):
    features = [m.a(x)]
    m.appending(features)
    return features[1]


def in_float32(m, x):
    with torch.autocast("cpu", torch.bfloat16):
        y = m.a(x)
    return m.b((y.float() @ torch.eye(16, dtype=torch.float32)).to(x.dtype))


CORRECT = {
    "argmax": lambda m, x: (m.a(x) / 50 + 1).argmax(-1),
    "sort": lambda m, x: m.b(x.gather(1, (m.a(x) / 50 + 1).argsort(descending=True))),
    "experts": routed,
    "kinks": lambda m, x: F.hardtanh(F.max_pool1d(m.a(x) * 0.3 + m.b(x) * 0.7, 2) * 3 + 0.1).abs(),
    "threshold": lambda m, x: ((y := m.a(x) / 50 + 0.3).clamp(max=0.3), y > 0.3, (y * 100).to(torch.int64)),
    "sampling": lambda m, x: F.grid_sample(x.view(1, 4, 16, 16), m.a(x).view(1, 32, 16, 2), align_corners=False),
    "large scores": lambda m, x: (m.a(x) @ m.b(x).T * 10).softmax(-1),
    "cancelling": lambda m, x: m.b((m.a(x) + 50) - 50),
    "a batch of three": lambda m, x: F.batch_norm(
        m.passing(x[:3].repeat(1, 99).cumsum(1) + 99), None, None, training=True
    ),
    "underflow": lambda m, x: m.b(m.a(x) * 1e-7 * 1e4),
    "large gradient": lambda m, x: F.normalize(m.a(x) * 1e-3) * 300,
    "masks": masked,
    "a NaN that is masked": lambda m, x: m.passing((y := m.a(x).detach()).sqrt()).where(y > 0, 0),
    "in place, unassigned": lambda m, x: (y := m.a(x) * 3, m.relu(y), m.b(y))[2],
    "a list that grows": with_a_list,
    "a layer on one side": lambda m, x: m.a(x) if on_the_device(x) else F.linear(x, m.a.weight, m.a.bias),
    "a layer on the other": lambda m, x: F.linear(x, m.a.weight, m.a.bias) if on_the_device(x) else m.a(x),
    "chunks by dtype": lambda m, x: torch.cat([m.a(part) for part in x.chunk(x.itemsize)]),
    "named dtypes": in_float32,
    "complex": lambda m, x: torch.fft.irfft(m.passing(torch.fft.rfft(m.a(x).float()))),
    "checkpoint": lambda m, x: checkpoint(lambda x: m.b(m.a(x).tanh()).tanh(), x, use_reentrant=False),
    "inference mode": torch.inference_mode()(lambda m, x: m.b(m.relu(m.a(x) * 3))),
    "vmap": lambda m, x: torch.vmap(m.a)(x),
    "expanded": lambda m, x: m.b((m.a(x[0]) * 3).expand(5, 16)),
    "scatter": lambda m, x: x.new_zeros(2, 16).index_add(0, torch.arange(64) % 2, m.a(x).square()),
}


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", CORRECT)
def test_what_correct_code_does_is_no_mismatch(name, dtype):
    model = Model(
        CORRECT[name],
        a=nn.Linear(16, 16),
        b=nn.Linear(16, 16),
        relu=nn.ReLU(inplace=True),
        passing=nn.Identity(),
        appending=Model(lambda _, features: features.append(features[0] / 3)),
    )
    on_the_cpu(model, torch.randn(64, 16), dtype=dtype)


def test_a_mask_survives_a_cast_to_float32():
    model = Model(lambda m, x: (m.a(x) + torch.finfo(x.dtype).min).softmax(-1, dtype=torch.float32), a=nn.Linear(8, 8))
    on_the_cpu(model, torch.randn(9, 8), dtype=torch.bfloat16)


def test_no_copy_of_the_model_outlives_its_run():
    copies = weakref.WeakSet()
    counts = []

    def code(m, x):
        copies.add(m)
        counts.append(len(copies))
        return spoiled(m.a(x), 3)

    gc.disable()
    try:
        with named("the code of the model"):
            on_the_cpu(Model(code, a=nn.Linear(8, 8)), torch.randn(9, 8))
    finally:
        gc.enable()
    assert len(counts) > 8
    assert max(counts) == 3


def encoder():
    layer = nn.TransformerEncoderLayer(16, nhead=2, dim_feedforward=32, batch_first=True)
    padding = torch.arange(40) >= torch.tensor([[40], [25]])
    return Model(lambda m, x: m.a(x, src_key_padding_mask=padding), a=nn.TransformerEncoder(layer, 2)).eval()


LAYERS = {
    "lstm": lambda: nn.LSTM(16, 16, num_layers=2, batch_first=True),
    "encoder": encoder,
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Conv1d(40, 8, 3)),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(16, 16)),
    "transposed": lambda: nn.ConvTranspose1d(40, 8, 64),
    "upsample": lambda: nn.Upsample(scale_factor=32, mode="linear"),
    "group norm": lambda: nn.GroupNorm(4, 40),
    "embedding": lambda: Model(lambda m, x: m.a(torch.arange(4096) % 3 // 2) + x[0, 0], a=nn.Embedding(50, 16)),
}


@HALVES
@pytest.mark.parametrize("gradients", [True, False])
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_pytorchs_layers_pass(name, gradients, dtype):
    on_the_cpu(
        nn.Sequential(nn.Linear(16, 16), LAYERS[name]()), torch.randn(2, 40, 16), dtype=dtype, gradients=gradients
    )


def test_a_compiled_module_is_one_layer():
    inner = nn.Sequential(nn.Linear(8, 8), nn.ReLU())
    model, x = (
        nn.Sequential(nn.Linear(8, 8), torch.compile(inner, backend="aot_eager", fullgraph=True, dynamic=True)),
        torch.randn(9, 8),
    )
    on_the_cpu(model, x, dtype=torch.float16)
    inner.append(Model(lambda _, x: x * (1.01 if on_the_device(x) else 1)))
    with named("1 ("):
        on_the_cpu(model, x, dtype=torch.float16)


def test_a_layer_gets_its_inputs_as_they_are():
    seen = []
    layer = Model(lambda _, x, y: seen.append((x.stride(), x.storage_offset(), x is y)) or x)
    on_the_cpu(Model(lambda m, x: m.a(*[x.T[1::2]] * 2), a=layer), torch.randn(3, 8))
    assert seen == [((2, 8), 1, True)] * 2


def test_a_table_in_the_users_cache_is_left_as_it_was():
    table = functools.cache(lambda dtype: torch.arange(8, dtype=dtype) / 3)
    on_the_cpu(Model(lambda m, x: m.a(table(x.dtype)) + x, a=nn.Linear(8, 8)), torch.randn(8), dtype=torch.bfloat16)
    assert torch.equal(table(torch.float64), torch.arange(8, dtype=torch.float64) / 3)


def test_another_thread_is_not_watched():
    def code(m, x):
        thread = threading.Thread(target=lambda: results.append(m.a(x).sum()))
        thread.start()
        thread.join()
        return m.a(x)

    results = []
    on_the_cpu(Model(code, a=nn.Linear(8, 8)), torch.randn(8))
    assert len(results) == 2


EMBEDDING = nn.Embedding(9, 4)


@pytest.mark.parametrize(
    ("function", "input", "message"),
    [
        (nn.Sequential(nn.Dropout()), torch.ones(9), "draws random numbers"),
        (lambda ids: EMBEDDING(ids), torch.arange(9), "so it would be compared with itself"),
        (lambda ids: EMBEDDING(ids) + 1, torch.arange(9), "so it would be compared with itself"),
        (
            Model(lambda m, x: torch.autograd.grad(m.a(x).sum(), x, create_graph=True), a=nn.Tanh()),
            torch.ones(9),
            r"the model \(Model\) differentiates its own layers",
        ),
    ],
)
def test_a_check_that_could_say_nothing_is_refused(function, input, message):
    call = nn.Module.__call__
    with pytest.raises(ValueError, match=message):
        on_the_cpu(function, input)
    assert nn.Module.__call__ is call
