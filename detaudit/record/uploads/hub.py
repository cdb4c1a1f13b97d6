"""Stops each request that would change something on the Hugging Face Hub, which has no offline mode for uploads."""

import re
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from detaudit.record.patching import hook
from detaudit.record.uploads.http_requests import HttpRequest, check_requests
from detaudit.record.uploads.offline import refuse_upload

_HUB = "the Hugging Face Hub"
# These paths are requested with POST, though they change nothing.
_QUERY_PATH = re.compile(r"/api/\w+/[^/]+(/[^/]+)?/paths-info(/.*)?$|/oauth/(token|device)$|/api/validate-yaml$")
# Each of these methods first sends the repository's card, to have it checked.
_CARD_UPLOADERS = ("._validate_yaml", ".push_to_hub")


def install(undo: ExitStack) -> None:
    check_requests(undo, _check_request)
    hook(undo, "huggingface_hub.utils._xet", "xet_connection_info_refresh_url", _xet_token_url)
    hook(undo, "huggingface_hub.repository", "Repository.git_push", _git_push)


def _check_request(request: HttpRequest) -> None:
    if _is_for_hub(request) and not _is_read(request):
        refuse_upload(_HUB, str(request))


def _is_for_hub(request: HttpRequest) -> bool:
    if request.comes_from("huggingface_hub.inference"):
        return False
    endpoint = getattr(sys.modules.get("huggingface_hub.constants"), "ENDPOINT", None)
    return request.comes_from("huggingface_hub") or request.url.startswith(f"{endpoint}/api/")


def _is_read(request: HttpRequest) -> bool:
    if request.has_read_method:
        return "/xet-write-token" not in request.path
    if request.method != "POST" or _is_card_upload(request):
        return False
    return bool(_QUERY_PATH.search(request.path))


def _is_card_upload(request: HttpRequest) -> bool:
    if not request.path.endswith("/validate-yaml"):
        return False
    return any(caller.endswith(_CARD_UPLOADERS) for caller in request.callers)


def _xet_token_url(original: Callable[..., str], /, *args: Any, **kwargs: Any) -> str:
    """Refuse the address of Xet's write token. Xet uploads from native code, which fetches its own token there."""
    url = original(*args, **kwargs)
    if "/xet-write-token" in url:
        refuse_upload(_HUB, "an upload through Xet")
    return url


def _git_push(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    refuse_upload(_HUB, "git push")
