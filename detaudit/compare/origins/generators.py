"""Follows the states of torch's generators through the draws of two runs, to tell why a draw differs."""

from typing import NamedTuple

from detaudit.causes.origin import Symptom, seeding_symptom
from detaudit.compare.origins.found import FoundOrigins
from detaudit.trace.events import FINGERPRINT, STORAGE, Event
from detaudit.trace.sites import Site

REMEMBERED_STATES = 4096
# These are the fingerprints of a generator's state in the first run and in the second.
_States = tuple[int, int]


class _Reason(NamedTuple):
    """Why a generator's state differs: it already did at `first_draw`, or else the origins in `taint` caused it."""

    first_draw: Site | None = None
    taint: int = 0


class Generators:
    """Knows the generators whose states differ. The last input and the last output of a draw are such a state."""

    def __init__(self, found: FoundOrigins) -> None:
        self._found = found
        # The key is the generator's id in the second run.
        self._by_generator: dict[int, _Reason] = {}
        self._by_states: dict[_States, _Reason] = {}

    def forget(self) -> None:
        """Drop what is known of each generator's latest state, since unrecorded ops may have drawn from it."""
        self._by_generator.clear()

    def draw(self, a: Event, b: Event, inputs_taint: int, lone_draws_taint: int) -> int:
        """Take in a draw of both runs, and return the taint that the generator gives to its outputs.

        `inputs_taint` is that of the draw's other inputs. `lone_draws_taint` is that of earlier draws from this
        generator which only one run has made.
        """
        generator = b.inputs[-1][STORAGE]
        before = (a.inputs[-1][FINGERPRINT], b.inputs[-1][FINGERPRINT])
        after = (a.outputs[-1][FINGERPRINT], b.outputs[-1][FINGERPRINT])
        reason = None
        taint = 0
        if before[0] != before[1]:
            reason = self._reason(b.site, generator, before, lone_draws_taint)
            taint = reason.taint
            if reason.first_draw:
                taint = self._found.add(seeding_symptom(reason.first_draw), b, first_draw=reason.first_draw)
        if after[0] == after[1]:
            self._by_generator.pop(generator, None)
        elif reason is None:
            # The states were equal before this draw, so the runs drew different amounts.
            cause = inputs_taint or self._found.add(Symptom.CONSTANT, b)
            self._remember(generator, _Reason(taint=cause), after)
        else:
            self._remember(generator, reason, after, before)
        return taint

    def _reason(self, site: Site, generator: int, states: _States, lone_draws_taint: int) -> _Reason:
        """Return the reason why the states differ before a draw at this site."""
        # The program may have restored an earlier state, as checkpointing does.
        if states in self._by_states:
            return self._by_states[states]
        if not site.seeding and generator in self._by_generator:
            return self._by_generator[generator]
        if lone_draws_taint:
            return _Reason(taint=lone_draws_taint)
        return _Reason(first_draw=site)

    def _remember(self, generator: int, reason: _Reason, *differing: _States) -> None:
        self._by_generator[generator] = reason
        for states in differing:
            self._by_states[states] = reason
        while len(self._by_states) > REMEMBERED_STATES:
            oldest = next(iter(self._by_states))
            del self._by_states[oldest]
