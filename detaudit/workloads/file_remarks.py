"""The sentences that tell the user what became of their files."""

import os
from collections.abc import Iterable, Mapping, Sequence

from detaudit.disk.keeping.copies import FolderCopy
from detaudit.disk.keeping.outputs import KeptOutputs
from detaudit.disk.keeping.recovery import Recovered
from detaudit.disk.keeping.restoring import Stayed
from detaudit.files import shown_path
from detaudit.report.phrases import count, listing

MOST_LISTED = 5


def of_stayed(stayed: Mapping[str, Stayed]) -> list[str]:
    """Return remarks on the paths that were not put back."""
    # A folder stays because of what is in it, so only its contents are named.
    folders = {os.path.dirname(path) for path in stayed}
    paths = sorted((path for path in stayed if path not in folders), key=lambda path: not stayed[path].original)
    remarks = []
    for path in paths:
        reason, original = stayed[path]
        where = f"; the original is kept as {original}" if original else ""
        remarks.append(f"{shown_path(path)} was not put back: {reason}{where}")
    if len(remarks) > MOST_LISTED:
        rest = paths[MOST_LISTED - 1 :]
        where = "; their originals are kept beside those" if any(stayed[path].original for path in rest) else ""
        remarks[MOST_LISTED - 1 :] = [f"{len(rest):,} more paths were not put back{where}"]
    return remarks


def of_recovery(recovered: Recovered) -> list[str]:
    """Return remarks on the cleanup after an earlier audit that was killed."""
    remarks = [f"after an earlier audit was killed, {remark}" for remark in of_stayed(recovered.stayed)]
    if recovered.restored:
        remarks.insert(0, f"put back {_names(recovered.restored)}, which an audit that was killed had left changed")
    for path, place in list(recovered.set_aside.items())[:MOST_LISTED]:
        remarks.append(f"someone else may have written {shown_path(path)}; what it held is kept as {place}")
    return remarks


def of_lasting(cut: Sequence[str], originals: Mapping[str, str], folder: str) -> list[str]:
    """Return remarks for runs whose files are not put back. `cut` has the files that were left half written."""
    remarks = []
    if cut:
        remarks.append(f"a run ended while it was still writing {_names(cut)}, which may be incomplete")
    if len(originals) == 1:
        ((path, original),) = originals.items()
        remarks.append(f"the program changed {shown_path(path)}; the original is kept as {original}")
    elif originals:
        where = f"the originals of {count(len(originals), 'file')} are kept in {folder}"
        remarks.append(f"the program changed {_names(originals)}; {where}")
    return remarks


def of_fallback(reason: str, copy: FolderCopy | None) -> str:
    """Return the remark on what is unprotected when the kernel does not report changes."""
    heard = f"only Python's own changes to files are followed, since {reason}"
    if copy is None:
        return f"{heard}; what native code or another program overwrites has no kept original"
    inside = f", or in {_names(copy.unprotected)}" if copy.unprotected else ""
    return (
        f"{heard}. The working folder was copied first, so do not edit it during the audit. Unprotected: what native "
        f"code or another program changes outside that folder{inside}. New files of theirs may stay"
    )


def of_copy(copy: FolderCopy, folder: str) -> list[str]:
    """Return remarks on the changes that only the copy of the working folder showed."""
    remarks = []
    if unclaimed := [path for path in copy.unclaimed if os.path.lexists(path)]:
        remarks.append(f"{_names(unclaimed)} appeared during a run and stayed, since no run was seen to make that")
    if copy.set_aside:
        remarks.append(
            f"it was not seen who changed {_names(copy.set_aside)}; what was there before it was put back is kept in "
            f"{folder}"
        )
    return remarks


def of_unclaimed_read(paths: Sequence[str]) -> str:
    return (
        f"a run read {_names(paths)}, which appeared during an earlier run. It was not seen who made that, so it "
        "cannot be removed, and the runs did not start alike. Audit again to take it as an input, or have the program "
        "make it anew each time"
    )


def of_outputs(outputs: KeptOutputs) -> str:
    folder = shown_path(str(outputs.folder))
    if not outputs.count:
        return f"the runs left no file to keep in {folder}"
    return f"what the first run wrote, and each file of a later run that differs, is kept in {folder}"


def _names(paths: Iterable[str]) -> str:
    return listing([shown_path(path) for path in paths], 3)
