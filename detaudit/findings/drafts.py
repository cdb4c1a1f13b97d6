"""Turns what the search established into findings: one for each place in the code."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from detaudit.causes import wording as sentences
from detaudit.causes.origin import Origin, Symptom
from detaudit.causes.source import SourceFile
from detaudit.compare.comparison import Note
from detaudit.diagnose.search import Suspect
from detaudit.files import shown_path
from detaudit.ops.known import KnownOp
from detaudit.ops.table import by_id
from detaudit.report.model import Evidence, Finding, Layer, Related, Status
from detaudit.report.phrases import module_label
from detaudit.terms import Cause, Frame, Phase, Size, SizeKind
from detaudit.trace.events import Boundary, Kind, Seeded, Site, user_frame
from detaudit.trace.plan import HoldKind

Row = tuple[str | None, str, Phase]  # of the layer table: model, module and phase
MAX_OTHER_DRAWS = 5
_SEEDED_OFTEN = (
    "the seeding runs more than once, or in a loader's worker, and a constant seed gives the same numbers each time; "
    "if they must differ, make the generator once or add an index to the seed"
)
_CAUSES = {
    Symptom.KERNEL: Cause.KERNEL,
    Symptom.UNSEEDED: Cause.RANDOM_STATE,
    Symptom.RESEEDED: Cause.RANDOM_STATE,
    Symptom.SHARED: Cause.RANDOM_STATE,
    Symptom.UNINITIALIZED: Cause.UNINITIALIZED_MEMORY,
    Symptom.UNSEEN_WRITE: Cause.EXTENSION,
    Symptom.SWAP: Cause.OP_ORDER,
    Symptom.PARTING: Cause.OP_ORDER,
    Symptom.FILE: Cause.OP_ORDER,
    Symptom.ARRIVAL: Cause.OP_ORDER,
    Symptom.COLLECTIVE: Cause.UNKNOWN,
}


@dataclass(frozen=True, kw_only=True)
class Draft:
    """A finding, with the suspects behind it."""

    finding: Finding
    suspects: tuple[Suspect, ...] = ()
    row: KnownOp | None = None  # the one that the op's arguments were seen to meet
    rows: dict[Row, int] = field(default_factory=dict)  # where it is an origin, and from which step


def drafts(
    suspects: Sequence[Suspect], notes: Sequence[Note], device: str, explained: bool, tuned: Iterable[str] = ()
) -> list[Draft]:
    """`tuned` are the places that repeat within a process, though not from one to the next."""
    merged: dict[object, Draft] = {}
    for suspect in sorted(suspects, key=lambda s: (s.origin.step, s.origin.position)):
        row = _row(suspect, notes)
        finding, rows = _finding(suspect, notes, device, row, suspect.origin.site.place in tuned)
        finding = replace(finding, confirmed=bool(suspect.holds) and (explained or suspect.gone))
        op = finding.op if finding.cause is Cause.KERNEL or finding.line is None else None
        backward = finding.phase == "backward" and finding.cause is not Cause.OUTSIDE_INPUT
        key = finding.cause, op, finding.file, finding.line, backward
        if earlier := merged.get(key):
            modules = tuple(dict.fromkeys(earlier.finding.modules + finding.modules))
            merged[key] = replace(
                earlier,
                finding=replace(earlier.finding, modules=modules),
                suspects=(*earlier.suspects, suspect),
                rows=rows | earlier.rows,
            )
        else:
            merged[key] = Draft(finding=finding, suspects=(suspect,), row=row, rows=rows)
    return list(merged.values())


def layer_drafts(layers: Iterable[Layer], step: int | None) -> list[Draft]:
    """What can be said from the layers alone."""
    return [
        Draft(
            finding=Finding(
                evidence=Evidence.OBSERVED,
                cause=Cause.UNKNOWN,
                headline=f"`{layer.module_type}` gave different {layer.phase} results for identical inputs",
                module=layer.module,
                module_type=layer.module_type,
                model=layer.model,
                modules=(layer.module,),
                phase=layer.phase,
                step=step,
                size=layer.size,
            )
        )
        for layer in layers
        if layer.status is Status.ORIGIN
    ]


def cause_of(suspect: Suspect) -> Cause:
    origin, kinds = suspect.origin, {hold.kind for hold in suspect.holds}
    if HoldKind.HASH_SEED in kinds:
        return Cause.HASH_ORDER
    if HoldKind.TENSOR_HASH in kinds:
        return Cause.OP_ORDER
    if origin.symptom is Symptom.OPAQUE:
        return Cause.EXTENSION if origin.site.kind is Kind.COMPILED else Cause.KERNEL
    if origin.symptom is Symptom.ENTRY and origin.handover:
        return Cause.EXTENSION  # tensors went out, and a differing result came back
    return _CAUSES.get(origin.symptom, Cause.OUTSIDE_INPUT)


def _finding(
    suspect: Suspect, notes: Sequence[Note], device: str, row: KnownOp | None, tuned: bool
) -> tuple[Finding, dict[Row, int]]:
    origin, cause = _nearest_draw(suspect), Cause.AUTOTUNING if tuned else cause_of(suspect)
    places = {hold.place for hold in suspect.holds}
    pins = [note for note in notes if note.site and note.site.place in places and "size" in note.fields]
    where = _where(origin)
    frame, related = _line(suspect, origin, user_frame(where.stack), cause, notes)
    # An unseen write or an outside value at the same line may only echo this one; its pin tells.
    certain = origin.symptom.is_direct or origin.symptom in (Symptom.OPAQUE, Symptom.RESEEDED)
    hit = [(each.site, each.step) for each in suspect.covered if certain and (each.relevant or not origin.relevant)]
    if cause is Cause.RANDOM_STATE:
        related += _other_draws((site for site, _ in hit), frame, where.module)
    hit = [(origin.site, origin.step), *hit, *((note.site, note.fields["step"]) for note in pins if note.site)]
    owners = [(site.model, _where(replace(origin, site=site)).module, site.phase, step) for site, step in hit]
    module, module_type = where.module, where.module_type
    # The order of a set is not the doing of the layer that happens to meet its effect first.
    moved = False
    if frame and any(hold.kind in (HoldKind.HASH_SEED, HoldKind.TENSOR_HASH) for hold in suspect.holds):
        moved, module, module_type = _holder(origin.site, frame)
        owners = [(origin.site.model, module, origin.site.phase, origin.step)]
    rows = {(model, name, phase): step for model, name, phase, step in reversed(owners) if name is not None}
    # The last round had the most held fixed, so its inputs are the surest to have been equal.
    pin = next((note for note in reversed(pins) if note.site and note.site.module == origin.site.module), None)
    pin = pin or (pins[-1] if pins else None)
    unseen = origin.symptom is Symptom.UNSEEN_WRITE  # its site is only that of the first reader
    words = sentences.describe(origin, cause, suspect, device, row)
    repeats = any(note.fields["note"] == "reseeded" and note.fields["place"] in places for note in notes)
    library = where.stack[-1] if where.stack and not where.stack[-1].user else None
    if library and f"{os.sep}torch{os.sep}" not in library.file:
        related.append(Related(label=f"the library's line, in `{library.function}`", frame=library))
    finding = Finding(
        evidence=Evidence.OBSERVED,
        cause=cause,
        headline=words.headline,
        why=words.why,
        module=module,
        module_type=module_type,
        model=None if module is None else origin.site.model,
        modules=tuple(dict.fromkeys(name for _, name, _, _ in owners if name is not None)),
        phase=Phase.SETUP if moved and origin.site.phase is not Phase.DATA and not origin.step else origin.site.phase,
        step=origin.step,
        rank=origin.rank,
        op=where.name
        if isinstance(where, Boundary)
        else None
        if unseen or origin.site.kind is Kind.RESULT
        else origin.site.op or None,
        arguments=origin.arguments if not unseen else (),
        file=shown_path(frame.file) if frame else None,
        line=frame.line if frame else None,
        source=frame.source if frame else None,
        stack=tuple(map(shown_frame, where.stack)),
        related=tuple(replace(each, frame=shown_frame(each.frame)) for each in related),
        notes=(*words.notes, _SEEDED_OFTEN) if repeats else words.notes,
        size=size_from(pin.fields["size"]) if pin else None,
        fix=words.fix,
    )
    return finding, rows


def _holder(site: Site, line: Frame) -> tuple[bool, str | None, str | None]:
    """Whether `line` ran apart from the code around `site`, and the module that it is part of, with its type."""
    source = SourceFile(line.file)
    for depth, frame in reversed(list(enumerate(site.stack))):
        if frame.file == line.file and (frame.line == line.line or source.in_one_body(frame, line)):
            if not site.calls:  # also in a recording that has no calls
                return False, site.module, site.module_type
            around = [(name, kind) for start, name, kind in site.calls if start <= depth]
            return (False, around[-1][0], around[-1][1]) if around else (False, None, None)
    return True, None, None


def _row(suspect: Suspect, notes: Sequence[Note]) -> KnownOp | None:
    here = (note for note in notes if note.site and note.site.place == suspect.origin.site.place)
    return next((by_id(note.fields["row"]) for note in here if note.fields["note"] == "known"), None)


def _where(origin: Origin) -> Site | Boundary:
    """An unseen write is blamed on the tightest boundary, never on the op that happened to read it first."""
    site, handover = origin.site, origin.handover
    if origin.symptom is not Symptom.UNSEEN_WRITE:
        return site
    # In a hook, or in a script's own lines, the best that is known is where the memory was handed over.
    if handover and handover.frame and not (handover.boundary and handover.boundary.users):
        return _without_helpers(handover)
    return site.boundary or site


def _nearest_draw(suspect: Suspect) -> Origin:
    """Of the lines that draw from one Python generator, the one that feeds the differing value."""
    origin, effect = suspect.origin, suspect.effect
    if origin.site.kind is not Kind.DRAW or effect is None:
        return origin
    draws = {
        (draw.site.frame.file, draw.site.frame.line): draw
        for draw in [*suspect.covered[::-1], origin]
        if draw.site.frame
    }
    for frame in (frame for frame in reversed(effect.site.stack) if frame.user):
        for line in SourceFile(frame.file).lines_feeding(frame.line):
            if draw := draws.get((frame.file, line)):
                return draw
    return origin


def _line(
    suspect: Suspect, origin: Origin, frame: Frame | None, cause: Cause, notes: Sequence[Note]
) -> tuple[Frame | None, list[Related]]:
    """The line to report, and others that explain it."""
    users = [each for each in reversed(origin.site.stack) if each.user]
    own: Frame | None = None
    if cause is Cause.HASH_ORDER:
        own = next(filter(None, (SourceFile(each.file).hash_dependent(each.line) for each in users)), None)
    elif any(hold.kind is HoldKind.TENSOR_HASH for hold in suspect.holds):
        hashed = [Frame(**note.fields["frame"]) for note in notes if note.fields["note"] == "hashed"]
        lines = {(each.file, each.line): each for each in hashed}
        feeding = ((each.file, line) for each in users for line in SourceFile(each.file).lines_feeding(each.line))
        own = next((lines[line] for line in feeding if line in lines), None)
    if own and frame and (own.file, own.line) != (frame.file, frame.line):
        return own, [Related(label="the first tensor to differ is here", frame=frame)]
    related = []
    if origin.counterpart and (instead := origin.counterpart.frame):
        related.append(Related(label="the other run executed this instead", frame=instead))
    if origin.handover and (handed := _without_helpers(origin.handover).frame):
        related.append(Related(label=f"memory is handed to outside code here, by `{origin.handover.op}`", frame=handed))
    if origin.first_draw and (seeding := origin.first_draw.seeding):
        if seeded := user_frame(seeding.stack):
            label = "given no seed here" if seeding.how is Seeded.ENTROPY else "given another seed in each run here"
            related.append(Related(label=label, frame=seeded))
        late = (n for n in notes if n.fields.get("family") == seeding.family and n.trace.process == origin.process)
        if seeding.how is Seeded.NEVER and (note := next((n for n in late if "frame" in n.fields), None)):
            related.append(Related(label="seeded only here, which is too late", frame=Frame(**note.fields["frame"])))
    return frame, [each for each in related if not frame or replace(each.frame, function=frame.function) != frame]


def _other_draws(sites: Iterable[Site], shown: Frame | None, module: str | None) -> list[Related]:
    """The finding lists every module that draws from the generator, so show where the others do."""
    firsts: dict[str | None, Frame | None] = {module: shown}
    for site in sites:
        firsts.setdefault(site.module, site.frame)
    lines = {frame: name for name, frame in reversed(firsts.items()) if frame and frame != shown and name is not None}
    return [
        Related(label=f"`{module_label(name)}` draws from the same generator here", frame=frame)
        for frame, name in list(lines.items())[::-1][:MAX_OTHER_DRAWS]
    ]


def _without_helpers(handover: Site) -> Site:
    """A function that only returns a pointer is not where the memory is used."""
    stack = handover.stack
    while (frame := user_frame(stack)) and re.search(r"\b(return|lambda)\b.*\b(data_ptr|numpy)\(", frame.source):
        if not user_frame(outer := stack[: stack.index(frame)]):
            break
        stack = outer
    return replace(handover, stack=stack)


def size_from(fields: dict[str, Any]) -> Size:
    return Size(**{**fields, "kind": SizeKind(fields["kind"]), "grid": tuple(map(tuple, fields["grid"]))})


def shown_frame(frame: Frame) -> Frame:
    return replace(frame, file=shown_path(frame.file))
