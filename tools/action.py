"""The two steps of action.yml: `install` and `audit`."""

import importlib.metadata
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

BAD_USAGE = 2
COMMANDS = ("run", "script", "diff")
FORMATS = ("html", "json", "sarif")
_QUOTED = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*\"""", re.DOTALL)
# These would become arguments of the program, and a second audit would pass unmade.
_FOR_A_SHELL = re.compile(r"[;&|<>`$]+|(?<=\s)(#|detaudit (run|script|diff)\b)|\n\s*[^-\s]\S*")


def install() -> int:
    """Asking for the torch that is there makes pip fail, where it would otherwise replace one that is too old."""
    try:
        torch = importlib.metadata.version("torch")
    except importlib.metadata.PackageNotFoundError:
        return _refuse(f"{sys.executable} has no torch. Install your project first, or give its `python`.")
    return subprocess.call([sys.executable, "-m", "pip", "install", str(Path(__file__).parents[1]), f"torch=={torch}"])


def audit() -> int:
    from detaudit.cli.main import main

    command = os.environ["INPUT_COMMAND"].replace("\\\n", "").strip()
    if found := _FOR_A_SHELL.search(_QUOTED.sub("x", command)):
        advice = "Give each audit a step of its own, and quote what is an argument."
        return _refuse(f"`command` is one command, and no shell reads it, but it has `{found[0].strip()}`. {advice}")
    try:
        words = shlex.split(command)
    except ValueError as error:
        return _refuse(f"`command` cannot be split into words: {str(error).lower()}.")
    words = words[1:] if words[:1] == ["detaudit"] else words
    if not words or words[0] not in COMMANDS:
        return _refuse("`command` must begin with run, script or diff, as in `run --config audit.yaml`.")
    paths = {name: Path(os.environ["INPUT_REPORTS"], f"detaudit-report.{name}").absolute() for name in FORMATS}
    flags = [f"--{name}={path}" for name, path in paths.items()] + [f"--markdown={os.environ['GITHUB_STEP_SUMMARY']}"]
    if taken := {flag.partition("=")[0] for flag in flags} & {word.partition("=")[0] for word in _own_flags(words)}:
        return _refuse(f"Leave {min(taken)} out of `command`: the action writes that report itself.")
    sys.argv[1:] = [words[0], *flags, *words[1:]]  # at the front, since all after a program's name is the program's
    status, before = 0, _stamp(paths["json"])
    try:
        main()
    except SystemExit as ending:
        status = int(ending.code or 0)
    if status == BAD_USAGE:
        return _refuse("detaudit refused the command or its files. The step's log says why.")
    if _stamp(paths["json"]) != before:  # or else it is an earlier step's
        _set_outputs(paths)
    elif not status:
        return _refuse("`command` asks for no audit.")
    return status


def _stamp(path: Path) -> int | None:
    return path.stat().st_mtime_ns if path.is_file() else None


def _own_flags(words: list[str]) -> list[str]:
    """Those words that may be options of detaudit's, and not of an audited program."""
    ends = (index for index, word in enumerate(words) if word in ("--", "-m") or word.endswith(".py"))
    return words[: next(ends, None)] if words[0] == "script" else words


def _set_outputs(paths: dict[str, Path]) -> None:
    from detaudit.report.formats.json_format import read
    from detaudit.report.model import Verdict
    from detaudit.report.wording import overall_verdict

    reports = read(paths["json"])
    outputs = {"verdict": overall_verdict(reports), **paths}
    if any(report.verdict is Verdict.INCONCLUSIVE or report.unfinished for report in reports):
        del outputs["sarif"]
    with open(os.environ["GITHUB_OUTPUT"], "a", encoding="utf-8") as file:
        file.writelines(f"{name}={value}\n" for name, value in outputs.items())


def _refuse(text: str) -> int:
    print(f"::error title=detaudit::{text}")
    with open(os.environ["GITHUB_STEP_SUMMARY"], "a", encoding="utf-8") as summary:
        summary.write(f"## detaudit: nothing was audited\n\n{text}\n")
    return BAD_USAGE


if __name__ == "__main__":
    sys.exit({"install": install, "audit": audit}[sys.argv[1]]())
