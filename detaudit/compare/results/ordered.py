"""Compares the results that one process has made in the same order in two runs.

A differing result that no rule sets aside goes one of three ways. It may count at once. In a script, an output or
gradient may belong to a warm-up, so it waits until an event uses it. If its ops were not recorded, or the runs were
recorded at different depths, it may be kept as doubtful. `OrderedResults.finish` settles all that is still open.

An *imbalance* is a sum of the first run's hashes minus the second's. It comes to zero if each site has the same values
in both runs, in any order.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

from detaudit.causes.origin import Origin, Symptom
from detaudit.compare.account import Fate, RunningAccount
from detaudit.compare.differences import Differences
from detaudit.compare.origins.taint import Taints
from detaudit.compare.results.doubts import Doubts, Tally
from detaudit.compare.results.libraries import is_trial
from detaudit.compare.results.rules import TwoRuns, Unequal, counts_if_unused, fate_of, is_read_by_library
from detaudit.compare.results.unused import UnusedResult, UnusedResults
from detaudit.terms import READ_OR_SAVED, Role
from detaudit.trace.events import FINGERPRINT, FORM, NO_STORAGE, STORAGE, Event
from detaudit.trace.reader import Trace
from detaudit.trace.sites import Site


class OrderedResults:
    """Takes in the results that both runs of a process have, and decides which of their differences count."""

    def __init__(
        self, account: RunningAccount, trace: Trace, taints: Taints, runs: TwoRuns, *, is_measured: bool
    ) -> None:
        self._account = account
        self._trace = trace
        self._taints = taints
        self._runs = runs
        # The audit has a tolerance, so each differing value must be listed.
        self._is_measured = is_measured

        # This many values were compared, and their results had these roles.
        self.compared = 0
        self.roles: set[str] = set()
        # The shorter run skipped results with these roles, or did not get to them.
        self._lone_roles: set[str] = set()
        # This is the taint of the differing results other than reads and saves.
        self.taint_beyond_reads = 0

        # These differences count so far. The next fields have their number by role, and their imbalance.
        self._counted = Differences()
        self._counted_by_role: Counter[str] = Counter()
        self._imbalance = 0
        self._latest_differing: Site | None = None
        self.unused = UnusedResults()

        self.doubts = Doubts()
        # Each role with a doubtful difference has an example here.
        self._doubted_sites: dict[str, Site] = {}
        self._is_last_output_doubted = False
        # The runs have been recorded at different depths, in some step so far.
        self.depths_differ = False
        self._has_counted_at_equal_depths = False
        # `finish` sets this if all that differs is doubtful.
        self.is_doubtful = False

    def _reached(self, site: Site) -> None:
        """Note that a result has come. After another output, the one before is no longer the last."""
        if site.op == Role.OUTPUT and site.is_main:
            self._forget_last_output()

    def _forget_last_output(self) -> None:
        self.unused.last_output = []
        self._is_last_output_doubted = False

    def reached_alone(self, site: Site) -> None:
        """Note a result that only the longer run has. What the shorter made last was then not the program's last."""
        self._reached(site)
        self._lone_roles.add(site.op)

    def pair(self, a: Event, b: Event, taints: list[int], structure_taint: int, *, has_ops: bool) -> None:
        """Take in a result of both runs, with the taint of each value.

        `structure_taint` is that of a difference in structure, if there is one. `has_ops` says whether the ops around
        the result were recorded.
        """
        site = b.site
        role = site.op
        self._reached(site)
        if structure_taint:
            self._differs_in_structure(a, b, structure_taint)
        elif b.constants:
            self._account.add(Fate.EQUAL, role, 1)
        equal = 0
        for slot, (x, y, taint) in enumerate(zip(a.inputs, b.inputs, taints, strict=False)):
            if x[FINGERPRINT] != y[FINGERPRINT] or x[FORM] != y[FORM]:
                self._differs(a, b, slot, taint, has_ops)
            elif y[FINGERPRINT]:
                equal += 1
            else:
                fate = Fate.EQUAL if self._trace.is_empty(y[FORM]) else Fate.UNREADABLE
                self._account.add(fate, role, 1, example=site.where)
        self._account.add(Fate.EQUAL, role, equal)
        if b.inputs:
            self.roles.add(role)
            self.compared += equal

    def _differs_in_structure(self, a: Event, b: Event, taint: int) -> None:
        """Take in a result that differs in its number of values, or in the container around them."""
        site = b.site
        result = Unequal(
            site=site,
            runs=self._runs,
            origins=self._taints.found.of(taint),
            is_beside_tensors=a.site.tensor_count == site.tensor_count,
        )
        fate = fate_of(result)
        paired_values = min(len(a.inputs), len(b.inputs))
        for run, event in enumerate((a, b)):
            self._account.add(fate, site.op, event.results - paired_values, (run,), site.where)
        if fate is Fate.DIFFERS:
            self._note_taint(site, taint)
            self._has_counted_at_equal_depths |= not self.depths_differ
            self._counted.add(site, b.step, None, b.constants + len(b.inputs), taint)

    def _differs(self, a: Event, b: Event, slot: int, taint: int, has_ops: bool) -> None:
        """Take in one differing value of a result, and set it aside, doubt it, count it or let it wait for a use."""
        site = b.site
        value = b.inputs[slot]
        result = Unequal(
            site=site,
            runs=self._runs,
            origins=self._taints.found.of(taint),
            is_scalar=self._trace.is_scalar(value[FORM]),
            is_beside_tensors=slot >= site.tensor_count,
        )
        fate = fate_of(result)
        if fate is not Fate.DIFFERS:
            self._account.add(fate, site.op, 1, example=site.where)
            return
        self.compared += 1
        self._latest_differing = site
        self._note_taint(site, taint)
        found = self._difference(b, slot, taint)
        imbalance = hash((site.key, slot, a.inputs[slot][FINGERPRINT])) - hash((site.key, slot, value[FINGERPRINT]))

        # At the depth of steps, no value has a storage.
        is_tensor = value[STORAGE] != NO_STORAGE or (site.shallow is not None and site.is_main)
        may_be_unused = is_tensor and not counts_if_unused(site, self._runs)
        may_be_librarys_own = is_read_by_library(site) and _has_unrecorded_origin(result.origins)
        may_be_warm_up = may_be_unused and not has_ops
        is_in_doubt = self.depths_differ or may_be_librarys_own or may_be_warm_up
        if is_in_doubt and not self._counted.first_steps:
            self._doubt(site, b.step, found)
        elif is_in_doubt or not may_be_unused:
            self._has_counted_at_equal_depths |= not self.depths_differ
            self._count_doubted(self.doubts.take_step(b.step))
            self._count(site.op, found, imbalance)
        else:
            result = replace(result, is_used=False, is_trial=is_trial(site, result.origins))
            self.unused.add(result, value[STORAGE], found, imbalance)

    def _note_taint(self, site: Site, taint: int) -> None:
        if site.op not in READ_OR_SAVED:
            self.taint_beyond_reads |= taint

    def _difference(self, event: Event, slot: int, taint: int) -> Differences:
        """Return the summary of one differing value of the second run."""
        fingerprint = event.inputs[slot][FINGERPRINT]
        found = Differences()
        found.add(event.site, event.step, slot, fingerprint, taint)
        if self._is_measured:
            instance = (id(event.site), event.step, slot, fingerprint)
            found.instances = [(role_and_name, instance) for role_and_name in found.first_steps]
        return found

    def _doubt(self, site: Site, step: int, found: Differences) -> None:
        self.doubts.add(found, site.op, step)
        self._doubted_sites.setdefault(site.op, site)
        if site.op == Role.OUTPUT:
            self._is_last_output_doubted = True

    def _count(self, role: str, found: Differences, imbalance: int, count: int = 1) -> None:
        self._counted.absorb(found)
        self._counted_by_role[role] += count
        self._imbalance += imbalance

    def _count_doubted(self, doubted: Tally) -> None:
        self._counted.absorb(doubted.found)
        self._counted_by_role.update(doubted.counts)
        self._imbalance += doubted.found.signature

    def _count_after_all(self, unused: UnusedResult) -> None:
        """Count a result that has waited for a use, and take it out of its group."""
        if unused.is_counted:
            return
        unused.is_counted = True
        unused.group.count -= 1
        unused.group.imbalance -= unused.imbalance
        self._has_counted_at_equal_depths = True
        self._count(unused.result.site.op, unused.found, unused.imbalance)

    def follow(self, event: Event) -> None:
        """Count the differing results that this event of the second run uses."""
        for unused in self.unused.used_by(event):
            self._count_after_all(unused)

    def finish(self, may_reorder: Callable[[list[Origin]], bool]) -> Differences:
        """Return what differs. `may_reorder` says whether results with these origins may come in another order."""
        end = self._trace.end
        # If the run was ended early, its last output is not the program's last.
        if end and end.early:
            self._forget_last_output()
        roles = self.roles | self._lone_roles
        self._settle_unused(roles)
        self._settle_doubts(roles)
        origins = self._taints.found.of(self._counted.taint)
        fate = Fate.DIFFERS
        if self._seems_reordered(origins, may_reorder):
            if self._imbalance or _has_unrecorded_origin(origins):
                self.is_doubtful = True
            else:
                fate = Fate.REORDERED
        if self.depths_differ and not self._has_counted_at_equal_depths:
            self.is_doubtful = True
        for role, count in self._counted_by_role.items():
            self._account.add(fate, role, count)
        if fate is Fate.REORDERED:
            return Differences()
        return self._counted

    def _seems_reordered(self, origins: list[Origin], may_reorder: Callable[[list[Origin]], bool]) -> bool:
        """Return whether the counted results may be the first run's, in an order that does not matter."""
        if self._latest_differing is None or self._counted.unmeasurable:
            return False
        end = self._trace.end
        is_cut_short = end is None or end.early
        # In a run that was cut short, the missing reads might have come later.
        may_lack_reads = is_cut_short and set(self._counted_by_role) == {Role.READ}
        if self._imbalance and not may_lack_reads:
            return False
        if not may_reorder(origins):
            return False
        result = Unequal(site=self._latest_differing, runs=self._runs, origins=origins, is_reordered=True)
        return fate_of(result) is Fate.REORDERED

    def _settle_unused(self, roles: set[str]) -> None:
        """Decide the fate of the differing results that nothing used, now that all roles are known."""
        for unused in self.unused.last_output:
            if self._final_fate(unused.result, unused.found, roles, is_last=True) is Fate.DIFFERS:
                self._count_after_all(unused)
        for group in self.unused.groups.values():
            site = group.example.site
            fate = self._final_fate(group.example, group.found, roles, is_last=False)
            if fate is Fate.DIFFERS:
                self._count(site.op, group.found, group.imbalance, group.count)
            else:
                self._account.add(fate, site.op, group.count, example=site.where)

    def _final_fate(self, result: Unequal, found: Differences, roles: set[str], *, is_last: bool) -> Fate:
        has_left_torch = result.is_trial and bool(found.taint & self._taints.left_torch)
        return fate_of(replace(result, roles=roles, is_last=is_last, is_used=has_left_torch))

    def _settle_doubts(self, roles: set[str]) -> None:
        """Count the doubtful differences if nothing else differs, so that they never pass."""
        rest = self.doubts.rest()
        is_final = self._is_last_output_doubted or any(
            _has_no_later_use(self._doubted_sites[role], roles) for role in rest.counts
        )
        is_sure = is_final and not self.depths_differ
        if is_sure or not self._counted.first_steps:
            self.is_doubtful = bool(rest.counts) and not is_sure
            self._count_doubted(rest)
        else:
            for role, count in rest.counts.items():
                self._account.add(Fate.UNFOLLOWED, role, count)


def _has_unrecorded_origin(origins: Sequence[Origin]) -> bool:
    return any(origin.symptom is Symptom.UNLOCATED for origin in origins)


def _has_no_later_use(site: Site, roles: set[str]) -> bool:
    """Return whether this is an output or gradient in a program whose results, with these roles, cannot use it."""
    return site.op in (Role.OUTPUT, Role.GRADIENT) and counts_if_unused(site, TwoRuns(infers_steps=True), roles)
