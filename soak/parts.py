"""The interchangeable parts of a program, as text.

Tags: `#@draw` is a draw from torch's global generator, and a stage's name is a further line on which a finding is
right for a fault in that stage.
"""

import torch

HAS_TORCHSCRIPT = hasattr(torch.jit, "script")
_SAVE_SCRIPTED = "torch.jit.save(torch.jit.script(final.last), path)"

ROWS = {
    "tensors": "rows, targets = torch.randn(16, 8), torch.randn(16, 8)  #@draw",
    "numpy": """
        table = np.random.default_rng(5).normal(size=(2, 16, 8)).astype(np.float32)
        rows, targets = torch.from_numpy(table[0]), torch.from_numpy(table[1])
    """,
}

DATASET = """
    class Pairs(torch.utils.data.Dataset):
        def __init__(self, rows, targets):
            self.rows, self.targets = rows, targets

        def __len__(self):
            return len(self.rows)

        def __getitem__(self, index):
            row = self.rows[index]
            $site
            return row, self.targets[index]
"""

# Each is the code that makes the cache, and the code that reads it.
CACHES = {
    "torch": (
        """
        if not os.path.exists("features.pt"):
            features = torch.linspace(-1, 1, 128).reshape(16, 8).sin()
            $site
            torch.save(features, "features.pt")
        """,
        'rows = rows + torch.load("features.pt")',
    ),
    "numpy": (
        """
        if not os.path.exists("features.npy"):
            features = np.sin(np.linspace(-1, 1, 128).reshape(16, 8))
            $site
            np.save("features.npy", features)  #@cache
        """,
        'rows = rows + torch.from_numpy(np.load("features.npy")).float()  #@cache',
    ),
    "vocabulary": (
        """
        if not os.path.exists("vocabulary.json"):
            words = list(WORDS)
            $site
            with open("vocabulary.json", "w") as file:
                json.dump(words, file)  #@cache
        """,
        """
        with open("vocabulary.json") as file:
            vocabulary = json.load(file)  #@cache
        rows = rows + 0.1 * torch.tensor([vocabulary.index(word) for word in WORDS])  #@cache
        """,
    ),
}

# Ways to compute `{out}` from `{rows}` with the function `{task}`.
POOLS = {
    "thread-map": """
        with futures.ThreadPoolExecutor(2) as pool:
            {out} = torch.cat(list(pool.map({task}, {rows}.chunk(4))))
    """,
    "thread-completed": """
        with futures.ThreadPoolExecutor(2) as pool:
            jobs = {{pool.submit({task}, shard): index for index, shard in enumerate({rows}.chunk(4))}}
            done = {{jobs[job]: job.result() for job in futures.as_completed(jobs)}}
        {out} = torch.cat([done[index] for index in range(4)])
    """,
    "process-pool": """
        with multiprocessing.get_context("fork").Pool(2) as pool:
            {out} = torch.cat(pool.map({task}, [shard.clone() for shard in {rows}.chunk(4)]))
    """,
}

PROCESS = """
    worker = multiprocessing.get_context("{method}").Process(target=train{name})
    worker.start()
    worker.join()
    sys.exit(worker.exitcode)
"""

# Each is a definition, and the code that starts `train`. Any other place calls it directly.
STARTS = {
    "helper-thread": (
        """
        def summarise(totals):
            for size in range(2, 6):
                totals.append(torch.arange(size).float().sqrt().sum().item())
        """,
        """
        totals = []
        helper = threading.Thread(target=summarise, args=(totals,))
        helper.start()
        train()
        helper.join()
        print(totals)
        """,
    ),
    "thread": ("", "trainer = threading.Thread(target=train)\ntrainer.start()\ntrainer.join()"),
    "fork": ("", PROCESS.format(method="fork", name="")),
    "fork-named": ("", PROCESS.format(method="fork", name=', name=f"job-{os.getpid()}"')),
    "spawn": ("", PROCESS.format(method="spawn", name="")),
    "subprocess": (
        "",
        """
        if sys.argv[1:] == ["fit"]:
            train()
        else:
            env = {"PATH": os.defpath, "TMPDIR": tempfile.gettempdir(), "OMP_NUM_THREADS": "1"}
            subprocess.run([sys.executable, __file__, "fit"], env=env, check=True)
        """,
    ),
    "ranks": (
        """
        def join_group(rank, store):
            dist.init_process_group("gloo", init_method=f"file://{store}/group", rank=rank, world_size=2)
            train()
            dist.barrier()
            dist.destroy_process_group()
        """,
        """
        with tempfile.TemporaryDirectory() as store:
            context = multiprocessing.get_context("fork")
            ranks = [context.Process(target=join_group, args=(rank, store)) for rank in range(2)]
            for process in ranks:
                process.start()
            for process in ranks:
                process.join()
        sys.exit(any(process.exitcode for process in ranks))
        """,
    ),
}

# Each is a definition, the code that builds the second model, and the loss.
MODELS = {
    "one": ("", "", "loss = (output - y).square().mean()"),
    "teacher": (
        "",
        "teacher = Net().eval()",
        "with torch.no_grad():\n    hint = teacher(x)\nloss = (output - y - hint).square().mean()",
    ),
    "critic": (
        """
        class Critic(nn.Module):
            def __init__(self):
                super().__init__()
                self.first = nn.Linear(8, 1)  #@draw

            def forward(self, x):
                return self.first(x).tanh()
        """,
        "critic = Critic()\nparameters += critic.parameters()",
        "loss = (output - y).square().mean() + critic(output).mean()",
    ),
}

# Each is a definition, the code before the backward pass, and the code after it.
GRADIENTS = {
    "hook": (
        "def soften(grad):\n    $site\n    return 0.9 * grad",
        "output.register_hook(soften)  #@backward",
        "",
    ),
    "function": (
        """
        class Soften(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                return x.clone()

            @staticmethod
            def backward(ctx, grad):
                $site
                return 0.9 * grad
        """,
        "output = Soften.apply(output)  #@backward",
        "",
    ),
    "edit": ("", "", "grad = model.last.bias.grad\n$site\nmodel.last.bias.grad = 0.9 * grad"),
}

DECODER = """
    class Decoder(nn.Module):
        def forward(self, errors):  #@metric-boundary
            $site
            return RESULT
"""

# Each is a definition, and the code that lets `errors` leave. All keep enough digits to show any fault.
OUTPUTS = {
    "print": ("", "$site\nprint(errors.square().mean().item())"),
    "print-tensor": ("", "$site\ntorch.set_printoptions(precision=8)\nprint(errors)"),
    "f-string": ("", '$site\nprint(f"error {errors.norm():.8f}")'),
    "logging": (
        "",
        """
        $site
        logging.basicConfig(stream=sys.stdout, level=logging.INFO, format="%(message)s")
        logging.info("error %.8f", errors.norm())
        """,
    ),
    "module-list": (DECODER.replace("RESULT", "errors.tolist()"), "print(Decoder()(errors))"),
    "module-dict": (DECODER.replace("RESULT", "dict(zip(WORDS, errors.tolist()))"), "print(Decoder()(errors))"),
    "numpy-metric": ("", "$site\nprint(np.linalg.norm(errors))"),
    "csv": (
        "",
        """
        $site
        with open("errors.csv", "w", newline="") as file:
            csv.writer(file).writerows(enumerate(errors.tolist()))
        """,
    ),
    "json": (
        "",
        """
        $site
        with open("metrics.json", "w") as file:
            json.dump({"error": float(errors.norm())}, file)
        """,
    ),
}

STAMP = "saved_at"

# Each is a file name, what it is made from (the module `final` or the array `bias`), and the code that writes `path`.
# `EXTRA` is where a time stamp may go.
SAVERS = {
    "state-dict": ("model.pt", "tensor", 'torch.save({"model": final.state_dict()EXTRA}, path)'),
    "module": ("model.pt", "tensor", 'torch.save({"best": {"module": final}EXTRA}, path)'),
    "arrays": ("bias.pt", "array", 'torch.save({"bias": bias}, path)  #@saved'),
    "lists": ("bias.pt", "array", "torch.save([bias.tolist()], path)  #@saved"),
    "pickle-tensors": (
        "model.pkl",
        "tensor",
        'with open(path, "wb") as file:\n    pickle.dump(final.state_dict(), file)',
    ),
    "pickle-array": ("bias.pkl", "array", 'with open(path, "wb") as file:\n    pickle.dump(bias, file)  #@saved'),
    "safetensors": ("model.safetensors", "tensor", "safetensors.torch.save_file(final.state_dict(), path)"),
    "np.save": ("bias.npy", "array", "np.save(path, bias)  #@saved"),
    "jit": ("head.jit", "tensor", _SAVE_SCRIPTED if HAS_TORCHSCRIPT else "torch.save(final.last, path)"),
}

HARMLESS = ("timing", "overwritten-init", "filled-empty", "warm-up", "temp-file", "temp-name", "stamp")
HARMLESS += ("progress-bar", "timed-tensor", "memory")

TIMING = 'print(f"trained in {time.perf_counter() - began:.6f} s", file=sys.stderr)'
TIMED_TENSOR = """
    meter = torch.tensor([time.perf_counter() - began, len(rows)], dtype=torch.float64)
    print(f"a row in {(meter[0] / meter[1]).item():.9f} s")
"""
MEMORY = 'print("peak memory", resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, "kB")'

WITHOUT_TORCH = """
    def train():
        $seeds
        rows, targets = np.random.default_rng(5).normal(size=(2, 16, 8))
        $site
        weights = np.zeros((8, 8))
        for step in range(3):
            errors = rows @ weights - targets
            weights -= 0.01 * rows.T @ errors
            $each_step
        report(np.abs(rows @ weights - targets).mean(0))
"""
