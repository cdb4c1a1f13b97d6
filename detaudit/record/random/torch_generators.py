"""Follows torch's random generators: their state at each draw, and how they were seeded."""

import sys
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

import torch
from xxhash import xxh3_64_intdigest

from detaudit.record import internals
from detaudit.record.chance.torch_draws import force_op, has_extremes
from detaudit.record.log.event_log import EventLog
from detaudit.record.log.logged_site import LoggedSite
from detaudit.record.log.thread_state import ThreadState
from detaudit.record.patching import wrap
from detaudit.record.random.seeds import Seeds
from detaudit.record.signatures import Signature, tensors_in
from detaudit.terms import Phase
from detaudit.trace.events import generator_value, plain_value
from detaudit.trace.plan import HoldKind
from detaudit.trace.sites import Kind, Place, Seeded, Seeding

FAMILY = "torch"


class Draw(NamedTuple):
    """A random op that is about to run, with the hash of its generator's state."""

    site: LoggedSite
    generator: torch.Generator
    state: int
    default: bool
    # The generator's state is not the one that its last draw left.
    seeded_anew: bool
    # This keeps the generator's own state while a held place borrows the generator.
    aside: torch.Tensor | None = None


class States(NamedTuple):
    """The values that a draw adds to its op's event: the generator's state before it and after it."""

    site: LoggedSite
    before: tuple[int, ...]
    after: tuple[int, ...]


class TorchGenerators:
    """Wraps torch's seeding, and is called before and after each op that may draw."""

    def __init__(self, log: EventLog, seeds: Seeds) -> None:
        self._log, self._seeds = log, seeds
        # These three are keyed by generator. The first has the state that the last draw left.
        self._left: dict[int, int] = {}
        # This is the thread of that draw. Its ident would not do, since a new thread may get an old one's.
        self._threads: dict[int, ThreadState] = {}
        # This is the site of that draw.
        self._sites: dict[int, LoggedSite] = {}
        # This counts the draws at each held place.
        self._held: Counter[Place] = Counter()
        # These are the states of the default generators after the latest step that had the depth of steps.
        self._states: list[int] = []
        # A held place borrows the generator, so no other thread may draw meanwhile.
        borrows = any(hold.kind is HoldKind.DRAWS for hold in log.plan.holds)
        self.turn: AbstractContextManager[object] = threading.RLock() if borrows else nullcontext()
        self._first_seed = torch.initial_seed()
        # This is the last seed that was given to the default generators, and the call that gave it.
        self._latest: tuple[int, Seeding] | None = None

    def install(self, undo: ExitStack) -> None:
        manual_seed = torch.manual_seed
        if (seed := self._seeds.at_start(FAMILY)) is not None:
            manual_seed(seed)
        for owner in (torch, torch.random):
            wrap(undo, owner, "manual_seed", partial(self._seed, "torch.manual_seed", manual_seed))
            wrap(undo, owner, "seed", partial(self._seed, "torch.seed", manual_seed))
            internals.script_as_builtin(undo, owner.manual_seed, manual_seed)

    def _seed(
        self, call: str, manual_seed: Callable[[int], Any], original: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        result = original(*args, **kwargs)
        how = Seeded.VALUE if args or kwargs else Seeded.ENTROPY
        seeding, seed = self._seeds.seeding(FAMILY, how, call, sys._getframe(), shared=True)
        if seed is not None:
            manual_seed(seed)
        self._latest = torch.initial_seed(), seeding
        return seed if seed is not None and how is Seeded.ENTROPY else result

    def after_shallow_step(self, thread: ThreadState) -> None:
        """Record the state of the default generators, if the step has changed it."""
        with thread.pause():
            states = default_states()
        if states != self._states:
            self._states, log = states, self._log
            site = log.site(Kind.GENERATOR, FAMILY, Phase.DATA, thread, None)
            seeding = self._seeding(torch.default_generator, default=True)
            log.emit(log.vary(site, seeding=seeding), 0, [plain_value(state) for state in states], [])

    def before(self, site: LoggedSite, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Draw | None:
        """Note the generator's state before a random op, and apply any hold. During a graph capture, return None."""
        if internals.capturing():
            return None
        given, generator = given_generator(args, kwargs), generator_of(args, kwargs)
        default = given is None or internals.generator_id(given) == internals.generator_id(torch.default_generator)
        # This place is held to draws of its own. It borrows the generator, and `after` puts the state back.
        if site.draws:
            aside = generator.get_state()
            self._held[site.place] += 1
            return Draw(site, generator.manual_seed(self._held[site.place]), 0, default, False, aside)
        state = _state(generator)
        anew = self._left.get(internals.generator_id(generator)) != state
        if anew and (seed := self._seeds.at(site.place)) is not None:
            state = _state(generator.manual_seed(seed))
        return Draw(site, generator, state, default, anew)

    def force(
        self, draw: Draw, op: Signature, frame: FrameType, args: tuple[Any, ...], kwargs: dict[str, Any], drawn: Any
    ) -> None:
        """Give what an op has just drawn an extreme value, if the plan says so."""
        extremes = self._seeds.extremes
        if draw.aside is not None or not has_extremes(op, args, drawn):
            return
        if not extremes.is_unseeded(self._seeding(draw.generator, draw.default)):
            return
        if forcing := extremes.at(op.name, frame, lambda: draw.state, drawn.numel()):
            force_op(forcing, op, args, kwargs, drawn)

    def after(self, draw: Draw, thread: ThreadState) -> States | None:
        """Return the generator's states around a draw, or None if the op borrowed the generator or drew nothing.

        Attention without dropout, for example, draws nothing.
        """
        if draw.aside is not None:
            draw.generator.set_state(draw.aside)
            return None
        state, key = _state(draw.generator), internals.generator_id(draw.generator)
        if state == draw.state:
            return None
        self._left[key] = state
        seeding = partial(self._seeding, draw.generator, draw.default)
        site = self._log.vary(draw.site, random=True, seeding=seeding() if draw.seeded_anew else None)
        taken_over = self._threads.get(key, thread.root) is not thread.root
        if taken_over and not thread.backward and (draw.default or not draw.seeded_anew):
            self._seeds.shared(site, key, self._sites.get(key))
        if draw.default and site.pooled:
            self._seeds.note_if_pool_shares(site, seeding())
        self._threads[key], self._sites[key] = thread.root, site
        return States(site, generator_value(draw.state, key), generator_value(state, key))

    def _seeding(self, generator: torch.Generator, default: bool) -> Seeding:
        """Return how the generator was last seeded, as far as that was seen."""
        if default and self._latest and self._latest[0] == generator.initial_seed():
            return self._latest[1]
        untouched = default and self._latest is None and torch.initial_seed() == self._first_seed
        return Seeding(family=FAMILY, how=Seeded.NEVER if untouched else Seeded.VALUE)


class _BackendGenerator:
    """Stands in for the generator of a backend that offers only `get_rng_state`."""

    def __init__(self, module: Any, device: torch.device) -> None:
        self._module, self._device = module, device
        self._cdata = id(module) + (device.index or 0)

    def get_state(self) -> Any:
        return self._module.get_rng_state(self._device)

    def set_state(self, state: Any) -> None:
        self._module.set_rng_state(state, self._device)

    def manual_seed(self, seed: int) -> "_BackendGenerator":
        self._module.manual_seed_all(seed)
        return self

    initial_seed = staticmethod(torch.initial_seed)


def default_states() -> list[int]:
    """Return the hashes of the states of the default generators, on the CPU and on each CUDA device."""
    return [_state(each) for each in (torch.default_generator, *torch.cuda.default_generators)]


def generator_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Return the generator that a random op draws from."""
    return given_generator(args, kwargs) or _default_generator(kwargs.get("device"), args)


def given_generator(args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Generator | None:
    return next((value for value in (*args, *kwargs.values()) if isinstance(value, torch.Generator)), None)


def _default_generator(device: torch.device | None, args: tuple[Any, ...]) -> Any:
    device = device or next((tensor.device for tensor in tensors_in(args)), None)
    module: Any = getattr(torch, device.type, None) if device else None
    if device is None or not hasattr(module, "get_rng_state"):
        return torch.default_generator
    if generators := getattr(module, "default_generators", ()):
        return generators[module.current_device() if device.index is None else device.index]
    return _BackendGenerator(module, device)


def _state(generator: torch.Generator) -> int:
    with internals.no_overrides():
        return xxh3_64_intdigest(torch._C.TensorBase.numpy(generator.get_state()).data)
