"""Faults that differ on every call, so that no test has to win a race. Importable by audited files too."""

import contextlib
import ctypes
import functools
import os
import warnings

import numpy as np
import torch
from torch import nn


def noise(shape):
    """Factors that move about half of a float32 tensor by a few last bits. No generator is involved."""
    bits = np.frombuffer(os.urandom(int(np.prod(shape))), np.uint8).reshape(shape) & 1
    return 1 + bits.astype(np.float32) * 2.0**-20


def jittered(tensor):
    if tensor.is_cuda and torch.cuda.is_current_stream_capturing():  # nothing can be copied from the host now
        return tensor * (1 + int.from_bytes(os.urandom(3), "big") * 2.0**-24)
    factors = torch.from_numpy(np.asarray(noise(tensor.shape)))
    # A blocking copy would wait for the device, and so hide a missing wait beside this fault.
    return tensor * factors.to(tensor.device, tensor.dtype, non_blocking=True)


def scribble(tensor):
    """Write through the raw pointer, as an extension would."""
    address, count = tensor.data_ptr(), tensor.numel()
    if tensor.is_cuda:
        values, stream = np.empty(count, np.float32), torch.cuda.current_stream(tensor.device)
        _copy_on(stream, values.ctypes.data, address, values.nbytes)
        values *= noise(count)
        _copy_on(stream, address, values.ctypes.data, values.nbytes)
    else:
        memory = (ctypes.c_float * count).from_address(address)
        np.ctypeslib.as_array(memory)[:] *= noise(count)


def _copy_on(stream, target, source, size):
    """Copy between host and device by CUDA's own calls, which torch has loaded and does not see."""
    runtime, pointer = ctypes.CDLL(None), ctypes.c_void_p
    handle, either_direction = pointer(stream.cuda_stream), 4
    error = runtime.cudaMemcpyAsync(pointer(target), pointer(source), ctypes.c_size_t(size), either_direction, handle)
    error = error or runtime.cudaStreamSynchronize(handle)
    assert not error, f"CUDA error {error}"


@contextlib.contextmanager
def warnings_off():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def racy_kernels():
    """Make two rarely used ATen kernels vary, for as long as the result is kept.

    `F.softshrink(x, 0)` then varies forward and `F.hardshrink(x, 0)` backward; both are otherwise the identity.
    """
    library = torch.library.Library("aten", "IMPL")
    with warnings_off():
        for device in ("CPU", "CUDA"):
            library.impl("softshrink", lambda x, limit=0.5: jittered(x), device)
            library.impl("hardshrink_backward", lambda gradient, x, limit: jittered(gradient), device)
    return library


keep_racy_kernels = functools.cache(racy_kernels)


class Call(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class ForwardKernel(nn.Module):
    def forward(self, x):
        return nn.functional.softshrink(x, 0)


class BackwardKernel(nn.Module):
    def forward(self, x):
        return nn.functional.hardshrink(x, 0)


class ForwardExtension(nn.Module):
    def forward(self, x):
        out = x.contiguous() * 1
        scribble(out)
        return out


class _Scribbled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        out = gradient.contiguous() * 1
        scribble(out)
        return out


class BackwardExtension(nn.Module):
    def forward(self, x):
        return _Scribbled.apply(x)


class UnseededNoise(nn.Module):
    def forward(self, x):
        draws = np.random.default_rng().normal(0, 1e-3, x.shape)
        return x + torch.from_numpy(draws).to(x.device, x.dtype)


class Unwritten(nn.Module):
    def forward(self, x):
        padding = x.new_empty(x.shape[-1])
        return x + padding.nan_to_num(0, 0, 0).clamp(-1, 1)


def by_name(layer, width):
    """A factory such as libraries have."""
    return nn.Sequential(nn.Linear(width, 32), (globals().get(layer) or getattr(nn, layer))())
