"""Turns what the runs of two sides have shown into the observations that a verdict and a report are made from."""

from collections import Counter
from collections.abc import Sequence
from itertools import chain

from detaudit.causes.table import Cause
from detaudit.compare.account import Fate, RunningAccount
from detaudit.findings.coverage import loop_of, summed
from detaudit.findings.gaps import Grounds
from detaudit.findings.observations import Observations
from detaudit.gate.policy import Policy
from detaudit.report.model import Account, Change, Coverage, Finding, LayerError, Variation
from detaudit.report.phrases import listing, skipped_sentence
from detaudit.terms import READ_OR_SAVED, Role
from detaudit.vary.align import Alignment
from detaudit.vary.experiments import SideOutcome
from detaudit.vary.findings import SideFindings, layer_table
from detaudit.vary.judge import Judged
from detaudit.vary.sides import Sides
from detaudit.vary.written import OutputOutcome


class SidesDescription:
    """Sums up the comparison of two sides that repeat, as far as it has come."""

    def __init__(
        self, sides: Sides, alignment: Alignment, outcome: SideOutcome, output: OutputOutcome, policy: Policy
    ) -> None:
        self._sides = sides
        self._first = sides.first.first_run
        self._variant = sides.variant.first_run
        self._alignment = alignment
        self._outcome = outcome
        self._output = output
        self._differing = outcome.compared.differing
        self._tolerance = sides.plain_task.tolerance
        self._is_resumed = bool(alignment.offset)
        self._tensors = SideFindings(outcome, sides.change, resumed=self._is_resumed, swapped=sides.swapped)
        self._tensor_findings = self._tensors.findings()
        # Holding the values that enter the models does not hold an origin outside them. So a difference in the output
        # may only be an effect of such an origin.
        self._may_output_follow = bool(output.own) and _has_refused_origin_outside(self._tensor_findings, policy)

    def observations(self, allowed_noise: Sequence[Finding]) -> Observations:
        """`allowed_noise` has the findings of a side that does not repeat."""
        outcome = self._outcome
        findings = list(self._tensor_findings)
        errors = self._tensors.errors() if self._differing else []
        if not self._may_output_follow:
            findings += self._output.findings(resumed=self._is_resumed)
            errors += self._output.errors()
        has_origins = bool(self._differing or self._output.own)
        is_explained = (outcome.explained or not self._differing) and not self._may_output_follow
        # Allowed origins, with steps behind them that there was no room for, are no answer rather than a failure.
        lacks_only_room = outcome.judged is not None and outcome.full_at is not None
        first_step = self._alignment.differing.start if self._differing else None
        account = self._account()
        return Observations(
            runs=self._sides.first.runner.runs,
            findings=[*findings, *allowed_noise],
            differs=has_origins or bool(self._output.tally.allowed_by),
            is_tolerated=not has_origins or self._is_within_tolerance(),
            hides_no_origin=is_explained or lacks_only_room,
            grounds=self._grounds(account),
            gap_weakens_findings=True,
            explained=has_origins and is_explained,
            layers=layer_table(errors),
            first_step=first_step,
            results=[*self._tensors.results(), *self._output.results(tolerated=self._is_within_tolerance())],
            tolerance=self._tolerance,
            vary=self._variation(errors),
            coverage=self._coverage(account),
            environment=self._first.environment,
            changes=self._changes(),
            remarks=self._remarks(has_noise=bool(allowed_noise)),
        )

    def _is_within_tolerance(self) -> bool:
        if self._tolerance is None:
            return False
        are_tensors_within = all(delta.within for delta in self._differing)
        return are_tensors_within and all(difference.within for difference in self._output.own)

    def _variation(self, layers: Sequence[LayerError]) -> Variation:
        errors = [delta.error for delta in self._differing]
        errors += [row.added for row in self._output.errors()]
        only_output_differs = bool(self._output.own) and not self._differing
        judged_by = Judged.OUTPUT if only_output_differs else self._outcome.judged
        return Variation(
            change=self._sides.change.text,
            judged_by=judged_by,
            error=max([0.0, *errors]),
            resumed_at=self._alignment.offset or None,
            layers=tuple(layers),
        )

    def _account(self) -> Account:
        """Count the results by their fates: in the differing steps, in those before, and in the output."""
        account = RunningAccount()
        for process in self._outcome.compared.processes:
            for (role, reason), names in process.unpaired.items():
                example = listing([name for name in dict.fromkeys(names) if name], 2)
                account.add(Fate[reason.name], role, len(names), example=example)
            for role, count in process.equal.items():
                account.add(Fate.EQUAL, role, count)
        for delta in self._differing:
            account.add(Fate.DIFFERS, str(delta.role), 1)
        for (fate, role), count in self._alignment.counts.items():
            account.add(fate, role, count)
        tally = self._output.tally
        for (fate, role), count in tally.counts.items():
            account.add(fate, role, count, example=tally.examples[fate, role])
        account.add(Fate.BEFORE_RESUMING, Role.OUTPUT, len(self._alignment.extra_calls))
        return summed([account], self._roles_answered_for())

    def _roles_answered_for(self) -> set[Role]:
        """Return the roles whose results do not block a pass if they were not compared."""
        # Where a script trains, its parameters answer for its outputs, and one side may well log or save more.
        if self._sides.plan.infers_steps and Role.PARAMETER in self._outcome.compared.main.counts:
            return {*READ_OR_SAVED, Role.OUTPUT}
        if self._alignment.evaluates:
            return {*READ_OR_SAVED}
        return set()

    def _coverage(self, account: Account) -> Coverage:
        first = self._first
        common = self._alignment.common
        # A script's closing note has the number of its steps, and a model's has its last step.
        steps_made = first.end.steps
        if not self._sides.plan.infers_steps:
            steps_made += 1
        return Coverage(
            loop=loop_of(first.environment, first.main.counts),
            steps=min(common.stop, steps_made) - common.start,
            fresh=self._sides.first.runner.workload.fresh,
            processes=max(1, len(first.processes)),
            module_calls=first.end.module_calls or 0,
            results=account.equal + account.differing,
            not_compared=tuple(map(skipped_sentence, account.not_compared)),
            account=account,
        )

    def _grounds(self, account: Account) -> Grounds:
        first = self._first
        variant = self._variant
        failed_checks = list(self._output.failed_checks)
        # Differences within the tolerance pass whatever their cause, so it does not matter if the search has failed.
        if not self._is_within_tolerance():
            failed_checks = self._outcome.failed_checks + failed_checks
        processes = [*first.processes, *variant.processes]
        return Grounds(
            workload=self._sides.plan.setup.workload,
            account=account,
            has_compared=self._has_compared(),
            ends=[*first.ends, *variant.ends],
            roles=set(chain.from_iterable(process.counts for process in processes)),
            are_sides=True,
            unrecorded=[*first.unrecorded, *variant.unrecorded],
            killed=[*first.killed, *variant.killed],
            unmatched=self._unmatched_steps(),
            failed_checks=failed_checks,
        )

    def _has_compared(self) -> bool:
        """Return whether anything was compared. Equal output does not count if the program has tensors."""
        if not self._first.main.results and not self._variant.main.results:
            return bool(self._output.tally.compared)
        had_equal_fingerprints = any(fate is Fate.EQUAL for fate, _ in self._alignment.counts)
        return had_equal_fingerprints or self._outcome.compared.has_compared

    def _unmatched_steps(self) -> list[str]:
        """Return a sentence for each reason why some steps were not compared."""
        sentences = []
        full_at = self._outcome.full_at
        if full_at is not None:
            advice = f"`--steps {full_at - self._alignment.offset}` compares those before it"
            sentences.append(f"there was no room to keep values from step {full_at:,} on; {advice}")
        lead = "the sides cannot be matched in full"
        if skipped := self._update_skipped_by_one_side():
            sentences.append(f"{lead}: {skipped}; start the scaler with a smaller `init_scale`")
        if self._alignment.left_over:
            sentences.append(f"{lead}: {self._alignment.left_over}; `--steps K` compares only the first K")
        return sentences

    def _update_skipped_by_one_side(self) -> str | None:
        """Describe the first update that only one side's loss scaler skipped, if there is one.

        After such a step the sides train on other batches. Float64 does not overflow, and so would call that rounding.
        """
        first = Counter(self._first.main.overflows)
        variant = Counter(step + self._alignment.offset for step in self._variant.main.overflows)
        for step in sorted(first | variant):
            if step in self._alignment.common and first[step] != variant[step]:
                side = "the first side" if first[step] > variant[step] else "the variant"
                return f"at step {step:,} the loss scaler of {side} skips an update that the other side makes"
        return None

    def _changes(self) -> list[Change]:
        """Return the versions and settings that differ between the sides."""
        first = self._first.environment
        variant = self._variant.environment
        changes = []
        for name in first | variant:
            # A library that only one side imports is no change of the setup. An environment variable is one.
            is_setting = name.isupper() or (name in first and name in variant)
            if is_setting and first.get(name) != variant.get(name):
                changes.append(Change(name=name, first=first.get(name), second=variant.get(name)))
        return changes

    def _remarks(self, *, has_noise: bool) -> list[str]:
        processes = [*self._first.processes, *self._variant.processes]
        remarks = list(dict.fromkeys(chain.from_iterable(process.remarks for process in processes)))
        if unmatched_weights := self._variant.main.unmatched_weights:
            remarks.append(f"weights that found no namesake of their shape: {listing(unmatched_weights, 20)}")
        change = self._sides.change.text
        if change.startswith(("device", "flags.threads")) and not self._changes():
            remarks.append(f"the first side already has {change}, so the variant changes nothing")
        if has_noise:
            remarks.append("a side does not repeat, at origins that are allowed; the comparison includes their noise")
        if self._first.end.stopped or self._variant.end.stopped:
            remarks.append("the programs were stopped by --steps; what they do later was not compared")
        if self._is_within_tolerance():
            remarks += dict.fromkeys(check.message for check in self._outcome.failed_checks)
        return [*remarks, *self._tensors.remarks(), *self._outcome.remarks]


def _has_refused_origin_outside(findings: Sequence[Finding], policy: Policy) -> bool:
    """Return whether an origin outside any module is more than rounding, and is not allowed."""
    outside = [finding for finding in findings if finding.module is None and finding.cause is not Cause.ROUNDING]
    marked, _ = policy.apply(outside)
    return not all(finding.allowed for finding in marked)
