"""What is particular to RAFT's lookup: its block, the cells that neighbouring pixels share, and its memory."""

import itertools
import math
import re

import pytest
import torch
from samples import results
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import accelops
from accelops._benchmark.measure import peak_bytes
from accelops._core import backends
from accelops.nn import CorrBlock

OPTIONS = {"num_levels": 3, "radius": 1}
LOOKUPS = 3
NATIVE = pytest.mark.accel("cpu", "cuda*", "rocm*")


def pixels(height, width):
    return torch.stack(torch.meshgrid(torch.arange(width), torch.arange(height), indexing="xy")).float()[None]


def inputs(dtype=torch.float32, batch=2, height=5, width=6, device="cpu"):
    """The output's gradient, and the operands."""
    grad = torch.randn(batch, 27, height, width)
    maps = torch.randn(2, batch, 4, height, width).to(device, dtype)
    coords = pixels(height, width) + torch.randn(batch, 2, height, width)
    return grad.to(device, dtype), [*maps, coords.to(device, torch.promote_types(dtype, torch.float32))]


def by_function(fmap1, fmap2, coords):
    return sum(accelops.flow_lookup(fmap1, fmap2, coords + step / 4, **OPTIONS) for step in range(LOOKUPS))


def by_block(fmap1, fmap2, coords):
    block = CorrBlock(fmap1, fmap2, **OPTIONS)
    return sum(block(coords + step / 4) for step in range(LOOKUPS))


class Model(torch.nn.Module):
    def forward(self, fmap1, fmap2, coords):
        return by_block(fmap1, fmap2, coords)


def test_the_block_equals_the_function_over_several_lookups(device):
    each = inputs(device=device)
    assert_close(results(by_block, *each), results(by_function, *each), rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_the_gradients_of_half_maps_are_summed_in_float32_and_rounded_once(dtype):
    grad, operands = inputs(dtype)
    output, *grads = results(by_block, grad, operands)
    _, *expected = results(by_block, grad.float(), [each.float() for each in operands])
    assert torch.equal(output, by_function(*operands))
    assert_close(
        grads, [each.to(operand.dtype) for each, operand in zip(expected, operands, strict=True)], rtol=0, atol=0
    )


def test_autocast_lowers_the_maps_of_the_block_and_never_its_coords():
    _, (fmap1, fmap2, coords) = inputs()
    with torch.autocast("cpu", torch.bfloat16):
        actual, expected = (each(fmap1, fmap2.bfloat16(), coords) for each in (by_block, by_function))
    assert_close(actual, expected, rtol=0, atol=0)
    assert_close(actual, by_block(fmap1.bfloat16(), fmap2.bfloat16(), coords), rtol=0, atol=0)


MAP, COORDS = torch.ones(1, 4, 8, 8), torch.ones(1, 2, 8, 8)
BAD_INPUTS = [
    {"fmap1": None},
    {"fmap1": MAP[0]},
    {"fmap1": MAP.long()},
    {"fmap1": MAP.to(torch.float8_e5m2)},
    {"fmap2": MAP.double()},
    {"fmap2": MAP.to("meta")},
    {"fmap2": MAP[:, :3]},
    {"coords": [0, 0]},
    {"coords": COORDS[0]},
    {"coords": COORDS[..., :7]},
    {"coords": COORDS.double()},
    {"coords": COORDS.to("meta")},
    {"num_levels": 5},
    {"radius": -1},
]


@pytest.mark.parametrize("bad", BAD_INPUTS, ids=lambda bad: next(iter(bad)))
def test_the_block_refuses_bad_input_as_the_function_does(bad):
    arguments = {"fmap1": MAP, "fmap2": MAP, "coords": COORDS} | bad
    with pytest.raises((TypeError, ValueError), match=next(iter(bad))) as expected:
        accelops.flow_lookup(**arguments)
    coords = arguments.pop("coords")
    with pytest.raises(expected.type, match=re.escape(str(expected.value))):
        CorrBlock(**arguments)(coords)


def test_one_compiled_graph_serves_the_block_at_every_size():
    def once(fmap1, fmap2, coords):
        return CorrBlock(fmap1, fmap2, **OPTIONS)(coords)

    compiled = torch.compile(once, fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, sizes in ("default", (3, 9, 11)), ("fail_on_recompile", (5, 10, 13)):
        each = inputs(torch.float32, *sizes)
        with torch.compiler.set_stance(stance):
            assert_close(results(compiled, *each), results(once, *each))


def test_an_exported_block_takes_other_sizes():
    sizes = dict.fromkeys([0, 2, 3], torch.export.Dim.AUTO)
    _, operands = inputs(batch=3, height=9, width=11)
    exported = torch.export.export(Model(), tuple(each.clone() for each in operands), dynamic_shapes=[sizes] * 3)
    _, operands = inputs(batch=2, height=12, width=10)
    assert_close(exported.module()(*operands), by_block(*operands))


def test_the_block_works_under_torch_func():
    grad, operands = inputs(torch.float64)
    tangents = tuple(map(torch.randn_like, operands))
    for transformed in (
        lambda function: torch.func.grad(lambda *x: (function(*x) * grad).sum(), (0, 1, 2))(*operands),
        lambda function: torch.func.jvp(function, tuple(operands), tangents),
        lambda function: torch.func.vmap(function, (None, None, 0))(*operands[:2], torch.stack([operands[2]] * 2)),
        lambda function: torch.func.vmap(function)(*(each[:, None] for each in operands)),
    ):
        assert_close(transformed(by_block), transformed(by_function))


def test_checkpointed_lookups_give_the_same_gradients():
    def each_checkpointed(fmap1, fmap2, coords):
        block = CorrBlock(fmap1, fmap2, **OPTIONS)
        return sum(checkpoint(block, coords + step / 4, use_reentrant=False) for step in range(LOOKUPS))

    each = inputs()
    expected = results(by_block, *each)
    assert_close(results(each_checkpointed, *each), expected)
    assert_close(results(lambda *x: checkpoint(by_block, *x, use_reentrant=False), *each), expected)


def test_the_block_works_in_inference_mode_and_on_meta_tensors():
    grad, operands = inputs()
    with torch.inference_mode():
        inferred = by_block(*operands)
    assert torch.equal(inferred, by_block(*operands))
    on_meta = results(by_block, grad.to("meta"), [each.to("meta") for each in operands])
    assert [(each.shape, each.is_meta) for each in on_meta] == [(each.shape, True) for each in (grad, *operands)]


@NATIVE
@pytest.mark.parametrize("repeatable", [False, True])
@pytest.mark.parametrize("spoiled", range(3), ids=["grad", "fmap1", "fmap2"])
def test_a_nan_reaches_no_pixel_that_only_shares_a_tile_with_its_readers(device, spoiled, repeatable, request):
    """The pixel at (5, 5) has the cells 4 to 7 in its window, and the pixels 3 to 6 have that cell in theirs."""
    if repeatable:
        request.getfixturevalue("deterministic")
    tensors = [torch.ones(1, channels, 12, 12, device=device) for channels in (9, 4, 4)]
    tensors[spoiled][0, :, 5, 5] = math.nan
    grad, *maps = tensors
    coords = pixels(12, 12).to(device) + 0.5
    found = results(lambda *x: accelops.flow_lookup(*x, num_levels=1, radius=1), grad, [*maps, coords])
    none, own, cells, readers = range(0), range(5, 6), range(4, 8), range(3, 7)
    squares = [(none, own, cells, own), (own, none, cells, own), (readers, readers, none, readers)][spoiled]
    for result, square in zip(found, squares, strict=True):
        assert result[0].isnan().any(0).nonzero().tolist() == [[y, x] for y in square for x in square]


def run_part(device, operands, needs=(True,) * 4):
    leaves = [each.to(device).detach().requires_grad_(need) for each, need in zip(operands, needs, strict=True)]
    output = torch.ops.accelops.pyramid_lookup(*leaves, 2, 1, 0.5)
    output.backward(torch.arange(18, dtype=output.dtype, device=device).view(18, 1, 1).expand_as(output))
    return [output.detach().cpu(), *(None if leaf.grad is None else leaf.grad.cpu() for leaf in leaves)]


@NATIVE
def test_the_part_takes_any_strides_and_gives_any_subset_of_its_gradients(device):
    shapes = (2, 5, 6, 4), (2, 6, 7, 4), (2, 9, 4), (2, 2, 5, 6)
    dense = [torch.randint(0, 12, shape) / 2 for shape in shapes]
    with backends.using(backends.KNOWN["reference"]):
        output, *grads = run_part("cpu", dense)
    strided = [each.mT.contiguous().mT for each in dense]
    for needs in filter(any, itertools.product([False, True], repeat=4)):
        expected = [output, *(grad if need else None for grad, need in zip(grads, needs, strict=True))]
        assert_close(run_part(device, strided, needs), expected, rtol=0, atol=0)


@NATIVE
def test_the_part_refuses_half_types_and_a_level_without_pixels(device):
    queries, coords = torch.ones(1, 1, 1, 4, device=device), torch.ones(1, 2, 1, 1, device=device)
    with pytest.raises(RuntimeError, match="convert half types to float32"):
        torch.ops.accelops.pyramid_lookup(queries.half(), queries.half(), None, coords, 1, 1, 1.0)
    with pytest.raises(ValueError, match="has no pixel left"):
        torch.ops.accelops.pyramid_lookup(queries, queries, queries[0, :, :0], coords, 2, 1, 1.0)


@pytest.mark.accel("cpu", "cuda", "rocm")
def test_a_training_step_at_1080p_takes_a_few_times_its_operands_and_no_volume(device):
    """The volume would take 4.2 GB."""
    fmap = torch.randn(1, 16, 135, 240, device=device)
    coords, grad = pixels(135, 240).to(device), torch.ones(1, 324, 135, 240, device=device)
    peak = peak_bytes(lambda: results(lambda *maps: CorrBlock(*maps)(coords), grad, [fmap, fmap]), device)
    assert peak < grad.nbytes + 10 * fmap.nbytes
