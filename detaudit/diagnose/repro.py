"""Delivers the scripts that reproduce a differing op, which the recorder has left in a round's store."""

import shutil
from dataclasses import replace
from pathlib import Path

from detaudit.causes.pattern import op_name
from detaudit.causes.table import Cause
from detaudit.errors import DetauditError
from detaudit.files import shown_path
from detaudit.findings.drafts import Draft
from detaudit.trace.notes import Notes, ReproSaved

# The tensors are copied first, so that no script is left without them.
_SUFFIXES = (".pt", ".py")


def with_repro(draft: Draft, notes: Notes, folder: Path) -> Draft:
    """Copy the draft's script and tensors into `folder` under an unused name, and return a draft that names it."""
    finding = draft.finding
    places = {suspect.origin.site.place for suspect in draft.suspects}
    saved = [Path(note.path) for note in notes.of(ReproSaved) if note.site.place in places]
    saved = [path for path in saved if path.exists()]
    if finding.cause is not Cause.KERNEL or not saved:
        return draft
    op = op_name(finding.op or "").strip("_").replace(".", "_")
    stem = _unused_stem(folder, f"repro_{op}_{finding.phase}_{finding.line or 0}")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for suffix in _SUFFIXES:
            shutil.copyfile(saved[-1].with_suffix(suffix), stem.with_suffix(suffix))
    except OSError as error:
        raise DetauditError(f"cannot write to {folder}: {error.strerror}") from None
    script = stem.absolute().with_suffix(".py")
    return replace(draft, finding=replace(finding, repro=shown_path(str(script))))


def _unused_stem(folder: Path, name: str) -> Path:
    stem = folder / name
    count = 1
    while any(stem.with_suffix(suffix).exists() for suffix in _SUFFIXES):
        count += 1
        stem = folder / f"{name}_{count}"
    return stem
