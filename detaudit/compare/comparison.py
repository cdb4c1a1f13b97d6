"""What the comparison of two runs has found."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from detaudit.causes.origin import Mismatch, Origin
from detaudit.compare.account import BOTH, Fate, RunningAccount
from detaudit.compare.differences import Differences
from detaudit.compare.layers import Key
from detaudit.compare.written.tally import WrittenTally
from detaudit.report.model import Layer
from detaudit.terms import READ_OR_SAVED, WRITTEN, Phase
from detaudit.trace.events import Event
from detaudit.trace.notes import End, N
from detaudit.trace.reader import Trace


@dataclass(eq=False)
class Comparison:
    differences: Differences = field(default_factory=Differences)
    origins: list[Origin] = field(default_factory=list)
    layers: dict[Key, Layer] = field(default_factory=dict)
    traces: tuple[list[Trace], list[Trace]] = field(default_factory=lambda: ([], []))
    compared: int = 0
    roles: set[str] = field(default_factory=set)
    ops: int = 0
    steps: int = 0
    phases: set[Phase] = field(default_factory=set)
    account: RunningAccount = field(default_factory=RunningAccount)
    unrecorded: list[str] = field(default_factory=list)  # commands
    written: WrittenTally = field(default_factory=WrittenTally)
    # Whether a difference is known to show from outside. It is None where the runs' output is not compared.
    shows: bool | None = None
    replayed: bool = False  # the second run had the first one's clock
    is_unsettled: bool = False  # what is printed or written differs, and may only hold the time
    is_echo: bool = False  # it is known to differ only since a replayed run does, which says where
    warm: bool = False  # the second run read files that an earlier one wrote
    resumed: bool = False  # and made fewer steps
    unfinished: bool = False  # the second run was interrupted
    # Where ops were not recorded.
    unwatched: list[Origin] = field(default_factory=list)  # the first values there to differ
    generator: Event | None = None  # the first step after which torch's generators differ
    sure: bool = False  # something differs that is not doubtful
    doubted_steps: set[int] = field(default_factory=set)
    unlike: bool = False  # the runs were recorded at different depths

    @property
    def differs(self) -> bool:
        return bool(self.differences.first_steps)

    @property
    def is_doubtful(self) -> bool:
        """Does it take the ops to tell whether what differs counts?"""
        return self.differs and not self.sure

    @property
    def blur(self) -> Origin | None:
        """The first value to differ, if the ops that lead to it were not recorded."""
        first = min((each for each in self.unwatched if each.relevant), key=lambda each: each.step, default=None)
        in_torch = (each for each in self.origins if (each.relevant or each.race) and not each.mismatch)
        located = (each.step + each.symptom.is_received for each in in_torch)
        return first if first and all(step > first.step for step in located) else None

    @property
    def mismatches(self) -> list[Mismatch]:
        """What is known to differ in what is printed or written."""
        return [] if self.is_unsettled else self.written.mismatches

    @property
    def differs_only_written(self) -> bool:
        """Do the models' outputs, gradients and parameters agree?"""
        roles = {role for role, _ in self.differences.first_steps}
        return bool(self.mismatches) and roles <= WRITTEN | READ_OR_SAVED

    def settle(self, *, as_labels: bool) -> None:
        """Say what a run with the first one's clock has shown of the differences that were unsettled."""
        self.is_unsettled = False
        self.account.move(Fate.UNSETTLED, Fate.LABEL if as_labels else Fate.DIFFERS)
        for mismatch in () if as_labels else self.written.mismatches:
            self.differences.add_mismatch(mismatch)
        self.is_echo = not as_labels
        self.written.mismatches = []  # some are labels, so the other run's are the ones to show

    def slim(self) -> None:
        """Drop what the round's first comparison also has, so that memory does not grow with the runs."""
        self.layers = {key: layer for key, layer in self.layers.items() if layer.history}
        self.traces[0].clear()
        for trace in self.traces[1]:
            trace.slim()

    def notes(self, kind: type[N], runs: tuple[int, ...] = BOTH) -> Iterator[N]:
        return (note for run in runs for trace in self.traces[run] for note in trace.notes.of(kind))

    def ends(self, runs: tuple[int, ...] = BOTH) -> list[End]:
        """The closing note of each process that came to its end."""
        return [trace.end for run in runs for trace in self.traces[run] if trace.end]
