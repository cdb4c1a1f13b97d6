"""Planted faults are named, with their line and cause, and their clean twins pass."""

import functools
import random
import threading
import time

import numpy as np
import planted
import pytest
import torch
import torch.nn.functional as F
from planted import Call
from support import brief, line_with
from torch import nn
from torch.utils.checkpoint import checkpoint

import detaudit

pytestmark = pytest.mark.usefixtures("racy_kernels")


def around(*layers):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(32, 32), *layers, nn.Tanh(), nn.Linear(32, 32))


def audit(model, **options):
    return detaudit.run(model, torch.linspace(-2, 2, 512).view(16, 32), **{"runs": 3, **options})


@pytest.mark.parametrize(
    ("fault", "phase", "cause", "op", "text"),
    [
        (planted.ForwardKernel, "forward", "kernel", "aten.softshrink", "softshrink"),
        (planted.BackwardKernel, "backward", "kernel", "aten.hardshrink_backward", "hardshrink"),
        (planted.ForwardExtension, "forward", "extension", "ForwardExtension.forward", "def forward"),
        (planted.BackwardExtension, "backward", "extension", "_Scribbled.backward", ".apply"),
        (planted.UnseededNoise, "forward", "random-state", "numpy.random.Generator.normal", "default_rng"),
        (planted.Unwritten, "forward", "uninitialized-memory", "aten.new_empty", "new_empty"),
    ],
)
def test_each_kind_of_fault_is_named_at_its_line(fault, phase, cause, op, text):
    report = audit(around(fault()))
    assert brief(report, "module", "phase", "cause", "op", "line") == [("1", phase, cause, op, line_with(fault, text))]
    assert report.findings[0].file.endswith("planted.py")
    assert report.explained and (report.proof.held, report.proof.identical, report.proof.runs) == (1, 3, 3)


@pytest.mark.parametrize("depth", ["auto", "layers", "ops"])
def test_the_clean_twin_passes(depth):
    report = audit(around(nn.Dropout(), nn.ReLU(inplace=True), nn.BatchNorm1d(32)), loop="train", steps=2, depth=depth)
    assert (report.verdict, report.findings, report.explained) == ("identical", (), False)
    assert report.coverage.steps == 2 and report.coverage.results > 0


def test_origins_behind_origins_are_all_found():
    faults = planted.ForwardExtension(), planted.BackwardKernel(), planted.UnseededNoise(), planted.ForwardKernel()
    report = audit(around(*faults, planted.BackwardExtension()))
    expected = [("1", "forward"), ("2", "backward"), ("3", "forward"), ("4", "forward"), ("5", "backward")]
    assert sorted(brief(report, "module", "phase")) == expected and report.explained


def test_the_limit_on_rounds_leaves_the_runs_unexplained():
    report = audit(around(planted.ForwardKernel(), nn.Tanh(), planted.BackwardExtension()), max_rounds=1)
    assert not report.explained and report.proof.rounds == 1
    assert brief(report, "module", "confirmed") == [("1", True), ("3", False)]
    assert "there may be other origins" in " ".join(str(report).split())


def test_one_line_in_many_layers_and_steps_is_one_finding():
    report = audit(around(*(planted.ForwardKernel() for _ in range(12))), loop="train", steps=4)
    (finding,) = report.findings
    assert finding.modules == tuple(str(index) for index in range(1, 13))
    assert report.explained and report.proof.rounds == 1
    assert [point.step for point in report.growth if point.role == "output"] == [0, 1, 2, 3]


def test_a_steady_extension_behind_a_fault_is_not_blamed():
    def steady(x):
        out = torch.zeros(x.shape)
        out.numpy()[:] = x.detach().numpy() * 2
        return x + out

    assert brief(audit(around(planted.ForwardKernel(), Call(steady))), "module") == [("1",)]


def test_a_difference_that_passes_through_python_is_traced_back():
    def by_number(x):
        return x * sum(F.softshrink(x, 0).double().flatten().tolist())

    report = audit(around(Call(by_number)).double().float())
    assert brief(report, "op") == [("aten.softshrink",)] and report.explained


def test_a_difference_that_is_dropped_is_no_divergence():
    def dropped(x):
        F.softshrink(x, 0)
        np.random.default_rng().random()
        buffer = torch.empty_like(x)
        return buffer.copy_(F.softshrink(x, 0).detach()).zero_() + x

    report = audit(around(Call(dropped)), depth="ops")
    assert report.verdict == "identical" and "never reached a result" in report.remarks[0]
    assert brief(audit(around(Call(dropped), planted.BackwardKernel())), "module") == [("2",)]


def test_an_unused_generator_beside_an_extension_is_let_go():
    def unused(x):
        np.random.default_rng().random()
        return x

    report = audit(around(Call(unused), planted.ForwardExtension()))
    assert brief(report, "module", "cause") == [("2", "extension")] and report.explained


def test_an_extension_that_fills_an_empty_buffer_is_not_called_uninitialised():
    def fills(x):
        out = torch.empty(x.shape)
        out.numpy()[:] = planted.noise(x.shape)
        return x * out

    assert brief(audit(around(Call(fills))), "module", "cause") == [("1", "extension")]


def test_numpy_that_hands_back_a_new_array_is_an_extension():
    def round_trip(x):
        return x + torch.from_numpy(x.detach().numpy() * planted.noise(x.shape))

    assert brief(audit(around(Call(round_trip))), "module", "cause") == [("1", "extension")]


def test_a_function_that_writes_a_saved_tensor_is_blamed_forward():
    class Saves(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            scale = torch.ones(x.shape)
            planted.scribble(scale)
            ctx.save_for_backward(scale)
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return gradient * ctx.saved_tensors[0]

    alias = functools.cache(lambda: Saves.apply)  # as a library makes one when the first run imports it
    report = audit(around(Call(lambda x: alias()(x))))
    assert brief(report, "module", "phase", "op") == [("1", "forward", "Saves.forward")]


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize(("fault", "phase"), [(planted.ForwardKernel, "forward"), (planted.BackwardKernel, "backward")])
def test_a_checkpoint_does_not_move_the_blame(reentrant, fault, phase):
    class Checkpointed(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = nn.Sequential(nn.Dropout(0.1), fault(), nn.Tanh())

        def forward(self, x):
            return checkpoint(self.inner, x, use_reentrant=reentrant)

    report = audit(around(Checkpointed()))
    assert brief(report, "module", "phase") == [("1.inner.1", phase)] and report.explained
    assert [(row.module, row.phase) for row in report.layers if row.status == "origin"] == [("1.inner.1", phase)]


def test_the_backward_of_a_write_into_a_view_keeps_its_line():
    def writes(x):
        out = x * 2
        out[:8].copy_(F.hardshrink(x[:8], 0))
        return out + 1

    assert brief(audit(around(Call(writes))), "phase", "line") == [("backward", line_with(writes, "hardshrink"))]


def test_the_loss_and_the_optimizer_count():
    model = around()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)

    def train(x):
        optimizer.zero_grad()
        F.hardshrink(model(x), 0).square().mean().backward()
        optimizer.step()
        with torch.no_grad():
            model[0].weight.copy_(F.softshrink(model[0].weight, 0))
        return model[0].weight

    report = audit(train)
    lines = line_with(train, "hardshrink"), line_with(train, "softshrink")
    assert brief(report, "module", "phase", "line") == [(None, "backward", lines[0]), (None, "optimizer", lines[1])]


@pytest.mark.parametrize(
    "draw",
    [
        lambda x: random.Random().random(),
        lambda x: random.Random(time.time_ns()).uniform(0, 1),
        lambda x: float(np.random.RandomState().rand()),
        lambda x: float(np.random.RandomState(time.time_ns() % 2**32).rand()),
        lambda x: np.random.Generator(np.random.PCG64()).random(),
        lambda x: torch.rand(x.shape, generator=torch.Generator().manual_seed(time.time_ns())),
        lambda x: (torch.seed(), torch.rand(x.shape))[1],
        lambda x: (np.random.seed(None), np.random.rand())[1],
        lambda x: (random.seed(), random.gauss(0, 1))[1],
    ],
)
def test_every_kind_of_generator_is_named_and_its_seed_is_a_verified_fix(draw):
    report = audit(around(Call(lambda x: x + draw(x))), fix=True)
    assert brief(report, "cause", "module", "line") == [("random-state", "1", draw.__code__.co_firstlineno)]
    assert report.explained and report.findings[0].fix.verified and report.verdict == "diverged"


def test_seeded_generators_pass():
    def seeded(x):
        draws = random.Random(1).random(), np.random.RandomState(1).rand(), np.random.default_rng(1).random()
        assert isinstance(np.random.mtrand._rand, np.random.RandomState)
        return x + sum(draws) + random.random() + np.random.rand() + torch.rand(x.shape)

    assert audit(around(Call(seeded)), depth="ops").verdict == "identical"


@pytest.mark.parametrize(
    "enters", [lambda x: x * (time.time_ns() % 9973), lambda x: x + torch.tensor(time.time_ns() % 9973)]
)
def test_a_value_from_the_clock_is_an_outside_input(enters):
    report = audit(around(nn.Tanh(), Call(enters), nn.LayerNorm(32)))
    assert brief(report, "cause", "module", "line") == [("outside-input", "2", enters.__code__.co_firstlineno)]
    assert report.explained and any("state kept anywhere else" in remark for remark in report.remarks)


def test_runs_that_part_say_where_and_keep_what_came_before():
    turns = iter(range(10_000))

    def branches(x):
        if next(turns) % 2:
            x = x.sin()
        return x

    report = audit(around(planted.ForwardKernel(), Call(branches)))
    assert brief(report, "cause", "module") == [("kernel", "1"), ("op-order", "2")]
    assert report.findings[1].line == line_with(branches, "next") and report.explained
    assert [entry.line for entry in report.findings[1].traced.entries] == [line_with(branches, "sin")]


def test_shapes_that_part_are_given():
    turns = iter(range(10_000))
    report = audit(around(Call(lambda x: x[: 8 + next(turns) % 2] * 2)))
    assert brief(report, "module") == [("1",)]
    assert "f32[8,32]" in report.findings[0].notes[0] and "f32[9,32]" in report.findings[0].notes[0]


@pytest.mark.parametrize(
    ("kernel", "kind"),
    [
        (planted.jittered, "rounding"),
        (lambda x: x[torch.from_numpy(np.argsort(np.frombuffer(planted.os.urandom(16 * 8), np.int64)))], "reordered"),
        (lambda x: x + torch.from_numpy(planted.noise(x.shape) > 1), "gross"),
    ],
)
def test_the_size_of_a_fault_is_for_equal_inputs(kernel, kind):
    library = torch.library.Library("planted", "FRAGMENT")
    library.define("varies(Tensor x) -> Tensor")
    library.impl("varies", kernel, "CPU")
    try:
        report = audit(around(planted.UnseededNoise(), Call(torch.ops.planted.varies)), loop="forward")
    finally:
        library._destroy()
    finding = report.findings[1]
    assert (finding.op, finding.arguments, finding.size.kind) == ("planted.varies", ("f32[16,32]",), kind)


def test_a_rare_race_in_a_known_op_is_brought_out_by_repeating_it():
    """The kernel varies once in 40 calls, so the runs alone would agree."""
    calls = iter(range(1, 1_000_000))

    def rarely(target, dim, index, source):
        out = target.clone()
        out.numpy()[index.numpy()] = source.detach().numpy()
        return planted.jittered(out) if next(calls) % 40 == 0 else out

    library = torch.library.Library("aten", "IMPL")
    threads = torch.get_num_threads()
    index = torch.arange(40_000) % 16
    try:
        torch.set_num_threads(2)
        with planted.warnings_off():
            library.impl("index_copy", rarely, "CPU")
        model = Call(lambda x: x.index_copy(0, index, torch.arange(40_000.0).view(-1, 1).expand(-1, 32)))
        assert audit(model, loop="forward", depth="layers").verdict == "identical"
        assert brief(audit(model, loop="forward"), "op") == [("aten.index_copy",)]
    finally:
        library._destroy()
        torch.set_num_threads(threads)


def test_the_layer_verdict_stands_if_the_deep_pass_sees_nothing():
    def only_unwatched(x):
        return x if torch._C._len_torch_dispatch_stack() else planted.jittered(x)

    report = audit(around(Call(only_unwatched)))
    assert (report.verdict, report.explained) == ("diverged", False)
    assert brief(report, "cause", "module") == [("unknown", "1")]
    assert "the verdict rests on the layers" in report.remarks[0]


@pytest.mark.parametrize("context", [torch.inference_mode, lambda: torch.autocast("cpu", torch.bfloat16)])
def test_faults_are_found_under_inference_mode_and_autocast(context):
    model = around(Call(lambda x: F.softshrink(x.float(), 0) * 1e4 % 1))

    def forward(x):
        with context():
            return model(x).float()

    report = audit(forward)
    assert brief(report, "op", "module") == [("aten.softshrink", "1")] and report.explained


def test_transforms_sparse_tensors_and_control_flow_ops_pass():
    model = around()

    def unusual(x):
        sparse = x.relu().to_sparse()
        jacobian = torch.func.vmap(torch.func.jacrev(model))(x)
        (second,) = torch.autograd.grad(model(leaf := x.clone().requires_grad_()).sum(), leaf, create_graph=True)
        second.square().sum().backward()
        odd = x.to_sparse_csr(), torch.complex(x, x).conj(), x.expand(2, 16, 32), x.to(torch.float8_e4m3fn)
        return jacobian, torch.sparse.mm(sparse, x.T), sparse, odd, torch.nested.nested_tensor([x[:2], x[:3]])

    with planted.warnings_off():
        assert audit(unusual, depth="ops").verdict == audit(unusual).verdict == "identical"


def test_a_kernel_in_a_thread_is_found():
    model = around(planted.ForwardKernel())

    def threaded(x):
        outputs = []
        thread = threading.Thread(target=lambda: outputs.append(model(x)))
        thread.start()
        thread.join()
        return outputs

    report = audit(threaded)
    assert brief(report, "op", "module") == [("aten.softshrink", "1")] and report.explained


def test_modules_that_share_a_line_with_the_fault_but_only_inherit_are_not_listed():
    class Maybe(nn.Module):
        def __init__(self, faulty):
            super().__init__()
            self.faulty = faulty

        def forward(self, x):
            out = torch.zeros(x.shape)
            out.numpy()[:] = x.detach().numpy() * (planted.noise(x.shape) if self.faulty else 1)
            return out + x

    assert brief(audit(around(Maybe(True), Maybe(False), Maybe(True), Maybe(False))), "modules") == [(("1", "3"),)]


@pytest.mark.parametrize("target", ["input", "buffer"])
def test_a_write_into_an_input_or_a_buffer_is_blamed_on_the_writer(target):
    class Writer(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("seen", torch.ones(64))

        def forward(self, x):
            planted.scribble(x if target == "input" else self.seen)

    class Parent(nn.Module):
        def __init__(self):
            super().__init__()
            self.writer = Writer()

        def forward(self, x):
            self.writer(x)
            return x * self.writer.seen[:32]

    report = audit(around(Parent()))
    assert brief(report, "module", "cause", "line") == [("1.writer", "extension", line_with(Writer, "def forward"))]
    assert [row.module for row in report.layers if row.status == "origin"] == ["1.writer"]


def test_a_python_number_among_the_results_is_blamed_on_the_module_that_returned_it():
    def stamped(x):
        return {"x": x, "at": time.time_ns()}

    report = audit(nn.Sequential(nn.Tanh(), Call(stamped)))
    assert brief(report, "module", "cause", "line") == [("1", "outside-input", line_with(stamped, "time_ns"))]


@pytest.mark.needs("TorchScript")
def test_torchscript_warming_up_is_no_difference():
    with planted.warnings_off():
        model = torch.jit.script(around(nn.GELU(), nn.LayerNorm(32), nn.Dropout(), nn.SiLU()))
    assert audit(model).verdict == "identical"


def test_a_write_outside_any_module_is_placed_where_the_pointer_is_used():
    def address(tensor):
        return tensor.data_ptr()

    def step(x):
        out = x * 1
        memory = (planted.ctypes.c_float * 512).from_address(address(out))
        np.ctypeslib.as_array(memory)[:] *= planted.noise(512)
        return out + 1

    report = audit(step)
    assert brief(report, "cause", "op", "line") == [("extension", None, line_with(step, "from_address"))]
    assert report.explained


@pytest.mark.usefixtures("thawed_heap")
def test_a_set_of_tensors_is_named_at_its_line():
    kept = []

    def step(x):
        rows = [row * 1 for row in x]
        kept.append(rows)  # so that no run reuses the addresses of another
        unordered = list(set(rows))
        return torch.stack(unordered)

    report = audit(step)
    assert brief(report, "cause", "line") == [("op-order", line_with(step, "set(rows)"))] and report.explained
