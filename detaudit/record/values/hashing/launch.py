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
# Each tensor has two entries in a list of extents, and eight bytes among the totals.
_TOTAL_BYTES_PER_ENTRY = 4


class Launcher:
    """The two kernels, loaded on one CUDA device. Construction raises unless the narrow one agrees with `plain.py`.

    The wide kernel only saves launches, so where it fails, the narrow one does its work.
    """

    def __init__(self, device: torch.device) -> None:
        from detaudit.record.values.hashing import kernel

        self._width = kernel.WIDTH
        self._groups = kernel.GROUPS
        self._block = kernel.BLOCK
        self._device = device
        self._index = device.index
        self._current_device = torch._C._cuda_getDevice
        self.raw_stream = torch._C._cuda_getCurrentRawStream
        # The nth of these has the zeros that fill up a group of n entries.
        self._padding = [(0,) * (2 * kernel.WIDTH - used) for used in range(2 * kernel.WIDTH + 1)]
        self._wide: Launch | None = None
        with torch.cuda.device(device):
            self._narrow = self._load(_built_once(kernel.build, device), self._check_narrow)
            with suppress(Exception):
                self._wide = self._load(_built_once(kernel.build, device, wide=True), self._check_wide)

    def add_hashes(self, extents: list[int], totals: int, stream: int) -> None:
        """Add hashes to consecutive int64s at address `totals`. `extents` alternates addresses and sizes."""
        entries = len(extents)
        narrow_entries = 2 * self._width
        if self._current_device() != self._index:
            with torch.cuda.device(self._index):
                self.add_hashes(extents, totals, stream)
        elif entries <= narrow_entries:
            self._narrow(self._programs(extents), stream, (totals, *extents, *self._padding[entries]))
        # A wide launch passes all its arguments, used or not, so two narrow ones are cheaper.
        elif self._wide and entries > 2 * narrow_entries:
            self._add_wide(self._wide, extents, totals, stream)
        else:
            self._add_narrow(self._narrow, extents, totals, stream)

    def _add_narrow(self, launch: Launch, extents: list[int], totals: int, stream: int) -> None:
        group_entries = 2 * self._width
        for first in range(0, len(extents), group_entries):
            group = extents[first : first + group_entries]
            first_total = totals + _TOTAL_BYTES_PER_ENTRY * first
            launch(self._programs(group), stream, (first_total, *group, *self._padding[len(group)]))

    def _add_wide(self, launch: Launch, extents: list[int], totals: int, stream: int) -> None:
        group_entries = 2 * self._width
        launch_entries = group_entries * self._groups
        for first in range(0, len(extents), launch_entries):
            end = min(len(extents), first + launch_entries)
            used = [extents[start : start + group_entries] for start in range(first, end, group_entries)]
            groups = [(*group, *self._padding[len(group)]) for group in used]
            starts = list(accumulate(map(self._programs, used), initial=0))
            programs = starts[-1]
            # An unused group has only zeros, and no programs.
            unused = self._groups - len(used)
            groups += [self._padding[0]] * unused
            starts += [programs] * unused
            first_total = totals + _TOTAL_BYTES_PER_ENTRY * first
            launch(programs, stream, (first_total, tuple(groups), tuple(starts)))

    def _programs(self, extents: list[int]) -> int:
        """Return the size of the grid, which has one program for each started block of each tensor."""
        block = self._block
        programs = 0
        for size in extents[1::2]:
            programs += (size + block - 1) // block
        return programs

    def _load(self, compiled: Any, check: Callable[[Launch], None]) -> Launch:
        """Return the direct way to launch a kernel if that passes `check`, or else Triton's ordinary way."""
        try:
            launch = _direct(compiled)
            check(launch)
        except Exception:
            launch = _ordinary(compiled)
            check(launch)
        return launch

    def _check_narrow(self, launch: Launch) -> None:
        """Check the narrow kernel against plain torch ops: with every slot of a launch in use, and with only one."""
        data, cuts = self._samples()
        totals = torch.zeros(2, len(cuts), dtype=torch.int64, device=self._device)
        self._add_narrow(launch, _extents(data, cuts), data_ptr(totals), self.raw_stream(self._index))
        for (start, size), total in zip(cuts, totals[1], strict=True):
            plain.add_hash(data[start : start + size], total)
        _require_equal(totals)

    def _check_wide(self, launch: Launch) -> None:
        """Check the wide kernel against the narrow one: with every slot of a launch in use, and with most unused."""
        data, cuts = self._samples()
        # With these before them, the first samples fill up one launch and the rest go into a second.
        fillers = [(start, 5) for start in range(self._width * self._groups - 4)]
        extents = _extents(data, fillers + cuts)
        totals = torch.zeros(2, len(extents) // 2, dtype=torch.int64, device=self._device)
        self._add_wide(launch, extents, data_ptr(totals), self.raw_stream(self._index))
        self._add_narrow(self._narrow, extents, data_ptr(totals[1]), self.raw_stream(self._index))
        _require_equal(totals)

    def _samples(self) -> tuple[torch.Tensor, list[tuple[int, int]]]:
        """Return test bytes, and the starts and sizes of whole, partial and misaligned blocks in them."""
        block = self._block
        data = torch.arange(block, device=self._device).mul_(plain.MULTIPLIER).view(torch.uint8)
        cuts = [(0, 3 * block), (16, block + 13), (0, 1), (1, 2 * block), (4, 12), (7, 2), (8, block), (0, 808), (3, 9)]
        return data, cuts


@functools.cache
def _built_once(build: Callable[..., Any], device: torch.device, wide: bool = False) -> Any:
    """Build a kernel for `device`, which must be the current one, and keep it for the life of the process.

    Triton unloads a kernel when it is collected. That fails in a forked child, spoils a capture that is under way, and
    would take the kernel from a graph that was captured in an earlier run.
    """
    compiled = build(wide=wide)
    # At the exit it would be collected after Triton's own modules, and Python would print the error that this causes.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(compiled))
    return compiled


def _extents(data: torch.Tensor, cuts: list[tuple[int, int]]) -> list[int]:
    extents: list[int] = []
    for start, size in cuts:
        extents += (data_ptr(data) + start, size)
    return extents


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
    call = launcher.launch
    function = compiled.function
    metadata = compiled.packed_metadata
    cooperative = launcher.launch_cooperative_grid
    pdl = launcher.launch_pdl

    # Each None stands for a scratch buffer, a profiler's hook or its data.
    if version == ("3", "6"):
        return lambda programs, stream, arguments: call(
            programs, 1, 1, stream, function, cooperative, pdl, None, None, metadata, None, None, None, *arguments
        )
    if version in (("3", "7"), ("3", "8")):
        annotations = launcher.arg_annotations
        signature = launcher.kernel_signature
        return lambda programs, stream, arguments: call(
            programs, 1, 1, stream, function, cooperative, pdl, metadata, None, None, None, None, None,
            annotations, signature, arguments,
        )  # fmt: skip
    raise NotImplementedError(f"the launcher of Triton {triton.__version__} is unknown")


def _ordinary(compiled: Any) -> Launch:
    """Return a launch through Triton's own dispatch, which is slower."""

    def launch(programs: int, stream: int, arguments: tuple[Any, ...]) -> None:
        compiled[programs, 1, 1](*arguments, stream=stream)

    return launch
