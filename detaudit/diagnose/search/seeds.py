"""Checks that printed or written output has become equal through a held generator, and not by luck."""

from dataclasses import replace

from detaudit.causes.origin import Origin
from detaudit.compare.round import Round
from detaudit.diagnose.search.state import Search
from detaudit.findings.suspects import Suspect, all_holds, recurs
from detaudit.trace.notes import ChanceDraw
from detaudit.trace.plan import Forced, HoldKind, Plan
from detaudit.trace.sites import Line, line_of

# A draw with two outcomes gives the same one under all of these seeds once in 256 times.
OTHER_SEEDS = 8


def agreed_by_chance(search: Search, new: list[Suspect], round: Round) -> bool:
    """Return whether the output became equal in `round` only by chance, and not through the seeds of `new`.

    No op leads from a draw to what is printed or written, so an experiment takes the place of that evidence. If the
    experiment shows that a single suspect's seed matters, that suspect is proven.
    """
    if not all(map(_is_seed_for_output, new)):
        return False
    gone = [origin for origin in search.last.origins if origin.mismatch and not recurs(origin, round)]
    if not gone or all(map(search.is_in_baseline, new)):
        return False
    # The experiment's runs start from the original files, and so never come to what only a warm run does.
    if search.last.differs_only_warm:
        return False
    if not _OtherSeeds(search, new, gone, round).bring_difference_back():
        return True
    new[0].proven = len(new) == 1
    return False


def _is_seed(suspect: Suspect) -> bool:
    return suspect.hold_kinds == {HoldKind.SEED}


def _is_seed_for_output(suspect: Suspect) -> bool:
    """Return whether the suspect is a generator that is held only to explain a printed line or a file."""
    is_for_output = suspect.effect is not None and suspect.effect.mismatch is not None
    return _is_seed(suspect) and is_for_output and not suspect.proven


class _OtherSeeds:
    """The experiment that gives the suspects other seeds, to see whether a difference that is gone comes back."""

    def __init__(self, search: Search, suspects: list[Suspect], gone: list[Origin], steady: Round) -> None:
        self._runner = search.runner
        self._gone = gone
        self._steady = steady
        self._seeds = all_holds(suspects)
        self._lines = {line_of(draw.site.stack) for suspect in suspects for draw in suspect.origins}
        # These are the keys of the suspects' draws that can be forced to extreme values. The runs tell them.
        self._forcible: set[str] = set()

    def bring_difference_back(self) -> bool:
        """Output can differ now and then by timing alone, so it must come back twice under the same seed."""
        plan = self._plan_that_differs()
        return plan is not None and self._differs_under(plan)

    def _plan_that_differs(self) -> Plan | None:
        """Try one other seed, then its extreme draws, and then the further seeds."""
        first, *further = (self._with_seed(number) for number in range(1, OTHER_SEEDS + 1))
        if self._differs_under(first):
            return first
        return next(filter(self._differs_under, [*self._with_extremes(first), *further]), None)

    def _with_seed(self, number: int) -> Plan:
        plan = self._steady.plan
        other_seeds = {replace(hold, number=number) for hold in self._seeds}
        return replace(plan, holds=(plan.holds - self._seeds) | other_seeds)

    def _with_extremes(self, plan: Plan) -> list[Plan]:
        if not self._forcible:
            return []
        draws = frozenset(self._forcible)
        return [plan.with_setup(forced=Forced(draws, starts_high)) for starts_high in (False, True)]

    def _differs_under(self, plan: Plan) -> bool:
        steady = self._steady
        run = self._runner.against(steady, "trying another seed", plan, replayed=steady.reads_clock)
        self._forcible.update(note.key for note in run.notes(ChanceDraw) if Line(note.file, note.line) in self._lines)
        round = Round(plan, steady.folder, [run])
        return any(recurs(origin, round) for origin in self._gone)
