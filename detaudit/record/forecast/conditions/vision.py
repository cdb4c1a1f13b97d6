"""Conditions of torchvision's ops."""

import torch
from torch import Tensor

from detaudit.record.forecast.conditions.call import Call, Condition, Risk, race
from detaudit.record.forecast.conditions.collisions import Updates, rounding

# Only this many boxes of each image are examined. More could only add terms.
_BOXES = 256


def _touched(low: Tensor, high: Tensor, bins: int, samples: int | None, size: int) -> Tensor:
    """Return which pixels each bin of each box reads along one axis, as zeros and ones in `[boxes, bins, size]`."""
    pixels = torch.arange(size, device=low.device)
    width = ((high - low) / bins)[:, None, None]
    start = low[:, None, None] + width * torch.arange(bins, device=low.device)[:, None]
    # Without samples, the op averages whole pixels.
    if samples is None:
        return ((pixels >= start.floor()) & (pixels < (start + width).ceil())).float()
    # The op chooses the samples itself, at most a pixel apart.
    if samples <= 0:
        margin = width / width.ceil().clamp(min=1) / 2
        return ((pixels > start + margin - 1) & (pixels < start + width - margin + 1)).float()
    near = [(start + width * (sample + 0.5) / samples - pixels).abs() < 1 for sample in range(samples)]
    return torch.stack(near).any(0).float()


def _roi_bins(call: Call) -> Risk:
    # In the position-sensitive ops, each bin reads a channel of its own.
    by_position = "ps_roi" in call.op
    rois, gradient, samples = call["rois"].float(), call["grad"], call.get("sampling_ratio")
    most = 0
    for image in rois[:, 0].unique():
        boxes = rois[rois[:, 0] == image][:_BOXES, 1:] * call["spatial_scale"]
        boxes = boxes.round() if samples is None else boxes - 0.5 * call.get("aligned", True)
        down = _touched(boxes[:, 1], boxes[:, 3], call["pooled_height"], samples, call["height"])
        across = _touched(boxes[:, 0], boxes[:, 2], call["pooled_width"], samples, call["width"])
        if not by_position:
            down, across = down.sum(1), across.sum(1)
        most = max(most, int((down.flatten(1).T @ across.flatten(1)).max()))
    reason = "three or more bins touch one pixel" if most >= 3 and gradient.any() else None
    return race("cuda-roi-pool" if by_position else "cuda-roi-align", reason, gradient.numel())


def _roi_pool(call: Call) -> Risk:
    maxima, channels, plane = call["argmax"], call["channels"], call["height"] * call["width"]
    planes = call["rois"][:, :1].long() * channels + torch.arange(channels, device=maxima.device)
    slots, filled = planes[..., None, None] * plane + maxima, maxima >= 0
    reason = rounding(Updates(slots[filled], call["grad"][filled], (call["batch_size"] * channels * plane,)))
    return race("cuda-roi-pool", reason and "three or more bins share a maximum", maxima.numel())


def _deform_conv(call: Call) -> Risk:
    varies = call["input"].requires_grad and call["grad"].any()
    return race("cuda-deform-conv", "the input needs a gradient" if varies else None, call["offset"].numel())


CUDA: dict[str, Condition] = {
    "torchvision._roi_align_backward torchvision._ps_roi_align_backward torchvision._ps_roi_pool_backward": _roi_bins,
    "torchvision._roi_pool_backward": _roi_pool,
    "torchvision._deform_conv2d_backward": _deform_conv,
}
