"""Builds the layer table, and attaches figures to what differed."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from detaudit.compare.layers import Key
from detaudit.compare.round import Round
from detaudit.findings.drafts import Draft, Row
from detaudit.report.model import Attack, Growth, Layer, Result, Status, Stretch
from detaudit.terms import WRITTEN, Phase, Role, Size
from detaudit.trace.notes import Measured
from detaudit.trace.sites import Kind


def layer_table(round: Round) -> tuple[list[Layer], int | None]:
    """Return the rows at the first step where any run differs from the first, and that step."""
    differing = round.telling
    starts = [
        min(
            [
                *comparison.differences.first_steps.values(),
                *(row.history[0].first for row in comparison.layers.values() if row.history),
            ]
        )
        for comparison in differing
    ]
    if not starts:
        return [replace(row, history=()) for row in round.main.layers.values()], None
    step = min(starts)
    if any(each.blur and not any(row.history for row in each.layers.values()) for each in differing) and round.is_long:
        # The layers of that step were not recorded.
        return [], step
    rows: dict[Key, Layer] = {}
    for comparison in sorted(differing, key=lambda comparison: starts[differing.index(comparison)]):
        for key, layer in comparison.layers.items():
            row = rows.setdefault(key, layer)
            if layer.history and layer.history[0].first == step:
                status = Status.ORIGIN if row.status is Status.ORIGIN else layer.history[0].status
                history = row.history if row.history and row.history[0].first == step else layer.history
                rows[key] = replace(row, status=status, runs_differing=row.runs_differing + 1, history=history)
    return list(rows.values()), step


def reconcile(layers: Sequence[Layer], drafts: Sequence[Draft], step: int | None, explained: bool) -> list[Layer]:
    """Mark each proved origin in the layer table, also where an earlier origin hid it.

    Once every origin is known, also correct rows that only looked like origins, because of a global or an in-place op.
    """
    proved: dict[Row, int] = {}
    for draft in drafts:
        for row, start in draft.rows.items() if draft.finding.confirmed else ():
            proved[row] = max(step or 0, min(start, proved.get(row, start)))
    blamed = {(model, module) for model, module, _ in proved}
    # A fault in a module's backward pass cannot be what its forward pass was taken for.
    blamed_outside_backward = {(model, module) for model, module, phase in proved if phase is not Phase.BACKWARD}
    rows = []
    for layer in [*layers, *_of_threads(layers, drafts)]:
        may_be_origins = blamed_outside_backward if layer.phase is Phase.FORWARD else blamed
        if (start := proved.get((layer.model, layer.module, layer.phase), -1)) >= 0:
            layer = replace(layer, status=Status.ORIGIN, history=_with_origin(layer.history, start))
        elif explained and (layer.model, layer.module) not in may_be_origins:
            layer = _as_inherited(layer)
        rows.append(layer)
    return rows


def _of_threads(layers: Sequence[Layer], drafts: Sequence[Draft]) -> list[Layer]:
    """Return rows for the proved origins that have none because they ran in a thread, as a replica's layers do."""
    rows, listed = [], {(layer.model, layer.module, layer.phase) for layer in layers}
    for draft in drafts:
        sites = [origin.site for each in draft.suspects for origin in (each.origin, *each.covered)]
        types = {name: kind for site in sites if site.pooled for _, name, kind in site.calls}
        for model, module, phase in draft.rows if types and draft.finding.confirmed else ():
            if (model, module, phase) not in listed and phase in (Phase.FORWARD, Phase.BACKWARD):
                listed.add((model, module, phase))
                kind = types.get(module, "")
                rows.append(Layer(model=model, module=module, module_type=kind, phase=phase, status=Status.ORIGIN))
    return rows


def only_named_origins(layers: Sequence[Layer], drafts: Sequence[Draft]) -> list[Layer]:
    """Leave as origins only the layers of the findings. Any other may just be the first to get a differing batch."""
    named = {(model, module) for draft in drafts for model, module, _ in draft.rows}
    return [layer if (layer.model, layer.module) in named else _as_inherited(layer) for layer in layers]


def _as_inherited(layer: Layer) -> Layer:
    status = Status.INHERITED if layer.status is Status.ORIGIN else layer.status
    history = tuple(replace(stretch, status=Status.INHERITED) for stretch in layer.history)
    return replace(layer, status=status, history=history)


def _with_origin(history: Sequence[Stretch], step: int) -> tuple[Stretch, ...]:
    """Return the history with `step` marked as an origin, unless it already has one."""
    if any(stretch.status is Status.ORIGIN for stretch in history):
        return tuple(history)
    before = [replace(stretch, last=min(stretch.last, step - 1)) for stretch in history if stretch.first < step]
    after = [replace(stretch, first=max(stretch.first, step + 1)) for stretch in history if stretch.last > step]
    return *before, Stretch(first=step, last=step, status=Status.ORIGIN), *after


def with_sizes(layers: Sequence[Layer], notes: Iterable[Measured]) -> list[Layer]:
    """Give each differing row the figures of its first differing call."""
    firsts: dict[tuple[str | None, ...], Measured] = {}
    for note in notes:
        site = note.site
        if site.kind is not Kind.RESULT:
            first = firsts.setdefault(key := (site.model, site.module, site.phase), note)
            if first.site is site and note.size.differing > first.size.differing:
                firsts[key] = note
    return [
        replace(layer, size=found.size, tensor=found.size.tensor)
        if layer.status is not Status.IDENTICAL and (found := firsts.get((layer.model, layer.module, layer.phase)))
        else layer
        for layer in layers
    ]


def results(round: Round, notes: Iterable[Measured], beyond: set[tuple[str, str]] | None) -> list[Result]:
    """Return the results inside torch that differ. `beyond` names those that exceed the tolerance, if there is one."""
    steps: dict[tuple[str, str], int] = {}
    for comparison in round.comparisons:
        for key, step in comparison.differences.first_steps.items():
            steps[key] = min(step, steps.get(key, step))
    sizes: dict[tuple[str, str], Size] = {}
    for note in notes:
        if note.site.kind is Kind.RESULT:
            key = note.site.op, note.site.names[note.slot] or ""
            if note.step == steps.get(key) and (key not in sizes or _largest(note.size) > _largest(sizes[key])):
                sizes[key] = note.size
    return [
        Result(
            role=key[0], name=key[1], step=step, size=sizes.get(key), tolerated=beyond is not None and key not in beyond
        )
        for key, step in sorted(steps.items(), key=lambda item: item[1])
        if key[0] not in WRITTEN
    ]


def growth(notes: Iterable[Measured]) -> list[Growth]:
    """Return the largest measured difference for each step and role."""
    points: dict[tuple[int, str], Growth] = {}
    for note in notes:
        size = note.size
        if note.site.kind is Kind.RESULT and size.max_abs is not None:
            share = size.differing / size.elements
            point = Growth(step=note.step, role=note.site.op, max_abs=size.max_abs, fraction=share)
            key = point.step, point.role
            points[key] = max(point, points.get(key, point), key=lambda each: each.max_abs)
    return [points[key] for key in sorted(points)]


def attack(method: str, round: Round, differing: Sequence[Result]) -> Attack:
    """Sum up when an adversarial attack's gradients and inputs first differ, and how far apart the inputs end."""

    def first_step(role: str) -> int | None:
        return min((result.step for result in differing if result.role == role), default=None)

    last = round.main.steps - 1
    ends = [note.size for note in round.notes(Measured) if note.site.op == Role.ADVERSARIAL and note.step == last]
    final = max(ends, key=lambda size: (_largest(size), size.differing), default=None)
    return Attack(
        method=method, gradient_step=first_step(Role.GRADIENT), input_step=first_step(Role.ADVERSARIAL), final=final
    )


def _largest(size: Size) -> float:
    return size.max_abs or 0.0
