"""Lists the sets of remedies that may cure some findings, least invasive first."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from detaudit.causes.edits import ONE_TASK
from detaudit.causes.table import CAUSES, Cause
from detaudit.findings.drafts import Draft
from detaudit.findings.suspects import Suspect
from detaudit.ops.known import Flag
from detaudit.ops.table import lookup
from detaudit.terms import Edit, Fix
from detaudit.trace.plan import Depth, Hold, HoldKind, Holds, Plan, TrialRun
from detaudit.trace.statements import Expression

# Each draft is known by its index among all drafts of the audit.
Drafts = dict[int, Draft]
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
    holds: Holds = frozenset()


def cured_by(remedies: Iterable[Remedy]) -> set[int]:
    return {index for remedy in remedies for index in remedy.cures}


def with_remedies(plan: Plan, remedies: Sequence[Remedy], held: Holds = frozenset()) -> Plan:
    """Return the plan of a trial that applies the remedies, and holds other origins with `held`."""
    holds = held.union(*(remedy.holds for remedy in remedies))
    depth = Depth.OPS if any(hold.needs_ops for hold in holds) else plan.depth
    code = tuple(remedy.code for remedy in remedies if remedy.code)
    edits = tuple(edit for remedy in remedies for edit in remedy.edits)
    return replace(plan, kind=TrialRun(code=code, edits=edits), depth=depth, holds=holds)


def candidates(drafts: Drafts, device: str) -> Iterator[list[Remedy]]:
    """Yield the sets of remedies to try. Those with edits to the user's lines come before those with holds."""
    choices = []
    for index, draft in drafts.items():
        for suspect in draft.suspects:
            if remedies := _own_remedies(suspect, draft, index):
                choices.append(remedies)
    preferred = tuple(remedies[0] for remedies in choices)
    fallback = tuple(remedies[-1] for remedies in choices)
    for own in dict.fromkeys([preferred, fallback]):
        uncured = {index: draft for index, draft in drafts.items() if index not in cured_by(own)}
        for general in _minimal_sets(uncured, device):
            yield [*own, *general]


def _own_remedies(suspect: Suspect, draft: Draft, index: int) -> list[Remedy]:
    """Return the suspect's own remedies, as far as it has them: an edit to its line, and then its hold."""
    cures = frozenset([index])
    remedies = []
    advice = draft.advice.get(suspect)
    if advice and advice.can_be_tried:
        remedies.append(Remedy(fix=advice.fix, cures=cures, code=advice.code, edits=advice.edits))
    fix_for = suspect.hypothesis.pattern.remedy
    if fix_for and suspect.holds:
        remedies.append(Remedy(fix=fix_for(suspect.origin), cures=cures, holds=suspect.holds))
    return remedies


def _minimal_sets(drafts: Drafts, device: str) -> list[tuple[Remedy, ...]]:
    """Return each set of general remedies that cures all these drafts, and has none to spare."""
    remedies = [remedy for remedy in _general_remedies(drafts, device) if remedy.cures]

    def suffices(chosen: Sequence[Remedy]) -> bool:
        return cured_by(chosen) == drafts.keys()

    def has_spare(chosen: tuple[Remedy, ...]) -> bool:
        return any(suffices(chosen[:index] + chosen[index + 1 :]) for index in range(len(chosen)))

    def invasiveness(chosen: Sequence[Remedy]) -> list[int]:
        """A set is as invasive as its most invasive remedy, and then as its next."""
        return [remedies.index(remedy) for remedy in reversed(chosen)]

    minimal = []
    for size in range(len(remedies) + 1):
        subsets = itertools.combinations(remedies, size)
        minimal += [subset for subset in subsets if suffices(subset) and not has_spare(subset)]
    return sorted(minimal, key=invasiveness)


def _general_remedies(drafts: Drafts, device: str) -> Iterator[Remedy]:
    """Yield the remedies that act on the whole program, least invasive first."""
    ops = {index: draft.finding.op or "" for index, draft in drafts.items()}
    rows = {index: draft.known or lookup(ops[index], device) for index, draft in drafts.items()}
    racing = [index for index, draft in drafts.items() if CAUSES[draft.finding.cause].races]
    if device == "cuda":
        in_cudnn = [index for index, op in ops.items() if "convolution" in op or "_rnn" in op]
        yield _at_start_up("Make cuDNN choose the same deterministic kernels each time.", _CUDNN, in_cudnn, device)
        in_attention = [index for index, op in ops.items() if "attention" in op]
        yield _at_start_up("Use the math backend for attention.", _ATTENTION, in_attention, device)

    ignore_flag = {index for index, row in rows.items() if row and row.flag is not Flag.SWITCHES}
    switched = [index for index in racing if index not in ignore_flag]
    yield _at_start_up("Switch torch to its deterministic algorithms.", _STRICT, switched, device)

    drop_ins = {index: row.drop_in for index, row in rows.items() if row and row.drop_in}
    code = f"import detaudit.fixes\ndetaudit.fixes.apply(only={sorted(set(drop_ins.values()))!r})"
    yield _at_start_up("Replace the ops with detaudit's drop-ins.", code, drop_ins, device=None)

    in_extension = frozenset(index for index in racing if drafts[index].finding.cause is Cause.EXTENSION)
    yield Remedy(fix=ONE_TASK, cures=in_extension, holds=frozenset([Hold(HoldKind.SERIAL)]))
    if device == "cpu":
        yield _at_start_up("Run torch on one thread.", "torch.set_num_threads(1)", racing, device)


def _at_start_up(summary: str, code: str, cures: Iterable[int], device: str | None) -> Remedy:
    """Return a remedy that runs some lines first. `device` is the only one on which it is known to work."""
    fix = Fix(summary=summary, device=device, edits=(Edit(where=_AFTER_FLAGS, code=code),))
    return Remedy(fix=fix, cures=frozenset(cures), code=code)
