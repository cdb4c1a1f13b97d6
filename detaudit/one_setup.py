"""The investigation of one setup: do its runs agree with each other, and if not, where do they part?

The first round is a number of runs, each compared with the first. If they differ, `diagnose` makes further rounds to
find the origins. Fixes are then tried, if the user has asked for that.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from detaudit.audit import Investigation, Options, ShownEnough
from detaudit.compare.round import Round
from detaudit.compare.tolerance import is_tolerated
from detaudit.diagnose.accepted import look_behind_accepted, narrow_holds
from detaudit.diagnose.describe import observations_of
from detaudit.diagnose.diagnosis import Diagnosis, SearchSettings, diagnose, name_first
from detaudit.diagnose.remedies.trials import try_remedies
from detaudit.diagnose.repeat import forecast, repeat
from detaudit.diagnose.runner import Runner
from detaudit.errors import RunError
from detaudit.findings.coverage import device_type, environment
from detaudit.findings.forecast import assumptions
from detaudit.findings.gaps import failed_check, grounds_of, how_far
from detaudit.findings.observations import Observations
from detaudit.gate.excuse import is_excused
from detaudit.report.model import Failure, Finding, FixTrial, Unfinished
from detaudit.terms import READ_OR_SAVED, SCRIPT_RUNS
from detaudit.trace.plan import CompareRun, Depth, Plan


@dataclass
class _Known:
    """What is known once the first round is complete. Each later stage adds to it."""

    first: Round
    diagnosis: Diagnosis
    # A run failed after a difference had been seen, or a race did not show again.
    failure: Failure | None
    predicted: list[Finding] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    # These are the diagnosis's findings, with what `--fix` has shown of their fixes.
    findings: list[Finding] = field(default_factory=list)
    fix_trial: FixTrial | None = None
    # The next two fields are those of `Observations`.
    is_tolerated: bool = False
    hides_no_origin: bool = False
    is_complete: bool = False


class OneSetup(Investigation):
    """Compares the runs of the runner's workload with each other."""

    def __init__(self, runner: Runner, options: Options) -> None:
        super().__init__(runner, options)
        self._policy = options.policy
        self._known: _Known | None = None

    def repeat(self) -> None:
        first, failure = repeat(self.runner, self._first_plan(), self.options.depth, self._is_enough)
        self._known = _Known(first, Diagnosis.of(first), failure)
        if self.options.forecast:
            self._known.predicted, self._known.remarks = forecast(self.runner, first)

    def _first_plan(self) -> Plan:
        plan = self.runner.workload.plan
        return replace(
            plan,
            setup=replace(plan.setup, forecast=self.options.forecast),
            kind=CompareRun(tolerance=self.options.tolerance),
            may_search=self.options.depth != "layers",
        )

    def _is_enough(self, round: Round) -> bool:
        """Return whether a round that already differs can stop.

        It can under `--quick`, and if the baseline has its origins. So can a program's, since the search goes on from
        its first run, unless the user has asked for more runs than usual.
        """
        plan = round.plan
        has_usual_runs = self.runner.runs <= SCRIPT_RUNS
        if self.options.quick or (plan.owns_process and plan.may_search and has_usual_runs):
            return True
        diagnosis = Diagnosis([], None)
        diagnosis.guess(round)
        return self._policy.is_in_baseline(_findings_of(diagnosis))

    def explain(self) -> None:
        known = self._known
        assert known is not None
        if known.first.differs:
            self._find_origins(known)
        known.findings = _findings_of(known.diagnosis)
        if self.options.fix:
            self._try_fixes(known)
        self._find_what_is_tolerated(known)
        known.is_complete = True

    def _find_origins(self, known: _Known) -> None:
        options = self.options
        records_ops = options.depth != "layers"
        # `--quick` ends the audit at the first difference, unless the tolerance or the policy may still accept it.
        if options.quick:
            if is_tolerated(known.first):
                return
            named = replace(known.diagnosis, remarks=[])
            name_first(named, self.runner, known.first, deep=records_ops)
            if not named.drafts or not self._policy.accepts(_findings_of(named)):
                known.diagnosis = named
                raise ShownEnough
        settings = SearchSettings(
            max_rounds=options.max_rounds,
            repro=options.repro,
            in_baseline=self._policy.is_in_baseline,
            measures_layers=options.depth != "auto" or not known.first.plan.owns_process,
        )
        search_settings = settings if records_ops else None
        diagnose(known.diagnosis, self.runner, known.first, search_settings)
        try:
            look_behind_accepted(known.diagnosis, self.runner, known.first, self._policy.accepts, settings)
        except RunError as error:
            self.runner.failed_checks.append(failed_check("a run with the accepted origins held fixed", error))

    def _try_fixes(self, known: _Known) -> None:
        first = known.first
        drafts = known.diagnosis.drafts
        if drafts:
            known.fix_trial, known.findings = try_remedies(self.runner, first.plan, drafts, device_type(first))
        elif known.predicted:
            known.remarks.append("no remedy was tried, since a trial can only judge a difference that shows here")

    def _find_what_is_tolerated(self, known: _Known) -> None:
        """Set `is_tolerated` and `hides_no_origin`, which may take a further round."""
        first = known.first
        diagnosis = known.diagnosis
        findings, _ = self._policy.apply(known.findings)
        is_any_allowed = any(finding.allowed for finding in findings)
        is_all_allowed = is_any_allowed and all(finding.allowed for finding in findings)

        # A tolerance cannot measure text, so output that differs must first be traced to origins that can be judged.
        does_output_differ = first.differs and first.may_differ_outside
        if does_output_differ and not _is_output_explained(first, diagnosis, findings):
            lacks_only_proof = is_tolerated(first) and not diagnosis.explained
            if is_all_allowed or lacks_only_proof:
                diagnosis.remarks.append("it was not shown that the output differs through accepted origins alone")
            return

        known.is_tolerated = is_tolerated(first)
        known.hides_no_origin = diagnosis.explained or diagnosis.quiet_in_depth
        if not is_any_allowed or is_excused(findings, tolerated=known.is_tolerated, explained=known.hides_no_origin):
            return
        # The allowed origins do not excuse everything. Once they are held fixed, the rest may be within the tolerance.
        if plan := self._plan_that_holds_allowed(known, findings):
            try:
                held = self.runner.play("holding allowed origins fixed", plan, until=_is_beyond_tolerance)
                known.is_tolerated = is_tolerated(held)
                return
            except RunError as error:
                diagnosis.remarks.append(f"a run with the allowed origins held fixed failed: {error}")
        if is_all_allowed:
            diagnosis.remarks.append("every origin found is allowed, but it was not shown that nothing else differs")

    def _plan_that_holds_allowed(self, known: _Known, findings: Sequence[Finding]) -> Plan | None:
        """Return a plan that holds the allowed origins and measures the rest, or None if there can be none."""
        first = known.first
        if not first.plan.tolerance:
            return None
        refused = {finding.place for finding in findings if not finding.allowed}
        allowed = [draft for draft in known.diagnosis.drafts if draft.finding.place not in refused]
        only_allowed = replace(known.diagnosis, drafts=allowed, remarks=[])
        holds = narrow_holds(only_allowed, self._policy.accepts, device_type(first))
        if not holds:
            return None
        return replace(first.plan, depth=Depth.OPS, provoke=True, holds=frozenset(holds))

    def observations(self, unfinished: Unfinished | None = None) -> Observations:
        if unfinished:
            return self._so_far(unfinished)
        known = self._known
        if known is None or not known.is_complete:
            return Observations(runs=self.runner.runs)
        first = known.first
        remarks = list(known.remarks)
        if self.options.forecast:
            remarks += assumptions(self.options.forecast, environment(first))
        return replace(
            self._describe(first, known.diagnosis, [*known.findings, *known.predicted], remarks),
            differs=first.differs or bool(first.allowed_by),
            is_tolerated=known.is_tolerated,
            hides_no_origin=known.hides_no_origin,
            grounds=grounds_of(first, self.runner.failed_checks),
            failure=known.failure,
            fix_trial=known.fix_trial,
            forecast=self.options.forecast,
        )

    def _so_far(self, unfinished: Unfinished) -> Observations:
        """Return what an audit that is ended early has seen. Its findings may be only guesses."""
        if self._known:
            first = self._known.first
            diagnosis = self._known.diagnosis
        elif furthest := _furthest(self.runner.judged):
            first = furthest
            diagnosis = Diagnosis.of(first)
        else:
            position = self.runner.follower.position
            when = f"after {position.step:,} steps of" if position.step else "during"
            return Observations(runs=0, how_far=f" {when} run {position.number}, before any two runs could be compared")
        has_searched = bool(diagnosis.drafts or diagnosis.proof) or unfinished is Unfinished.QUICK
        if _surely_differs(first) and not has_searched:
            diagnosis.guess(first)
        return replace(
            self._describe(first, diagnosis, _findings_of(diagnosis), []),
            differs=_surely_differs(first),
            is_tolerated=is_tolerated(first),
            how_far=f"; {how_far(first)}",
        )

    def _describe(
        self, first: Round, diagnosis: Diagnosis, findings: list[Finding], remarks: list[str]
    ) -> Observations:
        """Return the figures of a round, with what is known of files that one run left for the next."""
        runner = self.runner
        remarks = [*runner.warm.remarks(), *remarks]
        observed = observations_of(
            first, diagnosis, findings, runner.mismatches, fresh=runner.workload.fresh, remarks=remarks
        )
        caches = [f"what an earlier run cached in {cache}, which later runs read" for cache in runner.warm.caches]
        coverage = replace(observed.coverage, not_compared=(*observed.coverage.not_compared, *caches))
        return replace(observed, coverage=coverage)


def _findings_of(diagnosis: Diagnosis) -> list[Finding]:
    return [draft.finding for draft in diagnosis.drafts]


def _is_beyond_tolerance(round: Round) -> bool:
    return not is_tolerated(round)


def _surely_differs(round: Round) -> bool:
    return round.differs and not round.is_doubtful


def _furthest(rounds: list[Round]) -> Round | None:
    """Return the round that has shown the most: a certain difference, or else the most steps."""
    compared = [round for round in rounds if round.comparisons]
    return max(compared, key=lambda round: (_surely_differs(round), round.main.steps, round.runs), default=None)


def _is_output_explained(first: Round, diagnosis: Diagnosis, findings: Sequence[Finding]) -> bool:
    """Return whether what is printed and written agrees with the origins held, and each origin can be judged.

    An origin can be judged if it is allowed, or if it reaches a result whose size is compared with the tolerance.
    """
    are_reads_measured = not first.differing_roles.isdisjoint(READ_OR_SAVED)
    allowed = {finding.place for finding in findings if finding.allowed}
    for draft in diagnosis.drafts:
        if draft.finding.place in allowed:
            continue
        for suspect in draft.suspects:
            effect = suspect.effect or suspect.origin
            if effect.mismatch or (effect.only_read and not are_reads_measured):
                return False
    return diagnosis.explained
