"""Stops each request that would change something on the Hugging Face Hub, which has no offline mode for uploads."""

import re
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from detaudit.record.patching import hook
from detaudit.record.uploads.outbox import refuse_upload
from detaudit.record.uploads.traffic import Outgoing, inspect_requests

_HUB = "the Hugging Face Hub"
_QUERIES = re.compile(r"/api/\w+/[^/]+(/[^/]+)?/paths-info(/.*)?$|/oauth/(token|device)$|/api/validate-yaml$")
# Each of these first sends the repository's card, to have it checked.
_CARD_UPLOADS = ("._validate_yaml", ".push_to_hub")


def install(undo: ExitStack) -> None:
    inspect_requests(undo, _judge)
    hook(undo, "huggingface_hub.utils._xet", "xet_connection_info_refresh_url", _xet_token_url)
    hook(undo, "huggingface_hub.repository", "Repository.git_push", _git_push)


def _judge(request: Outgoing) -> None:
    if _is_for_hub(request) and not _is_read(request):
        refuse_upload(_HUB, str(request))


def _is_for_hub(request: Outgoing) -> bool:
    if request.comes_from("huggingface_hub.inference"):
        return False
    endpoint = getattr(sys.modules.get("huggingface_hub.constants"), "ENDPOINT", None)
    return request.comes_from("huggingface_hub") or request.url.startswith(f"{endpoint}/api/")


def _is_read(request: Outgoing) -> bool:
    if request.is_plain_read:
        return "/xet-write-token" not in request.path
    is_card_upload = request.path.endswith("/validate-yaml") and any(
        caller.endswith(_CARD_UPLOADS) for caller in request.callers
    )
    return request.method == "POST" and bool(_QUERIES.search(request.path)) and not is_card_upload


def _xet_token_url(original: Callable[..., str], /, *args: Any, **kwargs: Any) -> str:
    """Refuse the address of Xet's write token. Xet uploads from native code, which fetches its own token there."""
    url = original(*args, **kwargs)
    if "/xet-write-token" in url:
        refuse_upload(_HUB, "an upload through Xet")
    return url


def _git_push(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    refuse_upload(_HUB, "git push")
