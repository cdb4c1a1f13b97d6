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
from detaudit.record.random.seeds import AnyPlace, Seeds
from detaudit.record.signatures import Signature, tensors_in
from detaudit.terms import Phase
from detaudit.trace.events import generator_value, plain_value
from detaudit.trace.plan import HoldKind
from detaudit.trace.sites import Kind, Place, Seeded, Seeding

_FAMILY = "torch"
_NEVER_SEEDED = Seeding(family=_FAMILY, how=Seeded.NEVER)


class Draw(NamedTuple):
    """A random op that is about to run, with the hash of its generator's state."""

    site: LoggedSite
    generator: torch.Generator
    state: int
    is_default: bool
    # The generator's state is not the one that its last draw left.
    is_seeded_anew: bool
    # This keeps the generator's own state while a held place borrows the generator.
    state_to_restore: torch.Tensor | None = None


class States(NamedTuple):
    """The values that a draw adds to its op's event: the generator's state before it and after it."""

    site: LoggedSite
    before: tuple[int, ...]
    after: tuple[int, ...]


class TorchGenerators:
    """Wraps torch's seeding, and is called before and after each op that may draw."""

    def __init__(self, log: EventLog, seeds: Seeds) -> None:
        self._log = log
        self._seeds = seeds
        # These three describe the latest draw from each generator, by the generator's id.
        self._latest_states: dict[int, int] = {}
        self._latest_sites: dict[int, LoggedSite] = {}
        # A thread's ident would not do, since a new thread may get an old one's.
        self._latest_threads: dict[int, ThreadState] = {}
        # These are the ids of the devices' default generators that have been used.
        self._generators_of_devices: set[int] = set()
        self._draws_at_held_places: Counter[Place] = Counter()
        self._default_states_after_step: list[int] = []
        # Each random op runs inside this context. While a held place borrows a generator, no other thread may draw.
        self.turn: AbstractContextManager[object] = nullcontext()
        if log.plan.holds_of(HoldKind.DRAWS):
            self.turn = threading.RLock()
        self._seed_at_start = torch.initial_seed()
        # This is the latest seed that was given to the default generators, and the call that gave it.
        self._latest_seeding: tuple[int, Seeding] | None = None

    def install(self, undo: ExitStack) -> None:
        manual_seed = torch.manual_seed
        held_seed = self._seeds.for_seeding(_NEVER_SEEDED, self._seed_at_start)
        if held_seed is not None and self._log.kept.repeats(HoldKind.SEED, _NEVER_SEEDED.place):
            # Each device's generator had a seed of its own, and gets that at its first draw.
            torch.default_generator.manual_seed(held_seed)
            self._seed_at_start = held_seed
        elif held_seed is not None:
            manual_seed(held_seed)
        for owner in (torch, torch.random):
            wrap(undo, owner, "manual_seed", partial(self._seed, "torch.manual_seed", manual_seed))
            wrap(undo, owner, "seed", partial(self._seed, "torch.seed", manual_seed))
            internals.script_as_builtin(undo, owner.manual_seed, manual_seed)

    def _seed(
        self, call: str, manual_seed: Callable[[int], Any], original: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """Wrap `torch.manual_seed`, which takes a seed, and `torch.seed`, which makes one up and returns it."""
        result = original(*args, **kwargs)
        how = Seeded.VALUE if args or kwargs else Seeded.ENTROPY
        own_seed = torch.initial_seed()
        seeding, held_seed = self._seeds.seeding(_FAMILY, how, call, sys._getframe(), own_seed, is_global=True)
        if held_seed is not None:
            manual_seed(held_seed)
            if how is Seeded.ENTROPY:
                result = held_seed
        self._latest_seeding = torch.initial_seed(), seeding
        return result

    def after_shallow_step(self, thread: ThreadState) -> None:
        """Record the state of the default generators, if the step has changed it."""
        with thread.pause():
            states = default_states()
        if states == self._default_states_after_step:
            return
        self._default_states_after_step = states
        site = self._log.site(Kind.GENERATOR, _FAMILY, Phase.DATA, thread, None)
        site = self._log.vary(site, seeding=self._seeding_of(torch.default_generator, is_default=True))
        self._log.emit(site, 0, [plain_value(state) for state in states], [])

    def before(self, site: LoggedSite, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Draw | None:
        """Note the generator's state before a random op, and apply any hold. During a graph capture, return None."""
        if internals.capturing():
            return None
        given = given_generator(args, kwargs)
        generator = given or _default_generator(kwargs.get("device"), args)
        generator_id = internals.generator_id(generator)
        is_default = given is None or generator_id == internals.generator_id(torch.default_generator)
        if site.draws:
            return self._borrow(site, generator, is_default)
        state = _state(generator)
        is_seeded_anew = self._latest_states.get(generator_id) != state
        if is_seeded_anew:
            for place in self._places_that_seed(site, generator, is_default):
                held_seed = self._seeds.for_place(place, generator.initial_seed())
                if held_seed is not None:
                    generator.manual_seed(held_seed)
                    state = _state(generator)
        return Draw(site, generator, state, is_default, is_seeded_anew)

    def _places_that_seed(self, site: LoggedSite, generator: torch.Generator, is_default: bool) -> list[AnyPlace]:
        """Return the places whose hold would seed the generator at this draw."""
        generator_id = internals.generator_id(generator)
        is_of_device = is_default and generator_id != internals.generator_id(torch.default_generator)
        if not is_of_device or generator_id in self._generators_of_devices:
            return [site.place]
        self._generators_of_devices.add(generator_id)
        if self._seeding_of(generator, is_default) == _NEVER_SEEDED:
            return [_NEVER_SEEDED.place, site.place]
        return [site.place]

    def _borrow(self, site: LoggedSite, generator: torch.Generator, is_default: bool) -> Draw:
        """Give a held place draws of its own, by seeding the generator for this one op. `after` puts its state back."""
        own_state = generator.get_state()
        self._draws_at_held_places[site.place] += 1
        generator.manual_seed(self._draws_at_held_places[site.place])
        return Draw(site, generator, state=0, is_default=is_default, is_seeded_anew=False, state_to_restore=own_state)

    def force(
        self, draw: Draw, op: Signature, frame: FrameType, args: tuple[Any, ...], kwargs: dict[str, Any], drawn: Any
    ) -> None:
        """Give what an op has just drawn an extreme value, if the plan says so."""
        extremes = self._seeds.extremes
        if draw.state_to_restore is not None or not has_extremes(op, args, drawn):
            return
        if not extremes.is_unseeded(self._seeding_of(draw.generator, draw.is_default)):
            return
        if forcing := extremes.note_draw(op.name, frame, lambda: draw.state, drawn.numel()):
            force_op(forcing, op, args, kwargs, drawn)

    def after(self, draw: Draw, thread: ThreadState) -> States | None:
        """Return the generator's states around a draw, or None if the op borrowed the generator or drew nothing.

        Attention without dropout, for example, draws nothing.
        """
        if draw.state_to_restore is not None:
            draw.generator.set_state(draw.state_to_restore)
            return None
        state = _state(draw.generator)
        if state == draw.state:
            return None
        generator_id = internals.generator_id(draw.generator)
        self._latest_states[generator_id] = state
        seeding = self._seeding_of(draw.generator, draw.is_default) if draw.is_seeded_anew else None
        site = self._log.vary(draw.site, random=True, seeding=seeding)

        follows_other_thread = self._latest_threads.get(generator_id, thread.root) is not thread.root
        # A private generator that was seeded anew owes nothing to earlier draws.
        may_be_shared = draw.is_default or not draw.is_seeded_anew
        if follows_other_thread and may_be_shared and not thread.backward:
            self._seeds.note_shared(site, generator_id, self._latest_sites.get(generator_id))
        if draw.is_default and site.pooled:
            self._seeds.note_if_pool_shares(site, self._seeding_of(draw.generator, is_default=True))
        self._latest_threads[generator_id] = thread.root
        self._latest_sites[generator_id] = site
        return States(site, generator_value(draw.state, generator_id), generator_value(state, generator_id))

    def _seeding_of(self, generator: torch.Generator, is_default: bool) -> Seeding:
        """Return how the generator was last seeded, as far as that was seen."""
        if is_default:
            if self._latest_seeding is not None:
                seed, seeding = self._latest_seeding
                if seed == generator.initial_seed():
                    return seeding
            elif torch.initial_seed() == self._seed_at_start:
                return _NEVER_SEEDED
        return Seeding(family=_FAMILY, how=Seeded.VALUE)


class _BackendGenerator:
    """Stands in for the generator of a backend that offers only `get_rng_state`."""

    def __init__(self, module: Any, device: torch.device) -> None:
        self._module = module
        self._device = device
        # `internals.generator_id` reads this attribute.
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
    return [_state(generator) for generator in (torch.default_generator, *torch.cuda.default_generators)]


def generator_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Return the generator that a random op draws from."""
    return given_generator(args, kwargs) or _default_generator(kwargs.get("device"), args)


def given_generator(args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Generator | None:
    for value in (*args, *kwargs.values()):
        if isinstance(value, torch.Generator):
            return value
    return None


def _default_generator(device: torch.device | None, args: tuple[Any, ...]) -> Any:
    """Return the default generator of `device`, or else of the device of the op's first tensor."""
    if device is None:
        device = next((tensor.device for tensor in tensors_in(args)), None)
    if device is None:
        return torch.default_generator
    backend: Any = getattr(torch, device.type, None)
    if not hasattr(backend, "get_rng_state"):
        return torch.default_generator
    if generators := getattr(backend, "default_generators", ()):
        index = backend.current_device() if device.index is None else device.index
        return generators[index]
    return _BackendGenerator(backend, device)


def _state(generator: torch.Generator) -> int:
    with internals.no_overrides():
        return xxh3_64_intdigest(torch._C.TensorBase.numpy(generator.get_state()).data)
