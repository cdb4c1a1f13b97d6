"""The line of the user's code where a difference from Python begins, and what a finding says about it."""

import ast
import sys
from dataclasses import dataclass

from detaudit.causes import advice
from detaudit.causes.advice import Advice
from detaudit.terms import Differs, Frame
from detaudit.trace.notes import Items, Probed
from detaudit.trace.statements import Expression

_WHAT_IT_GAVE = {
    Differs.VALUES: "another value",
    Differs.ORDER: "the same items in another order",
    Differs.NUMBER: "another number of items",
}


@dataclass(frozen=True, kw_only=True)
class Source:
    """The line to which a differing Python value was followed back.

    The value's entry is the later place where it first makes a tensor differ. A probe is a wrapper around a call or an
    iterable on the line, which reports when equal inputs gave another value.
    """

    frame: Frame
    # These are the lines between this one and the entry.
    route: tuple[Frame, ...] = ()
    # The entry was equal in all runs once this line was held.
    confirmed: bool = False
    # These are the probes' reports from while the line was held. The finding describes the first.
    probes: tuple[Probed, ...] = ()
    # This is the part of the line that is at fault, where no probe has shown it.
    expression: Expression | None = None
    # This names a variable that differed for no reason that was seen, or the array that the line allocates.
    name: str = ""
    # If the probe is at the call of a class, this is the field to which the line gives a default.
    field: str = ""
    # Threads or tasks run the line.
    pooled: bool = False

    @property
    def probe(self) -> Probed | None:
        return self.probes[0] if self.probes else None

    @property
    def is_set(self) -> bool:
        """Whether the line iterates over a set, whose order differed."""
        return self.probe is not None and self.probe.is_set

    @property
    def call(self) -> str | None:
        """The function that the probed expression calls, as the user spells it, if it is a library's."""
        if self.probe is None or not self.probe.library:
            return None
        node = self.probe.expression.parsed()
        if not isinstance(node, ast.Call):
            return None
        return ast.unparse(node.func)

    @property
    def headline(self) -> str:
        probe = self.probe
        if probe and probe.is_set:
            return f"the set `{probe.expression.code}` has its items in another order in each run"
        if self.field:
            return f"the default of `{self.call}.{self.field}` has another value in each run"
        if probe and probe.in_place:
            state = "its items in another order" if probe.differs is Differs.ORDER else "other values"
            return f"`{self.call}` left what it changes with {state}, for the same arguments"
        if probe and self.call:
            return f"`{self.call}` gave {_WHAT_IT_GAVE[probe.differs]} for the same arguments"
        if self._is_shared_variable:
            return f"threads or tasks find `{self.name}` in another state in each run"
        if self.name:
            return f"`{self.name}` differs here, and none of your lines was seen to make it so"
        if probe:
            return f"`{probe.expression.code}` gave {_WHAT_IT_GAVE[probe.differs]} for equal inputs"
        return "this line gave another value for equal inputs"

    @property
    def why(self) -> str:
        if probe := self.probe:
            if probe.is_set and probe.items is Items.ADDRESSED:
                return "They hash by their address, which differs in each run whatever `PYTHONHASHSEED` is."
            if probe.is_set:
                return "A set's order follows the hashes of its items, and the order in which they were added."
            if probe.library == "numba":
                return "Compiled code draws from Numba's own generator, which a seed given in Python does not reach."
            if probe.seed_argument:
                return f"It takes `{probe.seed_argument}=` and was given none, so no global seed need reach it."
            if probe.differs is Differs.ORDER:
                return "Nothing fixes that order: it may follow timing, the file system or a hash table."
        if self._is_shared_variable:
            return "They come to this line in an order that depends on timing."
        if library := self._third_party_library:
            return f"`{library}` has state of its own, such as a generator, that no seed of yours has reached."
        return "No seed reaches this value: it comes from the clock, the system or state outside your lines."

    @property
    def advice(self) -> Advice:
        if probe := self.probe:
            if probe.seed_argument:
                return advice.seed_argument(probe.expression, probe.seed_argument)
            if probe.library == "numba":
                return advice.SEED_NUMBA
            if probe.differs is Differs.ORDER:
                return advice.order(probe, self.call)
        if self._is_shared_variable:
            return advice.IN_THREADS
        if library := self._third_party_library:
            return advice.own_seeding(library)
        return advice.FIXED_VALUE

    @property
    def _is_shared_variable(self) -> bool:
        """Whether all that was seen is that threads find a variable in another state in each run."""
        return self.pooled and bool(self.name) and not self.call

    @property
    def _third_party_library(self) -> str:
        """The library that the probed expression calls, or "" if it calls none outside the standard library."""
        if self.probe is None or self.probe.library in sys.stdlib_module_names:
            return ""
        return self.probe.library
