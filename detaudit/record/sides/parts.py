"""Finds the part of a whole batch's values that belongs to one sample, or to one piece of the batch."""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

Index = slice | tuple[int, ...]
Block = tuple[Index, ...]  # one for each axis
MAX_BLOCKS = 32


@dataclass(frozen=True, kw_only=True)
class Part:
    """Some rows of a batch, perhaps without their padding."""

    rows: range
    batch: int
    kept: tuple[int, ...] = ()  # the positions that are no padding
    length: int = 0  # with the padding
    summed: bool = False  # it is a piece of a step, whose single numbers are only shares of the whole batch's

    @property
    def is_trimmed(self) -> bool:
        return len(self.kept) < self.length


def blocks(whole: Sequence[int], shape: Sequence[int], part: Part | None) -> list[Block]:
    """Each way in which a tensor of this shape can lie in the whole, the likeliest first."""
    if tuple(whole) == tuple(shape):
        return [()]
    if part is None or len(whole) != len(shape):
        return []
    axes = [list(_indices(total, size, part)) for total, size in zip(whole, shape, strict=True)]
    return list(itertools.islice(itertools.product(*axes), MAX_BLOCKS))


def _indices(total: int, size: int, part: Part) -> Iterator[Index]:
    rows, batch, kept, length = part.rows, part.batch, part.kept, part.length
    if total == size:
        yield slice(None)
    if total <= size:
        return
    if total * len(rows) == size * batch and size % len(rows) == 0:
        each = size // len(rows)  # such as the heads, where they are folded into the batch
        yield slice(rows.start * each, rows.stop * each)
        if each > 1:
            yield tuple(inner * batch + row for inner in range(each) for row in rows)
    if part.is_trimmed:
        if (extra := total - length) == size - len(kept) >= 0:  # such as a class token
            yield (*range(extra), *(position + extra for position in kept))
            if extra:
                yield (*kept, *range(length, total))
        elif (total, size) == (batch * length, len(kept)):
            yield tuple(rows.start * length + position for position in kept)
            yield tuple(position * batch + rows.start for position in kept)
        elif total * len(rows) != size * batch:  # shortened with the sequence
            yield from (slice(size), slice(total - size, None))
    elif part.summed and total * len(rows) != size * batch:  # each piece may have its own padding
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
    """The whole's name for each of these. A list with one entry for each sample stands for a batch axis."""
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
    """Is this inside a list that has one entry for each sample?"""
    heads = (name[: entry.start()] for entry in re.finditer(r"\[\d+\]", name))
    return any(_length(names, head) == len(part.rows) and _length(others, head) == part.batch for head in heads)


def _length(names: Sequence[str], head: str) -> int:
    entries = (re.match(r"\[(\d+)\]", name[len(head) :]) for name in names if name.startswith(head))
    return max((int(entry[1]) + 1 for entry in entries if entry), default=0)
