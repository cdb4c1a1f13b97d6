"""Sums up what a round looked at, and under which conditions."""

from collections import ChainMap, Counter
from collections.abc import Collection, Iterator, Sequence

from detaudit.causes.origin import Origin, Symptom
from detaudit.causes.pattern import short
from detaudit.compare.account import Fate, RunningAccount, blocks_pass
from detaudit.compare.round import Round
from detaudit.files import shown_path
from detaudit.findings.waits import harmless_waits
from detaudit.report.model import Account, Coverage, Skipped, Status
from detaudit.report.phrases import count, skipped_sentence
from detaudit.terms import Phase, Role
from detaudit.trace.notes import ChangedBits, End, Environment, NotCompared, Provoked, Remark
from detaudit.trace.plan import Depth
from detaudit.trace.sites import Site

_EXPECTED = (Phase.FORWARD, Phase.BACKWARD, Phase.OPTIMIZER)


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
    first, ends = round.main, _ends(round)
    loop = environment(round).get("loop")
    stopped = any(end.stopped and not end.early for end in ends)
    return Coverage(
        loop="forward" if loop == "backward" and Role.GRADIENT not in first.roles else loop,
        steps=first.steps,
        fresh=fresh,
        processes=max(1, sum(bool(trace.sites) for trace in first.traces[0])),
        module_calls=sum(end.module_calls or 0 for end in ends),
        ops=first.ops,
        steps_in_depth=next((end.in_depth for end in ends), None),
        results=first.compared,
        phases_not_reached=tuple(phase for phase in _EXPECTED if stopped and phase not in first.phases),
        not_compared=tuple(dict.fromkeys(_not_compared(round))),
        account=account(round),
    )


def account(round: Round) -> Account:
    return summed([comparison.account for comparison in round.comparisons])


def summed(accounts: Sequence[RunningAccount], answered_for: Collection[str] = ()) -> Account:
    """Add up running accounts for the report.

    Other results are known to cover the roles in `answered_for`, so uncompared results with those roles block no pass.
    """
    counts = sum((each.counts for each in accounts), Counter[tuple[Fate, str]]())
    examples = ChainMap(*(each.examples for each in accounts))
    return Account(
        total=counts.total(),
        equal=sum(count for (fate, _), count in counts.items() if fate is Fate.EQUAL),
        differing=sum(count for (fate, _), count in counts.items() if fate is Fate.DIFFERS),
        not_compared=tuple(
            Skipped(
                role=role,
                reason=fate.value,
                count=count,
                example=examples.get((fate, role)),
                blocks_pass=blocks_pass(fate, role) and role not in answered_for,
            )
            for (fate, role), count in counts.items()
            if fate not in (Fate.EQUAL, Fate.DIFFERS)
        ),
    )


def unrecorded(round: Round) -> list[str]:
    """Return the commands that started Python processes which the recorder did not reach."""
    return list(dict.fromkeys(command for comparison in round.comparisons for command in comparison.unrecorded))


def _not_compared(round: Round) -> Iterator[str]:
    # Where the runs differ anyway, it is the search that settles their output.
    settled_later = (Fate.UNSETTLED.value, Fate.UNSHOWN.value) if round.differs else ()
    yield from (skipped_sentence(each) for each in account(round).not_compared if each.reason not in settled_later)
    yield from (f"the process `{command}`, which ran Python without the recorder" for command in unrecorded(round))
    yield from (note.text for note in round.notes(NotCompared))


def remarks(round: Round) -> list[str]:
    """Return the sentences about a round that belong in the report, but are not findings."""
    found = [note.text for note in round.notes(Remark)]
    found += [note.sentence for note in round.notes(ChangedBits)]
    if round.is_cut and round.differs:
        found.append(f"the runs were ended after {count(round.main.steps, 'step')}, to tell this sooner")
    if stops := [end.steps for end in _ends(round) if end.stopped and not end.early]:
        found.append(f"the program was stopped after step {max(stops)}; what it does later was not audited")
    found += _harmless_races(round) + harmless_waits(round)
    if not round.differs:
        varied = {
            row.module or "the model"
            for comparison in round.comparisons
            for row in comparison.layers.values()
            if any(stretch.status is Status.ORIGIN for stretch in row.history)
        }
        found += (f"values in `{module}` varied, but that never reached a result" for module in sorted(varied)[:5])
    return list(dict.fromkeys(found))


def _harmless_races(round: Round) -> list[str]:
    """Return remarks on the ops that varied, or could have, in runs whose results agree."""
    origins = (origin for comparison in round.comparisons if not comparison.differs for origin in comparison.origins)
    varied = [
        _op_at(origin.site, round)
        for origin in origins
        if origin.symptom is Symptom.KERNEL or _is_telling(origin, round)
    ]
    notes = [] if round.differs else list(round.notes(Provoked))
    provoked = [(_op_at(note.site, round), note.varied) for note in notes]
    varied += (op for op, did in provoked if did)
    steady = list(dict.fromkeys(op for op, _ in provoked if op not in varied))
    return [f"{op} varied, but that never reached a result" for op in varied] + [
        f"{op} repeated here, but it may vary with arguments like these" for op in steady[:5]
    ]


def _is_telling(origin: Origin, round: Round) -> bool:
    """Return whether this harmless origin is worth a remark. A function has few of them, and a script many."""
    return (
        not round.plan.is_script
        and origin.symptom in (Symptom.UNSEEDED, Symptom.ENTRY, Symptom.CONSTANT)
        and bool(origin.site.frame)
    )


def _op_at(site: Site, round: Round) -> str:
    """Name an op and its line. At the depth of layers, a backward op has no line of its own."""
    frame = site.frame if site.phase is not Phase.BACKWARD or round.plan.depth is Depth.OPS else None
    return f"`{short(site.op)}` " + (f"at {shown_path(frame.file)}:{frame.line}" if frame else f"in {site.phase}")
