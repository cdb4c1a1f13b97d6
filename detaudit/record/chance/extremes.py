"""Gives unseeded draws their extremes, since one that rarely matters leaves a few runs alike.

A *chance draw* is one of the first two that a line makes from an unseeded generator whose state is not the first
run's. The state tells by experiment what no seeding shows: a generator that is held, or was restored from a
checkpoint, is never forced. In a forced run one of the two is low, and the other high. All later draws are left alone,
so a loop that draws until it likes the number still ends.
"""

import os
import posix  # the functions that `os` had before they were wrapped
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from types import FrameType
from typing import Any, NamedTuple

from xxhash import xxh3_64_hexdigest

from detaudit.record.log.event_log import EventLog
from detaudit.trace.notes import ChanceDraw
from detaudit.trace.plan import RecordRun
from detaudit.trace.sides import SideRun
from detaudit.trace.sites import Seeded, Seeding, line_of

TURNS = 2
MOST_LINES = 500
MOST_LOOKS = 1000  # at the callers of one instruction, since each look walks the stack
MOST_VALUES = 100_000  # a draw of more meets its rare values by itself
FEWEST_TRIES = 20_000
EDGE = 2.0**-24  # a uniform draw gives this, and one less this, in single precision too
_LOADER = os.path.join("data", "_utils", "worker.py")
Outcome = tuple[float, float]  # the least and the greatest value of a draw


class Forcing(NamedTuple):
    is_high: bool
    tries: int  # the values that may be drawn in search of an extreme

    @property
    def uniform(self) -> float:
        """For a draw between 0 and 1."""
        return 1 - EDGE if self.is_high else EDGE

    def index_of_extreme(self, outcomes: Sequence[Outcome]) -> int:
        turns = range(len(outcomes))
        if self.is_high:
            return max(turns, key=lambda turn: outcomes[turn][::-1])
        return min(turns, key=outcomes.__getitem__)


class Extremes:
    def __init__(self, log: EventLog) -> None:
        self._log = log
        self._is_on = not isinstance(log.plan.kind, RecordRun | SideRun)
        self._turns: Counter[tuple[object, ...]] = Counter()
        self._looks: Counter[int] = Counter()
        self._calls: dict[tuple[object, ...], list[int]] = {}  # the instructions that draw, for each line

    def forked(self) -> None:
        self._turns.clear()
        self._looks.clear()

    def is_unseeded(self, seeding: Seeding) -> bool:
        """A DataLoader seeds its workers, but from a draw that may itself be unseeded."""
        is_by_loader = bool(seeding.stack) and seeding.stack[-1].file.endswith(_LOADER)
        return self._is_on and (seeding.how is not Seeded.VALUE or is_by_loader)

    def at(self, op: str, caller: FrameType, state: Callable[[], int], size: int = 1) -> Forcing | None:
        """Take note of an unseeded draw of so many values, and say how to force it if this run is to."""
        instruction = id(caller.f_code) + caller.f_lasti
        self._looks[instruction] += 1
        if self._looks[instruction] > MOST_LOOKS:
            return None
        route = (op, *self._route(caller))
        is_one_too_many = route not in self._turns and len(self._turns) >= MOST_LINES
        if is_one_too_many or self._turns[route] >= TURNS or not 0 < size <= MOST_VALUES:
            return None
        log, turn = self._log, self._turns[route]
        self._turns[route] += 1
        key = xxh3_64_hexdigest(ascii((log.identity.guess_name(), route)).encode())
        if not self._differs_from_first(f"draw-{key}-{turn}", state()):
            return None
        line = line_of(log.frames.stack(caller))
        log.note(ChanceDraw(key=key, turn=turn, op=op, file=line.file if line else "", line=line.number if line else 0))
        forced = log.plan.setup.forced
        if forced is None or key not in forced.draws:
            return None
        return Forcing(
            is_high=forced.starts_high != bool(turn), tries=max(FEWEST_TRIES, MOST_VALUES // len(forced.draws))
        )

    def _route(self, caller: FrameType) -> list[object]:
        """The call and the user's lines that lead to it, in terms that hold in every run."""
        line = caller.f_code.co_filename, caller.f_lineno
        calls = self._calls.setdefault(line, [])
        if caller.f_lasti not in calls:
            calls.append(caller.f_lasti)
        route: list[object] = [line, calls.index(caller.f_lasti)]
        frames, frame = self._log.frames, caller.f_back
        while frame is not None and frame is not frames.root:
            if frames.is_user(frame.f_code.co_filename):
                route.append(frame.f_lineno)
            frame = frame.f_back
        return route

    def _differs_from_first(self, name: str, state: int) -> bool:
        """The first run leaves its state in the store, for the others to look at."""
        run, ours = self._log.run, str(state).encode()
        flags = os.O_RDONLY if run.number else os.O_WRONLY | os.O_CREAT | os.O_TRUNC
        with suppress(OSError):  # the first run did not make this draw
            descriptor = posix.open(os.path.join(run.store, name), flags, 0o600)
            try:
                if run.number:
                    return posix.read(descriptor, 64) != ours
                posix.write(descriptor, ours)
            finally:
                posix.close(descriptor)
        return False


def outcomes_of(values: Sequence[Any]) -> list[Outcome]:
    """Rank NumPy's draws. Of values that are no numbers, as from `choice`, the rarest counts as the lowest."""
    import numpy as np

    drawn = np.array(values).reshape(len(values), -1)
    if drawn.dtype.kind not in "biuf":
        _, kinds, counts = np.unique(drawn.astype(str), return_inverse=True, return_counts=True)
        drawn = counts[kinds].reshape(drawn.shape)
    return list(zip(drawn.min(1).tolist(), drawn.max(1).tolist(), strict=True))
