"""Models that need a stand-in or a GPU to start: accelops run [--cuda-as cpu] tests/clients/unedited.py NAME..."""

import copy
import sys
from functools import partial
from importlib import import_module
from importlib.resources import files
from unittest.mock import patch

import torch
import torchvision
import videos
from comparing import assert_alike, assert_trains_alike, results

import accelops


def alternate_corr():
    """ptlflow's RAFT is one of the older copies, which call the extension outside an `autograd.Function`."""
    reference, run = videos.ptlflow_model("raft")
    model = copy.deepcopy(reference.eval())
    model.alternate_corr = True
    assert_trains_alike(run, reference, model, "pyramid_lookup")


def basicvsr_plus_plus():
    basicsr(*videos.basicvsr_plus_plus(), file="basicvsrpp_arch")


def edvr():
    basicsr(*videos.edvr(), file="arch_util")


def basicsr(model, run, file):
    actual = results(run, model)
    with patch(f"basicsr.archs.{file}.torchvision", torchvision):
        expected = results(run, model)
    assert "cpu:deform_conv2d_backward" in actual[2]
    assert not expected[2]
    assert_alike(actual, expected)


def detector(config, **changes):
    """A model of mmdet from its own configuration, and a batch of two images that have two objects each."""
    import mmcv

    mmcv.__version__ = min(mmcv.__version__, "2.1.0")  # mmdet 3.3.0 refuses 2.2.0 by its number alone.
    from mmdet.registry import MODELS
    from mmdet.structures import DetDataSample
    from mmdet.utils import register_all_modules
    from mmengine import Config
    from mmengine.structures import InstanceData

    register_all_modules()
    settings = Config.fromfile(files("mmdet") / ".mim/configs" / config)
    settings.merge_from_dict({f"model.{key}": value for key, value in changes.items()})
    settings.model.backbone.update(depth=18, init_cfg=None)
    settings.model.neck.in_channels = [width // 4 for width in settings.model.neck.in_channels]
    samples = []
    for shape in (128, 160), (120, 136):
        sample = DetDataSample(metainfo={"img_shape": shape, "ori_shape": shape, "scale_factor": (1, 1)})
        boxes = torch.tensor([[8.0, 12, 70, 90], [50, 30, 120, 100]])
        sample.gt_instances = InstanceData(bboxes=boxes, labels=torch.tensor([3, 7]))
        samples.append(sample)
    images = [torch.randint(256, (3, *sample.img_shape)) for sample in samples]
    model = videos.displaced(MODELS.build(settings.model))
    return model, model.data_preprocessor({"inputs": images, "data_samples": samples}, training=True)


def losses(batch, model):
    found = model(**copy.deepcopy(batch), mode="loss")
    return torch.hstack([sum(each) if isinstance(each, list) else each for key, each in found.items() if "loss" in key])


def detr(config):
    reference, batch = detector(config, num_queries=30, **{"encoder.num_layers": 2, "decoder.num_layers": 2})
    torch.nn.init.normal_(reference.level_embed)  # Until `init_weights`, it holds whatever the memory held.
    model = accelops.accelerate(copy.deepcopy(reference))
    assert_trains_alike(partial(losses, batch), reference, model, "ms_deform_attn")


def greedy_nms(boxes, scores, iou_threshold, offset):
    from mmdet.structures.bbox import bbox_overlaps

    assert offset == 0
    overlaps, kept = bbox_overlaps(boxes, boxes) > iou_threshold, []
    for index in scores.argsort(descending=True, stable=True).tolist():
        if not overlaps[index, kept].any():
            kept.append(index)
    return torch.tensor(kept)


def faster_rcnn():
    """The reference is mmcv's own switch to torchvision's `roi_align`, and the definition of NMS."""
    few = {"train_cfg.rpn_proposal.nms_pre": 100, "train_cfg.rcnn.sampler.num": 32, "test_cfg.rpn.nms_pre": 10}
    model, batch = detector("faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py", **few, **{"test_cfg.rcnn.score_thr": 0.013})

    def everything():
        *trained, _ = results(partial(losses, batch), model.train())
        with torch.no_grad():
            found = [each.pred_instances for each in model.eval()(**copy.deepcopy(batch), mode="predict")]
        assert all(len(each) > 10 for each in found)
        return trained, [(each.bboxes, each.scores, each.labels) for each in found]

    actual = everything()
    for layer in model.roi_head.bbox_roi_extractor.roi_layers:
        layer.use_torchvision = True
    with patch.object(import_module("mmcv.ops.nms").ext_module, "nms", greedy_nms):
        torch.testing.assert_close(actual, everything())


CHECKS = {
    "alternate_corr": alternate_corr,
    "basicvsr_plus_plus": basicvsr_plus_plus,
    "edvr": edvr,
    "deformable_detr": partial(detr, "deformable_detr/deformable-detr_r50_16xb2-50e_coco.py"),
    "dino": partial(detr, "dino/dino-4scale_r50_8xb2-12e_coco.py"),
    "faster_rcnn": faster_rcnn,
}

if __name__ == "__main__":
    for name in sys.argv[1:]:
        torch.manual_seed(0)
        CHECKS[name]()
