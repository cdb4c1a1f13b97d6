"""`detaudit record` and `detaudit diff`, and the format that they share."""

import json
import random
import shutil

import pytest
from support import detaudit, line_with, write

from detaudit.diff import diff
from detaudit.errors import UsageError

PROGRAM = """
    torch.manual_seed(0)
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(8, 8)
        def forward(self, x):
            h = self.layer(x)
            {extra}
            return h.tanh()
    model = Model()
    for step in range(4):
        model(torch.randn(4, 8)).square().mean().backward()
        {after}
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recordings")
    write(folder, PROGRAM.format(extra="", after=""))
    assert detaudit(folder, "record", "-o", "base", "net.py", preloaded=False, OMP_NUM_THREADS="1").status == 0
    return folder


def record(folder, name, extra="", after="", head="", preloaded=True, **variables):
    path = write(folder, head + PROGRAM.format(extra=extra, after=after))
    return path, detaudit(
        folder, "record", "-o", name, "net.py", preloaded=preloaded, **{"OMP_NUM_THREADS": "1", **variables}
    )


def test_moved_lines_and_added_ops_that_change_nothing_are_no_difference(folder):
    record(folder, "logged", extra="h.abs().mean()", head="\n\n    torch.backends.cudnn.benchmark = True")
    answer = detaudit(folder, "diff", "base", "logged")
    assert answer.status == 0 and answer.report["verdict"] == "identical", answer
    assert answer.report["changes"] == [{"name": "cudnn.benchmark", "first": "false", "second": "true"}]


def test_an_added_op_that_matters_is_the_first_origin_in_either_order(folder):
    path, _ = record(folder, "scaled", extra="h.abs().mean(); h = h * 1.5")
    for pair in (("base", "scaled"), ("scaled", "base")):
        answer = detaudit(folder, "diff", *pair)
        assert answer.status == 1 and not answer.report["explained"], answer
        assert answer.brief("cause", "line", "step") == [("op-order", line_with(path, "1.5"), 0)]


def test_an_edited_line_is_shown_in_both_versions(folder):
    record(folder, "half", extra="h = h * 0.5")
    record(folder, "quarter", extra="h = h * 0.25")
    (finding,) = diff(folder / "half", folder / "quarter").findings
    assert "0.5" in finding.source and "0.25" in finding.related[0].frame.source and finding.fix is None


def test_a_layer_that_only_gets_a_differing_batch_is_no_origin_beside_one_that_is(folder):
    program = """
        torch.manual_seed(0)
        random.seed(int(sys.argv[1]))
        batches, model = list(torch.randn(9, 4, 8)), nn.Sequential(nn.Linear(8, 8), nn.Identity())
        random.shuffle(batches)
        if sys.argv[2] == "racy":
            kernels, model[1], batches = planted.racy_kernels(), planted.ForwardKernel(), [torch.ones(4, 8)]
        model(batches[0]).sum().backward()
    """
    path = write(folder, program, "shuffled.py")
    for kind, origins in (("steady", set()), ("racy", {"1"})):
        for seed in "01":
            assert detaudit(folder, "record", "-o", kind + seed, path, seed, kind, preloaded=True).status == 0
        report = diff(folder / f"{kind}0", folder / f"{kind}1")
        assert (
            report.verdict == "diverged" and {row.module for row in report.layers if row.status == "origin"} == origins
        )


def test_a_recording_that_is_compared_with_itself_says_so(folder):
    assert any("same recording" in remark for remark in diff(folder / "base", folder / "." / "base").remarks)


@pytest.mark.long
def test_a_killed_run_is_readable_as_far_as_it_went(folder):
    after = "time.sleep(1.1 * (step == 1)); step == 2 and os.kill(os.getpid(), 9)"
    _, recorded = record(folder, "killed", after=after, preloaded="command")
    assert recorded.status == 3 and "SIGKILL" in recorded.err
    answer = detaudit(folder, "diff", "base", "killed")
    assert answer.status == 3 and "agree as far as both go" in answer.out, answer
    assert answer.report["coverage"]["steps"] == 3


def test_a_recording_is_never_overwritten_unasked(folder):
    before = (folder / "base/main.jsonl").read_bytes()
    refused = detaudit(folder, "record", "-o", "base", "net.py")
    assert refused.status == 2 and "--overwrite" in refused.err and (folder / "base/main.jsonl").read_bytes() == before
    assert detaudit(folder, "record", "-o", ".", "--overwrite", "net.py").status == 2


def test_overwriting_spares_a_users_file_with_the_suffix_of_a_trace(folder):
    shutil.copytree(folder / "base", folder / "mixed")
    (folder / "mixed/metrics.jsonl").write_text('{"loss": 1}\n')
    refused = detaudit(folder, "record", "-o", "mixed", "--overwrite", "net.py", preloaded="command")
    assert refused.status == 2 and "metrics.jsonl is not a detaudit trace" in " ".join(refused.err.split()), refused
    assert (folder / "mixed/metrics.jsonl").read_text() == '{"loss": 1}\n'
    assert (folder / "mixed/main.jsonl").exists()


def test_a_trace_whose_last_line_is_damaged_is_named(folder):
    shutil.copytree(folder / "base", folder / "damaged")
    lines = (folder / "damaged/main.jsonl").read_bytes().splitlines()
    (folder / "damaged/main.jsonl").write_bytes(b"\n".join([*lines[:-1], b"x" * len(lines[-1]), b""]))
    refused = detaudit(folder, "diff", "base", "damaged", preloaded="command")
    assert refused.status == 2 and "the trace is damaged" in " ".join(refused.err.split()), refused


def test_nodes_share_a_folder(folder):
    write(folder, PROGRAM.format(extra="", after=""))
    for node, rank in (("a", "0"), ("b", "1")):
        assert (
            detaudit(folder, "record", "-o", "nodes", "--node", node, "net.py", preloaded=True, RANK=rank).status == 0
        )
    assert sorted(path.name for path in (folder / "nodes").glob("*.jsonl")) == ["rank0.jsonl", "rank1.jsonl"]
    assert diff(folder / "nodes", folder / "nodes").coverage.processes == 2


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("main.jsonl", lambda data: data[: len(data) // 2], "cut short"),
        ("main.jsonl", lambda data: b"", "cut short"),
        ("main.jsonl", lambda data: b"\x80\x04" + data, "not a detaudit trace"),
        (
            "main.jsonl",
            lambda data: data.replace(b'"version":', b'"version":9', 1),
            r"format 9\d+; this detaudit reads format \d+",
        ),
        ("main.jsonl", lambda data: data.replace(b'"events"', b'"evenss"'), "main.jsonl:2: the trace is damaged"),
        ("recording.json", lambda data: b"[]", "not the manifest"),
    ],
)
def test_a_cut_or_foreign_file_is_refused(folder, tmp_path, name, damage, message):
    copy = shutil.copytree(folder / "base", tmp_path / "copy")
    (copy / name).write_bytes(damage((copy / name).read_bytes()))
    with pytest.raises(UsageError, match=message):
        diff(folder / "base", copy)


@pytest.mark.parametrize("seed", range(150))
def test_any_damage_gives_a_report_or_a_clear_error(folder, tmp_path, seed):
    rng = random.Random(seed)
    copy = shutil.copytree(folder / "base", tmp_path / "copy")
    (copy / "recording.json").write_text((copy / "recording.json").read_text().replace('"sizes"', '"unknown"'))
    lines = [json.loads(line) for line in (copy / "main.jsonl").read_text().splitlines()]
    holder = lines
    while isinstance(
        child := holder[key := rng.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))],
        list | dict,
    ):
        if not child or rng.random() < 0.1:
            break
        holder = child
    holder[key] = rng.choice([None, -1, 10**30, 0.5, "text", [], {}, [[]], True])
    (copy / "main.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    try:
        report = diff(*rng.sample([folder / "base", copy], 2))
    except UsageError as error:
        assert "copy" in str(error)
    else:
        assert report.verdict in ("inconclusive", "diverged")


def test_a_helper_process_that_was_killed_as_it_made_its_trace_is_no_damage(folder, tmp_path):
    copy = shutil.copytree(folder / "base", tmp_path / "copy")
    (copy / "main.child.jsonl").touch()
    assert diff(folder / "base", copy).verdict == "identical"
