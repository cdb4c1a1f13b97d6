"""Finds all origins by holding them fixed, round after round, until the runs are identical.

An origin hides those behind it, because their inputs already differ. So each advance picks *suspects* from the latest
round, adds their holds, and plays another round. A *direct* origin shows in the traces by itself, as an op with equal
inputs and different outputs does. An *echo* only repeats an earlier difference that travelled unseen.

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
6. A round whose runs were ended early is `last` only while it differs. A proof has the whole length.
"""

from dataclasses import replace
from typing import Protocol

from detaudit.causes.origin import Origin, Symptom
from detaudit.causes.table import Cause, from_found_files, holds_of
from detaudit.compare.choices import differing_choices
from detaudit.compare.round import Round
from detaudit.diagnose import zoom
from detaudit.diagnose.draws import seeds_change
from detaudit.diagnose.eventless import EventlessCauses
from detaudit.diagnose.runner import Runner
from detaudit.diagnose.sources import Sources
from detaudit.errors import RunError
from detaudit.findings.suspects import (
    UPSTREAM,
    Suspect,
    first_effect,
    group,
    guesses,
    guesses_of,
    last_file_test,
    likeliest,
    prompt_draws,
    races,
    recurs,
)
from detaudit.findings.waits import untried_waits
from detaudit.trace.notes import (
    Chose,
    Notes,
    Pinned,
    Recognised,
    Remark,
    Repeated,
    ReproSaved,
    SeededOften,
    UnwrittenState,
)
from detaudit.trace.plan import Hold, HoldKind, Plan, SearchRun
from detaudit.trace.sites import Kind

# A difference that was seen without ops gets this many times the usual runs to show again with them.
PATIENCE = 3
# These holds depend on how many times their place has been reached.
_BY_TURN = (HoldKind.VALUES, HoldKind.LINE, HoldKind.SEED, HoldKind.DRAWS)
# Findings are made from these kinds of note.
_FOR_FINDINGS = (Repeated, ReproSaved, Recognised, SeededOften, UnwrittenState)


class Wording(Protocol):
    """What the search needs from the code that turns suspects into findings."""

    def tell(self, suspects: list[Suspect], notes: Notes) -> None: ...

    def is_in_baseline(self, suspect: Suspect, notes: Notes) -> bool: ...


class Search:
    """One search for origins. Call `run`, and then read `suspects`, `explained` and `remarks`."""

    def __init__(self, runner: Runner, plan: Plan, start: Round, max_rounds: int, wording: Wording) -> None:
        """Prepare a search from `start`, a round that differs. It will add to the holds of `plan`."""
        self.runner, self.plan, self.last, self._max_rounds = runner, plan, start, max_rounds
        self._wording = wording
        # This is the first round that recorded the ops of its first difference. A round's `blur` is its first differing
        # value, if the ops that led to that were not recorded.
        self.located = None if start.blur else start
        self.suspects: list[Suspect] = []
        self.played = 0
        # The notes of all rounds are collected in order, and findings are made from them.
        self.notes = Notes()
        self.remarks: list[str] = []
        self._start = start
        self._sources = Sources(runner, self._holding, self._play, self.remarks)
        self.notes.add(differing_choices(start))
        self._looked_inside = plan.has_hold(HoldKind.INSIDE)
        self._eventless = EventlessCauses(runner, self._play, self._is_known)
        # Other seeds at these places were seen to change nothing.
        self._idle: frozenset[Hold] = frozenset()
        # Runs were seen to differ under each of these sets of holds.
        self._seen_to_differ: set[frozenset[Hold]] = set()
        # A script's first run may be the odd one out, and then its difference would vanish under any hold at all.
        only_first_differs = len(start.agreement) <= 2 and len(start.agreement[0]) == 1
        if not (start.plan.is_script and only_first_differs):
            # The empty set means that the runs differ with nothing held.
            self._seen_to_differ.add(frozenset())

    @property
    def explained(self) -> bool:
        return not self.last.differs and bool(self.suspects) and all(s.holds and s.proven for s in self.suspects)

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
        finally:
            if self.last.differs:
                self._settle_for_guesses()
            for suspect in self.suspects if not self.last.differs else ():
                suspect.gone &= suspect.proven

    def _holding(self, holds: frozenset[Hold]) -> Plan:
        """Return the plan with these holds. A hold on a value from Python needs ops only from that value's step on."""
        plan = replace(self.plan, holds=holds | self.plan.holds)
        origins = [s.origin for s in self.suspects if any(hold.needs_ops for hold in s.holds & holds)]
        since = min((0 if o.symptom.is_direct or o.race else o.step - 1 for o in origins), default=0)
        if plan.zoom and since > 0 and not any(hold.needs_ops for hold in self.plan.holds):
            return replace(plan, zoom=replace(plan.zoom, since=since))
        return zoom.for_holds(plan)

    def _play(self, purpose: str, holds: frozenset[Hold], times: int = 1) -> Round:
        return self._noted(self.runner.play(purpose, self._holding(holds), times=times), holds)

    def _noted(self, round: Round, holds: frozenset[Hold]) -> Round:
        """Collect the notes of a round that was played under these holds, and return the round."""
        for kind in _FOR_FINDINGS:
            self.notes.add(round.notes(kind))
        self.notes.add(differing_choices(round))
        # While runs differ, a pinned value may only echo an earlier difference, unless its inputs were equal.
        self.notes.add(note for note in round.notes(Pinned) if note.sure or not round.differs)
        if round.differs:
            self._seen_to_differ.add(holds)
        return round

    def _advance(self) -> bool:
        """Hold more, and play a round. Return False if there is nothing left to hold."""
        if self.last.differs_only_warm and self._leave_out_resumed_runs():
            return True
        origins = self._open()
        if blur := self.last.blur:
            return self._hold(new, origins) if (new := prompt_draws(origins, blur)) else self._look_closer(blur)
        # Missing waits go first, then direct origins. If there are none, the search acts on the likeliest cause of the
        # effect, which is the first other difference that reaches a result.
        effect = first_effect(origins)
        earlier = [origin for origin in origins if effect and effect.follows(origin)]
        new = races(origins, suppose=True) or group(
            [o for o in origins if o.symptom.is_direct and (o.relevant or o in earlier)], effect
        )
        if not new and effect and self.last.differs_only_warm:
            parting = last_file_test(earlier, effect) or effect
            new = [Suspect.of(parting, from_found_files(parting), effect)]
        elif not new and effect:
            first = likeliest(self._sources.without_idle_draws(earlier, effect, self.holds, self.last), effect)
            if first.site.kind is Kind.COMPILED and first.symptom is Symptom.OPAQUE and self._look_inside_graphs():
                return True
            if first.symptom not in (*UPSTREAM, Symptom.FILE) and self._try_eventless_causes(first):
                return True
            new = group([origin for origin in origins if origin is first or _same_fault(origin, first)], effect)
            if first is not effect and first.symptom.is_received:
                # Processes have no common order, so this value may only be what `effect` has sent there.
                new = [replace(suspect, proven=False) for suspect in new]
            if new[0].hypothesis.pattern.from_python:
                purpose = f"holding origins fixed, round {self.played + 1}"
                new, round = self._sources.hold(new, self.holds, self.last, purpose)
                return self._hold(new, origins, round)
            if first.symptom is Symptom.RESEEDED and not self._is_known(new[0]):
                self._sources.follow_seed(new[0], self.holds, self.last)
        return self._hold(new, origins)

    def _hold(self, new: list[Suspect], origins: list[Origin], round: Round | None = None) -> bool:
        """Add the suspects and play a round under their holds, unless `round` already is one.

        Return False if none of them can be held.
        """
        holdable = {origin: holds for origin in origins if (holds := holds_of(origin))}
        # A hold also covers what comes later at its place, or from its generator.
        for suspect in new:
            suspect.covered = [o for o, holds in holdable.items() if o is not suspect.origin and holds <= suspect.holds]
            suspect.covers_no_more = self.last.shows_all(suspect.origin.site.kind)
        self.suspects += new
        self._wording.tell([suspect for suspect in new if suspect.proven], self.notes)
        # A test for a file needs no hold: in the next round, every run finds the file.
        if not any(suspect.holds or suspect.origin.symptom is Symptom.FILE for suspect in new):
            return False
        self.played += 1
        purpose = f"holding origins fixed, round {self.played}"
        round = round or self._repeat_first_run(purpose) or self._play(purpose, self.holds)
        if self._are_idle_seeds(new, round):
            self._idle = self._idle.union(*(suspect.holds for suspect in new))
            self.suspects = [suspect for suspect in self.suspects if suspect not in new]
        else:
            self._move_on(round, new)
        return True

    def _are_idle_seeds(self, new: list[Suspect], round: Round) -> bool:
        """Return whether the output became equal in `round` only by chance, and not through the seeds of `new`.

        No op leads from a draw to what is printed or written, so an experiment takes the place of that evidence.
        """
        are_for_output = all(each.effect and each.effect.mismatch and not each.proven for each in new)
        are_seeds = all(each.hold_kinds == {HoldKind.SEED} for each in new)
        gone = [origin for origin in self.last.origins if origin.mismatch and not recurs(origin, round)]
        if not (are_for_output and are_seeds and gone) or all(map(self._is_known, new)):
            return False
        # The experiment's runs start from the original files, and so never come to what only a warm run does.
        if self.last.differs_only_warm:
            return False
        if not seeds_change(self.runner, new, gone, round):
            return True
        new[0].proven = len(new) == 1
        return False

    def _repeat_first_run(self, purpose: str) -> Round | None:
        """Try a proof that reuses the first run, which saves a run. Return None if that fails or does not apply.

        It applies if unseeded generators are the only origins. The other runs then get the first run's entropy.
        """
        start = self._start
        draws = [(s.origin.process, s.origin.first_draw) for s in self.suspects if s.hold_kinds == {HoldKind.SEED}]
        repeatable = [name == "main" and draw and draw.seeding and draw.seeding.is_repeatable for name, draw in draws]
        if self.last is not start or start.is_cut or not start.plan.entropy or start.plan.holds:
            return None
        if len(draws) < len(self.suspects) or not all(repeatable):
            return None
        round = self.runner.replay(purpose, start, replace(start.plan, holds=self.holds))
        if round.differs:
            return None
        # Other runs have now repeated the first, so it was not the odd one out.
        self._seen_to_differ.add(frozenset())
        return self._noted(round, self.holds)

    def _look_closer(self, blur: Origin) -> bool:
        """Record the ops around the step where the runs part. If that does not show why, record them all."""
        plan = zoom.around(self._holding(self.holds), blur.step)
        round = self.runner.up_to("looking closer", plan, blur.step + zoom.STEPS_AFTER + 1) if plan.zoom else None
        if round and round.differs and not round.blur and not round.is_doubtful:
            self.plan = replace(self.plan, zoom=plan.zoom and replace(plan.zoom, since=None))
        else:
            self.plan = zoom.all_ops(self.plan)
            round = self.runner.play("recording all ops", self._holding(self.holds), times=PATIENCE)
        if not round.differs:
            self.remarks.append(
                f"runs differed from step {blur.step} on, but {round.runs} more with every op recorded did not. "
                "A rare race may show with more --runs"
            )
            return False
        # With an origin held, the runs would start to differ later than they really do.
        if not self.suspects:
            self.located = self.located or round
        self._move_on(self._noted(round, self.holds), [])
        return not round.blur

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
        """Start every run from the original files, if a run that resumes may differ only because of the holds.

        Such a run skips steps, and so meets held values and seeded draws in other positions.
        """
        resumed = any(comparison.resumed for comparison in self.last.comparisons)
        if not resumed or not any(hold.kind in _BY_TURN for hold in self.holds):
            return False
        self.remarks.append("the proof leaves out runs that resume from earlier files; audit again after the fixes")
        self.plan = replace(self.plan, holds=self.plan.holds | {Hold(HoldKind.FILES)})
        self._move_on(self._play("starting each run from the original files", self.holds), [])
        return True

    def _move_on(self, round: Round, new: list[Suspect]) -> None:
        """Note what the holds of the new suspects did in `round`, and make it the last round."""
        for suspect in new:
            is_back = recurs(suspect.effect or suspect.origin, round)
            suspect.gone = bool(suspect.holds) and not is_back
            # By now every run finds the file, so it does not explain a difference that is still there.
            is_file_test = suspect.origin.symptom is Symptom.FILE and not suspect.holds
            if is_file_test and is_back and not recurs(suspect.origin, round):
                self.suspects.remove(suspect)
        self._note_reach(round, new)
        self._wording.tell([suspect for suspect in new if suspect.gone and suspect.proven], self.notes)
        # Repro scripts stay in their round's store until they are copied out.
        has_repros = self.last.plan.kind == SearchRun(repro=True)
        if self.last is not self._start and not has_repros:
            self.runner.discard(self.last)
        self.last = round

    def _note_reach(self, round: Round, new: list[Suspect]) -> None:
        """Note whether the new suspects changed nothing but printed or written output.

        That can be told only if all other holds are seeds, since a held value could hide more of their effects.
        """
        others = (suspect for suspect in self.suspects if suspect not in new)
        if not round.differs and all(suspect.hold_kinds <= {HoldKind.SEED} for suspect in others):
            for suspect in new:
                suspect.only_files = self.last.only_files
                suspect.only_mismatch = self.last.only_mismatch

    def _open(self) -> list[Origin]:
        """Return the last round's origins that the search has not yet acted on."""
        holds = self.holds | self.plan.holds | self._idle
        unheld = {(s.origin.symptom, s.origin.site.place) for s in self.suspects if not s.holds}
        origins = self.last.origins
        left = [o for o in origins if not _is_covered(o, holds) and (o.symptom, o.site.place) not in unheld]
        # While an origin in torch resists its hold, what is printed or written may only be its echo.
        resists = any(each.relevant and not each.mismatch for each in set(origins).difference(left))
        return [origin for origin in left if not (resists and origin.mismatch)]

    def _try_eventless_causes(self, effect: Origin) -> bool:
        """Test the causes that leave no event, and return whether one was confirmed."""
        if not (found := self._eventless.confirmed(effect, self.holds, self.plan.holds)):
            return False
        self.played += 1
        located, round = self._sources.locate(found[0], self.holds, self.last, found[1])
        self.suspects += located
        self._move_on(round, located)
        return True

    def _is_known(self, suspect: Suspect) -> bool:
        """Return whether the baseline lists the suspect, which was then proved when the baseline was written.

        That does not count while the first run may be the odd one out.
        """
        return frozenset() in self._seen_to_differ and self._wording.is_in_baseline(suspect, self.notes)

    def _release_the_innocent(self) -> None:
        """Release each unproven hold in turn. If the runs stay identical without it, its suspect was no origin."""
        for index, suspect in enumerate(self.suspects[:-1]):
            if _may_be_echo(suspect, self.last) or _may_be_mispaired(suspect, self.suspects[index + 1 :]):
                suspect.proven = False
        for suspect in list(self.suspects):
            rest = frozenset(hold for other in self.suspects if other is not suspect for hold in other.holds)
            all_known = all(map(self._is_known, self.suspects))
            if suspect.proven or not suspect.holds or rest in self._seen_to_differ or all_known:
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
            self._add_guesses([each for each in guesses_of(self._start) if not each.holds & self._idle])
        self._wording.tell([suspect for suspect in self.suspects if suspect.proven], self.notes)

    def _settle_for_guesses(self) -> None:
        """End without a proof. Keep each suspect that reaches a result, or alone removed a difference that does."""
        helped = [suspect for suspect in self.suspects if suspect.effect and suspect.gone]

        def stays(suspect: Suspect) -> bool:
            if suspect.origin.overwritten:
                return False
            if (race := suspect.origin.race) and race.supposed and not suspect.effect:
                return False
            was_seen_to_race = suspect.origin.symptom in (Symptom.SHARED, Symptom.OVERTAKEN)
            if not suspect.effect or not suspect.holds or was_seen_to_race:
                return True
            return [other for other in helped if other.effect is suspect.effect] == [suspect]

        self.suspects = list(filter(stays, self.suspects))
        if self.played >= self._max_rounds or not self.suspects:
            blur = self.last.blur
            self._add_guesses(self._unrefuted(prompt_draws(self._open(), blur)) if blur else guesses(self._open()))

    def _unrefuted(self, suspects: list[Suspect]) -> list[Suspect]:
        """Return the suspects, except those that were held in runs that still differed."""
        return [each for each in suspects if not any(each.holds <= holds for holds in self._seen_to_differ)]

    def _add_guesses(self, suspects: list[Suspect]) -> None:
        self.suspects += (replace(suspect, holds=frozenset()) for suspect in suspects)


def _is_covered(origin: Origin, holds: frozenset[Hold]) -> bool:
    own = holds_of(origin)
    return bool(own) and own <= holds


def _may_be_echo(suspect: Suspect, proof: Round) -> bool:
    """Return whether a value from Python, whose source was not found, stopped differing under the later holds."""
    if suspect.source or not suspect.hypothesis.pattern.from_python:
        return False
    places = {hold.place for hold in suspect.holds}
    return not any(note.site.place in places for note in proof.notes(Pinned))


def _may_be_mispaired(suspect: Suspect, later: list[Suspect]) -> bool:
    """Return whether a value from Python was followed to a result while a set still put the ops in another order.

    Ops that are paired out of order can read memory that still carries the difference of an unrelated, dead tensor.
    """
    is_from_python = suspect.origin.symptom in (Symptom.ENTRY, Symptom.CONSTANT, Symptom.UNTRACED)
    return is_from_python and any(other.hypothesis.cause in (Cause.HASH_ORDER, Cause.OP_ORDER) for other in later)


def _shows_in_graphs(round: Round) -> bool:
    return any(origin.site.graph and origin.symptom in (Symptom.KERNEL, Symptom.OPAQUE) for origin in round.origins)


def _same_fault(origin: Origin, other: Origin) -> bool:
    """Return whether `origin` can be held, and is the same difference as `other` in another run or module."""
    if origin.symptom is not other.symptom or not (holds := holds_of(origin)):
        return False
    return holds == holds_of(other) or origin.site.place == other.site.place
