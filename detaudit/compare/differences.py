"""The results that differ between two runs."""

from dataclasses import dataclass, field

from detaudit.causes.origin import Mismatch
from detaudit.terms import READ_OR_SAVED
from detaudit.trace.sites import Site

# A result's site, step, slot and fingerprint in the second run: the key of its size.
Instance = tuple[int, int, int, int]


@dataclass
class Differences:
    first_steps: dict[tuple[str, str], int] = field(default_factory=dict)  # by role and name
    instances: list[tuple[tuple[str, str], Instance]] = field(default_factory=list)  # kept only under a tolerance
    unmeasurable: set[tuple[str, str]] = field(default_factory=set)  # not a tensor that both runs have
    taint: int = 0
    signature: int = 0  # equal for two runs that differ from the first alike
    model_signature: int = 0  # the same, without what is read or saved

    @property
    def first_step(self) -> int | None:
        return min(self.first_steps.values(), default=None)

    def add(self, site: Site, step: int, slot: int | None, fingerprint: int, taint: int) -> None:
        name = (site.names[slot] or "") if slot is not None and slot < len(site.names) else ""
        self.first_steps.setdefault((site.op, name), step)
        self.taint |= taint
        self.signature += hash((step, fingerprint))
        self.model_signature += 0 if site.op in READ_OR_SAVED else hash((step, fingerprint))
        if slot is None:
            self.unmeasurable.add((site.op, name))

    def add_mismatch(self, mismatch: Mismatch) -> None:
        """It cannot be measured, and takes the status of its origins."""
        self.first_steps.setdefault((mismatch.role, mismatch.name), mismatch.step)
        self.signature += hash(mismatch.second)

    def absorb(self, other: "Differences") -> None:
        for key, step in other.first_steps.items():
            self.first_steps[key] = min(step, self.first_steps.get(key, step))
        self.instances += other.instances
        self.unmeasurable |= other.unmeasurable
        self.taint |= other.taint
        self.signature += other.signature
        self.model_signature += other.model_signature
