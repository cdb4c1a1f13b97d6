"""The mixer of the device hash, at thousands of places."""

import pytest
import torch

from detaudit.record.values.hashing import plain

MASK = 2**64 - 1


@pytest.mark.parametrize("flip", [1, 1 << 31, 1 << 63, 1 << 32 | 1, 1 << 63 | 1 << 31, 0x8000800080008000], ids=hex)
def test_one_change_moves_the_hash_by_an_amount_that_depends_on_its_place(flip):
    # Changes cancel when their amounts add up to zero, so a mixer with favourite amounts is a weak one.
    amounts = set()
    for place in range(1 << 11):
        word = torch.tensor([(flip + 2**63) % 2**64 - 2**63]).view(torch.uint8)
        amount = int(plain._mixed_sum(word, place)) - int(plain._mixed_sum(torch.zeros_like(word), place))
        amounts.add((amount & MASK) >> 40)
    assert len(amounts) > 2040
