"""The words and the edit for a missing wait between two uses of the same memory on different streams."""

import ast

from detaudit.causes.origin import Origin
from detaudit.causes.pattern import Sighting, Words, op_name
from detaudit.files import shown_path
from detaudit.terms import Edit, Fix, Frame
from detaudit.trace.notes import MissingWait, Queuer
from detaudit.trace.sites import Kind, Site
from detaudit.trace.statements import Statements


def words(sighting: Sighting) -> Words:
    race = sighting.origin.race
    assert race is not None
    earlier = f"`{op_name(race.earlier.op)}`"
    later = "a save" if race.site.kind is Kind.RESULT else f"`{sighting.op}`"
    if race.unseen:
        later = f"code behind {later}"
    if race.freed:
        return Words(
            f"{later} may be given the memory of a freed tensor that {earlier} still uses",
            "Torch reuses freed memory without waiting for other streams. "
            f"Delaying {earlier} showed that this matters.",
            Fix(summary=f"Call `record_stream` on that tensor, with the stream of {earlier}, or wait: `{race.wait}`."),
        )
    if race.writes:
        headline = f"{later} uses memory that {earlier} may still be writing"
    else:
        headline = f"{later} writes memory that {earlier} may still be reading"
    when = "once it is queued" if race.waits_after_work else "first"
    return Words(
        headline,
        f"Nothing waits for {earlier}, so timing decides which comes first. Delaying it showed that this matters.",
        Fix(summary=f"Wait for it {when}: `{race.wait}`."),
    )


def add_wait(origin: Origin) -> Fix:
    race = origin.race
    assert race is not None
    if race.waits_after_work:
        edit = _wait_after_work(race)
    elif race.in_autograd:
        edit = Edit(where=f"before the backward pass through {race.site.where}", code=race.wait)
    else:
        start, _ = _start_and_end(race.site)
        edit = Edit(where=f"before {start}", code=race.wait)
    return Fix(summary=f"Add the missing wait: `{race.wait}`.", edits=(edit,))


def _wait_after_work(race: MissingWait) -> Edit:
    """Return the edit that waits right after the work is queued. The user's next line does not always run then."""
    work = race.earlier
    if race.queued_by is Queuer.LIBRARY:
        call = work.stack[-1]
        where = f"in the library, right after the call at {shown_path(call.file)}:{call.line}"
        return Edit(where=where, code=race.wait)
    if race.queued_by is Queuer.AUTOGRAD:
        hook = f"RESULT.grad_fn.register_hook(lambda *_: {race.wait})"
        return Edit(where=f"on the RESULT of the forward op at {work.where}", code=hook)
    if work.frame is None:
        return Edit(where=f"after {work.where}", code=race.wait)
    if work.frame.function == "<lambda>":
        return Edit(where=f"around the BODY of the lambda at {work.where}", code=f"(BODY, {race.wait})[0]")
    start, end = _start_and_end(work)
    if value := _returned_at(work.frame):
        return Edit(where=f"in place of the `return` at {start}", code=f"queued = {value}\n{race.wait}\nreturn queued")
    return Edit(where=f"after {end}", code=race.wait)


def _start_and_end(site: Site) -> tuple[str, str]:
    """Return the first and last `file:line` of the site's statement, since a wait cannot go into the middle of one."""
    statement = None
    if site.frame:
        statement = Statements(site.frame.file).by_line.get(site.frame.line)
    if statement is None:
        return site.where, site.where
    node = statement.nodes[0]
    assert isinstance(node, ast.stmt)
    file = site.where.rpartition(":")[0]
    return f"{file}:{node.lineno}", f"{file}:{node.end_lineno}"


def _returned_at(frame: Frame) -> str | None:
    """Return the code of the returned value, if the frame's statement is a `return`."""
    statements = Statements(frame.file)
    statement = statements.by_line.get(frame.line)
    if statement is None:
        return None
    for node in statement.nodes:
        if isinstance(node, ast.Return) and node.value:
            return statements.spelling(node.value)
    return None
