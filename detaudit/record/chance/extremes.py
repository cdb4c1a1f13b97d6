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
from typing import NamedTuple

from xxhash import xxh3_64_hexdigest

from detaudit.record.log.event_log import EventLog
from detaudit.trace.notes import ChanceDraw
from detaudit.trace.plan import RecordRun
from detaudit.trace.sides import SideRun
from detaudit.trace.sites import Seeded, Seeding, line_of

# This many draws of each route are chance draws.
_TURNS = 2
# A "route" is one call that draws, with the user's lines that lead to it. At most this many are followed.
_MOST_ROUTES = 500
# One instruction's draws are examined at most this often, since each time the stack is walked.
_MOST_LOOKS = 1000
# A draw of more values than this meets its rare values by itself.
_MOST_VALUES = 100_000
# A forced draw is the most extreme of at least this many values.
_FEWEST_TRIES = 20_000
# A forced uniform draw gives `_EDGE` or `1 - _EDGE`. Both are exact in single precision too.
_EDGE = 2.0**-24
_LOADER_WORKER = os.path.join("data", "_utils", "worker.py")
# An outcome is the least and the greatest value of one draw.
Outcome = tuple[float, float]


class Forcing(NamedTuple):
    """The way in which one draw is to be forced."""

    is_high: bool
    # This many values may be drawn in search of an extreme.
    tries: int

    @property
    def uniform(self) -> float:
        """The forced value of a draw between 0 and 1."""
        return 1 - _EDGE if self.is_high else _EDGE

    def index_of_extreme(self, outcomes: Sequence[Outcome]) -> int:
        """Return which outcome has the greatest or the least value. Its other value decides a tie."""
        indices = range(len(outcomes))
        if self.is_high:
            return max(indices, key=lambda index: outcomes[index][::-1])
        return min(indices, key=lambda index: outcomes[index])


class Extremes:
    """Picks out one process's chance draws, and notes them in the trace."""

    def __init__(self, log: EventLog) -> None:
        self._log = log
        self._is_on = not isinstance(log.plan.kind, RecordRun | SideRun)
        # This counts the draws of each route.
        self._turns: Counter[tuple[object, ...]] = Counter()
        # This counts the draws of each instruction, by its address.
        self._looks: Counter[int] = Counter()
        # For each line, these are the offsets of the instructions that draw.
        self._offsets: dict[tuple[str, int], list[int]] = {}

    def forked(self) -> None:
        self._turns.clear()
        self._looks.clear()

    def is_unseeded(self, seeding: Seeding) -> bool:
        """Return whether a generator that was seeded in this way may be unseeded.

        A DataLoader's worker counts, since the loader seeds it from a draw that may itself be unseeded.
        """
        is_by_loader = bool(seeding.stack) and seeding.stack[-1].file.endswith(_LOADER_WORKER)
        return self._is_on and (seeding.how is not Seeded.VALUE or is_by_loader)

    def note_draw(self, op: str, caller: FrameType, state: Callable[[], int], size: int = 1) -> Forcing | None:
        """Note an unseeded draw of `size` values. Return how to force it, or None if this run is not to.

        `state` gives a fingerprint of the generator's state.
        """
        instruction = id(caller.f_code) + caller.f_lasti
        self._looks[instruction] += 1
        if self._looks[instruction] > _MOST_LOOKS:
            return None
        route = (op, *self._route(caller))
        is_one_too_many = route not in self._turns and len(self._turns) >= _MOST_ROUTES
        turn = self._turns[route]
        if is_one_too_many or turn >= _TURNS or not 0 < size <= _MOST_VALUES:
            return None
        self._turns[route] += 1
        key = xxh3_64_hexdigest(ascii((self._log.identity.guess_name(), route)).encode())
        if not self._differs_from_first_run(f"draw-{key}-{turn}", state()):
            return None
        self._note(key, turn, op, caller)
        return self._forcing(key, turn)

    def _note(self, key: str, turn: int, op: str, caller: FrameType) -> None:
        line = line_of(self._log.frames.stack(caller))
        file = line.file if line else ""
        number = line.number if line else 0
        self._log.note(ChanceDraw(key=key, turn=turn, op=op, file=file, line=number))

    def _forcing(self, key: str, turn: int) -> Forcing | None:
        forced = self._log.plan.setup.forced
        if forced is None or key not in forced.draws:
            return None
        is_high = forced.starts_high if turn == 0 else not forced.starts_high
        tries = max(_FEWEST_TRIES, _MOST_VALUES // len(forced.draws))
        return Forcing(is_high=is_high, tries=tries)

    def _route(self, caller: FrameType) -> list[object]:
        """Identify the call and the user's lines that lead to it, in terms that are the same in every run."""
        line = (caller.f_code.co_filename, caller.f_lineno)
        offsets = self._offsets.setdefault(line, [])
        if caller.f_lasti not in offsets:
            offsets.append(caller.f_lasti)
        route: list[object] = [line, offsets.index(caller.f_lasti)]
        frames = self._log.frames
        frame = caller.f_back
        while frame is not None and frame is not frames.root:
            if frames.is_user(frame.f_code.co_filename):
                route.append(frame.f_lineno)
            frame = frame.f_back
        return route

    def _differs_from_first_run(self, name: str, state: int) -> bool:
        """Return whether `state` differs from the first run's. The first run writes its own to the store instead."""
        run = self._log.run
        path = os.path.join(run.store, name)
        encoded = str(state).encode()
        # There is no file if the first run did not make this draw.
        with suppress(OSError):
            if run.number > 0:
                return _read_state(path) != encoded
            _write_state(path, encoded)
        return False


def _read_state(path: str) -> bytes:
    descriptor = posix.open(path, os.O_RDONLY)
    try:
        return posix.read(descriptor, 64)
    finally:
        posix.close(descriptor)


def _write_state(path: str, state: bytes) -> None:
    descriptor = posix.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
    try:
        posix.write(descriptor, state)
    finally:
        posix.close(descriptor)
