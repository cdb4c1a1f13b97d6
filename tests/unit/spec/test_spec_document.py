import contextlib
import json
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from detaudit.errors import UsageError
from detaudit.spec.document import read_document
from detaudit.spec.inputs import Input
from detaudit.spec.load import load_specs
from detaudit.spec.model import KEYS
from detaudit.spec.sections import Allow, AttackSettings, Flags, Loss, Optimizer, Weights

SPEC = "model: mes mod\u00e8les/net.py\ninputs:\n  - shape: [1, 3]\n    dtype: float32\nattack:\n  eps: 8/255\n"
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("spec")
    (folder / "mes mod\u00e8les").mkdir()
    (folder / "mes mod\u00e8les/net.py").touch()
    return folder / "audit.yaml"


def saved(file, content):
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    return file


@pytest.mark.parametrize(
    "content",
    [
        SPEC.encode("utf-8-sig"),
        SPEC.encode("utf-16"),
        SPEC.encode("utf-16-le"),
        SPEC.encode("utf-16-be"),
        SPEC.encode("utf-32"),
        SPEC.replace("\n", "\r\n"),
        SPEC.replace("\n", "\r"),
        SPEC.replace("  ", "\xa0\xa0"),
        SPEC.replace("s/n", "s\\n"),
        SPEC.replace("float32", "torch.Float32"),
        SPEC.replace("[1, 3]", "1,3"),
        unicodedata.normalize("NFD", SPEC),
        f"---\n{SPEC}...\n",
    ],
    ids=range(13),
)
def test_a_spec_reads_the_same_however_it_was_saved(file, content):
    assert load_specs(saved(file, content), {}) == load_specs(saved(file, SPEC), {})


def test_scalars_are_free_of_yaml_surprises(file):
    data = read_document(saved(file, "on: [1e-3, 1.0e3, 010, 1:30, no, off, 2024-01-01, 0x10, True, ~, 1_000]")).data
    assert repr(data) == repr({"on": [0.001, 1000.0, 10, "1:30", "no", "off", "2024-01-01", "0x10", True, None, 1000]})


def test_anchors_and_merges_work(file):
    data = read_document(saved(file, "a: &x {p: 1, q: 2}\nb: {<<: *x, q: 3}\nc: *x")).data
    assert data == {"a": {"p": 1, "q": 2}, "b": {"p": 1, "q": 3}, "c": {"p": 1, "q": 2}}


def bomb(level):
    return "a0: &a0 {}\n" + "".join(f"a{i + 1}: &a{i + 1} {level.replace('N', str(i))}\n" for i in range(25))


REFUSED = {
    "python tag": ("model: !!python/object/apply:os.getcwd []", r":1:8: the tag `!!python/object.*not allowed"),
    "own tag": ("model: !include other.yaml", "the tag `!include`"),
    "wrong tag": ("runs: !!int many", "not a valid !!int"),
    "duplicate": (f"{SPEC}runs: 2\nruns: 3", r":8:1: `runs` is given twice, first on line 7"),
    "alias bomb": (bomb("[*aN, *aN, *aN]"), "at most 10,000 values"),
    "merge bomb": (bomb("{<<: [*aN, *aN, *aN]}"), "at most 10,000 values"),
    "cycle": ("a: &a [*a]", "refers to itself"),
    "merge cycle": ("a: &a {<<: *a}", "refers to itself"),
    "nesting": ("a: " + "[" * 100, "more than 32 levels"),
    "size": ("#" * 300_000, "at most 256 KiB"),
    "latin-1": (SPEC.encode("latin-1"), ":1: this is not UTF-8"),
    "control": ("a: 1\nb: \x07", r":2: character U\+0007"),
    "escape": ('a: "\\UFFFFFFFF"', "out of range"),
    "tabs": ("attack:\n\teps: 1", ":2:1: .*not tabs"),
    "bare glob": ("allow:\n  - module: *.bn", "needs quotes"),
    "curly quotes": ("name: \u201cnet\u201d", "curly quotes"),
    "windows path": ('model: "C:\\models\\net.py"', "single quotes"),
    "fence": ("```yaml\nruns: 2\n```", "Markdown fence"),
    "two documents": ("runs: 2\n---\nruns: 3", "under `audits`"),
    "empty": ("# nothing\n", "found nothing"),
    "list": ("- runs: 2", "found a list"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_bad_files_are_refused_with_their_cause(file, name):
    content, expected = REFUSED[name]
    with pytest.raises(UsageError, match=expected):
        load_specs(saved(file, content), {})


def test_a_missing_spec_is_named(file):
    with pytest.raises(UsageError, match=r"gone\.yaml: cannot read the spec"):
        load_specs(file.with_name("gone.yaml"), {})


plain = st.none() | st.booleans() | st.integers(-(2**70), 2**70) | st.floats(allow_nan=False, allow_infinity=False)
keys = st.sampled_from(
    sorted({k for s in (Input, Allow, AttackSettings, Flags, Loss, Optimizer, Weights) for k in s.model_fields})
)
words = st.sampled_from(["", "2x3", "2x3:int8:0..9", "8/255", "fgsm", "train", "int64", "uniform", "a.py", "-m", "\0"])


def nested(leaves):
    return st.recursive(leaves, lambda v: st.lists(v, max_size=3) | st.dictionaries(keys, v, max_size=3), max_leaves=6)


@seeded
@given(nested(plain | st.text(st.characters(categories=["L", "N", "P"]), max_size=5)))
def test_json_reads_as_itself(file, data):
    assert read_document(saved(file, json.dumps(data, ensure_ascii=False))).data == data


@seeded
@given(st.dictionaries(st.sampled_from([*KEYS, "audits"]), nested(plain | words), max_size=4))
def test_any_data_gives_specs_or_a_usage_error(file, data):
    with contextlib.suppress(UsageError):
        for spec in load_specs(saved(file, json.dumps({"model": "pkg:net", **data})), {}):
            json.dumps(spec.model_dump(mode="json", warnings="error"))


@seeded
@given(
    st.integers(0, len(SPEC)),
    st.integers(0, 4),
    st.binary(max_size=3) | st.text("[]{}&*!|>'\"%:-?\\\n\t <", max_size=4),
)
def test_any_damage_gives_specs_or_an_error_that_names_the_file(file, start, length, insert):
    raw = SPEC.encode()
    saved(file, raw[:start] + (insert if isinstance(insert, bytes) else insert.encode()) + raw[start + length :])
    try:
        assert len(load_specs(file, {})) == 1
    except UsageError as error:
        assert str(error).startswith(f"{file}:")
