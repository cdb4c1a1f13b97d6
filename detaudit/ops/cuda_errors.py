"""Recognises the errors of a program that asks for CUDA on a machine without it."""

import re

# The first patterns are what CPU-only builds say. The last are what CUDA builds say without a driver or a device.
_NO_CUDA = re.compile(
    r"""
      Torch\ not\ compiled\ with\ CUDA\ enabled
    | PyTorch\ is\ not\ linked\ with\ support\ for\ cuda\ devices
    | PyTorch\ was\ compiled\ without\ CUDA\ support
    | without\ ATen_cuda\ library
    | module\ 'torch\._C'\ has\ no\ attribute\ '_cuda_\w+'
    | Tried\ to\ instantiate\ dummy\ base\ class\ (?:Stream|Event|_Cuda\w+)
    | torch\.cuda\.\w+\ requires\ CUDA\ support
    | type\ torch\.cuda\.\w+\ not\ available
    | Cannot\ access\ accelerator\ device\ when\ none\ is\ available
    | Need\ to\ provide\ pin_memory\ allocator
    | pin_memory=True\ requires\ a\ CUDA
    | Attempting\ to\ deserialize\ object\ on\ a\ CUDA\ device\ but\ torch\.cuda\.is_available\(\)\ is\ False
    | Found\ no\ NVIDIA\ driver
    | No\ CUDA\ GPUs\ are\ available
    | no\ CUDA-capable\ device\ is\ detected
    | CUDA\ driver\ version\ is\ insufficient
    """,
    re.VERBOSE,
)


def needs_cuda(text: str) -> bool:
    """Return whether a traceback shows a program asking for CUDA where there is none."""
    # Warnings quote the same sentences in programs that went on without a GPU.
    return any(_NO_CUDA.search(line) and "Warning:" not in line for line in text.splitlines())
