"""What one run of a side has reported, gathered from all of its processes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path

from detaudit.terms import Role
from detaudit.trace.notes import End
from detaudit.trace.sides import Delta, LeftOut, ModuleKey, ModuleTraits, ProcessRecord, ResultKey
from detaudit.vary.output.kept import KeptOutput


@dataclass(kw_only=True)
class SideRecord:
    """The record of one run of a side. An empty one stands for a run that was not needed."""

    processes: Sequence[ProcessRecord] = ()
    ends: Sequence[End] = ()
    # These are the commands that ran without the recorder, and the names of the processes that were killed.
    unrecorded: Sequence[str] = ()
    killed: Sequence[str] = ()
    # If the run's output is kept, its traces stay too, in this folder.
    folder: Path = Path()
    kept_output: KeptOutput | None = None
    # The run was given the clock of an earlier one.
    is_replayed: bool = False

    @property
    def output(self) -> KeptOutput:
        """What the run has printed and written. Only a script's run has that, and only if it was asked to keep it."""
        assert self.kept_output is not None
        return self.kept_output

    @cached_property
    def main(self) -> ProcessRecord:
        """The process that did the most."""
        return max(self.processes, key=lambda process: len(process.results) + process.calls, default=ProcessRecord())

    @cached_property
    def end(self) -> End:
        """The closing note of the process that got furthest."""
        return max(self.ends, key=lambda end: (end.steps, end.module_calls or 0), default=End())

    @property
    def environment(self) -> dict[str, str]:
        return dict(self.end.environment or {})

    @property
    def fingerprints(self) -> dict[str, dict[ResultKey, int]]:
        """The fingerprints of the results, by process."""
        return {process.process: process.results for process in self.processes if process.results}

    @cached_property
    def deltas(self) -> list[Delta]:
        return list(chain.from_iterable(process.deltas for process in self.processes))

    @cached_property
    def differing(self) -> list[Delta]:
        """The deltas in results."""
        return [delta for delta in self.deltas if delta.role]

    @property
    def has_compared(self) -> bool:
        """Whether the run has compared the values of any result with the other side's."""
        return bool(self.differing) or any(process.equal for process in self.processes)

    @property
    def full_at(self) -> int | None:
        """The step from which on there was no room to save values."""
        return min((process.full_at for process in self.processes if process.full_at is not None), default=None)

    @property
    def nan(self) -> set[tuple[str, str]]:
        """The results that held a NaN, by role and name."""
        return set(chain.from_iterable(end.nan for end in self.ends))

    @property
    def unmatched(self) -> set[Role]:
        """The roles of the results whose shapes could not be matched."""
        unpaired = chain.from_iterable(process.unpaired for process in self.processes)
        return {role for role, reason in unpaired if reason is LeftOut.SHAPE}

    @cached_property
    def modules(self) -> dict[ModuleKey, ModuleTraits]:
        modules = {}
        for process in self.processes:
            modules.update(process.modules)
        return modules
