"""What a search knows so far, and the means to play a round under its holds."""

from collections.abc import Hashable, Iterable
from dataclasses import replace
from typing import Protocol

from detaudit.causes.origin import Origin
from detaudit.causes.table import holds_of
from detaudit.compare.choices import differing_choices
from detaudit.compare.round import Round
from detaudit.diagnose import zoom
from detaudit.diagnose.runner import Runner
from detaudit.diagnose.search.first_runs import FirstRuns
from detaudit.findings.suspects import Suspect, all_holds
from detaudit.trace.notes import Notes, Pinned, Recognised, Repeated, ReproSaved, SeededOften, UnwrittenState
from detaudit.trace.plan import Hold, Holds, Plan
from detaudit.trace.sites import Place

# Findings are made from these kinds of note.
_FOR_FINDINGS = (Repeated, ReproSaved, Recognised, SeededOften, UnwrittenState)
_NOTHING_HELD: Holds = frozenset()


class Reporter(Protocol):
    """What the search needs from the code that turns suspects into findings."""

    def announce(self, suspects: list[Suspect], notes: Notes) -> None:
        """Tell the user of these origins now, since the search may go on for long."""

    def is_in_baseline(self, suspect: Suspect, notes: Notes) -> bool: ...


class Search:
    """The state of one search. After `loop.find_origins`, the answer is in `suspects`, `explained` and `remarks`."""

    def __init__(self, runner: Runner, plan: Plan, start: Round, max_rounds: int, reporter: Reporter) -> None:
        """Prepare a search from `start`, a round that differs. The suspects' holds are added to those of `plan`."""
        self.runner = runner
        self.plan = plan
        self.start = start
        self.last = start
        self.max_rounds = max_rounds
        self.rounds = 0
        self.suspects: list[Suspect] = []
        self.remarks: list[str] = []
        # The notes of all rounds are collected in order, and findings are made from them.
        self.notes = Notes()
        self.notes.add(differing_choices(start))
        # This is the first round that recorded the ops which lead to its first difference.
        self.first_with_ops = None if start.first_unlocated else start
        # These seeds were held, and other seeds in their place were seen to change nothing.
        self.needless_seeds: Holds = frozenset()
        # Runs were seen to differ under each of these sets of holds.
        self.differed_under: set[Holds] = set()
        self.first_runs = FirstRuns(start, _finds_earlier_files(runner))
        self.note_difference(start, _NOTHING_HELD)
        # Ops are watched and origins followed within a run, until such a run fails. See `strategies/guided.py`.
        self.is_guiding = True
        # These ops vary, but were not followed to a result.
        self.unwatched: set[Place] = set()
        self._reporter = reporter
        self._attempts: set[Hashable] = set()

    @property
    def holds(self) -> Holds:
        """The holds of all suspects."""
        return all_holds(self.suspects)

    @property
    def explained(self) -> bool:
        if self.last.differs or not self.suspects:
            return False
        return all(suspect.holds and suspect.proven for suspect in self.suspects)

    @property
    def is_out_of_rounds(self) -> bool:
        return self.rounds >= self.max_rounds

    @property
    def next_purpose(self) -> str:
        """The progress text of the round that tests the next suspects."""
        return f"holding origins fixed, round {self.rounds + 1}"

    def holds_without(self, released: Suspect) -> Holds:
        return all_holds(suspect for suspect in self.suspects if suspect is not released)

    def hold_throughout(self, hold: Hold) -> None:
        """Add a hold that belongs to no suspect to all further rounds."""
        self.plan = replace(self.plan, holds=self.plan.holds | {hold})

    def is_first_attempt(self, attempt: Hashable) -> bool:
        """Return true only the first time that it is asked about `attempt`, so that a strategy tries nothing twice."""
        is_first = attempt not in self._attempts
        self._attempts.add(attempt)
        return is_first

    def plan_with(self, holds: Holds, proposed: Iterable[Suspect] = ()) -> Plan:
        """Return the plan with these holds, and with ops recorded wherever they need them.

        Each suspect that is held beside others is followed, unless it is proven. So are the `proposed` ones.
        """
        among_others = [suspect for suspect in [*self.suspects, *proposed] if suspect.holds < holds]
        plan = replace(self.plan, holds=holds | self.plan.holds, followed=self.to_follow(among_others))
        origins = [suspect.origin for suspect in self.suspects if _need_ops(suspect.holds & holds)]
        since = min(map(_first_step_to_hold, origins), default=0)
        if plan.zoom and since > 0 and not _need_ops(self.plan.holds):
            return replace(plan, zoom=replace(plan.zoom, since=since))
        return zoom.for_holds(plan)

    def to_follow(self, suspects: Iterable[Suspect]) -> tuple[frozenset[Place], ...]:
        """Return the places from which shadows could show that these suspects matter."""
        unproven = [suspect for suspect in suspects if suspect.enters_at and not suspect.proven]
        return tuple(dict.fromkeys(suspect.enters_at for suspect in unproven)) if self.is_guiding else ()

    def play(self, purpose: str, holds: Holds, times: int = 1, proposed: Iterable[Suspect] = ()) -> Round:
        """Play a round under these holds, with `times` the usual number of runs, and learn from it."""
        return self.finish(purpose, self.begin(purpose, self.plan_with(holds, proposed)), holds, times)

    def begin(self, purpose: str, plan: Plan, *, is_decisive: bool = False) -> Round:
        """Begin a round, with an earlier first run if one can serve. Any difference in a decisive one must count."""
        if round := self.first_runs.borrow(plan, only_trusted=is_decisive):
            return round
        round = self.runner.look(purpose, plan)
        self.first_runs.add(round)
        return round

    def finish(self, purpose: str, round: Round, holds: Holds, times: int = 1) -> Round:
        """Add the runs that a round under these holds lacks, and learn from it. Another round may take its place."""
        round = self.runner.complete(round, purpose, times=times)
        if self.first_runs.has_misled(round, self.last):
            self.first_runs.remove(round)
            round = self.runner.play(purpose, self.plan_with(holds), times=times)
        self.first_runs.add(round)
        self.learn_from(round, holds)
        return round

    def learn_from(self, round: Round, holds: Holds) -> None:
        """Collect the notes of a round that was played under these holds, and remember whether it differed."""
        for kind in _FOR_FINDINGS:
            self.notes.add(round.notes(kind))
        self.notes.add(differing_choices(round))
        # While runs differ, a pinned value may only echo an earlier difference, unless its inputs were equal.
        self.notes.add(note for note in round.notes(Pinned) if note.sure or not round.differs)
        if round.differs:
            self.note_difference(round, holds)
        else:
            self.differed_under |= self.first_runs.note_repeated(round)

    def note_difference(self, round: Round, holds: Holds) -> None:
        """Remember that runs differ under these holds. If their first run may be the odd one out, that has to wait."""
        if self.first_runs.shows_difference(round, holds):
            self.differed_under.add(holds)

    def discard(self, round: Round) -> None:
        """Free a round's disk space, unless the search still rests on its first run."""
        if not round.is_borrowed and round.folder not in (self.start.folder, self.last.folder):
            self.runner.discard(round)

    def open_origins(self) -> list[Origin]:
        """Return the last round's origins that the search has not yet acted on."""
        holds = self.holds | self.plan.holds | self.needless_seeds
        named_without_hold = {_identity(suspect.origin) for suspect in self.suspects if not suspect.holds}
        origins = []
        resists_its_hold = False
        for origin in self.last.origins:
            if not is_held_by(origin, holds) and _identity(origin) not in named_without_hold:
                origins.append(origin)
            elif origin.relevant and not origin.mismatch:
                resists_its_hold = True
        if resists_its_hold:
            # What is printed or written may only be the echo of that origin.
            return [origin for origin in origins if not origin.mismatch]
        return origins

    def announce(self, suspects: list[Suspect]) -> None:
        """Tell the user of those suspects that are proven."""
        self._reporter.announce([suspect for suspect in suspects if suspect.proven], self.notes)

    def is_in_baseline(self, suspect: Suspect) -> bool:
        """Return whether the baseline lists the suspect, which was then proved when the baseline was written.

        That does not count while the first run may be the odd one out.
        """
        return _NOTHING_HELD in self.differed_under and self._reporter.is_in_baseline(suspect, self.notes)


def is_held_by(origin: Origin, holds: Holds) -> bool:
    own = holds_of(origin)
    return bool(own) and own <= holds


def _finds_earlier_files(runner: Runner) -> bool:
    """Return whether each run of a program finds what the one before has left, and so is unlike all earlier ones."""
    return runner.workload.plan.owns_process and not runner.workload.restores_files


def _need_ops(holds: Holds) -> bool:
    return any(hold.needs_ops for hold in holds)


def _first_step_to_hold(origin: Origin) -> int:
    """Return the step from which the origin is held. A value from Python was equal until just before it differed."""
    if origin.symptom.is_direct or origin.race:
        return 0
    return origin.step - 1


def _identity(origin: Origin) -> Hashable:
    """Return what an origin has in common with the same origin in another round."""
    return origin.symptom, origin.site.place
