"""`accelops.accelerate`, on layers that keep their code and get our operators inside it, and on RAFT's lookup."""

import copy
import io
import logging
import pickle
import subprocess
import sys
from functools import wraps
from importlib import import_module
from types import ModuleType

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import accelops
from accelops._core.audit import audit as audited
from accelops.ops import _deform_conv2d, _ms_deform_attn
from accelops.ops._ms_deform_attn.bench import _grid_sample

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
GAIN = 1


def runs(operator, model, *inputs):
    with audited() as audit:
        model(*inputs)
    return operator in " ".join(audit.kernels)


def assert_same_training(model, original, *inputs):
    found = []
    for each in model, original:
        output = each(*inputs)
        found.append([output, *torch.autograd.grad(output.sin().sum(), [*each.parameters()])])
    assert_close(*found, rtol=1e-3, atol=1e-3)


def volumes(fmap1: torch.Tensor, fmap2: torch.Tensor, num_levels: int) -> list[torch.Tensor]:
    volume = torch.einsum("nchw,ncyx->nhwyx", fmap1, fmap2).flatten(0, 2)[:, None] / fmap1.shape[1] ** 0.5
    return [F.avg_pool2d(volume, 1 << level) for level in range(num_levels)]


def windows(pyramid: list[torch.Tensor], coords: torch.Tensor, radius: int) -> torch.Tensor:
    steps = torch.arange(-radius, radius + 1.0)
    shifts = torch.cartesian_prod(steps, steps)
    found = []
    for level, volume in enumerate(pyramid):
        points = coords.permute(0, 2, 3, 1).reshape(-1, 1, 1, 2) / 2**level + shifts
        grid = (2 * points + 1) / torch.tensor([volume.shape[3], volume.shape[2]]) - 1
        found.append(F.grid_sample(volume, grid, align_corners=False).flatten(1))
    return torch.cat(found, 1).view(coords.shape[0], coords.shape[2], coords.shape[3], -1).permute(0, 3, 1, 2)


class PlainCorrBlock:
    def __init__(self, fmap1, fmap2, num_levels=2, radius=1):
        self.corr_pyramid, self.radius = volumes(fmap1, fmap2, num_levels), radius

    def __call__(self, coords, gain=1):
        return gain * windows(self.corr_pyramid, coords, self.radius)


class ScaledCorrBlock(PlainCorrBlock):
    def __call__(self, coords):
        return 1.001 * super().__call__(coords)


class FrozenCorrBlock(PlainCorrBlock):
    def __init__(self, fmap1, fmap2, num_levels=2, radius=1):
        super().__init__(fmap1, fmap2.detach(), num_levels, radius)


class BrokenCorrBlock(PlainCorrBlock):
    def __call__(self, coords):
        raise NameError("alt_cuda_corr")


class CastingCorrBlock(PlainCorrBlock):
    def __call__(self, coords):
        return super().__call__(coords.detach()).float()


Chosen = PlainCorrBlock


def get_block(*maps):
    return Chosen(*maps)


class Flow(nn.Module):
    """As RAFT, it builds a block at each call."""

    def __init__(self):
        super().__init__()
        self.features = nn.Conv2d(2, 8, 1)
        self.coords = nn.Parameter(4 * torch.rand(1, 2, 4, 6))

    def forward(self, images, use=lambda block, coords: block(coords)):
        return GAIN * use(get_block(*self.features(images).chunk(2)), self.coords)


@pytest.fixture
def images():
    return torch.randn(2, 2, 4, 6)


def test_a_model_that_builds_rafts_block_gets_ours_and_no_other_model_does(images, caplog):
    original, names, state = Flow(), dict(globals()), torch.get_rng_state()
    model = copy.deepcopy(original)
    with caplog.at_level(logging.INFO, "accelops"), torch.inference_mode(), torch.autocast("cpu"):
        accelops.accelerate(accelops.accelerate(model))
    assert caplog.messages[0] == "swapped Chosen in the model (Flow) for accelops'"
    assert {each.levelname for each in caplog.records} == {"INFO"}
    assert names == globals()
    assert torch.equal(state, torch.get_rng_state())
    assert model.state_dict().keys() == original.state_dict().keys()
    assert not runs("lookup", original, images)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    for twin in model, copy.deepcopy(model), pickle.loads(pickle.dumps(model)), compiled:
        assert runs("lookup", twin, images)
        assert_same_training(twin, original, images)
    assert not runs("lookup", torch.jit.trace(model, images), images)


@pytest.mark.parametrize("block", [ScaledCorrBlock, FrozenCorrBlock, BrokenCorrBlock])
def test_a_block_with_other_values_or_gradients_is_left_alone(block, monkeypatch, caplog):
    monkeypatch.setitem(globals(), "Chosen", block)
    with caplog.at_level(logging.INFO, "accelops"):
        assert type(accelops.accelerate(Flow())) is Flow
    assert "its Chosen gave other values or gradients" in caplog.messages[0]


def test_the_model_sees_what_is_assigned_to_its_modules_names_later(images, monkeypatch):
    original = Flow()
    model = accelops.accelerate(copy.deepcopy(original))
    for name, value, is_ours in ("GAIN", 3, True), ("Chosen", ScaledCorrBlock, False), ("Chosen", PlainCorrBlock, True):
        monkeypatch.setitem(globals(), name, value)
        assert_close(model(images), original(images))
        assert runs("lookup", model, images) == is_ours


def test_a_block_keeps_its_dtype_and_its_lack_of_a_gradient(images, monkeypatch):
    monkeypatch.setitem(globals(), "Chosen", CastingCorrBlock)
    model = accelops.accelerate(Flow().double())
    assert runs("lookup", model, images.double())
    output = model(images.double())
    output.sum().backward()
    assert (output.dtype, model.coords.grad) == (torch.float32, None)


@pytest.mark.parametrize(
    "use",
    [
        lambda block, coords: block.corr_pyramid[1],
        lambda block, coords: block(coords, gain=2),
        lambda block, coords: setattr(block, "radius", 2) or block(coords),
        lambda block, coords: pickle.loads(pickle.dumps(block))(coords),
        lambda block, coords: block.radius * pickle.loads(pickle.dumps(block))(coords),
    ],
)
def test_whatever_else_is_done_with_a_block_works_as_before(use, images):
    original = Flow()
    assert_close(accelops.accelerate(copy.deepcopy(original))(images, use), original(images, use))


class Counting(Flow):
    def forward(self, images):
        global GAIN
        GAIN += 0
        return Chosen(*images.chunk(2))(self.coords)


class Rebuilt(Flow):
    def __reduce__(self):
        return Rebuilt, ()


@pytest.mark.parametrize("kind", [Counting, Rebuilt])
def test_code_that_assigns_to_a_global_name_or_pickles_itself_is_left_alone(kind):
    assert type(accelops.accelerate(kind())) is kind


class CorrBlock(nn.Module):
    """With the interface of torchvision's."""

    def __init__(self):
        super().__init__()
        self.num_levels, self.radius, self.corr_pyramid = 2, 1, [torch.tensor(0)]

    def build_pyramid(self, fmap1, fmap2):
        self.corr_pyramid = volumes(fmap1, fmap2, self.num_levels)

    def index_pyramid(self, centroids_coords):
        return windows(self.corr_pyramid, centroids_coords, self.radius)


class Sharpened(CorrBlock):
    def index_pyramid(self, centroids_coords):
        return (1 + self.training) * super().index_pyramid(centroids_coords)


class ModularFlow(Flow):
    def __init__(self, block=CorrBlock):
        super().__init__()
        self.block = block()

    def forward(self, images):
        fmap1, fmap2 = self.features(images).chunk(2)
        self.block.build_pyramid(fmap1, fmap2)
        return self.block.index_pyramid(centroids_coords=self.coords)


def test_torchvisions_block_is_swapped_and_still_gives_its_volumes_and_a_script(images):
    original = ModularFlow()
    model = accelops.accelerate(copy.deepcopy(original))
    for twin in copy.deepcopy(model), torch.compile(model, fullgraph=True, backend="eager"), model:
        assert runs("lookup", twin, images)
        assert_same_training(twin, original, images)
    assert runs("lookup", pickle.loads(pickle.dumps(model)), images)
    for captured in torch.jit.script(model), torch.jit.trace(model, images):
        torch.jit.save(captured, io.BytesIO())
        assert not runs("lookup", captured, images)
        assert_close(captured(images), original(images))
    assert_close(model(-images), original(-images))
    assert_close(model.block.corr_pyramid, original.block.corr_pyramid)
    assert not runs("lookup", accelops.accelerate(ModularFlow(Sharpened).eval()), images)


def convolution(open_border):
    def deform_conv2d(input, offset, weight, bias=None, stride=(1, 1), padding=(0, 0), dilation=(1, 1), mask=None):
        options = _deform_conv2d.Options(stride, padding, dilation, open_border=open_border)
        return _deform_conv2d.op.function(input, offset, weight, bias, mask, options, input.dtype)

    return deform_conv2d


vision = ModuleType("vision")
vision.ops = ModuleType("vision.ops")
vision.ops.deform_conv2d, vision.version = convolution(open_border=False), 2


class Alignment(nn.Module):
    """As BasicSR's layers, it reaches torchvision's function through two modules."""

    def __init__(self):
        super().__init__()
        self.offset, self.weight = nn.Conv2d(2, 18, 1), nn.Parameter(torch.randn(3, 2, 3, 3))

    def forward(self, x):
        return vision.ops.deform_conv2d(x, self.offset(x), self.weight, padding=(1, 1)).mul(vision.version)


def test_torchvisions_convolution_is_replaced_and_keeps_its_format_and_its_precision(images, monkeypatch):
    original = Alignment()
    model = accelops.accelerate(copy.deepcopy(original))
    assert not runs("deform", original, images)
    for twin in model, torch.compile(model, fullgraph=True, backend="eager"):
        assert runs("deform", twin, images)
        assert_same_training(twin, original, images)
    assert model(images.contiguous(memory_format=torch.channels_last)).is_contiguous()
    nn.init.zeros_(model.offset.weight)
    nn.init.constant_(model.offset.bias, 0.5)
    with torch.autocast("cpu"):
        narrow = model(images)
    assert_close(narrow, model(images))
    monkeypatch.setattr(vision.ops, "deform_conv2d", convolution(open_border=True))
    assert type(accelops.accelerate(Alignment())) is Alignment
    assert not runs("deform", model, images)


def test_install_gives_basicsrs_file_our_convolution_and_leaves_torchvision_alone(repository):
    repository({"vendor/archs/arch_util.py": f"from {__name__} import vision as torchvision\nDCNv2Pack = None"})
    accelops.compat.install()
    ours, theirs = import_module("vendor.archs.arch_util").torchvision.ops.deform_conv2d, vision.ops.deform_conv2d
    tensors = torch.randn(1, 2, 4, 4), torch.randn(1, 18, 2, 2), torch.randn(3, 2, 3, 3)
    assert [runs("deform", each, *tensors) for each in (ours, theirs)] == [True, False]
    assert_close(ours(*tensors), theirs(*tensors))


def multi_scale_deformable_attn_pytorch(value, value_spatial_shapes, sampling_locations, attention_weights):
    shapes = value_spatial_shapes.flatten().tolist()
    options = _ms_deform_attn.Options([sampling_locations.shape[4]] * len(value_spatial_shapes), shapes)
    return _grid_sample(value, sampling_locations.flatten(3, 4), attention_weights.flatten(3), None, options)


class MultiScaleDeformableAttnFunction:
    @staticmethod
    def apply(value, shapes, starts, locations, weights, step):
        return multi_scale_deformable_attn_pytorch(value, shapes, locations, weights)


def negated(method):
    return wraps(method)(lambda *args: -method(*args))


class MultiScaleDeformableAttention(nn.Module):
    """As mmcv's, it has a decorator, a path for each kind of device, and the name of another layer that we know."""

    def __init__(self):
        super().__init__()
        self.locations = nn.Parameter(torch.rand(1, 3, 2, 1, 4, 2))

    @negated
    def forward(self, value, on_a_device):
        shapes, taps = torch.tensor([(2, 3)]), (self.locations, self.locations[..., 0])
        if on_a_device:
            return MultiScaleDeformableAttnFunction.apply(value, shapes, torch.tensor([0]), *taps, 64)
        return multi_scale_deformable_attn_pytorch(value, shapes, *taps)


@pytest.mark.parametrize("on_a_device", [False, True])
def test_both_paths_of_mmcvs_attention_are_replaced_behind_its_decorator(on_a_device):
    original, inputs = MultiScaleDeformableAttention(), (torch.randn(1, 6, 2, 4), on_a_device)
    model = accelops.accelerate(copy.deepcopy(original))
    assert [runs("ms_deform_attn", each, *inputs) for each in (model, original)] == [True, False]
    assert_same_training(model, original, *inputs)


def test_a_program_that_sets_up_no_logging_is_told_that_nothing_was_swapped():
    code = "import accelops, torch, warnings; warnings.simplefilter('error'); accelops.accelerate(torch.nn.ReLU())"
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "accelops.accelerate swapped 0 layers of ReLU" in process.stderr
