"""The GPU kernel of `rasterizer.py`. An atomic counter for each pixel hands out its slots, first come, first served."""

import triton
import triton.language as tl

BLOCK = 128


@triton.jit
def _append(pixels, counts, lists, fragments, slots, BLOCK: tl.constexpr):
    number = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    real = number < fragments
    pixel = tl.load(pixels + number, mask=real, other=0)
    slot = tl.atomic_add(counts + pixel, 1, mask=real)
    tl.store(lists + pixel * slots + slot, number, mask=real)


def append(lists, pixel):
    """Put the number of each fragment in its pixel's row of `lists`."""
    counts = lists.new_zeros(len(lists))
    _append[(triton.cdiv(len(pixel), BLOCK),)](pixel, counts, lists, len(pixel), lists.shape[1], BLOCK)
