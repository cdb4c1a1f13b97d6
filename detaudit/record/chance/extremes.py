"""Decides which unseeded draws are forced to extreme values, since one that rarely matters leaves a few runs alike.

A "chance draw" is one of the first two that a line makes from an unseeded generator whose state is not the first run's.
Comparing the states shows what the seeding calls do not: a generator that is held, or was restored from a checkpoint,
is never forced. In a forced run, one of the two draws is low and the other high. All later draws are left alone, so a
loop that draws until it likes the number still ends.
"""

import os

# `posix` has the functions that `os` had before the recorder wrapped them.
import posix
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

# This many draws of each line are chance draws.
TURNS = 2
MOST_LINES = 500
# One instruction's draws are examined at most this often, since each time the stack is walked.
MOST_LOOKS = 1000
# A draw of more values than this meets its rare values by itself.
MOST_VALUES = 100_000
FEWEST_TRIES = 20_000
# A forced uniform draw gives `EDGE` or `1 - EDGE`. Both are exact in single precision too.
EDGE = 2.0**-24
_LOADER = os.path.join("data", "_utils", "worker.py")
# An outcome is the least and the greatest value of one draw.
Outcome = tuple[float, float]


class Forcing(NamedTuple):
    is_high: bool
    # This many values may be drawn in search of an extreme.
    tries: int

    @property
    def uniform(self) -> float:
        """The forced value of a draw between 0 and 1."""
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
        # For each line, these are the offsets of the instructions that draw.
        self._calls: dict[tuple[object, ...], list[int]] = {}

    def forked(self) -> None:
        self._turns.clear()
        self._looks.clear()

    def is_unseeded(self, seeding: Seeding) -> bool:
        """Return whether a generator that was seeded in this way may be unseeded.

        A DataLoader's worker counts, since the loader seeds it from a draw that may itself be unseeded.
        """
        is_by_loader = bool(seeding.stack) and seeding.stack[-1].file.endswith(_LOADER)
        return self._is_on and (seeding.how is not Seeded.VALUE or is_by_loader)

    def at(self, op: str, caller: FrameType, state: Callable[[], int], size: int = 1) -> Forcing | None:
        """Note an unseeded draw of `size` values. Return how to force it, or None if this run is not to."""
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
        """Identify the call and the user's lines that lead to it, in terms that are the same in every run."""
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
        """Return whether `state` differs from the first run's. The first run writes its own to the store instead."""
        run, ours = self._log.run, str(state).encode()
        flags = os.O_RDONLY if run.number else os.O_WRONLY | os.O_CREAT | os.O_TRUNC
        # There is no file if the first run did not make this draw.
        with suppress(OSError):
            descriptor = posix.open(os.path.join(run.store, name), flags, 0o600)
            try:
                if run.number:
                    return posix.read(descriptor, 64) != ours
                posix.write(descriptor, ours)
            finally:
                posix.close(descriptor)
        return False


def outcomes_of(values: Sequence[Any]) -> list[Outcome]:
    """Return the outcome of each of NumPy's draws.

    Values that are not numbers, as from `choice`, are ranked by how often they came, so that the rarest is lowest.
    """
    import numpy as np

    drawn = np.array(values).reshape(len(values), -1)
    if drawn.dtype.kind not in "biuf":
        _, kinds, counts = np.unique(drawn.astype(str), return_inverse=True, return_counts=True)
        drawn = counts[kinds].reshape(drawn.shape)
    return list(zip(drawn.min(1).tolist(), drawn.max(1).tolist(), strict=True))
