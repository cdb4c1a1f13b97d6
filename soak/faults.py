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
    # What `{v}` holds: a tensor, an array, words, or an array that never enters torch ("scores").
    # "seed", "layers" and "shell" have one site each.
    form: str = "tensor"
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


# These show only in what is printed and written.
BOOTSTRAP = """
    resampler = np.random.default_rng(SEED)  #@here
    picks = resampler.integers(8, size=(8, 20))  #@here
    {v} = {v} + 0.1 * np.sqrt(picks).mean(1)
"""
FOLDS = """
    splitter = random.Random(SEED)  #@here
    folds = splitter.sample(range(8), 8)  #@here
    {v} = {v} + 0.05 * np.array(folds)
"""
CLASSES = """
    classes = list(set(WORDS))  #@here
    codes = [classes.index(word) for word in WORDS]
    {v} = {v} + 0.05 * np.array(codes)
"""
BUCKETS = "buckets = [HASH(word) % 97 for word in WORDS]  #@here\n{v} = {v} + np.array(buckets) / 400"
BUDGET = """
    refiner = np.random.default_rng(7)
    deadline = time.perf_counter() + 0.02  #@here
    LOOP:  #@here
        {v} = {v} + refiner.normal(0, 0.003, 8)
"""
SHELL_FILE = 'subprocess.run("COMMAND scores.txt > ranked.txt", shell=True, cwd=out, check=True)  #@here'
SHELL_PRINTS = 'subprocess.run("COMMAND scores.txt | head -n 7", shell=True, cwd=out, check=True)  #@here'
SHELL_ANSWERS = """
    answer = subprocess.check_output(["COMMAND", "scores.txt"], cwd=out, text=True)  #@here
    held_out = answer.split()[:7]
    print("held out", held_out)
"""


def shell_step(name: str, text: str) -> Kind:
    """Nothing can see why the shell's answer varies, so the cause may be left open."""
    return source(name, text, "COMMAND", "shuf", "sort", form="shell", causes=(*OUTSIDE, "unknown"))


VARYING_COUNT = 'int.from_bytes(os.urandom(2), "big") % 999 + 1'


def source(name: str, text: str, word: str, faulty: str, twin: str, **fields: Any) -> Kind:
    """A fault that begins in Python, where `word` stands."""
    return Kind(name, fields.pop("causes", OUTSIDE), text.replace(word, faulty), text.replace(word, twin), **fields)


KINDS = (
    source("uuid-order", NAMES, "NAME", "uuid.uuid4().hex", "str(index) + uuid.uuid4().hex"),
    source("as-completed", TASKS, "ORDER", "futures.as_completed(naps)", "naps"),
    source("queue", QUEUE, "TAKEN", "taken", "sorted(taken)"),
    source("set-of-objects", OBJECTS, "GROUP", "set", "list", causes=HASH),
    # Both the shared generator and the count of its draws are true causes.
    source("thread-draws", THREAD, "COUNT", VARYING_COUNT, "3", causes=RANDOM + OUTSIDE),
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
    seeded_twin("bootstrap", BOOTSTRAP, "scores"),
    seeded_twin("folds", FOLDS, "scores"),
    source("bootstrap-clock-seed", BOOTSTRAP, "SEED", "time.time_ns()", "7", form="scores", causes=RANDOM + OUTSIDE),
    source("folds-process-seed", FOLDS, "SEED", "os.getpid()", "7", form="scores", causes=RANDOM + OUTSIDE),
    global_draw("permutation", NUMPY, "{v} = {v} + 0.05 * np.random.permutation(8)  #@here", "scores"),
    global_draw("choices", PYTHON, "{v} = {v} + np.array(random.choices(range(99), k=8)) / 400  #@here", "scores"),
    set_order("classes", CLASSES, "scores", weight=2),
    source("buckets", BUCKETS, "HASH", "hash", "len", form="scores", causes=HASH, shares=HASH_SEED),
    source("time-budget", BUDGET, "LOOP", "while time.perf_counter() < deadline", "for _ in range(50)", form="scores"),
    shell_step("shell-file", SHELL_FILE),
    shell_step("shell-prints", SHELL_PRINTS),
    shell_step("shell-answers", SHELL_ANSWERS),
)

# These add a reading of the clock to a value. Unless that reaches a model, it is as much a label as a latency is.
CLOCK_READINGS = ("clock-tensor", "clock-scalar")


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
