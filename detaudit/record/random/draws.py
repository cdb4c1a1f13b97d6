"""Records the draws of NumPy and `random`, which torch never sees. It imports no torch.

Only the first draw that each line makes after a seeding is recorded, with a hash of the state that the generator had at
its first draw. Runs that were seeded differently thus differ at every line that draws.
"""

import os
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from xxhash import xxh3_64_intdigest

from detaudit.record.chance.extremes import Forcing
from detaudit.record.frames import is_own, is_stdlib
from detaudit.record.log.event_log import EventLog
from detaudit.record.log.logged_site import LoggedSite
from detaudit.record.random.seeds import Seeds
from detaudit.trace.events import plain_value
from detaudit.trace.sites import Kind, Place, Seeded, Seeding

_TORCH_LAUNCHER = os.path.join("torch", "distributed", "elastic")
_RANDOM_MODULE = f"{os.sep}random.py"


class DrawHistory:
    """What is known of a generator's draws since it was last seeded. They all follow from its state at the first."""

    __slots__ = ("first_state", "latest_site", "latest_thread", "seeding", "site_of_other_thread", "sites")

    def __init__(self, seeding: Seeding) -> None:
        self.seeding = seeding
        # This is the hash of the generator's state at the first draw.
        self.first_state: int | None = None
        # This has the site of each caller that has drawn, or None for a caller whose draws are ignored.
        self.sites: dict[object, LoggedSite | None] = {}
        self.latest_site: LoggedSite | None = None
        self.latest_thread: int | None = None
        # This is the site of the latest draw by a thread other than `latest_thread`.
        self.site_of_other_thread: LoggedSite | None = None


class DrawRecorder:
    """Is told of each seeding and each draw. It records them, and says how the plan changes them."""

    def __init__(self, log: EventLog, seeds: Seeds) -> None:
        self._log = log
        self._seeds = seeds
        # Draws that are not recorded may still be forced to their extremes.
        self._records_draws = log.plan.follows_generators
        self._generators_of_held_places: dict[Place, Any] = {}

    def seeded(self, family: str, call: str, seed: object, *, is_global: bool) -> tuple[DrawHistory, Any]:
        """Report a seeding. Return the generator's new history, and the seed to use instead of `seed`, if any."""
        how = Seeded.ENTROPY if seed is None else Seeded.VALUE
        caller = _caller(sys._getframe())
        if caller is not None and is_stdlib(caller.f_code.co_filename):
            return DrawHistory(Seeding(family=family, how=how, call=call)), None
        seeding, held_seed = self._seeds.seeding(family, how, call, caller, seed, is_global=is_global)
        return DrawHistory(seeding), held_seed

    def before_draw(
        self, history: DrawHistory, op: str, get_state: Callable[[], object], new_generator: Callable[[], object]
    ) -> Any:
        """Record a draw, if it is the first that this line, in this module, has made since the seeding.

        A place whose draws are held has a generator of its own, which `new_generator` makes. Return that generator, to
        be drawn from instead, or None if the place is not held.
        """
        caller = _caller(sys._getframe())
        if caller is None or not self._records_draws:
            return None
        user_frame: FrameType | None = caller
        while user_frame is not None and not self._log.frames.is_user(user_frame.f_code.co_filename):
            user_frame = user_frame.f_back
        # These sums are the addresses of the running instructions, as in `EventLog.lookup`.
        instruction = id(caller.f_code) + caller.f_lasti
        user_instruction = None if user_frame is None else id(user_frame.f_code) + user_frame.f_lasti
        key = instruction, user_instruction, self._log.thread().scope.context
        if key not in history.sites:
            history.sites[key] = self._record(history, op, get_state, caller)
        site = history.sites[key]
        if site is None:
            return None
        if site.draws:
            return self._generator_of_held_place(site.place, new_generator)

        thread = threading.get_ident()
        if history.latest_thread not in (None, thread):
            history.site_of_other_thread = history.latest_site
        if history.site_of_other_thread:
            self._seeds.note_shared(site, earlier=history.site_of_other_thread)
        history.latest_thread = thread
        history.latest_site = site
        return None

    def forcing(self, op: str, get_state: Callable[[], object], size: int = 1) -> Forcing | None:
        """Return how to force the unseeded draw of `size` values that was just made, or None to leave it alone."""
        caller = _caller(sys._getframe())
        if caller is None or not self._log.open or self._is_ignored(caller):
            return None
        return self._seeds.extremes.note_draw(op, caller, lambda: xxh3_64_intdigest(_as_bytes(get_state())), size)

    def _generator_of_held_place(self, place: Place, new_generator: Callable[[], object]) -> Any:
        if place in self._generators_of_held_places:
            return self._generators_of_held_places[place]
        # Another thread may have come first.
        return self._generators_of_held_places.setdefault(place, new_generator())

    def _record(
        self, history: DrawHistory, op: str, get_state: Callable[[], object], caller: FrameType
    ) -> LoggedSite | None:
        if self._is_ignored(caller):
            return None
        thread = self._log.thread()
        site = self._log.site(Kind.DRAW, op, thread.phase, thread, caller, seeding=history.seeding)
        if not site.draws:
            if history.first_state is None:
                history.first_state = xxh3_64_intdigest(_as_bytes(get_state()))
            self._log.emit(site, 0, [plain_value(history.first_state)], [])
            self._seeds.note_if_pool_shares(site, history.seeding)
        return site

    def _is_ignored(self, caller: FrameType) -> bool:
        """Return whether a draw is no part of the program's work.

        The standard library draws the names of temporary files, torch's launcher draws its delays, and some libraries
        draw as they are imported.
        """
        file = caller.f_code.co_filename
        return is_stdlib(file) or _TORCH_LAUNCHER in file or self._log.frames.is_importing(caller)


def _as_bytes(state: Any) -> bytes:
    if isinstance(state, dict):
        return b"".join(map(_as_bytes, state.values()))
    if hasattr(state, "tobytes"):
        return bytes(state.tobytes())
    return repr(state).encode()


def _caller(frame: FrameType | None) -> FrameType | None:
    """Return the nearest frame that is neither detaudit's nor in the standard library's `random.py`."""
    while frame is not None:
        file = frame.f_code.co_filename
        is_skipped = is_own(file) or (file.endswith(_RANDOM_MODULE) and is_stdlib(file))
        if not is_skipped:
            return frame
        frame = frame.f_back
    return None
