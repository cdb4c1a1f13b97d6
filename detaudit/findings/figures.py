"""Builds the layer table, and attaches figures to what differed."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from detaudit.compare.comparison import Comparison
from detaudit.compare.layers import Key
from detaudit.compare.round import Round
from detaudit.findings.drafts import Draft
from detaudit.findings.placement import Row
from detaudit.report.model import Attack, Growth, Layer, Result, Status, Stretch
from detaudit.terms import WRITTEN, Phase, Role, Size
from detaudit.trace.notes import Measured
from detaudit.trace.sites import Kind

# A result is known by its role and its name.
ResultKey = tuple[str, str]


def layer_table(round: Round) -> tuple[list[Layer], int | None]:
    """Return the rows at the first step where any run differs from the first, and that step."""
    differing = sorted(round.informative, key=_first_differing_step)
    if not differing:
        return [replace(row, history=()) for row in round.main.layers.values()], None
    step = _first_differing_step(differing[0])
    if round.is_long and any(map(_has_unrecorded_layers, differing)):
        return [], step
    rows: dict[Key, Layer] = {}
    for comparison in differing:
        for key, layer in comparison.layers.items():
            row = rows.setdefault(key, layer)
            if _starts_to_differ_at(layer, step):
                rows[key] = _with_differing_run(row, layer, step)
    return list(rows.values()), step


def _first_differing_step(comparison: Comparison) -> int:
    steps = [layer.history[0].first for layer in comparison.layers.values() if layer.history]
    return min([*steps, *comparison.differences.first_steps.values()])


def _has_unrecorded_layers(comparison: Comparison) -> bool:
    """Return whether the difference began in a step whose layers were not recorded."""
    return comparison.first_unlocated is not None and not any(layer.history for layer in comparison.layers.values())


def _starts_to_differ_at(layer: Layer, step: int) -> bool:
    return bool(layer.history) and layer.history[0].first == step


def _with_differing_run(row: Layer, layer: Layer, step: int) -> Layer:
    """Return the table's row, counting one more run in which it starts to differ at `step`, as `layer` shows."""
    status = Status.ORIGIN if row.status is Status.ORIGIN else layer.history[0].status
    history = row.history if _starts_to_differ_at(row, step) else layer.history
    return replace(row, status=status, runs_differing=row.runs_differing + 1, history=history)


def reconcile(layers: Sequence[Layer], drafts: Sequence[Draft], step: int | None, explained: bool) -> list[Layer]:
    """Mark each proved origin in the layer table, also where an earlier origin hid it.

    Once every origin is known, also correct rows that only looked like origins, because of a global or an in-place op.
    """
    confirmed = [draft for draft in drafts if draft.finding.confirmed]
    proved = _proved_rows(confirmed, not_before=step or 0)
    blamed = {(model, module) for model, module, _ in proved}
    # A fault in a module's backward pass cannot be what its forward pass was taken for.
    blamed_outside_backward = {(model, module) for model, module, phase in proved if phase is not Phase.BACKWARD}
    rows = []
    for layer in [*layers, *_layers_in_threads(layers, confirmed)]:
        may_be_origins = blamed_outside_backward if layer.phase is Phase.FORWARD else blamed
        start = proved.get(_row_of(layer))
        if start is not None:
            layer = replace(layer, status=Status.ORIGIN, history=_with_origin(layer.history, start))
        elif explained and (layer.model, layer.module) not in may_be_origins:
            layer = _as_inherited(layer)
        rows.append(layer)
    return rows


def _row_of(layer: Layer) -> Row:
    return layer.model, layer.module, layer.phase


def _proved_rows(confirmed: Sequence[Draft], *, not_before: int) -> dict[Row, int]:
    """Return the rows of these findings, each with the first step from which it is an origin."""
    starts: dict[Row, int] = {}
    for draft in confirmed:
        for row, start in draft.rows.items():
            starts[row] = min(start, starts.get(row, start))
    return {row: max(start, not_before) for row, start in starts.items()}


def _layers_in_threads(layers: Sequence[Layer], confirmed: Sequence[Draft]) -> list[Layer]:
    """Return rows for the proved origins that have none because they ran in a thread, as a replica's layers do."""
    listed = {_row_of(layer) for layer in layers}
    added = []
    for draft in confirmed:
        types = _module_types_in_threads(draft)
        if not types:
            continue
        for row in draft.rows:
            model, module, phase = row
            if row not in listed and phase in (Phase.FORWARD, Phase.BACKWARD):
                listed.add(row)
                kind = types.get(module, "")
                added.append(Layer(model=model, module=module, module_type=kind, phase=phase, status=Status.ORIGIN))
    return added


def _module_types_in_threads(draft: Draft) -> dict[str, str]:
    """Return the type of each module that was being called at one of the finding's pooled origins."""
    types = {}
    for suspect in draft.suspects:
        for origin in (suspect.origin, *suspect.covered):
            if origin.site.pooled:
                types.update({module: module_type for _, module, module_type in origin.site.calls})
    return types


def only_named_origins(layers: Sequence[Layer], drafts: Sequence[Draft]) -> list[Layer]:
    """Leave as origins only the layers of the findings. Any other may just be the first to get a differing batch."""
    named = set()
    for draft in drafts:
        named |= {(model, module) for model, module, _ in draft.rows}
    rows = []
    for layer in layers:
        if (layer.model, layer.module) not in named:
            layer = _as_inherited(layer)
        rows.append(layer)
    return rows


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
    """Give each differing row the figures of its first differing call, for the tensor in which most elements differ."""
    chosen: dict[tuple[str | None, str | None, Phase], Measured] = {}
    for note in notes:
        site = note.site
        if site.kind is Kind.RESULT:
            continue
        key = (site.model, site.module, site.phase)
        earlier = chosen.setdefault(key, note)
        if earlier.site is site and note.size.differing > earlier.size.differing:
            chosen[key] = note
    rows = []
    for layer in layers:
        measured = chosen.get(_row_of(layer))
        if measured and layer.status is not Status.IDENTICAL:
            layer = replace(layer, size=measured.size, tensor=measured.size.tensor)
        rows.append(layer)
    return rows


def results(round: Round, notes: Iterable[Measured], beyond: set[ResultKey] | None) -> list[Result]:
    """Return the results inside torch that differ. `beyond` names those that exceed the tolerance, if there is one."""
    first_steps: dict[ResultKey, int] = {}
    for comparison in round.comparisons:
        for key, step in comparison.differences.first_steps.items():
            first_steps[key] = min(step, first_steps.get(key, step))
    sizes = _largest_sizes(notes, first_steps)
    differing = []
    for key, step in first_steps.items():
        role, name = key
        if role not in WRITTEN:
            tolerated = beyond is not None and key not in beyond
            differing.append(Result(role=role, name=name, step=step, size=sizes.get(key), tolerated=tolerated))
    return sorted(differing, key=lambda result: result.step)


def _largest_sizes(notes: Iterable[Measured], steps: dict[ResultKey, int]) -> dict[ResultKey, Size]:
    """Return the largest difference that was measured for each result in its given step."""
    sizes: dict[ResultKey, Size] = {}
    for note in notes:
        if note.site.kind is not Kind.RESULT:
            continue
        key = (note.site.op, note.site.names[note.slot] or "")
        if note.step == steps.get(key):
            sizes[key] = max(sizes.get(key, note.size), note.size, key=_max_abs)
    return sizes


def growth(notes: Iterable[Measured]) -> list[Growth]:
    """Return the largest measured difference for each step and role."""
    points: dict[tuple[int, str], Growth] = {}
    for note in notes:
        size = note.size
        if note.site.kind is not Kind.RESULT or size.max_abs is None:
            continue
        point = Growth(step=note.step, role=note.site.op, max_abs=size.max_abs, fraction=size.differing / size.elements)
        key = (point.step, point.role)
        points[key] = max(point, points.get(key, point), key=lambda candidate: candidate.max_abs)
    return [points[key] for key in sorted(points)]


def attack(method: str, round: Round, differing: Sequence[Result]) -> Attack:
    """Sum up when an adversarial attack's gradients and inputs first differ, and how far apart the inputs end."""

    def first_step(role: str) -> int | None:
        return min((result.step for result in differing if result.role == role), default=None)

    last_step = round.main.steps - 1
    inputs = [note for note in round.notes(Measured) if note.site.op == Role.ADVERSARIAL]
    last_sizes = [note.size for note in inputs if note.step == last_step]
    return Attack(
        method=method,
        gradient_step=first_step(Role.GRADIENT),
        input_step=first_step(Role.ADVERSARIAL),
        final=max(last_sizes, key=lambda size: (_max_abs(size), size.differing), default=None),
    )


def _max_abs(size: Size) -> float:
    return size.max_abs or 0.0
