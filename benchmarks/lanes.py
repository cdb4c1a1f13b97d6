"""Runs jobs side by side until a deadline, and kills what hangs with all that it has started."""

import json
import os
import secrets
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from detaudit import processes

ROWS = "GPU_CHECK_ROWS"  # names the file to which a job appends its rows
# An audit gives its own runs a new `MARKER`. This longer name outlives that, and `kill_all` finds it too.
MARKER = f"GPU_CHECK_{processes.MARKER}"
Row = dict[str, Any]


def tell(item: str, **fields: Any) -> None:
    """In a job, say that `item` has begun or has more to show, or with an `outcome`, how it ended."""
    with open(os.environ[ROWS], "a") as file:
        file.write(json.dumps({"item": item, **fields}) + "\n")


@dataclass(frozen=True)
class Job:
    """A command that works through its items, which are its last arguments."""

    command: tuple[str, ...]
    items: tuple[str, ...]


@dataclass
class _Running:
    job: Job
    token: str
    process: subprocess.Popen[bytes]
    rows: Path
    log: Path
    read: int = 0  # bytes of `rows`
    current: str | None = None
    since: float = 0.0
    ended: set[str] = field(default_factory=set)


class Lanes:
    """Every item ends with an outcome: its own, or `crashed`, `cut` or `not started`."""

    def __init__(
        self,
        folder: Path,
        take: Callable[[list[Row]], None],
        seconds: float,
        item_seconds: float,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._folder, self._take, self._clock = folder, take, clock
        self._deadline, self._item_seconds = clock() + seconds, item_seconds
        self._token, self._count = secrets.token_hex(8), 0

    def run(self, jobs: Iterable[Job], width: int) -> None:
        """Start the jobs in their order, `width` at a time."""
        waiting, running = deque(jobs), list[_Running]()
        # It kills whatever is left once its input closes, so also if this process is killed.
        guard = [sys.executable, "-I", "-S", processes.__file__, self._token]
        with subprocess.Popen(
            guard, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, start_new_session=True
        ):
            try:
                while (waiting or running) and self._clock() < self._deadline:
                    while waiting and len(running) < width:
                        running.append(self._start(waiting.popleft()))
                    time.sleep(0.05)
                    for each in list(running):
                        if self._clock() < self._deadline and (rest := self._look(each)) is not None:
                            running.remove(each)
                            waiting.extendleft(rest)
            finally:
                for each in running:
                    with suppress(ProcessLookupError):
                        os.killpg(each.process.pid, signal.SIGKILL)
                processes.kill_all(self._token, None)
                why = "the check ran out of time" if self._clock() >= self._deadline else "the check was stopped"
                for each in running:
                    waiting += self._end(each, "cut", why)
                self._take([{"item": item, "outcome": "not started"} for job in waiting for item in job.items])

    def _start(self, job: Job) -> _Running:
        self._count += 1
        token = f"{self._token}-{self._count}-"
        rows, log = (self._folder / f"{self._count}.{suffix}" for suffix in ("jsonl", "log"))
        rows.touch()
        with log.open("wb") as output:
            process = subprocess.Popen(
                [*job.command, *job.items],
                env=os.environ | {MARKER: token, ROWS: str(rows)},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        return _Running(job, token, process, rows, log, since=self._clock())

    def _look(self, each: _Running) -> list[Job] | None:
        """Take in a job's news. Once it is over, return what is left of it."""
        status = each.process.poll()
        self._read(each)
        # One that has told every outcome is over, even if it hangs on its way out.
        busy = status is None and not each.ended.issuperset(each.job.items)
        if busy and self._clock() - each.since < self._item_seconds:
            return None
        processes.kill_all(each.token, each.process.pid)
        if busy:
            return self._end(each, "cut", f"it had no news for {self._item_seconds:g} s")
        return self._end(each, "crashed", f"its process ended with status {status}")

    def _read(self, each: _Running) -> None:
        with each.rows.open("rb") as file:
            file.seek(each.read)
            lines = [line for line in file if line.endswith(b"\n")]
        each.read += sum(map(len, lines))
        if rows := [json.loads(line) for line in lines]:
            each.ended.update(row["item"] for row in rows if "outcome" in row)
            each.current, each.since = None if "outcome" in rows[-1] else rows[-1]["item"], self._clock()
            self._take(rows)

    def _end(self, each: _Running, outcome: str, why: str) -> list[Job]:
        """Give the outcome to the item in progress, or to all if the job never got going. Returns the rest."""
        self._read(each)
        each.process.poll()  # never a wait: a process that is stuck in the driver outlives its kill
        left = [item for item in each.job.items if item not in each.ended]
        lost = [each.current] if each.current in left else left if len(left) == len(each.job.items) else []
        with each.log.open("rb") as file:
            file.seek(max(0, each.log.stat().st_size - 2000))
            text = f"{why}\n{file.read().decode(errors='replace')}".strip()
        self._take([{"item": item, "outcome": outcome, "text": text} for item in lost])
        rest = tuple(item for item in left if item not in lost)
        return [replace(each.job, items=rest)] if rest else []
