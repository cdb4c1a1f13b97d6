"""A future counts by a number, which must not depend on the order in which threads come to make theirs."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from detaudit.record.lines.digests import Digests


def numbers_by_pool(order):
    digests = Digests(frames=None)
    with ExitStack() as undo:
        digests.install(undo)
        caller, *pools = (undo.enter_context(ThreadPoolExecutor(1)) for _ in range(3))
        made = [[], []]
        for number in order:
            made[number].append(caller.submit(pools[number].submit, int).result())
    return [[digests.futures[future] for future in futures] for futures in made]


def test_futures_of_a_thread_are_told_apart_whichever_pool_goes_first():
    first, second = numbers_by_pool([0, 0, 1, 1]), numbers_by_pool([1, 0, 1, 0])
    assert first == second
    assert len(set(first[0])) == 2
