"""What the comparison of two runs has found."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from detaudit.causes.origin import Origin
from detaudit.compare.account import BOTH, RunningAccount
from detaudit.compare.differences import Differences
from detaudit.compare.layers import Key
from detaudit.report.model import Layer
from detaudit.terms import Phase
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
    added: bool = False  # and has results that the first lacks
    resumed: bool = False  # and made fewer steps

    @property
    def differs(self) -> bool:
        return bool(self.differences.first_steps)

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
