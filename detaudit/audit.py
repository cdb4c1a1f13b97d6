"""The loop of every audit: repeat the runs, explain their differences, and judge.

An `Investigation` makes the runs. There are two kinds: `one_setup.py` compares the runs of one workload with each
other, and `vary` compares a workload with a variant of it. Both hand back `Observations`, and all that follows is the
same for both: what the policy accepts, the verdict and the report. An audit that `--quick`, a budget, Ctrl-C or a
failed run ends early still reports what it knows.
"""

import time
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from pathlib import Path

from detaudit.diagnose.follower import OutOfTime
from detaudit.diagnose.runner import Runner
from detaudit.errors import RunError
from detaudit.findings.gaps import gap_in
from detaudit.findings.observations import Observations, build_report
from detaudit.gate.excuse import is_excused
from detaudit.gate.policy import Policy
from detaudit.gate.verdict import decide
from detaudit.report.model import Failure, Report, Unfinished
from detaudit.report.wording import ENDINGS
from detaudit.terms import Tolerance


@dataclass(frozen=True, kw_only=True)
class Options:
    """The settings of one audit, apart from its workload and its number of runs."""

    name: str
    policy: Policy
    tolerance: Tolerance | None = None
    depth: str = "auto"
    max_rounds: int = 10
    quick: bool = False
    forecast: str | None = None
    fix: bool = False
    repro: Path | None = None
    # With this set, Ctrl-C gives a report of what is known so far. Otherwise the KeyboardInterrupt is raised.
    reports_on_interrupt: bool = False


class ShownEnough(Exception):
    """Raised under `--quick`, to end an audit once a difference is sure to fail it."""


class Investigation(ABC):
    """The part of an audit that makes runs. It keeps what they have shown, since the audit may end at any moment."""

    def __init__(self, runner: Runner, options: Options) -> None:
        self.runner = runner
        self.options = options

    @abstractmethod
    def repeat(self) -> None:
        """Make the runs that decide whether anything differs."""

    @abstractmethod
    def explain(self) -> None:
        """Make the runs that find the origins of what differs, and that show whether anything else does."""

    @abstractmethod
    def observations(self, unfinished: Unfinished | None = None) -> Observations:
        """Return what is known, without making a run. `unfinished` says why the audit is ended early, if it is."""


def audit(investigation: Investigation) -> Report:
    """Carry out an investigation, and return its report."""
    started = time.monotonic()
    observed = _investigate(investigation)
    # A failure of the recorder rules out a pass, even if it came in a run that the audit could do without.
    if own_failures := investigation.runner.follower.own_failures:
        observed = replace(observed, failure=_failure_of(own_failures[0]))
    report = judge(observed, investigation.options.policy)
    seconds = round(time.monotonic() - started, 3)
    return replace(report, name=investigation.options.name, timings={"total": seconds})


def _investigate(investigation: Investigation) -> Observations:
    """Return what the runs have shown, however they come to an end."""
    try:
        investigation.repeat()
        investigation.explain()
        return investigation.observations()
    except RunError as error:
        return replace(investigation.observations(), failure=_failure_of(error))
    except ShownEnough:
        unfinished = Unfinished.QUICK
    except OutOfTime:
        unfinished = Unfinished.BUDGET
    except KeyboardInterrupt:
        if not investigation.options.reports_on_interrupt:
            raise
        unfinished = Unfinished.INTERRUPTED
    return replace(investigation.observations(unfinished), unfinished=unfinished)


def judge(observed: Observations, policy: Policy) -> Report:
    """Mark the findings that the policy accepts, give the verdict, and return the report."""
    findings, unused_entries = policy.apply(observed.findings)
    excused = is_excused(findings, tolerated=observed.is_tolerated, explained=observed.hides_no_origin)
    gap = _gap(observed)
    verdict, failure = decide(
        differs=observed.differs, excused=excused, gap=gap, failure=observed.failure, findings=findings
    )

    doubts = []
    if gap and observed.gap_weakens_findings:
        observed = replace(observed, explained=False)
        doubts.append(gap)
    if observed.grounds:
        doubts += observed.grounds.failed_checks
    remarks = [doubt.message for doubt in dict.fromkeys(doubts) if doubt != failure]
    # An audit that has ended early may only have missed the origin that an entry is for.
    if observed.grounds and not observed.unfinished:
        remarks += unused_entries
    return build_report(observed, verdict, findings, failure, remarks)


def _gap(observed: Observations) -> Failure | None:
    """Return why it would be no pass if the runs agreed, or differed only in accepted ways."""
    if observed.unfinished:
        return Failure(message=ENDINGS[observed.unfinished] + observed.how_far)
    if observed.grounds is None:
        return Failure(message="no two runs were compared")
    return gap_in(observed.grounds)


def _failure_of(error: RunError) -> Failure:
    return Failure(message=str(error), details=error.details)
