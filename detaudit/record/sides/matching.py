"""Matches a tensor with the block of a kept value that is closest to it, and measures each pair only once."""

import torch

from detaudit.record.sides import parts
from detaudit.record.sides.parts import Part
from detaudit.record.values.host import fingerprint
from detaudit.record.values.sizes import Distance, distance
from detaudit.record.values.stored import StoredTensor


class Matching:
    """Finds where a sample's or a piece's tensor lies in the first side's. The shapes may allow several ways."""

    def __init__(self) -> None:
        self._seen: dict[tuple[object, ...], tuple[parts.Block, Distance | None]] = {}
        # For each pair of shapes, this is the number of the block that matched last.
        self._choices: dict[tuple[object, ...], int] = {}

    def closest(
        self, ref: StoredTensor, tensor: torch.Tensor, part: Part | None
    ) -> tuple[parts.Block, Distance | None] | None:
        """Return the block of a kept value that best matches a CPU tensor, and their distance, None if equal.

        Return None alone if no block has the tensor's shape.
        """
        candidates = parts.blocks(ref.shape, tensor.shape, part)
        if not candidates:
            return None
        key = ref.block, ref.shape, part, fingerprint(tensor)
        if candidates == [()] and (ref.fingerprint, ref.dtype) == (key[-1], tensor.dtype):
            return (), None
        if key not in self._seen:
            whole, shapes = ref.load(), (ref.shape, tensor.shape)
            usual, tried = self._choices.get(shapes, 0) % len(candidates), {}
            for number in dict.fromkeys([usual, *range(len(candidates))]):
                found = tried[number] = distance(parts.cut(whole, candidates[number]), tensor)
                if found is None or found.is_near:
                    break
            errors = {number: found.error if found else 0.0 for number, found in tried.items()}
            best = min(errors, key=errors.__getitem__)
            # Where nothing is close, the least distant block is mere chance. So the usual one stays, unless another is
            # far better.
            best = self._choices[shapes] = best if errors[best] < errors[usual] / 2 else usual
            self._seen[key] = candidates[best], tried[best]
        return self._seen[key]

    def take_as_equal(self, ref: StoredTensor, tensor: torch.Tensor, part: Part | None, block: parts.Block) -> None:
        """Count this tensor as equal to the block from now on.

        A value that was cast to a narrower dtype is then no new difference wherever it goes next.
        """
        self._seen[ref.block, ref.shape, part, fingerprint(tensor)] = block, None

    def forget(self) -> None:
        self._seen.clear()
