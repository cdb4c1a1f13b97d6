"""The table of stored formats, each with its current version and the migrations that lead to it.

To change a format, raise its `version` and add a `Migration` to the end of its list. Then put a sample of the new
version into `tests/formats`. A released migration never changes, since it describes files that users have.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeGuard, TypeVar

from detaudit.migrations import recordings
from detaudit.migrations.recordings import Batches, Lack

T = TypeVar("T")
Document = dict[str, Any]
# Migrating or parsing a damaged file may raise any of these.
DAMAGE = (ValueError, TypeError, KeyError, IndexError, AttributeError, RecursionError)


@dataclass(frozen=True)
class Migration(Generic[T]):
    """The step from one version of a format to the next."""

    # This takes the data of the older version, and returns that of the newer. It is None if both have the same form.
    upgrade: Callable[[T], T] | None = None
    # The older version did not record these things, so no migration can supply them.
    lacks: Sequence[Lack] = ()


@dataclass(frozen=True, kw_only=True)
class StoredFormat(Generic[T]):
    """One kind of file that users keep."""

    version: int
    # The first migration leads from version 1 to version 2, and so on.
    migrations: Sequence[Migration[T]] = ()

    def knows(self, version: object) -> TypeGuard[int]:
        """Return whether this release can read a file that claims this version."""
        return type(version) is int and 1 <= version <= self.version

    def upgraded(self, data: T, version: int) -> T:
        """Return the data of a known version in the current form. Data of the current version is not touched."""
        for migration in self.migrations[version - 1 :]:
            if migration.upgrade:
                data = migration.upgrade(data)
        return data

    def lacks(self, version: int) -> frozenset[Lack]:
        """Return what the current version records, and this known version did not."""
        lacks: set[Lack] = set()
        for migration in self.migrations[version - 1 :]:
            lacks.update(migration.lacks)
        return frozenset(lacks)


SPEC = StoredFormat[Document](version=1, migrations=[])
REPORT = StoredFormat[Document](version=1, migrations=[])
BASELINE = StoredFormat[Document](version=1, migrations=[])
MANIFEST = StoredFormat[Document](version=2, migrations=[Migration(recordings.complete_manifest)])
TRACE = StoredFormat[Batches](
    version=6,
    migrations=[
        Migration(lacks=[Lack.MINOR_RESULTS]),
        Migration(lacks=[Lack.GRAPH_REPLAYS]),
        Migration(recordings.add_call_identities, lacks=[Lack.DELIVERIES]),
        Migration(recordings.drop_labels, lacks=[Lack.SAVED_PLAIN_VALUES, Lack.LATE_RESULTS]),
        Migration(recordings.describe_results_and_merge_saves),
    ],
)


def upgraded_spec(data: object) -> object:
    """Return the data of a spec file in the current form. If its version is unknown, validation says what is wrong."""
    if not isinstance(data, dict):
        return data
    version = data.get("version", 1)
    if not SPEC.knows(version) or version == SPEC.version:
        return data
    return SPEC.upgraded(data, version) | {"version": SPEC.version}
