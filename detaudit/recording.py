"""Saves one run of a program."""

import secrets
import sys
from dataclasses import replace
from pathlib import Path

from detaudit.errors import RunError
from detaudit.scratch import scratch_folder
from detaudit.spec.model import Spec
from detaudit.trace.plan import RecordRun, Run
from detaudit.trace.reader import open_run
from detaudit.trace.recording import Manifest
from detaudit.workloads.script import ScriptWorkload


def record(spec: Spec, folder: Path, *, node: str | None, portable: bool, overwrite: bool) -> None:
    """Record the spec's program into `folder`. If it fails, what was recorded up to there stays."""
    manifest = Manifest(folder, spec.script or (), node, portable)
    with scratch_folder() as scratch:
        workload = ScriptWorkload(spec, scratch, node, _notice)
        manifest.begin(overwrite)
        plan = replace(workload.plan, kind=RecordRun(portable=portable, salt=1 + secrets.randbelow(2**31)))
        try:
            workload.run(Run(plan=plan, folder=str(folder.absolute()), store=str(scratch)))
        finally:
            for remark in workload.footprint.remarks():
                _notice(remark)
    if not any(trace.has_events() for trace in open_run(folder).values()):
        raise RunError(
            "nothing was recorded: the program ran no torch code, or its Python was started with -I, -E or -S"
        )
    manifest.finish()


def _notice(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
