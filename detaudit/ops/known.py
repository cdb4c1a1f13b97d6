"""The form of a row in the table of known ops, and the phrases that several files of rows share."""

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


_FLAG_EFFECTS = {
    Flag.SWITCHES: "switches it to a deterministic implementation",
    Flag.RAISES: "makes it raise an error",
    Flag.SILENT: "neither changes it nor warns",
}


@dataclass(frozen=True, kw_only=True)
class OpRow:
    """What every row has, whether its ops can vary or not."""

    id: str
    # These are op names without overloads. Each stands for its in-place variant too.
    ops: tuple[str, ...]
    # This is what a user calls to reach the ops, in words.
    api: str
    # `detaudit explain` also finds the row under these names.
    names: tuple[str, ...] = ()
    # This says why the ops vary, or why they do not.
    why: str

    @property
    def seen(self) -> Seen:
        return Seen(OUTCOMES.get(self.id, Seen.NOT_RUN))


@dataclass(frozen=True, kw_only=True)
class KnownOp(OpRow):
    """One way in which a group of ops can give different results for identical inputs."""

    device: str = "cuda"
    # The phase is "forward", "backward" or "both".
    phase: str
    # This says in words which arguments let the ops vary.
    when: str
    flag: Flag
    # This continues the sentence of `flag_note`.
    flag_detail: str = ""
    # With this set, the flag does not switch the implementation under `warn_only=True`.
    strict_only: bool = False
    advice: str
    # This names the function of `detaudit.fixes` that replaces the op.
    drop_in: str | None = None
    # With this set, one autotuning setting makes all these calls vary, and only between processes.
    caused_by_autotuning: bool = False

    @property
    def flag_note(self) -> str:
        return f"`torch.use_deterministic_algorithms(True)` {_FLAG_EFFECTS[self.flag]}{self.flag_detail}."


@dataclass(frozen=True, kw_only=True)
class SteadyOp(OpRow):
    """Ops that are often suspected, but are deterministic on CUDA in eager mode."""


def aten(names: str) -> tuple[str, ...]:
    """Return the full names of ATen's ops, given their short names with spaces between them."""
    return tuple(f"aten.{name}" for name in names.split())


USE_FLAG = "Call `torch.use_deterministic_algorithms(True)` at start-up"
EVEN_IF_STEADY = ", even for arguments that cannot vary"
WHEN_WRITES_CLASH = "a repeated index carries different values"
WHY_LAST_WRITER_WINS = "CUDA threads that share an index overwrite each other, and whichever comes last wins."
