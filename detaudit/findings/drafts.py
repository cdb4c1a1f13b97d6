"""Turns suspects into findings: one for each cause on each line.

A finding gets its words from its cause, its lines from `blame.py`, and its module, phase and step from `placement.py`.
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from detaudit.causes.advice import Advice
from detaudit.causes.origin import Origin, Symptom
from detaudit.causes.pattern import Confirm, Sighting, Words
from detaudit.causes.table import CAUSES, Cause, from_traces
from detaudit.files import shown_frame
from detaudit.findings import blame
from detaudit.findings.placement import Occurrence, Row, graphs_of, placement_of
from detaudit.findings.suspects import Suspect
from detaudit.findings.written import allow_note
from detaudit.ops.known import KnownOp
from detaudit.ops.table import by_id
from detaudit.report.model import Entry, Evidence, Finding, Layer, Related, Status, Traced
from detaudit.report.phrases import listing
from detaudit.terms import Phase, Size
from detaudit.trace.notes import Chose, Notes, Pinned, Recognised, SeededOften, UnwrittenState
from detaudit.trace.plan import Hold, HoldKind
from detaudit.trace.sites import Boundary, Kind, Site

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
    drafts: dict[object, Draft] = {}
    for suspect in sorted(suspects, key=lambda suspect: (suspect.origin.step, suspect.origin.position)):
        draft = _Drafter(suspect, notes, device).draft(explained)
        key = _merging_key(draft.finding)
        drafts[key] = _merged(drafts[key], draft) if key in drafts else draft
    return list(drafts.values())


def layer_drafts(layers: Iterable[Layer], step: int | None) -> list[Draft]:
    """Return a finding with no known cause for each layer that the layer table shows as an origin."""
    return [_layer_draft(layer, step) for layer in layers if layer.status is Status.ORIGIN]


def entry_at(site: Site, cause: Cause) -> Entry:
    """Describe a site at which a value from Python enters torch."""
    return Entry(cause=cause, module=site.module, phase=site.phase, **blame.shown_line(site.frame))


def with_entries(finding: Finding, entries: Iterable[Entry]) -> Finding:
    """Return the finding with these further entries, if its value was followed back through Python."""
    if finding.traced is None:
        return finding
    all_entries = tuple(dict.fromkeys((*finding.traced.entries, *entries)))
    return replace(finding, traced=replace(finding.traced, entries=all_entries))


def _layer_draft(layer: Layer, step: int | None) -> Draft:
    finding = Finding(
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
    return Draft(finding=finding)


def _merging_key(finding: Finding) -> object:
    """Return a key that is equal for findings to be merged. The op counts for kernels, or if there is no line."""
    op_counts = finding.cause is Cause.KERNEL or finding.line is None
    op = finding.op if op_counts else None
    is_backward = finding.phase is Phase.BACKWARD and not CAUSES[finding.cause].spans_passes
    return finding.cause, op, finding.file, finding.line, is_backward


def _merged(earlier: Draft, later: Draft) -> Draft:
    """Return the earlier draft, with the places of the later one added."""
    finding = replace(
        earlier.finding,
        modules=tuple(dict.fromkeys(earlier.finding.modules + later.finding.modules)),
        graphs=tuple(dict.fromkeys(earlier.finding.graphs + later.finding.graphs)),
    )
    if later.finding.traced:
        finding = with_entries(finding, later.finding.traced.entries)
    return replace(
        earlier,
        finding=finding,
        suspects=earlier.suspects + later.suspects,
        rows=later.rows | earlier.rows,
        advice=earlier.advice | later.advice,
    )


class _Drafter:
    """Builds the draft of one suspect."""

    def __init__(self, suspect: Suspect, notes: Notes, device: str) -> None:
        self._suspect = suspect
        self._notes = notes
        self._cause, self._pattern = suspect.hypothesis
        self._source = suspect.source
        self._origin = blame.nearest_draw(suspect)
        self._frame, self._lines_of_origin = blame.lines(self._origin, self._source, notes)
        self._pins = _pins(suspect, notes)
        self._repeats = _same_fault(suspect, self._origin)
        self._occurrences: list[Occurrence] = [self._origin, *self._repeats, *self._pins]
        self._placement = placement_of(self._origin, self._source, self._occurrences)
        self._sighting = Sighting(
            self._origin, device, _known(suspect, notes), self._source, _unwritten(self._origin, notes)
        )
        self._choices: list[Chose] = []
        if self._cause is Cause.AUTOTUNING:
            self._choices = blame.choices_behind(self._origin, notes)

    def draft(self, explained: bool) -> Draft:
        words = self._pattern.words(self._sighting)
        advice_by_suspect = {}
        if advice := self._advice():
            words = replace(words, fix=replace(words.fix, edits=advice.fix.edits))
            advice_by_suspect[self._suspect] = advice
        finding = self._finding(words, explained)
        rows = dict(self._placement.rows)
        # Modules inside a graph have no rows, so the one that calls it stands for them.
        for graph in finding.graphs:
            if graph.module is not None:
                rows[self._origin.site.model, graph.module, self._placement.phase] = self._origin.step
        known = self._sighting.known
        return Draft(finding=finding, suspects=(self._suspect,), known=known, rows=rows, advice=advice_by_suspect)

    def _finding(self, words: Words, explained: bool) -> Finding:
        origin = self._origin
        placement = self._placement
        # The arguments of an unseen write are only those of its first reader.
        arguments = () if origin.symptom is Symptom.UNSEEN_WRITE else origin.arguments
        graphs = graphs_of(self._occurrences) if HoldKind.INSIDE in self._suspect.hold_kinds else ()
        return Finding(
            evidence=Evidence.OBSERVED,
            cause=self._cause,
            headline=words.headline,
            why=words.why,
            confirmed=self._is_confirmed(explained),
            module=placement.owner.module,
            module_type=placement.owner.module_type,
            model=placement.model,
            modules=tuple(dict.fromkeys(module for _, module, _ in placement.rows)),
            phase=placement.phase,
            step=placement.step,
            rank=origin.rank,
            op=_op(origin, placement.code),
            arguments=arguments,
            **blame.shown_line(self._frame),
            stack=tuple(map(shown_frame, placement.code.stack)),
            related=tuple(replace(related, frame=shown_frame(related.frame)) for related in self._related()),
            notes=(*words.notes, *self._further_notes()),
            size=_size(origin, self._pins),
            fix=words.fix,
            traced=self._traced(),
            graphs=graphs,
        )

    def _advice(self) -> Advice | None:
        if self._pattern.advice is None:
            return None
        return self._pattern.advice(self._sighting)

    def _is_confirmed(self, explained: bool) -> bool:
        """Return whether holding the suspect was seen to remove its difference."""
        if not self._suspect.holds or not (explained or self._suspect.gone):
            return False
        if self._source:
            return self._source.confirmed or self._pattern.confirm is not Confirm.SOURCE
        # What is printed or written cannot be held. It is only left out of the comparison.
        is_left_out = self._origin.mismatch is not None and self._pattern.confirm is Confirm.HOLDING
        return not is_left_out

    def _traced(self) -> Traced | None:
        source = self._source
        if source is None or self._pattern.confirm is not Confirm.SOURCE:
            return None
        cause_at_entry = from_traces(self._origin).cause
        sites = [self._origin.site, *(pin.site for pin in self._pins)]
        entries = dict.fromkeys(entry_at(site, cause_at_entry) for site in sites)
        differs = source.probe.differs if source.probe else None
        return Traced(call=source.call, differs=differs, entries=tuple(entries))

    def _related(self) -> Iterator[Related]:
        """Yield the lines that the finding shows beside its own."""
        frame = self._frame
        code = self._placement.code
        yield from self._lines_of_origin
        if self._suspect.seed_source:
            yield Related(label="the seed begins to differ here", frame=self._suspect.seed_source)
        if self._cause is Cause.RANDOM_STATE:
            yield from blame.other_draws([repeat.site for repeat in self._repeats], frame, code.module)
        if self._sighting.unwritten:
            state = self._sighting.unwritten[0]
            if state.frame and (frame is None or state.frame.line != frame.line):
                yield Related(label=f"`{state.name}` is registered here", frame=state.frame)
        if self._choices:
            tuned = self._choices[0].site.frame
            if tuned and tuned != frame:
                yield Related(label="the choice is made for this line", frame=tuned)
        if code.stack:
            innermost = code.stack[-1]
            is_in_torch = f"{os.sep}torch{os.sep}" in innermost.file
            if not innermost.user and not is_in_torch:
                yield Related(label=f"the library's line, in `{innermost.function}`", frame=innermost)

    def _further_notes(self) -> Iterator[str]:
        """Yield the notes that do not come from the cause's own words."""
        suspect = self._suspect
        origin = self._origin
        if self._choices:
            yield _choice_note(self._choices)
        if origin.site.graph and origin.site.names and origin.symptom in (Symptom.KERNEL, Symptom.OPAQUE):
            yield f"it runs in the kernel `{origin.site.names[0]}`, which `torch.compile` generated"
        if suspect.only_files:
            files = listing([f"`{name}`" for name in suspect.only_files], 3)
            yield f"it reaches {files} alone; all tensors, printed lines and other files agree"
        if mismatch := origin.mismatch or suspect.only_mismatch:
            how_to_allow = allow_note(mismatch)
            if how_to_allow:
                yield how_to_allow
        if origin.shapes:
            first, second = origin.shapes
            yield f"the shapes part here: {first} in one run, {second} in another"
        other_lines = {draw.site.frame for draw in suspect.covered} - {origin.site.frame, None}
        if self._cause is Cause.RANDOM_STATE and other_lines:
            lines_draw = "line draws" if len(other_lines) == 1 else "lines draw"
            yield f"{len(other_lines)} more {lines_draw} from the same generator"
        if any(Hold(HoldKind.SEED, note.place) in suspect.holds for note in self._notes.of(SeededOften)):
            yield _SEEDED_OFTEN


def _unwritten(origin: Origin, notes: Notes) -> tuple[UnwrittenState, ...]:
    """Return the parameters and buffers that lie in the origin's allocation, once each."""
    by_name = {note.name: note for note in notes.of(UnwrittenState) if note.site.place == origin.site.place}
    return tuple(by_name.values())


def _pins(suspect: Suspect, notes: Notes) -> list[Pinned]:
    """Return the notes of the values that the suspect's holds replaced with the first run's."""
    places = {hold.place for hold in suspect.holds if hold.kind is not HoldKind.SEED}
    return [note for note in notes.of(Pinned) if note.site.place in places]


def _known(suspect: Suspect, notes: Notes) -> KnownOp | None:
    """Return the row of the table of known ops that the recorder saw the suspect's op match."""
    for note in notes.of(Recognised):
        if note.site.place == suspect.origin.site.place:
            return by_id(note.row)
    return None


def _same_fault(suspect: Suspect, origin: Origin) -> list[Origin]:
    """Return the covered origins that are surely this fault too.

    Any other may only inherit the difference. It counts only if its own value had to be replaced; see `_pins`.
    """
    if origin.symptom.is_direct or origin.symptom in (Symptom.OPAQUE, Symptom.RESEEDED, Symptom.RACE):
        return [covered for covered in suspect.covered if covered.relevant or not origin.relevant]
    return []


def _choice_note(choices: Sequence[Chose]) -> str:
    first = choices[0]
    same_decision = [note for note in choices if note.site.op == first.site.op and note.turn == first.turn]
    other = next(note for note in same_decision if note.choice != first.choice)
    return f"for `{first.site.op}`, the autotuner chose `{first.choice}` in one run and `{other.choice}` in another"


def _op(origin: Origin, code: Site | Boundary) -> str | None:
    if isinstance(code, Boundary):
        return code.name
    site = origin.site
    # The site of an unseen write is only that of its first reader, and a result's names its role.
    if origin.symptom is Symptom.UNSEEN_WRITE or site.kind is Kind.RESULT or site.kind.is_written:
        return None
    return site.op or None


def _size(origin: Origin, pins: Sequence[Pinned]) -> Size | None:
    """Return the fault's size in the last round, which held the most, and so was surest to have equal inputs."""
    candidates = [pin for pin in pins if pin.site.module == origin.site.module] or pins
    return candidates[-1].size if candidates else None
