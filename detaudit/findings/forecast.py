"""Turns the recorder's predictions into findings and remarks. Nothing here was observed."""

from collections.abc import Iterable
from dataclasses import replace

from detaudit.causes.wording import short
from detaudit.compare.comparison import Note
from detaudit.files import shown_path
from detaudit.findings.drafts import shown_frame
from detaudit.ops.table import by_id
from detaudit.report.model import Evidence, Finding
from detaudit.terms import Cause, Fix, Phase


def predictions(notes: Iterable[Note]) -> tuple[list[Finding], list[str]]:
    findings: dict[object, Finding] = {}
    remarks: dict[str, str] = {}
    for fields, site, trace in notes:
        assert site is not None
        op, row, frame = fields["op"], by_id(fields["row"]), site.frame
        if not fields["certain"]:
            remarks.setdefault(row.id, f"on CUDA, `{short(op)}` may or may not repeat: {fields['reason']}")
            continue
        phase = Phase.BACKWARD if "backward" in op else site.phase
        modules = () if site.module is None else (site.module,)
        key = op, phase is Phase.BACKWARD, frame and (frame.file, frame.line)
        if earlier := findings.get(key):
            findings[key] = replace(earlier, modules=tuple(dict.fromkeys(earlier.modules + modules)))
            continue
        outcome = "raise an error" if fields["raises"] else "vary"
        findings[key] = Finding(
            evidence=Evidence.PREDICTED,
            cause=Cause.KERNEL,
            headline=f"`{short(op)}` is expected to {outcome} on CUDA",
            why=row.why,
            module=site.module,
            module_type=site.module_type,
            modules=modules,
            phase=phase,
            step=fields["step"],
            rank=trace.rank,
            op=op,
            arguments=tuple(fields["arguments"]),
            file=shown_path(frame.file) if frame else None,
            line=frame.line if frame else None,
            source=frame.source if frame else None,
            stack=tuple(map(shown_frame, site.stack)),
            notes=(fields["reason"], row.flag_note),
            fix=Fix(summary=row.advice, device="cuda"),
        )
    return list(findings.values()), list(remarks.values())
