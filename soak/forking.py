"""Has the runs of an audit forked from an interpreter that has imported torch, where that cannot change the answer."""

import threading

from soak.program import Program
from tests.helpers.preload import with_preload

_starting = threading.Lock()  # two trials must not both start the same interpreter


def forking(program: Program, environment: dict[str, str]) -> dict[str, str]:
    # Forked runs share a hash seed, which would hide a false alarm. A clean program has few runs anyway.
    if not program.faults:
        return environment
    needs_hash_seeds = any("hash-order" in fault.causes for fault in program.faults)
    with _starting:
        return with_preload(environment, dynamo=True, held_only=needs_hash_seeds)
