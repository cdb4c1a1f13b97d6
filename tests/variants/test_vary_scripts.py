"""Two sides of a whole program, through the command."""

import sys

import device_programs
import pytest
from support import detaudit, line_with, write

TRAINING = """
    def flag(name, default=None):
        return sys.argv[sys.argv.index(name) + 1] if name in sys.argv else default

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Dropout(0.2), nn.Linear(16, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))
    data, order, start, lost = torch.randn(6, 8, 6), random.Random(0), 0, flag("--resume", "").split(",")
    if "--resume" in sys.argv:
        saved = torch.load("last.pt", weights_only=False)
        start = saved["step"]
        if "weights" not in lost:
            model.load_state_dict(saved["model"])
        else:
            model[0].reset_parameters()
        optimizer.load_state_dict(saved["optimizer"] | ({"state": {}} if "moments" in lost else {}))
        if "schedule" not in lost:
            schedule.load_state_dict(saved["schedule"])
        if "generator" not in lost:
            torch.set_rng_state(saved["generator"])
        if "data" not in lost:
            order.setstate(saved["order"])
        random.seed(1)  # nothing draws from it
    for step in range(start, 5):
        optimizer.zero_grad()
        model(data[order.randrange(6)]).square().mean().backward()
        optimizer.step()
        schedule.step()
        if step == 1:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "order": order.getstate()}
            state |= {"schedule": schedule.state_dict(), "generator": torch.get_rng_state(), "step": 2}
            torch.save(state, "last.pt")
            with torch.no_grad():
                model.eval()(data[0]).sum().item()
            model.train()
    print(model[0].weight.sum().item())
"""


def vary(folder, change, *words, flags=()):
    flags = ("--allow", "rounding", "--vary", change, *flags)
    return detaudit(folder, "script", *flags, "train.py", *words, preloaded=True, dynamo=True)


def beyond_rounding(answer):
    return [(each["cause"], each["module"], each["line"]) for each in answer.findings if each["cause"] != "rounding"]


@pytest.mark.long
def test_a_resumed_run_with_all_its_state_is_identical_and_the_files_stay(tmp_path):
    write(tmp_path, TRAINING, "train.py")
    (tmp_path / "last.pt").write_text("the user's own")
    answer = vary(tmp_path, "args=--resume nothing")
    assert answer.status == 0 and answer.out.startswith("PASSED: The two sides are bitwise identical from step 2 on")
    assert (tmp_path / "last.pt").read_text() == "the user's own"


@pytest.mark.long
def test_each_kind_of_lost_state_is_named_and_a_generator_that_nothing_uses_is_not(tmp_path):
    write(tmp_path, TRAINING, "train.py")
    answer = vary(tmp_path, "args=--resume moments,schedule,generator,data")
    assert answer.status == 1 and answer.report["explained"] and answer.report["vary"]["resumed_at"] == 2, answer
    assert answer.brief("cause", "step", "headline") == [
        ("lost-state", 2, "the resumed run does not continue torch's generator"),
        ("lost-state", 2, "the resumed run gives the model other data"),
        ("lost-state", 2, "the resumed run lacks the optimizer's `step`, `exp_avg`, `exp_avg_sq`"),
        ("lost-state", 3, "the optimizer's `lr` differs in the resumed run, from step 3"),
    ]


@pytest.mark.long
def test_sides_with_no_step_in_common_are_no_pass(tmp_path):
    write(tmp_path, TRAINING, "train.py")
    answer = vary(tmp_path, "args=--resume weights")
    assert answer.status == 3 and "no step in common" in answer.out, answer


PIECES = """
    from torch.utils.checkpoint import checkpoint

    class Noise(nn.Module):
        def forward(self, x):
            x = x.tanh()
            noise = torch.rand(x.shape[1], generator=own) if "--noisy" in sys.argv else 0.5
            return x * (noise + 1)

    torch.manual_seed(0)
    random.seed(9)
    own = torch.Generator().manual_seed(1) if "--own" in sys.argv else None
    model = nn.Sequential(nn.Linear(8, 32), Noise(), nn.Tanh(), nn.Linear(32, 1))
    optimizer, pieces = torch.optim.SGD(model.parameters(), lr=0.1), int(os.environ.get("PIECES", 1))
    for step in range(2):
        optimizer.zero_grad()
        for x in torch.randn(8, 8).chunk(pieces):
            options = {"use_reentrant": False, "preserve_rng_state": "--forget" not in sys.argv}
            y = checkpoint(model, x, **options) if "--recompute" in sys.argv else model(x)
            loss = y.square().mean() / pieces if "--mean" in sys.argv else y.square().sum() / 8
            loss.backward()
        if clip := os.environ.get("CLIP"):
            random.seed(step)  # nothing draws from it
            nn.utils.clip_grad_norm_(model.parameters(), float(clip))
        optimizer.step()
        print(loss.item())
"""


def test_accumulation_that_weighs_its_pieces_wrongly(tmp_path):
    path = write(tmp_path, PIECES, "train.py")
    answer = vary(tmp_path, "env.PIECES=3", "--mean")
    assert beyond_rounding(answer) == [("computation", None, line_with(path, "loss.backward"))], answer
    assert "0.888889 times" in answer.findings[0]["notes"][0]  # a piece of 3 weighs 1/9 a row, and not 1/8


def test_accumulation_that_weighs_them_rightly_only_rounds(tmp_path):
    write(tmp_path, PIECES, "train.py")
    answer = vary(tmp_path, "env.PIECES=3")
    assert answer.status == 0 and answer.report["verdict"] == "tolerated" and answer.report["explained"], answer
    assert "from a piece of the batch" in answer.report["coverage"]["not_compared"][0]


def test_clipping_is_blamed_on_the_update_and_not_on_a_layer_or_an_unused_generator(tmp_path):
    path = write(tmp_path, PIECES, "train.py")
    answer = vary(tmp_path, "env.CLIP=0.01")
    assert beyond_rounding(answer) == [("computation", None, line_with(path, "optimizer.step"))], answer
    assert answer.findings[0]["headline"] == "the gradients that reach the update differ"


@pytest.mark.long
def test_a_recomputation_that_draws_anew(tmp_path):
    path = write(tmp_path, PIECES, "train.py")
    assert vary(tmp_path, "args=--recompute", "--noisy").report["verdict"] == "identical"
    answer = vary(tmp_path, "args=--recompute --forget", "--noisy")  # which also changes the next step's data
    assert beyond_rounding(answer) == [("lost-state", "1", line_with(path, "torch.rand("))], answer
    answer = vary(tmp_path, "args=--recompute", "--noisy", "--own")  # a generator that checkpointing does not restore
    assert beyond_rounding(answer) == [("lost-state", "1", line_with(path, "torch.rand("))], answer


def test_another_program_and_another_interpreter(tmp_path):
    program = """
        torch.manual_seed(0)
        x = torch.rand(64, 64)
        print({}.item())
    """
    write(tmp_path, program.format("x.var()"), "train.py")
    other = write(tmp_path, program.format("x.var(correction=int(os.environ.get('FIXED', 0)))"), "other.py")
    assert beyond_rounding(vary(tmp_path, "script=other.py")) == [("computation", None, line_with(other, "print"))]
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\nFIXED=1 exec {sys.executable} "$@"\n')
    python.chmod(0o755)
    write(tmp_path, other.read_text(), "train.py")
    assert [cause for cause, _, _ in beyond_rounding(vary(tmp_path, "python=./python"))] == ["computation"]


def test_a_model_file_a_port_and_a_spec_that_lists_several(tmp_path):
    model = """
        def get_model(eps=1e-5):
            return nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8, eps))

        def get_inputs():
            return [torch.randn(3, 4)]
    """
    write(tmp_path, model)
    write(tmp_path, model.replace("1e-5", "1e-3"), "port.py")
    spec = "{model: net.py, device: cpu, allow: [rounding], vary: [batch, model: port.py, init_kwargs.eps=0.1]}"
    write(tmp_path, spec, "audit.yaml")
    answer = detaudit(tmp_path, "run", "--config", "audit.yaml", "--html", "report.html", preloaded=True)
    audits = answer.report["audits"]
    assert [each["vary"]["change"] for each in audits] == ["batch", "model=port.py", "init_kwargs.eps=0.1"]
    assert [[f["module"] for f in each["findings"] if not f["allowed"]] for each in audits] == [[], ["1"], ["1"]]
    assert answer.status == 1 and "Error along the layers" in (tmp_path / "report.html").read_text()


@pytest.mark.gpu
@pytest.mark.late
def test_another_device_only_rounds_unless_the_model_asks_which_it_is(tmp_path):
    path = device_programs.program(
        tmp_path,
        """
    import detaudit
    for scale in (1, 2):
        asks = planted.Call(lambda x: x * (1 if x.is_cpu else scale))
        model = nn.Sequential(nn.Linear(8, 8), asks, nn.Tanh(), nn.Linear(8, 2)).to(device)
        report = detaudit.run(model, torch.randn(4, 8).to(device), vary="device=cpu", allow="rounding")
        print(report.verdict.exit_status, [f.module for f in report.findings if not f.allowed], model[0].bias.is_cpu)
        print(report, file=sys.stderr)
    """,
    )
    assert device_programs.plain(path).splitlines() == ["0 [] False", "1 ['1'] False"]


@pytest.mark.long
def test_a_lost_generator_with_a_spare_normal_number_is_the_only_finding(tmp_path):
    program = TRAINING.replace("random.seed(1)  # nothing draws from it", "pass")
    program = program.replace("torch.manual_seed(0)", "torch.manual_seed(0); np.random.seed(0); np.random.randn()")
    write(tmp_path, program.replace(".square()", ".add(np.random.randn()).square()"), "train.py")
    answer = vary(tmp_path, "args=--resume nothing")
    assert answer.brief("headline") == [("the resumed run does not continue NumPy's generator",)], answer
    assert answer.report["explained"]


@pytest.mark.long
def test_an_optimizer_may_count_with_a_setting_and_a_model_may_draw_complex_numbers(tmp_path):
    program = """
    class Repeated(torch.optim.SGD):
        def step(self):
            for _ in range(self.param_groups[0]["times"]):
                super().step()

    torch.manual_seed(0)
    model = nn.Linear(2, 2)
    optimizer = Repeated(model.parameters(), lr=0.1)
    optimizer.defaults["times"] = optimizer.param_groups[0]["times"] = 1 + ("--twice" in sys.argv)
    for _ in range(2):
        model(torch.view_as_real(torch.randn_like(torch.zeros(3, dtype=torch.complex64)))).sum().backward()
        optimizer.step()
    """
    write(tmp_path, program, "train.py")
    answer = vary(tmp_path, "args=--twice")
    assert answer.status == 1 and answer.report["explained"] and not answer.report["failure"], answer
    assert "`times`" in answer.findings[0]["headline"]
