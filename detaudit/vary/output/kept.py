"""Keeps what a run of a side has printed and written, since the next run puts its files back or writes over them."""

import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from detaudit.contents.formats.plain import SAMPLE, looks_like_text
from detaudit.disk.keeping.leftovers import digest
from detaudit.disk.stamps import stamp
from detaudit.terms import Frame
from detaudit.trace.sides import Sheet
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

    def __init__(self, folder: Path, limit: int) -> None:
        self._folder = folder
        self._room = limit
        # These are the sizes of the files that the previous run left.
        self._earlier_sizes: dict[str, int] = {}

    def keep(self, written: Written, sheets: Sequence[Sheet]) -> KeptOutput:
        """Copy a run's files. Call this while they are still as the run left them."""
        self._folder.mkdir(exist_ok=True)
        setup_sizes = {path: size for sheet in sheets for path, size in sheet.setup_sizes.items()}
        files = {}
        for path, left in written.files.items():
            if left.note:
                files[path] = left
                continue
            start = 0 if left.is_whole else self._start_of_addition(path)
            files[path] = self._copy(path, start)._replace(is_whole=left.is_whole or start > 0)
            if path in setup_sizes:
                setup_sizes[path] = max(0, setup_sizes[path] - start)
        return KeptOutput(
            written=replace(written, files=files),
            writers={path: stack for sheet in sheets for path, stack in sheet.writers.items()},
            setup_sizes=setup_sizes,
            model_callers=frozenset(sheet.pid for sheet in sheets if sheet.calls),
            gpu_generators=frozenset(state for sheet in sheets for state in sheet.gpu_generators),
        )

    def run_ended(self, written: Written) -> None:
        self._earlier_sizes = {path: stamp(path).size for path in written.files}

    def _start_of_addition(self, path: str) -> int:
        """Return where the run's own text begins in a file that the previous run began, or else 0."""
        size = self._earlier_sizes.get(path, 0)
        with suppress(OSError), open(path, "rb") as file:
            if size <= stamp(path).size and looks_like_text(file.read(SAMPLE)):
                return size
        return 0

    def _copy(self, path: str, start: int) -> LeftFile:
        """Keep the file from byte `start` on. If there is no room, keep only its hash."""
        content = str(digest(path))
        place = self._folder / f"{content}-{start}"
        size = stamp(path).size - start
        if not place.exists():
            if size > self._room:
                return LeftFile(digest=content)
            with open(path, "rb") as source, place.open("wb") as copy:
                source.seek(start)
                shutil.copyfileobj(source, copy)
            self._room -= size
        return LeftFile(content=place)
