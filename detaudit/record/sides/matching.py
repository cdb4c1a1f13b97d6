"""Matches a tensor with the block of a saved value that is closest to it, and measures each pair only once."""

from typing import NamedTuple

import torch

from detaudit.record.sides import parts
from detaudit.record.sides.parts import Block, Part
from detaudit.record.values.host import fingerprint
from detaudit.record.values.sizes import Distance, distance
from detaudit.record.values.stored import StoredTensor


class Match(NamedTuple):
    block: Block
    # This is None if the tensor equals the block.
    distance: Distance | None

    @property
    def error(self) -> float:
        return self.distance.error if self.distance else 0.0

    @property
    def is_near(self) -> bool:
        """Whether the tensor equals the block up to rounding."""
        return self.distance is None or self.distance.is_near


class Matching:
    """Finds where a sample's or a piece's tensor lies in the first side's. The shapes may allow several ways."""

    def __init__(self) -> None:
        self._known: dict[tuple[object, ...], Match] = {}
        # For each pair of shapes, this is the number of the block that matched last.
        self._choices: dict[tuple[object, ...], int] = {}

    def closest(self, ref: StoredTensor, tensor: torch.Tensor, part: Part | None) -> Match | None:
        """Return the block of a saved value that best matches a CPU tensor, or None if no block has its shape."""
        candidates = parts.blocks(ref.shape, tensor.shape, part)
        if not candidates:
            return None
        content = fingerprint(tensor)
        if candidates == [parts.WHOLE] and ref.fingerprint == content and ref.dtype == tensor.dtype:
            return Match(parts.WHOLE, None)
        key = ref.block, ref.shape, part, content
        if key not in self._known:
            self._known[key] = self._best_of(candidates, ref, tensor, content)
        return self._known[key]

    def _best_of(self, candidates: list[Block], ref: StoredTensor, tensor: torch.Tensor, content: int) -> Match:
        whole = ref.load()
        shapes = ref.shape, tensor.shape
        usual = self._choices.get(shapes, 0) % len(candidates)
        tried = {}
        for number in dict.fromkeys([usual, *range(len(candidates))]):
            block = candidates[number]
            tried[number] = Match(block, _distance(parts.cut(whole, block), tensor, content))
            if tried[number].is_near:
                break
        best = min(tried, key=lambda number: tried[number].error)
        # Where nothing is close, the least distant block is mere chance. So the usual one is hard to displace.
        is_far_better = tried[best].error < tried[usual].error / 2
        if not is_far_better:
            best = usual
        self._choices[shapes] = best
        return tried[best]

    def take_as_equal(self, ref: StoredTensor, tensor: torch.Tensor, part: Part | None, block: Block) -> None:
        """Count this tensor as equal to the block from now on.

        A value that was cast to a narrower dtype is then no new difference wherever it goes next.
        """
        self._known[ref.block, ref.shape, part, fingerprint(tensor)] = Match(block, None)

    def forget(self) -> None:
        self._known.clear()


def _distance(first: torch.Tensor, tensor: torch.Tensor, content: int) -> Distance | None:
    """Measure a tensor whose fingerprint is `content`. Most are equal, and a hash shows that far sooner."""
    if first.dtype == tensor.dtype and first.is_contiguous() and fingerprint(first) == content:
        return None
    return distance(first, tensor)
