"""Other people's models, with random weights. Each gives the model and a function from it to one tensor."""

import copy

import torch

import accelops

SIZE = 512, 640  # This is the size of a detector's image.
BATCH = 8  # This is a classifier's.


def flow(name):
    import ptlflow

    images = torch.rand(1, 2, 3, 384, 448)
    return ptlflow.get_model(name), lambda model: model({"images": images.to(dtype_of(model))})["flows"]


def classifier(name):
    import timm

    images = torch.randn(BATCH, 3, 224, 224)
    model = timm.create_model(name)
    for key, parameter in model.named_parameters():
        if key.endswith("gamma"):  # ConvNeXt starts with its blocks all but switched off.
            torch.nn.init.ones_(parameter)
    return model, lambda model: model(images.to(dtype_of(model)))


def detector(name):
    import transformers

    backbone = {"backbone_config": transformers.ResNetConfig(out_features=["stage2", "stage3", "stage4"])}
    kind, config = {
        "deformable_detr": ("DeformableDetrModel", lambda: transformers.DeformableDetrConfig(**backbone, dropout=0)),
        "mask2former": ("Mask2FormerModel", transformers.Mask2FormerConfig),
        "rt_detr_v2": ("RTDetrV2Model", lambda: transformers.RTDetrV2Config(freeze_backbone_batch_norms=False)),
        "d_fine": ("DFineModel", lambda: transformers.DFineConfig(freeze_backbone_batch_norms=False)),
    }[name]
    model, images = getattr(transformers, kind)(config()), torch.randn(1, 3, *SIZE)
    for key, parameter in model.named_parameters():
        if "sampling_offsets" in key or "attention_weights" in key:  # They start on whole pixels.
            torch.nn.init.normal_(parameter, std=0.02 if parameter.dim() > 1 else 2)
    # With their initial statistics the features die out, and rounding then decides which queries are chosen.
    if norms := [each for each in model.eval().modules() if isinstance(each, torch.nn.BatchNorm2d)]:
        for norm in norms:
            norm.train().momentum = 1
        model(images)
    field = "transformer_decoder_last_hidden_state" if name == "mask2former" else "last_hidden_state"
    return model, lambda model: model(images.to(dtype_of(model)))[field]


def dtype_of(model):
    return next(model.parameters()).dtype


BUILDERS = {"pwcnet": flow, "liteflownet": flow, "convnext_tiny": classifier, "mobilenetv3_large_100": classifier}
BUILDERS |= dict.fromkeys(["deformable_detr", "mask2former", "rt_detr_v2", "d_fine"], detector)


def pair(name):
    """The model as it is, a copy through `accelerate`, and the function."""
    torch.manual_seed(0)
    model, run = BUILDERS[name](name)
    return model.eval(), accelops.accelerate(copy.deepcopy(model)), run
