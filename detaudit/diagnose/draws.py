"""Forces unseeded draws to their extreme values, since a draw may matter so rarely that a few runs agree."""

from detaudit.compare.round import Round
from detaudit.diagnose.runner import Runner, Until
from detaudit.errors import RunError
from detaudit.files import shown_path
from detaudit.findings.gaps import failed_check
from detaudit.trace.notes import ChanceDraw, NotCompared, Note, Remark
from detaudit.trace.plan import Forced

MOST_FORCED_RUNS = 24
_FORCING = "forcing unseeded draws"


def with_forced_draws(runner: Runner, first: Round, until: Until) -> Round | None:
    """Return a round that differs once the unseeded draws of one line get their extreme values, or None.

    All lines are forced together first, since most often none matters. But several extremes at once can bring about
    what chance never would, such as two equal temporary names. So only a line that shows by itself counts.
    """
    if first.differs:
        return None
    draws = {note.key: note for note in first.notes(ChanceDraw)}
    waiting = _first_attempts(first)
    for _ in range(MOST_FORCED_RUNS):
        if not waiting:
            return None
        forced = waiting.pop()
        keys = [key for key in draws if key in forced.draws]
        if len(keys) == 1:
            if differing := _force_one_line(runner, first, until, forced, draws[keys[0]]):
                return differing
        elif _may_matter(runner, first, forced):
            # Bisect to find the line that matters. The first half is tried first.
            half = len(keys) // 2
            waiting.append(forced._replace(draws=frozenset(keys[half:])))
            waiting.append(forced._replace(draws=frozenset(keys[:half])))
    if waiting:
        _note(first, NotCompared(text="the extremes of some unseeded draws, since too many runs were needed"))
    return None


def _first_attempts(first: Round) -> list[Forced]:
    """Return the groups of draws to force. A line that draws only once needs a second run to get its other extreme."""
    notes = list(first.notes(ChanceDraw))
    drawn = frozenset(note.key for note in notes)
    drawn_once = drawn - {note.key for note in notes if note.turn}
    attempts = [Forced(drawn_once, starts_high=True), Forced(drawn)]
    return [forced for forced in attempts if forced.draws]


def _differs_when_forced(runner: Runner, first: Round, forced: Forced) -> bool:
    plan = first.plan.with_setup(forced=forced)
    return runner.against(first, _FORCING, plan, replayed=first.reads_clock).differs


def _may_matter(runner: Runner, first: Round, forced: Forced) -> bool:
    """Return whether forcing several lines together changes a result, or makes the program fail."""
    try:
        return _differs_when_forced(runner, first, forced)
    except RunError:
        return True


def _force_one_line(runner: Runner, first: Round, until: Until, forced: Forced, draw: ChanceDraw) -> Round | None:
    """Return a whole round with this line forced, if that differs."""
    named = f"the unseeded draw at {shown_path(draw.file)}:{draw.line}"
    try:
        if not _differs_when_forced(runner, first, forced):
            return None
        round = runner.play(_FORCING, first.plan.with_setup(forced=forced), until)
    except RunError as error:
        runner.failed_checks.append(failed_check(f"the run with the extremes of {named}", error))
        return None
    if not round.differs:
        return None
    _note(round, Remark(text=f"the runs agreed until {named} was given its extremes"))
    return round


def _note(round: Round, note: Note) -> None:
    """Attach a note to the round, so that its report includes it."""
    second_run = round.main.traces[1]
    second_run[0].notes.add([note])
