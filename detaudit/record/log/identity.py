"""Names this process in a way that is the same in every run."""

import os
import re
import sys

from detaudit.trace.events import Header
from detaudit.trace.names import LAUNCH_VARIABLE, PARENT_VARIABLE


class Identity:
    """The name of a process, such as `main`, `rank1` or `main.Process-2`, and how it was started."""

    def __init__(self, in_script: bool) -> None:
        self._in_script = in_script
        # This is the name of the process that started this one.
        self.parent = os.environ.get(PARENT_VARIABLE) if in_script else None
        # The launch lists the lines that started this process. It tells the process from others of its name.
        self.launch = os.environ.get(LAUNCH_VARIABLE, "")
        # The rank is kept for a header that is written when the process group is already gone.
        self.rank: int | None = None
        self._forked = False
        self._name: str | None = None

    def name(self) -> str:
        """Return the name. The first call settles it, so call this as late as possible."""
        if self._name is None:
            self._name = self.guess_name()
        return self._name

    def key(self) -> tuple[str, str]:
        """Return what names this process in every run, and is unlike that of any other process of the run."""
        return self.name(), self.launch

    def guess_name(self) -> str:
        """Return the name as far as it is known now, without settling it."""
        own_name = _multiprocessing_name()
        if own_name == "MainProcess":
            rank = os.environ.get("RANK", "") if self._in_script else ""
            # A process that a rank has started inherits the variable.
            is_child_of_rank = (self.parent or "").startswith("rank")
            if rank.isdigit() and not is_child_of_rank:
                return f"rank{rank}"
            own_name = "fork" if self._forked else "child"
        if not self.parent:
            return "main"
        fit_for_a_file = re.sub(r"[^A-Za-z0-9-]", "_", own_name)[:40]
        return f"{self.parent}.{fit_for_a_file}"

    def header(self) -> Header:
        rank = current_rank() if self.rank is None else self.rank
        return Header(process=self.name(), rank=rank, pid=os.getpid(), launch=self.launch)

    def forked(self, launch: str) -> None:
        """In a forked child, take on a new identity below the parent's."""
        self.parent = self._name
        self.launch = launch
        self._forked = True
        self._name = None
        self.rank = None


def current_rank() -> int | None:
    """Return this process's rank in its process group, or else the one that its launcher gave it."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and hasattr(distributed, "get_rank") and distributed.is_initialized():
        return int(distributed.get_rank())
    rank = os.environ.get("RANK", "")
    return int(rank) if rank.isdigit() else None


def _multiprocessing_name() -> str:
    """Return the name that multiprocessing gives by default. One that the program chose may hold a pid or the time."""
    processes = sys.modules.get("multiprocessing.process")
    current = processes.current_process() if processes else None
    if current is None or not current._identity:
        return "MainProcess"
    number = ":".join(map(str, current._identity))
    if re.fullmatch(f"[A-Za-z]+-{number}", current.name):
        return str(current.name)
    return f"Process-{number}"
