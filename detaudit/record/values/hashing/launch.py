"""Launches the Triton kernel without Triton's dispatch, once it has proved itself on the device."""

from collections.abc import Callable
from typing import Any

import torch

from detaudit.record.values.hashing import plain

# Takes the grid's size, the raw stream and the kernel's arguments.
Launch = Callable[[int, int, tuple[int, ...]], None]

# The recorder wraps `Tensor.data_ptr` and `Tensor.tolist` to watch the user's code.
address_of = torch._C.TensorBase.data_ptr
to_list = torch._C.TensorBase.tolist


class Launcher:
    """The kernel, loaded on one CUDA device. Construction raises unless it agrees with the plain version there."""

    def __init__(self, device: torch.device) -> None:
        from detaudit.record.values.hashing import kernel

        self.width = kernel.WIDTH
        self._block = kernel.BLOCK
        self._device = device
        self._index = device.index
        self._current_device = torch._C._cuda_getDevice
        self.raw_stream = torch._C._cuda_getCurrentRawStream
        self._padding = [(0,) * (2 * kernel.WIDTH - used) for used in range(2 * kernel.WIDTH + 1)]
        with torch.cuda.device(device):
            self._compiled = compiled = kernel.build()  # kept, since Triton unloads a kernel that it collects
            try:
                self._launch = _direct(compiled)
                self._check()
            except Exception:
                self._launch = _ordinary(compiled)
                self._check()

    def add_hash(self, address: int, size: int, total: int, stream: int) -> None:
        """A quicker `add_hashes` for one tensor."""
        if self._current_device() == self._index:
            self._launch(-(-size // self._block), stream, (total, address, size) + self._padding[2])
        else:
            self.add_hashes([address, size], total, stream)

    def add_hashes(self, spans: list[int], totals: int, stream: int) -> None:
        """Add hashes to consecutive int64s at address `totals`. `spans` alternates addresses and sizes."""
        block = self._block
        programs = 0
        for size in spans[1::2]:
            programs += (size + block - 1) // block
        arguments = (totals, *spans, *self._padding[len(spans)])
        if self._current_device() == self._index:
            self._launch(programs, stream, arguments)
        else:
            with torch.cuda.device(self._index):
                self._launch(programs, stream, arguments)

    def _check(self) -> None:
        block = self._block
        data = torch.arange(block, device=self._device).mul_(plain.MULTIPLIER).view(torch.uint8)
        # Whole, partial and misaligned blocks, in every place of a launch and then alone.
        cuts = [(0, 3 * block), (16, block + 13), (0, 1), (1, 2 * block), (4, 12), (7, 2), (8, block), (0, 808), (3, 9)]
        samples = [data[start : start + size] for start, size in cuts]
        totals = torch.zeros(2, len(samples), dtype=torch.int64, device=self._device)
        for first in range(0, len(samples), self.width):
            spans = [n for sample in samples[first : first + self.width] for n in (address_of(sample), sample.nbytes)]
            self.add_hashes(spans, address_of(totals) + 8 * first, self.raw_stream(self._index))
        for sample, total in zip(samples, totals[1], strict=True):
            plain.add_hash(sample, total)
        got, expected = to_list(totals)
        if got != expected:
            raise RuntimeError("its results differ from those of plain torch ops")


def _direct(compiled: Any) -> Launch:
    """Call Triton's C launcher, whose arguments are private and changed in 3.7. Raises on any other version."""
    import triton

    launcher = compiled.run  # loads the binary, and so sets `function`
    version = tuple(triton.__version__.split(".")[:2])
    if launcher.global_scratch_size or launcher.profile_scratch_size or getattr(launcher, "gsan_enabled", False):
        raise NotImplementedError("an instrumented kernel needs more than its own arguments")
    call, function, metadata = launcher.launch, compiled.function, compiled.packed_metadata
    cooperative, pdl = launcher.launch_cooperative_grid, launcher.launch_pdl

    # Each None stands for a scratch buffer, a profiler's hook or its data.
    if version == ("3", "6"):
        return lambda programs, stream, arguments: call(
            programs, 1, 1, stream, function, cooperative, pdl, None, None, metadata, None, None, None, *arguments
        )
    if version in (("3", "7"), ("3", "8")):
        annotations, signature = launcher.arg_annotations, launcher.kernel_signature
        return lambda programs, stream, arguments: call(
            programs, 1, 1, stream, function, cooperative, pdl, metadata, None, None, None, None, None,
            annotations, signature, arguments,
        )  # fmt: skip
    raise NotImplementedError(f"the launcher of Triton {triton.__version__} is unknown")


def _ordinary(compiled: Any) -> Launch:
    def launch(programs: int, stream: int, arguments: tuple[int, ...]) -> None:
        compiled[programs, 1, 1](*arguments, stream=stream)

    return launch
