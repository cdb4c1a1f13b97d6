"""The text of `detaudit explain`."""

import difflib
import textwrap

from detaudit.causes.table import CAUSES, Cause
from detaudit.errors import UsageError
from detaudit.ops.explain import explain_op, suggestions


def explanation(topic: str | None) -> str:
    """Return the text for a cause or an op, or the list of causes if there is no topic."""
    if topic is None:
        rows = (f"  {cause:22}{text.meaning}" for cause, text in CAUSES.items())
        return "\n".join(["Causes:", *rows, "", "Name one of them, or an op such as index_add or Upsample."])
    word = topic.strip().lower().replace("_", "-").replace("initialised", "initialized")
    if word in list(Cause):
        text = CAUSES[Cause(word)]
        paragraphs = (
            f"{word}: {text.meaning}.",
            text.mechanism,
            f"How it is established: {text.evidence}",
            f"What to do: {text.advice}",
        )
        return "\n\n".join(textwrap.fill(paragraph, 80) for paragraph in paragraphs)
    if described := explain_op(topic):
        return described
    guesses = [*difflib.get_close_matches(word, list(Cause), cutoff=0.75), *suggestions(topic)][:3]
    hint = (
        f"did you mean {' or '.join(f'`{guess}`' for guess in guesses)}?"
        if guesses
        else "`detaudit explain` lists the causes"
    )
    raise UsageError(f"`{topic}` is no cause, and no op that is known to vary; {hint}")
