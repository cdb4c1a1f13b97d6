"""Gives the trackers their local stores, and tells the auditor what was held back."""

import sys
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from detaudit.errors import RunError
from detaudit.files import shown_path
from detaudit.record.frames import Frames
from detaudit.record.uploads import guard
from detaudit.trace import alarm
from detaudit.trace.names import REFUSAL, STORES, UPLOADS_FLAG, USED
from detaudit.trace.sites import user_frame

_FOLDER = Path(guard.FOLDER)
FRAMES = Frames()
# Some programs build paths from the name that a tracker gives their run.
RUN_NAME = "detaudit"


def store_of(library: str) -> Path:
    """Return the folder that takes the place of a library's server, making it if need be."""
    store = _FOLDER / STORES / library
    store.mkdir(parents=True, exist_ok=True)
    return store


def note_offline(tracker: str) -> None:
    """Have the report say that this tracker was kept from its server."""
    with suppress(OSError):
        (_FOLDER / USED / tracker).touch()


def refuse_upload(service: str, request: str) -> NoReturn:
    _stop(
        f"the program was stopped before it could change anything on {service} ({request}){_at_user_line()}, "
        f"since an audit would do so in every run. Switch that off in the program, or pass {UPLOADS_FLAG}"
    )


def refuse_read(tracker: str, call: str) -> NoReturn:
    _stop(
        f"an audit runs {tracker} offline, where `{call}`{_at_user_line()} cannot work. "
        f"With {UPLOADS_FLAG} it is online, and every run is logged there"
    )


def _stop(message: str) -> NoReturn:
    """End the audit, even if the program catches the error."""
    alarm.write(str(_FOLDER / REFUSAL), message)
    alarm.sound(message)
    raise RunError(message)


def _at_user_line() -> str:
    """Return words such as " at train.py:41", or an empty string if none of the user's code is on the stack."""
    frame = user_frame(FRAMES.stack(sys._getframe()))
    if frame is None:
        return ""
    return f" at {shown_path(frame.file)}:{frame.line}"
