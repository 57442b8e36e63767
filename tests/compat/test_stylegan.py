"""NVIDIA's `torch_utils.ops` on accelops, with a small package that has its names and stands for it."""

import importlib
import logging
import pickle
from importlib.util import find_spec

import pytest
import torch
import torch.nn.functional as F
from samples import python

import accelops
from accelops.compat import _shims

#: Each function notes its calls in `calls`. Its values come from the operator's form in plain PyTorch.
FILES = {
    "__init__": "calls = []",
    "upfirdn2d": """
from accelops.ops._upfirdn2d import by_convolution, op
from . import calls

def upfirdn2d(x, f, up=1, down=1, padding=0, flip_filter=False, gain=1, impl="cuda"):
    assert impl in ("cuda", "ref")
    calls.append(("upfirdn2d", impl))
    return by_convolution(x, f, op.parse(up, down, padding, flip_filter, gain))

def upsample2d(x, f):
    return upfirdn2d(x, f, up=2, padding=1)
""",
    "bias_act": """
from types import SimpleNamespace
import torch
from . import calls

activation_funcs = {
    "linear": SimpleNamespace(func=lambda t, alpha: t, def_alpha=0, def_gain=1),
    "lrelu": SimpleNamespace(func=lambda t, alpha: torch.nn.functional.leaky_relu(t, alpha), def_alpha=0.2, def_gain=2),
    "tanh": SimpleNamespace(func=lambda t, alpha: t.tanh(), def_alpha=0, def_gain=1),
    "sine": SimpleNamespace(func=lambda t, alpha: t.sin(), def_alpha=0, def_gain=1),
}

def bias_act(x, b=None, dim=1, act="linear", alpha=None, gain=None, clamp=None, impl="cuda"):
    calls.append(("bias_act", impl))
    row = activation_funcs[act]
    t = x if b is None else (x.movedim(dim, -1) + b).movedim(-1, dim)
    y = row.func(t, row.def_alpha if alpha is None else alpha) * (row.def_gain if gain is None else gain)
    return y if clamp is None else y.clip(-clamp, clamp)
""",
    "filtered_lrelu": """
from . import bias_act, calls, upfirdn2d

def filtered_lrelu(
    x, fu=None, fd=None, b=None, up=1, down=1, padding=0, gain=2**0.5, slope=0.2, clamp=None, flip_filter=False,
    impl="cuda",
):
    calls.append(("filtered_lrelu", impl))
    fine = upfirdn2d.upfirdn2d(bias_act.bias_act(x, b), fu, up, 1, padding, flip_filter, up * up)
    fine = bias_act.bias_act(fine, None, 1, "lrelu", slope, gain, clamp)
    return upfirdn2d.upfirdn2d(fine, fd, 1, down, 0, flip_filter)
""",
    "grid_sample_gradfix": """
import torch
from pkg_resources import parse_version

enabled = False
is_recent = parse_version(torch.__version__) > parse_version("2.0a")

def grid_sample(input, grid):
    assert not enabled
    return torch.nn.functional.grid_sample(input, grid, align_corners=False)
""",
}
X = torch.randn(2, 3, 6, 7, generator=torch.Generator().manual_seed(0))
B = torch.tensor([0.5, -1, 2])
TAPS = torch.tensor([0.25, 0.5, 0.125])
CALLS = {
    "upfirdn2d": {"f": TAPS, "up": 2, "padding": [2, 1]},
    "bias_act": {"b": B, "act": "lrelu", "clamp": 3},
    "filtered_lrelu": {"fu": TAPS, "fd": TAPS, "b": B, "up": 2, "down": 2, "padding": 2},
}


def package(parent="", edits=()):
    files = {f"{parent}torch_utils/ops/{name}.py": text for name, text in FILES.items()}
    for old, new in edits:
        files = {path: text.replace(old, new) for path, text in files.items()}
    return files


@pytest.fixture
def load(repository):
    """Imports the package from under a parent, after these replacements in its text."""

    def load(*edits):
        repository(package("fork/", edits))
        accelops.compat.install()
        ops = __import__("fork.torch_utils.ops", fromlist=list(FILES)[1:])
        ops.calls.clear()
        return ops

    return load


def function(ops, name):
    return getattr(getattr(ops, name), name)


def with_gradients(call):
    x = X.clone().requires_grad_()
    y = call(x)
    (first,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
    return y, first, *torch.autograd.grad(first.square().sum(), x)


@pytest.mark.parametrize("name", CALLS)
def test_a_function_runs_on_accelops_and_its_reference_does_not(load, name):
    ops = load()
    found = with_gradients(lambda x: function(ops, name)(x=x, **CALLS[name]))
    assert ops.calls == []
    expected = with_gradients(lambda x: function(ops, name)(x, **CALLS[name], impl="ref"))
    assert ops.calls == [(name, "ref"), *[("bias_act", "ref"), ("upfirdn2d", "ref")] * 2 * (name == "filtered_lrelu")]
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_the_modules_other_functions_reach_ours_and_impl_is_still_checked(load):
    ops = load()
    assert ops.upfirdn2d.upsample2d(X, TAPS).shape == (2, 3, 12, 14)
    assert ops.calls == []
    ops.upfirdn2d.upfirdn2d(X, TAPS, 1, 1, 0, False, 1, "ref")
    assert ops.calls == [("upfirdn2d", "ref")]
    with pytest.raises(AssertionError):
        ops.upfirdn2d.upfirdn2d(X, TAPS, impl="metal")


def test_a_forks_table_of_activations_stays_in_charge(load):
    ops = load(
        ("t.tanh()", "torch.tanh(t + t)"), ("torch.nn.functional.leaky_relu", "getattr(torch._C._nn, 'leaky_relu')")
    )
    bias_act, table = ops.bias_act.bias_act, ops.bias_act.activation_funcs
    torch.testing.assert_close(bias_act(X, act="sine"), X.sin())
    torch.testing.assert_close(bias_act(X, act="tanh"), (2 * X).tanh())
    bias_act(X, act="lrelu")
    assert ops.calls == [("bias_act", "cuda")] * 3
    table["linear"].def_gain = 3
    torch.testing.assert_close(bias_act(X), 3 * X)
    assert len(ops.calls) == 3
    table["linear"].func = lambda t, alpha: -t
    torch.testing.assert_close(bias_act(X), -3 * X)


@pytest.mark.parametrize(
    ("name", "edit", "reason"),
    [
        ("upfirdn2d", ("by_convolution(x,", "by_convolution(x.flip(3),"), "other values"),
        ("upfirdn2d", ('gain=1, impl="cuda"', 'gain=1, impl="cuda", wrap=False'), "other parameters"),
        ("bias_act", ("y.clip(-clamp, clamp)", "y.clip(0, clamp)"), "other values"),
        ("filtered_lrelu", ("slope=0.2", "slope=0.1"), "other parameters or defaults"),
        ("filtered_lrelu", ('1, "lrelu"', '1, "sine"'), "other values"),
    ],
)
def test_an_edited_function_keeps_its_own_code(load, caplog, name, edit, reason):
    with caplog.at_level(logging.INFO, "accelops"):
        ops = load(edit)
    function(ops, name)(X, **CALLS[name])
    assert ops.calls[0] == (name, "cuda")
    assert any(f"{name} keeps its own code" in line and reason in line for line in caplog.messages)


def test_dtypes_are_the_originals(load):
    ops = load()
    assert ops.bias_act.bias_act(X.half(), B, act="lrelu").dtype == torch.float32
    assert ops.bias_act.bias_act(X, B.double()).dtype == torch.float64
    with torch.autocast("cpu", torch.bfloat16):
        dtypes = [function(ops, name)(X, **arguments).dtype for name, arguments in CALLS.items()]
    assert dtypes == [torch.bfloat16, torch.float32, torch.float32]
    assert ops.calls == []


def test_what_only_the_reference_takes_goes_there_with_a_warning(load, monkeypatch):
    monkeypatch.delenv("ACCELOPS_STRICT", raising=False)
    ops = load()
    with pytest.warns(RuntimeWarning, match="only the original's code takes this call of bias_act"):
        assert ops.bias_act.bias_act(torch.tensor([[1, 2]]), torch.tensor([3, 4])).tolist() == [[4, 6]]
    with pytest.raises(RuntimeError, match="must match") as error:
        ops.bias_act.bias_act(X, B[:2])
    assert "b has shape (2,)" in str(error.value.__context__)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning")
def test_a_trace_and_a_pickle_need_no_accelops_and_a_compiled_graph_is_whole(load):
    ops = load()
    bias_act = ops.bias_act.bias_act
    assert b"accelops" not in pickle.dumps([bias_act, ops.grid_sample_gradfix.grid_sample])
    assert "accelops::" not in str(torch.jit.trace(lambda x: bias_act(x, B, act="lrelu"), X).graph)
    ops.calls.clear()

    def layers(x):
        return [function(ops, name)(x, **arguments) for name, arguments in CALLS.items()]

    torch.testing.assert_close(torch.compile(layers, fullgraph=True, backend="eager")(X), layers(X))
    assert ops.calls == []


def sampled_at(*shape):
    generator = torch.Generator().manual_seed(0)
    input = torch.randn(2, 2, 3, 4, dtype=torch.float64, generator=generator)
    grid = torch.rand(2, *shape, 2, dtype=torch.float64, generator=generator) * 3 - 1.5
    return input.requires_grad_(), grid.requires_grad_()


def test_grid_sample_has_gradients_of_every_order(load):
    grid_sample = load().grid_sample_gradfix.grid_sample
    input, grid = sampled_at(2, 3)
    assert torch.equal(grid_sample(input, grid), F.grid_sample(input, grid, align_corners=False))

    def gradients(input, grid):
        return torch.autograd.grad(grid_sample(input, grid).sin().sum(), (input, grid), create_graph=True)

    assert torch.autograd.gradcheck(grid_sample, (input, grid), check_forward_ad=True, fast_mode=True)
    for function in grid_sample, gradients, lambda *both: gradients(*both)[0]:
        assert torch.autograd.gradgradcheck(function, (input, grid), fast_mode=True)
    torch.testing.assert_close(
        torch.func.hessian(lambda grid: grid_sample(input, grid).sin().sum())(grid),
        torch.autograd.functional.hessian(lambda grid: grid_sample(input, grid).sin().sum(), grid),
    )


def test_grid_samples_definition_takes_the_kernels_side_at_whole_pixels(load):
    grid_sample = load().grid_sample_gradfix.grid_sample
    input = X[:1, :, :4, :4]
    steps = torch.arange(-3, 7) / 2 - 0.75
    grid = torch.cartesian_prod(steps, steps)[None, None].requires_grad_()
    found = torch.func.grad(lambda grid: grid_sample(input, grid).sum())(grid)
    torch.testing.assert_close(found, *torch.autograd.grad(grid_sample(input, grid).sum(), grid))


def test_a_penalty_on_grid_samples_input_takes_only_first_order_kernels_also_under_autocast(load):
    grid_sample = load().grid_sample_gradfix.grid_sample
    grid = sampled_at(4, 5)[1].detach().float()
    with torch.profiler.profile() as profile, torch.autocast("cpu", torch.bfloat16):
        found = with_gradients(lambda x: grid_sample(x.bfloat16(), grid))
    counts = {each.key: each.count for each in profile.key_averages() if "grid_sampler_2d" in each.key}
    assert counts == {"aten::grid_sampler_2d": 2, "aten::grid_sampler_2d_backward": 2}
    torch.testing.assert_close(found, with_gradients(lambda x: grid_sample(x, grid)), rtol=0.05, atol=0.2)


def test_only_grid_sample_gradfix_gets_pkg_resources_and_an_edited_copy_stays(load):
    was_there = find_spec("pkg_resources") is not None
    module = load(("align_corners=False", "align_corners=True")).grid_sample_gradfix
    assert module.is_recent
    assert not module.enabled
    assert not hasattr(module.grid_sample, "__wrapped__")
    assert (find_spec("pkg_resources") is not None) == was_there


OLD_PROGRAM = """
import sys
assert "torch" not in sys.modules
import dnnlib, torch
from torch_utils.ops import calls, upfirdn2d

class Endless(torch.utils.data.Sampler):
    def __init__(self, data):
        super().__init__(data)

class Sized:
    def __init__(self, size):
        self.size = size

class Mixed(torch.utils.data.Sampler, Sized):
    pass

Endless([1])
weights = [torch.ones(1, requires_grad=True)]
optimizers = torch.optim.Adam(weights, betas=[0, 0.5]), torch.optim.AdamW(weights, 0.1, (0, 0.5))
assert [each.defaults["betas"] for each in optimizers] == [(0.0, 0.5)] * 2
assert torch.__version__ < "2.9" or Mixed(3).size == 3
calls.clear()
with torch.autocast("cuda"):
    y = upfirdn2d.upsample2d(torch.ones(1, 1, 2, 2, device="cuda"), torch.ones(2, device="cuda"))
print(y.dtype, y.device, calls)
"""


def test_the_shims_get_an_old_program_going_and_its_error_names_them(repository, tmp_path):
    repository(package() | {"dnnlib.py": "", "train.py": OLD_PROGRAM})
    program = tmp_path / "train.py"
    without = python("-m", "accelops", "run", program)
    assert without.returncode == 1
    assert "accelops run --shims" in without.stderr.splitlines()[-1]
    done = python("-m", "accelops", "run", "--shims", "--cuda-as", "cpu", program)
    assert done.stdout == "torch.float32 cuda:0 []\n", done.stderr


def test_the_shim_for_distutils_has_only_strtobool():
    finder = _shims._Distutils()
    assert finder.find_spec("distutils.version", None) is None
    finder.exec_module(util := importlib.util.module_from_spec(finder.find_spec("distutils.util", None)))
    assert [util.strtobool(word) for word in ("Yes", "off", "1", "F")] == [1, 0, 1, 0]
    with pytest.raises(ValueError, match="'perhaps'"):
        util.strtobool("perhaps")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_processor_without_half_instructions_convolves_in_float32(monkeypatch, dtype):
    seen = []
    convolution = torch.convolution
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    monkeypatch.setattr(torch, "convolution", lambda x, *rest: seen.append(x.dtype) or convolution(x, *rest))
    weight = torch.ones(13, 3, 2, 5)
    found = accelops.conv2d_gradfix.conv2d(X.to(dtype), weight.to(dtype))
    assert seen == [torch.float32]
    assert torch.equal(found, F.conv2d(X.to(dtype).float(), weight).to(dtype))
