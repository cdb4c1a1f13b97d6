"""A tensor that is freed while another stream uses it, beside the twins that tell the allocator or wait."""

import pytest
from device_programs import audit, program
from rank_programs import assert_proven, assert_whole_pass
from support import line_with

pytestmark = [pytest.mark.gpu, pytest.mark.late]

LENDS = """
    main, side, other, totals = gpu.current_stream(), gpu.Stream(), gpu.Stream(), []
    for step in range(3):
        if "waits" in sys.argv:
            side.wait_stream(main)
        with gpu.stream(side):
            {allocation}
        main.wait_stream(side)
        if "records" in sys.argv:
            batch.record_stream(main)
        if "misrecords" in sys.argv:
            batch.record_stream(other)
        totals.append(batch.sum())
        del batch
    print(torch.stack(totals).tolist())
"""
ALLOCATIONS = {
    "by an op": "batch = torch.full((8,), float(step), device=device)",
    "by empty": "batch = torch.empty(8, device=device).fill_(step)",
}


@pytest.mark.parametrize("allocation", ALLOCATIONS.values(), ids=list(ALLOCATIONS))
def test_a_missing_record_stream_is_named_where_the_memory_is_used_again(tmp_path, allocation):
    path = program(tmp_path, LENDS.format(allocation=allocation))
    answer = audit(path, flags=["--fix"])
    assert_proven(answer, [("stream-race", line_with(path, "batch = "))], "cause", "line")
    assert "freed tensor" in str(answer.findings[0]) and answer.findings[0]["fix"]["verified"]
    assert_whole_pass(audit(path, "records"))
    assert_whole_pass(audit(path, "waits"))


def test_recording_another_stream_does_not_help(tmp_path):
    path = program(tmp_path, LENDS.format(allocation=ALLOCATIONS["by an op"]))
    assert audit(path, "misrecords").brief("cause", "line") == [("stream-race", line_with(path, "batch = "))]
