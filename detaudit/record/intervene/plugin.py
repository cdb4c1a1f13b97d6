"""The plugin for the holds that bring hooks of their own. It does not import torch.

Any other hold is applied by the part that records its place, which asks `Plan.has_hold` or the site.
"""

from contextlib import ExitStack
from importlib import import_module
from typing import NamedTuple

from detaudit.record.log.event_log import EventLog
from detaudit.record.plugins import CorePlugin
from detaudit.trace.plan import HoldKind, LineRun


class HoldRow(NamedTuple):
    """Says which function applies a kind of hold. That function takes `(undo, log)`."""

    kind: HoldKind
    # This is a module of this package. It is given by name, so that it may import torch and costs other runs nothing.
    module: str
    function: str
    # In a script, the hold acts from the first line, and its module must not import torch.
    from_first_line: bool = False
    # A run that provokes faults needs the same hooks.
    provokes: bool = False


HOLDS = (
    HoldRow(HoldKind.TENSOR_HASH, "set_order", "hash_by_first_use"),
    HoldRow(HoldKind.ARRAYS, "arrays", "fill_arrays", from_first_line=True, provokes=True),
)


def install_holds(undo: ExitStack, log: EventLog, *, before_torch: bool) -> None:
    """Apply the plan's holds that are due before torch is imported, or those that are due after."""
    plan = log.plan
    for row in HOLDS:
        is_wanted = plan.holds_of(row.kind) or (row.provokes and plan.provoke)
        is_due_before_torch = row.from_first_line and plan.owns_process
        if is_wanted and is_due_before_torch == before_torch:
            module = import_module(f"{__package__}.{row.module}")
            getattr(module, row.function)(undo, log)


class HoldsPlugin(CorePlugin):
    def install(self, undo: ExitStack) -> None:
        log = self.host.log
        install_holds(undo, log, before_torch=False)
        # Traced runs tell whether the hold on the hashes of tensors is worth trying.
        if isinstance(log.plan.kind, LineRun) and not log.plan.has_hold(HoldKind.TENSOR_HASH):
            import_module(f"{__package__}.set_order").note_hashing(undo, log)
