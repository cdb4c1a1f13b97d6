"""SQLite databases, without their pages' layout, free pages and change counters."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from detaudit.contents.blobs import Blob, place_name, text_of
from detaudit.contents.parts import FilePart

SETTINGS = ("user_version", "application_id", "encoding")


def read(blob: Blob) -> Iterator[FilePart]:
    import sqlite3

    # A copy is opened, since even a reader may lock a database or make files beside it.
    with tempfile.NamedTemporaryFile() as copy:
        shutil.copyfileobj(blob.open(), copy)
        copy.flush()
        uri = f"{Path(copy.name).as_uri()}?immutable=1"
        with closing(sqlite3.connect(uri, uri=True)) as database:
            database.text_factory = text_of
            # This keeps the file's schema from calling functions that have side effects.
            database.execute("PRAGMA trusted_schema = OFF")
            yield from _database_parts(blob, database)


def _database_parts(blob: Blob, database: Any) -> Iterator[FilePart]:
    schema = database.execute("SELECT type, name, sql, rootpage FROM sqlite_master ORDER BY type, name")
    for kind, name, statement, root_page in schema.fetchall():
        yield FilePart(blob.place_name(f"{kind} {name}"), statement or "")
        # A virtual table has no pages. Its rows are kept in ordinary tables.
        if kind == "table" and root_page:
            yield from _table_parts(blob, database, name)
    for setting in SETTINGS:
        (value,) = database.execute(f"PRAGMA {setting}").fetchone()
        yield FilePart(blob.place_name(setting), str(value))


def _table_parts(blob: Blob, database: Any, table: str) -> Iterator[FilePart]:
    quoted = table.replace('"', '""')
    try:
        rows = database.execute(f'SELECT _rowid_ AS rowid, * FROM "{quoted}" NOT INDEXED')
    except database.OperationalError:
        # The table was made WITHOUT ROWID.
        rows = database.execute(f'SELECT * FROM "{quoted}" NOT INDEXED')
    columns = [description[0] for description in rows.description]
    for number, row in enumerate(rows, 1):
        name = blob.place_name(f"table {table}, row {number}")
        cells = list(zip(columns, row, strict=True))
        yield FilePart(name, ", ".join(f"{column}={_cell_words(value)}" for column, value in cells))
        for column, value in cells:
            if isinstance(value, bytes):
                yield from blob.holding(value).parts(place_name(name, column))


def _cell_words(value: object) -> str:
    if isinstance(value, bytes):
        return "<blob>"
    return repr(value)
