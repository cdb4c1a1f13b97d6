"""Stand-ins for MLflow's remote stores. They write to a file store, and read from the server what that one lacks."""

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
from detaudit.record.uploads.outbox import RUN_NAME, note_offline, store_of

TRACKER = "MLflow"
_READS = ("get_", "list_", "batch_get_", "load_", "query_", "calculate_")
_HOUSEKEEPING = ("_async_logging", "supports_")


class _Overlay:
    """A local file store in front of a remote one. Subclasses name the file store's module in `_FILE_STORE`."""

    _FILE_STORE: str

    def __init__(self, connect: Callable[[], Any]) -> None:
        # Only a read makes the remote store, since that may need credentials or change a database's schema.
        self._remote = functools.cache(connect)
        self._error = importlib.import_module("mlflow.exceptions").MlflowException
        file_store = importlib.import_module(self._FILE_STORE).FileStore
        with _locked(), _variable("MLFLOW_ALLOW_FILE_STORE", "true"):
            self._local = file_store(str(store_of("mlflow") / self._FILE_STORE.split(".")[2]))

    def __getattr__(self, name: str) -> Any:
        verb = name.lstrip("_")
        if verb.startswith(_READS):
            return functools.partial(self._read, name)
        if verb.startswith("search_"):
            return functools.partial(self._search, name)
        member = getattr(object.__getattribute__(self, "_local"), name)
        if not callable(member) or any(word in name for word in _HOUSEKEEPING):
            return member
        return functools.partial(self._write, name)

    def _write(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        note_offline(TRACKER)
        try:
            return getattr(self._local, name)(*args, **kwargs)
        except self._error as error:
            # A change to what only the server has, such as a run that is resumed, is dropped.
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
        return None

    def _read(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        found = self._read_locally(name, *args, **kwargs)
        if found:
            return found
        try:
            return getattr(self._remote(), name)(*args, **kwargs)
        except self._error:
            is_known_to_be_empty = found is not None
            if not is_known_to_be_empty:
                raise
        return found

    def _read_locally(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        with suppress(self._error, AttributeError, NotImplementedError):
            return getattr(self._local, name)(*args, **kwargs)
        return None

    def _search(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Return what this run has logged, and then what the server has. Only the server's answer has further pages."""
        is_first_page = not kwargs.get("page_token")
        own = self._read_locally(name, *args, **kwargs) if is_first_page else None
        if not own:
            return getattr(self._remote(), name)(*args, **kwargs)
        theirs = self._ask(name, *args, **kwargs)
        if not theirs or not isinstance(theirs, list):
            return own
        known = {_identity(each) for each in own}
        theirs[:] = [*own, *(each for each in theirs if _identity(each) not in known)]
        return theirs

    def _ask(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Ask the server something that the program can do without. Return None soon if it is out of reach."""
        with suppress(Exception), _variable("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1"):
            return getattr(self._remote(), name)(*args, **kwargs)
        return None


class TrackingOverlay(_Overlay):
    _FILE_STORE = "mlflow.store.tracking.file_store"

    def get_experiment(self, experiment_id: str) -> Any:
        if not self._read_locally("get_experiment", experiment_id):
            theirs = self._ask("get_experiment", experiment_id)
            self._adopt(experiment_id, getattr(theirs, "name", "") or f"experiment {experiment_id}")
        return self._local.get_experiment(experiment_id)

    def get_experiment_by_name(self, experiment_name: str) -> Any:
        """Return the experiment with the server's id for it, so that a search finds its earlier runs."""
        if own := self._local.get_experiment_by_name(experiment_name):
            return own
        theirs = self._ask("get_experiment_by_name", experiment_name)
        if not getattr(theirs, "experiment_id", ""):
            return None
        self._adopt(theirs.experiment_id, experiment_name)
        return self._local.get_experiment(theirs.experiment_id)

    def create_experiment(self, name: str, artifact_location: str | None = None, tags: Any = None) -> Any:
        # Another rank, or the first side under `--vary`, may have made it.
        with _locked():
            if own := self._local.get_experiment_by_name(name):
                return own.experiment_id
            return self._write("create_experiment", name, None, tags)

    def create_run(self, experiment_id: str, user_id: str, start_time: int, tags: Any, run_name: str | None) -> Any:
        if experiment_id is not None:
            self.get_experiment(experiment_id)
        # The file store would draw a name from the program's own `random`, which a server leaves alone.
        is_named = run_name or any(tag.key == "mlflow.runName" for tag in tags or ())
        return self._write("create_run", experiment_id, user_id, start_time, tags, run_name if is_named else RUN_NAME)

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
        runs[:] = importlib.import_module("mlflow.utils.search_utils").SearchUtils.sort(runs, order_by)
        if len(runs) > max_results and not runs.token:
            del runs[max_results:]
        return runs

    def _adopt(self, experiment_id: str, name: str) -> None:
        """Create a local experiment with a given id, unless there is one."""
        with _locked():
            if not self._read_locally("get_experiment", experiment_id):
                self._local._create_experiment_with_id(name, str(experiment_id), None, None)


class RegistryOverlay(_Overlay):
    _FILE_STORE = "mlflow.store.model_registry.file_store"

    def create_model_version(self, name: str, *args: Any, **kwargs: Any) -> Any:
        """Create a local version that is numbered after the server's, so that it hides none of them."""
        if not self._read_locally("get_registered_model", name):
            self._local.create_registered_model(name)
        latest = self._ask("get_latest_versions", name) or ()
        theirs = [SimpleNamespace(version=int(each.version)) for each in latest]
        own = self._local._list_file_model_versions_under_path

        def versions(path: str) -> list[Any]:
            return [*own(path), *(theirs if _is_numbering() else ())]

        with ExitStack() as undo:
            patch(undo, self._local, "_list_file_model_versions_under_path", versions)
            return self._write("create_model_version", name, *args, **kwargs)


def _is_numbering() -> bool:
    """Return whether the file store is listing versions in order to number the next one."""
    return sys._getframe(2).f_code.co_name == "next_version"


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
def _variable(name: str, value: str) -> Iterator[None]:
    before = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        if before is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = before
