"""A slice of the soak, and checks that its generator, truth and judge can be relied on."""

import dataclasses
import os
import subprocess
import sys
import textwrap
from collections import Counter
from itertools import cycle

import pytest
import torch
from preload import with_preload

from soak import __main__ as command
from soak import trial as trials
from soak.__main__ import SERIES
from soak.cuda import program as cuda_program
from soak.cuda import recipe as cuda_recipe
from soak.cuda.faults import DEVICE_KINDS
from soak.faults import CLOCK_READINGS, KINDS, Fault
from soak.forking import forking, forking_plain
from soak.judge import Error, Wrong, judge
from soak.launch import ROOT, environment, prepare
from soak.program import Labels, Program, generate, write
from soak.recipe import RecipeWithoutTorch, choose
from soak.reporters import FOLDERS, REPORTERS, SHELL_STEPS
from soak.reporting import Reporting
from soak.saved import contents
from soak.trial import Outcome, trial
from soak.truth import GeneratorError, confirm, plain_run

FAULTS_IN_SLICE = {2: 0, 10: 0, 3: 1, 48: 2}
PRELOAD = {10, 48}  # 10 is clean, but does all its work in a new interpreter of its own

NOISE = Fault("numpy-private", "data", frozenset({10, 11}), frozenset({"random-state"}), spoiled=frozenset({30}))
CLOCK = Fault("clock-tensor", "metric", frozenset({20}), frozenset({"outside-input"}))
ORDER = Fault("set-values", "final", frozenset({40}), frozenset({"hash-order"}))


@pytest.mark.parametrize("number", FAULTS_IN_SLICE)
@pytest.mark.long
def test_the_audit_of_a_generated_program_is_right(number, monkeypatch):
    program = generate(0, number)
    assert len(program.faults) == FAULTS_IN_SLICE[number]
    if number in PRELOAD:
        monkeypatch.setattr(trials, "forking", lambda program, variables: with_preload(variables))
    outcome = trial(program, preload=number in PRELOAD)
    assert not outcome.errors, f"{outcome}\n{program.listing()}"


def at(line, cause="random-state", file="/some/where/train.py"):
    return {"file": file, "line": line, "cause": cause}


@pytest.mark.parametrize(
    ("faults", "status", "verdict", "findings", "expected"),
    [
        ((), 0, "identical", [], []),
        ((NOISE,), 1, "diverged", [at(11)], []),
        ((NOISE,), 1, "diverged", [at(10), at(30)], []),
        ((NOISE, CLOCK), 1, "diverged", [at(20, "outside-input"), at(10)], []),
        ((NOISE,), 0, "identical", [], [Wrong.FALSE_PASS]),
        ((NOISE,), 0, "tolerated", [at(10)], [Wrong.FALSE_PASS]),
        ((), 1, "diverged", [at(10)], [Wrong.FALSE_ALARM]),
        ((), 1, "diverged", [], [Wrong.FALSE_ALARM]),
        ((NOISE,), 1, "diverged", [at(10), at(12)], [Wrong.INNOCENT_LINE]),
        ((NOISE,), 1, "diverged", [at(10), at(None, file=None)], [Wrong.INNOCENT_LINE]),
        ((NOISE,), 1, "diverged", [at(10, file="other.py")], [Wrong.INNOCENT_LINE, Wrong.MISSED_FAULT]),
        ((NOISE,), 1, "diverged", [at(30)], [Wrong.MISSED_FAULT]),
        ((NOISE, CLOCK), 1, "diverged", [at(10)], [Wrong.MISSED_FAULT]),
        ((NOISE,), 1, "diverged", [at(10, "kernel")], [Wrong.WRONG_CAUSE]),
        ((NOISE,), 3, "inconclusive", [], [Wrong.NO_ANSWER]),
        ((NOISE,), 0, "diverged", [at(10)], [Wrong.NO_ANSWER]),
        ((), 1, None, [], [Wrong.NO_ANSWER]),
        ((), None, "identical", [], [Wrong.NO_ANSWER]),
    ],
)
def test_the_judge(faults, status, verdict, findings, expected):
    report = verdict and {"verdict": verdict, "findings": findings}
    assert [error.kind for error in judge(faults, status, report)] == expected


@pytest.mark.parametrize("generate", SERIES.values(), ids=list(SERIES))
@pytest.mark.long
def test_a_seed_gives_the_same_programs_in_another_interpreter(generate):
    code = f"from {generate.__module__} import generate\nfor n in range(60): print(generate(3, n).listing(), end='')"
    env = {**os.environ, "PYTHONHASHSEED": "random"}
    other = subprocess.run([sys.executable, "-c", code], cwd=ROOT, env=env, capture_output=True, text=True, check=True)
    assert other.stdout == "".join(generate(3, number).listing() for number in range(60))
    assert generate(3, 0).source != generate(4, 0).source


@pytest.mark.parametrize(
    ("generate", "choose"), [(generate, choose), (cuda_program.generate, cuda_recipe.choose)], ids=["cpu", "cuda"]
)
@pytest.mark.long
def test_programs_compile_and_their_faults_can_be_told_apart(generate, choose):
    counts = Counter()
    for number in range(300):
        program = generate(0, number)
        compile(program.source, "train.py", "exec")
        assert "#@" not in program.source
        assert all(fault.lines for fault in program.faults)
        counts[len(program.faults)] += 1
        if len(program.faults) == 2:
            assert not program.faults[0].lines & program.faults[1].lines
            first, second = choose(0, number).faults.values()
            assert first.shares is None or first.shares != second.shares
    assert counts[2] > 30 and min(counts[0], counts[1]) > counts[2]


@pytest.mark.long
def test_the_first_hundred_cuda_programs_have_each_fault_of_the_device():
    planted = {fault.kind for number in range(100) for fault in cuda_program.generate(0, number).faults}
    assert planted >= {kind.name for kind in DEVICE_KINDS}


def test_a_result_that_depends_on_late_work_confirms_a_fault(tmp_path):
    source = "import os; print(os.environ['CUDASIM_LATE'])"
    confirm(Program(0, "", source, (NOISE,), cached=False), tmp_path / "faulty", timeout=60)
    with pytest.raises(GeneratorError, match="differ in stdout"):
        confirm(Program(0, "", source, (), cached=False), tmp_path / "clean", timeout=60)


@pytest.mark.parametrize(("faults", "held_only"), [((), []), ((NOISE,), [False]), ((NOISE, ORDER), [True])])
def test_preloading_leaves_new_interpreters_where_the_hash_seed_matters(tmp_path, monkeypatch, faults, held_only):
    asked = []
    monkeypatch.setattr("soak.forking.with_preload", lambda _, **options: asked.append(options["held_only"]))
    forking(Program(0, "", "import torch", faults, cached=False), environment(tmp_path))
    assert asked == held_only


@pytest.mark.parametrize(
    ("source", "faults", "complaint"),
    [
        ("print(1)", (NOISE,), "plain runs agree"),
        ("import os; print(os.urandom(8))", (), "differ in stdout"),
        ("import os, sys; print(os.urandom(8), file=sys.stderr)", (), "differ in stderr"),
        (
            "import os; os.mkdir(os.urandom(8).hex()); open(max(os.listdir(), key=len) + '/a', 'w')",
            (),
            "differ in .*/a",
        ),
        ("import os; open('a.csv', 'w').write(os.urandom(8).hex())", (), "differ in a.csv"),
        ("import os; print(os.path.exists('a')); open('a', 'w')", (), "differ in stdout"),
        ("import threading; threading.Thread(target=lambda: 1 / 0).start()", (), "ZeroDivisionError"),
    ],
)
def test_plain_runs_that_contradict_the_planting_are_an_error(tmp_path, source, faults, complaint):
    with pytest.raises(GeneratorError, match=complaint):
        confirm(Program(0, "", source, faults, cached=True), tmp_path, timeout=60)


def reporting_program(reporter, folder, shell, *, faulty):
    reporting = Reporting(reporter, folder, shell, "duration", "cost", appends=True)
    (bootstrap,) = [kind for kind in KINDS if kind.name == "bootstrap"]
    faults = {"scores": bootstrap} if faulty else {}
    bare = {"place": "main", "cache": None, "harmless": [], "twins": {}}
    return write(0, RecipeWithoutTorch(**vars(choose(0, 0)) | bare | {"reporting": reporting, "faults": faults}))


@pytest.mark.parametrize(
    ("reporter", "folder", "shell"), list(zip(REPORTERS, cycle(FOLDERS), cycle([None, *SHELL_STEPS])))
)
@pytest.mark.long
def test_the_truth_sets_aside_the_labels_of_a_report_and_not_its_scores(tmp_path, reporter, folder, shell):
    confirm(reporting_program(reporter, folder, shell, faulty=False), tmp_path / "clean", timeout=60, preload=True)
    confirm(reporting_program(reporter, folder, None, faulty=True), tmp_path / "faulty", timeout=60, preload=True)


def test_only_the_last_drawing_of_a_bar_counts(tmp_path):
    source = "import os; print(os.urandom(8).hex() * os.urandom(1)[0], end='\\r'); print(LAST)"
    confirm(Program(0, "", source.replace("LAST", "1"), (), cached=False), tmp_path / "clean", timeout=60)
    varying = source.replace("LAST", "os.urandom(8)")
    confirm(Program(0, "", varying, (NOISE,), cached=False), tmp_path / "faulty", timeout=60)


def test_a_reading_of_the_clock_is_a_fault_only_where_it_reaches_the_model():
    recipes = [choose(0, number) for number in range(1000)]
    stages = {stage for each in recipes for stage, kind in each.faults.items() if kind.name in CLOCK_READINGS}
    assert stages and stages <= {"data", "sample", "cache", "forward", "backward", "final"}


@pytest.mark.long
def test_forked_plain_runs_differ_as_new_interpreters_do_and_know_nothing_of_detaudit(tmp_path):
    source = """
        import sys
        assert "torch" in sys.modules and "detaudit" not in sys.modules
        import torch, numpy, random
        print(hash("a"), torch.rand(4).sum().item(), numpy.random.rand(), random.random())
    """
    program = Program(0, "", textwrap.dedent(source), (), cached=False)
    prepare(tmp_path, program)
    variables = [forking_plain(program, environment(tmp_path), hash_seed) for hash_seed in (1, 2)]
    if "PRELOAD_PROGRAM" not in variables[0]:
        pytest.skip("preloading is off")
    first, second = (plain_run(program, tmp_path, each, timeout=60)["stdout"][0].split() for each in variables)
    assert [one != other for one, other in zip(first, second, strict=True)] == [True] * 4


def test_saves_are_compared_by_value_without_the_time_stamp(tmp_path):
    def saved(module, stamp):
        torch.save({"best": {"module": module}, "saved_at": stamp}, tmp_path / "model.pt")
        return contents(tmp_path, Labels(keys=("saved_at",)))

    module = torch.nn.Sequential(torch.nn.Linear(2, 2))
    first = saved(module, 1.0)
    assert saved(module, 2.0) == first
    module[0].bias.data += 1
    assert saved(module, 1.0) != first


def test_a_wrong_case_is_kept(tmp_path):
    outcome = trial(dataclasses.replace(generate(0, 3), source="print(1)\n", cached=False), keep=tmp_path)
    assert [error.kind for error in outcome.errors] == [Wrong.GENERATOR]
    assert (tmp_path / "3" / "plain1" / "run.out").read_text() == "1\n"


def test_one_wrong_answer_fails_the_command(monkeypatch, capsys):
    def wrong_on_five(program, keep, timeout, preload):
        return Outcome(program, [Error(Wrong.FALSE_PASS, "identical")] * (program.number == 5), 1.0)

    monkeypatch.setattr(command, "trial", wrong_on_five)
    assert command.main(["--only", "3,4"]) == 0
    assert command.main(["--start", "4", "--programs", "3"]) == 1
    assert "2 of 3 right" in capsys.readouterr().out
