"""Tries fixes, least invasive first, and keeps the smallest set with which all runs are identical."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from detaudit.causes.edits import ONE_TASK
from detaudit.causes.table import CAUSES, Cause
from detaudit.compare.round import Round
from detaudit.diagnose.runner import Runner
from detaudit.errors import RunError
from detaudit.findings.drafts import Draft
from detaudit.findings.gaps import why_no_pass
from detaudit.ops.known import Flag, KnownOp
from detaudit.ops.table import lookup
from detaudit.report.model import Finding, FixTrial
from detaudit.terms import Edit, Fix, SizeKind
from detaudit.trace.notes import Measured
from detaudit.trace.plan import Depth, Hold, HoldKind, Plan, TrialRun
from detaudit.trace.statements import Expression

MAX_TRIALS = 8
MAX_TIMINGS = 7
# A fix's slowdown is timed until the timings add up to this.
ENOUGH_S = 2.0
# A single timing that is shorter than this is only noise.
TOO_SHORT_S = 0.1
_AFTER_FLAGS = "at start-up, after any lines of your own that set these flags"
_CUDNN = "torch.backends.cudnn.benchmark = False\ntorch.backends.cudnn.deterministic = True"
_ATTENTION = "\n".join(f"torch.backends.cuda.enable_{name}_sdp(False)" for name in ("flash", "mem_efficient", "cudnn"))
_STRICT = "torch.use_deterministic_algorithms(True)"


@dataclass(frozen=True, kw_only=True)
class Remedy:
    """A fix as the user sees it, with the code, edits and holds that apply it in a trial."""

    fix: Fix
    # It is expected to cure the drafts at these indices.
    cures: frozenset[int]
    code: str = ""
    edits: tuple[tuple[Expression, str], ...] = ()
    holds: frozenset[Hold] = frozenset()


def try_remedies(runner: Runner, plan: Plan, drafts: Sequence[Draft], device: str) -> tuple[FixTrial, list[Finding]]:
    """Try the remedies. Return the outcome, and the findings with their fixes.

    `plan` is that of the round in which the runs differed. If no set of remedies cures all findings, those of some are
    tried with the others held fixed. A finding's own values are never pinned in a trial of its remedy.
    """
    trials = _Trials(runner, replace(plan, kind=TrialRun(), provoke=True), dict(enumerate(drafts)), device)
    if remedies := trials.cure(trials.drafts.keys()):
        slowdown, changed = _cost(runner, trials.plan, _with(trials.plan, remedies))
        trial = replace(trials.outcome(remedies), verified=True, slowdown=slowdown, values_changed=changed)
        return trial, [replace(draft.finding, fix=_joined(index, remedies)) for index, draft in enumerate(drafts)]
    curable = [index for index in trials.drafts if trials.has_remedy(index)]
    remedies = trials.cure(curable)
    if not remedies:
        remedies = [remedy for index in curable for remedy in trials.cure([index])]
    cured = {index for remedy in remedies for index in remedy.cures}
    findings = [
        _cured_in_part(draft.finding, _joined(index, remedies))
        if index in cured
        else _failed(draft.finding, alone=frozenset([index]) in trials.tried)
        if any(index in group for group in trials.tried)
        else draft.finding
        for index, draft in enumerate(drafts)
    ]
    return replace(trials.outcome(remedies), held=len(drafts) - len(cured) if cured else 0), findings


class _Trials:
    """Runs the trials for groups of drafts, and remembers the remedies that failed."""

    def __init__(self, runner: Runner, plan: Plan, drafts: dict[int, Draft], device: str) -> None:
        self._runner, self.plan, self.drafts, self._device = runner, plan, drafts, device
        # Remedies have been tried for these groups of drafts.
        self.tried: set[frozenset[int]] = set()
        self._rejected: list[str] = []

    def has_remedy(self, index: int) -> bool:
        return any(self._sets([index]))

    def cure(self, group: Collection[int]) -> list[Remedy]:
        """Return the first set of remedies for these drafts that makes the runs identical, with all others held."""
        others = [draft.suspects for index, draft in self.drafts.items() if index not in group]
        if not group or frozenset(group) in self.tried or not all(any(s.holds for s in each) for each in others):
            return []
        held = frozenset(hold for each in others for suspect in each for hold in suspect.holds)
        for remedies in itertools.islice(self._sets(group), MAX_TRIALS):
            self.tried.add(frozenset(group))
            if not (problem := _problem(self._runner, _with(self.plan, remedies, held))):
                return remedies
            summaries = dict.fromkeys(remedy.fix.summary.rstrip(".") for remedy in remedies)
            self._rejected.append(f"{' + '.join(summaries)}{', with the other origins held' * bool(others)}: {problem}")
        return []

    def outcome(self, remedies: Sequence[Remedy]) -> FixTrial:
        fixes = tuple(dict.fromkeys(replace(remedy.fix, verified=True) for remedy in remedies))
        return FixTrial(verified=False, runs=self._runner.runs, remedies=fixes, rejected=tuple(self._rejected))

    def _sets(self, group: Collection[int]) -> Iterator[list[Remedy]]:
        """Yield the sets of remedies to try. Those with edits to the user's lines come before those with holds."""
        drafts = {index: self.drafts[index] for index in group}
        choices = [found for index, draft in drafts.items() for found in _in_python(index, draft) if found]
        for certain in dict.fromkeys(tuple(found[which] for found in choices) for which in (0, -1)):
            yield from ([*certain, *extra] for extra in _combinations(certain, drafts, self._device))


def _in_python(index: int, draft: Draft) -> Iterator[list[Remedy]]:
    """Yield each suspect's own remedies, as far as it has them: an edit to its line, and then its hold."""
    cures = frozenset([index])
    for suspect in draft.suspects:
        found = []
        if (advice := draft.advice.get(suspect)) and advice.can_be_tried:
            found.append(Remedy(fix=advice.fix, cures=cures, code=advice.code, edits=advice.edits))
        if suspect.holds and (remedy := suspect.hypothesis.pattern.remedy):
            found.append(Remedy(fix=remedy(suspect.origin), cures=cures, holds=suspect.holds))
        yield found


def _combinations(certain: Sequence[Remedy], drafts: dict[int, Draft], device: str) -> Iterator[tuple[Remedy, ...]]:
    """Yield the minimal sets of remedies for the drafts that `certain` does not cure, least invasive first."""
    left = {i: draft.finding for i, draft in drafts.items() if not any(i in remedy.cures for remedy in certain)}
    rows = {index: drafts[index].known or lookup(finding.op or "", device) for index, finding in left.items()}
    options = [remedy for remedy in _options(left, rows, device) if remedy.cures]

    def suffices(chosen: Sequence[Remedy]) -> bool:
        cured = set[int]().union(*(remedy.cures for remedy in chosen))
        return cured == left.keys()

    subsets = (subset for size in range(len(options) + 1) for subset in itertools.combinations(options, size))
    minimal = [s for s in subsets if suffices(s) and not any(suffices(s[:i] + s[i + 1 :]) for i in range(len(s)))]
    yield from sorted(minimal, key=lambda subset: [options.index(remedy) for remedy in reversed(subset)])


def _options(left: dict[int, Finding], rows: dict[int, KnownOp | None], device: str) -> Iterator[Remedy]:
    """Yield the general remedies, least invasive first. `rows` has each finding's row in the table of known ops."""

    def remedy(summary: str, code: str, cures: Sequence[int], only_on: str | None = device) -> Remedy:
        fix = Fix(summary=summary, device=only_on, edits=(Edit(where=_AFTER_FLAGS, code=code),))
        return Remedy(fix=fix, cures=frozenset(cures), code=code)

    def ops_with(*words: str) -> list[int]:
        return [i for i, finding in left.items() if device == "cuda" and any(w in (finding.op or "") for w in words)]

    racing = [i for i, f in left.items() if CAUSES[f.cause].races]
    yield remedy("Make cuDNN choose the same deterministic kernels each time.", _CUDNN, ops_with("convolution", "_rnn"))
    yield remedy("Use the math backend for attention.", _ATTENTION, ops_with("attention"))
    switched = [index for index in racing if (row := rows[index]) is None or row.flag is Flag.SWITCHES]
    yield remedy("Switch torch to its deterministic algorithms.", _STRICT, switched)
    drop_ins = {index: row.drop_in for index, row in rows.items() if row and row.drop_in}
    code = f"import detaudit.fixes\ndetaudit.fixes.apply(only={sorted(set(drop_ins.values()))!r})"
    yield remedy("Replace the ops with detaudit's drop-ins.", code, list(drop_ins), only_on=None)
    unseen = frozenset(index for index in racing if left[index].cause is Cause.EXTENSION)
    yield Remedy(fix=ONE_TASK, cures=unseen, holds=frozenset([Hold(HoldKind.SERIAL)]))
    yield remedy("Run torch on one thread.", "torch.set_num_threads(1)", racing if device == "cpu" else [])


def _with(plan: Plan, remedies: Sequence[Remedy], held: frozenset[Hold] = frozenset()) -> Plan:
    holds = held.union(*(remedy.holds for remedy in remedies))
    depth = Depth.OPS if any(hold.needs_ops for hold in holds) else plan.depth
    edits = tuple(edit for remedy in remedies for edit in remedy.edits)
    trial = TrialRun(code=tuple(remedy.code for remedy in remedies if remedy.code), edits=edits)
    return replace(plan, kind=trial, depth=depth, holds=holds)


def _problem(runner: Runner, plan: Plan) -> str | None:
    """Play a round under the plan. Return why it is not a pass, or None if it is one."""
    try:
        round = runner.play("trying a remedy", plan)
    except RunError as error:
        raised = error.details.strip().rpartition("\n")[2] if plan.is_script else ""
        return f"{error}{f' ({raised[:200]})' if raised else ''}"
    runner.discard(round)
    return "the runs still differ" if round.differs else why_no_pass(round)


def _cost(runner: Runner, before: Plan, after: Plan) -> tuple[float | None, bool | None]:
    """Return the fix's slowdown, and whether the first results that it changes differ by more than rounding."""
    if any(hold.kind in (HoldKind.WAIT, HoldKind.FINISH) for hold in after.holds):
        # A run without the wait has no single result or time to compare with.
        return None, None
    # If the remedy works only while ops are recorded, they are recorded both with and without it.
    depth = Depth.OPS if any(hold.needs_ops for hold in after.holds) else Depth.LAYERS
    before, after = (replace(plan, depth=depth, provoke=False, zoom=None) for plan in (before, after))
    try:
        round = runner.begin("measuring the remedy", _measured(before))
        values = runner.against(round, "measuring the remedy", _measured(after))
        seconds: list[list[float]] = []
        while len(seconds) < (1 if before.is_script else MAX_TIMINGS) and sum(map(sum, seconds)) < ENOUGH_S:
            seconds.append([_seconds(runner, round, plan) for plan in (before, after)])
    except RunError:
        return None, None
    runner.discard(round)
    notes = list(values.notes(Measured))
    first = [note.size for note in notes if note.step == notes[0].step]
    changed = any(size.kind is not SizeKind.ROUNDING for size in first) if first or not values.differs else None
    unfixed, fixed = map(min, zip(*seconds, strict=True))
    timed = min(unfixed, fixed) > (TOO_SHORT_S if len(seconds) == 1 else 0)
    return fixed / unfixed if timed else None, changed


def _measured(plan: Plan) -> Plan:
    assert isinstance(plan.kind, TrialRun)
    return replace(plan, kind=replace(plan.kind, measured=True))


def _seconds(runner: Runner, round: Round, plan: Plan) -> float:
    ends = runner.against(round, "measuring the remedy", plan).ends((1,))
    return max((end.seconds or 0.0 for end in ends), default=0.0)


def _joined(index: int, remedies: Sequence[Remedy]) -> Fix:
    """Merge the remedies for the draft at this index into one verified fix."""
    own = [remedy.fix for remedy in remedies if index in remedy.cures] or [remedy.fix for remedy in remedies]
    return Fix(
        summary=" ".join(dict.fromkeys(fix.summary for fix in own)),
        verified=True,
        device=next((fix.device for fix in own if fix.device), None),
        edits=tuple(dict.fromkeys(edit for fix in own for edit in fix.edits)),
    )


def _cured_in_part(finding: Finding, fix: Fix) -> Finding:
    note = "its fix was tried with the other origins held fixed, and they need fixes of their own"
    return replace(finding, fix=fix, notes=(*finding.notes, note))


def _failed(finding: Finding, *, alone: bool) -> Finding:
    """Update a finding whose trials failed. Unless its remedy was tried `alone`, another may have been at fault."""
    if not alone and finding.fix:
        summary = f"{finding.fix.summary} It was tried only together with the remedies of other origins."
        return replace(finding, fix=replace(finding.fix, summary=summary, verified=False))
    advice = (f"advice, apart from the trials: {finding.fix.summary}",) if finding.fix else ()
    fix = Fix(summary="No remedy that was tried made all runs identical.", verified=False)
    return replace(finding, fix=fix, notes=finding.notes + advice)
