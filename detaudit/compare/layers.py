"""Builds the layer table, which says for each module and step whether it is identical, an origin, or inherits.

If ops were recorded, a layer's status follows from the taints of the ops inside it (`of_op`). If only module calls and
their gradients were, it is inferred from the order in which differences reach the modules (`of_layer`).
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from detaudit.report.model import Layer, Status, Stretch
from detaudit.terms import Phase
from detaudit.trace.events import FINGERPRINT, FORM, Event
from detaudit.trace.reader import Trace
from detaudit.trace.sites import Kind, Site

# A row's key is its model, its module, the module's type and the phase.
Key = tuple[str | None, str, str, Phase]
_PASSES = (Phase.FORWARD, Phase.BACKWARD)


@dataclass(slots=True)
class _StepSpan:
    """Consecutive steps in which a layer differed alike."""

    first: int
    last: int
    # The layer carries the origins in `taint`, and those in `started` begin in it.
    taint: int
    started: int


@dataclass
class _Row:
    """One layer in one phase, with the steps in which it differed."""

    tensor: str | None = None
    spans: list[_StepSpan] = field(default_factory=list)

    def differs(self, step: int, taint: int, started: int) -> None:
        """Record that the layer differs in this step. Steps must come in order."""
        spans = self.spans
        if spans and spans[-1].first == spans[-1].last == step:
            spans[-1].taint |= taint
            spans[-1].started |= started
            return
        # The latest step is now complete, and may continue the span before it.
        if len(spans) > 1:
            before, latest = spans[-2:]
            if (before.taint, before.started, before.last + 1) == (latest.taint, latest.started, latest.first):
                before.last = spans.pop().last
        spans.append(_StepSpan(step, step, taint, started))


class Layers:
    """Builds the layer table of one process from its paired events."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._rows: dict[Key, _Row] = {}
        # The order is kept apart from the rows, since a difference may reach a row before its module has run.
        self._order: dict[Key, int] = {}
        self._types: dict[tuple[str | None, str], str] = {}
        # Each module's enclosing modules are cached here, with their types.
        self._lineage: dict[tuple[str | None, ...], list[tuple[str, str]]] = {}
        # A differing value has reached these modules in the current step.
        self._touched: set[str] = set()
        self._step = 0
        self._first_step: int | None = None
        self._origins: set[tuple[str, Phase]] = set()

    def of_op(self, event: Event, taint: int, started: int) -> None:
        """Take in an event at the depth of ops, where a layer's status follows from the ops inside it."""
        site = event.site
        if site.module is None or site.phase not in _PASSES or site.kind is Kind.EMPTY:
            return
        row = self._row(site.model, site.module, site.module_type, site.phase)
        if event.outputs and site.kind is Kind.OP:
            row.tensor = self._trace.forms.get(event.outputs[0][FORM])
        key = site.model, site.module, site.module_type
        if key not in self._lineage:
            self._lineage[key] = self._known(site.model, _ancestors(site.module))
        if taint or started:
            row.differs(event.step, taint | started, started)
            for name, module_type in self._lineage[key]:
                self._rows.setdefault((site.model, name, module_type, site.phase), _Row()).differs(
                    event.step, taint | started, 0
                )

    def of_layer(self, a: Event, b: Event) -> None:
        """Take in a layer's event. A module is an origin if it hands on a difference when none has reached it."""
        site = b.site
        if b.step != self._step:
            self._step, self._touched = b.step, set()
        slots = [
            slot
            for slot, (x, y) in enumerate(zip(a.inputs, b.inputs, strict=False))
            if x[FINGERPRINT] != y[FINGERPRINT] or x[FORM] != y[FORM]
        ]
        differs = bool(slots) or a.constants != b.constants or len(a.inputs) != len(b.inputs)
        if site.kind is Kind.STATE:
            for slot in slots:
                owner = site.names[slot] or ""
                self._touched.update([owner, *_ancestors(owner)])
        elif site.kind is Kind.ENTER:
            if differs:
                self._hand_on(site, Phase.FORWARD, [site.names[0]])
        elif site.module is not None or differs:
            phase = Phase.BACKWARD if site.kind is Kind.GRADIENT else Phase.FORWARD
            if site.module is not None:
                self._show(site, phase, b)
            if differs:
                # An output goes to the caller; each gradient goes to the module that made its tensor.
                receivers = (
                    site.names if site.kind is Kind.EXIT else [site.names[s] for s in slots if s < len(site.names)]
                )
                self._hand_on(site, phase, receivers)

    def open(self, site: Site) -> None:
        """Give a module its row when it is entered, so that rows are in the order of execution."""
        if site.names[0] is not None:
            self._row(site.model, site.names[0], site.names[1], Phase.FORWARD)

    def results_differ(self, step: int) -> None:
        """Note the first step that differs.

        From the next step on, parameters and other state may carry the difference, so no new origin is inferred.
        """
        self._first_step = step if self._first_step is None else self._first_step

    def _show(self, site: Site, phase: Phase, event: Event) -> None:
        """Make sure that the table has rows for the site's module and for the modules around it."""
        assert site.module is not None
        if (site.model, site.module, site.module_type, phase) not in self._order:
            for name, module_type in self._known(site.model, _ancestors(site.module)):
                self._row(site.model, name, module_type, phase)
        row = self._row(site.model, site.module, site.module_type, phase)
        if row.tensor is None and event.inputs:
            row.tensor = self._trace.forms.get(event.inputs[0][FORM])

    def _hand_on(self, site: Site, phase: Phase, receivers: Sequence[str | None]) -> None:
        """Record that the site's module passes a differing value to the modules in `receivers`."""
        self.results_differ(self._step)
        if (module := site.module) is not None:
            if module not in self._touched and self._step == self._first_step:
                self._origins.add((module, phase))
            is_origin = module not in self._touched and (module, phase) in self._origins
            self._row(site.model, module, site.module_type, phase).differs(self._step, 1, is_origin)
        for reached in (module, *receivers):
            names = [] if reached is None else [reached, *_ancestors(reached)]
            self._touched.update(names)
            for name, module_type in self._known(site.model, names):
                self._rows.setdefault((site.model, name, module_type, phase), _Row()).differs(self._step, 1, 0)

    def _known(self, model: str | None, modules: list[str]) -> list[tuple[str, str]]:
        """Return those of the modules that have been called, with their types."""
        return [(name, self._types[model, name]) for name in modules if (model, name) in self._types]

    def _row(self, model: str | None, module: str, module_type: str | None, phase: Phase) -> _Row:
        if module_type:
            self._types[model, module] = module_type
        key = model, module, self._types.get((model, module), ""), phase
        self._order.setdefault(key, len(self._order))
        return self._rows.get(key) or self._rows.setdefault(key, _Row())

    def finish(self, relevant: int) -> dict[Key, Layer]:
        """Return each row with its history, counting only what the origins in `relevant` caused."""
        layers = {}
        order = self._order
        in_order = sorted(
            self._rows.items(), key=lambda item: (item[0][3] is Phase.BACKWARD, order.get(item[0], len(order)))
        )
        for (model, module, module_type, phase), row in in_order:
            history: list[Stretch] = []
            for span in (span for span in row.spans if span.taint & relevant):
                status = Status.ORIGIN if span.started & relevant else Status.INHERITED
                joins = history and history[-1].last + 1 == span.first and history[-1].status is status
                history.append(
                    Stretch(first=history.pop().first if joins else span.first, last=span.last, status=status)
                )
            layers[model, module, module_type, phase] = Layer(
                model=model,
                module=module,
                module_type=module_type,
                phase=phase,
                status=Status.IDENTICAL,
                tensor=row.tensor,
                history=tuple(history),
            )
        return layers


def _ancestors(module: str) -> list[str]:
    """Return the names of the modules around this one, outermost first."""
    parts = module.split(".") if module else []
    return [".".join(parts[:length]) for length in range(len(parts))]
