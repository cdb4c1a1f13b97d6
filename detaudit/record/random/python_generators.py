"""Wraps the seeding and the draws of Python's `random`, and has NumPy's wrapped once NumPy is imported."""

import _random
import random
import sys
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from types import ModuleType
from typing import Any

from detaudit.record.chance.python_draws import bound_of_bits
from detaudit.record.log.event_log import EventLog
from detaudit.record.patching import pass_on, stand_in, when_imported, wrap
from detaudit.record.random.draws import DrawHistory, DrawRecorder
from detaudit.record.random.numpy_generators import NumpyGenerators
from detaudit.record.random.seeds import Seeds
from detaudit.trace.sites import Seeded, Seeding

_FAMILY = "random"
# The trace has this one name for all draws from `random`.
_OP = "random"
_UNWRAPPED_SEED = random.Random.seed
# A held place gets a generator of the base class, whose draws are not followed.
_NEW_HELD_GENERATOR = partial(_random.Random, 0)
_GLOBAL_GENERATOR: Any = random.random.__self__  # type: ignore[attr-defined]


class PythonGenerators:
    def __init__(self, log: EventLog, seeds: Seeds) -> None:
        self._log = log
        self._seeds = seeds
        self._draws = DrawRecorder(log, seeds)
        self._histories: weakref.WeakKeyDictionary[object, DrawHistory] = weakref.WeakKeyDictionary()

    def install(self, undo: ExitStack) -> None:
        self.restart_random()
        wrap(undo, random.Random, "seed", self._seed)
        # Every other method of Random draws through these two.
        for name in ("random", "getrandbits"):
            wrap(undo, random.Random, name, self._draw)
        # The module's functions are methods that were bound before the class was wrapped.
        for name in ("seed", "random", "getrandbits"):
            stand_in(undo, random, name, partial(_call_global_generator, name))
        when_imported(undo, "numpy.random", partial(self._install_numpy, undo))

    def _install_numpy(self, undo: ExitStack, module: ModuleType) -> None:
        NumpyGenerators(self._log, self._seeds, self._draws, module).install(undo)

    def restart_random(self, call: str = "") -> None:
        """Start following `random`, which Python seeds from entropy as a process starts and after a fork."""
        seeding = Seeding(family=_FAMILY, how=Seeded.NEVER, call=call)
        held_seed = self._seeds.for_seeding(seeding)
        if held_seed is not None:
            _UNWRAPPED_SEED(_GLOBAL_GENERATOR, held_seed)
        self._histories[_GLOBAL_GENERATOR] = DrawHistory(seeding)

    def _seed(self, original: Callable[..., None], generator: Any, /, a: Any = None, version: int = 2) -> None:
        """Wrap `Random.seed`, whose parameter for the seed is called `a`."""
        is_global = generator is _GLOBAL_GENERATOR
        call = "random.seed" if is_global else "random.Random"
        history, held_seed = self._draws.seeded(_FAMILY, call, a, is_global=is_global)
        seed = a if held_seed is None else held_seed
        original(generator, seed, version)
        if _hashes_by_identity(generator):
            self._histories[generator] = history

    def _draw(self, original: Callable[..., Any], generator: random.Random, /, *args: Any) -> Any:
        """Wrap `Random.random`, which has no arguments, and `Random.getrandbits`, which has one."""
        history = self._histories.get(generator) if _hashes_by_identity(generator) else None
        if history is None:
            return original(generator, *args)
        if held_generator := self._draws.before_draw(history, _OP, generator.getstate, _NEW_HELD_GENERATOR):
            return original(held_generator, *args)
        drawn = original(generator, *args)
        if not self._seeds.extremes.is_unseeded(history.seeding):
            return drawn

        is_uniform = not args
        if is_uniform:
            forcing = self._draws.forcing(_OP, generator.getstate)
            return forcing.uniform if forcing else drawn
        bound = bound_of_bits(sys._getframe())
        if not bound:
            return drawn
        forcing = self._draws.forcing(_OP, generator.getstate)
        if forcing is None:
            return drawn
        return bound - 1 if forcing.is_high else 0


def _call_global_generator(name: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return pass_on(getattr(_GLOBAL_GENERATOR, name), args, kwargs)


def _hashes_by_identity(generator: Any) -> bool:
    """Return whether a generator can be a key. A subclass may have no hash, or one that depends on its state."""
    generator_type: Any = type(generator)
    return generator_type.__hash__ is object.__hash__
