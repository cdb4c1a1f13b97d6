"""The text of `detaudit explain`."""

import difflib
import textwrap

from detaudit.causes.table import CAUSES, Cause
from detaudit.errors import UsageError
from detaudit.ops.explain import explain_op, suggestions


def explanation(topic: str | None) -> str:
    """Return the text for a cause or an op, or the list of causes if there is no topic."""
    if topic is None:
        return _list_of_causes()
    word = topic.strip().lower().replace("_", "-").replace("initialised", "initialized")
    if word in list(Cause):
        return _explain_cause(Cause(word))
    if described := explain_op(topic):
        return described
    guesses = [*difflib.get_close_matches(word, list(Cause), cutoff=0.75), *suggestions(topic)]
    hint = "`detaudit explain` lists the causes"
    if guesses:
        choices = " or ".join(f"`{guess}`" for guess in guesses[:3])
        hint = f"did you mean {choices}?"
    raise UsageError(f"`{topic}` is no cause, and no op that is known to vary; {hint}")


def _list_of_causes() -> str:
    lines = [f"  {cause:22}{row.meaning}" for cause, row in CAUSES.items()]
    return "\n".join(["Causes:", *lines, "", "Name one of them, or an op such as index_add or Upsample."])


def _explain_cause(cause: Cause) -> str:
    row = CAUSES[cause]
    paragraphs = (
        f"{cause}: {row.meaning}.",
        row.mechanism,
        f"How it is established: {row.evidence}",
        f"What to do: {row.advice}",
    )
    return "\n\n".join(textwrap.fill(paragraph, 80) for paragraph in paragraphs)
