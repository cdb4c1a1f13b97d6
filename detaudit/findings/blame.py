"""Chooses the line that a finding names, and the other lines that explain it."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TypedDict

from detaudit.causes.feeding import lines_feeding
from detaudit.causes.origin import Origin, Symptom
from detaudit.causes.seedings import varying_seeding
from detaudit.causes.source import Source
from detaudit.files import shown_path
from detaudit.findings.suspects import Suspect
from detaudit.report.model import Related
from detaudit.report.phrases import module_label
from detaudit.terms import Frame
from detaudit.trace.notes import Chose, FirstSeeding, Notes
from detaudit.trace.sites import Boundary, Kind, Line, Seeded, Site, line_of, user_frame
from detaudit.trace.statements import Statements

MAX_OTHER_DRAWS = 5
MAX_ROUTE = 4


class ShownLine(TypedDict):
    """The fields by which the parts of a report name a line."""

    file: str | None
    line: int | None
    source: str | None


def shown_line(frame: Frame | None) -> ShownLine:
    if frame is None:
        return ShownLine(file=None, line=None, source=None)
    return ShownLine(file=shown_path(frame.file), line=frame.line, source=frame.source)


def blamed_code(origin: Origin) -> Site | Boundary:
    """Return the code to blame for an origin.

    For a write that no op made, that is the line that handed the memory over, or the nearest enclosing module or
    `autograd.Function`. The op that first read the memory is innocent, and its site is only the last resort.
    """
    if origin.symptom is not Symptom.UNSEEN_WRITE:
        return origin.site
    handover = origin.handover
    if handover and handover.frame:
        is_in_users_boundary = handover.boundary is not None and handover.boundary.users
        # In a hook, or in a script's own lines, the best that is known is where the memory was handed over.
        if not is_in_users_boundary:
            return _where_it_is_used(handover)
    return origin.site.boundary or origin.site


def nearest_draw(suspect: Suspect) -> Origin:
    """Return the draw that feeds the differing value, if several lines draw from one Python generator.

    In every other case, return the suspect's own origin.
    """
    origin = suspect.origin
    effect = suspect.effect
    if origin.site.kind is not Kind.DRAW or effect is None or suspect.source:
        return origin
    # Each line keeps its first draw.
    draws: dict[Line | None, Origin] = {}
    for draw in [origin, *suspect.covered]:
        is_in_time = draw is origin or draw.step <= effect.step
        if is_in_time and draw.site.frame:
            draws.setdefault(line_of(draw.site.stack), draw)
    user_frames = [frame for frame in effect.site.stack if frame.user]
    for frame in reversed(user_frames):
        for number in lines_feeding(Statements(frame.file), frame.line):
            if nearest := draws.get(Line(frame.file, number)):
                return nearest
    return origin


def lines(origin: Origin, source: Source | None, notes: Notes) -> tuple[Frame | None, list[Related]]:
    """Return the line to report, and other lines that explain it."""
    frame = user_frame(blamed_code(origin).stack)
    if source:
        return source.frame, _route(source, frame, is_written=origin.site.kind.is_written)
    related = [*_other_parties(origin), *_seeding_lines(origin, notes)]
    if frame is None:
        return None, related
    if reseeding := _reseeding_behind(origin):
        return reseeding, [Related(label="one of the lines that then draw from it", frame=frame)]
    # The reported line is not shown twice, even if a lambda or a comprehension on it has a frame of its own.
    return frame, [other for other in related if replace(other.frame, function=frame.function) != frame]


def choices_behind(origin: Origin, notes: Notes) -> list[Chose]:
    """Return the autotuners' choices that differed between runs, and were made for the blamed code."""
    choices = [choice for choice in notes.of(Chose) if choice.process == origin.process]
    return [choice for choice in choices if _is_tuned_for(choice.site, origin)]


def other_draws(sites: Iterable[Site], shown: Frame | None, module: str | None) -> list[Related]:
    """Return the lines at which other modules draw from the same generator. `module` draws at the line `shown`."""
    first_lines: dict[str | None, Frame | None] = {module: shown}
    for site in sites:
        first_lines.setdefault(site.module, site.frame)
    # Each line is listed with the first module that draws there.
    related: dict[Frame, Related] = {}
    for name, frame in first_lines.items():
        if name is None or frame is None or frame == shown:
            continue
        label = f"`{module_label(name)}` draws from the same generator here"
        related.setdefault(frame, Related(label=label, frame=frame))
    return list(related.values())[:MAX_OTHER_DRAWS]


def _other_parties(origin: Origin) -> Iterator[Related]:
    """Yield the lines of whatever else takes part in the fault: another stream, thread or run, or outside code."""
    race = origin.race
    if race and race.earlier.frame:
        use = "write" if race.writes else "read"
        yield Related(label=f"the {use} is queued here", frame=race.earlier.frame)
    counterpart = origin.counterpart
    if counterpart and counterpart.frame:
        if origin.symptom is Symptom.SHARED:
            yield Related(label="another thread draws from it here", frame=counterpart.frame)
        else:
            yield Related(label="the other run executed this instead", frame=counterpart.frame)
    if origin.handover:
        use_of_memory = _where_it_is_used(origin.handover).frame
        if use_of_memory:
            label = f"memory is handed to outside code here, by `{origin.handover.op}`"
            yield Related(label=label, frame=use_of_memory)


def _seeding_lines(origin: Origin, notes: Notes) -> Iterator[Related]:
    """Yield the lines that seed the origin's generator wrongly, or too late."""
    draw = origin.first_draw
    if draw is None or draw.seeding is None:
        return
    seeding = draw.seeding
    if frame := user_frame(seeding.stack):
        yield _seeded_at(frame, has_seed=seeding.how is not Seeded.ENTROPY)
    elif origin.has_unseen_seed and draw.frame:
        call = varying_seeding(Statements(draw.frame.file), draw.frame.line)
        if call:
            yield _seeded_at(call.frame, has_seed=call.has_seed)
    if seeding.how is Seeded.NEVER:
        for late in notes.of(FirstSeeding):
            if late.family == seeding.family and late.process == origin.process:
                yield Related(label="seeded only here, which is too late", frame=late.frame)
                return


def _seeded_at(frame: Frame, *, has_seed: bool) -> Related:
    label = "given another seed in each run here" if has_seed else "given no seed here"
    return Related(label=label, frame=frame)


def _reseeding_behind(origin: Origin) -> Frame | None:
    """Return the user's call of `torch.seed`, if the blamed draw is a library's and not the first after it.

    That call spoils every later draw alike, so the line that builds a layer is not the one to edit.
    """
    site = origin.site
    first_draw = origin.first_draw
    if first_draw is None or first_draw.seeding is None or first_draw.place == site.place:
        return None
    is_by_library = bool(site.stack) and not site.stack[-1].user
    if site.module is not None or not is_by_library:
        return None
    seeding = first_draw.seeding
    is_torch_seed = seeding.family == "torch" and seeding.how is Seeded.ENTROPY and not seeding.through
    return user_frame(seeding.stack) if is_torch_seed else None


def _route(source: Source, entry: Frame | None, *, is_written: bool) -> list[Related]:
    """Return the lines through which a value passes from its source. Of many, keep the first few and the last."""
    if entry is None:
        entry = source.route[-1] if source.route else source.frame
    by_line = {_line(frame): frame for frame in source.route[:-1]}
    ends = (_line(source.frame), _line(entry))
    between = [frame for line, frame in by_line.items() if line not in ends]
    related = [Related(label="it passes through here", frame=frame) for frame in between]
    if len(between) > MAX_ROUTE:
        label = f"and, after {len(between) - MAX_ROUTE} more, through here"
        related = [*related[: MAX_ROUTE - 1], Related(label=label, frame=between[-1])]
    if _line(entry) != _line(source.frame):
        label = "it is printed or written here" if is_written else "the first tensor to differ is here"
        related.append(Related(label=label, frame=entry))
    return related


def _line(frame: Frame) -> Line:
    return Line(frame.file, frame.line)


def _is_tuned_for(tuned: Site, origin: Origin) -> bool:
    """Return whether an autotuner's choice at the site `tuned` was made for the code that the origin blames."""
    site = origin.site
    if site.graph and site.names:
        is_on_same_line = tuned.graph is None and line_of(tuned.stack) == line_of(site.stack)
        return tuned.op in site.names or is_on_same_line
    # No autotuner runs inside one of torch's own ops.
    if origin.symptom is Symptom.KERNEL:
        return False
    blamed = user_frame(blamed_code(origin).stack)
    if blamed is None:
        return tuned.module == site.module
    return any(frame.file == blamed.file and frame.function == blamed.function for frame in tuned.stack)


def _where_it_is_used(handover: Site) -> Site:
    """Return the site that uses handed-over memory. If the line only returns the memory, that is its caller."""
    frame = handover.frame
    callers = handover.stack[:-1]
    if frame is None or frame != handover.stack[-1] or not user_frame(callers):
        return handover
    only_returns = frame.function == "<lambda>" or "return" in re.findall(r"\w+", frame.source)
    return replace(handover, stack=callers) if only_returns else handover
