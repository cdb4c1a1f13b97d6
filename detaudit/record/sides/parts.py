"""Finds the part of a whole batch's values that belongs to one sample, or to one piece of the batch."""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

Index = slice | tuple[int, ...]
# A block selects part of a tensor, with one index for each axis.
Block = tuple[Index, ...]
WHOLE: Block = ()
MAX_BLOCKS = 32
_LIST_INDEX = re.compile(r"\[(\d+)\]")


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
        return [WHOLE]
    if part is None or len(whole) != len(shape):
        return []
    axes = [list(_indices(total, size, part)) for total, size in zip(whole, shape, strict=True)]
    return list(itertools.islice(itertools.product(*axes), MAX_BLOCKS))


def _indices(total: int, size: int, part: Part) -> Iterator[Index]:
    """Yield each way to pick `size` of the `total` positions along one axis."""
    if total == size:
        yield slice(None)
    if total <= size:
        return
    rows = part.rows
    grows_with_batch = total * len(rows) == size * part.batch
    if grows_with_batch and size % len(rows) == 0:
        # A row may have several entries, as when attention heads are folded into the batch.
        per_row = size // len(rows)
        yield slice(rows.start * per_row, rows.stop * per_row)
        if per_row > 1:
            yield tuple(entry * part.batch + row for entry in range(per_row) for row in rows)
    unpadded = _without_padding(total, size, part)
    yield from unpadded
    # The axis may have been shortened along with the sequence, or each piece may have its own padding.
    may_be_shortened = part.is_trimmed or part.summed
    if may_be_shortened and not (unpadded or grows_with_batch):
        yield slice(size)
        yield slice(total - size, None)


def _without_padding(total: int, size: int, part: Part) -> list[Index]:
    """Return each way to pick a trimmed sample's positions, if the axis is that of the sequence."""
    if not part.is_trimmed:
        return []
    kept = part.kept
    # The sequence may have extra positions at either end, such as a class token.
    extra = total - part.length
    if extra >= 0 and size == len(kept) + extra:
        extra_first = (*range(extra), *(position + extra for position in kept))
        extra_last = (*kept, *range(part.length, total))
        return [extra_first, extra_last] if extra else [kept]
    if total == part.batch * part.length and size == len(kept):
        # The batch and the sequence are flattened into this axis, in either order.
        row = part.rows.start
        batch_first = tuple(row * part.length + position for position in kept)
        time_first = tuple(position * part.batch + row for position in kept)
        return [batch_first, time_first]
    return []


def cut(whole: torch.Tensor, block: Block) -> torch.Tensor:
    slices = tuple(index if isinstance(index, slice) else slice(None) for index in block)
    part = whole[slices]
    for axis, index in enumerate(block):
        if isinstance(index, slice):
            continue
        is_consecutive = bool(index) and index == tuple(range(index[0], index[0] + len(index)))
        if is_consecutive:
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
        if part and (entry := _sample_entry(name, names, others, part)):
            row = part.rows.start + int(entry[1])
            other = f"{name[: entry.start()]}[{row}]{name[entry.end() :]}"
        if other in others:
            found[name] = other
    if by_order and not found and len(names) == len(others):
        return dict(zip(names, others, strict=True))
    return found


def is_listed(name: str, names: Sequence[str], others: Sequence[str], part: Part | None) -> bool:
    """Return whether the named tensor is inside a list that has one entry for each sample."""
    return part is not None and _sample_entry(name, names, others, part) is not None


def _sample_entry(name: str, names: Sequence[str], others: Sequence[str], part: Part) -> re.Match[str] | None:
    """Return the first index in a name that is of a list with one entry for each sample, on both sides."""
    for entry in _LIST_INDEX.finditer(name):
        path = name[: entry.start()]
        if _list_length(names, path) == len(part.rows) and _list_length(others, path) == part.batch:
            return entry
    return None


def _list_length(names: Sequence[str], path: str) -> int:
    """Return the length of the list at a path, as far as these names show it."""
    entries = (_LIST_INDEX.match(name, len(path)) for name in names if name.startswith(path))
    return max((int(entry[1]) + 1 for entry in entries if entry), default=0)
