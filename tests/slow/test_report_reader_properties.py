"""Whatever is in a report file, it is refused with a message or drawn in every format."""

import io
import json
import os
from dataclasses import replace
from xml.etree import ElementTree

import pytest
import sample_reports as samples
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.console import Console

from detaudit.errors import UsageError
from detaudit.report.formats import html, json_format, junit, markdown, sarif
from detaudit.report.formats.annotations import annotations
from detaudit.report.terminal import print_reports

SMALL = replace(
    samples.DIVERGED,
    findings=(replace(samples.RACE, size=replace(samples.ROUNDING, grid=((0.5, 0.0),))), samples.NOISE),
    layers=tuple(replace(layer, size=samples.GROSS) for layer in samples.DIVERGED.layers[9:11]),
    growth=samples.DIVERGED.growth[:2],
    tolerance=samples.TOLERATED.tolerance,
    failure=samples.INCONCLUSIVE.failure,
)
TEXT = json_format.dumps([SMALL])
EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", "100"))
seeded = settings(max_examples=EXAMPLES, derandomize=True, database=None, deadline=None)

ALIKE = {
    int: st.sampled_from([0, -1, 2**64, -(2**64), 10**400, "9" * 400]) | st.integers(),
    float: st.floats() | st.sampled_from(["NaN", "Infinity", "-Infinity", 5e-324, 1.7e308]),
    str: st.text() | st.sampled_from(["", " ", samples.HOSTILE, "\ud800", "a." * 2000, "/", "identical", "shape"]),
    bool: st.booleans(),
}
ANYTHING = st.recursive(
    st.none() | st.one_of(*ALIKE.values()),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=4,
)


def slots(value):
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        yield value, key
        yield from slots(value[key])


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz") / "report.json"


def read_and_draw(path, content):
    path.write_bytes(content)
    try:
        reports = json_format.read(path)
    except UsageError as error:
        assert str(error).startswith(str(path))
        assert str(error).isprintable()
        return
    console = Console(file=io.StringIO(), width=80)
    print_reports(reports, console)
    for text in (console.file.getvalue(), html.dumps(reports), markdown.dumps(reports), annotations(reports)):
        assert text.replace("\n", "").isprintable()
    ElementTree.fromstring(junit.dumps(reports).encode())
    json.loads(sarif.dumps(reports), parse_constant=pytest.fail)
    saved = json_format.dumps(reports)
    path.write_text(saved)
    assert json_format.dumps(json_format.read(path)) == saved


@seeded
@given(st.data())
@pytest.mark.long
def test_changed_values(path, data):
    document = json.loads(TEXT)
    places = list(slots(document))
    for index in data.draw(st.lists(st.integers(0, len(places) - 1), min_size=1, max_size=6)):
        holder, key = places[index]
        alike = ALIKE.get(type(holder[key]))
        holder[key] = data.draw(alike if alike is not None and data.draw(st.integers(0, 9)) < 9 else ANYTHING)
    read_and_draw(path, json.dumps(document).encode())


@seeded
@given(st.integers(0, len(TEXT)), st.integers(0, 20), st.binary(max_size=4))
def test_damaged_bytes(path, start, length, filler):
    read_and_draw(path, TEXT.encode()[:start] + filler + TEXT.encode()[start + length :])


@seeded
@given(st.integers(0, len(TEXT.rstrip()) - 1))
def test_a_cut_file_is_never_read_as_a_report(path, length):
    path.write_text(TEXT[:length])
    with pytest.raises(UsageError):
        json_format.read(path)
