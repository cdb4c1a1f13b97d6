"""Faults that come after the steps whose ops are recorded, and the launches that finding them takes."""

import pytest
from long_job import CHECKSUM, ENTROPY, FEW_EVENTS, LATE, STEPS, Job
from support import line_with

UNSEEDED = {"before": "augment = np.random.default_rng()", "late": "x = x * augment.uniform(0.9, 1.1)"}


def only_origin(job, answer, text):
    """The cause and step of the one finding, which must be proved and on the line with `text`."""
    assert answer.status == 1 and answer.report["explained"], answer
    assert answer.brief("line", "confirmed") == [(line_with(job.path, text), True)], answer
    return answer.brief("cause", "step")[0]


def test_a_clean_job_passes_in_three_launches_and_says_which_steps_had_their_ops_recorded(tmp_path):
    job = Job(
        tmp_path, before="augment = np.random.default_rng(0)", late=UNSEEDED["late"], full_size=True, by_hand=True
    )
    answer = job.audit()
    ((first, last),) = answer.report["coverage"]["steps_in_depth"]
    assert (answer.status, job.launches, answer.report["coverage"]["steps"]) == (0, 3, STEPS), answer
    assert first == 0 and 9 <= last < LATE - 1 and f"ops in steps 0 to {last}" in answer.out
    assert "differs" not in answer.err


@pytest.mark.long
def test_a_late_unseeded_draw_takes_four_launches_or_two_when_quick(tmp_path):
    job = Job(tmp_path, **UNSEEDED)
    full = job.audit("--baseline", "known.json", "--update-baseline")
    assert full.brief("cause", "step", "line") == [("random-state", LATE, line_with(job.path, "uniform"))], full
    assert job.launches == 4 and (full.report["proof"]["identical"], full.report["first_step"]) == (3, LATE)
    assert full.report["results"][0]["size"] and full.report["results"][0]["step"] == LATE
    told = [line for line in full.err.splitlines() if line.startswith(("run 2 differs", "origin at", "measuring"))]
    assert f"at step {LATE}: " in told[0] and told[1].startswith(f"origin at train.py:{full.findings[0]['line']}")

    quick = job.audit("--quick")
    assert (quick.status, job.launches, quick.report["unfinished"]) == (1, 2, "quick") and "unproved" in quick.out
    assert quick.brief("line", "confirmed") == [(full.findings[0]["line"], False)]
    assert not quick.report["explained"] and not any(result["size"] for result in quick.report["results"])

    accepted = job.audit("--baseline", "known.json")
    assert (accepted.status, job.launches, accepted.report["proof"]["identical"]) == (0, 4, 3), accepted

    job = Job(tmp_path, **UNSEEDED, each=f"if step == {LATE + 9}: x = x + {ENTROPY}")
    behind = job.audit("--baseline", "known.json", "--quick")
    assert behind.status == 1 and behind.report["explained"], behind
    assert behind.brief("cause", "step", "allowed") == [
        ("random-state", LATE, True),
        ("outside-input", LATE + 9, False),
    ]


@pytest.mark.long
def test_an_unseeded_draw_that_changes_nothing_is_not_blamed_for_the_kernel_beside_it(tmp_path):
    late = "tag = names.integers(9**9)\nx = nn.functional.softshrink(x, 0)"
    job = Job(tmp_path, before="planted.keep_racy_kernels(); names = np.random.default_rng()", late=late)
    assert only_origin(job, job.audit("--runs", 2), "softshrink") == ("kernel", LATE)


def test_of_two_lines_that_draw_from_one_generator_the_one_that_matters_is_named(tmp_path):
    job = Job(tmp_path, before=UNSEEDED["before"], late=f"tag = augment.integers(9)\n{UNSEEDED['late']}")
    answer = job.audit("--quick")
    assert answer.brief("cause", "line") == [("random-state", line_with(job.path, "uniform"))], answer


@pytest.mark.long
def test_a_difference_that_lay_unused_since_an_earlier_step_is_blamed_on_that_step(tmp_path):
    each = f"if step == {LATE - 10}: kept = x * ({ENTROPY})"
    job = Job(tmp_path, each=each, late="x = x + kept")
    assert only_origin(job, job.audit("--runs", 2), "kept = x") == ("outside-input", LATE - 10)


@pytest.mark.long
def test_a_fault_in_the_first_steps_is_the_only_origin_though_all_later_steps_differ(tmp_path):
    job = Job(tmp_path, each=f"if step == 3: x = x + {ENTROPY}")
    assert only_origin(job, job.audit("--runs", 2), "step == 3") == ("outside-input", 3)


READS = {
    "item": "print(value.item())",
    "float": "print(float(value))",
    "format": "print(f'{value:.9f}')",
    "tolist": "print(value.tolist())",
    "numpy": "print(np.asarray(value))",
    "save": "torch.save(value, 'value.pt')",
}


def test_each_way_of_reading_is_a_result_at_the_depth_of_steps(tmp_path):
    lines = [f"if step == {LATE + index}: {read}" for index, read in enumerate(READS.values())]
    job = Job(tmp_path, each="\n".join([f"value = x.sum() * ({ENTROPY})", *lines]))
    answer = job.audit("--depth", "steps", "--quick")
    # Each differs once in torch, and once more where it is printed or written.
    assert answer.status == 1 and answer.report["coverage"]["account"]["differing"] == 2 * len(READS), answer
    assert answer.brief("line") == [(line_with(job.path, "value = x"),)]


@pytest.mark.parametrize("depth", ["auto", "steps", "layers"])
def test_unwritten_memory_after_the_loop_is_brought_out(tmp_path, depth):
    job = Job(tmp_path, after=f"{CHECKSUM}\nprint(torch.empty(1 << 22)[-9:].sum().item())")
    answer = job.audit("--depth", depth, "--quick")
    assert answer.status == 1, answer
    assert answer.brief("cause") == [("uninitialized-memory",)] * (depth != "layers")


@pytest.mark.long
@pytest.mark.parametrize("depth", ["auto", "steps"])
def test_a_late_output_that_nothing_uses_is_no_failure_but_one_that_is_read_is(tmp_path, depth):
    probe = f"if step == {LATE}: seen = model(x + {ENTROPY})"
    unused = Job(tmp_path, each=probe).audit("--depth", depth, "--runs", 2)
    assert unused.status == 0 and "nothing used" in unused.out, unused
    job = Job(tmp_path, each=f"{probe}; print(seen.sum().item())")
    assert job.audit("--depth", depth, "--quick").brief("line") == [(line_with(job.path, "seen = "),)]


def test_rounding_that_provoking_changes_is_no_difference(tmp_path):
    # Under a dispatch mode, torch takes another formula for this gradient. The hooks keep detaudit from undoing that.
    hooks = "torch.autograd.graph.save_on_cpu().__enter__()"
    after = f"{hooks}; y = torch.rand(64).add(0.5).requires_grad_(); y.prod().backward(); print(y.grad.tolist())"
    job = Job(tmp_path, after=after)
    answer = job.audit("--runs", 2)
    assert answer.status == 0 and "looking closer" in answer.err, answer


def test_nan_from_the_last_update_is_no_pass(tmp_path):
    job = Job(tmp_path, each=f"if step == {STEPS - 1}: optimizer.param_groups[0]['lr'] = float('nan')", after="pass")
    answer = job.audit("--runs", 2)
    assert answer.status == 3 and "NaN" in answer.out, answer


@pytest.mark.long
def test_a_late_fault_in_a_loaders_worker_is_named_there(tmp_path):
    before = f"""
        planted.keep_racy_kernels()
        class Data(torch.utils.data.Dataset):
            def __len__(self):
                return {STEPS}
            def __getitem__(self, index):
                item = torch.ones(4)
                for _ in range({FEW_EVENTS // 20}):
                    item = item * 1
                return nn.functional.softshrink(item.repeat(8, 1), 0) if index >= {LATE} else item.repeat(8, 1)
        batches = iter(torch.utils.data.DataLoader(Data(), batch_size=None, num_workers=1))
    """
    job = Job(tmp_path, before=before, each="x = x * next(batches)")
    assert only_origin(job, job.audit("--runs", 2), "softshrink")[0] == "kernel"


@pytest.mark.parametrize("noise", [ENTROPY, "0.5"], ids=["faulty", "clean"])
@pytest.mark.long
def test_a_batch_that_is_unpacked_a_step_sooner_in_one_run_is_blamed_on_its_worker(tmp_path, noise):
    before = f"""
        import multiprocessing
        sent, used = multiprocessing.Event(), multiprocessing.Event()
        class Data(torch.utils.data.Dataset):
            def __len__(self):
                return 8
            def __getitem__(self, index):
                if index == 7:
                    time.sleep(0.2); sent.set()
                if index == (4 if launch % 2 else 5):  # so batch 5 comes before batch 4, or after that was used
                    (sent if launch % 2 else used).wait()
                return torch.ones(4) * ({noise}) if index == 5 else torch.ones(4)
        batches = iter(torch.utils.data.DataLoader(Data(), batch_size=None, num_workers=2))
    """
    job = Job(tmp_path, before=before, each="x = x * next(batches)\nif step == 4: used.set()", steps=8)
    answer = job.audit("--runs", 2)
    if noise == ENTROPY:
        assert only_origin(job, answer, "urandom")[0] == "outside-input"
    else:
        assert answer.status == 0, answer


@pytest.mark.long
def test_the_layers_and_sizes_of_two_late_faults_are_from_the_step_of_the_first(tmp_path):
    in_layer = f"model[1].forward = lambda x: x.tanh() + {ENTROPY}"
    job = Job(tmp_path, **UNSEEDED, each=f"if step == {LATE + 6}: {in_layer}")
    report = job.audit("--runs", 2).report
    assert [finding["step"] for finding in report["findings"]] == [LATE, LATE + 6] and report["first_step"] == LATE
    assert {row["history"][0]["first"] for row in report["layers"]} == {LATE}
