"""The sources of an audit's keys, and how they are merged.

There are up to three sources: the top of the file, the audit's own entry under `audits`, and the flags or keyword
arguments. Later ones win.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from detaudit.spec.document import Document, Location
from detaudit.spec.model import KEYS

# These sections are merged setting by setting.
MERGED_SECTIONS = ("attack", "flags")
# An audit has exactly one of these keys.
WORKLOAD_KEYS = ("model", "script")
_IMPLIED_LOOPS = {"attack": "attack", "optimizer": "train"}


@dataclass(eq=False)
class KeySource:
    """The keys from one place. Flags and keyword arguments have no document."""

    given: dict[str, Any]
    document: Document | None = None
    # This is the source's own location in the document.
    prefix: Location = ()
    # This is set for the top of a file that has `audits`, which all inherit its keys.
    inherited: bool = False
    # These are the given values that passed validation, as it converted them.
    valid: dict[str, Any] = field(default_factory=dict)

    @property
    def folder(self) -> Path:
        """The folder that this source's relative paths start from."""
        if self.document:
            return self.document.file.absolute().parent
        return Path.cwd()


class MergedKeys:
    """One audit's keys. In `values`, a value that was invalid is None. `source_of` says where each came from."""

    def __init__(self, sources: Sequence[KeySource]) -> None:
        self.sources = sources
        self.values: dict[str, Any] = {}
        self.source_of: dict[str, KeySource] = {}
        for source in sources:
            for key in source.given:
                if key in KEYS:
                    self._take(source, key)
        self._imply_loop()

    def in_file(self) -> dict[str, Any]:
        """Return the values that the audit would have without the flags."""
        return MergedKeys([source for source in self.sources if source.document]).values

    def _take(self, source: KeySource, key: str) -> None:
        earlier = self.values.pop(key, None)
        # `key: null` restores the default.
        if source.given[key] is None:
            return
        if key in WORKLOAD_KEYS:
            for workload_key in WORKLOAD_KEYS:
                self.values.pop(workload_key, None)
        value = source.valid.get(key)
        if value and earlier:
            value = _combine(key, earlier, value, is_flag=source.document is None)
        self.values[key] = value
        self.source_of[key] = source

    def _imply_loop(self) -> None:
        """Choose the loop that `attack` or `optimizer` needs, unless that key is only inherited."""
        if "loop" in self.values or "script" in self.values:
            return
        for key, loop in _IMPLIED_LOOPS.items():
            if key in self.values and not self.source_of[key].inherited:
                self.values["loop"] = loop
                self.source_of["loop"] = self.source_of[key]
                return


def _combine(key: str, earlier: Any, later: Any, *, is_flag: bool) -> Any:
    """Return the value of a key that two sources give."""
    if key in MERGED_SECTIONS:
        settings = {name: getattr(later, name) for name in later.model_fields_set}
        return earlier.model_copy(update=settings)
    # Flags add to the file's `allow` and `init_kwargs`, instead of replacing them.
    if is_flag and key == "allow":
        return earlier + later
    if is_flag and key == "init_kwargs":
        return earlier | later
    return later
