"""The native ABI carries every kind of argument, and the generated headers give each its name."""

import ctypes
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import pytest
import torch
from samples import OPERATORS, ROOT

from accelops_backends.builder import _build, _header
from accelops_backends.builder._header import Operand, Option, Result, Signature
from accelops_backends.cpu import Cpu
from accelops_backends.runtime import _library

BLEND = Signature(
    "blend",
    [Operand("shift"), Operand("levels", is_list=True), Operand("input"), Operand("masks", True), Operand("counts")],
    [Result("output", saved=True), Result("echo"), Result("signs", saved=True)],
    [
        Option("gain", "float"),
        Option("stride", "int[2]"),
        Option("slope", "float"),
        Option("clamp", "float?"),
        Option("mode", "str"),
        Option("bias", "float"),
        Option("steps", "SymInt"),
        Option("crop", "SymInt[]"),
        Option("scales", "float[]"),
        Option("sides", "int[]?"),
        Option("default", "bool"),
    ],
)
KERNEL = """
#include <cstring>
#include "blend.h"
#include "launch.h"

namespace accelops::blend {

template <class T>
T& at(const TensorArgument& tensor, Index i) { return static_cast<T*>(tensor.data)[i * tensor.strides[0]]; }

template <class T>
const char* forward(Launch& launch, const ForwardArguments& arguments) {
  static int entries;
  ++entries;
  const Index count = arguments.input.shape[0];
  T* const sums = launch.workspace<T>((arguments.shift ? 10'000 : 20'000) * count);
  std::memset(sums, 0, launch.call.workspace_bytes);
  for (Index i = 0; i < count; ++i) {
    sums[i] = arguments.gain * at<T>(arguments.input, i) + (arguments.shift ? at<T>(arguments.shift, i) : 0);
    for (Index level = 0; level < arguments.levels.size(); ++level) {
      sums[i] += arguments.scales[level] * at<T>(arguments.levels[level], i);
    }
    for (Index mask = 0; mask < arguments.masks.size(); ++mask) sums[i] *= at<bool>(arguments.masks[mask], i);
    at<T>(arguments.output, i) = sums[i] * at<int32_t>(arguments.counts, i);
    at<uint8_t>(arguments.signs, i) = sums[i] > 0;
  }
  double* echo = static_cast<double*>(arguments.echo.data);
  *echo++ = std::exchange(entries, 0);
  for (const double value : {arguments.slope, arguments.bias, arguments.clamp.value_or(-1)}) *echo++ = value;
  for (const Index value : arguments.stride) *echo++ = value;
  for (const Index value : arguments.crop) *echo++ = value;
  *echo++ = arguments.steps;
  *echo++ = arguments.sides ? arguments.sides->size() : -1;
  *echo++ = arguments.default_;
  return arguments.mode == "größer" ? "blend_larger" : "blend_other";
}

// Each gradient is a different function of the inputs, so that no two fields can trade places unnoticed.
template <class T>
const char* backward(Launch&, const BackwardArguments& arguments) {
  if (arguments.grad_echo || arguments.grad_signs || arguments.grad_shift || arguments.grad_counts) {
    throw Failure{"a tensor is not in its place"};
  }
  for (Index i = 0; i < arguments.input.shape[0]; ++i) {
    const T grad = at<T>(arguments.grad_output, i);
    at<T>(arguments.grad_input, i) = grad * at<uint8_t>(arguments.signs, i) + at<T>(arguments.output, i);
    for (Index level = 0; level < arguments.grad_levels.size(); ++level) {
      if (arguments.grad_levels[level]) at<T>(arguments.grad_levels[level], i) = grad * arguments.scales[level];
    }
  }
  return "blend_backward";
}

}  // namespace accelops::blend

ACCELOPS_ENTRY_POINTS(blend)
"""


class Options(NamedTuple):
    gain: Any = 2  # an int may stand for a float
    stride: Any = (3, 4)
    slope: Any = 0.1
    clamp: Any = None
    mode: Any = "größer"
    bias: Any = -2.5
    steps: Any = 2**40
    crop: Any = (-1, 0, 7)
    scales: Any = (0.5, 0.25, 4.0, 8.0)
    sides: Any = None
    default: Any = True


class Spec(NamedTuple):
    shape: Any
    dtype: torch.dtype
    strides: Any
    memory_format: torch.memory_format = torch.contiguous_format


@dataclass(frozen=True, eq=False)
class Plan:
    kernel: str
    inputs: Any
    outputs: Any
    options: Any
    lengths: Any
    dtype: torch.dtype
    device: torch.device


def plan_of(kernel, inputs, outputs, options, lengths, dtype=torch.float32):
    specs = [[None if t is None else Spec(t.shape, t.dtype, t.stride()) for t in side] for side in (inputs, outputs)]
    return Plan(kernel, *specs, options, lengths, dtype, torch.device("cpu"))


def sample(dtype=torch.float32, levels=4, masks=2, shift=False):
    """The operands, flat, and room for the results."""
    ramp = torch.arange(-3, 3, dtype=dtype)
    inputs = [ramp + 9 if shift else None, *(ramp**level for level in range(levels)), ramp.repeat(2)[::2]]
    inputs += [*(ramp != mask for mask in range(masks)), torch.arange(6, dtype=torch.int32)]
    return inputs, [torch.empty_like(ramp), torch.zeros(12, dtype=torch.float64), torch.empty(6, dtype=torch.uint8)]


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("blend")
    (folder / "blend.h").write_text(_header.header(BLEND), encoding="utf-8")
    (folder / "blend.cpp").write_text(KERNEL, encoding="utf-8")
    target = _build.cpu_target("blend", ["-DACCELOPS_VECTOR_BYTES=16", "-O0", "-Werror"])
    compilers = dict.fromkeys([folder / "blend.cpp", ROOT / "csrc_cpu/library.cpp"], target.linker)
    return _library.Library(*_build.build([target._replace(compilers=compilers)], folder))


def test_the_committed_headers_are_current():
    expected = _header.committed(each for operator in OPERATORS.values() for each in (operator, *operator.parts))
    found = {path: path.read_text(encoding="utf-8") for path in (ROOT / "csrc_common").glob("ops/*/arguments.h")}
    assert found
    assert found == expected, "run `make headers`"


def test_a_generated_header_needs_no_formatting():
    tool = shutil.which("clang-format", path=Path(sys.executable).parent)
    if not tool:
        pytest.skip("this environment has no clang-format")
    for text in map(_header.header, [BLEND, Signature("bare", [Operand("input")], [Result("output")], [])]):
        assert subprocess.check_output([tool, "--assume-filename=a.h"], input=text, text=True, cwd=ROOT) == text


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(("levels", "masks", "shift"), [(4, 2, False), (0, 40, True), (1, 0, True)])
def test_a_kernel_finds_each_tensor_by_its_name(library, dtype, levels, masks, shift):
    inputs, outputs = sample(dtype, levels, masks, shift)
    library.launch(plan_of("blend", inputs, outputs, Options(), (levels, masks), dtype), [*inputs, *outputs], 1)
    sums = 2 * inputs[1 + levels] + (inputs[0] if shift else 0)
    sums += sum(scale * level for scale, level in zip(Options().scales, inputs[1 : 1 + levels], strict=False))
    for mask in inputs[2 + levels : -1]:
        sums *= mask
    assert torch.equal(outputs[0], sums * inputs[-1])
    assert torch.equal(outputs[2], (sums > 0).byte())


@pytest.mark.parametrize(
    ("options", "echo", "variant"),
    [
        (Options(), [0.1, -2.5, -1, 3, 4, -1, 0, 7, 2**40, -1, 1], b"blend_larger"),
        (
            Options(clamp=0.0, mode="", crop=(), sides=(), default=False),
            [0.1, -2.5, 0, 3, 4, 2**40, 0, 0, 0, 0, 0],
            b"blend_other",
        ),
    ],
)
def test_a_kernel_finds_each_option_by_its_name(library, options, echo, variant):
    inputs, outputs = sample()
    call = library.launch(plan_of("blend", inputs, outputs, options, (4, 2)), [*inputs, *outputs], 1)
    assert (outputs[1][1:].tolist(), call.message) == (echo, variant)


def test_backward_has_the_saved_results_and_a_gradient_for_each_member_of_a_list(library):
    operands, _ = sample()
    grad, output, signs = torch.arange(6.0), torch.full((6,), 100.0), torch.tensor([0, 1] * 3, dtype=torch.uint8)
    inputs = [grad, None, None, *operands, output, signs]
    first, last, grad_input = torch.empty(3, 6)
    outputs = [None, first, None, None, last, grad_input, None, None, None]
    library.launch(plan_of("blend_backward", inputs, outputs, Options(), (4, 2)), [*inputs, *outputs], 1)
    assert all(map(torch.equal, (first, last, grad_input), (grad * 0.5, grad * 8, grad * signs + output)))


def test_only_the_first_of_like_calls_asks_for_workspace_unless_it_then_needs_more(library):
    inputs, outputs = sample(shift=True)
    plan, seen = plan_of("blend", inputs, outputs, Options(), (4, 2)), []
    for shift in inputs[0], inputs[0], None, None, inputs[0]:
        call = library.launch(plan, [shift, *inputs[1:], *outputs], 1)
        seen.append((outputs[1][0].item(), call.workspace_bytes))
    assert seen == [(2, 240_000), (1, 240_000), (2, 480_000), (1, 480_000), (1, 240_000)]


@pytest.mark.parametrize(
    "change",
    [
        {"lengths": (4,)},
        {"lengths": (4, 2, 0)},
        {"lengths": (4, 1)},
        {"lengths": (400, 2)},
        {"options": Options()[:-1]},
        {"options": (*Options(), 1)},
        {"options": Options(stride=(1, 2, 3))},
        {"options": Options(steps=0.5)},
        {"options": Options(steps=2**64)},
        {"options": Options(gain=None)},
        {"options": Options(crop=None)},
        {"options": Options(mode=1)},
        {"options": Options(slope="a")},
    ],
)
def test_a_call_that_does_not_match_the_header_fails(library, change):
    inputs, outputs = sample()
    plan = replace(plan_of("blend", inputs, outputs, Options(), (4, 2)), **change)
    with pytest.raises(RuntimeError, match="blend failed: its arguments are not those of its header"):
        library.launch(plan, [*inputs, *outputs], 1)


@pytest.mark.parametrize(
    ("tensor", "error", "message"),
    [
        (torch.ones([1] * 13), ValueError, "input 0 of blend has 13 axes, past the native kernels' limit of 12"),
        (torch.ones(6, dtype=torch.complex64), TypeError, "input 0 of blend has dtype torch.complex64"),
    ],
)
def test_a_tensor_that_the_abi_cannot_describe_is_refused_by_name(library, tensor, error, message):
    (_, *inputs), outputs = sample()
    with pytest.raises(error, match=message):
        library.launch(plan_of("blend", [tensor, *inputs], outputs, Options(), (4, 2)), [tensor, *inputs, *outputs], 1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"name": "my::blend"}, "'my::blend' is not a name in C"),
        ({"name": "union"}, "'union' is reserved in C"),
        ({"options": [Option("names", "str[]")]}, r"names has the type str\[\], which a native kernel cannot take"),
        ({"options": [Option("where", "Device")]}, "where has the type Device"),
        ({"options": [Option("grad_input", "bool")]}, "two fields named grad_input"),
    ],
)
def test_a_signature_that_has_no_header_is_refused_by_name(change, message):
    with pytest.raises(ValueError, match=message):
        _header.header(BLEND._replace(**change))


def test_a_library_says_which_kernels_it_has(library):
    assert [library.has(name) for name in ("blend", "blend_backward", "correlation")] == [True, True, False]
    ours = [path.parent.name for path in _header.committed(OPERATORS.values())]
    assert all(Cpu().library.has(name) for name in ours)


def test_python_mirrors_every_field_and_constant_of_the_abi(tmp_path):
    mirrors = {"call": _library._call_type(1), "tensor": _library._Tensor, "option": _library._Option}
    facts = {"ACCELOPS_MAX_RANK": _library.MAX_RANK, "ACCELOPS_ABI_VERSION": _library.ABI_VERSION}
    facts |= {"ACCELOPS_ABSENT": _library._ABSENT, "ACCELOPS_NEEDS_WORKSPACE": _library._NEEDS_WORKSPACE}
    for index, dtype in enumerate(_library._DTYPES):
        facts[re.sub(r"TORCH\.", "ACCELOPS_", str(dtype).upper())] = index
        facts[f"accelops::TensorArgument{{{{{index}}}}}.element_bytes()"] = dtype.itemsize
    for name, mirror in mirrors.items():
        base = _library.Call if name == "call" else mirror
        facts[f"sizeof(accelops_{name})"] = ctypes.sizeof(base)
        for field, _ in *base._fields_, *mirror._fields_:
            facts[f"offsetof(accelops_{name}, {field})"] = getattr(mirror, field).offset
    prints = "".join(f"std::cout << Index({fact}) << ' ';" for fact in facts)
    source = f'#include <iostream>\n#include "reader.h"\nusing accelops::Index;\nint main() {{ {prints} }}'
    command = ["c++", "-std=c++17", *_build.includes(), "-xc++", "-", "-o", tmp_path / "facts"]
    subprocess.run(command, input=source, text=True, check=True)
    assert dict(zip(facts, map(int, subprocess.check_output(tmp_path / "facts").split()), strict=True)) == facts
