"""What each cause means, for `detaudit explain` and docs/causes.md."""

from typing import NamedTuple

from detaudit.terms import Cause


class Explanation(NamedTuple):
    meaning: str
    mechanism: str
    evidence: str
    remedy: str


CAUSES = {
    Cause.KERNEL: Explanation(
        "a PyTorch op gave different results for identical inputs",
        "Floating-point addition is not associative. When threads add into one element in the order in which they "
        "arrive, the last bits change from run to run. When they write to one element, the last writer wins, and "
        "whole values change. Which ops do this depends on the device.",
        "the op's tensors, other arguments and generator state matched bit for bit, and its outputs did not.",
        "`detaudit explain OP` has the advice for one op, and `--fix` tries the remedies. `--repro DIR` writes a "
        "script for a bug report.",
    ),
    Cause.EXTENSION: Explanation(
        "code that torch's dispatcher cannot see gave different results for identical inputs",
        "C++, CUDA, Triton and NumPy code writes through raw pointers, and a `torch.compile` graph runs generated "
        "kernels. They race as torch's own kernels do, and most ignore `torch.use_deterministic_algorithms`.",
        "a tensor differed although no op had written anything different into it, and every earlier difference was "
        "held fixed. The nearest enclosing module, `autograd.Function` or compiled graph is named.",
        "sum in a fixed order, and break ties by index; `detaudit.fixes.resolve_ties` does so for a rasterizer. "
        "Compiled graphs do obey `torch.use_deterministic_algorithms(True)`.",
    ),
    Cause.AUTOTUNING: Explanation(
        "a kernel repeats within a process, but is chosen anew in each",
        "cuDNN's benchmark mode and Triton's autotuner time several kernels and keep the fastest. The kernels round "
        "differently, and the winner depends on timing.",
        "the op differed between fresh processes for identical inputs, and repeated within one. A model needs "
        "`--fresh` for this to show.",
        "set `torch.backends.cudnn.benchmark = False`. Give an autotuner one configuration, or cache its choice.",
    ),
    Cause.RANDOM_STATE: Explanation(
        "a generator is unseeded, seeded late, seeded from something that varies, or shared between threads",
        "torch, NumPy and `random` each have a global generator, and `numpy.random.default_rng()` makes a private "
        "one that no global seed reaches. Each process and each rank needs its own seeding. Threads that share a "
        "generator take its numbers in the order in which they arrive.",
        "the generator's state differed at a draw, the runs repeated once it was seeded (or its threads took "
        "turns), and they differed without that.",
        "seed it before its first draw, from fixed values. Give each thread a generator of its own.",
    ),
    Cause.HASH_ORDER: Explanation(
        "the result depends on PYTHONHASHSEED",
        "Python salts the hashes of strings anew in each process, so a set of strings has another order each time. "
        "Assigning to `os.environ` in the script comes too late to change that.",
        "runs with one hash seed repeated, and runs with another repeated too, with another result. The line is "
        "found by reading the source back from the first tensor that differs.",
        "sort the set, or export `PYTHONHASHSEED=0` before Python starts.",
    ),
    Cause.UNINITIALIZED_MEMORY: Explanation(
        "memory was read before it was written",
        "`torch.empty` and `torch.Tensor(n)` return whatever the memory held. That often repeats by luck, and then "
        "changes with an unrelated edit.",
        "each run filled the allocation with another value and the results followed; with one value they repeated.",
        "allocate with `torch.zeros`, or initialise every element. For a parameter, call an initialiser.",
    ),
    Cause.OP_ORDER: Explanation(
        "the runs executed different ops, or the same ops in another order",
        "Python took another path. Usual reasons are a set of tensors, which is ordered by address; a test for a "
        "file that an earlier run left; and a condition on the clock.",
        "one run had ops that the other lacked, or gave an op other tensors. Control flow cannot be held fixed, "
        "so there is no proof, except for sets of tensors and modules.",
        "keep tensors in lists. After a branch that draws random numbers on one side only, seed again.",
    ),
    Cause.OUTSIDE_INPUT: Explanation(
        "a value that entered from outside torch differed, for none of the other reasons",
        "A tensor or number came from the clock, entropy, a file, a directory listing, or a library with a "
        "generator of its own.",
        "it differed where it entered, with every earlier difference and the hash seed held fixed.",
        "follow the value back from the line given, and fix or sort its source.",
    ),
    Cause.UNKNOWN: Explanation(
        "the origin was located, but not classified",
        "Either only layers were recorded, or the difference did not come back while ops were; recording shifts "
        "timing, and a race may be rare. A collective that delivers different values for equal inputs is also "
        "reported here.",
        "the layer's inputs matched and its outputs did not.",
        "audit again with more `--runs`, or with `--depth ops`.",
    ),
}
