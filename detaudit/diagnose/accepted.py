"""Looks for new origins that hide behind accepted ones.

One seed makes every line that draws from a generator repeat, including a line that nobody has accepted. So each
accepted origin is held again at its own line only, and whatever then differs is searched for.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from detaudit.causes.origin import Origin
from detaudit.causes.table import from_traces, holds_of
from detaudit.compare.round import Round
from detaudit.diagnose.diagnosis import Diagnosis, SearchSettings, deep_plan, search_from
from detaudit.diagnose.runner import Runner
from detaudit.findings.coverage import device_type
from detaudit.findings.drafts import Draft, drafts_of, entry_at, with_entries
from detaudit.findings.suspects import Suspect, all_holds
from detaudit.report.model import Finding
from detaudit.trace.notes import Notes, Pinned
from detaudit.trace.plan import Hold, HoldKind, Holds
from detaudit.trace.sites import Line, line_of

# This returns whether all of the given findings are accepted.
Accepts = Callable[[Sequence[Finding]], bool]
_OF_SETS = (HoldKind.HASH_SEED, HoldKind.TENSOR_HASH)


def look_behind_accepted(
    diagnosis: Diagnosis, runner: Runner, first: Round, accepts: Accepts, settings: SearchSettings
) -> None:
    """Hold each accepted origin at its own line only, and add to the diagnosis whatever still differs."""
    device = device_type(first)
    diagnosis.drafts = [part for draft in diagnosis.drafts for part in _apart(draft, accepts, device)]
    tried = {hold for draft in diagnosis.drafts for hold in all_holds(draft.suspects)}
    for _ in range(max(1, settings.max_rounds)):
        if not diagnosis.explained or not _accepted(diagnosis, accepts):
            return
        at_entry = (draft for draft in diagnosis.drafts if _is_accepted_at_entry(draft, accepts))
        if not all(holds_of(suspect.origin) for draft in at_entry for suspect in draft.suspects):
            # Without a hold at the entry, there is no way to see what else the value's source feeds.
            diagnosis.explained = False
            return
        holds = narrow_holds(diagnosis, accepts, device)
        if holds == tried:
            return
        plan = replace(deep_plan(first, settings.repro), holds=frozenset(holds))
        # The narrower holds need a proof of their own.
        diagnosis.explained = False
        start = runner.play("looking behind the accepted origins", plan)
        diagnosis.drafts = [_with_pinned_entries(draft, start) for draft in diagnosis.drafts]
        if not start.differs:
            diagnosis.explained = True
            return
        tried = holds | search_from(diagnosis, runner, plan, start, settings).holds
        diagnosis.drafts = _merged(diagnosis.drafts)
    if accepts(diagnosis.findings):
        diagnosis.explained = False


def narrow_holds(diagnosis: Diagnosis, accepts: Accepts, device: str) -> set[Hold]:
    """Return holds that fix each accepted origin at its own line only, and every other origin as before.

    It adds to the diagnosis the other lines that draw from the same generators and are accepted too.
    """
    holds: set[Hold] = set()
    for draft in list(diagnosis.drafts):
        if not accepts([draft.finding]):
            holds |= all_holds(draft.suspects)
            continue
        for suspect in draft.suspects:
            if HoldKind.SEED in suspect.hold_kinds:
                holds |= _draw_holds(suspect, diagnosis, accepts, device)
            elif _is_accepted_at_entry(draft, accepts):
                holds |= holds_of(suspect.origin)
            elif suspect.hold_kinds.intersection(_OF_SETS):
                holds |= _set_holds(suspect, draft.finding, diagnosis)
            else:
                holds |= suspect.holds
    return holds


def _set_holds(suspect: Suspect, finding: Finding, diagnosis: Diagnosis) -> Holds:
    """Return holds for the first difference that a set's order makes, or else for all sets, with a remark."""
    if at_first_difference := holds_of(suspect.origin):
        return at_first_difference
    place = f"{finding.file}:{finding.line}"
    diagnosis.remarks.append(f"holding the set at {place} holds every set, so a new one would not show")
    return suspect.holds


def _is_accepted_at_entry(draft: Draft, accepts: Accepts) -> bool:
    """Return whether the finding is accepted only at the line where its value enters torch.

    Holding its source would then hide any other line where the value enters.
    """
    finding = draft.finding
    return finding.traced is not None and accepts([finding]) and not accepts([replace(finding, traced=None)])


def _with_pinned_entries(draft: Draft, round: Round) -> Draft:
    """Return the draft, with an entry for each further module in which the round replaced its value."""
    causes = {suspect.origin.site.place: from_traces(suspect.origin).cause for suspect in draft.suspects}
    sites = [note.site for note in round.notes(Pinned) if note.site.place in causes]
    entries = [entry_at(site, causes[site.place]) for site in sites]
    return replace(draft, finding=with_entries(draft.finding, entries))


def _accepted(diagnosis: Diagnosis, accepts: Accepts) -> list[Finding]:
    return [finding for finding in diagnosis.findings if accepts([finding])]


def _apart(draft: Draft, accepts: Accepts, device: str) -> list[Draft]:
    """Split a generator's finding, which lists every module that draws from it, if only some are accepted."""
    if accepts([draft.finding]):
        return [draft]
    seeded = (suspect for suspect in draft.suspects if HoldKind.SEED in suspect.hold_kinds)
    parts = [part for suspect in seeded for part, _ in _by_line(suspect, device)]
    own = [part for part in parts if _line(part) == _line(draft)]
    accepted = [part for part in parts if accepts([part.finding])]
    if len(own) != 1 or not accepted:
        return [draft]
    narrowed = replace(draft, finding=replace(draft.finding, modules=own[0].finding.modules), rows=own[0].rows)
    return [narrowed, *(replace(part, suspects=()) for part in accepted if part is not own[0])]


def _by_line(suspect: Suspect, device: str) -> list[tuple[Draft, list[Origin]]]:
    """Return a draft for each line that draws from the suspect's generator, with that line's draws."""
    lines: dict[Line | None, list[Origin]] = {}
    for draw in suspect.origins:
        # A draw that the comparison follows through tensors, and that reaches no result, is no origin.
        is_dead = draw.site.random and not draw.relevant and not draw.left_torch
        if is_dead and suspect.origin.relevant:
            continue
        line = line_of(draw.site.stack) if draw.site.frame else None
        lines.setdefault(line, []).append(draw)
    parts = []
    for draws in lines.values():
        part = Suspect(draws[0], from_traces(draws[0]), suspect.holds, covered=draws[1:])
        draft = drafts_of([part], Notes(), device, explained=False)[0]
        parts.append((draft, draws))
    return parts


def _draw_holds(suspect: Suspect, diagnosis: Diagnosis, accepts: Accepts, device: str) -> Holds:
    """Return holds for the draws of known and accepted lines. Add the newly accepted lines to the diagnosis."""
    held = []
    lines = _by_line(suspect, device)
    for draft, draws in lines:
        if len(lines) == 1 or _line(draft) in map(_line, diagnosis.drafts):
            held += draws
        elif accepts([*_accepted(diagnosis, accepts), draft.finding]):
            held += draws
            diagnosis.drafts.append(replace(draft, suspects=()))
    # The seed can hide nothing if the draws were compared to the end of the runs, and all of them are held anyway.
    are_all_held = len(held) == sum(len(draws) for _, draws in lines)
    if suspect.covers_no_more and are_all_held:
        return suspect.holds
    return frozenset(Hold(HoldKind.DRAWS, draw.site.place) for draw in held)


def _line(draft: Draft) -> tuple[object, ...]:
    return draft.finding.cause, draft.finding.file, draft.finding.line


def _merged(found: list[Draft]) -> list[Draft]:
    """Join the findings of one set, or of one line's draws. They may show at several places, which are held in turn."""
    merged: dict[object, Draft] = {}
    for draft in found:
        kinds = {hold.kind for hold in all_holds(draft.suspects)}
        key: object = id(draft)
        if kinds.intersection(_OF_SETS):
            key = _line(draft)
        elif HoldKind.SEED in kinds or not draft.suspects:
            key = draft.finding.place, draft.finding.modules
        earlier = merged.setdefault(key, draft)
        if earlier is not draft:
            merged[key] = replace(earlier, suspects=earlier.suspects + draft.suspects)
    return list(merged.values())
