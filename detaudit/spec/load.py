"""Turns a YAML file and command-line flags into specs, or into a list of every mistake.

An audit's keys come from several sources. Each source is validated alone, so that a mistake is reported where it was
made. The sources are then merged, and `rules` checks the keys against each other.
"""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from detaudit.errors import UsageError
from detaudit.migrations.formats import upgraded_spec
from detaudit.spec import messages, rules
from detaudit.spec.document import Document, Location, read_document
from detaudit.spec.inputs import shorthand
from detaudit.spec.mistakes import Mistakes
from detaudit.spec.model import KEYS, Spec
from detaudit.spec.sources import MERGED_SECTIONS, WORKLOAD_KEYS, KeySource, MergedKeys
from detaudit.spec.values import PathContext, shown
from detaudit.spec.variants import read_variant

# These keys say how to build or start a workload, so the Python API refuses them.
_BUILDING_KEYS = (
    "model", "script", "device", "fresh", "timeout", "step_on", "init_args", "init_kwargs", "weights", "mode", "inputs",
    "keyword_inputs", "restore_files", "keep_limit", "keep_outputs", "allow_uploads",
)  # fmt: skip
# Under these keys, whatever looks like a number is meant as text.
_TEXT_KEYS = ("name", "script", "allow", "loss")


def load_specs(config: Path | None, overrides: Mapping[str, object]) -> tuple[Spec, ...]:
    """Return a spec for each audit in `config`, and each variant. `overrides` are the given flags, by field name."""
    mistakes = Mistakes(as_flags=True)
    misfits = _Misfits()
    specs: list[Spec] = []
    names: set[str | None] = set()
    for keys in _keys_of_each_audit(config, overrides, mistakes):
        _check_for_workload(keys, mistakes)
        misfits.remove_from(keys)
        spec = _build(keys, mistakes)
        if spec.name and spec.name in names:
            mistakes.add(keys.source_of["name"], ("name",), f"two audits are called {shown(spec.name)}")
        names.add(spec.name)
        specs += _one_for_each_variant(spec, keys, mistakes)
    misfits.report(mistakes)
    mistakes.raise_any()
    return tuple(specs)


def live_specs(options: Mapping[str, object]) -> list[Spec]:
    """Return the specs for an object that already exists, from the keyword arguments of the Python API."""
    for key in options:
        if key in _BUILDING_KEYS:
            raise UsageError(f"`{key}` does not apply to a live object, which you build yourself and which runs here")
    mistakes = Mistakes(as_flags=False)
    source = KeySource(dict(options))
    _validate(source, mistakes)
    keys = MergedKeys([source])
    for key, reason in rules.misfits(keys.values).items():
        mistakes.add(source, (key,), reason)
    specs = _one_for_each_variant(_build(keys, mistakes), keys, mistakes)
    mistakes.raise_any()
    return specs


def _keys_of_each_audit(config: Path | None, overrides: Mapping[str, object], mistakes: Mistakes) -> list[MergedKeys]:
    """Read, validate and merge the sources. The flags are the last source of every audit."""
    flags = KeySource(_from_flags(overrides))
    if config is None:
        _validate(flags, mistakes)
        return [MergedKeys([flags])]
    document = read_document(config)
    document.data = upgraded_spec(document.data)
    top, entries = _sources_in_file(document, mistakes)
    replaced = flags.given.keys() - {"allow"}
    if not replaced.isdisjoint(WORKLOAD_KEYS):
        replaced.update(WORKLOAD_KEYS)
    for source in (top, *entries):
        _validate(source, mistakes, replaced)
    _validate(flags, mistakes)
    if not entries:
        return [MergedKeys([top, flags])]
    return [MergedKeys([top, entry, flags]) for entry in entries]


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


def _sources_in_file(document: Document, mistakes: Mistakes) -> tuple[KeySource, list[KeySource]]:
    """Return the source for the top of the file, and one for each entry of `audits`."""
    if not isinstance(document.data, dict):
        found = "nothing" if document.data is None else shown(document.data)
        raise UsageError(f"{document.file}:1:1: expected keys such as `model: net.py`, found {found}")
    top = KeySource(dict(document.data), document, inherited="audits" in document.data)
    for location, text in document.problems:
        mistakes.add(top, location, text, at_key=True)
    if not top.inherited:
        return top, []
    audits = top.given.pop("audits")
    is_list_of_mappings = isinstance(audits, list) and all(isinstance(entry, dict) for entry in audits)
    if not is_list_of_mappings or not audits:
        mistakes.add(top, ("audits",), "expected a list of mappings, one for each audit")
        mistakes.raise_any()
    return top, [KeySource(entry, document, ("audits", index)) for index, entry in enumerate(audits)]


def _validate(source: KeySource, mistakes: Mistakes, replaced: Collection[str] = ()) -> None:
    """Fill `source.valid` key by key, so that one wrong value does not hide mistakes among the others.

    `replaced` has the keys that a flag replaces. The files that those name need not exist.
    """
    if all(source.given.get(key) for key in WORKLOAD_KEYS):
        mistakes.add(source, ("script",), "an audit has a `model` or a `script`, not both; list two under `audits`")
    for key, value in source.given.items():
        if key not in KEYS:
            mistakes.add(source, (key,), messages.unknown_key((key,)), at_key=True)
            continue
        if value is None:
            continue
        if source.document and key in _TEXT_KEYS:
            value = _numbers_as_text(source.document, (*source.prefix, key), value)
        context = PathContext(source.folder, must_exist=key not in replaced)
        try:
            spec = Spec.model_validate({key: value}, context=context)
        except ValidationError as failure:
            for error in failure.errors(include_url=False):
                mistakes.add(source, error["loc"], messages.describe(error), at_key=messages.is_unknown_key(error))
        else:
            source.valid[key] = getattr(spec, key)


def _numbers_as_text(document: Document, location: Location, value: Any) -> object:
    """Undo YAML's reading of numbers, as in `module: 3.10` or `[train.py, --lr, 1e-3]`."""
    if isinstance(value, list):
        return [_numbers_as_text(document, (*location, index), item) for index, item in enumerate(value)]
    if isinstance(value, dict):
        return {key: _numbers_as_text(document, (*location, key), item) for key, item in value.items()}
    return document.as_typed(location, value)


def _check_for_workload(keys: MergedKeys, mistakes: Mistakes) -> None:
    """Note a mistake if no source names a model or a script."""
    for key in WORKLOAD_KEYS:
        if key in keys.values or any(source.given.get(key) for source in keys.sources):
            return
    in_file = [source for source in keys.sources if source.document]
    if not in_file:
        raise UsageError("nothing to audit: name a model file, or a spec with --config")
    mistakes.add(in_file[-1], (), "nothing to audit: give `model` or `script`")


class _Misfits:
    """The keys that have no meaning in an audit, such as `loop` for a script.

    A key that several audits share needs a meaning in only one of them, so misfits are reported after the last audit.
    """

    def __init__(self) -> None:
        self._reasons: dict[tuple[KeySource, str], str] = {}
        self._used: set[tuple[KeySource, str]] = set()

    def remove_from(self, keys: MergedKeys) -> None:
        """Take the misfits out of one audit's keys, and note that the other keys are used."""
        for key, reason in rules.misfits(keys.values).items():
            if not _is_set_aside_by_loop_flag(key, keys):
                self._reasons[keys.source_of[key], key] = reason
            del keys.values[key]
        for key in keys.values:
            self._used.add((keys.source_of[key], key))
            if key in MERGED_SECTIONS:
                self._used.update((source, key) for source in keys.sources)

    def report(self, mistakes: Mistakes) -> None:
        for (source, key), reason in self._reasons.items():
            if (source, key) not in self._used:
                mistakes.add(source, (key,), f"`{key}` {reason}", at_key=True)


def _is_set_aside_by_loop_flag(key: str, keys: MergedKeys) -> bool:
    """Return whether the key is the file's setting for its own loop, while --loop picks another. That is no mistake."""
    flags = keys.sources[-1]
    if "loop" not in flags.given or keys.source_of[key] is flags:
        return False
    return rules.misfit(key, keys.in_file()) is None


def _build(keys: MergedKeys, mistakes: Mistakes) -> Spec:
    """Make a spec from merged values that are already validated, and note the conflicts among them."""
    fields = {key: value for key, value in keys.values.items() if value is not None}
    for key in fields.keys() & WORKLOAD_KEYS:
        source = keys.source_of[key]
        # Validation has made the path of a model's file absolute. A script or a module still needs the folder.
        is_model_file = key == "model" and Path(fields[key]).is_absolute()
        if source.document and not is_model_file:
            fields["folder"] = source.folder
    keeps_init_inputs = keys.in_file().keys().isdisjoint({"init_args", "init_kwargs"})
    spec = Spec.model_construct(**fields, keeps_init_inputs=keeps_init_inputs)
    # An invalid `targets` or `attack` is missing from the spec, and would give false conflicts.
    invalid = keys.values.keys() - fields.keys()
    if invalid.isdisjoint({"targets", "attack"}):
        for location, text in rules.conflicts(spec):
            mistakes.add(_source_of_setting(location, keys), location, text)
    return spec


def _source_of_setting(location: Location, keys: MergedKeys) -> KeySource:
    """Return the source that gave the value at `location`. In a merged section, that may differ for each setting."""
    key = str(location[0])
    for source in reversed(keys.sources):
        settings = getattr(source.valid.get(key), "model_fields_set", ())
        if location[-1] in settings:
            return source
    return keys.source_of[key]


def _one_for_each_variant(spec: Spec, keys: MergedKeys, mistakes: Mistakes) -> list[Spec]:
    """Return a copy of the spec for each change in `vary`, or the spec alone if it has none."""
    specs = []
    for index, text in enumerate(dict.fromkeys(spec.vary or ())):
        source = keys.source_of["vary"]
        try:
            variant = read_variant(text, spec, PathContext(source.folder))
        except ValueError as error:
            mistakes.add(source, ("vary", index), str(error))
            continue
        update: dict[str, object] = {"variant": variant}
        if variant.key == "batch":
            update.update(loop="forward", steps=None)
        specs.append(spec.model_copy(update=update))
    return specs or [spec]
