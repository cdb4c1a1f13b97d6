"""The work that `detaudit run` and `detaudit script` share: load the specs, run the audits and deliver the reports."""

import os
from collections.abc import Iterator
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
    given = {key: flags[key] for key in KEYS if flags.get(key) not in (None, False, [])}
    # False means "not given" for the other switches. This one is on unless it is turned off.
    if flags["restore_files"] is False:
        given["restore_files"] = False
    specs = load_specs(config, given)

    # The slow imports come only now, so that a mistake in the spec is reported at once.
    from detaudit.cli.output import Output

    # The audit's own input files are gathered, so that no report can be written over one of them.
    arguments = [(spec.folder or Path()) / word for spec in specs for word in spec.script or ()]
    arguments += [word for spec in specs if spec.variant for word in _words(spec.variant.value)]
    output = Output.from_flags(flags, [*_paths([config, *specs]), *filter(os.path.isfile, arguments)])

    from detaudit.cli.progress import progress_display
    from detaudit.suite import audit_all

    if repro := flags["repro"]:
        check_path(repro / "repro.py", "--repro")
    update, folder = flags["update_baseline"], config.parent if config else Path()
    with progress_display(quiet=flags["quiet"]) as progress:
        reports = audit_all(specs, progress, folder=folder, repro=repro, update_baseline=update)
    reports = [replace(report, files=_files(spec, config)) for spec, report in zip(specs, reports, strict=True)]
    status = output.deliver(reports)
    answered = all(report.verdict.exit_status < 2 and not report.unfinished for report in reports)
    return 0 if update and answered and all(spec.baseline for spec in specs) else status


def _files(spec: Spec, config: Path | None) -> tuple[str, ...]:
    """Return the model's file or the program, and the config file, as far as the audit has them."""
    words = [split_target(spec.model)[0]] if spec.model else spec.script or ()
    programs = [(spec.folder or Path()) / word for word in words if word.endswith(".py")]
    return tuple(shown_path(str(file)) for file in (*programs[:1], config) if file)


def _words(value: object) -> list[Path]:
    """Return the words in a variant's value that may name a file."""
    words = value.values() if isinstance(value, dict) else value if isinstance(value, list) else [value]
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
