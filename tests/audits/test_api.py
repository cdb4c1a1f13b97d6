"""The Python API and the pytest plugin leave everything as they found it."""

import copy
import gc
import io
import os
import pickle
import random
import subprocess
import sys
import threading
import time
import weakref
from time import perf_counter

import numpy as np
import planted
import pytest
import torch
from preload import with_preloaded_program
from support import environment, line_with, write
from torch import nn

import detaudit

X = torch.linspace(-2, 2, 512).view(16, 32)


def world(model):
    return (
        {name: value.tolist() for name, value in model.state_dict().items()},
        [None if p.grad is None else p.grad.tolist() for p in model.parameters()],
        [(len(module._forward_hooks), module.training, sorted(vars(module))) for module in model.modules()],
        (torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()),
        (torch.are_deterministic_algorithms_enabled(), torch.get_num_threads(), torch._C._len_torch_dispatch_stack()),
        [nn.Module._call_impl, torch.manual_seed, np.random.default_rng, np.random.RandomState, random.random],
        [threading.Thread.start, os._exit, torch.Tensor.__hash__, "numpy" in vars(torch.Tensor), len(sys.meta_path)],
        (X.requires_grad, X.grad),
    )


@pytest.mark.parametrize("fails", [False, True])
def test_nothing_is_left_changed(fails, racy_kernels):
    def maybe_fail(x):
        if fails:
            raise ValueError("planted")
        return x

    model = nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32), nn.Dropout(), planted.UnseededNoise())
    model.extend([planted.ForwardKernel(), planted.Call(maybe_fail)])
    model[0](X).sum().backward()
    torch.optim.SGD(model.parameters())  # its first use imports modules that patch torch themselves
    before = world(model)
    options = {"loop": "train", "steps": 2, "runs": 2, "fix": True, "flags": {"threads": 1}}
    if fails:
        with pytest.raises(ValueError, match="planted"):
            detaudit.run(model, X, depth="ops", **options)
    else:
        assert detaudit.run(model, X, **options).verdict == "diverged"
    assert world(model) == before


def test_state_that_a_model_keeps_is_put_back_before_each_run():
    class Stateful(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.norm = nn.LazyLinear(8), nn.utils.spectral_norm(nn.Linear(8, 8))
            self.noise, self.numbers, self.history = torch.Generator(), np.random.default_rng(0), []

        def forward(self, x):
            self.history.append(x)
            x = x + torch.rand(x.shape, generator=self.noise) + self.numbers.random()
            return self.norm(self.layer(x)) * len(self.history)

    model = Stateful()
    assert detaudit.assert_identical(model, X, loop="train", steps=3).runs == 5
    assert model.history == [] and type(model.layer) is nn.LazyLinear


def test_a_function_is_audited_with_the_model_and_optimizer_that_it_names():
    model = nn.Sequential(nn.Linear(32, 4), nn.Dropout())
    optimizer = torch.optim.Adam(model.parameters())
    before = copy.deepcopy(model.state_dict())

    def train(batch, scale):
        model(batch).mul(scale).square().mean().backward()
        optimizer.step()

    assert detaudit.run(train, {"batch": X, "scale": 2}, steps=3).verdict == "identical"
    assert not optimizer.state and torch.equal(model[0].weight, before["0.weight"])


def test_the_assertion_carries_the_finding_and_the_report_displays(racy_kernels):
    model = nn.Sequential(nn.Tanh(), planted.ForwardKernel())
    with pytest.raises(AssertionError, match=r"(?s)error\[kernel\]: `softshrink`.*planted\.py:\d+"):
        detaudit.assert_identical(model, X)
    report = detaudit.assert_identical(model, X, allow=[{"op": "softshrink", "reason": "known"}])
    assert report.verdict == "tolerated" and "softshrink" in report._repr_html_()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rnus": 3}, "did you mean `runs`"),
        ({"runs": 1}, "runs: "),
        ({"weights": "a.pt"}, "live object"),
        ({"vary": nn.Tanh(), "fix": True}, "does not go with `vary`"),
    ],
)
def test_wrong_options_are_refused(options, message):
    with pytest.raises(detaudit.UsageError, match=message):
        detaudit.run(nn.Tanh(), X, **options)


def run_pytest(folder, *words, preloaded=False):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "detaudit.pytest_plugin", "--strict-markers", *words]
    variables = environment(folder, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    if other := os.environ.get("OTHER_PYTEST"):  # `make matrix` names a folder that has an old one
        variables["PYTHONPATH"] = os.pathsep.join([other, variables["PYTHONPATH"]])
    elif preloaded:
        variables = with_preloaded_program(variables)
    return subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)


@pytest.mark.long
def test_the_plugin_imports_no_torch_until_it_is_used(tmp_path):
    (tmp_path / "test_light.py").write_text(
        "import sys\n"
        "def test_inert():\n    assert 'detaudit.pytest_plugin' in sys.modules and 'torch' not in sys.modules\n"
        "def test_control():\n    import detaudit\n    detaudit.run\n    assert 'torch' in sys.modules\n"
    )
    done = run_pytest(tmp_path)
    assert "2 passed" in done.stdout, done.stdout


@pytest.mark.parametrize("workers", [0, 1])
def test_marked_tests_are_audited_and_summed_up_in_whichever_process_they_run(tmp_path, workers):
    if workers and os.environ.get("OTHER_PYTEST"):
        pytest.skip("xdist needs a newer pytest")
    tests = """
        import pytest
        @pytest.mark.detaudit(runs=2)
        @pytest.mark.parametrize("layer", [nn.Dropout, planted.UnseededNoise])
        def test_layer(layer):
            assert nn.Sequential(nn.Linear(4, 4), layer())(torch.ones(8, 4)).shape == (8, 4)
    """
    xdist = ["-p", "xdist.plugin", "-n", str(workers)] if workers else []
    done = run_pytest(tmp_path, *xdist, write(tmp_path, tests, "test_marked.py"))
    assert "1 failed, 1 passed" in done.stdout and "error[random-state]" in done.stdout, done.stdout
    assert done.stdout.count("test_layer[Dropout]  PASSED: 2 runs bitwise identical") == 1
    assert done.stdout.count("test_layer[UnseededNoise]  FAILED") == 1


@pytest.mark.parametrize("made", [lambda model: model, copy.deepcopy])
def test_a_model_that_is_called_in_parts_keeps_its_full_names(made, racy_kernels):
    model = nn.ModuleDict({"encoder": nn.Sequential(nn.Linear(32, 32), planted.ForwardKernel())})

    def encode(x):
        whole = made(model)
        return whole["encoder"](x)

    (finding,) = detaudit.run(encode, X).findings
    assert finding.module == "encoder.1"


def test_a_lazy_layer_that_never_runs_stays_lazy():
    model = nn.Linear(32, 4)
    model.unused = nn.LazyLinear(4)
    detaudit.assert_identical(model, X)
    assert nn.parameter.is_lazy(model.unused.weight)


def test_a_function_is_judged_by_the_weights_that_it_updates_and_its_loader_is_put_back():
    model = nn.Linear(32, 4)
    loader = torch.utils.data.DataLoader(X, batch_size=4, shuffle=True, generator=torch.Generator().manual_seed(0))

    def update(noise):
        model(next(iter(loader))).sum().backward()
        model.weight.data += noise()

    assert detaudit.run(update, lambda: 1.0).verdict == "identical"
    assert detaudit.run(update, lambda: np.random.default_rng().random()).findings[0].cause == "random-state"


def test_allowing_one_module_does_not_excuse_another_on_the_same_line():
    model = nn.Sequential(planted.UnseededNoise(), nn.Tanh(), planted.UnseededNoise())
    report = detaudit.run(model, X, allow=[{"module": "0", "reason": "meant to vary"}])
    assert report.verdict == "diverged" and [(f.module, f.allowed) for f in report.findings] == [
        ("0", True),
        ("2", False),
    ]


def test_what_the_recorder_wraps_can_still_be_pickled_and_scripted():
    def seeded(x: torch.Tensor):
        torch.manual_seed(0)
        return x * 2

    def program(x):
        wrapped = np.random.rand, torch.manual_seed, os.path.exists, torch.Tensor.numpy, np.random.RandomState
        assert pickle.loads(pickle.dumps(wrapped)) == wrapped
        normal = pickle.loads(pickle.dumps(np.random.default_rng(0).normal))
        with planted.warnings_off():
            return (torch.jit.script(seeded) if hasattr(torch.jit, "script") else seeded)(x) + normal()

    detaudit.assert_identical(program, X, depth="ops", runs=2)


@pytest.mark.parametrize("depth", ["layers", "ops"])
def test_the_recorder_keeps_none_of_the_programs_frames_or_tensors_alive(depth):
    model = nn.Sequential(nn.Linear(32, 4), planted.Call(torch.tanh))

    def step(x):
        local = model(x)
        local.sum().backward()
        repr(local), local.tolist(), local.detach().numpy(), local.data_ptr(), np.random.rand(), os.path.exists("")
        return weakref.ref(local)

    def program(x):
        assert step(x)() is None
        # `repr` turns torch.func off for as long as its frame lives.
        return torch.func.vmap(model)(x)

    gc.disable()
    try:
        detaudit.assert_identical(program, X, depth=depth, runs=2)
    finally:
        gc.enable()


def test_a_second_module_that_draws_from_an_allowed_generator_is_shown_at_its_own_line():
    def first(x):
        return x + random.random()

    def second(x):
        return x * random.uniform(1, 2)

    def reseed(x):
        random.seed()
        return x

    model = nn.Sequential(planted.Call(reseed), planted.Call(first), planted.Call(second))
    report = detaudit.run(model, X, runs=2, allow=[{"module": "1", "reason": "meant to vary"}])
    (refused,) = [finding for finding in report.findings if not finding.allowed]
    assert (report.verdict, refused.module) == ("diverged", "2")
    assert refused.line == line_with(second, "uniform")


def test_marked_methods_of_a_test_case_are_audited(tmp_path):
    tests = """
        import pytest, unittest
        @pytest.mark.detaudit(runs=2)
        class Layers(unittest.TestCase):
            def setUp(self):
                self.norm = nn.BatchNorm1d(4)
            def test_steady(self):
                self.norm(torch.rand(8, 4))
            def test_noisy(self):
                planted.UnseededNoise()(torch.ones(8, 4))
    """
    done = run_pytest(tmp_path, write(tmp_path, tests, "test_case.py"), preloaded=True)
    assert "1 failed, 1 passed" in done.stdout and "error[random-state]" in done.stdout, done.stdout
    assert "test_steady  PASSED: 2 runs bitwise identical" in done.stdout


@pytest.mark.parametrize(("change", "verdict"), [(planted.jittered, "diverged"), (torch.tanh, "identical")])
def test_what_a_function_reads_is_a_result(change, verdict):
    def check():
        assert change(nn.Tanh()(X)).tolist()

    assert detaudit.run(check, runs=2).verdict == verdict


def saved_by(dump, value):
    dump({"value": value, "at": time.time()}, io.BytesIO())


def update_local_model(change):
    model = nn.Linear(32, 4)
    model.spare = nn.Parameter(torch.empty(3))
    model(X).sum().backward()
    model.weight.data = change(model.weight.data)


def step_bare_tensor(change):
    weight = X.clone().requires_grad_()
    weight.square().sum().backward()
    weight.grad = change(weight.grad)
    torch.optim.SGD([weight], lr=1).step()


@pytest.mark.parametrize(
    "body",
    [
        update_local_model,
        step_bare_tensor,
        lambda change: saved_by(torch.save, change(X)),
        lambda change: saved_by(pickle.dump, change(X)),
    ],
)
def test_what_a_function_updates_or_saves_is_a_result(body):
    assert detaudit.run(body, torch.tanh, runs=2).verdict == "identical"
    assert detaudit.run(body, planted.jittered, runs=2).verdict == "diverged"


def test_an_input_that_a_step_changes_is_a_result_and_an_untouched_one_is_not():
    def attack(x, change):
        x.data += change(x)

    assert detaudit.run(attack, [X, torch.tanh], runs=2).verdict == "identical"
    assert detaudit.run(attack, [X, planted.jittered], runs=2).verdict == "diverged"
    assert detaudit.run(lambda x: None, X, runs=2).verdict == "inconclusive"


def test_a_report_says_when_only_a_read_differs():
    def log():
        nn.Tanh()(X)
        torch.tensor(float(int.from_bytes(os.urandom(3), "big"))).item()

    report = detaudit.run(log)
    assert report.verdict == "diverged" and [result.role for result in report.results] == ["read"]
    assert report.results[0].size.differing == 1


def save_with_latency(change):
    began = perf_counter()
    output = change(nn.Tanh()(X))
    torch.save({"output": output, "latency": torch.tensor(perf_counter() - began)}, io.BytesIO())
    return {"seconds": perf_counter() - began}


def test_a_time_is_a_label_and_is_not_blamed_beside_a_fault():
    assert detaudit.run(save_with_latency, torch.tanh).verdict == "identical"
    report = detaudit.run(save_with_latency, planted.UnseededNoise())
    assert [finding.cause for finding in report.findings] == ["random-state"] and report.explained
    assert perf_counter is time.perf_counter and isinstance(time.time, type(len))


def seed_from_the_clock():
    torch.manual_seed(time.time_ns() % 2**32)
    torch.rand(4).tolist()


def own_generator_from_the_clock():
    torch.rand(4, generator=torch.Generator().manual_seed(time.time_ns())).tolist()


def time_in_a_model():
    torch.save(nn.Identity()(torch.tensor(time.perf_counter(), dtype=torch.float64)), io.BytesIO())


def time_in_a_returned_tensor():
    return torch.tensor(time.perf_counter(), dtype=torch.float64), time.time()


@pytest.mark.parametrize(
    "function", [seed_from_the_clock, own_generator_from_the_clock, time_in_a_model, time_in_a_returned_tensor]
)
def test_a_time_that_is_more_than_a_label_is_a_fault(function):
    assert detaudit.run(function, runs=2).verdict == "diverged"


def test_a_marked_test_may_patch_and_make_folders(tmp_path):
    tests = """
        import pytest
        @pytest.fixture
        def model(tmp_path):
            (tmp_path / "given").touch()
            return nn.Linear(4, 4)
        @pytest.mark.detaudit
        def test_patched(model, monkeypatch, tmp_path):
            assert (tmp_path / "given").exists()
            (tmp_path / "made").mkdir()
            (tmp_path / "made" / "file").touch()
            monkeypatch.setattr(model, "forward", torch.tanh)
            model(torch.ones(4))
    """
    done = run_pytest(tmp_path, write(tmp_path, tests, "test_fixtures.py"), preloaded=True)
    assert done.returncode == 0 and "PASSED: 5 runs" in done.stdout, done.stdout
