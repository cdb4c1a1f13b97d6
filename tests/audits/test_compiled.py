"""Faults inside compiled code, beside innocent lines of the same kernels and clean twins.

Compiling is what costs, so each program makes several audits. `inductor_support` has the atomic adds into 7 rows vary,
and no id repeats, so that those into 5 rows are steady on any device.
"""

import json

import pytest
from device_programs import plain, program
from support import detaudit, line_with, write

from detaudit.terms import GRAPH

NET = """
    class Pool(nn.Module):
        def __init__(self, rows):
            super().__init__()
            self.rows = rows

        def forward(self, x, ids):
            x = x.sin()
            return x.new_zeros(self.rows, 4).index_add(0, ids, x)[:5]

    class Net(nn.Module):
        def __init__(self, rows=7):
            super().__init__()
            self.steady, self.letters = nn.Embedding(5, 4), nn.Embedding(rows, 4)
            self.calm, self.pool = Pool(5), Pool(rows)

        def forward(self, ids):
            x = self.steady(ids).cos()
            x = x * self.letters(ids)
            a = self.calm(x, ids)
            b = self.pool(x, ids)
            return a.sigmoid() + b.sigmoid()
"""
TELL = """
    import detaudit, inductor_support, json

    def tell(name, report, *more):
        findings = [[f.cause, f.op, f.module, f.phase, f.line, f.confirmed] for f in report.findings]
        print(json.dumps({name: [report.verdict, findings, *more]}))
"""


def told(output):
    return {name: answer for line in output.splitlines() for name, answer in json.loads(line).items()}


def origins_in_net(path, shift=0):
    pooled, looked_up = (line_with(path, text) + shift for text in (".index_add(", "letters(ids)"))
    return [
        ["kernel", "aten.index_add", "pool", "forward", pooled, True],
        ["kernel", "aten.embedding_dense_backward", "letters", "backward", looked_up, True],
    ]


@pytest.mark.long
@pytest.mark.needs("looking inside")
def test_two_racy_kernels_of_a_compiled_model_are_named_at_their_own_lines(tmp_path):
    model = """
    import inductor_support
    inductor_support.use("cpp")
    model = Net()
    model.compile(fullgraph=True)
    """
    path = write(tmp_path, NET + model + "get_inputs = lambda: [torch.randperm(5)]")
    answer = detaudit(tmp_path, "run", path, "--runs", "2", preloaded=True, dynamo=True)
    found = answer.brief("cause", "op", "module", "phase", "line", "confirmed")
    assert list(map(list, found)) == origins_in_net(path) and answer.report["explained"], answer
    assert all(finding["graphs"][0]["kernel"].startswith("cpp_fused") for finding in answer.findings)
    assert "patching.py" not in json.dumps(answer.findings)


TRITON = """
    device = torch.device(sys.argv[1])
    inductor_support.use("cuda" if device.type == "cuda" else "triton")

    def audit(name, model):
        model.to(device).compile(fullgraph=True, dynamic=False)
        report = detaudit.run(model, torch.randperm(5).to(device), runs=2)
        tell(name, report, [graph.kernel[:6] for finding in report.findings for graph in finding.graphs])

    audit("cold", Net())
    audit("clean", Net(5))
    # The same graph from other lines, which Inductor's own caches take for the same.
    source = open(__file__).read()
    with open(__file__.replace("train.py", "moved.py"), "w") as file:
        file.write("\\n" * 100 + source[: source.index("import detaudit")])
    import moved
    audit("warm", moved.Net())

    import triton, triton.language as tl

    @triton.jit
    def add_rows(source, target, noise, BLOCK: tl.constexpr):
        total = tl.zeros([BLOCK], tl.float32)
        for start in range(0, 64, BLOCK):
            total += tl.load(source + tl.program_id(0) * 64 + start + tl.arange(0, BLOCK))
        tl.store(target + tl.program_id(0), tl.sum(total) + noise)

    class Totals(nn.Module):
        def __init__(self, blocks, racy=False):
            super().__init__()
            self.configs, self.racy = [triton.Config({"BLOCK": size}) for size in blocks], racy

        def forward(self, x):
            sums, noise = x.new_zeros(len(x)), self.racy * int.from_bytes(os.urandom(4), "big") * 2.0**-32
            triton.autotune(self.configs, key=[], do_bench=timer)(add_rows)[len(x),](x, sums, noise)  # tuned anew
            return sums

    class Norms(nn.Module):
        def forward(self, x):
            y = x.sin()
            y = y.sum(1)
            return y.cos()

    def tuned(name, model):
        report = detaudit.run(model, x, runs=2, loop="forward")
        chosen = [note for finding in report.findings for note in finding.notes if "chose" in note]
        tell(name, report, chosen)

    x, timer = torch.randn(8, 64).to(device), inductor_support.fickle_timer()
    tuned("two configs", nn.Sequential(nn.Tanh(), Totals([16, 64])))
    tuned("one config", nn.Sequential(nn.Tanh(), Totals([16])))
    if device.type == "cpu":
        with inductor_support.tuning_reductions():
            tuned("reduction", nn.Sequential(nn.Tanh(), torch.compile(Norms())))
    tuned("also racy", nn.Sequential(nn.Tanh(), Totals([16, 64], racy=True)))
"""


@pytest.mark.long
@pytest.mark.not_simulated("Triton's compiled kernels")
def test_triton_kernels_are_named_whatever_the_caches_hold_and_tuning_is_told_from_a_race(tmp_path, device):
    path = program(tmp_path, NET + TELL + TRITON)
    variables = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    answers = told(plain(path, device, preloaded=False, **variables))
    assert answers["cold"] == ["diverged", origins_in_net(path), ["triton"] * 2]
    assert answers["warm"] == ["diverged", origins_in_net(path, shift=100), ["triton"] * 2]
    assert answers["clean"] == answers["one config"] == ["identical", [], []]
    for name, cause, notes in (("two configs", "autotuning", 1), ("also racy", "extension", 0)):
        _, ((found, _, module, _, _, confirmed),), choices = answers[name]
        assert (found, module, confirmed, len(choices)) == (cause, "1", True, notes)
    if device == "cpu":
        origin = ["autotuning", "aten.sum", "1._orig_mod", "forward", line_with(path, "y.sum(1)"), True]
        assert answers["reduction"][:2] == ["diverged", [origin]]


ON_DEVICE = """
    inductor_support.use(device.type)
    x, ids, side = torch.randn(7, 4).to(device), torch.randperm(7).to(device), gpu.Stream()

    def pooled(x, ids):
        y = x.sin()
        return torch.zeros_like(x).index_add(0, ids, y)

    def squashed(x):
        return x.sigmoid()

    def dropped(x):
        return nn.functional.dropout(x)

    def audit(name, function, *more, **options):
        report = detaudit.run(function, runs=2, **options)
        tell(name, report, *(each(report) for each in more))

    def thrice(compiled, *inputs):
        return lambda: [compiled(*inputs).sum().item() for _ in range(3)]

    def captured(compiled, *inputs, seed=int):
        def step():
            compiled(*inputs)
            with gpu.graph(graph := gpu.CUDAGraph()):
                y = compiled(*inputs)
            torch.manual_seed(seed())
            graph.replay()
            return y.tolist()
        return step

    def prefetched(compiled, waits):
        def step():
            batch = torch.zeros_like(x)
            side.wait_stream(gpu.current_stream())
            with gpu.stream(side):
                batch.copy_(x)
            if waits:
                gpu.current_stream().wait_stream(side)
            return compiled(batch).tolist()
        return step

    def offloaded(compiled, waits):
        def step():
            side.wait_stream(gpu.current_stream())
            with gpu.stream(side):
                compiled(x).tolist()  # The memory that the next call gets now holds the right values.
                y = compiled(x)
            if waits:
                gpu.current_stream().wait_stream(side)
            return (y + 1).tolist()
        return step

    def replayed_aside(compiled, waits):
        def step():
            side.wait_stream(gpu.current_stream())
            with gpu.stream(side):
                for _ in range(3):  # The graph's own memory now holds the right values, and can get no filler.
                    compiled(x).tolist()
                y = compiled(x)
            if waits:
                gpu.current_stream().wait_stream(side)
            return (y + 2).tolist()
        return step

    def related(report):
        return [each.frame.line for finding in report.findings for each in finding.related]

    # In this mode Inductor raises if anything but the graph has allocated in its pool of memory.
    overhead = {"mode": "reduce-overhead"}
    audit("replayed", thrice(torch.compile(squashed, **overhead), x), lambda report: report.remarks)
    audit("replayed, racy", thrice(torch.compile(pooled, **overhead), x, ids), lambda report: report.remarks)
    audit("captured", captured(torch.compile(squashed), x))
    audit("captured, racy", captured(torch.compile(pooled), x, ids))
    audit("captured, unseeded", captured(torch.compile(dropped), x, seed=time.time_ns))
    for way in (prefetched, offloaded):
        audit(way.__name__, way(torch.compile(squashed), waits=True))
        audit(f"{way.__name__}, racy", way(torch.compile(squashed), waits=False), related)
    for name, waits in (("aside", True), ("aside, racy", False)):
        audit(name, replayed_aside(torch.compile(squashed, **overhead), waits), lambda report: str(report.failure))
"""


@pytest.mark.long
@pytest.mark.gpu
@pytest.mark.late
def test_compiled_calls_on_a_device_follow_its_streams_and_spoil_no_capture(tmp_path):
    path = program(tmp_path, TELL + ON_DEVICE)
    answers = told(plain(path, dynamo=True))
    assert answers["replayed"] == ["identical", [], []]
    assert answers["captured"] == answers["prefetched"] == answers["offloaded"] == ["identical", []]

    racy = ["diverged", [["kernel", "aten.index_add", None, "forward", line_with(path, ".index_add("), True]]]
    assert answers["captured, racy"] == answers["replayed, racy"][:2] == racy
    assert "without CUDA graphs" in answers["replayed, racy"][2][0]

    assert [finding[0] for finding in answers["captured, unseeded"][1]] == ["random-state"]

    compiled, filled, used = (line_with(path, text) for text in ("def squashed", "batch.copy_", "y + 1"))
    for name, op, line, writer in (("prefetched", GRAPH, compiled, filled), ("offloaded", "aten.add", used, compiled)):
        assert answers[f"{name}, racy"] == ["diverged", [["stream-race", op, None, "forward", line, True]], [writer]]

    assert answers["aside"][0] == "identical"
    verdict, _, failure = answers["aside, racy"]
    assert verdict == "inconclusive" and f"no wait puts `add` at train.py:{line_with(path, 'y + 2')}" in failure
