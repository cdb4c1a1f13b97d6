"""A future counts by a number, which must not depend on the order in which threads come to make theirs."""

from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack

from detaudit.record.frames import Frames
from detaudit.record.lines.digests import Digests


def fingerprints_by_pool(order):
    digests = Digests(Frames())
    with ExitStack() as undo:
        digests.install(undo)
        caller, *pools = (undo.enter_context(ThreadPoolExecutor(1)) for _ in range(3))
        made = [[], []]
        for number in order:
            made[number].append(caller.submit(pools[number].submit, int).result())
    return [[digests.of(future).fingerprint for future in futures] for futures in made]


def test_futures_of_a_thread_are_told_apart_whichever_pool_goes_first():
    first = fingerprints_by_pool([0, 0, 1, 1])
    assert first == fingerprints_by_pool([1, 0, 1, 0])
    assert len(set(first[0])) == 2


def test_futures_of_different_threads_and_pools_are_told_apart():
    digests = Digests(Frames())
    with ExitStack() as undo:
        digests.install(undo)
        caller, readers, writers = (undo.enter_context(ThreadPoolExecutor(1)) for _ in range(3))

        def make_futures():
            read = readers.submit(int)
            written = writers.submit(int)
            return [read, written, Future()]

        in_main_thread = caller.submit(make_futures)
        futures = [in_main_thread, *in_main_thread.result()]
    assert len({digests.of(future).fingerprint for future in futures}) == 4
