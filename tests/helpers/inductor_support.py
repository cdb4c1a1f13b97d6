"""Faults in generated kernels that differ on every call, and Inductor's GPU paths without a GPU."""

import contextlib
import functools
import itertools
import os
from unittest import mock

import numpy as np
import simulation
import torch
from torch._inductor import config
from torch._inductor.virtualized import V

RACY = 7  # atomic adds vary if their target's size is a multiple of this
_TAG = 1024.0  # added by generated Triton code, so that the interpreter knows which values to move


@functools.cache
def use(backend):
    """Have torch.compile generate code with the fault planted.

    `cpp` runs on the CPU, `triton` in Triton's interpreter, and `cuda` on a GPU or the simulated runtime.
    """
    config.compile_threads = 1
    if backend == "cuda" and simulation.SIMULATED:
        _interpret_on_streams()
        _plant_in_interpreter()
    elif backend == "cuda":
        _plant_in_cuda()
    elif backend == "triton":
        _interpret_triton()
        _plant_in_interpreter()
    else:
        _plant_in_cpp()


def _alter_atomic_adds(kind, altered):
    store = kind.store

    def planted(kernel, name, index, value, mode=None):
        racy = mode == "atomic_add" and V.graph.get_numel(name) % RACY == 0
        return store(kernel, name, index, altered.format(value) if racy else value, mode)

    kind.store = planted


def _plant_in_cpp():
    from torch._inductor.codegen.cpp import CppKernel

    torch.set_num_threads(1)  # so that nothing else races
    config.cpp.dynamic_threads = True  # or one thread would add without atomics
    config.cpp.vec_isa_ok = False  # scalar code compiles in a fraction of the time
    _alter_atomic_adds(CppKernel, "{} * (1 + int64_t(omp_get_wtime() * 1e9) % 61 * 1e-6f)")


def _plant_in_cuda():
    from torch._inductor.codegen.triton import TritonKernel

    _alter_atomic_adds(TritonKernel, "{} * (1 + (tl.extra.cuda.globaltimer() % 1021).to(tl.float32) * 1e-7)")


def _interpret_triton():
    assert os.environ["TRITON_INTERPRET"] == "1"
    import triton
    from torch._inductor.runtime import triton_helpers, triton_heuristics
    from triton.backends.compiler import GPUTarget

    class Driver:
        get_current_target = staticmethod(lambda: GPUTarget("cuda", 90, 32))
        get_current_device = staticmethod(lambda: 0)

    triton.runtime.driver.set_active(Driver())
    triton_helpers.set_driver_to_cpu = lambda: None
    triton_heuristics.CachingAutotuner.precompile = lambda *args, **kwargs: None
    config.cpu_backend = "triton"
    _pass_pointers()


def _pass_pointers():
    """As on a GPU, have a kernel write through pointers, and not to copies that ops bring back."""
    from triton.runtime import interpreter

    interpreter.GridExecutor._init_args_hst = lambda executor, args, kwargs: (args, kwargs)
    interpreter.GridExecutor._restore_args_dev = lambda *args: None


def _plant_in_interpreter():
    from torch._inductor.codegen.triton import TritonKernel
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    add = InterpreterBuilder.create_atomic_rmw

    def jittered(builder, op, pointers, values, *rest):
        if values.data.mean() > _TAG / 2:
            noise = np.frombuffer(os.urandom(values.data.size), np.uint8).reshape(values.data.shape)
            values = TensorHandle((values.data - _TAG + noise * 1e-6).astype(values.data.dtype), values.dtype)
        return add(builder, op, pointers, values, *rest)

    _alter_atomic_adds(TritonKernel, f"{{}} + {_TAG}")
    InterpreterBuilder.create_atomic_rmw = jittered


def fickle_timer():
    """A benchmark for two candidates, by which they take turns at being the faster."""
    timings = itertools.cycle([1.0, 2.0, 2.0, 1.0])
    return lambda *args, quantiles=None, **kwargs: [next(timings)] * 3 if quantiles else next(timings)


@contextlib.contextmanager
def tuning_reductions():
    """In Triton's interpreter, have Inductor choose a block size for a reduction at each call, as new processes do."""
    import triton
    from torch._inductor.runtime import triton_heuristics

    run = triton_heuristics.CachingAutotuner.run

    def tuned(tuner, *args, **kwargs):
        if "R0_BLOCK" in tuner.configs[0].kwargs:
            configs = [triton.Config({"XBLOCK": 1, "R0_BLOCK": size}) for size in (16, 64)]
            tuner.launchers = [mock.Mock(config=each, n_spills=0, cache_hash="") for each in configs]
            tuner.save_cache_hook = None
            tuner.autotune_to_one_config(*args)
            tuner.configs = [tuner.launchers[0].config]
        return run(tuner, *args, **kwargs)

    with (
        mock.patch.object(triton_heuristics.CachingAutotuner, "run", tuned),
        mock.patch.object(triton_heuristics, "benchmarker", mock.Mock(benchmark=fickle_timer())),
        config.patch({"triton.persistent_reductions": False}),
    ):
        yield


class _Pointer:
    """A kernel's argument, as Triton's interpreter takes it. Like a real pointer, it keeps no memory alive."""

    def __init__(self, tensor):
        self.dtype = tensor.dtype
        self._address = simulation.on_host(torch._C.TensorBase.data_ptr(tensor))

    def data_ptr(self):
        return self._address


def _interpret_on_streams():
    """The simulated runtime cannot run a compiled kernel, so each launch queues the same source for the interpreter."""
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    def launch(tuner, *args, stream, **kwargs):
        choice = tuner.compile_results[0].config
        args, grid = tuner._interpret_args_grid(args, choice)
        args = [_Pointer(each) if isinstance(each, torch.Tensor) else each for each in args]
        simulation.queue(stream, lambda: _interpret(tuner.fn, grid, *args, **kwargs, **choice.kwargs))

    config.force_disable_caches = True  # A kernel from Inductor's caches comes without its function.
    _pass_pointers()
    CachingAutotuner.run = launch


def _interpret(kernel, grid, *args, **kwargs):
    """Run a function that Triton has compiled, and leave Triton able to compile the next."""
    from triton.runtime import JITFunction, interpreter

    patch_language = interpreter._patch_lang

    def call(function, *args, **kwargs):
        scope = patch_language(function.fn)
        try:
            return interpreter.InterpretedFunction(function.fn).rewrite()(*args, **kwargs)
        finally:
            scope.restore()

    with mock.patch.object(JITFunction, "__call__", call):
        interpreter.InterpretedFunction(kernel.fn)[grid](*args, **kwargs)
