"""mmcv's `nms`, `roi_align` and `roi_pool`, on torchvision's kernels. Half types are widened for them."""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from ..extend import readable, sum_dtype
from . import _native

_AVERAGE = 1


def _kernels(entry: str) -> Any:
    try:
        import_module("torchvision")
    except ImportError as error:
        raise NotImplementedError(
            f"accelops runs mmcv._ext.{entry} on torchvision, which is missing; install torchvision, or the full mmcv"
        ) from error
    return torch.ops.torchvision


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(sum_dtype(tensor.dtype))


def _checked(rois: Tensor, map: Tensor) -> Tensor:
    """torchvision would read a sample that does not exist. The values are checked where the host can see them."""
    if rois.dim() != 2 or rois.shape[1] != 5:
        raise ValueError(f"rois has shape {tuple(rois.shape)}; pass (K, 5), as (sample, x1, y1, x2, y2)")
    samples = rois.detach()[:, 0]
    if readable(samples) and len(wrong := samples[~((samples > -1) & (samples < len(map)))]):
        raise ValueError(f"rois names the sample {wrong[0]:g}; pass one from 0 to {len(map) - 1}")
    return rois.to(sum_dtype(map.dtype))


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    """`offset` is added to every width and height. mmcv compares with the threshold in float32."""
    boxes = _widened(boxes)
    if offset:
        boxes = torch.cat([boxes[:, :2], boxes[:, 2:] + offset], 1)
    threshold = torch.tensor(iou_threshold, dtype=torch.float32, device="cpu").item()
    kept: Tensor = _kernels("nms").nms(boxes, scores.to(boxes.dtype), threshold)
    return kept


def _check_mode(pool_mode: int) -> None:
    if pool_mode != _AVERAGE:
        raise NotImplementedError(
            "accelops runs mmcv's roi_align on torchvision, which has no pool_mode 'max'; pass 'avg', or install the "
            "full mmcv"
        )


def roi_align_forward(
    input: Tensor,
    rois: Tensor,
    output: Tensor,
    argmax_y: Tensor,
    argmax_x: Tensor,
    aligned_height: int,
    aligned_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    pool_mode: int,
    aligned: bool,
) -> None:
    _check_mode(pool_mode)
    options = spatial_scale, aligned_height, aligned_width, sampling_ratio, aligned
    _native.fill([output], [_kernels("roi_align_forward").roi_align(_widened(input), _checked(rois, input), *options)])


def roi_align_backward(
    grad_output: Tensor,
    rois: Tensor,
    argmax_y: Tensor,
    argmax_x: Tensor,
    grad_input: Tensor,
    aligned_height: int,
    aligned_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    pool_mode: int,
    aligned: bool,
) -> None:
    _check_mode(pool_mode)
    options = spatial_scale, aligned_height, aligned_width, *grad_input.shape, sampling_ratio, aligned
    kernel = _kernels("roi_align_backward")._roi_align_backward
    grad_input.add_(kernel(_widened(grad_output), _checked(rois, grad_input), *options))


def _bins(first: Tensor, last: Tensor, scale: float, bins: int, side: int) -> tuple[Tensor, Tensor]:
    """The first and the last pixel `(K, bins)` of each of mmcv's bins along an axis. An empty one is off the map."""
    start = first[:, None] * scale
    length = (last[:, None] + 1) * scale - start
    size = length / torch.full_like(length, bins)  # On a GPU, a division by a number multiplies by its reciprocal.
    edges = torch.arange(bins + 1, device=first.device, dtype=first.dtype) * size + start
    low = edges[:, :-1].floor().clamp(0, side)
    high = edges[:, 1:].ceil().clamp(0, side)
    has_pixels = (length > 0) & (high > low)
    return torch.where(has_pixels, low, side), torch.where(has_pixels, high - 1, side)


def roi_pool_forward(
    input: Tensor,
    rois: Tensor,
    output: Tensor,
    argmax: Tensor,
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
) -> None:
    """torchvision rounds a box before it divides it, and mmcv does not. So each bin is passed as a box of its own."""
    samples, x1, y1, x2, y2 = _checked(rois, input).unbind(1)
    top, bottom = _bins(y1, y2, spatial_scale, pooled_height, input.shape[2])
    left, right = _bins(x1, x2, spatial_scale, pooled_width, input.shape[3])
    columns = samples[:, None, None], left[:, None], top[:, :, None], right[:, None], bottom[:, :, None]
    boxes = torch.stack(torch.broadcast_tensors(*columns), 3).view(-1, 5)
    with _native.without_autocast(input):  # torchvision's autocast rounds the indices too.
        results = _kernels("roi_pool_forward").roi_pool(_widened(input), boxes, 1.0, 1, 1)
    shape = len(rois), pooled_height, pooled_width, input.shape[1]
    _native.fill([output, argmax], [each.view(shape).permute(0, 3, 1, 2) for each in results])


def roi_pool_backward(
    grad_output: Tensor,
    rois: Tensor,
    argmax: Tensor,
    grad_input: Tensor,
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
) -> None:
    tensors = _widened(grad_output), _checked(rois, grad_input), argmax.contiguous()
    kernel = _kernels("roi_pool_backward")._roi_pool_backward
    grad_input.add_(kernel(*tensors, spatial_scale, pooled_height, pooled_width, *grad_input.shape))
