"""Ends a run between two steps: after `--steps`, or once the auditor has seen enough of it."""

import sys
import time
from collections.abc import Callable
from pathlib import Path

from detaudit.record.disk.watch import DiskWatch
from detaudit.record.log.event_log import EventLog
from detaudit.trace import signals
from detaudit.trace.names import STOPPED
from detaudit.trace.plan import RecordRun

WAIT_FOR_RANKS_S = 20.0


class LoopEnded(BaseException):
    """Raised to end the loop of a model early."""


class Stops:
    def __init__(self, log: EventLog, finish: Callable[..., None]) -> None:
        self._log, self._finish = log, finish

    def after(self, steps: int) -> None:
        """End the run here if it is to make no more than `steps` steps."""
        log = self._log
        asked = log.plan.setup.steps is not None and steps >= log.plan.setup.steps
        if not asked and not self._is_enough(steps):
            return
        self._finish(stopped=True, early=not asked)
        if not log.plan.is_script:
            raise LoopEnded
        self._wait_for_other_ranks()
        if DiskWatch.current:
            DiskWatch.current.ending.stop()
        raise SystemExit(0)

    def _is_enough(self, steps: int) -> bool:
        """Return whether the auditor needs no more steps. All ranks agree on the last one through a signal."""
        run = self._log.run
        if isinstance(run.plan.kind, RecordRun):
            return False
        until = run.stops.get(self._log.identity.name(), run.until) if run.stops else run.until
        if until is not None and steps >= until:
            return True
        # Another rank may have begun the next step already.
        asked = signals.received(run.folder, signals.STOP) is not None
        return asked and steps >= signals.send(run.folder, signals.UNTIL, steps + (_ranks() > 1))

    def _wait_for_other_ranks(self) -> None:
        """Wait until every rank has stopped, since leaving early would break the last collective of a slower one."""
        folder = Path(self._log.run.folder)
        (folder / f"{self._log.identity.name()}{STOPPED}").touch()
        deadline = time.monotonic() + WAIT_FOR_RANKS_S
        while len(list(folder.glob(f"*{STOPPED}"))) < _ranks() and time.monotonic() < deadline:
            time.sleep(0.02)


def _ranks() -> int:
    distributed = sys.modules["torch.distributed"]
    return int(distributed.get_world_size()) if distributed.is_available() and distributed.is_initialized() else 1
