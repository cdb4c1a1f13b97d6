"""The investigation of two setups: see that each side repeats, line them up, and find where they first differ.

The first run of each side only notes fingerprints. If those differ, one side is run again to save its tensors, and the
other to compare with them. These runs also show whether each side repeats. The search starts from their comparison.

Output that holds times repeats only under the first run's clock. The search's runs in float64 are given that clock, so
this is settled after the search.
"""

from collections.abc import Sequence
from dataclasses import replace

from detaudit.audit import Investigation, Options, judge
from detaudit.diagnose.runner import Runner
from detaudit.errors import RunError
from detaudit.findings.observations import Observations
from detaudit.one_setup import OneSetup
from detaudit.report.model import Finding, Unfinished, Variation, Verdict
from detaudit.terms import Role
from detaudit.trace.sides import SideRun, Variant
from detaudit.vary.align import Alignment, align
from detaudit.vary.compiled import search_compiled
from detaudit.vary.describe import SidesDescription
from detaudit.vary.experiments import PLAIN, WITH_GRADIENTS, Experiments, SideOutcome
from detaudit.vary.output.setting import VariedSetting
from detaudit.vary.records import SideRecord
from detaudit.vary.repeats import do_tensors_repeat, does_replay_agree, is_like_first_run, may_output_repeat
from detaudit.vary.search import search
from detaudit.vary.sides import Side, Sides
from detaudit.vary.written import OutputOutcome, judge_output


class TwoSetups(Investigation):
    """Compares the runner's workload with a variant of it."""

    def __init__(self, runner: Runner, options: Options, variant: Variant, command: Sequence[str] = ()) -> None:
        """`command` is a script's, on the first side."""
        super().__init__(runner, options)
        self._command = command
        self._sides = Sides(runner, variant, options.tolerance)
        # This is set once both sides' tensors are known to repeat. The search adds to the outcome.
        self._compared: tuple[Alignment, SideOutcome] | None = None
        self._output = OutputOutcome()
        # While this is set, the audit is about a side that does not repeat, and not about the two sides.
        self._unsteady: tuple[Side, OneSetup] | None = None
        # These findings of a side that does not repeat are all allowed.
        self._allowed_noise: list[Finding] = []

    def repeat(self) -> None:
        sides = self._sides
        for side in sides.both:
            sides.begin(side)
        try:
            alignment = align(sides.first.first_run, sides.variant.first_run, sides.plan)
        except RunError:
            # An unseeded side has no step in common with any run, so first see whether each side repeats.
            if self._may_sides_repeat() and self._do_replays_agree():
                raise
            return
        outcome = self._compare_values(alignment)
        if self._may_sides_repeat():
            self._compared = alignment, outcome

    def _compare_values(self, alignment: Alignment) -> SideOutcome:
        """Compare the tensors of the sides in the steps from the first whose fingerprints differ, if there is one."""
        sides = self._sides
        first_run = sides.first.first_run
        task = replace(alignment.task(sides.plain_task), float64_from_start=not first_run.main.calls)
        if not alignment.differing:
            return SideOutcome(task=task, saved=first_run, compared=SideRecord())
        if alignment.needs_swap:
            sides.swap()
        task = replace(task, values=PLAIN, layers=sides.change.key != "compile")
        has_gradients = self._save_with_gradients(task)
        if sides.saving.repeats:
            task = replace(task, values=WITH_GRADIENTS)
        else:
            sides.repeat(sides.saving, task)
        saved = sides.saving.repeats[0]
        task = replace(task, steps=range(task.steps.start, saved.full_at or task.steps.stop))
        compared = sides.repeat(sides.comparing, replace(task, offset=alignment.offset))
        return SideOutcome(
            task=task, saved=saved, compared=compared, has_gradients=has_gradients, full_at=saved.full_at
        )

    def _save_with_gradients(self, task: SideRun) -> bool:
        """Make the search's run that saves gradients, in the hope that it is a repeat too. Return whether it has them.

        To see a module's gradients can change the order in which autograd adds them up. The run is then no repeat.
        """
        sides = self._sides
        side = sides.saving
        has_backward = Role.GRADIENT in side.first_run.main.counts
        # A variant that needs the first side's files is best run right after the search's own run of that side.
        if not (has_backward and task.layers) or sides.variant_needs_first_files:
            return False
        saved = sides.repeat(side, replace(task, values=WITH_GRADIENTS, gradients=True))
        has_all_steps = saved.full_at is None
        if not (has_all_steps and is_like_first_run(side, saved)):
            side.repeats.pop()
        return has_all_steps

    def _may_sides_repeat(self) -> bool:
        """Make the runs that each side lacks, and return whether both repeat, but for allowed origins and replays."""
        sides = self._sides
        while len(sides.first.repeats) + 1 < self.runner.runs:
            for side in sides.both:
                sides.repeat(side, sides.plain_task)
        for side in sides.both:
            repeats = do_tensors_repeat(side) and may_output_repeat(sides, side)
            if not repeats and not self._passes_alone(side):
                return False
        return True

    def _do_replays_agree(self, in_float64: tuple[SideRecord, SideRecord] | None = None) -> bool:
        """Return whether the sides that await a replay repeat, but for allowed origins."""
        sides = self._sides
        replayed = dict(zip((sides.saving, sides.comparing), in_float64 or (), strict=False))
        for side in sides.both:
            repeats = not side.awaits_replay or does_replay_agree(sides, side, replayed.get(side))
            if not repeats and not self._passes_alone(side):
                return False
        return True

    def _passes_alone(self, side: Side) -> bool:
        """Investigate a side whose runs differ from each other, and return whether those differences are accepted."""
        alone = OneSetup(self._sides.runner_for_audit_of(side), self.options)
        self._unsteady = side, alone
        alone.repeat()
        alone.explain()
        report = judge(alone.observations(), self.options.policy)
        if report.verdict not in (Verdict.IDENTICAL, Verdict.TOLERATED):
            return False
        self._unsteady = None
        if report.verdict is Verdict.IDENTICAL:
            raise RunError(
                f"two runs of the {side.name} differed, but no more did when that was audited; try more --runs"
            )
        known_places = {finding.place for finding in self._allowed_noise}
        self._allowed_noise += [finding for finding in report.findings if finding.place not in known_places]
        return True

    def explain(self) -> None:
        if self._compared is None:
            return
        sides = self._sides
        alignment, outcome = self._compared
        try:
            self._search(alignment, outcome)
        except RunError:
            # A side that does not repeat is the better answer, and may be why the search has failed.
            if self._do_replays_agree():
                raise
            return
        if self._do_replays_agree(outcome.in_float64) and sides.plan.follows_io:
            setting = VariedSetting(sides.change, self._command, sides.plan.setup.user_paths)
            self._output = judge_output(sides, alignment, outcome, setting)

    def _search(self, alignment: Alignment, outcome: SideOutcome) -> None:
        if not outcome.compared.differing:
            return
        experiments = Experiments(self._sides, self._task_of_search(outcome), alignment.offset, outcome)
        if self._sides.change.key == "compile":
            search_compiled(experiments)
        else:
            search(experiments)

    def _task_of_search(self, outcome: SideOutcome) -> SideRun:
        """Return the task of the first comparison, less the generators that differ between the runs of one side."""
        unseeded = set()
        for side in self._sides.both:
            repeated = side.repeats[0].main.generators
            for name, state in side.first_run.main.generators.items():
                if state != repeated.get(name):
                    unseeded.add(name)
        return replace(outcome.task, unseeded=frozenset(unseeded))

    def observations(self, unfinished: Unfinished | None = None) -> Observations:
        variation = Variation(change=self._sides.change.text)
        if self._unsteady:
            side, alone = self._unsteady
            name = "first" if side is self._sides.first else "variant"
            return replace(alone.observations(unfinished), vary=replace(variation, unsteady=name))
        if self._compared is None:
            observed = Observations(runs=self.runner.runs, vary=variation)
        else:
            alignment, outcome = self._compared
            description = SidesDescription(self._sides, alignment, outcome, self._output, self.options.policy)
            observed = description.observations(self._allowed_noise)
        return replace(observed, how_far=" before the answer")
