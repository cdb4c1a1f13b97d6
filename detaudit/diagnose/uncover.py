"""Looks behind accepted origins. One seed steadies every line that draws from a generator, new ones too."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from detaudit.diagnose.diagnosis import Diagnosis, deep_plan, device_type, search_from
from detaudit.diagnose.findings import Case, cases
from detaudit.diagnose.origin import Origin
from detaudit.diagnose.rounds import Round, Rounds
from detaudit.diagnose.search import Suspect
from detaudit.record.plan import Hold, HoldKind
from detaudit.report.model import Finding

Accepts = Callable[[Sequence[Finding]], bool]  # are all of these accepted?
_OF_SETS = (HoldKind.HASH_SEED, HoldKind.TENSOR_HASH)


def uncover(
    diagnosis: Diagnosis, rounds: Rounds, first: Round, accepts: Accepts, max_rounds: int, repro: Path | None
) -> None:
    """Hold each accepted origin at its own line only, and search whatever still differs."""
    diagnosis.cases = [part for case in diagnosis.cases for part in _apart(case, accepts, device_type(first))]
    tried = {hold for case in diagnosis.cases for suspect in case.suspects for hold in suspect.holds}
    for _ in range(max(1, max_rounds)):
        if not diagnosis.explained or not _accepted(diagnosis, accepts):
            return
        holds = narrow_holds(diagnosis, accepts, device_type(first))
        if holds == tried:
            return
        plan = replace(deep_plan(first, repro), holds=tuple(sorted(holds)))
        diagnosis.explained = False  # until it is shown again
        start = rounds.play("looking behind the accepted origins", plan)
        if not start.differs:
            diagnosis.explained = True
            return
        tried = holds | search_from(diagnosis, rounds, plan, start, max_rounds, repro).holds
        diagnosis.cases = _merged(diagnosis.cases)
    if accepts([case.finding for case in diagnosis.cases]):
        diagnosis.explained = False


def narrow_holds(diagnosis: Diagnosis, accepts: Accepts, device: str) -> set[Hold]:
    """Adds to the diagnosis the other lines that draw from the same generators and are accepted too."""
    holds: set[Hold] = set()
    for case in list(diagnosis.cases):
        for suspect in case.suspects:
            kinds = {hold.kind for hold in suspect.holds}
            if not accepts([case.finding]):
                holds |= suspect.holds
            elif HoldKind.SEED in kinds:
                holds |= _draw_holds(suspect, diagnosis, accepts, device)
            elif kinds.isdisjoint(_OF_SETS):
                holds |= suspect.holds
            elif suspect.origin.holds:
                holds |= suspect.origin.holds
            else:
                holds |= suspect.holds
                place = f"{case.finding.file}:{case.finding.line}"
                diagnosis.remarks.append(f"holding the set at {place} holds every set, so a new one would not show")
    return holds


def _accepted(diagnosis: Diagnosis, accepts: Accepts) -> list[Finding]:
    return [case.finding for case in diagnosis.cases if accepts([case.finding])]


def _apart(case: Case, accepts: Accepts, device: str) -> list[Case]:
    """A generator's finding lists every module that draws from it. Where only some are accepted, each has its line."""
    if accepts([case.finding]):
        return [case]
    seeded = (suspect for suspect in case.suspects if any(hold.kind is HoldKind.SEED for hold in suspect.holds))
    parts = [part for suspect in seeded for part, _ in _by_line(suspect, device)]
    own = [part for part in parts if _line(part) == _line(case)]
    if len(own) != 1 or not (accepted := [part for part in parts if accepts([part.finding])]):
        return [case]
    narrowed = replace(case, finding=replace(case.finding, modules=own[0].finding.modules), rows=own[0].rows)
    return [narrowed, *(replace(part, suspects=()) for part in accepted if part is not own[0])]


def _by_line(suspect: Suspect, device: str) -> list[tuple[Case, list[Origin]]]:
    """Each line that draws from the suspect's generator, with its draws."""
    lines: dict[tuple[str, int] | None, list[Origin]] = {}
    for draw in (suspect.origin, *suspect.fellows):
        # A draw that the comparison follows through tensors, and that reaches no result, is no origin.
        if draw.relevant or draw.escaped or not draw.site.random or not suspect.origin.relevant:
            lines.setdefault((draw.site.frame.file, draw.site.frame.line) if draw.site.frame else None, []).append(draw)
    return [
        (cases([Suspect(draws[0], suspect.holds, fellows=draws[1:])], [], device, explained=False)[0], draws)
        for draws in lines.values()
    ]


def _draw_holds(suspect: Suspect, diagnosis: Diagnosis, accepts: Accepts, device: str) -> frozenset[Hold]:
    if len(lines := _by_line(suspect, device)) < 2:
        return suspect.holds
    held = []
    for case, draws in lines:
        if _line(case) in map(_line, diagnosis.cases):
            held += draws
        elif accepts([*_accepted(diagnosis, accepts), case.finding]):
            held += draws
            diagnosis.cases.append(replace(case, suspects=()))
    if len(held) == sum(len(draws) for _, draws in lines):
        return suspect.holds
    return frozenset(Hold(HoldKind.DRAWS, draw.site.place) for draw in held)


def _line(case: Case) -> tuple[object, ...]:
    return case.finding.cause, case.finding.file, case.finding.line


def _merged(found: list[Case]) -> list[Case]:
    """One set may show at several places, each of which is held in turn."""
    merged: dict[object, Case] = {}
    for case in found:
        of_set = any(hold.kind in _OF_SETS for suspect in case.suspects for hold in suspect.holds)
        earlier = merged.setdefault(key := _line(case) if of_set else id(case), case)
        if earlier is not case:
            merged[key] = replace(earlier, suspects=earlier.suspects + case.suspects)
    return list(merged.values())
