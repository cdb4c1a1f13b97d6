"""Takes runs that differ, finds and proves their origins, and measures the differences."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from detaudit.causes.table import CAUSES, Cause
from detaudit.compare.round import Round
from detaudit.diagnose import zoom
from detaudit.diagnose.one_process import reclassify
from detaudit.diagnose.repro import with_repro
from detaudit.diagnose.runner import Runner
from detaudit.diagnose.search.loop import find_origins
from detaudit.diagnose.search.state import Search
from detaudit.diagnose.search.strategies.more_detail import PATIENCE
from detaudit.errors import RunError
from detaudit.findings import coverage, figures
from detaudit.findings.coverage import device_type
from detaudit.findings.drafts import Draft, drafts_of, layer_drafts
from detaudit.findings.suspects import Suspect, all_holds, guesses_of
from detaudit.report.model import Finding, Layer, Proof, Status
from detaudit.terms import READ_OR_SAVED, WRITTEN
from detaudit.trace.notes import FirstSeeding, Measured, Notes
from detaudit.trace.plan import Depth, HoldKind, MeasureRun, Plan, SearchRun, Zoom
from detaudit.trace.sites import Kind, Place

# A long job is measured for this many steps, from its first difference on.
STEPS_TO_MEASURE = 32


@dataclass(frozen=True, kw_only=True)
class SearchSettings:
    """The settings of a search for origins."""

    max_rounds: int
    # Scripts that reproduce a differing op are written to this folder.
    repro: Path | None
    # This returns whether all of the given findings are in the baseline.
    in_baseline: Callable[[Sequence[Finding]], bool]
    # All layers are measured, in both passes, which takes two further runs.
    measures_layers: bool


@dataclass
class Diagnosis:
    """What the experiments have established so far."""

    layers: list[Layer]
    first_step: int | None
    sizes: list[Measured] = field(default_factory=list)
    # A draft is a finding that the gate has yet to judge.
    drafts: list[Draft] = field(default_factory=list)
    # The runs are explained if they were identical with all origins held.
    explained: bool = False
    # This is set if the runs differed by layers, but were identical once their ops were recorded.
    quiet_in_depth: bool = False
    proof: Proof | None = None
    remarks: list[str] = field(default_factory=list)

    @property
    def findings(self) -> list[Finding]:
        return [draft.finding for draft in self.drafts]

    @classmethod
    def of(cls, first: Round) -> "Diagnosis":
        """Return what the first round shows without further runs."""
        return cls(*figures.layer_table(first), sizes=list(first.notes(Measured)))

    def guess(self, round: Round) -> None:
        """Replace the drafts with the origins that the round suggests, without any experiment."""
        notes = Notes()
        notes.add(round.notes(FirstSeeding))
        self.drafts = drafts_of(guesses_of(round), notes, device_type(round), explained=False)
        if self.drafts:
            self.layers = figures.only_named_origins(self.layers or figures.layer_table(round)[0], self.drafts)
        else:
            self.drafts = layer_drafts(self.layers, self.first_step)


class _Drafting:
    """Turns the suspects of a running search into findings. It implements the search's `Reporter`."""

    def __init__(self, runner: Runner, settings: SearchSettings, device: str) -> None:
        self._runner = runner
        self._settings = settings
        self._device = device

    def announce(self, suspects: list[Suspect], notes: Notes) -> None:
        self._runner.announcer.origins_found(self._findings(suspects, notes))

    def is_in_baseline(self, suspect: Suspect, notes: Notes) -> bool:
        return self._settings.in_baseline(self._findings([suspect], notes))

    def _findings(self, suspects: list[Suspect], notes: Notes) -> list[Finding]:
        return [draft.finding for draft in drafts_of(suspects, notes, self._device, explained=False)]


def diagnose(diagnosis: Diagnosis, runner: Runner, first: Round, settings: SearchSettings | None) -> None:
    """Add the origins of the differences in `first`, and measure them. With no inquiry, stop at the layers."""
    try:
        if settings:
            runner.sizes.measure(first)
            _find_origins(diagnosis, runner, first, settings)
        diagnosis.sizes = diagnosis.sizes or runner.sizes.measured
        at_first_step = [note for note in runner.sizes.measured if note.step == diagnosis.first_step]
        diagnosis.layers = figures.with_sizes(diagnosis.layers, at_first_step)
        has_tensors = not first.differing_roles <= WRITTEN
        is_accepted = settings is not None and diagnosis.explained and settings.in_baseline(diagnosis.findings)
        if has_tensors and not is_accepted and _lacks_figures(diagnosis, settings):
            _measure(diagnosis, runner, first)
    except RunError as error:
        diagnosis.remarks.append(f"the runs differ, but a further run failed: {error}")
    diagnosis.drafts = diagnosis.drafts or layer_drafts(diagnosis.layers, diagnosis.first_step)


def _lacks_figures(diagnosis: Diagnosis, settings: SearchSettings | None) -> bool:
    """Return whether further runs are needed, for sizes or for a layer table that has an origin to show."""
    if settings is None or settings.measures_layers or not diagnosis.sizes:
        return True
    return not diagnosis.layers and any(finding.module is not None for finding in diagnosis.findings)


def name_first(diagnosis: Diagnosis, runner: Runner, first: Round, *, deep: bool) -> None:
    """Name the first difference without a proof. With `deep`, record its ops if it cannot be named otherwise."""
    diagnosis.guess(first)
    unlocated = first.first_unlocated
    if not deep or unlocated is None or guesses_of(first):
        return
    step = unlocated.step if diagnosis.first_step is None else diagnosis.first_step
    plan = zoom.around(replace(first.plan, kind=SearchRun()), step)
    end = zoom.end_after(step) if first.is_long else None
    try:
        closer = runner.up_to("looking closer", plan, end)
    except RunError as error:
        diagnosis.remarks.append(f"the runs differ, but a further run failed: {error}")
        return
    if closer.differs and not closer.is_doubtful:
        diagnosis.guess(closer)


def _find_origins(diagnosis: Diagnosis, runner: Runner, first: Round, settings: SearchSettings) -> None:
    """Search for the origins. If the first round recorded only layers, repeat it with ops first."""
    plan = deep_plan(first, settings.repro)
    start = first
    if first.plan.records_layers:
        plan = replace(zoom.around(first.plan, diagnosis.first_step or 0), kind=plan.kind)
        start = runner.play("recording ops", plan, times=PATIENCE)
    if not start.differs:
        diagnosis.quiet_in_depth = True
        diagnosis.remarks.append(
            f"{start.runs} more runs, with every op recorded, showed no difference, so the verdict rests on the "
            "layers. A rare race may show with more --runs"
        )
        return
    search = search_from(diagnosis, runner, plan, start, settings)
    # A generator that was never seen to be seeded may simply have gone on from the last run.
    has_unseen_seed = any(hold.kind is HoldKind.SEED and isinstance(hold.place, Place) for hold in search.holds)
    is_from_python = any(CAUSES[finding.cause].may_be_leftover_state for finding in diagnosis.findings)
    if not runner.workload.fresh and (has_unseen_seed or is_from_python):
        diagnosis.remarks.append(runner.workload.leftover_state)


def deep_plan(first: Round, repro: Path | None) -> Plan:
    """Return the plan for a search, which is the first round's plan with ops recorded."""
    return zoom.with_ops(replace(first.plan, kind=SearchRun(repro=repro is not None)))


def search_from(diagnosis: Diagnosis, runner: Runner, plan: Plan, start: Round, settings: SearchSettings) -> Search:
    """Add the origins of the differences in `start` to the diagnosis, even if the search is interrupted."""
    search = Search(runner, plan, start, settings.max_rounds, _Drafting(runner, settings, device_type(start)))
    search.notes.add(start.notes(FirstSeeding))
    try:
        find_origins(search)
        reclassify(search, coverage.environment(start))
    finally:
        _add_findings(diagnosis, search, start, settings)
    return search


def _add_findings(diagnosis: Diagnosis, search: Search, start: Round, settings: SearchSettings) -> None:
    if not diagnosis.layers and search.first_with_ops:
        diagnosis.layers, diagnosis.first_step = figures.layer_table(search.first_with_ops)
    found = drafts_of(search.suspects, search.notes, device_type(start), search.explained)
    if settings.repro:
        found = [with_repro(draft, search.notes, settings.repro) for draft in found]
    diagnosis.drafts += [_placed_by_layers(draft, diagnosis.layers) for draft in found]
    diagnosis.explained = search.explained
    diagnosis.remarks += search.remarks
    held = [draft for draft in diagnosis.drafts if all_holds(draft.suspects)]
    diagnosis.proof = Proof(
        held=len(held),
        runs=search.last.runs,
        identical=search.last.identical,
        rounds=search.rounds,
        max_rounds=settings.max_rounds,
    )
    diagnosis.layers = figures.reconcile(diagnosis.layers, diagnosis.drafts, diagnosis.first_step, search.explained)


def _placed_by_layers(draft: Draft, layers: list[Layer]) -> Draft:
    """Assign a differing Python number among the results to the layer that returned it, since no op made it."""
    origins = [layer for layer in layers if layer.status is Status.ORIGIN]
    if len(origins) != 1 or not all(map(_is_returned_number, draft.suspects)):
        return draft
    (layer,) = origins
    placed = replace(
        draft.finding, model=layer.model, module=layer.module, module_type=layer.module_type, modules=(layer.module,)
    )
    return replace(draft, finding=placed, rows={(layer.model, layer.module, layer.phase): draft.finding.step or 0})


def _is_returned_number(suspect: Suspect) -> bool:
    site = suspect.origin.site
    return suspect.source is None and site.kind is Kind.RESULT and site.op not in READ_OR_SAVED


def _measure(diagnosis: Diagnosis, runner: Runner, first: Round) -> None:
    """Add the sizes of the differences. That takes further runs, since traces hold no values."""
    step = diagnosis.first_step or 0
    has_race = any(finding.cause is Cause.STREAM_RACE for finding in diagnosis.findings)
    end = step + STEPS_TO_MEASURE if first.is_long else None
    round = runner.up_to("measuring the differences", _measuring_plan(diagnosis, first, has_race=has_race), end)
    runner.discard(round)
    if not diagnosis.layers:
        layers, first_step = figures.layer_table(round)
        if first_step == step:
            diagnosis.layers = figures.reconcile(layers, diagnosis.drafts, step, diagnosis.explained)
    diagnosis.layers = figures.with_sizes(diagnosis.layers, round.notes(Measured))
    # Under a tolerance, the first round has already measured every result.
    if first.plan.tolerance is None:
        diagnosis.sizes = list(round.notes(Measured)) or diagnosis.sizes
    if round.differs:
        return
    why = "the runs made to measure the differences had none"
    if has_race:
        why = "measuring waits for the device, which hides a missing wait"
    diagnosis.remarks.append(f"{why}, so some figures are missing")


def _measuring_plan(diagnosis: Diagnosis, first: Round, *, has_race: bool) -> Plan:
    layers = None
    if diagnosis.layers:
        layers = frozenset((row.module, row.phase) for row in diagnosis.layers if row.status is not Status.IDENTICAL)
    # Recording by layers delays no stream, and cannot tell a library's own reads from results.
    needs_ops = has_race or first.differing_roles <= READ_OR_SAVED | WRITTEN
    depth = Depth.OPS if needs_ops else Depth.LAYERS
    steps = None
    if first.is_long and first.plan.zoom:
        start = diagnosis.first_step or 0
        steps = Zoom(first=False, steps=frozenset(range(start, start + STEPS_TO_MEASURE)))
    kind = MeasureRun(step=diagnosis.first_step, layers=layers)
    # These runs provoke faults if the first round did, since the difference may show only then.
    return replace(first.plan, kind=kind, depth=depth, provoke=first.plan.provoke or has_race, zoom=steps)
