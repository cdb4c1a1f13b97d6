"""Turns the recorder's predictions into findings and remarks. Nothing here was observed."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from detaudit.causes.pattern import short
from detaudit.causes.table import Cause
from detaudit.files import shown_frame, shown_path
from detaudit.ops.gpus import ASSUMED, named_by
from detaudit.ops.table import DESCRIBED, by_id, describes
from detaudit.report.model import Evidence, Finding
from detaudit.terms import Fix, Phase
from detaudit.trace.notes import Predicted


def predictions(notes: Iterable[Predicted]) -> tuple[list[Finding], list[str]]:
    """Return findings for the certain predictions, and remarks for the uncertain ones."""
    findings: dict[object, Finding] = {}
    remarks: dict[str, str] = {}
    for note in notes:
        site = note.site
        op, row, frame = note.op, by_id(note.row), site.frame
        if not note.certain:
            remarks.setdefault(row.id, f"on CUDA, `{short(op)}` may or may not repeat: {note.reason}")
            continue
        phase = Phase.BACKWARD if "backward" in op else site.phase
        modules = () if site.module is None else (site.module,)
        key = row.id if row.tuned else (op, phase is Phase.BACKWARD, frame and (frame.file, frame.line))
        if earlier := findings.get(key):
            findings[key] = replace(earlier, modules=tuple(dict.fromkeys(earlier.modules + modules)))
            continue
        outcome = "raise an error" if note.raises else "be tuned anew in each process" if row.tuned else "vary"
        findings[key] = Finding(
            evidence=Evidence.PREDICTED,
            cause=Cause.AUTOTUNING if row.tuned else Cause.KERNEL,
            headline=f"`{short(op)}` is expected to {outcome} on CUDA",
            why=row.why,
            module=site.module,
            module_type=site.module_type,
            modules=modules,
            phase=phase,
            step=note.step,
            rank=note.rank,
            op=op,
            arguments=note.arguments,
            file=shown_path(frame.file) if frame else None,
            line=frame.line if frame else None,
            source=frame.source if frame else None,
            stack=tuple(map(shown_frame, site.stack)),
            notes=(note.reason, row.flag_note),
            fix=Fix(summary=row.advice, device="cuda"),
        )
    return list(findings.values()), list(remarks.values())


def assumptions(forecast: str, environment: Mapping[str, str]) -> Iterator[str]:
    """Yield the remarks that say which GPU and which torch a forecast is for."""
    yield _which_gpu(forecast, environment)
    if "torch" in environment and not describes(version := environment["torch"]):
        yield f"the forecast describes {DESCRIBED}; in this torch, {version}, other ops may vary"


def _which_gpu(forecast: str, environment: Mapping[str, str]) -> str:
    if gpu := named_by(forecast):
        return f"the forecast is for an NVIDIA {gpu.name}"
    found = f"is for the {environment['gpu']} in use" if "gpu" in environment else f"assumes an NVIDIA {ASSUMED.name}"
    return f"the forecast {found}; name another GPU as in `--forecast cuda:a100`"
