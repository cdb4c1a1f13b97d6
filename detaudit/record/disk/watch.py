"""Follows what this process does to files, from now until it ends."""

import atexit
import json
import os
from contextlib import ExitStack
from pathlib import Path

from detaudit.record.disk.handles import Handles
from detaudit.record.disk.hooks import Hooks
from detaudit.record.disk.ledger import SETTINGS_VARIABLE, Settings
from detaudit.record.disk.native import Native
from detaudit.record.disk.reads import Reads
from detaudit.record.disk.writes import Writes
from detaudit.record.patching import when_imported


class Watch:
    current: "Watch | None" = None

    def __init__(self) -> None:
        self.writes = Writes(Settings(**json.loads(Path(os.environ[SETTINGS_VARIABLE]).read_text())))
        reads, self.handles = Reads(self.writes), Handles(self.writes)
        self.native = Native(self.writes, reads, self.handles)
        Hooks(self.writes, reads, self.handles).install()
        when_imported(ExitStack(), "safetensors", self.native.follow_safetensors)
        os.register_at_fork(after_in_child=self._forked)
        atexit.register(self._exiting)  # the first to be registered, so the last to run
        Watch.current = self

    def _forked(self) -> None:
        self.writes.ledger.forked()
        self.handles.forked()

    def _exiting(self) -> None:
        # Python would flush these files later, after they had been stamped.
        self.handles.flush()
        self.handles.exiting()
