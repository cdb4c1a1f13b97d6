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

_LONGEST_WAIT_FOR_RANKS_S = 20.0
_POLL_S = 0.02


class LoopEnded(BaseException):
    """Raised to end the loop of a model early."""


class Stops:
    def __init__(self, log: EventLog, finish: Callable[..., None]) -> None:
        self._log = log
        self._finish = finish

    def after(self, steps: int) -> None:
        """End the run here if it is to make no more than `steps` steps."""
        plan = self._log.plan
        is_at_users_limit = plan.setup.steps is not None and steps >= plan.setup.steps
        if not is_at_users_limit and not self._auditor_has_enough(steps):
            return
        self._finish(stopped=True, early=not is_at_users_limit)
        if not plan.owns_process:
            raise LoopEnded
        self._wait_for_other_ranks()
        if DiskWatch.current:
            DiskWatch.current.ending.stop()
        raise SystemExit(0)

    def _auditor_has_enough(self, steps: int) -> bool:
        """Return whether the auditor needs no more steps, by what it said before the run or has signalled since."""
        run = self._log.run
        if isinstance(run.plan.kind, RecordRun):
            return False
        planned_steps = run.until
        # Asking for the name of the process settles it, so that is done only if needed.
        if run.stops:
            planned_steps = run.stops.get(self._log.identity.name(), run.until)
        if planned_steps is not None and steps >= planned_steps:
            return True
        if signals.received(run.folder, signals.STOP) is None:
            return False
        # The first rank to come here sets the number of steps for all. Another may have begun the next step already.
        proposed_steps = steps + 1 if _world_size() > 1 else steps
        agreed_steps = signals.send(run.folder, signals.UNTIL, proposed_steps)
        return steps >= agreed_steps

    def _wait_for_other_ranks(self) -> None:
        """Wait until every rank has stopped, since leaving early would break the last collective of a slower one."""
        folder = Path(self._log.run.folder)
        (folder / f"{self._log.identity.name()}{STOPPED}").touch()
        deadline = time.monotonic() + _LONGEST_WAIT_FOR_RANKS_S
        while _stopped_processes(folder) < _world_size() and time.monotonic() < deadline:
            time.sleep(_POLL_S)


def _stopped_processes(folder: Path) -> int:
    return len(list(folder.glob(f"*{STOPPED}")))


def _world_size() -> int:
    distributed = sys.modules["torch.distributed"]
    if distributed.is_available() and distributed.is_initialized():
        return int(distributed.get_world_size())
    return 1
