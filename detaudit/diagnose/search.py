"""Holds origins fixed, round after round, until the runs are identical."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from detaudit.causes.origin import Origin, Symptom
from detaudit.compare.comparison import Note
from detaudit.diagnose.runner import Round, Runner
from detaudit.errors import RunError
from detaudit.trace.events import line_of
from detaudit.trace.plan import Hold, HoldKind, Plan

HASH_SEEDS = (1, 2, 3, 4)  # tried against the held seed, 0
_BY_ADDRESS = (Symptom.SWAP, Symptom.PARTING, Symptom.ENTRY, Symptom.CONSTANT, Symptom.VIEW)
_BY_TURN = (HoldKind.VALUES, HoldKind.SEED, HoldKind.DRAWS)


@dataclass(eq=False)
class Suspect:
    """An origin that the search has acted on."""

    origin: Origin
    holds: frozenset[Hold]
    effect: Origin | None = None  # the difference that it was held to explain, if it does not reach a result itself
    covered: list[Origin] = field(default_factory=list)  # the same place in other modules, or later draws
    proven: bool = False  # runs were seen to differ because of it
    gone: bool = False  # its difference was seen to stop once it was held


@dataclass
class Search:
    runner: Runner
    plan: Plan  # of each round; the search adds to its holds
    last: Round
    max_rounds: int
    suspects: list[Suspect] = field(default_factory=list)
    played: int = 0
    notes: list[Note] = field(default_factory=list)  # of pins; later rounds come later
    remarks: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._first = self.last
        self._probed: set[tuple[HoldKind, str]] = set()
        # A difference that only the first run had would vanish under any hold at all.
        recurs = len(self.last.agreement) > 2 or len(self.last.agreement[0]) > 1 or not self.last.plan.script
        self._seen_to_differ: set[frozenset[Hold]] = {frozenset()} if recurs else set()

    @property
    def explained(self) -> bool:
        return not self.last.differs and bool(self.suspects) and all(suspect.holds for suspect in self.suspects)

    @property
    def holds(self) -> frozenset[Hold]:
        return frozenset(hold for suspect in self.suspects for hold in suspect.holds)

    def run(self) -> None:
        try:
            while self.last.differs and self.played < self.max_rounds and self._advance():
                pass
            if not self.last.differs:
                self._release_the_innocent()
        except RunError as error:
            self.remarks.append(f"the search ended early, since a run with origins held fixed failed: {error}")
        if self.last.differs:
            self._settle_for_guesses()

    def play(self, purpose: str, holds: Iterable[Hold]) -> Round:
        held = frozenset(holds)
        round = self.runner.play(purpose, replace(self.plan, holds=tuple(sorted({*held, *self.plan.holds}))))
        self.notes += (
            note for kind in ("repeated", "repro", "hashed", "known", "reseeded") for note in round.notes(kind)
        )
        self.notes += (note for note in round.notes("pin") if not round.differs or note.fields["sure"])
        if round.differs:
            self._seen_to_differ.add(held)
        return round

    def _advance(self) -> bool:
        """Hold more, and play a round. Returns False if there is nothing left to hold."""
        if self.last.differs_only_warm and self._leave_out_resumed_runs():
            return True
        origins = self._open(self.last)
        effect = first_effect(origins)
        earlier = [origin for origin in origins if effect and effect.follows(origin)]
        new = group([o for o in origins if o.symptom.is_direct and (o.relevant or o in earlier)], effect)
        if not new and effect and self.last.differs_only_warm:
            tests = [
                origin for origin in earlier if origin.symptom is Symptom.FILE and origin.process == effect.process
            ]
            new = [Suspect(tests[-1] if tests else effect, frozenset([Hold(HoldKind.FILES)]), effect)]
        elif not new and effect:
            cause = _likeliest(earlier, effect)
            if cause.symptom not in (Symptom.ARRIVAL, Symptom.SHARED, Symptom.RESEEDED, Symptom.FILE) and self._probe(
                cause
            ):
                return True
            new = group([o for o in origins if o is cause or (o.holds and _same_fault(o, cause))], effect)
        for suspect in new:  # a hold also covers what comes later at its place, or from its generator
            covered = (origin for origin in origins if origin.holds and origin.holds <= suspect.holds)
            suspect.covered = [origin for origin in covered if origin is not suspect.origin]
        self.suspects += new
        if not any(suspect.holds or suspect.origin.symptom is Symptom.FILE for suspect in new):
            return False
        self.played += 1
        self._move_on(self.play(f"holding origins fixed, round {self.played}", self.holds), new)
        return True

    def _leave_out_resumed_runs(self) -> bool:
        """A run that skips steps meets held values and seeded draws at other turns, so its difference may be ours."""
        resumed = any(comparison.resumed for comparison in self.last.comparisons)
        if not resumed or not any(hold.kind in _BY_TURN for hold in self.holds):
            return False
        self.remarks.append("the proof leaves out runs that resume from earlier files; audit again after the fixes")
        self.plan = replace(self.plan, holds=(*self.plan.holds, Hold(HoldKind.FILES)))
        self._move_on(self.play("starting each run from the original files", self.holds), [])
        return True

    def _move_on(self, round: Round, new: list[Suspect]) -> None:
        for suspect in new:
            recurs = _recurs(suspect.effect or suspect.origin, round)
            suspect.gone = bool(suspect.holds) and not recurs
            # By now every run finds the file, so it does not explain a difference that is still there.
            if (
                suspect.origin.symptom is Symptom.FILE
                and not suspect.holds
                and recurs
                and not _recurs(suspect.origin, round)
            ):
                self.suspects.remove(suspect)
        if self.last is not self._first and not self.last.plan.repro:
            self.runner.discard(self.last)
        self.last = round

    def _open(self, round: Round) -> list[Origin]:
        """The round's origins that nothing has been done about."""
        holds, places = (
            {*self.holds, *self.plan.holds},
            {(s.origin.symptom, s.origin.site.place) for s in self.suspects if not s.holds},
        )
        return [
            origin
            for origin in round.origins
            if not (origin.holds and origin.holds <= holds) and (origin.symptom, origin.site.place) not in places
        ]

    def _probe(self, effect: Origin) -> bool:
        """Test the causes that leave no event: the order of sets."""
        hash_varies = self.runner.workload.fresh and os.environ.get("PYTHONHASHSEED", "random") in ("random", "")
        by_address, by_string = Hold(HoldKind.TENSOR_HASH), Hold(HoldKind.HASH_SEED)
        candidates = [by_address] * (effect.symptom in _BY_ADDRESS) + [by_string] * hash_varies
        if effect.symptom is not Symptom.SWAP:
            candidates.reverse()
        for hold in candidates:
            if hold in (*self.holds, *self.plan.holds) or (hold.kind, line_of(effect.site.stack)) in self._probed:
                continue
            self._probed.add((hold.kind, line_of(effect.site.stack)))
            round = self.play("testing the order of sets", self.holds | {hold})
            confirmed = self._other_seed_changes if hold is by_string else self._something_was_hashed
            if not _recurs(effect, round) and confirmed(effect, round):
                self.played += 1
                self.suspects.append(Suspect(effect, frozenset([hold]), proven=hold is by_string))
                self._move_on(round, self.suspects[-1:])
                return True
            self.runner.discard(round)
        return False

    def _other_seed_changes(self, effect: Origin, steady: Round) -> bool:
        """One hash seed may steady a program by luck. Another must bring the difference back, and repeat too."""
        for seed in HASH_SEEDS:
            holds = tuple(sorted({*self.holds, *self.plan.holds, Hold(HoldKind.HASH_SEED, number=seed)}))
            changed = self.runner.against(steady, "trying another hash seed", replace(steady.plan, holds=holds))
            if _recurs(effect, Round(steady.plan, steady.folder, [changed])):
                return not _recurs(effect, self.play("trying another hash seed", holds))
        return False

    @staticmethod
    def _something_was_hashed(effect: Origin, steady: Round) -> bool:
        return any(steady.notes("hashed"))

    def _release_the_innocent(self) -> None:
        """Let go of each hold that was a guess. If the runs stay identical, it was no origin."""
        for suspect in list(self.suspects):
            rest = frozenset(hold for other in self.suspects if other is not suspect for hold in other.holds)
            if suspect.proven or not suspect.holds or rest in self._seen_to_differ:
                suspect.proven = True
                continue
            round = self.play("checking that each origin matters", rest)
            suspect.proven = round.differs
            if not round.differs:
                self.suspects.remove(suspect)
                self.last = round
        if not self.suspects:
            self.remarks.append("the runs differed at first, but not when they were repeated")
            self.suspects = guesses(self._first.origins)
            for suspect in self.suspects:
                suspect.holds = frozenset()

    def _settle_for_guesses(self) -> None:
        """With no proof, keep what reaches a result, or was seen to remove a difference that does."""
        helpers = [suspect for suspect in self.suspects if suspect.effect and suspect.gone]
        self.suspects = [
            suspect
            for suspect in self.suspects
            if not suspect.effect
            or not suspect.holds
            or suspect.origin.symptom is Symptom.SHARED
            or [other for other in helpers if other.effect is suspect.effect] == [suspect]
        ]
        if self.played >= self.max_rounds or not self.suspects:
            for suspect in guesses(self._open(self.last)):
                suspect.holds = frozenset()
                self.suspects.append(suspect)


def first_effect(origins: list[Origin]) -> Origin | None:
    """The earliest difference that reaches a result and does not speak for itself."""
    effects = [origin for origin in origins if origin.relevant and not origin.symptom.is_direct]
    return min(effects, key=lambda origin: origin.symptom.is_received, default=None)


def guesses(origins: list[Origin]) -> list[Suspect]:
    """The origins that can be named without an experiment."""
    direct = [origin for origin in origins if origin.symptom.is_direct and origin.relevant]
    effect = first_effect(origins)
    if effect is None or any(effect.follows(origin) for origin in direct):
        return group(direct, None)
    earlier = [origin for origin in origins if effect.follows(origin)]
    sources = [o for o in earlier if o.symptom.is_direct and (o.left_torch or (not o.site.random and o.first_draw))]
    # Only a value that comes from Python can have been drawn there.
    sources = sources if effect.symptom is not Symptom.UNSEEN_WRITE else []
    return group([sources[-1] if sources else _likeliest(earlier, effect)], effect) + group(direct, None)


def group(origins: list[Origin], effect: Origin | None) -> list[Suspect]:
    """One suspect for each way of holding."""
    suspects: dict[object, Suspect] = {}
    for origin in sorted(origins, key=lambda origin: (not origin.relevant, not origin.left_torch)):
        key = origin.site.place if origin.slots or not origin.holds else origin.holds
        if key in suspects:
            suspects[key].covered.append(origin)
            suspects[key].holds |= origin.holds
        else:
            # A generator's or allocation's taint may linger on memory that has been partly overwritten.
            proven = origin.relevant and origin.symptom not in (
                Symptom.UNSEEDED,
                Symptom.RESEEDED,
                Symptom.UNINITIALIZED,
            )
            suspects[key] = Suspect(origin, origin.holds, None if origin.relevant else effect, proven=proven)
    return list(suspects.values())


def _likeliest(earlier: list[Origin], effect: Origin) -> Origin:
    """Of the differences that may have caused `effect`, the one to try first."""
    for symptom in (Symptom.ARRIVAL, Symptom.SHARED, Symptom.RESEEDED):
        if found := [origin for origin in [*earlier, effect] if origin.symptom is symptom]:
            return max(found, key=lambda origin: origin.relevant)
    if files := [origin for origin in earlier if origin.symptom is Symptom.FILE and origin.process == effect.process]:
        return files[-1]
    # A value can only have caused it by a way round torch: through Python, a thread, a process or outside code.
    unseen = effect.symptom in (Symptom.UNSEEN_WRITE, Symptom.OPAQUE) or effect.symptom.is_received
    routes = (
        origin
        for origin in earlier
        if origin.holds
        and not origin.symptom.is_direct
        and not origin.symptom.is_received
        and (origin.left_torch or unseen)
    )
    elsewhere = (origin for origin in earlier if origin.site.pooled or origin.process != effect.process)
    adopted = (origin for origin in elsewhere if origin.adopted and not _sends_tensor(origin))
    return next(routes, next(adopted, effect))


def _sends_tensor(origin: Origin) -> bool:
    """torch adopts a tensor's memory to copy it for another process."""
    return any(frame.file.endswith(os.path.join("torch", "storage.py")) for frame in origin.site.stack)


def _same_fault(one: Origin, other: Origin) -> bool:
    return one.symptom is other.symptom and (one.holds == other.holds or one.site.place == other.site.place)


def _recurs(effect: Origin, round: Round) -> bool:
    line = line_of(effect.site.stack)
    return any(
        origin.symptom.is_direct == effect.symptom.is_direct
        and line_of(origin.site.stack) == line
        and (origin.relevant or not effect.relevant)
        for origin in round.origins
    )
