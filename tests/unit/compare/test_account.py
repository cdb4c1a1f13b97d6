import pytest

from detaudit.compare.account import Fate, RunningAccount


def test_a_result_that_no_rule_has_placed_is_an_error():
    account = RunningAccount()
    account.add(Fate.EQUAL, "output", 2)
    account.add(Fate.UNPAIRED, "saved", 1, runs=(1,))
    account.close([2, 3])
    with pytest.raises(AssertionError, match="accounted for"):
        account.close([3, 3])
