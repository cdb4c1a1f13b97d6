"""Noting a set must not break the program that iterates over it."""

import sys

from detaudit.record.chance.sets import SmallSets


def test_a_set_that_another_thread_has_just_emptied_is_passed_over():
    # The set's size is checked before this call, and another thread may run in between.
    SmallSets(log=None)._note(set(), sys._getframe())
