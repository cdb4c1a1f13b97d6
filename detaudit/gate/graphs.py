"""Lets an entry that accepts a compiled graph as a whole accept the origins that are found inside it."""

from dataclasses import replace

from detaudit.causes.table import Cause
from detaudit.report.model import Finding
from detaudit.terms import GRAPH


def graphs_around(finding: Finding, module: str | None) -> list[Finding]:
    """The findings that name, as a whole, each graph in which `module` has this origin."""
    whole = replace(finding, cause=Cause.EXTENSION, op=GRAPH, modules=(), graphs=())
    return [
        replace(whole, module=graph.module, file=graph.file, line=graph.line, source=graph.source)
        for graph in finding.graphs
        if graph.inner_module == module
    ]
