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
    """All that is known of one later run, the "second", as compared with the first run of its round."""

    differences: Differences = field(default_factory=Differences)
    origins: list[Origin] = field(default_factory=list)
    # At these ops a number from Python differs, which cannot show as an origin since their tensors differ too.
    hidden_constants: list[Origin] = field(default_factory=list)
    # With several processes, this is the layer table of the one in which the difference starts.
    layers: dict[Key, Layer] = field(default_factory=dict)
    traces: tuple[list[Trace], list[Trace]] = field(default_factory=lambda: ([], []))
    # This many results were compared, and they had these roles.
    compared: int = 0
    roles: set[str] = field(default_factory=set)
    ops: int = 0
    steps: int = 0
    phases: set[Phase] = field(default_factory=set)
    account: RunningAccount = field(default_factory=RunningAccount)
    # These commands started Python processes that the recorder did not reach.
    unrecorded: list[str] = field(default_factory=list)
    written: WrittenTally = field(default_factory=WrittenTally)
    # This is true if the printed or written output is known to differ, and None if that is not compared.
    output_differs: bool | None = None
    # The second run was given the first run's clock readings.
    replayed: bool = False
    # What is printed or written differs, but perhaps only because it holds the time.
    is_unsettled: bool = False
    # The output is known to differ only because that of a replayed run does. That run says where.
    differs_by_replay: bool = False
    # The second run read files that an earlier run wrote.
    warm: bool = False
    # The second run was warm, and made fewer steps than the first.
    resumed: bool = False
    # The second run was interrupted.
    unfinished: bool = False
    # These are the first values to differ where ops were not recorded.
    unlocated: list[Origin] = field(default_factory=list)
    # Where ops were not recorded, this event marks the first step after which torch's generators differ.
    generator: Event | None = None
    # Something differs that counts whatever the unrecorded ops did. See `results/doubts.py`.
    differs_for_sure: bool = False
    # These steps have a difference that only their ops could tell from a harmless one.
    doubted_steps: set[int] = field(default_factory=set)
    # The runs were recorded at different depths, and so may round differently.
    depths_differ: bool = False

    @property
    def differs(self) -> bool:
        return bool(self.differences.first_steps)

    @property
    def is_plain_repeat(self) -> bool:
        """Whether the second run started from the same files as the first, and read the real clock."""
        return not self.replayed and not self.warm

    @property
    def is_doubtful(self) -> bool:
        """Whether the runs differ, but the ops must be recorded to tell if that counts."""
        return self.differs and not self.differs_for_sure

    @property
    def first_unlocated(self) -> Origin | None:
        """The first value to differ, if the ops that lead to it were not recorded.

        Such a value names no line. It only tells the search in which steps to record ops.
        """
        relevant = [origin for origin in self.unlocated if origin.relevant]
        if not relevant:
            return None
        first = min(relevant, key=lambda origin: origin.step)
        if any(_explains_step(origin, first.step) for origin in self.origins):
            return None
        return first

    @property
    def mismatches(self) -> list[Mismatch]:
        """The known differences in what is printed or written."""
        return [] if self.is_unsettled else self.written.mismatches

    @property
    def differs_only_written(self) -> bool:
        """Whether what is printed or written differs, while the models' own results all agree."""
        roles = {role for role, _ in self.differences.first_steps}
        return bool(self.mismatches) and roles <= WRITTEN | READ_OR_SAVED

    def settle(self, *, as_labels: bool) -> None:
        """Decide the unsettled differences, now that a run with the first run's clock has been made.

        `as_labels` says that they vanished in that run, and so were only times.
        """
        self.is_unsettled = False
        if as_labels:
            self.account.move(Fate.UNSETTLED, Fate.LABEL)
        else:
            self.account.move(Fate.UNSETTLED, Fate.DIFFERS)
            for mismatch in self.written.mismatches:
                self.differences.add_mismatch(mismatch)
        self.differs_by_replay = not as_labels
        # Some of these mismatches may be only times, so those of the replayed run are shown instead.
        self.written.mismatches = []

    def slim(self) -> None:
        """Drop what the round's first comparison also has, so that memory does not grow with the runs."""
        self.layers = {key: layer for key, layer in self.layers.items() if layer.history}
        self.traces[0].clear()
        for trace in self.traces[1]:
            trace.slim()

    def notes(self, kind: type[N], runs: tuple[int, ...] = BOTH) -> Iterator[N]:
        """Yield the notes of this kind from each process of these runs."""
        for run in runs:
            for trace in self.traces[run]:
                yield from trace.notes.of(kind)

    def ends(self, runs: tuple[int, ...] = BOTH) -> list[End]:
        """Return the closing note of each process that came to its end."""
        ends = []
        for run in runs:
            ends += [trace.end for trace in self.traces[run] if trace.end]
        return ends


def _explains_step(origin: Origin, step: int) -> bool:
    """Return whether this origin is at a recorded op that can have made the values of this step differ."""
    if origin.mismatch or not (origin.relevant or origin.race):
        return False
    # A value that came from another process explains only the later steps, since its own origin lies further up.
    if origin.symptom.is_received:
        return origin.step < step
    return origin.step <= step
