"""Sums up what a round looked at, and under which conditions."""

from collections import ChainMap, Counter
from collections.abc import Iterator
from typing import Any

from detaudit.causes.origin import Origin, Symptom
from detaudit.causes.wording import short
from detaudit.compare.tally import Fate, blocks_pass
from detaudit.diagnose.runner import Round, Runner
from detaudit.files import shown_path
from detaudit.report.model import Account, Coverage, Skipped, Status
from detaudit.report.phrases import listing, skipped_sentence
from detaudit.terms import Phase
from detaudit.trace.events import READ_OR_SAVED, Site
from detaudit.trace.plan import Depth

_EXPECTED = (Phase.FORWARD, Phase.BACKWARD, Phase.OPTIMIZER)


def summaries(round: Round, run: int = 0) -> list[dict[str, Any]]:
    """The closing note of each process of one run, that of the process which did the most coming first."""
    ends = [note.fields for note in round.main.notes("end", (run,))]
    return sorted(ends, key=lambda end: -end.get("module_calls", -1))


def environment(round: Round, run: int = 0) -> dict[str, str]:
    notes = [note.fields for note in round.main.notes("environment", (run,))]
    found = [fields["environment"] for fields in summaries(round, run) + notes if "environment" in fields]
    return {str(name): str(value) for name, value in found[0].items()} if found else {}


def coverage(round: Round, fresh: bool) -> Coverage:
    first, ends = round.main, summaries(round)
    loop = environment(round).get("loop")
    stopped = any(end.get("stopped") for end in ends)
    return Coverage(
        loop="forward" if loop == "backward" and "gradient" not in first.roles else loop,
        steps=first.steps,
        fresh=fresh,
        processes=max(1, sum(bool(trace.sites) for trace in first.traces[0])),
        module_calls=sum(end.get("module_calls", 0) for end in ends),
        ops=first.ops,
        results=first.compared,
        phases_not_reached=tuple(phase for phase in _EXPECTED if stopped and phase not in first.phases),
        not_compared=tuple(dict.fromkeys(_not_compared(round))),
        account=account(round),
    )


def account(round: Round) -> Account:
    counts = sum((comparison.tally.counts for comparison in round.comparisons), Counter[tuple[Fate, str]]())
    examples = ChainMap(*(comparison.tally.examples for comparison in round.comparisons))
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
                blocks_pass=blocks_pass(fate, role),
            )
            for (fate, role), count in counts.items()
            if fate not in (Fate.EQUAL, Fate.DIFFERS)
        ),
    )


def unrecorded(round: Round) -> list[str]:
    return list(dict.fromkeys(command for comparison in round.comparisons for command in comparison.unrecorded))


def _not_compared(round: Round) -> Iterator[str]:
    yield from map(skipped_sentence, account(round).not_compared)
    yield from (f"the process `{command}`, which ran Python without the recorder" for command in unrecorded(round))
    yield from (note.fields["text"] for note in round.notes("not_compared"))
    if not round.differs and any(comparison.printed_differs for comparison in round.comparisons):
        yield "printed text, which differs between the runs"
    files = {shown_path(path) for comparison in round.comparisons for path in comparison.files_differ}
    if files and not round.differs:
        yield f"the text in {listing(sorted(files), 3)}, which differs between the runs"


def remarks(round: Round) -> list[str]:
    found = [note.fields["text"] for note in round.notes("remark")]
    if any(end.get("stopped") for end in summaries(round)):
        found.append(f"the program was stopped after step {round.plan.steps}; what it does later was not audited")
    if differing_roles(round) == {"read"} and (others := sorted(round.main.roles - READ_OR_SAVED)):
        found.append(
            f"every {' and '.join(others)} matched, and only values that the program reads differ; "
            "if those are timings or the like, add an `allow` entry"
        )
    found += _harmless_races(round)
    if not round.differs:
        varied = {
            row.module or "the model"
            for comparison in round.comparisons
            for row in comparison.layers.values()
            if any(stretch.status is Status.ORIGIN for stretch in row.history)
        }
        found += (f"values in `{module}` varied, but that never reached a result" for module in sorted(varied)[:5])
    return list(dict.fromkeys(found))


def carried_files(runner: Runner, round: Round) -> list[str]:
    if not runner.carried:
        return []
    files = listing([shown_path(path) for path in runner.carried], 3)
    how = (
        "and runs that all found them were compared"
        if round.plan.keep_files
        else "so others started from the original files"
    )
    advice = "`--restore-files` starts every run from the working folder as it was, and leaves it so"
    return [f"a later run read what an earlier one wrote ({files}), {how}; {advice}"]


def _harmless_races(round: Round) -> list[str]:
    """Ops that varied, or could have, in runs whose results agree."""
    origins = (origin for comparison in round.comparisons if not comparison.differs for origin in comparison.origins)
    varied = [
        _op_at(origin.site, round)
        for origin in origins
        if origin.symptom is Symptom.KERNEL or _is_telling(origin, round)
    ]
    notes = [] if round.differs else list(round.notes("provoked"))
    provoked = [(_op_at(site, round), fields["varied"]) for fields, site, _ in notes if site]
    varied += (op for op, did in provoked if did)
    steady = list(dict.fromkeys(op for op, _ in provoked if op not in varied))
    return [f"{op} varied, but that never reached a result" for op in varied] + [
        f"{op} repeated here, but it may vary with arguments like these" for op in steady[:5]
    ]


def _is_telling(origin: Origin, round: Round) -> bool:
    """A script has many harmless draws, as for weights that it then loads. A function has few."""
    return (
        not round.plan.script
        and origin.symptom in (Symptom.UNSEEDED, Symptom.ENTRY, Symptom.CONSTANT)
        and bool(origin.site.frame)
    )


def differing_roles(round: Round) -> set[str]:
    return {role for comparison in round.comparisons for role, _ in comparison.differences.first_steps}


def _op_at(site: Site, round: Round) -> str:
    """At the depth of layers, a backward op has no line of its own."""
    frame = site.frame if site.phase is not Phase.BACKWARD or round.plan.depth is Depth.OPS else None
    return f"`{short(site.op)}` " + (f"at {shown_path(frame.file)}:{frame.line}" if frame else f"in {site.phase}")
