"""Words the sentences that tell the user what became of their files."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence

from detaudit.disk.restore.folder_copy import FolderCopy
from detaudit.disk.restore.outputs import KeptOutputs
from detaudit.disk.restore.recovery import Recovered
from detaudit.disk.restore.restoring import Unrestored
from detaudit.disk.supervisor import Supervisor
from detaudit.files import shown_path
from detaudit.report.phrases import count, listing

MAX_REMARKS_OF_ONE_KIND = 5
MAX_REASONS_FOR_UNSEEN_CHANGES = 3
MAX_NAMES_IN_REMARK = 3


class Notices:
    """Shows sentences while the audit runs, and keeps those that the report should repeat."""

    def __init__(self, show: Callable[[str], None]) -> None:
        self.remarks: list[str] = []
        self._show = show
        self._shown: set[str] = set()

    def tell_and_remark(self, text: str) -> None:
        self.remarks.append(text)
        self._show(text)

    def tell_once(self, text: str) -> None:
        if text not in self._shown:
            self._shown.add(text)
            self._show(text)


def of_audit(supervisor: Supervisor) -> list[str]:
    """Return remarks on all that the runs so far have changed and that is not as it was."""
    keeper = supervisor.keeper
    remarks = _of_unrestored(keeper.paths.unrestored)
    remarks += list(supervisor.reasons_for_unseen_changes)[:MAX_REASONS_FOR_UNSEEN_CHANGES]
    if supervisor.folder_copy:
        remarks += _of_folder_copy(supervisor.folder_copy, keeper.originals.folder)
    if not keeper.restores:
        if unfinished := list(supervisor.unfinished_files):
            remarks.append(f"a run ended while it was still writing {_names(unfinished)}, which may be incomplete")
        if originals := keeper.paths.kept_originals():
            remarks.append(_of_kept_originals(originals, keeper.originals.folder))
    return remarks


def of_recovery(recovered: Recovered) -> list[str]:
    """Return remarks on the cleanup after an earlier audit that was killed."""
    remarks = []
    if recovered.restored:
        remarks.append(f"put back {_names(recovered.restored)}, which an audit that was killed had left changed")
    for remark in _of_unrestored(recovered.unrestored):
        remarks.append(f"after an earlier audit was killed, {remark}")
    for path, copy in list(recovered.set_aside.items())[:MAX_REMARKS_OF_ONE_KIND]:
        remarks.append(f"someone else may have written {shown_path(path)}; what it held is kept as {copy}")
    return remarks


def of_fallback(reason: str, folder_copy: FolderCopy | None) -> str:
    """Return the remark on what is unprotected when the kernel does not report changes."""
    followed = f"only Python's own changes to files are followed, since {reason}"
    if folder_copy is None:
        return f"{followed}; what native code or another program overwrites has no kept original"
    unprotected = "outside that folder"
    if folder_copy.unprotected:
        unprotected += f", or in {_names(folder_copy.unprotected)}"
    return (
        f"{followed}. The working folder was copied first, so do not edit it during the audit. Unprotected: what "
        f"native code or another program changes {unprotected}. New files of theirs may stay"
    )


def of_unexplained_read(paths: Sequence[str]) -> str:
    return (
        f"a run read {_names(paths)}, which appeared during an earlier run. It was not seen who made that, so it "
        "cannot be removed, and the runs did not start alike. Audit again to take it as an input, or have the program "
        "make it anew each time"
    )


def of_outputs(outputs: KeptOutputs) -> str:
    folder = shown_path(str(outputs.folder))
    if outputs.file_count == 0:
        return f"the runs left no file to keep in {folder}"
    return f"what the first run wrote, and each file of a later run that differs, is kept in {folder}"


def _of_unrestored(unrestored: Mapping[str, Unrestored]) -> list[str]:
    """Return remarks on the paths that were not put back. Those with a kept original come first."""
    # A folder stays because of what is in it, so only its contents are named.
    folders = {os.path.dirname(path) for path in unrestored}
    paths = [path for path in unrestored if path not in folders]
    paths.sort(key=lambda path: not unrestored[path].original)
    if len(paths) <= MAX_REMARKS_OF_ONE_KIND:
        return [_of_unrestored_path(path, unrestored[path]) for path in paths]
    named = paths[: MAX_REMARKS_OF_ONE_KIND - 1]
    rest = paths[len(named) :]
    remarks = [_of_unrestored_path(path, unrestored[path]) for path in named]
    about_rest = f"{len(rest):,} more paths were not put back"
    if any(unrestored[path].original for path in rest):
        about_rest += "; their originals are kept beside those"
    return [*remarks, about_rest]


def _of_unrestored_path(path: str, unrestored: Unrestored) -> str:
    remark = f"{shown_path(path)} was not put back: {unrestored.reason}"
    if unrestored.original:
        remark += f"; the original is kept as {unrestored.original}"
    return remark


def _of_kept_originals(originals: Mapping[str, str], originals_folder: str) -> str:
    """Return the remark that says where the originals are, for runs whose files are not put back."""
    if len(originals) == 1:
        [(path, original)] = originals.items()
        return f"the program changed {shown_path(path)}; the original is kept as {original}"
    where = f"the originals of {count(len(originals), 'file')} are kept in {originals_folder}"
    return f"the program changed {_names(originals)}; {where}"


def _of_folder_copy(folder_copy: FolderCopy, originals_folder: str) -> list[str]:
    """Return remarks on the changes that only the copy of the working folder showed."""
    remarks = []
    if unexplained := [path for path in folder_copy.unexplained if os.path.lexists(path)]:
        remarks.append(f"{_names(unexplained)} appeared during a run and stayed, since no run was seen to make that")
    if folder_copy.set_aside:
        remarks.append(
            f"it was not seen who changed {_names(folder_copy.set_aside)}; what was there before it was put back is "
            f"kept in {originals_folder}"
        )
    return remarks


def _names(paths: Iterable[str]) -> str:
    return listing([shown_path(path) for path in paths], MAX_NAMES_IN_REMARK)
