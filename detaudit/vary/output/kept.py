"""Keeps what a run of a side has printed and written, since the next run puts its files back or writes over them."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from detaudit.contents.formats.plain import SAMPLE, looks_like_text
from detaudit.disk.restore.leftovers import digest
from detaudit.disk.stamps import stamp
from detaudit.terms import Frame
from detaudit.trace.sides import ProcessRecord
from detaudit.written.appends import copy_from
from detaudit.written.record import LeftFile, Written


@dataclass(kw_only=True)
class KeptOutput:
    """What one run printed and wrote, with its files copied to a safe place."""

    written: Written
    # For each path, these are the stack that opened it, and its size before the first model call.
    writers: dict[str, tuple[Frame, ...]] = field(default_factory=dict)
    setup_sizes: dict[str, int] = field(default_factory=dict)
    # These are the ids of the processes that called a model.
    model_callers: frozenset[int] = frozenset()
    gpu_generators: frozenset[bytes] = frozenset()


class OutputKeeper:
    """Copies the files that runs leave. Runs mostly leave the same files, so each content is kept once."""

    def __init__(self, folder: Path, limit: int, *, restores_files: bool) -> None:
        self._folder = folder
        self._room = limit
        self._restores_files = restores_files

    def keep(self, written: Written, processes: Sequence[ProcessRecord]) -> KeptOutput:
        """Copy a run's files. Call this while they are still as the run left them."""
        self._folder.mkdir(exist_ok=True)
        kept = KeptOutput(written=replace(written, files={}))
        for process in processes:
            kept.writers |= process.writers
            kept.setup_sizes |= process.setup_sizes
            kept.gpu_generators |= process.gpu_generators
            if process.calls:
                kept.model_callers |= {process.pid}
        for path, left in written.files.items():
            if left.note:
                kept.written.files[path] = left
                continue
            start = self._start_of_own_text(path, left)
            kept.written.files[path] = self._copy(path, start)._replace(is_whole=left.is_whole or start > 0)
            if path in kept.setup_sizes:
                kept.setup_sizes[path] = max(0, kept.setup_sizes[path] - start)
        return kept

    def _start_of_own_text(self, path: str, left: LeftFile) -> int:
        """Return where the run's own text begins in a file that the previous run began, or else 0.

        Where files are not put back, each run finds another beginning, and so no part of the file is compared.
        """
        if not left.earlier_size or not self._restores_files:
            return 0
        with suppress(OSError), open(path, "rb") as file:
            if looks_like_text(file.read(SAMPLE)):
                return left.earlier_size
        return 0

    def _copy(self, path: str, start: int) -> LeftFile:
        """Keep the file from byte `start` on. If there is no room, keep only its hash."""
        content = str(digest(path))
        place = self._folder / f"{content}-{start}"
        size = stamp(path).size - start
        if not place.exists():
            if size > self._room:
                return LeftFile(digest=content)
            with place.open("wb") as copy:
                copy_from(path, start, copy)
            self._room -= size
        return LeftFile(content=place)
