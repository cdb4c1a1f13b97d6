"""Takes the place of MLflow's remote stores: writes to a file store, and reads from the server what that one lacks."""

import fcntl
import functools
import importlib
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import SimpleNamespace
from typing import Any

from detaudit.record.patching import patch
from detaudit.record.uploads.offline import RUN_NAME, note_offline, store_of

TRACKER = "MLflow"
# A store's methods are sorted into reads, searches and writes by their names.
_READ_PREFIXES = ("get_", "list_", "batch_get_", "load_", "query_", "calculate_")
# A method with one of these in its name is none of those, and goes straight to the file store.
_HOUSEKEEPING_WORDS = ("_async_logging", "supports_")


class _Overlay:
    """A local file store in front of a remote one. Each subclass says which package of `mlflow.store` it is for."""

    _STORE_PACKAGE: str

    def __init__(self, connect: Callable[[], Any]) -> None:
        # Only a read makes the remote store, since that may need credentials or change a database's schema.
        self._remote = functools.cache(connect)
        self._mlflow_error = importlib.import_module("mlflow.exceptions").MlflowException
        file_store = importlib.import_module(f"mlflow.store.{self._STORE_PACKAGE}.file_store").FileStore
        with _locked(), _environment_variable("MLFLOW_ALLOW_FILE_STORE", "true"):
            self._local = file_store(str(store_of("mlflow") / self._STORE_PACKAGE))

    def __getattr__(self, name: str) -> Any:
        verb = name.lstrip("_")
        if verb.startswith(_READ_PREFIXES):
            return functools.partial(self._read, name)
        if verb.startswith("search_"):
            return functools.partial(self._search, name)
        member = getattr(object.__getattribute__(self, "_local"), name)
        is_housekeeping = any(word in name for word in _HOUSEKEEPING_WORDS)
        if is_housekeeping or not callable(member):
            return member
        return functools.partial(self._write, name)

    def _write(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        note_offline(TRACKER)
        try:
            return getattr(self._local, name)(*args, **kwargs)
        except self._mlflow_error as error:
            # A change to what only the server has, such as a run that is resumed, is dropped.
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
        return None

    def _read(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Return the file store's answer, or the server's if the file store has none."""
        found = self._read_locally(name, *args, **kwargs)
        if found:
            return found
        try:
            return getattr(self._remote(), name)(*args, **kwargs)
        except self._mlflow_error:
            is_known_to_be_empty = found is not None
            if not is_known_to_be_empty:
                raise
        return found

    def _read_locally(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        with suppress(self._mlflow_error, AttributeError, NotImplementedError):
            return getattr(self._local, name)(*args, **kwargs)
        return None

    def _search(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Return what this run has logged, and then what the server has. Only the server's answer has further pages."""
        local_results = None
        is_first_page = not kwargs.get("page_token")
        if is_first_page:
            local_results = self._read_locally(name, *args, **kwargs)
        if not local_results:
            return getattr(self._remote(), name)(*args, **kwargs)
        page = self._ask_server(name, *args, **kwargs)
        if not page or not isinstance(page, list):
            return local_results
        local_identities = {_identity(entity) for entity in local_results}
        only_remote = [entity for entity in page if _identity(entity) not in local_identities]
        # The server's list is changed in place, since it carries the token for the next page.
        page[:] = [*local_results, *only_remote]
        return page

    def _ask_server(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Ask the server something that the program can do without. Return None soon if it is out of reach."""
        with suppress(Exception), _environment_variable("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1"):
            return getattr(self._remote(), name)(*args, **kwargs)
        return None


class TrackingOverlay(_Overlay):
    _STORE_PACKAGE = "tracking"

    def get_experiment(self, experiment_id: str) -> Any:
        if not self._read_locally("get_experiment", experiment_id):
            remote = self._ask_server("get_experiment", experiment_id)
            name = getattr(remote, "name", "") or f"experiment {experiment_id}"
            self._create_with_id(experiment_id, name)
        return self._local.get_experiment(experiment_id)

    def get_experiment_by_name(self, experiment_name: str) -> Any:
        """Return the experiment with the server's id for it, so that a search finds its earlier runs."""
        if local := self._local.get_experiment_by_name(experiment_name):
            return local
        remote = self._ask_server("get_experiment_by_name", experiment_name)
        if not getattr(remote, "experiment_id", ""):
            return None
        self._create_with_id(remote.experiment_id, experiment_name)
        return self._local.get_experiment(remote.experiment_id)

    def create_experiment(self, name: str, artifact_location: str | None = None, tags: Any = None) -> Any:
        # Another rank, or the first side under `--vary`, may have made it.
        with _locked():
            if local := self._local.get_experiment_by_name(name):
                return local.experiment_id
            return self._write("create_experiment", name, None, tags)

    def create_run(self, experiment_id: str, user_id: str, start_time: int, tags: Any, run_name: str | None) -> Any:
        if experiment_id is not None:
            self.get_experiment(experiment_id)
        # The file store would draw a name from the program's own `random`, which a server leaves alone.
        is_named = run_name or any(tag.key == "mlflow.runName" for tag in tags or ())
        if not is_named:
            run_name = RUN_NAME
        return self._write("create_run", experiment_id, user_id, start_time, tags, run_name)

    def create_logged_model(self, experiment_id: str, name: str | None = None, *args: Any, **kwargs: Any) -> Any:
        self.get_experiment(experiment_id)
        return self._write("create_logged_model", experiment_id, name or RUN_NAME, *args, **kwargs)

    def search_runs(
        self,
        experiment_ids: list[str],
        filter_string: str,
        run_view_type: int,
        max_results: int = 1000,
        order_by: list[str] | None = None,
        page_token: str | None = None,
    ) -> Any:
        runs = self._search(
            "search_runs", experiment_ids, filter_string, run_view_type, max_results, order_by, page_token=page_token
        )
        search_utils = importlib.import_module("mlflow.utils.search_utils").SearchUtils
        runs[:] = search_utils.sort(runs, order_by)
        # If a further page follows, a run that was cut from this one would be lost.
        if len(runs) > max_results and not runs.token:
            del runs[max_results:]
        return runs

    def _create_with_id(self, experiment_id: str, name: str) -> None:
        """Create a local experiment with a given id, unless there is one."""
        with _locked():
            if not self._read_locally("get_experiment", experiment_id):
                self._local._create_experiment_with_id(name, str(experiment_id), None, None)


class RegistryOverlay(_Overlay):
    _STORE_PACKAGE = "model_registry"

    def create_model_version(self, name: str, *args: Any, **kwargs: Any) -> Any:
        """Create a local version that is numbered after the server's, so that it hides none of them."""
        if not self._read_locally("get_registered_model", name):
            self._local.create_registered_model(name)
        latest = self._ask_server("get_latest_versions", name) or ()
        remote_versions = [SimpleNamespace(version=int(model.version)) for model in latest]
        list_local_versions = self._local._list_file_model_versions_under_path

        def list_versions(path: str) -> list[Any]:
            versions = list(list_local_versions(path))
            if _is_numbering():
                versions += remote_versions
            return versions

        with ExitStack() as undo:
            patch(undo, self._local, "_list_file_model_versions_under_path", list_versions)
            return self._write("create_model_version", name, *args, **kwargs)


def _is_numbering() -> bool:
    """Return whether the file store is listing versions in order to number the next one."""
    caller_of_list_versions = sys._getframe(2)
    return caller_of_list_versions.f_code.co_name == "next_version"


def _identity(entity: Any) -> object:
    """Return the name of an experiment or registered model, which is the same in both stores, or else the id."""
    has_unique_name = type(entity).__name__ in ("Experiment", "RegisteredModel")
    return entity.name if has_unique_name else id(entity)


@contextmanager
def _locked() -> Iterator[None]:
    """Lock the store against other processes. The file store does not expect two to make the same folder."""
    with open(store_of("mlflow") / "lock", "wb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


@contextmanager
def _environment_variable(name: str, value: str) -> Iterator[None]:
    """Set an environment variable for the length of the block."""
    before = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        if before is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = before
