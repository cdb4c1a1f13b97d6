"""The work that `detaudit run` and `detaudit script` share: load the specs, run the audits and deliver the reports."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from detaudit.files import check_path, shown_path
from detaudit.spec.load import load_specs
from detaudit.spec.model import KEYS, Spec
from detaudit.spec.target import split_target


def audit_command(flags: dict[str, Any]) -> int:
    """Run the audits that the flags describe, and return the exit status."""
    config: Path | None = flags["config"]
    specs = load_specs(config, _given_keys(flags))

    # The slow imports come only here, so that a mistake in the spec is reported at once.
    from detaudit.cli.output import Output

    output = Output.from_flags(flags, _input_files(config, specs))

    from detaudit.cli.progress import progress_display
    from detaudit.report.model import Verdict
    from detaudit.suite import audit_all

    repro = flags["repro"]
    if repro:
        check_path(repro / "repro.py", "--repro")
    update_baseline = flags["update_baseline"]
    folder = config.parent if config else Path()
    with progress_display(quiet=flags["quiet"]) as progress:
        reports = audit_all(specs, progress, folder=folder, repro=repro, update_baseline=update_baseline)
    reports = [replace(report, files=_audited_files(spec, config)) for spec, report in zip(specs, reports, strict=True)]
    status = output.deliver(reports)
    # An updated baseline accepts every finding, but only of an audit that has one and that came to a full answer.
    have_baselines = all(spec.baseline for spec in specs)
    are_complete = all(report.verdict is not Verdict.INCONCLUSIVE and not report.unfinished for report in reports)
    if update_baseline and have_baselines and are_complete:
        return 0
    return status


def _given_keys(flags: dict[str, Any]) -> dict[str, Any]:
    """Return the flags that are keys of the spec, apart from those that the user left out."""
    given = {key: flags[key] for key in KEYS if flags.get(key) not in (None, False, [])}
    # False means "not given" for the other switches. This one is on unless it is turned off.
    if flags["restore_files"] is False:
        given["restore_files"] = False
    return given


def _audited_files(spec: Spec, config: Path | None) -> tuple[str, ...]:
    """Return the model's file or the program, and the config file, as far as the audit has them."""
    words = spec.script or ()
    if spec.model:
        source, _ = split_target(spec.model)
        words = (source,)
    python_files = [_in_folder(spec, word) for word in words if word.endswith(".py")]
    files = python_files[:1]
    if config:
        files.append(config)
    return tuple(shown_path(str(file)) for file in files)


def _input_files(config: Path | None, specs: Sequence[Spec]) -> list[Path]:
    """Return the files that the audits read, so that no report can be written over one of them."""
    arguments = []
    for spec in specs:
        arguments += [_in_folder(spec, word) for word in spec.script or ()]
        if spec.variant:
            arguments += _words_as_paths(spec.variant.value)
    files = list(_paths([config, *specs]))
    files += [argument for argument in arguments if os.path.isfile(argument)]
    return files


def _in_folder(spec: Spec, word: str) -> Path:
    return (spec.folder or Path()) / word


def _words_as_paths(value: object) -> list[Path]:
    """Return the words in a variant's value, each of which may name a file."""
    if isinstance(value, dict):
        words = list(value.values())
    elif isinstance(value, list):
        words = value
    else:
        words = [value]
    return [Path(split_target(word)[0]) for word in words if isinstance(word, str)]


def _paths(value: object) -> Iterator[Path]:
    """Yield every path that the specs hold, such as those of baselines, weights and inputs."""
    if isinstance(value, Path):
        yield value
    elif isinstance(value, BaseModel | dict):
        yield from _paths(list(dict(value).values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _paths(item)
