import io
from dataclasses import replace

import pytest
import sample_reports as samples
from rich.console import Console

from detaudit.causes.table import Cause
from detaudit.report import differences, phrases, wording
from detaudit.report.model import Failure, FixTrial, Proof, Related, Status
from detaudit.report.terminal import print_reports
from detaudit.terms import Frame

DEEP = samples.DEEP
(KERNEL,) = DEEP.findings
RANDOM = replace(
    KERNEL,
    cause=Cause.RANDOM_STATE,
    headline="`numpy.random.Generator.random` draws from a generator that was given no seed",
    related=tuple(
        Related(label=f"given no seed here ({n})", frame=Frame(file="data.py", line=n, source=f"g{n} = default_rng()"))
        for n in (10, 20, 30, 40)
    ),
)
EXTENSION = replace(
    KERNEL,
    cause=Cause.EXTENSION,
    headline="code outside torch's dispatcher in `LayerNorm.forward` gave different values for identical inputs",
    related=(Related(label="memory is handed to outside code here, by `data_ptr`", frame=samples.RACE.stack[0]),),
)
UNPROVED = replace(
    DEEP,
    findings=(replace(KERNEL, confirmed=False),),
    explained=False,
    proof=Proof(held=1, runs=5, identical=3, rounds=8, max_rounds=8),
    failure=Failure(message="run 3 timed out", details="\n".join(f"log line {n}." for n in range(30))),
    coverage=replace(DEEP.coverage, not_compared=tuple(f"output {n} (Handle)" for n in range(9))),
)
FIXED = replace(
    DEEP,
    findings=(replace(KERNEL, fix=samples.SEEDING),),
    remarks=DEEP.remarks[1:],
    fix_trial=FixTrial(verified=True, runs=5, remedies=(samples.SEEDING,), rejected=("one thread: still differs",)),
)
HARD = {
    "kernel": DEEP,
    "random": replace(DEEP, findings=(RANDOM,)),
    "extension": replace(DEEP, findings=(EXTENSION,)),
    "unproved": UNPROVED,
    "fixed": FIXED,
    "no remarks": replace(DEEP, findings=(RANDOM,), remarks=()),
    "baseline": replace(DEEP, findings=(KERNEL, *(replace(samples.ALLOWED, line=n) for n in range(100, 112)))),
}
hard_cases = pytest.mark.parametrize("report", HARD.values(), ids=HARD)


def printed(*reports, verbose=False):
    console = Console(file=io.StringIO(), width=80)
    print_reports(reports, console, verbose=verbose)
    return console.file.getvalue()


def missing(texts, output):
    flat = " ".join(output.split())
    return [text for text in texts if " ".join(text.split()) not in flat]


@hard_cases
def test_one_origin_fits_a_screen_of_40_rows(report):
    rows = [line[start:] for line in printed(report).splitlines() for start in range(0, len(line) or 1, 80)]
    assert len(rows) <= 40


@hard_cases
def test_the_answer_and_all_that_limits_it_stay_visible(report):
    output, finding = printed(report), report.findings[0]
    assert output.splitlines()[0] == wording.verdict_line(report)
    answer = [f"error[{finding.cause}]", "models/net.py:48", finding.source, finding.why, finding.fix.summary]
    limits = [*report.remarks, wording.proof(report), f"not compared: {report.coverage.not_compared[0]}"]
    layers = ["base_model.model.bert.encoder.layer.{0..23}.attention.output.LayerNorm", "inherited 72 of 96 modules"]
    assert not missing([*answer, *limits, *layers, *(edit.code for edit in finding.fix.edits), "-v shows"], output)


def test_doubts_survive_the_tightest_fold():
    doubts = ["suspected", "stopped early: run 3 timed out", "may be other origins", "not compared: 8 more"]
    assert not missing([*doubts, "the traceback", "1 note"], printed(UNPROVED))


def test_caveats_are_never_cut_to_fit():
    remarks = tuple(f"file {n} was not put back" for n in range(50))
    assert not missing(remarks, printed(replace(DEEP, remarks=remarks)))


@pytest.mark.parametrize("report", [*HARD.values(), samples.DIVERGED, samples.TOLERATED, samples.AT_RISK])
def test_verbose_loses_nothing(report):
    texts = [*report.remarks, *report.coverage.not_compared]
    texts += [report.name] if report.verdict.exit_status else []
    texts += [f"{name}={value}" for name, value in report.environment.items()]
    texts += [f"{layer.module} ({layer.module_type})" for layer in report.layers]
    texts += [differences.result_label(result) for result in report.results if not result.tolerated]
    texts += [sentence for label, sentence in differences.overview(report) if label != "results"]
    texts += [report.failure.details.replace("\n", " | ")] if report.failure else []
    texts += report.fix_trial.rejected if report.fix_trial else []
    for finding in report.findings:
        texts += [finding.headline, finding.why, finding.op or "", *finding.arguments, *finding.notes]
        texts += [", ".join(finding.modules), *map(phrases.frame_label, finding.stack)]
        texts += [text for related in finding.related for text in (related.label, related.frame.source)]
        texts += [phrases.size_sentence(finding.size)] if finding.size else []
    full = printed(report, verbose=True)
    assert not missing(texts, full)
    assert "-v " not in full
    assert missing(texts, printed(report)) and "-v shows" in printed(report)


def test_a_report_with_room_keeps_its_figures():
    small = replace(samples.DIVERGED, findings=(samples.RACE,), attack=None, fix_trial=None, growth=(), remarks=())
    output = printed(replace(small, changes=(), results=()))
    assert not missing(["aten.index_put(", "agreement", "train.py:31 in main, 1 library frame"], output)


def test_origins_that_are_not_named_are_counted_and_the_failing_one_is_named():
    others = [replace(DEEP.layers[0], module=f"head_{n}", status=Status.ORIGIN) for n in range(5)]
    output = printed(replace(DEEP, layers=(*others, *DEEP.layers)))
    assert not missing(["layer.{0..23}.attention", "in 5 more modules"], output)


def test_a_tight_audit_does_not_squeeze_the_next():
    output = printed(DEEP, samples.AT_RISK, DEEP)
    assert "\n\n== decoder.py ==\n" in output and "  browse  " in output


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["a.2.b", "a.0.b", "a.1.b", "c"], ["a.{0..2}.b", "c"]),
        (["a.0", "a.10", "a.2"], ["a.{0,2,10}"]),
        (["a.0.0", "a.0.1", "a.1.0", "a.1.1"], ["a.{0,1}.{0,1}"]),
        (["a.0.0", "a.1.1"], ["a.*.*"]),
        (["fc1", "fc2", "a.01", "a.1", "a.²"], ["fc1", "fc2", "a.01", "a.1", "a.²"]),
    ],
)
def test_repeated_blocks_fold_into_one_name(names, expected):
    assert list(phrases.families(names)) == expected
