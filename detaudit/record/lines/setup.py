"""Starts what a plan asks of the user's lines: tracing them, holding them, or editing them."""

import ast
import builtins
from contextlib import ExitStack
from functools import partial

from detaudit.record.lines.digests import Digests
from detaudit.record.lines.holder import Holder
from detaudit.record.lines.probes import HOLDER_NAME, Probe, probes_of
from detaudit.record.lines.rewriting import Rewriter
from detaudit.record.lines.tracer import Tracer
from detaudit.record.log.event_log import EventLog
from detaudit.record.patching import patch
from detaudit.trace.plan import LineRun, Plan, TrialRun
from detaudit.trace.statements import StatementKey


class UserLines:
    """The part of the recorder that works on the user's Python statements, in one process."""

    def __init__(self, log: EventLog) -> None:
        self._log = log
        self.digests = Digests(log.frames)
        self._holder: Holder | None = None
        self._tracer: Tracer | None = None

    def install(self, undo: ExitStack) -> None:
        log = self._log
        plan = log.plan
        held = _held_statements(plan)
        rewriter = Rewriter()
        probes = _add_probes(rewriter, held)
        if isinstance(plan.kind, TrialRun):
            for old, code in plan.kind.edits:
                rewriter.change(old, partial(_edited, code))
        if held or isinstance(plan.kind, LineRun):
            self.digests.install(undo)
        if held:
            self._holder = Holder(log, self.digests, probes)
            patch(undo, builtins, HOLDER_NAME, self._holder)
        rewriter.install(undo, log.frames, at_start=plan.owns_process)
        if isinstance(plan.kind, LineRun):
            self._tracer = Tracer(log, self.digests, plan.kind.files)
            self._tracer.install(undo)

    def forked(self) -> None:
        if self._tracer:
            self._tracer.forked()

    def finish(self) -> None:
        if self._tracer:
            self._tracer.finish()
        if self._holder:
            self._holder.finish()


def _held_statements(plan: Plan) -> dict[StatementKey, bool]:
    """Return the statements that the plan holds, and for each whether any of its holds takes it for a root."""
    held: dict[StatementKey, bool] = {}
    for hold in plan.holds:
        if isinstance(hold.place, StatementKey):
            held[hold.place] = bool(hold.number) or held.get(hold.place, False)
    return held


def _add_probes(rewriter: Rewriter, held: dict[StatementKey, bool]) -> list[Probe]:
    """Have the held statements wrapped, and return their probes. A probe's number is its position in the list."""
    probes: list[Probe] = []
    # The statements are sorted, so that a probe has the same number in every run.
    for key in sorted(held):
        statements = rewriter.statements(key.file)
        if statement := statements.get(key):
            probes += probes_of(statements, statement, is_root=held[key])
    for number, probe in enumerate(probes):
        rewriter.change(probe.expression, partial(probe.wrap, number))
    return probes


def _edited(code: str, old: ast.expr) -> ast.expr:
    """Return the node of `code`, with the position of the expression that it replaces."""
    new = ast.parse(code, mode="eval").body
    for node in ast.walk(new):
        ast.copy_location(node, old)
    return new
