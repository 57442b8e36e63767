"""Other people's models of flow and video, with random weights. Each comes with a function from it to a tensor."""

import sys
from importlib import import_module

import torch

# BasicSR 1.4.2 imports a module that torchvision has renamed.
sys.modules["torchvision.transforms.functional_tensor"] = import_module("torchvision.transforms.functional")


def torchvision_raft(size=(128, 160), updates=3):
    from torchvision.models.optical_flow import raft_large

    images = 2 * torch.rand(2, 1, 3, *size) - 1
    return raft_large(), lambda model: model(*images, num_flow_updates=updates)[-1]


def ptlflow_model(name, size=(128, 160), updates=3):
    import ptlflow

    model, images = ptlflow.get_model(name), torch.rand(1, 2, 3, *size)
    model.iters = updates
    return model, lambda model: model({"images": images})["flows"]


def edvr(size=(16, 24), batch=1, dtype=torch.float64):
    """EDVR-M, as BasicSR trains it on REDS."""
    from basicsr.archs.edvr_arch import EDVR

    frames = torch.rand(batch, 5, 3, *size, dtype=dtype)
    return displaced(EDVR()).to(dtype), lambda model: model(frames)


def basicvsr_plus_plus():
    """It aligns frames only if it sees a GPU."""
    from basicsr.archs.basicvsrpp_arch import BasicVSRPlusPlus

    model, frames = BasicVSRPlusPlus(mid_channels=16, num_blocks=1).cuda(), torch.rand(1, 3, 3, 64, 64).cuda()
    assert model.is_with_alignment
    return displaced(model).double(), lambda model: model(frames.double())


@torch.no_grad()
def displaced(model):
    """The layers that predict offsets start at zero. These give offsets of about a pixel."""
    for key, parameter in model.named_parameters():
        if any(word in key for word in ("conv_offset", "sampling_offsets", "attention_weights")):
            parameter.normal_(std=parameter[0].numel() ** -0.5)
    return model
