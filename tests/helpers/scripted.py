"""A runner that starts nothing. It answers each plan from a script of faults, so that the search is tested at once."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

from detaudit.causes.origin import Origin, Symptom
from detaudit.causes.table import holds_of
from detaudit.compare.comparison import Comparison
from detaudit.compare.round import Round
from detaudit.diagnose.search.loop import find_origins
from detaudit.diagnose.search.state import Search
from detaudit.errors import RunError
from detaudit.terms import Frame, Phase, Role
from detaudit.trace.notes import Notes, Pinned
from detaudit.trace.plan import Depth, HoldKind, LineRun, Plan, SearchRun
from detaudit.trace.sites import Kind, Seeded, Seeding, Site

NOWHERE = Path("/no/such/folder")


@dataclass(eq=False)
class Fault:
    """One difference that a scripted program shows, on a line of its own."""

    line: int
    symptom: Symptom = Symptom.KERNEL
    # The comparison follows the difference to a result through tensors.
    relevant: bool = True
    # It cannot be seen while this other fault acts, since its own inputs then differ.
    behind: "Fault | None" = None
    # It only passes on the difference of this other fault, which reaches it outside torch.
    echo_of: "Fault | None" = None
    # It stops under a plan for which this returns true. By default, that takes the holds of its symptom.
    stops_under: Callable[[Plan], bool] | None = None

    def origin(self):
        frame = Frame(file="train.py", line=self.line, user=True)
        is_draw = self.symptom in (Symptom.UNSEEDED, Symptom.RESEEDED)
        seeding = Seeding(family="numpy", how=Seeded.ENTROPY, call="default_rng", stack=(frame,)) if is_draw else None
        kind = Kind.DRAW if is_draw else Kind.OP
        site = Site(kind=kind, op="aten.add", phase=Phase.FORWARD, stack=(frame,), seeding=seeding)
        origin = Origin(symptom=self.symptom, site=site, step=0, position=self.line, process="main")
        origin.relevant = self.relevant
        origin.first_draw = site if is_draw else None
        return origin

    def is_held(self, plan):
        holds = holds_of(self.origin())
        return bool(holds) and holds <= plan.holds

    def would_act(self, plan):
        """Return whether the value differs before any hold of its own replaces it."""
        if self.echo_of:
            return self.echo_of.acts(plan)
        return not (self.stops_under and self.stops_under(plan))

    def acts(self, plan):
        resists_its_hold = self.stops_under is not None and self.symptom.is_direct
        return self.would_act(plan) and (resists_its_hold or not self.is_held(plan))


@dataclass
class ScriptedRunner:
    """Stands in for `Runner`. `purposes` lists the rounds that it was asked to play."""

    faults: list[Fault]
    # A round with this purpose fails, or is interrupted, with `failure`.
    fails_at: str | None = None
    failure: BaseException = field(default_factory=lambda: RunError("the program crashed"))
    runs: int = 3
    purposes: list[str] = field(default_factory=list)
    workload: SimpleNamespace = field(default_factory=lambda: SimpleNamespace(fresh=True, written=None, plan=Plan()))

    def play(self, purpose, plan, until=None, times=1):
        return self.complete(self.look(purpose, plan), purpose, times=times)

    def look(self, purpose, plan):
        self.purposes.append(purpose)
        if purpose == self.fails_at:
            raise self.failure
        return Round(plan, NOWHERE)

    def extend(self, round, purpose):
        round.comparisons.append(self._compare(round.plan))

    def lacks_runs(self, round, times=1):
        return round.runs < self.runs * times

    def complete(self, round, purpose, times=1):
        while self.lacks_runs(round, times):
            self.extend(round, purpose)
        return round

    def up_to(self, purpose, plan, steps):
        return self.play(purpose, plan)

    def against(self, round, purpose, plan, **options):
        """Make one run. It differs from the round's first if it has another hash seed, and a fault depends on that."""
        seeds = {hold for hold in plan.holds if hold.kind is HoldKind.HASH_SEED} - round.plan.holds
        unseeded = frozenset(hold for hold in plan.holds if hold.kind is not HoldKind.HASH_SEED)
        return self._compare(Plan(holds=unseeded) if seeds else plan)

    def begin(self, purpose, plan, **options):
        assert isinstance(plan.kind, LineRun)
        raise RunError("a scripted program has no lines")

    def discard(self, round):
        pass

    def _compare(self, plan):
        acting = [fault for fault in self.faults if fault.acts(plan)]
        comparison = Comparison(differs_for_sure=True)
        comparison.origins = [fault.origin() for fault in acting if fault.behind not in acting]
        if any(fault.relevant for fault in acting):
            comparison.differences.first_steps[Role.OUTPUT, ""] = 0
        replaced = [fault for fault in self.faults if fault.would_act(plan) and fault.is_held(plan)]
        notes = Notes()
        notes.add(Pinned(site=fault.origin().site, step=0, size=None, sure=True) for fault in replaced)
        comparison.traces[1].append(SimpleNamespace(notes=notes, end=None))
        return comparison


@dataclass
class Listener:
    """Stands in for the code that words findings. The baseline has the origins on the lines in `baseline`."""

    baseline: tuple[int, ...] = ()
    announced: list[int] = field(default_factory=list)

    def announce(self, suspects, notes):
        self.announced += [line_of(suspect) for suspect in suspects if line_of(suspect) not in self.announced]

    def is_in_baseline(self, suspect, notes):
        return line_of(suspect) in self.baseline


def line_of(suspect):
    return suspect.origin.site.frame.line


def prepared(runner, *, max_rounds=10, listener=None):
    """Return a search that starts from a first round of the runner's program."""
    plan = Plan(kind=SearchRun(), depth=Depth.OPS)
    start = runner.play("comparing", plan)
    runner.purposes.clear()
    return Search(runner, plan, start, max_rounds, listener or Listener())


def searched(runner, **options):
    search = prepared(runner, **options)
    find_origins(search)
    return search


def named(search):
    """Return the line and the cause of each suspect."""
    return [(line_of(suspect), suspect.hypothesis.cause) for suspect in search.suspects]
