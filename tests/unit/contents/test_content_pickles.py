"""Pickles, and the formats of NumPy and joblib."""

import copy
import os
import pickle
from collections import OrderedDict, defaultdict
from types import SimpleNamespace

import numpy as np
import pytest

from detaudit.contents.reading import parts_of

PROTOCOLS = [2, 3, 4, 5]


def dump(path, value, protocol=4):
    path.write_bytes(pickle.dumps(value, protocol))


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_the_memo_and_the_order_of_sets_and_keys_are_no_content(planted, protocol):
    def write(path, run, value):
        shared = ["a", b"\xff", np.float32(1), np.array(["2020"], "M8[D]"), np.array([{}, "x"])]
        members = [0, 8, (1, "a"), frozenset([16, 24][:: 1 - 2 * run])]
        entries = [
            ("pair", [shared, copy.deepcopy(shared) if run else shared]),
            ("set", set(members[:: 1 - 2 * run])),
            ("z", SimpleNamespace(w=np.asfortranarray([[1, value], [3, 4]]))),
        ]
        dump(path, dict(entries[:: 1 - 2 * run]), protocol)

    assert planted(write) == ("z/w[0, 1]", "0.5", "0.25")


@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize(
    "first, second",
    [
        (1, 1.0),
        (1, True),
        ([1, 0], [True, False]),
        (1.0, np.float64(1)),
        (np.array(1.0), np.float64(1)),
        (0.0, -0.0),
        (2**70, 2**70 + 1),
        (None, "<None>"),
        ("a", b"a"),
        ([1, 2], (1, 2)),
        ([1, 2], [2, 1]),
        ([], {}),
        ({1: 0}, {"1": 0}),
        ({1: 0}, {1.0: 0}),
        ({(1, 2): 0}, {(1, 3): 0}),
        ({"a": {"b": 1}, "a/c": 2}, {"a": {"b": 1, "c": 2}}),
        ({"a", "b"}, {"a", "c"}),
        (OrderedDict(a=1, b=2), OrderedDict(b=2, a=1)),
        (defaultdict(list), defaultdict(set)),
        (np.zeros(2, "M8[s]"), np.zeros(2, "M8[ms]")),
        (np.zeros((0, 2)), np.zeros((0, 3))),
        (np.array([1, None]), np.array([2, None])),
        (np.ma.array([1, 2], mask=[0, 1]), np.ma.array([1, 2], mask=[1, 0])),
        (np.zeros(1, [("a", "i4")]), np.zeros(1, [("b", "i4")])),
    ],
)
def test_what_a_reader_could_see_counts(difference, first, second, protocol):
    shown = difference(lambda path, value: dump(path, value, protocol), first, second)
    assert shown[1] != shown[2] and not shown[0].startswith("bytes from")


def test_strings_come_out_as_text(tmp_path):
    dump(tmp_path / "a", {"folder": tmp_path, "names": np.array(["run-12"])})
    texts = [value for _, value in parts_of(tmp_path / "a") if isinstance(value, str)]
    assert "run-12" in texts and any(tmp_path.name in text for text in texts)


def test_a_missing_key_is_named(difference):
    assert difference(dump, {"a": 1, "b": 2}, {"b": 2}) == ("a", "a: 1", "b: 2")


def test_pickles_in_a_row(planted):
    def write(path, run, value):
        path.write_bytes(pickle.dumps("header", 3 + run) + pickle.dumps({"loss": value}))

    assert planted(write)[0] == "pickle 2/loss"


def test_a_graph_of_shared_objects_ends(difference, monkeypatch):
    monkeypatch.setattr("detaudit.contents.pickles.walking.MOST_REPEATS", 100)

    def write(path, value):
        nodes = [[] for _ in range(30)]
        for node in nodes:
            node += nodes
        dump(path, {"graph": nodes, "loss": value})

    assert difference(write, 1, 2)[0] == "loss"


def test_the_closure_of_a_pickled_function_counts(difference):
    cloudpickle = pytest.importorskip("cloudpickle")
    shown = difference(lambda path, value: path.write_bytes(cloudpickle.dumps(lambda: value)), 0.5, 0.25)
    assert shown[1:] == ("0.5", "0.25")


def test_the_code_of_a_pickle_does_not_run(difference, tmp_path):
    class Malicious:
        def __init__(self, name):
            self.name = name

        def __reduce__(self):
            return os.mkdir, (str(tmp_path / self.name),)

    def save_array(path, value):
        with path.open("wb") as file:
            np.save(file, np.array([value]))

    for write in (dump, save_array):
        assert difference(write, Malicious("one"), Malicious("two"))[1].endswith("one")
    assert not (tmp_path / "one").exists()


@pytest.mark.parametrize("compress", [0, 3, ("gzip", 3)])
def test_joblib(planted, compress):
    joblib = pytest.importorskip("joblib")

    def write(path, run, value):
        entries = [("names", np.array(["a", None])), ("more", np.arange(20_000)), ("w", np.array([1, value]))]
        joblib.dump(dict(entries[:: 1 - 2 * run]), path, compress=compress)

    assert planted(write) == ("w[1]", "0.5", "0.25")


def test_npy_without_the_padding_of_its_records(planted):
    def write(path, run, value):
        dtype = np.dtype([("flag", "u1"), ("score", "f8")], align=True)
        records = np.full(2 * dtype.itemsize, run, np.uint8).view(dtype)
        records["flag"], records["score"] = 1, [1, value]
        with path.open("wb") as file:
            np.save(file, np.arange(3))
            np.save(file, records)

    assert planted(write) == ("array 2, column score, row 1", "0.5", "0.25")
