"""Wraps the seeding and the draws of NumPy's generators. It imports neither NumPy nor torch.

The global generator is followed through the functions of `numpy.random`. NumPy's classes cannot be changed, so the
generators that the program makes are of subclasses that report their draws.
"""

import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from types import ModuleType
from typing import Any

from detaudit.record.chance.python_draws import forced_numpy, has_extremes, size_of
from detaudit.record.log.event_log import EventLog
from detaudit.record.patching import guarded, pass_on, patch, stand_in, wrap
from detaudit.record.random.draws import DrawHistory, DrawRecorder
from detaudit.record.random.seeds import Seeds
from detaudit.trace.plan import TrialRun
from detaudit.trace.sites import Seeded, Seeding

_FAMILY = "numpy"
_NOT_DRAWS = {"seed", "get_state", "set_state", "spawn", "bit_generator"}


class NumpyGenerators:
    def __init__(self, log: EventLog, seeds: Seeds, draws: DrawRecorder, module: ModuleType) -> None:
        self._log = log
        self._seeds = seeds
        self._draws = draws
        # The module is `numpy.random`.
        self._module = module
        self._histories: weakref.WeakKeyDictionary[object, DrawHistory] = weakref.WeakKeyDictionary()
        self._global_history = DrawHistory(Seeding(family=_FAMILY, how=Seeded.NEVER))
        self._get_global_state = partial(module.get_state, legacy=False)
        # A held place that draws from the global generator gets one of these instead.
        self._new_held_generator = partial(self._without_reporting_entropy, module.RandomState, 0)
        self._this_thread = threading.local()

    def install(self, undo: ExitStack) -> None:
        module = self._module
        held_seed = self._seeds.for_seeding(self._global_history.seeding)
        if held_seed is not None:
            self._start_from(held_seed)
        for name in _draw_methods(module.RandomState):
            if hasattr(module, name):
                stand_in(undo, module, name, partial(self._draw_from_global, name))
        stand_in(undo, module, "seed", self._seed_global)
        reporting_generator = self._reporting_subclass(module.Generator)
        wrap(undo, module, "default_rng", partial(self._default_rng, module.Generator, reporting_generator))
        patch(undo, module, "RandomState", self._replacement_for_random_state(module.RandomState))
        # All other generators that are given no seed get their entropy here.
        wrap(undo, module.bit_generator, "randbits", self._entropy)

    def _start_from(self, seed: int) -> None:
        """Seed the global generator. `numpy.random.seed` takes away its power to spawn, so only a fix uses that."""
        module = self._module
        plan = self._log.plan
        if plan.owns_process and not isinstance(plan.kind, TrialRun) and hasattr(module, "set_bit_generator"):
            module.set_bit_generator(module.MT19937(seed))
        else:
            module.seed(seed)

    def _seed_global(self, original: Callable[..., None], /, seed: Any = None) -> None:
        if self._log.open:
            self._global_history, seed = self._seeded("numpy.random.seed", seed, is_global=True)
        self._without_reporting_entropy(original, seed)

    def _default_rng(self, base: type, subclass: type, original: Callable[..., Any], /, seed: Any = None) -> Any:
        # Given a generator, `default_rng` returns that very one.
        if isinstance(seed, base):
            return seed
        history, seed = self._seeded("numpy.random.default_rng", seed)
        plain_generator = self._without_reporting_entropy(original, seed)
        generator = subclass(plain_generator.bit_generator)
        self._histories[generator] = history
        return generator

    def _replacement_for_random_state(self, base: Any) -> type:
        """Return a subclass of `RandomState` that also reports its seeding, and that NumPy's own instances pass for."""

        class AcceptsBase(type):
            def __instancecheck__(cls, instance: object) -> bool:
                if cls is replacement:
                    return isinstance(instance, base)
                return super().__instancecheck__(instance)

        def construct(generator: Any, seed: Any = None) -> None:
            self._seed_random_state(base.__init__, generator, seed)

        def seed(generator: Any, seed: Any = None) -> None:
            self._seed_random_state(base.seed, generator, seed)

        members = {"__init__": guarded(construct), "seed": guarded(seed), "__module__": "numpy.random"}
        replacement = AcceptsBase(base.__name__, (self._reporting_subclass(base),), members)
        return replacement

    def _seed_random_state(self, method: Callable[..., None], generator: Any, seed: Any) -> None:
        history, seed = self._seeded("numpy.random.RandomState", seed)
        self._without_reporting_entropy(method, generator, seed)
        self._histories[generator] = history

    def _entropy(self, original: Callable[[int], int], bits: int, /) -> int:
        """Wrap NumPy's source of entropy, and record the entropy as a draw."""
        if getattr(self._this_thread, "is_seeding", False):
            return original(bits)
        call = "numpy.random.SeedSequence"
        history, held_seed = self._seeded(call, None)
        entropy: int = original(bits) if held_seed is None else held_seed
        self._draws.before_draw(history, call, get_state=lambda: entropy, new_generator=object)
        return entropy

    def _seeded(self, call: str, seed: Any, *, is_global: bool = False) -> tuple[DrawHistory, Any]:
        """Report a seeding. Return the generator's new history, and the seed to use: a held one, or else `seed`."""
        history, held_seed = self._draws.seeded(_FAMILY, call, seed, is_global=is_global)
        if held_seed is None:
            return history, seed
        return history, held_seed

    def _without_reporting_entropy(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call a function that seeds a generator, without `_entropy` counting that as a seeding of its own."""
        self._this_thread.is_seeding = True
        try:
            return pass_on(function, args, {})
        finally:
            self._this_thread.is_seeding = False

    def _draw_from_global(self, name: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self._log.open:
            return original(*args, **kwargs)
        op = f"numpy.random.{name}"
        get_state = self._get_global_state
        if held_generator := self._draws.before_draw(self._global_history, op, get_state, self._new_held_generator):
            return getattr(held_generator, name)(*args, **kwargs)
        return self._draw(self._global_history, op, get_state, partial(original, *args, **kwargs))

    def _reporting_subclass(self, base: type) -> type:
        """Return a subclass of `Generator` or `RandomState` that reports its draws."""
        members: dict[str, object] = {"__module__": base.__module__}
        for name in _draw_methods(base):
            members[name] = self._reporting_method(base, name)
        return type(base.__name__, (base,), members)

    def _reporting_method(self, base: type, name: str) -> Callable[..., Any]:
        original = getattr(base, name)
        op = f"numpy.random.{base.__name__}.{name}"

        def new_held_generator() -> object:
            return self._without_reporting_entropy(lambda: base(self._module.PCG64(0)))

        def method(generator: Any, /, *args: Any, **kwargs: Any) -> Any:
            history = self._histories.get(generator) if self._log.open else None
            if history is None:
                return pass_on(original, (generator, *args), kwargs)
            get_state = partial(_state_of, generator)
            if held_generator := self._draws.before_draw(history, op, get_state, new_held_generator):
                return pass_on(original, (held_generator, *args), kwargs)
            return self._draw(history, op, get_state, partial(original, generator, *args, **kwargs))

        # A bound method is pickled by its name.
        method.__name__ = name
        return guarded(method)

    def _draw(self, history: DrawHistory, op: str, get_state: Callable[[], object], call: "partial[Any]") -> Any:
        """Make the program's call, and force its outcome if the plan says so."""
        drawn = pass_on(call, (), {})
        if not self._seeds.extremes.is_unseeded(history.seeding):
            return drawn
        name = op.rpartition(".")[2]
        if not has_extremes(name, call.keywords):
            return drawn
        if forcing := self._draws.forcing(op, get_state, size_of(drawn)):
            return forced_numpy(forcing, name, drawn, call)
        return drawn


def _draw_methods(generator_class: type) -> list[str]:
    return [name for name in dir(generator_class) if not name.startswith("_") and name not in _NOT_DRAWS]


def _state_of(generator: Any) -> object:
    is_random_state = hasattr(generator, "get_state")
    if is_random_state:
        return generator.get_state(legacy=False)
    return generator.bit_generator.state
