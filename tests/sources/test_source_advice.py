"""Each kind of advice is applied as the edit that it hands over, and plain runs then repeat."""

import pytest
from python_sources import Program, X
from support import brief

SHARING = """
def function(x):
    SEED
    asked, done = threading.Semaphore(0), threading.Semaphore(0)
    def heartbeat():
        for _ in range(4):
            asked.acquire()
            for _ in elsewhere.some(range(60)):
                OTHER  # other
            done.release()
    thread = threading.Thread(target=heartbeat)
    thread.start()
    for _ in range(4):
        asked.release()
        done.acquire()
        x = x * OWN  # source
    thread.join()
    return x
"""


def sharing(seed, other, own):
    return SHARING.replace("SEED", seed).replace("OTHER", other).replace("OWN", own)


# Each has a piece of the code that is handed over.
EDITS = {
    "seed=": (
        "elsewhere.noise(12, seed=0)",
        """
        def function(x):
            random.seed(1), np.random.seed(1)
            noise = elsewhere.noise(12)  # source
            return x * torch.tensor(noise)
        """,
    ),
    "seed=, given as None": (
        "elsewhere.noise(12, seed=0)",
        """
        def function(x, seed=None):
            noise = elsewhere.noise(12, seed=seed)  # source
            return x * torch.tensor(noise)
        """,
    ),
    "rng=, for a generator of NumPy's inside a library": (
        "elsewhere.Sampler(12, rng=0)",
        """
        def function(x):
            np.random.seed(1)
            sampler = elsewhere.Sampler(12)
            return x * torch.from_numpy(sampler.draw())  # source
        """,
    ),
    "a list": (
        "sorted(elsewhere.shuffled(range(12)))",
        """
        def function(x):
            order = elsewhere.shuffled(range(12))  # source
            return x[order]
        """,
    ),
    "keys": (
        "dict(sorted(",
        """
        def function(x):
            table = elsewhere.load(list("abcdefghijkl"))  # source
            return x * torch.tensor([*table.values()])
        """,
    ),
    "entries of a folder": (
        "key=lambda entry: entry.name",
        """
        def function(x):
            lengths = []
            for entry in elsewhere.scandir(os.path.dirname(os.__file__) + "/email"):  # source
                lengths.append(float(sum(map(ord, entry.name))))
            return x[0] * torch.tensor(lengths)
        """,
    ),
    "tasks as they finish": (
        "jobs",
        """
        def function(x):
            with futures.ThreadPoolExecutor(12) as pool:
                jobs = [pool.submit(lambda n: elsewhere.dawdle() or n, n) for n in range(12)]
                numbers = [job.result() for job in futures.as_completed(jobs)]  # source
            return x * torch.tensor(numbers)
        """,
    ),
    "a pool that keeps no order": (
        "pool.imap(",
        """
        from multiprocessing.pool import ThreadPool
        def function(x):
            with ThreadPool(12) as pool:
                numbers = list(pool.imap_unordered(lambda n: elsewhere.dawdle() or n, range(12)))  # source
            return x * torch.tensor(numbers)
        """,
    ),
    "the same behind a progress bar": (
        "pool.imap(",
        """
        from multiprocessing.pool import ThreadPool
        def function(x):
            with ThreadPool(12) as pool:
                results = pool.imap_unordered(lambda n: elsewhere.dawdle() or n, range(12))  # source
                numbers = list(elsewhere.Progress(results))
            return x * torch.tensor(numbers)
        """,
    ),
    "random's generator": ("rng_1.choice", sharing("random.seed(1)", "random.choice('ab')", "random.random()")),
    "NumPy's generator": ("rng_1.randn", sharing("np.random.seed(1)", "np.random.randn()", "np.random.uniform()")),
    "torch's generator": ("generator=rng_1", sharing("torch.manual_seed(1)", "torch.randn(2)", "torch.rand(12)")),
}


@pytest.mark.long
@pytest.mark.parametrize("name", EDITS)
def test_the_edit_is_verified_and_makes_plain_runs_repeat(tmp_path, name):
    code, text = EDITS[name]
    program = Program(tmp_path, text)
    report = program.audit(fix=True)
    assert brief(report, "line", "confirmed") == [(*program.lines(), True)] and report.explained, report
    (finding,) = report.findings
    assert finding.fix.verified and report.fix_trial.verified and code in finding.fix.edits[-1].code, report
    assert not program.repeats() and program.edited(finding.fix).repeats()
    assert program.audit().findings[0].fix.edits == finding.fix.edits  # it is handed over untried too
    assert "seed(" not in finding.fix.summary
    if others := program.lines("other"):
        assert finding.cause == "random-state" and "another thread" in finding.headline
        assert [each.frame.line for each in finding.related] == others


def test_a_library_is_told_of_its_own_seeding_if_the_call_takes_no_seed(tmp_path):
    program = Program(tmp_path, "def function(x):\n    return x * len(elsewhere.some(range(9000)))")
    report = program.audit(fix=True)
    assert "`elsewhere`" in report.findings[0].fix.summary and report.findings[0].fix.verified is None


def test_a_counter_in_place_of_a_uuid_repeats(tmp_path):
    text = "def function(x):\n    serial = itertools.count(1)\n    return x * (uuid.uuid4().int % 9973)"
    program = Program(tmp_path, text)
    assert "a constant or a counter" in program.audit().findings[0].fix.summary
    assert not program.repeats() and Program(tmp_path, text.replace("uuid.uuid4().int", "next(serial)")).repeats()


def test_an_edit_that_does_not_help_is_not_verified(tmp_path):
    text = """
    def function(x):
        order = elsewhere.shuffled([(0, n) for n in range(6)] + [(1, {n}) for n in range(6)])
        return x * torch.tensor([hash(str(each)) % 97 for each in order])
    """
    (finding,) = Program(tmp_path, text).audit(fix=True).findings
    assert finding.fix.verified is False


def test_an_edit_is_tried_although_another_finding_has_no_remedy(tmp_path):
    text = """
    def function(x):
        order = elsewhere.shuffled(range(12))
        shift = uuid.uuid4().int % 9973
        return torch.cat([x[order], x + shift])
    """
    report = Program(tmp_path, text).audit(fix=True)
    assert [finding.fix.verified for finding in report.findings] == [True, None]
    assert not report.fix_trial.verified and report.fix_trial.held == 1
    assert "1 origin must still be mended" in " ".join(str(report).split())


@pytest.mark.long
def test_numba_is_seeded_from_compiled_code(tmp_path):
    text = """
    import numba
    @numba.njit
    def jitter(count):
        values = np.empty(count)
        for index in range(count):
            values[index] = np.random.random()
        return values
    def function(x):
        np.random.seed(1)
        noise = jitter(12)  # source
        return x * torch.from_numpy(noise)
    """
    program = Program(tmp_path, text)
    (finding,) = program.audit(fix=True).findings
    assert [finding.line] == program.lines() and finding.confirmed and finding.fix.verified
    assert "Numba's own generator" in finding.why and not program.repeats()
    assert len({repr(program.edited(finding.fix).module.function(X)) for _ in range(2)}) == 1
