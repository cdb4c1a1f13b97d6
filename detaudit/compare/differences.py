"""The results that differ between two runs."""

from dataclasses import dataclass, field

from detaudit.causes.origin import Mismatch
from detaudit.terms import READ_OR_SAVED
from detaudit.trace.sites import Site

# A differing result's site (by `id`), step, slot and fingerprint in the second run. They find its `Measured` note.
Instance = tuple[int, int, int, int]


@dataclass
class Differences:
    """A summary of the results that differ. Each result is known by its role and name."""

    # Each result maps to the first step in which it differs.
    first_steps: dict[tuple[str, str], int] = field(default_factory=dict)
    # Every single differing value is listed here, but only if the audit has a tolerance.
    instances: list[tuple[tuple[str, str], Instance]] = field(default_factory=list)
    # These results are not tensors that both runs have, so their difference has no size.
    unmeasurable: set[tuple[str, str]] = field(default_factory=set)
    # The origins that reach these results are the bits of this integer. See `origins/taint.py`.
    taint: int = 0
    # Two runs that differ from the first in the same way have equal signatures.
    signature: int = 0
    # This signature leaves out the values that are read or saved.
    model_signature: int = 0

    @property
    def first_step(self) -> int | None:
        return min(self.first_steps.values(), default=None)

    def add(self, site: Site, step: int, slot: int | None, fingerprint: int, taint: int) -> None:
        """Add one differing result. `slot` is None if the difference is not in a tensor that both runs have."""
        name = ""
        if slot is not None and slot < len(site.names):
            name = site.names[slot] or ""
        self.first_steps.setdefault((site.op, name), step)
        self.taint |= taint
        self.signature += hash((step, fingerprint))
        if site.op not in READ_OR_SAVED:
            self.model_signature += hash((step, fingerprint))
        if slot is None:
            self.unmeasurable.add((site.op, name))

    def add_mismatch(self, mismatch: Mismatch) -> None:
        """Add a difference in printed or written output. It has no size, so a tolerance judges it by its origins."""
        self.first_steps.setdefault((mismatch.role, mismatch.name), mismatch.step)
        self.signature += hash(mismatch.second)

    def absorb(self, other: "Differences") -> None:
        """Add all the differences of another summary."""
        for key, step in other.first_steps.items():
            self.first_steps[key] = min(step, self.first_steps.get(key, step))
        self.instances += other.instances
        self.unmeasurable |= other.unmeasurable
        self.taint |= other.taint
        self.signature += other.signature
        self.model_signature += other.model_signature
