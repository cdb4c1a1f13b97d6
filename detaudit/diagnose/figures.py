"""Builds the layer table, and attaches figures to what differed."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from detaudit.diagnose.compare import Note
from detaudit.diagnose.findings import size_from
from detaudit.diagnose.layers import Key
from detaudit.diagnose.rounds import Round
from detaudit.report.model import Attack, Finding, Growth, Layer, Result, Size, Status, Stretch
from detaudit.trace.events import Kind


def layer_table(round: Round) -> tuple[list[Layer], int | None]:
    """The rows at the first step where any run differs from the first, and that step."""
    differing = [comparison for comparison in round.comparisons if comparison.differs]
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
        return [replace(row, history=()) for row in round.comparisons[0].layers.values()], None
    step = min(starts)
    rows: dict[Key, Layer] = {}
    for comparison in sorted(differing, key=lambda comparison: starts[differing.index(comparison)]):
        for key, layer in comparison.layers.items():
            row = rows.setdefault(key, layer)
            if layer.history and layer.history[0].first == step:
                status = Status.ORIGIN if row.status is Status.ORIGIN else layer.history[0].status
                history = row.history if row.history and row.history[0].first == step else layer.history
                rows[key] = replace(row, status=status, runs_differing=row.runs_differing + 1, history=history)
    return list(rows.values()), step


def reconcile(layers: Sequence[Layer], findings: Sequence[Finding], step: int | None) -> list[Layer]:
    """Once every origin is known, correct the rows that a global or a write in place has fooled."""
    blamed = {module for finding in findings for module in finding.modules}
    rows = [
        layer
        if layer.module in blamed
        else replace(
            layer,
            status=Status.INHERITED if layer.status is Status.ORIGIN else layer.status,
            history=tuple(replace(stretch, status=Status.INHERITED) for stretch in layer.history),
        )
        for layer in layers
    ]
    if step is None or any(row.status is Status.ORIGIN for row in rows):
        return rows
    first = next(((finding.module, finding.phase) for finding in findings[:1] if finding.step == step), None)
    start = Stretch(first=step, last=step, status=Status.ORIGIN)
    return [
        replace(row, status=Status.ORIGIN, history=(start, *_after(row.history, step)))
        if (row.module, row.phase) == first
        else row
        for row in rows
    ]


def _after(history: Sequence[Stretch], step: int) -> list[Stretch]:
    return [replace(stretch, first=max(stretch.first, step + 1)) for stretch in history if stretch.last > step]


def with_sizes(layers: Sequence[Layer], notes: Iterable[Note]) -> list[Layer]:
    """Give each differing row the figures of its first differing call."""
    sizes: dict[tuple[str | None, str], tuple[object, Size]] = {}
    for fields, site, _ in notes:
        if site is not None and site.kind is not Kind.RESULT:
            size, key = size_from(fields["size"]), (site.module, site.phase)
            if key not in sizes or (sizes[key][0] is site and size.differing > sizes[key][1].differing):
                sizes[key] = site, size
    return [
        replace(layer, size=found[1], tensor=found[1].tensor)
        if layer.status is not Status.IDENTICAL and (found := sizes.get((layer.module, layer.phase)))
        else layer
        for layer in layers
    ]


def results(round: Round, notes: Iterable[Note], beyond: set[tuple[str, str]] | None) -> list[Result]:
    """`beyond` names those that exceed the tolerance, if there is one."""
    steps: dict[tuple[str, str], int] = {}
    for comparison in round.comparisons:
        for key, step in comparison.differences.first_steps.items():
            steps[key] = min(step, steps.get(key, step))
    sizes: dict[tuple[str, str], Size] = {}
    for fields, site, _ in notes:
        if site is not None and site.kind is Kind.RESULT:
            key, size = (site.op, site.names[fields["slot"]] or ""), size_from(fields["size"])
            if fields["step"] == steps.get(key) and (key not in sizes or _largest(size) > _largest(sizes[key])):
                sizes[key] = size
    return [
        Result(
            role=key[0], name=key[1], step=step, size=sizes.get(key), tolerated=beyond is not None and key not in beyond
        )
        for key, step in sorted(steps.items(), key=lambda item: item[1])
    ]


def growth(notes: Iterable[Note]) -> list[Growth]:
    points: dict[tuple[int, str], Growth] = {}
    for fields, site, _ in notes:
        size = size_from(fields["size"])
        if site is not None and site.kind is Kind.RESULT and size.max_abs is not None:
            point = Growth(
                step=fields["step"], role=site.op, max_abs=size.max_abs, fraction=size.differing / size.elements
            )
            key = point.step, point.role
            points[key] = max(point, points.get(key, point), key=lambda each: each.max_abs)
    return [points[key] for key in sorted(points)]


def attack(method: str, round: Round, differing: Sequence[Result]) -> Attack:
    def first_step(role: str) -> int | None:
        return min((result.step for result in differing if result.role == role), default=None)

    last = round.comparisons[0].steps - 1
    ends = [
        size_from(fields["size"])
        for fields, site, _ in round.notes("size")
        if site and site.op == "adversarial" and fields["step"] == last
    ]
    final = max(ends, key=lambda size: (_largest(size), size.differing), default=None)
    return Attack(
        method=method, gradient_step=first_step("gradient"), input_step=first_step("adversarial"), final=final
    )


def _largest(size: Size) -> float:
    return size.max_abs or 0.0
