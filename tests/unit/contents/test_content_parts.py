"""Comparing and showing parts, and files of no known format."""

from pathlib import Path

import numpy as np
import pytest

from detaudit.contents.parts import WIDTH, FilePart, are_equal, shown_pair
from detaudit.contents.reading import parts_of


@pytest.mark.parametrize(
    "first, second",
    [
        (np.array(0.0), np.array(-0.0)),
        (np.array(np.nan), np.array(-np.nan)),
        (np.zeros(2, np.int32), np.zeros(2, np.float32)),
        (np.zeros((2, 3)), np.zeros((3, 2))),
        (np.zeros(1), np.array(0.0)),
        ("1", np.array(1)),
        ("a", b"a"),
        ("a\n", "a\r\n"),
        ("a\n", "a"),
        (b"a", b"ab"),
    ],
)
def test_values_that_look_alike_differ_and_are_shown_apart(first, second):
    a, b = FilePart("x", first), FilePart("x", second)
    _, one, other = shown_pair(a, b)
    assert are_equal(a, a) and not are_equal(a, b) and one != other


def test_the_layout_in_memory_is_no_content():
    array = np.array([[1, np.nan], [3, 4]])
    assert are_equal(FilePart("x", array), FilePart("x", np.asfortranarray(array)))
    assert not are_equal(FilePart("x", array), FilePart("y", array))


def test_the_first_differing_element_is_named():
    first = np.zeros((3, 600_000), np.float32)
    second = first.copy()
    second[2, 7:] = 0.129
    assert shown_pair(FilePart("w", first), FilePart("w", second)) == ("w[2, 7]", "0.0", "0.129")
    assert shown_pair(FilePart("column s", first[2]), FilePart("column s", second[2]))[0] == "column s, row 7"


@pytest.mark.parametrize("filler", ["x", "\x1b", "\udcff", "\n"])
def test_a_long_text_is_shown_around_its_difference(filler):
    _, first, second = shown_pair(*(FilePart("x", filler * 500 + word + filler * 500) for word in ("one", "two")))
    assert "one" in first and "two" in second
    assert first.startswith("...") and len(first) <= WIDTH and first.isprintable()


def test_a_missing_or_other_part_is_shown():
    line = FilePart("line 2", "loss\n")
    assert shown_pair(line, None) == ("line 2", "loss", "(nothing)")
    assert shown_pair(None, line) == ("line 2", "(nothing)", "loss")
    assert shown_pair(FilePart("a", "1"), FilePart("b", "1")) == ("a", "a: 1", "b: 1")


def test_text_is_its_lines_with_their_endings(tmp_path):
    (tmp_path / "a.zip").write_bytes("é\r\nb\rc\nd".encode())
    assert list(parts_of(tmp_path / "a.zip")) == [("line 1", "é\r\n"), ("line 2", "b\rc\n"), ("line 3", "d")]


@pytest.mark.parametrize("start", ["x^2", "PAR1", "BZh1", "%PDF-"])
def test_text_that_starts_like_a_format_is_still_compared(difference, start):
    assert difference(Path.write_text, f"{start}\n1\n", f"{start}\n2\n")[1:] == ("1", "2")


def test_the_order_of_keys_in_text_counts(difference):
    assert difference(Path.write_text, '{"a": 1, "b": 2}', '{"b": 2, "a": 1}')[0] == "line 1"


def test_other_data_is_blocks(difference):
    start = b"\x7fELF" + bytes(1 << 20)
    assert difference(Path.write_bytes, start + b"a", start + b"b") == ("bytes from 1048576", "at +4: 61", "at +4: 62")


@pytest.mark.parametrize("byte_order", "<>")
def test_an_array_of_damaged_text_is_compared_by_its_bytes(difference, byte_order):
    def write(path, character):
        with path.open("wb") as file:
            np.save(file, np.array(["ab"], f"{byte_order}U2"))
        path.write_bytes(path.read_bytes()[:-4] + character)

    whole = np.array("b", f"{byte_order}U1").tobytes()
    other = np.array("c", f"{byte_order}U1").tobytes()
    assert difference(write, whole, other) == ("array[0]", "ab", "ac")
    assert "bytes from 0" in difference(write, whole, b"\x7f" * 4)[2]
