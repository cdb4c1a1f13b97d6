"""Hashes tensors on the device where they live, without waiting for it.

A dense tensor comes in, and a `Pending` hash goes out. `plain.py` defines the hash; read it first, then `device.py`. On
CUDA, `kernel.py` and `launch.py` compute the same hash faster.
"""
