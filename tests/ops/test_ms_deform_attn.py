"""What is particular to deformable attention: its levels, and its layer."""

import pytest
import torch
from samples import leaves, results
from torch.testing import assert_close

import accelops
from accelops.nn import MSDeformAttn

LEVELS = [(3, 4), (2, 2)]


def inputs(device, dtype=torch.float32):
    """With the output's gradient first."""
    tensors = torch.randn(2, 5, 12), torch.randn(2, 16, 3, 4), torch.rand(2, 5, 3, 2, 3, 2), torch.randn(2, 5, 3, 2, 3)
    grad, *operands = (tensor.to(device, dtype) for tensor in tensors)
    return grad, operands


def listed(value, *taps):
    return accelops.ms_deform_attn(value, LEVELS, *taps)


def unread(shapes):
    """As a GPU's tensor is, whose values the host does not know."""
    return lambda value, locations, weights: torch.ops.accelops.ms_deform_attn(
        value, locations.flatten(3, 4), weights.flatten(3), torch.tensor(shapes, device=value.device), [3, 3], []
    )


def test_every_way_to_give_the_shapes_agrees(device, deterministic):
    each = inputs(device)
    expected, tensor = results(listed, *each), torch.tensor(LEVELS)
    for shapes in (
        tensor,
        tensor.to(device),
        tensor.int(),
        tensor.numpy(),
        [torch.Size(pair) for pair in LEVELS],
        [*tensor],
    ):
        assert_close(
            results(lambda v, *taps, shapes=shapes: accelops.ms_deform_attn(v, shapes, *taps), *each), expected
        )
    assert_close(results(unread(LEVELS), *each), expected)
    flat = lambda v, xy, w: accelops.ms_deform_attn(v, LEVELS, xy.flatten(3, 4), w.flatten(3), [3, 3])  # noqa: E731
    assert_close(results(flat, *each), expected)


@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize(
    "shapes",
    [
        [(3, 4), (2, 3)],
        [(3, 4), (1, 1)],
        [(-4, -3), (2, 2)],
        [(0, 9), (4, 4)],
        [(2**62 + 3, 4), (2, 2)],
        [(2**31, 2**33), (4, 4)],
    ],
)
def test_wrong_shapes_that_the_host_cannot_see_make_every_result_nan(backend, device, shapes, ordered, request):
    if ordered:
        request.getfixturevalue("deterministic")
    actual = results(unread(shapes), *inputs(device, torch.float16))
    assert all(tensor.isnan().all() for tensor in actual)


@pytest.mark.parametrize("transform", ["hessian", "vmap", "compile"])
def test_a_tensor_of_shapes_goes_through_the_transforms(transform):
    _, (value, *taps) = inputs("cpu", torch.float64)
    tensor = torch.tensor(LEVELS)

    def run(shapes):
        def energy(locations):
            return accelops.ms_deform_attn(value, shapes, locations, taps[1]).sin().sum()

        if transform == "compile":
            return results(torch.compile(energy, fullgraph=True, backend="aot_eager"), value[0, 0, 0, 0], taps[:1])
        if transform == "vmap":
            return torch.vmap(torch.func.grad(energy))(torch.stack([taps[0], taps[0] / 2]))
        return torch.func.jvp(torch.func.grad(energy), (taps[0],), (taps[0],))

    assert_close(run(tensor), run(LEVELS))
    assert torch.autograd.gradgradcheck(unread(LEVELS), leaves([value, *taps]), fast_mode=True)


def test_float32_locations_beside_half_values_are_not_rounded(device):
    """bfloat16 would move this one by a pixel and a half."""
    ramp = (torch.arange(1000, device=device) % 8).bfloat16().view(1, 1000, 1, 1)
    location = torch.tensor([907.0 / 1000, 0.5], device=device).view(1, 1, 1, 1, 1, 2)
    with torch.autocast(device.type, torch.bfloat16):
        assert accelops.ms_deform_attn(ramp, [(1, 1000)], location, ramp.new_ones(1, 1, 1, 1, 1)).item() == 2.5


def test_a_new_layer_looks_along_a_ray_for_each_head():
    layer = MSDeformAttn(16, n_levels=2, n_heads=8, n_points=3)
    rays = torch.tensor([(1, 0), (1, 1), (0, 1), (-1, 1), (-1, 0), (-1, -1), (0, -1), (1, -1)])
    expected = rays[:, None, None] * torch.tensor([1.0, 2, 3])[:, None].expand(2, 3, 1)
    assert_close(layer.sampling_offsets.bias.view(8, 2, 3, 2), expected)
    names = "sampling_offsets", "attention_weights", "value_proj", "output_proj"
    assert list(layer.state_dict()) == [f"{name}.{part}" for name in names for part in ("weight", "bias")]


@pytest.mark.parametrize("box", [(), (0.5, 2.0)], ids=["points", "boxes"])
def test_the_layer_steps_in_pixels_or_in_parts_of_a_box_and_masks_padding(box):
    """One head, whose one point starts a step to the right: a pixel, or half the box's width."""
    layer, pixels = MSDeformAttn(1, 1, 1, 1), torch.arange(8.0).view(1, 8, 1)
    for projection in layer.value_proj, layer.output_proj:
        torch.nn.init.ones_(projection.weight)
    references = torch.tensor([[1.5 / 4, 0.75, *box], [0.5 / 4, 0.25, *box]]).view(1, 2, 1, -1)
    arguments = torch.zeros(1, 2, 1), references, pixels, torch.tensor([[2, 4]]), torch.tensor([0])
    assert layer(*arguments).flatten().tolist() == [6, 1]
    assert layer(*arguments[:3], [(2, 4)], None, pixels[..., 0] > 5).flatten().tolist() == [0, 1]
    with pytest.raises(ValueError, match=r"level_start_index is \[1\]; pass \[0\]"):
        layer(*arguments[:4], torch.tensor([1]))
