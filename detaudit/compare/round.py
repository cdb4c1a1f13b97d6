"""A round is a number of runs under one plan, each compared with the first."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from detaudit.causes.origin import Mismatch, Origin
from detaudit.compare.comparison import Comparison
from detaudit.terms import Role
from detaudit.trace.notes import End, N
from detaudit.trace.plan import AllowedOutput, Holds, Plan
from detaudit.trace.reader import Trace
from detaudit.trace.sites import Kind
from detaudit.written.record import Written


@dataclass(eq=False)
class Round:
    """The comparisons of each later run with the first, and what they show together."""

    plan: Plan
    folder: Path
    comparisons: list[Comparison] = field(default_factory=list)
    # The first run printed and wrote this.
    written: Written | None = None
    # Something that is printed or written has been seen to follow the clock.
    has_labels: bool = False
    # The first run's closing notes are known before any comparison is made.
    first_ends: list[End] = field(default_factory=list)
    # One run was left the files of the run before it.
    tried_warm: bool = False
    # The first run was made under this plan. It is another than `plan` if that run is borrowed from an earlier round.
    first_plan: Plan = field(default_factory=Plan)
    is_borrowed: bool = False
    # These holds of the plan give the values that the first run has kept, since that was made without them.
    added: Holds = frozenset()
    # The first run has kept all that these holds need. This is None until it is looked up.
    kept_holds: Holds | None = None
    # The first run had this hash seed, if the auditor chose it.
    hash_seed: int | None = None

    @property
    def runs(self) -> int:
        return len(self.comparisons) + 1

    @property
    def clock(self) -> Path:
        """The folder that has the first run's clock readings."""
        return self.folder / "store" / "clock"

    @property
    def reads_clock(self) -> bool:
        return self.written is not None and any(self.clock.glob("*"))

    @property
    def awaits_replay(self) -> bool:
        """Whether a run with the first run's clock is needed to tell if the runs differ."""
        # If only a warm run's output is known to differ, it is still open whether that of the others does.
        for comparison in self.comparisons:
            if comparison.differs and not (comparison.warm and comparison.differs_only_written):
                return False
        return any(comparison.is_unsettled for comparison in self.comparisons)

    @property
    def differs_only_written(self) -> bool:
        return self.differs and all(comparison.differs_only_written for comparison in self.informative)

    @property
    def only_files(self) -> tuple[str, ...]:
        """The files that differ, if no tensor and no printed line does."""
        if _differing_roles(self.informative) != {Role.FILE}:
            return ()
        return tuple(dict.fromkeys(mismatch.name for mismatch in self._mismatches()))

    @property
    def only_mismatch(self) -> Mismatch | None:
        """The difference in the output, if one file or one printing line is all that differs."""
        mismatches = self._mismatches()
        places = {mismatch.site.place for mismatch in mismatches}
        if self.differs_only_written and len(places) == 1:
            return mismatches[-1]
        return None

    def _mismatches(self) -> list[Mismatch]:
        mismatches = []
        for comparison in self.informative:
            mismatches += comparison.mismatches
        return mismatches

    @property
    def has_free_run(self) -> bool:
        return any(comparison.is_plain_repeat for comparison in self.comparisons)

    @property
    def may_differ_outside(self) -> bool:
        """Whether what is printed or written differs, if perhaps only in times and ids."""
        return any(comparison.written.mismatches for comparison in self.comparisons)

    @property
    def allowed_by(self) -> set[AllowedOutput]:
        """The entries of the allow list that have set a difference in the output aside."""
        entries: set[AllowedOutput] = set()
        for comparison in self.comparisons:
            entries.update(comparison.written.allowed_by)
        return entries

    @property
    def main(self) -> Comparison:
        """The comparison that describes the round: the first that is not warm, if there is one. It is kept whole."""
        return next((comparison for comparison in self.comparisons if not comparison.warm), self.comparisons[0])

    @property
    def differs(self) -> bool:
        return any(comparison.differs for comparison in self.comparisons)

    @property
    def is_doubtful(self) -> bool:
        """Whether the runs differ, but only in ways that may turn out harmless once their ops are recorded."""
        return self.differs and not any(comparison.differs_for_sure for comparison in self.comparisons)

    @property
    def first_unlocated(self) -> Origin | None:
        """The first value to differ, if no run has recorded the ops that lead to its difference."""
        unlocated = [comparison.first_unlocated for comparison in self.informative]
        if None in unlocated:
            return None
        return min(filter(None, unlocated), key=lambda origin: origin.step, default=None)

    @property
    def is_cut(self) -> bool:
        """Whether the first run was ended early. If so, agreement proves nothing about the rest of the program."""
        return any(end.early for end in self.first_ends)

    @property
    def is_long(self) -> bool:
        """Whether some steps were left out, or recorded without their ops."""
        return any(end.early or end.in_depth is not None for end in self.first_ends)

    def shows_all(self, kind: Kind) -> bool:
        """Return whether events of this kind were compared in every step, up to the program's end.

        Draws from Python's generators are recorded at every depth.
        """
        if all(_was_ended_early(comparison) for comparison in self.informative):
            return False
        return kind is Kind.DRAW or not self.is_long

    @property
    def new_steps(self) -> frozenset[int]:
        """The steps without recorded ops in which the first run ran new code, or was otherwise unusual."""
        steps: set[int] = set()
        for end in self.first_ends:
            steps.update(end.new_steps)
        return frozenset(steps)

    @property
    def identical(self) -> int:
        """The number of runs that equal the first, including the first itself."""
        differing = [comparison for comparison in self.comparisons if comparison.differs]
        return self.runs - len(differing)

    @property
    def agreement(self) -> list[list[int]]:
        """The groups of runs with equal results, numbered from 1."""
        groups: dict[int | None, list[int]] = {None: [1]}
        for number, comparison in enumerate(self.comparisons, start=2):
            signature = comparison.differences.signature if comparison.differs else None
            groups.setdefault(signature, []).append(number)
        return list(groups.values())

    @property
    def differs_only_warm(self) -> bool:
        """Whether runs that started from the same files agree, while one that found an earlier run's does not."""
        cold = [comparison for comparison in self.comparisons if not comparison.warm]
        return self.differs and bool(cold) and not any(comparison.differs for comparison in cold)

    @property
    def informative(self) -> list[Comparison]:
        """The comparisons that differ and say where. Warm ones say less, so they count only if no other differs."""
        differing = [
            comparison for comparison in self.comparisons if comparison.differs and not comparison.differs_by_replay
        ]
        return [comparison for comparison in differing if not comparison.warm] or differing

    @property
    def origins(self) -> list[Origin]:
        """The origins of the runs that differ from the first, in order of execution."""
        origins = []
        for comparison in self.informative:
            origins += comparison.origins
        return sorted(origins, key=lambda origin: (origin.step, origin.position))

    @property
    def traces(self) -> list[Trace]:
        """The traces of every run, each once."""
        if not self.comparisons:
            return []
        traces = list(self.comparisons[0].traces[0])
        for comparison in self.comparisons:
            traces += comparison.traces[1]
        return traces

    def notes(self, kind: type[N]) -> Iterator[N]:
        """Yield the notes of this kind from each process of every run."""
        for trace in self.traces:
            yield from trace.notes.of(kind)

    def ends(self) -> list[End]:
        """Return the closing note of each process that came to its end."""
        return [trace.end for trace in self.traces if trace.end]

    @property
    def differing_roles(self) -> set[str]:
        return _differing_roles(self.comparisons)


def _differing_roles(comparisons: list[Comparison]) -> set[str]:
    roles: set[str] = set()
    for comparison in comparisons:
        roles.update(role for role, _ in comparison.differences.first_steps)
    return roles


def _was_ended_early(comparison: Comparison) -> bool:
    return any(end.early for end in comparison.ends())
