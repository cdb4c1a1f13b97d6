"""action.yml: its steps are run as GitHub's runner would run them, and actionlint checks it."""

import json
import os
import re
import shutil
import subprocess
import sys
import venv
from dataclasses import dataclass

import pytest
import yaml
from preload import with_preload
from support import ROOT, environment, line_with, write

ACTION = yaml.safe_load((ROOT / "action.yml").read_text())
INSTALL, AUDIT = ACTION["runs"]["steps"]
MODEL = """
    class Model(nn.Module):
        def forward(self, x):
            return x * {}
"""


@dataclass
class StepResult:
    status: int
    log: str
    summary: str
    outputs: dict


@pytest.fixture
def workspace(tmp_path):
    for folder in (".git", "my project"):
        (tmp_path / "workspace" / folder).mkdir(parents=True)
    return tmp_path / "workspace"


def run_step(step, workspace, **given):
    inputs = {name: each.get("default") for name, each in ACTION["inputs"].items()}
    inputs |= {"python": sys.executable, "working-directory": "my project", **given}
    summary, output = (workspace.parent / name for name in ("summary", "output"))

    def filled(text):
        return re.sub(r"\$\{\{ inputs\.(\S+) \}\}", lambda found: inputs[found[1]], text)

    for file in (summary, output):
        file.write_text("")
    variables = {"ACTIONS": "true", "ACTION_PATH": ROOT, "STEP_SUMMARY": summary, "OUTPUT": output}
    variables = {f"GITHUB_{name}": str(value) for name, value in variables.items()}
    variables |= {name: filled(value) for name, value in step["env"].items()}
    done = subprocess.run(
        ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", step["run"]],
        cwd=workspace / filled(step["working-directory"]),
        env=with_preload(environment(workspace.parent, **variables)),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    outputs = dict(line.split("=", 1) for line in output.read_text().splitlines())
    return StepResult(done.returncode, done.stdout, summary.read_text(), outputs)


@pytest.mark.long
def test_a_fault_fails_the_step_and_leaves_its_reports_until_it_is_mended(workspace):
    def audit(factor, above=""):
        path = write(workspace / "my project", above + MODEL.format(factor))
        step = run_step(AUDIT, workspace, command="run net.py \\\n  --input 8x8 --device cpu\n--runs 2\n")
        with open(step.outputs["sarif"]) as file:
            [run] = json.load(file)["runs"]
        assert "automationDetails" not in run  # or else the upload's `category` would count for nothing
        return path, step, run["results"]

    path, step, (alert,) = audit("np.random.default_rng().random()")
    assert step.status == 1 and step.outputs.keys() == ACTION["outputs"].keys(), step.log
    assert step.outputs["verdict"] == "diverged" and "random-state" in step.summary and "::error " in step.log
    assert "default_rng" in (workspace / "my project/detaudit-reports/detaudit-report.html").read_text()
    place = alert["locations"][0]["physicalLocation"]
    assert place["artifactLocation"]["uri"] == "my%20project/net.py"
    assert place["region"]["startLine"] == line_with(path, "default_rng")

    _, _, (moved,) = audit("np.random.default_rng().random()", above="\n\n")
    assert moved["locations"] != alert["locations"] and moved["partialFingerprints"] == alert["partialFingerprints"]

    _, step, alerts = audit("np.random.default_rng(0).random()")
    assert (step.status, step.outputs["verdict"], alerts) == (0, "identical", []) and "PASSED" in step.summary


def test_no_shell_reads_the_command_and_no_answer_is_not_uploaded(workspace):
    write(workspace / "my project", "sys.exit(repr(sys.argv[1:]))", "train.py")
    step = run_step(AUDIT, workspace, command="detaudit script train.py --json '$(touch x)' \\; ls")
    assert step.status == 3 and "['--json', '$(touch x)', ';', 'ls']" in step.log, step.log
    assert step.outputs["verdict"] == "inconclusive" and "sarif" not in step.outputs and "INCONCLUSIVE" in step.summary


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        ("", "must begin with run, script or diff"),
        ("run 'net.py", "no closing quotation"),
        ("run net.py --html mine.html", "Leave --html out"),
        ("run gone.py", "gone.py"),
        ("run --help", "asks for no audit"),
        ("script good.py && false", "it has `&&`"),
        ("script good.py\nscript bad.py", "it has `script`"),
        ("detaudit script good.py detaudit script bad.py", "it has `detaudit script`"),
    ],
)
def test_bad_usage_gives_no_outputs_though_an_earlier_report_is_there(workspace, command, reason):
    (reports := workspace / "my project/detaudit-reports").mkdir()
    (reports / "detaudit-report.json").write_text("earlier")
    step = run_step(AUDIT, workspace, command=command)
    assert (step.status, step.outputs) == (2, {}) and reason in step.log and "nothing was audited" in step.summary
    assert (reports / "detaudit-report.json").read_text() == "earlier"


def test_installing_asks_for_the_torch_that_is_there(workspace, tmp_path, monkeypatch):
    """The pip here only says what it was asked for. `make matrix` installs for real."""
    monkeypatch.delenv("PYTHONPATH", raising=False)
    venv.create(tmp_path / "env", symlinks=True)
    python, [packages] = str(tmp_path / "env/bin/python"), (tmp_path / "env").glob("lib/*/site-packages")
    (packages / "pip.py").write_text("import sys; print(sys.argv[1:])")
    step = run_step(INSTALL, workspace, python=python)
    assert step.status == 2 and "has no torch" in step.summary
    (packages / "torch-2.7.1+cpu.dist-info").mkdir()
    (packages / "torch-2.7.1+cpu.dist-info/METADATA").write_text("Name: torch\nVersion: 2.7.1+cpu\n")
    step = run_step(INSTALL, workspace, python=python)
    assert (step.status, step.log.strip()) == (0, str(["install", str(ROOT), "torch==2.7.1+cpu"]))


def workflow_of_the_manual():
    """The example, with the steps of a second audit added to its job."""
    text = (ROOT / "docs/ci.md").read_text() + (ROOT / "docs/reference/gating.md").read_text()
    first, second = re.findall(r"```yaml\n((?:name: determinism| +- uses:).*?)```", text, re.DOTALL)
    return (first + second).replace("OWNER/detaudit@main", "./")


def test_the_manual_keeps_two_audits_and_their_uploads_apart_and_may_upload_in_a_private_repository():
    job = yaml.safe_load(workflow_of_the_manual())["jobs"]["audit"]

    def given(action, name):
        return [step["with"].get(name) for step in job["steps"] if step.get("uses", "").startswith(action)]

    assert len(set(given("./", "reports"))) == len(set(given("github/codeql-action/upload-sarif", "category"))) == 2
    assert job["permissions"] == {"contents": "read", "security-events": "write", "actions": "read"}


@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint")
def test_actionlint_accepts_the_action_and_the_workflow_of_the_manual(workspace):
    def complaints(text):
        (workspace / ".github/workflows/audit.yml").write_text(text)
        return subprocess.run(["actionlint"], cwd=workspace, capture_output=True, text=True).stdout

    os.makedirs(workspace / ".github/workflows")
    shutil.copy(ROOT / "action.yml", workspace)
    manual = workflow_of_the_manual()
    assert complaints(manual) == ""
    assert "comand" in complaints(manual.replace("command:", "comand:"))
    # actionlint reads an action's steps only in a workflow.
    inputs = {name: {"type": "string"} for name in ACTION["inputs"]}
    outputs = {name: each["value"] for name, each in ACTION["outputs"].items()}
    job = {"runs-on": "ubuntu-latest", "outputs": outputs, "steps": ACTION["runs"]["steps"]}
    steps = yaml.dump({"on": {"workflow_call": {"inputs": inputs}}, "jobs": {"audit": job}})
    assert complaints(steps) == ""
    assert "pyhton" in complaints(steps.replace("inputs.python", "inputs.pyhton"))
