import dataclasses
import importlib.util
import json
import sys
from collections import defaultdict
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from detaudit.ops.known import Flag
from detaudit.ops.rows_steady import STEADY
from detaudit.ops.table import ROWS, by_id, describes, plain_variant
from detaudit.record.forecast.conditions import collisions, reductions
from detaudit.record.forecast.judge import WATCHED, forecast, may_race

sys.path.insert(0, str(Path(__file__).parents[2] / "benchmarks"))
import forecast_check
import scratch_check
from forecast_calls import Draw
from forecast_cases import CASES, CLEAR
from forecast_check import Judging, deterministic

pytestmark = pytest.mark.filterwarnings("ignore")
aten = torch.ops.aten
RUNNABLE = [case for case in CASES if case.on_cpu and (not case.needs or importlib.util.find_spec(case.needs))]


def name(case):
    return f"{case.row}: {case.name}"


@pytest.fixture(autouse=True)
def one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def predictions(run):
    with Judging(forecast) as mode:
        run(Draw("cpu"))
    return mode.answers


def ask(judge, func, *args, **kwargs):
    return judge(str(func.overloadpacket), func, args, kwargs)


def crowded(d):
    return d.normal(4), 0, d.index(4, 4096), d.normal(4096)


@pytest.mark.parametrize("case", RUNNABLE, ids=name)
def test_each_case_gets_its_forecast(case):
    if case.row.startswith("cpu-"):
        torch.set_num_threads(2)
    assert forecast_check.judged(case, "cpu") == (case.expected, [] if case.expected == CLEAR else [case.row])


def test_every_row_has_a_case_and_every_op_is_watched():
    assert {case.row for case in CASES if case.expected != CLEAR} | {"cpu-lstsq"} == {row.id for row in ROWS}
    assert {case.row for case in CASES if case.row.startswith("steady-")} == {row.id for row in STEADY}
    assert {op for row in ROWS for op in row.ops} <= WATCHED


@pytest.mark.skipif(not describes(torch.__version__), reason="the table describes other releases")
def test_watched_ops_exist_and_include_their_in_place_variants():
    for op in (op.removeprefix("aten.") for op in WATCHED if op.startswith("aten.")):
        assert hasattr(aten, op)
        if hasattr(aten, f"{op}_"):
            assert f"aten.{op}_" in WATCHED


FIRST_OF_EACH_ROW = {case.row: case for case in reversed(RUNNABLE) if case.expected != CLEAR and "cuda-" in case.row}
del FIRST_OF_EACH_ROW["cuda-histc"]  # its 39 million elements are slow


@pytest.mark.parametrize("case", FIRST_OF_EACH_ROW.values(), ids=name)
def test_the_flag_changes_the_forecast_as_the_table_says(case):
    row = by_id(case.row)
    with deterministic(), Judging(forecast) as strict:
        try:
            case.run(Draw("cpu"))
        except RuntimeError as error:  # a few ops raise on the CPU too
            assert "deterministic" in str(error)
    assert {each.raises for each in strict.answers} == {"switches": set(), "raises": {True}, "silent": {False}}[
        row.flag
    ]
    with deterministic(warn_only=True):
        lenient = predictions(case.run)
    assert {each.raises for each in lenient} == (
        set() if row.flag is Flag.SWITCHES and not row.strict_only else {False}
    )


def test_the_flag_does_not_hide_grid_sampling_by_cudnn():
    with deterministic():
        [prediction] = predictions(FIRST_OF_EACH_ROW["cuda-cudnn-grid-sample"].run)
    assert (prediction.op, prediction.certain, prediction.raises) == ("aten.cudnn_grid_sampler_backward", True, False)


def test_harmless_arguments_still_raise_under_the_flag():
    with deterministic():
        [prediction] = predictions(lambda d: d.gradients(nn.MaxPool3d(2), d.normal(1, 1, 4, 4, 4)))
    assert prediction.raises
    assert prediction.certain


def test_a_prediction_is_plain_data_and_names_the_arguments():
    index = torch.arange(4096) % 256
    prediction = ask(forecast, aten.index_add_.default, torch.zeros(256), 0, index, Draw("cpu").normal(4096))
    assert json.loads(json.dumps(dataclasses.asdict(prediction))) == {
        "row": "cuda-index-add",
        "op": "aten.index_add_",
        "reason": "16 of the indices meet in one place",
        "certain": True,
        "raises": False,
    }


def test_two_terms_vary_only_on_a_non_zero_start():
    d = Draw("cpu")
    index, source = torch.arange(4096) // 2, d.normal(4096)
    assert ask(forecast, aten.index_add.default, torch.zeros(2048), 0, index, source) is None
    assert ask(forecast, aten.index_add.default, d.normal(2048), 0, index, source)
    mean = aten.scatter_reduce.two
    assert ask(forecast, mean, d.normal(2048), 0, index, source, "mean", include_self=False) is None


def test_whole_numbers_vary_only_beyond_their_dtype():
    index, counts = torch.zeros(4096, dtype=torch.long), torch.arange(4096.0) % 7
    assert ask(forecast, aten.index_add.default, torch.zeros(1), 0, index, counts) is None
    assert ask(forecast, aten.index_add.default, torch.zeros(1).bfloat16(), 0, index, counts.bfloat16())


@pytest.mark.parametrize("expanded", [True, False])
def test_scatter_is_judged_alike_with_an_expanded_index(expanded):
    source = Draw("cpu").normal(8, 600)
    for rows, reason in ((100, "6 of the indices meet in one place"), (300, None)):
        index = (torch.arange(600) % rows).expand(8, -1)
        index = index if expanded else index.contiguous()
        prediction = ask(forecast, aten.scatter_add.default, torch.zeros(8, rows), -1, index, source)
        assert (prediction and prediction.reason) == reason


def test_negative_indices_meet_their_positive_twins():
    index = torch.cat([torch.arange(4096), torch.arange(-4096, 0)])
    values = torch.arange(8192.0)
    assert ask(forecast, aten.index_put_.default, torch.zeros(4096), [index], values)
    assert ask(forecast, aten.index_put_.default, torch.zeros(4096), [index], values % 4096) is None


@settings(max_examples=80, deadline=None, derandomize=True, database=None)
@given(st.lists(st.sampled_from(["none", "row", "column", "mask"]), min_size=1, max_size=3), st.integers(0, 999))
def test_index_put_is_taken_apart_as_torch_does(kinds, seed):
    generator = torch.Generator().manual_seed(seed)
    target = torch.zeros(3, 3, 3, dtype=torch.long)
    make = {
        "none": lambda: None,
        "row": lambda: torch.randint(-3, 3, (2,), generator=generator),
        "column": lambda: torch.randint(-3, 3, (4, 1), generator=generator),
        "mask": lambda: torch.tensor([True, False, True]),
    }
    indices = [make[kind]() for kind in kinds]
    if not {"row", "column"} & set(kinds):
        assert collisions.of_index_put(target, indices, torch.ones(())) is None
        return
    places = aten.index(torch.arange(27).view(3, 3, 3), indices)
    values = torch.randint(2, places.shape[seed % 2 :], generator=generator)
    written = defaultdict(set)
    for place, value in zip(places.flatten().tolist(), values.expand_as(places).flatten().tolist(), strict=True):
        written[place].add(value)
    clashes = any(len(each) > 1 for each in written.values())
    assert bool(collisions.overwrite_reason(collisions.of_index_put(target, indices, values))) == clashes


@settings(max_examples=120, deadline=None, derandomize=True, database=None)
@given(
    st.tuples(st.integers(1, 9), st.integers(1, 9)),
    st.tuples(st.integers(1, 9), st.integers(1, 9)),
    st.sampled_from(["bilinear", "bicubic", "area"]),
    st.booleans(),
    st.booleans(),
)
def test_resampling_is_forecast_where_the_jacobian_has_three_terms(size, out, mode, corners, antialias):
    options = {} if mode == "area" else {"align_corners": corners, "antialias": antialias}
    resize = lambda x: F.interpolate(x, out, mode=mode, **options)  # noqa: E731
    jacobian = resize(torch.eye(size[0] * size[1], dtype=torch.float64).view(-1, 1, *size))
    terms = int((jacobian.abs() > 1e-9).flatten(1).sum(1).max())
    assert bool(predictions(lambda d: d.gradients(resize, d.normal(1, 1, *size)))) == (terms >= 3)


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_attention_remembers_the_backends_of_its_forward_pass(dropout):
    def attend(x):
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):  # neither is fused for float32 on CUDA
            return F.scaled_dot_product_attention(x, x, x, dropout_p=dropout)

    assert not predictions(lambda d: d.gradients(attend, d.normal(1, 1, 512, 8)))


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_attention_with_a_frozen_query_is_clear(dropout):
    def run(d):
        query = d.normal(1, 1, 512, 8)
        d.gradients(lambda x: F.scaled_dot_product_attention(query, x, x, dropout_p=dropout), d.normal(1, 1, 512, 8))

    assert not predictions(run)


def test_a_transformer_layer_is_noticed_and_handwritten_attention_is_not():
    layer = nn.TransformerEncoderLayer(16, 2, 16, batch_first=True)
    assert [each.row for each in predictions(lambda d: d.gradients(layer, d.normal(1, 512, 16)))] == [
        "cuda-efficient-attention"
    ]
    assert not predictions(lambda d: d.gradients(lambda x: (x @ x.mT).softmax(-1) @ x, d.normal(1, 1, 512, 8)))


@pytest.mark.parametrize(
    "row", ["cuda-nll-loss2d", "cuda-conv-transpose", "cuda-conv-benchmark", "cuda-sparse-mm", "cuda-cumprod"]
)
def test_inference_mode_gets_the_same_forecast(row):
    expected = predictions(FIRST_OF_EACH_ROW[row].run)
    with torch.inference_mode():
        assert [(each.row, each.certain) for each in predictions(FIRST_OF_EACH_ROW[row].run)] == [
            (each.row, each.certain) for each in expected
        ]


@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
@pytest.mark.parametrize("inference", [False, True])
def test_recurrent_layers_are_remarks_about_cudnn(kind, inference):
    with torch.inference_mode(inference):
        found = predictions(lambda d: kind(2, 2)(d.normal(3, 1, 2)))
    assert {(each.op, each.certain) for each in found} == {("aten._cudnn_rnn", False)}


def test_flash_attn_is_judged_by_its_own_argument():
    with torch.library._scoped_library("flash_attn_standin", "DEF") as library:
        library.define("backward(Tensor dout, Tensor k, bool deterministic) -> Tensor")
        func, keys = torch.ops.flash_attn_standin.backward.default, torch.ones(1, 512, 1, 8)
        assert forecast("flash_attn._flash_attn_backward", func, (keys, keys, False), {}).certain
        assert forecast("flash_attn._flash_attn_backward", func, (keys, keys, True), {}) is None


def test_topk_is_a_remark_only_with_the_optional_kernel_and_ties(monkeypatch):
    for installed, values, remarked in ((True, 9, True), (True, 999, False), (False, 9, False)):
        monkeypatch.setattr(reductions, "_has_cute_topk", lambda installed=installed: installed)
        assert bool(ask(forecast, aten.topk.default, torch.arange(256.0)[None] % values, 64)) == remarked


def test_a_cpu_race_needs_threads_and_no_flag():
    d = Draw("cpu")
    call = aten._index_put_impl_.default, torch.zeros(4), [d.index(4, 40_000)], d.normal(40_000), True
    assert ask(may_race, *call) is None
    torch.set_num_threads(2)
    assert ask(may_race, *call).id == "cpu-index-put"
    assert ask(forecast, *call) is None
    assert ask(may_race, aten.index_add.default, *crowded(d)) is None
    with deterministic(warn_only=True):
        assert ask(may_race, *call) is None


def test_out_variants_and_complex_numbers_are_judged():
    target, dim, index, source = crowded(Draw("cpu"))
    assert ask(forecast, aten.index_add.out, target, dim, index, source, out=torch.empty(0))
    assert ask(forecast, aten.index_add.default, target * 1j, dim, index.int(), (source * 1j).conj())


def test_odd_arguments_are_left_to_the_op():
    torch.set_num_threads(2)
    x, none, index = torch.ones(3), torch.ones(0, dtype=torch.long), torch.tensor([0, 0, 0])
    calls = [
        (aten.index_add.default, x, 0, none, torch.ones(0)),
        (aten.index_add.default, torch.ones(0), 0, index, x),
        (aten.index_add.default, x, 5, index, x),
        (aten.index_add.default, torch.ones(()), 0, torch.tensor(0), torch.ones(())),
        (aten.index_add.default, x.to("meta"), 0, index.to("meta"), x.to("meta")),
        (aten.index_add.default, x.to_sparse(), 0, index, x),
        (aten.index_put.default, x, [None, None, index], x),
        (aten.index_put.default, x, [], x),
        (aten.index_put.default, x, [x > 0], x),
        (aten.scatter.value, x, 0, index, 1.0),
        (aten.scatter_add.default, x, 0, index[None], x),
        (aten.bincount.default, index - 1, x),
        (aten.median.dim, torch.ones(0, 2), 1),
        (aten.cumsum.default, torch.ones(()), 0),
        (aten.stack.default, []),
        (aten.mm.default, torch.ones(2, 2), torch.ones(2, 2)),
    ]
    for call in calls:
        assert ask(forecast, *call) is None
        assert ask(may_race, *call) is None


@pytest.mark.parametrize("case", FIRST_OF_EACH_ROW.values(), ids=name)
def test_judging_changes_no_argument_and_draws_no_random_number(case):
    def watched(op, func, args, kwargs):
        before, state = scratch_check._bytes(args), torch.get_rng_state()
        answer = forecast(op, func, args, kwargs)
        assert scratch_check._same(before, scratch_check._bytes(args))
        assert torch.equal(state, torch.get_rng_state())
        return answer

    with Judging(watched) as mode:
        case.run(Draw("cpu"))
    assert {plain_variant(each.op) for each in mode.answers} <= set(by_id(case.row).ops)


@pytest.mark.parametrize(
    ("expected", "differing", "flag", "problem"),
    [
        ("flagged", 9, "repeats", None),
        ("flagged", 0, "repeats", "a false alarm"),
        ("clear", 1, "repeats", "a miss"),
        ("flagged", 9, "raises", "the table says switches"),
    ],
)
def test_the_check_reports_a_kernel_that_disagrees(expected, differing, flag, problem):
    case = dataclasses.replace(FIRST_OF_EACH_ROW["cuda-index-add"], expected=expected)
    found = forecast_check._problem(case, {"forecast": expected, "differing": differing, "flag": flag})
    assert found is None if problem is None else problem in found


def test_scratch_tables_hold_on_the_cpu():
    results = scratch_check.check("cpu")
    assert [each for each in results if each["problem"]] == []
    found = {(each.get("op"), each.get("return", each.get("write"))) for each in results}
    assert {("aten._ctc_loss", 1), ("aten.native_batch_norm", "running_mean")} <= found


@pytest.mark.gpu
def test_a_cuda_race_is_judged_on_the_device_but_not_during_capture():
    call = aten.index_add.default, *crowded(Draw("cuda"))
    assert ask(may_race, *call).id == "cuda-index-add"
    with deterministic():
        assert ask(may_race, *call) is None
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        assert ask(may_race, *call) is None
        call[0](*call[1:])
