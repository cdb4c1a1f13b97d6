"""Collects the mistakes in a spec, each with its line or its flag, so that the user sees all of them at once."""

from detaudit.errors import UsageError
from detaudit.spec.document import Location
from detaudit.spec.sources import MERGED_SECTIONS, KeySource

MAX_MISTAKES = 50
# These keys are not given by a flag of the same name.
_FLAG_NAMES = {
    "model": "the model",
    "script": "the program",
    "inputs": "--input",
    "keyword_inputs": "--input",
    "init_args": "--init-arg",
    "init_kwargs": "--init-arg",
    "method": "--attack",
}
_BEFORE_THE_FILE = (0, 0)


class Mistakes:
    """Error messages, which are raised together in the order of the file.

    With `as_flags`, a key from outside the file is named by its flag. Otherwise it is named as a keyword argument.
    """

    def __init__(self, *, as_flags: bool) -> None:
        self._as_flags = as_flags
        # This maps each message to its line and column.
        self._positions: dict[str, tuple[int, int]] = {}

    def add(self, source: KeySource, location: Location, text: str, *, at_key: bool = False) -> None:
        """Add a mistake at a location in a source. With `at_key`, the mistake is the key itself, which `text` names."""
        if source.document is None and self._as_flags:
            self._positions[f"{_flag_name(location)}: {text}"] = _BEFORE_THE_FILE
            return
        if location and not at_key:
            text = f"{_dotted(location)}: {text}"
        if source.document is None:
            self._positions[text] = _BEFORE_THE_FILE
            return
        line, column = source.document.position(source.prefix + location, of_key=at_key)
        self._positions[f"{source.document.file}:{line}:{column}: {text}"] = (line, column)

    def raise_any(self) -> None:
        messages = sorted(self._positions, key=lambda message: self._positions[message])
        if len(messages) > MAX_MISTAKES:
            messages[MAX_MISTAKES:] = [f"... and {len(messages) - MAX_MISTAKES} more"]
        if messages:
            raise UsageError("\n".join(messages))


def _flag_name(location: Location) -> str:
    key = str(location[0])
    # The settings of these sections have flags of their own, such as --eps.
    if key in MERGED_SECTIONS and len(location) > 1:
        key = str(location[1])
    return _FLAG_NAMES.get(key, "--" + key.replace("_", "-"))


def _dotted(location: Location) -> str:
    """Write a location as in `inputs[0].dtype`."""
    text = ""
    for step in location:
        if isinstance(step, int):
            text += f"[{step}]"
        else:
            text += f".{step}"
    return text.removeprefix(".")
