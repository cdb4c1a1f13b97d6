"""The auditor's side of following files: what the runs changed, what they carried over, and where originals are."""

import json
import os
import secrets
import signal
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from detaudit.errors import RunError
from detaudit.files import shown_path
from detaudit.record.disk.ending import Ending
from detaudit.record.disk.ledger import EVERYONE, SETTINGS_VARIABLE, FileUse, Ledger, Settings, size_of, stamp
from detaudit.record.disk.originals import ORIGINALS_VARIABLE
from detaudit.record.disk.paths import PathKinds
from detaudit.report.phrases import count, listing
from detaudit.space import full_disk, is_full
from detaudit.trace import alarm
from detaudit.workloads.rewind import rewind

DEFAULT_LIMIT = 5 * 10**9
SLOW_SAVE_S = 10.0
MAX_TEXT = 10**7


def originals_root() -> str:
    state = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
    return os.path.realpath(os.path.expanduser(os.environ.get(ORIGINALS_VARIABLE) or f"{state}/detaudit/originals"))


class Footprint:
    """All that the runs of an audit have done to files."""

    def __init__(
        self,
        scratch: Path,
        working_folder: Path,
        limit: int | None,
        user_paths: Sequence[str],
        notice: Callable[[str], None],
    ) -> None:
        self._scratch, self._notice = scratch, notice
        self._settings_file, self._alarm = scratch / "files.json", scratch / "alarm"
        self.variables = {SETTINGS_VARIABLE: str(self._settings_file), alarm.ALARM_VARIABLE: str(self._alarm)}
        name = f"{time.strftime('%Y-%m-%d-%H%M%S')}-{secrets.token_hex(3)}"
        self.settings = Settings(
            ledger=str(scratch / "ledger.jsonl"),
            originals=os.path.join(originals_root(), name),
            limit=DEFAULT_LIMIT if limit is None else limit,
            own=[],
            working_folder=os.path.realpath(working_folder),
            user_paths=list(user_paths),
        )
        self.ledger = Ledger(self.settings.ledger)
        self.carried: tuple[str, ...] = ()
        self.carried_caches: tuple[str, ...] = ()
        self.texts: dict[str, int] = {}
        self._stayed: dict[str, str] = {}
        self._set_aside: list[tuple[str, str, int]] = []  # kept by a rewind, and so no originals
        self._told: set[str] = set()
        self._saving_since: dict[tuple[str, str], float] = {}
        Path(self.ledger.path).touch()
        alarm.prepare(self._alarm)

    def begin(self, own: Sequence[str] = (), *, follow_reads: bool) -> None:
        """Write the settings for a run, before its first process starts."""
        self.check()
        self.ledger.compact()
        changed = [path for path, entry in self.ledger.entries.items() if entry.after != entry.before]
        self.settings.run += 1
        self.settings.left = changed if follow_reads else []
        self.settings.own = [
            os.path.realpath(each) for each in (str(self._scratch), self.settings.originals, *own) if each
        ]
        self._settings_file.write_text(json.dumps(vars(self.settings)))

    def tell(self, *, waiting: bool = False) -> None:
        """Say where originals are kept, at once, in case detaudit is killed. With `waiting`, name slow saves too."""
        if os.path.isdir(f"{self.settings.originals}/1"):
            self._tell_once(f"keeping the originals of files that the runs change in {self.settings.originals}")
        for write in self._ending("").unfinished() if waiting else ():
            if time.monotonic() - self._saving_since.setdefault(write, time.monotonic()) > SLOW_SAVE_S:
                self._tell_once(f"waiting for the program to finish writing {shown_path(write[0])}")

    def let_finish(self, token: str, in_time: Callable[[], bool]) -> None:
        """Wait for the processes of a run that is over, and that may still be saving."""

        def goes_on() -> bool:
            self.tell(waiting=True)
            return in_time()

        ending = self._ending(token)
        uses: dict[str, str] = {FileUse.APPEND: FileUse.LOG, FileUse.TEXT: FileUse.STREAM}
        ending.reclassify(lambda writer: uses.get(writer.use, writer.use))
        ending.let_finish(EVERYONE, goes_on)
        ending.await_unfollowed(goes_on)

    def finish(self) -> None:
        """Sum up what a run wrote and read, after its last process has gone."""
        ledger = self.ledger
        with ledger.locked():
            for path in ledger.in_progress:
                entry = ledger.entries[path]
                if any(writer.use not in (FileUse.LOG, FileUse.APPEND) for writer in entry.writers.values()):
                    ledger.cut.add(path)
                entry.after, entry.unsure, entry.writers = stamp(path), True, {}
            ledger.in_progress.clear()
        self.texts = {
            path: zlib.crc32(data)
            for path, entry in ledger.entries.items()
            if entry.renewed_in == self.settings.run and not entry.cache and (data := _text(path))
        }
        read = {path: ledger.entries[path].cache for path in ledger.read}
        self.carried = tuple(sorted(path for path, cache in read.items() if not cache))
        self.carried_caches = tuple(sorted(set(filter(None, read.values()))))

    def is_carrying(self) -> bool:
        """Has the run that is under way read a file that an earlier one wrote?"""
        with self.ledger.locked():
            return any(not self.ledger.entries[path].cache for path in self.ledger.read)

    def alarm(self) -> str:
        return alarm.heard(self._alarm)

    def check(self) -> None:
        if message := self.alarm():
            raise RunError(message)

    def full_disk(self, *others: str) -> str:
        """Name a full disk, if there is one. It may have left a run that failed no room to say why."""
        written = sorted({os.path.dirname(path) for path in self.ledger.entries})
        return next((full_disk(each) for each in (str(self._scratch), *others, *written) if is_full(each)), "")

    def rewind(self, *, only_working_folder: bool = False) -> None:
        with uninterrupted(), self.ledger.locked():
            known = len(self.ledger.kept)
            self._stayed = dict(rewind(self.ledger, self.settings, only_working_folder))
            self._set_aside += self.ledger.kept[known:]

    def remarks(self) -> list[str]:
        remarks = [f"{shown_path(path)} was not put back: {reason}" for path, reason in self._stayed.items()]
        if len(remarks) > 5:
            remarks[4:] = [f"{len(remarks) - 4} more paths were not put back"]
        if cut := [path for path in sorted(self.ledger.cut) if not self._is_as_before(path)]:
            remarks.append(f"a run ended while it was still writing {_names(cut)}, which may be incomplete")
        if kept := [each for each in self.ledger.kept if each not in self._set_aside]:
            paths = list(dict.fromkeys(path for path, _, _ in kept))
            back = " (since put back)" if all(map(self._is_as_before, paths)) else ""
            where = f"the originals of {count(len(paths), 'file')} are kept in {self.settings.originals}"
            where = f"the original is kept as {kept[0][1]}" if len(kept) == 1 else where
            remarks.append(f"the runs changed {_names(paths)}{back}; {where}")
        if aside := list(dict.fromkeys(path for path, _, _ in self._set_aside)):
            remarks.append(
                f"someone else may also have written to {_names(aside)}; "
                f"what was there before it was put back is kept in {self.settings.originals}"
            )
        return remarks

    def _is_as_before(self, path: str) -> bool:
        entry = self.ledger.entries.get(path)
        return stamp(path) == (entry.before if entry else [])

    def _ending(self, token: str) -> Ending:
        return Ending(self.ledger, PathKinds(self.settings).is_followed, token)

    def _tell_once(self, text: str) -> None:
        if text not in self._told:
            self._told.add(text)
            self._notice(text)


def _text(path: str) -> bytes:
    """The content of a text file, and nothing for a binary one, which may hold times and random names."""
    with suppress(OSError):
        if 0 < size_of(stamp(path)) <= MAX_TEXT and b"\0" not in (data := Path(path).read_bytes()):
            return data
    return b""


def _names(paths: Sequence[str]) -> str:
    return listing([shown_path(path) for path in paths], 3)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Make a second Ctrl-C wait until the clean-up after the first is done."""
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
