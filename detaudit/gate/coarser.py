"""Gives the coarser names under which an entry of the allow list or the baseline may accept a finding.

An entry may name a whole compiled graph, while the finding names one op inside it. Or it may name the place where a
Python value enters torch, while the finding names the line where that value begins.
"""

from dataclasses import replace

from detaudit.causes.table import Cause
from detaudit.report.model import Finding
from detaudit.terms import GRAPH

# These are the causes that an entry for compiled code as a whole may have.
_WHOLE_CAUSES = (Cause.EXTENSION, Cause.AUTOTUNING)


def coarser(finding: Finding, module: str | None) -> list[list[Finding]]:
    """Return the other ways to name the finding's origin in `module`.

    Each way is a list of findings. The origin is accepted if every finding of any one way is.
    """
    ways = [_graphs_around(finding, module, cause) for cause in _WHOLE_CAUSES]
    if finding.traced and module == finding.module:
        ways.append([replace(finding, **vars(entry), modules=(), traced=None) for entry in finding.traced.entries])
    return [way for way in ways if way]


def _graphs_around(finding: Finding, module: str | None, cause: Cause) -> list[Finding]:
    """Return a finding with `cause` for each whole graph or extension in which `module` has this origin."""
    is_tuned = finding.cause is Cause.AUTOTUNING
    if cause is Cause.AUTOTUNING and not is_tuned:
        return []
    whole = replace(finding, cause=cause, module=module, modules=(), graphs=())
    is_torchs_op = (finding.op or "").startswith("aten.")
    if is_tuned and not finding.graphs and not is_torchs_op:
        return [whole]
    findings = []
    for graph in finding.graphs:
        if graph.inner_module == module:
            findings.append(
                replace(whole, op=GRAPH, module=graph.module, file=graph.file, line=graph.line, source=graph.source)
            )
    return findings
