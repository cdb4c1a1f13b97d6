"""Decides whether a round can do without a first run of its own, and be compared with an earlier round's.

Most holds do not change a first run. They only give its values to the later runs. So such a hold may be *added* to a
first run that has kept those values, and may be let go again.
"""

from dataclasses import replace
from pathlib import Path

from detaudit.causes.origin import Symptom
from detaudit.causes.table import holds_of
from detaudit.compare.round import Round
from detaudit.diagnose import zoom
from detaudit.record.log.kept import servable_holds
from detaudit.trace.plan import Hold, HoldKind, Holds, LineRun, Plan
from detaudit.trace.sites import Kind, Place

# These holds need nothing but what every first run has.
_ALWAYS_SERVED = (HoldKind.FILES, HoldKind.FILL, HoldKind.ARRAYS)
# A first run with one of these holds has done what a run without it might have done as well.
_MAY_BE_LET_GO = (*_ALWAYS_SERVED, HoldKind.OUTPUTS, HoldKind.VALUES, HoldKind.LINE, HoldKind.HASH_SEED)


class FirstRuns:
    """The rounds of one search whose first run may serve again, and what is known of those runs."""

    def __init__(self, start: Round, finds_earlier_files: bool) -> None:
        self._finds_earlier_files = finds_earlier_files
        self._rounds: list[Round] = []
        # These rounds already have a later run, and wait for a plan with their holds.
        self._begun: dict[Holds, Round] = {}
        # A program's very first run, or a traced one, may differ from all others whatever is held. Until a later run
        # has repeated it, its folder maps to the holds under which runs have differed from it.
        self._doubted: dict[Path, set[Holds]] = {}
        self._repeated: set[Path] = set()
        if start.plan.owns_process:
            self._doubted[start.folder] = set()
        has_found_other_files = any(origin.symptom is Symptom.FILE for origin in start.origins)
        if not has_found_other_files:
            self.add(start)

    def add(self, round: Round) -> None:
        """Offer the first run of this round to later rounds."""
        if self.may_serve(round) and not round.is_borrowed and round not in self._rounds:
            self._rounds.append(round)
            if _is_traced(round):
                self._doubted[round.folder] = set()

    def may_serve(self, round: Round) -> bool:
        """Return whether the round's first run is whole, and has done nothing that only a first run does."""
        has_filled_cache = round.written is not None and round.written.filled_cache
        return not (round.is_cut or has_filled_cache or self._finds_earlier_files)

    def add_begun(self, round: Round) -> None:
        """Offer a round that already has a later run, to the next plan with the same holds."""
        self._begun[round.plan.holds] = round

    def remove(self, round: Round) -> None:
        self._rounds = [other for other in self._rounds if other.folder != round.folder]

    def remove_traced(self) -> None:
        self._rounds = [round for round in self._rounds if not _is_traced(round)]

    def borrow(self, plan: Plan, *, only_trusted: bool = False) -> Round | None:
        """Return a round under the plan that has an earlier first run, or None. Recent and untraced runs come first."""
        if not only_trusted and plan.holds in self._begun:
            return self._begun.pop(plan.holds)
        latest_first = self._rounds[::-1]
        for earlier in sorted(latest_first, key=_is_traced):
            is_doubted = only_trusted and earlier.folder in self._doubted
            round = None if is_doubted else self.borrow_from(earlier, plan)
            if round:
                return round
        return None

    def borrow_from(self, earlier: Round, plan: Plan) -> Round | None:
        """Return a round under the plan that has this round's first run and no other yet, if that run can serve."""
        is_on_offer = earlier in self._rounds and earlier.folder.is_dir()
        return _borrowed(earlier, plan) if is_on_offer else None

    def shows_difference(self, round: Round, holds: Holds) -> bool:
        """Return whether this differing round shows that runs differ under its holds. If not yet, remember it."""
        groups = round.agreement
        is_first_alone_odd = len(groups) <= 2 and len(groups[0]) == 1
        if round.folder not in self._doubted or not is_first_alone_odd:
            return True
        self._doubted[round.folder].add(holds)
        return False

    def note_repeated(self, round: Round) -> set[Holds]:
        """Note that later runs have repeated a first one. Return the holds under which others had differed from it."""
        self._repeated.add(round.folder)
        return self._doubted.pop(round.folder, set())

    def has_misled(self, round: Round, last: Round) -> bool:
        """Return whether a round may differ only through its first run: one that was traced, or has not kept enough.

        `last` is the search's round before it.
        """
        if not round.differs or not (round.added or round.is_borrowed) or round.folder in self._repeated:
            return False
        # A generator may have been used in a step whose ops were not recorded.
        if round.first_unlocated:
            return True
        if any(holds_of(origin) & round.added for origin in round.origins if not origin.mismatch):
            return True
        return _is_traced(round) and may_come_from_tracing(round, last)


def may_come_from_tracing(round: Round, last: Round) -> bool:
    """Return whether a traced and an untraced run may differ only because one was traced.

    A program can tell, and its log may show other line numbers. `last` has the differences between untraced runs.
    """
    known = {origin.site.place for origin in last.origins}
    new = [origin for origin in round.origins if origin.relevant and origin.site.place not in known]
    return round.differs_only_written or any(not origin.symptom.is_direct for origin in new)


def may_add(hold: Hold, round: Round) -> bool:
    """Return whether the round's first run can serve a hold that it was made without."""
    is_of_output = isinstance(hold.place, Place) and hold.place.kind.is_written
    if hold.kind in _ALWAYS_SERVED or is_of_output:
        return True
    if hold.kind is HoldKind.LINE:
        hold = replace(hold, number=1)
    return hold in kept_holds(round)


def kept_holds(round: Round) -> Holds:
    if round.kept_holds is None:
        round.kept_holds = servable_holds(round.folder / "store")
    return round.kept_holds


def _is_traced(round: Round) -> bool:
    return isinstance(round.first_plan.kind, LineRun)


def _borrowed(earlier: Round, plan: Plan) -> Round | None:
    first = earlier.first_plan
    if not _records_alike(earlier, plan):
        return None
    applied = first.holds - earlier.added
    added = frozenset(hold for hold in plan.holds if not _is_among(hold, applied))
    if not all(may_add(hold, earlier) for hold in added) or not all(map(_may_be_let_go, applied - plan.holds)):
        return None
    # The later runs must switch between depths just as the first one did.
    plan = replace(plan, depth=first.depth, zoom=first.zoom)
    return replace(earlier, plan=plan, comparisons=[], tried_warm=False, added=added, is_borrowed=True)


def _is_among(hold: Hold, holds: Holds) -> bool:
    """A first run that has stored a statement's own value has stored its calls and iterables too."""
    return hold in holds or (hold.kind is HoldKind.LINE and replace(hold, number=1) in holds)


def _may_be_let_go(hold: Hold) -> bool:
    # The ranks settle a collective's pin through files that belong to one round.
    is_of_ranks = isinstance(hold.place, Place) and hold.place.kind in (Kind.COLLECTIVE, Kind.DELIVERY)
    return hold.kind in _MAY_BE_LET_GO and not is_of_ranks


def _records_alike(earlier: Round, plan: Plan) -> bool:
    """Return whether the earlier first run has recorded the ops of all steps that the plan asks for."""
    first = earlier.first_plan
    if (first.setup, first.provoke, first.fresh) != (plan.setup, plan.provoke, plan.fresh) or first.records_layers:
        return False
    if _holds_collective(plan):
        return False
    has_all_ops = first.records_ops and not earlier.is_long
    has_same_steps = first.zoom == zoom.for_holds(plan).zoom
    return has_all_ops or has_same_steps


def _holds_collective(plan: Plan) -> bool:
    return not all(map(_may_be_let_go, plan.holds_of(HoldKind.OUTPUTS)))
