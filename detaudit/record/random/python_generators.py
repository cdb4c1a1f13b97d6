"""Follows the generators of NumPy and `random`, whose draws torch never sees. Imports no torch.

Calls that seed and draw are wrapped. Only the first draw that each line makes after a seeding is recorded, with a hash
of the state that the generator had at its first draw. Runs that were seeded differently thus differ at every line that
draws.
"""

import _random
import os
import random
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from types import FrameType, ModuleType
from typing import Any

from xxhash import xxh3_64_intdigest

from detaudit.record.chance.extremes import Forcing
from detaudit.record.chance.python_draws import bound_of_bits, forced_numpy, has_extremes, size_of
from detaudit.record.frames import is_own, is_stdlib
from detaudit.record.log.event_log import EventLog
from detaudit.record.log.logged_site import LoggedSite
from detaudit.record.patching import guarded, pass_on, patch, stand_in, when_imported, wrap
from detaudit.record.random.seeds import Seeds
from detaudit.trace.events import plain_value
from detaudit.trace.sites import Kind, Place, Seeded, Seeding

_NOT_DRAWS = {"seed", "get_state", "set_state", "spawn", "bit_generator"}
_LAUNCHER = os.path.join("torch", "distributed", "elastic")
_SEED = random.Random.seed
# This makes a generator of the base class, whose draws are not followed.
_SEEDED_RANDOM = partial(_random.Random, 0)
_GLOBAL: Any = random.random.__self__  # type: ignore[attr-defined]


class Draws:
    """What is known of a generator's draws since it was last seeded. They all follow from its state at the first."""

    __slots__ = ("callers", "latest", "other", "seeding", "state", "thread")

    def __init__(self, seeding: Seeding) -> None:
        self.seeding = seeding
        # This is the hash of that state.
        self.state: int | None = None
        # These are the callers that have drawn. The site is None for one that is not recorded.
        self.callers: dict[object, LoggedSite | None] = {}
        self.thread = 0
        self.latest: LoggedSite | None = None
        # This is the latest draw of a thread other than `thread`.
        self.other: LoggedSite | None = None


class PythonGenerators:
    def __init__(self, log: EventLog, seeds: Seeds) -> None:
        self._log, self._seeds = log, seeds
        # If this is false, draws are not recorded, though they may still be forced to their extremes.
        self._records = log.plan.follows_python or bool(log.plan.holds)
        self._draws_of: weakref.WeakKeyDictionary[object, Draws] = weakref.WeakKeyDictionary()
        self._numpy = Draws(Seeding(family="numpy", how=Seeded.NEVER))
        self._making = threading.local()
        # Each place whose draws are held has a generator of its own.
        self._own: dict[Place, Any] = {}

    def install(self, undo: ExitStack) -> None:
        self.restart_random()
        wrap(undo, random.Random, "seed", self._seed_random)
        # Every other method of Random draws through these two.
        for name in ("random", "getrandbits"):
            wrap(undo, random.Random, name, self._draw_random)
        # The module's functions are methods that were bound before the class was wrapped.
        for name in ("seed", "random", "getrandbits"):
            stand_in(undo, random, name, partial(_on_global, name))
        when_imported(undo, "numpy.random", partial(self._install_numpy, undo))

    def restart_random(self, call: str = "") -> None:
        """Start following `random`, which Python seeds from entropy as a process starts and after a fork."""
        seeding = Seeding(family="random", how=Seeded.NEVER, call=call)
        if (seed := self._seeds.at(seeding.place, unseeded=seeding.is_repeatable)) is not None:
            _SEED(_GLOBAL, seed)
        self._draws_of[_GLOBAL] = Draws(seeding)

    def _seed_random(self, original: Callable[..., None], generator: Any, /, a: Any = None, version: int = 2) -> None:
        call = "random.seed" if generator is _GLOBAL else "random.Random"
        draws, seed = self._seeded("random", call, a, shared=generator is _GLOBAL)
        original(generator, a if seed is None else seed, version)
        if _has_identity(generator):
            self._draws_of[generator] = draws

    def _draw_random(self, original: Callable[..., Any], generator: random.Random, /, *args: Any) -> Any:
        """Wrap `Random.random`, which has no arguments, and `Random.getrandbits`, which has one."""
        draws = self._draws_of.get(generator) if _has_identity(generator) else None
        if draws is None:
            return original(generator, *args)
        if own := self._draw(draws, "random", generator.getstate, _SEEDED_RANDOM):
            return original(own, *args)
        drawn = original(generator, *args)
        if not self._seeds.extremes.is_unseeded(draws.seeding):
            return drawn
        bound = bound_of_bits(sys._getframe()) if args else None
        forcing = self._forcing("random", generator.getstate) if bound or not args else None
        if forcing and bound:
            return bound - 1 if forcing.is_high else 0
        return forcing.uniform if forcing else drawn

    def _install_numpy(self, undo: ExitStack, module: ModuleType) -> None:
        if (seed := self._seeds.at_start("numpy")) is not None:
            module.seed(seed)
        get_state, base = module.get_state, module.RandomState
        for name in _draw_methods(base):
            if hasattr(module, name):
                stand_in(undo, module, name, partial(self._draw_numpy, name, get_state, base))
        stand_in(undo, module, "seed", self._seed_numpy)
        wrap(undo, module, "default_rng", partial(self._default_rng, self._followed(module.Generator)))
        patch(undo, module, "RandomState", self._random_state(self._followed(base)))
        # All other generators that are given no seed get their entropy here.
        wrap(undo, module.bit_generator, "randbits", self._entropy)

    def _seed_numpy(self, original: Callable[..., None], /, seed: Any = None) -> None:
        held = None
        if self._log.open:
            self._numpy, held = self._seeded("numpy", "numpy.random.seed", seed, shared=True)
        self._make(original, seed if held is None else held)

    def _draw_numpy(
        self,
        name: str,
        state: Callable[..., Any],
        base: type,
        original: Callable[..., Any],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if not self._log.open:
            return original(*args, **kwargs)
        op, state = f"numpy.random.{name}", partial(state, legacy=False)
        if own := self._draw(self._numpy, op, state, partial(base, 0)):
            return getattr(own, name)(*args, **kwargs)
        return self._from_numpy(self._numpy, op, state, partial(original, *args, **kwargs))

    def _from_numpy(self, draws: Draws, op: str, state: Callable[[], object], call: "partial[Any]") -> Any:
        """Make the program's call, and force its outcome if the plan says so."""
        drawn, name = pass_on(call, (), {}), op.rpartition(".")[2]
        if not self._seeds.extremes.is_unseeded(draws.seeding) or not has_extremes(name, call.keywords):
            return drawn
        forcing = self._forcing(op, state, size_of(drawn))
        return forced_numpy(forcing, name, drawn, call) if forcing else drawn

    def _forcing(self, op: str, state: Callable[[], object], size: int = 1) -> Forcing | None:
        caller = _caller(sys._getframe())
        if caller is None or not self._log.open or self._is_housekeeping(caller):
            return None
        return self._seeds.extremes.at(op, caller, lambda: xxh3_64_intdigest(_as_bytes(state())), size)

    def _default_rng(self, followed: type, original: Callable[..., Any], /, seed: Any = None) -> Any:
        if isinstance(seed, followed.__base__ or ()):
            return seed
        draws, held = self._seeded("numpy", "numpy.random.default_rng", seed, shared=False)
        generator = followed(self._make(original, seed if held is None else held).bit_generator)
        self._draws_of[generator] = draws
        return generator

    def _random_state(self, followed: type) -> type:
        """Return a replacement for `RandomState` that reports its seeding, and that real instances pass for."""
        generators = self
        base: Any = followed.__base__

        class Transparent(type):
            def __instancecheck__(cls, instance: object) -> bool:
                return isinstance(instance, base) if cls is replacement else super().__instancecheck__(instance)

        def seed(generator: Any, seed: Any = None, *, method: Any = base.seed) -> None:
            draws, held = generators._seeded("numpy", "numpy.random.RandomState", seed, shared=False)
            generators._make(method, generator, seed if held is None else held)
            generators._draws_of[generator] = draws

        def start(generator: Any, seed: Any = None, *, seed_with: Any = seed) -> None:
            # The constructor seeds through `seed`, which must not count a second time.
            seed_with(generator, seed, method=base.__init__)

        members = {"__init__": guarded(start), "seed": guarded(seed), "__module__": "numpy.random"}
        replacement = Transparent(base.__name__, (followed,), members)
        return replacement

    def _followed(self, base: type) -> type:
        """Return a subclass that reports its draws, since NumPy's own classes cannot be changed."""

        def seeded() -> object:
            return base(sys.modules["numpy.random"].PCG64(0))

        def method(name: str) -> Callable[..., Any]:
            original, op = getattr(base, name), f"numpy.random.{base.__name__}.{name}"

            def draw(generator: Any, /, *args: Any, **kwargs: Any) -> Any:
                draws = self._draws_of.get(generator) if self._log.open else None
                if draws is None:
                    return pass_on(original, (generator, *args), kwargs)
                state = partial(_numpy_state, generator)
                if own := self._draw(draws, op, state, seeded):
                    return pass_on(original, (own, *args), kwargs)
                return self._from_numpy(draws, op, state, partial(original, generator, *args, **kwargs))

            # A bound method is pickled by its name.
            draw.__name__ = name
            return guarded(draw)

        return type(
            base.__name__, (base,), {"__module__": base.__module__} | {n: method(n) for n in _draw_methods(base)}
        )

    def _entropy(self, original: Callable[[int], int], bits: int, /) -> int:
        """Wrap NumPy's source of entropy, and record the entropy as a draw."""
        if getattr(self._making, "busy", False):
            return original(bits)
        draws, held = self._seeded("numpy", "numpy.random.SeedSequence", None, shared=False)
        entropy = original(bits) if held is None else held
        self._draw(draws, "numpy.random.SeedSequence", lambda: entropy, object)
        return entropy

    def _make(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call a function that seeds a generator, without `_entropy` counting that seeding a second time."""
        self._making.busy = True
        try:
            return pass_on(function, args, {})
        finally:
            self._making.busy = False

    def _seeded(self, family: str, call: str, seed: object, *, shared: bool) -> tuple[Draws, int | None]:
        """Report a seeding. Return a new `Draws` for the generator, and the seed to use instead, if any."""
        how = Seeded.ENTROPY if seed is None else Seeded.VALUE
        caller = _caller(sys._getframe())
        if caller is not None and is_stdlib(caller.f_code.co_filename):
            return Draws(Seeding(family=family, how=how, call=call)), None
        seeding, held = self._seeds.seeding(family, how, call, caller, shared=shared)
        return Draws(seeding), held

    def _draw(self, draws: Draws, op: str, state: Callable[[], object], seeded: Callable[[], object]) -> Any:
        """Record a draw, if it is the first that this line, in this module, has made since the seeding.

        If the plan holds this place, return the generator to draw from instead, which `seeded` makes.
        """
        caller = users = _caller(sys._getframe())
        if caller is None or not self._records:
            return None
        while users is not None and not self._log.frames.is_user(users.f_code.co_filename):
            users = users.f_back
        line = users and id(users.f_code) + users.f_lasti
        where = id(caller.f_code) + caller.f_lasti, line, self._log.thread().scope.context
        if where not in draws.callers:
            draws.callers[where] = self._record(draws, op, state, caller)
        ident, site = threading.get_ident(), draws.callers[where]
        if site and site.draws:
            return self._own.get(site.place) or self._own.setdefault(site.place, self._make(seeded))
        if site:
            if draws.thread not in (0, ident):
                draws.other = draws.latest
            if draws.other:
                self._seeds.shared(site, earlier=draws.other)
            draws.thread, draws.latest = ident, site
        return None

    def _record(self, draws: Draws, op: str, state: Callable[[], object], caller: FrameType) -> LoggedSite | None:
        if self._is_housekeeping(caller):
            return None
        thread = self._log.thread()
        site = self._log.site(Kind.DRAW, op, thread.phase, thread, caller, seeding=draws.seeding)
        if not site.draws:
            if draws.state is None:
                draws.state = xxh3_64_intdigest(_as_bytes(state()))
            self._log.emit(site, 0, [plain_value(draws.state)], [])
            self._seeds.note_if_pool_shares(site, draws.seeding)
        return site

    def _is_housekeeping(self, caller: FrameType) -> bool:
        """Return whether a draw is to be ignored.

        Those are the standard library's, as for the names of temporary files, the delays of torch's launcher, and what
        a library draws as it is imported.
        """
        file = caller.f_code.co_filename
        return is_stdlib(file) or _LAUNCHER in file or self._log.frames.is_importing(caller)


def _on_global(name: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return pass_on(getattr(_GLOBAL, name), args, kwargs)


def _has_identity(generator: Any) -> bool:
    """Return whether the generator can be a key of a dict. A subclass that compares by value cannot."""
    kind: Any = type(generator)
    return kind.__hash__ is object.__hash__


def _draw_methods(cls: type) -> list[str]:
    return [name for name in dir(cls) if not name.startswith("_") and name not in _NOT_DRAWS]


def _numpy_state(generator: Any) -> object:
    return generator.get_state(legacy=False) if hasattr(generator, "get_state") else generator.bit_generator.state


def _as_bytes(state: Any) -> bytes:
    if isinstance(state, dict):
        return b"".join(map(_as_bytes, state.values()))
    return bytes(state.tobytes()) if hasattr(state, "tobytes") else repr(state).encode()


def _caller(frame: FrameType | None) -> FrameType | None:
    """Return the nearest frame that is neither detaudit's nor in the standard library's `random.py`."""
    while frame is not None and (is_own(file := frame.f_code.co_filename) or file.endswith(f"{os.sep}random.py")):
        if not is_own(file) and not is_stdlib(file):
            break
        frame = frame.f_back
    return frame
