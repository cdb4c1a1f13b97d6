"""The rules for what two sides print and write, on built output. Each has a real difference beside it."""

import io
import itertools
import pickle
import random

import numpy as np
import pytest
import torch

from detaudit.compare.account import Fate
from detaudit.terms import Frame, Phase, Role, Tolerance
from detaudit.trace.generator_states import is_generator_state
from detaudit.trace.plan import Plan
from detaudit.trace.sides import ProcessRecord, ReadNumber, ResultKey, Variant
from detaudit.trace.sites import Kind, Site
from detaudit.vary.output.comparison import OutputComparer
from detaudit.vary.output.kept import KeptOutput
from detaudit.vary.output.pairs import CommonGround
from detaudit.vary.output.setting import VariedSetting
from detaudit.vary.output.work import SidesWork
from detaudit.written.record import LeftFile, PrintedLine, Written

PID = 987654
NUMBERS = itertools.count()


def printed(*texts, phase=Phase.FORWARD, step=0, source="print(text)"):
    site = Site(kind=Kind.PRINTED, op="stdout", phase=phase, stack=(Frame(file="a.py", line=1, source=source),))
    lines = [PrintedLine(PID, 0, site, step, text) for text in texts]
    return KeptOutput(written=Written(lines=lines), model_callers=frozenset({PID}))


def left(folder, content, path="/work/out"):
    place = folder / str(next(NUMBERS))
    place.write_bytes(content if isinstance(content, bytes) else content.encode())
    return KeptOutput(written=Written(files={path: LeftFile(content=place)}))


def comparer(args="--other", work=None, tolerance=None, files=(), **span):
    setting = VariedSetting(Variant(text="", key="args", value=args.split()), ["train.py"], files)
    return OutputComparer(
        Plan(), setting, work or SidesWork(ProcessRecord(), ProcessRecord()), CommonGround(**span), tolerance
    )


def differs(first, second, *args, **options):
    return bool(comparer(*args, **options).compare(first, second).differences)


@pytest.mark.parametrize(
    ("args", "first", "second", "expected"),
    [
        ("--threshold 0.6", "threshold 0.5 accuracy 0.7", "threshold 0.6 accuracy 0.7", False),
        ("--threshold 0.6", "threshold 0.5 accuracy 0.7", "threshold 0.6 accuracy 0.6", True),
        ("--eps=1e-6", "Namespace(eps=1e-05)", "Namespace(eps=1e-06)", False),
        ("--fast", "fast=False, converged=False", "fast=True, converged=False", False),
        ("--fast", "fast=False, converged=False", "fast=True, converged=True", True),
        ("--resume out/last.pt", '{"resume": null}', '{"resume": "out/last.pt"}', False),
        ("--pieces 4", "['train.py']", "['train.py', '--pieces', '4']", False),
        ("--mode fast", "predicted cat", "predicted dog", True),
        ("--other", "tensor(0.5, grad_fn=<MeanBackward0>)", "tensor(0.5, grad_fn=<DivBackward0>)", False),
        ("--other", "tensor(0.5, grad_fn=<MeanBackward0>)", "tensor(0.6, grad_fn=<DivBackward0>)", True),
        ("--other", "id 12345678901234567890", "id 12345678901234567891", True),
        ("--other", "loss 0.5", "loss nan", True),
    ],
)
def test_the_varied_setting_is_a_label_and_nothing_beside_it(args, first, second, expected):
    assert differs(printed(first), printed(second), args) == expected


def test_a_bare_number_is_the_setting_only_if_the_first_side_shows_its_default(tmp_path):
    program = tmp_path / "train.py"
    program.write_text('parser.add_argument("--width", default=32)')
    assert not differs(printed("32,0.9"), printed("8,0.9"), "--width 8", files=[str(program)])
    assert differs(printed("7,0.9"), printed("8,0.9"), "--width 8", files=[str(program)])


def test_before_any_model_is_called_only_fractions_count():
    def at_setup(first, second):
        return differs(printed(first, phase=Phase.SETUP), printed(second, phase=Phase.SETUP))

    assert not at_setup("float32 in batches of 8", "bfloat16 in batches of 2")
    assert at_setup("baseline 0.51", "baseline 0.62")
    assert differs(printed("correct 8"), printed("correct 2"))


def test_two_lines_of_code_that_say_the_same_words_are_compared_and_any_other_line_is_listed():
    assert differs(printed("accuracy 0.5"), printed("accuracy 0.6", source="log(text)"))
    found = comparer().compare(printed("accuracy 0.5"), printed("loaded 3 files", source="log(text)"))
    assert not found.differences and found.tally.counts == {(Fate.ONE_SIDE, Role.PRINTED): 2}


def test_only_the_place_that_followed_the_clock_is_a_label():
    first, judge = printed("loss 0.5 in 1.2 s"), comparer()
    judge.learn_times(first, printed("loss 0.5 in 1.3 s"), variant=False)
    assert not judge.compare(first, printed("loss 0.5 in 9.9 s")).differences
    assert judge.compare(first, printed("loss 0.6 in 9.9 s")).differences


def test_numbers_are_judged_by_their_size_and_by_the_tolerance():
    def judged(first, second):
        (found,) = comparer(tolerance=Tolerance(atol=0.05)).compare(printed(first), printed(second)).differences
        return found.is_rounding, found.within

    assert judged("0.53", "0.5300000000000001") == (True, True)
    assert judged("0.53", "0.54") == (False, True)
    assert judged("10000000", "10000001") == (False, False)


def process_record(passes, numbers=()):
    keys = (ResultKey(step, Role.OUTPUT, f"model#{turn}", 0, True) for step in (0, 1) for turn in range(passes))
    return ProcessRecord(results=dict.fromkeys(keys, 0), numbers=[ReadNumber(0, "a.py:1", each) for each in numbers])


def test_pieces_excuse_their_counts_and_their_own_values_and_no_wrong_total():
    work = SidesWork(process_record(1, [0.3]), process_record(4, [0.1, 0.2, 0.4, 0.50004]), steps=2)
    first = printed("batch 2, loss 0.3000", step=1)
    assert not differs(first, printed("batch 8, loss 0.5000", step=1), work=work)
    assert differs(first, printed("batch 8, loss 1.2000", step=1), work=work)
    assert differs(first, printed("batch 7, loss 0.3000", step=1), work=work)


def test_a_resumed_run_may_average_over_its_own_steps_but_not_lose_a_sum_or_a_best_value():
    def read(*losses):
        return ProcessRecord(numbers=[ReadNumber(step, "a.py:1", loss) for step, loss in enumerate(losses, 1)])

    def at_the_end(first, second):
        work = SidesWork(read(0.1, 0.9, 0.8, 0.6), read(0.8, 0.6), steps=4, offset=2)
        return differs(printed(first, step=4), printed(second, step=2), work=work, offset=2)

    assert not at_the_end("mean 0.600", "mean 0.700")
    assert at_the_end("mean 0.650", "mean 0.700")
    assert at_the_end("sum 2.400", "sum 1.400")
    assert at_the_end("best 0.100", "best 0.600")


def test_the_rows_of_a_resumed_run_are_the_last_of_the_whole_one(tmp_path):
    options = {"work": SidesWork(ProcessRecord(), ProcessRecord(), steps=4, offset=2), "offset": 2}
    whole = left(tmp_path, "step,loss\n0,0.9\n1,0.8\n2,0.7\n3,0.6\n")
    assert not differs(whole, left(tmp_path, "step,loss\n2,0.7\n3,0.6\n"), **options)
    assert differs(whole, left(tmp_path, "step,loss\n2,0.7\n3,0.5\n"), **options)
    history = left(tmp_path, pickle.dumps([0.9, 0.8, 0.7, 0.6]))
    assert not differs(history, left(tmp_path, pickle.dumps([0.7, 0.6])), **options)
    assert differs(history, left(tmp_path, pickle.dumps([0.7, 0.5])), **options)


def test_rows_are_paired_by_their_step_where_one_side_logs_less_often(tmp_path):
    every = left(tmp_path, "0,0.9\n1,0.8\n2,0.7\n")
    assert not differs(every, left(tmp_path, "0,0.9\n2,0.7\n"))
    assert differs(every, left(tmp_path, "0,0.9\n2,0.6\n"))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("/work/2027-01-02_10-00-01/m.txt", "/work/2027-01-02_10-00-09/m.txt"),
        ("/work/version_0/m.txt", "/work/version_1/m.txt"),
        ("/work/m_plain.txt", "/work/m_other.txt"),
    ],
)
def test_files_are_paired_across_dates_folders_and_the_setting(tmp_path, first, second):
    assert differs(left(tmp_path, "accuracy 0.5", first), left(tmp_path, "accuracy 0.6", second))


def test_arrays_of_other_shapes_are_no_agreement(tmp_path):
    def saved(array):
        np.save(buffer := io.BytesIO(), array)
        return left(tmp_path, buffer.getvalue())

    found = comparer().compare(saved(np.arange(5)), saved(np.arange(3)))
    assert found.tally.counts == {(Fate.SHAPE, Role.FILE): 1}


def test_generator_states_are_told_from_other_whole_numbers_of_their_size():
    states = [torch.Generator().manual_seed(0).get_state().numpy(), np.random.RandomState(0).get_state()[1]]
    assert all(map(is_generator_state, [*states, np.array(random.Random(0).getstate()[1])]))
    shuffled = np.random.default_rng(0).permutation
    others = [shuffled(624), shuffled(625), shuffled(5056).astype(np.uint8), np.zeros(5056, np.uint8)]
    assert not any(map(is_generator_state, others))
