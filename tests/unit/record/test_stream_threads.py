"""What the recorder knows of streams stays right wherever one thread is interrupted by another."""

import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import torch

from detaudit.record.device.backend import Stream
from detaudit.record.device.order import HOST, Order, now
from detaudit.record.device.streams import Streams
from detaudit.record.device.uses import MAX_USES, Uses, Work, span_of
from detaudit.record.intervene.delays import Delays

STREAM = Stream(1, torch.device("cpu"), None)
LOCK = type(threading.RLock())


def interleavings(make):
    """Run `second` before each bytecode of `first` in turn, but for those where a lock would keep it out.

    `make` returns a new subject, `first` and `second`. Each subject is yielded once both are done.
    """
    for turn in itertools.count():
        subject, first, second = make()
        if not _interrupt(first, turn, second, [each for each in vars(subject).values() if isinstance(each, LOCK)]):
            assert turn > 5
            return
        yield subject


def _interrupt(first, turn, second, locks):
    turns, before = itertools.count(), sys.gettrace()

    def trace(frame, event, _):
        frame.f_trace_opcodes = True
        if not any(lock._is_owned() for lock in locks) and next(turns) == turn:
            second()
        return trace

    sys.settrace(trace)
    try:
        first()
    finally:
        sys.settrace(before)
    return next(turns) > turn


def test_an_earlier_wait_does_not_undo_a_later_one():
    def wait(order):
        order.wait_for_stream(1)

    def make():
        order = Order()
        return order, lambda: wait(order), lambda: (times.append(now()), wait(order))

    times = []
    for order in interleavings(make):
        assert order.is_done(1, times[-1], HOST) and not order.is_done(1, now(), HOST)


def test_no_use_is_lost_or_hidden_while_another_thread_adds_one():
    def make():
        def write(part):
            uses.add(Work(STREAM, now()), span_of(part), True, part)

        def second():
            found.append(len(uses.clashing(span_of(old), False)))
            write(new[1])

        uses = Uses()
        write(old)
        uses._sweep_above = 0  # the next new storage sweeps out the dead ones
        return uses, lambda: (write(old), write(new[0])), second

    old, new, found = torch.zeros(1), torch.zeros(2), []
    assert {len(uses.clashing(span_of(new), False)) for uses in interleavings(make)} == {2}
    assert set(found) == {1}


def test_the_journal_keeps_the_latest_use_of_each_span_in_order():
    uses, tensor = Uses(), torch.zeros(2)
    first, second = tensor[:1], tensor[1:]
    works = [Work(STREAM, now()) for _ in range(3)]
    uses.add_op(works[0], [span_of(first), None, span_of(second)], [first, None, second], reads=1, given=3)
    uses.add_op(works[1], [span_of(second)], [second], reads=1, given=1)
    uses.add_op(works[2], [span_of(first)], [first], reads=1, given=1)
    found = [(use.work, use.span, use.writes) for use in uses.clashing(span_of(tensor), writes=True)]
    assert found == [
        (works[2], span_of(first), False),
        (works[1], span_of(second), False),
        (works[0], span_of(second), True),
    ]


def test_a_storage_inherits_no_use_from_a_forgotten_one_with_its_id():
    uses, tensor = Uses(), torch.zeros(1)
    span = span_of(tensor)
    uses.add(Work(STREAM, now()), span, True, tensor)
    uses.forget(span.storage)
    uses.add(reader := Work(STREAM, now()), span, False, tensor)
    assert [use.work for use in uses.clashing(span, writes=True)] == [reader]


def test_a_table_that_nobody_asks_stays_small():
    uses, kept = Uses(), torch.zeros(10_000)
    for part in kept.split(1):
        temporary = torch.zeros(1)
        uses.add_op(Work(STREAM, now()), [span_of(part), span_of(temporary)], [part, temporary], reads=1, given=1)
    assert len(uses._journal) + len(uses._references) < 3000
    assert len(uses.clashing(span_of(kept), writes=True)) == MAX_USES


def test_a_delay_may_end_while_another_thread_meets_it():
    def make():
        streams, work = Streams(tracks=True), Work(STREAM, now())
        delays = Delays(SimpleNamespace(run=SimpleNamespace(number=1)), streams, None, None)
        streams.delayed[work], delays._is_over[work] = 0, lambda: False
        return delays, lambda: delays.on_racing_use(work, None, HOST), delays.end_completed

    assert not any(delays._streams.delayed for delays in interleavings(make))


def test_a_thread_waits_for_its_own_copy_though_another_has_begun_to_wait():
    """A wait is taken in before it is over."""
    streams, tensor = Streams(tracks=True), torch.zeros(1)
    streams.uses().add(work := Work(STREAM, now()), span := span_of(tensor), True, tensor)
    with ThreadPoolExecutor(1) as other:
        other.submit(streams.actual_order.wait_for_stream, STREAM.number).result()
        assert other.submit(streams.unfinished_writes, span, HOST).result() == []
    assert streams.unfinished_writes(span, HOST) == [work]
    streams.actual_order.wait_for_stream(STREAM.number)
    assert streams.unfinished_writes(span, HOST) == []
