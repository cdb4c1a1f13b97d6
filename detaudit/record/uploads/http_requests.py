"""Shows a guard each HTTP request before it is sent, whichever client a release of its library uses."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from types import FrameType
from typing import Any
from urllib.parse import unquote, urlsplit

from detaudit.record.patching import hook
from detaudit.record.uploads.offline import FRAMES

_SENDERS = (
    ("requests.sessions", "Session.send"),
    ("httpx", "Client.send"),
    ("httpx", "AsyncClient.send"),
    ("httpx2", "Client.send"),
    ("httpx2", "AsyncClient.send"),
)


@dataclass(frozen=True)
class HttpRequest:
    """An HTTP request that is about to be sent. `callers` has `module.function` names, out to the user's code."""

    method: str
    url: str
    callers: tuple[str, ...]

    @property
    def path(self) -> str:
        return unquote(urlsplit(self.url).path)

    @property
    def has_read_method(self) -> bool:
        return self.method in ("GET", "HEAD", "OPTIONS")

    def comes_from(self, package: str) -> bool:
        return any(caller.startswith(f"{package}.") for caller in self.callers)

    def __str__(self) -> str:
        """Describe the request without its host and query, which may hold secrets."""
        return f"{self.method} {self.path}"


def check_requests(undo: ExitStack, check: Callable[[HttpRequest], None]) -> None:
    """Call `check` before each request. It stops one by raising."""

    def send(original: Callable[..., Any], client: object, /, request: Any, *args: Any, **kwargs: Any) -> Any:
        check(HttpRequest(str(request.method).upper(), str(request.url), _callers()))
        return original(client, request, *args, **kwargs)

    for module, method in _SENDERS:
        hook(undo, module, method, send)


def _callers() -> tuple[str, ...]:
    """Return the functions on the stack as `module.function`, from here out to the user's code."""
    callers = []
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        callers.append(f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}")
        # A library that runs from a checkout counts as the user's code, so its innermost frame is kept too.
        if FRAMES.is_user(frame.f_code.co_filename):
            break
        frame = frame.f_back
    return tuple(callers)
