"""The strategy of the *guided* run, which meets all origins in kernels and generators at once.

An origin hides the ops behind it, since their inputs differ. So beside the origins that are known, the guided run
*watches* every op whose outputs the first run has kept. Where such an op has the first run's inputs and gives other
outputs, it gets the first run's, and the run goes on. If it ends as the first did, no other origin is left. A seed that
may only follow from another origin is watched in the same way.

A watched op becomes a suspect only if its own difference was followed to a result. Otherwise it is let go again.
"""

import os
from dataclasses import replace

from detaudit.causes.origin import Origin, Symptom
from detaudit.causes.table import holds_of
from detaudit.compare.round import Round
from detaudit.diagnose.search.entries import reaches_result, suspects_to_guide
from detaudit.diagnose.search.first_runs import kept_holds, may_add
from detaudit.diagnose.search.state import Search
from detaudit.diagnose.search.strategies.sources import find_source_of_seed
from detaudit.diagnose.search.strategy import Clues, Proposal
from detaudit.errors import OwnFailure, RunError
from detaudit.findings.suspects import Suspect, all_holds, group
from detaudit.trace.names import is_fixed_hash_seed
from detaudit.trace.notes import Pinned, Reseeded, Varied
from detaudit.trace.plan import Hold, HoldKind, Holds
from detaudit.trace.sites import Kind, Place

_SAME_HASH_SEED = Hold(HoldKind.HASH_SEED)


def hold_all_at_once(search: Search, clues: Clues) -> Proposal | None:
    """Hold the direct origins that may matter, and find those behind them in the same round."""
    direct, seeds = suspects_to_guide(clues.origins, clues.effect, search.last, search.start)
    if not direct and not _begins_at_custom_op(search, clues) and not _begins_at_kept_seed(search, clues, seeds):
        return None
    earlier = search.suspects
    # The search may be ended during this round, and then reports these suspects too.
    search.suspects = [*earlier, *direct]
    search.announce(direct)
    guided = _GuidedRound(search, clues, direct, seeds)
    try:
        proposal = guided.play()
    except RunError as error:
        if isinstance(error, OwnFailure) or not guided.is_guiding:
            raise
        search.is_guiding = False
        proposal = Proposal(direct) if direct else None
    search.suspects = earlier
    return proposal


def _begins_at_custom_op(search: Search, clues: Clues) -> bool:
    effect = clues.effect
    if effect is None or effect.symptom is not Symptom.OPAQUE or effect.site.kind is not Kind.OP:
        return False
    if not _can_judge_custom_ops(search):
        return False
    return clues.likeliest is effect and search.is_first_attempt((Symptom.OPAQUE, effect.site.place))


def _begins_at_kept_seed(search: Search, clues: Clues, seeds: list[Suspect]) -> bool:
    if not seeds or not search.is_guiding or search.last.differs_only_warm or clues.likeliest is None:
        return False
    holds = holds_of(clues.likeliest)
    is_kept = bool(holds) and holds <= all_holds(seeds) and all(may_add(hold, search.start) for hold in holds)
    can_borrow = search.first_runs.borrow_from(search.start, search.plan_with(search.holds | holds)) is not None
    return is_kept and can_borrow and search.is_first_attempt(holds)


def _can_judge_custom_ops(search: Search) -> bool:
    """A custom op may depend on the hash seed, so a run must be able to have the first run's."""
    return not _hash_seed_varies(search) or may_add(_SAME_HASH_SEED, search.start)


def _hash_seed_varies(search: Search) -> bool:
    is_held = any(hold.kind is HoldKind.HASH_SEED for hold in search.holds | search.plan.holds)
    return search.runner.workload.fresh and not is_fixed_hash_seed(os.environ) and not is_held


class _GuidedRound:
    """One round in which the known origins are held, and the kept ops and varying seeds are watched."""

    def __init__(self, search: Search, clues: Clues, direct: list[Suspect], seeds: list[Suspect]) -> None:
        self._search = search
        self._clues = clues
        self._direct = direct
        self._seeds = seeds
        self._purpose = search.next_purpose
        # The first effect may be a custom op. It is held in any case, and blamed only if it then still varies.
        self._first_custom_op: list[Suspect] = []
        if not direct and clues.likeliest and clues.likeliest.symptom is Symptom.OPAQUE:
            self._first_custom_op = group([clues.likeliest], None)
        self._watched_ops: set[Place] = {suspect.origin.site.place for suspect in self._first_custom_op}
        self._watched_seeds: list[Suspect] = []
        # These ops have varied under the first run's hash seed.
        self._vary_by_themselves: set[Place] = set()
        # Another round has taken this one's place, and its holds have a first run of their own.
        self._is_replaced = False
        # The round does more than hold the direct origins.
        self.is_guiding = False

    def play(self) -> Proposal | None:
        search = self._search
        round = search.begin(self._purpose, search.plan_with(search.holds | all_holds(self._first_custom_op)))
        if not round.comparisons:
            self._watch(round)
            self.is_guiding = bool(round.plan.followed or self._watched_seeds)
            search.runner.extend(round, self._purpose)
        if self._may_become_proof(round):
            round = self._complete(round)
        ops = [suspect for suspect in group(self._varied_ops(round), None) if self._is_suspect(suspect, round)]
        let_go = self._replaced_ops(round) - {suspect.origin.site.place for suspect in ops}
        search.unwatched |= let_go
        seeds = self._varied_seeds(round)
        for suspect in seeds:
            find_source_of_seed(search, self._clues.lines, suspect)
        suspects = [*self._direct, *seeds, *ops]
        if not suspects:
            return None
        has_other_holds = bool(let_go) or (self._is_replaced and bool(self._watched_seeds))
        is_whole = round.differs or not search.runner.lacks_runs(round)
        return Proposal(suspects, round if is_whole and not has_other_holds else None)

    def _watch(self, round: Round) -> None:
        """Add the holds that the round's first run can serve, and have shadows follow what they replace."""
        search = self._search
        if not search.is_guiding or not search.first_runs.may_serve(round):
            return
        ops = self._ops_to_watch(round)
        self._watched_ops |= ops
        self._watched_seeds = [seed for seed in self._seeds if all(may_add(hold, round) for hold in seed.holds)]
        holds = all_holds(self._watched_seeds) | {Hold(HoldKind.OUTPUTS, place) for place in ops}
        if not holds:
            return
        followed = [*search.to_follow([*search.suspects, *self._watched_seeds])]
        followed += [frozenset([place]) for place in self._watched_ops]
        round.plan = replace(round.plan, holds=round.plan.holds | holds, followed=tuple(dict.fromkeys(followed)))
        round.added |= holds

    def _ops_to_watch(self, round: Round) -> set[Place]:
        search = self._search
        # In a long run the ops of later steps could not be held, so the round would prove nothing about them.
        if round.is_long:
            return set()
        harmless = {origin.site.place for origin in search.last.origins if not origin.relevant}
        held = {hold.place for hold in round.plan.holds}
        places = _places_of_ops(kept_holds(round)) - held - harmless - search.unwatched
        if _can_judge_custom_ops(search):
            return places
        return set(filter(_is_torchs_op, places))

    def _may_become_proof(self, round: Round) -> bool:
        """Return whether each op that has varied so far may be blamed. Otherwise further runs would prove nothing."""
        matter = {origin.site.place for origin in self._varied_ops(round) if self._matters(origin, round)}
        return self._replaced_ops(round) <= matter and bool(matter or self._direct or self._watched_seeds)

    def _complete(self, round: Round) -> Round:
        search = self._search
        has_custom_op = any(origin.symptom is Symptom.OPAQUE for origin in self._varied_ops(round))
        if has_custom_op and not round.differs and _hash_seed_varies(search) and may_add(_SAME_HASH_SEED, round):
            self._run_with_first_hash_seed(round)
        completed = search.finish(self._purpose, round, search.holds | all_holds(self._varied_seeds(round)))
        self._is_replaced = completed is not round
        return completed

    def _run_with_first_hash_seed(self, round: Round) -> None:
        plan = round.plan
        round.plan = replace(plan, holds=plan.holds | {_SAME_HASH_SEED})
        round.added |= {_SAME_HASH_SEED}
        earlier_runs = len(round.comparisons)
        self._search.runner.extend(round, self._purpose)
        round.plan = plan
        round.added -= {_SAME_HASH_SEED}
        for run in round.comparisons[earlier_runs:]:
            self._vary_by_themselves.update(note.site.place for note in run.notes(Pinned, (1,)))

    def _varied_seeds(self, round: Round) -> list[Suspect]:
        """Return the watched seeds that still differed with the direct origins held. The others followed from those."""
        replaced = {Hold(HoldKind.SEED, note.place) for note in round.notes(Reseeded)}
        return [suspect for suspect in self._watched_seeds if suspect.holds & replaced and not self._is_replaced]

    def _replaced_ops(self, round: Round) -> set[Place]:
        return {note.site.place for note in round.notes(Pinned)} & self._watched_ops

    def _varied_ops(self, round: Round) -> list[Origin]:
        """Return an origin for each site at which a watched op varied. Those of the last round are preferred."""
        replaced = self._replaced_ops(round)
        ops = [origin for origin in self._clues.origins if origin.symptom in (Symptom.KERNEL, Symptom.OPAQUE)]
        visible = [origin for origin in ops if origin.site.place in replaced]
        hidden = replaced - {origin.site.place for origin in visible}
        return [*visible, *(_origin_of(note) for note in round.notes(Varied) if note.site.place in hidden)]

    def _matters(self, origin: Origin, round: Round) -> bool:
        if origin in self._clues.origins:
            return origin.relevant
        return reaches_result(frozenset([origin.site.place]), [origin], round)

    def _is_suspect(self, suspect: Suspect, round: Round) -> bool:
        origin = suspect.origin
        suspect.enters_at = frozenset([origin.site.place])
        if self._is_replaced or not self._matters(origin, round):
            return False
        return origin.symptom is Symptom.KERNEL or self._varies_by_itself(origin, round)

    def _varies_by_itself(self, custom_op: Origin, round: Round) -> bool:
        """Return whether nothing else can explain a custom op. It may read anything that Python has."""
        if round.differs or self._search.runner.lacks_runs(round):
            return False
        origins = [origin for comparison in round.comparisons for origin in comparison.origins]
        if any(_may_be_in_python(origin) and custom_op.follows(origin) for origin in origins):
            return False
        return custom_op.site.place in self._vary_by_themselves or not _hash_seed_varies(self._search)


def _may_be_in_python(origin: Origin) -> bool:
    return origin.site.kind is Kind.DRAW or origin.left_torch or not origin.symptom.is_direct


def _is_torchs_op(place: Place) -> bool:
    return place.op.startswith("aten.")


def _places_of_ops(holds: Holds) -> set[Place]:
    return {hold.place for hold in holds if hold.kind is HoldKind.OUTPUTS and isinstance(hold.place, Place)}


def _origin_of(note: Varied) -> Origin:
    return Origin(
        symptom=Symptom.KERNEL if _is_torchs_op(note.site.place) else Symptom.OPAQUE,
        site=note.site,
        step=note.step,
        position=note.position,
        process=note.process,
        rank=note.rank,
        arguments=note.arguments,
        relevant=True,
    )
