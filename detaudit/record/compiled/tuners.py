"""Notes what Triton's and Inductor's autotuners choose, and holds that fixed by giving every run the same timings."""

import sys
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from detaudit.record.compiled.provenance import source_of
from detaudit.record.log.event_log import EventLog
from detaudit.record.patching import hook
from detaudit.record.values.fingerprints import digest
from detaudit.record.values.store import Store
from detaudit.terms import Frame
from detaudit.trace.notes import Chose
from detaudit.trace.plan import HoldKind
from detaudit.trace.sites import Kind

_HEURISTICS = "torch._inductor.runtime.triton_heuristics"


class Tuners:
    """Hooks the autotuners. `_launcher_*` methods are for Inductor's generated kernels, and `_triton_*` for others."""

    def __init__(self, log: EventLog, store: Store) -> None:
        self._log, self._store = log, store
        self._held = log.plan.has_hold(HoldKind.TIMINGS)
        # This counts the timings of each (kernel, candidate), and the choices for each (kernel,).
        self._turns: Counter[tuple[str, ...]] = Counter()

    def install(self, undo: ExitStack) -> None:
        hook(undo, "triton.runtime.autotuner", "Autotuner._bench", self._triton_timing)
        hook(undo, "triton.runtime.autotuner", "Autotuner.run", self._triton_launch)
        hook(undo, _HEURISTICS, "CachingAutotuner.bench", self._launcher_timing)
        hook(undo, _HEURISTICS, "CachingAutotuner.autotune_to_one_config", self._launcher_choice)
        hook(undo, _HEURISTICS, "CachingAutotuner.coordinate_descent_tuning", self._launcher_choice)
        hook(undo, "torch._inductor.select_algorithm", "AlgorithmSelectorCache.do_autotuning", self._algorithm)

    def _triton_timing(self, original: Callable[..., Any], tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        # Recording is paused, since the number of ops that a benchmark runs depends on the clock.
        with self._log.thread().pause():
            timing = original(tuner, *args, **kwargs)
        return self._timing(timing, tuner.base_fn.__name__, str(kwargs.get("config")))

    def _triton_launch(self, original: Callable[..., Any], tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        known = len(tuner.cache)
        result = original(tuner, *args, **kwargs)
        if len(tuner.cache) > known:
            self._chose(tuner.base_fn.__name__, str(tuner.best_config))
        return result

    def _launcher_timing(
        self, original: Callable[..., Any], tuner: Any, launcher: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        return self._timing(original(tuner, launcher, *args, **kwargs), _kernel_name(tuner), str(launcher.config))

    def _launcher_choice(self, original: Callable[..., Any], tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Note the choice for a generated kernel, which Inductor tunes when it is first launched."""
        launcher = original(tuner, *args, **kwargs)
        self._chose(_kernel_name(tuner), str((launcher or tuner.launchers[0]).config))
        return launcher

    def _algorithm(self, original: Callable[..., Any], cache: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Note the choice for an op under `max-autotune`, where Inductor times several kernels while it compiles."""
        timings = original(cache, name, *args, **kwargs)
        if not timings:
            return timings
        timings = {choice: self._timing(timing, name, _label(choice)) for choice, timing in timings.items()}
        node = getattr(sys.modules["torch._inductor.virtualized"].V.graph, "current_node", None)
        source = source_of(node) if hasattr(node, "meta") else None
        traced = self._log.frames.traced(source.frames) if source else ()
        self._chose(name, _label(min(timings, key=timings.__getitem__)), traced)
        return timings

    def _timing(self, measured: Any, kernel: str, candidate: str) -> Any:
        """Return the first run's timing if timings are held, and otherwise the measured one.

        A real timing is used, and no made-up one, since the choice may go to the user's cache.
        """
        if not self._held:
            return measured
        self._turns[kernel, candidate] += 1
        key = digest(self._log.identity.key(), "timing", kernel, candidate, self._turns[kernel, candidate])
        with self._log.thread().pause():
            if (first := self._store.get(key)) is None:
                self._store.put(key, list(map(float, measured)) if isinstance(measured, list) else float(measured))
        return measured if first is None else first

    def _chose(self, kernel: str, choice: str, traced: tuple[Frame, ...] | None = None) -> None:
        """Note a choice. If it is made while compiling, `traced` has the stack that Dynamo traced for the op."""
        log, thread = self._log, self._log.thread()
        self._turns[kernel,] += 1
        site = log.site(Kind.OP, kernel, thread.phase, thread, sys._getframe())
        site = log.vary(site, stack=site.stack + traced) if traced else site
        log.note(Chose(site=site, turn=self._turns[kernel,], choice=choice, compiling=traced is not None))


def _kernel_name(tuner: Any) -> str:
    return str(tuner.inductor_meta.get("kernel_name") or tuner.fn.__name__)


def _label(choice: Any) -> str:
    """Return a name for a candidate that is the same in every run, without the number that Inductor gives it."""
    return f"{choice.name.rstrip('0123456789').rstrip('_')} {choice.description}".strip()
