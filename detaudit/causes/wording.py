"""Words the findings whose text depends on more than the op's name. The table of causes refers to these functions."""

from detaudit.causes.origin import Mismatch, Symptom
from detaudit.causes.pattern import Sighting, Words
from detaudit.ops.table import flag_depends_on_arguments, lookup
from detaudit.terms import Fix, Phase, Role
from detaudit.trace.sites import FORK, Kind, Seeded

SEED_CALLS = {"torch": "torch.manual_seed(0)", "numpy": "numpy.random.seed(0)", "random": "random.seed(0)"}
_OWNERS = {"torch": "torch's", "numpy": "NumPy's", "random": "Python's"}
_COMPILER_ADDS_ATOMICALLY = (
    "The compiler turns scatters, and the backward of lookups, into atomic adds, whose order is not fixed."
)
_BEFORE_COMPILING = "Call `torch.use_deterministic_algorithms(True)` before compiling."
_HOLDS_OLD_CONTENT = "It holds whatever was there before. To show that, each run filled it with another value."
_DROPOUT_NOTE = "if this dropout is meant to be off, note that `F.dropout` needs `training=self.training`"
_MOST_NAMES = 8


def kernel(sighting: Sighting) -> Words:
    """Word a finding for an op that gave different outputs for equal inputs."""
    site = sighting.origin.site
    device = sighting.device
    headline = f"`{sighting.op}` gave different outputs for identical inputs"
    is_generated_kernel = site.graph and site.names
    if is_generated_kernel:
        # What is known of torch's own kernel for the op does not apply to the compiler's.
        return Words(headline, _COMPILER_ADDS_ATOMICALLY, Fix(summary=_BEFORE_COMPILING))
    if known := sighting.known or lookup(site.op, device):
        if sighting.known is None and flag_depends_on_arguments(site.op, device):
            advice = f"The remedy depends on its arguments; see `detaudit explain {sighting.op}`."
            return Words(headline, known.why, Fix(summary=advice, device=device))
        return Words(headline, known.why, Fix(summary=known.advice, device=device), (known.flag_note,))
    why = "It is not among the ops known to vary on this device; most that do combine values in no fixed order."
    if sighting.origin.symptom is Symptom.OPAQUE:
        return Words(headline, why, Fix(summary="Look for a deterministic option of the library that provides the op."))
    advice = "Try `torch.use_deterministic_algorithms(True)`. `--repro DIR` writes a script for a bug report."
    return Words(headline, why, Fix(summary=advice, device=device))


def extension(sighting: Sighting) -> Words:
    """Word a finding for code that torch's dispatcher cannot see into."""
    site = sighting.origin.site
    if site.kind is Kind.COMPILED:
        unit = "kernel" if site.graph else "graph"
        return Words(
            f"a `torch.compile` {unit} gave different outputs for identical inputs",
            _COMPILER_ADDS_ATOMICALLY,
            Fix(summary=_BEFORE_COMPILING),
        )
    code = "code outside torch's dispatcher"
    if site.boundary:
        code += f" in `{site.boundary.name}`"
    return Words(
        f"{code} gave different values for identical inputs",
        "No torch op wrote these values, so an extension or NumPy did; usually its threads finish in no fixed order.",
        Fix(summary="Make that code combine its values in a fixed order, and break ties by index."),
    )


def generator(sighting: Sighting) -> Words:
    """Word a finding for a random draw, according to how its generator was seeded."""
    op = sighting.op
    seeding = sighting.origin.seeding
    # With no seeding, the generator was as the last draw left it. It differs, so that draw was another thread's.
    if seeding is None:
        return Words(
            f"`{op}` draws from a generator that several threads or tasks share",
            "Which task gets which numbers depends on timing, however the generator is seeded.",
            Fix(summary="Give each task a generator of its own, with its own seed."),
        )
    if seeding.call == FORK:
        return Words(
            f"`{op}` draws from Python's global generator in a forked process that has not seeded it",
            "After a fork, Python seeds `random` from the system's entropy, whatever seed the parent gave it.",
            Fix(summary="Call `random.seed` in the function that the process runs, with a seed for each process."),
        )
    if seeding.how is Seeded.NEVER:
        return _never_seeded(op, seeding.family)
    if seeding.argument:
        return Words(
            f"`{seeding.through}` makes a generator of its own, and was given no `{seeding.argument}=`",
            "That generator takes its seed from the system's entropy, whatever else has been seeded.",
            Fix(summary=f"Give `{seeding.through}` a fixed `{seeding.argument}=`."),
        )
    if seeding.call == "numpy.random.SeedSequence":
        # The recorder sees this seeding only as it takes entropy, so it had no seed.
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
    return _varying_seed(op, sighting.origin.site.phase)


def _never_seeded(op: str, family: str) -> Words:
    is_dropout = "dropout" in op or "bernoulli" in op
    notes = (_DROPOUT_NOTE,) if is_dropout else ()
    return Words(
        f"`{op}` draws from {_OWNERS[family]} global generator before anything has seeded it",
        "An unseeded generator starts from the system's entropy in each process.",
        Fix(summary=f"Call `{SEED_CALLS[family]}` at the start of the program, in every process."),
        notes,
    )


def _varying_seed(op: str, phase: Phase) -> Words:
    advice = "Derive the seed from fixed values."
    if phase is Phase.DATA:
        advice += " In a DataLoader's worker, use `torch.initial_seed() % 2**32`."
    return Words(
        f"`{op}` draws from a generator whose seed differs from run to run",
        "The seed comes from something that varies, such as the clock, a process id or entropy.",
        Fix(summary=advice),
    )


def unwritten(sighting: Sighting) -> Words:
    """Word a finding for uninitialised memory, naming the parameter or buffer that lies in it if there is one."""
    if not sighting.unwritten:
        return Words(
            f"memory allocated by `{sighting.op}` is read before it is written",
            _HOLDS_OLD_CONTENT,
            Fix(summary="Allocate with `torch.zeros`, or initialise every element before use."),
        )
    first, *others = sighting.unwritten
    notes = []
    if others:
        names = ", ".join(f"`{state.name}`" for state in others[:_MOST_NAMES])
        notes.append(f"nothing wrote these either: {names}")
    if not first.in_state_dict:
        notes.append(f"`{first.name}` is not persistent, so `load_state_dict` does not write it")
    return Words(
        f"the {first.role} `{first.name}` is allocated here, and is read before it is written",
        _HOLDS_OLD_CONTENT,
        Fix(summary=f"Give `{first.name}` its values after this line."),
        tuple(notes),
    )


def unwritten_array(sighting: Sighting) -> Words:
    """Word a finding for a NumPy array that is not written whole."""
    array = "an array"
    if sighting.source and sighting.source.name:
        array = f"the array `{sighting.source.name}`"
    return Words(
        f"{array} is allocated by `numpy.empty`, and is read before all of it is written",
        _HOLDS_OLD_CONTENT,
        Fix(summary="Allocate with `numpy.zeros`, or write every element before use."),
    )


def source(sighting: Sighting) -> Words:
    """Word a finding for a value from Python whose source line was found."""
    assert sighting.source is not None
    return Words(sighting.source.headline, sighting.source.why, sighting.source.advice.fix)


def control_flow(sighting: Sighting) -> Words:
    """Word a finding for runs that executed other ops, or gave an op other tensors."""
    why = "Python took another path or order here, for a reason that no tensor shows."
    fix = Fix(
        summary="Look at what decides the control flow before this line: the clock, a file, or an unordered collection."
    )
    if sighting.origin.symptom is Symptom.SWAP:
        return Words(f"`{sighting.op}` was given other tensors, or the same ones in another order", why, fix)
    only_in_first = sighting.origin.only_in_first
    if only_in_first is None:
        which_run = "with other arguments, one run"
    elif only_in_first:
        which_run = "only the first run"
    else:
        which_run = "only a later run"
    return Words(f"the runs part here: {which_run} executed `{sighting.op}`", why, fix)


def _written(mismatch: Mismatch) -> Words:
    """Word a finding for a difference that shows only in what is printed or written."""
    headlines = {
        Role.FILE: f"`{mismatch.name}` differs between runs",
        Role.STATUS: "the program's exit status differs between runs",
    }
    return Words(
        headlines.get(mismatch.role, "what is printed here differs between runs"),
        "It still does with the first run's clock. No op or generator accounts for it, and no one line of yours was "
        "shown to be where it begins.",
        Fix(summary="Follow the value back and fix or sort its source. If it only describes the run, allow it."),
    )


def outside(sighting: Sighting) -> Words:
    """Word a finding for a value from outside torch whose source line was not found."""
    if sighting.origin.mismatch:
        return _written(sighting.origin.mismatch)
    return Words(
        _outside_headline(sighting),
        "No op or generator accounts for it, and no one line of yours was shown to be where it begins.",
        Fix(summary="Follow the value back from this line, and fix or sort its source."),
    )


def _outside_headline(sighting: Sighting) -> str:
    op = sighting.op
    if sighting.origin.site.kind is Kind.RESULT:
        return f"a result ({op}) differs in a value that no torch op computed"
    headlines = {
        Symptom.ENTRY: "a tensor made from Python data differs between runs",
        Symptom.CONSTANT: f"`{op}` was given a number or size that differs between runs",
        Symptom.VIEW: f"`{op}` was given another part of the same tensor",
        Symptom.RECEIVED: f"`{op}` delivered different values, and what differed before it was not found",
    }
    from_elsewhere = f"`{op}` was given a tensor from another thread, process or file that differs between runs"
    return headlines.get(sighting.origin.symptom, from_elsewhere)
