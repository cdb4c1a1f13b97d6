import io
import os
from dataclasses import replace
from pathlib import Path

import pytest
import sample_reports as samples
from rich.console import Console

from detaudit.report import phrases
from detaudit.report.layer_table import fold
from detaudit.report.model import Failure, FixTrial, Layer, Proof, Status
from detaudit.report.terminal import as_text, print_reports
from detaudit.terms import Phase

GOLDEN = Path(__file__).parent / "golden"


def printed(*reports, colour=False, **options):
    console = Console(file=io.StringIO(), width=80, force_terminal=colour, color_system="standard" if colour else None)
    print_reports(reports, console, **options)
    return console.file.getvalue()


@pytest.mark.parametrize(
    ("name", "reports"),
    [(report.verdict, [report]) for report in samples.ALL]
    + [("deep", [samples.DEEP]), ("several", [samples.PASSED, samples.AT_RISK, samples.INCONCLUSIVE])],
)
def test_output_at_80_columns(name, reports):
    """Set UPDATE_GOLDEN=1 to rewrite the files."""
    text = printed(*reports, saved=Path("out/my report.json"))
    if os.environ.get("UPDATE_GOLDEN"):
        (GOLDEN / f"{name}.txt").write_text(text)
    assert text == (GOLDEN / f"{name}.txt").read_text()
    assert all(len(line) <= 80 for line in text.splitlines() if not line.startswith(("PASSED", "FAILED")))


def test_a_pass_is_one_line_that_says_what_it_covered():
    (line,) = printed(samples.PASSED).splitlines()
    for covered in ("5 runs", "1 backward step", "cpu", "2 threads", "torch 2.13.0", "never reached: optimizer"):
        assert covered in line
    assert "deterministic" not in line


def test_a_pass_admits_what_it_did_not_compare():
    report = replace(samples.PASSED, coverage=samples.DIVERGED.coverage)
    assert "not compared: output['cache'] (Handle)" in printed(report)


def test_a_prediction_is_not_worded_as_seen():
    text = as_text(samples.AT_RISK)
    assert "predicted for cuda, not seen in these runs" in text
    assert not any(word in text for word in ("error[", "confirmed", "suspected", "runs differ"))


def test_only_the_new_fault_is_an_error():
    text = as_text(replace(samples.DIVERGED, findings=(samples.ALLOWED, samples.NOISE)))
    assert text.startswith("FAILED: 5 runs differ; the origin is at train.py:12, data\n")
    assert text.index("error[random-state]") < text.index("allowed[kernel]")
    assert "error[kernel]" not in text


def test_a_proof_that_was_not_reached_says_so():
    proof = Proof(held=2, runs=5, identical=3, rounds=8, max_rounds=8)
    trial = FixTrial(verified=False, runs=5, rejected=("one thread: the runs still differ",))
    text = " ".join(as_text(replace(samples.DIVERGED, explained=False, proof=proof, fix_trial=trial)).split())
    assert "not reached in 8 rounds" in text
    assert "no remedy that was tried" in text
    assert "runs are identical" not in text


def test_a_crash_after_a_difference_is_shown_too():
    assert "stopped early: run 3 timed out" in as_text(
        replace(samples.DIVERGED, failure=Failure(message="run 3 timed out"))
    )


def test_verbose_lists_every_layer_and_frame():
    short, full = printed(samples.DIVERGED), printed(samples.DIVERGED, verbose=True)
    assert "blocks.2.conv" not in short
    assert "_call_impl" not in short
    assert full.count("blocks.2.conv") == 2
    assert "_call_impl" in full


def test_folding_keeps_every_origin_however_the_rest_alternates():
    statuses = [Status.ORIGIN if i % 500 == 250 else (Status.IDENTICAL, Status.INHERITED)[i % 2] for i in range(2000)]
    layers = [Layer(module=str(i), module_type="L", phase=Phase.FORWARD, status=s) for i, s in enumerate(statuses)]
    rows = fold(layers)
    origins = [row.module for row in rows if isinstance(row, Layer) and row.status is Status.ORIGIN]
    assert origins == ["250", "750", "1250", "1750"]
    assert len(rows) < 25


@pytest.mark.parametrize("verbose", [False, True])
@pytest.mark.parametrize("text", [samples.HOSTILE, "::error::no [bold]x[/] :key: " * 9])
def test_users_text_stays_text(text, verbose):
    output = printed(*samples.with_text(samples.ALL, text), verbose=verbose)
    assert "[bold]x[/] :key:" in output
    assert output.replace("\n", "").isprintable()
    assert "##[" not in output
    assert not any(line.lstrip().startswith("::") for line in output.splitlines())


def test_colour_adds_no_escape_of_the_users():
    output = printed(samples.with_text(samples.DIVERGED), colour=True)
    assert "\x1b[1;31m" in output
    assert "\x1b[2J" not in output


def test_a_console_that_cannot_show_a_name_spells_it_out():
    stream = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    print_reports([replace(samples.DIVERGED, name="modèle.py")], Console(file=stream))
    assert rb"mod\xe8le.py" in stream.buffer.getvalue()


@pytest.mark.parametrize(
    ("share", "text"), [(0, "0%"), (1e-9, "<0.1%"), (0.031, "3.1%"), (0.9999, ">99%"), (1, "100%")]
)
def test_a_share_never_rounds_to_none_or_all(share, text):
    assert phrases.percent(share) == text


def test_the_tolerance_is_shown_beside_the_largest_difference_and_not_the_first():
    text = printed(replace(samples.DIVERGED, tolerance=samples.TOLERATED.tolerance))
    assert "max abs 0.0105 in output at step 19" in " ".join(text.split())
