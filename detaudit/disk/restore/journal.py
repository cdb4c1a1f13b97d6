"""Writes down each path before a run changes it, so that a later audit can recover after a crash.

The file has a header, and then a line of JSON for each update of an entry. The last line for a path counts. A later
version of detaudit may have to read it, so the names of the fields of `JournalEntry` are part of its format.
"""

import fcntl
import json
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import IO, Any

from detaudit.disk.stamps import ABSENT, FILE, Attributes, Stamp

JOURNAL_NAME = "journal.jsonl"
FORMAT = 1
# An entry keeps several states, since a few processes may each have a call under way.
_MAX_EARLIER_STATES = 8


@dataclass(kw_only=True)
class JournalEntry:
    """A path that a run has changed, or has at least tried to.

    The kernel reports a call but not its outcome. So an entry lists the states that the runs may have left, and any
    other state is someone else's work.
    """

    # Restoring goes back to this state and these attributes.
    before: Stamp
    attributes: Attributes
    states: list[Stamp] = field(default_factory=list)
    # The original is kept as a copy of its content, as a hard link to the file itself, or both. These are their paths.
    copy: str = ""
    link: str = ""
    # The runs have the file open for writing this many times.
    writers: int = 0
    # Someone else has written to the file as well.
    is_shared: bool = False
    # A change to the path during a run may be anyone's, since nobody announced one.
    is_unsure: bool = False
    has_new_attributes: bool = False
    # The path has a random name, so no later run will look for it.
    is_private: bool = False

    def expect(self, state: Stamp) -> None:
        """Add a state in which the runs may leave the path."""
        earlier = [other for other in self.states if other != state]
        self.states = [*earlier[-_MAX_EARLIER_STATES:], state]

    def state_for(self, found: Stamp) -> Stamp | None:
        """Return a state of the runs' that explains what was found, or None if someone else has changed the path."""
        covering = [state for state in self.states if state.covers(found)]
        if not covering:
            return None
        for state in covering:
            if state.is_wildcard:
                return state
        return found

    def is_ours(self, found: Stamp) -> bool:
        """Return whether what was found at the path is the work of the runs alone."""
        return not self.is_shared and self.state_for(found) is not None

    def settle(self, found: Stamp) -> None:
        """Note that the runs have stopped writing to the file, so that a further change to it is someone else's."""
        if found.kind == FILE and self.state_for(found):
            self.drop_wildcards()
            self.expect(found)

    def drop_wildcards(self) -> None:
        self.states = [state for state in self.states if not state.is_wildcard]

    @property
    def has_wildcards(self) -> bool:
        return any(state.is_wildcard for state in self.states)

    @property
    def is_new(self) -> bool:
        return self.before == ABSENT

    @property
    def kept(self) -> str:
        """The path of the original's content, or an empty string."""
        return self.copy or self.link


class Journal:
    """The entries, and a file with a line for each change to one. The file is locked while its audit lives."""

    def __init__(self, folder: str, working_folder: str, *, is_written: bool) -> None:
        self.entries: dict[str, JournalEntry] = {}
        self.path = os.path.join(folder, JOURNAL_NAME)
        self._header = {"format": FORMAT, "host": os.uname().nodename, "folder": working_folder}
        self._is_written = is_written
        self._file: IO[str] | None = None

    def write(self, paths: Iterable[str], *, durably: bool = False) -> None:
        """Append the entries of these paths to the file.

        Raises OSError only with `durably`, when the lines must survive a power cut. Others only tell what to tidy up.
        """
        if not self._is_written:
            return
        try:
            file = self._file or self._rewrite()
            file.writelines(_line(path, self.entries.get(path)) for path in paths)
            file.flush()
            if durably:
                os.fsync(file.fileno())
        except OSError:
            if durably:
                raise

    def compact(self) -> None:
        """Drop the lines that no longer matter, or the whole file if there are no entries."""
        if self._file is None:
            return
        if self.entries:
            with suppress(OSError):
                self._rewrite()
            return
        with suppress(OSError):
            os.unlink(self.path)
        self._close()

    def _rewrite(self) -> IO[str]:
        """Write the whole journal to a new file, put that in place of the old one, and return it."""
        folder = os.path.dirname(self.path)
        os.makedirs(folder, mode=0o700, exist_ok=True)
        # The file gets its name only once it is locked, or another audit could take it for an abandoned one.
        draft = open(f"{self.path}.new", "w")  # noqa: SIM115
        try:
            fcntl.flock(draft, fcntl.LOCK_EX)
            draft.write(json.dumps(self._header))
            draft.writelines(_line(path, entry) for path, entry in self.entries.items())
            draft.flush()
            if any(entry.kept for entry in self.entries.values()):
                os.fsync(draft.fileno())
            os.rename(draft.name, self.path)
        except OSError:
            os.unlink(draft.name)
            draft.close()
            raise
        self._close()
        self._file = draft
        return draft

    def _close(self) -> None:
        # Closing may fail on a full disk.
        with suppress(OSError):
            if self._file:
                self._file.close()
        self._file = None


def read_journal(file: IO[str]) -> tuple[dict[str, Any], dict[str, JournalEntry]]:
    """Return the header and the entries. A line that a crash cut short is skipped: its change never happened."""
    header = json.loads(file.readline())
    latest_fields = {}
    for line in file:
        try:
            path, fields = json.loads(line)
        except ValueError:
            continue
        latest_fields[path] = fields
    entries = {path: _entry_from(fields) for path, fields in latest_fields.items() if fields}
    return header, entries


def _line(path: str, entry: JournalEntry | None) -> str:
    """Return the line for an entry. Without one, the line says that the path's entry has been dropped."""
    fields = vars(entry) if entry else None
    # The newline comes first, to end a line that a full disk has cut short.
    return "\n" + json.dumps([path, fields])


def _entry_from(fields: dict[str, Any]) -> JournalEntry:
    entry = JournalEntry(**fields)
    entry.before = Stamp(*entry.before)
    entry.attributes = Attributes(*entry.attributes)
    entry.states = [Stamp(*state) for state in entry.states]
    return entry
