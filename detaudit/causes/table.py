"""The table of causes: how each shows, and how it is held, confirmed, worded and mended.

A new cause is a name in `Cause` and a row in `CAUSES`. causes/pattern.py says what each field means.
"""

from dataclasses import replace
from typing import NamedTuple

from detaudit.causes import edits, holds, shared, streams, wording
from detaudit.causes.origin import Origin, Symptom
from detaudit.causes.pattern import CauseRow, Confirm, Pattern, say
from detaudit.causes.source import Source
from detaudit.terms import StrEnum
from detaudit.trace.plan import Hold, HoldKind
from detaudit.trace.sites import Kind


class Cause(StrEnum):
    KERNEL = "kernel"
    EXTENSION = "extension"
    AUTOTUNING = "autotuning"
    STREAM_RACE = "stream-race"
    RANDOM_STATE = "random-state"
    HASH_ORDER = "hash-order"
    UNINITIALIZED_MEMORY = "uninitialized-memory"
    OP_ORDER = "op-order"
    OUTSIDE_INPUT = "outside-input"
    COLLECTIVE = "collective"
    ROUNDING = "rounding"
    COMPUTATION = "computation"
    LOST_STATE = "lost-state"
    UNKNOWN = "unknown"


# This pattern is for an origin whose value was followed back to the line where it begins. Several causes build on it.
_AT_SOURCE = Pattern(
    symptoms=tuple(Symptom),
    confirm=Confirm.SOURCE,
    words=wording.source,
    advice=edits.at_source,
)
CAUSES = {
    Cause.KERNEL: CauseRow(
        patterns=(Pattern(symptoms=(Symptom.KERNEL, Symptom.OPAQUE), hold=holds.outputs, words=wording.kernel),),
        races=True,
        title="A PyTorch op can give different results for identical inputs",
        meaning="a PyTorch op gave different results for identical inputs",
        mechanism="Floating-point addition is not associative. When threads add into one element in the order in "
        "which they arrive, the last bits change from run to run. When they write to one element, the last writer "
        "wins, and whole values change. Which ops do this depends on the device.",
        evidence="the op's tensors, other arguments and generator state matched bit for bit, and its outputs did not.",
        advice="`detaudit explain OP` has the advice for one op, and `--fix` tries the remedies. `--repro DIR` writes "
        "a script for a bug report.",
    ),
    Cause.EXTENSION: CauseRow(
        patterns=(
            Pattern(symptoms=(Symptom.UNSEEN_WRITE,), hold=holds.inputs, words=wording.extension),
            Pattern(
                symptoms=(Symptom.OPAQUE,),
                when=lambda origin: origin.site.kind is Kind.COMPILED,
                hold=holds.outputs,
                words=wording.extension,
            ),
            Pattern(
                symptoms=(Symptom.ENTRY,),
                # Tensors were handed to outside code, and a differing result came back.
                when=lambda origin: origin.handover is not None,
                hold=holds.entry,
                words=wording.extension,
            ),
        ),
        races=True,
        title="Code outside PyTorch's dispatcher can give different results for identical inputs",
        meaning="code that torch's dispatcher cannot see gave different results for identical inputs",
        mechanism="C++, CUDA, Triton and NumPy code writes through raw pointers, and a `torch.compile` graph runs "
        "generated kernels. They race as torch's own kernels do, and most ignore "
        "`torch.use_deterministic_algorithms`.",
        evidence="a tensor differed although no op had written anything different into it, and every earlier "
        "difference was held fixed. The nearest enclosing module or `autograd.Function` is named, or a compiled graph "
        "in which no one op was found.",
        advice="sum in a fixed order, and break ties by index; `detaudit.fixes.resolve_ties` does so for a "
        "rasterizer. Compiled graphs do obey `torch.use_deterministic_algorithms(True)`.",
    ),
    Cause.AUTOTUNING: CauseRow(
        patterns=(
            Pattern(
                symptoms=(Symptom.KERNEL, Symptom.OPAQUE, Symptom.UNSEEN_WRITE),
                confirm=Confirm.ONE_PROCESS,
                words=say(
                    "`{op}` repeats within a process, but differs from one process to the next",
                    "A choice is made once in each process, usually by timing several kernels, and the winner varies.",
                    "Fix the choice: `torch.backends.cudnn.benchmark = False`, one config for an autotuner, or "
                    "`TORCHINDUCTOR_DETERMINISTIC=1` for `torch.compile`.",
                ),
            ),
        ),
        title="A kernel is chosen anew in each process",
        meaning="a kernel repeats within a process, but is chosen anew in each",
        mechanism="cuDNN's benchmark mode and the autotuners of Triton and Inductor time several kernels and keep the "
        "fastest. The kernels round differently, and the winner depends on timing.",
        evidence="an autotuner was seen to choose otherwise in another run, and the op repeated once it chose alike; "
        "or the op differed between fresh processes and repeated within one.",
        advice="set `torch.backends.cudnn.benchmark = False`. Give an autotuner one configuration. "
        "For `torch.compile`, export `TORCHINDUCTOR_DETERMINISTIC=1`.",
    ),
    Cause.STREAM_RACE: CauseRow(
        patterns=(
            Pattern(
                symptoms=(Symptom.RACE,),
                hold=holds.wait,
                confirm=Confirm.RELEASING,
                words=streams.words,
                remedy=streams.add_wait,
            ),
        ),
        title="Memory is used without waiting for work that is queued on a stream",
        meaning="a wait is missing between two uses of the same memory",
        mechanism="Work on a stream runs some time after it is queued. Another stream, or the host after a "
        "`non_blocking` copy, may get to the same memory first. Plain runs often agree, until the timing changes.",
        evidence="no wait of the program's ordered the two uses. With the earlier one delayed the results changed, and "
        "with the wait added they did not.",
        advice="add the wait: `wait_stream` or `wait_event` for a stream, and `synchronize` for the host.",
    ),
    Cause.RANDOM_STATE: CauseRow(
        patterns=(
            Pattern(
                symptoms=(Symptom.UNSEEDED, Symptom.RESEEDED),
                hold=holds.seed,
                confirm=Confirm.RELEASING,  # A draw may be followed into memory that has been partly overwritten.
                words=wording.generator,
                remedy=edits.seed,
                advice=edits.seed_argument,
            ),
            Pattern(
                symptoms=(Symptom.SHARED,),
                when=shared.draws_at_own_line,
                hold=shared.hold,
                words=shared.words,
                remedy=shared.private_generator,
            ),
            Pattern(
                symptoms=(Symptom.SHARED,),
                hold=holds.everywhere(HoldKind.SERIAL),
                words=wording.generator,
                remedy=lambda origin: edits.ONE_TASK,
            ),
        ),
        title="A random generator is not in the same state in each run",
        meaning="a generator is unseeded, seeded late, seeded from something that varies, or shared between threads",
        mechanism="torch, NumPy and `random` each have a global generator, and `numpy.random.default_rng()` makes a "
        "private one that no global seed reaches. Each process and each rank needs its own seeding. Threads that "
        "share a generator take its numbers in the order in which they arrive.",
        evidence="the generator's state differed at a draw, the runs repeated once it was seeded (or its threads took "
        "turns), and they differed without that.",
        advice="seed it before its first draw, from fixed values. Give each thread a generator of its own.",
    ),
    Cause.HASH_ORDER: CauseRow(
        patterns=(
            Pattern(
                symptoms=tuple(Symptom),
                hold=holds.everywhere(HoldKind.HASH_SEED),
                confirm=Confirm.OTHER_SEED,
                words=say(
                    "the result depends on Python's hash seed",
                    "Strings hash differently in each process, so a set of them has another order each time.",
                    "Sort the set, or start Python with `PYTHONHASHSEED=0`.",
                    "confirmed both ways: one hash seed repeats, and another changes the result",
                    "setting `PYTHONHASHSEED` inside the script does nothing; Python reads it only at start-up",
                ),
                remedy=lambda origin: edits.HASH_SEED,
                advice=edits.sort,
            ),
            replace(_AT_SOURCE, when_source=lambda source: source.is_set),
        ),
        title="A result depends on the order of a set, or on a hash",
        meaning="the result depends on PYTHONHASHSEED, or on the addresses of objects in a set",
        mechanism="Python salts the hashes of strings anew in each process, so a set of strings has another order "
        "each time. Assigning to `os.environ` in the script comes too late to change that. Objects of your own hash "
        "by their address, which differs whatever the seed.",
        evidence="runs with one hash seed repeated, and runs with another repeated too, with another result; or the "
        "runs repeated once one set was walked in the first run's order. Following the value back gives the line.",
        advice="sort the set, or export `PYTHONHASHSEED=0` before Python starts. Keep objects in a list or a dict.",
    ),
    Cause.UNINITIALIZED_MEMORY: CauseRow(
        patterns=(
            Pattern(
                symptoms=(Symptom.UNINITIALIZED,),
                hold=holds.here(HoldKind.FILL),
                confirm=Confirm.RELEASING,  # The part that is read may have been written after all.
                words=wording.unwritten,
                remedy=edits.zero,
            ),
            Pattern(
                symptoms=(Symptom.ENTRY, Symptom.CONSTANT, Symptom.VIEW, Symptom.UNTRACED, Symptom.UNSEEN_WRITE),
                hold=holds.everywhere(HoldKind.ARRAYS),
                confirm=Confirm.ALLOCATING,
                words=wording.unwritten_array,
                advice=edits.zero_array,
            ),
        ),
        title="Memory is read before it is written",
        meaning="memory was read before it was written",
        mechanism="`torch.empty`, `torch.Tensor(n)`, `to_empty` and `numpy.empty` return whatever the memory held. "
        "That often repeats by luck, and then changes with an unrelated edit.",
        evidence="each run filled the allocation with another value and the results followed; with one value they "
        "repeated.",
        advice="allocate with `torch.zeros`, or initialise every element. For a parameter, call an initialiser.",
    ),
    Cause.OP_ORDER: CauseRow(
        patterns=(
            Pattern(symptoms=(Symptom.SWAP, Symptom.PARTING), words=wording.control_flow, from_python=True),
            Pattern(
                symptoms=(Symptom.FILE,),
                words=say(
                    "a file exists in one run and not in another, and the runs part ways after this test",
                    "An earlier run has most likely left it, and the two branches leave different state behind.",
                    "Seed again after the branch, so that both ways lead to the same state; or remove the file.",
                ),
            ),
            Pattern(
                symptoms=(Symptom.ARRIVAL,),
                hold=holds.here(HoldKind.IN_ORDER),
                words=say(
                    "this DataLoader hands out batches in the order in which they arrive",
                    "With `in_order=False`, timing decides which batch comes next, and which worker makes it.",
                    "Remove `in_order=False`.",
                ),
                remedy=edits.keep_order,
            ),
            Pattern(
                symptoms=(Symptom.OVERTAKEN,),
                hold=holds.here(HoldKind.IN_ORDER),
                words=say(
                    "a thread saves tensors that the program goes on changing",
                    "A `state_dict` holds the live tensors, so timing decides which step's values are written.",
                    "Hand the thread a copy, as in `copy.deepcopy(model.state_dict())`, or wait for the save.",
                ),
            ),
            Pattern(
                symptoms=(Symptom.SWAP, Symptom.PARTING, Symptom.ENTRY, Symptom.CONSTANT, Symptom.VIEW),
                hold=holds.everywhere(HoldKind.TENSOR_HASH),
                confirm=Confirm.HASHING,
                likeliest_for=(Symptom.SWAP,),
                words=say(
                    "the order of a set of tensors or modules changes the result",
                    "They hash by their address, which differs in each run whatever `PYTHONHASHSEED` is.",
                    "Keep them in a list or a dict, and use the set only to test membership.",
                ),
            ),
            replace(_AT_SOURCE, when=lambda origin: origin.symptom is Symptom.PARTING),
        ),
        may_be_leftover_state=True,
        title="The runs execute different ops, or the same ops in another order",
        meaning="the runs executed different ops, or the same ops in another order",
        mechanism="Python took another path. Usual reasons are a set of tensors, which is ordered by address; a test "
        "for a file that an earlier run left; a condition on the clock; and a thread that saves live tensors.",
        evidence="one run had ops that the other lacked, or gave an op other tensors. There is a proof only if the "
        "value that decides this could be followed back and held.",
        advice="keep tensors in lists. After a branch that draws random numbers on one side only, seed again.",
    ),
    Cause.OUTSIDE_INPUT: CauseRow(
        patterns=(
            Pattern(
                symptoms=(Symptom.ENTRY, Symptom.CONSTANT), hold=holds.entry, words=wording.outside, from_python=True
            ),
            Pattern(symptoms=(Symptom.UNTRACED,), hold=holds.inputs, words=wording.outside, from_python=True),
            Pattern(symptoms=(Symptom.VIEW,), words=wording.outside, from_python=True),
            _AT_SOURCE,
        ),
        may_be_leftover_state=True,
        spans_passes=True,
        title="A value from outside torch differs between runs",
        meaning="a value that entered from outside torch differed, for none of the other reasons",
        mechanism="A tensor or number came from the clock, entropy, a file, a directory listing, or a library with a "
        "generator of its own.",
        evidence="it differed where it entered, with every earlier difference and the hash seed held fixed. It was "
        "followed back to a line of yours that had equal inputs, and is confirmed if holding it there was enough.",
        advice="pass the call a seed, sort what comes in no fixed order, and keep the clock and ids out of results.",
    ),
    Cause.COLLECTIVE: CauseRow(
        patterns=(
            Pattern(
                symptoms=(Symptom.COLLECTIVE,),
                hold=holds.outputs,
                words=say(
                    "`{op}` gave different outputs for identical inputs on every rank",
                    "The backend most likely combines the ranks' values in another order in each run.",
                    "Fix the backend's algorithm (for NCCL, `NCCL_ALGO` and `NCCL_PROTO`), or gather the values and "
                    "add them in the order of the ranks.",
                ),
            ),
        ),
        races=True,
        title="A collective can give different results for identical inputs on every rank",
        meaning="a collective gave different results for identical inputs on every rank",
        mechanism="Floating-point addition is not associative, and a backend is free to choose the order in which it "
        "adds the ranks' values. That order can follow from the algorithm, the topology or the network's switches.",
        evidence="the tensors and other arguments of every rank that sends matched bit for bit, and the outputs did "
        "not, once the work was done.",
        advice="fix the backend's algorithm; for NCCL, set `NCCL_ALGO` and `NCCL_PROTO` before the group is made. Or "
        "gather the values and add them in the order of the ranks.",
    ),
    # The next three causes are for `--vary`, which compares values and not traces, so they have no patterns.
    Cause.ROUNDING: CauseRow(
        patterns=(),
        title="Two sides do the same mathematics in another order or precision",
        meaning="with `--vary`: the sides do the same mathematics in another order or precision",
        mechanism="Another batch size, device, thread count or compiler picks other kernels, which add in another "
        "order, and a narrower dtype keeps fewer bits. Neither side is wrong.",
        evidence="given equal inputs the layer's outputs differed, and the difference went away in float64. Where "
        "float64 could not run, it was no larger than the dtype's precision allows.",
        advice="accept it with `--allow rounding`. If it is too large, keep the layers at the top of the table in a "
        "wider dtype.",
    ),
    Cause.COMPUTATION: CauseRow(
        patterns=(),
        title="Two sides compute different things",
        meaning="with `--vary`: the sides compute different things",
        mechanism="A layer mixes the samples of a batch or counts their padding, a port or a compiled form has another "
        "formula, or a loss is weighted differently. No precision would make the sides agree.",
        evidence="given equal inputs the layer's outputs differed, the difference stayed in float64, and it reached a "
        "result with every other origin held fixed.",
        advice="mend the line that is named. If the difference is meant, add an `allow` entry for its module.",
    ),
    Cause.LOST_STATE: CauseRow(
        patterns=(),
        title="A resumed run or a recomputation lacks some state",
        meaning="with `--vary`: a resumed run or a recomputation lacks some state",
        mechanism="A run is more than its weights: the optimizer's moments, the schedule, each generator and the place "
        "in the data all shape the next step. A recomputation gets back torch's global generators, and no others.",
        evidence="the sides started a step from the same parameters, this state differed, and the results differed "
        "with all other state made equal.",
        advice="save that state in the checkpoint, and load it after everything else that changes it.",
    ),
    Cause.UNKNOWN: CauseRow(
        patterns=(Pattern(symptoms=(Symptom.RECEIVED, Symptom.UNLOCATED), words=wording.outside),),
        races=True,
        title="The runs differ for a reason that was not classified",
        meaning="the origin was located, but not classified",
        mechanism="Either only layers were recorded, or the difference did not come back while ops were; recording "
        "shifts timing, and a race may be rare. A collective that delivers different values is also reported here if "
        "what some rank sent is not known.",
        evidence="the layer's inputs matched and its outputs did not.",
        advice="audit again with more `--runs`, or with `--depth ops`.",
    ),
}
_SEEN_IN_TRACES = (Confirm.HOLDING, Confirm.RELEASING)
_TRIED = (Confirm.OTHER_SEED, Confirm.HASHING, Confirm.ALLOCATING)
_FOUND_FILES = say(
    "a run that finds the files of an earlier one starts to differ here",
    "Runs that start from the same files agree.",
    "Make the result the same with and without those files, or remove them before each run.",
)


class Hypothesis(NamedTuple):
    """A cause that an origin may have, and the pattern that says how to go on."""

    cause: Cause
    pattern: Pattern


def hypotheses(origin: Origin, *confirms: Confirm, source: Source | None = None) -> list[Hypothesis]:
    """Return the hypotheses that fit the origin and are confirmed in one of these ways, the likeliest first."""
    fitting = []
    for cause, row in CAUSES.items():
        for pattern in row.patterns:
            if pattern.confirm in confirms and pattern.fits(origin, source):
                fitting.append(Hypothesis(cause, pattern))

    def likelihood(hypothesis: Hypothesis) -> tuple[bool, bool, bool]:
        pattern = hypothesis.pattern
        tests_source = pattern.when_source is not None
        tests_origin = pattern.when is not None
        return tests_source, tests_origin, origin.symptom in pattern.likeliest_for

    # The sort is stable, so the table's order decides between equally likely hypotheses.
    return sorted(fitting, key=likelihood, reverse=True)


def from_traces(origin: Origin) -> Hypothesis:
    """Return the hypothesis that the traces alone point to. Every symptom has one."""
    return hypotheses(origin, *_SEEN_IN_TRACES)[0]


def to_try(origin: Origin) -> list[Hypothesis]:
    """Return the hypotheses whose causes leave no event, so that only an experiment can show them."""
    return hypotheses(origin, *_TRIED)


def from_source(origin: Origin, source: Source) -> Hypothesis:
    """Return the hypothesis for an origin whose value was followed back to `source`."""
    return hypotheses(origin, Confirm.SOURCE, source=source)[0]


def from_found_files(origin: Origin) -> Hypothesis:
    """Return the hypothesis for an origin seen only in runs that find an earlier run's files. It keeps its cause."""
    cause, pattern = from_traces(origin)
    if origin.symptom is not Symptom.FILE:
        pattern = replace(pattern, words=_FOUND_FILES)
    hold = holds.everywhere(HoldKind.FILES)
    pattern = replace(pattern, hold=hold, remedy=lambda origin: edits.ORIGINAL_FILES, advice=None)
    return Hypothesis(cause, pattern)


def holds_of(origin: Origin) -> frozenset[Hold]:
    """Return the holds that would keep the origin fixed, going by the traces. There may be none."""
    return from_traces(origin).pattern.holds(origin)
