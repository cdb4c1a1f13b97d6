"""The device hash in plain torch ops. This is its definition; the Triton kernel must agree with it.

The bytes are padded with zeros and read as 64-bit words. With all arithmetic modulo 2**64:

    hash = size * LENGTH + sum(mix(word[i] ^ (i + 1) * POSITION))

A wrapped sum is the same in any order, so the hash cannot itself race. `mix` is a bijection, so a change within
one word always shows. It is not cryptographic.
"""

import torch

# These are all odd and below 2**63, so that they are the same numbers as int64 and as uint64.
POSITION = 0x2545F4914F6CDD1D
LENGTH = 0x27BB2EE687B0B0FD
MULTIPLIER = 0x5851F42D4C957F2D
# `mix` folds high bits down by each of these, and multiplies in between. Two multiplications are too few: a change
# that the first fold reduces to the top bit, such as negating two neighbouring floats, passes the first unmixed.
SHIFTS = (32, 29, 32, 29)

# This many bytes are hashed at a time, in twice as much scratch memory. A CPU wants them to fit in its cache, and other
# devices want few launches.
CPU_CHUNK = 1 << 19
DEVICE_CHUNK = 1 << 24


def add_hash(tensor: torch.Tensor, total: torch.Tensor) -> None:
    """Add the hash of a dense tensor's bytes, in memory order, to an int64 scalar on the same device."""
    flat = tensor.detach().as_strided((tensor.numel(),), (1,))
    # A conjugate or negated view counts by its memory, as it does in the kernel and on the host.
    torch._C._set_conj(flat, False)
    torch._C._set_neg(flat, False)
    data = flat.view(torch.uint8)
    size = data.numel()
    chunk = CPU_CHUNK if data.device.type == "cpu" else DEVICE_CHUNK
    for start in range(0, size, chunk):
        total.add_(_mixed_sum(data[start : start + chunk], start // 8))
    # The term for the length is wrapped into the range of an int64.
    total.add_((size * LENGTH + 2**63) % 2**64 - 2**63)


def _mixed_sum(data: torch.Tensor, first: int) -> torch.Tensor:
    """Return the sum of the mixed words of one chunk. `first` is the position of its first word in the tensor."""
    count = (data.numel() + 7) // 8
    # The copy aligns and pads the bytes, and may be overwritten.
    words = torch.zeros(count, dtype=torch.int64, device=data.device)
    words.view(torch.uint8)[: data.numel()].copy_(data)
    scratch = torch.arange(first + 1, first + 1 + count, dtype=torch.int64, device=data.device)
    words.bitwise_xor_(scratch.mul_(POSITION))
    for index, shift in enumerate(SHIFTS):
        if index > 0:
            words.mul_(MULTIPLIER)
        torch.bitwise_right_shift(words, shift, out=scratch)
        # The mask drops the copies of the sign that an int64 shift brings in.
        mask = (1 << (64 - shift)) - 1
        words.bitwise_xor_(scratch.bitwise_and_(mask))
    return words.sum()
