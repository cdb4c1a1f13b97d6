"""The hash of `plain.py` as a one-pass Triton kernel. Importing this module needs Triton."""

# mypy: allow-untyped-defs, allow-untyped-calls, allow-untyped-decorators
# Triton reads annotations as part of a kernel's signature, so kernels carry none.

from typing import Any

import triton
import triton.language as tl

from detaudit.record.values.hashing import plain

# A launch takes a group of this many tensors, which is all that most need.
WIDTH = 8
# A wide launch takes this many groups. Its arguments must fit in 4 KiB.
GROUPS = 24
# Each Triton program hashes this many bytes.
BLOCK = 1 << 14
WARPS = 4

# A kernel may read only globals that are marked as constants.
_WIDTH = tl.constexpr(WIDTH)
_BLOCK = tl.constexpr(BLOCK)
_WORDS = tl.constexpr(BLOCK // 8)
# A partial or misaligned ("ragged") block is hashed in pieces. Taken whole, it would double the registers of every
# program, and so halve the number of programs that run at once.
_PIECE = tl.constexpr(BLOCK // 32)
_POSITION = tl.constexpr(plain.POSITION)
_LENGTH = tl.constexpr(plain.LENGTH)
_MULTIPLIER = tl.constexpr(plain.MULTIPLIER)


@triton.jit
def _mix(words, first, offsets):
    """Mix words with their positions, which are `first + offsets`. The shifts are those of `plain.SHIFTS`."""
    words ^= (first + 1).to(tl.uint64) * _POSITION + offsets.to(tl.uint64) * _POSITION
    words = (words ^ (words >> 32)) * _MULTIPLIER
    words = (words ^ (words >> 29)) * _MULTIPLIER
    words = (words ^ (words >> 32)) * _MULTIPLIER
    return words ^ (words >> 29)


@triton.jit
def _whole_block(address, first):
    """Return the sum of a full, aligned block. `first` is the position of its first word in the tensor."""
    pointer = tl.multiple_of(address.to(tl.pointer_type(tl.uint64)), 16)
    offsets = tl.arange(0, _WORDS)
    return tl.sum(_mix(tl.load(pointer + offsets), first, offsets))


@triton.jit
def _ragged_block(address, size, first):
    """Return the sum of a block of `size` bytes at any address."""
    # Each word is cut from two aligned ones. Only those that hold one of the tensor's bytes are loaded, and an
    # aligned word never crosses into another page.
    skew = (address & 7).to(tl.int32)
    pointer = (address - skew).to(tl.pointer_type(tl.uint64))
    padding = (8 * (-size & 7)).to(tl.uint64)
    sums = tl.full((_PIECE,), 0, tl.uint64)
    done = tl.full((), 0, tl.int32)
    while 8 * done < size:
        offsets = done + tl.arange(0, _PIECE)
        left = size - 8 * offsets
        words = tl.load(pointer + offsets, mask=left > 0, other=0)
        if skew != 0:
            following = tl.load(pointer + offsets + 1, mask=left + skew > 8, other=0)
            words = (words >> (8 * skew).to(tl.uint64)) | (following << (64 - 8 * skew).to(tl.uint64))
        words = tl.where(left < 8, (words << padding) >> padding, words)
        sums += tl.where(left > 0, _mix(words, first, offsets), 0)
        done += _PIECE
    return tl.sum(sums)


@triton.jit
def _locate(spans, block):
    """Find a group's nth block. Return its tensor's slot, address and size, and its number within that tensor."""
    slot = tl.full((), 0, tl.int32)
    address = spans[0].to(tl.int64)
    size = spans[1].to(tl.int64)
    for index in tl.static_range(1, len(spans) // 2):
        blocks = ((size + (_BLOCK - 1)).to(tl.uint64) // _BLOCK).to(tl.int32)
        beyond = block >= blocks
        block = tl.where(beyond, block - blocks, block)
        slot = tl.where(beyond, index, slot)
        address = tl.where(beyond, spans[2 * index].to(tl.int64), address)
        size = tl.where(beyond, spans[2 * index + 1].to(tl.int64), size)
    return slot, address, size, block


@triton.jit
def _add_block(totals, slot, address, size, block):
    """Add one block's share to its tensor's hash. The first block also adds the term for the length."""
    start = block.to(tl.int64) * _BLOCK
    first = block.to(tl.int64) * _WORDS
    if (size - start >= _BLOCK) & (address & 15 == 0):
        total = _whole_block(address + start, first)
    else:
        total = _ragged_block(address + start, tl.minimum(size - start, _BLOCK).to(tl.int32), first)
    total += tl.where(block == 0, size, 0).to(tl.uint64) * _LENGTH
    tl.atomic_add(totals.to(tl.int64).to(tl.pointer_type(tl.uint64)) + slot, total, sem="relaxed")


@triton.jit
def hash_kernel(totals, a0, s0, a1, s1, a2, s2, a3, s3, a4, s4, a5, s5, a6, s6, a7, s7):
    """Add the hash of the `s<n>` bytes at address `a<n>` to the nth int64 at address `totals`.

    The grid has one program for each started block of each tensor. Unused places come last and have size 0.
    """
    spans = (a0, s0, a1, s1, a2, s2, a3, s3, a4, s4, a5, s5, a6, s6, a7, s7)
    slot, address, size, block = _locate(spans, tl.program_id(0))
    _add_block(totals, slot, address, size, block)


@triton.jit
def wide_hash_kernel(totals, groups, starts):
    """Do as `hash_kernel` for a tuple of groups. The nth has the programs from `starts[n]` up to `starts[n + 1]`."""
    program = tl.program_id(0)
    slot, address, size, block = _locate(groups[0], program)
    for index in tl.static_range(1, len(groups)):
        # A branch that only picked the group would be compiled to selections, which are more work than the hash.
        if (program >= starts[index]) & (program < starts[index + 1]):
            slot, address, size, block = _locate(groups[index], program - starts[index])
            slot += index * _WIDTH
    _add_block(totals, slot, address, size, block)


def build(target: Any = None, *, wide: bool = False) -> Any:
    """Compile for the current device, or for `target`. No argument is specialised, so one binary serves every call."""
    if wide:
        group = ("i64",) * (2 * WIDTH)
        signature = {"totals": "i64", "groups": (group,) * GROUPS, "starts": ("i32",) * (GROUPS + 1)}
        source = triton.compiler.ASTSource(wide_hash_kernel, signature)
    else:
        source = triton.compiler.ASTSource(hash_kernel, dict.fromkeys(hash_kernel.arg_names, "i64"))
    return triton.compile(source, target=target, options={"num_warps": WARPS})
