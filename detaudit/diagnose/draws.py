"""Experiments that tell whether unseeded draws matter.

A draw may matter so rarely that a few runs agree, and it may not matter at all though runs differ beside it. Both are
settled by choosing what is drawn: its extreme values, or the numbers of other fixed seeds.
"""

from collections.abc import Iterator
from dataclasses import replace

from detaudit.causes.origin import Origin
from detaudit.compare.round import Round
from detaudit.diagnose.runner import Runner, Until
from detaudit.errors import RunError
from detaudit.files import shown_path
from detaudit.findings.gaps import failed_check
from detaudit.findings.suspects import Suspect, recurs
from detaudit.trace.notes import ChanceDraw, NotCompared, Note, Remark
from detaudit.trace.plan import Forced, Hold, Plan
from detaudit.trace.sites import Line, line_of

MOST_FORCED_RUNS = 24
# A draw with two outcomes gives the same one under all of these seeds once in 256 times.
OTHER_SEEDS = 8
_FORCING = "forcing unseeded draws"


def with_forced_draws(runner: Runner, first: Round, until: Until) -> Round | None:
    """Return a round that differs once the unseeded draws of one line get their extreme values, or None.

    All lines are forced together first, since most often none matters. But several extremes at once can bring about
    what chance never would, such as two equal temporary names. So only a line that shows by itself counts.
    """
    draws = {} if first.differs else {note.key: note for note in first.notes(ChanceDraw)}
    drawn_once = draws.keys() - {note.key for note in first.notes(ChanceDraw) if note.turn}
    waiting = [Forced(frozenset(drawn_once), starts_high=True), Forced(frozenset(draws))]
    waiting = [forced for forced in waiting if forced.draws]
    for _ in range(MOST_FORCED_RUNS):
        if not waiting:
            return None
        forced = waiting.pop()
        plan = replace(first.plan, setup=replace(first.plan.setup, forced=forced))
        keys = [key for key in draws if key in forced.draws]
        try:
            run = runner.against(first, _FORCING, plan, replayed=first.reads_clock)
            if not run.differs:
                continue
            if len(keys) == 1 and (second := runner.play(_FORCING, plan, until)).differs:
                _note(second, Remark(text=f"the runs agreed until {_named(draws[keys[0]])} was given its extremes"))
                return second
        except RunError as error:
            if len(keys) == 1:
                check = f"the run with the extremes of {_named(draws[keys[0]])}"
                runner.failed_checks.append(failed_check(check, error))
        # Bisect to find the line that matters.
        if half := len(keys) // 2:
            waiting += (forced._replace(draws=frozenset(part)) for part in (keys[half:], keys[:half]))
    if waiting:
        _note(first, NotCompared(text="the extremes of some unseeded draws, since too many runs were needed"))
    return None


def _named(draw: ChanceDraw) -> str:
    return f"the unseeded draw at {shown_path(draw.file)}:{draw.line}"


def _note(round: Round, note: Note) -> None:
    """Attach a note to the round, so that its report includes it."""
    round.main.traces[1][0].notes.add([note])


def seeds_change(runner: Runner, suspects: list[Suspect], effects: list[Origin], steady: Round) -> bool:
    """Return whether other seeds for the suspects bring back one of the effects that are gone in `steady`.

    Output can differ now and then by timing alone, and would seem to be cured by any seed. So it must come back twice
    under the same seed.
    """
    lines = {line_of(origin.site.stack) for suspect in suspects for origin in (suspect.origin, *suspect.covered)}
    seeds = frozenset(hold for suspect in suspects for hold in suspect.holds)
    chances: set[str] = set()

    def brings_back(plan: Plan) -> bool:
        run = runner.against(steady, "trying another seed", plan, replayed=steady.reads_clock)
        chances.update(note.key for note in run.notes(ChanceDraw) if Line(note.file, note.line) in lines)
        return any(recurs(effect, Round(plan, steady.folder, [run])) for effect in effects)

    changing = next(filter(brings_back, _with_other_seeds(steady.plan, seeds, chances)), None)
    return changing is not None and brings_back(changing)


def _with_other_seeds(plan: Plan, seeds: frozenset[Hold], chances: set[str]) -> Iterator[Plan]:
    """Yield the plan with other seeds, and with extreme draws too. The runs of the first plan fill in `chances`."""
    for number in range(1, OTHER_SEEDS + 1):
        other = replace(plan, holds=plan.holds - seeds | {replace(hold, number=number) for hold in seeds})
        yield other
        if number == 1 and chances:
            for starts_high in (False, True):
                yield replace(other, setup=replace(other.setup, forced=Forced(frozenset(chances), starts_high)))
