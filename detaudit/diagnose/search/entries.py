"""Finds the places at which the difference of a held origin enters tensors, and whether it was followed to a result.

A shadow (see `record/intervene/shadows.py`) that begins at those places shows that the origin matters. That takes no
launch, while letting the origin go takes one.
"""

import functools
from collections.abc import Sequence

from detaudit.causes.feeding import is_fed_directly, returns_value
from detaudit.causes.origin import Origin, Symptom
from detaudit.compare.results.libraries import is_trial
from detaudit.compare.results.rules import TwoRuns, counts_if_unused
from detaudit.compare.round import Round
from detaudit.findings.suspects import Suspect, group
from detaudit.terms import READ_OR_SAVED
from detaudit.trace.notes import Reached
from detaudit.trace.sites import Kind, Place, line_of
from detaudit.trace.statements import Statements

_FROM_PYTHON = (Symptom.ENTRY, Symptom.CONSTANT)
# A printed number with fewer characters might be another one that looks the same.
_SHORTEST_SPELLING = 10


def entries_of(round: Round) -> list[Origin]:
    """Return the differing values that enter torch from Python: those that reach a result, and hidden numbers."""
    visible = [origin for origin in round.origins if origin.relevant]
    hidden = [origin for comparison in round.informative for origin in comparison.hidden_constants]
    from_python = [origin for origin in [*visible, *hidden] if origin.symptom in _FROM_PYTHON]
    return [origin for origin in from_python if not (origin.mismatch or origin.site.pooled or origin.site.random)]


def suspects_to_guide(
    origins: list[Origin], effect: Origin | None, round: Round, start: Round
) -> tuple[list[Suspect], list[Suspect]]:
    """Return the direct origins that may matter, and then the generators whose seed varies, each with its places.

    An origin may matter if it reaches a result, feeds an entry, or may have caused the round's first `effect`. `start`
    is the search's first round.
    """
    candidates = [origin for origin in origins if origin.symptom.is_direct or origin.symptom is Symptom.RESEEDED]
    entries = entries_of(round)
    links = _Links(entries)
    fed = links.fed_entries(list(filter(_is_python_generator, group(candidates, None))))
    feeding = [origin for generator in fed for origin in generator.origins]
    # If the effect's own line draws from an unseeded generator, any other cause can wait for the next turn.
    is_effect_fed = any(effect in fed[generator] and generator.origin.symptom.is_direct for generator in fed)
    earlier = [origin for origin in candidates if effect and not is_effect_fed and effect.follows(origin)]
    that_matter = [origin for origin in candidates if origin.relevant or origin in earlier or origin in feeding]
    direct = group([origin for origin in that_matter if origin.symptom.is_direct], effect)
    # A seed that follows from an origin which is not held would seem to vary by itself.
    unheld = [origin for origin in candidates if origin not in that_matter]
    reseeded = [origin for origin in that_matter if not origin.symptom.is_direct]
    seeds = [suspect for suspect in group(reseeded, effect) if not any(map(suspect.origin.follows, unheld))]

    fed_by_holds = {generator.holds: fed_ones for generator, fed_ones in fed.items()}
    for suspect in [*direct, *seeds]:
        if _is_python_generator(suspect):
            fed_ones = fed_by_holds.get(suspect.holds, [])
            if fed_ones:
                suspect.effect = effect if effect in fed_ones else fed_ones[0]
            suspect.enters_at = places_of(_entries_of_generator(suspect, fed_ones, links, unheld, start))
        else:
            # Unwritten memory and collectives have no values of their own that a shadow could begin with.
            ops = [origin for origin in suspect.origins if origin.relevant and origin.site.kind is Kind.OP]
            suspect.enters_at = places_of(ops)
    return direct, [suspect for suspect in seeds if suspect.holds]


def _entries_of_generator(
    generator: Suspect, fed: list[Origin], links: "_Links", unheld: list[Origin], start: Round
) -> list[Origin]:
    """Return the entries that only this generator can have changed. `fed` are those that its lines are seen to feed."""
    # An origin that is not held would still show at the entry, if it changed that.
    ruled_out = places_of([*generator.origins, *unheld])
    others = [origin for origin in start.origins if origin.site.place not in ruled_out]
    if fed:
        # A draw that feeds another entry is accounted for.
        others = [origin for origin in others if not links.feeds_any(origin)]
    following = [entry for entry in links.entries if entry.follows(generator.origin)]
    return [entry for entry in fed or following if _is_clear_of(others, entry, start)]


def own_places(entry: Origin, start: Round) -> frozenset[Place]:
    """Return the place from which to follow an entry's source, unless a draw or a tensor may have changed it too."""
    is_followed = entry.symptom in _FROM_PYTHON and not (entry.mismatch or entry.site.pooled or entry.site.random)
    return places_of([entry] if is_followed and _is_clear_of(start.origins, entry, start) else [])


def _is_clear_of(others: Sequence[Origin], entry: Origin, start: Round) -> bool:
    """Return whether none of these origins of the first round had come into Python before the entry first differed."""
    earliest = next((origin for origin in entries_of(start) if origin.site.place == entry.site.place), None)
    if earliest is None:
        return False

    def was_in_python(origin: Origin) -> bool:
        if origin.site.kind is Kind.DRAW:
            return earliest.follows(origin)
        return origin.left_torch and (origin.process != earliest.process or origin.left_at < earliest.position)

    return not any(map(was_in_python, others))


def _is_python_generator(suspect: Suspect) -> bool:
    return suspect.origin.site.kind is Kind.DRAW


class _Links:
    """Tells from the source code which draws feed which entries."""

    def __init__(self, entries: Sequence[Origin]) -> None:
        self.entries = entries
        self._statements_of = functools.cache(Statements)
        self._entry_lines = {line_of(entry.site.stack) for entry in entries}

    def fed_entries(self, generators: Sequence[Suspect]) -> dict[Suspect, list[Origin]]:
        """Return, for each generator, the entries whose line uses its draws and those of no other generator."""
        fed: dict[Suspect, list[Origin]] = {}
        for entry in self.entries:
            feeding = [each for each in generators if any(self._feeds(draw, entry) for draw in each.origins)]
            if len(feeding) == 1:
                fed.setdefault(feeding[0], []).append(entry)
        return fed

    def feeds_any(self, origin: Origin) -> bool:
        return origin.site.kind is Kind.DRAW and any(self._feeds(origin, entry) for entry in self.entries)

    def _feeds(self, draw: Origin, entry: Origin) -> bool:
        entered = entry.site.frame
        if entered is None or draw.process != entry.process or not entry.follows(draw):
            return False
        barriers = {line.number for line in self._entry_lines if line and line.file == entered.file}
        # A draw that is returned is also made by the caller's line.
        for frame in reversed([frame for frame in draw.site.stack if frame.user]):
            statements = self._statements_of(frame.file)
            if frame.file == entered.file and is_fed_directly(statements, entered.line, frame.line, barriers):
                return True
            if not returns_value(statements, frame.line):
                break
        return False


def places_of(origins: Sequence[Origin]) -> frozenset[Place]:
    return frozenset(origin.site.place for origin in origins)


def reaches_result(places: frozenset[Place], origins: Sequence[Origin], round: Round) -> bool:
    """Return whether a shadow that began at these places, for these origins, came to a result that counts."""
    if places not in round.plan.followed:
        return False
    number = round.plan.followed.index(places)
    return any(_counts(note, origins, round) for note in round.notes(Reached) if note.followed == number)


def _counts(note: Reached, origins: Sequence[Origin], round: Round) -> bool:
    site = note.site
    if site.op in READ_OR_SAVED:
        return _is_printed_in_full(note, round)
    if not site.is_main or any(is_trial(site, [origin]) for origin in origins):
        return False
    return note.is_used or counts_if_unused(site, TwoRuns(infers_steps=round.plan.infers_steps), round.main.roles)


def _is_printed_in_full(note: Reached, round: Round) -> bool:
    """Return whether all bits of a number that was read show in the printed text, so that any change to it does."""
    spellings = [spelling for spelling in note.spellings if len(spelling) >= _SHORTEST_SPELLING]
    if not spellings or round.written is None or round.plan.setup.allowed_output:
        return False
    return any(spelling in line.text for line in round.written.lines for spelling in spellings)
