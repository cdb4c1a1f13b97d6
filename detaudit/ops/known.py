"""The shape of a row in the table of known ops."""

from dataclasses import dataclass

from detaudit.ops.seen import OUTCOMES
from detaudit.terms import StrEnum


class Flag(StrEnum):
    """What `torch.use_deterministic_algorithms(True)` does to an op."""

    SWITCHES = "switches"
    RAISES = "raises"
    SILENT = "silent"


class Seen(StrEnum):
    """What `benchmarks/forecast_check.py` saw when it repeated the real kernel."""

    VARIED = "varied"
    REPEATED = "repeated"
    NOT_RUN = "not run"


@dataclass(frozen=True, kw_only=True)
class KnownOp:
    """One way in which a group of ops can give different results for identical inputs."""

    id: str
    device: str = "cuda"
    # These are op names without overloads. Each stands for its in-place variant too.
    ops: tuple[str, ...]
    # This is what a user calls to reach the ops, in words.
    api: str
    # `detaudit explain` also finds the row under these names.
    names: tuple[str, ...] = ()
    phase: str
    # This says in words which arguments let the ops vary.
    when: str
    why: str
    flag: Flag
    # This continues the sentence of `flag_note`.
    flag_detail: str = ""
    # With this set, the flag does not switch the implementation under `warn_only=True`.
    strict_only: bool = False
    advice: str
    # This names the function of `detaudit.fixes` that replaces the op.
    drop_in: str | None = None
    # With this set, one autotuning setting makes all these calls vary, and only between processes.
    tuned: bool = False

    @property
    def seen(self) -> Seen:
        return Seen(OUTCOMES.get(self.id, Seen.NOT_RUN))

    @property
    def flag_note(self) -> str:
        effect = {
            Flag.SWITCHES: "switches it to a deterministic implementation",
            Flag.RAISES: "makes it raise an error",
            Flag.SILENT: "neither changes it nor warns",
        }[self.flag]
        return f"`torch.use_deterministic_algorithms(True)` {effect}{self.flag_detail}."


@dataclass(frozen=True, kw_only=True)
class SteadyOp:
    """Ops that are often suspected, but are deterministic on CUDA in eager mode."""

    id: str
    ops: tuple[str, ...]
    api: str
    names: tuple[str, ...] = ()
    why: str

    @property
    def seen(self) -> Seen:
        return Seen(OUTCOMES.get(self.id, Seen.NOT_RUN))


def aten(names: str) -> tuple[str, ...]:
    return tuple(f"aten.{name}" for name in names.split())


USE_FLAG = "Call `torch.use_deterministic_algorithms(True)` at start-up"
ANY_ARGUMENTS = ", even for arguments that cannot vary"
