"""What a strategy is given, and what it returns."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

from detaudit.causes.origin import Origin, Symptom
from detaudit.causes.table import from_traces, holds_of
from detaudit.compare.round import Round
from detaudit.diagnose.search.state import Search
from detaudit.diagnose.search.traced_lines import TracedLines
from detaudit.findings.suspects import Suspect, first_effect, group, likeliest
from detaudit.trace.sites import Kind


@dataclass(frozen=True)
class Proposal:
    """What to hold next. With no suspects and no round, the search ends."""

    suspects: list[Suspect] = field(default_factory=list)
    # The strategy may already have played the round to go on from. Otherwise the loop plays it.
    round: Round | None = None
    # Nothing more can be learned after this round.
    ends_search: bool = False


class Clues:
    """What the search's last round shows. The strategies of one turn share it, so that each thing is found once."""

    def __init__(self, search: Search, lines: TracedLines) -> None:
        self.lines = lines
        # These are the origins that have not been acted on yet, in order of execution.
        self.origins = search.open_origins()
        # The effect is the first difference that reaches a result, and is not direct.
        self.effect = first_effect(self.origins)
        # The effect may have come from any of these.
        self.earlier = [origin for origin in self.origins if self.effect and self.effect.follows(origin)]

    @cached_property
    def likeliest(self) -> Origin | None:
        """The likeliest cause of the effect, which may be the effect itself. Finding it may take traced runs."""
        if self.effect is None:
            return None
        return likeliest(self._earlier_without_idle_draws(self.effect), self.effect)

    @cached_property
    def suspects(self) -> list[Suspect]:
        """The suspects for `likeliest`, and for the same fault in other runs or modules."""
        cause = self.likeliest
        if cause is None:
            return []
        alike = [origin for origin in self.origins if origin is cause or _is_same_fault(origin, cause)]
        suspects = group(alike, self.effect)
        if cause is not self.effect and cause.symptom.is_received:
            # Processes have no common order, so this value may only be what the effect has sent there.
            for suspect in suspects:
                suspect.proven = False
        return suspects

    def _earlier_without_idle_draws(self, effect: Origin) -> list[Origin]:
        """Return `earlier` without those draws from a shared generator that do not feed the effect.

        Running tasks in turn steadies all that they do, so that alone would confirm any of them.
        """
        draws = list(filter(_is_shared_draw, self.earlier))
        if not draws or not from_traces(effect).pattern.from_python:
            return self.earlier
        feed = self.lines.feed_of(effect)
        if not feed or not feed.chain.roots:
            return self.earlier
        idle = {draw for draw in draws if feed.flow.statement_at(draw.site.stack) not in feed.chain.feeds}
        return [origin for origin in self.earlier if origin not in idle]


# A strategy returns None if it does not apply, and the next one is then asked. It may play rounds of its own.
Strategy = Callable[[Search, Clues], Proposal | None]


def _is_shared_draw(origin: Origin) -> bool:
    return origin.symptom is Symptom.SHARED and origin.site.kind is Kind.DRAW and origin.site.frame is not None


def _is_same_fault(origin: Origin, other: Origin) -> bool:
    """Return whether `origin` can be held, and is the same difference as `other` in another run or module."""
    holds = holds_of(origin)
    if origin.symptom is not other.symptom or not holds:
        return False
    return holds == holds_of(other) or origin.site.place == other.site.place
