"""Runs the op samples that ship with torch, plainly and at each depth, and demands equal bits and equal exceptions.

    python tests/observer/op_samples.py [--ops N] [--samples N] [--seed N] [--part K N] [--only NAME...]

It is a program of its own, since importing `torch.testing._internal` changes torch's flags.
"""

import argparse
import gc
import random
import sys
from collections import Counter
from functools import partial

import torch
from outcomes import PLANS, Raised, plainly, recorded
from torch.autograd import forward_ad
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

from detaudit.errors import OwnFailure

DTYPES = (torch.float32, torch.complex64, torch.bfloat16, torch.int64)
# The recorder fills what these leave unwritten.
UNWRITTEN = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
UNWRITTEN |= {"resize_", "resize_as_"}
# Its default driver gives other bits now and then, with or without the recorder.
UNSTEADY = {"linalg.lstsq"}
# The recorder does change these, as docs/observer.md says. Each has an op, a case and a depth.
KNOWN_CHANGES = {("cumprod", "second_order torch.complex64 #6", "ops")}


def copied(tensor, wants_gradient):
    """A tensor of its own with the same layout, since an op may write to its argument."""
    if tensor.layout is torch.strided:
        storage = tensor.untyped_storage().clone()
        copy = tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
        copy = copy.conj() if tensor.is_conj() else copy
    else:
        copy = tensor.detach().clone()
    return copy.requires_grad_(wants_gradient and tensor.requires_grad)


def arguments_of(sample, wants_gradient=False):
    copy = partial(copied, wants_gradient=wants_gradient)
    return tree_map_only(torch.Tensor, copy, ((sample.input, *sample.args), sample.kwargs))


def differentiable(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor) and leaf.requires_grad]


def gradients(outputs, inputs, create_graph=False):
    outputs = differentiable(outputs)
    if not outputs:
        return []
    # Sums of ones are exact in any order, and would hide another formula.
    # The first draw is positive, but only a negative gradient tells a multiplied zero from a filled one.
    upstream = [-torch.randn(output.shape, dtype=output.dtype) for output in outputs]
    return torch.autograd.grad(outputs, inputs, upstream, allow_unused=True, create_graph=create_graph)


def forward(op, args, kwargs):
    return op(*args, **kwargs), args


def inference(op, args, kwargs):
    with torch.inference_mode():
        return op(*args, **kwargs)


def autocast(op, args, kwargs):
    with torch.autocast("cpu"):
        return op(*args, **kwargs)


def autocast_inference(op, args, kwargs):
    with torch.inference_mode():
        return autocast(op, args, kwargs)


def backward(op, args, kwargs):
    outputs = op(*args, **kwargs)
    return outputs, gradients(outputs, differentiable((args, kwargs)))


def second_order(op, args, kwargs):
    inputs = differentiable((args, kwargs))
    first = gradients(op(*args, **kwargs), inputs, create_graph=True)
    return first, gradients(first, inputs)


def in_place(op, args, kwargs):
    return op.inplace_variant(*args, **kwargs)


def vmap(op, args, kwargs):
    batch = torch.stack([args[0], args[0]])
    return torch.func.vmap(lambda first: op(first, *args[1:], **kwargs), randomness="same")(batch)


def jvp(op, args, kwargs):
    tangent = torch.randn(args[0].shape, dtype=args[0].dtype)
    return torch.func.jvp(lambda first: op(first, *args[1:], **kwargs), (args[0].contiguous(),), (tangent,))


def dual(op, args, kwargs):
    with forward_ad.dual_level():
        first = forward_ad.make_dual(args[0], -torch.randn(args[0].shape, dtype=args[0].dtype))
        return tree_map_only(
            torch.Tensor, lambda each: tuple(forward_ad.unpack_dual(each)), op(first, *args[1:], **kwargs)
        )


def vjp(op, args, kwargs):
    output, pull_back = torch.func.vjp(lambda first: tree_leaves(op(first, *args[1:], **kwargs))[0], args[0])
    return output, pull_back(-torch.randn(output.shape, dtype=output.dtype))


def ways_of(op, dtype):
    """The ways to call an op, each with whether its inputs need gradients."""
    ways = {forward: False, inference: False}
    if op.inplace_variant:
        ways[in_place] = False
    if op.supports_autograd and dtype in op.supported_backward_dtypes("cpu") and dtype is not torch.int64:
        ways[backward] = True
        if op.supports_gradgrad:
            ways[second_order] = True
    if dtype is torch.float32:
        ways |= {vmap: False, autocast: False, autocast_inference: False}
        if op.supports_forward_ad:
            ways |= {jvp: False, dual: False}
        if op.supports_autograd:
            ways[vjp] = False
    return ways


def cases_of(op, choose):
    """Each case has a name, a way to call the op, a sample, and whether that needs gradients."""
    for dtype in DTYPES:
        if not op.supports_dtype(dtype, "cpu"):
            continue
        ways = ways_of(op, dtype)
        for number, sample in choose(op.sample_inputs("cpu", dtype, requires_grad=backward in ways)):
            for way, wants_gradient in ways.items():
                yield f"{way.__name__} {dtype} #{number}", way, sample, wants_gradient
    for number, wrong in choose(op.error_inputs("cpu") if op.error_inputs_func else ()):
        yield f"error #{number}", forward, wrong.sample_input, False


def calls_of(op, cases):
    return [partial(way, op, *arguments_of(sample, wants_gradient)) for _, way, sample, wants_gradient in cases]


def check(op, choose, counts):
    """The cases of one op that the recorder changes, each with its depth."""
    cases = list(cases_of(op, choose))
    expected = plainly(calls_of(op, cases))
    changed = []
    for depth, plan in PLANS.items():
        try:
            found, named = recorded(calls_of(op, cases), plan)
        except OwnFailure as failure:
            changed.append(f"at {depth}, {failure}\n{failure.details}")
            continue
        for case, plain, seen in zip(cases, expected, found, strict=True):
            if plain == seen:
                continue
            if named:
                counts["changed, and named by the recorder"] += 1
            elif (op.name, case[0], depth) in KNOWN_CHANGES:
                counts["known changes"] += 1
            elif is_steady(op, case, plain):
                changed.append(f"{case[0]} at {depth}" + (f": {seen}" if isinstance(seen, Raised) else ""))
            else:
                counts["outcomes that vary between plain runs too"] += 1
    counts["ops"] += 1
    counts["calls"] += len(cases)
    counts["calls that raise"] += sum(isinstance(outcome, Raised) for outcome in expected)
    return changed


def is_steady(op, case, outcome):
    return all(again == outcome for again in plainly(calls_of(op, [case] * 20)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ops", type=int, help="take this many ops at random; the default is all")
    parser.add_argument("--samples", type=int, help="take this many samples of each op and dtype; the default is all")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", default=[], help="take these ops, beside those that --ops asks for")
    parser.add_argument("--part", type=int, nargs=2, default=(0, 1), help="take every Nth op, from the Kth on")
    options = parser.parse_args()
    chance = random.Random(options.seed)

    def choose(samples):
        numbered = list(enumerate(samples))
        return chance.sample(numbered, min(len(numbered), options.samples)) if options.samples else numbered

    ops = [op for op in op_db if op.name not in UNWRITTEN | UNSTEADY]
    if options.ops or options.only:
        ops = [op for op in ops if op.name in options.only] + chance.sample(ops, options.ops or 0)
    first, stride = options.part
    ops = ops[first::stride]
    torch.set_num_threads(1)
    # Each search for garbage would otherwise walk torch's whole table of ops.
    gc.freeze()
    gc.set_threshold(20_000)
    counts = Counter()
    for op in ops:
        changed = check(op, choose, counts)
        counts["changed"] += len(changed)
        if changed:
            print(f"{op.full_name}: {len(changed)} changed, such as {changed[:: len(changed) // 6 + 1]}", flush=True)
    print(", ".join(f"{count:,} {what}" for what, count in counts.items()))
    return bool(counts["changed"])


if __name__ == "__main__":
    sys.exit(main())
