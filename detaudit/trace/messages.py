"""What the auditor and a model's process send each other over their connection."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from detaudit.errors import CannotReload, RunError, UsageError
from detaudit.trace.plan import Run


@dataclass(frozen=True, kw_only=True)
class Request:
    """Asks the model's process to make one run."""

    # This is a validated `Spec`, dumped so that the model's process need not import pydantic.
    spec: Mapping[str, Any]
    run: Run


class Stage(Enum):
    """How far the model's process has come."""

    # READY is sent once, when torch has been imported.
    READY = auto()
    # LOADED is sent in each run, when the model's file has been executed.
    LOADED = auto()
    DONE = auto()


Reply = Stage | UsageError | RunError | CannotReload
