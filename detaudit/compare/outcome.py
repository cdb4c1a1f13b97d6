"""Compares the results of one process in two runs. The verdict depends on these alone."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from detaudit.causes.origin import Origin, Symptom
from detaudit.compare.account import Fate, RunningAccount
from detaudit.compare.differences import Differences
from detaudit.compare.doubts import Doubts, Tally
from detaudit.compare.housekeeping import is_housekeeping, is_warm_up
from detaudit.terms import READ_OR_SAVED, Role
from detaudit.trace.events import FINGERPRINT, FORM, NO_STORAGE, STORAGE, Event
from detaudit.trace.reader import Trace
from detaudit.trace.sites import Site

_MAY_BE_TIMES = (Symptom.ENTRY, Symptom.CONSTANT, Symptom.UNTRACED, Symptom.RECEIVED, Symptom.UNWATCHED)
_WARM_UP = "warm-up"  # gradients that are no results even where the program has no others


@dataclass
class _Unused:
    """A differing output or gradient that nothing has used so far."""

    role: str
    group: str  # its role, or `_WARM_UP`
    found: Differences
    imbalance: int
    counted: bool = False


class Outcome:
    """Takes in the results that both runs have. In a script, one that nothing goes on to use may be a warm-up."""

    def __init__(
        self,
        account: RunningAccount,
        trace: Trace,
        origins_of: Callable[[int], list[Origin]],
        script: bool,
        measured: bool,
        reads_count: bool,
        keeps_explained: bool,
    ) -> None:
        """Unless `reads_count`, what is read or saved is no result, since nothing that shows from outside differs."""
        self._reads_count = reads_count
        self._keeps_explained = keeps_explained
        self.beyond_reads = 0  # the taint of the differing results that are no reads or saves
        self._account, self._trace, self._origins_of = account, trace, origins_of
        self._script, self._measured = script, measured
        self._counted = Differences()
        self._differing: Counter[str] = Counter()  # of those counted, by role
        self._unused: dict[str, Differences] = defaultdict(Differences)
        self._idle: Counter[str] = Counter()  # of those unused, by group
        self.waiting: dict[int, list[_Unused]] = {}  # by storage in the second run
        self._last_output: list[_Unused] = []
        self._only_unlike = True  # nothing was counted while the runs still had the same depth
        self._last_doubted = False  # the last output differs, at the depth of steps
        self._imbalance = 0  # of those counted; zero if each site's values differ only in their order
        self._idle_imbalance: Counter[str] = Counter()
        self.roles: set[str] = set()
        self.later_roles: set[str] = set()  # of the results that one run made after the other was stopped
        self.compared = 0
        self.doubts = Doubts()
        self.unlike = False  # the runs have been recorded at different depths
        self.doubtful = False  # once finished: all that differs is

    def reached(self, site: Site) -> None:
        """Note that a result has come. After another output, the one before is no longer the last."""
        if site.op == Role.OUTPUT and site.revision == 1:
            self._last_output, self._last_doubted = [], False

    def cut_off(self, site: Site) -> None:
        """Note a result that only the longer run has. What the shorter made last was then not the program's last."""
        self.reached(site)
        self.later_roles |= {site.op}

    def pair(self, a: Event, b: Event, taints: list[int], other: int, *, followed: bool = True) -> None:
        """Take in a result of both runs, which is `followed` if the ops around it were recorded.

        `other` is the taint of a difference in structure, if there is one.
        """
        site, role = b.site, b.site.op
        self.reached(site)
        if role in READ_OR_SAVED and not self._reads_count and not self._is_explained(taints):
            self._set_aside(a, b)
            return
        if other:
            self.beyond_reads |= 0 if role in READ_OR_SAVED else other
            self._only_unlike &= self.unlike
            self._counted.add(site, b.step, None, b.constants + len(b.inputs), other)
            for run, event in enumerate((a, b)):
                self._account.add(Fate.DIFFERS, role, event.results - min(len(a.inputs), len(b.inputs)), (run,))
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

    def _is_explained(self, taints: list[int]) -> bool:
        origins = (origin for taint in taints if self._keeps_explained for origin in self._origins_of(taint))
        return any(origin.symptom not in _MAY_BE_TIMES for origin in origins)

    def _set_aside(self, a: Event, b: Event) -> None:
        role = b.site.op
        equal = sum(x[FINGERPRINT] == y[FINGERPRINT] for x, y in zip(a.inputs, b.inputs, strict=False))
        equal += bool(b.constants) and a.constants == b.constants
        self._account.add(Fate.EQUAL, role, equal)
        self._account.add(Fate.UNSHOWN, role, min(a.results, b.results) - equal, example=b.site.where)
        for run, event in enumerate((a, b)):
            self._account.add(Fate.UNSHOWN, role, event.results - min(a.results, b.results), (run,))
        self.roles.add(role)
        self.compared += equal

    def _differs(self, a: Event, b: Event, slot: int, taint: int, followed: bool) -> None:
        site, role, value = b.site, b.site.op, b.inputs[slot]
        origins = self._origins_of(taint) if site.revision > 1 else []
        if site.revision > 1 and is_housekeeping(site, origins, self._trace.is_scalar(value[FORM])):
            self._account.add(Fate.HOUSEKEEPING, role, 1, example=site.where)
            return
        self.compared += 1
        self.beyond_reads |= 0 if role in READ_OR_SAVED else taint
        imbalance = hash((site.key, slot, a.inputs[slot][FINGERPRINT])) - hash((site.key, slot, value[FINGERPRINT]))
        found = Differences()
        found.add(site, b.step, slot, value[FINGERPRINT], taint)
        if self._measured:
            found.instances = [(key, (id(site), b.step, slot, value[FINGERPRINT])) for key in found.first_steps]
        # Packed values have no storage, but numbers that are no tensors have events of a later revision.
        is_tensor = value[STORAGE] != NO_STORAGE or (site.shallow and site.revision == 1)
        may_be_unused = self._script and role in (Role.OUTPUT, Role.GRADIENT) and is_tensor
        may_be_own = role == Role.READ and any(origin.symptom is Symptom.UNWATCHED for origin in origins)
        in_doubt = self.unlike or may_be_own or (may_be_unused and not followed)
        if in_doubt and not self._counted.first_steps:
            self.doubts.add(found, role, b.step)
            self._last_doubted = self._last_doubted or role == Role.OUTPUT
            return
        if in_doubt or not may_be_unused:
            self._only_unlike &= self.unlike
            self._absorb(self.doubts.take_step(b.step))
            self._counted.absorb(found)
            self._differing[role] += 1
            self._imbalance += imbalance
            return
        group = _WARM_UP if is_warm_up(site, self._origins_of(taint)) else role
        self._unused[group].absorb(found)
        self._idle[group] += 1
        self._idle_imbalance[group] += imbalance
        self.waiting.setdefault(value[STORAGE], []).append(unused := _Unused(role, group, found, imbalance))
        if role == Role.OUTPUT:
            self._last_output.append(unused)

    def follow(self, event: Event) -> None:
        """Notice when an event of the second run uses a differing result, or writes over it."""
        for value in event.inputs:
            self._count(self.waiting.pop(value[STORAGE], []))
        for value in event.outputs:
            self.waiting.pop(value[STORAGE], None)

    def _absorb(self, doubted: Tally) -> None:
        self._counted.absorb(doubted.found)
        self._differing.update(doubted.counts)
        self._imbalance += doubted.found.signature

    def _count(self, results: list[_Unused]) -> None:
        for result in results:
            if not result.counted:
                result.counted, self._only_unlike = True, False
                self._counted.absorb(result.found)
                self._idle[result.group] -= 1
                self._differing[result.role] += 1
                self._idle_imbalance[result.group] -= result.imbalance
                self._imbalance += result.imbalance

    def finish(self, may_reorder: Callable[[list[Origin]], bool]) -> Differences:
        """Return what differs. `may_reorder` says whether results with these origins may come in another order."""
        counted, end = self._counted, self._trace.end
        is_cut = end is None or end.early
        if end and end.early:  # its last output was not the program's
            self._last_output, self._last_doubted = [], False
        self._count(self._last_output)
        # With nothing that could have used them, they are the results.
        roles = self.roles | self.later_roles
        finals: dict[str, bool] = {Role.OUTPUT: roles <= {Role.OUTPUT}, Role.GRADIENT: Role.PARAMETER not in roles}
        for role, final in finals.items():
            if final:
                counted.absorb(self._unused[role])
                self._differing[role] += self._idle.pop(role, 0)
                self._imbalance += self._idle_imbalance[role]
        for group, count in self._idle.items():
            self._account.add(Fate.UNUSED, Role.GRADIENT if group == _WARM_UP else group, count)
        self._settle_doubts({role for role, final in finals.items() if final})
        origins = self._origins_of(counted.taint)
        # The rest of a run that was cut might have evened its reads out.
        unbalanced = self._imbalance and not (is_cut and set(self._differing) == {Role.READ})
        reordered = not counted.unmeasurable and not unbalanced and may_reorder(origins)
        if reordered and (self._imbalance or any(origin.symptom is Symptom.UNWATCHED for origin in origins)):
            reordered, self.doubtful = False, True
        self.doubtful |= self.unlike and self._only_unlike
        for role, count in self._differing.items():
            self._account.add(Fate.REORDERED if reordered else Fate.DIFFERS, role, count)
        return Differences() if reordered else counted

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
