"""Picks the sources from a chain, by what was seen when its statements were held."""

import ast
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from detaudit.causes.source import Source
from detaudit.flow.chain import Chain, LineFlow
from detaudit.terms import Differs, Frame
from detaudit.trace.notes import Probed
from detaudit.trace.statements import StatementKey, access_of, called_name, spelled

_CALLS_THAT_MAKE_SETS = ("set", "frozenset", "union", "intersection", "difference", "symmetric_difference")


def held_sources(flow: LineFlow, chain: Chain, probes: Sequence[Probed]) -> dict[StatementKey, Source]:
    """Return a confirmed source for each statement whose value had to be replaced, and could be."""
    # After a value that could not be held, a probe may only have seen that same difference again.
    behind_unheld: set[StatementKey] = set()
    for key in _probed_statements(probes, held=False):
        if key in chain.roots:
            behind_unheld.update(chain.route(key))
    keys = [key for key in _probed_statements(probes, held=True) if key not in behind_unheld]
    return {key: replace(_source(flow, chain, key, probes), confirmed=True) for key in keys}


def unconfirmed_source(flow: LineFlow, chain: Chain, probes: Sequence[Probed]) -> Source | None:
    """Return the source without a confirmation, if there is only one candidate."""
    unheld = _probed_statements(probes, held=False)
    earliest_unheld = [key for key in unheld if not any(key in chain.route(other) for other in unheld)]
    candidates = earliest_unheld or list(chain.roots)
    if len(candidates) != 1 or chain.is_guess:
        return None
    key = candidates[0]
    source = _source(flow, chain, key, probes)
    is_only_the_entry = not source.probes and not source.name and chain.feeds[key] is None
    return None if is_only_the_entry else source


def set_source(flow: LineFlow, chain: Chain) -> Source | None:
    """Return the statement that depends on hashes: one that iterates over a set or calls `hash`, or the only root."""
    candidates = [*chain.roots, *chain.feeds]
    # Visits in a thread have no order, so those of the loop itself may all look equal.
    for root in chain.roots:
        candidates += flow.links.loops_deciding(root)
    for key in candidates:
        if iterated := _iterated_set(flow, key):
            expression = flow.links.file(key.file).expression(iterated)
            return Source(frame=flow.frame(key, expression.line), route=_route(flow, chain, key), expression=expression)
        if key in chain.roots and _calls_hash(flow, key):
            return Source(frame=flow.frame(key), route=_route(flow, chain, key))
    if len(chain.roots) != 1:
        return None
    (root,) = chain.roots
    # A root where only tensors differ does not count, since they may have reached it unseen, as a gradient does.
    if not _varies_in_python(flow, root):
        return None
    return Source(frame=flow.frame(root), route=_route(flow, chain, root))


def are_all_sets(flow: LineFlow, roots: Collection[StatementKey]) -> bool:
    """Return whether there are roots, and each of them iterates over a set."""
    return bool(roots) and all(_iterated_set(flow, root) for root in roots)


def may_depend_on_hashes(flow: LineFlow, key: StatementKey) -> bool:
    """Return whether the statement iterates over a set, or calls `hash`."""
    return _iterated_set(flow, key) is not None or _calls_hash(flow, key)


def _calls_hash(flow: LineFlow, key: StatementKey) -> bool:
    return any(called_name(node) == "hash" for node in _expressions(flow, key))


def array_sources(found: tuple[LineFlow, Chain] | None, frames: Sequence[Frame]) -> list[Source]:
    """Return a source for each of these lines that allocates an array which feeds the entry.

    If there is only one such line, no chain is needed to show that it does.
    """
    is_only_line = len(frames) == 1
    if found is None:
        return [Source(frame=frames[0])] if is_only_line else []
    flow, chain = found
    sources = []
    for frame in frames:
        statements = flow.links.file(frame.file)
        statement = statements.by_line.get(frame.line)
        if statement is None or not (is_only_line or statement.key in chain.feeds):
            continue
        source = Source(frame=frame, route=_route(flow, chain, statement.key))
        for node in statement.expressions():
            if isinstance(node, ast.Call) and called_name(node).startswith("empty"):
                source = replace(source, expression=statements.expression(node))
                break
        if statement.assigns:
            source = replace(source, name=spelled(statement.assigns[0]))
        sources.append(source)
    return sources


def _probed_statements(probes: Sequence[Probed], *, held: bool) -> list[StatementKey]:
    """Return, once each, the statements with a differing value that could be held, or that could not."""
    return list(dict.fromkeys(probe.statement for probe in probes if probe.held == held))


def _source(flow: LineFlow, chain: Chain, key: StatementKey, all_probes: Sequence[Probed]) -> Source:
    source = Source(
        frame=flow.frame(key),
        route=_route(flow, chain, key),
        name=chain.roots.get(key, ""),
        pooled=flow.pairs.is_pooled(key),
    )
    probes = [probe for probe in all_probes if probe.statement == key]
    if not probes:
        return source
    summary = _summary(probes)
    source = replace(source, frame=flow.frame(key, summary.expression.line), probes=(summary, *probes))
    # A default's frame has its field's name as the function. Only a field that the chain reads can be at fault.
    defaults = [default for default in summary.defaults if default.function in _attributes(flow, chain)]
    if len(defaults) != 1:
        return source
    return replace(source, frame=defaults[0], route=(source.frame, *source.route), field=defaults[0].function)


def _summary(probes: list[Probed]) -> Probed:
    """Return one note that says how the first probed expression differed, with the site and step of its first note.

    The last note of each process and run says how its series of values ended. A series may look like a new order by
    chance in one run only, so another number of items, and then other values, go before that.
    """
    first = probes[0]
    last_notes = {(probe.process, probe.run): probe for probe in probes if probe.expression == first.expression}
    precedence = [Differs.NUMBER, Differs.VALUES, Differs.ORDER]
    chosen = min(last_notes.values(), key=lambda probe: precedence.index(probe.differs))
    return replace(chosen, site=first.site, step=first.step)


def _attributes(flow: LineFlow, chain: Chain) -> set[str]:
    """Return the names of the attributes that the chain's statements mention."""
    names = set()
    for key in chain.feeds:
        names |= {node.attr for node in _expressions(flow, key) if isinstance(node, ast.Attribute)}
    return names


def _expressions(flow: LineFlow, key: StatementKey) -> Iterator[ast.AST]:
    if statement := flow.links.statement(key):
        yield from statement.expressions()


def _route(flow: LineFlow, chain: Chain, key: StatementKey) -> tuple[Frame, ...]:
    return tuple(flow.frame(following) for following in chain.route(key))


def _varies_in_python(flow: LineFlow, key: StatementKey) -> bool:
    """Return whether the statement branched another way, or gave a differing value that is not just a tensor."""
    for pair in flow.pairs.of(key):
        if pair.branches:
            return True
        for values in pair.differing_outputs.values():
            if any(variable.parts or not variable.has_tensors for variable in values if variable):
                return True
    return False


def _iterated_set(flow: LineFlow, key: StatementKey) -> ast.expr | None:
    """Return the first set that the statement iterates over."""
    statement = flow.links.statement(key)
    if statement is None:
        return None
    names_of_sets = set()
    for visit in flow.pairs.visits_of(key):
        names_of_sets |= {name for name, variable in visit.inputs.items() if variable.is_set}
    for iterable in statement.iterables():
        if _is_set(iterable, names_of_sets):
            return iterable
    return None


def _is_set(node: ast.expr, names_of_sets: set[str]) -> bool:
    if isinstance(node, ast.Set | ast.SetComp):
        return True
    if isinstance(node, ast.Call):
        return called_name(node) in _CALLS_THAT_MAKE_SETS
    if isinstance(node, ast.BinOp):
        # An operator such as `&` also makes a set from a dict's keys.
        return any(_is_set(side, names_of_sets) or called_name(side) == "keys" for side in (node.left, node.right))
    access = access_of(node)
    return access is not None and spelled(access) in names_of_sets
