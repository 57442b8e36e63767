"""What the cases of `verify` cannot ask of the GPU kernels that sample bilinearly."""

import math

import pytest
import torch
from samples import OPERATORS, drawn, named, results, results_on
from torch.testing import assert_close

import accelops
from accelops._core import backends
from accelops._core.audit import audit

pytestmark = pytest.mark.accel("cuda*", "rocm*")


def on_both(backend, operator, case, tensors):
    """The backend's results, and the definition's."""
    actual = results_on(backend, operator, [tensor.to(backend.device) for tensor in tensors], case.options)
    return [tensor.cpu() for tensor in actual], results_on(backends.find("reference"), operator, tensors, case.options)


@pytest.mark.parametrize("wide", [2, 3], ids=["offset", "mask"])
@pytest.mark.parametrize(
    ("name", "case"), [("dcnv3", "float32-offsets-exact"), ("ms_deform_attn", "float32-locations-exact")]
)
def test_either_the_offsets_or_the_masks_alone_may_be_float32(backend, name, case, wide):
    """A layer with half weights predicts only its offsets in float32."""
    operator = OPERATORS[name]
    case = named(operator, case).replace(mixed=False)
    tensors = list(drawn(operator, case, torch.float16, seed=0))
    tensors[wide] = tensors[wide].float()
    assert_close(*on_both(backend, operator, case, tensors), rtol=0, atol=0)


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_gradient_that_is_not_finite_leaves_a_tile_only_where_its_taps_are(backend, poison):
    operator = OPERATORS["dcnv3"]
    case = named(operator, "strided-tiles")
    tensors = drawn(operator, case, torch.float32, seed=0)
    tensors[0][0, 0, 0, 1] = tensors[0][0, 5, 7, 20] = poison
    with audit() as ran:
        (_, actual, *_), (_, expected, *_) = on_both(backend, operator, case, tensors)
    assert any("backward_tiles" in kernel for kernel in ran.kernels)
    assert torch.equal(actual.isfinite(), expected.isfinite())


@pytest.mark.parametrize(("batch", "kernel"), [(2**16 - 2, "dcnv3_vectors"), (2**16 + 1, "dcnv3_scalars")])
def test_indices_have_32_bits_only_where_they_fit(backend, batch, kernel):
    """Each sample has 2**15 elements, and only the last one's last pixel is touched."""
    input = torch.empty(batch, 64, 64, 8, dtype=torch.float16, device=backend.device)
    input[-1, -1, -1] = torch.arange(8)
    offset, mask = input.new_full((batch, 1, 1, 2), -2), input.new_ones(batch, 1, 1, 1)
    offset[-1] = 63
    with audit() as ran:
        output = accelops.dcnv3(input, offset, mask, kernel_size=1, stride=64, padding=0)
    assert ran.kernels[0].endswith(kernel)
    assert output[-1].flatten().tolist() == list(range(8))


def test_wrong_shapes_on_the_device_spoil_every_result_of_the_tuned_kernels(backend):
    sizes = (2, 70, 24), (2, 16, 3, 8), (2, 70, 3, 6, 2), (2, 70, 3, 6)
    grad, *operands = (torch.rand(size, device=backend.device) for size in sizes)
    shapes = torch.tensor([(3, 4), (2**32 + 2, 2)], device=backend.device)
    with audit() as ran:
        actual = results(lambda *each: torch.ops.accelops.ms_deform_attn(*each, shapes, [3, 3], []), grad, operands)
    assert ran.kernels[0].endswith("ms_deform_attn_vectors")
    assert all(tensor.isnan().all() for tensor in actual)
