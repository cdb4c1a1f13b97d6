"""Lets an entry that names a place more coarsely accept the origins that are told more exactly behind it."""

from dataclasses import replace

from detaudit.causes.table import Cause
from detaudit.report.model import Finding
from detaudit.terms import GRAPH

_WHOLE_CAUSES = (Cause.EXTENSION, Cause.AUTOTUNING)  # that an entry for compiled code as a whole may have


def coarser(finding: Finding, module: str | None) -> list[list[Finding]]:
    """The other ways to name the origin in `module`. It is accepted if all findings of one way are."""
    ways = [_graphs_around(finding, module, cause) for cause in _WHOLE_CAUSES]
    if finding.traced and module == finding.module:
        ways.append([replace(finding, **vars(entry), modules=(), traced=None) for entry in finding.traced.entries])
    return list(filter(None, ways))


def _graphs_around(finding: Finding, module: str | None, cause: Cause) -> list[Finding]:
    """The findings that name as a whole, with `cause`, each graph or extension in which `module` has this origin."""
    tuned = finding.cause is Cause.AUTOTUNING
    if cause is Cause.AUTOTUNING and not tuned:
        return []
    whole = replace(finding, cause=cause, module=module, modules=(), graphs=())
    if tuned and not finding.graphs and not (finding.op or "").startswith("aten."):
        return [whole]
    return [
        replace(whole, op=GRAPH, module=graph.module, file=graph.file, line=graph.line, source=graph.source)
        for graph in finding.graphs
        if graph.inner_module == module
    ]
