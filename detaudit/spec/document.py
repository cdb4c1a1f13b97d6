"""Reads a YAML file into plain data, and remembers the line and column of each value for error messages.

PyYAML only parses the text into nodes. They are converted here, with limits on size and nesting.
"""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from detaudit.errors import UsageError
from detaudit.spec.values import shown

MAX_BYTES = 256 * 1024
# Values are counted with their aliases expanded.
MAX_VALUES = 10_000
MAX_NESTING = 32

# A location is the path of keys and indices that leads to a value.
Location = tuple[str | int, ...]
_TAG = "tag:yaml.org,2002:"
# These are the scalars of YAML 1.2, without the octals, base-60 numbers, dates and yes/no of 1.1.
_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?[0-9](?:_?[0-9]){0,40}",
    "float": r"[-+]?(?:(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?|\.(?:inf|Inf|INF))|\.(?:nan|NaN|NAN)",
    "merge": r"<<",
}
_CURLY_QUOTES = "\u2018\u2019\u201c\u201d\u201e"
# These are the hints for syntax errors, by the words that PyYAML's message has.
_SYNTAX_HINTS = {
    "alias": 'a pattern that starts with * needs quotes, as in "*.bn"',
    "escape": "write paths with / or in single quotes",
    "single document": "list several audits under `audits`",
    "mapping values": "check the indentation, and quote text that contains `: `",
}


class _Refused(Exception):
    """The file has something that a spec may not have. `mark` is PyYAML's position for it."""

    def __init__(self, mark: Any, message: str) -> None:
        super().__init__(message)
        self.mark = mark


class _Loader(yaml.SafeLoader):
    """A loader that only composes nodes, within the limits. No constructor ever runs."""

    yaml_implicit_resolvers: dict[Any, Any] = {  # noqa: RUF012
        None: [(_TAG + name, re.compile(rf"(?:{pattern})\Z")) for name, pattern in _SCALARS.items()]
    }
    nesting = 0
    composed = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.composed += 1
        # A value in a mapping takes two nodes, since its key is one too.
        _check_limits(self.get_mark(), self.nesting, self.composed // 2)
        self.nesting += 1
        node = super().compose_node(parent, index)
        self.nesting -= 1
        return node


@dataclass
class Document:
    """A YAML file's data, with the place of each key and value."""

    file: Path
    data: object = None
    # These are the mistakes that did not stop the reading, such as a repeated key.
    problems: list[tuple[Location, str]] = field(default_factory=list)
    _values: dict[Location, yaml.Node] = field(default_factory=dict)
    _keys: dict[Location, yaml.Node] = field(default_factory=dict)
    _count: int = 0

    def position(self, location: Location, *, of_key: bool = False) -> tuple[int, int]:
        """Return the line and column of a value, or with `of_key` of its key, counting from 1.

        Steps of `location` that the file lacks, as in an abbreviated mapping, are skipped.
        """
        found: Location = ()
        for step in location:
            if (*found, step) in self._values:
                found = (*found, step)
        node = self._values.get(found)
        if node is None:
            return 1, 1
        # A list or a mapping may start on a later line, so a mistake in it is shown at its key.
        shows_key = of_key or not isinstance(node, yaml.ScalarNode)
        if shows_key and found in self._keys:
            node = self._keys[found]
        return node.start_mark.line + 1, node.start_mark.column + 1

    def as_typed(self, location: Location, value: object) -> object:
        """Return a number as the text that the file has, so that a name or an argument such as `3.10` is kept."""
        if isinstance(value, int | float) and location in self._values:
            return self._values[location].value
        return value

    def _convert(self, node: yaml.Node, location: Location, nesting: int) -> object:
        self._count += 1
        _check_limits(node.start_mark, nesting, self._count)
        self._values[location] = node
        kind = node.tag.removeprefix(_TAG)
        if isinstance(node, yaml.MappingNode) and kind == "map":
            mapping = {}
            for name, (key, value) in self._entries(node, location, nesting).items():
                self._keys[(*location, name)] = key
                mapping[name] = self._convert(value, (*location, name), nesting + 1)
            return mapping
        if isinstance(node, yaml.SequenceNode) and kind == "seq":
            return [self._convert(item, (*location, index), nesting + 1) for index, item in enumerate(node.value)]
        if isinstance(node, yaml.ScalarNode) and (kind == "str" or kind in _SCALARS):
            return _scalar(node, kind)
        raise _Refused(node.start_mark, f"the tag {shown(node.tag.replace(_TAG, '!!'))} is not allowed in a spec")

    def _entries(self, node: yaml.Node, location: Location, nesting: int) -> dict[str, tuple[yaml.Node, yaml.Node]]:
        """Return a mapping's key and value nodes by name, including those that `<<` merges into it."""
        if not isinstance(node, yaml.MappingNode):
            raise _Refused(node.start_mark, "`<<` merges a mapping or a list of mappings")
        own: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        merged: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise _Refused(key.start_mark, "a key must be a word, not a list or a mapping")
            if key.tag == _TAG + "merge":
                sources = value.value if isinstance(value, yaml.SequenceNode) else [value]
                for source in sources:
                    self._count += 1 + len(source.value)
                    _check_limits(key.start_mark, nesting, self._count)
                    merged = self._entries(source, location, nesting + 1) | merged
                continue
            if key.value in own:
                first_key, _ = own[key.value]
                problem = f"{shown(key.value)} is given twice, first on line {first_key.start_mark.line + 1}"
                self.problems.append(((*location, key.value), problem))
            own[key.value] = key, value
        return merged | own


def read_document(file: Path) -> Document:
    """Read a YAML file. Raise UsageError if it is not YAML that a spec could be made of."""
    text = _read_text(file)
    document = Document(file)
    try:
        root = yaml.compose(text, _Loader)
        if root is not None:
            document.data = document._convert(root, (), 0)
    except _Refused as error:
        raise UsageError(f"{file}:{error.mark.line + 1}:{error.mark.column + 1}: {error}") from None
    except yaml.MarkedYAMLError as error:
        raise UsageError(f"{file}:{_syntax_message(error, text)}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise UsageError(f"{file}:{line}: character U+{error.character:04X} is not allowed in YAML") from None
    except (ValueError, OverflowError):
        # PyYAML does not wrap these errors, which come from an escape such as "\UFFFFFFFF".
        raise UsageError(f"{file}: not valid YAML: a number in an escape or a directive is out of range") from None
    return document


def _read_text(file: Path) -> str:
    try:
        with file.open("rb") as stream:
            raw = stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"{file}: cannot read the spec: {error.strerror}") from None
    if len(raw) > MAX_BYTES:
        raise UsageError(f"{file}: a spec may have at most {MAX_BYTES // 1024} KiB; put tensors in files of their own")
    try:
        # Version 1 of the spec allows UTF-32, and UTF-16 with no byte-order mark. PyYAML's own reader takes neither.
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{file}:{line}: this is not {error.encoding.upper()} text; save the spec as UTF-8") from None
    return _as_yaml(text)


def _as_yaml(text: str) -> str:
    """Clean up what version 1 of the spec allows beyond YAML.

    That is byte-order marks, carriage returns and Ctrl-Z from editors, and no-break spaces from a web page.
    """
    text = re.sub(r"\r+\n?", "\n", text.lstrip("\ufeff").rstrip("\x1a"))
    return re.sub("(?m)^[ \xa0-]+|[:,][ \xa0]+", lambda match: match[0].replace("\xa0", " "), text)


def _scalar(node: yaml.ScalarNode, kind: str) -> object:
    text: str = node.value
    if kind in ("str", "merge"):
        if node.style is None and text.startswith(tuple(_CURLY_QUOTES)):
            raise _Refused(node.start_mark, 'curly quotes do not quote in YAML; use straight ones (")')
        if re.search("[\ud800-\udfff]", text):
            raise _Refused(node.start_mark, "write this character itself, not its surrogate escapes")
        return text
    if not re.fullmatch(_SCALARS[kind], text):
        raise _Refused(node.start_mark, f"{shown(text)} is not a valid !!{kind}")
    if kind == "float":
        return float(text.lower().replace(".inf", "inf").replace(".nan", "nan"))
    if kind == "int":
        return int(text)
    if kind == "bool":
        return text.lower() == "true"
    return None


def _check_limits(mark: Any, nesting: int, count: int) -> None:
    if nesting > MAX_NESTING:
        raise _Refused(mark, f"nested more than {MAX_NESTING} levels deep, or an alias refers to itself")
    if count > MAX_VALUES:
        raise _Refused(mark, f"a spec may have at most {MAX_VALUES:,} values, counting each use of an alias")


def _syntax_message(error: yaml.MarkedYAMLError, text: str) -> str:
    """Return `line:column: message` for a syntax error, with a hint if it is a common one."""
    mark = error.problem_mark or error.context_mark
    line = mark.line if mark else 0
    column = mark.column if mark else 0
    source = "".join(text.split("\n")[line : line + 1])
    message = " ".join(part for part in (error.context, error.problem) if part)
    if error.context_mark and error.context_mark.line != line:
        message += f" (it began on line {error.context_mark.line + 1})"
    if hint := _syntax_hint(message, source):
        message += f"; {hint}"
    return f"{line + 1}:{column + 1}: not valid YAML: {message}"


def _syntax_hint(message: str, source_line: str) -> str | None:
    if "\t" in source_line:
        return "use spaces, not tabs"
    if source_line.startswith("```"):
        return "remove the Markdown fence around the spec"
    for words, hint in _SYNTAX_HINTS.items():
        if words in message:
            return hint
    return None
