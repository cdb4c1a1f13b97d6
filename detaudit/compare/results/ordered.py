"""Compares the results that one process has made in the same order in two runs.

A differing result that no rule sets aside goes one of three ways. It may count at once. In a script, an output or
gradient may belong to a warm-up, so it waits until an event uses it. If its ops were not recorded, or the runs were
recorded at different depths, it may be kept as doubtful. `Outcome.finish` settles all that is still open.

An *imbalance* is a sum of the first run's hashes minus the second's. It comes to zero if each site has the same values
in both runs, in any order.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from detaudit.causes.origin import Origin, Symptom
from detaudit.compare.account import Fate, RunningAccount
from detaudit.compare.differences import Differences
from detaudit.compare.results.doubts import Doubts, Tally
from detaudit.compare.results.libraries import is_in_same_call, is_trial
from detaudit.compare.results.rules import TwoRuns, Unequal, counts_if_unused, fate_of, is_read_by_library
from detaudit.compare.taint import Taints
from detaudit.terms import READ_OR_SAVED, Role
from detaudit.trace.events import FINGERPRINT, FORM, NO_STORAGE, STORAGE, Event
from detaudit.trace.reader import Trace
from detaudit.trace.sites import Site


@dataclass
class _Idle:
    """The differing results of one kind that nothing has used."""

    example: Unequal
    found: Differences = field(default_factory=Differences)
    count: int = 0
    imbalance: int = 0


@dataclass
class _Unused:
    """A differing output or gradient that nothing has used so far."""

    result: Unequal
    group: _Idle
    found: Differences
    imbalance: int
    counted: bool = False


class Outcome:
    """Takes in the results that both runs of a process have, and decides which of their differences count."""

    def __init__(self, account: RunningAccount, trace: Trace, taints: Taints, runs: TwoRuns, *, measured: bool) -> None:
        # This is the taint of the differing results other than reads and saves.
        self.beyond_reads = 0
        self._account = account
        self._trace = trace
        self._taints = taints
        self._runs = runs
        self._measured = measured
        self._example: Site | None = None
        # These differences count so far, and `_differing` has their number by role.
        self._counted = Differences()
        self._differing: Counter[str] = Counter()
        # Unused results are grouped by role, and by whether a library made them only to try the model out.
        self._idle: dict[tuple[str, bool], _Idle] = {}
        # These results wait for a use. The key is their storage in the second run.
        self.waiting: dict[int, list[_Unused]] = {}
        self._last_output: list[_Unused] = []
        # Nothing was counted while the runs still had the same depth.
        self._only_unlike = True
        # The latest output differs, and is doubtful.
        self._last_doubted = False
        # This is the imbalance of the counted results.
        self._imbalance = 0
        # Each role with a doubtful difference has an example here.
        self._doubted: dict[str, Site] = {}
        self.roles: set[str] = set()
        # The shorter run skipped results with these roles, or did not get to them.
        self._lone_roles: set[str] = set()
        self.compared = 0
        self.doubts = Doubts()
        # The runs have been recorded at different depths.
        self.unlike = False
        # `finish` sets this if all that differs is doubtful.
        self.doubtful = False

    def _reached(self, site: Site) -> None:
        """Note that a result has come. After another output, the one before is no longer the last."""
        if site.op == Role.OUTPUT and site.revision == 1:
            self._last_output, self._last_doubted = [], False

    def reached_alone(self, site: Site) -> None:
        """Note a result that only the longer run has. What the shorter made last was then not the program's last."""
        self._reached(site)
        self._lone_roles |= {site.op}

    def pair(self, a: Event, b: Event, taints: list[int], other: int, *, followed: bool = True) -> None:
        """Take in a result of both runs, which is `followed` if the ops around it were recorded.

        `other` is the taint of a difference in structure, if there is one.
        """
        site, role = b.site, b.site.op
        self._reached(site)
        if other:
            self._differs_in_structure(a, b, other)
        else:
            self._account.add(Fate.EQUAL, role, bool(b.constants))
        equal = 0
        for slot, (x, y, taint) in enumerate(zip(a.inputs, b.inputs, taints, strict=False)):
            if x[FINGERPRINT] != y[FINGERPRINT] or x[FORM] != y[FORM]:
                self._differs(a, b, slot, taint, followed)
            elif y[FINGERPRINT]:
                equal += 1
            else:
                empty = self._trace.is_empty(y[FORM])
                self._account.add(Fate.EQUAL if empty else Fate.UNREADABLE, role, 1, example=site.where)
        self._account.add(Fate.EQUAL, role, equal)
        if b.inputs:
            self.roles.add(role)
            self.compared += equal

    def _differs_in_structure(self, a: Event, b: Event, taint: int) -> None:
        """Take in a result that differs in its number of values, or in the container around them."""
        site, role = b.site, b.site.op
        fate = fate_of(Unequal(site=site, runs=self._runs, origins=self._taints.origins_of(taint)))
        for run, event in enumerate((a, b)):
            self._account.add(fate, role, event.results - min(len(a.inputs), len(b.inputs)), (run,), site.where)
        if fate is Fate.DIFFERS:
            self.beyond_reads |= 0 if role in READ_OR_SAVED else taint
            self._only_unlike &= self.unlike
            self._counted.add(site, b.step, None, b.constants + len(b.inputs), taint)

    def _differs(self, a: Event, b: Event, slot: int, taint: int, followed: bool) -> None:
        """Take in one differing value of a result, and set it aside, doubt it, count it or let it wait for a use."""
        site, role, value = b.site, b.site.op, b.inputs[slot]
        origins = self._taints.origins_of(taint)
        result = Unequal(site=site, runs=self._runs, origins=origins, is_scalar=self._trace.is_scalar(value[FORM]))
        if (fate := fate_of(result)) is not Fate.DIFFERS:
            self._account.add(fate, role, 1, example=site.where)
            return
        self.compared += 1
        self._example = site
        self.beyond_reads |= 0 if role in READ_OR_SAVED else taint
        imbalance = hash((site.key, slot, a.inputs[slot][FINGERPRINT])) - hash((site.key, slot, value[FINGERPRINT]))
        found = Differences()
        found.add(site, b.step, slot, value[FINGERPRINT], taint)
        if self._measured:
            found.instances = [(key, (id(site), b.step, slot, value[FINGERPRINT])) for key in found.first_steps]
        # At the depth of steps, tensors have no storage either. Their revision tells them from plain numbers, whose
        # events have a later one.
        is_tensor = value[STORAGE] != NO_STORAGE or (site.shallow and site.revision == 1)
        may_be_unused = is_tensor and not counts_if_unused(site, self._runs)
        is_unwatched = any(origin.symptom is Symptom.UNWATCHED for origin in origins)
        may_be_own = is_read_by_library(site) and is_unwatched
        in_doubt = self.unlike or may_be_own or (may_be_unused and not followed)
        if in_doubt and not self._counted.first_steps:
            self.doubts.add(found, role, b.step)
            self._doubted.setdefault(role, site)
            self._last_doubted = self._last_doubted or role == Role.OUTPUT
        elif in_doubt or not may_be_unused:
            self._only_unlike &= self.unlike
            self._absorb(self.doubts.take_step(b.step))
            self._counted.absorb(found)
            self._differing[role] += 1
            self._imbalance += imbalance
        else:
            result = replace(result, is_used=False, is_trial=is_trial(site, origins))
            self._await_use(result, value[STORAGE], found, imbalance)

    def _await_use(self, result: Unequal, storage: int, found: Differences, imbalance: int) -> None:
        group = self._idle.setdefault((result.site.op, result.is_trial), _Idle(result))
        group.found.absorb(found)
        group.count += 1
        group.imbalance += imbalance
        unused = _Unused(result, group, found, imbalance)
        self.waiting.setdefault(storage, []).append(unused)
        if result.site.op == Role.OUTPUT:
            self._last_output.append(unused)

    def follow(self, event: Event) -> None:
        """Notice when an event of the second run uses a differing result, or writes over it."""
        # A library may check the result of its own trial call. What it computes from it then waits for a use as well.
        passed_on: dict[int, _Unused] = {}
        for value in event.inputs:
            waiting = self.waiting.pop(value[STORAGE], [])
            own = [each for each in waiting if each.result.is_trial and is_in_same_call(event.site, each.result.site)]
            if own and len(own) == len(waiting):
                self.waiting[value[STORAGE]] = own
                passed_on |= {id(each): each for each in own}
            else:
                self._count(waiting)
        for value in event.outputs:
            self.waiting.pop(value[STORAGE], None)
            if passed_on and value[STORAGE] != NO_STORAGE:
                self.waiting[value[STORAGE]] = list(passed_on.values())

    def _absorb(self, doubted: Tally) -> None:
        self._counted.absorb(doubted.found)
        self._differing.update(doubted.counts)
        self._imbalance += doubted.found.signature

    def _count(self, results: list[_Unused]) -> None:
        """Count these results as differing after all, and take them out of their groups of unused results."""
        for unused in results:
            if not unused.counted:
                unused.counted, self._only_unlike = True, False
                self._counted.absorb(unused.found)
                self._differing[unused.result.site.op] += 1
                self._imbalance += unused.imbalance
                unused.group.count -= 1
                unused.group.imbalance -= unused.imbalance

    def finish(self, may_reorder: Callable[[list[Origin]], bool]) -> Differences:
        """Return what differs. `may_reorder` says whether results with these origins may come in another order."""
        counted, end = self._counted, self._trace.end
        is_cut = end is None or end.early
        # The run was ended early, so its last output is not the program's last.
        if end and end.early:
            self._last_output, self._last_doubted = [], False
        roles = self.roles | self._lone_roles
        self._settle_unused(roles)
        self._settle_doubts({role for role, site in self._doubted.items() if self._is_final(site, roles)})
        origins = self._taints.origins_of(counted.taint)
        # In a run that was cut short, the missing reads might have come later.
        unbalanced = self._imbalance and not (is_cut and set(self._differing) == {Role.READ})
        reordered = not counted.unmeasurable and not unbalanced and may_reorder(origins)
        fate = Fate.DIFFERS
        if self._example:
            fate = fate_of(Unequal(site=self._example, runs=self._runs, origins=origins, is_reordered=reordered))
        is_unproved = self._imbalance or any(origin.symptom is Symptom.UNWATCHED for origin in origins)
        if fate is not Fate.REORDERED or is_unproved:
            self.doubtful |= fate is Fate.REORDERED
            fate = Fate.DIFFERS
        self.doubtful |= self.unlike and self._only_unlike
        for role, count in self._differing.items():
            self._account.add(fate, role, count)
        return counted if fate is Fate.DIFFERS else Differences()

    def _settle_unused(self, roles: set[str]) -> None:
        """Decide the fate of the differing results that nothing used, now that all roles are known."""

        def fate_now(result: Unequal, found: Differences, *, is_last: bool = False) -> Fate:
            has_left_torch = bool(result.is_trial and found.taint & self._taints.left_torch)
            return fate_of(replace(result, roles=roles, is_last=is_last, is_used=has_left_torch))

        last = self._last_output
        self._count([each for each in last if fate_now(each.result, each.found, is_last=True) is Fate.DIFFERS])
        for (role, _), group in self._idle.items():
            if (fate := fate_now(group.example, group.found)) is Fate.DIFFERS:
                self._counted.absorb(group.found)
                self._differing[role] += group.count
                self._imbalance += group.imbalance
            else:
                self._account.add(fate, role, group.count, example=group.example.site.where)

    def _is_final(self, site: Site, roles: set[str]) -> bool:
        """Return whether this is an output or gradient in a program that has no later use for it."""
        return site.op in (Role.OUTPUT, Role.GRADIENT) and counts_if_unused(site, TwoRuns(is_script=True), roles)

    def _settle_doubts(self, finals: set[str]) -> None:
        """Count the doubtful differences if nothing else differs, so that they never pass."""
        rest = self.doubts.rest()
        sure = not self.unlike and (self._last_doubted or not finals.isdisjoint(rest.counts))
        if sure or not self._counted.first_steps:
            self.doubtful = bool(rest.counts) and not sure
            self._absorb(rest)
            return
        for role, count in rest.counts.items():
            self._account.add(Fate.UNFOLLOWED, role, count)
