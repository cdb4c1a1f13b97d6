"""Sums up what an audit looked at, and under which conditions."""

from collections import ChainMap, Counter
from collections.abc import Collection, Iterator, Mapping, Sequence

from detaudit.causes.origin import Origin, Symptom
from detaudit.causes.pattern import op_name
from detaudit.compare.account import Fate, RunningAccount, blocks_pass
from detaudit.compare.round import Round
from detaudit.files import shown_path
from detaudit.findings.waits import harmless_waits
from detaudit.report.model import Account, Coverage, Skipped, Status
from detaudit.report.phrases import count, skipped_sentence
from detaudit.terms import Phase, Role
from detaudit.trace.notes import ChangedBits, End, Environment, NotCompared, Provoked, Remark
from detaudit.trace.sites import Site

_EXPECTED = (Phase.FORWARD, Phase.BACKWARD, Phase.OPTIMIZER)
# A remark of one kind is made on at most this many modules or ops.
_MOST_REMARKS = 5


def _ends(round: Round, run: int = 0) -> list[End]:
    """Return the closing note of each process of one run, starting with the one that called the most modules."""
    return sorted(round.main.ends((run,)), key=lambda end: -(end.module_calls or 0))


def environment(round: Round, run: int = 0) -> dict[str, str]:
    """Return the versions and flags of one run, preferring those of a process that used an accelerator."""
    at_end = [end.environment for end in _ends(round, run) if end.environment is not None]
    at_end.sort(key=lambda facts: facts.get("device", "cpu") == "cpu")
    at_start = [note.environment for note in round.main.notes(Environment, (run,))]
    return dict(next(iter(at_end + at_start), {}))


def device_type(round: Round) -> str:
    return environment(round).get("device", "cpu").partition(",")[0].partition(":")[0]


def coverage(round: Round, fresh: bool) -> Coverage:
    first = round.main
    ends = _ends(round)
    recorded_processes = [trace for trace in first.traces[0] if trace.sites]
    not_reached = []
    if _steps_at_stops(round):
        not_reached = [phase for phase in _EXPECTED if phase not in first.phases]
    return Coverage(
        loop=loop_of(environment(round), first.roles),
        steps=first.steps,
        fresh=fresh,
        processes=max(1, len(recorded_processes)),
        module_calls=sum(end.module_calls or 0 for end in ends),
        ops=first.ops,
        steps_in_depth=next((end.in_depth for end in ends), None),
        results=first.compared,
        phases_not_reached=tuple(not_reached),
        not_compared=tuple(dict.fromkeys(_not_compared(round))),
        account=account(round),
    )


def loop_of(environment: Mapping[str, str], roles: Collection[str]) -> str | None:
    """Return the loop that was really run, given the roles of its results. With no gradient, it only went forward."""
    loop = environment.get("loop")
    if loop == "backward" and Role.GRADIENT not in roles:
        return "forward"
    return loop


def _steps_at_stops(round: Round) -> list[int]:
    """Return the steps that each process had made when `--steps` stopped it, in the first run."""
    return [end.steps for end in _ends(round) if end.stopped and not end.early]


def account(round: Round) -> Account:
    return summed([comparison.account for comparison in round.comparisons])


def summed(accounts: Sequence[RunningAccount], answered_for: Collection[str] = ()) -> Account:
    """Add up running accounts for the report.

    Other results are known to cover the roles in `answered_for`, so uncompared results with those roles block no pass.
    """
    counts = sum((running.counts for running in accounts), Counter[tuple[Fate, str]]())
    examples = ChainMap(*(running.examples for running in accounts))
    not_compared = []
    for (fate, role), number in counts.items():
        if fate not in (Fate.EQUAL, Fate.DIFFERS):
            skipped = Skipped(
                role=role,
                reason=fate.value,
                count=number,
                example=examples.get((fate, role)),
                blocks_pass=blocks_pass(fate, role) and role not in answered_for,
            )
            not_compared.append(skipped)
    return Account(
        total=counts.total(),
        equal=sum(number for (fate, _), number in counts.items() if fate is Fate.EQUAL),
        differing=sum(number for (fate, _), number in counts.items() if fate is Fate.DIFFERS),
        not_compared=tuple(not_compared),
    )


def unrecorded(round: Round) -> list[str]:
    """Return the commands that started Python processes which the recorder did not reach."""
    commands = []
    for comparison in round.comparisons:
        commands += comparison.unrecorded
    return list(dict.fromkeys(commands))


def _not_compared(round: Round) -> Iterator[str]:
    for skipped in account(round).not_compared:
        # Where the runs differ anyway, it is the search that settles their output.
        is_settled_later = round.differs and skipped.reason in (Fate.UNSETTLED.value, Fate.UNSHOWN.value)
        if not is_settled_later:
            yield skipped_sentence(skipped)
    for command in unrecorded(round):
        yield f"the process `{command}`, which ran Python without the recorder"
    for note in round.notes(NotCompared):
        yield note.text


def remarks(round: Round) -> list[str]:
    """Return the sentences about a round that belong in the report, but are not findings."""
    found = [note.text for note in round.notes(Remark)]
    found += [note.sentence for note in round.notes(ChangedBits)]
    if round.is_cut and round.differs:
        found.append(f"the runs were ended after {count(round.main.steps, 'step')}, to tell this sooner")
    if stops := _steps_at_stops(round):
        found.append(f"the program was stopped after step {max(stops)}; what it does later was not audited")
    found += _harmless_races(round) + harmless_waits(round)
    if not round.differs:
        for module in _modules_that_varied(round)[:_MOST_REMARKS]:
            found.append(f"values in `{module}` varied, but that never reached a result")
    return list(dict.fromkeys(found))


def _modules_that_varied(round: Round) -> list[str]:
    modules = set()
    for comparison in round.comparisons:
        for layer in comparison.layers.values():
            if any(stretch.status is Status.ORIGIN for stretch in layer.history):
                modules.add(layer.module or "the model")
    return sorted(modules)


def _harmless_races(round: Round) -> list[str]:
    """Return remarks on the ops that varied, or could have, in runs whose results agree."""
    varied = []
    for comparison in round.comparisons:
        if not comparison.differs:
            varied += [_op_at(origin.site, round) for origin in comparison.origins if _is_worth_a_remark(origin, round)]
    provoked = [] if round.differs else list(round.notes(Provoked))
    varied += [_op_at(note.site, round) for note in provoked if note.varied]
    provoked_ops = dict.fromkeys(_op_at(note.site, round) for note in provoked)
    steady = [op for op in provoked_ops if op not in varied]

    found = [f"{op} varied, but that never reached a result" for op in varied]
    found += [f"{op} repeated here, but it may vary with arguments like these" for op in steady[:_MOST_REMARKS]]
    return found


def _is_worth_a_remark(origin: Origin, round: Round) -> bool:
    """Return whether to tell of a harmless origin. Apart from kernels, a script has too many, and a function few."""
    if origin.symptom is Symptom.KERNEL:
        return True
    if round.plan.owns_process or not origin.site.frame:
        return False
    return origin.symptom in (Symptom.UNSEEDED, Symptom.ENTRY, Symptom.CONSTANT)


def _op_at(site: Site, round: Round) -> str:
    """Name an op and its line. At the depth of layers, a backward op has no line of its own."""
    has_own_line = site.phase is not Phase.BACKWARD or round.plan.records_ops
    if site.frame and has_own_line:
        return f"`{op_name(site.op)}` at {shown_path(site.frame.file)}:{site.frame.line}"
    return f"`{op_name(site.op)}` in {site.phase}"
