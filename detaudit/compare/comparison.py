"""What the comparison of two runs has found."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from detaudit.causes.origin import Origin
from detaudit.compare.account import BOTH, RunningAccount
from detaudit.compare.differences import Differences
from detaudit.compare.layers import Key
from detaudit.report.model import Layer
from detaudit.terms import Phase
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
    printed_differs: bool = False
    files_differ: tuple[str, ...] = ()  # text files that both runs wrote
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
        located = (each.step + each.symptom.is_received for each in self.origins if each.relevant or each.race)
        return first if first and all(step > first.step for step in located) else None

    @property
    def text_differs(self) -> bool:
        """Does printed or written text differ? It is no result, but it tells whether something else has mattered."""
        return self.printed_differs or bool(self.files_differ)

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
