"""Audits of real CUDA kernels. Their races are driven hard enough to show in nearly every repeat."""

import subprocess
import sys

import planted
import pytest
import torch
import torch.nn.functional as F
from planted import Call
from simulation import SIMULATED
from support import ROOT, brief, detaudit, line_with, write
from torch import nn

import detaudit as api
from detaudit.trace.plan import Depth, Plan, Run
from detaudit.workloads.child.worker import record

pytestmark = pytest.mark.gpu


def around(function):
    return nn.Sequential(nn.Tanh(), Call(function), nn.Tanh()).cuda()


def randn(*shape, **options):
    return torch.randn(*shape, device="cuda", **options)


@pytest.fixture(autouse=True)
def steady_convolutions():
    torch.manual_seed(0)
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, benchmark=False):
        yield


def test_bilinear_upsample_is_caught_under_attack_and_nearest_is_clean(tmp_path):
    answer = detaudit(tmp_path, "run", "--config", ROOT / "configs/upsample_attack.yaml", "--fix", preloaded=True)
    bilinear, nearest, fixed = answer.report["audits"]
    (finding,) = bilinear["findings"]
    assert (finding["op"], finding["phase"]) == ("aten.upsample_bilinear2d_backward", "backward"), answer
    assert sorted(finding["modules"]) == ["decoder.0", "decoder.3"]
    assert bilinear["explained"] and finding["fix"]["verified"] and bilinear["attack"]["gradient_step"] == 0
    assert bilinear["environment"]["device"] == "cuda:0"
    assert nearest["verdict"] == fixed["verdict"] == "identical"


@pytest.mark.parametrize(
    ("spec", "verdict", "modules"),
    [
        ("graph_net", "diverged", {"conv2"}),
        ("grid_sampler", "tolerated", None),
        ("factorization", "identical", set()),
    ],
)
def test_examples(tmp_path, spec, verdict, modules):
    answer = detaudit(tmp_path, "run", "--config", ROOT / f"configs/{spec}.yaml", preloaded=True)
    assert answer.report["verdict"] == verdict, answer
    assert modules is None or {module for (module,) in answer.brief("module")} == modules, answer
    assert answer.report["explained"] == (verdict != "identical"), answer


def test_grid_sample_backward_is_caught_and_its_drop_in_is_verified():
    grid = torch.rand(4, 128, 128, 2, device="cuda") * 2 - 1
    report = api.run(around(lambda x: F.grid_sample(x, grid, align_corners=False)), randn(4, 8, 16, 16), fix=True)
    assert brief(report, "module", "phase", "op") == [("1", "backward", "aten.grid_sampler_2d_backward")], report
    assert report.explained and report.fix_trial.verified, report
    assert "detaudit.fixes.apply" in report.findings[0].fix.edits[0].code


def test_index_add_is_caught_and_its_repro_stands_alone(tmp_path):
    model = """
        class Model(nn.Module):
            def forward(self, x, index):
                return x.new_zeros(16, 64).index_add_(0, index, x)
        def get_inputs():
            return [torch.randn(100_000, 64), torch.randint(16, (100_000,))]
    """
    answer = detaudit(tmp_path, "run", write(tmp_path, model), "--device", "cuda", "--repro", "repro", preloaded=True)
    assert answer.brief("op", "phase", "cause") == [("aten.index_add_", "forward", "kernel")], answer
    done = subprocess.run([sys.executable, tmp_path / answer.findings[0]["repro"]], capture_output=True, text=True)
    assert done.returncode == 1 and "distinct results" in done.stdout, done.stderr


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attention_backward_is_caught(dtype):
    model = around(lambda x: F.scaled_dot_product_attention(x, x, x))
    length = 256 if SIMULATED else 4096  # A GPU needs that many keys to race, and a CPU takes minutes for them.
    report = api.run(model, randn(1, 4, length, 64, dtype=dtype), fix=True)
    ((module, phase, op),) = brief(report, "module", "phase", "op")
    assert (module, phase) == ("1", "backward") and "attention_backward" in op, report
    assert report.explained and report.fix_trial.verified, report


def test_cudnn_benchmarking_is_never_blamed_on_anything_but_convolutions(tmp_path):
    """Which kernel wins depends on timing, so the runs may also agree."""
    model = """
        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.deterministic = True
        widths = [3, 24, 40, 56]
        layers = [nn.Conv2d(a, b, 3 + 2 * (i % 2), padding="same") for i, (a, b) in enumerate(zip(widths, widths[1:]))]
        model = nn.Sequential(*(part for layer in layers for part in (layer, nn.ReLU())))
    """
    flags = "--device", "cuda", "--input", "2x3x20x20", "--runs", "2", "--fresh"
    answer = detaudit(tmp_path, "run", write(tmp_path, model), *flags, preloaded=False, PYTHONHASHSEED="0")
    print(answer)
    assert answer.status in (0, 1), answer
    for cause, op in answer.brief("cause", "op"):
        assert (cause == "autotuning" and "convolution" in op) or (cause, op) == ("unknown", None), answer


@pytest.mark.parametrize("depth", ["auto", "steps", "ops"])
@pytest.mark.parametrize(
    "name", ["conv", pytest.param("recurrent", marks=pytest.mark.not_simulated("cuDNN's RNNs")), "transformer"]
)
def test_no_false_alarm_from_workspaces_or_device_generators(name, depth):
    conv = nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.Dropout(0.3), nn.MaxPool2d(2)
    model, shape = {
        "conv": (nn.Sequential(*conv), (4, 8, 32, 32)),
        "recurrent": (nn.LSTM(32, 32, 2, dropout=0.2), (12, 4, 32)),
        "transformer": (nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), (4, 24, 32)),
    }[name]
    api.assert_identical(model.cuda(), randn(*shape), loop="train", steps=3, depth=depth)


def test_faults_are_placed_although_backward_runs_on_the_device_thread(racy_kernels):
    layers = nn.Linear(64, 64), planted.BackwardKernel(), planted.UnseededNoise(), planted.ForwardKernel()
    report = api.run(nn.Sequential(*layers, nn.Linear(64, 8)).cuda(), randn(32, 64))
    assert sorted(brief(report, "module", "phase")) == [("1", "backward"), ("2", "forward"), ("3", "forward")], report
    assert report.explained


def test_a_model_that_spans_the_cpu_and_the_gpu(racy_kernels):
    def model(fault):
        return nn.Sequential(nn.Linear(64, 64), Call(lambda x: x.cuda()), fault, nn.Linear(64, 8).cuda())

    api.assert_identical(model(nn.Tanh()), torch.randn(32, 64), depth="ops")
    assert brief(api.run(model(planted.BackwardKernel()), torch.randn(32, 64)), "module", "phase") == [
        ("2", "backward")
    ]


@pytest.mark.not_simulated("Triton's compiled kernels")
def test_a_triton_kernel_is_blamed_at_its_module(tmp_path):
    model = """
        import triton, triton.language as tl
        @triton.jit
        def total(values, out):
            lanes = tl.arange(0, 128)
            tl.atomic_add(out + lanes, tl.load(values + tl.program_id(0) * 128 + lanes))
        class Total(nn.Module):
            def forward(self, x):
                out = x.new_zeros(128)
                total[(len(x),)](x, out)
                return out
        model = nn.Sequential(nn.Tanh(), Total(), nn.Linear(128, 4))
    """
    answer = detaudit(
        tmp_path, "run", write(tmp_path, model), "--device", "cuda", "--input", "20000x128", preloaded=False
    )
    assert answer.brief("module", "cause") == [("1", "extension")] and answer.report["explained"], answer


@pytest.mark.not_simulated("Triton's compiled kernels")
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_compiled_lookup_is_named_at_its_line_and_stays_compiled(tmp_path, mode):
    model = f"""
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.table = nn.Parameter(torch.randn(64, 64))
            @torch.compile(fullgraph=True, mode="{mode}")
            def forward(self, ids):
                rows = nn.functional.embedding(ids, self.table)
                return rows.sin()
    """
    path = write(tmp_path, model)
    answer = detaudit(tmp_path, "run", path, "--device", "cuda", "--input", "50000:int64:0..64", preloaded=False)
    origin = "kernel", "aten.embedding_dense_backward", "backward", line_with(path, "embedding(")
    assert answer.brief("cause", "op", "phase", "line") == [origin] and answer.report["explained"], answer


def test_a_script_with_an_unseeded_device_generator(tmp_path):
    script = """
        torch.default_generator.manual_seed(0)
        model = nn.Linear(16, 16).cuda()
        print(model(torch.randn(8, 16, device="cuda")).sum().item())
    """
    answer = detaudit(tmp_path, "script", "--runs", "2", write(tmp_path, script), preloaded=True)
    assert answer.brief("cause", "op") == [("random-state", "aten.randn")] and answer.report["explained"], answer


def test_a_capture_with_more_events_than_one_flush_holds_is_compared_whole(tmp_path):
    script = """
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(16, 16), nn.Dropout(0.5), nn.Linear(16, 4)).cuda()
        x, graph, stream = torch.randn(8, 16, device="cuda"), torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            model(x)
        torch.cuda.current_stream().wait_stream(stream)
        with torch.cuda.graph(graph):
            for _ in range(3000):
                y = model(x)
        graph.replay()
        print(y.sum().item())
    """
    answer = detaudit(tmp_path, "script", "--runs", "2", write(tmp_path, script))
    assert (answer.status, answer.report["coverage"]["not_compared"]) == (0, []), answer


def test_running_out_of_memory_is_explained(tmp_path):
    model = """
        class Model(nn.Module):
            def forward(self, x):
                return x + x.new_zeros(1 << 40).sum()
    """
    answer = detaudit(tmp_path, "run", write(tmp_path, model), "--device", "cuda", "--input", "4")
    assert answer.status == 3 and "ran out of memory" in answer.out, answer


@pytest.mark.parametrize("depth", list(Depth))
def test_a_recorded_step_never_waits_for_the_device(tmp_path, depth, own_waits_show):
    model, x = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Dropout()).cuda(), randn(4, 3, 32, 32)

    def work(recorder):
        recorder.watch(model, (), {})
        model(x).square().mean().backward()
        torch.cuda.set_sync_debug_mode("error")
        try:
            model(x).square().mean().backward()
            with pytest.raises(RuntimeError, match="synchroniz"):
                x.sum().item()
        finally:
            torch.cuda.set_sync_debug_mode("default")

    record(Run(plan=Plan(depth=depth), folder=str(tmp_path), store=str(tmp_path)), work)


def test_portable_recordings_of_exact_ops_are_the_same_on_either_device(tmp_path):
    path = write(tmp_path, "print((torch.arange(8.0).to(sys.argv[1]) * int(sys.argv[2])).cpu().tolist())")
    for name, words in {"host": ("cpu", 2), "same": ("cuda", 2), "other": ("cuda", 3)}.items():
        assert detaudit(tmp_path, "record", "--portable", "-o", name, path, *words, preloaded=True).status == 0
    assert detaudit(tmp_path, "diff", "host", "same").status == 0
    assert detaudit(tmp_path, "diff", "host", "other").brief("op") == [("aten.mul",)]


@pytest.mark.not_simulated("a GPU's own rounding")
def test_portable_recordings_compare_a_cpu_with_a_gpu(tmp_path):
    script = """
        torch.manual_seed(0)
        x = torch.randn(512, 512).to(sys.argv[1])
        y = x + x
        print((y @ y).cpu().tolist()[0][0])
    """
    path = write(tmp_path, script)
    for device in ("cpu", "cuda"):
        assert detaudit(tmp_path, "record", "--portable", "-o", device, path, device).status == 0
    answer = detaudit(tmp_path, "diff", "cpu", "cuda")
    assert answer.brief("op") == [("aten.mm",)], answer
