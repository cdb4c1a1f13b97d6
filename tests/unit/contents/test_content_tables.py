"""Tables and databases."""

import sqlite3
from contextlib import closing
from decimal import Decimal

import numpy as np
import pytest


@pytest.fixture(params=["parquet", "file", "stream"])
def write_table(request):
    pyarrow = pytest.importorskip("pyarrow")
    parquet = pytest.importorskip("pyarrow.parquet")

    def write(path, columns, rows=10, metadata=None):
        table = pyarrow.table(columns, metadata=metadata)
        if request.param == "parquet":
            parquet.write_table(table, path, row_group_size=rows)
            return
        with getattr(pyarrow.ipc, f"new_{request.param}")(str(path), table.schema) as writer:
            writer.write_table(table, rows)

    return write


def test_row_groups_and_batches_are_no_content(planted, write_table):
    def write(path, run, value):
        columns = {
            "a.name": ["a", None, "c"],
            "lists": [[1], None, [2, None]],
            "records": [{"x": True}, None, {"x": None}],
            "price": [Decimal("1.5")] * 3,
            "time": np.arange(3).astype("M8[ns]"),
            "score": [None, 1, value],
        }
        write_table(path, columns, rows=2 + run)

    assert planted(write) == ("column score, row 2", "0.5", "0.25")


@pytest.mark.parametrize(
    "first, second, where",
    [
        (["a", "b"], ["b", "a"], "column x, row 0"),
        (["None"], [None], "column x, row 0"),
        ([0, None], [None, 0], "column x is null, row 0"),
        ([2**62, None], [2**62 + 1, None], "column x, row 0"),
        ([[1], [2, 3]], [[1, 2], [3]], "column x (lengths), row 0"),
        ([{"y": 1}], [{"y": 2}], "column x.y, row 0"),
        (np.array([1], "M8[ns]"), np.array([2], "M8[ns]"), "column x, row 0"),
        (np.array([1], "M8[ns]"), np.array([1], "M8[us]"), "column x, type"),
    ],
)
def test_what_a_reader_could_see_of_a_column_counts(difference, write_table, first, second, where):
    assert difference(write_table, {"x": first}, {"x": second})[0] == where


def test_the_metadata_of_a_table_counts(difference, write_table):
    shown = difference(lambda path, value: write_table(path, {"x": [1]}, metadata={"seed": value}), "1", "2")
    assert shown == ("schema, metadata seed", "1", "2")


@pytest.mark.parametrize("journal", ["memory", "wal"])
def test_sqlite(planted, tmp_path, journal):
    def write(path, run, value):
        with closing(sqlite3.connect(path, isolation_level=None)) as database:
            database.executescript(f"""
                PRAGMA synchronous = OFF;
                PRAGMA journal_mode = {journal};
                CREATE TABLE "a ""b"" c" (key PRIMARY KEY, data) WITHOUT ROWID;
                INSERT INTO "a ""b"" c" VALUES (1, x'00ff');
                CREATE TABLE runs (loss);
                INSERT INTO runs VALUES (1), ({value}), ({run});
                {"CREATE TABLE gone (x); DROP TABLE gone;" * run}
                DELETE FROM runs WHERE rowid = 3;
            """)

    assert planted(write) == ("table runs, row 2", "rowid=2, loss=0.5", "rowid=2, loss=0.25")
    assert {path.suffix for path in tmp_path.iterdir()} == {".out"}
