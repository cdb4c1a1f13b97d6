"""Runs a program on CUDA, with detaudit or without. A test that does so is marked `gpu`.

Each run is preloaded unless `preloaded=False`, and `dynamo=True` saves a program that builds an optimizer a second in
each. Further keywords are environment variables. On the simulated runtime, `late=True` has work run only once something
waits for it, and `late=False` as soon as it can. A GPU heeds neither.
"""

import subprocess
import sys

from preload import with_preloaded_program
from support import detaudit, environment, write

# This does not start CUDA, so a program may still fork, or pin memory first.
PRELUDE = """
    device, gpu = torch.device("cuda"), torch.cuda
    planted.keep_racy_kernels()
    torch.manual_seed(0)
"""


def timing(late):
    """The variables that say when the simulated runtime runs work. With None, that is as the tests were started."""
    return {} if late is None else {"CUDASIM_LATE": str(int(late))}


def program(folder, text):
    """Write `train.py`. Like the prelude, `text` is indented by four spaces."""
    return write(folder, PRELUDE + text, "train.py")


def audit(path, *words, flags=(), command="script", late=None, preloaded=True, dynamo=False, **variables):
    """`detaudit COMMAND FLAGS PATH WORDS`, with two runs if that is `script`."""
    runs = ["--runs", "2"] if command == "script" else []
    variables |= timing(late)
    return detaudit(path.parent, command, *runs, *flags, path, *words, preloaded=preloaded, dynamo=dynamo, **variables)


def plain(path, *words, late=None, preloaded=True, dynamo=False, **variables):
    """What the program prints without detaudit's command. It must end with status 0."""
    variables = environment(path.parent, **variables, **timing(late))
    if preloaded:
        variables = with_preloaded_program(variables, dynamo=dynamo)
    command = [sys.executable, path, *words]
    done = subprocess.run(command, cwd=path.parent, env=variables, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, f"exit {done.returncode}\n{done.stderr}"
    return done.stdout
