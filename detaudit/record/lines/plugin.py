"""The plugin for the user's Python statements: it traces, holds or edits them, as the plan asks."""

import ast
import builtins
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING

from detaudit.record.lines.holder import Holder
from detaudit.record.lines.probes import HOLDER_NAME, Probe, probes_of
from detaudit.record.lines.rewriting import Rewriter
from detaudit.record.lines.tracer import Tracer
from detaudit.record.patching import patch
from detaudit.record.plugins import ProcessPlugin
from detaudit.trace.notes import End
from detaudit.trace.plan import HoldKind, LineRun, Plan, TrialRun
from detaudit.trace.statements import StatementKey

if TYPE_CHECKING:
    from detaudit.record.process.process import Process


class LinesPlugin(ProcessPlugin):
    def __init__(self, process: "Process") -> None:
        self._log = process.log
        self._digests = process.digests
        self._holder: Holder | None = None
        self._tracer: Tracer | None = None

    def install(self, undo: ExitStack) -> None:
        log = self._log
        plan = log.plan
        held = _held_statements(plan)
        prepared = plan.kind.prepared - held.keys() if isinstance(plan.kind, LineRun) else frozenset()
        held |= dict.fromkeys(prepared, True)
        rewriter = Rewriter()
        probes = _add_probes(rewriter, held)
        if isinstance(plan.kind, TrialRun):
            for old, code in plan.kind.edits:
                rewriter.change(old, partial(_edited, code))
        if held or isinstance(plan.kind, LineRun):
            self._digests.install(undo)
        if held:
            self._holder = Holder(log, self._digests, probes, prepared)
            patch(undo, builtins, HOLDER_NAME, self._holder)
        rewriter.install(undo, log.frames, at_start=plan.owns_process)
        if isinstance(plan.kind, LineRun):
            self._tracer = Tracer(log, self._digests, plan.kind.files)
            self._tracer.install(undo)

    def forked(self) -> None:
        if self._tracer:
            self._tracer.forked()

    def finish(self, end: End) -> End:
        if self._tracer:
            self._tracer.finish()
        if self._holder:
            self._holder.finish()
        return end


def _held_statements(plan: Plan) -> dict[StatementKey, bool]:
    """Return the statements that the plan holds, and for each whether it was seen to vary by itself."""
    held: dict[StatementKey, bool] = {}
    for hold in plan.holds_of(HoldKind.LINE):
        if isinstance(hold.place, StatementKey):
            held[hold.place] = bool(hold.number) or held.get(hold.place, False)
    return held


def _add_probes(rewriter: Rewriter, held: dict[StatementKey, bool]) -> list[Probe]:
    """Have the held statements wrapped, and return their probes. A probe's number is its position in the list."""
    probes: list[Probe] = []
    for key in sorted(held):
        statements = rewriter.statements(key.file)
        if statement := statements.get(key):
            probes += probes_of(statements, statement, varies_by_itself=held[key])
    for number, probe in enumerate(probes):
        rewriter.change(probe.expression, partial(probe.wrap, number))
    return probes


def _edited(code: str, old: ast.expr) -> ast.expr:
    """Return the node of `code`, with the position of the expression that it replaces."""
    new = ast.parse(code, mode="eval").body
    for node in ast.walk(new):
        ast.copy_location(node, old)
    return new
