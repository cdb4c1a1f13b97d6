"""Finds the programs outside the audit that have a file open."""

import time
from collections import defaultdict
from collections.abc import Callable

from detaudit.disk.descriptors import Descriptor, descriptors
from detaudit.processes import all_pids

# A scan of all processes is reused for this long, since it is too slow to repeat for each file.
SCAN_LIFETIME_S = 1.0


class OtherPrograms:
    """Looks descriptors up in /proc. Those of other users and other machines do not show there."""

    def __init__(self, is_part_of_run: Callable[[int], bool]) -> None:
        self._is_part_of_run = is_part_of_run
        self._descriptors_by_path: dict[str, list[Descriptor]] = {}
        self._scan_expires = 0.0

    def using(self, path: str) -> list[Descriptor]:
        """Return other programs' descriptors for the file."""
        if time.monotonic() > self._scan_expires:
            self._scan()
        found = []
        for descriptor in self._descriptors_by_path.get(path, ()):
            if descriptor.is_still_open() and not self._is_part_of_run(descriptor.pid):
                found.append(descriptor)
        return found

    def writing(self, path: str) -> list[Descriptor]:
        """Return those of their descriptors that can write to the file."""
        return [descriptor for descriptor in self.using(path) if descriptor.can_write()]

    def forget(self) -> None:
        """Have the next question answered from a new scan."""
        self._scan_expires = 0.0

    def _scan(self) -> None:
        self._descriptors_by_path = defaultdict(list)
        for pid in all_pids():
            for descriptor in descriptors(pid):
                self._descriptors_by_path[descriptor.path].append(descriptor)
        self._scan_expires = time.monotonic() + SCAN_LIFETIME_S
