"""Writes out the program for a recipe, and works out the lines on which each fault may be reported."""

from collections import defaultdict
from dataclasses import dataclass, field

from soak import parts
from soak.faults import NUMPY, OUTSIDE, PYTHON, TORCH, Fault, Kind
from soak.recipe import Recipe, RecipeWithoutTorch, choose
from soak.reporters import TRAINING_LABELS
from soak.source import fill, finish, when

FILE = "train.py"

CONSTANTS = {
    "WORDS": ["ant", "bee", "crow", "deer", "eel", "frog", "goat", "hare"],
    "CURVES": ["sin", "cos", "tanh", "sigmoid", "exp2", "neg", "abs", "sinc"],
}

NET = """
    class Gate(nn.Module):
        $heads
        def forward(self, x):  #@forward-boundary
            x = x.tanh()
            $site
            return x * x.sigmoid()


    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first = nn.Linear(8, 8)  #@draw
            self.gate = Gate()
            $middle
            self.last = nn.Linear(8, 8)  #@draw

        def forward(self, x):
            x = self.gate(self.first(x))
            $call_middle
            $call_last
"""

HEADS = """
    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleDict({word: nn.Linear(8, 8) for word in WORDS})  #@draw
"""

LOAD = """
    def augment(rows):
        $site
        return rows.tanh()


    def load():
        $rows
        $cache
        $augment
        $temp_file
        $filled_empty
        return rows, targets
"""

TEMP_FILE = """
    with tempfile.NamedTemporaryFile(suffix=".pt") as spill:
        torch.save(targets, spill.name)
        targets = torch.load(spill.name)
"""

FILLED_EMPTY = """
    buffer = torch.empty(16, 8)
    buffer[:8] = targets[8:]
    buffer[8:] = targets[:8]
    targets = buffer
"""

TRAIN = """
    def train():
        $start_clock
        $early_model
        $seeds
        rows, targets = load()
        $shard
        $batches
        $model
        parameters = list(model.parameters())
        $second_model
        $optimizer
        $warm_up
        $resume
        $loop
            $skip
            output = model(x)
            $before_backward
            $loss
            loss.backward()
            $after_backward
            $reduce
            $update
            $each_step
        $stop_clock
        $publish
"""

WARM_UP = """
    with torch.no_grad():
        model.eval()(torch.from_numpy(np.random.default_rng().random((2, 8), dtype=np.float32)))
    model.train()
"""

UPDATE = """
    with torch.no_grad():
        for parameter in parameters:
            parameter -= 0.1 * parameter.grad
            parameter.grad = None
"""

RESUME = """
    start = 0
    if os.path.exists("checkpoint.pt"):
        checkpoint = torch.load("checkpoint.pt")
        model.load_state_dict(checkpoint["model"])
        $critic
        start = checkpoint["step"]
"""

EVALUATE = """
    def predict(rows):
        with torch.no_grad():
            return model(rows)

    $predict
    errors = (outputs - targets).abs().mean(0)
    $output
"""


@dataclass(frozen=True)
class Labels:
    """Where the generator has put times, process ids and the names of runs."""

    patterns: tuple[str, ...] = ()  # regular expressions
    keys: tuple[str, ...] = ()  # of saved dictionaries and tables


@dataclass(frozen=True)
class Program:
    number: int
    parts: str
    source: str
    faults: tuple[Fault, ...]
    cached: bool
    labels: Labels = field(default_factory=Labels)
    uses_device: bool = False
    late: bool = False  # whether the simulated runtime puts work off during the audit

    @property
    def imports_torch(self) -> bool:
        return "import torch" in self.source

    def listing(self) -> str:
        """The source, then comments that say what was planted; it runs as it is, with the same line numbers."""
        notes = [f"program {self.number}: {self.parts}"]
        notes += [f"{fault}: lines {sorted(fault.lines)}, causes {sorted(fault.causes)}" for fault in self.faults]
        return self.source + "\n" + "".join(f"# {note}\n" for note in notes)


def generate(seed: int, number: int) -> Program:
    return write(number, choose(seed, number))


def write(number: int, recipe: Recipe) -> Program:
    if isinstance(recipe, RecipeWithoutTorch):
        return assemble(number, recipe, [without_torch(recipe), report(recipe), *starting(recipe)])
    blocks = [net(recipe), *data(recipe), *training(recipe), *publishing(recipe), *starting(recipe)]
    return assemble(number, recipe, blocks)


def assemble(number: int, recipe: Recipe, blocks: list[str]) -> Program:
    constants = [f"{name} = {value}".replace("'", '"') for name, value in CONSTANTS.items() if name in "".join(blocks)]
    source, tagged = finish(["\n".join(constants), *blocks])
    faults = tuple(locate(stage, kind, tagged) for stage, kind in recipe.faults.items())
    return Program(number, str(recipe), source, faults, recipe.cache is not None, labels(recipe))


def labels(recipe: Recipe) -> Labels:
    patterns = [pattern for name, pattern in TRAINING_LABELS.items() if name in recipe.harmless]
    keys = [parts.STAMP] if "stamp" in recipe.harmless else []
    if recipe.reporting:
        patterns += recipe.reporting.labels
        keys.append(recipe.reporting.label_column)
    return Labels(tuple(patterns), tuple(keys))


def locate(stage: str, kind: Kind, tagged: defaultdict[str, set[int]]) -> Fault:
    lines = tagged[kind.draws] if kind.form == "seed" else tagged[f"{stage}-fault"] | tagged[stage]
    if "extension" in kind.causes:
        lines |= tagged[f"{stage}-boundary"]  # the documented place of a write that torch cannot see
    # What goes straight into a cache or a saved model may be called an outside input.
    is_stored = stage in ("cache", "saved") and kind.form in ("array", "words")
    causes = kind.causes + (OUTSIDE if is_stored else ())
    spoiled = tagged[kind.draws] if kind.shares == TORCH else set()
    return Fault(kind.name, stage, frozenset(lines), frozenset(causes), frozenset(spoiled))


def site(recipe: Recipe, stage: str, variable: str) -> str:
    """The fault or the twin in this stage, if there is one, acting on `variable`."""
    if stage in recipe.faults:
        return fill(recipe.faults[stage].faulty.format(v=variable).replace("#@here", f"#@{stage}-fault"))
    if twin := recipe.twins.get(stage):
        return fill(twin.twin.format(v=variable).replace("#@here", ""))
    return ""


def call(recipe: Recipe, task: str, out: str) -> str:
    text = parts.POOLS[recipe.place] if recipe.pooled == task else "{out} = {task}({rows})"
    return fill(text.format(task=task, rows="rows", out=out))


def on_first_rank(recipe: Recipe, code: str) -> str:
    return fill("if dist.get_rank() == 0:\n    $code", code=code) if code and recipe.place == "ranks" else code


def stamp(recipe: Recipe) -> str:
    return f', "{parts.STAMP}": time.time()' if "stamp" in recipe.harmless else ""


def net(recipe: Recipe) -> str:
    code = site(recipe, "forward", "x")
    return fill(
        NET,
        heads=fill(HEADS) + "\n\n" if "self.heads" in code else "",
        site=code,
        middle=f"self.middle = {recipe.layer}",
        call_middle="x = self.middle(x)" + "  #@draw" * ("Dropout" in recipe.layer),
        # A hook runs in the backward of this op, and a backward op is reported at its forward call.
        call_last="return self.last(x)" + "  #@backward" * (recipe.gradient == "hook"),
    )


def data(recipe: Recipe) -> list[str]:
    make, read = parts.CACHES.get(recipe.cache or "", ("", ""))
    made = fill(make, site=site(recipe, "cache", "words" if recipe.cache == "vocabulary" else "features"))
    return [
        when(recipe.workers is not None, parts.DATASET, site=site(recipe, "sample", "row")),
        when(made, "def prepare():\n    $made", made=made),
        fill(
            LOAD,
            site=site(recipe, "data", "rows"),
            rows=fill(parts.ROWS[recipe.rows]),
            cache=fill(read),
            augment=call(recipe, "augment", "rows"),
            temp_file=when("temp-file" in recipe.harmless, TEMP_FILE),
            filled_empty=when("filled-empty" in recipe.harmless, FILLED_EMPTY),
        ),
    ]


def seeds(recipe: Recipe) -> str:
    lines = {TORCH: "torch.manual_seed(0)", NUMPY: "np.random.seed(0)", PYTHON: "random.seed(0)"}
    unseeded = {TORCH: "setup" in recipe.faults, NUMPY: recipe.spoils(NUMPY), PYTHON: recipe.spoils(PYTHON)}
    if isinstance(recipe, RecipeWithoutTorch):
        del lines[TORCH]
    return "\n".join(line for generator, line in lines.items() if not unseeded[generator])


def without_torch(recipe: Recipe) -> str:
    each_step = when(recipe.prints_loss, "print(step, np.square(errors).mean())")
    return fill(parts.WITHOUT_TORCH, seeds=seeds(recipe), site=site(recipe, "data", "rows"), each_step=each_step)


def batches(recipe: Recipe, size: int, more_options: str = "") -> str:
    if recipe.workers is None:
        return f"batches = zip(rows.split({size}), targets.split({size}))"
    options = f"batch_size={size}, shuffle={recipe.shuffle}, num_workers={recipe.workers}"
    forked = ', multiprocessing_context="fork"' if recipe.workers else ""
    return (
        f"pairs = Pairs(rows, targets)\nbatches = torch.utils.data.DataLoader(pairs, {options}{forked}{more_options})"
    )


def training(recipe: Recipe) -> list[str]:
    definitions, slots = training_slots(recipe)
    return [*definitions, fill(TRAIN, **slots)]


def training_slots(recipe: Recipe) -> tuple[list[str], dict[str, str]]:
    """The definitions that training needs, and the code for each slot of its template."""
    second_class, second_model, loss = parts.MODELS[recipe.models]
    gradient = site(recipe, "backward", "grad")
    gradient_class, before, after = (when(gradient, text, site=gradient) for text in parts.GRADIENTS[recipe.gradient])
    ranks, resumes, critic = recipe.place == "ranks", recipe.cache == "checkpoint", recipe.models == "critic"
    timed = "timing" in recipe.harmless or "timed-tensor" in recipe.harmless
    overwritten = "overwritten-init" in recipe.harmless
    looped = "tqdm.tqdm(batches)" if "progress-bar" in recipe.harmless else "batches"
    state = '"model": model.state_dict(), ' + '"critic": critic.state_dict(), ' * critic + '"step": step + 1'
    save = when(resumes, f'torch.save({{{state}{stamp(recipe)}}}, "checkpoint.pt")')
    slots = {
        "start_clock": when(timed, "began = time.perf_counter()"),
        "early_model": when(overwritten, "model = Net()"),
        "seeds": seeds(recipe),
        "shard": when(ranks, "rows, targets = rows[dist.get_rank() :: 2], targets[dist.get_rank() :: 2]"),
        "batches": batches(recipe, 4 if ranks else 6),
        "model": "model.load_state_dict(Net().state_dict())" if overwritten else "model = Net()",
        "second_model": second_model,
        "optimizer": when(recipe.optimizer, "optimizer = torch.optim.SGD(parameters, lr=0.1)"),
        "warm_up": when("warm-up" in recipe.harmless, WARM_UP),
        "resume": when(resumes, RESUME, critic=when(critic, 'critic.load_state_dict(checkpoint["critic"])')),
        "loop": f"for step, (x, y) in enumerate({looped}):" + "  #@draw" * (recipe.workers is not None),
        "skip": when(resumes, "if step < start:\n    continue"),
        "before_backward": before,
        "loss": loss,
        "after_backward": after,
        "reduce": when(ranks, "for parameter in parameters:\n    dist.all_reduce(parameter.grad)"),
        "update": "optimizer.step()\noptimizer.zero_grad()" if recipe.optimizer else fill(UPDATE),
        "each_step": on_first_rank(recipe, save or when(recipe.prints_loss, "print(step, loss.item())")),
        "stop_clock": measurements(recipe),
        "publish": on_first_rank(recipe, "publish(model.eval(), rows, targets)"),
    }
    return [fill(second_class), gradient_class], slots


def measurements(recipe: Recipe) -> str:
    timing = when("timing" in recipe.harmless, parts.TIMING)
    return fill(
        "$timing\n$wait\n$timed_tensor\n$memory",
        timing=timing,
        # Both ranks print their time, and neither line may land in the middle of a progress bar.
        wait=when(timing and recipe.place == "ranks", "dist.barrier()"),
        timed_tensor=on_first_rank(recipe, when("timed-tensor" in recipe.harmless, parts.TIMED_TENSOR)),
        memory=on_first_rank(recipe, when("memory" in recipe.harmless, parts.MEMORY)),
    )


def report(recipe: Recipe) -> str:
    if recipe.reporting is None:
        return ""
    return recipe.reporting.definition(site(recipe, "scores", "scores"), site(recipe, "shell", ""))


def publishing(recipe: Recipe, to_host: str = "") -> list[str]:
    """`to_host` is the call that brings a parameter to where NumPy can read it."""
    metric = site(recipe, "metric", "errors")
    decoder, output = (fill(text, site=metric) for text in parts.OUTPUTS.get(recipe.output or "", ("", "")))
    final = site(recipe, "final", "bias")
    publish = fill(
        "def publish(model, rows, targets):\n    $final\n    $evaluate\n    $save\n    $report",
        final=when(final, "bias = model.last.bias.detach()\n$site\nmodel.last.bias.data.copy_(bias)", site=final),
        evaluate=when(output, EVALUATE, predict=call(recipe, "predict", "outputs"), output=output),
        save=saving(recipe, recipe.saver, to_host) if recipe.saver else "",
        report=when(recipe.reporting, f"report(model.last.bias.detach(){to_host}.numpy().astype(float))"),
    )
    return [decoder, report(recipe), publish]


def saving(recipe: Recipe, saver: str, to_host: str) -> str:
    name, form, write = parts.SAVERS[saver]
    code = site(recipe, "saved", "bias")
    if form == "array":
        value = fill(f"bias = model.last.bias.detach(){to_host}.numpy()\n$site", site=code)
    else:
        edit = when(code, "bias = final.last.bias.detach()\n$site\nfinal.last.bias = nn.Parameter(bias)", site=code)
        value = fill("final = copy.deepcopy(model)\n$edit", edit=edit)
    renamed = "temp-name" in recipe.harmless
    return fill(
        "$value\n$path\n$write\n$rename",
        value=value,
        path=f'path = f"part-{{os.getpid()}}-{name}"' if renamed else f'path = "{name}"',
        write=write.replace("EXTRA", stamp(recipe)),
        rename=when(renamed, f'os.replace(path, "{name}")'),
    )


def starting(recipe: Recipe) -> list[str]:
    definition, start = parts.STARTS.get(recipe.place, ("", "train()"))
    prepare = when(recipe.cache in parts.CACHES, "prepare()")
    main = fill('if __name__ == "__main__":\n    $prepare\n    $start', prepare=prepare, start=fill(start))
    return [fill(definition), main]
