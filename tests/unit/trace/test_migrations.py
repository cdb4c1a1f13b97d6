"""Each stored format has a migration and a sample for every version, and the samples open whole."""

import json
import shutil

import pytest
import yaml
from support import ROOT

from detaudit.errors import UsageError
from detaudit.gate.baseline import read_baseline
from detaudit.migrations import formats
from detaudit.migrations.formats import Migration, StoredFormat
from detaudit.migrations.recordings import trace_version
from detaudit.report.formats import json_format
from detaudit.report.model import Report, Verdict
from detaudit.report.stored import read_document
from detaudit.spec.load import load_specs
from detaudit.spec.model import Spec
from detaudit.trace.notes import NotCompared
from detaudit.trace.reader import Trace, open_run
from detaudit.trace.recording import open_recording

SAMPLES = ROOT / "tests" / "formats"
FORMATS = {name: value for name, value in vars(formats).items() if isinstance(value, StoredFormat)}
# Each format has the pattern of its samples, and a function that finds the version in a sample's text.
VERSIONS = {
    "SPEC": ("spec.yaml", lambda text: yaml.safe_load(text)["version"]),
    "REPORT": ("report.json", lambda text: json.loads(text)["schema_version"]),
    "BASELINE": ("baseline.json", lambda text: json.loads(text)["schema_version"]),
    "MANIFEST": ("recording.json", lambda text: json.loads(text)["version"]),
    "TRACE": ("*.jsonl", lambda text: trace_version(json.loads(text.partition("\n")[0]))),
}


def each_sample(pattern):
    paths = sorted(SAMPLES.rglob(pattern))
    return pytest.mark.parametrize("path", paths, ids=[str(path.parent.relative_to(SAMPLES)) for path in paths])


def includes(whole, part):
    """Later releases may add fields."""
    if isinstance(part, dict):
        return all(key in whole and includes(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(includes, whole, part))
    return whole == part


@pytest.mark.parametrize("name", FORMATS)
def test_every_version_has_a_migration_and_a_sample(name):
    stored = FORMATS[name]
    pattern, version_in = VERSIONS[name]
    assert len(stored.migrations) == stored.version - 1
    assert {version_in(path.read_text()) for path in SAMPLES.rglob(pattern)} == set(range(1, stored.version + 1))


def test_reports_and_specs_have_the_versions_of_the_table():
    assert Report(verdict=Verdict.IDENTICAL, runs=2).schema_version == formats.REPORT.version
    assert Spec.model_fields["version"].default == formats.SPEC.version


def test_a_current_trace_passes_through_no_migration():
    batches = iter([])
    assert formats.TRACE.upgraded(batches, formats.TRACE.version) is batches
    assert not formats.TRACE.lacks(formats.TRACE.version)


def adding(step):
    return Migration(lambda document: document | {"steps": [*document["steps"], step]})


LATER = StoredFormat(version=3, migrations=[adding("to 2"), adding("to 3")])


@pytest.mark.parametrize(("version", "steps"), [(1, ["to 2", "to 3"]), (2, ["to 3"]), (3, [])])
def test_a_document_passes_through_the_migrations_from_its_version_on(tmp_path, monkeypatch, version, steps):
    path = tmp_path / "report.json"
    path.write_text(json.dumps({"schema_version": version, "steps": []}))
    assert read_document(path, "report", LATER, "steps", "") == {"schema_version": 3, "steps": steps}
    monkeypatch.setattr(formats, "SPEC", LATER)
    assert formats.upgraded_spec({"version": version, "steps": []}) == {"version": 3, "steps": steps}


def test_a_spec_is_migrated_before_its_keys_are_checked(tmp_path, monkeypatch):
    (tmp_path / "net.py").touch()
    path = tmp_path / "spec.yaml"
    path.write_text("model: net.py\nrepeats: 7\n")
    with pytest.raises(UsageError, match="repeats"):
        load_specs(path, {})
    monkeypatch.setattr("detaudit.spec.load.upgraded_spec", lambda old: {"model": old["model"], "runs": old["repeats"]})
    assert load_specs(path, {})[0].runs == 7


@pytest.mark.parametrize(
    ("document", "message"),
    [({"schema_version": 4}, "upgrade detaudit"), ({"schema_version": 1}, "damaged"), ({"schema_version": 0}, "not a")],
)
def test_a_document_that_no_migration_fits_is_refused(tmp_path, document, message):
    path = tmp_path / "report.json"
    path.write_text(json.dumps(document))
    with pytest.raises(UsageError, match=message):
        read_document(path, "report", LATER, "steps", "")


def test_a_recording_of_a_later_release_is_refused(tmp_path):
    shutil.copytree(SAMPLES / "trace-5/ops", tmp_path, dirs_exist_ok=True)
    manifest = tmp_path / "recording.json"
    manifest.write_text(manifest.read_text().replace('"version": 1', '"version": 99'))
    with pytest.raises(UsageError, match="recording format 99"):
        open_recording(tmp_path)


@each_sample("report.json")
def test_a_report_opens_whole(path):
    assert includes(json.loads(json_format.dumps(json_format.read(path))), json.loads(path.read_text()))


@each_sample("baseline.json")
def test_a_baseline_opens_whole(path):
    entries = [vars(entry) for entry in read_baseline(path).accepted]
    assert includes(entries, json.loads(path.read_text())["accepted"])


@each_sample("spec.yaml")
def test_a_spec_opens(tmp_path, path):
    shutil.copytree(SAMPLES / "gate-1", tmp_path, dirs_exist_ok=True)
    (spec,) = load_specs(shutil.copy(path, tmp_path / "spec.yaml"), {})
    assert spec.runs == yaml.safe_load(path.read_text())["runs"]


@each_sample("recording.json")
def test_a_recording_opens_whole(path):
    assert open_recording(path.parent).finished
    for trace in open_run(path.parent).values():
        assert all(event.site is trace.sites[event.site.number] for event in trace.events())
        assert trace.end is not None


def results(path):
    """Return what a trace says of its results, without the storages, which differ from run to run."""
    found = []
    for event in Trace(path).events():
        site = event.site
        if site.kind == "result":
            values = [(fingerprint, form) for fingerprint, _, form, _ in event.inputs]
            found.append((site.key, site.names, site.tensor_count, site.incidental, event.constants, values))
    return found


@pytest.mark.parametrize("trace", ["ops/main.jsonl", "steps/main.jsonl", "ranks/main.ForkProcess-2.jsonl"])
def test_merged_saves_are_what_version_6_records(trace):
    assert results(SAMPLES / "trace-5" / trace) == results(SAMPLES / "trace-6" / trace)


def test_a_save_is_merged_across_batches_and_past_the_events_of_other_threads(tmp_path):
    sample = SAMPLES / "trace-5/steps/main.jsonl"
    header, *batches = map(json.loads, sample.read_text().splitlines())
    whole = {key: [] for key in ("frames", "sites", "notes", "events")}
    for batch in batches:
        whole = {key: whole[key] + batch[key] for key in whole}
    pooled_event = [len(whole["sites"]), 0, 0, [], []]
    whole["sites"].append(whole["sites"][0] | {"kind": "top", "pooled": True})
    lines = [header, whole | {"events": []}]
    lines += [{"frames": [], "sites": [], "notes": [], "events": [event, pooled_event]} for event in whole["events"]]
    (tmp_path / "main.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    assert results(tmp_path / "main.jsonl") == results(sample)


def test_the_labels_of_an_old_save_are_listed_as_not_compared():
    trace = Trace(SAMPLES / "trace-4/ops/main.jsonl")
    assert not [event for event in trace.events() if event.site.op == "label"]
    assert any("times or names" in note.text for note in trace.notes.of(NotCompared))
