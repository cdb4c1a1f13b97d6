"""Lets an entry that accepts compiled code as a whole accept the origins that are told more exactly inside it."""

from dataclasses import replace

from detaudit.causes.table import Cause
from detaudit.report.model import Finding
from detaudit.terms import GRAPH

WHOLE_CAUSES = (Cause.EXTENSION, Cause.AUTOTUNING)  # that such an entry may have


def graphs_around(finding: Finding, module: str | None, cause: Cause) -> list[Finding]:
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
