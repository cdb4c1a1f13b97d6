"""Sums up what a round looked at, and under which conditions."""

from typing import Any

from detaudit.diagnose.findings import shown_path
from detaudit.diagnose.origin import Origin, Sign
from detaudit.diagnose.rounds import Round
from detaudit.diagnose.sentences import short
from detaudit.record.plan import Depth
from detaudit.report.model import Coverage, Phase, Status
from detaudit.trace.events import ESCAPED_ROLES, Site

_EXPECTED = (Phase.FORWARD, Phase.BACKWARD, Phase.OPTIMIZER)


def summaries(round: Round, run: int = 0) -> list[dict[str, Any]]:
    """The closing note of each process of one run, that of the process which did the most coming first."""
    ends = [note.fields for note in round.comparisons[0].notes("end", (run,))]
    return sorted(ends, key=lambda end: -end.get("module_calls", -1))


def environment(round: Round, run: int = 0) -> dict[str, str]:
    notes = [note.fields for note in round.comparisons[0].notes("environment", (run,))]
    found = [fields["environment"] for fields in summaries(round, run) + notes if "environment" in fields]
    return {str(name): str(value) for name, value in found[0].items()} if found else {}


def coverage(round: Round, fresh: bool) -> Coverage:
    first, ends = round.comparisons[0], summaries(round)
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
        not_compared=tuple(dict.fromkeys(note.fields["text"] for note in round.notes("not_compared"))),
    )


def remarks(round: Round) -> list[str]:
    found = [note.fields["text"] for note in round.notes("remark")]
    if any(end.get("stopped") for end in summaries(round)):
        found.append(f"the program was stopped after step {round.plan.steps}; what it does later was not audited")
    if differing_roles(round) == {"read"} and (others := sorted(round.comparisons[0].roles - ESCAPED_ROLES)):
        found.append(
            f"every {' and '.join(others)} matched, and only values that the program reads differ; "
            "if those are timings or the like, add an `allow` entry"
        )
    found += _harmless_races(round)
    for comparison in round.comparisons:
        if count := comparison.unpaired["output"]:
            found.append(f"{count} model outputs had no counterpart in the other run, and were not compared")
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
    """Ops that varied, or could have, in runs whose results agree."""
    origins = (origin for comparison in round.comparisons if not comparison.differs for origin in comparison.origins)
    varied = [
        _op_at(origin.site, round) for origin in origins if origin.sign is Sign.KERNEL or _is_telling(origin, round)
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
        not round.plan.script and origin.sign in (Sign.UNSEEDED, Sign.ENTRY, Sign.CONSTANT) and bool(origin.site.frame)
    )


def differing_roles(round: Round) -> set[str]:
    return {role for comparison in round.comparisons for role, _ in comparison.differences.first_steps}


def _op_at(site: Site, round: Round) -> str:
    """At the depth of layers, a backward op has no line of its own."""
    frame = site.frame if site.phase is not Phase.BACKWARD or round.plan.depth is Depth.OPS else None
    return f"`{short(site.op)}` " + (f"at {shown_path(frame.file)}:{frame.line}" if frame else f"in {site.phase}")
