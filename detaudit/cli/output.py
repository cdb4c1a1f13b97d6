"""Sends reports to the terminal and to the files asked for."""

import contextlib
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.console import Console

from detaudit.cli.options import key
from detaudit.gate.verdict import no_answer
from detaudit.report.formats.annotations import annotations
from detaudit.report.formats.table import FORMATS
from detaudit.report.model import Failure, Report
from detaudit.report.outputs import check_paths, withdraw, write_reports
from detaudit.report.terminal import print_reports
from detaudit.report.wording import overall_verdict

_UNFINISHED = Failure(message="the audit has not finished: it is still running, or it was interrupted or failed")
# This gives rich's setting for each value of --color.
_FORCE_TERMINAL = {"auto": None, "always": True, "never": False}


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Drop all further output when a reader such as `head` leaves early.

        Rich would exit with status 1, which here means that runs differ.
        """
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


@dataclass(frozen=True)
class Output:
    """Where reports go and how they are shown. `paths` maps the name of each format to its file."""

    paths: Mapping[str, Path]
    verbose: bool
    color: str
    # This is the saved report that `detaudit report` is drawing again.
    source: Path | None = None

    @classmethod
    def from_flags(cls, flags: Mapping[str, Any], inputs: Iterable[Path] = (), source: Path | None = None) -> "Output":
        """Check the paths before the slow work starts, and replace any old reports there with an inconclusive one."""
        paths = {name: flags[key(name)] for name in FORMATS if flags[key(name)]}
        check_paths(paths, inputs)
        withdraw(paths, no_answer(_UNFINISHED))
        return cls(paths, flags["verbose"], flags["color"], source)

    def deliver(self, reports: Sequence[Report]) -> int:
        """Write and print the reports, and return the exit status. They are printed even if a file fails."""
        stream = sys.stdout
        # A format that goes to standard output has it to itself.
        if Path("/dev/stdout") in self.paths.values():
            stream = sys.stderr
        console = _Console(file=stream, force_terminal=_FORCE_TERMINAL[self.color], highlight=False)
        try:
            write_reports(reports, self.paths)
        finally:
            print_reports(reports, console, verbose=self.verbose, saved=self.paths.get("json", self.source))
        if os.environ.get("GITHUB_ACTIONS") == "true":
            with contextlib.suppress(BrokenPipeError):
                print(annotations(reports), end="", file=stream, flush=True)
        return overall_verdict(reports).exit_status
