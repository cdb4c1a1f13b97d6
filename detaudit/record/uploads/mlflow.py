"""Gives MLflow a local store in front of each remote one, and a local folder in front of each place for artifacts."""

import re
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from detaudit.record.patching import hook, patch
from detaudit.record.uploads.http_requests import HttpRequest, check_requests
from detaudit.record.uploads.mlflow_stores import TRACKER, RegistryOverlay, TrackingOverlay
from detaudit.record.uploads.offline import note_offline, refuse_upload, store_of

_OVERLAYS = {"mlflow.tracking_store": TrackingOverlay, "mlflow.model_registry_store": RegistryOverlay}
_LOCAL_STORE_SCHEMES = ("", "file", "sqlite")
# `runs:` and `models:` only stand for another place, which MLflow then asks for.
_LOCAL_ARTIFACT_SCHEMES = ("", "file", "runs", "models")
# The methods of a repository that change artifacts begin with these words.
_WRITE_PREFIXES = ("log_", "upload_", "delete_")
_SERVER_API_PATH = re.compile(r"/api/[\d.]+/(mlflow|dbfs|fs/)|/v1/traces$")
_QUERY_PATH = re.compile(r"[/:-](search|list|get|batchGet)|credentials-for-read|temporary-credentials")


def install(undo: ExitStack) -> None:
    hook(undo, "mlflow.tracking.registry", "StoreRegistry.get_store_builder", _store_builder)
    hook(
        undo,
        "mlflow.store.artifact.artifact_repository_registry",
        "ArtifactRepositoryRegistry.get_artifact_repository",
        _repository,
    )
    check_requests(undo, _check_request)


def _store_builder(original: Callable[..., Any], registry: Any, /, store_uri: str) -> Any:
    """Put an overlay in front of a remote store. Each client gets its store here, wherever the URI came from."""
    builder = original(registry, store_uri)
    overlay = _OVERLAYS.get(registry.group_name)
    if overlay is None or _is_local_store(registry, store_uri):
        return builder

    def build(**arguments: Any) -> Any:
        return overlay(lambda: builder(**arguments))

    # MLflow picks the arguments by the builder's signature.
    build.__wrapped__ = builder  # type: ignore[attr-defined]
    return build


def _is_local_store(registry: Any, store_uri: str) -> bool:
    # A bare word is a folder, unless a store is registered under it, as for `databricks`.
    if store_uri in registry._registry and store_uri not in _LOCAL_STORE_SCHEMES:
        return False
    # A database's scheme may name a driver too, as in `sqlite+pysqlite`.
    scheme, _, _ = urlsplit(store_uri).scheme.partition("+")
    return scheme in _LOCAL_STORE_SCHEMES


def _repository(original: Callable[..., Any], registry: Any, /, artifact_uri: str, *args: Any, **kwargs: Any) -> Any:
    """Divert remote artifacts to a local folder. Even a local store may keep its artifacts in a bucket."""
    repository = original(registry, artifact_uri, *args, **kwargs)
    address = urlsplit(str(artifact_uri))
    if address.scheme not in _LOCAL_ARTIFACT_SCHEMES:
        folder = store_of("mlflow") / "artifacts" / address.scheme / (address.hostname or "") / address.path.strip("/")
        _divert(repository, folder)
    return repository


def _divert(repository: Any, folder: Path) -> None:
    """Have a repository write to `folder`, and read from there what it has written."""
    local = sys.modules["mlflow.store.artifact.local_artifact_repo"].LocalArtifactRepository(str(folder))
    remote_download = repository.download_artifacts
    remote_list = repository.list_artifacts

    def local_writer(name: str) -> Callable[..., Any]:
        def write(*args: Any, **kwargs: Any) -> Any:
            note_offline(TRACKER)
            return getattr(local, name)(*args, **kwargs)

        return write

    def download_artifacts(artifact_path: str, dst_path: str | None = None) -> Any:
        is_local = (folder / (artifact_path or "")).exists()
        if is_local:
            return local.download_artifacts(artifact_path, dst_path)
        return remote_download(artifact_path, dst_path)

    def list_artifacts(path: str | None = None) -> Any:
        local_by_path = {}
        if folder.exists():
            local_by_path = {artifact.path: artifact for artifact in local.list_artifacts(path)}
        only_remote = [artifact for artifact in remote_list(path) if artifact.path not in local_by_path]
        return [*only_remote, *local_by_path.values()]

    # These patches last as long as the repository.
    undo = ExitStack()
    for name in dir(local):
        if name.startswith(_WRITE_PREFIXES):
            patch(undo, repository, name, local_writer(name))
    patch(undo, repository, "download_artifacts", download_artifacts)
    patch(undo, repository, "list_artifacts", list_artifacts)


def _check_request(request: HttpRequest) -> None:
    """Stop a change that goes to the server without passing through a store."""
    is_for_server = request.comes_from("mlflow") and _SERVER_API_PATH.search(request.path)
    if not is_for_server or request.has_read_method:
        return
    is_query = request.method == "POST" and _QUERY_PATH.search(request.path)
    if not is_query:
        refuse_upload(TRACKER, str(request))
