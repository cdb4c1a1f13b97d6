"""Turns the way in which a command ends into its exit status. Status 1 means that runs differ, so no error has it."""

import functools
import signal
import sys
import traceback
from collections.abc import Callable
from typing import ParamSpec

import typer

from detaudit.errors import DetauditError, RunError, UsageError

BAD_USAGE = 2
NO_ANSWER = 3
INTERRUPTED = 130
Parameters = ParamSpec("Parameters")


class _Terminated(BaseException):
    """Raised on SIGTERM or SIGHUP, to end a command with no report but still clean up its processes and folders."""


def raise_on_termination() -> None:
    """Make SIGTERM and SIGHUP end the command as an exception does, unless they are ignored or handled already."""
    for ending in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(ending) is signal.SIG_DFL:
            signal.signal(ending, _terminate)


def _terminate(*_: object) -> None:
    raise _Terminated


def exits(command: Callable[Parameters, int]) -> Callable[Parameters, None]:
    """Wrap a command so that it exits with the status that it returns, or with one that fits its error."""

    @functools.wraps(command)
    def guarded(*args: Parameters.args, **kwargs: Parameters.kwargs) -> None:
        try:
            status = command(*args, **kwargs)
        except (KeyboardInterrupt, _Terminated):
            print("interrupted", file=sys.stderr)
            status = INTERRUPTED
        except UsageError as error:
            print(f"error: {error}", file=sys.stderr)
            status = BAD_USAGE
        except (DetauditError, OSError) as error:
            if isinstance(error, RunError) and error.details:
                print(error.details, file=sys.stderr)
            print(f"error: {error}", file=sys.stderr)
            status = NO_ANSWER
        except Exception:
            print(f"{traceback.format_exc()}error: detaudit itself failed; please report this", file=sys.stderr)
            status = NO_ANSWER
        raise typer.Exit(status)

    return guarded
