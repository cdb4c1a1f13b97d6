"""Hides the choices that autotuners have cached on disk, so that each process makes its own.

A cached choice would make all runs agree where a fresh cache might not. The choices are neither read from the cache nor
written to it. Compiled kernels still come from it.
"""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from detaudit.record.patching import hook, patch, when_imported, wrap

# This takes the place of Inductor's file of timings, for as long as this process lives.
_timings: dict[str, Any] = {}


def hide_tuner_caches(undo: ExitStack) -> None:
    hook(undo, "triton.runtime.autotuner", "Autotuner.check_disk_cache", _always_benchmark)
    hook(undo, "torch._inductor.runtime.autotune_cache", "AutotuneCache.read_best", _do_nothing)
    hook(undo, "torch._inductor.runtime.autotune_cache", "AutotuneCache.save", _do_nothing)
    hook(undo, "torch._inductor.codecache", "CacheBase.get_local_cache", _timings_of_this_process)
    hook(undo, "torch._inductor.codecache", "CacheBase.update_local_cache", _do_nothing)
    # The printed tables of timings are silenced. They would differ, and a run with cached choices prints none.
    hook(undo, "torch._inductor.select_algorithm", "_log_autotune_choices_stats", _do_nothing)
    _hook_static(undo, "torch._inductor.select_algorithm", "AlgorithmSelectorCache", "log_results", _do_nothing)
    # A cached graph has the choices that were made as it was generated, and only the winner among each kernel's
    # candidates.
    _hook_static(undo, "torch._inductor.codecache", "FxGraphCache", "_lookup_graph", _look_up_graph)
    _hook_static(undo, "torch._inductor.codecache", "FxGraphCache", "_save_graph", _save_graph)
    _hook_static(undo, "torch._inductor.triton_bundler", "TritonBundler", "load_autotuners", _no_kernels)


def _hook_static(undo: ExitStack, module: str, class_name: str, name: str, around: Callable[..., Any]) -> None:
    """Do what `hook` does, for a method that takes no instance."""

    def install(imported: ModuleType) -> None:
        owner = getattr(imported, class_name, None)
        if hasattr(owner, name):
            wrap(undo, owner, name, around)
            patch(undo, owner, name, staticmethod(getattr(owner, name)))

    when_imported(undo, module, install)


def _do_nothing(*args: Any, **kwargs: Any) -> None:
    return None


def _no_kernels(*args: Any, **kwargs: Any) -> list[str]:
    return []


def _timings_of_this_process(*args: Any) -> dict[str, Any]:
    return _timings


def _always_benchmark(
    original: object, tuner: object, key: object, configs: object, benchmark: Callable[[], None]
) -> bool:
    """Replace Triton's `check_disk_cache`: always run the benchmark, and report a miss."""
    benchmark()
    return False


def _look_up_graph(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if _tunes_as_it_compiles():
        # This is what Inductor returns for a miss.
        return None, {}
    return original(*args, **kwargs)


def _save_graph(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    if not _tunes_as_it_compiles():
        original(*args, **kwargs)


def _tunes_as_it_compiles() -> bool:
    config = sys.modules["torch._inductor.config"]
    return bool(config.max_autotune or config.max_autotune_gemm or config.benchmark_fusion)
