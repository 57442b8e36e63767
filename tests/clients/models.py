"""Other people's models, with random weights. Each gives the model and a function from it to one tensor."""

import copy

import torch

import accelops


def flow(name):
    import ptlflow

    images = torch.rand(1, 2, 3, 384, 448)
    return ptlflow.get_model(name), lambda model: model({"images": images.to(dtype_of(model))})["flows"]


def classifier(name):
    import timm

    images = torch.randn(8, 3, 224, 224)
    model = timm.create_model(name)
    for key, parameter in model.named_parameters():
        if key.endswith("gamma"):  # ConvNeXt starts with its blocks all but switched off
            torch.nn.init.ones_(parameter)
    return model, lambda model: model(images.to(dtype_of(model)))


def dtype_of(model):
    return next(model.parameters()).dtype


BUILDERS = {"pwcnet": flow, "liteflownet": flow, "convnext_tiny": classifier, "mobilenetv3_large_100": classifier}


def pair(name):
    """The model as it is, a copy through `accelerate`, and the function."""
    torch.manual_seed(0)
    model, run = BUILDERS[name](name)
    return model.eval(), accelops.accelerate(copy.deepcopy(model)), run
