"""A recording is a folder that keeps the traces of one run, with a manifest for each node."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from detaudit.errors import UsageError
from detaudit.files import check_path, write_atomically
from detaudit.trace.names import FAILED, STOPPED, SUFFIX, UNRECORDED
from detaudit.trace.plan import Depth, Plan, RecordRun
from detaudit.trace.reader import is_trace, raise_own_failure

FORMAT = "detaudit-recording"
VERSION = 1
# This subfolder holds the run's clock readings.
CLOCK = "clock"
_WRITTEN = "written*.json"
_MANIFESTS = "recording*.json"


@dataclass(frozen=True)
class Recording:
    """A finished or interrupted recording, as its manifests describe it."""

    folder: Path
    command: tuple[str, ...]
    portable: bool
    depth: Depth
    # Before this step, only results were recorded.
    ops_from: int | None
    # Recordings with the same value here were given the same clock readings.
    clock: str
    # These files hold the hashes of the output, one for each node. Older recordings have none.
    written: list[Path]
    # The program came to its end, or was stopped by --steps.
    finished: bool


class Manifest:
    """The manifest of a recording that is being made."""

    def __init__(self, folder: Path, command: Sequence[str], node: str | None, plan: Plan, clock: str) -> None:
        if node is not None and not re.fullmatch(r"[A-Za-z0-9_-]{1,40}", node):
            raise UsageError("--node takes up to 40 letters, digits, `-` and `_`")
        self._path = folder / (f"recording.{node}.json" if node else "recording.json")
        self._node = node
        self.written = folder / (f"written.{node}.json" if node else "written.json")
        self._fields = {
            "format": FORMAT,
            "version": VERSION,
            "command": list(command),
            "portable": isinstance(plan.kind, RecordRun) and plan.kind.portable,
            "depth": plan.depth,
            "ops_from": plan.zoom and plan.zoom.since,
            "clock": clock,
        }

    def begin(self, overwrite: bool) -> None:
        """Write the manifest. Raises UsageError if the folder cannot take a new recording."""
        folder = self._path.parent
        check_path(self._path, "-o")
        present = sorted(folder.iterdir()) if folder.is_dir() else []
        if present and not any(path.match(_MANIFESTS) for path in present) and not self._node:
            raise UsageError(f"{folder} holds other files; record into an empty or new folder")
        if overwrite and self._node:
            raise UsageError("--overwrite would remove the other nodes' traces; record into a new folder")
        if overwrite:
            self._refuse_other_files(present)
            for path in present:
                if path.match(_MANIFESTS) or path.suffix in (SUFFIX, STOPPED, UNRECORDED, FAILED):
                    path.unlink()
            for path in (*folder.glob(_WRITTEN), *folder.glob(f"{CLOCK}/*")):
                path.unlink()
        elif self._path.exists() or (folder / "recording.json").exists() or (present and not self._node):
            raise UsageError(f"{folder} already holds a recording; choose another folder, or pass --overwrite")
        write_atomically(self._path, json.dumps(self._fields, indent=2) + "\n")
        (folder / CLOCK).mkdir(exist_ok=True)

    @staticmethod
    def _refuse_other_files(present: list[Path]) -> None:
        """Raise UsageError for a user's file with the suffix of a trace, which must not be deleted for one."""
        for path in present:
            if path.suffix == SUFFIX and not is_trace(path):
                raise UsageError(f"{path} is not a detaudit trace; move it away, or record into a new folder")

    def finish(self) -> None:
        """Add the traces' sizes to the manifest. They tell a file that was cut later from a run that was killed."""
        sizes = {path.name: path.stat().st_size for path in sorted(self._path.parent.glob(f"*{SUFFIX}"))}
        write_atomically(self._path, json.dumps({**self._fields, "sizes": sizes}, indent=2) + "\n")


def files_of(folder: Path) -> list[Path]:
    return [*folder.glob(_MANIFESTS), *folder.glob(_WRITTEN), *folder.glob(f"*{SUFFIX}")]


def open_recording(folder: Path) -> Recording:
    """Read a recording's manifests. Raises UsageError if one is damaged, or a trace is missing or cut short."""
    if not folder.is_dir():
        raise UsageError(f"{folder}: no such folder; make a recording with `detaudit record -o {folder} train.py`")
    manifests = [_manifest(path) for path in sorted(folder.glob(_MANIFESTS))]
    if not manifests:
        raise UsageError(f"{folder} is not a recording: it has no recording.json")
    raise_own_failure(folder)
    for name, size in (item for manifest in manifests for item in manifest.get("sizes", {}).items()):
        path = folder / name
        if not path.is_file() or path.stat().st_size < size:
            raise UsageError(f"{path} is missing or cut short: it had {size:,} bytes; copy or record it again")
    first = manifests[0]
    return Recording(
        folder=folder,
        command=tuple(first["command"]),
        portable=first["portable"],
        depth=Depth(first.get("depth", Depth.OPS)),
        ops_from=first.get("ops_from"),
        clock=str(first.get("clock", "")),
        written=sorted(folder.glob(_WRITTEN)),
        finished=all("sizes" in each for each in manifests),
    )


def _manifest(path: Path) -> dict[str, Any]:
    try:
        fields = json.loads(path.read_bytes())
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from None
    except (ValueError, RecursionError):
        raise UsageError(f"{path} is cut short, or is not JSON") from None
    if not isinstance(fields, dict) or fields.get("format") != FORMAT:
        raise UsageError(f"{path} is not the manifest of a detaudit recording")
    if fields.get("version") != VERSION:
        raise UsageError(f"{path} has recording format {fields.get('version')}; this detaudit reads format {VERSION}")
    command, sizes = fields.get("command"), fields.get("sizes", {})
    sound = isinstance(command, list) and all(isinstance(word, str) for word in command)
    sound = sound and isinstance(sizes, dict) and all(isinstance(size, int) for size in sizes.values())
    sound = sound and fields.get("depth", Depth.OPS) in list(Depth) and isinstance(fields.get("ops_from"), int | None)
    if not sound or not isinstance(fields.get("portable"), bool):
        raise UsageError(f"{path} is damaged; record it again")
    return fields
