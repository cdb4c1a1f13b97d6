"""Puts each run of Weights & Biases into offline mode. Queries go out, but a change through the API is stopped."""

import os
import re
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from detaudit.record.patching import hook
from detaudit.record.uploads.arguments import arguments_by_name
from detaudit.record.uploads.offline import RUN_NAME, note_offline, refuse_upload, store_of

_TRACKER = "W&B"
_MUTATION = re.compile(r"^\s*mutation\b\s*(\w*)", re.MULTILINE)
# These kinds of request to W&B's service process only read. GraphQL requests are judged by their text.
_READ_PREFIXES = ("read_", "download_", "features_", "auth_", "open_telemetry_")


def install(undo: ExitStack) -> None:
    hook(undo, "wandb.sdk.wandb_init", "init", _init)
    hook(undo, "wandb.sdk.wandb_login", "login", _login)

    # An offline run raises an error for each of these.
    hook(undo, "wandb.sdk.wandb_run", "Run.use_artifact", _use_artifact)
    hook(undo, "wandb.sdk.wandb_run", "Run.use_model", _use_model)
    hook(undo, "wandb.sdk.wandb_run", "Run.link_artifact", _link_artifact)
    hook(undo, "wandb.sdk.wandb_run", "Run.link_model", _link_model)
    hook(undo, "wandb.sdk.artifacts.artifact", "Artifact.wait", _wait)

    # The API pays no heed to the mode. New releases send it through the service process, and old ones directly.
    for method in ("api_request", "api_request_async", "api_publish"):
        hook(undo, "wandb.sdk.lib.service.service_connection", f"ServiceConnection.{method}", _api_request)
    hook(undo, "wandb.sdk.lib.service.service_connection", "ServiceConnection.init_sync", _sync)
    hook(undo, "wandb.sdk.lib.gql_request", "GraphQLSession.execute", _execute)


def _init(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Start the run offline. Arguments outrank the environment, the settings and their files, so those can stay."""
    arguments = arguments_by_name(sys.modules["wandb.sdk.wandb_init"].init, args, kwargs)
    if _is_disabled(arguments):
        arguments["mode"] = "disabled"
        return original(**arguments)

    note_offline(_TRACKER)
    if folder := arguments.get("dir"):
        # The program may count on W&B to make the folder.
        with suppress(OSError):
            os.makedirs(folder, exist_ok=True)
    # It is the server that names a run, so an offline one would have no name.
    arguments["name"] = _chosen_name(arguments) or RUN_NAME
    arguments["mode"] = "offline"
    arguments["dir"] = str(store_of("wandb"))
    return original(**arguments)


def _is_disabled(arguments: dict[str, Any]) -> bool:
    if mode := arguments.get("mode"):
        return bool(mode == "disabled")
    return "disabled" in (_setting(arguments, "mode"), os.environ.get("WANDB_MODE"))


def _chosen_name(arguments: dict[str, Any]) -> Any:
    return arguments.get("name") or _setting(arguments, "run_name") or os.environ.get("WANDB_NAME")


def _setting(arguments: dict[str, Any], name: str) -> Any:
    """Return a value from the `settings` argument of `init`, which may be a dictionary, an object or missing."""
    settings = arguments.get("settings")
    if isinstance(settings, dict):
        return settings.get(name)
    return getattr(settings, name, None)


def _login(original: Callable[..., bool], /, *args: Any, **kwargs: Any) -> bool:
    """Put the key in the environment, where queries find it. Offline, W&B would forget it and report a failure."""
    arguments = arguments_by_name(sys.modules["wandb.sdk.wandb_login"].login, args, kwargs)
    # One frame of the wrapper lies between this function and the caller of `login`.
    caller = sys._getframe(2)
    is_login_command = caller.f_globals.get("__name__") == "wandb.cli.cli"
    if is_login_command:
        return original(*args, **kwargs)
    if key := arguments.get("key"):
        os.environ["WANDB_API_KEY"] = key
    if host := arguments.get("host"):
        os.environ["WANDB_BASE_URL"] = host
    return True


def _use_artifact(
    original: Callable[..., Any],
    run: Any,
    /,
    artifact_or_name: Any,
    type: str | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Fetch the artifact through the API, which leaves no mark of its use on the server."""
    if not isinstance(artifact_or_name, str):
        return artifact_or_name
    of_run = {"entity": run.entity, "project": run.project}
    overrides = {key: value for key, value in of_run.items() if value}
    api = sys.modules["wandb"].Api(overrides)
    return api.artifact(artifact_or_name, type=type)


def _use_model(original: Callable[..., Any], run: Any, /, name: str) -> str:
    """Download a model, and return the path of its only file, or else of its folder."""
    folder: str = run.use_artifact(name).download()
    files = os.listdir(folder)
    if len(files) == 1:
        return os.path.join(folder, files[0])
    return folder


def _link_artifact(original: Callable[..., Any], run: Any, /, artifact: Any, *args: Any, **kwargs: Any) -> Any:
    """Link nothing, since there is no registry offline."""
    return artifact


def _link_model(original: Callable[..., Any], run: Any, /, *args: Any, **kwargs: Any) -> None:
    """Do nothing, since there is no registry offline."""


def _wait(original: Callable[..., Any], artifact: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Return at once, since there is no upload to wait for."""
    return artifact


def _api_request(original: Callable[..., Any], connection: Any, /, api_request: Any, *args: Any, **kwargs: Any) -> Any:
    for field, value in api_request.ListFields():
        if field.name == "graphql_request":
            if mutation := _MUTATION.search(value.query):
                refuse_upload(_TRACKER, mutation[0].strip())
        elif field.name.endswith("_request") and not field.name.startswith(_READ_PREFIXES):
            refuse_upload(_TRACKER, field.name)
    return original(connection, api_request, *args, **kwargs)


def _sync(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    refuse_upload(_TRACKER, "wandb sync")


def _execute(original: Callable[..., Any], session: Any, /, document: Any, *args: Any, **kwargs: Any) -> Any:
    for definition in document.definitions:
        if getattr(definition, "operation", None) == "mutation":
            name = getattr(definition.name, "value", "")
            refuse_upload(_TRACKER, f"mutation {name}".strip())
    return original(session, document, *args, **kwargs)
