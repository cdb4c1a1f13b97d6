"""What the auditor asks of one run. It travels to the audited process as JSON."""

import json
from dataclasses import asdict, dataclass
from enum import StrEnum
from typing import Self

from detaudit.terms import Tolerance
from detaudit.trace.events import Seeding, Site, line_of

PLAN_VARIABLE = "DETAUDIT_PLAN"
OUTPUTS = -1  # the slot that stands for all of an op's outputs


class Depth(StrEnum):
    LAYERS = "layers"
    OPS = "ops"


class HoldKind(StrEnum):
    OUTPUTS = "outputs"  # equal inputs at this place give the outputs that they gave first
    VALUES = "values"  # these values, written unseen, are pinned where they are first seen
    FILL = "fill"  # this allocation is filled with zeros
    SEED = "seed"
    DRAWS = "draws"  # this place draws from a seeded generator of its own, and leaves the shared one as it is
    HASH_SEED = "hash-seed"
    TENSOR_HASH = "tensor-hash"  # tensors and modules hash by order of use, not by address
    SERIAL = "serial"  # the program's threads run one after another
    IN_ORDER = "in-order"  # this DataLoader hands out its batches in order
    FILES = "files"  # each run starts from the files that there were before the audit


@dataclass(frozen=True, order=True)
class Hold:
    """One way of keeping an origin fixed."""

    kind: HoldKind
    place: str = ""
    number: int = 0  # the slot of a value, or a hash seed

    @property
    def needs_ops(self) -> bool:
        on_ops = (HoldKind.OUTPUTS, HoldKind.VALUES, HoldKind.FILL, HoldKind.DRAWS)
        return self.kind in on_ops or self.place.startswith("draw ")


def seed_place(seeding: Seeding) -> str:
    """The place of a hold on a seeding call, or on the start of the process if there was none."""
    return f"{seeding.call or seeding.family} {line_of(seeding.stack) or 'start'}"


def draw_place(site: Site) -> str:
    """The place of a hold on a torch generator whose seeding was not seen: its first draw."""
    return f"draw {site.place}"


class Keep(StrEnum):
    """Which results the first run stores, for later runs to measure themselves against."""

    FINAL = "final"  # only the end of an attack
    SAMPLED = "sampled"
    ALL = "all"


@dataclass(frozen=True, kw_only=True)
class Plan:
    folder: str = ""  # for this run's traces
    store: str = ""  # for values shared between runs
    run: int = 0
    depth: Depth = Depth.LAYERS
    provoke: bool = False  # repeat ops that may race, and fill memory that nothing has written
    holds: tuple[Hold, ...] = ()
    remedies: tuple[str, ...] = ()  # Python code
    keep_files: bool = False  # every run finds the files of the run before it, the first too
    trial: bool = False  # the holds and remedies are a fix under trial
    keep: Keep = Keep.FINAL
    keep_step: int | None = None  # the step at which the values of `keep_layers` are stored
    keep_layers: tuple[tuple[str, str], ...] = ()  # module and phase
    tolerance: Tolerance | None = None
    forecast: bool = False
    redirect: bool = False  # send calls meant for CUDA to the CPU, where there is no GPU
    repro: bool = False
    portable: bool = False  # fingerprints that are the same on every device
    filler: int = 0  # with `run`, picks the value for unwritten memory
    find_models: bool = False  # name any module that is called, not only those of one given model
    reload: bool = True
    one_process: bool = False  # even if the workload is otherwise fresh
    script: bool = False  # steps, phases and results are inferred
    steps: int | None = None
    step_on: str | None = None
    user_paths: tuple[str, ...] = ()  # counted as the user's own code even where installed

    def dumps(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def loads(cls, text: str) -> Self:
        fields = json.loads(text)
        fields.update(
            depth=Depth(fields["depth"]),
            keep=Keep(fields["keep"]),
            holds=tuple(Hold(HoldKind(h["kind"]), h["place"], h["number"]) for h in fields["holds"]),
            remedies=tuple(fields["remedies"]),
            keep_layers=tuple(map(tuple, fields["keep_layers"])),
            tolerance=fields["tolerance"] and Tolerance(**fields["tolerance"]),
            user_paths=tuple(fields["user_paths"]),
        )
        return cls(**fields)
