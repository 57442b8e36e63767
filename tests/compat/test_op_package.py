"""Copies of rosinality's `op` package, and `cpp_extension.load`, with small files that have those interfaces."""

import importlib
import pickle
import sys
import warnings
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from samples import python
from torch.testing import assert_close
from torch.utils import cpp_extension

import accelops
from accelops._core.audit import audit as audited
from accelops.compat import _loading, _sources, _stand_in

FUSED, UPFIRDN = _sources.EXTENSIONS[:2]
LOAD = """
from pathlib import Path
from torch.utils.cpp_extension import load
native = load("any_name", [Path(__file__).with_name(name) for name in ("ENTRY.cpp", "ENTRY.cu")])
"""
ACTIVATION = """
import torch

class FusedLeakyReLUFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, b, slope, scale):
        y = native.fused_bias_act(x, b, b[:0], 3, 0, slope, scale)
        ctx.kept = y.detach(), slope, scale
        return y

    @staticmethod
    def backward(ctx, grad):
        y, slope, scale = ctx.kept
        grad = native.fused_bias_act(grad, grad[:0], y, 3, 1, slope, scale)
        return grad, grad.transpose(0, 1).flatten(1).sum(1), None, None

def fused_leaky_relu(input, bias, negative_slope=0.2, scale=2**0.5):
    if input.device.type != "cpu":
        return FusedLeakyReLUFunction.apply(input, bias, negative_slope, scale)
    return torch.nn.functional.leaky_relu((input.transpose(1, -1) + bias).transpose(1, -1), 0.2) * scale

class FusedLeakyReLU(torch.nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.bias = torch.nn.Parameter(torch.randn(channels))

    def forward(self, x):
        return fused_leaky_relu(x, self.bias)
"""
RESAMPLING = """
import torch
import torch.nn.functional as F

class UpFirDn2d(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, kernel, up, down, pad):
        y = native.upfirdn2d(x.permute(0, 2, 3, 1), kernel, *up, *down, *pad)
        sides = []
        for axis in 0, 1:
            spare = (x.shape[3 - axis] - 1) * up[axis] - y.shape[2 - axis] * down[axis]
            sides += [kernel.shape[1 - axis] - 1 - pad[2 * axis], spare + pad[2 * axis] + 1]
        ctx.transposed = kernel.flip(0, 1), *down, *up, *sides
        return y.permute(0, 3, 1, 2)

    @staticmethod
    def backward(ctx, grad):
        return native.upfirdn2d(grad.permute(0, 2, 3, 1), *ctx.transposed).permute(0, 3, 1, 2), None, None, None, None

def upfirdn2d(input, kernel, up=1, down=1, pad=(0, 0)):
    if input.is_cuda:
        return UpFirDn2d.apply(input, kernel, (up, up), (down, down), (*pad, *pad))
    return upfirdn2d_native(input, kernel, up, down, pad)

def upfirdn2d_native(x, kernel, up, down, pad):
    spread = torch.kron(x.contiguous(), F.pad(x.new_ones(1, 1), (0, up - 1, 0, up - 1)))
    weight = kernel.flip(0, 1).expand(x.shape[1], 1, -1, -1)
    return F.conv2d(F.pad(spread, (*pad, *pad)), weight, stride=down, groups=x.shape[1])
"""
GRADFIX = """
import contextlib
import torch.nn.functional as F

enabled = True
weight_gradients_disabled = False
could_use_op = None

@contextlib.contextmanager
def no_weight_gradients():
    globals().update(weight_gradients_disabled=True)
    yield
    globals().update(weight_gradients_disabled=False)

def conv2d(input, weight, bias=None, stride=1, padding=0, dilation=1, groups=1):
    return F.conv2d(input, weight, bias, stride, padding, dilation, groups)

def conv_transpose2d(input, weight, bias=None, stride=1, padding=0, output_padding=0, groups=1, dilation=1):
    return F.conv_transpose2d(input, weight, bias, stride, padding, output_padding, groups, dilation)
"""
MMCV_2 = """
import mmcv._ext as ext_module

def upfirdn2d(input, filter, up=1, down=1, padding=0, flip_filter=False, gain=1, use_custom_op=True):
    return "theirs"

def bias_act(input, bias=None, dim=1, act="linear", alpha=None, gain=None, clamp=None, use_custom_op=True):
    return "theirs"

def filtered_lrelu(
    input, filter_up=None, filter_down=None, bias=None, up=1, down=1, padding=0, gain=2**0.5, slope=0.2, clamp=None,
    flip_filter=False, use_custom_op=True,
):
    return "theirs"
"""
KERNEL = '#include "kernel.h"\n__global__ void run(float* x) { *x = STEP; }'
HEADER = "#define STEP 1"


def bindings(extension):
    functions, entries = "", ""
    for name, parameters in extension.entries.items():
        functions += f"at::Tensor bound_{name}({parameters.replace('Tensor', 'const torch::Tensor&')}) {{ throw; }}\n"
        entries += f'm.def("{name}", &bound_{name}, "See https://example.org"); // m.def("old", &old);\n'
    return f"{functions}PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {{\n{entries}}}"


def sources(extension, stem):
    return {f"{stem}.cpp": bindings(extension), f"{stem}.cu": KERNEL, str(Path(stem).with_name("kernel.h")): HEADER}


PACKAGE = {
    "vendor/op/fused_act.py": LOAD.replace("ENTRY", "a") + ACTIVATION,
    "vendor/op/upfirdn2d_v2.py": LOAD.replace("ENTRY", "b") + RESAMPLING,
    "vendor/op/conv2d_gradfix.py": GRADFIX,
    **sources(FUSED, "vendor/op/a"),
    **sources(UPFIRDN, "vendor/op/b"),
}


@pytest.fixture
def program(repository, tmp_path, monkeypatch):
    """Writes files and installs the stand-ins. Our own sources count as published, and torch's `load` says "built"."""
    monkeypatch.setattr(cpp_extension, "load", lambda name, sources, is_python_module=True: "built")
    monkeypatch.setattr(cpp_extension, "_accelops_amendments", set(), raising=False)
    monkeypatch.setattr(_loading, "_has_toolkit", lambda module: False)
    known = []
    for index, each in enumerate(_sources.EXTENSIONS):
        repository(sources(each, f"published/{index}"))
        texts = _sources._with_headers([tmp_path / f"published/{index}.{end}" for end in ("cpp", "cu")]).values()
        known.append(each._replace(published=" ".join(map(_sources.digest, texts))))
    monkeypatch.setattr(_sources, "EXTENSIONS", known)

    def start(files, *modules, force=False):
        repository(files)
        accelops.compat.install(force)
        return [importlib.import_module(name) for name in modules]

    yield start
    sys.modules.pop("any_name", None)


def is_served(function):
    return hasattr(function, "__wrapped__")


def to_second_order(function, *inputs):
    inputs = [each.clone().requires_grad_() for each in inputs]
    y = function(*inputs)
    first = torch.autograd.grad(y.sin().sum(), inputs, create_graph=True)
    return y, *first, *torch.autograd.grad(sum(each.square().sum() for each in first), inputs)


def test_a_copy_runs_our_kernels_to_second_order(program, device):
    activation, resampling = program(PACKAGE, "vendor.op.fused_act", "vendor.op.upfirdn2d_v2")
    x, b, kernel = torch.randn(2, 3, 5, 6).to(memory_format=torch.channels_last), torch.randn(3), torch.rand(4, 3) / 4

    def block(activate, resample, kernel):
        return lambda x, b: resample(activate(x, b), kernel, up=2, pad=(2, 1))

    ours = block(activation.fused_leaky_relu, resampling.upfirdn2d, kernel.to(device))
    theirs = block(activation.fused_leaky_relu.__wrapped__, resampling.upfirdn2d.__wrapped__, kernel)
    with audited() as audit:
        found = to_second_order(ours, x.to(device), b.to(device))
    assert found[0].is_contiguous()
    assert_close(found, to_second_order(theirs, x, b), check_device=False, rtol=1e-4, atol=1e-4)
    assert all(name in " ".join(audit.kernels) for name in ("upfirdn2d", "bias_act"))


def test_layers_keep_their_class_their_keys_and_their_pickles(program):
    (module,) = program(PACKAGE, "vendor.op.fused_act")
    layer, x = module.FusedLeakyReLU(3), torch.randn(2, 3)
    twin, function = pickle.loads(pickle.dumps((layer, module.fused_leaky_relu)))
    assert (type(twin), list(twin.state_dict()), function) == (type(layer), ["bias"], module.fused_leaky_relu)
    with audited() as audit:
        assert twin(x).equal(layer(x))
    assert len(audit.kernels) == 2
    assert torch.compile(layer, backend="eager", fullgraph=True)(x).equal(layer(x))
    assert "accelops" not in str(torch.jit.trace(layer, x).inlined_graph)
    assert is_served(importlib.reload(module).fused_leaky_relu)


def test_an_import_draws_no_number_and_works_inside_the_programs_blocks(program):
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.device("meta"), torch.autocast("cpu"):
        first, second, third = program(PACKAGE, *[name[:-3].replace("/", ".") for name in list(PACKAGE)[:3]])
    assert all(map(is_served, [first.fused_leaky_relu, second.upfirdn2d, third.conv2d]))
    assert torch.get_rng_state().equal(state)


def test_the_slope_that_is_asked_for_holds_on_the_cpu_too_with_a_warning(program):
    (module,) = program(PACKAGE, "vendor.op.fused_act")
    with pytest.warns(RuntimeWarning, match=r"uses negative_slope=0\.5, as its CUDA kernel does\. Without accelops"):
        assert module.fused_leaky_relu(-torch.ones(1, 1), torch.zeros(1), 0.5, scale=1).item() == -0.5


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast_gives_the_originals_dtypes(program, dtype):
    activation, resampling = program(PACKAGE, "vendor.op.fused_act", "vendor.op.upfirdn2d_v2")
    x = torch.randn(1, 2, 4, 4, dtype=dtype)
    with torch.autocast("cpu"):
        for function, other in (activation.fused_leaky_relu, torch.ones(2)), (resampling.upfirdn2d, torch.ones(2, 2)):
            assert function(x, other).dtype == function.__wrapped__(x, other).dtype


def test_a_filter_that_is_trained_keeps_its_gradient(program, monkeypatch):
    monkeypatch.delenv("ACCELOPS_STRICT", raising=False)
    (module,) = program(PACKAGE, "vendor.op.upfirdn2d_v2")
    kernel = torch.ones(2, 2, requires_grad=True)
    with pytest.warns(RuntimeWarning, match="only the original's code takes this call of upfirdn2d: f requires"):
        module.upfirdn2d(torch.ones(1, 1, 3, 3), kernel).sum().backward()
    assert kernel.grad.unique().item() == 4


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("fused_act", "0.2) * scale", "0.2) * scale + 1"),
        ("fused_act", "0.2) * scale", "0.2).clamp(max=4**4) * scale"),
        ("fused_act", "bias, negative_slope, scale)", "bias, 0.2, scale)"),
        ("fused_act", "bias, negative_slope, scale)", "bias, negative_slope, scale).tanh()"),
        ("fused_act", "    return torch.nn", "    assert negative_slope == 0.2\n    return torch.nn"),
        ("fused_act", "3, 0, slope", "1, 0, slope"),
        ("fused_act", "return grad, grad", "return 2 * grad, grad"),
        ("fused_act", "scale=2**0.5", "scale=1"),
        ("fused_act", "scale=2**0.5", "scale=2**0.5, clamp=None"),
        ("fused_act", "    if input.device", "    print(end='')\n    if input.device"),
        ("fused_act", "    if input.device", "    FusedLeakyReLU.calls = 1\n    if input.device"),
        ("fused_act", "def fused_leaky_relu", "@torch.no_grad()\ndef fused_leaky_relu"),
        ("fused_act", "a.cu", "missing.cu"),
        ("upfirdn2d_v2", "(*pad, *pad)), weight", "(*pad, *pad), value=1), weight"),
        ("upfirdn2d_v2", "(up, up), (down, down)", "(down, down), (up, up)"),
        ("upfirdn2d_v2", "    if input.is_cuda", "    down = down + (len(input) > 64)\n    if input.is_cuda"),
        ("conv2d_gradfix", "F.conv2d(input, weight", "F.conv2d(input, weight.abs()"),
    ],
)
def test_an_edited_copy_keeps_its_own_function(program, file, old, new):
    path = f"vendor/op/{file}.py"
    assert PACKAGE[path].count(old) == 1
    (module,) = program(PACKAGE | {path: PACKAGE[path].replace(old, new)}, f"vendor.op.{file}")
    function = {"f": "fused_leaky_relu", "u": "upfirdn2d", "c": "conv2d"}[file[0]]
    assert not Path(getattr(module, function).__code__.co_filename).is_relative_to(Path(accelops.__file__).parent)


def test_its_conv2d_gradfix_skips_weights_while_its_own_flag_is_set(program):
    (module,) = program(PACKAGE, "vendor.op.conv2d_gradfix")
    x, weight = torch.randn(1, 2, 4, 4, requires_grad=True), torch.randn(2, 2, 3, 3, requires_grad=True)
    for module.enabled in True, False:
        y = module.conv_transpose2d(module.conv2d(x, weight), weight)
        assert_close(y, F.conv_transpose2d(F.conv2d(x, weight), weight))
        with module.no_weight_gradients():
            y.sum().backward()
        assert (weight.grad is None) == module.enabled


@pytest.mark.parametrize("installed", [False, True])
def test_basicsrs_extension_is_served_unless_it_is_installed(program, installed):
    folder = "vendor/basicsr/ops/fused_act"
    files = {f"{folder}/fused_act.py": "from . import fused_act_ext as native" + ACTIVATION}
    files |= {f"{folder}/fused_act_ext.py": ""} if installed else {}
    (module,) = program(files, "vendor.basicsr.ops.fused_act.fused_act")
    assert _stand_in.is_ours(module.native) == is_served(module.fused_leaky_relu) == (not installed)


@pytest.mark.parametrize("name", ["upfirdn2d", "bias_act", "filtered_lrelu"])
@pytest.mark.parametrize("full", [False, True])
def test_mmcv_2s_functions_run_ours_on_the_cpu_unless_it_is_the_full_mmcv(program, name, full):
    files = {f"mmcv/ops/{name}.py": MMCV_2} | ({"mmcv/_ext.py": ""} if full else {})
    function = getattr(program(files, f"mmcv.ops.{name}")[0], name)
    x, other = torch.randn(1, 2, 4, 4), torch.randn(2)
    assert function(x, other, use_custom_op=False) == "theirs"
    assert function(x, other) == "theirs" if full else function(x, other).equal(getattr(accelops, name)(x, other))


@pytest.fixture
def load(program, tmp_path):
    def call(extension, old="", new="", ends=("cpp", "cu"), force=False, **options):
        files = sources(extension, "src/file")
        assert old in "".join(files.values())
        program({name: text.replace(old, new) for name, text in files.items()}, force=force)
        return cpp_extension.load("any_name", [str(tmp_path / f"src/file.{end}") for end in ends], **options)

    return call


@pytest.mark.parametrize("extension", _sources.EXTENSIONS, ids=lambda each: each.file)
def test_load_knows_an_extension_by_its_content_even_where_it_could_be_built(load, extension, monkeypatch):
    monkeypatch.setattr(_loading, "_has_toolkit", lambda module: True)
    module = load(extension, "__global__", "#include <cuda.h>\n/* A remark. */  __global__")
    assert {name for name in vars(module) if not name.startswith("_")} == set(extension.entries)
    assert sys.modules.get("any_name") is (module if extension.file.endswith("plugin") else None)


@pytest.mark.parametrize(
    "change",
    [
        {"old": "// m.def", "new": "m.def"},
        {"old": "// m.def", "new": 'm.attr("version") = 2; //'},
        {"old": '"fused_bias_act"', "new": '"fused_bias_act_2"'},
        {"old": "float scale", "new": "float scale, float clamp"},
        {"old": "int act, int grad", "new": "int grad, int act"},
        {"old": "#define", "new": "TORCH_LIBRARY(more, m) {}\n#define"},
        {"ends": ["cpp"]},
        {"ends": ["cpp", "missing.cu"]},
        {"is_python_module": False},
    ],
)
def test_any_other_extension_is_built_even_if_forced(load, change):
    assert load(FUSED, force=True, **change) == "built"


def test_an_edited_kernel_is_built_where_it_can_be_unless_forced(load, monkeypatch):
    with pytest.warns(RuntimeWarning, match=r"src/kernel\.h differs from every version that accelops knows"):
        assert _stand_in.is_ours(load(FUSED, "STEP 1", "STEP 2"))
    monkeypatch.setattr(_loading, "_has_toolkit", lambda module: True)
    assert load(FUSED, "STEP 1", "STEP 2") == "built"
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert _stand_in.is_ours(load(FUSED, "STEP 1", "STEP 2", force=True))


PROGRAM = """
import sys
assert "torch" not in sys.modules
import torch.utils.cpp_extension
assert ("accelops" in sys.modules) == (sys.argv[1] == "cuda")
from vendor.op import fused_act
from accelops._core.audit import audit

layer = fused_act.FusedLeakyReLU(3).to(sys.argv[1])
with audit() as seen, torch.autocast(sys.argv[1], torch.bfloat16):
    y = layer(torch.ones(2, 3, dtype=torch.bfloat16, device=sys.argv[1]))
print(y.dtype, len(seen.kernels))
"""


@pytest.mark.parametrize(("options", "dtype"), [([], "float32"), (["--cuda-as", "cpu"], "bfloat16")])
def test_run_serves_the_package_with_the_dtypes_of_the_device_that_the_program_sees(
    repository, tmp_path, options, dtype
):
    repository(PACKAGE | {"train.py": PROGRAM})
    process = python("-m", "accelops", "run", "--force", *options, tmp_path / "train.py", "cuda" if options else "cpu")
    assert process.stdout == f"torch.{dtype} 1\n", process.stderr


FORK = """
import accelops
accelops.compat.install()  # This puts the finder before the hook of --cuda-as.
accelops.extend.load_extension = lambda name, sources, backend, **options: backend
LOAD
print(native)
"""


def test_under_cuda_as_an_edited_kernel_still_goes_to_the_emulator(repository, tmp_path):
    repository(sources(FUSED, "a") | {"train.py": FORK.replace("LOAD", LOAD.replace("ENTRY", "a"))})
    process = python("-m", "accelops", "run", "--cuda-as", "cpu", tmp_path / "train.py")
    assert process.stdout == "cuda-emulated\n", process.stderr
