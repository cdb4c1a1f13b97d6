"""Makes each of Comet's experiments an offline one. Queries still go out, and a change through the API is stopped."""

import inspect
import logging
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from detaudit.record.patching import hook
from detaudit.record.uploads.outbox import note_offline, refuse_read, refuse_upload, store_of
from detaudit.record.uploads.traffic import Outgoing, inspect_requests

_TRACKER = "Comet"
_QUERIES = ("/multi-metric-chart", "/search", "/query", "/health/ping", "/notify/event")


def install(undo: ExitStack) -> None:
    hook(undo, "comet_ml.comet_start.comet_start", "start", _start)
    hook(undo, "comet_ml._online", "Experiment.__init__", _init_online)
    hook(undo, "comet_ml.offline", "OfflineExperiment.__init__", _init_offline)

    # An offline experiment raises an error for each of these.
    hook(undo, "comet_ml.offline", "OfflineExperiment.log_artifact", _log_artifact)
    hook(undo, "comet_ml.offline", "OfflineExperiment.get_artifact", _get_artifact)

    inspect_requests(undo, _judge)


def _by_name(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    parameters = [name for name in inspect.signature(function).parameters if name != "self"]
    return dict(zip(parameters, args, strict=False)) | kwargs


def _start(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    arguments = _by_name(sys.modules["comet_ml"].start, args, kwargs)
    if arguments.get("online") is not False:
        _silence_offline_writer()
    return original(**arguments | {"online": False})


def _silence_offline_writer() -> None:
    """Drop the progress messages of a thread that the program never asked for. They come or not by its timing."""
    logging.getLogger("comet_ml.streamer.offline").setLevel(logging.WARNING)


def _init_online(original: Callable[..., None], experiment: Any, /, *args: Any, **kwargs: Any) -> None:
    comet = sys.modules["comet_ml"]
    arguments = _by_name(comet.Experiment.__init__, args, kwargs)
    is_subclass = type(experiment) not in (comet.Experiment, comet.ExistingExperiment)
    # A subclass must keep its own methods, so it is disabled and its class is left alone.
    if is_subclass:
        note_offline(_TRACKER)
        original(experiment, **arguments | {"disabled": True})
        return
    _silence_offline_writer()
    known = inspect.signature(comet.OfflineExperiment.__init__).parameters
    experiment.__class__ = comet.OfflineExperiment
    comet.OfflineExperiment.__init__(experiment, **{name: arguments[name] for name in arguments if name in known})


def _init_offline(original: Callable[..., None], experiment: Any, /, *args: Any, **kwargs: Any) -> None:
    arguments = _by_name(sys.modules["comet_ml"].OfflineExperiment.__init__, args, kwargs)
    if not arguments.get("disabled"):
        note_offline(_TRACKER)
    original(experiment, **arguments | {"offline_directory": str(store_of("comet"))})


def _log_artifact(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    """Drop the artifact, since an offline experiment has no place for it."""


def _get_artifact(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    refuse_read(_TRACKER, "get_artifact")


def _judge(request: Outgoing) -> None:
    if not request.comes_from("comet_ml"):
        return
    is_query = request.is_plain_read or request.path.endswith(_QUERIES)
    # Comet also deletes with GET.
    if "/write/" in request.path or not is_query:
        refuse_upload(_TRACKER, str(request))
