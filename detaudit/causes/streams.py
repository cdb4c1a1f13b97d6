"""The words and the edit for a missing wait between two uses of the same memory on different streams."""

from detaudit.causes.code import SourceFile
from detaudit.causes.origin import Origin
from detaudit.causes.pattern import Sighting, Words, short
from detaudit.files import shown_path
from detaudit.terms import Edit, Fix
from detaudit.trace.notes import MissingWait, Queuer
from detaudit.trace.sites import Kind, Site


def words(seen: Sighting) -> Words:
    race = seen.origin.race
    assert race is not None
    user = "a save" if race.site.kind is Kind.RESULT else f"`{seen.op}`"
    user = f"code behind {user}" if race.unseen else user
    other = f"`{short(race.earlier.op)}`"
    if race.freed:
        return Words(
            f"{user} may be given the memory of a freed tensor that {other} still uses",
            f"Torch reuses freed memory without waiting for other streams. Delaying {other} showed that this matters.",
            Fix(summary=f"Call `record_stream` on that tensor, with the stream of {other}, or wait: `{race.wait}`."),
        )
    return Words(
        f"{user} uses memory that {other} may still be writing"
        if race.writes
        else f"{user} writes memory that {other} may still be reading",
        f"Nothing waits for {other}, so timing decides which comes first. Delaying it showed that this matters.",
        Fix(summary=f"Wait for it {'once it is queued' if race.waits_after_work else 'first'}: `{race.wait}`."),
    )


def add_wait(origin: Origin) -> Fix:
    race = origin.race
    assert race is not None
    if race.waits_after_work:
        edit = _after_work(race)
    elif race.in_autograd:
        edit = Edit(where=f"before the backward pass through {race.site.where}", code=race.wait)
    else:
        edit = Edit(where=f"before {_statement(race.site)[0]}", code=race.wait)
    return Fix(summary=f"Add the missing wait: `{race.wait}`.", edits=(edit,))


def _after_work(race: MissingWait) -> Edit:
    """Return the edit that waits right after the work is queued. The user's next line does not always run then."""
    frame = race.earlier.frame
    first, last = _statement(race.earlier)
    if race.queued_by is Queuer.LIBRARY:
        line = race.earlier.stack[-1]
        where = f"in the library, right after the call at {shown_path(line.file)}:{line.line}"
        return Edit(where=where, code=race.wait)
    if race.queued_by is Queuer.AUTOGRAD:
        hook = f"RESULT.grad_fn.register_hook(lambda *_: {race.wait})"
        return Edit(where=f"on the RESULT of the forward op at {race.earlier.where}", code=hook)
    if frame and frame.function == "<lambda>":
        return Edit(where=f"around the BODY of the lambda at {race.earlier.where}", code=f"(BODY, {race.wait})[0]")
    if frame and (value := SourceFile(frame.file).returned_at(frame.line)):
        return Edit(where=f"in place of the `return` at {first}", code=f"queued = {value}\n{race.wait}\nreturn queued")
    return Edit(where=f"after {last}", code=race.wait)


def _statement(site: Site) -> tuple[str, str]:
    """Return the first and last `file:line` of the site's statement, since a wait cannot go into the middle of one."""
    if site.frame is None:
        return site.where, site.where
    first, last = SourceFile(site.frame.file).statement_at(site.frame.line)
    file = site.where.rpartition(":")[0]
    return f"{file}:{first}", f"{file}:{last}"
