"""Places a fault in the model: its module, phase and step, and the layers and compiled graphs in which it was seen."""

import ast
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from detaudit.causes.origin import Origin
from detaudit.causes.source import Source
from detaudit.findings.blame import blamed_code, shown_line
from detaudit.report.model import Graph
from detaudit.terms import Frame, Phase
from detaudit.trace.notes import Pinned, Probed
from detaudit.trace.sites import Boundary, Site, user_frame
from detaudit.trace.statements import Statements

# A row of the layer table is known by its model, module and phase.
Row = tuple[str | None, str, Phase]
# A fault shows as an origin, or as a value that its hold had to replace.
Occurrence = Origin | Pinned


class Owner(NamedTuple):
    """The module that a line is part of. Both fields are None outside any module."""

    module: str | None = None
    module_type: str | None = None


@dataclass(frozen=True, kw_only=True)
class Placement:
    """Where and when a finding says that its fault happens."""

    # The finding shows this code's stack.
    code: Site | Boundary
    owner: Owner
    model: str | None
    phase: Phase
    step: int
    # The fault was seen in each of these layers, from the given step on.
    rows: dict[Row, int]


def placement_of(origin: Origin, source: Source | None, occurrences: Sequence[Occurrence]) -> Placement:
    """Place a fault at its source if it has one, and not at the layer that first meets its effect."""
    if source is None:
        placement = _at_origin(origin, occurrences)
    elif source.probes:
        placement = _at_probes(source.probes)
    else:
        placement = _at_source_line(origin, source.frame)
    if placement.owner.module is None:
        return replace(placement, model=None)
    return placement


def graphs_of(occurrences: Sequence[Occurrence]) -> tuple[Graph, ...]:
    """Return the compiled graphs in which the fault was seen."""
    graphs = []
    for occurrence in occurrences:
        site = occurrence.site
        if site.graph:
            kernel = site.names[0] if site.names else None
            line = shown_line(user_frame(site.graph.stack))
            graphs.append(Graph(module=site.graph.module, inner_module=site.module, kernel=kernel, **line))
    return tuple(dict.fromkeys(graphs))


def _at_origin(origin: Origin, occurrences: Sequence[Occurrence]) -> Placement:
    rows: dict[Row, int] = {}
    for occurrence in occurrences:
        site = occurrence.site
        module = blamed_code(replace(origin, site=site)).module
        if module is not None:
            rows.setdefault((site.model, module, site.phase), occurrence.step)
    code = blamed_code(origin)
    owner = Owner(code.module, code.module_type)
    return Placement(
        code=code, owner=owner, model=origin.site.model, phase=origin.site.phase, step=origin.step, rows=rows
    )


def _at_probes(probes: Sequence[Probed]) -> Placement:
    rows: dict[Row, int] = {}
    for probe in probes:
        if probe.site.module is not None:
            rows[probe.site.model, probe.site.module, probe.site.phase] = probe.step
    site = probes[0].site
    owner = Owner(site.module, site.module_type)
    return Placement(code=site, owner=owner, model=site.model, phase=site.phase, step=probes[0].step, rows=rows)


def _at_source_line(origin: Origin, line: Frame) -> Placement:
    """Place a source that no probe has reported on, so that only the origin's stack says where it ran."""
    site = origin.site
    phase = site.phase
    owner = Owner()
    depth = _depth_in_stack(line, site.stack)
    if depth is not None:
        owner = _owner_at(depth, site)
    elif origin.step == 0 and phase is not Phase.DATA:
        # The line ran outside all the calls that lead to the origin, and before the first step's op.
        phase = Phase.SETUP
    rows: dict[Row, int] = {}
    if owner.module is not None:
        rows[site.model, owner.module, phase] = origin.step
    return Placement(code=blamed_code(origin), owner=owner, model=site.model, phase=phase, step=origin.step, rows=rows)


def _depth_in_stack(line: Frame, stack: tuple[Frame, ...]) -> int | None:
    """Return the position of the innermost frame that is on this line, or in a function or class that contains it."""
    nearby_lines = {line.line}
    for node in ast.walk(Statements(line.file).tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            definition = range(node.lineno, (node.end_lineno or 0) + 1)
            if line.line in definition:
                nearby_lines.update(definition)
    for depth in reversed(range(len(stack))):
        if stack[depth].file == line.file and stack[depth].line in nearby_lines:
            return depth
    return None


def _owner_at(depth: int, site: Site) -> Owner:
    """Return the innermost module whose call is in progress at this depth of the site's stack."""
    # The site lists no module calls, which is also so in a recording that does not store them.
    if not site.calls:
        return Owner(site.module, site.module_type)
    for start, module, module_type in reversed(site.calls):
        if start <= depth:
            return Owner(module, module_type)
    return Owner()
