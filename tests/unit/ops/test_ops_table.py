import pytest
import torch

from detaudit.ops.explain import explain_op, suggestions
from detaudit.ops.known import Flag
from detaudit.ops.rows_steady import STEADY
from detaudit.ops.scratch import SCRATCH_INPUTS, SCRATCH_OUTPUTS, SCRATCH_WRITES, UNDECLARED_WRITES
from detaudit.ops.table import ROWS, by_id, describes, lookup


def schemas(op):
    packet = getattr(torch.ops.aten, op.removeprefix("aten."))
    return [getattr(packet, overload)._schema for overload in packet.overloads()]


def in_torch(ops):
    """A release that the table does not describe may lack some."""
    own = [op for op in ops if op.startswith("aten.")]
    return [op for op in own if describes(torch.__version__) or hasattr(torch.ops.aten, op.removeprefix("aten."))]


def test_op_names_exist_in_the_installed_torch():
    assert all(schemas(op) for row in (*ROWS, *STEADY) for op in in_torch(row.ops))


def test_torchvision_op_names_exist():
    pytest.importorskip("torchvision")
    names = [op.split(".")[1] for row in ROWS for op in row.ops if op.startswith("torchvision.")]
    assert names
    assert all(hasattr(torch.ops.torchvision, name) for name in names)


def test_scratch_tables_match_the_schemas():
    for op in in_torch(SCRATCH_OUTPUTS):
        assert max(SCRATCH_OUTPUTS[op]) < len(schemas(op)[0].returns), op
    for table in (SCRATCH_INPUTS, SCRATCH_WRITES, UNDECLARED_WRITES):
        for op in in_torch(table):
            assert set(table[op]) <= {argument.name for argument in schemas(op)[0].arguments}, op


def test_ids_are_unique():
    assert all(by_id(row.id) is row for row in ROWS)


@pytest.mark.parametrize(
    "op", ["aten.index_put", "aten.index_put_", "aten._index_put_impl_", "aten.index_put_.default"]
)
def test_variants_share_a_row_on_each_device(op):
    assert lookup(op, "cpu").id == "cpu-index-put"
    assert lookup(op, "cuda").id == "cuda-index-put"
    assert lookup(op, "mps") is None


def test_a_race_on_one_device_is_not_claimed_for_the_other():
    assert lookup("aten.index_add_", "cuda").flag is Flag.SWITCHES
    assert lookup("aten.index_add_", "cpu") is None
    assert lookup("aten.upsample_nearest2d_backward", "cuda") is None
    assert "race on CUDA" in by_id("cpu-index-put").advice


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("aten.index_add_", "Can vary on CUDA: `index_add`"),
        ("aten::index_add.default", "Can vary on CUDA: `index_add`"),
        ("torch.Tensor.index_select", "Can vary on CUDA: `index_add`"),
        ("index_put_", "Can vary on the CPU"),
        ("Upsample", "bilinear"),
        ("nn.Upsample", "Steady on CUDA"),
        ("F.grid_sample", "detaudit.fixes.grid_sample"),
        ("UpsampleBilinear2DBackward0", "detaudit.fixes.interpolate"),
        ("torch.nn.functional.scaled_dot_product_attention", "warn_only"),
        ("torchvision.ops.roi_align", "torchvision._roi_align_backward"),
        ("BatchNorm1d", "Steady on CUDA"),
        ("torch.linalg.lstsq", "gelsd"),
    ],
)
def test_explain_takes_the_names_that_users_know(name, expected):
    assert expected in explain_op(name)


def test_explain_keeps_steady_ops_apart_from_their_racing_relatives():
    assert "Can vary" not in explain_op("MaxPool2d")
    assert "Steady" not in explain_op("MaxPool3d")


def test_every_op_is_explained_within_80_columns():
    for row in (*ROWS, *STEADY):
        for op in row.ops:
            assert max(map(len, explain_op(op).splitlines())) <= 80


def test_an_unknown_name_gets_suggestions_that_work():
    assert explain_op("grid_smaple") is None
    assert explain_op("") is None
    assert suggestions("grid_smaple")[0] == "grid_sample"
    assert suggestions("pool")
    assert all(map(explain_op, suggestions("pool")))
    assert suggestions("zzzz") == []
