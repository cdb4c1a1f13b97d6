"""Chooses the parts of a program on the device, and says which faults fit them."""

import random
from dataclasses import dataclass, replace

from soak.cuda import parts
from soak.cuda.faults import CAPTURABLE, DEVICE_KINDS, DEVICE_NEVER_SEEDED, DEVICE_RESEEDED, NEEDS_FLOAT32, for_device
from soak.faults import KINDS, Kind
from soak.recipe import Recipe, choose_parts, plant, weighted

# Ranks need a second device, and the subprocess drops the variables that load the simulated runtime.
HOST_PLACES = ("ranks", "subprocess")
# NumPy cannot read a tensor on the device.
HOST_OUTPUTS = ("numpy-metric",)
HOST_STAGES = ("data", "sample", "cache", "scores", "shell")

# One program in so many has the next of the device's faults, so that a short series misses none.
ROTATION = 5

PRECISIONS = {"float32": 5, "float16": 3, "bfloat16": 2}
GRAPHS = {None: 64, "filter": 10, "callable": 10, "step": 16}
SIDES = {None: 2, "copy": 1, "forward": 1}
OPTIMIZER_SHARE = 0.2
# The stages whose code runs during the capture of each graph.
CAPTURED = {None: (), "filter": ("captured",), "callable": ("forward",), "step": ("forward", "backward")}


@dataclass(kw_only=True)
class DeviceRecipe(Recipe):
    precision: str
    scaler: str | None
    update: str | None  # the optimizer, if there is one
    copy: str
    side: str | None  # what runs on a side stream
    entry: str  # how that stream is entered
    graph: str | None
    caught: str | None
    recomputes: bool
    loss_read: str
    late: bool  # whether the simulated runtime puts work off during the audit

    def __str__(self) -> str:
        words = [
            super().__str__(),
            self.precision,
            self.scaler,
            self.update,
            f"copy:{self.copy}",
            self.side and f"side:{self.side}:{self.entry}",
            self.graph and f"graph:{self.graph}",
            self.caught and f"caught:{self.caught}",
            self.recomputes and "recompute",
            self.prints_loss and f"loss:{self.loss_read}",
            self.late and "late",
        ]
        return " ".join(word for word in words if word)

    def forms(self) -> dict[str, tuple[str, ...]]:
        forms = super().forms() | {"batch": ("tensor",)}
        if self.graph == "filter":
            forms["captured"] = ("tensor",)
        on_device = [stage for stage in forms if stage not in HOST_STAGES and "tensor" in forms[stage]]
        return forms | {stage: (*forms[stage], "device") for stage in on_device}

    def kinds(self, stage: str) -> list[Kind]:
        kinds = [kind for kind in (*KINDS, *DEVICE_KINDS) if self._allows(stage, kind)]
        return kinds if stage in HOST_STAGES else [for_device(kind) for kind in kinds]

    def repeats(self, stage: str, kind: Kind) -> bool:
        # Only the training loop draws from the device's generator in a fixed order.
        return stage == "batch" if kind == DEVICE_RESEEDED else super().repeats(stage, kind)

    def _allows(self, stage: str, kind: Kind) -> bool:
        if kind == DEVICE_NEVER_SEEDED and "Dropout" not in self.layer:
            return False
        if stage in CAPTURED[self.graph] and kind.name not in CAPTURABLE:
            return False
        return self.precision == "float32" or kind.name not in NEEDS_FLOAT32


def choose(seed: int, number: int) -> DeviceRecipe:
    dice = random.Random(f"cuda:{seed}:{number}")
    turn, rest = divmod(number, ROTATION)
    required = [] if rest else [DEVICE_KINDS[turn % len(DEVICE_KINDS)]]
    while True:
        recipe = choose_device_parts(dice, choose_host_parts(dice))
        plant(dice, recipe)
        if all(kind in recipe.faults.values() for kind in required):
            return recipe


def choose_host_parts(dice: random.Random) -> Recipe:
    while True:
        recipe = choose_parts(dice)
        if recipe.place not in HOST_PLACES and recipe.output not in HOST_OUTPUTS:
            return recipe


def choose_device_parts(dice: random.Random, host: Recipe) -> DeviceRecipe:
    graph, precision = weighted(dice, GRAPHS), weighted(dice, PRECISIONS)
    if graph == "step" and precision == "float16":
        precision = "bfloat16"  # a scaler's step waits for the device, which a capture forbids
    is_scaled = precision == "float16"
    has_optimizer = is_scaled or dice.random() < OPTIMIZER_SHARE
    captures_model = "forward" in CAPTURED[graph]
    copies = dict.fromkeys(parts.COPIES, 1) | {"pinned-loader": 0 if host.workers is None else 5}
    return DeviceRecipe(
        **vars(replace(host, optimizer=has_optimizer)),
        precision=precision,
        scaler=dice.choice(list(parts.SCALERS)) if is_scaled else None,
        update=dice.choice(list(parts.OPTIMIZERS)) if has_optimizer else None,
        copy=weighted(dice, copies),
        side=weighted(dice, SIDES),
        entry=dice.choice(list(parts.ENTRIES)),
        graph=graph,
        caught=dice.choice(list(parts.CAUGHT)) if dice.random() < 0.4 else None,
        recomputes=not captures_model and dice.random() < 0.35,
        loss_read=dice.choice(list(parts.LOSS_READS)),
        late=dice.random() < 0.5,
    )
