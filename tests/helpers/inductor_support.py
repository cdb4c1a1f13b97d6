"""Faults in generated kernels that differ on every call, and Inductor's Triton code without a GPU."""

import functools
import os

import numpy as np
import torch
from torch._inductor import config
from torch._inductor.virtualized import V

RACY = 7  # atomic adds vary if their target's size is a multiple of this


@functools.cache
def use(backend):
    """Have torch.compile generate `cpp` or `triton` code for the CPU, with the fault planted. `cuda` needs neither."""
    config.compile_threads = 1
    if backend == "cpp":
        _plant_in_cpp()
    elif backend == "triton":
        _interpret_triton()
        _plant_in_triton()


def _plant_in_cpp():
    from torch._inductor.codegen.cpp import CppKernel

    torch.set_num_threads(1)  # so that nothing else races
    config.cpp.dynamic_threads = True  # or one thread would add without atomics
    config.cpp.vec_isa_ok = False  # scalar code compiles in a fraction of the time
    store = CppKernel.store

    def jittered(kernel, name, index, value, mode=None):
        if mode == "atomic_add" and V.graph.get_numel(name) % RACY == 0:
            value = f"{value} * (1 + int64_t(omp_get_wtime() * 1e9) % 61 * 1e-6f)"
        return store(kernel, name, index, value, mode)

    CppKernel.store = jittered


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


def _plant_in_triton():
    from torch._inductor.codegen.triton import TritonKernel
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    store, add = TritonKernel.store, InterpreterBuilder.create_atomic_rmw

    def marked(kernel, name, index, value, mode=None):
        if mode == "atomic_add" and V.graph.get_numel(name) % RACY == 0:
            value = f"{value} + {_TAG}"
        return store(kernel, name, index, value, mode)

    def jittered(builder, op, pointers, values, *rest):
        if values.data.mean() > _TAG / 2:
            noise = np.frombuffer(os.urandom(values.data.size), np.uint8).reshape(values.data.shape)
            values = TensorHandle((values.data - _TAG + noise * 1e-6).astype(values.data.dtype), values.dtype)
        return add(builder, op, pointers, values, *rest)

    TritonKernel.store, InterpreterBuilder.create_atomic_rmw = marked, jittered


_TAG = 1024.0  # added by the generated code, so that the interpreter knows which values to move
