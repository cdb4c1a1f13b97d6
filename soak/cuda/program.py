"""Writes out a program that trains on the device. Its data, outputs, saves and start are those of the host's series."""

from dataclasses import replace

from soak import program as host
from soak.cuda import parts
from soak.cuda.faults import DEVICE_NEVER_SEEDED
from soak.cuda.recipe import CAPTURED, DeviceRecipe, choose
from soak.program import Program, site
from soak.source import fill, when

# A graph needs batches of one size.
BATCH_SIZE = 4
# Torch warns of a failed allocation, with the time and the free memory.
ALLOCATOR_LABELS = (r"(?<=\[W)\d+ [\d:.]+", r"(?<=free: )\d+")

TRAIN = """
    def train():
        $start_clock
        $early_model
        $seeds
        rows, targets = load()
        $batches
        $model
        parameters = list(model.to(DEVICE).parameters())
        $second_model
        $optimizer
        $scaler
        $side
        $staging
        $warm_up

        def learn(x, y):
            $forward
            $before_backward
            $loss
            $backward
            $after_backward
            $update
            return loss.detach()

        $capture
        $resume
        $loop
            $skip
            $copy
            $caught
            $site
            $learn
            $each_step
        $stop_clock
        publish(model.eval(), rows.to(DEVICE), targets.to(DEVICE))
"""

WARM_UP = """
    with torch.no_grad():
        model.eval()(torch.from_numpy(np.random.default_rng().random((2, 8), dtype=np.float32)).to(DEVICE))
    model.train()
"""


def generate(seed: int, number: int) -> Program:
    return write(number, choose(seed, number))


def write(number: int, recipe: DeviceRecipe) -> Program:
    blocks = [
        'DEVICE = "cuda"',
        net(recipe),
        *host.data(recipe),
        *training(recipe),
        *host.publishing(recipe, to_host=".cpu()"),
        *host.starting(recipe),
    ]
    program = host.assemble(number, recipe, blocks)
    of_allocator = ALLOCATOR_LABELS if recipe.caught == "memory" else ()
    labels = replace(program.labels, patterns=program.labels.patterns + of_allocator)
    return replace(program, labels=labels, uses_device=True, late=recipe.late)


def net(recipe: DeviceRecipe) -> str:
    # A fault acts on float32, so that autocast changes neither its types nor its size.
    text = host.net(recipe).replace("x = x.tanh()", "x = x.float().tanh()")
    text = text.replace("return self.last(x)", "return self.last(x).float()")
    return text.replace("self.middle(x)  #@draw", "self.middle(x)  #@draw#@device-draw")


def training(recipe: DeviceRecipe) -> list[str]:
    definitions, slots = host.training_slots(recipe)
    second_model = when(slots["second_model"], f"$made\n{recipe.models}.to(DEVICE)", made=slots["second_model"])
    seeds_host_only = recipe.faults.get("setup") == DEVICE_NEVER_SEEDED
    staging, copy = parts.COPIES[recipe.copy]
    capture, learn = parts.GRAPHS.get(recipe.graph or "", ("", "loss = learn(x, y)"))
    slots |= {
        "seeds": slots["seeds"] + "\ntorch.default_generator.manual_seed(0)" * seeds_host_only,
        "batches": host.batches(recipe, BATCH_SIZE, ", pin_memory=True" * (recipe.copy == "pinned-loader")),
        "second_model": second_model,
        "optimizer": parts.OPTIMIZERS.get(recipe.update or "", ""),
        "scaler": parts.SCALERS.get(recipe.scaler or "", ""),
        "side": when(recipe.side, "side = torch.cuda.Stream()"),
        "staging": staging,
        "warm_up": when("warm-up" in recipe.harmless, WARM_UP),
        "forward": aside(recipe, "forward", parts.FORWARD_ASIDE, forward(recipe)),
        "backward": "scaler.scale(loss).backward()" if recipe.scaler else "loss.backward()",
        "capture": fill(capture, site=site(recipe, "captured", "x"), graphed=autocast(recipe, parts.GRAPHED)),
        "copy": aside(recipe, "copy", parts.COPY_ASIDE, fill(copy)),
        "caught": fill(parts.CAUGHT.get(recipe.caught or "", "")),
        "site": site(recipe, "batch", "x"),
        "learn": fill(learn),
    }
    if recipe.scaler:
        slots["update"] = "scaler.step(optimizer)\nscaler.update()\noptimizer.zero_grad()"
    if recipe.prints_loss:
        slots["each_step"] = fill(parts.LOSS_READS[recipe.loss_read])
    return [*definitions, fill(TRAIN, **slots)]


def forward(recipe: DeviceRecipe) -> str:
    if recipe.graph == "callable":
        # A hook on this output runs in the backward of the graph, whose forward call is here.
        call = "output = graphed(x)" + "  #@backward" * (recipe.gradient == "hook")
    elif recipe.recomputes:
        call = "output = checkpointing.checkpoint(model, x, use_reentrant=False)"
    else:
        call = "output = model(x)"
    return autocast(recipe, call)


def autocast(recipe: DeviceRecipe, code: str) -> str:
    context = parts.AUTOCAST[recipe.precision]
    caches = "forward" not in CAPTURED[recipe.graph]  # a graph must cast the weights anew at each replay
    return fill(f"with {context.replace('CACHES', str(caches))}:\n    $code", code=code) if context else code


def aside(recipe: DeviceRecipe, task: str, template: str, work: str) -> str:
    """The code `work`, on the side stream if that has this task."""
    if recipe.side != task:
        return work
    return fill(template.replace("ENTRY", parts.ENTRIES[recipe.entry]), work=work)
