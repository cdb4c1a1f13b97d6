"""Tests for causes that leave no event in a trace, such as the hash seed.

Each candidate is held for a round. It is confirmed if the difference goes away, and its own check passes too.
"""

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

# These seeds are tried against the held seed, which is 0.
HASH_SEEDS = (1, 2, 3, 4)
# The recorder writes these notes when the user's code does what the hold acts on.
_ACTS_ON: dict[Confirm, type[Note]] = {Confirm.HASHING: Hashed, Confirm.ALLOCATING: EmptyArray}


class EventlessCauses:
    """Tests the causes that leave no event, and remembers which ones it has tried where."""

    def __init__(
        self, runner: Runner, play: Callable[[str, Holds], Round], is_known: Callable[[Suspect], bool]
    ) -> None:
        self._runner, self._play, self._is_known = runner, play, is_known
        self._tried: set[tuple[Pattern, Line | Place]] = set()

    def confirmed(self, effect: Origin, holds: Holds, of_plan: Holds) -> tuple[Suspect, Round] | None:
        """Return the cause of `effect` and the round that shows it, or None.

        Each cause is tried once for each line or file. They are tried together first, since most often none of them is
        the cause. `holds` are those of the search's suspects, and `of_plan` those of its plan.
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
            # The check with another seed already shows all that releasing the hold would, so that cause counts as
            # proven.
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
        """Return whether this cause is possible. The hash seed is not if all runs have the same one."""
        seed_varies = self._runner.workload.fresh and not is_fixed_hash_seed(os.environ)
        return seed_varies or pattern.confirm is not Confirm.OTHER_SEED

    def _passes_its_check(self, suspect: Suspect, steady: Round, holds: Holds) -> bool:
        """Run the pattern's own check. `steady` is the round in which its hold removed the difference."""
        if suspect.hypothesis.pattern.confirm is Confirm.OTHER_SEED:
            return self._is_known(suspect) or self._other_seed_changes(suspect.origin, steady, holds)
        return _has_acted(suspect, steady)

    def _other_seed_changes(self, effect: Origin, steady: Round, holds: Holds) -> bool:
        """Return whether another hash seed brings the difference back, while runs under that seed agree.

        Runs under a single seed could have agreed by luck.
        """
        reordering = seed_against(steady.folder / "store", range(HASH_SEEDS[-1] + 1, LOWEST_CHOSEN_SEED))
        for seed in (reordering, *HASH_SEEDS) if reordering else HASH_SEEDS:
            plan = replace(steady.plan, holds=holds | {Hold(HoldKind.HASH_SEED, number=seed)})
            changed = self._runner.against(steady, "trying another hash seed", plan, may_end=True)
            if recurs(effect, Round(steady.plan, steady.folder, [changed])):
                return not recurs(effect, self._play("trying another hash seed", plan.holds))
        return False


def _has_acted(suspect: Suspect, round: Round) -> bool:
    """Return whether the user's code did anything that the suspect's hold acts on."""
    note = _ACTS_ON.get(suspect.hypothesis.pattern.confirm)
    return note is None or any(round.notes(note))
