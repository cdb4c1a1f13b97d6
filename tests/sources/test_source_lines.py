"""A difference from Python is named at the line where it begins, and never at one that only passes it on."""

import sys

import pytest
import torch
from python_sources import Program, X
from support import brief
from torch import nn

import detaudit

# Each has the call that is named, and what differs.
SOURCES = {
    "uuid in a default": (
        "uuid.uuid4",
        "values",
        """
        from dataclasses import dataclass, field
        @dataclass
        class Parcel:
            weight: float
            label: str = field(default_factory=lambda: uuid.uuid4().hex)  # source
        def function(x):
            depot = {parcel.label: parcel for parcel in [Parcel(float(n)) for n in range(12)]}
            labels = sorted(depot)
            return x * torch.tensor([depot[label].weight for label in labels])
        """,
    ),
    "the clock, through an object and a call": (
        "time.time_ns",
        "values",
        """
        class Settings:
            def __init__(self):
                self.stamp = time.time_ns()  # source
        def scale(number):
            return 1 + number % 99991
        def function(x):
            settings = Settings()
            factor = scale(settings.stamp // 1000)
            return x * factor
        """,
    ),
    "an argument": (
        "os.urandom",
        "values",
        """
        def scaled(x, data):
            return x * sum(data)
        def function(x):
            return scaled(x, os.urandom(64))  # source
        """,
    ),
    "a size": (
        "os.urandom",
        "values",
        """
        def function(x):
            count = 1 + int.from_bytes(os.urandom(2), "little") % 1100  # source
            part = x.repeat(100)[:count]
            return part.sum() * 2
        """,
    ),
    "a size in a thread": (
        "os.urandom",
        "values",
        """
        class Trim(nn.Module):
            def forward(self, x):
                count = 1 + int.from_bytes(os.urandom(3), "big") % 4000  # source
                return x + torch.ones(4000)[:count].sum()
        def function(x):
            with futures.ThreadPoolExecutor(1) as pool:
                return pool.submit(Trim(), x).result()
        """,
    ),
    "bytes that a thread adopts": (
        "os.urandom",
        "values",
        """
        class Salt(nn.Module):
            def forward(self, x):
                data = bytearray(os.urandom(12))  # source
                return x + torch.frombuffer(data, dtype=torch.uint8) / 9
        def function(x):
            with futures.ThreadPoolExecutor(1) as pool:
                return pool.submit(Salt(), x).result()
        """,
    ),
    "an index": (
        "os.urandom",
        "values",
        """
        def function(x):
            rows = [x * n for n in range(300)]
            chosen = [
                int.from_bytes(os.urandom(2), "little") % 300  # source
                for _ in range(4)
            ]
            return torch.cat([rows[index] for index in chosen])
        """,
    ),
    "a listing of a temporary folder": (
        "elsewhere.listdir",
        "order",
        """
        def function(x):
            with tempfile.TemporaryDirectory() as folder:
                for number in range(12):
                    np.save(os.path.join(folder, f"{number}.npy"), np.full(1, number))
                paths = [os.path.join(folder, name) for name in elsewhere.listdir(folder)]  # source
                rows = [np.load(path) for path in paths]
            return x * torch.from_numpy(np.concatenate(rows))
        """,
    ),
    "an iterator that is walked later": (
        "futures.as_completed",
        "order",
        """
        def task(number):
            elsewhere.dawdle()
            return number
        def function(x):
            with futures.ThreadPoolExecutor(12) as pool:
                jobs = [pool.submit(task, number) for number in range(12)]
                done = futures.as_completed(jobs)  # source
                numbers = []
                for job in done:
                    numbers.append(job.result())
            return x * torch.tensor(numbers)
        """,
    ),
    "a queue": (
        "box.get",
        "order",
        """
        def produce(box, number):
            elsewhere.dawdle()
            box.put([number * 1.5])
        def function(x):
            box, rows = queue.Queue(), []
            with futures.ThreadPoolExecutor(12) as pool:
                for number in range(12):
                    pool.submit(produce, box, number)
                for _ in range(12):
                    rows += box.get()  # source
            return x * torch.tensor(rows)
        """,
    ),
    "a queue that timers fill": (
        "box.get",
        "order",
        """
        def function(x):
            box, taken = queue.Queue(), []
            for number in range(12):
                threading.Timer(os.urandom(1)[0] / 5e3, box.put, [number]).start()
            for number in range(12):
                taken.append(box.get())  # source
            return x * torch.tensor(taken)
        """,
    ),
    "an order that a queue only carries": (
        "elsewhere.shuffled",
        "order",
        """
        def function(x):
            box, taken = queue.Queue(), []
            for number in elsewhere.shuffled(range(12)):  # source
                box.put(number)
            for _ in range(12):
                taken.append(box.get())
            return x * torch.tensor(taken)
        """,
    ),
    "a queue behind a generator expression that another line walks": (
        "box.get",
        "order",
        """
        def arrivals():
            box = queue.Queue()
            for number in range(12):
                threading.Thread(target=lambda n: elsewhere.dawdle() or box.put([n * 1.5]), args=(number,)).start()
            for _ in range(12):
                yield box.get()  # source
        def joined(batches):
            found = []
            for batch in batches:
                found.append(batch)
            return torch.cat(found)
        def function(x):
            return x * joined(torch.tensor(row) for row in arrivals())
        """,
    ),
    "tasks that share a generator only for their delays": (
        "futures.as_completed",
        "order",
        """
        def task(number):
            delay = random.random() / 1000
            time.sleep(delay), elsewhere.dawdle()
            return number
        def function(x):
            with futures.ThreadPoolExecutor(12) as pool:
                jobs = [pool.submit(task, number) for number in range(12)]
                numbers = [job.result() for job in futures.as_completed(jobs)]  # source
            return x * torch.tensor(numbers)
        """,
    ),
    "a value that a queue only carries": (
        "uuid.uuid4",
        "values",
        """
        def produce(box):
            token = uuid.uuid4().int  # source
            box.put(token % 10**9)
        def function(x):
            box = queue.Queue()
            thread = threading.Thread(target=produce, args=(box,))
            thread.start()
            thread.join()
            number = box.get()
            return x * number
        """,
    ),
    "a task whose results are added up": (
        "elsewhere.noise",
        "values",
        """
        def task(number):
            noise = elsewhere.noise(1)  # source
            return number + noise[0]
        def function(x):
            with futures.ThreadPoolExecutor(3) as pool:
                total = sum(pool.map(task, range(6)))
            return x * total
        """,
    ),
    "the order of keys": (
        "elsewhere.load",
        "order",
        """
        def function(x):
            table = elsewhere.load(list("abcdefghijkl"))  # source
            weights = list(table.values())
            return x * torch.tensor(weights)
        """,
    ),
    "a number of items": (
        "elsewhere.some",
        "number",
        """
        def function(x):
            kept = elsewhere.some(list(range(5000)))  # source
            return x * len(kept)
        """,
    ),
    "a change in place": (
        "elsewhere.mix",
        "order",
        """
        def function(x):
            order = list(range(12))
            elsewhere.mix(order)  # source
            return x[order]
        """,
    ),
    "a write into a view": (
        "elsewhere.noise",
        "values",
        """
        def function(x):
            table = np.zeros((3, 12))
            for row in table:
                row[:] = elsewhere.noise(12)  # source
            means = table.mean(0)
            return x * torch.from_numpy(means)
        """,
    ),
    "a branch": (
        "os.urandom",
        "values",
        """
        def function(x):
            signs = []
            for _ in range(40):
                if os.urandom(1)[0] % 2:  # source
                    sign = 1.5
                else:
                    sign = 2.5
                signs.append(sign)
            return x[0] * torch.tensor(signs)
        """,
    ),
    "late in a long loop": (
        "os.urandom",
        "values",
        """
        def function(x):
            total = 0.0
            for turn in range(3000):
                data = os.urandom(16 * (turn == 2000))  # source
                total += sum(data) + len(data)
            return x * total
        """,
    ),
}


@pytest.mark.parametrize("name", SOURCES)
def test_a_source_is_named_with_its_call_and_confirmed(tmp_path, name):
    call, differs, text = SOURCES[name]
    program = Program(tmp_path, text)
    assert not program.repeats()
    report = program.audit()
    assert brief(report, "cause", "line", "confirmed") == [("outside-input", *program.lines(), True)], report
    (finding,) = report.findings
    assert (finding.traced.call, finding.traced.differs) == (call, differs) and f"`{call}`" in finding.headline
    assert report.explained


PARCELS = """
from dataclasses import dataclass, field
@dataclass(slots=SLOTS)
class Parcel:
    weight: float
    made: float = field(default_factory=time.time_ns)
    notes: list = field(default_factory=list)
    label: object = field(default_factory=FACTORY)  # source
def is_kept(parcel):
    return str(parcel.label) < "8"
def function(x):
    parcels = [Parcel(float(n)) for n in range(40)]
    kept = [parcel for parcel in parcels if is_kept(parcel)]
    return x * sum([2**parcel.weight for parcel in kept])
"""


@pytest.mark.long
@pytest.mark.parametrize(
    ("factory", "slots", "named"),
    [
        ("lambda: uuid.uuid4().hex", False, "`uuid.uuid4`"),
        ("uuid.uuid4", False, "`Parcel.label`"),
        ("uuid.uuid4", True, "`Parcel.label`"),
    ],
)
def test_a_default_is_named_beside_a_timestamp_that_nothing_reads(tmp_path, factory, slots, named):
    text = PARCELS.replace("SLOTS", str(slots))
    program = Program(tmp_path, text.replace("FACTORY", factory))
    report = program.audit()
    assert brief(report, "line", "confirmed") == [(*program.lines(), True)] and report.explained, report
    assert named in report.findings[0].headline and "a constant or a counter" in report.findings[0].fix.summary
    assert not program.repeats() and Program(tmp_path, text.replace("FACTORY", "int")).repeats()


def test_a_seed_is_followed_back_to_the_clock_and_not_to_a_timer(tmp_path):
    text = """
    def seed_all(seed):
        np.random.seed(seed)
    def function(x):
        settings = {"started": time.perf_counter()}
        settings["seed"] = time.time_ns() % 2**31  # source
        seed_all(settings["seed"])
        return x * torch.from_numpy(np.random.rand(12))
    """
    program = Program(tmp_path, text)
    (finding,) = program.audit().findings
    assert finding.cause == "random-state" and finding.confirmed and "DataLoader" not in finding.fix.summary
    assert [each.frame.line for each in finding.related if "begins" in each.label] == program.lines()


def test_the_finding_shows_the_way_to_the_tensor_and_no_timer(tmp_path):
    text = """
    def doubled(values, since):
        took = time.perf_counter() - since
        return [2 * value for value in values]  # way
    def function(x):
        started = time.perf_counter()
        name = uuid.uuid4().hex
        noise = elsewhere.noise(12)  # source
        log = f"{name} took {time.perf_counter() - started}"
        values = doubled(noise, started)  # way
        return x * torch.tensor(values)  # way
    """
    program = Program(tmp_path, text)
    (finding,) = program.audit().findings
    assert [finding.line] == program.lines() and finding.traced.entries[0].line == program.lines("way")[-1]
    assert [each.frame.line for each in finding.related] == program.lines("way")
    twin = Program(tmp_path, text.replace("noise(12)", "noise(12, seed=1)"))
    assert twin.repeats() and twin.audit().verdict == "identical"


def test_a_timer_that_a_library_is_handed_but_does_not_use_is_let_go(tmp_path):
    text = """
    def function(x):
        title = f"run at {time.time_ns()}"
        noise = elsewhere.noise(12)  # source
        values = elsewhere.scaled(noise, title)
        return x * torch.tensor(values)
    """
    program = Program(tmp_path, text)
    report = program.audit()
    assert brief(report, "line", "confirmed") == [(*program.lines(), True)] and report.explained


@pytest.mark.parametrize(
    "use", ["x * (first + second)", "x * first + second", "torch.cat([x * first, x * torch.tensor(second)])"]
)
def test_two_sources_are_both_named(tmp_path, use):
    text = f"""
    def function(x):
        first = elsewhere.noise(1)[0]  # source
        second = uuid.uuid4().int % 99991  # source
        return {use}
    """
    program = Program(tmp_path, text)
    report = program.audit()
    assert sorted(brief(report, "line", "confirmed")) == [(line, True) for line in program.lines()] and report.explained


def test_a_source_does_not_hide_an_unseeded_generator_in_its_input(tmp_path):
    text = """
    def function(x):
        points = np.random.default_rng().random(12).tolist()  # draw
        points = elsewhere.shuffled(points)  # source
        return x * torch.tensor(points)
    """
    program = Program(tmp_path, text)
    report = program.audit()
    expected = [("outside-input", *program.lines()), ("random-state", *program.lines("draw"))]
    assert sorted(brief(report, "cause", "line")) == expected and report.explained


def test_an_unseeded_generator_in_a_task_is_held_whichever_worker_gets_that(tmp_path):
    text = """
    def task(number):
        elsewhere.dawdle()
        return np.random.default_rng().random()  # source
    def function(x):
        with futures.ThreadPoolExecutor(12) as pool:
            return x * torch.tensor(list(pool.map(task, range(12))))
    """
    program = Program(tmp_path, text)
    report = program.audit()
    assert brief(report, "cause", "line") == [("random-state", *program.lines())] and report.explained


def test_of_the_lines_that_share_a_generator_with_a_thread_the_one_that_feeds_is_named(tmp_path):
    text = """
    def function(x):
        thread = threading.Thread(target=lambda: [random.random() for _ in elsewhere.some(range(9000))])
        thread.start()
        thread.join()
        label = random.choice("abc")
        scale = random.random()  # source
        return x * scale
    """
    program = Program(tmp_path, text)
    report = program.audit()
    assert brief(report, "cause", "line") == [("random-state", *program.lines())] and report.explained


def test_a_source_does_not_hide_a_kernel_on_its_way(tmp_path, racy_kernels):
    text = """
    def function(x):
        noise = elsewhere.noise(1)[0]  # source
        y = x * noise
        total = sum(torch.nn.functional.softshrink(y, 0).double().tolist())  # kernel
        return y * float(np.float64(total) * 1e6 % 1)
    """
    program = Program(tmp_path, text)
    report = program.audit()
    expected = [("kernel", *program.lines("kernel")), ("outside-input", *program.lines())]
    assert sorted(brief(report, "cause", "line")) == expected and report.explained


def test_a_value_that_cannot_be_held_is_named_but_not_confirmed(tmp_path):
    text = """
    def function(x):
        reading = elsewhere.Gauge().read()  # source
        return x * reading[1]
    """
    program = Program(tmp_path, text)
    report = program.audit()
    assert brief(report, "line", "confirmed") == [(*program.lines(), False)] and report.explained
    assert "not confirmed" in str(report)


def test_threads_that_append_are_named_where_they_do(tmp_path):
    text = """
    def function(x):
        numbers = []
        def task(number):
            elsewhere.dawdle()
            numbers.append(number)  # source
        with futures.ThreadPoolExecutor(12) as pool:
            list(pool.map(task, range(12)))
        return x * torch.tensor(numbers)
    """
    program = Program(tmp_path, text)
    (finding,) = program.audit().findings
    assert [finding.line] == program.lines() and "threads" in finding.headline and "index" in finding.fix.summary
    indexed = text.replace("numbers = []", "numbers = [0] * 12").replace(".append(number)", "[number] = number")
    assert not program.repeats() and Program(tmp_path, indexed).repeats()


@pytest.mark.long
@pytest.mark.parametrize("least", [1, 300])  # the second is more than the visits that are recorded
def test_a_loop_that_the_clock_ends_is_named_and_held(tmp_path, least):
    text = f"""
    def function(x):
        turns = 0
        while turns < {least} or os.urandom(1)[0] > 3:  # source
            x, turns = x.cos() + turns, turns + 1
        return x
    """
    program = Program(tmp_path, text)
    report = program.audit(runs=5)
    assert brief(report, "cause", "line", "confirmed") == [("op-order", *program.lines(), True)] and report.explained


def test_a_set_of_objects_is_hash_order(tmp_path):
    text = """
    kept = []
    class Station:
        def __init__(self, wind):
            self.wind, self.near = wind, set()
    def function(x):
        stations = [Station(float(n)) for n in range(12)]
        kept.extend([*stations, *(Station(0) for _ in range(len(kept) % 7))])  # so that addresses are not reused
        for station in stations:
            station.near.update(stations)
        winds = [each.wind for each in stations[0].near]  # source
        return x * torch.tensor(winds)
    """
    program = Program(tmp_path, text)
    report = program.audit()
    assert brief(report, "cause", "line", "confirmed") == [("hash-order", *program.lines(), True)] and report.explained
    assert "address" in report.findings[0].why and "list or a dict" in report.findings[0].fix.summary
    in_a_dict = text.replace("set()", "{}").replace("update(stations)", "update(dict.fromkeys(stations))")
    assert not program.repeats() and Program(tmp_path, in_a_dict).repeats()


@pytest.mark.long
def test_a_source_in_many_layers_lists_them_all(tmp_path):
    text = """
    class Shake(nn.Module):
        def forward(self, x):
            shift = elsewhere.noise(1)[0]  # source
            return x + shift
    """
    program = Program(tmp_path, text)
    model = nn.Sequential(program.module.Shake(), nn.Tanh(), program.module.Shake())
    report = detaudit.run(model, X, runs=2)
    assert brief(report, "line", "module", "modules") == [(*program.lines(), "0", ("0", "2"))]
    assert detaudit.run(model, X, runs=2, allow=[{"module": "0", "reason": "meant"}]).verdict == "diverged"


SHARED = """
class Scale(nn.Module):
    def forward(self, x, factor):
        return x * factor
class Shift(nn.Module):
    def forward(self, x, shift):
        return x + shift
class Net(nn.Module):
    def __init__(self, both):
        super().__init__()
        self.scale, self.shift, self.both = Scale(), Shift(), both
    def forward(self, x):
        noise = elsewhere.noise(1)[0]  # source
        return self.scale(x, noise), self.shift(x, noise * self.both)
"""


@pytest.mark.long
@pytest.mark.parametrize(("both", "verdict"), [(False, "tolerated"), (True, "diverged")])
def test_an_entry_that_accepts_where_a_value_enters_accepts_that_place_alone(tmp_path, both, verdict):
    model = Program(tmp_path, SHARED).module.Net(both)
    assert detaudit.run(model, X, runs=2, allow=[{"module": "scale", "reason": "meant"}]).verdict == verdict


def test_tracing_runs_none_of_the_programs_code_and_leaves_nothing_behind(tmp_path):
    text = """
    calls = []
    class Touchy:
        def __getattr__(self, name): calls.append(name)
        def __getstate__(self): calls.append("state")
        def __iter__(self): calls.append("iter")
        def __len__(self): calls.append("len")
        def __repr__(self): calls.append("repr")
        def __eq__(self, other): calls.append("eq")
        @property
        def size(self):
            calls.append("size")
            return 2
    seen = []
    def function(x):
        touchy, dice, numbers = [Touchy()], random.Random(1), (n for n in range(3))
        kept, size = touchy, touchy[0].size
        noise = elsewhere.noise(1)[0] + size  # source
        seen.append((dice.random(), np.random.rand(), random.random(), torch.rand(1).item(), *numbers, *calls))
        calls.clear()
        return x * noise
    """
    program, tracer = Program(tmp_path, text), sys.gettrace()
    code = program.module.function.__code__
    assert brief(program.audit(), "line", "confirmed") == [(*program.lines(), True)]
    (only,) = set(program.module.seen)
    assert only[4:] == (0, 1, 2, "size")
    assert program.module.function.__code__ == code and sys.gettrace() is tracer


@pytest.mark.long
@pytest.mark.parametrize("written", ["table[:8] = 1", "table[:] = 1"])
def test_an_unwritten_array_is_named_where_it_is_made(tmp_path, written):
    text = f"""
    def function(x):
        other = np.empty(12)
        other[:] = 2
        table = np.empty(12)  # source
        {written}
        return x * torch.from_numpy(table * other)
    """
    program = Program(tmp_path, text)
    report = program.audit(fix=True)
    if written == "table[:] = 1":
        assert report.verdict == "identical"
        return
    assert brief(report, "cause", "line") == [("uninitialized-memory", *program.lines())] and report.explained
    assert "`table`" in report.findings[0].headline and report.findings[0].fix.verified
    assert program.edited(report.findings[0].fix).module.function(X)[8:].tolist() == [0] * 4


def test_an_array_that_is_written_whole_is_not_blamed_for_what_is_written_into_it(tmp_path):
    text = """
    def function(x):
        table = np.empty(12)
        for index in range(12):
            table[index] = elsewhere.noise(1)[0]  # source
        return x * torch.from_numpy(table)
    """
    program = Program(tmp_path, text)
    assert brief(program.audit(), "cause", "line", "confirmed") == [("outside-input", *program.lines(), True)]


def test_a_buffer_that_to_empty_leaves_unwritten_is_named(tmp_path):
    text = """
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("depths", torch.ones(12), persistent=False)  # registered
            self.weight = nn.Parameter(torch.ones(12))
        def forward(self, x):
            return x * self.weight + self.depths
    def function(x):
        with torch.device("meta"):
            model = nn.Sequential(Net())
        model.to_empty(device="cpu")  # source
        model.load_state_dict({"0.weight": torch.ones(12)})
        return model(x)
    """
    program = Program(tmp_path, text)
    (finding,) = program.audit().findings
    assert [finding.line] == program.lines() and finding.headline.startswith("the buffer `0.depths`")
    assert [each.frame.line for each in finding.related] == program.lines("registered")
    assert "weight" not in " ".join(finding.notes) and "not persistent" in finding.notes[0]
    written = text.replace("        return model(x)", "        model[0].depths.fill_(1)\n        return model(x)")
    assert Program(tmp_path, written).audit().verdict == "identical"
    assert torch.equal(Program(tmp_path, written).module.function(X), X + 1)


@pytest.mark.parametrize("call", ["parts.{}(x)", "parts.table['{}'](x)"])
@pytest.mark.parametrize("order", [("varied", "steady"), ("steady", "varied")])
def test_each_of_several_objects_that_one_line_calls_is_followed(tmp_path, call, order):
    text = f"""
    import functools, operator, types
    def function(x):
        parts = types.SimpleNamespace(steady=functools.partial(operator.mul, 3))
        parts.varied = functools.partial(operator.mul, uuid.uuid4().int % 99991)  # source
        parts.table = dict(vars(parts))
        return {" + ".join(map(call.format, order))}
    """
    program = Program(tmp_path, text)
    report = program.audit()
    assert not program.repeats()
    assert brief(report, "line", "confirmed") == [(*program.lines(), True)] and report.explained
