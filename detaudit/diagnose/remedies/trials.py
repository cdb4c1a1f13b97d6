"""Tries sets of remedies until the runs are identical, and writes the outcome into the findings."""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import replace

from detaudit.causes.table import CAUSES
from detaudit.diagnose.remedies.candidates import Drafts, Remedy, candidates, cured_by, with_remedies
from detaudit.diagnose.remedies.cost import Cost, cost_in_trial, cost_of
from detaudit.diagnose.runner import Runner
from detaudit.errors import RunError
from detaudit.findings.drafts import Draft
from detaudit.findings.gaps import why_no_pass
from detaudit.findings.suspects import all_holds
from detaudit.report.model import Finding, FixTrial
from detaudit.terms import Fix
from detaudit.trace.plan import Plan, TrialRun

MAX_TRIALS = 8


def try_remedies(runner: Runner, plan: Plan, drafts: Sequence[Draft], device: str) -> tuple[FixTrial, list[Finding]]:
    """Try the remedies. Return the outcome, and the findings with their fixes.

    `plan` is that of the round in which the runs differed. If no set of remedies cures all findings, those of some are
    tried with the others held fixed. A finding's own values are never pinned in a trial of its remedy.
    """
    plan = replace(plan, kind=TrialRun(), provoke=True)
    trials = _Trials(runner, plan, dict(enumerate(drafts)), device)
    if remedies := trials.cure(range(len(drafts))):
        cost = trials.cost
        # A seed or a sort takes no time that would be worth four launches.
        changes_kernels = any(CAUSES[draft.finding.cause].chooses_kernels for draft in drafts)
        if changes_kernels or not plan.owns_process:
            cost = cost_of(runner, plan, with_remedies(plan, remedies))
        outcome = trials.outcome(remedies)
        outcome = replace(outcome, verified=True, slowdown=cost.slowdown, values_changed=cost.changes_values)
        return outcome, [replace(draft.finding, fix=_joined(index, remedies)) for index, draft in enumerate(drafts)]

    remedies = trials.cure_some()
    cured = cured_by(remedies)
    findings = []
    for index, draft in enumerate(drafts):
        if index in cured:
            findings.append(_cured_in_part(draft.finding, _joined(index, remedies)))
        elif any(index in group for group in trials.tried):
            findings.append(_failed(draft.finding, alone=frozenset([index]) in trials.tried))
        else:
            findings.append(draft.finding)
    held = len(drafts) - len(cured) if cured else 0
    return replace(trials.outcome(remedies), held=held), findings


class _Trials:
    """Runs the trials for groups of drafts, and remembers the remedies that failed."""

    def __init__(self, runner: Runner, plan: Plan, drafts: Drafts, device: str) -> None:
        self._runner = runner
        self._plan = plan
        self._drafts = drafts
        self._device = device
        # Remedies have been tried for these groups of drafts.
        self.tried: set[frozenset[int]] = set()
        self._rejected: list[str] = []
        # This is what the latest trial has shown by itself.
        self.cost = Cost()

    def cure_some(self) -> list[Remedy]:
        """Return working remedies for the drafts that have any: for all of those together, or else one by one."""
        curable = [index for index, draft in self._drafts.items() if any(candidates({index: draft}, self._device))]
        if together := self.cure(curable):
            return together
        return [remedy for index in curable for remedy in self.cure([index])]

    def cure(self, group: Collection[int]) -> list[Remedy]:
        """Return the first set of remedies for these drafts that makes the runs identical, with all others held."""
        if not group or frozenset(group) in self.tried:
            return []
        holds_of_others = [all_holds(draft.suspects) for index, draft in self._drafts.items() if index not in group]
        if not all(holds_of_others):
            return []
        held = frozenset(itertools.chain.from_iterable(holds_of_others))
        drafts = {index: self._drafts[index] for index in group}
        for remedies in itertools.islice(candidates(drafts, self._device), MAX_TRIALS):
            self.tried.add(frozenset(group))
            problem = self._problem_with(with_remedies(self._plan, remedies, held))
            if not problem:
                return remedies
            tried = " + ".join(dict.fromkeys(remedy.fix.summary.rstrip(".") for remedy in remedies))
            if held:
                tried += ", with the other origins held"
            self._rejected.append(f"{tried}: {problem}")
        return []

    def outcome(self, remedies: Sequence[Remedy]) -> FixTrial:
        fixes = tuple(dict.fromkeys(replace(remedy.fix, verified=True) for remedy in remedies))
        return FixTrial(verified=False, runs=self._runner.runs, remedies=fixes, rejected=tuple(self._rejected))

    def _problem_with(self, plan: Plan) -> str | None:
        """Play a round under the plan. Return why it is not a pass, or None if it is one."""
        try:
            round = self._runner.play("trying a remedy", plan)
        except RunError as error:
            # A script's error says only how it exited. The exception is on the last line of its output.
            last_line = error.details.strip().rpartition("\n")[2]
            if plan.owns_process and last_line:
                return f"{error} ({last_line[:200]})"
            return str(error)
        self.cost = cost_in_trial(round)
        self._runner.discard(round)
        return "the runs still differ" if round.differs else why_no_pass(round)


def _joined(index: int, remedies: Sequence[Remedy]) -> Fix:
    """Merge the remedies for the draft at this index into one verified fix."""
    own = [remedy for remedy in remedies if index in remedy.cures]
    fixes = [remedy.fix for remedy in own or remedies]
    return Fix(
        summary=" ".join(dict.fromkeys(fix.summary for fix in fixes)),
        verified=True,
        device=next((fix.device for fix in fixes if fix.device), None),
        edits=tuple(dict.fromkeys(edit for fix in fixes for edit in fix.edits)),
    )


def _cured_in_part(finding: Finding, fix: Fix) -> Finding:
    note = "its fix was tried with the other origins held fixed, and they need fixes of their own"
    return replace(finding, fix=fix, notes=(*finding.notes, note))


def _failed(finding: Finding, *, alone: bool) -> Finding:
    """Update a finding whose trials failed. Unless its remedy was tried `alone`, another may have been at fault."""
    no_fix = Fix(summary="No remedy that was tried made all runs identical.", verified=False)
    if finding.fix is None:
        return replace(finding, fix=no_fix)
    if alone:
        return replace(
            finding, fix=no_fix, notes=(*finding.notes, f"advice, apart from the trials: {finding.fix.summary}")
        )
    summary = f"{finding.fix.summary} It was tried only together with the remedies of other origins."
    return replace(finding, fix=replace(finding.fix, summary=summary, verified=False))
