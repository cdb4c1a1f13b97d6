"""Has runs forked from an interpreter that has imported torch, where that cannot change the answer."""

import threading

from soak.program import Program
from tests.helpers.preload import with_plain_preload, with_preload

_starting = threading.Lock()  # two trials must not both start the same interpreter


def forking(program: Program, environment: dict[str, str]) -> dict[str, str]:
    # A forked run imports torch before the recorder starts, which could hide a false alarm. A clean audit is short.
    if not program.faults or not program.imports_torch:
        return environment
    needs_hash_seeds = any("hash-order" in fault.causes for fault in program.faults)
    with _starting:
        return with_preload(environment, dynamo=True, held_only=needs_hash_seeds)


def forking_plain(program: Program, environment: dict[str, str], hash_seed: int) -> dict[str, str]:
    """Each hash seed has an interpreter of its own, so two runs differ in all that two new interpreters would."""
    # The simulated runtime reads once whether to put work off, so a program on the device needs a new interpreter.
    if not program.imports_torch or program.uses_device:
        return environment
    with _starting:
        return with_plain_preload(environment | {"PYTHONHASHSEED": str(hash_seed)})
