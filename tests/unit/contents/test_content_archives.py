"""Archives and compressed files."""

import bz2
import gzip
import io
import lzma
import tarfile
import zipfile
import zlib
from datetime import datetime
from pathlib import Path

import numpy as np
import pytest

from detaudit.contents import reading


def zipped(run, members):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for name in sorted(members, reverse=bool(run)):
            info = zipfile.ZipInfo(name, (2020 + run, 1, 1, 0, 0, 0))
            archive.writestr(info, members[name], zipfile.ZIP_DEFLATED if run else zipfile.ZIP_STORED)
    return data.getvalue()


def tarred(run, members):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w") as archive:
        for name in sorted(members, reverse=bool(run)):
            info = tarfile.TarInfo(name)
            info.size, info.mtime = len(members[name]), run + 0.5
            archive.addfile(info, io.BytesIO(members[name]))
    return data.getvalue()


def test_a_zip_within_a_zip(planted):
    def write(path, run, value):
        path.write_bytes(zipped(run, {"a": "", "inner.zip": zipped(run, {"data.csv": f"x\n{value}\n"})}))

    assert planted(write) == ("inner.zip/data.csv, line 2", "0.5", "0.25")


def test_a_compressed_tar(planted):
    def write(path, run, value):
        path.write_bytes(gzip.compress(tarred(run, {"a": b"", "b/c": b"%f" % value}), mtime=run))

    assert planted(write)[0] == "b/c, line 1"


@pytest.mark.parametrize("pack", [zipped, tarred])
def test_an_empty_member_counts_and_so_does_data_after_the_archive(difference, pack):
    archive = pack(0, {"a": b"1"})
    assert difference(Path.write_bytes, archive, pack(0, {"a": b"1", "b": b""}))[0] == "b"
    assert difference(Path.write_bytes, archive + b"1", archive + b"2") is not None


def test_the_first_of_two_zips_in_a_row_counts(planted):
    def write(path, run, value):
        path.write_bytes(zipped(run, {"a": str(value)}) + zipped(run, {"b": "1"}))

    assert planted(write)[0] == "archive 1/a, line 1"


@pytest.mark.parametrize(
    "compress", [gzip.compress, bz2.compress, zlib.compress, lambda data, level: lzma.compress(data, preset=level)]
)
def test_the_level_of_compression_is_no_content(planted, compress):
    def write(path, run, value):
        path.write_bytes(compress(b"x\n%f\n" % value, 1 + run))

    assert planted(write)[0] == "line 2"


def test_npz(planted):
    def write(path, run, value):
        with path.open("wb") as file:
            (np.savez, np.savez_compressed)[run](file, scores=np.array([1, value]), names=np.array(["a"]))

    assert planted(write) == ("scores.npy[1]", "0.5", "0.25")


def test_xlsx(planted):
    openpyxl = pytest.importorskip("openpyxl")

    def write(path, run, value):
        book = openpyxl.Workbook()
        book.properties.created = datetime(2020 + run, 1, 1)
        book.active.append(["loss", value])
        book.save(path)

    where, first, second = planted(write)
    assert where == "xl/worksheets/sheet1.xml, line 1" and "0.5" in first and "0.25" in second


def test_a_bomb_stays_packed(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "UNPACKED_BYTES", 0)
    data = gzip.compress(bytes(1 << 22))
    (tmp_path / "bomb").write_bytes(data)
    assert list(reading.parts_of(tmp_path / "bomb")) == [("bytes from 0", data)]


def test_deep_nesting_ends_and_loses_no_difference(difference):
    def write(path, data):
        for _ in range(100):
            data = gzip.compress(data, mtime=0)
        path.write_bytes(data)

    assert difference(write, b"1", b"2")[0] == "bytes from 0"
