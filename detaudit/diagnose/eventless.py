"""Tries the causes that leave no event, such as the hash seed, by holding them and seeing whether a difference goes."""

import os
from collections.abc import Callable
from dataclasses import replace

from detaudit.causes.origin import Origin
from detaudit.causes.pattern import Confirm, Pattern
from detaudit.causes.table import to_try
from detaudit.compare.round import Round
from detaudit.diagnose.runner import Runner
from detaudit.diagnose.sources import Holds
from detaudit.findings.suspects import Suspect, recurs
from detaudit.trace.names import is_fixed_hash_seed
from detaudit.trace.notes import EmptyArray, Hashed, Note
from detaudit.trace.plan import Hold, HoldKind
from detaudit.trace.sites import Line, Place, line_of
from detaudit.workloads.hash_seeds import LOWEST_CHOSEN_SEED, seed_against

HASH_SEEDS = (1, 2, 3, 4)  # tried against the held seed, 0
_ACTS_ON: dict[Confirm, type[Note]] = {Confirm.HASHING: Hashed, Confirm.ALLOCATING: EmptyArray}


class EventlessCauses:
    def __init__(
        self, runner: Runner, play: Callable[[str, Holds], Round], is_known: Callable[[Suspect], bool]
    ) -> None:
        self._runner, self._play, self._is_known = runner, play, is_known
        self._tried: set[tuple[Pattern, Line | Place]] = set()

    def confirmed(self, effect: Origin, holds: Holds, of_plan: Holds) -> tuple[Suspect, Round] | None:
        """The cause of `effect`, with the round that shows it. Each cause is tried once for each line or file.

        They are tried together first, since most often none of them is the cause.
        """
        if not (untried := self._untried(effect, holds | of_plan)):
            return None
        round = self._try(untried, holds)
        untried = [suspect for suspect in untried if _has_acted(suspect, round)]
        for suspect in [] if recurs(effect, round) else untried:
            alone = round if len(untried) == 1 else self._try([suspect], holds)
            if not recurs(effect, alone) and self._passes_its_check(suspect, alone, holds | of_plan):
                return suspect, alone
            self._runner.discard(alone)
        self._runner.discard(round)
        return None

    def _untried(self, effect: Origin, holds: Holds) -> list[Suspect]:
        suspects = []
        for hypothesis in to_try(effect):
            pattern = hypothesis.pattern
            # Another seed brings the difference back, which is all that letting go of the hold would show.
            suspect = Suspect.of(effect, hypothesis, proven=pattern.confirm is Confirm.OTHER_SEED)
            attempt = pattern, line_of(effect.site.stack) or effect.site.place
            if not suspect.holds <= holds and attempt not in self._tried and self._can_vary(pattern):
                self._tried.add(attempt)
                suspects.append(suspect)
        return suspects

    def _try(self, suspects: list[Suspect], holds: Holds) -> Round:
        causes = " and ".join(suspect.hypothesis.cause for suspect in suspects)
        return self._play(f"testing for {causes}", holds.union(*(suspect.holds for suspect in suspects)))

    def _can_vary(self, pattern: Pattern) -> bool:
        """The hash seed cannot be the cause if all runs have the same."""
        seed_varies = self._runner.workload.fresh and not is_fixed_hash_seed(os.environ)
        return seed_varies or pattern.confirm is not Confirm.OTHER_SEED

    def _passes_its_check(self, suspect: Suspect, steady: Round, holds: Holds) -> bool:
        """Make the pattern's own check. `steady` is the round in which its hold made the difference go."""
        if suspect.hypothesis.pattern.confirm is Confirm.OTHER_SEED:
            return self._is_known(suspect) or self._other_seed_changes(suspect.origin, steady, holds)
        return _has_acted(suspect, steady)

    def _other_seed_changes(self, effect: Origin, steady: Round, holds: Holds) -> bool:
        """Does another hash seed bring the difference back, and repeat too? One alone may steady a program by luck."""
        reordering = seed_against(steady.folder / "store", range(HASH_SEEDS[-1] + 1, LOWEST_CHOSEN_SEED))
        for seed in (reordering, *HASH_SEEDS) if reordering else HASH_SEEDS:
            plan = replace(steady.plan, holds=holds | {Hold(HoldKind.HASH_SEED, number=seed)})
            changed = self._runner.against(steady, "trying another hash seed", plan, may_end=True)
            if recurs(effect, Round(steady.plan, steady.folder, [changed])):
                return not recurs(effect, self._play("trying another hash seed", plan.holds))
        return False


def _has_acted(suspect: Suspect, round: Round) -> bool:
    """Did the user's code do what the suspect's hold acts on?"""
    note = _ACTS_ON.get(suspect.hypothesis.pattern.confirm)
    return note is None or any(round.notes(note))
