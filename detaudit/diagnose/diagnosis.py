"""Goes from runs that differ to their origins, with the proof."""

import shutil
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from detaudit.causes.origin import Symptom
from detaudit.causes.wording import short
from detaudit.compare.comparison import Note
from detaudit.diagnose.runner import Round, Runner
from detaudit.diagnose.search import Search
from detaudit.errors import DetauditError, RunError
from detaudit.files import shown_path
from detaudit.findings import coverage, figures
from detaudit.findings.drafts import Draft, drafts, layer_drafts
from detaudit.report.model import Layer, Proof, Status
from detaudit.terms import Cause
from detaudit.trace.events import READ_OR_SAVED, Kind
from detaudit.trace.plan import Depth, HoldKind, Keep, Plan

PATIENCE = 3  # times the runs, to see again with ops what was seen with layers
_CHOSEN_ONCE = (Symptom.KERNEL, Symptom.OPAQUE, Symptom.UNSEEN_WRITE)


@dataclass
class Diagnosis:
    layers: list[Layer]
    first_step: int | None
    sizes: list[Note] = field(default_factory=list)
    drafts: list[Draft] = field(default_factory=list)
    explained: bool = False
    quiet_in_depth: bool = False  # the runs were identical once their ops were recorded
    proof: Proof | None = None
    remarks: list[str] = field(default_factory=list)


def diagnose(runner: Runner, first: Round, *, deep: bool, max_rounds: int, repro: Path | None) -> Diagnosis:
    diagnosis = Diagnosis(*figures.layer_table(first), sizes=list(first.notes("size")))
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


def device_type(round: Round) -> str:
    return coverage.environment(round).get("device", "cpu").partition(",")[0].partition(":")[0]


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
    unseen = any(hold.kind is HoldKind.SEED and hold.needs_ops for hold in search.holds)
    causes = {draft.finding.cause for draft in diagnosis.drafts}
    if not runner.workload.fresh and (unseen or causes & {Cause.OUTSIDE_INPUT, Cause.OP_ORDER}):
        diagnosis.remarks.append(runner.workload.leftover_state)


def deep_plan(first: Round, repro: Path | None) -> Plan:
    return replace(first.plan, depth=Depth.OPS, provoke=True, keep=Keep.FINAL, tolerance=None, repro=repro is not None)


def search_from(
    diagnosis: Diagnosis, runner: Runner, plan: Plan, start: Round, max_rounds: int, repro: Path | None
) -> Search:
    """Add to the diagnosis the origins of the differences in `start`."""
    search = Search(runner, plan, start, max_rounds)
    search.run()
    notes = [*search.notes, *start.notes("seeded")]
    tuned = _tuned_places(runner, search, coverage.environment(start))
    found = drafts(search.suspects, notes, device_type(start), search.explained, tuned)
    found = [_with_repro(draft, notes, repro) if repro else draft for draft in found]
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
    """A Python number among the results passes through no op, but the layers saw which module returned it."""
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
    """Traces hold no values, so the figures come from runs made for the purpose."""
    wanted = tuple((row.module, row.phase) for row in diagnosis.layers if row.status is not Status.IDENTICAL)
    depth = Depth.OPS if coverage.differing_roles(first) <= READ_OR_SAVED else Depth.LAYERS  # layers see neither
    plan = replace(first.plan, depth=depth, keep=Keep.SAMPLED, tolerance=None)
    # Provoking again is the likeliest way to see again what only that brought out.
    plan = replace(plan, keep_step=diagnosis.first_step, keep_layers=wanted)
    round = runner.play("measuring the differences", plan)
    runner.discard(round)
    diagnosis.layers = figures.with_sizes(diagnosis.layers, round.notes("size"))
    if first.plan.keep is not Keep.ALL:
        diagnosis.sizes = list(round.notes("size")) or diagnosis.sizes
    if not round.differs:
        diagnosis.remarks.append("the runs made to measure the differences had none, so some figures are missing")


def _tuned_places(runner: Runner, search: Search, environment: dict[str, str]) -> set[str]:
    """A race also shows within one process. A choice made once in each process does not."""
    places = {suspect.origin.site.place for suspect in search.suspects if suspect.origin.symptom in _CHOSEN_ONCE}
    repeated = [note for note in search.notes if "steady" in note.fields]
    places &= _places(note for note in search.notes if "size" in note.fields)
    places -= _places(note for note in repeated if not note.fields["steady"])
    workload = runner.workload
    if not workload.fresh or not places:
        return set()
    if search.plan.script:
        benchmarked = environment.get("cudnn.benchmark") == "true"
        return places & _places(
            note for note in repeated if benchmarked and note.site and "convolution" in note.site.op
        )
    plan: Plan = replace(
        search.plan, holds=tuple(sorted({*search.holds, *search.plan.holds})), reload=False, one_process=True
    )
    try:
        return places - _places(runner.play("repeating within one process", plan, until=lambda _: False).notes("pin"))
    except DetauditError:  # the model may not even load twice in one process
        return set()


def _places(notes: Iterable[Note]) -> set[str]:
    return {note.site.place for note in notes if note.site}


def _with_repro(draft: Draft, notes: list[Note], folder: Path) -> Draft:
    finding, places = draft.finding, {suspect.origin.site.place for suspect in draft.suspects}
    saved = [Path(n.fields["path"]) for n in notes if "path" in n.fields and n.site and n.site.place in places]
    saved = [path for path in saved if path.exists()]
    if finding.cause is not Cause.KERNEL or not saved:
        return draft
    name = f"repro_{short(finding.op or '').strip('_').replace('.', '_')}_{finding.phase}_{finding.line or 0}"
    stems = (folder / (f"{name}_{count}" if count > 1 else name) for count in range(1, 10_000))
    stem = next(stem for stem in stems if not any(stem.with_suffix(suffix).exists() for suffix in (".py", ".pt")))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for suffix in (".pt", ".py"):
            shutil.copyfile(saved[-1].with_suffix(suffix), stem.with_suffix(suffix))
    except OSError as error:
        raise DetauditError(f"cannot write to {folder}: {error.strerror}") from None
    return replace(draft, finding=replace(finding, repro=shown_path(str(stem.absolute().with_suffix(".py")))))
