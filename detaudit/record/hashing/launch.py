"""Launches the Triton kernel without Triton's dispatch, once it has proved itself on the device."""

from collections.abc import Callable
from typing import Any

import torch

from detaudit.record.hashing import plain

# Takes the grid's size, the raw stream and the kernel's arguments.
Launch = Callable[[int, int, list[int]], None]

# The recorder wraps `Tensor.data_ptr` and `Tensor.tolist` to watch the user's code.
address_of = torch._C.TensorBase.data_ptr
to_list = torch._C.TensorBase.tolist


class Launcher:
    """The kernel, loaded on one CUDA device. Construction raises unless it agrees with the plain version there."""

    def __init__(self, device: torch.device) -> None:
        from detaudit.record.hashing import kernel

        self.width = kernel.WIDTH
        self._block = kernel.BLOCK
        self._device = device
        self._index = device.index
        self._current_device = torch._C._cuda_getDevice
        self.raw_stream = torch._C._cuda_getCurrentRawStream
        self._padding = [[0] * (2 * kernel.WIDTH - used) for used in range(2 * kernel.WIDTH + 1)]
        with torch.cuda.device(device):
            compiled = kernel.build()
            try:
                self._launch = _direct(compiled)
                self._check()
            except Exception:
                self._launch = _ordinary(compiled)
                self._check()

    def add_hashes(self, spans: list[int], totals: int, stream: int) -> None:
        """Add hashes to consecutive int64s at address `totals`. `spans` alternates addresses and sizes."""
        block = self._block
        programs = 0
        for size in spans[1::2]:
            programs += (size + block - 1) // block
        arguments = [totals, *spans, *self._padding[len(spans)]]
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
    """Call the launcher as Inductor does. This is private to Triton, and the same from 3.6 to 3.8."""
    run = compiled.run  # loads the binary, and so sets `function`
    function, metadata = compiled.function, compiled.packed_metadata

    def launch(programs: int, stream: int, arguments: list[int]) -> None:
        run(programs, 1, 1, stream, function, metadata, None, None, None, *arguments)

    return launch


def _ordinary(compiled: Any) -> Launch:
    def launch(programs: int, stream: int, arguments: list[int]) -> None:
        compiled[programs, 1, 1](*arguments, stream=stream)

    return launch
