"""How many launches a proof takes. Each shortcut has an innocent line beside it, which must not be named."""

import sys

import pytest
from preload import lasting_file
from support import TRAIN, detaudit, line_with, write

PROGRAM = (
    TRAIN
    + """
    import uuid
    with open(os.environ["LAUNCHES"], "a") as launches:
        launches.write("x")
    planted.keep_racy_kernels()
    torch.manual_seed(0)
    F = nn.functional
    {before}
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first = nn.Linear(8, 32)
            self.last = nn.Linear(32, 32)

        def forward(self, x):
            x = self.first(x)
            {inside}
            return self.last(x)
    train(Net(), torch.randn(3, 16, 8))
"""
)
CUSTOM_OP = """@torch.library.custom_op("guided::{name}", mutates_args=())
    def {name}(x: torch.Tensor) -> torch.Tensor:
        return {value}
    {name}.register_autograd(lambda ctx, gradient: gradient)
    """
NUMPY = "x = x + torch.from_numpy(np.random.default_rng().normal(size=32)).float()"
NUMBER = "x = x * random.uniform(0.5, 1.5)"
TORCH = "x = x + torch.rand(32, generator=private)"
PRIVATE = "private = torch.Generator(); private.seed()"
FORWARD = "x = F.softshrink(x, 0)"
BACKWARD = "x = F.hardshrink(x, 0)"
WORDS = "order = [len(word) for word in {'a' * n for n in range(1, 33)}]"
SALT = "salt = uuid.uuid4().int % 2**20 / 2**20"


def audited(folder, inside, before=(), flags=(), **options):
    """Return the program's path, the answer, and the number of launches."""
    text = PROGRAM.format(before="\n    ".join(before), inside="\n            ".join(inside))
    path = write(folder, text, "train.py")
    launches = lasting_file()
    answer = detaudit(folder, "script", *flags, path, LAUNCHES=str(launches), **options)
    return path, answer, launches.stat().st_size


def expect(path, answer, causes_by_text):
    expected = {(line_with(path, text), cause) for text, cause in causes_by_text.items()}
    assert set(answer.brief("line", "cause")) == expected, answer
    assert answer.report["explained"], answer
    assert all(finding["confirmed"] for finding in answer.findings), answer


def test_a_program_that_repeats_takes_three_launches(tmp_path):
    _, answer, launches = audited(tmp_path, ["x = x + torch.rand(32)"])
    assert (answer.status, launches) == (0, 3), answer


def test_generators_and_kernels_behind_each_other_take_four_launches(tmp_path):
    path, answer, launches = audited(tmp_path, [NUMPY, FORWARD, NUMBER, TORCH, BACKWARD], [PRIVATE])
    generators = dict.fromkeys([NUMPY, NUMBER, TORCH], "random-state")
    expect(path, answer, generators | dict.fromkeys([FORWARD, BACKWARD], "kernel"))
    assert launches == 4, answer
    assert answer.report["proof"]["identical"] == 3
    assert all(finding["size"] for finding in answer.findings if finding["cause"] == "kernel")
    assert all(row["size"] for row in answer.report["layers"] if (row["module"], row["phase"]) == ("last", "forward"))
    assert all(result["size"] for result in answer.report["results"] if result["role"] == "output")


@pytest.mark.parametrize(
    "harmless",
    [
        "x = x + (F.softshrink(x.detach() * 1, 0) > 0)",
        "x = x + F.softshrink(torch.cat([x.detach() * 0, x.detach()]), 0)[:16].abs() * x.detach()",
        "x = x + 0.0 * torch.from_numpy(np.random.default_rng(None).normal(size=32)).float()",
        "x = torch.where(torch.zeros(32, dtype=torch.bool), torch.rand(32, generator=private), x)",
    ],
    ids=["compared with a threshold", "in rows that are cut off", "scaled by zero", "never selected"],
)
def test_what_varies_behind_an_origin_without_changing_a_result_is_not_named(tmp_path, harmless):
    path, answer, _ = audited(tmp_path, [NUMPY, harmless], [PRIVATE])
    expect(path, answer, {NUMPY: "random-state"})


def test_a_draw_that_only_fills_what_is_masked_is_not_named(tmp_path):
    filler = "ids = torch.from_numpy(np.concatenate([np.arange(24), np.random.randint(24, size=8)]))"
    path, answer, _ = audited(tmp_path, [TORCH, filler, "x = x[:, ids] * (torch.arange(32) < 24) + 1"], [PRIVATE])
    expect(path, answer, {TORCH: "random-state"})


def test_a_draw_that_is_scaled_by_zero_is_not_named_where_another_generator_changes_its_entry(tmp_path):
    choosing = "row = torch.randint(1000, (), generator=private).item()"
    loading = "x = x + torch.from_numpy(np.full(32, row / 1000) + 0.0 * np.random.randn(32)).float()"
    path, answer, _ = audited(tmp_path, [choosing, loading, TORCH], [PRIVATE])
    assert answer.brief("cause") == [("random-state",)], answer
    assert answer.findings[0]["line"] != line_with(path, loading)
    assert answer.report["explained"]


def test_seeds_that_vary_and_a_kernel_behind_them_take_four_launches(tmp_path):
    path, answer, launches = audited(tmp_path, [TORCH, FORWARD], [PRIVATE])
    expect(path, answer, {TORCH: "random-state", FORWARD: "kernel"})
    assert launches == 4, answer


@pytest.mark.long
def test_numpys_unseeded_generator_can_still_spawn(tmp_path):
    _, answer, _ = audited(tmp_path, ["pass"], ["np.random.get_bit_generator().spawn(2)"], preloaded="command")
    assert answer.status == 0, answer


def test_a_generator_that_only_sets_a_delay_costs_no_launch(tmp_path):
    path, answer, launches = audited(tmp_path, ["time.sleep(random.random() / 1000)", NUMPY])
    expect(path, answer, {NUMPY: "random-state"})
    assert launches == 4, answer


def test_custom_ops_behind_each_other_take_four_launches(tmp_path):
    ops = [CUSTOM_OP.format(name=name, value="planted.jittered(x)") for name in ("early", "late")]
    path, answer, launches = audited(tmp_path, ["x = early(x)", "x = late(x)"], ops, dynamo=True)
    expect(path, answer, {"x = early(x)": "kernel", "x = late(x)": "kernel"})
    assert launches == 4, answer


def test_a_custom_op_that_depends_on_the_hash_seed_is_no_kernel(tmp_path):
    op = CUSTOM_OP.format(name="salted", value="x * (1 + hash('text') % 9973 / 9973)")
    _, answer, _ = audited(tmp_path, [NUMPY, "x = salted(x)"], [op], dynamo=True)
    assert answer.brief("cause") == [("random-state",), ("hash-order",)], answer
    assert answer.report["explained"]


@pytest.mark.parametrize("set_comes_first", [True, False])
def test_a_set_and_a_value_from_python_take_six_launches(tmp_path, set_comes_first):
    inside = ["x = x + torch.tensor(order)", "x = x * torch.tensor(salt)"]
    path, answer, launches = audited(tmp_path, inside if set_comes_first else inside[::-1], [WORDS, SALT])
    expect(path, answer, {WORDS: "hash-order", SALT: "outside-input"})
    assert launches == 6, answer


def test_values_from_python_that_enter_on_lines_of_their_own_are_held_together(tmp_path):
    pepper = "pepper = int.from_bytes(os.urandom(3), 'big') / 2**24"
    inside = ["x = x * torch.tensor(salt)", "x = x + torch.tensor(order)", "x = x - torch.tensor(pepper)"]
    path, answer, launches = audited(tmp_path, inside, [WORDS, SALT, pepper])
    expect(path, answer, {WORDS: "hash-order", SALT: "outside-input", pepper: "outside-input"})
    assert launches == 6, answer

    inside[2] = "x = torch.where(x > 1e9, torch.tensor(pepper), x)"
    path, answer, _ = audited(tmp_path, inside, [WORDS, SALT, pepper])
    expect(path, answer, {WORDS: "hash-order", SALT: "outside-input"})


def test_a_set_that_changes_no_result_is_not_named_beside_a_value_from_python(tmp_path):
    inside = ["x = x * torch.tensor(salt)", "x = torch.where(x > 1e9, torch.tensor(order), x)"]
    path, answer, _ = audited(tmp_path, inside, [WORDS, SALT])
    expect(path, answer, {SALT: "outside-input"})


@pytest.mark.long
@pytest.mark.parametrize(
    ("printing", "inside"),
    [
        ("began = time.perf_counter(); print(order, time.perf_counter() - began)", "pass"),
        (
            "import logging; logging.basicConfig(format='%(lineno)d %(message)s'); logging.warning('%s', order)",
            "x = x + torch.tensor(order)",
        ),
    ],
    ids=["a time", "a line number"],
)
def test_what_tracing_changes_in_the_output_is_not_named_beside_a_set(tmp_path, printing, inside):
    path, answer, _ = audited(tmp_path, [inside], [WORDS, printing], preloaded="held")
    expect(path, answer, {WORDS: "hash-order"})


def test_a_source_is_found_after_a_call_whose_argument_is_too_deep_to_hash(tmp_path):
    deep = "nested = functools.reduce(lambda inner, _: types.SimpleNamespace(inner=inner), range(5000), None)"
    before = ["import functools, operator, types", deep, "base = operator.truth(nested)", f"{SALT} + base"]
    path, answer, _ = audited(tmp_path, ["x = x * torch.tensor(salt)"], before)
    expect(path, answer, {SALT: "outside-input"})


def test_a_set_of_tensors_is_still_told_from_a_set_of_strings(tmp_path):
    before = [
        "padding = [torch.ones(1) for _ in range(os.urandom(1)[0])]; random.SystemRandom().shuffle(padding)",
        "del padding; terms = [torch.full((32,), 1 + number / 7) for number in range(40)]",
        "mixed = list(set(terms))",
    ]
    path, answer, _ = audited(tmp_path, ["x = x * torch.stack(mixed)[:16]"], before)
    expect(path, answer, {"list(set(terms))": "op-order"})


def test_a_set_with_a_verified_fix_takes_eight_launches(tmp_path):
    path, answer, launches = audited(tmp_path, ["x = x + torch.tensor(order)"], [WORDS], flags=["--fix"])
    expect(path, answer, {WORDS: "hash-order"})
    assert answer.findings[0]["fix"]["verified"]
    assert answer.report["fix_trial"]["values_changed"]
    assert launches == 8, answer


def test_outputs_that_are_too_many_to_keep_get_a_first_run_of_their_own(tmp_path):
    limit = "import detaudit.record.intervene.kept_outputs as kept; kept.KeptOutputs._has_room_for = lambda *_: False"
    path, answer, launches = audited(tmp_path, [FORWARD], [limit])
    expect(path, answer, {FORWARD: "kernel"})
    assert launches == 5, answer


@pytest.mark.long
def test_a_shell_script_that_sets_a_default_hash_seed_does_not_see_the_first_runs(tmp_path):
    write(tmp_path, f"{WORDS}\nprint(torch.tensor(order).tolist())", "train.py")
    write(tmp_path, 'PYTHONHASHSEED=${PYTHONHASHSEED:-0} exec "$1" train.py', "run.sh")
    answer = detaudit(tmp_path, "script", "--", "sh", "run.sh", sys.executable, preloaded=False)
    assert answer.status == 0, answer
