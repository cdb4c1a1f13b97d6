"""Chooses the GPU that a call is judged for: the one that was named, else the one that runs it, else a common one."""

import torch

from detaudit.ops.gpus import DEFAULT_GPU, Gpu, gpu_of_forecast


def present(device: torch.device) -> Gpu | None:
    """Describe the GPU behind `device`. Return None if it is not a CUDA device."""
    if device.type != "cuda":
        return None
    properties = torch.cuda.get_device_properties(device)
    return Gpu(properties.name, (properties.major, properties.minor), properties.multi_processor_count)


def target(forecast: str, device: torch.device) -> Gpu:
    """Return the GPU to judge for. `forecast` is the user's option, such as `cuda` or `cuda:a100`."""
    return gpu_of_forecast(forecast) or present(device) or DEFAULT_GPU
