import runpy
from pathlib import Path

BENCHMARK = runpy.run_path(str(Path(__file__).parents[3] / "benchmarks" / "drop_ins.py"))


def test_a_row_holds_the_memory_that_each_op_needs():
    case = BENCHMARK["Case"]("pad", (1, 4, 1000), {"pad": (1, 1), "mode": "reflect"})
    (row,) = BENCHMARK["measure"]("cpu", [case], rounds=1)
    output_and_gradient = 4 * 4 * (1002 + 1000)
    assert output_and_gradient <= row["torch_bytes"] < 1.1 * output_and_gradient
    assert output_and_gradient <= row["drop_in_bytes"] < 1.1 * output_and_gradient
    assert row["time_ratio"] > 0
