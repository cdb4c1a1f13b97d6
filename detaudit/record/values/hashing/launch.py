"""Launches the Triton hash kernels, after checking them on the device. It bypasses Triton's dispatch where it can."""

import ctypes
import functools
from collections.abc import Callable
from contextlib import suppress
from itertools import accumulate
from typing import Any

import torch

from detaudit.record.internals import data_ptr, to_list
from detaudit.record.values.hashing import plain

# A launch takes the grid's size, the raw stream and the kernel's arguments.
Launch = Callable[[int, int, tuple[Any, ...]], None]


class Launcher:
    """The two kernels, loaded on one CUDA device. Construction raises unless the narrow one agrees with `plain.py`.

    The wide kernel only saves launches, so where it fails, the narrow one does its work.
    """

    def __init__(self, device: torch.device) -> None:
        from detaudit.record.values.hashing import kernel

        self._width, self._groups, self._block = kernel.WIDTH, kernel.GROUPS, kernel.BLOCK
        self._device = device
        self._index = device.index
        self._current_device = torch._C._cuda_getDevice
        self.raw_stream = torch._C._cuda_getCurrentRawStream
        self._padding = [(0,) * (2 * kernel.WIDTH - used) for used in range(2 * kernel.WIDTH + 1)]
        self._wide: Launch | None = None
        with torch.cuda.device(device):
            self._launch = self._load(_kept(kernel.build, device), self._check)
            with suppress(Exception):
                self._wide = self._load(_kept(kernel.build, device, wide=True), self._check_wide)

    def add_hash(self, address: int, size: int, total: int, stream: int) -> None:
        """Like `add_hashes`, but quicker for one tensor."""
        if self._current_device() == self._index:
            self._launch(-(-size // self._block), stream, (total, address, size) + self._padding[2])
        else:
            self.add_hashes([address, size], total, stream)

    def add_hashes(self, spans: list[int], totals: int, stream: int) -> None:
        """Add hashes to consecutive int64s at address `totals`. `spans` alternates addresses and sizes."""
        if self._current_device() == self._index:
            self._add(spans, totals, stream)
        else:
            with torch.cuda.device(self._index):
                self._add(spans, totals, stream)

    def _add(self, spans: list[int], totals: int, stream: int) -> None:
        # A wide launch passes all its arguments, used or not, so two narrow ones are cheaper.
        if self._wide and len(spans) > 4 * self._width:
            self._add_wide(self._wide, spans, totals, stream)
        else:
            self._add_narrow(self._launch, spans, totals, stream)

    def _add_narrow(self, launch: Launch, spans: list[int], totals: int, stream: int) -> None:
        step = 2 * self._width
        for first in range(0, len(spans), step):
            group = spans[first : first + step]
            # Each tensor has two entries in `spans` and eight bytes in `totals`, hence the 4.
            launch(self._programs(group), stream, (totals + 4 * first, *group, *self._padding[len(group)]))

    def _add_wide(self, launch: Launch, spans: list[int], totals: int, stream: int) -> None:
        step = 2 * self._width
        for first in range(0, len(spans), step * self._groups):
            used = [spans[at : at + step] for at in range(first, min(len(spans), first + step * self._groups), step)]
            starts = tuple(accumulate(map(self._programs, used), initial=0))
            unused = self._groups - len(used)
            groups = (*((*group, *self._padding[len(group)]) for group in used), *[self._padding[0]] * unused)
            launch(starts[-1], stream, (totals + 4 * first, groups, starts + starts[-1:] * unused))

    def _programs(self, spans: list[int]) -> int:
        block, programs = self._block, 0
        for size in spans[1::2]:
            programs += (size + block - 1) // block
        return programs

    def _load(self, compiled: Any, check: Callable[[Launch], None]) -> Launch:
        """Return the direct way to launch a kernel if that passes `check`, or else Triton's ordinary way."""
        try:
            check(launch := _direct(compiled))
        except Exception:
            check(launch := _ordinary(compiled))
        return launch

    def _check(self, launch: Launch) -> None:
        """Check the narrow kernel against plain torch ops: with every slot of a launch in use, and with only one."""
        data, cuts = self._samples()
        totals = torch.zeros(2, len(cuts), dtype=torch.int64, device=self._device)
        self._add_narrow(launch, _spans(data, cuts), data_ptr(totals), self.raw_stream(self._index))
        for (start, size), total in zip(cuts, totals[1], strict=True):
            plain.add_hash(data[start : start + size], total)
        _require_equal(totals)

    def _check_wide(self, launch: Launch) -> None:
        """Check the wide kernel against the narrow one: with every slot of a launch in use, and with most unused."""
        data, cuts = self._samples()
        spans = _spans(data, [*((place, 5) for place in range(self._width * self._groups - 4)), *cuts])
        totals = torch.zeros(2, len(spans) // 2, dtype=torch.int64, device=self._device)
        self._add_wide(launch, spans, data_ptr(totals), self.raw_stream(self._index))
        self._add_narrow(self._launch, spans, data_ptr(totals[1]), self.raw_stream(self._index))
        _require_equal(totals)

    def _samples(self) -> tuple[torch.Tensor, list[tuple[int, int]]]:
        """Return test bytes, and the starts and sizes of whole, partial and misaligned blocks in them."""
        block = self._block
        data = torch.arange(block, device=self._device).mul_(plain.MULTIPLIER).view(torch.uint8)
        cuts = [(0, 3 * block), (16, block + 13), (0, 1), (1, 2 * block), (4, 12), (7, 2), (8, block), (0, 808), (3, 9)]
        return data, cuts


@functools.cache
def _kept(build: Callable[..., Any], device: torch.device, wide: bool = False) -> Any:
    """Build a kernel for `device`, which must be the current one, and keep it for the life of the process.

    Triton unloads a kernel when it is collected. That fails in a forked child, spoils a capture that is under way, and
    would take the kernel from a graph that was captured in an earlier run.
    """
    compiled = build(wide=wide)
    # At the exit it would be collected after Triton's own modules, and Python would print the error that this causes.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(compiled))
    return compiled


def _spans(data: torch.Tensor, cuts: list[tuple[int, int]]) -> list[int]:
    return [number for start, size in cuts for number in (data_ptr(data) + start, size)]


def _require_equal(totals: torch.Tensor) -> None:
    got, expected = to_list(totals)
    if got != expected:
        raise RuntimeError("its results differ from those of plain torch ops")


def _direct(compiled: Any) -> Launch:
    """Return a call of Triton's C launcher, whose private arguments changed in 3.7. Raise on an unknown version."""
    import triton

    # Reading `run` loads the binary, and so sets `function`.
    launcher = compiled.run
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
    def launch(programs: int, stream: int, arguments: tuple[Any, ...]) -> None:
        compiled[programs, 1, 1](*arguments, stream=stream)

    return launch
