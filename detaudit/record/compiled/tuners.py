"""Notes what Triton's and Inductor's autotuners choose, and holds that fixed by giving every run the same timings."""

import sys
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from detaudit.record.compiled.provenance import graph_being_compiled, source_of
from detaudit.record.log.event_log import EventLog
from detaudit.record.patching import hook
from detaudit.record.store import Store
from detaudit.record.values.fingerprints import digest
from detaudit.terms import Frame
from detaudit.trace.notes import Chose
from detaudit.trace.plan import HoldKind
from detaudit.trace.sites import Kind

_HEURISTICS = "torch._inductor.runtime.triton_heuristics"


class Tuners:
    """Hooks three autotuners: Triton's own, Inductor's for the kernels that it generates, and Inductor's for ops."""

    def __init__(self, log: EventLog, store: Store) -> None:
        self._log = log
        self._store = store
        self._holds_timings = log.plan.has_hold(HoldKind.TIMINGS)
        # These count the timings of each kernel and candidate, and the choices for each kernel.
        self._timing_counts: Counter[tuple[str, str]] = Counter()
        self._choice_counts: Counter[str] = Counter()

    def install(self, undo: ExitStack) -> None:
        hook(undo, "triton.runtime.autotuner", "Autotuner._bench", self._triton_timing)
        hook(undo, "triton.runtime.autotuner", "Autotuner.run", self._triton_launch)
        hook(undo, _HEURISTICS, "CachingAutotuner.bench", self._kernel_timing)
        hook(undo, _HEURISTICS, "CachingAutotuner.autotune_to_one_config", self._kernel_choice)
        hook(undo, _HEURISTICS, "CachingAutotuner.coordinate_descent_tuning", self._kernel_choice)
        hook(undo, "torch._inductor.select_algorithm", "AlgorithmSelectorCache.do_autotuning", self._op_choice)

    def _triton_timing(self, original: Callable[..., Any], tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        # Recording is paused, since the number of ops that a benchmark runs depends on the clock.
        with self._log.thread().pause():
            timing = original(tuner, *args, **kwargs)
        return self._held_timing(timing, tuner.base_fn.__name__, str(kwargs.get("config")))

    def _triton_launch(self, original: Callable[..., Any], tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Note the choice if this launch has made one, which shows as a new entry in the tuner's cache."""
        choices_before = len(tuner.cache)
        result = original(tuner, *args, **kwargs)
        if len(tuner.cache) > choices_before:
            self._note_choice(tuner.base_fn.__name__, str(tuner.best_config))
        return result

    def _kernel_timing(
        self, original: Callable[..., Any], tuner: Any, launcher: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        timing = original(tuner, launcher, *args, **kwargs)
        return self._held_timing(timing, _kernel_name(tuner), str(launcher.config))

    def _kernel_choice(self, original: Callable[..., Any], tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Note the choice for a generated kernel, which Inductor tunes when it is first launched."""
        launcher = original(tuner, *args, **kwargs)
        # One of the two wrapped methods returns its choice, and the other leaves it as the only launcher.
        chosen = launcher or tuner.launchers[0]
        self._note_choice(_kernel_name(tuner), str(chosen.config))
        return launcher

    def _op_choice(self, original: Callable[..., Any], cache: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Note the choice for an op under `max-autotune`, where Inductor times several kernels while it compiles."""
        timings = original(cache, name, *args, **kwargs)
        if not timings:
            return timings
        timings = {choice: self._held_timing(timing, name, _label(choice)) for choice, timing in timings.items()}
        fastest = min(timings, key=timings.__getitem__)
        self._note_choice(name, _label(fastest), self._stack_of_op_being_compiled())
        return timings

    def _stack_of_op_being_compiled(self) -> tuple[Frame, ...]:
        node = getattr(graph_being_compiled(), "current_node", None)
        if not hasattr(node, "meta"):
            return ()
        source = source_of(node)
        if source is None:
            return ()
        return self._log.frames.traced(source.frames)

    def _held_timing(self, measured: Any, kernel: str, candidate: str) -> Any:
        """Return the first run's timing if timings are held, and otherwise the measured one.

        A real timing is used, and no made-up one, since the choice may go to the user's cache.
        """
        if not self._holds_timings:
            return measured
        self._timing_counts[kernel, candidate] += 1
        key = digest(self._log.identity.key(), "timing", kernel, candidate, self._timing_counts[kernel, candidate])
        with self._log.thread().pause():
            first = self._store.get(key)
            if first is not None:
                return first
            self._store.put(key, _as_floats(measured))
        return measured

    def _note_choice(self, kernel: str, choice: str, traced: tuple[Frame, ...] | None = None) -> None:
        """Note a choice. If it is made while compiling, `traced` has the stack that Dynamo traced for the op."""
        log = self._log
        thread = log.thread()
        self._choice_counts[kernel] += 1
        site = log.site(Kind.OP, kernel, thread.phase, thread, sys._getframe())
        if traced:
            site = log.vary(site, stack=site.stack + traced)
        log.note(Chose(site=site, turn=self._choice_counts[kernel], choice=choice, compiling=traced is not None))


def _as_floats(timing: Any) -> float | list[float]:
    """Return a timing as plain numbers. Triton's is a list of quantiles."""
    if isinstance(timing, list):
        return [float(quantile) for quantile in timing]
    return float(timing)


def _kernel_name(tuner: Any) -> str:
    return str(tuner.inductor_meta.get("kernel_name") or tuner.fn.__name__)


def _label(choice: Any) -> str:
    """Return a name for a candidate that is the same in every run, without the number that Inductor gives it."""
    name = choice.name.rstrip("0123456789").rstrip("_")
    return f"{name} {choice.description}".strip()
