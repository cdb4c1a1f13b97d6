"""Holds origins fixed, round after round, until the runs are identical.

The search keeps these invariants:

1. `last` is the latest round under the holds of all suspects, and every decision is made from it. The runs are
   *explained* only if it was identical and every suspect is held. A round stops early on a difference, never on
   agreement.
2. A direct origin is held as soon as it is seen to matter. Any other difference may be the echo of an earlier one, so
   it is acted on only once it comes first, and only after the causes that leave no event were tried on it.
3. Each advance adds a suspect, and no origin is acted on twice. So the search ends, at the latest after `max_rounds`.
4. Once the runs are identical, a suspect stays only if it is *proven*: it was followed to a result, or the runs were
   seen to differ without its hold. Nothing is blamed for having been held when a difference went.
5. If the runs never become identical, what was held in vain is dropped, and what is only guessed at has no holds, so
   that it is never reported as confirmed.
"""

import os
from dataclasses import replace

from detaudit.causes.origin import Origin, Symptom
from detaudit.causes.pattern import Confirm, Pattern
from detaudit.causes.table import from_found_files, holds_of, to_try
from detaudit.compare.round import Round
from detaudit.diagnose.choices import differing_choices
from detaudit.diagnose.runner import Runner
from detaudit.errors import RunError
from detaudit.findings.suspects import UPSTREAM, Suspect, first_effect, group, guesses, last_file_test, likeliest, races
from detaudit.findings.waits import untried_waits
from detaudit.trace.notes import Chose, Hashed, Notes, Pinned, Recognised, Remark, Repeated, ReproSaved, SeededOften
from detaudit.trace.plan import Hold, HoldKind, Plan, SearchRun
from detaudit.trace.sites import Kind, Line, line_of

HASH_SEEDS = (1, 2, 3, 4)  # tried against the held seed, 0
_BY_TURN = (HoldKind.VALUES, HoldKind.SEED, HoldKind.DRAWS)  # these count how often their place has been reached
_FOR_FINDINGS = (Repeated, ReproSaved, Hashed, Recognised, SeededOften)


class Search:
    def __init__(self, runner: Runner, plan: Plan, start: Round, max_rounds: int) -> None:
        """Prepare a search from `start`, a round that differs. It will add to the holds of `plan`."""
        self.runner, self.plan, self.last, self._max_rounds = runner, plan, start, max_rounds
        self.suspects: list[Suspect] = []
        self.played = 0
        self.notes = Notes()  # of all rounds, in their order; findings are made from them
        self.remarks: list[str] = []
        self._start = start
        self.notes.add(differing_choices(start))
        self._looked_inside = plan.has_hold(HoldKind.INSIDE)
        self._tried: set[tuple[Pattern, Line | None]] = set()
        self._seen_to_differ: set[frozenset[Hold]] = set()  # the holds under which runs did
        # A script's first run may be the odd one out, and then its difference would vanish under any hold at all.
        only_first_differs = len(start.agreement) <= 2 and len(start.agreement[0]) == 1
        if not (start.plan.is_script and only_first_differs):
            self._seen_to_differ.add(frozenset())  # with nothing held

    @property
    def explained(self) -> bool:
        return not self.last.differs and bool(self.suspects) and all(suspect.holds for suspect in self.suspects)

    @property
    def holds(self) -> frozenset[Hold]:
        return frozenset(hold for suspect in self.suspects for hold in suspect.holds)

    def run(self) -> None:
        try:
            while self.last.differs and self.played < self._max_rounds and self._advance():
                pass
            if not self.last.differs:
                self._release_the_innocent()
        except RunError as error:
            self.remarks.append(f"the search ended early, since a run with origins held fixed failed: {error}")
        if self.last.differs:
            self._settle_for_guesses()

    def _play(self, purpose: str, holds: frozenset[Hold], times: int = 1) -> Round:
        round = self.runner.play(purpose, replace(self.plan, holds=holds | self.plan.holds), times=times)
        for kind in _FOR_FINDINGS:
            self.notes.add(round.notes(kind))
        self.notes.add(differing_choices(round))
        # While runs differ, a pinned value may only echo an earlier difference, unless its inputs were equal.
        self.notes.add(note for note in round.notes(Pinned) if note.sure or not round.differs)
        if round.differs:
            self._seen_to_differ.add(holds)
        return round

    def _advance(self) -> bool:
        """Hold more, and play a round. Returns False if there is nothing left to hold."""
        if self.last.differs_only_warm and self._leave_out_resumed_runs():
            return True
        origins = self._open()
        # Missing waits go first, then direct origins. With none, act on what most likely caused the first other
        # difference, the effect.
        effect = first_effect(origins)
        earlier = [origin for origin in origins if effect and effect.follows(origin)]
        new = races(origins, suppose=True) or group(
            [o for o in origins if o.symptom.is_direct and (o.relevant or o in earlier)], effect
        )
        if not new and effect and self.last.differs_only_warm:
            parting = last_file_test(earlier, effect) or effect
            new = [Suspect.of(parting, from_found_files(parting), effect)]
        elif not new and effect:
            first = likeliest(earlier, effect)
            if first.site.kind is Kind.COMPILED and first.symptom is Symptom.OPAQUE and self._look_inside_graphs():
                return True
            if first.symptom not in (*UPSTREAM, Symptom.FILE) and self._try_causes_without_events(first):
                return True
            new = group([origin for origin in origins if origin is first or _same_fault(origin, first)], effect)
        holdable = {origin: holds for origin in origins if (holds := holds_of(origin))}
        for suspect in new:  # a hold also covers what comes later at its place, or from its generator
            suspect.covered = [o for o, holds in holdable.items() if o is not suspect.origin and holds <= suspect.holds]
        self.suspects += new
        # A test for a file needs no hold: in the next round, every run finds the file.
        if not any(suspect.holds or suspect.origin.symptom is Symptom.FILE for suspect in new):
            return False
        self.played += 1
        self._move_on(self._play(f"holding origins fixed, round {self.played}", self.holds), new)
        return True

    def _look_inside_graphs(self) -> bool:
        """Go on with compiled graphs recorded kernel by kernel, if the runs still differ that way. It is tried once."""
        if self._looked_inside:
            return False
        self._looked_inside, inside = True, frozenset([Hold(HoldKind.INSIDE)])
        try:
            round = self._play("looking inside compiled graphs", self.holds | inside, times=2)
        except RunError as error:
            self.remarks.append(f"compiled graphs are named as a whole, since a run that looked inside failed: {error}")
            return False
        # Runs that generate different code have no kernels to pair.
        if any(note.compiling for note in self.notes.of(Chose)) or not _shows_in_graphs(round):
            self.remarks.append("compiled graphs are named as a whole, since no one kernel of theirs was seen to vary")
            self.runner.discard(round)
            return False
        known = {note.text for note in self._start.notes(Remark)}
        self.remarks += (note.text for note in round.notes(Remark) if note.text not in known)
        self.plan = replace(self.plan, holds=self.plan.holds | inside)
        self._move_on(round, [])
        return True

    def _leave_out_resumed_runs(self) -> bool:
        """Start every run from the original files, if one that resumes may differ only because of our holds.

        It skips steps, and so meets held values and seeded draws at other turns.
        """
        resumed = any(comparison.resumed for comparison in self.last.comparisons)
        if not resumed or not any(hold.kind in _BY_TURN for hold in self.holds):
            return False
        self.remarks.append("the proof leaves out runs that resume from earlier files; audit again after the fixes")
        self.plan = replace(self.plan, holds=self.plan.holds | {Hold(HoldKind.FILES)})
        self._move_on(self._play("starting each run from the original files", self.holds), [])
        return True

    def _move_on(self, round: Round, new: list[Suspect]) -> None:
        """Note what the holds of the new suspects did in `round`, and make it the last."""
        for suspect in new:
            recurs = _recurs(suspect.effect or suspect.origin, round)
            suspect.gone = bool(suspect.holds) and not recurs
            # By now every run finds the file, so it does not explain a difference that is still there.
            is_file_test = suspect.origin.symptom is Symptom.FILE and not suspect.holds
            if is_file_test and recurs and not _recurs(suspect.origin, round):
                self.suspects.remove(suspect)
        has_repros = self.last.plan.kind == SearchRun(repro=True)  # in its store, from where they are copied later
        if self.last is not self._start and not has_repros:
            self.runner.discard(self.last)
        self.last = round

    def _open(self) -> list[Origin]:
        """The last round's origins that nothing has been done about."""
        holds = self.holds | self.plan.holds
        unheld = {(s.origin.symptom, s.origin.site.place) for s in self.suspects if not s.holds}
        return [o for o in self.last.origins if not _is_covered(o, holds) and (o.symptom, o.site.place) not in unheld]

    def _try_causes_without_events(self, effect: Origin) -> bool:
        """Try the hold of each such cause, once for each line. Returns whether one was confirmed."""
        for hypothesis in to_try(effect):
            pattern = hypothesis.pattern
            # Another seed brings the difference back, which is all that letting go of the hold would show.
            suspect = Suspect.of(effect, hypothesis, proven=pattern.confirm is Confirm.OTHER_SEED)
            attempt = pattern, line_of(effect.site.stack)
            if suspect.holds <= self.holds | self.plan.holds or attempt in self._tried or not self._can_vary(pattern):
                continue
            self._tried.add(attempt)
            round = self._play(f"testing for {hypothesis.cause}", self.holds | suspect.holds)
            if not _recurs(effect, round) and self._is_confirmed(pattern, effect, round):
                self.played += 1
                self.suspects.append(suspect)
                self._move_on(round, [suspect])
                return True
            self.runner.discard(round)
        return False

    def _can_vary(self, pattern: Pattern) -> bool:
        """The hash seed cannot be the cause if all runs have the same."""
        seed_varies = self.runner.workload.fresh and os.environ.get("PYTHONHASHSEED", "random") in ("random", "")
        return seed_varies or pattern.confirm is not Confirm.OTHER_SEED

    def _is_confirmed(self, pattern: Pattern, effect: Origin, steady: Round) -> bool:
        """Make the pattern's own check. `steady` is the round in which its hold made `effect` go."""
        if pattern.confirm is Confirm.OTHER_SEED:
            return self._other_seed_changes(effect, steady)
        return pattern.confirm is not Confirm.HASHING or any(steady.notes(Hashed))

    def _other_seed_changes(self, effect: Origin, steady: Round) -> bool:
        """Does another hash seed bring the difference back, and repeat too? One alone may steady a program by luck."""
        for seed in HASH_SEEDS:
            holds = self.holds | self.plan.holds | {Hold(HoldKind.HASH_SEED, number=seed)}
            changed = self.runner.against(steady, "trying another hash seed", replace(steady.plan, holds=holds))
            if _recurs(effect, Round(steady.plan, steady.folder, [changed])):
                return not _recurs(effect, self._play("trying another hash seed", holds))
        return False

    def _release_the_innocent(self) -> None:
        """Let go of each hold that is not proven. If the runs stay identical, it was no origin."""
        for suspect in list(self.suspects):
            rest = frozenset(hold for other in self.suspects if other is not suspect for hold in other.holds)
            if suspect.proven or not suspect.holds or rest in self._seen_to_differ:
                suspect.proven = True
                continue
            round = self._play("checking that each origin matters", rest)
            suspect.proven = round.differs
            if untried := [note for note in untried_waits(round) if note.site.place == suspect.origin.site.place]:
                self.remarks.append(f"{untried[0].sentence}, which could not be tried with the other origins held")
            if not round.differs:
                self.suspects.remove(suspect)
                self.last = round
        if not self.suspects:
            self.remarks.append("the runs differed at first, but not when they were repeated")
            self._add_guesses(self._start.origins)

    def _settle_for_guesses(self) -> None:
        """With no proof, keep what reaches a result, or was alone seen to remove a difference that does."""
        helped = [suspect for suspect in self.suspects if suspect.effect and suspect.gone]

        def stays(suspect: Suspect) -> bool:
            if (race := suspect.origin.race) and race.supposed and not suspect.effect:
                return False
            if not suspect.effect or not suspect.holds or suspect.origin.symptom is Symptom.SHARED:
                return True
            return [other for other in helped if other.effect is suspect.effect] == [suspect]

        self.suspects = list(filter(stays, self.suspects))
        if self.played >= self._max_rounds or not self.suspects:
            self._add_guesses(self._open())

    def _add_guesses(self, origins: list[Origin]) -> None:
        self.suspects += (replace(suspect, holds=frozenset()) for suspect in guesses(origins))


def _is_covered(origin: Origin, holds: frozenset[Hold]) -> bool:
    own = holds_of(origin)
    return bool(own) and own <= holds


def _shows_in_graphs(round: Round) -> bool:
    return any(origin.site.graph and origin.symptom in (Symptom.KERNEL, Symptom.OPAQUE) for origin in round.origins)


def _same_fault(origin: Origin, other: Origin) -> bool:
    """Can `origin` be held, and is it the same difference as `other`, seen in another run or module?"""
    if origin.symptom is not other.symptom or not (holds := holds_of(origin)):
        return False
    return holds == holds_of(other) or origin.site.place == other.site.place


def _recurs(effect: Origin, round: Round) -> bool:
    """Does the round have a difference like `effect` on its line?"""
    line = line_of(effect.site.stack)
    return any(
        origin.symptom.is_direct == effect.symptom.is_direct
        and line_of(origin.site.stack) == line
        and (origin.relevant or not effect.relevant)
        for origin in round.origins
    )
