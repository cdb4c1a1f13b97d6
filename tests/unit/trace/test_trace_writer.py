"""Events are encoded alike with and without orjson, which a program's own interpreter may lack."""

import json

import pytest

from detaudit.trace import writer
from detaudit.trace.events import Header


class Pending:
    def __init__(self, value):
        self.value = value


@pytest.fixture(autouse=True, params=["orjson", "json"])
def encoder(request, monkeypatch):
    if request.param == "json":
        monkeypatch.setattr(writer, "orjson", None)


def test_fingerprints_keep_all_their_bits():
    event = 1, 0, 2**64 - 1, [(Pending(lambda: 2**63), 2, 3, 0)], []
    assert writer.encode_events([event]) == b"[1,0,18446744073709551615,[[9223372036854775808,2,3,0]],[]]"


def test_groups_are_written_once_and_in_order_though_a_flush_must_wait(tmp_path):
    trace = writer.TraceWriter(tmp_path, lambda: Header(process="main"))
    trace.batch = 4
    for number in range(11):
        trace.must_wait = lambda number=number: number < 6
        trace.events.append((number, 0, 0, [], []))
        trace.make_room()
        if number == 7:
            trace.flush(with_events=False)
        assert trace.count == number + 1
    trace.close()
    [path] = tmp_path.iterdir()
    _, *batches = map(json.loads, path.read_text().splitlines())
    assert [[event[0] for event in batch["events"]] for batch in batches] == [[*range(7)], [], [7, 8, 9, 10], []]


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_an_error_while_waiting_for_the_device_stays_what_it_was(error):
    def fail():
        raise error

    with pytest.raises(error):
        writer.encode_events([(1, 0, 0, [(Pending(fail), 0, 0, 0)], [])])
