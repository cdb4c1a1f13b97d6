"""Picks the sources from a chain, by what was seen when its statements were held."""

import ast
from collections.abc import Sequence
from dataclasses import replace

from detaudit.causes.source import Source
from detaudit.flow.chain import Chain, LineFlow
from detaudit.terms import Differs, Frame
from detaudit.trace.notes import Probed
from detaudit.trace.statements import StatementKey, access_of, called_name, spelled, walked_by

_MAKING_SETS = ("set", "frozenset", "union", "intersection", "difference", "symmetric_difference")


def held_sources(flow: LineFlow, chain: Chain, probes: Sequence[Probed]) -> dict[StatementKey, Source]:
    """Return a confirmed source for each statement whose value had to be replaced, and could be."""
    acted = dict.fromkeys(note.statement for note in probes if note.held)
    failed = {note.statement for note in probes if not note.held}
    # After a value that could not be held, a probe may only have seen that same difference again.
    echoes = {each for key in failed if key in chain.roots for each in chain.route(key)}
    return {key: replace(_source(flow, chain, key, probes), confirmed=True) for key in acted if key not in echoes}


def unconfirmed_source(flow: LineFlow, chain: Chain, probes: Sequence[Probed]) -> Source | None:
    """Return the source without a confirmation, if there is only one candidate."""
    failed = list(dict.fromkeys(note.statement for note in probes if not note.held))
    first = [key for key in failed if not any(key in chain.route(other) for other in failed)]
    candidates = first or list(chain.roots)
    if len(candidates) != 1 or chain.is_guess:
        return None
    source = _source(flow, chain, candidates[0], probes)
    # A candidate that has none of these is only the entry itself.
    return source if source.probes or source.name or chain.feeds[candidates[0]] else None


def set_source(flow: LineFlow, chain: Chain) -> Source | None:
    """Return the statement that depends on hashes: one that iterates over a set or calls `hash`, or the only root.

    A root where only tensors differ does not count, since they may have reached it unseen, as a gradient does.
    """
    # Visits in a thread have no order, so those of the loop itself may all look equal.
    loops = [loop for root in chain.roots for loop in flow.loops_around(root)]
    for key in (*chain.roots, *chain.feeds, *loops):
        statement, sets = flow.statement(key), flow.sets_at(key)
        nodes = [*statement.nodes, *statement.expressions()] if statement else []
        if found := next((each for node in nodes for each in walked_by(node) if _is_set(each, sets)), None):
            expression = flow.file(key.file).expression(found)
            return Source(frame=flow.frame(key, found.lineno), route=_route(flow, chain, key), expression=expression)
        if key in chain.roots and any(isinstance(node, ast.Call) and called_name(node) == "hash" for node in nodes):
            return Source(frame=flow.frame(key), route=_route(flow, chain, key))
    roots = list(chain.roots)
    roots = roots if all(map(flow.varies_in_python, roots)) else []
    return Source(frame=flow.frame(roots[0]), route=_route(flow, chain, roots[0])) if len(roots) == 1 else None


def array_sources(found: tuple[LineFlow, Chain] | None, frames: Sequence[Frame]) -> list[Source]:
    """Return a source for each of these lines that allocates an array which feeds the entry."""
    if found is None:
        return [Source(frame=frame) for frame in frames] if len(frames) == 1 else []
    (flow, chain), sources = found, []
    for frame in frames:
        statements = flow.file(frame.file)
        statement = statements.by_line.get(frame.line)
        if statement and (statement.key in chain.feeds or len(frames) == 1):
            calls = (node for node in statement.expressions() if isinstance(node, ast.Call))
            call = next((each for each in calls if called_name(each).startswith("empty")), None)
            sources.append(
                Source(
                    frame=frame,
                    route=_route(flow, chain, statement.key),
                    expression=statements.expression(call) if call else None,
                    name=next(map(spelled, statement.assigns), ""),
                )
            )
    return sources


def _source(flow: LineFlow, chain: Chain, key: StatementKey, probes: Sequence[Probed]) -> Source:
    own = [note for note in probes if note.statement == key]
    # The last note on a series of values says how it ended. It may look like a new order by chance in one run only.
    if first := next(iter(own), None):
        same = [note for note in own if note.expression == first.expression]
        endings = {(note.process, note.run): replace(note, site=first.site, step=first.step) for note in same}
        kinds = {note.differs for note in endings.values()}
        differs = next(each for each in (Differs.NUMBER, *Differs) if each in kinds)
        own.insert(0, next(note for note in endings.values() if note.differs is differs))
    line = own[0].expression.span[0] if own else None
    frame, route = flow.frame(key, line), _route(flow, chain, key)
    defaults = [each for each in own[0].defaults if each.function in _attributes(flow, chain)] if own else []
    if len(defaults) == 1:
        frame, route = defaults[0], (frame, *route)
    return Source(
        frame=frame,
        route=route,
        field=defaults[0].function if len(defaults) == 1 else "",
        probes=tuple(own),
        name=chain.roots.get(key, ""),
        pooled=flow.is_pooled(key),
    )


def _attributes(flow: LineFlow, chain: Chain) -> set[str]:
    """Return the names of the attributes that the chain's statements mention."""
    statements = filter(None, map(flow.statement, chain.feeds))
    return {node.attr for each in statements for node in each.expressions() if isinstance(node, ast.Attribute)}


def _route(flow: LineFlow, chain: Chain, key: StatementKey) -> tuple[Frame, ...]:
    return tuple(flow.frame(each) for each in chain.route(key))


def _is_set(node: ast.AST, names: set[str]) -> bool:
    if isinstance(node, ast.Call):
        return called_name(node) in _MAKING_SETS
    if isinstance(node, ast.BinOp):
        sides = node.left, node.right
        return any(_is_set(s, names) or (isinstance(s, ast.Call) and called_name(s) == "keys") for s in sides)
    return isinstance(node, ast.Set | ast.SetComp) or spelled(access_of(node) or ()) in names
