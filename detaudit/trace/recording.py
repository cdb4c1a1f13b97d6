"""A recording is a folder that keeps the traces of one run, with a manifest for each node."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from detaudit.errors import UsageError
from detaudit.files import check_path, write_atomically
from detaudit.migrations.formats import DAMAGE, MANIFEST
from detaudit.trace.names import FAILED, STOPPED, SUFFIX, UNRECORDED
from detaudit.trace.plan import Depth, Plan, RecordRun
from detaudit.trace.reader import is_trace, raise_own_failure

FORMAT = "detaudit-recording"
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
    # These files hold the hashes of the output, one for each node. If there are none, only the traces are compared.
    written: list[Path]
    # The program came to its end, or was stopped by --steps.
    finished: bool


class Manifest:
    """The manifest of a recording that is being made."""

    def __init__(self, folder: Path, command: Sequence[str], node: str | None, plan: Plan, clock: str) -> None:
        if node is not None and not re.fullmatch(r"[A-Za-z0-9_-]{1,40}", node):
            raise UsageError("--node takes up to 40 letters, digits, `-` and `_`")
        suffix = f".{node}.json" if node else ".json"
        self._path = folder / f"recording{suffix}"
        self._node = node
        # The hashes of what the run prints and writes belong in this file.
        self.written = folder / f"written{suffix}"
        ops_from = plan.zoom.since if plan.zoom else None
        self._fields = {
            "format": FORMAT,
            "version": MANIFEST.version,
            "command": list(command),
            "portable": isinstance(plan.kind, RecordRun) and plan.kind.portable,
            "depth": plan.depth,
            "ops_from": ops_from,
            "clock": clock,
        }

    def begin(self, overwrite: bool) -> None:
        """Write the manifest. Raises UsageError if the folder cannot take a new recording."""
        folder = self._path.parent
        check_path(self._path, "-o")
        present = sorted(folder.iterdir()) if folder.is_dir() else []
        has_manifest = any(path.match(_MANIFESTS) for path in present)
        if present and not has_manifest and not self._node:
            raise UsageError(f"{folder} holds other files; record into an empty or new folder")
        if overwrite and self._node:
            raise UsageError("--overwrite would remove the other nodes' traces; record into a new folder")
        if overwrite:
            _remove_recording(folder, present)
        elif self._is_taken(present):
            raise UsageError(f"{folder} already holds a recording; choose another folder, or pass --overwrite")
        write_atomically(self._path, json.dumps(self._fields, indent=2) + "\n")
        (folder / CLOCK).mkdir(exist_ok=True)

    def _is_taken(self, present: list[Path]) -> bool:
        """Return whether the folder holds a recording that this one may not join. Only nodes share a folder."""
        if not self._node:
            return bool(present)
        return self._path.exists() or self._path.with_name("recording.json").exists()

    def finish(self) -> None:
        """Add the traces' sizes to the manifest. They tell a file that was cut later from a run that was killed."""
        sizes = {path.name: path.stat().st_size for path in sorted(self._path.parent.glob(f"*{SUFFIX}"))}
        write_atomically(self._path, json.dumps({**self._fields, "sizes": sizes}, indent=2) + "\n")


def _remove_recording(folder: Path, present: list[Path]) -> None:
    """Delete a recording's files. Raises UsageError first if a file of the user's could be taken for a trace."""
    for path in present:
        if path.suffix == SUFFIX and not is_trace(path):
            raise UsageError(f"{path} is not a detaudit trace; move it away, or record into a new folder")
    for path in present:
        if path.match(_MANIFESTS) or path.suffix in (SUFFIX, STOPPED, UNRECORDED, FAILED):
            path.unlink()
    for path in (*folder.glob(_WRITTEN), *folder.glob(f"{CLOCK}/*")):
        path.unlink()


def files_of(folder: Path) -> list[Path]:
    """Return the manifests, hashes and traces of the recording in a folder."""
    return [*folder.glob(_MANIFESTS), *folder.glob(_WRITTEN), *folder.glob(f"*{SUFFIX}")]


def open_recording(folder: Path) -> Recording:
    """Read a recording's manifests. Raises UsageError if one is damaged, or a trace is missing or cut short."""
    if not folder.is_dir():
        raise UsageError(f"{folder}: no such folder; make a recording with `detaudit record -o {folder} train.py`")
    manifests = [_read_manifest(path) for path in sorted(folder.glob(_MANIFESTS))]
    if not manifests:
        raise UsageError(f"{folder} is not a recording: it has no recording.json")
    raise_own_failure(folder)
    for manifest in manifests:
        _check_sizes(folder, manifest.get("sizes", {}))
    first = manifests[0]
    return Recording(
        folder=folder,
        command=tuple(first["command"]),
        portable=first["portable"],
        depth=Depth(first["depth"]),
        ops_from=first["ops_from"],
        clock=first["clock"],
        written=sorted(folder.glob(_WRITTEN)),
        finished=all("sizes" in manifest for manifest in manifests),
    )


def _check_sizes(folder: Path, sizes: dict[str, int]) -> None:
    for name, size in sizes.items():
        path = folder / name
        if not path.is_file() or path.stat().st_size < size:
            raise UsageError(f"{path} is missing or cut short: it had {size:,} bytes; copy or record it again")


def _read_manifest(path: Path) -> dict[str, Any]:
    """Return the valid fields of a manifest, in the current form."""
    try:
        fields = json.loads(path.read_bytes())
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from None
    except (ValueError, RecursionError):
        raise UsageError(f"{path} is cut short, or is not JSON") from None
    if not isinstance(fields, dict) or fields.get("format") != FORMAT:
        raise UsageError(f"{path} is not the manifest of a detaudit recording")
    version = fields.get("version")
    if not MANIFEST.knows(version):
        raise UsageError(f"{path} has recording format {version}; this detaudit reads format {MANIFEST.version}")
    with suppress(*DAMAGE):
        manifest = MANIFEST.upgraded(fields, version)
        if _is_valid(manifest):
            return manifest
    raise UsageError(f"{path} is damaged; record it again")


def _is_valid(manifest: dict[str, Any]) -> bool:
    """Return whether each field has the right type. A damaged manifest may raise one of `DAMAGE` instead."""
    checks = [
        isinstance(manifest["command"], list),
        all(isinstance(word, str) for word in manifest["command"]),
        all(isinstance(size, int) for size in manifest.get("sizes", {}).values()),
        isinstance(manifest["portable"], bool),
        manifest["depth"] in list(Depth),
        isinstance(manifest["ops_from"], int | None),
        isinstance(manifest["clock"], str),
    ]
    return all(checks)
