"""Events are encoded alike with and without orjson, which a program's own interpreter may lack."""

import pytest

from detaudit.trace import writer


class Pending:
    def __init__(self, value):
        self.value = value


@pytest.fixture(autouse=True, params=["orjson", "json"])
def encoder(request, monkeypatch):
    if request.param == "json":
        monkeypatch.setattr(writer, "orjson", None)


def test_fingerprints_keep_all_their_bits():
    event = 1, 0, 2**64 - 1, [(Pending(lambda: 2**63), 2, 3, 0)], []
    assert writer.encode_event(event) == b"[1,0,18446744073709551615,[[9223372036854775808,2,3,0]],[]]"


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_an_error_while_waiting_for_the_device_stays_what_it_was(error):
    def fail():
        raise error

    with pytest.raises(error):
        writer.encode_event((1, 0, 0, [(Pending(fail), 0, 0, 0)], []))
