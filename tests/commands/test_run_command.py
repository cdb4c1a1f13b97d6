"""`detaudit run`, as a user calls it."""

import json
import signal
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

import pytest
from preload import with_preloaded_program
from support import ROOT, detaudit, environment, line_with, write

TWO_FAULTS = """
    planted.keep_racy_kernels()
    class First(nn.Module):
        def forward(self, x):
            return nn.functional.softshrink(x, 0)
    model = nn.Sequential(nn.Linear(32, 32), First(), nn.Tanh(), {second}, nn.Linear(32, 8))
"""


def test_a_pass_says_what_it_covered(tmp_path):
    model = """
        calls = []  # state outside the model starts afresh too
        class Model(nn.Module):
            def forward(self, x):
                calls.append(1)
                return nn.functional.dropout(x) * len(calls) + np.random.rand()
    """
    answer = detaudit(tmp_path, "run", write(tmp_path, model), "--input", "8x8", "--steps", "2", preloaded=False)
    assert answer.status == 0 and answer.out.startswith("PASSED: 5 runs bitwise identical (2 backward steps"), answer
    assert all(word in answer.out for word in ("cpu", "thread", "torch 2.")) and "deterministic" not in answer.out
    assert answer.report["environment"]["cudnn.benchmark"] == "false"
    shown = {line.partition(",")[0] for line in answer.err.splitlines()}  # the rest of a line depends on the time
    assert shown == {f"comparing: run {number}/5" for number in range(1, 6)}
    assert not list((tmp_path / "tmp").glob("detaudit-*"))


def test_a_fault_is_reported_in_every_format_and_can_be_drawn_again(tmp_path):
    path = write(tmp_path, TWO_FAULTS.format(second="nn.Identity()"))
    formats = [word for name in ("html", "junit", "sarif", "markdown") for word in (f"--{name}", f"out.{name}")]
    answer = detaudit(
        tmp_path, "run", path, "--input", "16x32", "--repro", "repro", *formats, preloaded=True, GITHUB_ACTIONS="true"
    )
    line = line_with(path, "softshrink")
    assert answer.status == 1 and answer.brief("module", "file", "line") == [("1", "net.py", line)], answer
    assert "with this origin held fixed, 5 of 5 runs are identical" in answer.out
    assert f"file=net.py,line={line}::" in answer.out
    assert ElementTree.parse(tmp_path / "out.junit").find(".//failure") is not None
    assert json.loads((tmp_path / "out.sarif").read_text())["runs"][0]["results"][0]["ruleId"].endswith("kernel")

    assert detaudit(tmp_path, "report", "report.json", "--markdown", "again.md").status == 0
    assert (tmp_path / "again.md").read_text() == (tmp_path / "out.markdown").read_text()

    repro = tmp_path / answer.findings[0]["repro"]
    assert "detaudit" not in repro.read_text()
    # Once with torch's own kernel, and once with the one that varies.
    both = f"""if True:
        import contextlib, runpy, planted
        for _ in range(2):
            with contextlib.suppress(SystemExit):
                runpy.run_path({str(repro)!r})
            planted.keep_racy_kernels()
    """
    variables = with_preloaded_program(environment(tmp_path))
    done = subprocess.run([sys.executable, "-c", both], env=variables, capture_output=True, text=True)
    assert [text.split()[0] for text in done.stdout.splitlines()] == ["1", "200"], done.stderr


@pytest.mark.long
def test_a_baseline_accepts_the_first_fault_and_still_fails_on_a_second_behind_it(tmp_path):
    flags = "net.py", "--input", "16x32", "--runs", "3", "--baseline", "accepted.json"
    write(tmp_path, TWO_FAULTS.format(second="nn.Identity()"))
    assert detaudit(tmp_path, "run", *flags, "--update-baseline", preloaded=True).status == 0
    baseline = (tmp_path / "accepted.json").read_text()

    write(tmp_path, "\n\n\n" + TWO_FAULTS.format(second="nn.Identity()"))
    answer = detaudit(tmp_path, "run", *flags, preloaded=True)
    assert (answer.status, answer.report["verdict"], answer.brief("allowed")) == (0, "tolerated", [(True,)]), answer

    write(tmp_path, TWO_FAULTS.format(second="planted.ForwardExtension()"))
    answer = detaudit(tmp_path, "run", *flags, preloaded=True)
    assert answer.status == 1 and answer.brief("module", "allowed") == [("1", True), ("3", False)], answer
    assert answer.out.count("error[") == 1 and (tmp_path / "accepted.json").read_text() == baseline


@pytest.mark.long
def test_several_audits_share_one_summary_and_status(tmp_path):
    write(tmp_path, TWO_FAULTS.format(second="nn.Identity()") + "    steady = nn.Linear(32, 2)\n")
    config = """
        inputs: [16x32]
        device: cpu
        runs: 2
        audits:
          - {name: steady, model: "net.py:steady", allow: [{module: gone, reason: old}]}
          - {name: known, model: net.py, allow: [{op: softshrink, reason: upstream}]}
          - {name: new, model: net.py, depth: layers}
    """
    answer = detaudit(tmp_path, "run", "--config", write(tmp_path, config, "audit.yaml"), preloaded=True)
    assert [audit["verdict"] for audit in answer.report["audits"]] == ["identical", "tolerated", "diverged"], answer
    assert answer.status == 1 and "3 audits" in answer.out and "matched no finding" in answer.out


def test_fresh_tells_a_choice_made_once_in_each_process_from_a_race(tmp_path):
    model = """
        library = torch.library.Library("aten", "IMPL")
        library.impl("hardshrink", lambda x, limit=0.5: x + os.getpid() * 2.0**-20, "CPU")
        def get_model():
            return nn.Sequential(nn.Hardshrink(), planted.ForwardExtension())
    """
    flags = "--input", "16x32", "--loop", "forward", "--runs", "2"
    answer = detaudit(tmp_path, "run", write(tmp_path, model), *flags, "--fresh", preloaded=True, PYTHONHASHSEED="0")
    assert answer.brief("module", "cause") == [("0", "autotuning"), ("1", "extension")], answer
    assert answer.report["explained"] and answer.report["coverage"]["fresh"]


@pytest.mark.needs("looking inside")
@pytest.mark.long
def test_compiled_code_stays_compiled_and_an_op_that_it_calls_is_named(tmp_path):
    model = """
        @torch.library.custom_op("planted::varies", mutates_args=())
        def varies(x: torch.Tensor) -> torch.Tensor:
            return planted.jittered(x)
        varies.register_fake(torch.empty_like)
        class Compiled(nn.Module):
            def forward(self, x):
                assert torch.compiler.is_compiling()
                return varies(x)
        model = nn.Sequential(nn.Tanh(), torch.compile(Compiled(), fullgraph=True), nn.Tanh())
    """
    answer = detaudit(
        tmp_path, "run", write(tmp_path, model), "--input", "16x32", "--loop", "forward", "--runs", "2", dynamo=True
    )
    assert answer.brief("module", "cause", "op") == [("1._orig_mod", "kernel", "planted.varies")], answer
    assert answer.report["explained"]


def test_forecast_sends_cuda_to_the_cpu_and_words_no_prediction_as_seen(tmp_path):
    model = """
        model = nn.Sequential(nn.MaxPool2d(2), nn.Upsample(16), nn.Upsample(32, mode="bilinear"))
        scale = torch.ones(1).cuda()
    """
    flags = write(tmp_path, model), "--input", "1x2x16x16"
    refused = detaudit(tmp_path, "run", *flags, CUDA_VISIBLE_DEVICES="")
    assert refused.status == 3 and "--forecast cuda" in refused.out, refused
    answer = detaudit(tmp_path, "run", *flags, "--forecast", "cuda", CUDA_VISIBLE_DEVICES="")
    assert (answer.status, answer.report["verdict"]) == (1, "at_risk"), answer
    assert answer.brief("evidence", "module", "phase") == [("predicted", "2", "backward")]
    assert "sent to the CPU" in " ".join(answer.out.split()) and "gave different" not in answer.out


@pytest.mark.parametrize(
    ("code", "flags", "status", "message"),
    [
        ("model = nn.Linear(3, 3)", (), 3, "mat1 and mat2 shapes"),
        ("model = planted.Call(lambda x: 1 / 0)", (), 3, 'net.py", line 4'),
        ("def broken(:", (), 3, "raised SyntaxError"),
        ("sys.exit(0)", (), 3, "sys.exit(0)"),
        ("model = planted.Call(lambda x: os._exit(0))", (), 3, "exited with status 0 during run 1"),
        ("import ctypes; model = planted.Call(lambda x: ctypes.string_at(0))", (), 3, "SIGSEGV"),
        ("while True: pass", ("--timeout", "2"), 3, "net.py:4. If the file is a training program"),
        ("model = nn.Tanh()", ("--device", "cuda:99"), 2, "no device `cuda:99`"),
        ("model = nn.Tanh()", ("--runs", "1"), 2, "--runs"),
        ("model = nn.Tanh()", ("--html", "net.py/out.html"), 2, "not a folder"),
        ("model = nn.Tanh()", ("--update-baseline",), 2, "--baseline FILE"),
    ],
)
def test_failures_end_with_the_right_status_and_one_message(tmp_path, code, flags, status, message):
    # Where the process dies or hangs, it must be the command's own child.
    raises = not any(word in code for word in ("os._exit", "ctypes", "while True"))
    answer = detaudit(tmp_path, "run", write(tmp_path, code), "--input", "2x2", *flags, preloaded=raises or "command")
    assert answer.status == status and message in answer.out + answer.err, answer
    assert str(ROOT / "detaudit") not in (answer.out + answer.err)
    assert (answer.report and answer.report["verdict"]) == ("inconclusive" if status == 3 else None)
    assert not list((tmp_path / "tmp").glob("detaudit-*"))


def test_a_full_disk_is_no_answer(tmp_path):
    model = """
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (300, 300))
        model = nn.Tanh()
    """
    answer = detaudit(tmp_path, "run", write(tmp_path, model), "--input", "2x2")
    assert answer.status == 3 and "cannot write the trace" in answer.out and "Traceback" not in answer.out, answer


def test_a_bug_in_detaudit_never_exits_1(tmp_path):
    broken = "import detaudit.suite as a, detaudit.cli.main as m; a.audit = None; m.main()"
    command = [sys.executable, "-c", broken, "run", write(tmp_path, "model = nn.Tanh()")]
    done = subprocess.run(command, env=environment(tmp_path), capture_output=True, text=True)
    assert done.returncode == 3 and "detaudit itself failed" in done.stdout


@pytest.mark.parametrize(("command", "ending", "status"), [("run", signal.SIGINT, 3), ("script", signal.SIGTERM, 130)])
def test_an_interrupt_leaves_no_process_and_no_file(tmp_path, command, ending, status):
    code = """
        import subprocess
        child = subprocess.Popen(["sleep", "600"], start_new_session=True)
        open("pids.part", "w").write(f"{os.getpid()} {child.pid}")
        os.rename("pids.part", "pids")
        time.sleep(600)
    """
    words = [sys.executable, "-m", "detaudit", command, "--json", "report.json", write(tmp_path, code)]
    restore = lambda: signal.signal(signal.SIGINT, signal.default_int_handler)  # noqa: E731
    process = subprocess.Popen(
        words, cwd=tmp_path, env=environment(tmp_path), stderr=subprocess.PIPE, preexec_fn=restore
    )
    while not (tmp_path / "pids").exists():
        assert process.poll() is None
        time.sleep(0.05)
    pids = (tmp_path / "pids").read_text().split()
    process.send_signal(ending)
    assert b"Traceback" not in process.communicate()[1] and process.returncode == status
    assert not any(map(is_running, pids)) and not (tmp_path / "pids").exists()
    assert not list((tmp_path / "tmp").glob("detaudit-*")) and (tmp_path / "report.json").exists() == (status == 3)


def is_running(pid):
    try:
        return bool(Path(f"/proc/{pid}/cmdline").read_bytes())
    except OSError:
        return False


@pytest.mark.parametrize("words", [["--help"], ["run", "--help"], ["explain", "kernel"], ["run", "missing.py"]])
def test_the_command_itself_never_imports_torch(tmp_path, words):
    command = [sys.executable, "-X", "importtime", "-m", "detaudit", *words]
    done = subprocess.run(command, env=environment(tmp_path), capture_output=True, text=True)
    imported = {line.rpartition("| ")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported and "torch" not in imported and done.returncode == 2 * ("missing.py" in words)


def test_explain_knows_causes_and_ops(tmp_path):
    assert "PYTHONHASHSEED" in detaudit(tmp_path, "explain", "hash-order").out
    assert "use_deterministic_algorithms" in detaudit(tmp_path, "explain", "index_add").out
    wrong = detaudit(tmp_path, "explain", "kernal")
    assert wrong.status == 2 and "did you mean `kernel`" in wrong.err


def test_init_writes_a_spec_that_runs_and_never_overwrites(tmp_path):
    write(tmp_path, "model = nn.Linear(4, 2)\ndef get_inputs(): return [torch.ones(4)]")
    assert detaudit(tmp_path, "init", "net.py").status == 0
    assert detaudit(tmp_path, "init", "net.py").status == 2
    assert detaudit(tmp_path, "run", "--config", "detaudit.yaml", "--device", "cpu", preloaded=True).status == 0


def test_a_fault_in_the_constructor_is_in_the_setup_phase(tmp_path):
    model = """
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.layer = nn.utils.weight_norm(nn.Linear(4, 4))
                self.bias = nn.Parameter(torch.empty(4))
            def forward(self, x):
                return self.layer(x) + self.bias
    """
    path = write(tmp_path, model)
    answer = detaudit(tmp_path, "run", path, "--input", "2x4", preloaded=True)
    assert answer.brief("cause", "phase", "line") == [("uninitialized-memory", "setup", line_with(path, "empty"))], (
        answer
    )


@pytest.mark.parametrize("name", ["net.py", "spec.yaml", "accepted.json", "batch.npy"])
def test_a_report_never_replaces_a_file_of_the_audit(tmp_path, name):
    write(tmp_path, "model = nn.Tanh()")
    write(tmp_path, "{model: net.py, baseline: accepted.json, inputs: [[{file: batch.npy}]]}", "spec.yaml")
    write(tmp_path, '{"schema_version": 1, "accepted": []}', "accepted.json")
    write(tmp_path, "not read before the audit", "batch.npy")
    before = (tmp_path / name).read_text()
    answer = detaudit(tmp_path, "run", "--config", "spec.yaml", "--html", name)
    assert answer.status == 2 and "your own files" in answer.err and (tmp_path / name).read_text() == before, answer


@pytest.mark.long
def test_a_factory_of_a_package_takes_its_arguments_from_flags(tmp_path):
    def audit(*arguments):
        flags = [word for each in arguments for word in ("--init-arg", each)]
        return detaudit(tmp_path, "run", "planted:by_name", *flags, "--input", "8x4", preloaded=True)

    clean, faulty = audit("Tanh", "width=4"), audit("UnseededNoise", "width=4")
    assert clean.status == 0 and clean.report["name"] == "planted:by_name(Tanh, width=4)", clean
    assert faulty.brief("cause", "module") == [("random-state", "1")]
    unfit = audit("Tanh", "widht=4")
    assert unfit.status == 2 and "(it takes layer, width)" in unfit.err and "--init-arg" in unfit.err, unfit
