"""Follows a difference from its *entry*, where it enters torch, to its *source* in the user's Python code.

Two runs are traced line by line, usually once in a search. They give the chain of statements that feeds an entry. The
round that would *pin* the entry, by replacing its value with the first run's, then holds that chain too. A source is
confirmed if its value had to be replaced, and the entry's did not.
"""

import glob
from collections.abc import Callable, Iterable
from dataclasses import replace

from detaudit.causes.origin import Mismatch, Origin, Symptom
from detaudit.causes.pattern import Confirm
from detaudit.causes.source import Source
from detaudit.causes.table import from_source, from_traces
from detaudit.compare.round import Round
from detaudit.diagnose import zoom
from detaudit.diagnose.runner import Runner
from detaudit.errors import RunError
from detaudit.findings.suspects import Suspect, recurs, steadied
from detaudit.flow.chain import Chain, LineFlow
from detaudit.flow.pairs import Pairs
from detaudit.flow.picking import array_sources, held_sources, set_source, unconfirmed_source
from detaudit.trace.notes import EmptyArray, Pinned, Probed
from detaudit.trace.plan import ARRAY, Hold, HoldKind, LineRun, Plan
from detaudit.trace.sites import Kind, Line, Place, user_frame
from detaudit.trace.statements import StatementKey, Statements
from detaudit.trace.visits import records_in, visits_folder
from detaudit.written.lines import UNRECORDED

Holds = frozenset[Hold]
MOST_TRACED_RUNS = 5
# At most this many entries are followed back for one cause.
MOST_ENTRIES = 8
_PURPOSE = "following a value back through Python"


class Sources:
    """Finds and confirms sources for one search, and keeps the traced runs for reuse."""

    def __init__(
        self, runner: Runner, plan: Callable[[Holds], Plan], play: Callable[[str, Holds], Round], remarks: list[str]
    ) -> None:
        self._runner, self._plan, self._play, self._remarks = runner, plan, play, remarks
        # The key says whether only printed or written output differed, in which case the clock is replayed.
        self._traced: dict[bool, tuple[LineFlow, Round] | None] = {}
        # These statements have already been named as sources.
        self._named: set[StatementKey] = set()
        # The latest traced runs watched these globs, one for each file. A dated path changes in every round.
        self._watched: dict[Place, str] = {}

    def hold(self, new: list[Suspect], holds: Holds, last: Round, purpose: str) -> tuple[list[Suspect], Round | None]:
        """Return the suspects for an entry, moved to their sources, and the round under their holds if there is one."""
        entry, pins = new[0].origin, frozenset(hold for suspect in new for hold in suspect.holds)
        if not (found := self._chain(entry, holds, last)):
            return new, None
        flow, chain = found
        lines = {key: Hold(HoldKind.LINE, key, key in chain.roots) for key in chain.feeds if key not in self._named}
        try:
            round = self._play(purpose, holds | pins | frozenset(lines.values()))
        except RunError as error:
            self._remarks.append(f"a source is not confirmed, since a run with its value held failed: {error}")
            return self._at(new, unconfirmed_source(flow, chain, [])), None
        probes = [note for note in round.notes(Probed) if note.statement in lines]
        sources = held_sources(flow, chain, probes)
        is_steady = bool(sources) and self._is_steady(entry, pins, round)
        # The entry may have a fault of its own as well. The search then comes back to it, with these sources held.
        other_output = None if is_steady else _steadied_output(entry, probes, last, round)
        if not is_steady and not other_output:
            acted = frozenset(lines[note.statement] for note in probes)
            new = self._at(new, unconfirmed_source(flow, chain, probes))
            if pins and not chain.is_guess:
                new[0].holds |= acted
            return new, round if pins and not chain.is_guess else None
        # Holding a statement's whole value would hide any other fault in its inputs, so that is kept only if needed.
        whole = {note.statement for note in probes if not (note.library or note.is_set)}
        narrow = {key: Hold(HoldKind.LINE, key, key in whole and key in chain.roots) for key in sources}
        # One of several sources may only have been passed to a call that ignores it, so each is released in turn. The
        # last go first, since holding one that carries an earlier one's value would make the earlier one look needless.
        for key in list(sources)[::-1] if len(sources) > 1 else ():
            rest = frozenset(narrow[other] for other in sources if other != key)
            if not rest:
                continue
            without = self._play("checking that each source matters", holds | pins | rest)
            is_needless = not recurs(other_output, without) if other_output else self._is_steady(entry, pins, without)
            if is_needless:
                del sources[key]
                round = without
        self._named |= sources.keys()
        others = frozenset(hold for hold in pins if hold.kind is not HoldKind.VALUES)
        located = [
            replace(new[0], hypothesis=from_source(entry, source), holds=others | {narrow[key]}, source=source)
            for key, source in sources.items()
        ]
        if other_output:
            return [replace(suspect, origin=other_output) for suspect in located], None
        return located, round

    def locate(self, suspect: Suspect, holds: Holds, last: Round, steady: Round) -> tuple[list[Suspect], Round]:
        """Find the line of a cause that leaves no event. `steady` is the round that confirmed its hold."""
        if suspect.hypothesis.pattern.confirm is not Confirm.ALLOCATING:
            return [self._at_its_set(suspect, holds, last, steady)], steady
        found = self._chain(suspect.origin, holds, last, fill=False)
        frames = list(dict.fromkeys(note.frame for note in steady.notes(EmptyArray)))
        sources = array_sources(found, frames)
        own = [Hold(HoldKind.ARRAYS, Place(Kind.EMPTY, ARRAY, Line(s.frame.file, s.frame.line))) for s in sources]
        # Filling every array with zeros would hide the next one that is at fault.
        if sources and len(sources) < len(frames):
            narrow = self._play("holding origins fixed", holds | frozenset(own))
            if recurs(suspect.origin, narrow):
                return [suspect], steady
            steady = narrow
        located = [replace(suspect, source=s, holds=frozenset([hold])) for s, hold in zip(sources, own, strict=True)]
        return located or [suspect], steady

    def _at_its_set(self, suspect: Suspect, holds: Holds, last: Round, steady: Round) -> Suspect:
        """Move the suspect to the first difference that leads back to a set. One from a pool leads nowhere."""
        entries = steadied(last.origins, suspect.origin, steady)
        for entry in entries[:MOST_ENTRIES]:
            found = self._chain(entry, holds, last)
            if found and (source := set_source(*found)):
                self._named |= found[1].roots.keys()
                return replace(suspect, origin=entry, source=source)
        return replace(suspect, origin=entries[0])

    def without_idle_draws(self, origins: list[Origin], effect: Origin, holds: Holds, last: Round) -> list[Origin]:
        """Return the origins without those draws from a shared generator that do not feed `effect`.

        Running tasks in turn steadies all that they do, so that alone would confirm any of them.
        """
        draws = [o for o in origins if o.symptom is Symptom.SHARED and o.site.kind is Kind.DRAW and o.site.frame]
        if not draws or not from_traces(effect).pattern.from_python:
            return origins
        found = self._chain(effect, holds, last)
        if not found or not found[1].roots:
            return origins
        idle = {id(draw) for draw in draws if found[0].statement_at(draw.site.stack) not in found[1].feeds}
        return [origin for origin in origins if id(origin) not in idle]

    def follow_seed(self, suspect: Suspect, holds: Holds, last: Round) -> None:
        """Find the line that a differing seed comes from, unless the seeding statement reads no variable."""
        seeding = suspect.origin.first_draw and suspect.origin.first_draw.seeding
        frame = seeding and user_frame(seeding.stack)
        statement = frame and Statements(frame.file).by_line.get(frame.line)
        if not (seeding and statement and (statement.reads or any(call.arguments for call in statement.calls))):
            return
        if traced := self._traced_once(suspect.origin, holds | suspect.holds, last):
            roots = list(traced[0].chain(seeding.stack, differed=True).roots)
            if len(roots) == 1 and roots[0] != statement.key:
                suspect.seed_source = traced[0].frame(roots[0])

    def _at(self, new: Iterable[Suspect], source: Source | None) -> list[Suspect]:
        return [replace(s, source=source, hypothesis=from_source(s.origin, source)) if source else s for s in new]

    def _traced_once(
        self, entry: Origin, holds: Holds, last: Round, fill: bool = True
    ) -> tuple[LineFlow, Round] | None:
        """Return the traced runs, making them if needed. Return None if that failed.

        With `fill`, NumPy's empty arrays are filled with zeros, since each would otherwise look like a source.
        """
        replayed = last.differs_only_written
        if replayed not in self._traced:
            self._traced[replayed] = None
            try:
                self._traced[replayed] = self._trace(entry, holds | {Hold(HoldKind.ARRAYS)} if fill else holds, last)
            except RunError as error:
                self._remarks.append(f"values are named where they enter torch, since a traced run failed: {error}")
        return self._traced[replayed]

    def _chain(self, entry: Origin, holds: Holds, last: Round, fill: bool = True) -> tuple[LineFlow, Chain] | None:
        """Return the statements that feed the entry. A differing file without a line gets that of its writer here."""
        lacks_line = entry.mismatch is not None and not entry.site.stack
        if lacks_line and entry.site.place not in self._watched:
            self._traced.pop(last.differs_only_written, None)
        if (traced := self._traced_once(entry, holds, last, fill)) is None:
            return None
        flow, round = traced
        if lacks_line and (writer := flow.writer_of(self._watched.get(entry.site.place, ""))):
            entry.site = replace(entry.site, stack=(writer,))
        if entry.mismatch and not entry.site.stack:
            return None
        chain = flow.chain(entry.site.stack, differed=round.differs, is_written=entry.mismatch is not None)
        chain.roots = {key: name for key, name in chain.roots.items() if key not in self._named}
        return (flow, chain) if chain.feeds else None

    def _trace(self, entry: Origin, holds: Holds, last: Round) -> tuple[LineFlow, Round]:
        paths = {origin.site.place: self._path_of(origin.mismatch) for origin in last.origins if origin.mismatch}
        self._watched |= paths
        runner = self._runner
        plan = replace(self._plan(holds), kind=LineRun(files=tuple(filter(None, paths.values()))))
        replayed = last.differs_only_written and last.reads_clock
        until = max(origin.step for origin in (entry, *last.origins)) + zoom.STEPS_AFTER + 1 if last.is_long else None
        round = runner.begin(_PURPOSE, plan, until=until, like=last if replayed else None)
        try:
            # Two traced runs may agree by chance, as when tracing leaves a timed loop only a few turns.
            while round.runs < max(runner.runs, MOST_TRACED_RUNS) and not round.differs:
                round.comparisons.append(runner.against(round, _PURPOSE, round.plan, replayed=replayed))
            runs = (records_in(visits_folder(round.folder / "store", number)) for number in (0, round.runs - 1))
            return LineFlow(Pairs(*runs)), round
        finally:
            runner.discard(round)

    def _path_of(self, mismatch: Mismatch) -> str:
        """Return a glob for the file that has the mismatch. What native code prints is in the run's log."""
        written = self._runner.workload.written
        return mismatch.pattern or (glob.escape(written.log) if written and mismatch.site is UNRECORDED else "")

    def _is_steady(self, entry: Origin, pins: Holds, round: Round) -> bool:
        """Return whether the entry was equal in every run, without its own value being replaced."""
        places = {hold.place for hold in pins}
        if recurs(entry, round) or any(note.site.place in places for note in round.notes(Pinned)):
            return False
        if not any(comparison.written.held & places for comparison in round.comparisons):
            return True
        if not round.reads_clock:
            return False
        # Output that also shows a time needs its pin in every run with a clock of its own.
        replayed = [each for each in round.comparisons if each.replayed and not each.warm]
        replayed = replayed or [self._runner.against(round, "replaying the clock", round.plan, replayed=True)]
        return not any(comparison.written.held & places for comparison in replayed)


def _steadied_output(entry: Origin, probes: list[Probed], last: Round, held: Round) -> Origin | None:
    """Find a line or file besides `entry` that differed in `last`, and stopped once the probed values were held."""
    if not (entry.mismatch and probes and all(note.held for note in probes)):
        return None
    others = (origin for origin in last.origins if origin.mismatch and origin.site.place != entry.site.place)
    return next((origin for origin in others if not recurs(origin, held)), None)
