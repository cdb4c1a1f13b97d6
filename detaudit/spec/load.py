"""Turns a YAML file and command-line flags into specs, or into a list of every mistake.

An audit's keys come from up to three layers: the top of the file, its own entry under `audits`, and the flags. Each
layer is validated alone, so that a mistake is reported where it was made. The layers are then merged, later ones
winning, and `rules` checks the keys against each other.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from detaudit.errors import UsageError
from detaudit.spec import messages, rules
from detaudit.spec.document import Document, Location, read_document
from detaudit.spec.inputs import shorthand
from detaudit.spec.model import KEYS, Spec
from detaudit.spec.values import Validating, shown
from detaudit.spec.variants import read_variant

MAX_MISTAKES = 50
# These sections are merged key by key. Other values replace the one that they override, but see `_merge`.
_MERGED = ("attack", "flags")
# An audit has exactly one of these keys.
_SUBJECTS = ("model", "script")
# These keys say how to build or start a workload, so the Python API refuses them.
_FOR_BUILDING = (
    "model", "script", "device", "fresh", "timeout", "step_on", "init_args", "init_kwargs", "weights", "mode", "inputs",
    "keyword_inputs", "restore_files", "keep_limit", "keep_outputs", "allow_uploads",
)  # fmt: skip
_FLAG_NAMES = {
    "model": "the model",
    "script": "the program",
    "inputs": "--input",
    "keyword_inputs": "--input",
    "init_args": "--init-arg",
    "init_kwargs": "--init-arg",
    "method": "--attack",
}


@dataclass(eq=False)
class _KeySource:
    """One layer of keys: the top of the file, one entry of `audits`, or the flags, which have no document."""

    given: dict[str, Any]
    document: Document | None = None
    # This is the layer's own location in the document.
    prefix: Location = ()
    # This is set for the top of a file that has `audits`, which all inherit its keys.
    inherited: bool = False
    # These are the given values that passed validation, as it converted them.
    valid: dict[str, Any] = field(default_factory=dict)

    @property
    def folder(self) -> Path:
        return self.document.file.absolute().parent if self.document else Path.cwd()


class _Mistakes:
    """Collects error messages, so that all are raised together in the order of the file."""

    def __init__(self, as_flags: bool = True) -> None:
        self._as_flags = as_flags
        self.lines: dict[str, tuple[int, int]] = {}

    def add(self, layer: _KeySource, location: Location, text: str, *, key: bool = False) -> None:
        """Add a mistake at a location in a layer. With `key`, the mistake is the key itself, which `text` names."""
        if layer.document:
            line, column = layer.document.position(layer.prefix + location, key=key)
            subject = f"{messages.dotted(location)}: " if location and not key else ""
            self.lines[f"{layer.document.file}:{line}:{column}: {subject}{text}"] = line, column
        elif not self._as_flags:
            self.lines[text if key else f"{messages.dotted(location)}: {text}"] = 0, 0
        else:
            name = str(location[1] if location[0] in _MERGED and len(location) > 1 else location[0])
            self.lines[f"{_FLAG_NAMES.get(name, '--' + name.replace('_', '-'))}: {text}"] = 0, 0

    def raise_any(self) -> None:
        lines = sorted(self.lines, key=self.lines.__getitem__)
        if len(lines) > MAX_MISTAKES:
            lines[MAX_MISTAKES:] = [f"... and {len(lines) - MAX_MISTAKES} more"]
        if lines:
            raise UsageError("\n".join(lines))


def load_specs(config: Path | None, overrides: Mapping[str, object]) -> tuple[Spec, ...]:
    """Return a spec for each audit in `config`, and each variant. `overrides` are the given flags, by field name."""
    mistakes = _Mistakes()
    flags = _KeySource(_from_flags(overrides))
    top, entries = _file_layers(read_document(config), mistakes) if config else (_KeySource({}), [])
    # Where a flag replaces a value in the file, a path in that value need not exist.
    replaced = {*flags.given.keys() - {"allow"}, *(_SUBJECTS if flags.given.keys() & _SUBJECTS else ())}
    for layer in (top, *entries, flags):
        _validate(layer, mistakes, unused=set() if layer is flags else replaced)

    specs: list[Spec] = []
    names: set[str | None] = set()
    # A misfit is a key that has no meaning in an audit, such as `loop` for a script.
    misfits: dict[tuple[_KeySource, str], str] = {}
    used: set[tuple[_KeySource, str]] = set()
    stacks: list[tuple[_KeySource, ...]] = [(top, entry, flags) for entry in entries]
    for layers in stacks or [(top, flags)]:
        keys, sources = _merge(layers)
        if not keys.keys() & _SUBJECTS and not any(layer.given.get(key) for layer in layers for key in _SUBJECTS):
            if config is None:
                raise UsageError("nothing to audit: name a model file, or a spec with --config")
            mistakes.add(layers[-2], (), "nothing to audit: give `model` or `script`")
        for key, reason in _misfits(keys).items():
            # A flag that picks another loop sets the file's settings for the old one aside.
            set_aside = "loop" in flags.given and sources[key] is not flags
            if not (set_aside and not rules.misfit(key, _merge(layers[:-1])[0])):
                misfits[sources[key], key] = reason
            del keys[key]
        used.update((layer, key) for key in keys for layer in (layers if key in _MERGED else [sources[key]]))
        spec = _build(keys, sources, layers, mistakes)
        if spec.name and spec.name in names:
            mistakes.add(sources["name"], ("name",), f"two audits are called {shown(spec.name)}")
        names.add(spec.name)
        specs += _one_for_each_variant(spec, sources, mistakes)
    # A key that several audits share needs a meaning in only one of them.
    for (layer, key), reason in misfits.items():
        if (layer, key) not in used:
            mistakes.add(layer, (key,), f"`{key}` {reason}", key=True)
    mistakes.raise_any()
    return tuple(specs)


def live_specs(options: Mapping[str, object]) -> list[Spec]:
    """Return the specs for an object that already exists, from the keyword arguments of the Python API."""
    if built := [key for key in options if key in _FOR_BUILDING]:
        raise UsageError(f"`{built[0]}` does not apply to a live object; set it up yourself before the audit")
    mistakes, given = _Mistakes(as_flags=False), _KeySource(dict(options))
    _validate(given, mistakes, unused=set())
    keys, sources = _merge((given,))
    for key, reason in _misfits(keys).items():
        mistakes.add(given, (key,), reason)
    specs = _one_for_each_variant(_build(keys, sources, (given,), mistakes), sources, mistakes)
    mistakes.raise_any()
    return specs


def _one_for_each_variant(spec: Spec, sources: dict[str, _KeySource], mistakes: _Mistakes) -> list[Spec]:
    """Return a copy of the spec for each change in `vary`, or the spec alone if it has none."""
    specs = []
    for index, text in enumerate(dict.fromkeys(spec.vary or ())):
        try:
            variant = read_variant(text, spec, Validating(sources["vary"].folder))
        except ValueError as error:
            mistakes.add(sources["vary"], ("vary", index), str(error))
            continue
        forward = {"loop": "forward", "steps": None} if variant.key == "batch" else {}
        specs.append(spec.model_copy(update={"variant": variant, **forward}))
    return specs or [spec]


def _from_flags(overrides: Mapping[str, object]) -> dict[str, Any]:
    """Put the flags into the form that a file has, with each `--input` as a positional or a keyword input."""
    given: dict[str, Any] = {key: value for key, value in overrides.items() if value is not None}
    for text in given.pop("inputs", ()):
        name, _, tensor = text.rpartition("=")
        if name:
            given.setdefault("keyword_inputs", {})[name.strip()] = shorthand(tensor)
        else:
            given.setdefault("inputs", []).append(shorthand(tensor))
    if given.get("attack") == {}:
        del given["attack"]
    return given


def _file_layers(document: Document, mistakes: _Mistakes) -> tuple[_KeySource, list[_KeySource]]:
    """Return the layer for the top of the file, and one for each entry of `audits`."""
    if not isinstance(document.data, dict):
        found = "nothing" if document.data is None else shown(document.data)
        raise UsageError(f"{document.file}:1:1: expected keys such as `model: net.py`, found {found}")
    top = _KeySource(dict(document.data), document, inherited="audits" in document.data)
    for location, text in document.problems:
        mistakes.add(top, location, text, key=True)
    audits = top.given.pop("audits", None)
    if top.inherited and not (isinstance(audits, list) and audits and all(isinstance(item, dict) for item in audits)):
        mistakes.add(top, ("audits",), "expected a list of mappings, one for each audit")
        mistakes.raise_any()
    return top, [_KeySource(item, document, ("audits", index)) for index, item in enumerate(audits or ())]


def _validate(layer: _KeySource, mistakes: _Mistakes, unused: set[str]) -> None:
    """Fill `layer.valid` key by key, so that one wrong value does not hide mistakes among the others.

    Files that the keys in `unused` name need not exist.
    """
    if all(layer.given.get(key) for key in _SUBJECTS):
        mistakes.add(layer, ("script",), "an audit has a `model` or a `script`, not both; list two under `audits`")
    for key, value in layer.given.items():
        if key not in KEYS:
            mistakes.add(layer, (key,), messages.unknown_key((key,)), key=True)
        elif value is not None:
            try:
                given = {key: _as_text(layer, (key,), value)}
                spec = Spec.model_validate(given, context=Validating(layer.folder, check=key not in unused))
                layer.valid[key] = getattr(spec, key)
            except ValidationError as failure:
                for error in failure.errors(include_url=False):
                    unknown = error["type"] == "extra_forbidden"
                    text = messages.unknown_key(error["loc"]) if unknown else messages.describe(error)
                    mistakes.add(layer, error["loc"], text, key=unknown)


def _as_text(layer: _KeySource, location: Location, value: Any) -> object:
    """Undo YAML's reading of numbers where text is meant, as in `module: 3.10` or `[train.py, --lr, 1e-3]`."""
    if layer.document is None or location[0] not in ("name", "script", "allow", "loss"):
        return value
    if isinstance(value, list):
        return [_as_text(layer, (*location, index), item) for index, item in enumerate(value)]
    if isinstance(value, dict):
        return {key: _as_text(layer, (*location, key), item) for key, item in value.items()}
    return layer.document.as_typed(layer.prefix + location, value)


def _merge(layers: tuple[_KeySource, ...]) -> tuple[dict[str, Any], dict[str, _KeySource]]:
    """Return the merged values, and the layer that each came from.

    Later layers win. A value that was invalid is None here, and `key: null` restores the default.
    """
    keys: dict[str, Any] = {}
    sources: dict[str, _KeySource] = {}
    for layer in layers:
        for key in (key for key in layer.given if key in KEYS):
            value, earlier = layer.valid.get(key), keys.pop(key, None)
            if layer.given[key] is None:
                continue
            if key in _SUBJECTS:
                keys = {name: item for name, item in keys.items() if name not in _SUBJECTS}
            if key in _MERGED and value and earlier:
                value = earlier.model_copy(update={name: getattr(value, name) for name in value.model_fields_set})
            # Flags add to the file's `allow` and `init_kwargs`, instead of replacing them.
            if key == "allow" and layer.document is None and value and earlier:
                value = earlier + value
            if key == "init_kwargs" and layer.document is None and value and earlier:
                value = earlier | value
            keys[key], sources[key] = value, layer
    # `attack` and `optimizer` each imply their loop, unless they are only inherited.
    for key, loop in (("attack", "attack"), ("optimizer", "train")):
        if key in keys and not keys.keys() & {"loop", "script"} and not sources[key].inherited:
            keys["loop"], sources["loop"] = loop, sources[key]
    return keys, sources


def _misfits(keys: Mapping[str, Any]) -> dict[str, str]:
    return {key: reason for key in keys if (reason := rules.misfit(key, keys))}


def _build(
    keys: dict[str, Any], sources: dict[str, _KeySource], layers: tuple[_KeySource, ...], mistakes: _Mistakes
) -> Spec:
    """Make a spec from merged values that are already validated, and note the conflicts among them."""
    fields = {key: value for key, value in keys.items() if value is not None}
    for key in fields.keys() & _SUBJECTS:
        if sources[key].document and not (key == "model" and Path(fields[key]).is_absolute()):
            fields["folder"] = sources[key].folder
    in_file = _merge(tuple(layer for layer in layers if layer.document))[0]
    spec = Spec.model_construct(**fields, keeps_init_inputs=not in_file.keys() & {"init_args", "init_kwargs"})
    # An invalid `targets` or `attack` is None here, and would give false conflicts.
    if None not in (keys.get("targets", ...), keys.get("attack", ...)):
        for location, text in rules.conflicts(spec):
            key = str(location[0])
            setters = [
                layer for layer in layers if location[-1] in getattr(layer.valid.get(key), "model_fields_set", ())
            ]
            mistakes.add(setters[-1] if setters else sources[key], location, text)
    return spec
