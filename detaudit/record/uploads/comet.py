"""Makes each of Comet's experiments an offline one. Queries still go out, and a change through the API is stopped."""

import inspect
import logging
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from detaudit.record.patching import hook
from detaudit.record.uploads.arguments import arguments_by_name
from detaudit.record.uploads.http_requests import HttpRequest, check_requests
from detaudit.record.uploads.offline import note_offline, refuse_read, refuse_upload, store_of

_TRACKER = "Comet"
# Comet sends these requests with POST, though they change nothing of the user's.
_QUERY_PATHS = ("/multi-metric-chart", "/search", "/query", "/health/ping", "/notify/event")


def install(undo: ExitStack) -> None:
    hook(undo, "comet_ml.comet_start.comet_start", "start", _start)
    hook(undo, "comet_ml._online", "Experiment.__init__", _init_online)
    hook(undo, "comet_ml.offline", "OfflineExperiment.__init__", _init_offline)

    # An offline experiment raises an error for each of these.
    hook(undo, "comet_ml.offline", "OfflineExperiment.log_artifact", _log_artifact)
    hook(undo, "comet_ml.offline", "OfflineExperiment.get_artifact", _get_artifact)

    check_requests(undo, _check_request)


def _start(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    arguments = arguments_by_name(sys.modules["comet_ml"].start, args, kwargs)
    if arguments.get("online") is not False:
        _silence_offline_writer()
    arguments["online"] = False
    return original(**arguments)


def _silence_offline_writer() -> None:
    """Drop the progress messages of a thread that the program never asked for. They come or not by its timing."""
    logging.getLogger("comet_ml.streamer.offline").setLevel(logging.WARNING)


def _init_online(original: Callable[..., None], experiment: Any, /, *args: Any, **kwargs: Any) -> None:
    """Turn an online experiment into an offline one, as it is being made."""
    comet = sys.modules["comet_ml"]
    arguments = arguments_by_name(comet.Experiment.__init__, args, kwargs)
    is_subclass = type(experiment) not in (comet.Experiment, comet.ExistingExperiment)
    # A subclass must keep its own methods, so it is disabled and its class is left alone.
    if is_subclass:
        note_offline(_TRACKER)
        arguments["disabled"] = True
        original(experiment, **arguments)
        return
    _silence_offline_writer()
    offline_parameters = inspect.signature(comet.OfflineExperiment.__init__).parameters
    offline_arguments = {name: value for name, value in arguments.items() if name in offline_parameters}
    # This patches nothing and is never undone: the object, which is still empty, is made as an offline one.
    experiment.__class__ = comet.OfflineExperiment
    comet.OfflineExperiment.__init__(experiment, **offline_arguments)


def _init_offline(original: Callable[..., None], experiment: Any, /, *args: Any, **kwargs: Any) -> None:
    arguments = arguments_by_name(sys.modules["comet_ml"].OfflineExperiment.__init__, args, kwargs)
    if not arguments.get("disabled"):
        note_offline(_TRACKER)
    arguments["offline_directory"] = str(store_of("comet"))
    original(experiment, **arguments)


def _log_artifact(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    """Drop the artifact, since an offline experiment has no place for it."""


def _get_artifact(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    refuse_read(_TRACKER, "get_artifact")


def _check_request(request: HttpRequest) -> None:
    if not request.comes_from("comet_ml"):
        return
    is_query = request.has_read_method or request.path.endswith(_QUERY_PATHS)
    # Comet also deletes with GET.
    if "/write/" in request.path or not is_query:
        refuse_upload(_TRACKER, str(request))
