"""Gives MLflow a local store in front of each remote one, and a local folder in front of each place for artifacts."""

import re
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from detaudit.record.patching import hook
from detaudit.record.uploads.mlflow_stores import TRACKER, RegistryOverlay, TrackingOverlay
from detaudit.record.uploads.outbox import note_offline, refuse_upload, store_of
from detaudit.record.uploads.traffic import Outgoing, inspect_requests

_OVERLAYS = {"mlflow.tracking_store": TrackingOverlay, "mlflow.model_registry_store": RegistryOverlay}
_LOCAL_STORES = ("", "file", "sqlite")
# `runs:` and `models:` only stand for another place, which MLflow then asks for.
_LOCAL_ARTIFACTS = ("", "file", "runs", "models")
_SERVER_API = re.compile(r"/api/[\d.]+/(mlflow|dbfs|fs/)|/v1/traces$")
_QUERY = re.compile(r"[/:-](search|list|get|batchGet)|credentials-for-read|temporary-credentials")


def install(undo: ExitStack) -> None:
    hook(undo, "mlflow.tracking.registry", "StoreRegistry.get_store_builder", _store_builder)
    hook(
        undo,
        "mlflow.store.artifact.artifact_repository_registry",
        "ArtifactRepositoryRegistry.get_artifact_repository",
        _repository,
    )
    inspect_requests(undo, _judge)


def _store_builder(original: Callable[..., Any], registry: Any, /, store_uri: str) -> Any:
    """Put an overlay in front of a remote store. Each client gets its store here, wherever the URI came from."""
    builder = original(registry, store_uri)
    overlay = _OVERLAYS.get(registry.group_name)
    # A bare word is a folder, unless a store is registered under it, as for `databricks`.
    is_named_store = store_uri in registry._registry and store_uri not in _LOCAL_STORES
    is_local = urlsplit(store_uri).scheme.partition("+")[0] in _LOCAL_STORES and not is_named_store
    if overlay is None or is_local:
        return builder

    def build(**arguments: Any) -> Any:
        return overlay(lambda: builder(**arguments))

    build.__wrapped__ = builder  # type: ignore[attr-defined]  # MLflow picks the arguments by the signature
    return build


def _repository(original: Callable[..., Any], registry: Any, /, artifact_uri: str, *args: Any, **kwargs: Any) -> Any:
    """Divert remote artifacts to a local folder. Even a local store may keep its artifacts in a bucket."""
    repository = original(registry, artifact_uri, *args, **kwargs)
    address = urlsplit(str(artifact_uri))
    if address.scheme not in _LOCAL_ARTIFACTS:
        folder = store_of("mlflow") / "artifacts" / address.scheme / (address.hostname or "") / address.path.strip("/")
        _divert(repository, folder)
    return repository


def _divert(repository: Any, folder: Path) -> None:
    """Have a repository write to `folder`, and read from there what it has written."""
    local = sys.modules["mlflow.store.artifact.local_artifact_repo"].LocalArtifactRepository(str(folder))
    remote_download = repository.download_artifacts
    remote_list = repository.list_artifacts

    def writing(name: str) -> Callable[..., Any]:
        def write(*args: Any, **kwargs: Any) -> Any:
            note_offline(TRACKER)
            return getattr(local, name)(*args, **kwargs)

        return write

    def download_artifacts(artifact_path: str, dst_path: str | None = None) -> Any:
        is_written = (folder / (artifact_path or "")).exists()
        return (local.download_artifacts if is_written else remote_download)(artifact_path, dst_path)

    def list_artifacts(path: str | None = None) -> Any:
        written = {each.path: each for each in local.list_artifacts(path)} if folder.exists() else {}
        return [*(each for each in remote_list(path) if each.path not in written), *written.values()]

    for name in dir(local):
        if name.startswith(("log_", "upload_", "delete_")):
            setattr(repository, name, writing(name))
    repository.download_artifacts = download_artifacts
    repository.list_artifacts = list_artifacts


def _judge(request: Outgoing) -> None:
    """Stop a change that goes to the server without passing through a store."""
    is_for_server = request.comes_from("mlflow") and _SERVER_API.search(request.path)
    is_query = request.is_plain_read or (request.method == "POST" and _QUERY.search(request.path))
    if is_for_server and not is_query:
        refuse_upload(TRACKER, str(request))
