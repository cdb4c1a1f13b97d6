"""Missing waits beside their twins that have them, and programs whose work is merely late."""

import json

import pytest
from device_programs import audit, plain, program
from simulation import SIMULATED
from support import detaudit, line_with

pytestmark = [pytest.mark.gpu, pytest.mark.late]

FAULTS = """
    steady = "steady" in sys.argv
    model, side = nn.Linear(8, 8).to(device), gpu.Stream()
    batches = [torch.randn(4, 8).pin_memory() for _ in range(3)]
    buffer, staging = torch.zeros(4, 8, device=device), torch.zeros(4, 8).pin_memory()

    def prefetched(batch):
        side.wait_stream(gpu.current_stream())
        with gpu.stream(side):
            buffer.copy_(batch, non_blocking=True)
        if steady:
            gpu.current_stream().wait_stream(side)
        return model(buffer).sum().item()

    def offloaded(batch):
        features = model(batch.to(device)).to("cpu", non_blocking=True)
        if steady:
            gpu.synchronize()
        return features.abs().sum().item()

    def refilled(batch):
        staging.copy_(batch)
        sent = staging.to(device, non_blocking=True)
        if steady:
            gpu.current_stream().record_event().synchronize()
        staging.zero_()
        return sent.sum().item()

    with torch.no_grad():
        for part in (prefetched, offloaded, refilled):
            print(*(part(batch) for batch in batches))
            gpu.synchronize()
"""


def pairs(answer):
    return sorted((each["line"], *(other["frame"]["line"] for other in each["related"])) for each in answer.findings)


@pytest.mark.long
def test_each_missing_wait_is_named_with_both_lines_and_its_fix_makes_plain_runs_right(tmp_path):
    path = program(tmp_path, FAULTS)
    answer = audit(path, flags=["--fix"])
    expected = [("model(buffer)", "buffer.copy_"), ("features.abs", "features = "), ("staging.zero_", "sent = ")]
    assert pairs(answer) == [(line_with(path, use), line_with(path, queued)) for use, queued in expected], answer
    assert set(answer.brief("cause", "confirmed")) == {("stream-race", True)}
    assert (answer.status, answer.report["explained"], answer.report["remarks"]) == (1, True, [])

    edits = [edit for finding in answer.findings for edit in finding["fix"]["edits"]]
    assert (answer.report["fix_trial"]["verified"], answer.report["fix_trial"]["values_changed"]) == (True, None)
    assert edits[0]["code"] == "torch.cuda.current_stream().wait_stream(side)"
    lines = path.read_text().split("\n")
    for number, code in sorted(((int(edit["where"].rpartition(":")[2]), edit["code"]) for edit in edits), reverse=True):
        lines.insert(number - 1, f"    {code}")
    (fixed := tmp_path / "fixed.py").write_text("\n".join(lines))
    right = plain(path, "steady", late=True)
    assert plain(fixed, late=True) == right
    if SIMULATED:  # a GPU may win the race
        assert set(plain(path, late=True).splitlines()).isdisjoint(right.splitlines())


CORRECT = """
    class Offload(nn.Module):
        def forward(self, x):
            return x.to("cpu", non_blocking=True)

    class Aside(nn.Module):
        def forward(self, x):
            side.wait_stream(gpu.current_stream())
            with gpu.stream(side):
                return x.tanh()

    class Waits(nn.Module):
        def forward(self, x):
            gpu.current_stream().wait_stream(side)
            return x * 2

    x = torch.randn(4, 8, device=device)
    for offload in (Offload(), Offload()):
        y = offload(x + 1)
        gpu.synchronize()
        print(y.sum().item())
    side, other = gpu.Stream(), gpu.Stream()
    print(Waits()(Aside()(x + 2)).sum().item())

    fresh = torch.empty(4, 8, device=device)  # the recorder fills it, on a stream that nobody waits for
    with gpu.stream(side):
        fresh.copy_(x)
        done = side.record_event()
    while not done.query():
        pass
    print(fresh.sum().item())

    for stream, half in ((side, fresh[:, :4]), (other, fresh[:, 4:])):
        with gpu.stream(stream):
            half.mul_(3)
    side.wait_stream(other)
    gpu.current_stream().wait_stream(side)  # and so for both
    pageable = torch.zeros(4, 8)
    pageable.copy_(fresh, non_blocking=True)
    print(pageable.sum().item())
    if "racy" in sys.argv:
        print(planted.ForwardKernel()(fresh).to("cpu").sum().item())
"""


@pytest.mark.parametrize(("text", "words"), [(FAULTS, ["steady"]), (CORRECT, [])], ids=["twins", "late work"])
def test_programs_that_wait_pass_with_nothing_to_remark(tmp_path, text, words):
    answer = audit(program(tmp_path, text), *words)
    assert (answer.status, answer.report["remarks"], answer.report["coverage"]["not_compared"]) == (0, [], []), answer


def test_a_tensor_is_fingerprinted_after_it_lands(tmp_path):
    """Were it hashed too soon, both recordings would hold the same zeros."""
    text = """
    nn.Module.forward = lambda self, x: x.to("cpu", non_blocking=True)
    nn.Module()(torch.full((4,), float(sys.argv[1]), device=device) + 1)
    gpu.synchronize()
    """
    path = program(tmp_path, text)
    for name in "12":
        assert audit(path, name, flags=["-o", name], command="record").status == 0
    assert [detaudit(tmp_path, "diff", "1", name).status for name in "12"] == [0, 1]


HARMLESS = """
    x, side = torch.randn(64, device=device), gpu.Stream()
    same = x.clone()
    side.wait_stream(gpu.current_stream())
    with gpu.stream(side):
        same.copy_(x)
    y = same * 2
    if "racy" in sys.argv:
        y = nn.functional.softshrink(y, 0)
    print(y.tolist(), time.time())
"""


def test_a_missing_wait_that_changes_nothing_is_a_remark_and_hides_no_fault(tmp_path):
    path = program(tmp_path, HARMLESS)
    clean, racy = audit(path), audit(path, "racy")
    use, queued = line_with(path, "same * 2"), line_with(path, "same.copy_")
    sentence = f"no wait puts `mul` at train.py:{use} after `copy_` at train.py:{queued}"
    assert (clean.status, clean.report["remarks"]) == (0, [f"{sentence}, but a delay changed no result"]), clean
    assert racy.brief("cause", "line", "confirmed") == [("kernel", line_with(path, "softshrink"), True)], racy


def test_a_copy_that_numpy_reads_too_soon_is_found_by_what_is_printed(tmp_path):
    text = """
    array = (torch.randn(64, device=device) + 1).to("cpu", non_blocking=True).numpy()
    if "steady" in sys.argv:
        gpu.synchronize()
    print(array.sum())
    """
    path = program(tmp_path, text)
    answer = audit(path)
    assert answer.brief("cause", "line", "confirmed") == [("stream-race", line_with(path, "array ="), True)], answer
    assert audit(path, "steady").status == 0


def test_a_pinned_buffer_that_numpy_refills_too_soon_is_found_though_the_write_is_not_seen(tmp_path):
    text = """
    staging, total = torch.zeros(2, 8).pin_memory(), torch.zeros(8, device=device)
    array = staging.numpy()
    for value in range(1, 4):
        array[0] = value
        sent = staging[0].to(device, non_blocking=True)
        array[1] = value  # no part of the copy
        if "steady" in sys.argv:
            gpu.current_stream().synchronize()
        total += sent
    print(total.tolist())
    """
    path = program(tmp_path, text)
    racy, steady = audit(path, flags=["--fix"]), audit(path, "steady")
    assert (racy.brief("cause", "confirmed"), racy.report["explained"]) == ([("stream-race", True)], True), racy
    copy = line_with(path, "sent = ")
    assert pairs(racy) == [(line_with(path, "numpy()"), copy)]
    wait = {"where": f"after train.py:{copy}", "code": "torch.cuda.current_stream().synchronize()"}
    assert racy.findings[0]["fix"]["verified"] and racy.findings[0]["fix"]["edits"] == [wait]
    assert (steady.status, steady.report["remarks"]) == (0, []), steady
    if SIMULATED:  # a GPU may win the race
        assert plain(path, late=True) != plain(path, "steady", late=True)


KEPT_VIEW = """
    out = torch.empty(8).pin_memory()  # its garbage is never read
    array, seen = out.numpy(), []
    for value in range(1, 4):
        out.copy_(
            torch.full((8,), 1.0, device=device) * value, non_blocking=True
        )  # the wait goes here
        if "steady" in sys.argv:
            gpu.synchronize()
        seen.append(array.copy())
    total = torch.from_numpy(sum(seen))
    if "racy" in sys.argv:
        total = nn.functional.softshrink(total / 7, 0)
    print(total.tolist())
"""


def test_a_read_through_a_kept_array_is_blamed_only_if_a_delay_shows_it(tmp_path):
    path = program(tmp_path, KEPT_VIEW)
    answer = audit(path, flags=["--fix"])
    assert (answer.brief("cause", "confirmed"), answer.report["explained"]) == ([("stream-race", True)], True), answer
    assert pairs(answer) == [(line_with(path, "out.numpy"), line_with(path, "out.copy_"))]
    (edit,) = answer.findings[0]["fix"]["edits"]
    assert answer.report["fix_trial"]["verified"] and edit["where"] == f"after train.py:{line_with(path, 'goes here')}"
    steady = audit(path, "steady")
    assert (steady.status, steady.report["remarks"]) == (0, []), steady
    assert audit(path, "steady", "racy").brief("cause", "line") == [("kernel", line_with(path, "softshrink"))]


def test_a_copy_of_unwritten_memory_is_a_fault_only_where_numpy_leaves_it_unwritten(tmp_path):
    text = """
    buffer = torch.empty(8).clone()
    buffer.numpy()[: int(sys.argv[1])] = 1
    print(buffer.sum().item())
    """
    path = program(tmp_path, text)
    assert audit(path, "8").status == 0
    assert audit(path, "7").brief("cause", "line") == [("uninitialized-memory", line_with(path, "empty"))]


def test_a_wait_goes_before_the_whole_statement_in_a_hook_and_is_verified_beside_a_fault_with_no_remedy(tmp_path):
    text = """
    side, x = gpu.Stream(), torch.randn(8, device=device, requires_grad=True)
    def pack(tensor):
        side.wait_stream(gpu.current_stream())
        with gpu.stream(side):
            return tensor.to("cpu", non_blocking=True)
    def unpack(host):
        return (
            host.to(device, non_blocking=True)
        )
    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        y = x.tanh()
    y.sum().backward()
    print(x.grad.tolist())
    if "racy" in sys.argv:
        print(nn.functional.softshrink(torch.randn(64), 0).tolist())
    """
    path = program(tmp_path, text)
    beside = audit(path, "racy", flags=["--fix"])  # no remedy mends a planted kernel
    wait, kernel = (each["fix"] for each in beside.findings)
    assert "wait_stream(side)" in wait["summary"] and wait["verified"] and kernel["summary"].startswith("No remedy")
    (finding,) = audit(path, flags=["--fix"]).findings
    code = "torch.cuda.current_stream().wait_stream(side)"
    assert finding["fix"]["edits"] == [{"where": f"before train.py:{line_with(path, 'return (')}", "code": code}]


UNPACKED_ASIDE = """
    side, x = gpu.Stream(), torch.randn(8, device=device, requires_grad=True)
    def fetch(host):
        with gpu.stream(side):
            {queueing}
        return fetched
    def unpack(host):
        fetched = fetch(host)
        if "steady" in sys.argv:
            gpu.current_stream().wait_stream(side)
        return fetched
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.cpu().pin_memory(), unpack):
        y = x.sin()
    y.sum().backward()
    print(x.grad.tolist())
"""


@pytest.mark.parametrize(
    ("start", "where", "keeps_line"),
    [("fetched =", "after", True), ("return", "in place of the `return` at", False)],
)
def test_work_that_a_backward_pass_queues_for_itself_gets_its_wait_where_it_is_queued(
    tmp_path, start, where, keeps_line
):
    queueing = f"{start} host.to(device, non_blocking=True)"
    path = program(tmp_path, UNPACKED_ASIDE.format(queueing=queueing))
    answer = audit(path, flags=["--fix"])
    assert pairs(answer) == [(line_with(path, "x.sin"), line_with(path, queueing))], answer
    fix = answer.findings[0]["fix"]
    (edit,) = fix["edits"]
    assert (fix["verified"], edit["where"]) == (True, f"{where} train.py:{line_with(path, queueing)}")

    right = plain(path, "steady", late=True)
    if SIMULATED:  # A GPU may win the race.
        assert plain(path, late=True) != right
    assert audit(path, "steady").status == 0
    pasted = [queueing] * keeps_line + edit["code"].splitlines()
    path.write_text(path.read_text().replace(queueing, "; ".join(pasted)))
    assert plain(path, late=True) == right


OFFLOADER = """import torch
def unpack(packed):
    host, side = packed
    with torch.cuda.stream(side):
        fetched = host.to("cuda", non_blocking=True)
    return fetched
"""


def test_work_that_a_librarys_hook_queues_gets_its_wait_in_the_library(tmp_path):
    text = """
    sys.path.insert(0, "site-packages")
    from offloader import unpack
    side, x = gpu.Stream(), torch.randn(8, device=device, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: (tensor.cpu().pin_memory(), side), unpack):
        y = x.sin()
    y.sum().backward()
    print(x.grad.tolist())
    """
    (library := tmp_path / "site-packages" / "offloader.py").parent.mkdir()
    library.write_text(OFFLOADER)
    (finding,) = audit(program(tmp_path, text), flags=["--fix"]).findings
    (edit,) = finding["fix"]["edits"]
    assert finding["fix"]["verified"]
    assert edit["where"].endswith(f"offloader.py:{line_with(library, 'host.to')}")


def test_the_first_op_of_a_run_is_delayed_like_any_other(tmp_path):
    text = """
    import detaudit
    side, x = gpu.Stream(), torch.randn(8, device=device)
    gpu.synchronize()
    def step():
        with gpu.stream(side):
            y = x.sigmoid()
        return (y + 1).tolist()
    print(*(finding.cause for finding in detaudit.run(step, runs=2).findings))
    """
    assert plain(program(tmp_path, text)).split() == ["stream-race"]


MEASURED = """
    x, buffer = torch.randn(64, device=device) + 1, torch.zeros(64).pin_memory()
    array = buffer.numpy() if "array" in sys.argv else None
    buffer.copy_(x, non_blocking=True)
    nn.Tanh()(x)  # a result, which a tolerance has the recorder fetch
    if "steady" in sys.argv:
        gpu.synchronize()
    print((buffer if array is None else array).sum().item())
"""


@pytest.mark.parametrize(("how", "line"), [("tensor", "print("), ("array", "array =")])
def test_measuring_for_a_tolerance_does_not_make_up_for_a_missing_wait(tmp_path, how, line):
    path = program(tmp_path, MEASURED)
    answer = audit(path, how, flags=["--atol", "1e-6"])
    assert (answer.status, answer.brief("cause", "line")) == (1, [("stream-race", line_with(path, line))]), answer
    assert audit(path, how, "steady", flags=["--atol", "1e-6"]).status == 0


def test_a_result_that_was_made_during_a_delay_is_still_judged_by_its_size(tmp_path):
    text = """
    x, buffer = torch.randn(64, device=device), torch.zeros(64).pin_memory()
    array = buffer.numpy()  # so the copy is delayed
    buffer.copy_(x, non_blocking=True)
    planted.ForwardKernel()(x)
    gpu.synchronize()
    """
    path = program(tmp_path, text)
    assert [audit(path, flags=["--atol", atol]).report["verdict"] for atol in ("1e-3", "1e-9")] == [
        "tolerated",
        "diverged",
    ]


def test_recordings_that_agree_since_the_recorder_added_a_wait_are_no_pass(tmp_path):
    path = program(tmp_path, MEASURED)
    for name in ("racy", "steady"):
        assert audit(path, name, flags=["-o", name], command="record").status == 0
    racy, steady = (detaudit(tmp_path, "diff", name, name) for name in ("racy", "steady"))
    assert (racy.status, steady.status) == (3, 0), racy
    assert f"no wait puts `sum` at train.py:{line_with(path, 'print(')} after" in racy.report["failure"]["message"]


MODELS = """
    import json, detaudit
    side = gpu.Stream()

    class Branches(nn.Module):
        def __init__(self, waits):
            super().__init__()
            self.left, self.right, self.waits = nn.Linear(8, 8), nn.Linear(8, 8), waits

        def forward(self, x):
            side.wait_stream(gpu.current_stream())
            with gpu.stream(side):
                left = self.left(x)
            right = self.right(x)
            if self.waits:
                gpu.current_stream().wait_stream(side)
            both = left + right
            gpu.synchronize()
            return both

    for waits in (True, False):
        report = detaudit.run(nn.Sequential(Branches(waits)).to(device), torch.randn(4, 8).to(device), runs=2)
        print(json.dumps([report.verdict, report.remarks, [[f.cause, f.module, f.line] for f in report.findings]]))
"""


def test_a_model_that_uses_a_second_stream_is_checked_too(tmp_path):
    path = program(tmp_path, MODELS)
    steady, racy = map(json.loads, plain(path).splitlines())
    assert steady == ["identical", [], []]
    assert (racy[0], racy[2]) == ("diverged", [["stream-race", "0", line_with(path, "left + right")]])
