"""Delivers the scripts that reproduce a differing op, which the recorder has left in a round's store."""

import shutil
from dataclasses import replace
from pathlib import Path

from detaudit.causes.pattern import short
from detaudit.causes.table import Cause
from detaudit.errors import DetauditError
from detaudit.files import shown_path
from detaudit.findings.drafts import Draft
from detaudit.trace.notes import Notes, ReproSaved


def with_repro(draft: Draft, notes: Notes, folder: Path) -> Draft:
    """Copy the draft's script and tensors into `folder` under an unused name, and return a draft that names it."""
    finding, places = draft.finding, {suspect.origin.site.place for suspect in draft.suspects}
    saved = [Path(note.path) for note in notes.of(ReproSaved) if note.site.place in places]
    saved = [path for path in saved if path.exists()]
    if finding.cause is not Cause.KERNEL or not saved:
        return draft
    name = f"repro_{short(finding.op or '').strip('_').replace('.', '_')}_{finding.phase}_{finding.line or 0}"
    stems = (folder / (f"{name}_{count}" if count > 1 else name) for count in range(1, 10_000))
    stem = next(stem for stem in stems if not any(stem.with_suffix(suffix).exists() for suffix in (".py", ".pt")))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for suffix in (".pt", ".py"):
            shutil.copyfile(saved[-1].with_suffix(suffix), stem.with_suffix(suffix))
    except OSError as error:
        raise DetauditError(f"cannot write to {folder}: {error.strerror}") from None
    return replace(draft, finding=replace(finding, repro=shown_path(str(stem.absolute().with_suffix(".py")))))
