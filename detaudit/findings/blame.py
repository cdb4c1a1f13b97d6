"""Chooses the line and the module that a finding names, and the other lines that explain it."""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from detaudit.causes.code import SourceFile
from detaudit.causes.origin import Origin, Symptom
from detaudit.causes.seedings import varying_seeding
from detaudit.causes.source import Source
from detaudit.findings.suspects import Suspect
from detaudit.report.model import Related
from detaudit.report.phrases import module_label
from detaudit.terms import Frame
from detaudit.trace.notes import Chose, FirstSeeding, Notes
from detaudit.trace.sites import Boundary, Kind, Line, Seeded, Site, line_of, user_frame

MAX_OTHER_DRAWS = 5
MAX_ROUTE = 4


def blamed_code(origin: Origin) -> Site | Boundary:
    """Return the code to blame for an origin.

    For a write that no op made, that is the line that handed the memory over, or the nearest enclosing module or
    `autograd.Function`. The op that first read the memory is innocent, and its site is only the last resort.
    """
    site, handover = origin.site, origin.handover
    if origin.symptom is not Symptom.UNSEEN_WRITE:
        return site
    # In a hook, or in a script's own lines, the best that is known is where the memory was handed over.
    if handover and handover.frame and not (handover.boundary and handover.boundary.users):
        return _at_its_use(handover)
    return site.boundary or site


def nearest_draw(suspect: Suspect) -> Origin:
    """Return the draw that feeds the differing value, if several lines draw from one Python generator.

    In every other case, return the suspect's own origin.
    """
    origin, effect = suspect.origin, suspect.effect
    if origin.site.kind is not Kind.DRAW or effect is None or suspect.source:
        return origin
    in_time = [draw for draw in suspect.covered[::-1] if draw.step <= effect.step]
    draws = {line_of(draw.site.stack): draw for draw in [*in_time, origin] if draw.site.frame}
    for frame in (frame for frame in reversed(effect.site.stack) if frame.user):
        for number in SourceFile(frame.file).lines_feeding(frame.line):
            if draw := draws.get(Line(frame.file, number)):
                return draw
    return origin


def lines(origin: Origin, source: Source | None, notes: Notes) -> tuple[Frame | None, list[Related]]:
    """Return the line to report, and other lines that explain it."""
    frame = user_frame(blamed_code(origin).stack)
    if source:
        return source.frame, _route(source, frame, is_written=origin.site.kind.is_written)
    related = []
    if frame and (reseeding := _reseeding_behind(origin)):
        return reseeding, [Related(label="one of the lines that then draw from it", frame=frame)]
    if origin.race and (queued := origin.race.earlier.frame):
        related.append(Related(label=f"the {'write' if origin.race.writes else 'read'} is queued here", frame=queued))
    if origin.counterpart and (instead := origin.counterpart.frame):
        is_shared = origin.symptom is Symptom.SHARED
        label = "another thread draws from it here" if is_shared else "the other run executed this instead"
        related.append(Related(label=label, frame=instead))
    if origin.handover and (handed := _at_its_use(origin.handover).frame):
        related.append(Related(label=f"memory is handed to outside code here, by `{origin.handover.op}`", frame=handed))
    if origin.first_draw and (seeding := origin.first_draw.seeding):
        is_unseen = origin.symptom is Symptom.RESEEDED and not seeding.stack
        if seeded := user_frame(seeding.stack):
            related.append(_seeded_at(seeded, has_seed=seeding.how is not Seeded.ENTROPY))
        elif is_unseen and (draw := origin.first_draw.frame) and (call := varying_seeding(draw)):
            related.append(_seeded_at(call.frame, has_seed=call.has_seed))
        late = [
            note for note in notes.of(FirstSeeding) if (note.family, note.process) == (seeding.family, origin.process)
        ]
        if seeding.how is Seeded.NEVER and late:
            related.append(Related(label="seeded only here, which is too late", frame=late[0].frame))
    return frame, [each for each in related if not frame or replace(each.frame, function=frame.function) != frame]


def _reseeding_behind(origin: Origin) -> Frame | None:
    """Return the user's call of `torch.seed`, if the blamed draw is a library's and not the first after it.

    That call spoils every later draw alike, so the line that builds a layer is not the one to edit.
    """
    first = origin.first_draw
    seeding = first.seeding if first else None
    if first is None or seeding is None or first.place == origin.site.place:
        return None
    if origin.site.module is not None or not origin.site.stack or origin.site.stack[-1].user:
        return None
    is_reseeded = seeding.family == "torch" and seeding.how is Seeded.ENTROPY and not seeding.through
    return user_frame(seeding.stack) if is_reseeded else None


def _seeded_at(frame: Frame, *, has_seed: bool) -> Related:
    return Related(label="given another seed in each run here" if has_seed else "given no seed here", frame=frame)


def _route(source: Source, entry: Frame | None, *, is_written: bool) -> list[Related]:
    """Return the lines through which a value passes from its source. Of many, keep the first few and the last."""
    frames = {(frame.file, frame.line): frame for frame in source.route[:-1]}
    last = entry or next(reversed(source.route), None)
    for frame in filter(None, (source.frame, last)):
        frames.pop((frame.file, frame.line), None)
    between = list(frames.values())
    related = [Related(label="it passes through here", frame=frame) for frame in between]
    if len(related) > MAX_ROUTE:
        skipped = Related(label=f"and, after {len(related) - MAX_ROUTE} more, through here", frame=between[-1])
        related = [*related[: MAX_ROUTE - 1], skipped]
    if last and (last.file, last.line) != (source.frame.file, source.frame.line):
        label = "it is printed or written here" if is_written else "the first tensor to differ is here"
        related.append(Related(label=label, frame=last))
    return related


def choices_behind(origin: Origin, notes: Notes) -> list[Chose]:
    """Return the autotuners' choices that differed between runs, and were made for the blamed code."""
    site, frame = origin.site, user_frame(blamed_code(origin).stack)

    def is_for_it(tuned: Site) -> bool:
        if site.graph and site.names:
            return tuned.op in site.names or (tuned.graph is None and line_of(tuned.stack) == line_of(site.stack))
        # No autotuner runs inside one of torch's own ops.
        if origin.symptom is Symptom.KERNEL:
            return False
        if frame is None:
            return tuned.module == site.module
        return any((each.file, each.function) == (frame.file, frame.function) for each in tuned.stack)

    return [note for note in notes.of(Chose) if note.process == origin.process and is_for_it(note.site)]


def other_draws(sites: Iterable[Site], shown: Frame | None, module: str | None) -> list[Related]:
    """Return the lines at which other modules draw from the same generator."""
    firsts: dict[str | None, Frame | None] = {module: shown}
    for site in sites:
        firsts.setdefault(site.module, site.frame)
    # Each line is listed with the first module that draws there.
    modules: dict[Frame, str] = {}
    for name, frame in firsts.items():
        if frame and frame != shown and name is not None:
            modules.setdefault(frame, name)
    return [
        Related(label=f"`{module_label(name)}` draws from the same generator here", frame=frame)
        for frame, name in list(modules.items())[:MAX_OTHER_DRAWS]
    ]


class Owner(NamedTuple):
    """The module that a line is part of."""

    module: str | None = None
    module_type: str | None = None
    # The line ran outside all of the calls that lead to the site.
    apart: bool = False


def owner_of(line: Frame, site: Site) -> Owner:
    """Return the module in which `line` ran, given that its value feeds `site`."""
    source = SourceFile(line.file)
    for depth, frame in reversed(list(enumerate(site.stack))):
        if frame.file == line.file and (frame.line == line.line or source.in_one_body(frame, line)):
            # The site lists no module calls, which is also so in a recording that does not store them.
            if not site.calls:
                return Owner(site.module, site.module_type)
            around = [Owner(name, kind) for start, name, kind in site.calls if start <= depth]
            return around[-1] if around else Owner()
    return Owner(apart=True)


def _at_its_use(handover: Site) -> Site:
    """Return the site that uses handed-over memory. If the line only returns the memory, that is its caller."""
    frame, callers = handover.frame, handover.stack[:-1]
    if frame is None or frame != handover.stack[-1] or not user_frame(callers):
        return handover
    returns = frame.function == "<lambda>" or "return" in re.findall(r"\w+", frame.source)
    return replace(handover, stack=callers) if returns else handover
