"""Conditions of torchvision's ops."""

import torch
from torch import Tensor

from detaudit.record.forecast.conditions.call import FEWEST_TERMS, Call, Condition, Risk, race
from detaudit.record.forecast.conditions.collisions import Updates, rounding_reason

# Only this many boxes of each image are examined. More could only add terms.
_MOST_BOXES = 256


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
    # Each row of `rois` has the number of its image, and then the corners of its box.
    rois = call["rois"].float()
    gradient = call["grad"]
    most = 0
    for image in rois[:, 0].unique():
        boxes = rois[rois[:, 0] == image][:_MOST_BOXES, 1:]
        most = max(most, _most_bins_on_a_pixel(call, boxes))
    reason = None
    if most >= FEWEST_TERMS and gradient.any():
        reason = "three or more bins touch one pixel"
    row = "cuda-roi-pool" if _is_position_sensitive(call) else "cuda-roi-align"
    return race(row, reason, gradient.numel())


def _most_bins_on_a_pixel(call: Call, boxes: Tensor) -> int:
    """Return the greatest number of bins, among one image's boxes, that read one pixel of one channel."""
    samples = call.get("sampling_ratio")
    boxes = boxes * call["spatial_scale"]
    if samples is None:
        boxes = boxes.round()
    elif call.get("aligned", True):
        boxes = boxes - 0.5
    down = _touched(boxes[:, 1], boxes[:, 3], call["pooled_height"], samples, call["height"])
    across = _touched(boxes[:, 0], boxes[:, 2], call["pooled_width"], samples, call["width"])
    if not _is_position_sensitive(call):
        down = down.sum(1)
        across = across.sum(1)
    return int((down.flatten(1).T @ across.flatten(1)).max())


def _is_position_sensitive(call: Call) -> bool:
    """Return whether each bin of the op reads a channel of its own."""
    return "ps_roi" in call.op


def _roi_pool(call: Call) -> Risk:
    maxima = call["argmax"]
    channels = call["channels"]
    plane_size = call["height"] * call["width"]
    images = call["rois"][:, :1].long()
    planes = images * channels + torch.arange(channels, device=maxima.device)
    slots = planes[..., None, None] * plane_size + maxima
    has_maximum = maxima >= 0
    updates = Updates(slots[has_maximum], call["grad"][has_maximum], (call["batch_size"] * channels * plane_size,))
    reason = None
    if rounding_reason(updates):
        reason = "three or more bins share a maximum"
    return race("cuda-roi-pool", reason, maxima.numel())


def _deform_conv(call: Call) -> Risk:
    reason = None
    if call["input"].requires_grad and call["grad"].any():
        reason = "the input needs a gradient"
    return race("cuda-deform-conv", reason, call["offset"].numel())


CUDA: dict[str, Condition] = {
    "torchvision._roi_align_backward": _roi_bins,
    "torchvision._ps_roi_align_backward": _roi_bins,
    "torchvision._ps_roi_pool_backward": _roi_bins,
    "torchvision._roi_pool_backward": _roi_pool,
    "torchvision._deform_conv2d_backward": _deform_conv,
}
