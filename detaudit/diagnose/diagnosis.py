"""Goes from runs that differ to their origins, with the proof."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from detaudit.causes.table import Cause
from detaudit.compare.round import Round
from detaudit.diagnose.one_process import reclassify
from detaudit.diagnose.repro import with_repro
from detaudit.diagnose.runner import Runner
from detaudit.diagnose.search import Search
from detaudit.errors import RunError
from detaudit.findings import coverage, figures
from detaudit.findings.coverage import device_type
from detaudit.findings.drafts import Draft, drafts_of, layer_drafts
from detaudit.report.model import Layer, Proof, Status
from detaudit.terms import READ_OR_SAVED
from detaudit.trace.notes import FirstSeeding, Measured
from detaudit.trace.plan import Depth, HoldKind, MeasureRun, Plan, SearchRun
from detaudit.trace.sites import Kind, Place

PATIENCE = 3  # times the runs, to see again with ops what was seen with layers


@dataclass
class Diagnosis:
    """What the experiments have established so far."""

    layers: list[Layer]
    first_step: int | None
    sizes: list[Measured] = field(default_factory=list)
    drafts: list[Draft] = field(default_factory=list)
    explained: bool = False
    quiet_in_depth: bool = False  # the runs were identical once their ops were recorded
    proof: Proof | None = None
    remarks: list[str] = field(default_factory=list)


def diagnose(runner: Runner, first: Round, *, deep: bool, max_rounds: int, repro: Path | None) -> Diagnosis:
    """Find the origins of the differences in `first`, and measure them. Without `deep`, stop at the layers."""
    diagnosis = Diagnosis(*figures.layer_table(first), sizes=list(first.notes(Measured)))
    if not first.differs:
        return diagnosis
    try:
        if deep:
            _find_origins(diagnosis, runner, first, max_rounds, repro)
        _measure(diagnosis, runner, first)
    except RunError as error:
        diagnosis.remarks.append(f"the runs differ, but a further run failed: {error}")
    diagnosis.drafts = diagnosis.drafts or layer_drafts(diagnosis.layers, diagnosis.first_step)
    return diagnosis


def _find_origins(diagnosis: Diagnosis, runner: Runner, first: Round, max_rounds: int, repro: Path | None) -> None:
    plan = deep_plan(first, repro)
    start = first if first.plan.depth is Depth.OPS else runner.play("recording ops", plan, times=PATIENCE)
    if not start.differs:
        diagnosis.quiet_in_depth = True
        diagnosis.remarks.append(
            f"{start.runs} more runs, with every op recorded, showed no difference, so the verdict rests on the "
            "layers. A rare race may show with more --runs"
        )
        return
    search = search_from(diagnosis, runner, plan, start, max_rounds, repro)
    # A generator that was never seen to be seeded may simply have gone on from the last run.
    unseen = any(hold.kind is HoldKind.SEED and isinstance(hold.place, Place) for hold in search.holds)
    causes = {draft.finding.cause for draft in diagnosis.drafts}
    if not runner.workload.fresh and (unseen or causes & {Cause.OUTSIDE_INPUT, Cause.OP_ORDER}):
        diagnosis.remarks.append(runner.workload.leftover_state)


def deep_plan(first: Round, repro: Path | None) -> Plan:
    """The plan of a search."""
    return replace(first.plan, kind=SearchRun(repro=repro is not None), depth=Depth.OPS, provoke=True)


def search_from(
    diagnosis: Diagnosis, runner: Runner, plan: Plan, start: Round, max_rounds: int, repro: Path | None
) -> Search:
    """Add to the diagnosis the origins of the differences in `start`."""
    search = Search(runner, plan, start, max_rounds)
    search.run()
    search.notes.add(start.notes(FirstSeeding))
    reclassify(search, coverage.environment(start))
    found = drafts_of(search.suspects, search.notes, device_type(start), search.explained)
    found = [with_repro(draft, search.notes, repro) if repro else draft for draft in found]
    diagnosis.drafts += [_placed_by_layers(draft, diagnosis.layers) for draft in found]
    diagnosis.explained = search.explained
    diagnosis.remarks += search.remarks
    held = sum(any(suspect.holds for suspect in draft.suspects) for draft in diagnosis.drafts)
    last = search.last
    diagnosis.proof = Proof(
        held=held, runs=last.runs, identical=last.identical, rounds=search.played, max_rounds=max_rounds
    )
    diagnosis.layers = figures.reconcile(diagnosis.layers, diagnosis.drafts, diagnosis.first_step, search.explained)
    return search


def _placed_by_layers(draft: Draft, layers: list[Layer]) -> Draft:
    """Give a differing Python number among the results, which passes through no op, to the layer that returned it."""
    origins = [layer for layer in layers if layer.status is Status.ORIGIN]
    if len(origins) != 1 or any(
        s.origin.site.kind is not Kind.RESULT or s.origin.site.op in READ_OR_SAVED for s in draft.suspects
    ):
        return draft
    (layer,) = origins
    placed = replace(
        draft.finding, model=layer.model, module=layer.module, module_type=layer.module_type, modules=(layer.module,)
    )
    return replace(draft, finding=placed, rows={(layer.model, layer.module, layer.phase): draft.finding.step or 0})


def _measure(diagnosis: Diagnosis, runner: Runner, first: Round) -> None:
    """Add the sizes of the differences, from runs made for the purpose, since traces hold no values."""
    wanted = frozenset((row.module, row.phase) for row in diagnosis.layers if row.status is not Status.IDENTICAL)
    # Layers see no reads or saves, and delay nothing.
    raced = any(draft.finding.cause is Cause.STREAM_RACE for draft in diagnosis.drafts)
    depth = Depth.OPS if raced or first.differing_roles <= READ_OR_SAVED else Depth.LAYERS
    # It provokes if the first round did, which is the likeliest way to see again what only that brought out.
    kind = MeasureRun(step=diagnosis.first_step, layers=wanted)
    plan = replace(first.plan, kind=kind, depth=depth, provoke=first.plan.provoke or raced)
    round = runner.play("measuring the differences", plan)
    runner.discard(round)
    diagnosis.layers = figures.with_sizes(diagnosis.layers, round.notes(Measured))
    if first.plan.tolerance is None:  # or else every result has been measured already
        diagnosis.sizes = list(round.notes(Measured)) or diagnosis.sizes
    if not round.differs:
        why = "measuring waits for the device, which hides a missing wait"
        why = why if raced else "the runs made to measure the differences had none"
        diagnosis.remarks.append(f"{why}, so some figures are missing")
