"""The kinds of fault that can be planted, each with a twin that looks like it and repeats.

A kind adds noise of width 8 to the variable `{v}`, so no fault can erase another. `#@here` marks the lines on which
a finding is right.
"""

from dataclasses import dataclass
from typing import Any

RANDOM = ("random-state",)
OUTSIDE = ("outside-input",)
HASH = ("hash-order",)

# What several lines of a program can share. Two faults in one of these are one finding, so they are never paired.
TORCH, NUMPY, PYTHON, HASH_SEED = "torch's generator", "NumPy's generator", "random's generator", "the hash seed"


@dataclass(frozen=True)
class Kind:
    name: str
    causes: tuple[str, ...]
    faulty: str
    twin: str = ""
    shares: str | None = None
    form: str = "tensor"  # what `{v}` holds: a tensor, an array or words; "seed" and "layers" have one site each
    weight: int = 1  # how often it is chosen, beside the other kinds that fit
    draws: str = "draw"  # the tag of the lines that draw from the generator of torch's that it shares


def seeded_twin(name: str, text: str, form: str = "tensor") -> Kind:
    """A private generator whose twin differs only in having a seed."""
    return Kind(name, RANDOM, text.replace("SEED", ""), text.replace("SEED", "7"), form=form)


def global_draw(name: str, shares: str, text: str, form: str = "tensor") -> Kind:
    """A draw that is a fault only because the program leaves out the line that seeds its generator."""
    return Kind(name, RANDOM, text, text, shares, form)


def set_order(name: str, text: str, form: str = "tensor", weight: int = 1) -> Kind:
    return Kind(name, HASH, text, text.replace("set(", "sorted("), HASH_SEED, form, weight)


TORCH_DRAW = "{v} = {v} + 0.1 * torch.randn(8)  #@here"
PRIVATE_DRAW = "{v} = {v} + 0.1 * torch.randn(8, generator=generator)  #@here"
NUMPY_WRITE = """
    shift = torch.zeros(8)
    shift.numpy()[:] = np.random.default_rng(SEED).normal(0, 0.1, 8)  #@here
    {v} = {v} + shift  #@here
"""

# In these the value enters torch on a later line, which is innocent.
NAMES = """
    names = {{NAME: index for index in range(8)}}  #@here
    ranking = [names[name] for name in sorted(names)]
    {v} = {v} + 0.05 * torch.tensor(ranking)
"""
TASKS = """
    started = time.perf_counter()
    with futures.ThreadPoolExecutor(8) as waiters:
        naps = [waiters.submit(lambda n: time.sleep(os.urandom(1)[0] / 2e4) or n, n) for n in range(8)]
        arrivals = [nap.result() for nap in ORDER]  #@here
    summary = dict(arrivals=arrivals, took=time.perf_counter() - started)
    {v} = {v} + 0.05 * torch.tensor(summary["arrivals"])
"""
QUEUE = """
    box, taken = queue.Queue(), []
    for number in range(8):
        threading.Timer(os.urandom(1)[0] / 2e4, box.put, [number]).start()
    for number in range(8):
        taken.append(box.get())  #@here
    {v} = {v} + 0.05 * torch.tensor(TAKEN)
"""
OBJECTS = """
    class Probe:
        def __init__(self, depth):
            self.depth, self.spare = depth, [Probe.__new__(Probe) for _ in range(os.urandom(1)[0] % 16)]
    probes = [Probe(0.05 * number) for number in range(8)]
    for probe in probes:
        del probe.spare
    depths = [probe.depth for probe in GROUP(probes)]  #@here
    {v} = {v} + torch.tensor(depths)
"""
THREAD = """
    shared = random.Random(7)
    other = threading.Thread(target=lambda: [shared.random() for _ in range(COUNT)])  #@here
    other.start()
    other.join()
    drawn = 0.3 * shared.random()  #@here
    {v} = {v} + drawn
"""
PROCESS_ID = "salt = SALT  #@here\noffset = salt % 9973 / 4e4\n{v} = {v} + offset"
PRIVATE = "spread = [DICE.random() for _ in range(8)]  #@here\nspread = np.array(spread) / 9\n{v} = {v} + spread"
SIZE = "count = 1 + COUNT % 4000  #@here\nkept = torch.ones(4000)[:count]\n{v} = {v} + kept.sum() / 2e4"


def source(name: str, text: str, word: str, faulty: str, twin: str, **fields: Any) -> Kind:
    """A fault that begins in Python, where `word` stands."""
    return Kind(name, fields.pop("causes", OUTSIDE), text.replace(word, faulty), text.replace(word, twin), **fields)


KINDS = (
    source("uuid-order", NAMES, "NAME", "uuid.uuid4().hex", "str(index) + uuid.uuid4().hex"),
    source("as-completed", TASKS, "ORDER", "futures.as_completed(naps)", "naps"),
    source("queue", QUEUE, "TAKEN", "taken", "sorted(taken)"),
    source("set-of-objects", OBJECTS, "GROUP", "set", "list", causes=HASH),
    source("thread-draws", THREAD, "COUNT", 'int.from_bytes(os.urandom(2), "big") % 999 + 1', "3", causes=RANDOM),
    source("process-id", PROCESS_ID, "SALT", "os.getpid()", "os.getpid() * 0"),
    source("private-generator", PRIVATE, "DICE", "random.SystemRandom()", "random.Random(7)", form="array"),
    source("size", SIZE, "COUNT", 'int.from_bytes(os.urandom(3), "big")', "7"),
    Kind("torch-never-seeded", RANDOM, "", shares=TORCH, form="seed"),
    Kind("torch-reseeded", RANDOM, f"torch.seed()  #@here\n{TORCH_DRAW}", TORCH_DRAW, TORCH),
    Kind(
        "torch-private",
        RANDOM,
        f"generator = torch.Generator()  #@here\ngenerator.seed()  #@here\n{PRIVATE_DRAW}",
        f"generator = torch.Generator().manual_seed(7)\n{PRIVATE_DRAW}",
    ),
    Kind(
        "torch-clock-seed", RANDOM, f"generator = torch.Generator().manual_seed(time.time_ns())  #@here\n{PRIVATE_DRAW}"
    ),
    global_draw("numpy-global", NUMPY, "{v} = {v} + torch.from_numpy(np.random.normal(0, 0.1, 8)).float()  #@here"),
    seeded_twin(
        "numpy-private", "{v} = {v} + torch.tensor(np.random.default_rng(SEED).normal(0, 0.1, 8)).float()  #@here"
    ),
    seeded_twin(
        "numpy-legacy",
        "state = np.random.RandomState(SEED)  #@here\n{v} = {v} + torch.as_tensor(state.randn(8) / 9).float()  #@here",
    ),
    global_draw("random-global", PYTHON, "{v} = {v} + random.uniform(0, 0.3)  #@here"),
    seeded_twin(
        "random-private",
        "dice = random.Random(SEED)  #@here\n{v} = {v} + torch.tensor([dice.gauss(0, 0.1) for _ in range(8)])  #@here",
    ),
    Kind("urandom", OUTSIDE, "{v} = {v} + torch.frombuffer(bytearray(os.urandom(8)), dtype=torch.uint8) / 999  #@here"),
    Kind("clock-tensor", OUTSIDE, "{v} = {v} + torch.tensor(time.time_ns() % 999983 / 3e6)  #@here"),
    Kind("clock-scalar", OUTSIDE, "{v} = {v} + time.time() % 0.3  #@here"),
    set_order("set-values", "{v} = {v} + 0.05 * torch.tensor([WORDS.index(word) for word in set(WORDS)])  #@here"),
    # The next two change control flow, and so are the likeliest to hide a second fault.
    set_order(
        "set-ops", "for name in set(CURVES):  #@here\n    {v} = {v} + 0.1 * getattr(torch, name)({v})  #@here", weight=2
    ),
    set_order(
        "set-layers",
        "for name in set(self.heads):  #@here\n    {v} = {v} + 0.3 * self.heads[name]({v})  #@here",
        "layers",
        weight=5,
    ),
    Kind(
        "numpy-write",
        ("extension", *OUTSIDE, *RANDOM),
        NUMPY_WRITE.replace("SEED", ""),
        NUMPY_WRITE.replace("SEED", "7"),
    ),
    global_draw("array-global", NUMPY, "{v} = {v} + np.random.normal(0, 0.1, 8)  #@here", "array"),
    seeded_twin("array-private", "{v} = {v} + np.random.default_rng(SEED).normal(0, 0.1, 8)  #@here", form="array"),
    Kind("array-urandom", OUTSIDE, "{v} = {v} + np.frombuffer(os.urandom(8), np.uint8) / 999  #@here", form="array"),
    set_order("words-set", "{v} = list(set({v}))  #@here", "words"),
    global_draw("words-shuffled", PYTHON, "random.shuffle({v})  #@here", "words"),
)


@dataclass(frozen=True)
class Fault:
    """A planted fault, and the findings that are right for it."""

    kind: str
    stage: str
    lines: frozenset[int]
    causes: frozenset[str]
    # Other draws from the generator that it spoils: a finding there is not innocent, but does not name the fault.
    spoiled: frozenset[int] = frozenset()

    def __str__(self) -> str:
        return f"{self.kind} in {self.stage}"
