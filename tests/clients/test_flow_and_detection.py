"""Models of flow, video and detection that we did not write, against their own reference paths."""

import copy
import io
import pickle
from functools import partial
from importlib import import_module
from pathlib import Path

import pytest
import torch
import torchvision
import videos
from comparing import assert_trains_alike
from samples import python

import accelops
from accelops.compat import _raft


def deformable_layer():
    layer = torchvision.ops.DeformConv2d(8, 6, 3, 2, 1, groups=2)
    layer.offset = torch.nn.Parameter(torch.randn(2, 36, 5, 6))
    x, mask = torch.randn(2, 8, 9, 11), torch.rand(2, 18, 5, 6)
    return layer, lambda layer: layer(x, layer.offset, mask)


MODELS = {
    "torchvision's RAFT": (videos.torchvision_raft, "pyramid_lookup"),
    "ptlflow's RAFT": (partial(videos.ptlflow_model, "raft"), "pyramid_lookup"),
    "GMA": (partial(videos.ptlflow_model, "gma"), "pyramid_lookup"),
    "DeformConv2d": (deformable_layer, "deform_conv2d"),
    "EDVR": (videos.edvr, "deform_conv2d"),
}


@pytest.mark.parametrize("name", MODELS)
def test_an_accelerated_model_trains_as_before_also_after_pickling(name):
    torch.manual_seed(0)
    build, operator = MODELS[name]
    reference, run = build()
    model = accelops.accelerate(copy.deepcopy(reference.eval()))
    assert_trains_alike(run, reference, pickle.loads(pickle.dumps(model)), operator)


@pytest.mark.parametrize("name", ["torchvision's RAFT", "DeformConv2d"])
def test_torchvisions_models_can_still_be_scripted(name):
    reference, run = MODELS[name][0]()
    scripted = torch.jit.script(accelops.accelerate(copy.deepcopy(reference.eval())))
    torch.jit.save(scripted, io.BytesIO())
    torch.testing.assert_close(run(scripted), run(reference))


@pytest.mark.parametrize("name", ["dpflow", "llaflow", "memfof", "separableflow"])
def test_a_copy_of_rafts_block_with_other_arithmetic_or_arguments_is_left_alone(name):
    block = import_module(f"ptlflow.models.{name}.corr").CorrBlock
    assert _raft.for_block_class(block) is block


@pytest.mark.parametrize(
    ("options", "names"),
    [("", "alternate_corr edvr deformable_detr dino faster_rcnn"), ("--cuda-as cpu", "basicvsr_plus_plus")],
)
def test_models_that_need_a_stand_in_or_a_gpu_run_unedited(options, names):
    script = Path(__file__).with_name("unedited.py")
    process = python("-m", "accelops", "run", *options.split(), script, *names.split(), HF_HUB_OFFLINE="1")
    assert process.returncode == 0, process.stderr[-3000:]
