"""The auditor's side of following files: what the runs changed, what they carried over, and where originals are."""

import json
import os
import secrets
import signal
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from detaudit.diagnose.findings import shown_path
from detaudit.errors import RunError
from detaudit.record.disk import alarm
from detaudit.record.disk.ledger import SETTINGS_VARIABLE, Ledger, Settings, stamp
from detaudit.record.disk.originals import ORIGINALS_VARIABLE
from detaudit.report.phrases import count, listing
from detaudit.workloads.rewind import rewind

DEFAULT_LIMIT = 5 * 10**9


def originals_root() -> str:
    state = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
    return os.path.realpath(os.path.expanduser(os.environ.get(ORIGINALS_VARIABLE) or f"{state}/detaudit/originals"))


class Footprint:
    def __init__(self, scratch: Path, working_folder: Path, limit: int | None, user_paths: Sequence[str] = ()) -> None:
        self._settings_file, self._alarm = scratch / "files.json", scratch / "alarm"
        self.variables = {SETTINGS_VARIABLE: str(self._settings_file), alarm.ALARM_VARIABLE: str(self._alarm)}
        root = originals_root()
        self.settings = Settings(
            ledger=str(scratch / "ledger.jsonl"),
            originals=os.path.join(root, f"{time.strftime('%Y-%m-%d-%H%M%S')}-{secrets.token_hex(3)}"),
            limit=DEFAULT_LIMIT if limit is None else limit,
            own=[],
            working_folder=os.path.realpath(working_folder),
            user_paths=list(user_paths),
        )
        self._own = [os.path.realpath(scratch), self.settings.originals]
        self.ledger = Ledger(self.settings.ledger)
        self.carried: tuple[str, ...] = ()
        self.carried_caches: tuple[str, ...] = ()
        self.cut: set[str] = set()  # files that were open when their process was ended
        self._stayed: dict[str, str] = {}
        Path(self.ledger.path).touch()
        alarm.prepare(self._alarm)

    def begin(self, own: Sequence[str] = (), *, follow_reads: bool) -> None:
        """Before the first process of a run starts."""
        self.check()
        self.ledger.compact()
        changed = [path for path, entry in self.ledger.entries.items() if entry.after != entry.before]
        self.settings.run += 1
        self.settings.left = changed if follow_reads else []
        self.settings.own = [*self._own, *map(os.path.realpath, filter(None, own))]
        self._settings_file.write_text(json.dumps(vars(self.settings)))

    def finish(self) -> None:
        """After its last process has gone."""
        ledger = self.ledger
        with ledger.locked():
            for path in ledger.in_progress:
                entry = ledger.entries[path]
                entry.after, entry.unsure, entry.writers = stamp(path), True, {}
            ledger.in_progress.clear()
        read = {path: ledger.entries[path].cache for path in ledger.read}
        self.carried = tuple(sorted(path for path, cache in read.items() if not cache))
        self.carried_caches = tuple(sorted(set(filter(None, read.values()))))

    def alarm(self) -> str:
        return alarm.heard(self._alarm)

    def check(self) -> None:
        if message := self.alarm():
            raise RunError(message)

    def rewind(self) -> None:
        with uninterrupted(), self.ledger.locked():
            self._stayed = dict(rewind(self.ledger, self.settings))

    def remarks(self) -> list[str]:
        remarks = [f"{shown_path(path)} was not put back: {reason}" for path, reason in self._stayed.items()]
        if len(remarks) > 5:
            remarks[4:] = [f"{len(remarks) - 4} more paths were not put back"]
        if self.cut:
            names = listing([shown_path(path) for path in sorted(self.cut)], 3)
            remarks.append(f"the program was ended with {names} still open, after waiting for it to finish")
        if kept := list(dict.fromkeys(path for path, _, _ in self.ledger.kept)):
            one = len(self.ledger.kept) == 1
            where = f"the original is kept as {self.ledger.kept[0][1]}" if one else None
            where = where or f"the originals of {count(len(kept), 'file')} are kept in {self.settings.originals}"
            remarks.append(f"the program changed {listing([shown_path(path) for path in kept], 3)}; {where}")
        return remarks


@contextmanager
def uninterrupted() -> Iterator[None]:
    """A second Ctrl-C waits until the clean-up after the first is done."""
    received: list[int] = []
    try:
        endings = [each for each in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if callable(signal.getsignal(each))]
        handlers = {each: signal.signal(each, lambda number, _: received.append(number)) for each in endings}
    except ValueError:  # only the main thread gets signals
        handlers = {}
    try:
        yield
    finally:
        for each, handler in handlers.items():
            signal.signal(each, handler)
    if received:
        signal.raise_signal(received[0])
