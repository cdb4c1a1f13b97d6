"""Which work is ordered, and which memory is shared, against what plain indexing shows."""

import itertools

import torch

from detaudit.record.device.order import HOST, Order, now
from detaudit.record.device.uses import span_of

A, B, C = 1, 2, 3


def test_an_event_covers_only_what_was_queued_before_it_and_only_for_its_waiter():
    order, before = Order(), now()
    event = order.up_to_now(A)
    after = now()
    order.wait_for(event, B)
    assert [order.is_done(A, before, waiter) for waiter in (A, B, C, HOST)] == [True, True, False, False]
    assert not order.is_done(A, after, B)


def test_waits_add_up_only_in_the_order_in_which_they_were_made():
    for waits, done in (([(A, B), (B, C)], True), ([(B, C), (A, B)], False)):
        order, time = Order(), now()
        for stream, waiter in waits:
            order.wait_for_stream(stream, waiter)
        assert order.is_done(A, time, C) == done


def test_what_the_host_has_waited_for_is_done_for_every_stream():
    order, time = Order(), now()
    order.wait_for_stream(A)
    assert (order.is_done(A, time, C), order.is_done(B, time, C)) == (True, False)
    order.wait_for_stream(B)
    assert (order.is_done(B, time, C), order.is_done(B, now(), C)) == (True, False)


def test_views_that_share_an_element_overlap_and_blocks_that_share_none_do_not():
    whole = torch.arange(24).view(4, 6)
    blocks = [block for rows in (whole[:2], whole[1:], whole[2:]) for block in rows.chunk(2, dim=1)]
    others = [whole, whole.T, whole[1], whole[:, 2], whole[::2, ::2], whole[3].expand(2, 6), whole.diagonal()]

    def share(a, b):
        return bool(set(a.flatten().tolist()) & set(b.flatten().tolist()))

    for a, b in itertools.product(blocks, repeat=2):
        assert span_of(a).overlaps(span_of(b)) == share(a, b)
    for a, b in itertools.product(blocks + others, repeat=2):
        assert span_of(a).overlaps(span_of(b)) or not share(a, b)
