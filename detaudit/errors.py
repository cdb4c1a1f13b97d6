"""The errors that detaudit raises on purpose."""


class DetauditError(Exception):
    """Base of every error whose message is written for the user."""


class UsageError(DetauditError):
    """A wrong flag, spec, file or device. Nothing was audited."""


class RunError(DetauditError):
    """A run gave no answer: the user's code raised, crashed or timed out."""

    def __init__(self, message: str, details: str = "") -> None:
        super().__init__(message)
        self.details = details


class CannotReload(DetauditError):
    """The model's file does not start afresh in a process that has run it, so each run needs a new interpreter."""


class OwnFailure(RunError):
    """detaudit's own recorder raised an error. `details` has the traceback and the versions."""


class MissingFeature(RunError):
    """The audit needs a private name that this torch lacks."""
