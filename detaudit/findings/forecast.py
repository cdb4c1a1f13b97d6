"""Turns the recorder's predictions into findings and remarks. Nothing here was observed."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from detaudit.causes.pattern import op_name
from detaudit.causes.table import Cause
from detaudit.files import shown_frame
from detaudit.findings.blame import shown_line
from detaudit.ops.gpus import DEFAULT_GPU, gpu_of_forecast
from detaudit.ops.table import DESCRIBED_TORCH, by_id, describes
from detaudit.report.model import Evidence, Finding
from detaudit.terms import Fix, Phase
from detaudit.trace.notes import Predicted


def predictions(notes: Iterable[Predicted]) -> tuple[list[Finding], list[str]]:
    """Return findings for the certain predictions, and remarks for the uncertain ones."""
    findings: dict[object, Finding] = {}
    remarks: dict[str, str] = {}
    for note in notes:
        if not note.certain:
            remarks.setdefault(note.row, f"on CUDA, `{op_name(note.op)}` may or may not repeat: {note.reason}")
            continue
        finding = _finding(note)
        key = _merging_key(note, finding)
        if earlier := findings.get(key):
            finding = replace(earlier, modules=tuple(dict.fromkeys(earlier.modules + finding.modules)))
        findings[key] = finding
    return list(findings.values()), list(remarks.values())


def _merging_key(note: Predicted, finding: Finding) -> object:
    """Return a key that is equal for predictions to be merged. One setting decides tuning, wherever the op is."""
    if finding.cause is Cause.AUTOTUNING:
        return note.row
    return note.op, finding.phase is Phase.BACKWARD, finding.file, finding.line


def _finding(note: Predicted) -> Finding:
    site = note.site
    row = by_id(note.row)
    if note.raises:
        outcome = "raise an error"
    elif row.caused_by_autotuning:
        outcome = "be tuned anew in each process"
    else:
        outcome = "vary"
    cause = Cause.AUTOTUNING if row.caused_by_autotuning else Cause.KERNEL
    phase = Phase.BACKWARD if "backward" in note.op else site.phase
    modules = () if site.module is None else (site.module,)
    return Finding(
        evidence=Evidence.PREDICTED,
        cause=cause,
        headline=f"`{op_name(note.op)}` is expected to {outcome} on CUDA",
        why=row.why,
        module=site.module,
        module_type=site.module_type,
        modules=modules,
        phase=phase,
        step=note.step,
        rank=note.rank,
        op=note.op,
        arguments=note.arguments,
        **shown_line(site.frame),
        stack=tuple(map(shown_frame, site.stack)),
        notes=(note.reason, row.flag_note),
        fix=Fix(summary=row.advice, device="cuda"),
    )


def assumptions(forecast: str, environment: Mapping[str, str]) -> Iterator[str]:
    """Yield the remarks that say which GPU and which torch a forecast is for."""
    yield _which_gpu(forecast, environment)
    version = environment.get("torch")
    if version is not None and not describes(version):
        yield f"the forecast describes {DESCRIBED_TORCH}; in this torch, {version}, other ops may vary"


def _which_gpu(forecast: str, environment: Mapping[str, str]) -> str:
    if gpu := gpu_of_forecast(forecast):
        return f"the forecast is for an NVIDIA {gpu.name}"
    how_to_choose = "name another GPU as in `--forecast cuda:a100`"
    if "gpu" in environment:
        return f"the forecast is for the {environment['gpu']} in use; {how_to_choose}"
    return f"the forecast assumes an NVIDIA {DEFAULT_GPU.name}; {how_to_choose}"
