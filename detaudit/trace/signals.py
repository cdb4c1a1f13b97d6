"""How the auditor and the processes of a run agree on a step while the run goes on.

Each signal is a symbolic link whose target is a number, since making one is atomic and only the first try succeeds.
"""

import os
from contextlib import suppress

# These two are sent in a run's folder. STOP says that the auditor has seen enough, and UNTIL is the number of steps
# after which every process then ends.
STOP = "stop"
UNTIL = "until"
# This one is sent in a round's store. It says how many of the first steps are recorded in depth.
FIRST_STEPS = "first-steps"


def send(folder: str, signal: str, number: int = 0) -> int:
    """Propose a number, and return the one that holds: the first that anyone proposed."""
    with suppress(FileExistsError):
        os.symlink(str(number), f"{folder}/{signal}")
    return int(os.readlink(f"{folder}/{signal}"))


def received(folder: str, signal: str) -> int | None:
    try:
        return int(os.readlink(f"{folder}/{signal}"))
    except FileNotFoundError:
        return None
