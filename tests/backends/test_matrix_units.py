"""The vendors' `matrix_units.h` against the emulator's model of the instructions, and correlation on top of them."""

import ctypes
import itertools
import math

import pytest
import torch
from samples import ROOT, results

import accelops
from accelops._core.audit import audit as audited
from accelops_backends.builder import _build
from accelops_backends.emulated import _target

pytestmark = pytest.mark.accel("cuda*", "rocm*")
HALF_TYPES = torch.float16, torch.bfloat16

PRODUCT = """
inline int planted;
#include "planted.h"
using namespace accelops;

template <class T>
__global__ void product(const uint2* a, const uint2* b, float* result) {
  const unsigned thread = threadIdx.x, warp = thread / matrix::kLanes;
  matrix::Sums sums{};
  for (unsigned half = 0; half < 2; ++half) {
    matrix::Operand left, right;
    for (int strip = 0; strip < matrix::kStrips; ++strip) {
      const unsigned place = (16 * warp + matrix::row(thread) + 8 * strip) * 8 + 4 * half + matrix::quarter(thread);
      left[strip] = a[place];
      right[strip] = b[place];
    }
    matrix::multiply<T>(sums, left, right);
  }
  for (int i = 0; i < 4 * matrix::kStrips; ++i) {
    const unsigned row = 16 * warp + matrix::sum_row(thread) + matrix::rows_to_sum(i);
    result[16 * row + matrix::sum_column(thread) + matrix::columns_to_sum(i)] = sums[i];
  }
}

ACCELOPS_EXPORT int multiply(int fault, int bfloat16, const uint2* a, const uint2* b, float* result) {
  planted = fault;
  void* arguments[] = {&a, &b, &result};
  const auto kernel = bfloat16 ? product<BFloat16> : product<Float16>;
  return cudaLaunchKernel(kernel, dim3(1), dim3(2 * matrix::kLanes), arguments, 0, nullptr);
}
"""

# Wrong beliefs about which lane holds what. Each changes the real header, and acts only while PLANTED names it.
MISTAKES = {
    "cuda-emulated": [
        ("{a[0].x, a[1].x, a[0].y, a[1].y}", "{a[0].x, PLANTED ? a[0].y : a[1].x, PLANTED ? a[1].x : a[0].y, a[1].y}"),
        ("return thread % kLanes / 4;", "return thread % kLanes / 4 ^ PLANTED;"),
        ("return i / 2 % 2 * 8;", "return PLANTED ? 8 - i / 2 % 2 * 8 : i / 2 % 2 * 8;"),
    ],
    "rocm-emulated": [
        ("a[0], b[0],", "PLANTED ? b[0] : a[0], PLANTED ? a[0] : b[0],"),
        ("return thread % 16;", "return thread % 16 ^ PLANTED;"),
        ("return i;", "return PLANTED ? 3 - i : i;"),
    ],
}


@pytest.mark.accel("*-emulated")
def test_a_warp_multiplies_two_matrices_but_not_with_a_wrong_layout(backend, tmp_path):
    header, mistakes = (ROOT / backend.headers / "matrix_units.h").read_text(), MISTAKES[backend.name]
    for number, (old, new) in enumerate(mistakes, 1):
        assert header.count(old) == 1, f"matrix_units.h no longer has one {old!r}"
        header = header.replace(old, new.replace("PLANTED", f"(planted == {number})"))
    (tmp_path / "planted.h").write_text(header.replace("DEVICE constexpr", "DEVICE"))
    (source := tmp_path / "product.cpp").write_text(PRODUCT)
    target = _target.target("product", backend.warp, backend.headers)
    parts = [source, *(path for path in target.compilers if path.suffix == ".cpp")]
    (path,) = _build.build([target._replace(compilers=dict.fromkeys(parts, (*target.linker, "-O0")))], tmp_path)
    library = ctypes.CDLL(str(path))

    for dtype in HALF_TYPES:
        a, b = torch.randint(-8, 9, (2, 2, 16, 32), generator=torch.Generator().manual_seed(0)).to(dtype)
        a[0, 3] *= 2**-24  # These are subnormal in float16.
        a[1, 5, 7], b[1, 2, 20] = -math.inf, math.nan
        expected = (a.float()[:, :, None] * b.float()[:, None]).sum(-1)
        for fault in range(1 + len(mistakes)):
            result = torch.zeros(2, 16, 16)
            pointers = [ctypes.c_void_p(each.data_ptr()) for each in (a, b, result)]
            assert library.multiply(fault, dtype == torch.bfloat16, *pointers) == 0
            assert torch.allclose(result, expected, rtol=0, atol=0, equal_nan=True) == (not fault), (dtype, fault)


def correlate(step):
    return lambda *inputs: accelops.correlation(*inputs, max_displacement=2, dilation_patch=step)


@pytest.mark.accel("*-emulated")
@pytest.mark.parametrize("dtype", [*HALF_TYPES, torch.float32])
def test_half_types_take_the_matrix_units_unless_that_choice_is_flipped(backend, dtype):
    ones = torch.ones(1, 2, 3, 4, dtype=dtype)
    for flipped in [], ["matrix_units"]:
        with backend.choosing(*flipped), audited() as audit:
            results(correlate(1), ones.new_ones(1, 5, 5, 3, 4), [ones, ones])
        kind = "matrices" if dtype in HALF_TYPES and not flipped else "tiles"
        assert set(audit.kernels) == {f"{backend.name}:correlation{each}_{kind}" for each in ("", "_backward")}


@pytest.mark.parametrize("step", [1, 2])
@pytest.mark.parametrize("dtype", [*HALF_TYPES, torch.float32])
def test_an_infinite_feature_reaches_only_the_gradients_within_its_patch(backend, dtype, step):
    """The kernels also multiply it by zeros, for the pixels around those."""
    inputs = torch.ones(2, 1, 3, 13, 24, dtype=dtype)
    inputs[:, 0, 1, 6, 11] = math.inf
    grad_output = inputs.new_ones(1, 5, 5, 13, 24)
    _, expected, _ = results(correlate(step), grad_output.double(), list(inputs.double().nan_to_num(posinf=1.0)))
    expected[0, 1, 6 - 2 * step : 7 + 2 * step : step, 11 - 2 * step : 12 + 2 * step : step] = math.inf
    with backend.choosing():
        _, *grads = results(correlate(step), grad_output.to(backend.device), list(inputs.to(backend.device)))
    for grad in grads:
        assert torch.equal(grad.cpu().double(), expected.cpu())


@pytest.mark.parametrize("step", [1, 2])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_every_mixture_of_layouts_gives_the_same_bits(backend, dtype, step):
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(2, 2, 8, 5, 12, generator=generator).to(backend.device, dtype)
    grad_output = torch.randn(2, 5, 5, 5, 12, generator=generator).to(backend.device, dtype)
    with backend.choosing():
        expected = results(correlate(step), grad_output, list(inputs))
        for layouts in itertools.product([torch.contiguous_format, torch.channels_last], repeat=2):
            given = [each.clone(memory_format=layout) for each, layout in zip(inputs, layouts, strict=True)]
            assert all(map(torch.equal, results(correlate(step), grad_output, given), expected)), layouts
