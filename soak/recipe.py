"""Chooses the parts of a program, and the faults and twins to plant in it, from a seed."""

import random
from dataclasses import dataclass, field, replace
from typing import TypeVar

from soak import parts
from soak.faults import CLOCK_READINGS, HASH_SEED, KINDS, NUMPY, PYTHON, Kind
from soak.reporters import PLOTS
from soak.reporting import Reporting, choose_reporting

T = TypeVar("T")

# Weights. New interpreters, ranks and torch.optim are rare because each adds seconds to every launch.
PLACES = {
    "main": 24,
    "helper-thread": 10,
    "thread": 10,
    "thread-map": 10,
    "thread-completed": 10,
    "fork": 8,
    "fork-named": 8,
    "process-pool": 8,
    "spawn": 2,
    "subprocess": 4,
    "ranks": 6,
}
OPTIMIZER_SHARE = 0.08
REPORTING_SHARE = 0.6
WITHOUT_TORCH_SHARE = 0.15
CACHES = {None: 64, "torch": 9, "numpy": 8, "vocabulary": 8, "checkpoint": 11}
FAULT_COUNTS = {0: 45, 1: 40, 2: 15}
# A stage that few programs have weighs more where it exists.
STAGES = {
    "setup": 1,
    "data": 3,
    "sample": 4,
    "cache": 10,
    "forward": 4,
    "backward": 3,
    "final": 2,
    "saved": 4,
    "metric": 3,
    "batch": 4,
    "captured": 10,
    "scores": 12,
    "shell": 10,
}
# A fault in these reaches no model.
AFTER_THE_MODEL = ("metric", "saved")


@dataclass
class Recipe:
    rows: str
    workers: int | None  # None: no DataLoader
    shuffle: bool
    place: str
    pooled: str | None  # the function that a pool runs
    cache: str | None
    models: str
    layer: str
    gradient: str
    optimizer: bool
    prints_loss: bool
    output: str | None
    saver: str | None
    harmless: list[str]
    reporting: Reporting | None
    faults: dict[str, Kind] = field(default_factory=dict)  # by stage
    twins: dict[str, Kind] = field(default_factory=dict)

    def __str__(self) -> str:
        words = [
            self.rows,
            self.workers is not None and f"loader({self.workers}{', shuffled' * self.shuffle})",
            self.place,
            self.cache and f"cache:{self.cache}",
            self.models != "one" and self.models,
            self.optimizer and "optim",
            self.output and f"out:{self.output}",
            self.saver and f"save:{self.saver}",
            self.reporting and str(self.reporting),
            *self.harmless,
        ]
        return " ".join(word for word in words if word)

    def spoils(self, shared: str | None) -> bool:
        return shared is not None and any(kind.shares == shared for kind in self.faults.values())

    def forms(self) -> dict[str, tuple[str, ...]]:
        """The stages that this program has, and the forms of fault that fit each."""
        forms = dict.fromkeys(["data", "backward", "final"], ("tensor",))
        forms |= {"setup": ("seed",), "forward": ("tensor", "layers")}
        if self.workers is not None:
            forms["sample"] = ("tensor",)
        if self.cache in parts.CACHES:
            forms["cache"] = ({"torch": "tensor", "numpy": "array", "vocabulary": "words"}[self.cache],)
        if self.saver:
            forms["saved"] = (parts.SAVERS[self.saver][1],)
        if self.output:
            forms["metric"] = ("tensor",)
        return forms | self.forms_in_report()

    def forms_in_report(self) -> dict[str, tuple[str, ...]]:
        forms = {}
        if self.reporting:
            forms["scores"] = ("array", "scores")
        if self.reporting and self.reporting.shell:
            forms["shell"] = ("shell",)
        return forms

    def kinds(self, stage: str) -> list[Kind]:
        """The kinds whose code can run in this stage, whatever their form."""
        return list(KINDS)

    def fitting(self, stage: str) -> list[Kind]:
        forms = self.forms()[stage]
        return [kind for kind in self.kinds(stage) if kind.form in forms and not self.spoils(kind.shares)]

    def fires(self, stage: str, kind: Kind) -> bool:
        if stage in AFTER_THE_MODEL and kind.name in CLOCK_READINGS:
            return False
        # A DataLoader seeds these two generators in its workers.
        return not (stage == "sample" and self.workers and kind.shares in (NUMPY, PYTHON))

    def repeats(self, stage: str, kind: Kind) -> bool:
        if kind.shares in (None, HASH_SEED):
            return bool(kind.twin)
        # A global generator is in the same state only after the seeding, outside pools, and before any skipped work.
        return stage == "scores" or (stage == "data" and self.pooled != "augment")


class RecipeWithoutTorch(Recipe):
    """A program that fits its model with NumPy. Of the parts, it has only the printed loss and the report."""

    def __str__(self) -> str:
        return f"no-torch {self.reporting}"

    def forms(self) -> dict[str, tuple[str, ...]]:
        return {"data": ("array", "scores")} | self.forms_in_report()


def choose(seed: int, number: int) -> Recipe:
    dice = random.Random(f"{seed}:{number}")
    recipe = choose_parts(dice)
    if dice.random() < WITHOUT_TORCH_SHARE:
        reporting = choose_reporting(dice, without=["tensorboard"], appends=True)
        bare = replace(recipe, place="main", pooled=None, cache=None, harmless=[], reporting=reporting)
        recipe = RecipeWithoutTorch(**vars(bare))
    plant(dice, recipe)
    return recipe


def plant(dice: random.Random, recipe: Recipe) -> None:
    count = weighted(dice, FAULT_COUNTS)
    while len(recipe.faults) < count:
        stage = weighted(dice, {stage: STAGES[stage] for stage in recipe.forms() if stage not in recipe.faults})
        if kinds := [kind for kind in recipe.fitting(stage) if recipe.fires(stage, kind)]:
            recipe.faults[stage] = weighted(dice, {kind: kind.weight for kind in kinds})
    for stage in recipe.forms():
        kinds = [kind for kind in recipe.fitting(stage) if recipe.repeats(stage, kind)]
        if kinds and stage not in recipe.faults and dice.random() < 0.25:
            recipe.twins[stage] = dice.choice(kinds)


def weighted(dice: random.Random, weights: dict[T, int]) -> T:
    return dice.choices(list(weights), list(weights.values()))[0]


def choose_parts(dice: random.Random) -> Recipe:
    place, cache = weighted(dice, PLACES), weighted(dice, CACHES)
    workers = dice.choice([None, None, None, 0, 2])
    if workers and place == "helper-thread":
        workers = 0  # a fork beside a running thread can deadlock
    has_output, has_saver = weighted(dice, {(True, False): 35, (False, True): 20, (True, True): 45})
    pooled = None
    if place in parts.POOLS:
        pooled = dice.choice(["augment", "predict"]) if has_output and place != "process-pool" else "augment"
    saver = dice.choice(list(parts.SAVERS)) if has_saver else None
    fits = {
        "temp-name": has_saver,
        "progress-bar": place != "ranks",  # two bars would draw over each other
        "stamp": cache == "checkpoint" or (saver is not None and "EXTRA" in parts.SAVERS[saver][2]),
    }
    # The subprocess lacks the variable that keeps the cache of fonts out of the home folder.
    # A program with a cache is run again in its folder, where a log that is added to would grow.
    reporting = choose_reporting(dice, without=PLOTS if place == "subprocess" else (), appends=cache is None)
    return Recipe(
        rows=dice.choice(list(parts.ROWS)),
        workers=workers,
        shuffle=dice.random() < 0.5,
        place=place,
        pooled=pooled,
        cache=cache,
        models=weighted(dice, {"one": 3, "teacher": 1, "critic": 1}),
        layer=dice.choice(["nn.Identity()", "nn.Dropout(0.1)", "nn.LayerNorm(8)", "nn.BatchNorm1d(8)"]),
        gradient=dice.choice(list(parts.GRADIENTS)),
        optimizer=dice.random() < OPTIMIZER_SHARE,
        # A resumed run skips its steps, and must still print the same.
        prints_loss=dice.random() < 0.3 and cache != "checkpoint",
        output=dice.choice(list(parts.OUTPUTS)) if has_output else None,
        saver=saver,
        harmless=[
            name
            for name in parts.HARMLESS
            if fits.get(name, True) and dice.random() < (0.5 if name == "stamp" else 0.2)
        ],
        reporting=reporting if dice.random() < REPORTING_SHARE else None,
    )
