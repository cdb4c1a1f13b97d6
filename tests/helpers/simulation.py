"""What tests know of the simulated CUDA runtime in `tests/cudasim`. The functions work only there."""

import ctypes
import os
import traceback

_runtime = ctypes.CDLL(None)
_HostFunction = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_queued = []  # A graph may call these at any time, so they are kept for good.

# Only that runtime has this function.
SIMULATED = hasattr(_runtime, "cudasim_blas")


def waits():
    """How often the host has waited for a device. Waits with no work queued between them count as one."""
    _runtime.cudasim_waits.restype = ctypes.c_uint64
    return _runtime.cudasim_waits()


def on_host(address):
    """Where the bytes at a device's address really are."""
    _runtime.cudasim_on_host.restype = ctypes.c_void_p
    return _runtime.cudasim_on_host(ctypes.c_void_p(address))


def queue(stream, kernel):
    """Queue a Python function as a kernel on the stream with this handle, or capture it."""

    @_HostFunction
    def run(_):
        try:
            kernel()
        except BaseException:
            # Nothing can be raised through CUDA, and going on would leave results that are silently wrong.
            traceback.print_exc()
            os._exit(1)

    _queued.append(run)
    error = _runtime.cudaLaunchHostFunc(ctypes.c_void_p(stream), run, None)
    assert not error, f"CUDA error {error}"
