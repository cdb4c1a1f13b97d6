"""Turns suspects into findings: one for each cause on each line."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from detaudit.causes.advice import Advice
from detaudit.causes.origin import Origin, Symptom
from detaudit.causes.pattern import Confirm, Sighting
from detaudit.causes.source import Source
from detaudit.causes.table import Cause, from_traces
from detaudit.files import shown_frame, shown_path
from detaudit.findings import blame
from detaudit.findings.suspects import Suspect
from detaudit.findings.written import allow_note
from detaudit.ops.known import KnownOp
from detaudit.ops.table import by_id
from detaudit.report.model import Entry, Evidence, Finding, Graph, Layer, Related, Status, Traced
from detaudit.report.phrases import listing
from detaudit.terms import Phase, Size
from detaudit.trace.notes import Chose, Notes, Pinned, Recognised, SeededOften, UnwrittenState
from detaudit.trace.plan import Hold, HoldKind
from detaudit.trace.sites import Boundary, Kind, Site, user_frame

# A row of the layer table is known by its model, module and phase.
Row = tuple[str | None, str, Phase]
_SEEDED_OFTEN = (
    "the seeding runs more than once, or in a loader's worker, and a constant seed gives the same numbers each time; "
    "if they must differ, make the generator once or add an index to the seed"
)


@dataclass(frozen=True, kw_only=True)
class Draft:
    """A finding that the gate has yet to judge, with the suspects behind it."""

    finding: Finding
    suspects: tuple[Suspect, ...] = ()
    # The op's arguments were seen to meet this row of the table of known ops.
    known: KnownOp | None = None
    # The finding is an origin in each of these layers, from the given step on.
    rows: dict[Row, int] = field(default_factory=dict)
    advice: dict[Suspect, Advice] = field(default_factory=dict)


def drafts_of(suspects: Sequence[Suspect], notes: Notes, device: str, explained: bool) -> list[Draft]:
    """Return the findings of these suspects. `explained` says that the runs were identical with all of them held."""
    merged: dict[object, Draft] = {}
    for suspect in sorted(suspects, key=lambda s: (s.origin.step, s.origin.position)):
        draft = _draft(suspect, notes, device, confirmed=bool(suspect.holds) and (explained or suspect.gone))
        key = _same_finding(draft.finding)
        if earlier := merged.get(key):
            modules = tuple(dict.fromkeys(earlier.finding.modules + draft.finding.modules))
            graphs = tuple(dict.fromkeys(earlier.finding.graphs + draft.finding.graphs))
            entries = draft.finding.traced.entries if draft.finding.traced else ()
            draft = replace(
                earlier,
                finding=with_entries(replace(earlier.finding, modules=modules, graphs=graphs), entries),
                suspects=(*earlier.suspects, suspect),
                rows=draft.rows | earlier.rows,
                advice=earlier.advice | draft.advice,
            )
        merged[key] = draft
    return list(merged.values())


def layer_drafts(layers: Iterable[Layer], step: int | None) -> list[Draft]:
    """Return a finding with no known cause for each layer that the layer table shows as an origin."""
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


def _same_finding(finding: Finding) -> object:
    """Return a key that is equal for findings to be merged. The op counts for kernels, or if there is no line."""
    op = finding.op if finding.cause is Cause.KERNEL or finding.line is None else None
    backward = finding.phase is Phase.BACKWARD and finding.cause is not Cause.OUTSIDE_INPUT
    return finding.cause, op, finding.file, finding.line, backward


def _draft(suspect: Suspect, notes: Notes, device: str, *, confirmed: bool) -> Draft:
    """Build the finding of one suspect. The words come from its cause, and the lines from `blame`."""
    cause, pattern = suspect.hypothesis
    origin, pins, known = blame.nearest_draw(suspect), _pins(suspect, notes), _known(suspect, notes)
    code, (frame, related) = blame.blamed_code(origin), blame.lines(origin, suspect.source, notes)
    source = suspect.source
    seen = Sighting(origin, device, known, source, _unwritten(origin, notes))
    words, others = pattern.words(seen), _same_fault(suspect, origin)
    advice = pattern.advice(seen) if pattern.advice else None
    owner, phase, step = blame.Owner(code.module, code.module_type), origin.site.phase, origin.step
    if source and source.probe:
        code, step = source.probe.site, source.probe.step
        owner, phase = blame.Owner(code.module, code.module_type), code.phase
        rows = {(n.site.model, n.site.module, n.site.phase): n.step for n in source.probes if n.site.module is not None}
    # The fault belongs to the module of the source line, and not to the layer that first meets its effect.
    elif frame and source:
        owner = blame.owner_of(frame, origin.site)
        rows = {} if owner.module is None else {(origin.site.model, owner.module, phase): origin.step}
        if owner.apart and phase is not Phase.DATA and origin.step == 0:
            phase = Phase.SETUP
    else:
        rows = _rows(origin, [origin, *others, *pins])
    if suspect.seed_source:
        related.append(Related(label="the seed begins to differ here", frame=suspect.seed_source))
    if cause is Cause.RANDOM_STATE:
        related += blame.other_draws((other.site for other in others), frame, code.module)
    if seen.unwritten and (made := seen.unwritten[0].frame) and made.line != (frame and frame.line):
        related.append(Related(label=f"`{seen.unwritten[0].name}` is registered here", frame=made))
    choices = blame.choices_behind(origin, notes) if cause is Cause.AUTOTUNING else []
    if choices and (tuned := choices[0].site.frame) and tuned != frame:
        related.append(Related(label="the choice is made for this line", frame=tuned))
    library = code.stack[-1] if code.stack and not code.stack[-1].user else None
    if library and f"{os.sep}torch{os.sep}" not in library.file:
        related.append(Related(label=f"the library's line, in `{library.function}`", frame=library))
    # What is printed or written cannot be held. It is only left out of the comparison.
    is_left_out = origin.mismatch is not None and source is None and pattern.confirm is Confirm.HOLDING
    is_source_held = source is None or source.confirmed or pattern.confirm is not Confirm.SOURCE
    finding = Finding(
        evidence=Evidence.OBSERVED,
        cause=cause,
        headline=words.headline,
        why=words.why,
        confirmed=confirmed and is_source_held and not is_left_out,
        module=owner.module,
        module_type=owner.module_type,
        model=None if owner.module is None else (source.probe.site if source and source.probe else origin.site).model,
        modules=tuple(dict.fromkeys(module for _, module, _ in rows)),
        phase=phase,
        step=step,
        rank=origin.rank,
        op=_op(origin, code),
        arguments=() if origin.symptom is Symptom.UNSEEN_WRITE else origin.arguments,
        file=shown_path(frame.file) if frame else None,
        line=frame.line if frame else None,
        source=frame.source if frame else None,
        stack=tuple(map(shown_frame, code.stack)),
        related=tuple(replace(each, frame=shown_frame(each.frame)) for each in related),
        notes=(*words.notes, *_choice_notes(choices), *_more_notes(suspect, origin, notes)),
        size=_size(origin, pins),
        fix=replace(words.fix, edits=advice.fix.edits) if advice else words.fix,
        traced=_traced(origin, source, pins) if source and pattern.confirm is Confirm.SOURCE else None,
        graphs=_graphs([origin, *others, *pins]) if suspect.hold_kinds & {HoldKind.INSIDE} else (),
    )
    # Modules inside a graph have no rows, so the one that calls it stands for them.
    rows |= {(origin.site.model, g.module, phase): origin.step for g in finding.graphs if g.module is not None}
    return Draft(
        finding=finding, suspects=(suspect,), known=known, rows=rows, advice={suspect: advice} if advice else {}
    )


def entry_at(site: Site, cause: Cause) -> Entry:
    """Describe a site at which a value from Python enters torch."""
    frame = site.frame
    return Entry(
        cause=cause,
        module=site.module,
        phase=site.phase,
        file=shown_path(frame.file) if frame else None,
        line=frame.line if frame else None,
        source=frame.source if frame else None,
    )


def with_entries(finding: Finding, entries: Iterable[Entry]) -> Finding:
    if finding.traced is None:
        return finding
    return replace(
        finding, traced=replace(finding.traced, entries=tuple(dict.fromkeys((*finding.traced.entries, *entries))))
    )


def _traced(origin: Origin, source: Source, pins: Sequence[Pinned]) -> Traced:
    entries = dict.fromkeys(
        entry_at(site, from_traces(origin).cause) for site in (origin.site, *(n.site for n in pins))
    )
    return Traced(call=source.call, differs=source.probe.differs if source.probe else None, entries=tuple(entries))


def _unwritten(origin: Origin, notes: Notes) -> tuple[UnwrittenState, ...]:
    here = {note.name: note for note in notes.of(UnwrittenState) if note.site.place == origin.site.place}
    return tuple(here.values())


def _pins(suspect: Suspect, notes: Notes) -> list[Pinned]:
    """Return the notes of the values that the suspect's holds replaced with the first run's."""
    places = {hold.place for hold in suspect.holds if hold.kind is not HoldKind.SEED}
    return [note for note in notes.of(Pinned) if note.site.place in places]


def _known(suspect: Suspect, notes: Notes) -> KnownOp | None:
    here = (note for note in notes.of(Recognised) if note.site.place == suspect.origin.site.place)
    return next((by_id(note.row) for note in here), None)


def _same_fault(suspect: Suspect, origin: Origin) -> list[Origin]:
    """Return the covered origins that are surely this fault too.

    Any other may only inherit the difference. It counts only if its own value had to be replaced; see `_pins`.
    """
    if origin.symptom.is_direct or origin.symptom in (Symptom.OPAQUE, Symptom.RESEEDED, Symptom.RACE):
        return [each for each in suspect.covered if each.relevant or not origin.relevant]
    return []


def _rows(origin: Origin, hits: Sequence[Origin | Pinned]) -> dict[Row, int]:
    """Return the layers in which the fault was seen, each with the step of its first hit."""
    rows: dict[Row, int] = {}
    for hit in hits:
        if (module := blame.blamed_code(replace(origin, site=hit.site)).module) is not None:
            rows.setdefault((hit.site.model, module, hit.site.phase), hit.step)
    return rows


def _graphs(hits: Sequence[Origin | Pinned]) -> tuple[Graph, ...]:
    """Return the compiled graphs in which the fault was seen."""
    found = []
    for site in (hit.site for hit in hits):
        if site.graph:
            frame = user_frame(site.graph.stack)
            found.append(
                Graph(
                    module=site.graph.module,
                    file=shown_path(frame.file) if frame else None,
                    line=frame.line if frame else None,
                    source=frame.source if frame else None,
                    inner_module=site.module,
                    kernel=next(iter(site.names), None),
                )
            )
    return tuple(dict.fromkeys(found))


def _choice_notes(choices: Sequence[Chose]) -> Iterator[str]:
    if choices:
        first = choices[0]
        same = (note for note in choices if (note.site.op, note.turn) == (first.site.op, first.turn))
        other = next(note.choice for note in same if note.choice != first.choice)
        yield f"for `{first.site.op}`, the autotuner chose `{first.choice}` in one run and `{other}` in another"


def _op(origin: Origin, code: Site | Boundary) -> str | None:
    if isinstance(code, Boundary):
        return code.name
    # The site of an unseen write is only that of its first reader, and a result's names its role.
    has_op = origin.symptom is not Symptom.UNSEEN_WRITE and origin.site.kind is not Kind.RESULT
    has_op &= not origin.site.kind.is_written
    return origin.site.op if has_op and origin.site.op else None


def _size(origin: Origin, pins: Sequence[Pinned]) -> Size | None:
    """Return the fault's size in the last round, which held the most, and so was surest to have equal inputs."""
    own = [note for note in pins if note.site.module == origin.site.module] or pins
    return own[-1].size if own else None


def _more_notes(suspect: Suspect, origin: Origin, notes: Notes) -> Iterator[str]:
    if origin.site.graph and origin.site.names and origin.symptom in (Symptom.KERNEL, Symptom.OPAQUE):
        yield f"it runs in the kernel `{origin.site.names[0]}`, which `torch.compile` generated"
    if suspect.only_files:
        files = listing([f"`{name}`" for name in suspect.only_files], 3)
        yield f"it reaches {files} alone; all tensors, printed lines and other files agree"
    mismatch = origin.mismatch or suspect.only_mismatch
    if mismatch and (note := allow_note(mismatch)):
        yield note
    if origin.shapes:
        yield f"the shapes part here: {' in one run, '.join(origin.shapes)} in another"
    lines = {draw.site.frame for draw in suspect.covered if draw.site.frame} - {origin.site.frame}
    if suspect.hypothesis.cause is Cause.RANDOM_STATE and lines:
        yield f"{len(lines)} more line{'s draw' if len(lines) > 1 else ' draws'} from the same generator"
    if any(Hold(HoldKind.SEED, note.place) in suspect.holds for note in notes.of(SeededOften)):
        yield _SEEDED_OFTEN
