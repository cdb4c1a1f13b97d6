from itertools import zip_longest

import pytest

from detaudit.contents.parts import are_equal, shown_pair
from detaudit.contents.reading import parts_of


def first_difference(one, other):
    for a, b in zip_longest(parts_of(one), parts_of(other)):
        if a is None or b is None or not are_equal(a, b):
            return shown_pair(a, b)
    return None


@pytest.fixture
def difference(tmp_path):
    """Writes two files with `write(path, value)`, and gives their first difference as it is shown."""

    def compare(write, first, second):
        paths = [tmp_path / "first.out", tmp_path / "second.out"]
        for path, value in zip(paths, (first, second), strict=True):
            path.unlink(missing_ok=True)
            write(path, value)
        assert paths[0].read_bytes() != paths[1].read_bytes()
        return first_difference(*paths)

    return compare


@pytest.fixture
def planted(difference, tmp_path):
    """Takes `write(path, run, value)`, whose run sets the bookkeeping, and gives the difference that a value makes.

    It first requires that two runs alone make none, and that damaged copies differ and raise no error.
    """

    def compare(write, right=0.5, wrong=0.25):
        def write_pair(path, pair):
            write(path, *pair)

        assert difference(write_pair, (0, right), (1, right)) is None
        whole, damaged = tmp_path / "first.out", tmp_path / "damaged.out"
        data = whole.read_bytes()
        for length in (9, len(data) // 20, len(data) // 3):
            damaged.write_bytes(data[:length])
            assert first_difference(whole, damaged) is not None
            assert first_difference(damaged, damaged) is None
        return difference(write_pair, (0, right), (1, wrong))

    return compare
