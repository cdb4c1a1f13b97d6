"""What a finding says: what was seen, why that happens, and the best advice."""

from dataclasses import dataclass, replace

from detaudit.causes.origin import Origin, Symptom
from detaudit.diagnose.search import Suspect
from detaudit.ops.known import KnownOp
from detaudit.ops.table import is_ambiguous, lookup
from detaudit.terms import Cause, Fix
from detaudit.trace.events import FORK, Kind, Seeded
from detaudit.trace.plan import HoldKind

SEED_CALLS = {"torch": "torch.manual_seed(0)", "numpy": "numpy.random.seed(0)", "random": "random.seed(0)"}
_OWNERS = {"torch": "torch's", "numpy": "NumPy's", "random": "Python's"}


@dataclass(frozen=True)
class Words:
    headline: str
    why: str
    fix: Fix
    notes: tuple[str, ...] = ()


def short(op: str) -> str:
    return op.removeprefix("aten.")


def describe(origin: Origin, cause: Cause, suspect: Suspect, device: str, row: KnownOp | None) -> Words:
    """`row` is the one that the op's arguments were seen to meet."""
    words = _kernel(origin, device, row) if cause is Cause.KERNEL else _by_cause(origin, cause, suspect)
    shapes = [f"the shapes part here: {' in one run, '.join(origin.shapes)} in another"] if origin.shapes else []
    lines = {draw.site.frame for draw in suspect.covered if draw.site.frame} - {origin.site.frame}
    if cause is Cause.RANDOM_STATE and lines:
        shapes.append(f"{len(lines)} more line{'s draw' if len(lines) > 1 else ' draws'} from the same generator")
    return replace(words, notes=(*words.notes, *shapes))


def _by_cause(origin: Origin, cause: Cause, suspect: Suspect) -> Words:
    op = short(origin.site.op)
    if origin.symptom is not Symptom.FILE and any(hold.kind is HoldKind.FILES for hold in suspect.holds):
        return Words(
            "a run that finds the files of an earlier one starts to differ here",
            "Runs that start from the same files agree.",
            Fix(summary="Make the result the same with and without those files, or audit with `--restore-files`."),
        )
    match cause:
        case Cause.AUTOTUNING:
            return Words(
                f"`{op}` repeats within a process, but differs from one process to the next",
                "A choice is made once in each process, usually by timing several kernels, and the winner varies.",
                Fix(
                    summary="Fix the choice: `torch.backends.cudnn.benchmark = False`, or one config for an autotuner."
                ),
            )
        case Cause.EXTENSION:
            return _extension(origin)
        case Cause.RANDOM_STATE:
            return _random(origin)
        case Cause.HASH_ORDER:
            return Words(
                "the result depends on Python's hash seed",
                "Strings hash differently in each process, so a set of them has another order each time.",
                Fix(summary="Sort the set, or start Python with `PYTHONHASHSEED=0`."),
                (
                    "confirmed both ways: one hash seed repeats, and another changes the result",
                    "setting `PYTHONHASHSEED` inside the script does nothing; Python reads it only at start-up",
                ),
            )
        case Cause.UNINITIALIZED_MEMORY:
            return Words(
                f"memory allocated by `{op}` is read before it is written",
                "It holds whatever was there before. To show that, each run filled it with another value.",
                Fix(summary="Allocate with `torch.zeros`, or initialise every element before use."),
            )
        case Cause.OP_ORDER:
            return _order(origin, suspect)
    return _outside(origin)


def _kernel(origin: Origin, device: str, row: KnownOp | None) -> Words:
    headline = f"`{short(origin.site.op)}` gave different outputs for identical inputs"
    if known := row or lookup(origin.site.op, device):
        if row is None and is_ambiguous(origin.site.op, device):
            advice = f"The remedy depends on its arguments; see `detaudit explain {short(origin.site.op)}`."
            return Words(headline, known.why, Fix(summary=advice, device=device))
        return Words(headline, known.why, Fix(summary=known.advice, device=device), (known.flag_note,))
    why = "It is not among the ops known to vary on this device; most that do combine values in no fixed order."
    if origin.symptom is Symptom.OPAQUE:
        return Words(headline, why, Fix(summary="Look for a deterministic option of the library that provides the op."))
    advice = "Try `torch.use_deterministic_algorithms(True)`. `--repro DIR` writes a script for a bug report."
    return Words(headline, why, Fix(summary=advice, device=device))


def _extension(origin: Origin) -> Words:
    site = origin.site
    if site.kind is Kind.COMPILED:
        return Words(
            "a `torch.compile` graph gave different outputs for identical inputs",
            "The compiler turns scatters, and the backward of lookups, into atomic adds, whose order is not fixed.",
            Fix(summary="Call `torch.use_deterministic_algorithms(True)` before compiling."),
        )
    where = f" in `{site.boundary.name}`" if site.boundary else ""
    return Words(
        f"code outside torch's dispatcher{where} gave different values for identical inputs",
        "No torch op wrote these values, so an extension or NumPy did; usually its threads finish in no fixed order.",
        Fix(summary="Make that code combine its values in a fixed order, and break ties by index."),
    )


def _random(origin: Origin) -> Words:
    op = short(origin.site.op)
    seeding = origin.first_draw.seeding if origin.first_draw else None
    if seeding is None:
        return Words(
            f"`{op}` draws from a generator that several threads or tasks share",
            "Which task gets which numbers depends on timing, however the generator is seeded.",
            Fix(summary="Give each task a generator of its own, with its own seed."),
        )
    owner = _OWNERS[seeding.family]
    if seeding.call == FORK:
        return Words(
            f"`{op}` draws from Python's global generator in a forked process that has not seeded it",
            "After a fork, Python seeds `random` from the system's entropy, whatever seed the parent gave it.",
            Fix(summary="Call `random.seed` in the function that the process runs, with a seed for each process."),
        )
    if seeding.how is Seeded.NEVER:
        dropout = "dropout" in op or "bernoulli" in op
        return Words(
            f"`{op}` draws from {owner} global generator before anything has seeded it",
            "An unseeded generator starts from the system's entropy in each process.",
            Fix(summary=f"Call `{SEED_CALLS[seeding.family]}` at the start of the program, in every process."),
            ("if this dropout is meant to be off, note that `F.dropout` needs `training=self.training`",) * dropout,
        )
    if seeding.call == "numpy.random.SeedSequence":  # seen only as it takes its entropy
        return Words(
            "a NumPy bit generator or seed sequence was given no seed",
            "With no seed, it takes one from the system's entropy, whatever else has been seeded.",
            Fix(summary="Give it a fixed seed, as in `PCG64(0)`."),
        )
    if seeding.how is Seeded.ENTROPY:
        return Words(
            f"`{op}` draws from a generator that was given no seed",
            f"With no seed, `{seeding.call}` takes one from the system's entropy, whatever else has been seeded.",
            Fix(summary=f"Give `{seeding.call}` a fixed seed."),
        )
    return Words(
        f"`{op}` draws from a generator whose seed differs from run to run",
        "The seed comes from something that varies, such as the clock, a process id or entropy.",
        Fix(summary="Derive the seed from fixed values. In a DataLoader's worker, use `torch.initial_seed() % 2**32`."),
    )


def _order(origin: Origin, suspect: Suspect) -> Words:
    op = short(origin.site.op)
    if any(hold.kind is HoldKind.TENSOR_HASH for hold in suspect.holds):
        return Words(
            "the order of a set of tensors or modules changes the result",
            "They hash by their address, which differs in each run whatever `PYTHONHASHSEED` is.",
            Fix(summary="Keep them in a list or a dict, and use the set only to test membership."),
        )
    if origin.symptom is Symptom.ARRIVAL:
        return Words(
            "this DataLoader hands out batches in the order in which they arrive",
            "With `in_order=False`, timing decides which batch comes next, and which worker makes it.",
            Fix(summary="Remove `in_order=False`."),
        )
    if origin.symptom is Symptom.FILE:
        return Words(
            "a file exists in one run and not in another, and the runs part ways after this test",
            "An earlier run has most likely left it, and the two branches leave different state behind.",
            Fix(summary="Seed again after the branch, so that both ways lead to the same state; or remove the file."),
        )
    why = "Python took another path or order here, for a reason that no tensor shows."
    fix = Fix(
        summary="Look at what decides the control flow before this line: the clock, a file, or an unordered collection."
    )
    if origin.symptom is Symptom.SWAP:
        return Words(f"`{op}` was given other tensors, or the same ones in another order", why, fix)
    which = {True: "only the first run", False: "only a later run", None: "with other arguments, one run"}
    return Words(f"the runs part here: {which[origin.only_in_first]} executed `{op}`", why, fix)


def _outside(origin: Origin) -> Words:
    op = short(origin.site.op)
    headlines = {
        Symptom.ENTRY: "a tensor made from Python data differs between runs",
        Symptom.CONSTANT: f"`{op}` was given a number or size that differs between runs",
        Symptom.VIEW: f"`{op}` was given another part of the same tensor",
        Symptom.COLLECTIVE: f"`{op}` delivered different values, though no rank was seen to send any",
    }
    if origin.site.kind is Kind.RESULT:
        headlines = {origin.symptom: f"a result ({op}) differs in a value that no torch op computed"}
    return Words(
        headlines.get(
            origin.symptom, f"`{op}` was given a tensor from another thread, process or file that differs between runs"
        ),
        "No op or generator accounts for it; usual sources are the clock, entropy, and the order of files or tasks.",
        Fix(summary="Follow the value back from this line, and fix or sort its source."),
    )
