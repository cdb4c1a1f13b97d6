"""The ways in which a program shows its scores, as text, each with the labels that it puts beside them.

A label is a time, a rate, a process id or a run's name. Its pattern is written here, with the code that makes it, so
the truth owes nothing to how detaudit tells labels from results.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Part:
    code: str
    labels: tuple[str, ...] = ()  # regular expressions, over what is printed and the names and text of files
    weight: int = 4  # a part that imports a large library is rare


SECONDS = r"(?<= in )[\d.]+(?= s\b)"
BAR_TIMES = r"(?<=\[)[\d:<?]+, +[\d.?]+(it/s|s/it)"

# Each is the value of `out`, the folder for the files.
FOLDERS = {
    "fixed": Part('"results"', weight=8),
    "dated": Part('time.strftime("runs/%Y-%m-%d/%H-%M-%S")', (r"(?<=runs/)[\d-]+/[\d-]+",)),
    "datetime": Part('f"runs/{datetime.datetime.now():%y%m%d_%H%M%S_%f}"', (r"(?<=runs/)[\d_]+",), 2),
    "uuid": Part('f"runs/{uuid.uuid4().hex[:8]}"', (r"(?<=runs/)[0-9a-f]{8}",), 2),
    "pid": Part('f"run-{os.getpid()}"', (r"(?<=run-)\d+",), 2),
    "temporary": Part('os.path.relpath(tempfile.mkdtemp(prefix="run-", dir="."))', (r"(?<=run-)\w{8}",), 2),
    "numbered": Part("""f"version_{len(glob.glob('version_*'))}\"""", (r"(?<=version_)\d+",), 2),
}

# Each is the name of a table's results, and that of its times. Most are chosen to mislead a rule that goes by names.
COLUMNS = (("error", "seconds"), ("duration", "cost"), ("elapsed_time", "score"), ("timestamp", "value"))

ROWS = 'table = [{"RESULT": score, "LABEL": time.perf_counter() - began} for score in scores.tolist()]'
PLOT = """
    figure = Figure(figsize=(3, 2))
    figure.subplots().plot(scores)
    figure.savefig(f"{out}/scores.SUFFIX")
"""

# Each shows the array `scores` in enough digits for any fault. `MODE` opens a log.
REPORTERS = {
    "timed-line": Part(
        'print(f"score {np.linalg.norm(scores):.9f} in {time.perf_counter() - began:.6f} s")', (SECONDS,), 6
    ),
    "logger": Part(
        """
        log = logging.getLogger("scores")
        log.setLevel(logging.INFO)
        log.propagate = False
        for handler in (logging.StreamHandler(), logging.FileHandler(f"{out}/train.log", "MODE")):
            handler.setFormatter(logging.Formatter("%(asctime)s [%(process)d] %(levelname)s %(message)s"))
            log.addHandler(handler)
        for index, score in enumerate(scores):
            log.info("class %d scores %.9f", index, score)
        """,
        (r"[\d-]{10} [\d:,]{12} \[\d+\]",),
        8,
    ),
    "tqdm": Part(
        """
        bar = tqdm.tqdm(range(8), desc="scoring", mininterval=0.002)
        for index in bar:
            time.sleep(0.001)
            bar.set_postfix(score=f"{np.linalg.norm(scores[: index + 1]):.9f}", refresh=False)
        """,
        (BAR_TIMES,),
        6,
    ),
    "own-bar": Part(
        r"""
        for done in range(1, 9):
            rate = done / (time.perf_counter() - began)
            sys.stderr.write(f"\r{'#' * done:8} {rate:.1f} rows/s, score {np.linalg.norm(scores[:done]):.9f}")
        sys.stderr.write("\n")
        """,
        (r"[\d.]+(?= rows/s)",),
    ),
    "csv": Part(
        """
        $rows
        with open(f"{out}/scores.csv", "w", newline="") as file:
            writer = csv.DictWriter(file, list(table[0]))
            writer.writeheader()
            writer.writerows(table)
        """
    ),
    "json": Part(
        """
        $rows
        with open(f"{out}/scores.json", "w") as file:
            json.dump({"classes": table, "LABEL": datetime.datetime.now().isoformat()}, file, indent=1)
        """
    ),
    "json-lines": Part(
        """
        $rows
        with open(f"{out}/scores.jsonl", "MODE") as file:
            for row in table:
                print(json.dumps(row), file=file)
        """
    ),
    "npz": Part('np.savez_compressed(f"{out}/scores.npz", RESULT=scores, LABEL=time.perf_counter() - began)'),
    "sqlite": Part(
        """
        $rows
        database = sqlite3.connect(f"{out}/scores.db")
        database.executescript("drop table if exists scores; create table scores (RESULT, LABEL)")
        database.executemany("insert into scores values (:RESULT, :LABEL)", table)
        database.commit()
        database.close()
        """,
        weight=2,
    ),
    "parquet": Part('$rows\npd.DataFrame(table).to_parquet(f"{out}/scores.parquet")', weight=3),
    "hdf5": Part(
        """
        with h5py.File(f"{out}/scores.h5", "w") as file:
            file["RESULT"] = scores
            file["LABEL"] = time.perf_counter() - began
        """,
        weight=2,
    ),
    "tensorboard": Part(
        """
        with SummaryWriter(out) as writer:
            for index, score in enumerate(scores):
                writer.add_scalar("RESULT", score, index)
            writer.add_scalar("LABEL", time.perf_counter() - began)
        """,
        (r"(?<=tfevents\.).*",),
        3,
    ),
    "png": Part(PLOT.replace("SUFFIX", "png"), weight=1),
    "svg": Part(PLOT.replace("SUFFIX", "svg"), (r"(?<=<dc:date>)[^<]*", r"""(?<=[#"][mp])[0-9a-f]{10}"""), 1),
    "pdf": Part(PLOT.replace("SUFFIX", "pdf"), (r"(?<=/CreationDate \()[^)]*",), 1),
}
PLOTS = ("png", "svg", "pdf")

# Each is a command for the shell, in the folder that holds `scores.txt`.
SHELL_STEPS = {
    "count": Part("wc -l scores.txt"),
    "rename": Part("sort -g scores.txt > part.$$ && mv part.$$ sorted.txt"),
    "archive": Part("tar czf scores.tgz scores.txt && rm scores.txt"),
    "date": Part("echo finished at $(date +%T) | tee status.txt", (r"(?<=finished at )[\d:]+",)),
}

# What the harmless parts of training add to the output.
TRAINING_LABELS = {
    "timing": SECONDS,
    "timed-tensor": SECONDS,
    "progress-bar": BAR_TIMES,
    "memory": r"(?<=peak memory )\d+",
}
