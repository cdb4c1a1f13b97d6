"""Installs detaudit beside the oldest torch, the newest and one between, and runs the demo and the core tests there.

    python -m tools.matrix [SET ...]

uv makes the environments, and downloads a Python that is not on the PATH. Each takes about 7 GB, in build/matrix.
"""

import importlib.metadata
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
UV = str(Path(sys.executable).with_name("uv"))
TEST_TOOLS = ("expecttest", "huggingface_hub", "hypothesis", "jsonschema", "numba", "pytest", "pytest-xdist")
# The generated docs are those that the pydantic of `make docs` writes.
CORE = ("-n", "2", "--dist", "worksteal", "-m", "not long", "--ignore", "tests/unit/test_generated_docs.py")
PLUGIN = ("tests/audits/test_api.py", "-k", "plugin or marked")
OLD_PYTEST = ("pytest==6.2.5", "pluggy==0.12.0")  # the first that runs on Python 3.10


class Versions(NamedTuple):
    python: str
    packages: tuple[str, ...]  # the user's, which are there before detaudit


def lowest() -> tuple[str, ...]:
    """Each dependency at its lower bound."""
    needs = [Requirement(need) for need in importlib.metadata.requires("detaudit") or () if ";" not in need]
    return tuple(f"{need.name}=={each.version}" for need in needs for each in need.specifier if each.operator == ">=")


SETS = {
    "oldest": Versions("3.10", lowest()),
    "middle": Versions("3.12", ("torch==2.10.0",)),
    "newest": Versions("3.15", ("torch",)),
}


def check(name: str) -> list[str]:
    """Returns what failed."""
    folder, (python, packages) = ROOT / "build" / "matrix" / name, SETS[name]
    programs = folder / "bin"

    def pip(command: str, *words: str) -> list[str]:
        line = [UV, "pip", command, "--quiet", "--python", str(programs / "python"), *words]
        return subprocess.check_output(line, text=True, env=os.environ | {"UV_COMPILE_BYTECODE": "1"}).splitlines()

    def status(program: str, *words: str, **variables: str) -> int:
        path = f"{programs}{os.pathsep}{os.environ['PATH']}"
        return subprocess.call([programs / program, *words], cwd=ROOT, env=os.environ | variables | {"PATH": path})

    subprocess.check_call([UV, "venv", "--quiet", "--clear", "--python", python, folder])
    pip("install", *packages)
    theirs = set(pip("freeze"))
    pip("install", str(ROOT), *TEST_TOOLS)
    installed = pip("freeze")
    print(f"{name}: Python {python}, {', '.join(installed)}", flush=True)
    passed = {
        "installing changed nothing": theirs <= set(installed),
        "the demo": status("detaudit", "run", "--config", "configs/graph_net.yaml", "--fix") == 1,
        "the core tests": status("pytest", "-q", *CORE) == 0,
    }
    if name == "oldest":
        pip("install", "--target", str(folder / "old-pytest"), *OLD_PYTEST)
        passed["the plugin in an old pytest"] = (
            status("pytest", "-q", *PLUGIN, OTHER_PYTEST=f"{folder}/old-pytest") == 0
        )
    return [what for what, has_passed in passed.items() if not has_passed]


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - SETS.keys():
        sys.exit(f"no set is called {min(unknown)}; choose from {', '.join(SETS)}")
    failures = {name: check(name) for name in sys.argv[1:] or SETS}
    for name, failed in failures.items():
        print(f"{name}: {'FAILED: ' + '; '.join(failed) if failed else 'passed'}")
    sys.exit(any(failures.values()))
