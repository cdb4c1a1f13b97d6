"""Builds the layer table, which says for each module and step whether it is identical, an origin, or inherits.

If ops were recorded, a layer's status follows from the taints of the ops inside it (`of_op`). If only module calls and
their gradients were, it is inferred from the order in which differences reach the modules (`of_layer`).
"""

from collections import defaultdict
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
# Without ops, the origins are not told apart, so every difference gets this taint.
_SOME_ORIGIN = 1


@dataclass(slots=True)
class _StepSpan:
    """Consecutive steps in which a layer differed alike."""

    first: int
    last: int
    # The layer carries the origins in `taint`, and those in `started` begin in it.
    taint: int
    started: int

    def is_continued_by(self, later: "_StepSpan") -> bool:
        return later.first == self.last + 1 and later.taint == self.taint and later.started == self.started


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
        # The latest step is complete, and may continue the span before it.
        if len(spans) > 1 and spans[-2].is_continued_by(spans[-1]):
            latest = spans.pop()
            spans[-1].last = latest.last
        spans.append(_StepSpan(step, step, taint, started))

    def history(self, relevant: int) -> tuple[Stretch, ...]:
        """Return the stretches of steps in which the origins in `relevant` made the layer differ."""
        history: list[Stretch] = []
        for span in self.spans:
            if not span.taint & relevant:
                continue
            status = Status.ORIGIN if span.started & relevant else Status.INHERITED
            first = span.first
            if history and history[-1].last + 1 == first and history[-1].status is status:
                first = history.pop().first
            history.append(Stretch(first=first, last=span.last, status=status))
        return tuple(history)


class Layers:
    """Builds the layer table of one process from its paired events."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._rows: dict[Key, _Row] = defaultdict(_Row)
        # The order is kept apart from the rows, since a difference may reach a row before its module has run.
        self._order: dict[Key, int] = {}
        # This has the type of each module that has been called, by its model and its name.
        self._types: dict[tuple[str | None, str], str] = {}
        # Each module's enclosing modules are cached here, with their types.
        self._enclosing: dict[tuple[str | None, ...], list[tuple[str, str]]] = {}
        # The remaining fields are used only without ops. A differing value has reached these modules in `_step`.
        self._reached: set[str] = set()
        self._step = 0
        self._first_differing_step: int | None = None
        self._origins: set[tuple[str, Phase]] = set()

    def of_op(self, event: Event, taint: int, started: int) -> None:
        """Take in an event at the depth of ops, where a layer's status follows from the ops inside it."""
        site = event.site
        if site.module is None or site.phase not in _PASSES or site.kind is Kind.EMPTY:
            return
        row = self._row(site.model, site.module, site.module_type, site.phase)
        if event.outputs and site.kind is Kind.OP:
            row.tensor = self._trace.forms.get(event.outputs[0][FORM])
        key = (site.model, site.module, site.module_type)
        if key not in self._enclosing:
            self._enclosing[key] = self._with_types(site.model, _ancestors(site.module))
        if taint or started:
            row.differs(event.step, taint | started, started)
            for name, module_type in self._enclosing[key]:
                self._rows[site.model, name, module_type, site.phase].differs(event.step, taint | started, 0)

    def of_layer(self, a: Event, b: Event) -> None:
        """Take in a layer's event. A module is an origin if it hands on a difference when none has reached it."""
        site = b.site
        if b.step != self._step:
            self._step = b.step
            self._reached = set()
        slots = []
        for slot, (x, y) in enumerate(zip(a.inputs, b.inputs, strict=False)):
            if x[FINGERPRINT] != y[FINGERPRINT] or x[FORM] != y[FORM]:
                slots.append(slot)
        differs = bool(slots) or a.constants != b.constants or len(a.inputs) != len(b.inputs)
        if site.kind is Kind.STATE:
            for slot in slots:
                owner = site.names[slot] or ""
                self._reached.update([owner, *_ancestors(owner)])
        elif site.kind is Kind.ENTER:
            callee = site.names[0]
            # A module gets its row when it is entered, so that the rows are in the order of execution.
            if callee is not None:
                self._row(site.model, callee, site.names[1], Phase.FORWARD)
            if differs:
                self._hand_on(site, Phase.FORWARD, [callee])
        elif site.kind is Kind.EXIT:
            self._add_rows(b, Phase.FORWARD)
            if differs:
                # An output goes to the caller.
                self._hand_on(site, Phase.FORWARD, site.names)
        else:
            self._add_rows(b, Phase.BACKWARD)
            if differs:
                # Each gradient goes to the module that made its tensor.
                makers = [site.names[slot] for slot in slots if slot < len(site.names)]
                self._hand_on(site, Phase.BACKWARD, makers)

    def results_differ(self, step: int) -> None:
        """Note the first step that differs.

        From the next step on, parameters and other state may carry the difference, so no new origin is inferred.
        """
        if self._first_differing_step is None:
            self._first_differing_step = step

    def _add_rows(self, event: Event, phase: Phase) -> None:
        """Make sure that the table has rows for the event's module and for the modules around it."""
        site = event.site
        if site.module is None:
            return
        if (site.model, site.module, site.module_type, phase) not in self._order:
            for name, module_type in self._with_types(site.model, _ancestors(site.module)):
                self._row(site.model, name, module_type, phase)
        row = self._row(site.model, site.module, site.module_type, phase)
        if row.tensor is None and event.inputs:
            row.tensor = self._trace.forms.get(event.inputs[0][FORM])

    def _hand_on(self, site: Site, phase: Phase, receivers: Sequence[str | None]) -> None:
        """Record that the site's module passes a differing value to the modules in `receivers`."""
        self.results_differ(self._step)
        module = site.module
        if module is not None:
            had_equal_inputs = module not in self._reached
            if had_equal_inputs and self._step == self._first_differing_step:
                self._origins.add((module, phase))
            is_origin = had_equal_inputs and (module, phase) in self._origins
            started = _SOME_ORIGIN if is_origin else 0
            self._row(site.model, module, site.module_type, phase).differs(self._step, _SOME_ORIGIN, started)
        for reached in (module, *receivers):
            if reached is None:
                continue
            names = [reached, *_ancestors(reached)]
            self._reached.update(names)
            for name, module_type in self._with_types(site.model, names):
                self._rows[site.model, name, module_type, phase].differs(self._step, _SOME_ORIGIN, 0)

    def _with_types(self, model: str | None, modules: list[str]) -> list[tuple[str, str]]:
        """Return those of the modules that have been called, with their types."""
        return [(name, self._types[model, name]) for name in modules if (model, name) in self._types]

    def _row(self, model: str | None, module: str, module_type: str | None, phase: Phase) -> _Row:
        """Return the row of a module that is running, and give it its place in the order if it has none."""
        if module_type:
            self._types[model, module] = module_type
        key = (model, module, self._types.get((model, module), ""), phase)
        self._order.setdefault(key, len(self._order))
        return self._rows[key]

    def finish(self, relevant: int) -> dict[Key, Layer]:
        """Return each row with its history, counting only what the origins in `relevant` caused."""
        layers = {}
        for key in sorted(self._rows, key=self._position):
            model, module, module_type, phase = key
            row = self._rows[key]
            layers[key] = Layer(
                model=model,
                module=module,
                module_type=module_type,
                phase=phase,
                status=Status.IDENTICAL,
                tensor=row.tensor,
                history=row.history(relevant),
            )
        return layers

    def _position(self, key: Key) -> tuple[bool, int]:
        """Return a key that sorts the forward rows before the backward ones, and each in the order of execution."""
        *_, phase = key
        return phase is Phase.BACKWARD, self._order.get(key, len(self._order))


def _ancestors(module: str) -> list[str]:
    """Return the names of the modules around this one, outermost first."""
    parts = module.split(".") if module else []
    return [".".join(parts[:length]) for length in range(len(parts))]
