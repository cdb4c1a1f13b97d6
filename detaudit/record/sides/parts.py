"""Finds the part of a whole batch's values that belongs to one sample, or to one piece of the batch."""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

Index = slice | tuple[int, ...]
# A block selects part of a tensor, with one index for each axis. The empty block selects all of it.
Block = tuple[Index, ...]
MAX_BLOCKS = 32


@dataclass(frozen=True, kw_only=True)
class Part:
    """Some rows of a batch, perhaps without their padding."""

    rows: range
    batch: int
    # These are the positions of the sequence that are not padding.
    kept: tuple[int, ...] = ()
    # This is the length of the sequence with its padding.
    length: int = 0
    # This is a piece of a step, as under gradient accumulation. Its single numbers are only shares of the batch's.
    summed: bool = False

    @property
    def is_trimmed(self) -> bool:
        return len(self.kept) < self.length


def blocks(whole: Sequence[int], shape: Sequence[int], part: Part | None) -> list[Block]:
    """Return each way in which a tensor of this shape can lie in the whole, the likeliest first."""
    if tuple(whole) == tuple(shape):
        return [()]
    if part is None or len(whole) != len(shape):
        return []
    axes = [list(_indices(total, size, part)) for total, size in zip(whole, shape, strict=True)]
    return list(itertools.islice(itertools.product(*axes), MAX_BLOCKS))


def _indices(total: int, size: int, part: Part) -> Iterator[Index]:
    """Yield each way to pick `size` of the `total` positions along one axis."""
    rows, batch, kept, length = part.rows, part.batch, part.kept, part.length
    if total == size:
        yield slice(None)
    if total <= size:
        return
    if total * len(rows) == size * batch and size % len(rows) == 0:
        # A row may have several entries, as when attention heads are folded into the batch.
        each = size // len(rows)
        yield slice(rows.start * each, rows.stop * each)
        if each > 1:
            yield tuple(inner * batch + row for inner in range(each) for row in rows)
    if part.is_trimmed:
        # The sequence may have extra positions, such as a class token.
        if (extra := total - length) == size - len(kept) >= 0:
            yield (*range(extra), *(position + extra for position in kept))
            if extra:
                yield (*kept, *range(length, total))
        elif (total, size) == (batch * length, len(kept)):
            # The batch and the sequence are flattened into this axis, in either order.
            yield tuple(rows.start * length + position for position in kept)
            yield tuple(position * batch + rows.start for position in kept)
        elif total * len(rows) != size * batch:
            # The axis was shortened along with the sequence.
            yield from (slice(size), slice(total - size, None))
    elif part.summed and total * len(rows) != size * batch:
        # Each piece may have its own padding.
        yield from (slice(size), slice(total - size, None))


def cut(whole: torch.Tensor, block: Block) -> torch.Tensor:
    part = whole[tuple(index if isinstance(index, slice) else slice(None) for index in block)]
    for axis, index in enumerate(block):
        if isinstance(index, tuple):
            together = bool(index) and index == tuple(range(index[0], index[0] + len(index)))
            if together:
                part = part.narrow(axis, index[0], len(index))
            else:
                part = part.index_select(axis, torch.tensor(index, dtype=torch.long, device="cpu"))
    return part


def partners(names: Sequence[str], others: Sequence[str], part: Part | None, *, by_order: bool) -> dict[str, str]:
    """Map each of `names` to the first side's name for that tensor, among `others`.

    A list with one entry for each sample stands for a batch axis. With `by_order`, tensors are paired by position if no
    names match and there are equally many.
    """
    found = {}
    for name in names:
        other = name
        for entry in re.finditer(r"\[(\d+)\]", name) if part else ():
            assert part is not None
            head = name[: entry.start()]
            if _length(names, head) == len(part.rows) and _length(others, head) == part.batch:
                other = f"{head}[{part.rows.start + int(entry[1])}]{name[entry.end() :]}"
                break
        if other in others:
            found[name] = other
    if by_order and not found and len(names) == len(others):
        return dict(zip(names, others, strict=True))
    return found


def is_listed(name: str, names: Sequence[str], others: Sequence[str], part: Part) -> bool:
    """Return whether the named tensor is inside a list that has one entry for each sample."""
    heads = (name[: entry.start()] for entry in re.finditer(r"\[\d+\]", name))
    return any(_length(names, head) == len(part.rows) and _length(others, head) == part.batch for head in heads)


def _length(names: Sequence[str], head: str) -> int:
    """Return the length of the list at the path `head`, as far as these names show it."""
    entries = (re.match(r"\[(\d+)\]", name[len(head) :]) for name in names if name.startswith(head))
    return max((int(entry[1]) + 1 for entry in entries if entry), default=0)
