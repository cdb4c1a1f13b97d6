"""Strategies that follow a difference from its *entry*, where it enters torch, to its *source* in the user's Python.

To *pin* an entry is to replace its value with the first run's. The round that pins an entry also holds the statements
that feed it. A source is confirmed if its value had to be replaced, and the entry's did not.
"""

from dataclasses import replace

from detaudit.causes.origin import Origin, Symptom
from detaudit.causes.source import Source
from detaudit.causes.table import from_source
from detaudit.compare.comparison import Comparison
from detaudit.compare.round import Round
from detaudit.diagnose.search.entries import entries_of, own_places
from detaudit.diagnose.search.state import Search
from detaudit.diagnose.search.strategy import Clues, Proposal
from detaudit.diagnose.search.traced_lines import MOST_PREPARED_ENTRIES, Feed, TracedLines
from detaudit.errors import RunError
from detaudit.findings.suspects import Suspect, all_holds, group, recurs
from detaudit.flow.picking import held_sources, may_depend_on_hashes, unconfirmed_source
from detaudit.terms import Frame
from detaudit.trace.notes import Pinned, Probed
from detaudit.trace.plan import Hold, HoldKind, Holds
from detaudit.trace.sites import user_frame
from detaudit.trace.statements import StatementKey, Statements


def hold_at_sources(search: Search, clues: Clues) -> Proposal | None:
    """Hold a value from Python at the lines where it begins to differ, if it can be followed back to them."""
    suspects = clues.suspects
    if not suspects or not suspects[0].hypothesis.pattern.from_python:
        return None
    feed = clues.lines.feed_of(suspects[0].origin)
    if feed is None:
        return None
    trial = _SourceTrial(search, clues.lines, suspects, feed)
    others = _trials_of_later_entries(search, clues, trial)
    if others and (proposal := _confirmed_together(search, [trial, *others])):
        return proposal
    return trial.run()


def _trials_of_later_entries(search: Search, clues: Clues, first: "_SourceTrial") -> list["_SourceTrial"]:
    """Return a trial for each later entry that has one source of its own, which the hash seed does not explain."""
    traced = clues.lines.runs_for(first.entry, search.holds)
    if traced is None or traced.same_seed is None or traced.hashes_by_address or not first.has_one_prepared_root:
        return []
    entries = [entry for entry in entries_of(search.last) if entry in clues.origins and not entry.only_read]
    later = [entry for entry in entries if entry.follows(first.entry) and recurs(entry, traced.same_seed)]
    trials = [first]
    for suspect in group(later, None)[:MOST_PREPARED_ENTRIES]:
        feed = clues.lines.own_feed_of(suspect.origin, [trial.entry for trial in trials])
        if feed is None or any(may_depend_on_hashes(feed.flow, root) for root in feed.chain.roots):
            continue
        # Behind another difference, the entry may only seem to reach a result.
        suspect.proven = False
        trial = _SourceTrial(search, clues.lines, [suspect], feed)
        if suspect.hypothesis.pattern.from_python and trial.has_one_prepared_root:
            trials.append(trial)
    return trials[1:]


def _confirmed_together(search: Search, trials: list["_SourceTrial"]) -> Proposal | None:
    """Hold the one source of each entry in a single round. Return None unless that confirms all of them."""
    holds = search.holds.union(*(trial.holds_at_root for trial in trials))
    try:
        round = search.play(search.next_purpose, holds, proposed=[trial.suspect for trial in trials])
    except RunError:
        return None
    located = [trial.confirmed_at_root(round) for trial in trials]
    confirmed = list(filter(None, located))
    if len(confirmed) < len(trials):
        return None
    for trial in trials:
        trial.name_root()
    return Proposal(confirmed, round)


def follow_varying_seed(search: Search, clues: Clues) -> Proposal | None:
    """Hold a generator whose seed differs, and find the line that the seed comes from."""
    if clues.likeliest is None or clues.likeliest.symptom is not Symptom.RESEEDED:
        return None
    find_source_of_seed(search, clues.lines, clues.suspects[0])
    return Proposal(clues.suspects)


def find_source_of_seed(search: Search, lines: TracedLines, suspect: Suspect) -> None:
    if not search.is_in_baseline(suspect):
        suspect.seed_source = _source_of_seed(search, lines, suspect)


def _source_of_seed(search: Search, lines: TracedLines, suspect: Suspect) -> Frame | None:
    """Return the one line, other than the seeding statement, at which the seed begins to differ."""
    draw = suspect.origin.first_draw
    if draw is None or draw.seeding is None:
        return None
    frame = user_frame(draw.seeding.stack)
    if frame is None:
        return None
    statement = Statements(frame.file).by_line.get(frame.line)
    if statement is None:
        return None
    reads_variable = statement.reads or any(call.arguments for call in statement.calls)
    if not reads_variable:
        return None
    traced = lines.runs_for(suspect.origin, search.holds | suspect.holds)
    if traced is None:
        return None
    roots = list(traced.flow.chain(draw.seeding.stack, differed=True).roots)
    if len(roots) != 1 or roots[0] == statement.key:
        return None
    return traced.flow.frame(roots[0])


class _SourceTrial:
    """The rounds that confirm the sources of one entry."""

    def __init__(self, search: Search, lines: TracedLines, suspects: list[Suspect], feed: Feed) -> None:
        self._search = search
        self._lines = lines
        self._suspects = suspects
        self._feed = feed
        self.entry = suspects[0].origin
        self._pins = all_holds(suspects)
        suspects[0].enters_at = own_places(self.entry, search.start)
        self._line_holds = {
            key: Hold.of_line(key, whole_value=key in feed.chain.roots)
            for key in feed.chain.feeds
            if key not in lines.named_sources
        }

    @property
    def suspect(self) -> Suspect:
        return self._suspects[0]

    @property
    def has_one_prepared_root(self) -> bool:
        roots = self._feed.chain.roots.keys()
        return len(roots) == 1 and roots <= self._lines.prepared and roots <= self._line_holds.keys()

    @property
    def holds_at_root(self) -> Holds:
        return self._pins | {self._line_holds[root] for root in self._feed.chain.roots}

    def confirmed_at_root(self, round: Round) -> Suspect | None:
        """Return the suspect at the chain's only root, if holding that was enough in this round."""
        (root,) = self._feed.chain.roots
        probes = [note for note in round.notes(Probed) if note.statement == root]
        sources = held_sources(self._feed.flow, self._feed.chain, probes)
        if root not in sources or not self._is_steady(round):
            return None
        return self._at_source(sources[root], self._narrow_holds(sources, probes)[root])

    def name_root(self) -> None:
        self._lines.named_sources |= self._feed.chain.roots.keys()

    def run(self) -> Proposal:
        search = self._search
        try:
            if proposal := self._confirmed_by_prepared():
                return proposal
            round = self._play(search.next_purpose, frozenset(self._line_holds.values()))
        except RunError as error:
            search.remarks.append(f"a source is not confirmed, since a run with its value held failed: {error}")
            return Proposal(self._at_likeliest_source([]))
        probes = self._probes_in(round)
        sources = held_sources(self._feed.flow, self._feed.chain, probes)
        if sources and self._is_steady(round):
            return self._confirmed(sources, probes, round, other_output=None)
        # The entry may have a fault of its own as well. The search then comes back to it, with these sources held.
        if other_output := self._other_output_steadied(probes, round):
            return self._confirmed(sources, probes, round, other_output=other_output)
        return self._unconfirmed(probes, round)

    def _confirmed_by_prepared(self) -> Proposal | None:
        """Hold only the statements whose values the first traced run has kept, if they include all likely sources."""
        search = self._search
        prepared = {key for key in self._line_holds if key in self._lines.prepared}
        if not prepared or not self._feed.chain.roots.keys() <= prepared:
            return None
        round = self._play(search.next_purpose, frozenset(self._line_holds[key] for key in prepared))
        probes = self._probes_in(round)
        sources = held_sources(self._feed.flow, self._feed.chain, probes)
        if sources and self._is_steady(round):
            return self._confirmed(sources, probes, round, other_output=None)
        # The traced run may have taken another way than an untraced one does.
        search.first_runs.remove_traced()
        self._lines.prepared = set()
        return None

    def _probes_in(self, round: Round) -> list[Probed]:
        return [note for note in round.notes(Probed) if note.statement in self._line_holds]

    def _play(self, purpose: str, line_holds: Holds) -> Round:
        search = self._search
        # Beside other suspects, a shadow from the entry can save the round that would show that it matters.
        proposed = self._suspects[:1] if search.suspects else []
        return search.play(purpose, search.holds | self._pins | line_holds, proposed=proposed)

    def _is_steady(self, round: Round) -> bool:
        """Return whether the entry was equal in every run, without its own value being replaced.

        If the entry is a printed line or a file, this may make one more run.
        """
        places = {hold.place for hold in self._pins}

        def output_needed_pin(comparisons: list[Comparison]) -> bool:
            """Output cannot be replaced. Its pin only leaves it out of the comparison, which lists it as `held`."""
            return any(comparison.written.held & places for comparison in comparisons)

        was_pinned = any(note.site.place in places for note in round.notes(Pinned))
        if recurs(self.entry, round) or was_pinned:
            return False
        if not output_needed_pin(round.comparisons):
            return True
        if not round.reads_clock:
            return False
        # Output that also shows a time needs its pin in every run with a clock of its own, so a replay decides.
        replayed = [comparison for comparison in round.comparisons if comparison.replayed and not comparison.warm]
        if not replayed:
            replayed = [self._search.runner.against(round, "replaying the clock", round.plan, replayed=True)]
        return not output_needed_pin(replayed)

    def _other_output_steadied(self, probes: list[Probed], round: Round) -> Origin | None:
        """Return a line or file besides the entry that stopped differing once the probed values were held."""
        are_all_held = bool(probes) and all(note.held for note in probes)
        if not self.entry.mismatch or not are_all_held:
            return None
        for origin in self._search.last.origins:
            is_other_output = origin.mismatch is not None and origin.site.place != self.entry.site.place
            if is_other_output and not recurs(origin, round):
                return origin
        return None

    def _confirmed(
        self, sources: dict[StatementKey, Source], probes: list[Probed], round: Round, *, other_output: Origin | None
    ) -> Proposal:
        """Return a suspect for each source that the entry needs, or that `other_output` does if it is given."""
        holds = self._narrow_holds(sources, probes)
        # One of several sources may only have been passed to a call that ignores it, so each is released in turn. The
        # last go first, since holding one that carries an earlier one's value would make the earlier one look needless.
        for key in reversed(sources):
            if len(holds) == 1:
                break
            rest = frozenset(hold for other, hold in holds.items() if other != key)
            without = self._play("checking that each source matters", rest)
            is_needless = not recurs(other_output, without) if other_output else self._is_steady(without)
            if is_needless:
                del holds[key]
                round = without
        self._lines.named_sources |= holds.keys()
        located = [self._at_source(sources[key], hold) for key, hold in holds.items()]
        if other_output:
            return Proposal([replace(suspect, origin=other_output) for suspect in located])
        return Proposal(located, round)

    def _narrow_holds(self, sources: dict[StatementKey, Source], probes: list[Probed]) -> dict[StatementKey, Hold]:
        """Return a hold for each source. A statement's whole value is held only if needed, as it could hide a fault."""
        held_whole = {note.statement for note in probes if not note.library and not note.is_set}
        held_whole &= self._feed.chain.roots.keys()
        return {key: Hold.of_line(key, whole_value=key in held_whole) for key in sources}

    def _at_source(self, source: Source, hold: Hold) -> Suspect:
        """Return the entry's suspect, held at its source and no longer pinned."""
        kept = frozenset(pin for pin in self._pins if pin.kind is not HoldKind.VALUES)
        hypothesis = from_source(self.entry, source)
        return replace(self.suspect, hypothesis=hypothesis, holds=kept | {hold}, source=source)

    def _unconfirmed(self, probes: list[Probed], round: Round) -> Proposal:
        """Return the suspects pinned at the entry. The round counts for them if they keep the holds that acted."""
        suspects = self._at_likeliest_source(probes)
        if not self._pins or self._feed.chain.is_guess:
            return Proposal(suspects)
        suspects[0].holds |= {self._line_holds[note.statement] for note in probes}
        return Proposal(suspects, round)

    def _at_likeliest_source(self, probes: list[Probed]) -> list[Suspect]:
        source = unconfirmed_source(self._feed.flow, self._feed.chain, probes)
        if source is None:
            return self._suspects
        return [
            replace(suspect, source=source, hypothesis=from_source(suspect.origin, source))
            for suspect in self._suspects
        ]
