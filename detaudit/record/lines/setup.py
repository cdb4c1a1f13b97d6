"""Starts what a plan asks of the user's lines: tracing them, holding them, or editing them."""

import ast
import builtins
from collections import defaultdict
from contextlib import ExitStack
from functools import partial

from detaudit.record.lines import rewriting
from detaudit.record.lines.digests import Digests
from detaudit.record.lines.holder import Holder
from detaudit.record.lines.probes import NAME, Probe, probes_of
from detaudit.record.lines.tracer import Tracer
from detaudit.record.log.event_log import EventLog
from detaudit.record.patching import patch
from detaudit.trace.plan import LineRun, TrialRun
from detaudit.trace.statements import StatementKey, Statements


class UserLines:
    def __init__(self, log: EventLog) -> None:
        self._log = log
        self.digests = Digests(log.frames)
        self._holder: Holder | None = None
        self._tracer: Tracer | None = None

    def install(self, undo: ExitStack) -> None:
        log, plan = self._log, self._log.plan
        held = sorted((hold.place, hold.number) for hold in plan.holds if isinstance(hold.place, StatementKey))
        edits = plan.kind.edits if isinstance(plan.kind, TrialRun) else ()
        files = {file: Statements(file) for file in {key.file for key, _ in held} | {old.file for old, _ in edits}}
        changes: dict[str, dict[tuple[int, int, int, int], rewriting.Change]] = defaultdict(dict)
        probes: list[Probe] = []
        for key, is_root in dict(held).items():
            if statement := files[key.file].get(key):
                changes[key.file].update(probes_of(files[key.file], statement, bool(is_root), probes))
        for old, code in edits:
            changes[old.file][old.span] = partial(_edited, code)
        if held or isinstance(plan.kind, LineRun):
            self.digests.install(undo)
        if held:
            self._holder = Holder(log, self.digests, probes)
            patch(undo, builtins, NAME, self._holder)
        if files:
            for file, statements in files.items():
                rewriting.changed(statements, changes[file])
            rewriting.install(undo, files, log.frames, at_start=plan.is_script)
        if isinstance(plan.kind, LineRun):
            self._tracer = Tracer(log, self.digests, plan.kind.files)
            self._tracer.install(undo)

    def forked(self) -> None:
        if self._tracer:
            self._tracer.forked()

    def finish(self) -> None:
        for part in (self._tracer, self._holder):
            if part:
                part.finish()


def _edited(code: str, old: ast.expr) -> ast.expr:
    new = ast.parse(code, mode="eval").body
    for node in ast.walk(new):
        ast.copy_location(node, old)
    return new
