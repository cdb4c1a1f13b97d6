"""The auditor's side of keeping a program's uploads on this machine."""

import os
import shutil
from pathlib import Path

from detaudit.record.child_environment import with_startup
from detaudit.report.phrases import listing
from detaudit.trace import alarm
from detaudit.trace.names import REFUSAL, STORES, UPLOADS_FLAG, UPLOADS_VARIABLE, USED


class Uploads:
    """Sets up the runs so that experiment trackers stay offline, and reports what they would have uploaded."""

    def __init__(self, scratch: Path, *, allowed: bool) -> None:
        self._folder = scratch / "uploads"
        self._allowed = allowed
        (self._folder / USED).mkdir(parents=True)
        alarm.prepare(self._folder / REFUSAL)

    def begin(self, *, is_variant: bool = False) -> dict[str, str]:
        """Prepare for a new process, and return its environment variables."""
        if self._allowed:
            return {}
        stores = self._folder / STORES
        # A variant may resume what the first side has logged. Any other run starts with empty stores.
        if not is_variant:
            shutil.rmtree(stores, ignore_errors=True)
        wandb_mode = "disabled" if os.environ.get("WANDB_MODE") == "disabled" else "offline"
        return {
            UPLOADS_VARIABLE: str(self._folder),
            "PYTHONPATH": with_startup(os.environ.get("PYTHONPATH", "")),
            # These also reach a Python that starts without the hooks.
            "WANDB_MODE": wandb_mode,
            "WANDB_DATA_DIR": str(stores / "wandb"),
            "COMET_START_ONLINE": "0",
        }

    def refusal(self) -> str:
        """Return why the audit was stopped, if an upload is the reason."""
        return alarm.heard(self._folder / REFUSAL)

    def remarks(self) -> list[str]:
        trackers = sorted(os.listdir(self._folder / USED))
        if not trackers:
            return []
        return [
            f"{listing(trackers, 3)} ran offline, and what the runs logged was discarded; {UPLOADS_FLAG} lets it go out"
        ]
